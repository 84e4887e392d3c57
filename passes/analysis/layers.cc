#include "lowbit/passes/analysis/layers.h"

#include "lowbit/ir/ops/contraction.h"

namespace lowbit {

LayerOperands OperandsOfLayer(const Graph& graph, NodeId layer) {
  const auto in = [&](int port) { return graph.input(layer, port); };
  if (graph.Match<MatMul>(layer)) return {in(0), in(1), in(2), in(3)};
  if (graph.Match<Convolution>(layer)) return {in(0), in(1), in(3), in(4), in(2)};
  if (graph.Match<Gemm>(layer)) return {in(0), in(1)};
  return {in(0), in(3), in(2), in(5), in(8), /*requantized=*/true};
}

void ForEachNodeWithin(const Graph& graph, absl::FunctionRef<void(const Graph&, NodeId)> visit) {
  for (const NodeId node : graph.Order()) {
    visit(graph, node);
    if (graph.inputs(node).empty()) continue;
    for (const Body& body : graph.op(node).bodies()) ForEachNodeWithin(*body.graph, visit);
  }
}

}  // namespace lowbit
