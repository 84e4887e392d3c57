#include "lowbit/passes/lowering/recognize/written_quantizer.h"

#include <cmath>

#include "absl/algorithm/container.h"
#include "lowbit/ir/ops/elementwise.h"
#include "lowbit/ir/ops/expansion.h"
#include "lowbit/passes/analysis/ranges.h"
#include "lowbit/passes/lowering/recognize/hidden_bounds.h"
#include "lowbit/passes/quantization/elements.h"
#include "lowbit/passes/rules/walk.h"

namespace lowbit {
namespace {

using StepKind = ChainStep::Kind;

std::optional<Quantize::Rounding> RoundingOf(const Op& op) {
  using enum Unary::Kind;
  if (op.Is(Unary{kRound})) return Quantize::Rounding::kHalfEven;
  if (op.Is(Unary{kFloor})) return Quantize::Rounding::kFloor;
  if (op.Is(Unary{kCeil})) return Quantize::Rounding::kCeil;
  return std::nullopt;
}

double RoundAs(Quantize::Rounding rounding, double x) {
  if (rounding == Quantize::Rounding::kHalfEven) return std::nearbyint(x);
  return rounding == Quantize::Rounding::kFloor ? std::floor(x) : std::ceil(x);
}

bool MakesWhole(const Graph& graph, NodeId node) {
  const Op& op = graph.op(node);
  if (op.As<Convert>()) {
    const ElementType from = graph.element(graph.input(node, 0));
    const ElementType to = graph.element(graph.output(node));
    return from == ElementType::kBool || (IsFloat(from) && IsInteger(to));
  }
  return RoundingOf(op) || op.Is(Unary{Unary::Kind::kSign});
}

bool KeepsWhole(const Op& op) {
  return op.traits().selects || op.As<Convert>() || op.Is(kAdd) || op.Is(kSubtract) ||
         op.Is(kMultiply) || op.Is(kNegate) || op.Is(Unary{Unary::Kind::kAbs});
}

bool IsUnit(const Param& scale) { return scale.Is(1) || scale.Is(-1); }

// Whether `value` is a constant of whole numbers, or integers that are only shifted or negated.
bool IsGivenWhole(const Graph& graph, ValueId value) {
  if (graph.constant(value) != nullptr) {
    const std::optional<Param> constant = RealConstant(graph, value);
    return constant && constant->IsIntegral();
  }
  if (!graph.Match<Dequantize>(value) || graph.shape(graph.input(value, 1)).elements() != 1)
    return false;
  const std::optional<Dequantized> input = MatchDequantize(graph, value);
  return input && IsInteger(graph.element(input->codes)) && IsUnit(input->grid.scale) &&
         input->grid.zero.IsIntegral();
}

bool IsFinite(const Interval& range) { return std::isfinite(Width(range)); }

// The size up to which `type` holds every whole number.
double LargestExact(ElementType type) {
  if (type == ElementType::kF16) return 2048;
  return type == ElementType::kBF16 ? 256 : 0x1p24;
}

// The step of the one op that computes with `value`. The tests of a Where do not count.
std::optional<ChainStep> OnlyStepFrom(const Graph& graph, ValueId value) {
  std::optional<Use> only;
  for (const Use use : graph.uses(value)) {
    const bool tests = graph.Match<Binary>(use.node) != nullptr &&
                       graph.element(graph.output(use.node)) == ElementType::kBool;
    if (tests || graph.Match<ShapeOf>(use.node)) continue;
    if (only) return std::nullopt;
    only = use;
  }
  return only ? StepAt(graph, *only) : std::nullopt;
}

// What follows the rounding: codes = clamp(rounded + zero, limits), which `grid` decodes to `end`.
struct ChainTail {
  ValueId end;
  Param zero;
  Interval limits = kAnyNumber;
  Grid grid;
  double room = 0;  // Every type on the way holds the whole numbers up to this size.
};

// Extends `tail` by an arithmetic step with a constant.
bool TakeArithmetic(const ChainStep& step, const Param& constant, ChainTail& tail) {
  Grid& grid = tail.grid;
  if (step.scales()) {
    grid.scale = step.kind == StepKind::kDivide ? grid.scale / constant : grid.scale * constant;
    return grid.scale.All([](double s) { return std::isnormal(static_cast<float>(s)); });
  }
  const Param shift = step.kind == StepKind::kAdd ? constant : 0 - constant;
  if (step.shifts() && tail.limits == kAnyNumber && grid == Grid() && shift.IsIntegral()) {
    tail.zero = tail.zero + shift;
    return true;
  }
  grid.zero = grid.zero - shift / grid.scale;
  if (step.kind == StepKind::kSubtractFrom) grid.scale = 0 - grid.scale;
  return true;
}

// The codes that decode to these bounds, if they are the same for all channels.
std::optional<Interval> CodesOfBounds(const Limits& bounds, const Grid& grid) {
  const auto code = [&](const Param& bound) {
    const Param steps = bound / grid.scale + grid.zero;
    return grid.scale.Is(1) ? steps : SnapDerived(steps);
  };
  const Param low = code(bounds.low);
  const Param high = code(bounds.high);
  if (!low.is_scalar() || !high.is_scalar()) return std::nullopt;
  return Hull({low.scalar(), low.scalar()}, high.scalar());
}

// Follows the steps from `rounded` to the last clamp. Says `why` if a bound is no code.
ChainTail FollowTail(const Graph& graph, ValueId rounded, std::optional<Declined>& why) {
  ChainTail kept = {.end = rounded, .room = LargestExact(graph.element(rounded))};
  ChainTail tail = kept;
  for (Walk walk(rounded); const ValueId value : walk) {
    const std::optional<ChainStep> step = OnlyStepFrom(graph, value);
    if (!step) break;
    const ElementType type = graph.element(step->output);
    const bool is_codes = tail.grid == Grid();
    if (step->kind == StepKind::kConvert) {
      if (is_codes && IsInteger(type) && BitWidth(type) < 32) return tail;
      if (!is_codes || BitWidth(type) < 16 || !(IsFloat(type) || IsSigned(type))) break;
      tail.room = std::min(tail.room, LargestExact(type));
    } else if (const std::optional<Param> constant = ConstantOf(graph, *step)) {
      if (!TakeArithmetic(*step, *constant, tail)) break;
    } else {
      const std::optional<Limits> bounds = BoundsOf(graph, *step);
      const auto codes = bounds ? CodesOfBounds(*bounds, tail.grid) : std::nullopt;
      if (!codes || !(is_codes || IsFloat(type))) break;
      if (codes->low != std::floor(codes->low) || codes->high != std::floor(codes->high)) {
        why = {.code = "clamp-between-codes",
               .reason = absl::StrCat("its clamp ends at ", codes->low, " and ", codes->high,
                                      " steps, so not every result is a whole number of steps"),
               .hint = "clamp before rounding, or to multiples of the step"};
        break;
      }
      tail.limits = Clamped(tail.limits, *codes);
    }
    tail.end = step->output;
    walk.Add(tail.end);
    if (step->kind == StepKind::kClamp) kept = tail;
  }
  return kept;
}

// What a Quantize would divide by to give the same bits as `step`.
std::optional<Param> ExactDivisor(const ChainStep& step, const Param& constant) {
  const auto usable = [&](double x) {
    int exponent = 0;
    return x > 0x1p-100 && x < 0x1p100 &&
           (step.kind == StepKind::kDivide || std::frexp(x, &exponent) == 0.5);
  };
  if (!step.scales() || !constant.All(usable)) return std::nullopt;
  return step.kind == StepKind::kDivide ? constant : 1 / constant;
}

// Takes into `quantizer` the steps above its data that it computes alike. A clamp passes through
// every monotone step, rounded or not, so it becomes a limit on the codes.
void AbsorbHead(const Graph& graph, WrittenQuantizer& quantizer, Interval& limits) {
  const ElementType type = graph.element(quantizer.data);
  Grid& grid = quantizer.encoding;
  Quantize& op = quantizer.op;
  const auto code = [&](const Param& bound) {
    const Param steps = (bound / grid.scale).RoundedTo(type);
    const auto round = [&](double x) { return RoundAs(op.rounding, x); };
    return op.zero_first ? (steps + grid.zero).RoundedTo(type).Map(round)
                         : steps.Map(round) + grid.zero;
  };
  for (Walk walk(quantizer.data); const ValueId value : walk) {
    const std::optional<ChainStep> step = StepTo(graph, value);
    if (!step) return;
    const bool scaled = !grid.scale.Is(1);
    if (const std::optional<Limits> bounds = BoundsOf(graph, *step)) {
      const Param low = code(bounds->low);
      const Param high = code(bounds->high);
      // An activation above a whole quantizer is no part of it.
      if ((scaled && IsFinite(limits)) || !low.is_scalar() || !high.is_scalar()) return;
      limits = Clamped({low.scalar(), high.scalar()}, limits);
    } else {
      // A Quantize does not round its steps to half precision.
      const std::optional<Param> constant = ConstantOf(graph, *step);
      if (!constant || scaled || type != WorkingType(type)) return;
      if (std::optional<Param> divisor = ExactDivisor(*step, *constant)) {
        grid.scale = *std::move(divisor);
      } else if (step->shifts() && grid.zero.Is(0) &&
                 (constant->is_scalar() || constant->IsIntegral())) {
        grid.zero = step->kind == StepKind::kAdd ? *constant : 0 - *constant;
        op.zero_first = true;
      } else {
        return;
      }
    }
    quantizer.data = step->input;
    walk.Add(quantizer.data);
  }
}

// The whole numbers that `rounded` can hold.
Interval RangeOfRounded(const RuleContext& context, ValueId rounded) {
  const NodeId node = context.graph.producer(rounded);
  const std::optional<Quantize::Rounding> rounding = RoundingOf(context.graph.op(node));
  if (!rounding) {
    const Interval range = context.ranges[rounded];
    return {std::ceil(range.low), std::floor(range.high)};
  }
  const ValueId input = context.graph.input(node, 0);
  Interval range = HiddenRange(context.graph, input);
  if (!IsFinite(range)) range = context.ranges[input];
  return {RoundAs(*rounding, range.low), RoundAs(*rounding, range.high)};
}

// Whether steps scale `value` back. That tells a quantizer from the arithmetic of indices.
bool IsScaledBack(const Graph& graph, ValueId value) {
  for (Walk walk(value); const ValueId next : walk) {
    for (const Use use : graph.uses(next)) {
      if (use.port == 0 && graph.Match<Dequantize>(use.node)) return true;
      const std::optional<ChainStep> step = StepAt(graph, use);
      if (step && step->scales()) return true;
      if (step) walk.Add(step->output);
    }
  }
  return false;
}

// Moves the end past the conversions that hold every code.
void SkipConversions(const Graph& graph, WrittenQuantizer& quantizer) {
  const Interval codes = quantizer.op.codes();
  for (Walk walk(quantizer.end); const ValueId value : walk) {
    const std::optional<ChainStep> step = OnlyStepFrom(graph, value);
    if (!step || step->kind != StepKind::kConvert || quantizer.decoding != Grid()) return;
    const ElementType type = graph.element(step->output);
    const bool holds = IsInteger(type) ? RangeOf(type).Contains(codes)
                                       : IsFloat(type) && BitWidth(type) >= 16 &&
                                             Magnitude(codes) <= LargestExact(type);
    if (!holds) return;
    quantizer.end = step->output;
    walk.Add(quantizer.end);
  }
}

// Whether `value` is converted from or to narrow integers, and so is codes already.
bool IsStoredAsCodes(const Graph& graph, ValueId value) {
  const auto narrow = [&](ValueId other) {
    return IsInteger(graph.element(other)) && BitWidth(graph.element(other)) <= 16;
  };
  if (graph.Match<Convert>(value) && narrow(graph.input(graph.producer(value), 0))) return true;
  return absl::c_any_of(graph.uses(value), [&](Use use) {
    return graph.Match<Convert>(use.node) && narrow(graph.output(use.node));
  });
}

}  // namespace

bool IsRounded(const Graph& graph, ValueId value) {
  bool rounds = false;
  for (Walk walk(value); const ValueId next : walk) {
    const NodeId node = graph.producer(next);
    const Op& op = graph.op(node);
    if (MakesWhole(graph, node)) {
      rounds = true;
    } else if (KeepsWhole(op) && (op.traits().elementwise || next != value)) {
      rounds |= op.As<Where>() && graph.constant(graph.input(node, 1)) &&
                graph.constant(graph.input(node, 2));
      for (int port = 0; port < std::ssize(graph.inputs(node)); ++port) {
        if (op.traits().values().contains(port) && !walk.Add(graph.input(node, port))) return false;
      }
    } else if (!IsInteger(graph.element(next)) && !IsGivenWhole(graph, next)) {
      return false;
    }
  }
  if (!rounds) return false;
  // Codes less a rounded zero point are on their way back to reals.
  for (Walk walk(value); const ValueId next : walk) {
    if (graph.Match<Dequantize>(next)) return false;
    const std::optional<ChainStep> step = StepTo(graph, next);
    if (step && !MakesWhole(graph, graph.producer(next))) walk.Add(step->input);
  }
  return true;
}

std::optional<ElementType> TypeForCodes(const Interval& codes) {
  using enum ElementType;
  for (const ElementType type : {kU8, kI8, kU16, kI16}) {
    if (RangeOf(type).Contains(codes)) return type;
  }
  return std::nullopt;
}

std::variant<NoMatch, Declined, WrittenQuantizer> MatchWrittenQuantizer(const RuleContext& context,
                                                                        ValueId rounded) {
  const Graph& graph = context.graph;
  const NodeId node = graph.producer(rounded);
  const std::optional<Quantize::Rounding> rounding = RoundingOf(graph.op(node));
  const ElementType real = graph.element(rounded);
  if (!IsFloat(real) || BitWidth(real) < 16 || !IsRounded(graph, rounded) ||
      (!rounding && IsStoredAsCodes(graph, rounded))) {
    return NoMatch{};
  }
  std::optional<Declined> why;
  const ChainTail tail = FollowTail(graph, rounded, why);
  const bool feeds_layer = FeedsLayer(graph, tail.end);
  if (!feeds_layer && !(rounding && (!IsUnit(tail.grid.scale) || IsScaledBack(graph, tail.end)))) {
    return NoMatch{};
  }

  WrittenQuantizer quantizer = {
      .data = rounded, .encoding = {.zero = tail.zero}, .end = tail.end, .decoding = tail.grid};
  Interval limits = tail.limits;
  if (rounding) {
    quantizer.data = graph.input(node, 0);
    quantizer.op.rounding = *rounding;
    AbsorbHead(graph, quantizer, limits);
  }
  if (!IsFinite(limits)) {
    const Interval reach = Clamped(RangeOfRounded(context, rounded) + tail.zero.Hull(), limits);
    if (std::isinf(limits.low)) limits.low = reach.low;
    if (std::isinf(limits.high)) limits.high = reach.high;
  }
  const std::optional<ElementType> type = TypeForCodes(limits);
  if (type && Magnitude(Hull(limits, limits - tail.zero.Hull())) <= tail.room &&
      !CheckRepresentable(tail.grid, real)) {
    quantizer.op.type = *type;
    SetCodes(quantizer.op, limits);
    SkipConversions(graph, quantizer);
    return quantizer;
  }
  // After a zero point that is computed at run time, the chain is matched from there.
  const std::optional<ChainStep> next = OnlyStepFrom(graph, tail.end);
  if (!rounding || !feeds_layer ||
      (next && next->shifts() && IsRounded(graph, next->output) && !ConstantOf(graph, *next))) {
    return NoMatch{};
  }
  return why.value_or(
      Declined{.code = "codes-unbounded",
               .reason = absl::StrCat("its codes span [", limits.low, ", ", limits.high,
                                      "], which ", type ? ToString(real) : "no 16-bit integer",
                                      type ? " does not hold exactly" : " holds"),
               .hint = "clamp the rounded values to the range of the codes"});
}

}  // namespace lowbit
