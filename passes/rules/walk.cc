#include "lowbit/passes/rules/walk.h"

namespace lowbit {

absl::Status ForEachNode(const Graph& graph, absl::FunctionRef<absl::Status(NodeId)> visit) {
  for (int index = 0; index < graph.node_capacity(); ++index) {
    if (graph.contains(NodeId{index})) LOWBIT_RETURN_IF_ERROR(visit(NodeId{index}));
  }
  return absl::OkStatus();
}

void ForEachNodeWithin(const Graph& graph, absl::FunctionRef<void(const Graph&, NodeId)> visit) {
  for (const NodeId node : graph.Order()) {
    visit(graph, node);
    if (graph.inputs(node).empty()) continue;
    for (const Body& body : graph.op(node).bodies()) ForEachNodeWithin(*body.graph, visit);
  }
}

}  // namespace lowbit
