// Moves a dequantization past ops that compare: it keeps the order of codes if its scale is
// positive, and reverses it otherwise.
#include <cmath>

#include "lowbit/ir/ops/elementwise.h"
#include "lowbit/ir/ops/inference.h"
#include "lowbit/ir/ops/quantization.h"
#include "lowbit/ir/ops/reduction.h"
#include "lowbit/passes/analysis/ranges.h"
#include "lowbit/passes/lowering/acceptance.h"
#include "lowbit/passes/lowering/families.h"
#include "lowbit/passes/quantization/affine.h"
#include "lowbit/passes/quantization/grid.h"
#include "lowbit/passes/quantization/param.h"
#include "lowbit/passes/quantization/refusals.h"
#include "lowbit/passes/rules/editing.h"
#include "lowbit/passes/rules/rule.h"

namespace lowbit {
namespace {

// Whether the scale reverses the order everywhere, or nowhere.
OrDeclined<bool> Reverses(const Param& scale) {
  const Interval range = scale.Hull();
  if (range.low >= 0 || range.high <= 0) return range.low < 0;
  return Declined{.code = "mixed-scale-signs",
                  .reason = absl::StrCat("the scale ", ToString(scale),
                                         " has both signs, so no one order of codes fits"),
                  .hint = "quantize with positive scales"};
}

std::optional<Declined> CheckPool(const Graph& graph, NodeId node, const Dequantized& input) {
  const Pool& pool = *graph.Match<Pool>(node);
  if (!pool.AlwaysSeesData(graph.shape(input.codes))) {
    return Declined{.code = "window-of-padding",
                    .reason = "a window may hold only padding, whose maximum is no code",
                    .hint = "pad by less than the window"};
  }
  const bool distinct = BitWidth(graph.element(input.codes)) <= 16 &&
                        IsInteger(graph.element(input.codes)) &&
                        BitWidth(graph.element(graph.output(node))) >= 32 &&
                        Magnitude(input.grid.zero) <= 0x1p16 && input.grid.scale.All([](double s) {
                          return std::abs(s) > 0x1p-100 && std::abs(s) < 0x1p100;
                        });
  if (pool.with_indices && !distinct) {
    return Declined{.code = "indices-ambiguous",
                    .reason = "different codes may decode to one value, which moves the indices",
                    .hint = "drop the index output, or use scales other than 0 in f32"};
  }
  return std::nullopt;
}

// max D(q) == D(max q) for s >= 0, and D(m - max(m - q)) for s <= 0.
absl::StatusOr<Outcome> MoveMaxPool(const RuleContext& context, NodeId node) {
  const Graph& graph = context.graph;
  if (graph.Match<Pool>(node)->kind != Pool::Kind::kMax) return NoMatch{};
  const std::optional<Dequantized> input = MatchDequantize(graph, graph.input(node, 0));
  if (!input) return NoMatch{};
  const int rank = graph.shape(input->codes).rank();
  if (auto why = CheckUniform(input->grid, AxisRange(2, rank), rank)) return *std::move(why);
  if (auto why = CheckAccepted(context, node, *input)) return *std::move(why);
  if (auto why = CheckPool(graph, node, *input)) return *std::move(why);
  LOWBIT_ASSIGN_OR_DECLINE(const bool reverses, Reverses(input->grid.scale));

  const ElementType type = graph.element(input->codes);
  if (reverses && !IsInteger(type)) return NoMatch{};
  Patch patch(graph);
  const auto mirror = [&](ValueId codes) {
    if (!reverses) return codes;
    const auto middle = static_cast<int64_t>(RangeOf(type).low + RangeOf(type).high);
    return patch.Add(ShiftCodes{.type = type, .offset = middle, .negate = true}, {codes});
  };
  const Values pooled = AddWithData(patch, node, graph.op(node), mirror(input->codes));
  if (graph.output_count(node) == 2) patch.Replace(graph.output(node, 1), pooled[1]);
  const ValueId codes = mirror(pooled[0]);
  return ReplaceByDequantize(std::move(patch), graph.output(node), codes, input->grid);
}

// The same, where a reversed order turns the maximum into the minimum.
absl::StatusOr<Outcome> MoveExtreme(const RuleContext& context, NodeId node, Reduce::Kind kind) {
  const Graph& graph = context.graph;
  Reduce reduce = *graph.Match<Reduce>(node);
  if (reduce.kind != kind) return NoMatch{};
  const std::optional<Dequantized> input = MatchDequantize(graph, graph.input(node, 0));
  if (!input) return NoMatch{};
  const Shape& shape = graph.shape(input->codes);
  const std::optional<Ints> axes = reduce.Axes(graph.operands(node));
  if (!axes) return DeclineDynamicShape("the list of reduced axes");
  for (const int64_t axis : *axes) {
    if (shape[axis].SameAs(0)) return NoMatch{};  // The extreme of nothing is no code.
  }
  if (auto why = CheckUniform(input->grid, *axes, shape.rank())) return *std::move(why);
  if (auto why = CheckAccepted(context, node, *input)) return *std::move(why);
  LOWBIT_ASSIGN_OR_DECLINE(const bool reverses, Reverses(input->grid.scale));

  if (reverses) reduce.kind = kind == Reduce::Kind::kMax ? Reduce::Kind::kMin : Reduce::Kind::kMax;
  const auto reduced = [&](const Param& param) {
    return reduce.keep_dims ? param : param.WithoutAxes(*axes, shape.rank());
  };
  Patch patch(graph);
  const ValueId codes = AddWithData(patch, node, reduce, input->codes)[0];
  return ReplaceByDequantize(std::move(patch), graph.output(node), codes,
                             {reduced(input->grid.scale), reduced(input->grid.zero)});
}

// P(x) == P(sign(s) * (q - z)) * |s| for any P that commutes with a positive factor.
Outcome MoveMagnitude(const RuleContext& context, NodeId node, const Dequantized& input) {
  const Graph& graph = context.graph;
  const Param magnitude = input.grid.scale.Map([](double s) { return std::abs(s); });
  if (magnitude.Is(1)) return NoMatch{};
  const Param sign = input.grid.scale.Map([](double s) { return s < 0 ? -1 : 1; });
  Patch patch(graph);
  const ValueId signed_steps = AddDequantize(patch, input.codes, {sign, input.grid.zero},
                                             WorkingType(graph.element(graph.output(node))));
  const ValueId storage = AddWithData(patch, node, graph.op(node), signed_steps)[0];
  return ReplaceByDequantize(std::move(patch), graph.output(node), storage, {.scale = magnitude});
}

// Bounds in the units of a stored value. An infinite one does nothing.
struct Bounds {
  Param low;
  Param high;
};

ValueId AddBounded(Patch& patch, NodeId node, ValueId storage, const Bounds& bounds) {
  const ElementType type = patch.element(storage);
  const auto constant = [&](const Param& bound) {
    if (bound.All([](double x) { return std::isinf(x); })) return kNoValue;
    return AddParam(patch, bound, type, storage);
  };
  if (bounds.low.Is(0) && bounds.high.Is(HUGE_VAL))
    return patch.AddInPlaceOf(node, kRelu, {storage});
  const ValueId low = constant(bounds.low);
  const ValueId high = constant(bounds.high);
  if (low == kNoValue && high == kNoValue) return storage;
  if (bounds.low.is_scalar() && bounds.high.is_scalar()) {
    return patch.AddInPlaceOf(node, Clamp{}, {storage, low, high});
  }
  if (low != kNoValue) storage = patch.Add(kMaximum, {storage, low});
  return high == kNoValue ? storage : patch.Add(kMinimum, {storage, high});
}

// Clamps integer codes, if each bound is a code or lies beyond them all.
std::optional<Outcome> ClampCodes(const RuleContext& context, NodeId node, const Dequantized& input,
                                  Bounds bounds) {
  const Graph& graph = context.graph;
  const ElementType type = graph.element(input.codes);
  const std::optional<Interval> range =
      IsInteger(type) ? context.ranges.Codes(input.codes) : std::nullopt;
  if (!range) return std::nullopt;
  bounds.low = bounds.low.Map([&](double x) { return x <= range->low ? -HUGE_VAL : x; });
  bounds.high = bounds.high.Map([&](double x) { return x >= range->high ? HUGE_VAL : x; });
  const auto is_code = [&](double x) { return std::isinf(x) || RoundTo(type, x) == x; };
  if (!bounds.low.All(is_code) || !bounds.high.All(is_code)) return std::nullopt;
  if (!bounds.low.Is(-HUGE_VAL) || !bounds.high.Is(HUGE_VAL)) {
    if (auto why = CheckAccepted(context, node, input)) return *std::move(why);
  }
  Patch patch(graph);
  const ValueId codes = AddBounded(patch, node, input.codes, bounds);
  return ReplaceByDequantize(std::move(patch), graph.output(node), codes, input.grid);
}

Outcome DeclineBoundOffGrid(const Dequantized& input) {
  return Declined{.code = "bound-off-grid",
                  .reason = absl::StrCat("a bound lies between two codes of the scale ",
                                         ToString(input.grid.scale), " and zero point ",
                                         ToString(input.grid.zero)),
                  .hint = "put a quantizer after this op"};
}

// A threshold t becomes t / s, counted from the zero point. A negative scale swaps the two.
Bounds InSteps(double low, double high, const Param& scale) {
  const auto steps = [&](double if_positive, double if_negative) {
    return scale.Map([&](double s) {
      const double bound = s < 0 ? if_negative : if_positive;
      return s == 0 ? bound : bound / s + 0.0;
    });
  };
  return {steps(low, high), steps(high, low)};
}

absl::StatusOr<Outcome> MoveRelu(const RuleContext& context, NodeId node) {
  const Graph& graph = context.graph;
  if (graph.Match<Unary>(node)->kind != Unary::Kind::kRelu) return NoMatch{};
  const std::optional<Dequantized> input = MatchDequantize(graph, graph.input(node, 0));
  if (!input) return NoMatch{};
  const Bounds steps = InSteps(0, HUGE_VAL, input->grid.scale);
  const Param& zero = input->grid.zero;
  if (auto outcome = ClampCodes(context, node, *input, {steps.low + zero, steps.high + zero})) {
    return *std::move(outcome);
  }
  return MovesFreely(context.target) ? MoveMagnitude(context, node, *input)
                                     : DeclineBoundOffGrid(*input);
}

absl::StatusOr<Outcome> MoveClamp(const RuleContext& context, NodeId node) {
  const Graph& graph = context.graph;
  const std::optional<Interval> limits = ClampLimits(graph, node);
  const auto input = limits ? MatchDequantize(graph, graph.input(node, 0)) : std::nullopt;
  if (!limits || !input) return NoMatch{};
  const Grid& grid = input->grid;
  if (!limits->Contains(0) && grid.scale.Any([](double s) { return s == 0; })) {
    return DeclineZeroScale(grid.scale);
  }
  const Bounds steps = InSteps(limits->low, limits->high, grid.scale);
  const Bounds codes{SnapDerived(steps.low + grid.zero), SnapDerived(steps.high + grid.zero)};
  if (auto outcome = ClampCodes(context, node, *input, codes)) return *std::move(outcome);
  if (!MovesFreely(context.target)) return DeclineBoundOffGrid(*input);
  if (grid.scale.Is(1)) return NoMatch{};

  const ElementType real = graph.element(graph.output(node));
  const auto finite = [](double x) { return std::isinf(x) ? 0 : x; };
  for (const Param* bound : {&steps.low, &steps.high}) {
    if (auto why = CheckRepresentable({grid.scale, bound->Map(finite)}, real))
      return *std::move(why);
  }
  Patch patch(graph);
  const ValueId storage =
      AddBounded(patch, node, AddCentered(patch, input->codes, grid.zero, real), steps);
  return ReplaceByDequantize(std::move(patch), graph.output(node), storage, {.scale = grid.scale});
}

absl::StatusOr<Outcome> MovePRelu(const RuleContext& context, NodeId node) {
  if (const Op& op = context.graph.op(node); !op.Is(kPRelu) && !op.Is(kLeakyRelu)) return NoMatch{};
  const auto input = MatchDequantize(context.graph, context.graph.input(node, 0));
  if (!input) return NoMatch{};
  return MoveMagnitude(context, node, *input);
}

}  // namespace

void AddMonotoneRewrites(Rewrites& rewrites) {
  rewrites.push_back({"move-max-pool", Exactness::kExact, Stage::kLower,
                      "Takes the maximum of each window of codes.", At<Pool>(), MoveMaxPool});
  rewrites.push_back({"move-reduce-max", Exactness::kExact, Stage::kLower,
                      "Takes the maximum of codes along axes.", At<Reduce>(),
                      [](const RuleContext& context, NodeId node) {
                        return MoveExtreme(context, node, Reduce::Kind::kMax);
                      }});
  rewrites.push_back({"move-reduce-min", Exactness::kExact, Stage::kLower,
                      "Takes the minimum of codes along axes.", At<Reduce>(),
                      [](const RuleContext& context, NodeId node) {
                        return MoveExtreme(context, node, Reduce::Kind::kMin);
                      }});
  rewrites.push_back({"move-relu", Exactness::kExact, Stage::kLower,
                      "Bounds the codes by their zero point.", At<Unary>(), MoveRelu});
  rewrites.push_back({"move-clamp", Exactness::kReal, Stage::kLower,
                      "Clamps the codes, or their float values if a bound lies between two.",
                      At<Clamp, Binary>(), MoveClamp});
  rewrites.push_back({"move-prelu", Exactness::kReal, Stage::kLower,
                      "Moves the size of the scale past PRelu and LeakyRelu.",
                      At<Binary, Activation>(), MovePRelu});
}

}  // namespace lowbit
