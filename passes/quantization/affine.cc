#include "lowbit/passes/quantization/affine.h"

#include <array>
#include <cmath>

#include "lowbit/ir/ops/elementwise.h"
#include "lowbit/ir/ops/normalization.h"

namespace lowbit {

std::optional<Dequantized> MatchAffine(const Graph& graph, ValueId value) {
  const auto* binary = graph.Match<Binary>(value);
  if (binary == nullptr) return MatchDequantize(graph, value);
  if (!IsFloat(graph.element(value))) return std::nullopt;
  const ValueSpan in = graph.inputs(graph.producer(value));
  const bool constant_first = graph.constant(in[1]) == nullptr;
  const ValueId data = in[constant_first ? 1 : 0];
  const ValueId constant = in[constant_first ? 0 : 1];
  if (graph.constant(constant) == nullptr || graph.shape(data) != graph.shape(value)) return {};
  const std::optional<Param> c = FiniteParam(graph, constant);
  if (!c || !c->FitsIn(graph.shape(data))) return std::nullopt;
  if (!graph.shape(data).ranked() && graph.shape(constant).rank() > 0) return std::nullopt;
  if (binary->kind == kAdd.kind) return Dequantized{data, {.zero = 0 - *c}};
  if (binary->kind == kMultiply.kind) return Dequantized{data, {.scale = *c}};
  if (binary->kind != kSubtract.kind) return std::nullopt;
  return Dequantized{data, {.scale = constant_first ? -1 : 1, .zero = *c}};
}

std::optional<Affine> MatchScaleShift(const Graph& graph, ValueId value) {
  if (graph.Match<Binary>(value) != nullptr) {
    const std::optional<Dequantized> step = MatchAffine(graph, value);
    if (!step) return std::nullopt;
    return Affine{step->codes, step->grid.scale, 0 - step->grid.zero * step->grid.scale};
  }
  if (graph.Match<ScaleShift>(value) == nullptr) return std::nullopt;
  const NodeId node = graph.producer(value);
  const ValueId x = graph.input(node, 0);
  const std::optional<Param> scale = RealConstant(graph, graph.input(node, 1));
  const std::optional<Param> shift =
      graph.input(node, 2) == kNoValue ? Param(0) : RealConstant(graph, graph.input(node, 2));
  if (!scale || !shift || graph.shape(x) != graph.shape(value)) return std::nullopt;
  return Affine{x, *scale, *shift};
}

// (x - mean) / sqrt(variance + epsilon) * gamma + beta == x * a + (beta - mean * a)
std::optional<Affine> MatchBatchNorm(const Graph& graph, NodeId node) {
  const ValueId x = graph.input(node, 0);
  std::vector<Param> channel;
  for (const ValueId value : graph.inputs(node).subspan(1)) {
    const std::optional<Param> list = RealConstant(graph, value);
    if (!list || graph.shape(x).rank() < 2) return std::nullopt;
    Ints extents(graph.shape(x).rank(), 1);
    extents[1] = list->size();
    channel.emplace_back(extents, Param::Reals(list->values().begin(), list->values().end()));
  }
  const double epsilon = graph.Match<BatchNorm>(node)->epsilon;
  const Param scale = channel[0] / channel[3].Map([&](double v) { return std::sqrt(v + epsilon); });
  return Affine{x, scale, channel[1] - channel[2] * scale};
}

std::optional<Interval> ClampLimits(const Graph& graph, NodeId node) {
  const Op& op = graph.op(node);
  if (!op.Is(kMinimum) && !op.Is(kMaximum) && !op.Is(kRelu) && !op.As<Clamp>()) return std::nullopt;
  if (op.Is(kRelu)) return Interval{0, HUGE_VAL};
  // The operands that hold the low and the high bound.
  std::array<ValueId, 2> bounds = {graph.input(node, 1), graph.input(node, 2)};
  if (op.Is(kMinimum)) std::swap(bounds[0], bounds[1]);

  Interval limits{-HUGE_VAL, HUGE_VAL};
  for (const int side : {0, 1}) {
    const ValueId operand = bounds[side];
    if (operand == kNoValue) continue;
    if (graph.shape(operand).elements() != 1 ||
        graph.shape(operand).rank() > graph.shape(graph.input(node, 0)).rank()) {
      return std::nullopt;
    }
    const std::optional<Param> bound =
        graph.constant(operand) ? Param::Of(graph, operand) : RealConstant(graph, operand);
    if (!bound) return std::nullopt;
    (side == 0 ? limits.low : limits.high) = bound->scalar();
  }
  const bool ordered =
      limits.low <= limits.high && limits.low < HUGE_VAL && limits.high > -HUGE_VAL;
  return ordered ? std::optional(limits) : std::nullopt;
}

bool Enlarges(const Shape& constant, const Shape& data) {
  if (constant.rank() > data.rank()) return true;
  for (int axis = 1; axis <= constant.rank(); ++axis) {
    const Dim& extent = constant[constant.rank() - axis];
    if (!extent.SameAs(1) && !extent.SameAs(data[data.rank() - axis])) return true;
  }
  return false;
}

std::optional<Param> ConstantOperand(const Graph& graph, NodeId node, int port, int data) {
  if (graph.input(node, port) == kNoValue) return 0;
  std::optional<Param> constant = RealConstant(graph, graph.input(node, port));
  return constant && !Enlarges(graph.shape(graph.input(node, port)),
                               graph.shape(graph.input(node, data)))
             ? constant
             : std::nullopt;
}

}  // namespace lowbit
