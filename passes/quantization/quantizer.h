// FakeQuantize as rules see it, and the codes that stand for its levels.
#pragma once

#include <optional>

#include "lowbit/ir/ops/quantization.h"
#include "lowbit/passes/quantization/grid.h"

namespace lowbit {

// One pair of a FakeQuantize's limits. `low` may exceed `high`.
struct Limits {
  Param low;
  Param high;

  bool operator==(const Limits&) const = default;
};

// Exchanges the two wherever `swap` is 1 rather than 0.
Limits SwapWhere(const Limits& limits, const Param& swap);

// Absent unless `node` is a FakeQuantize, and these limits are constant and finite.
std::optional<Limits> InputLimits(const Graph& graph, NodeId node);
std::optional<Limits> OutputLimits(const Graph& graph, NodeId node);

// The values that a FakeQuantize gives: `count` equal steps from one limit to the other.
struct Levels {
  Limits limits;
  int64_t count = 2;
  ElementType stored = ElementType::kF32;  // The type to which the limits were rounded.
};

// Absent unless `node` is a FakeQuantize with OutputLimits that does not give codes already.
std::optional<Levels> LevelsToSplit(const RuleContext& context, NodeId node);

// Whether `node` is a FakeQuantize whose results are codes, in integers or in floats.
bool GivesCodes(const RuleContext& context, NodeId node);

// Levels as codes: the output limits that give them, and the grid that decodes them.
struct Coding {
  Limits codes;
  Grid grid;
};

bool Holds(const CodeType& type, int64_t level_count);

// Among the types as wide as the first that holds the levels: one that needs no zero point, or
// else that first one.
std::optional<CodeType> ChooseCodeType(absl::Span<const CodeType> types, const Levels& levels);

// `type` must hold the levels.
Coding Encode(const Levels& levels, const CodeType& type);

// The type of a tensor of such codes, behind a value of type `real`.
ElementType StorageType(const Target& target, const CodeType& type, ElementType real);

// Adds the FakeQuantize at `node` again, as `op` and with other output limits.
ValueId AddWithOutputLimits(Patch& patch, NodeId node, const FakeQuantize& op,
                            const Limits& limits);

// Sets the limits of `op`, leaving out each that its type implies.
void SetCodes(Quantize& op, const Interval& codes);

// Whether `node` is a FakeQuantize or a Quantize.
bool IsQuantizer(const Graph& graph, NodeId node);

}  // namespace lowbit
