// Moves a dequantization past sums, means and normalizations. The stored value becomes wide or
// real.
#include <cmath>

#include "absl/algorithm/container.h"
#include "lowbit/ir/ops/inference.h"
#include "lowbit/ir/ops/normalization.h"
#include "lowbit/ir/ops/reduction.h"
#include "lowbit/ir/ops/resize.h"
#include "lowbit/ir/ops/window.h"
#include "lowbit/passes/analysis/ranges.h"
#include "lowbit/passes/lowering/families.h"
#include "lowbit/passes/quantization/grid.h"
#include "lowbit/passes/quantization/param.h"
#include "lowbit/passes/quantization/refusals.h"
#include "lowbit/passes/rules/editing.h"
#include "lowbit/passes/rules/rule.h"

namespace lowbit {
namespace {

// Computes `op` on the codes less `inner_zero`, as reals, and dequantizes its result by `outer`.
Outcome MoveOverReals(const Graph& graph, NodeId node, const Op& op, const Dequantized& input,
                      const Param& inner_zero, const Grid& outer) {
  if (input.grid == Grid{.zero = inner_zero}) return NoMatch{};
  Patch patch(graph);
  const ValueId output = graph.output(node);
  const ValueId data = AddCentered(patch, input.codes, inner_zero, graph.element(output));
  const ValueId storage = AddWithData(patch, node, op, data)[0];
  return ReplaceByDequantize(std::move(patch), output, storage, outer);
}

// For y = sum(w * x) along `axes`, with s uniform on them: y == D(sum(w * q); z, s) if the weights
// of the input add up to 1 and z is uniform too. Otherwise z stays before.
Outcome MoveWeightedMean(const Graph& graph, NodeId node, const Dequantized& input, IntSpan axes,
                         bool weights_add_up) {
  const int rank = graph.shape(input.codes).rank();
  const Grid& grid = input.grid;
  if (auto why = CheckUniform(grid.scale, "scale", axes, rank)) return *std::move(why);
  if (weights_add_up && !CheckUniform(grid.zero, "", axes, rank)) {
    return MoveOverReals(graph, node, graph.op(node), input, 0, grid);
  }
  return MoveOverReals(graph, node, graph.op(node), input, grid.zero, {.scale = grid.scale});
}

absl::StatusOr<Outcome> MoveAveragePool(const RuleContext& context, NodeId node) {
  const Graph& graph = context.graph;
  const Pool& pool = *graph.Match<Pool>(node);
  if (pool.kind != Pool::Kind::kAverage) return NoMatch{};
  const std::optional<Dequantized> input = MatchDequantize(graph, graph.input(node, 0));
  if (!input) return NoMatch{};
  const Shape& shape = graph.shape(input->codes);
  const std::optional<WindowAxes> window = pool.Geometry(shape);
  // Counted padding is a real 0, and so is the mean of a window that holds only padding.
  const bool weights_add_up =
      window && absl::c_all_of(*window, [&](const WindowAxis& axis) {
        const int64_t pad = std::max(axis.pad_begin, axis.pad_end);
        const bool has_elements = axis.input.known() && axis.input.value() > 0;
        return pad == 0 ||
               (!pool.count_padding && axis.dilation == 1 && pad < axis.kernel && has_elements);
      });
  return MoveWeightedMean(graph, node, *input, AxisRange(2, shape.rank()), weights_add_up);
}

absl::StatusOr<Outcome> MoveResize(const RuleContext& context, NodeId node) {
  const Graph& graph = context.graph;
  const Resize& resize = *graph.Match<Resize>(node);
  if (resize.mode == Resize::Mode::kNearest) return NoMatch{};
  const std::optional<Dequantized> input = MatchDequantize(graph, graph.input(node, 0));
  if (!input) return NoMatch{};
  const Ints axes = resize.ResizedAxes(graph.operands(node)).value_or(Ints());
  return MoveWeightedMean(graph, node, *input, axes, /*weights_add_up=*/true);
}

// The sum of `param` over `axes` of data of this shape, whose extents there are known.
Param SumOver(Param param, const Shape& shape, IntSpan axes) {
  for (const int64_t axis : axes) {
    const int rank = shape.rank();
    const int along = static_cast<int>(axis);
    Param sum = param.VariesOn(along, rank) ? 0 : param * static_cast<double>(shape[axis].value());
    for (int64_t at = 0; param.VariesOn(along, rank) && at < shape[axis].value(); ++at) {
      sum = sum + param.Picked(along, rank, {at});
    }
    param = std::move(sum);
  }
  return param;
}

// sum(D(q; z, s)) == D(sum(q); sum(z), s), and the same for the mean.
absl::StatusOr<Outcome> MoveReduction(const RuleContext& context, NodeId node, Reduce::Kind kind) {
  const Graph& graph = context.graph;
  const Reduce& reduce = *graph.Match<Reduce>(node);
  if (reduce.kind != kind) return NoMatch{};
  const std::optional<Dequantized> input = MatchDequantize(graph, graph.input(node, 0));
  if (!input) return NoMatch{};
  const std::optional<Ints> axes = reduce.Axes(graph.operands(node));
  if (!axes) return DeclineDynamicShape("the list of reduced axes");
  const Shape& shape = graph.shape(input->codes);
  const Grid& grid = input->grid;
  if (auto why = CheckUniform(grid.scale, "scale", *axes, shape.rank())) return *std::move(why);

  std::optional<double> count = 1;
  for (const int64_t axis : *axes) {
    count = count && shape[axis].known()
                ? std::optional(*count * static_cast<double>(shape[axis].value()))
                : std::nullopt;
  }
  if (count == 0) return NoMatch{};
  const bool sums = kind == Reduce::Kind::kSum;
  std::optional<Param> zero;
  if (grid.zero.Is(0) || (!sums && !CheckUniform(grid.zero, "", *axes, shape.rank()))) {
    zero = grid.zero;
  } else if (count) {
    zero = SumOver(grid.zero, shape, *axes) / (sums ? 1 : *count);
  }
  const auto reduced = [&](const Param& param) {
    return reduce.keep_dims ? param : param.WithoutAxes(*axes, shape.rank());
  };
  const Grid outer{reduced(grid.scale), reduced(zero.value_or(0))};

  // Past 2^24, the f32 in which the sum meets its zero point would lose the low codes.
  const bool integer = IsInteger(graph.element(input->codes));
  const std::optional<Interval> range = integer ? context.ranges.Codes(input->codes) : std::nullopt;
  const double limit = outer.zero.Is(0) ? RangeOf(ElementType::kI32).high : 0x1p24;
  const bool exact = range && count && *count * Magnitude(*range) <= limit;
  if (sums && exact && context.target.update_precisions &&
      context.target.port(reduce.name(), 0).Accepts(ElementType::kI32)) {
    Patch patch(graph);
    const ValueId wide = patch.ConvertTo(input->codes, ElementType::kI32);
    const ValueId sum = AddWithData(patch, node, reduce, wide)[0];
    return ReplaceByDequantize(std::move(patch), graph.output(node), sum, outer);
  }
  if (zero && (exact || !sums)) return MoveOverReals(graph, node, reduce, *input, 0, outer);
  return MoveOverReals(graph, node, reduce, *input, grid.zero, {.scale = outer.scale});
}

// N(s * u; e) == sign(s) * N(u; e / |s|^power), for s != 0.
OrDeclined<double> RescaleEpsilon(double epsilon, const Param& scale, int power, ElementType real) {
  if (scale.Any([](double s) { return s == 0; })) return DeclineZeroScale(scale);
  const Param rescaled =
      scale.Map([&](double s) { return epsilon / std::pow(std::abs(s), power); });
  if (!rescaled.is_scalar()) {
    return Declined{.code = "epsilon-varies",
                    .reason = absl::StrCat("the scale ", ToString(scale),
                                           " would need one epsilon per channel"),
                    .hint = "quantize this input per tensor"};
  }
  if (auto why = CheckRepresentable({.scale = rescaled}, real)) return *std::move(why);
  return RoundTo(WorkingType(real), rescaled.scalar());
}

template <typename Normalization>
absl::StatusOr<Outcome> MoveNormalization(const RuleContext& context, NodeId node) {
  const Graph& graph = context.graph;
  const std::optional<Dequantized> input = MatchDequantize(graph, graph.input(node, 0));
  if (!input) return NoMatch{};
  Normalization op = *graph.Match<Normalization>(node);
  const int rank = graph.shape(input->codes).rank();
  Ints axes = op.axes;
  for (int64_t& axis : axes) axis += axis < 0 ? rank : 0;
  const Grid& grid = input->grid;
  if (auto why = CheckUniform(grid.scale, "scale", axes, rank)) return *std::move(why);

  Param zero = grid.zero;
  int power = 2;
  if constexpr (std::is_same_v<Normalization, Mvn>) {
    // Taking off the mean cancels a zero point that is the same for all its elements.
    if (!CheckUniform(zero, "", axes, rank)) zero = 0;
    if (!op.normalize_variance) {
      return MoveOverReals(graph, node, op, *input, zero, {.scale = grid.scale});
    }
    if (op.epsilon_outside_root) power = 1;
  }
  LOWBIT_ASSIGN_OR_DECLINE(
      op.epsilon, RescaleEpsilon(op.epsilon, grid.scale, power, graph.element(graph.output(node))));
  const Param sign = grid.scale.Map([](double s) { return s < 0 ? -1 : 1; });
  return MoveOverReals(graph, node, op, *input, zero, {.scale = sign});
}

}  // namespace

void AddAveragingRewrites(Rewrites& rewrites) {
  rewrites.push_back({"move-avg-pool", Exactness::kReal, Stage::kLower,
                      "Averages the codes as reals, without rounding.", At<Pool>(),
                      MoveAveragePool});
  rewrites.push_back({"move-reduce-mean", Exactness::kReal, Stage::kLower,
                      "Takes the mean of the codes, and of their zero points.", At<Reduce>(),
                      [](const RuleContext& context, NodeId node) {
                        return MoveReduction(context, node, Reduce::Kind::kMean);
                      }});
  rewrites.push_back({"move-reduce-sum", Exactness::kReal, Stage::kLower,
                      "Sums the codes, in i32 where they fit, and their zero points.", At<Reduce>(),
                      [](const RuleContext& context, NodeId node) {
                        return MoveReduction(context, node, Reduce::Kind::kSum);
                      }});
  rewrites.push_back({"move-resize-linear", Exactness::kReal, Stage::kLower,
                      "Interpolates the codes as reals, linearly or cubically.", At<Resize>(),
                      MoveResize});
  rewrites.push_back({"move-mvn", Exactness::kReal, Stage::kLower,
                      "Normalizes the mean and variance of the codes, with epsilon rescaled.",
                      At<Mvn>(), MoveNormalization<Mvn>});
  rewrites.push_back({"move-normalize-l2", Exactness::kReal, Stage::kLower,
                      "Normalizes the length of the centered codes, with epsilon rescaled.",
                      At<NormalizeL2>(), MoveNormalization<NormalizeL2>});
}

}  // namespace lowbit
