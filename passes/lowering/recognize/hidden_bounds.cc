#include "lowbit/passes/lowering/recognize/hidden_bounds.h"

#include "absl/algorithm/container.h"
#include "lowbit/ir/ops/elementwise.h"
#include "lowbit/ir/ops/reduction.h"
#include "lowbit/ir/ops/reshaping.h"
#include "lowbit/passes/quantization/chain.h"
#include "lowbit/passes/quantization/elements.h"
#include "lowbit/passes/rules/walk.h"

namespace lowbit {
namespace {

std::optional<double> PositiveScalar(const Graph& graph, ValueId value) {
  const std::optional<Param> constant = RealConstant(graph, value);
  if (!constant || !constant->is_scalar() || constant->scalar() <= 0) return std::nullopt;
  return constant->scalar();
}

// What a step multiplies by, if that is one positive number.
std::optional<double> FactorOfStep(const Graph& graph, const ChainStep& step) {
  const auto constant = step.scales() ? PositiveScalar(graph, step.operand) : std::nullopt;
  return constant && step.kind == ChainStep::Kind::kDivide ? 1 / *constant : constant;
}

// What a divisor is at least: `factor` times `statistic`.
struct LeastDivisor {
  ValueId statistic;
  double factor = 1;
};

// With `inverted`, the divisor is 1 / value.
std::optional<LeastDivisor> TraceDivisor(const Graph& graph, ValueId divisor, bool inverted) {
  double factor = 1;
  for (Walk walk(divisor); const ValueId value : walk) {
    const NodeId node = graph.producer(value);
    const Op& op = graph.op(node);
    const ValueId first = graph.input(node, 0);
    const std::optional<ChainStep> step = StepTo(graph, value);
    if (const auto number = op.Is(kDivide) ? PositiveScalar(graph, first) : std::nullopt) {
      factor *= std::exchange(inverted, !inverted) ? 1 / *number : *number;
      walk.Add(graph.input(node, 1));
    } else if (op.Is(Unary{Unary::Kind::kReciprocal})) {
      inverted = !inverted;
      walk.Add(first);
    } else if (op.As<Reshape>() || op.As<Unsqueeze>()) {
      walk.Add(first);
    } else if (const auto scaling = step ? FactorOfStep(graph, *step) : std::nullopt) {
      factor *= inverted ? 1 / *scaling : *scaling;
      walk.Add(step->input);
    } else if (inverted) {
      return std::nullopt;
    } else if (step &&
               (step->kind == ChainStep::Kind::kClamp ? step->high == kNoValue
                                                      : step->kind == ChainStep::Kind::kAdd &&
                                                            PositiveScalar(graph, step->operand))) {
      walk.Add(step->input);  // An epsilon only enlarges the divisor.
    } else {
      return LeastDivisor{value, factor};
    }
  }
  return std::nullopt;
}

// The data that `statistic` is such an extreme of, if `placed` lays it along the same axes.
ValueId ReducedData(const Graph& graph, ValueId statistic, Reduce::Kind kind, ValueId placed) {
  if (graph.Match<Reshape>(statistic) || graph.Match<Unsqueeze>(statistic)) {
    if (graph.shape(statistic) != graph.shape(placed)) return kNoValue;
    statistic = graph.input(statistic, 0);
  }
  const auto* reduce = graph.Match<Reduce>(statistic);
  if (reduce == nullptr || reduce->kind != kind) return kNoValue;
  const NodeId node = graph.producer(statistic);
  const ValueId data = graph.input(node, 0);
  const std::optional<Ints> axes = reduce->Axes(graph.operands(node));
  if (!axes) return kNoValue;
  Shape kept = graph.shape(data);
  for (const int64_t axis : *axes) kept[axis] = 1;
  const Shape& found = graph.shape(placed);
  return found == kept || (found.elements() == 1 && kept.elements() == 1) ? data : kNoValue;
}

// The range of x / statistic.
Interval RangeOfShare(const Graph& graph, ValueId x, ValueId statistic, ValueId placed) {
  using enum Reduce::Kind;
  if (const ValueId sizes = ReducedData(graph, statistic, kMax, placed); sizes != kNoValue) {
    const NodeId abs = graph.producer(sizes);
    const bool own = graph.op(abs).Is(Unary{Unary::Kind::kAbs}) && graph.input(abs, 0) == x;
    return own ? Interval{-1, 1} : kAnyNumber;
  }
  const NodeId spread = graph.producer(statistic);
  const NodeId lifted = graph.producer(x);
  if (!graph.op(spread).Is(kSubtract) || !graph.op(lifted).Is(kSubtract)) return kAnyNumber;
  const ValueId data = graph.input(lifted, 0);
  const ValueId least = graph.input(lifted, 1);
  const bool own = ReducedData(graph, least, kMin, least) == data &&
                   ReducedData(graph, graph.input(spread, 0), kMax, placed) == data &&
                   ReducedData(graph, graph.input(spread, 1), kMin, least) == data &&
                   graph.shape(least) == graph.shape(placed);
  return own ? Interval{0, 1} : kAnyNumber;
}

// The range of x / divisor, or of x times its inverse. x may have been scaled first.
Interval RangeUnderOwnScale(const Graph& graph, ValueId value) {
  const std::optional<ChainStep> division = StepTo(graph, value);
  if (!division || !division->scales() || graph.constant(division->operand)) return kAnyNumber;
  const std::optional<LeastDivisor> divisor =
      TraceDivisor(graph, division->operand, division->kind == ChainStep::Kind::kMultiply);
  if (!divisor) return kAnyNumber;
  double factor = 1 / divisor->factor;
  for (Walk walk(division->input); const ValueId x : walk) {
    const Interval share = RangeOfShare(graph, x, divisor->statistic, division->operand);
    if (share != kAnyNumber) return share * Interval{factor, factor};
    const std::optional<ChainStep> step = StepTo(graph, x);
    const std::optional<double> scaling = step ? FactorOfStep(graph, *step) : std::nullopt;
    if (!scaling) break;
    factor *= *scaling;
    walk.Add(step->input);
  }
  return kAnyNumber;
}

// |x| - |x + a| lies within ±a.
Interval RangeOfSizeDifference(const Graph& graph, ValueId value) {
  const auto inside_abs = [&](int port) {
    const ValueId size = graph.input(value, port);
    return graph.op(size).Is(Unary{Unary::Kind::kAbs}) ? graph.input(size, 0) : kNoValue;
  };
  if (!graph.op(value).Is(kSubtract)) return kAnyNumber;
  for (const int port : {0, 1}) {
    const auto step = inside_abs(port) != kNoValue ? StepTo(graph, inside_abs(port)) : std::nullopt;
    if (!step || !step->shifts() || step->input != inside_abs(1 - port)) continue;
    if (const std::optional<Param> shift = ConstantOf(graph, *step))
      return {-Magnitude(*shift), Magnitude(*shift)};
  }
  return kAnyNumber;
}

}  // namespace

Interval HiddenRange(const Graph& graph, ValueId value) {
  // value == scale * x + shift, for each x on the way up.
  double scale = 1;
  double shift = 0;
  for (Walk walk(value); const ValueId x : walk) {
    Interval range = RangeUnderOwnScale(graph, x);
    if (range == kAnyNumber) range = RangeOfSizeDifference(graph, x);
    if (range != kAnyNumber) {
      // Room for the few roundings on the way.
      const ElementType type = graph.element(value);
      const double error = (type == ElementType::kBF16  ? 0x1p-6
                            : type == ElementType::kF16 ? 0x1p-9
                                                        : 0x1p-20) *
                           Magnitude(range) * scale;
      return range * Interval{scale, scale} + Interval{shift - error, shift + error};
    }
    const std::optional<ChainStep> step = StepTo(graph, x);
    const std::optional<Param> constant = step ? ConstantOf(graph, *step) : std::nullopt;
    if (!constant || !constant->is_scalar()) break;
    if (step->shifts()) {
      shift += scale * constant->scalar() * (step->kind == ChainStep::Kind::kAdd ? 1 : -1);
    } else if (const std::optional<double> factor = FactorOfStep(graph, *step)) {
      scale *= *factor;
    } else {
      break;
    }
    walk.Add(step->input);
  }
  return kAnyNumber;
}

}  // namespace lowbit
