// A quantizer that is written as arithmetic: something that makes whole numbers, with any steps
// before and after it.
#pragma once

#include <variant>

#include "lowbit/passes/quantization/chain.h"

namespace lowbit {

// `end` is the dequantization under `decoding` of op(data, encoding). The codes are the chain's
// own, ties included: a step that the op would round otherwise stays above `data`.
struct WrittenQuantizer {
  ValueId data;
  Quantize op;
  Grid encoding;
  ValueId end;
  Grid decoding;
};

// Whether `value` holds whole numbers because ops just above it round, compare or take signs.
bool IsRounded(const Graph& graph, ValueId value);

// The quantizer whose whole numbers first appear in `rounded`. It declines one whose codes no
// integer type of up to 16 bits is sure to hold.
std::variant<NoMatch, Declined, WrittenQuantizer> MatchWrittenQuantizer(const RuleContext& context,
                                                                        ValueId rounded);

// The first of u8, i8, u16 and i16 that holds `codes`.
std::optional<ElementType> TypeForCodes(const Interval& codes);

}  // namespace lowbit
