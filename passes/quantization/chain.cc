#include "lowbit/passes/quantization/chain.h"

#include "absl/algorithm/container.h"
#include "lowbit/ir/ops/contraction.h"
#include "lowbit/ir/ops/elementwise.h"
#include "lowbit/passes/quantization/elements.h"
#include "lowbit/passes/rules/walk.h"

namespace lowbit {
namespace {

using StepKind = ChainStep::Kind;

// The extent of `other` on the axis that meets `axis` of `data` in broadcasting.
Dim ExtentAgainst(const Shape& other, const Shape& data, int axis) {
  const int own = axis - (data.rank() - other.rank());
  return own < 0 ? Dim(1) : other[own];
}

bool IsParameterOf(const Graph& graph, ValueId parameter, ValueId data) {
  const Shape& small = graph.shape(parameter);
  const Shape& large = graph.shape(data);
  if (!small.ranked() || small.rank() > large.rank()) return false;
  bool repeats = !large.ranked() || (graph.constant(parameter) && !graph.constant(data));
  for (int axis = 0; axis < large.rank(); ++axis) {
    const bool single = ExtentAgainst(small, large, axis) == Dim(1);
    if (!single && large[axis] == Dim(1)) return false;
    repeats |= single && large[axis] != Dim(1);
  }
  return repeats;
}

std::optional<ChainStep> BinaryStep(const Graph& graph, ValueId output) {
  const NodeId node = graph.producer(output);
  const ValueSpan in = graph.inputs(node);
  const bool swapped = !IsParameterOf(graph, in[1], in[0]);
  if (swapped && !IsParameterOf(graph, in[0], in[1])) return std::nullopt;
  const auto step = [&](StepKind kind) {
    return ChainStep{kind, in[swapped ? 1 : 0], output, in[swapped ? 0 : 1]};
  };
  const Op& op = graph.op(node);
  if (op.Is(kMaximum)) return step(StepKind::kClamp);
  if (op.Is(kMinimum)) {
    ChainStep clamp = step(StepKind::kClamp);
    std::swap(clamp.operand, clamp.high);
    return clamp;
  }
  // Narrow integers wrap, and a quotient of integers truncates.
  const bool real = IsFloat(graph.element(output));
  if (!real && BitWidth(graph.element(output)) < 32) return std::nullopt;
  if (op.Is(kAdd)) return step(StepKind::kAdd);
  if (op.Is(kSubtract)) return step(swapped ? StepKind::kSubtractFrom : StepKind::kSubtract);
  if (op.Is(kMultiply) && real) return step(StepKind::kMultiply);
  if (op.Is(kDivide) && real && !swapped) return step(StepKind::kDivide);
  return std::nullopt;
}

// A Where that gives a constant wherever `compared` lies beyond that same constant.
struct Cutoff {
  ChainStep clamp;
  ValueId compared;
  Param bound;
};

std::optional<Cutoff> MatchCutoff(const Graph& graph, ValueId output) {
  using enum Binary::Kind;
  if (!graph.Match<Where>(output)) return std::nullopt;
  const ValueSpan in = graph.inputs(graph.producer(output));
  const auto* test = graph.Match<Binary>(in[0]);
  if (test == nullptr || test->kind < kLess || test->kind > kGreaterEqual) return std::nullopt;
  const ValueSpan sides = graph.inputs(graph.producer(in[0]));
  const bool bound_first = graph.constant(sides[1]) == nullptr;
  const bool bound_if_true = graph.constant(in[2]) == nullptr;
  const ValueId bound = in[bound_if_true ? 1 : 2];
  const ValueId data = in[bound_if_true ? 2 : 1];
  if (!IsParameterOf(graph, bound, data) || graph.shape(data) != graph.shape(output)) return {};
  std::optional<Param> value = RealConstant(graph, bound);
  if (!value || value != RealConstant(graph, sides[bound_first ? 0 : 1])) return std::nullopt;
  const bool true_below = (test->kind <= kLessEqual) != bound_first;
  ChainStep clamp = {StepKind::kClamp, data, output};
  (true_below == bound_if_true ? clamp.operand : clamp.high) = bound;
  return Cutoff{clamp, sides[bound_first ? 1 : 0], *std::move(value)};
}

std::optional<ChainStep> WhereStep(const Graph& graph, ValueId output) {
  const std::optional<Cutoff> outer = MatchCutoff(graph, output);
  if (!outer) return std::nullopt;
  if (outer->compared == outer->clamp.input) return outer->clamp;
  // In where(x > high, high, where(x < low, low, x)), both tests read x.
  const std::optional<Cutoff> inner = MatchCutoff(graph, outer->clamp.input);
  if (!inner || inner->compared != outer->compared || inner->clamp.input != outer->compared) {
    return std::nullopt;
  }
  const Interval gap = (outer->bound - inner->bound).Hull();
  const bool ordered = outer->clamp.high != kNoValue ? gap.low >= 0 : gap.high <= 0;
  const bool opposite = (outer->clamp.high == kNoValue) != (inner->clamp.high == kNoValue);
  return ordered && opposite ? std::optional(outer->clamp) : std::nullopt;
}

}  // namespace

std::optional<ChainStep> StepTo(const Graph& graph, ValueId output) {
  const NodeId node = graph.producer(output);
  const Op& op = graph.op(node);
  const ValueId input = graph.input(node, 0);
  if (op.As<Binary>()) return BinaryStep(graph, output);
  if (op.As<Where>()) return WhereStep(graph, output);
  if (op.As<Convert>()) return ChainStep{StepKind::kConvert, input, output};
  if (op.Is(kNegate) && IsFloat(graph.element(output))) {
    return ChainStep{StepKind::kSubtractFrom, input, output};
  }
  if (!op.As<Clamp>() && !op.Is(kRelu)) return std::nullopt;
  return ChainStep{StepKind::kClamp, input, output, graph.input(node, 1), graph.input(node, 2)};
}

std::optional<ChainStep> StepAt(const Graph& graph, Use use) {
  if (graph.output_count(use.node) != 1) return std::nullopt;
  const std::optional<ChainStep> step = StepTo(graph, graph.output(use.node));
  return step && step->input == graph.input(use.node, use.port) ? step : std::nullopt;
}

std::optional<Param> ConstantOf(const Graph& graph, const ChainStep& step) {
  if (step.kind == StepKind::kClamp || step.kind == StepKind::kConvert) return std::nullopt;
  if (step.operand == kNoValue) return Param(0);
  const std::optional<Param> constant = RealConstant(graph, step.operand);
  return constant && constant->FitsIn(graph.shape(step.input)) ? constant : std::nullopt;
}

std::optional<Limits> BoundsOf(const Graph& graph, const ChainStep& step) {
  if (step.kind != StepKind::kClamp) return std::nullopt;
  const bool relu = graph.op(graph.producer(step.output)).Is(kRelu);
  Limits bounds = {relu ? 0 : -kInfinity, kInfinity};
  for (const auto& [value, bound] :
       {std::pair(step.operand, &bounds.low), std::pair(step.high, &bounds.high)}) {
    if (value == kNoValue) continue;
    std::optional<Param> constant = RealConstant(graph, value);
    if (!constant && graph.shape(value).elements() == 1) constant = Param::Of(graph, value);
    if (!constant || !constant->FitsIn(graph.shape(step.input))) return std::nullopt;
    *bound = *std::move(constant);
  }
  const bool ordered = (bounds.high - bounds.low).All([](double width) { return width >= 0; });
  return ordered ? std::optional(bounds) : std::nullopt;
}

bool FeedsLayer(const Graph& graph, ValueId value, bool through_clamps) {
  for (Walk walk(value); const ValueId next : walk) {
    for (const Use use : graph.uses(next)) {
      const Op& op = graph.op(use.node);
      if (IsContraction(op) && use.port < 2) return true;
      const std::optional<ChainStep> step = StepAt(graph, use);
      const bool passes = step ? through_clamps || step->kind != StepKind::kClamp
                               : op.traits().data.contains(use.port) &&
                                     (op.As<Dequantize>() || op.preserves_codes());
      if (!passes) continue;
      for (const ValueId output : graph.outputs(use.node)) walk.Add(output);
    }
  }
  return false;
}

bool IsMadeWith(const Graph& graph, ValueId data, ValueId other) {
  Walk sources(other);
  for (const ValueId source : sources) {
    const NodeId node = graph.producer(source);
    if (!graph.op(node).traits().elementwise) continue;
    const auto varies = [&](ValueId in) { return in != kNoValue && graph.shape(in) != Shape(); };
    const ValueSpan in = graph.inputs(node);
    if (absl::c_count_if(in, varies) == 1) sources.Add(*absl::c_find_if(in, varies));
  }
  for (Walk walk(data); const ValueId value : walk) {
    if (absl::c_linear_search(sources.values(), value)) return true;
    if (!graph.op(graph.producer(value)).traits().elementwise) continue;
    for (const ValueId input : graph.inputs(graph.producer(value))) {
      if (input != kNoValue && graph.constant(input) == nullptr) walk.Add(input);
    }
  }
  return false;
}

bool BroadcastsInto(const Graph& graph, ValueId other, ValueId data) {
  const Shape& small = graph.shape(other);
  const Shape& large = graph.shape(data);
  bool sure = small.ranked() && small.rank() <= large.rank();
  for (int axis = 0; sure && axis < large.rank(); ++axis) {
    const Dim extent = ExtentAgainst(small, large, axis);
    sure = extent == Dim(1) || extent.SameAs(large[axis]);
  }
  return sure || IsMadeWith(graph, data, other);
}

}  // namespace lowbit
