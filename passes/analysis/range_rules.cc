#include "lowbit/passes/analysis/range_rules.h"

#include <cmath>

#include "lowbit/ir/ops/elementwise.h"
#include "lowbit/ir/ops/expansion.h"
#include "lowbit/ir/ops/indexing.h"
#include "lowbit/ir/ops/normalization.h"
#include "lowbit/ir/ops/quantization.h"
#include "lowbit/ir/ops/recurrent.h"
#include "lowbit/ir/ops/reduction.h"
#include "lowbit/ir/ops/rescale.h"
#include "lowbit/ir/ops/resize.h"
#include "lowbit/ir/ops/slicing.h"
#include "lowbit/passes/analysis/ball.h"
#include "lowbit/passes/analysis/codes.h"
#include "lowbit/passes/analysis/intervals.h"

namespace lowbit {
namespace {

constexpr Interval kUnit = {-1, 1};
constexpr Interval kNotNegative = {0, kInfinity};

template <typename Function>
Interval Rising(const Interval& x, Function function) {
  return {function(x.low), function(x.high)};
}

Interval Larger(const Interval& a, const Interval& b) {
  return {std::max(a.low, b.low), std::max(a.high, b.high)};
}
Interval Smaller(const Interval& a, const Interval& b) {
  return {std::min(a.low, b.low), std::min(a.high, b.high)};
}
Interval Clamped(const Interval& x, const Interval& limits) {
  return Smaller(Larger(x, {limits.low, limits.low}), {limits.high, limits.high});
}
Interval Absolute(const Interval& x) {
  return {x.Contains(0) ? 0 : std::min(std::abs(x.low), std::abs(x.high)), Magnitude(x)};
}
Interval Outwards(const Interval& x) { return {std::floor(x.low), std::ceil(x.high)}; }
Interval Truncated(const Interval& x) {
  return Rising(x, [](double end) { return std::trunc(end); });
}

Interval Quotient(const Interval& a, const Interval& b) {
  if (b.Contains(0)) return kAnyNumber;
  Interval result = kNoNumber;
  for (const double x : {a.low, a.high}) {
    for (const double y : {b.low, b.high})
      result = Hull(result, std::isinf(x) && std::isinf(y) ? 0 : x / y);
  }
  return result;
}

class RangeRules {
 public:
  RangeRules(const Graph& graph, NodeId node, int result, absl::Span<const Interval> operands)
      : graph_(graph),
        node_(node),
        op_(graph.op(node)),
        result_(result),
        type_(graph.element(graph.output(node, result))),
        operands_(operands) {}

  std::optional<Interval> Range() const {
    if (const auto* unary = op_.As<Unary>()) return OfUnary(unary->kind);
    if (const auto* binary = op_.As<Binary>()) return OfBinary(binary->kind);
    if (op_.As<Convert>()) return IsInteger(type_) ? Truncated(in(0)) : in(0);
    if (op_.As<Where>()) return Hull(in(1), in(2));
    if (const auto* quantize = op_.As<Quantize>()) return OfQuantize(*quantize);
    if (const auto* rescale = op_.As<Rescale>()) return rescale->codes();
    if (op_.As<Dequantize>()) return InF32(InF32(InF32(in(0)) - InF32(in(2))) * in(1));
    if (op_.As<FakeQuantize>()) return Inexact(Hull(in(3), in(4)), 4);
    if (const auto* pool = op_.As<Pool>()) return OfPool(*pool);
    if (const auto* reduce = op_.As<Reduce>()) return OfReduce(*reduce);
    if (const auto* resize = op_.As<Resize>()) return OfResize(*resize);
    if (const auto* softmax = op_.As<Softmax>(); softmax && !softmax->log)
      return Inexact({0, 1}, 4);
    if (const auto* mvn = op_.As<Mvn>()) return OfMvn(*mvn);
    if (op_.As<Recurrent>()) return result_ < 2 ? Inexact(Hull(kUnit, in(5)), 1) : kAnyNumber;
    if (op_.As<ShapeOf>() || op_.As<ArgExtreme>()) return Interval{0, kMaxElements};
    return OfCopy();
  }

 private:
  Interval in(size_t port) const { return port < operands_.size() ? operands_[port] : Interval{}; }

  Interval Inexact(const Interval& range, double roundings) const {
    return WithRoundoff(range, type_, roundings, Magnitude(range));
  }

  // For a function that a library computes to within a few ulps of each result.
  Interval Approximate(const Interval& range) const {
    return {WithRoundoff(range, type_, 8, std::abs(range.low)).low,
            WithRoundoff(range, type_, 8, std::abs(range.high)).high};
  }

  // Rounding keeps order, so the ends of a range round like any other value.
  Interval InF32(const Interval& range) const {
    const bool wide =
        type_ == ElementType::kF64 || graph_.element(graph_.input(node_, 0)) == ElementType::kF64;
    return wide ? range : Rising(range, [](double end) { return RoundTo(ElementType::kF32, end); });
  }

  Interval OfUnary(Unary::Kind kind) const {
    using enum Unary::Kind;
    const Interval x = in(0);
    switch (kind) {
      case kAbs:
        return Absolute(x);
      case kNegate:
        return Interval{} - x;
      case kSign:
        return Outwards(Clamped(x, kUnit));
      case kRelu:
        return Larger(x, {});
      case kFloor:
      case kCeil:
      case kRound:
        return Outwards(x);
      case kSqrt:
        return Rising(Larger(x, {}), [](double end) { return std::sqrt(end); });
      case kReciprocal:
        return Quotient({1, 1}, x);
      case kExp:
        return Larger(Approximate(Rising(x, [](double end) { return std::exp(end); })), {});
      case kLog:
        return Approximate(Rising(Larger(x, {}), [](double end) { return std::log(end); }));
      case kTanh:
        return Approximate(Rising(x, [](double end) { return std::tanh(end); }));
      case kErf:
        return Approximate(Rising(x, [](double end) { return std::erf(end); }));
      case kSigmoid:
        return Clamped(Approximate(Rising(x, [](double end) { return 1 / (1 + std::exp(-end)); })),
                       {0, 1});
      default:
        return Approximate(kUnit);
    }
  }

  Interval OfBinary(Binary::Kind kind) const {
    using enum Binary::Kind;
    const Interval a = in(0);
    const Interval b = in(1);
    switch (kind) {
      case kAdd:
        return a + b;
      case kSubtract:
        return a - b;
      case kMultiply:
        return graph_.input(node_, 0) == graph_.input(node_, 1) ? Absolute(a) * Absolute(a) : a * b;
      case kDivide:
        return IsInteger(type_) ? Truncated(Quotient(a, b)) : Quotient(a, b);
      case kModulo:
        return Hull(b, 0);
      case kRemainder:
        return Hull(a, 0);
      case kPower:
        return b == Interval{2, 2} ? Approximate(Absolute(a) * Absolute(a)) : kAnyNumber;
      case kMinimum:
        return Smaller(a, b);
      case kMaximum:
        return Larger(a, b);
      case kPRelu:
        return Hull(Larger(a, {}), Smaller(a, {}) * b);
      default:
        return {0, 1};
    }
  }

  Interval OfQuantize(const Quantize& op) const {
    if (IsFloat(type_) && BitWidth(type_) <= 8) return op.saturate ? RangeOf(type_) : kAnyNumber;
    const Interval scaled = InF32(Quotient(in(0), in(1)));
    const Interval codes =
        Outwards(op.zero_first ? InF32(scaled + in(2)) : InF32(Outwards(scaled) + in(2)));
    // NaN becomes the lowest code, and only bounded data is free of it.
    const Interval clamped = Clamped(codes, op.codes());
    return std::isinf(Magnitude(in(0))) ? Hull(clamped, op.codes().low) : clamped;
  }

  Interval OfPool(const Pool& op) const {
    if (result_ > 0) return {-1, kMaxElements};
    const std::optional<WindowAxes> axes = op.Geometry(graph_.shape(graph_.input(node_, 0)));
    // Padding may make up a whole window.
    const bool hollow = !axes || std::ranges::any_of(*axes, [](const WindowAxis& axis) {
      const int64_t padding = std::max(axis.pad_begin, axis.pad_end);
      return padding >= axis.span() || (axis.dilation > 1 && padding > 0);
    });
    if (op.kind == Pool::Kind::kMax) {
      return hollow ? Hull(in(0), IsFloat(type_) ? -kInfinity : RangeOf(type_).low) : in(0);
    }
    return Inexact(hollow || op.count_padding ? Hull(in(0), 0) : in(0),
                   static_cast<double>(ElementCount(op.kernel)));
  }

  std::optional<double> CountOver(const std::optional<Ints>& axes) const {
    const Shape& shape = graph_.shape(graph_.input(node_, 0));
    if (!axes) return std::nullopt;
    double count = 1;
    for (const int64_t given : *axes) {
      const absl::StatusOr<int> axis = NormalizeAxis(given, shape.rank());
      if (!axis.ok() || !shape[*axis].known()) return std::nullopt;
      count *= static_cast<double>(shape[*axis].value());
    }
    return count;
  }

  // An axis of unknown extent is taken not to be empty.
  Interval OfReduce(const Reduce& op) const {
    const std::optional<double> count = CountOver(op.Axes(graph_.operands(node_)));
    const Interval counts = count ? Interval{*count, *count} : kNotNegative;
    if (count == 0 || op.kind == Reduce::Kind::kProduct) return kAnyNumber;
    if (op.kind == Reduce::Kind::kSum) return Inexact(in(0) * counts, 1);
    if (op.kind == Reduce::Kind::kMean) return Inexact(in(0), 1);
    if (op.kind != Reduce::Kind::kL2) return in(0);
    return Inexact(Absolute(in(0)) * Interval{0, std::sqrt(counts.high)}, 1);
  }

  // The magnitudes of the cubic weights add up to less than 1 + |a| along each axis.
  Interval OfResize(const Resize& op) const {
    if (op.mode == Resize::Mode::kNearest) return in(0);
    const std::optional<Ints> axes = op.ResizedAxes(graph_.operands(node_));
    const bool linear = op.mode == Resize::Mode::kLinear;
    if (!axes || (!linear && std::abs(op.cubic_coefficient) > 1)) return kAnyNumber;
    const auto count = static_cast<double>(axes->size());
    const double gain = linear ? 1 : std::pow(1 + std::abs(op.cubic_coefficient), count);
    const double overshoot = linear ? 0 : (gain - 1) * (in(0).high - in(0).low) / 2;
    return Inexact(in(0) + Interval{-overshoot, overshoot}, 8 * count);
  }

  // No element is further from the mean than sqrt(count) standard deviations.
  std::optional<Interval> OfMvn(const Mvn& op) const {
    const std::optional<double> count = CountOver(op.axes);
    const bool guarded = !op.epsilon_outside_root && op.epsilon >= 1e-12 && IsFloat(type_) &&
                         RoundTo(type_, op.epsilon) > 0;
    if (!count || !op.normalize_variance || !guarded) return std::nullopt;
    return Inexact(kUnit * Interval{0, std::sqrt(*count)}, 8);
  }

  std::optional<Interval> OfCopy() const {
    if (op_.As<GatherElements>() || op_.As<GatherNd>()) return in(0);
    if (op_.As<ScatterNd>()) return Hull(in(0), in(2));
    if (op_.As<Triangle>()) return Hull(in(0), 0);
    if (op_.As<Concat>()) {
      Interval all = kNoNumber;
      for (const Interval& operand : operands_) all = Hull(all, operand);
      return all;
    }
    if (!op_.moves_data()) return std::nullopt;
    const std::optional<Movement> movement = op_.Move(graph_.operands(node_), result_);
    const bool fills =
        movement ? Fills(*movement) : op_.As<Pad>() || op_.As<Gather>() || op_.As<SpaceToBatch>();
    return fills ? Hull(in(0), op_.As<Pad>() ? in(2) : Interval{}) : in(0);
  }

  const Graph& graph_;
  NodeId node_;
  const Op& op_;
  int result_;
  ElementType type_;
  absl::Span<const Interval> operands_;
};

}  // namespace

Interval WithRoundoff(const Interval& range, ElementType type, double roundings, double size) {
  if (Roundoff(type) == 0) return range;
  // Narrower floats are computed in f32, and what is too small for that is lost.
  const double error = std::expm1(roundings * kUlp) * size + (size > 0 ? 1e-37 : 0);
  const Interval wide = range + Interval{-error, error};
  // Rounding never crosses 0.
  return {range.low >= 0 && !(wide.low >= 0) ? 0 : wide.low,
          range.high <= 0 && !(wide.high <= 0) ? 0 : wide.high};
}

std::optional<Interval> RangeByRule(const Graph& graph, NodeId node, int result,
                                    absl::Span<const Interval> operands) {
  return RangeRules(graph, node, result, operands).Range();
}

}  // namespace lowbit
