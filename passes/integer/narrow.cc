// A layer whose sums are not proved to fit the target's accumulator gets one that overflows as the
// target's does. A bias is added afterwards, in full width.
#include "lowbit/ir/ops/decomposition.h"
#include "lowbit/ir/ops/narrow_sums.h"
#include "lowbit/passes/analysis/ranges.h"
#include "lowbit/passes/integer/rewrites.h"
#include "lowbit/passes/quantization/layer.h"

namespace lowbit {

absl::StatusOr<Outcome> NarrowAccumulator(const RuleContext& context, NodeId node) {
  const Graph& graph = context.graph;
  const Target& target = context.target;
  const Op& op = graph.op(node);
  if (!target.overflow || !target.accumulator_bits || !IsContraction(op) ||
      AccumulatorOf(op) != nullptr)
    return NoMatch{};
  const LayerOperands in = OperandsOfLayer(graph, node);
  const ElementType result = graph.element(graph.output(node));
  if (!IsInteger(result) || !IsInteger(graph.element(in.a))) return NoMatch{};
  const std::optional<Interval> sums = context.ranges.Sums(node);
  if (sums && target.AccumulatorRange().Contains(*sums)) return NoMatch{};
  Patch patch(graph);
  if (in.requantized) {
    LOWBIT_RETURN_IF_ERROR(patch.Decompose(node));
    return patch;
  }

  const Accumulator accumulator{*target.accumulator_bits, *target.overflow};
  const ElementType type = accumulator.bits > 32 ? ElementType::kI64 : target.accumulator;
  ValueId narrow = kNoValue;
  if (const auto* matmul = op.As<MatMul>()) {
    NarrowMatMul layer{*matmul, accumulator};
    layer.product.type = type;
    narrow = patch.AddInPlaceOf(node, layer, graph.inputs(node));
  } else {
    NarrowConvolution layer{*op.As<Convolution>(), accumulator};
    layer.product.type = type;
    narrow = patch.AddInPlaceOf(node, layer, {in.a, in.b, kNoValue, in.a_zero, in.b_zero});
  }
  narrow = patch.ConvertTo(narrow, result);
  if (in.bias != kNoValue) {
    narrow = patch.Add(kAdd, {narrow, AlongAxis(patch, in.bias, graph.shape(in.b).rank() - 2)});
  }
  patch.Replace(graph.output(node), narrow);
  return Lossy{std::move(patch)};
}

}  // namespace lowbit
