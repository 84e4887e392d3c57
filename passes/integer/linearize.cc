#include "lowbit/passes/integer/linearize.h"

#include <cmath>

#include "lowbit/ir/ops/elementwise.h"
#include "lowbit/ir/ops/normalization.h"
#include "lowbit/ir/ops/quantization.h"
#include "lowbit/ir/ops/reduction.h"
#include "lowbit/passes/analysis/codes.h"
#include "lowbit/passes/analysis/intervals.h"
#include "lowbit/passes/lowering/bias.h"

namespace lowbit {
namespace {

using Form = OrDeclined<LinearForm>;

constexpr int kMostOps = 64;
constexpr int kClampedBits = 30;
constexpr double kFinerSteps = 512;
constexpr int kFactorBits = 20;  // Of each operand of a product, which a multiplier then widens.

class Linearizer {
 public:
  Linearizer(const RuleContext& context, Patch& patch)
      : graph_(context.graph), target_(context.target), patch_(patch) {}

  Form Of(ValueId value) {
    const NodeId node = graph_.producer(value);
    if (IsInteger(graph_.element(value))) return OfIntegers(value);
    if (--fuel_ < 0) {
      return Declined{.code = "chain-too-long",
                      .reason = absl::StrCat("more than ", kMostOps,
                                             " float ops lie between it and the codes above"),
                      .hint = "put a quantizer between them"};
    }
    const Op& op = graph_.op(node);
    const bool widens = op.As<Convert>() != nullptr &&
                        (BitWidth(graph_.element(value)) >= 32 ||
                         IsLossless(graph_.element(graph_.input(node, 0)), graph_.element(value)));
    if (widens || op.name() == "identity") return Of(graph_.input(node, 0));
    if (op.As<Dequantize>() != nullptr) return OfDequantize(node);
    if (op.As<ScaleShift>() != nullptr) return OfScaleShift(node);
    if (op.As<BatchNorm>() != nullptr) return OfBatchNorm(node);
    if (op.name() == "negate") return Affine(node, 0, -1, 0);
    if (op.name() == "leaky_relu") return OfPRelu(node, op.As<Activation>()->alpha);
    if (const std::optional<Interval> limits = ClampLimits(graph_, node)) {
      return OfClamp(graph_.input(node, 0), limits->low, limits->high);
    }
    if (const auto* binary = op.As<Binary>()) return OfBinary(node, binary->kind);
    const bool pools = op.name() == "avg_pool";
    if (!pools && op.name() != "reduce_mean" && op.name() != "reduce_sum") {
      return DeclineFloatOp(graph_, node);
    }
    LOWBIT_ASSIGN_OR_DECLINE(const LinearForm data, Of(graph_.input(node, 0)));
    return (pools ? LinearizePool : LinearizeReduction)(target_, patch_, node, data);
  }

 private:
  Form OfIntegers(ValueId value) const {
    Interval range = CodeRange(graph_, value).value_or(kAnyNumber);
    if (BitWidth(graph_.element(value)) >= 32) {
      const Interval sums = SumsRange(graph_, value, /*enough=*/{});
      if (range.Contains(sums)) range = sums;
    }
    return LinearForm{{{value, range}}};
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
    const int rank = graph_.shape(graph_.input(node, 0)).rank();
    std::vector<Param> lists;
    for (const ValueId input : graph_.inputs(node).subspan(1)) {
      const std::optional<Param> list = RealConstant(graph_, input);
      if (!list || list->rank() > 1 || rank < 2) return DeclineFloatOp(graph_, node);
      Ints order(rank, -1);
      order[1] = 0;
      lists.push_back(list->Permuted(order, 1));
    }
    const double epsilon = graph_.Match<BatchNorm>(node)->epsilon;
    const Param factor = lists[0] / lists[3].Map([&](double v) { return std::sqrt(v + epsilon); });
    return Affine(node, 0, factor, lists[1] - lists[2] * factor);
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
  Patch& patch_;
  int fuel_ = kMostOps;
};

}  // namespace

OrDeclined<LinearForm> Linearize(const RuleContext& context, Patch& patch, ValueId value) {
  return Linearizer(context, patch).Of(value);
}

std::optional<Param> ConstantOperand(const Graph& graph, NodeId node, int port, int data) {
  if (graph.input(node, port) == kNoValue) return 0;
  std::optional<Param> constant = RealConstant(graph, graph.input(node, port));
  if (!constant) return std::nullopt;
  const Shape& own = graph.shape(graph.input(node, port));
  const Shape& shape = graph.shape(graph.input(node, data));
  if (own.rank() > shape.rank()) return std::nullopt;
  for (int back = 1; back <= own.rank(); ++back) {
    const Dim& extent = own[own.rank() - back];
    if (!extent.SameAs(1) && !extent.SameAs(shape[shape.rank() - back])) return std::nullopt;
  }
  return constant;
}

Declined DeclineFloatOp(const Graph& graph, NodeId node) {
  return {
      .code = "no-integer-form",
      .reason = absl::StrCat(graph.Label(node), " (", graph.op(node).name(),
                             ") has no integer form here"),
      .hint = "an elementwise op becomes a table if a quantizer of up to 8 bits comes before it"};
}

}  // namespace lowbit
