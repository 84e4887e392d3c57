// Finds the layers of a graph, and their operands whichever contraction spells them.
#pragma once

#include "absl/functional/function_ref.h"
#include "lowbit/ir/graph.h"

namespace lowbit {

// kNoValue where the op has none.
struct LayerOperands {
  ValueId a = kNoValue;
  ValueId b = kNoValue;
  ValueId a_zero = kNoValue;
  ValueId b_zero = kNoValue;
  ValueId bias = kNoValue;   // Of a convolution.
  bool requantized = false;  // Whether the op sums in i32 and quantizes the result.
};

// `layer` must be a contraction.
LayerOperands OperandsOfLayer(const Graph& graph, NodeId layer);

// Calls `visit` for the nodes of `graph` and of all bodies in it.
void ForEachNodeWithin(const Graph& graph, absl::FunctionRef<void(const Graph&, NodeId)> visit);

// Whether it multiplies u8 by i8 codes, and two of the products can add up to more than 16 bits.
bool CanSaturate(const Graph& graph, NodeId layer, bool depthwise_too);

}  // namespace lowbit
