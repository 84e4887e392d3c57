// Constant weights that are stored as codes, in whichever way a file spells their dequantization.
#pragma once

#include <optional>

#include "lowbit/ir/builder.h"
#include "lowbit/ir/ops/quantization.h"

namespace lowbit {

// A Dequantize of constants, or the same as Convert, Subtract and Multiply. Groups may have an axis
// of their own that a Reshape then merges, and a matrix may be transposed before or after.
struct PackedWeights {
  Tensor codes;  // Of 8 bits or fewer. These three are laid out as they are stored.
  Tensor scale;
  Tensor zero;  // Null if there is none.
  Blocks blocks;
  ElementType type = ElementType::kF32;  // The narrowest that the reals pass through.
  bool transposed = false;               // Whether the value is the transpose of that layout.
  // Whether constants pass through a Transpose or a table, as they do only for ONNX Runtime.
  bool rearranged = false;

  // Reads no codes and no scales, since a language model has millions of them.
  static std::optional<PackedWeights> Match(const Graph& graph, ValueId value);

  // The operands of a Dequantize that gives the weights as they are stored.
  Values AddOperands(Builder& builder) const;
};

// Whether the reals of `value` are dequantized from codes that are computed at run time.
bool IsQuantizedData(const Graph& graph, ValueId value);

// A Dequantize in blocks as one without, whose blocks have an axis of their own. Absent unless the
// extents are known and the blocks are whole.
std::optional<ValueId> AddDequantizeByGroups(Builder& builder, const Dequantize& op,
                                             ValueSpan inputs);

}  // namespace lowbit
