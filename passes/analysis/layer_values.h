// Where the integers of a lowered layer are, and what they mean.
#pragma once

#include <optional>

#include "lowbit/ir/ops/rescale.h"
#include "lowbit/passes/quantization/layer.h"
#include "lowbit/passes/quantization/param.h"

namespace lowbit {

// The Rescale that takes a layer's accumulator to its output.
struct Rescaling {
  Param multiplier;
  Param shift;
  Param zero;
  Rescale::Rounding rounding = Rescale::Rounding::kHalfEven;
};

struct LayerValues {
  NodeId node{};
  LayerOperands operands;
  ValueId accumulator = kNoValue;  // After the biases. None if the op hides it.
  Values biases;                   // Integer constants that are added to the sums.
  ValueId output = kNoValue;       // The first codes that are computed from it, if any.
  std::optional<Rescaling> rescaling;

  // Each is absent where the graph no longer says it.
  std::optional<Param> input_scale;
  std::optional<Param> weight_scale;  // By output channel, as it multiplies the accumulator.
  std::optional<Param> accumulator_scale;
  std::optional<Param> output_scale;
  std::optional<Param> output_zero;
};

// Absent unless `node` is a contraction of integers.
std::optional<LayerValues> FindLayerValues(const Graph& graph, NodeId node);

}  // namespace lowbit
