// Drops, narrows, reorders and hoists quantizers.
#include <algorithm>
#include <cmath>

#include "lowbit/ir/ops/elementwise.h"
#include "lowbit/ir/ops/quantization.h"
#include "lowbit/ir/ops/slicing.h"
#include "lowbit/passes/analysis/ranges.h"
#include "lowbit/passes/lowering/families.h"
#include "lowbit/passes/quantization/grid.h"
#include "lowbit/passes/quantization/param.h"
#include "lowbit/passes/quantization/quantizer.h"
#include "lowbit/passes/quantization/weights.h"
#include "lowbit/passes/rules/marks.h"
#include "lowbit/passes/rules/rule.h"
#include "lowbit/passes/rules/walk.h"

namespace lowbit {
namespace {

// The grid on which a quantizer's results lie, as a function of its input.
std::optional<Grid> InputGrid(const Graph& graph, NodeId node) {
  if (graph.Match<Quantize>(node) != nullptr) return GridOf(graph, node);
  const std::optional<Limits> in = InputLimits(graph, node);
  const std::optional<Limits> out = OutputLimits(graph, node);
  if (!in || !out) return std::nullopt;
  const Param scale = (in->high - in->low) / (out->high - out->low);
  return Grid{scale, out->low - in->low / scale};
}

// Whether Q(D(q)) == q is certain for equal grids: (q - z) * s / s is within far less than half a
// code of q - z, unless the product leaves the normal numbers.
bool RoundTripIsExact(const Quantize& op, const Grid& grid, const Interval& codes,
                      ElementType real) {
  return real == ElementType::kF32 && IsInteger(op.type) &&
         op.rounding == Quantize::Rounding::kHalfEven && op.codes().Contains(codes) &&
         grid.zero.IsIntegral() && Magnitude(grid.zero.Hull()) <= 65536 &&
         Magnitude(codes) <= 65536 &&
         grid.scale.All([](double s) { return std::abs(s) > 1e-30 && std::abs(s) < 1e30; });
}

// Runs `nodes` in order on every code under every parameter, and says whether they add `offset`.
absl::StatusOr<bool> ShiftsEveryCode(const RuleContext& context, absl::Span<const NodeId> nodes,
                                     const Interval& codes, double offset) {
  constexpr int64_t kMostElements = int64_t{1} << 20;
  const Graph& graph = context.graph;
  Shape parameters;
  for (const NodeId node : nodes) {
    for (const ValueId value : graph.inputs(node).subspan(1)) {
      LOWBIT_ASSIGN_OR_RETURN(parameters, BroadcastShapes(parameters, graph.shape(value)));
    }
  }
  Ints extents = parameters.extents().value_or(Ints());
  const int64_t per_code = ElementCount(extents);
  extents.insert(extents.begin(), static_cast<int64_t>(codes.high - codes.low) + 1);
  if (per_code > kMostElements / extents.front() || extents.size() > kMaxRank) return false;

  std::vector<double> expected;
  for (int64_t index = 0; index < extents.front(); ++index) {
    expected.insert(expected.end(), per_code, codes.low + static_cast<double>(index));
  }
  Tensor data = Tensor::FromReals(graph.element(graph.input(nodes.front(), 0)), extents, expected);
  for (const NodeId node : nodes) {
    LOWBIT_ASSIGN_OR_RETURN(data, ApplyToData(context, node, data));
  }
  for (double& code : expected) code += offset;
  return data.ToReals() == expected;
}

// Drops a quantizer that gives each code of its input back, or that code plus one fixed number.
absl::StatusOr<Outcome> EliminateQuantizer(const RuleContext& context, NodeId node) {
  const Graph& graph = context.graph;
  const ValueId x = graph.input(node, 0);
  const std::optional<Dequantized> dequantized = MatchDequantize(graph, x);
  const Dequantized input = dequantized.value_or(Dequantized{x, {}});
  const std::optional<Interval> codes = context.ranges.Codes(input.codes);
  if (!codes || codes->high - codes->low > 65535) return NoMatch{};
  const std::optional<Grid> grid = InputGrid(graph, node);
  if (!grid) return NoMatch{};

  // Over the reals, where the quantizer sends a code. Most pairs part here, without evaluation.
  const auto moved_by = [&](double code) {
    return (code - input.grid.zero) * input.grid.scale / grid->scale + grid->zero - code;
  };
  const auto* quantize = graph.Match<Quantize>(node);
  double offset = 0;
  if (quantize == nullptr || *grid != input.grid ||
      !RoundTripIsExact(*quantize, *grid, *codes, graph.element(x))) {
    offset = std::round(moved_by((codes->low + codes->high) / 2).values().front()) + 0.0;
    const auto is_near = [&](double shift) { return std::abs(shift - offset) <= 1; };
    if (!moved_by(codes->low).All(is_near) || !moved_by(codes->high).All(is_near)) return NoMatch{};
    const std::vector<NodeId> nodes =
        dequantized ? std::vector{graph.producer(x), node} : std::vector{node};
    LOWBIT_ASSIGN_OR_RETURN(const bool shifts, ShiftsEveryCode(context, nodes, *codes, offset));
    if (!shifts) return NoMatch{};
  }
  const ValueId old = graph.output(node);
  const ElementType type = graph.element(old);
  const bool integers = IsInteger(type) && IsInteger(graph.element(input.codes));
  if (offset != 0 && !integers) return NoMatch{};
  Patch patch(graph);
  patch.Replace(
      old, offset == 0 ? patch.ConvertTo(input.codes, type)
                       : patch.Add(ShiftCodes{type, static_cast<int64_t>(offset)}, {input.codes}));
  return patch;
}

// clamp(Q(x; low, high); a, b) == Q(x; clamp(low; a, b), clamp(high; a, b)).
Outcome NarrowQuantizer(const RuleContext& context, NodeId node) {
  const Graph& graph = context.graph;
  // Starting from the Quantize gets there before folding does; from the Clamp, when that is new.
  const NodeId quantizer =
      graph.Match<Quantize>(node) != nullptr ? node : graph.producer(graph.input(node, 0));
  const auto* quantize = graph.Match<Quantize>(quantizer);
  if (quantize == nullptr || !IsInteger(quantize->type)) return NoMatch{};
  const std::optional<NodeId> clamp = graph.sole_user(graph.output(quantizer));
  if (!clamp || graph.Match<Clamp>(*clamp) == nullptr) return NoMatch{};

  Interval codes = quantize->codes();
  for (const int port : {1, 2}) {
    if (graph.input(*clamp, port) == kNoValue) continue;
    const std::optional<Param> bound = Param::Of(graph, graph.input(*clamp, port));
    if (!bound) return NoMatch{};
    for (double* end : {&codes.low, &codes.high}) {
      *end = port == 1 ? std::max(*end, bound->scalar()) : std::min(*end, bound->scalar());
    }
  }
  Quantize op = *quantize;
  SetCodes(op, codes);
  Patch patch(graph);
  patch.Replace(graph.output(*clamp), patch.AddInPlaceOf(quantizer, op, graph.inputs(quantizer)));
  return patch;
}

// Swaps both pairs of limits wherever both fall. The inside keeps its values, up to ties, but the
// two sides outside trade places.
Outcome OrderIntervals(const RuleContext& context, NodeId node) {
  const Graph& graph = context.graph;
  const std::optional<Limits> in = InputLimits(graph, node);
  const std::optional<Limits> out = OutputLimits(graph, node);
  if (!in || !out) return NoMatch{};
  const Param out_span = out->high - out->low;
  const Param swap =
      Param::Zip(in->high - in->low, out_span, [](double a, double b) { return a < 0 && b < 0; });
  if (swap.Is(0)) return NoMatch{};

  Patch patch(graph);
  const ValueId x = graph.input(node, 0);
  Values operands = {x};
  for (const Limits& limits : {SwapWhere(*in, swap), SwapWhere(*out, swap)}) {
    for (const Param& limit : {limits.low, limits.high}) {
      const ValueId old = graph.input(node, static_cast<int>(operands.size()));
      operands.push_back(AddParam(patch, limit, WorkingType(graph.element(old)), x));
    }
  }
  patch.Replace(graph.output(node), patch.AddInPlaceOf(node, graph.op(node), operands));
  return Lossy{std::move(patch), Magnitude((out_span * swap).Hull())};
}

// The input and number of levels of a quantizer that ends at `node` and keeps its input's scale.
std::optional<std::pair<ValueId, int64_t>> MatchRounding(const Graph& graph, NodeId node) {
  if (const auto* op = graph.Match<FakeQuantize>(node)) {
    const std::optional<Limits> in = InputLimits(graph, node);
    if (!in || in != OutputLimits(graph, node)) return std::nullopt;
    return std::pair(graph.input(node, 0), op->levels);
  }
  const NodeId quantizer = graph.producer(graph.input(node, 0));
  const auto* op = graph.Match<Quantize>(quantizer);
  if (op == nullptr || !IsInteger(op->type) || BitWidth(op->type) > 32) return std::nullopt;
  const std::optional<Grid> grid = GridOf(graph, node);
  if (!grid || grid != GridOf(graph, quantizer)) return std::nullopt;
  return std::pair(graph.input(quantizer, 0),
                   static_cast<int64_t>(op->codes().high - op->codes().low) + 1);
}

// What a quantizer clipped is unbounded, so this has no error bound.
Outcome StripQuantizer(const RuleContext& context, NodeId node) {
  const Graph& graph = context.graph;
  const ValueId old = graph.output(node);
  const auto rounding = MatchRounding(graph, node);
  if (!rounding || !IsFloat(graph.element(old)) ||
      std::ranges::count(context.options.strip_levels, rounding->second) == 0) {
    return NoMatch{};
  }
  Patch patch(graph);
  patch.Replace(old, patch.ConvertTo(rounding->first, graph.element(old)));
  return Lossy{std::move(patch), std::nullopt};
}

// Positions [first, first + count) of `param` along an axis on which it varies.
Param SliceOf(const Param& param, int axis, int rank, int64_t first, int64_t count) {
  Ints extents = param.ExtentsAt(rank);
  const int64_t inner = ElementCount(IntSpan(extents).subspan(axis + 1));
  Param::Reals values;
  for (int64_t start = first * inner; start < param.size(); start += extents[axis] * inner) {
    const absl::Span<const double> run = param.values().subspan(start, count * inner);
    values.insert(values.end(), run.begin(), run.end());
  }
  extents[axis] = count;
  return {std::move(extents), std::move(values)};
}

bool RejoinsOneSplit(const Graph& graph, NodeId concat) {
  const NodeId first = graph.producer(graph.input(concat, 0));
  return graph.output_count(first) > 1 &&
         std::ranges::all_of(graph.inputs(concat),
                             [&](ValueId part) { return graph.producer(part) == first; });
}

// FQ(concat(x...)) == concat(FQ(x)...), also with a Relu between them.
Outcome HoistQuantizer(const RuleContext& context, NodeId node) {
  const Graph& graph = context.graph;
  ValueId joined = graph.input(node, 0);
  const auto* unary = graph.Match<Unary>(joined);
  const bool relu =
      unary != nullptr && unary->kind == Unary::Kind::kRelu && graph.sole_user(joined);
  if (relu) joined = graph.input(joined, 0);
  const NodeId concat = graph.producer(joined);
  if (graph.Match<Concat>(concat) == nullptr || !graph.sole_user(joined) ||
      !graph.shape(joined).ranked() || !IsFloat(graph.element(joined)) ||
      RejoinsOneSplit(graph, concat)) {
    return NoMatch{};
  }
  const std::optional<Limits> in = InputLimits(graph, node);
  const std::optional<Levels> out = LevelsToSplit(context, node);
  if (!in || !out || !ChooseCodeType(context.target.activation_types, *out)) return NoMatch{};
  const int rank = graph.shape(joined).rank();
  const int axis = NormalizeAxis(graph.Match<Concat>(concat)->axis, rank).value_or(0);

  Patch patch(graph);
  Values parts;
  int64_t first = 0;
  for (const ValueId part : graph.inputs(concat)) {
    const Dim extent = graph.shape(part).ranked() ? graph.shape(part)[axis] : Dim();
    Values operands = {relu ? patch.Add(kRelu, {part}) : part};
    for (const Param* limit : {&in->low, &in->high, &out->limits.low, &out->limits.high}) {
      const ValueId old = graph.input(node, static_cast<int>(operands.size()));
      if (limit->VariesOn(axis, rank) && (!extent.known() || extent.value() == 0)) {
        return Declined{
            .code = "limits-not-sliceable",
            .reason = absl::StrCat("the limits vary along axis ", axis,
                                   ", where an input has the extent ", ToString(extent)),
            .hint = "give the inputs of the Concat fixed extents"};
      }
      const Param slice =
          limit->VariesOn(axis, rank) ? SliceOf(*limit, axis, rank, first, extent.value()) : *limit;
      operands.push_back(graph.constant(old)->size() == 1
                             ? old
                             : patch.Constant(slice.ToTensor(graph.element(old), rank)));
    }
    parts.push_back(patch.Add(graph.op(node), operands));
    first += extent.known() ? extent.value() : 0;
  }
  patch.Replace(graph.output(node), patch.AddInPlaceOf(concat, graph.op(concat), parts));
  return patch;
}

// A pass, so that the analyses after it see the new quantizers.
absl::Status HoistQuantizers(PassContext& pass) {
  const RuleContext& context = pass.context();
  return ForEachNode(context.graph, [&](NodeId node) {
    if (context.graph.Match<FakeQuantize>(node) == nullptr ||
        context.marks.real_nodes.contains(node)) {
      return absl::OkStatus();
    }
    return pass.Submit(node, HoistQuantizer(context, node));
  });
}

}  // namespace

Rewrite HoistQuantizerRewrite() {
  return {.name = "hoist-quantizer",
          .stage = Stage::kChoose,
          .meaning = "Moves a FakeQuantize from after a Concat onto each of its inputs.",
          .pass = HoistQuantizers};
}

void AddQuantizerSimplifications(Rewrites& rewrites) {
  // In every stage, since moving a dequantization through a Clamp makes this pattern too.
  rewrites.push_back({.name = "narrow-quantizer",
                      .stage = Stage::kFold,
                      .meaning = "Joins a Quantize and a Clamp of its codes into one quantizer.",
                      .anchors = At<Quantize, Clamp>(),
                      .rule = NarrowQuantizer});
  rewrites.push_back({.name = "order-intervals",
                      .exactness = Exactness::kLossy,
                      .stage = Stage::kRecognize,
                      .meaning = "Swaps a quantizer's limits where both of its intervals fall.",
                      .anchors = At<FakeQuantize>(),
                      .rule = OrderIntervals});
  rewrites.push_back({.name = "strip-quantizer",
                      .exactness = Exactness::kLossy,
                      .stage = Stage::kRecognize,
                      .meaning = "Drops a quantizer of very many levels, and so its clipping too.",
                      .anchors = At<FakeQuantize, Dequantize>(),
                      .rule = StripQuantizer});
  rewrites.push_back({.name = "eliminate-quantizer",
                      .meaning = "Drops a quantizer that gives back every code of its input.",
                      .anchors = At<Quantize, FakeQuantize>(),
                      .rule = EliminateQuantizer});
}

}  // namespace lowbit
