// Brings a convolution straight before its quantizer, so that fuse-requantize joins the two.
#include <cmath>

#include "lowbit/ir/ops/contraction.h"
#include "lowbit/ir/ops/elementwise.h"
#include "lowbit/ir/ops/normalization.h"
#include "lowbit/ir/ops/pairs.h"
#include "lowbit/ir/ops/quantization.h"
#include "lowbit/ir/ops/reduction.h"
#include "lowbit/ir/ops/window.h"
#include "lowbit/passes/analysis/ranges.h"
#include "lowbit/passes/lowering/adapt/layer_forms.h"
#include "lowbit/passes/quantization/affine.h"
#include "lowbit/passes/quantization/grid.h"
#include "lowbit/passes/quantization/param.h"
#include "lowbit/passes/rules/rule.h"
#include "lowbit/passes/rules/walk.h"
#include "lowbit/passes/runtime/rewrites.h"

namespace lowbit {
namespace {

using enum ElementType;

// The most by which a rounded bias may move a value, in steps of the quantizer after it.
constexpr double kMostError = 0.25;

bool IsPerChannel(const Grid& grid, int rank) {
  return rank > 2 && grid.scale.rank() <= rank && grid.scale.size() == grid.scale.Extent(1, rank) &&
         grid.zero.size() == grid.zero.Extent(1, rank);
}

// The step of a Quantize that a convolution can take in.
std::optional<double> FusableStep(const Graph& graph, NodeId node) {
  const auto* quantize = graph.Match<Quantize>(node);
  const std::optional<Grid> grid = quantize != nullptr ? GridOf(graph, node) : std::nullopt;
  if (!grid || quantize->type != kU8 || quantize->rounding != Quantize::Rounding::kHalfEven ||
      !grid->is_scalar() || grid->scale.scalar() <= 0 || !grid->zero.IsIntegral() ||
      (quantize->zero_first && std::fmod(grid->zero.scalar(), 2) != 0)) {
    return std::nullopt;
  }
  return grid->scale.scalar();
}

// The slope of a LeakyRelu or PRelu that is the maximum of x and x times that.
std::optional<Param> LeakOf(const Graph& graph, NodeId node) {
  std::optional<Param> slope;
  if (graph.op(node).Is(kLeakyRelu)) slope = graph.Match<Activation>(node)->alpha;
  if (graph.op(node).Is(kPRelu)) slope = RealConstant(graph, graph.input(node, 1));
  const bool fits = slope && slope->All([](double s) { return s != 0 && s <= 1; }) &&
                    graph.shape(graph.input(node, 0)) == graph.shape(graph.output(node)) &&
                    IsPerChannel({.scale = *slope}, graph.shape(graph.output(node)).rank());
  return fits ? slope : std::nullopt;
}

// That step, if such a Quantize is all that reads `value`, perhaps after a clamp or a leak.
std::optional<double> StepAfter(const Graph& graph, ValueId value) {
  std::optional<NodeId> user = graph.sole_user(value);
  if (user && graph.input(*user, 0) == value &&
      (ClampLimits(graph, *user) || LeakOf(graph, *user))) {
    user = graph.sole_user(graph.output(*user));
  }
  return user ? FusableStep(graph, *user) : std::nullopt;
}

// A Dequantize, and the constant arithmetic from there to `end` as one grid.
struct Chain {
  ValueId start;
  Grid grid;
};

std::optional<Chain> MatchChain(const Graph& graph, ValueId end) {
  Param scale = 1;
  Param shift = 0;
  for (Walk walk(end); const ValueId value : walk) {
    if (graph.Match<Dequantize>(value) != nullptr) {
      const std::optional<Param> offset = DivideWhereNeeded(shift, scale);
      return offset ? std::optional(Chain{value, {scale, 0 - *offset}}) : std::nullopt;
    }
    const std::optional<Affine> affine = graph.Match<BatchNorm>(value) != nullptr
                                             ? MatchBatchNorm(graph, graph.producer(value))
                                             : MatchScaleShift(graph, value);
    if (!affine || !graph.sole_user(affine->x)) break;
    shift = shift + affine->shift * scale;
    scale = scale * affine->scale;
    walk.Add(affine->x);
  }
  return std::nullopt;
}

// `outer` applied to the result of `inner`.
std::optional<Grid> Compose(const Grid& inner, const Grid& outer, int rank) {
  if (!IsPerChannel(inner, rank) || !IsPerChannel(outer, rank)) return std::nullopt;
  const Param scale = inner.scale * outer.scale;
  if (scale.Any([](double s) { return s == 0; })) return std::nullopt;
  const Grid grid = {scale, inner.zero + outer.zero / inner.scale};
  return CheckRepresentable(grid, kF32) ? std::nullopt : std::optional(grid);
}

// Ends a rule by giving the sums their zero point as a whole bias.
Outcome ReplaceByBiasedSums(Patch patch, NodeId node, ValueId sums, const Grid& grid,
                            const Interval& range, double step) {
  const Param bias = SnapToCodes(0 - grid.zero, 0.5);
  const double error = Magnitude((bias + grid.zero) * grid.scale);
  if (error > kMostError * step || !RangeOf(kI32).Contains(range + bias.Hull()) ||
      !RangeOf(kI32).Contains(bias.Hull())) {
    return NoMatch{};
  }
  if (!bias.Is(0)) sums = patch.Add(kAdd, {sums, AddParam(patch, bias, kI32, sums)});
  patch.Replace(patch.graph().output(node),
                AddDequantize(patch, sums, {.scale = grid.scale}, kF32));
  if (error == 0) return patch;
  return Lossy{std::move(patch), error};
}

// A convolution or deconvolution from which only arithmetic leads to `value`, and then a quantizer.
struct Candidate {
  ScaledSums layer;
  Chain chain;
  double step;
};

std::optional<Candidate> MatchCandidate(const Graph& graph, ValueId value) {
  const std::optional<double> step = StepAfter(graph, value);
  const std::optional<Chain> chain = step ? MatchChain(graph, value) : std::nullopt;
  const auto layer = chain ? MatchScaledSums(graph, chain->start) : std::nullopt;
  if (!step || !chain || !layer || (chain->start != value && !graph.sole_user(chain->start)))
    return std::nullopt;
  return Candidate{*layer, *chain, *step};
}

// With strides, spreading the data would cost more than fusing gains.
absl::StatusOr<Outcome> DeconvolveByConvolution(const RuleContext& context, NodeId node) {
  const std::optional<Candidate> found = MatchCandidate(context.graph, context.graph.output(node));
  if (!found ||
      ElementCount(context.graph.Match<Convolution>(found->layer.convolution)->window.strides) >
          1) {
    return NoMatch{};
  }
  return DeconvolutionToConvolution(context, found->layer.convolution);
}

Outcome FoldIntoConvolution(const RuleContext& context, NodeId node) {
  const Graph& graph = context.graph;
  const ValueId value = graph.output(node);
  const std::optional<Candidate> found = MatchCandidate(graph, value);
  if (!found || graph.Match<Convolution>(found->layer.convolution)->transposed ||
      (found->chain.start == value && GridOf(graph, node).value_or(Grid()).zero.Is(0))) {
    return NoMatch{};
  }
  const auto grid = Compose(found->layer.grid, found->chain.grid, graph.shape(value).rank());
  if (!grid) return NoMatch{};
  const ValueId sums = graph.output(found->layer.convolution);
  return ReplaceByBiasedSums(Patch(graph), node, sums, *grid,
                             context.ranges.Integers(sums, {-0x1p29, 0x1p29}), found->step);
}

// Sums each channel of u8 codes by itself. All its taps have the same weight.
ValueId AddDepthwise(Patch& patch, NodeId node, Convolution op, IntSpan kernel, const Param& weight,
                     const Dequantized& input) {
  op.groups = patch.shape(input.codes)[1].value();
  op.type = kI32;
  Ints extents = {op.groups, 1};
  extents.insert(extents.end(), kernel.begin(), kernel.end());
  Ints by_channel(extents.size(), 1);
  by_channel[0] = weight.size();
  const Param taps(by_channel, {weight.values().begin(), weight.values().end()});
  const Tensor weights = Tensor::FromReals(kI8, extents, taps.Expand(extents));
  const ValueId sums = patch.Add(op, {input.codes, patch.Constant(weights), kNoValue,
                                      patch.Scalar(kU8, input.grid.zero.scalar())});
  patch.NameProducer(sums, absl::StrCat(patch.graph().Label(node), "/depthwise"));
  return sums;
}

bool HasChannels(const Graph& graph, ValueId codes) {
  const Shape& shape = graph.shape(codes);
  return graph.element(codes) == kU8 && shape.rank() > 2 && shape.rank() < 6 && shape[1].known() &&
         shape[1].value() > 0;
}

// Whether a convolution gives `codes`, which the runtime then holds with their channels last.
bool FollowsConvolution(const Graph& graph, ValueId codes) {
  if (graph.Match<Clamp>(codes) != nullptr) codes = graph.input(codes, 0);
  return graph.Match<RequantizedConvolution>(codes) != nullptr ||
         (graph.Match<Quantize>(codes) != nullptr && MatchScaledSums(graph, graph.input(codes, 0)));
}

Outcome RequantizeByConvolution(const RuleContext& context, NodeId node) {
  const Graph& graph = context.graph;
  const ValueId value = graph.output(node);
  const std::optional<double> step = StepAfter(graph, value);
  const std::optional<Chain> chain = step ? MatchChain(graph, value) : std::nullopt;
  const auto input = chain ? MatchDequantize(graph, chain->start) : std::nullopt;
  if (!input || graph.element(value) != kF32 || !HasChannels(graph, input->codes) ||
      !FollowsConvolution(graph, input->codes)) {
    return NoMatch{};
  }
  const int rank = graph.shape(value).rank();
  const std::optional<Grid> grid = Compose(input->grid, chain->grid, rank);
  if (!grid || grid == GridOf(graph, *graph.sole_user(value))) return NoMatch{};
  // Of the large weights, the one that brings the bias nearest to a whole number. The first is a
  // power of two, which keeps ties as they are.
  const Param weight = grid->zero.Map([](double zero) {
    const auto excess = [&](int w) { return std::abs(std::remainder(zero * w, 1.0)) / w; };
    int best = kSafeWeight;
    for (int w = best + 1; w <= INT8_MAX; ++w) best = excess(w) < excess(best) ? w : best;
    return static_cast<double>(best);
  });
  Patch patch(graph);
  const ValueId sums =
      AddDepthwise(patch, node, {}, Ints(rank - 2, 1), weight, {input->codes, Grid()});
  return ReplaceByBiasedSums(std::move(patch), node, sums,
                             {grid->scale / weight, grid->zero * weight}, {0, UINT8_MAX * INT8_MAX},
                             *step);
}

Outcome AverageByConvolution(const RuleContext& context, NodeId node) {
  constexpr int64_t kMostTaps = 64;
  const Graph& graph = context.graph;
  const Pool& pool = *graph.Match<Pool>(node);
  const ValueId value = graph.output(node);
  const std::optional<Dequantized> input = MatchDequantize(graph, graph.input(node, 0));
  const int64_t taps = ElementCount(pool.kernel);
  if (pool.kind != Pool::Kind::kAverage || !input || !HasChannels(graph, input->codes) ||
      graph.element(value) != kF32 || !StepAfter(graph, value) || taps > kMostTaps ||
      !input->grid.is_scalar() ||
      RoundTo(kU8, input->grid.zero.scalar()) != input->grid.zero.scalar()) {
    return NoMatch{};
  }
  const std::optional<WindowAxes> axes = pool.Geometry(graph.shape(input->codes));
  if (!axes) return NoMatch{};
  Convolution op = {.window = {.strides = pool.window.strides, .dilations = pool.window.dilations}};
  for (const WindowAxis& axis : *axes) {
    // Every window must be divided by the same count.
    const bool overhangs =
        pool.ceil_mode && axis.stride > 1 &&
        (!axis.input.known() ||
         (axis.input.value() + axis.pad_begin + axis.pad_end - axis.span()) % axis.stride != 0);
    if (overhangs || (!pool.count_padding && axis.pad_begin + axis.pad_end != 0)) return NoMatch{};
    op.window.pads_begin.push_back(axis.pad_begin);
    op.window.pads_end.push_back(axis.pad_end);
  }
  Patch patch(graph);
  const ValueId sums = AddDepthwise(patch, node, op, pool.kernel, 1, *input);
  if (!patch.status().ok() || !Merge(patch.type(sums), {kI32, graph.shape(value)}).ok())
    return NoMatch{};
  return ReplaceByDequantize(std::move(patch), value, sums,
                             {.scale = input->grid.scale / static_cast<double>(taps)});
}

// Q(max(y, a * y)) == max(Q(y), Q(a * y)), since Q never decreases.
Outcome SplitLeak(const RuleContext& context, NodeId node) {
  const Graph& graph = context.graph;
  const NodeId leak = graph.producer(graph.input(node, 0));
  const std::optional<Param> slope = LeakOf(graph, leak);
  const ValueId real = graph.input(leak, 0);
  if (!slope || !FusableStep(graph, node) || !graph.sole_user(graph.output(leak)) ||
      !graph.sole_user(real)) {
    return NoMatch{};
  }
  const std::optional<ScaledSums> layer = MatchScaledSums(graph, real);
  if (!layer || graph.Match<Convolution>(layer->convolution)->transposed ||
      !GridOf(graph, graph.producer(real)).value_or(Grid()).zero.Is(0) ||
      CheckRepresentable({.scale = layer->grid.scale * *slope}, kF32)) {
    return NoMatch{};
  }
  Patch patch(graph);
  ValueId sums = patch.Add(graph.op(layer->convolution), graph.inputs(layer->convolution));
  patch.NameProducer(sums, absl::StrCat(graph.Label(layer->convolution), "/leak"));
  if (!layer->grid.zero.Is(0)) {
    sums = patch.Add(kAdd, {sums, AddParam(patch, 0 - layer->grid.zero, kI32, sums)});
  }
  Values codes;
  for (const ValueId side :
       {real, AddDequantize(patch, sums, {.scale = layer->grid.scale * *slope}, kF32)}) {
    codes.push_back(patch.Add(graph.op(node), {side, graph.input(node, 1), graph.input(node, 2)}));
  }
  patch.Replace(graph.output(node), patch.AddInPlaceOf(leak, kMaximum, codes));
  return patch;
}

}  // namespace

std::optional<ScaledSums> MatchScaledSums(const Graph& graph, ValueId value) {
  if (graph.Match<Dequantize>(value) == nullptr || graph.element(value) != kF32)
    return std::nullopt;
  ValueId sums = graph.input(value, 0);
  if (graph.element(sums) != kI32 || !graph.sole_user(sums)) return std::nullopt;
  std::optional<Param> bias = 0;
  if (graph.op(sums).Is(kAdd)) {
    bias = Param::Of(graph, graph.input(sums, 1));
    sums = graph.input(sums, 0);
  }
  const NodeId node = graph.producer(sums);
  if (!bias || graph.Match<Convolution>(node) == nullptr || !graph.sole_user(sums) ||
      graph.input(node, Convolution::kBiasPort) != kNoValue ||
      graph.shape(sums) != graph.shape(value)) {
    return std::nullopt;
  }
  std::optional<Grid> grid = GridOf(graph, graph.producer(value));
  if (!grid) return std::nullopt;
  grid->zero = grid->zero - *bias;
  if (!IsPerChannel(*grid, graph.shape(sums).rank())) return std::nullopt;
  return ScaledSums{node, *std::move(grid)};
}

void AddFusionRewrites(Rewrites& rewrites) {
  const auto add = [&](const char* name, Exactness exactness, const char* meaning,
                       std::vector<const OpClass*> anchors, Rule rule) {
    rewrites.push_back({name, exactness, Stage::kLower, meaning, std::move(anchors),
                        std::move(rule), nullptr, /*optional=*/true});
  };
  add("deconvolve-by-convolution", Exactness::kExact,
      "Writes a deconvolution without strides as a convolution, if a quantizer follows.",
      At<Binary, BatchNorm, Dequantize>(), DeconvolveByConvolution);
  add("fold-into-convolution", Exactness::kLossy,
      "Folds a bias or a BatchNorm between a convolution and a quantizer into its integer bias.",
      At<Binary, BatchNorm, Dequantize>(), FoldIntoConvolution);
  add("requantize-by-convolution", Exactness::kLossy,
      "Computes a BatchNorm or a change of grid between two quantizers as a depthwise convolution.",
      At<Binary, BatchNorm, Dequantize>(), RequantizeByConvolution);
  add("average-by-convolution", Exactness::kReal,
      "Computes an average pool between two quantizers as a depthwise convolution.", At<Pool>(),
      AverageByConvolution);
  add("split-leak", Exactness::kReal,
      "Computes a convolution, a LeakyRelu and a quantizer as the maximum of two such "
      "convolutions.",
      At<Quantize>(), SplitLeak);
}

}  // namespace lowbit
