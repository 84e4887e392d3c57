#include "lowbit/passes/weight_only.h"

#include "absl/container/flat_hash_map.h"
#include "lowbit/ir/ops/composite.h"
#include "lowbit/ir/ops/packed_weights.h"
#include "lowbit/passes/rules/walk.h"

namespace lowbit {

void NoteWeightOnly(const Graph& graph, NodeId node, LayerReport& layer) {
  for (const int port : {1, 0}) {
    const ValueId data = graph.input(node, 1 - port);
    const auto weights = PackedWeights::Match(graph, graph.input(node, port));
    if (!weights || IsQuantizedData(graph, data)) continue;
    layer.input = graph.element(data);
    layer.weights = weights->codes.element();
    layer.weight_only = {weights->blocks.size, weights->scale.size() == 1};
    return;
  }
}

void ExplainComposites(const Graph& graph, std::vector<LayerReport>& layers) {
  absl::flat_hash_map<std::string, absl::string_view> types;
  ForEachNodeWithin(graph, [&](const Graph& owner, NodeId node) {
    if (const auto* op = owner.Match<Composite>(node)) types.emplace(owner.Label(node), op->type);
  });
  for (LayerReport& layer : layers) {
    const absl::string_view name = layer.name;
    auto found = types.find(name);
    if (found == types.end()) found = types.find(name.substr(0, name.rfind(Patch::kLaterProduct)));
    if (layer.integer || found == types.end()) continue;
    layer.why = {.reason = absl::StrCat("it lies within a ", found->second, " that stays whole"),
                 .hint = "--allow open-composite shows what keeps each of its products in float"};
  }
}

}  // namespace lowbit
