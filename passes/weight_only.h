// What a report says of layers that are not integer, but no plain float ones either.
#pragma once

#include <vector>

#include "lowbit/passes/report.h"

namespace lowbit {

// Marks the float layer at `node` if one operand is packed weights and the other is not quantized.
void NoteWeightOnly(const Graph& graph, NodeId node, LayerReport& layer);

// Gives its reason to each layer that is not integer and lies within a composite of `graph`.
void ExplainComposites(const Graph& graph, std::vector<LayerReport>& layers);

}  // namespace lowbit
