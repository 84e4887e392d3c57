// The bits that the operands of a layer really need, whatever type they are stored in.
#pragma once

#include <optional>
#include <string>

#include "lowbit/passes/analysis/layer_cost.h"
#include "lowbit/passes/analysis/ranges.h"

namespace lowbit {

// Whether `value` holds only the two codes that are 1 from `zero`.
bool IsBipolar(const Graph& graph, const Ranges& ranges, ValueId value, double zero = 0);

// `layer` must be a contraction. Reads its weights.
LayerCost CostOfLayer(const Graph& graph, const Ranges& ranges, NodeId layer);

}  // namespace lowbit
