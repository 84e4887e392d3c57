// Lossy ways to keep a region on one grid: across a Concat, and through an average.
#include <algorithm>
#include <cmath>

#include "lowbit/ir/ops/quantization.h"
#include "lowbit/ir/ops/reduction.h"
#include "lowbit/ir/ops/slicing.h"
#include "lowbit/passes/analysis/ranges.h"
#include "lowbit/passes/lowering/acceptance.h"
#include "lowbit/passes/lowering/choose/regions.h"
#include "lowbit/passes/lowering/families.h"
#include "lowbit/passes/quantization/grid.h"
#include "lowbit/passes/quantization/quantizer.h"
#include "lowbit/passes/rules/marks.h"
#include "lowbit/passes/rules/rule.h"
#include "lowbit/passes/rules/walk.h"
#include "lowbit/passes/targets/target.h"

namespace lowbit {
namespace {

// Flags each region that holds a Concat, feeds a per-tensor port and is fed by quantizers alone.
absl::Status MarkAlignment(PassContext& pass) {
  const RuleContext& context = pass.context();
  const Graph& graph = context.graph;
  std::vector<NodeId> concats;
  LOWBIT_RETURN_IF_ERROR(ForEachNode(graph, [&](NodeId node) {
    if (graph.Match<Concat>(node) != nullptr && IsFloat(graph.element(graph.output(node)))) {
      concats.push_back(node);
    }
    return absl::OkStatus();
  }));
  if (concats.empty() || context.marks.per_tensor_ports.empty()) return absl::OkStatus();

  struct Candidate {
    std::vector<NodeId> sources;
    bool only_quantizers = true;
  };
  Regions regions(context);
  absl::flat_hash_map<ValueId, Candidate> candidates;
  for (const Use& use : context.marks.per_tensor_ports) {
    if (graph.contains(use.node)) candidates[regions.Find(graph.input(use.node, use.port))];
  }
  LOWBIT_RETURN_IF_ERROR(ForEachNode(graph, [&](NodeId node) {
    if (graph.op(node).preserves_codes()) return absl::OkStatus();
    for (const ValueId value : graph.outputs(node)) {
      const auto found = candidates.find(regions.Find(value));
      if (found == candidates.end()) continue;
      found->second.sources.push_back(node);
      found->second.only_quantizers &=
          graph.Match<FakeQuantize>(node) != nullptr || graph.Match<Dequantize>(node) != nullptr;
    }
    return absl::OkStatus();
  }));
  for (const NodeId concat : concats) {
    auto entry = candidates.extract(regions.Find(graph.output(concat)));
    if (!entry || !entry.mapped().only_quantizers || entry.mapped().sources.size() < 2) continue;
    std::vector<NodeId>& sources = entry.mapped().sources;
    pass.Note(concat, [&] { return absl::StrCat(sources.size(), " quantizers need one grid"); });
    pass.marks().regions_to_align.push_back(std::move(sources));
  }
  return absl::OkStatus();
}

// The values that one source of a region gives.
struct Share {
  NodeId node;
  double first = 0;
  double last = 0;
  int64_t count = 0;

  double step() const { return std::abs(last - first) / static_cast<double>(count - 1); }
};

std::optional<Share> ShareOf(const RuleContext& context, NodeId node) {
  if (const std::optional<Levels> levels = LevelsToSplit(context, node)) {
    const auto& [low, high] = levels->limits;
    if (!low.is_scalar() || !high.is_scalar()) return std::nullopt;
    return Share{node, low.scalar(), high.scalar(), levels->count};
  }
  const std::optional<Dequantized> source =
      MatchDequantize(context.graph, context.graph.output(node));
  if (!source || !source->grid.is_scalar()) return std::nullopt;
  const std::optional<Interval> codes = context.ranges.Codes(source->codes);
  if (!codes || codes->high == codes->low || codes->high - codes->low > 65535) return std::nullopt;
  const double scale = source->grid.scale.scalar();
  const double zero = source->grid.zero.scalar();
  return Share{node, (codes->low - zero) * scale, (codes->high - zero) * scale,
               static_cast<int64_t>(codes->high - codes->low) + 1};
}

// Whether the values of `share` lie on the grid that starts at `origin`, up to float rounding.
bool LiesOn(const Share& share, double origin, double step) {
  constexpr double kSlack = 0x1p-10;
  const double first = (share.first - origin) / step;
  return std::abs(first - std::round(first)) <= kSlack &&
         std::abs(share.step() / step - 1) * static_cast<double>(share.count) <= kSlack;
}

// The levels that span all shares: with their own step if they all have it and `type` has room.
Levels CommonLevels(absl::Span<const Share> shares, const CodeType& type) {
  Interval hull = kNoNumber;
  for (const Share& share : shares) hull = Hull(Hull(hull, share.first), share.last);
  Levels levels = {.limits = {hull.low, hull.high}, .count = int64_t{1} << type.bits};
  const double step = shares.front().step();
  const double needed = std::round((hull.high - hull.low) / step) + 1;
  if (needed <= static_cast<double>(levels.count) &&
      std::ranges::all_of(shares, [&](const Share& s) { return LiesOn(s, hull.low, step); })) {
    levels.count = static_cast<int64_t>(needed);
  }
  return levels;
}

// Adds the codes on `grid` nearest to `real`, within `codes`.
ValueId AddRounded(Patch& patch, ValueId real, const Grid& grid, ElementType type,
                   const Interval& codes) {
  const ElementType working = WorkingType(patch.element(real));
  Quantize op = {.type = type};
  op.zero_first = !grid.zero.IsIntegral() || !RangeOf(type).Contains(grid.zero.Hull());
  SetCodes(op, codes);
  const ValueId x = patch.ConvertTo(real, working);
  const ValueId scale = AddParam(patch, grid.scale, working, x);
  if (grid.zero.Is(0)) return patch.Add(op, {x, scale});
  return patch.Add(op, {x, scale, AddParam(patch, grid.zero, op.zero_first ? working : type, x)});
}

// The codes on `grid` nearest to the first and the last value of `share`.
Limits CodesOf(const Share& share, const Grid& grid) {
  const auto code = [&](double value) {
    return std::round(value / grid.scale.scalar() + grid.zero.scalar()) + 0.0;
  };
  return {code(share.first), code(share.last)};
}

Outcome Align(const RuleContext& context, const Share& share, const Levels& common,
              const CodeType& type) {
  const Graph& graph = context.graph;
  const Grid grid = Encode(common, type).grid;
  const Limits ends = CodesOf(share, grid);
  const Interval codes = Hull(ends.low.Hull(), ends.high.Hull());
  const ValueId old = graph.output(share.node);
  const ElementType storage = StorageType(context.target, type, graph.element(old));
  const FakeQuantize fewer_levels = {static_cast<int64_t>(codes.high - codes.low) + 1, storage};
  Patch patch(graph);
  const ValueId aligned = graph.Match<FakeQuantize>(share.node) != nullptr
                              ? AddWithOutputLimits(patch, share.node, fewer_levels, ends)
                              : AddRounded(patch, old, grid, storage, codes);
  patch.Replace(old, AddDequantize(patch, aligned, grid, graph.element(old)));
  // Half an old step, half a new one, and half a new one by which the limits were rounded.
  const double step = grid.scale.scalar();
  const bool exact = LiesOn(share, common.limits.low.scalar(), step);
  return Lossy{std::move(patch), exact ? 0 : share.step() / 2 + step};
}

absl::Status AlignRegion(PassContext& pass, absl::Span<const NodeId> sources) {
  const RuleContext& context = pass.context();
  std::vector<Share> shares;
  for (const NodeId node : sources) {
    const std::optional<Share> share = ShareOf(context, node);
    if (!share || share->first == share->last) {
      return pass.Submit(node, Declined{.code = "no-tensor-interval",
                                        .reason = "it has no one constant interval of values",
                                        .hint = "quantize this input per tensor"});
    }
    shares.push_back(*share);
  }
  const Share& finest = *std::ranges::max_element(shares, {}, &Share::count);
  const bool aligned = std::ranges::all_of(shares, [&](const Share& share) {
    return (share.first == finest.first && share.last == finest.last &&
            share.count == finest.count);
  });
  const auto& types = context.target.activation_types;
  const auto type =
      std::ranges::find_if(types, [&](const CodeType& t) { return Holds(t, finest.count); });
  if (aligned || type == types.end()) return absl::OkStatus();

  const Levels common = CommonLevels(shares, *type);
  const Grid grid = Encode(common, *type).grid;
  for (const Share& share : shares) {
    const Limits ends = CodesOf(share, grid);
    const double left = std::abs(ends.high.scalar() - ends.low.scalar()) + 1;
    std::optional<Declined> why =
        CheckRepresentable(grid, context.graph.element(context.graph.output(share.node)));
    if (left <= 2) {
      why = Declined{.code = "too-few-levels",
                     .reason = absl::StrCat("a common step of ", ToString(grid.scale),
                                            " would leave it ", left, " levels"),
                     .hint = "give the inputs of the Concat similar ranges"};
    }
    if (why) return pass.Submit(share.node, *std::move(why));
  }
  for (const Share& share : shares) {
    LOWBIT_RETURN_IF_ERROR(pass.Submit(share.node, Align(context, share, common, *type)));
  }
  return absl::OkStatus();
}

absl::Status AlignIntervals(PassContext& pass) {
  for (const std::vector<NodeId>& sources : std::exchange(pass.marks().regions_to_align, {})) {
    LOWBIT_RETURN_IF_ERROR(AlignRegion(pass, sources));
  }
  return absl::OkStatus();
}

// mean(D(q)) ~ D(round(mean(q))), off by at most half a step.
Outcome KeepAvgPoolInteger(const RuleContext& context, NodeId node) {
  const Graph& graph = context.graph;
  const auto* pool = graph.Match<Pool>(node);
  const auto* reduce = graph.Match<Reduce>(node);
  if (pool != nullptr ? pool->kind != Pool::Kind::kAverage : reduce->kind != Reduce::Kind::kMean) {
    return NoMatch{};
  }
  const ValueId old = graph.output(node);
  const std::optional<Dequantized> input = MatchDequantize(graph, graph.input(node, 0));
  if (!input || !FeedsContraction(context, old)) return NoMatch{};
  const std::optional<Interval> codes = context.ranges.Codes(input->codes);
  if (!codes || codes->high - codes->low > 65535) return NoMatch{};
  // strip-quantizer would drop the new quantizer again, and so on for ever.
  const auto levels = static_cast<int64_t>(codes->high - codes->low) + 1;
  if (std::ranges::count(context.options.strip_levels, levels) > 0 &&
      (std::ranges::count(context.options.allow, "strip-quantizer") > 0 ||
       std::ranges::count(context.target.allow, "strip-quantizer") > 0)) {
    return NoMatch{};
  }

  const Grid& grid = input->grid;
  const int rank = graph.shape(input->codes).rank();
  std::optional<Ints> axes = pool != nullptr ? Ints() : reduce->Axes(graph.operands(node));
  for (int axis = 2; pool != nullptr && axis < rank; ++axis) axes->push_back(axis);
  const bool keeps_grid =
      axes && graph.shape(old).rank() == rank && std::ranges::none_of(*axes, [&](int64_t axis) {
        return grid.VariesOn(static_cast<int>(axis), rank);
      });
  const bool averages_zeros = pool != nullptr && pool->count_padding;
  if ((!grid.is_scalar() && !keeps_grid) || grid.scale.Any([](double s) { return s == 0; }) ||
      (averages_zeros && !codes->Contains(grid.zero.Hull()))) {
    return Declined{
        .code = "mean-off-grid",
        .reason = absl::StrCat("no codes under the scale ", ToString(grid.scale),
                               " and the zero point ", ToString(grid.zero), " cover every mean"),
        .hint = "put a quantizer after the average"};
  }
  Patch patch(graph);
  const ValueId mean = patch.AddInPlaceOf(node, graph.op(node), graph.inputs(node));
  const ValueId rounded = AddRounded(patch, mean, grid, graph.element(input->codes), *codes);
  patch.Replace(old, AddDequantize(patch, rounded, grid, graph.element(old)));
  return Lossy{std::move(patch), Magnitude(grid.scale.Hull()) / 2};
}

}  // namespace

void AddAlignmentRewrites(Rewrites& rewrites) {
  rewrites.push_back(
      {.name = "mark-alignment",
       .stage = Stage::kChoose,
       .meaning = "Finds the quantizers that meet in a Concat and feed a per-tensor port.",
       .pass = MarkAlignment});
  rewrites.push_back(
      {.name = "align-intervals",
       .exactness = Exactness::kLossy,
       .stage = Stage::kChoose,
       .meaning = "Puts the quantizers that meet in a Concat on one grid, with fewer levels each.",
       .pass = AlignIntervals});
  rewrites.push_back({.name = "keep-avg-pool-integer",
                      .exactness = Exactness::kLossy,
                      .meaning = "Rounds an average to its input's codes when a layer reads it.",
                      .anchors = At<Pool, Reduce>(),
                      .rule = KeepAvgPoolInteger});
}

}  // namespace lowbit
