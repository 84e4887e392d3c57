#include "lowbit/passes/analysis/layers.h"

#include "lowbit/ir/formats/pairs.h"
#include "lowbit/ir/ops/contraction.h"
#include "lowbit/passes/analysis/accumulator.h"
#include "lowbit/passes/analysis/codes.h"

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

bool CanSaturate(const Graph& graph, NodeId layer, bool depthwise_too) {
  const LayerOperands in = OperandsOfLayer(graph, layer);
  if (graph.element(in.a) != ElementType::kU8 || graph.element(in.b) != ElementType::kI8)
    return false;
  Op op = graph.op(layer);
  if (const auto* fused = op.As<RequantizedConvolution>())
    op = Convolution{.groups = fused->groups};
  const auto* convolution = op.As<Convolution>();
  if (!depthwise_too && convolution != nullptr && IsDepthwise(*convolution, graph.shape(in.b)))
    return false;
  const auto stored = [&](ValueId codes) {
    const Tensor* tensor = graph.constant(codes);
    return Factor{graph.shape(codes), CodeRange(graph, codes).value_or(kAnyNumber),
                  tensor ? *tensor : Tensor()};
  };
  Factor data = stored(in.a);
  // Padding reads the zero point.
  if (convolution != nullptr && in.a_zero != kNoValue)
    data.codes = Hull(data.codes, stored(in.a_zero).codes);
  return PairsCanSaturate(graph.op(layer), data, stored(in.b));
}

}  // namespace lowbit
