#include "lowbit/passes/analysis/saturation.h"

#include "lowbit/ir/ops/contraction.h"
#include "lowbit/ir/ops/pairs.h"
#include "lowbit/passes/quantization/layer.h"

namespace lowbit {

bool CanSaturate(const Graph& graph, const Ranges& ranges, NodeId layer, bool depthwise_too) {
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
    return Factor{graph.shape(codes), ranges.Codes(codes).value_or(kAnyNumber),
                  tensor ? *tensor : Tensor()};
  };
  Factor data = stored(in.a);
  // Padding reads the zero point.
  if (convolution != nullptr && in.a_zero != kNoValue)
    data.codes = Hull(data.codes, stored(in.a_zero).codes);
  return PairsCanSaturate(graph.op(layer), data, stored(in.b));
}

}  // namespace lowbit
