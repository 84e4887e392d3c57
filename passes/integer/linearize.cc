#include "lowbit/passes/integer/linearize.h"

#include <cmath>

#include "lowbit/ir/ops/elementwise.h"
#include "lowbit/ir/ops/normalization.h"
#include "lowbit/ir/ops/quantization.h"
#include "lowbit/ir/ops/reduction.h"
#include "lowbit/ir/ops/reshaping.h"
#include "lowbit/passes/analysis/ranges.h"
#include "lowbit/passes/quantization/affine.h"
#include "lowbit/passes/quantization/grid.h"

namespace lowbit {
namespace {

using Form = OrDeclined<LinearForm>;

constexpr int kMostOps = 64;  // Each adds integer ops, once for every path to it.
constexpr int kClampedBits = 30;
constexpr double kFinerSteps = 512;
constexpr int kFactorBits = 20;  // Of each operand of a product, which a multiplier then widens.

class Linearizer {
 public:
  Linearizer(const RuleContext& context, Patch& patch)
      : graph_(context.graph), target_(context.target), ranges_(context.ranges), patch_(patch) {}

  Form Of(ValueId value) {
    const NodeId node = graph_.producer(value);
    if (IsInteger(graph_.element(value))) return OfIntegers(value);
    if (++ops_ > kMostOps) {
      return Declined{.code = "chain-too-long",
                      .reason = absl::StrCat("more than ", kMostOps,
                                             " float ops lie between it and the codes above"),
                      .hint = "put a quantizer between them"};
    }
    const Op& op = graph_.op(node);
    const bool widens = op.As<Convert>() != nullptr &&
                        (BitWidth(graph_.element(value)) >= 32 ||
                         IsLossless(graph_.element(graph_.input(node, 0)), graph_.element(value)));
    if (widens || op.As<Identity>()) return Of(graph_.input(node, 0));
    if (op.As<Dequantize>() != nullptr) return OfDequantize(node);
    if (op.As<ScaleShift>() != nullptr) return OfScaleShift(node);
    if (op.As<BatchNorm>() != nullptr) return OfBatchNorm(node);
    if (op.Is(kNegate)) return Affine(node, 0, -1, 0);
    if (op.Is(kLeakyRelu)) return OfPRelu(node, op.As<Activation>()->alpha);
    if (const std::optional<Interval> limits = ClampLimits(graph_, node)) {
      return OfClamp(graph_.input(node, 0), limits->low, limits->high);
    }
    if (const auto* binary = op.As<Binary>()) return OfBinary(node, binary->kind);
    const bool pools = op.Is(Pool{Pool::Kind::kAverage});
    if (!pools && !op.Is(Reduce{Reduce::Kind::kMean}) && !op.Is(Reduce{Reduce::Kind::kSum})) {
      return DeclineFloatOp(graph_, node);
    }
    LOWBIT_ASSIGN_OR_DECLINE(const LinearForm data, Of(graph_.input(node, 0)));
    return (pools ? LinearizePool : LinearizeReduction)(target_, patch_, node, data);
  }

 private:
  Form OfIntegers(ValueId value) const {
    const bool wide = BitWidth(graph_.element(value)) >= 32;
    return LinearForm{
        {{value, wide ? ranges_.Integers(value) : ranges_.Codes(value).value_or(kAnyNumber)}}};
  }

  Form Affine(NodeId node, int port, const Param& factor, const Param& offset) {
    if (!factor.IsFinite() || !offset.IsFinite()) return DeclineFloatOp(graph_, node);
    LOWBIT_ASSIGN_OR_DECLINE(const LinearForm data, Of(graph_.input(node, port)));
    return data.Times(factor).Plus({.offset = offset});
  }

  Form OfDequantize(NodeId node) {
    const std::optional<Grid> grid = GridOf(graph_, node);
    if (!grid) return DeclineFloatOp(graph_, node);
    LOWBIT_ASSIGN_OR_DECLINE(LinearForm form, Of(graph_.input(node, 0)));
    Param zero = grid->zero;
    // The term keeps the whole part, so that a real 0 stays 0 under any multiplier.
    if (IsInteger(graph_.element(graph_.input(node, 0)))) {
      form.terms[0].zero = SnapToCodes(zero, 0.5);
      zero = zero - form.terms[0].zero;
    }
    return form.Plus({.offset = 0 - zero}).Times(grid->scale);
  }

  Form OfScaleShift(NodeId node) {
    const std::optional<Param> scale = ConstantOperand(graph_, node, 1, 0);
    const std::optional<Param> shift = ConstantOperand(graph_, node, 2, 0);
    if (!scale || !shift) return DeclineFloatOp(graph_, node);
    return Affine(node, 0, *scale, *shift);
  }

  Form OfBatchNorm(NodeId node) {
    const auto affine = MatchBatchNorm(graph_, node);
    return affine ? Affine(node, 0, affine->scale, affine->shift) : DeclineFloatOp(graph_, node);
  }

  Form OfBinary(NodeId node, Binary::Kind kind) {
    using enum Binary::Kind;
    for (const int port : {0, 1}) {
      const std::optional<Param> c = ConstantOperand(graph_, node, 1 - port, port);
      if (!c) continue;
      if (kind == kAdd) return Affine(node, port, 1, *c);
      if (kind == kSubtract)
        return port == 0 ? Affine(node, 0, 1, 0 - *c) : Affine(node, 1, -1, *c);
      if (kind == kMultiply) return Affine(node, port, *c, 0);
      if (kind == kDivide && port == 0) return Affine(node, 0, 1 / *c, 0);
      if (kind == kPRelu && port == 0) return OfPRelu(node, *c);
      if (kind == kMaximum) return OfClamp(graph_.input(node, port), *c, kInfinity);
      if (kind == kMinimum) return OfClamp(graph_.input(node, port), -kInfinity, *c);
    }
    if (kind == kMultiply) return OfProduct(node);
    if (kind != kAdd && kind != kSubtract) return DeclineFloatOp(graph_, node);
    LOWBIT_ASSIGN_OR_DECLINE(const LinearForm a, Of(graph_.input(node, 0)));
    LOWBIT_ASSIGN_OR_DECLINE(const LinearForm b, Of(graph_.input(node, 1)));
    return a.Plus(b.Times(kind == kAdd ? 1 : -1));
  }

  Form Collapsed(ValueId value, int bits) {
    LOWBIT_ASSIGN_OR_DECLINE(const LinearForm form, Of(value));
    return AddCollapsed(patch_, form, bits, target_);
  }

  Form OfProduct(NodeId node) {
    LOWBIT_ASSIGN_OR_DECLINE(const LinearForm a, Collapsed(graph_.input(node, 0), kFactorBits));
    LOWBIT_ASSIGN_OR_DECLINE(const LinearForm b, Collapsed(graph_.input(node, 1), kFactorBits));
    const Term& left = a.terms[0];
    const Term& right = b.terms[0];
    const Interval range = left.range * right.range;
    const ElementType type = WideTypeFor(Magnitude(range));
    const ValueId product = patch_.AddInPlaceOf(
        node, kMultiply,
        {patch_.ConvertTo(left.integers, type), patch_.ConvertTo(right.integers, type)});
    return LinearForm{
        .terms = {{product, range, left.factor * right.factor}},
        .error = a.error * (Magnitude(b.Bound()) + b.error) + b.error * Magnitude(a.Bound())};
  }

  // The larger or smaller of a collapsed form and `bound`, which is rounded to its step.
  Form Bounded(LinearForm form, const Binary& op, const Param& bound, ValueId value) {
    Term& term = form.terms[0];
    const bool larger = op.kind == Binary::Kind::kMaximum;
    const Param exact = (bound / term.factor).Map([&](double steps) {
      return larger ? std::max(steps, term.range.low) : std::min(steps, term.range.high);
    });
    if (exact.Is(larger ? term.range.low : term.range.high)) return form;
    const Param steps = SnapToCodes(exact, 0.5);
    const Interval hull = steps.Hull();
    if (!RangeOf(ElementType::kI32).Contains(hull)) {
      return DeclineFloatOp(graph_, graph_.producer(value));
    }
    form.error += Magnitude((steps - exact) * term.factor);
    term.integers =
        patch_.Add(op, {term.integers, AddParam(patch_, steps, ElementType::kI32, term.integers)});
    term.range = larger ? Interval{hull.low, std::max(hull.high, term.range.high)}
                        : Interval{std::min(hull.low, term.range.low), hull.high};
    return form;
  }

  Form OfClamp(ValueId data, const Param& low, const Param& high) {
    LOWBIT_ASSIGN_OR_DECLINE(LinearForm form, Collapsed(data, kClampedBits));
    // A bound between two codes needs finer steps, since a sum may add up what rounding it costs.
    Term& term = form.terms[0];
    const auto is_between = [&](double steps) {
      return steps > term.range.low && steps < term.range.high &&
             std::abs(std::remainder(steps, 1.0)) > 1 / kFinerSteps;
    };
    if (Magnitude(term.range) <= kFinerSteps &&
        ((low / term.factor).Any(is_between) || (high / term.factor).Any(is_between))) {
      term.integers =
          patch_.Add(kMultiply, {term.integers, patch_.Scalar(ElementType::kI32, kFinerSteps)});
      term.range = term.range * Interval{kFinerSteps, kFinerSteps};
      term.factor = term.factor / kFinerSteps;
    }
    LOWBIT_ASSIGN_OR_DECLINE(const LinearForm raised, Bounded(form, kMaximum, low, data));
    return Bounded(raised, kMinimum, high, data);
  }

  // max(x, 0) + slope * min(x, 0)
  Form OfPRelu(NodeId node, const Param& slope) {
    const ValueId data = graph_.input(node, 0);
    LOWBIT_ASSIGN_OR_DECLINE(const LinearForm form, Collapsed(data, kClampedBits));
    LOWBIT_ASSIGN_OR_DECLINE(const LinearForm above, Bounded(form, kMaximum, 0, data));
    LOWBIT_ASSIGN_OR_DECLINE(const LinearForm below, Bounded(form, kMinimum, 0, data));
    return above.Plus(below.Times(slope));
  }

  const Graph& graph_;
  const Target& target_;
  const Ranges& ranges_;
  Patch& patch_;
  int ops_ = 0;
};

}  // namespace

OrDeclined<LinearForm> Linearize(const RuleContext& context, Patch& patch, ValueId value) {
  return Linearizer(context, patch).Of(value);
}

Declined DeclineFloatOp(const Graph& graph, NodeId node) {
  return {
      .code = "no-integer-form",
      .reason = absl::StrCat(graph.Label(node), " (", graph.op(node).name(),
                             ") has no integer form here"),
      .hint = "an elementwise op becomes a table if a quantizer of up to 8 bits comes before it"};
}

}  // namespace lowbit
