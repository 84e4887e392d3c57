// Which constant expressions are better left as they are.
#pragma once

#include <optional>

#include "lowbit/passes/rules/rule.h"

namespace lowbit {

// Folding one node may add this many bytes to a model.
inline constexpr int64_t kGrowthBudget = int64_t{64} << 10;

// Declines a node with constant operands whose results would outgrow the operands that they free,
// unless they are on their way to becoming codes.
std::optional<Declined> CheckGrowth(const Graph& graph, NodeId node);

// Whether the Convert at `node` widens codes that are then dequantized, or used as weights.
bool WidensCodes(const Graph& graph, NodeId node);

// Whether every user takes `value` as a scale, a zero point or a limit.
bool IsQuantizationParameter(const Graph& graph, ValueId value);

// Whether a layer takes `value` as its weights, or an Add takes it beside another dequantization.
// A runtime can still compute those in integers.
bool HasUseAsCodes(const Graph& graph, ValueId value);

}  // namespace lowbit
