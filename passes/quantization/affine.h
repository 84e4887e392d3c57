// Scaling, shifting and clamping by constants, however a graph spells them.
#pragma once

#include "lowbit/passes/quantization/grid.h"

namespace lowbit {

// Matches a dequantization, or real arithmetic with a constant that does not enlarge the data.
std::optional<Dequantized> MatchAffine(const Graph& graph, ValueId value);

// x * scale + shift
struct Affine {
  ValueId x;
  Param scale = 1;
  Param shift = 0;
};

// Also matches an Add, Subtract or Multiply with a constant.
std::optional<Affine> MatchScaleShift(const Graph& graph, ValueId value);

std::optional<Affine> MatchBatchNorm(const Graph& graph, NodeId node);

// The constant, ordered bounds of a Relu, Clamp, Minimum or Maximum; infinite where it has none.
std::optional<Interval> ClampLimits(const Graph& graph, NodeId node);

// Whether broadcasting with a constant may enlarge `data`. A Param cannot tell, since it has lost
// the axes along which it is uniform.
bool Enlarges(const Shape& constant, const Shape& data);

// Operand `port`, if it is a constant that does not enlarge operand `data`. 0 if it is left out.
std::optional<Param> ConstantOperand(const Graph& graph, NodeId node, int port, int data);

}  // namespace lowbit
