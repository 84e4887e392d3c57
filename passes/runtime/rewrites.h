// Rewrites that only choose among a runtime's kernels. docs/runtimes.md has the facts behind them.
#pragma once

#include <optional>

#include "lowbit/passes/quantization/grid.h"

namespace lowbit {

// An integer convolution with the arithmetic after it: (sums - zero) * scale, by channel.
struct ScaledSums {
  NodeId convolution;
  Grid grid;
};

// Matches an f32 Dequantize of i32 sums, perhaps with a bias, that nothing else reads.
std::optional<ScaledSums> MatchScaledSums(const Graph& graph, ValueId value);

void AddChannelRewrites(Rewrites& rewrites);
void AddFusionRewrites(Rewrites& rewrites);
void AddKernelRewrites(Rewrites& rewrites);

}  // namespace lowbit
