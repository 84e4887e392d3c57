// Finds the rewrites that would lower the layers left in float, by trying them.
#pragma once

#include "lowbit/passes/pipeline.h"

namespace lowbit {

// Whether the graph and its weights are so small that trying rewrites takes no time to speak of.
bool AreHintsCheap(const Graph& graph);

// `report` is that of lowering `original` with `options`. Lowers it again with each rewrite that
// was off, and names the first that makes a float layer integer in that layer's hint.
absl::Status AddRewriteHints(const Graph& original, const PassOptions& options,
                             const Pipeline& pipeline, Report& report);

}  // namespace lowbit
