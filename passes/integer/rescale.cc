// Q(x) == clamp(round(x * gain + offset) + zero), where x is a weighted sum of integers.
#include "lowbit/ir/ops/rescale.h"

#include <cmath>

#include "lowbit/ir/ops/quantization.h"
#include "lowbit/passes/integer/fixed_point.h"
#include "lowbit/passes/integer/linearize.h"
#include "lowbit/passes/integer/rewrites.h"
#include "lowbit/passes/quantization/affine.h"
#include "lowbit/passes/quantization/grid.h"
#include "lowbit/passes/quantization/param.h"
#include "lowbit/passes/quantization/quantizer.h"
#include "lowbit/passes/rules/rule.h"

namespace lowbit {
namespace {

// A quantizer in the terms of the law above.
struct Encoder {
  Param gain;
  Param offset;
  CodeSpace space;

  // Moves the whole part of the offset behind the rounding, which changes only ties.
  void SplitOffset() {
    const Param whole = SnapToCodes(offset, 0.5);
    offset = SnapDerived(offset) - whole;
    space.zero = space.zero + whole;
  }

  // Q(clamp(x, a, b)) == clamp(Q(x), Q(a), Q(b)), if those are the same for all channels.
  bool AbsorbClamp(const Interval& bounds) {
    const auto code = [&](double x) {
      const Param steps = (gain * x + offset).Map([](double y) { return std::rint(y); });
      return (steps + space.zero).Map([&](double q) {
        return std::clamp(q, space.limits.low, space.limits.high);
      });
    };
    const Param low = code(bounds.low);
    const Param high = code(bounds.high);
    if (gain.Hull().low <= 0 || !low.is_scalar() || !high.is_scalar()) return false;
    space.limits = {low.scalar(), high.scalar()};
    return true;
  }
};

std::optional<Encoder> OfQuantize(const Graph& graph, NodeId node, CodeSpace space) {
  using enum Quantize::Rounding;
  const Quantize& op = *graph.Match<Quantize>(node);
  const std::optional<Grid> grid = GridOf(graph, node);
  if (!grid || (!op.zero_first && !grid->zero.IsIntegral()) || op.rounding == kCeil ||
      op.rounding == kTowardZero || op.rounding == kAway) {
    return std::nullopt;
  }
  space.limits = op.codes();
  Encoder encoder{1 / grid->scale, grid->zero, space};
  encoder.SplitOffset();
  if (op.rounding == kFloor) {
    encoder.offset = encoder.offset - 0.5;
    encoder.space.rounding = Rescale::Rounding::kHalfUp;
  }
  return encoder;
}

std::optional<Encoder> OfFakeQuantize(const Graph& graph, NodeId node, CodeSpace space) {
  const std::optional<Limits> in = InputLimits(graph, node);
  const std::optional<Limits> out = OutputLimits(graph, node);
  if (!in || !out || (in->high - in->low).Hull().low <= 0) return std::nullopt;
  space.limits = Hull(out->low.Hull(), out->high.Hull());
  const Param span = out->high - out->low;
  const auto steps = static_cast<double>(graph.Match<FakeQuantize>(node)->levels - 1);
  if (space.limits.high - space.limits.low != steps || !out->low.IsIntegral() ||
      !span.All([&](double x) { return std::abs(x) == steps; })) {
    return std::nullopt;
  }
  space.zero = out->low;
  const Param gain = span / (in->high - in->low);
  Encoder encoder{gain, 0 - in->low * gain, space};
  encoder.SplitOffset();
  return encoder;
}

OrDeclined<Encoder> EncoderOf(const RuleContext& context, NodeId node) {
  const Graph& graph = context.graph;
  const CodeSpace space{.type = graph.element(graph.output(node)),
                        .rounding = context.target.rounding};
  std::optional<Encoder> encoder = graph.Match<Quantize>(node) != nullptr
                                       ? OfQuantize(graph, node, space)
                                       : OfFakeQuantize(graph, node, space);
  if (encoder && encoder->gain.IsFinite() && BitWidth(space.type) <= 32 &&
      RangeOf(ElementType::kI32).Contains(encoder->space.zero.Hull())) {
    return *std::move(encoder);
  }
  return Declined{
      .code = "quantizer-not-affine",
      .reason =
          "it does not round down or to nearest on one constant, ordered grid of up to 32 bits",
      .hint = "calibrate it, so that its scale is fixed and not 0"};
}

// The input of a quantizer in its own steps, and the codes that it is rounded to.
struct InSteps {
  LinearForm form;
  CodeSpace space;
};

OrDeclined<InSteps> LinearizeQuantizer(const RuleContext& context, Patch& patch, NodeId node) {
  const Graph& graph = context.graph;
  ValueId x = graph.input(node, 0);
  LOWBIT_ASSIGN_OR_DECLINE(Encoder encoder, EncoderOf(context, node));
  if (const std::optional<Interval> bounds = ClampLimits(graph, graph.producer(x));
      bounds && encoder.AbsorbClamp(*bounds)) {
    x = graph.input(x, 0);
  }
  LOWBIT_ASSIGN_OR_DECLINE(const LinearForm form, Linearize(context, patch, x));
  return InSteps{form.Times(encoder.gain).Plus({.offset = encoder.offset}), encoder.space};
}

}  // namespace

std::optional<ProposedRescale> ProposeRescale(const RuleContext& context, NodeId node,
                                              absl::Span<const Term> weighted,
                                              const Interval& range) {
  if (!IsQuantizer(context.graph, node)) return std::nullopt;
  Patch scratch(context.graph);
  const OrDeclined<InSteps> found = LinearizeQuantizer(context, scratch, node);
  const auto* steps = std::get_if<InSteps>(&found);
  if (steps == nullptr || steps->form.terms.size() != weighted.size()) return std::nullopt;
  Param offset = steps->form.offset;
  for (const Term& term : steps->form.terms) offset = offset - term.factor * term.zero;
  const Term& first = steps->form.terms.front();
  const auto same = std::ranges::find(weighted, first.integers, &Term::integers);
  const Param factor = first.factor / (same != weighted.end() ? *same : weighted.front()).factor;
  return NearestRescale({{{kNoValue, range, factor}}, offset}, steps->space,
                        context.target.multiplier_bits);
}

absl::StatusOr<Outcome> RescaleInIntegers(const RuleContext& context, NodeId node) {
  const Graph& graph = context.graph;
  if (!ComesFromCodes(context, graph.input(node, 0))) return NoMatch{};
  Patch patch(graph);
  LOWBIT_ASSIGN_OR_DECLINE(const InSteps steps, LinearizeQuantizer(context, patch, node));
  LOWBIT_ASSIGN_OR_DECLINE(const Rounded rounded, AddRounded(patch, steps.form, steps.space,
                                                             context.target.multiplier_bits));
  if (const Interval& codes = steps.space.limits;
      rounded.error > std::max(codes.high - codes.low, 1.0)) {
    return Declined{
        .code = "rescale-too-coarse",
        .reason = absl::StrCat("in integers its input could be off by ", rounded.error,
                               " steps, which is more than it has"),
        .hint = "raise multiplier_bits in the target, or quantize the values before it"};
  }
  patch.NameProducer(rounded.codes, graph.Label(node));
  patch.Replace(graph.output(node), rounded.codes);
  return Lossy{std::move(patch), rounded.error, BoundUnit::kSteps};
}

}  // namespace lowbit
