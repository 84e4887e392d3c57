// Some converters store quantized weights as the floats that they decode to. This finds the grid.
#include <algorithm>
#include <atomic>
#include <cmath>
#include <vector>

#include "lowbit/ir/ops/contraction.h"
#include "lowbit/ir/ops/quantization.h"
#include "lowbit/ir/ops/reshaping.h"
#include "lowbit/passes/analysis/array.h"
#include "lowbit/passes/lowering/families.h"
#include "lowbit/passes/lowering/layer_operand.h"
#include "lowbit/passes/quantization/elements.h"
#include "lowbit/passes/quantization/grid.h"
#include "lowbit/passes/quantization/layer.h"
#include "lowbit/passes/quantization/param.h"
#include "lowbit/passes/rules/rule.h"

namespace lowbit {
namespace {

constexpr int kMaxSteps = 255;
constexpr int64_t kLeastEvidence = 8;  // Fewer floats could lie on a grid by chance.

// A weight and the largest one, from which the step comes, were each rounded to f32, some twice.
constexpr double kTolerance = 0x1p-22;

bool LieOnGrid(absl::Span<const double> weights, double step) {
  return std::ranges::all_of(weights, [step, inverse = 1 / step](double weight) {
    return std::abs(weight - std::rint(weight * inverse) * step) <= kTolerance * std::abs(weight);
  });
}

// A step, and the range of the weights in such steps.
struct Fit {
  double step = 1;
  Interval codes;
};

// The largest step that `fits` weights within `hull`, with at most 255 steps between them and 0.
std::optional<Fit> FindStep(const Interval& hull, absl::FunctionRef<bool(double)> fits) {
  const Interval range = Hull(hull, 0);
  if (std::isinf(Magnitude(range))) return std::nullopt;
  if (Magnitude(range) == 0) return fits(1) ? std::optional(Fit()) : std::nullopt;
  for (int count = 1; count <= kMaxSteps; ++count) {
    const double step = Magnitude(range) / count;
    if (range.high - range.low > (kMaxSteps + 0.5) * step) break;
    if (fits(step)) return Fit{step, {std::rint(range.low / step), std::rint(range.high / step)}};
  }
  return std::nullopt;
}

// The same for a grid that starts at the least weight, and so need not hold 0. Its weights were
// rounded as sums, to within an error that the largest sets.
std::optional<Fit> FindShiftedStep(absl::Span<const double> weights, const Interval& hull) {
  if (std::ssize(weights) < kLeastEvidence || !std::isnormal(Width(hull))) return std::nullopt;
  const double tolerance = 2 * kTolerance * Magnitude(hull);
  for (int count = 1; count <= kMaxSteps; ++count) {
    const double step = Width(hull) / count;
    const auto fits = [&](double weight) {
      return std::abs(std::remainder(weight - hull.low, step)) <= tolerance;
    };
    if (std::ranges::all_of(weights, fits))
      return Fit{step, {hull.low / step, hull.low / step + count}};
  }
  return std::nullopt;
}

std::optional<Fit> FindStep(absl::Span<const double> weights) {
  const Interval hull = HullOf(weights);
  const std::optional<Fit> fit =
      FindStep(hull, [&](double step) { return LieOnGrid(weights, step); });
  return fit ? fit : FindShiftedStep(weights, hull);
}

// Weights seen as [outer, channels, inner].
struct Channels {
  int64_t outer = 1;
  int64_t count = 1;
  int64_t inner = 1;
  Ints extents;  // Of a parameter with one value for each.

  std::vector<double> First(const Tensor& weights) const {
    std::vector<double> first;
    for (int64_t row = 0; row < outer; ++row) {
      for (int64_t index = 0; index < inner; ++index) {
        first.push_back(weights.Real(row * count * inner + index));
      }
    }
    return first;
  }
};

Channels OutputChannels(const Layer& layer, int port, const Tensor& weights) {
  const IntSpan extents = weights.extents();
  if (weights.rank() < 2) return {.inner = weights.size()};
  const int pair = layer.convolution() != nullptr ? 0 : weights.rank() - 2;
  const int axis = 2 * pair + 1 - layer.SummedAxis(port);
  Channels channels{ElementCount(extents.first(axis)), extents[axis],
                    ElementCount(extents.subspan(axis + 1)), Ints(weights.rank(), 1)};
  channels.extents[axis] = channels.count;
  return channels;
}

std::optional<Fit> FitWhole(const Tensor& weights, absl::Span<const double> first_channel) {
  return FindStep(HullOf(weights), [&](double step) {
    if (!LieOnGrid(first_channel, step)) return false;
    RealReader reader(weights);
    for (auto chunk = reader.Next(); !chunk.empty(); chunk = reader.Next()) {
      if (!LieOnGrid(chunk, step)) return false;
    }
    return true;
  });
}

// Empty unless every channel has a step.
absl::StatusOr<std::vector<Fit>> FitChannels(const Evaluator& evaluator, const Tensor& weights,
                                             const Channels& channels) {
  constexpr int64_t kChannelsAtOnce = 32;
  const Array split(evaluator, weights.Reshaped({channels.outer, channels.count, channels.inner}));
  LOWBIT_ASSIGN_OR_RETURN(const Tensor rows, split.Apply(Transpose{{1, 0, 2}}).tensor());
  const int64_t length = channels.outer * channels.inner;
  std::vector<Fit> fits(channels.count);
  std::atomic<bool> failed = false;
  const int64_t grain = std::max(kChannelsAtOnce, (1 << 16) / length);
  evaluator.ParallelFor(channels.count, grain, [&](int64_t begin, int64_t end) {
    std::vector<double> values;
    for (int64_t channel = begin; channel < end && !failed; ++channel) {
      const int64_t slot = (channel - begin) % kChannelsAtOnce;
      if (slot == 0) {
        ReadReals(rows, channel * length, std::min(kChannelsAtOnce, end - channel) * length,
                  values);
      }
      const std::optional<Fit> fit =
          FindStep(absl::MakeSpan(values).subspan(slot * length, length));
      if (!fit) failed = true;
      fits[channel] = fit.value_or(Fit());
    }
  });
  return failed ? std::vector<Fit>() : fits;
}

// The codes are i8 if they fit. Else they are u8, with one zero point for all if that can be.
std::pair<Grid, ElementType> GridFor(absl::Span<const Fit> fits, const Ints& extents) {
  Param::Reals steps;
  Param::Reals zeros;
  Interval codes;
  for (const Fit& fit : fits) {
    steps.push_back(fit.step);
    zeros.push_back(0 - fit.codes.low);
    codes = Hull(codes, fit.codes);
  }
  Param scale(extents, std::move(steps));
  if (!AreWhole(zeros)) {
    const bool few =
        std::ranges::all_of(fits, [](const Fit& fit) { return Width(fit.codes) < 127.5; });
    return {{std::move(scale), Param(extents, std::move(zeros))},
            few ? ElementType::kI8 : ElementType::kU8};
  }
  if (RangeOf(ElementType::kI8).Contains(codes)) return {{std::move(scale)}, ElementType::kI8};
  const bool shared = codes.high - codes.low <= kMaxSteps;
  return {{std::move(scale), shared ? Param(0 - codes.low) : Param(extents, std::move(zeros))},
          ElementType::kU8};
}

// Weights as codes, under a grid that may change in blocks.
struct Recovered {
  Grid grid;
  ElementType type;
  Blocks blocks;
};

// The largest groups along the summed `axis` of a matrix that each have a step.
absl::StatusOr<std::optional<Recovered>> FitGroups(const Evaluator& evaluator,
                                                   const Tensor& weights, int axis,
                                                   absl::Span<const double> first) {
  constexpr int64_t kLargestGroup = 256;
  const int64_t length = weights.extents()[axis];
  if (length <= kLeastEvidence || !FindStep(first.first(kLeastEvidence))) return std::nullopt;
  const Array whole(evaluator, weights);
  LOWBIT_ASSIGN_OR_RETURN(const Tensor rows,
                          (axis == 0 ? whole.Apply(Transpose{}) : whole).tensor());
  for (int64_t size = std::min(length / 2, kLargestGroup); size >= kLeastEvidence; --size) {
    if (length % size != 0 || !FindStep(first.first(size))) continue;
    const Channels groups = {.count = weights.size() / size, .inner = size};
    LOWBIT_ASSIGN_OR_RETURN(const std::vector<Fit> fits, FitChannels(evaluator, rows, groups));
    if (fits.empty()) continue;
    auto [grid, type] = GridFor(fits, {rows.extents()[0], length / size});
    if (axis == 0) grid = {grid.scale.Permuted({1, 0}, 2), grid.zero.Permuted({1, 0}, 2)};
    return Recovered{std::move(grid), type, {axis, size}};
  }
  return std::nullopt;
}

absl::StatusOr<std::optional<Recovered>> FitWeights(const RuleContext& context, const Layer& layer,
                                                    int port, const Tensor& weights) {
  // Trained floats give themselves away in the first channel, before all of them are read.
  const Channels channels = OutputChannels(layer, port, weights);
  const std::vector<double> first = channels.First(weights);
  const std::optional<Interval> codes = AreWhole(first) ? ScanCodes(weights) : std::nullopt;
  // Whole numbers in a float tensor are what such a target calls lowered.
  if (codes && !context.target.update_precisions) return std::nullopt;
  if (FindStep(first)) {
    const std::optional<Fit> whole = FitWhole(weights, first);
    LOWBIT_ASSIGN_OR_RETURN(
        const std::vector<Fit> fits,
        whole ? std::vector{*whole} : FitChannels(context.evaluator, weights, channels));
    if (!fits.empty()) {
      auto [grid, type] = GridFor(fits, whole ? Ints() : channels.extents);
      return Recovered{std::move(grid), type};
    }
  }
  if (codes && RangeOf(ElementType::kI16).Contains(*codes)) return Recovered{{}, ElementType::kI16};
  if (layer.convolution() != nullptr || weights.rank() != 2 || layer.shape(1 - port).rank() < 2 ||
      context.target.port(MatMul::kName, port).granularity != Granularity::kPerBlock) {
    return std::nullopt;
  }
  return FitGroups(context.evaluator, weights, layer.SummedAxis(port), first);
}

absl::StatusOr<Outcome> RecoverWeights(const RuleContext& context, NodeId node) {
  const Graph& graph = context.graph;
  const int port = graph.constant(graph.input(node, 1)) != nullptr ? 1 : 0;
  const Tensor* tensor = graph.constant(graph.input(node, port));
  const std::optional<Layer> layer = tensor != nullptr ? Layer::Match(graph, node) : std::nullopt;
  if (!layer || tensor->size() == 0 || (port == 0 && layer->convolution() != nullptr) ||
      !IsReady(context, *layer, 1 - port)) {
    return NoMatch{};
  }
  const ElementType real = tensor->element();
  if (BitWidth(real) < 8) return NoMatch{};
  LOWBIT_ASSIGN_OR_RETURN(const std::optional<Recovered> recovered,
                          FitWeights(context, *layer, port, *tensor));
  if (!recovered || CheckRepresentable(recovered->grid, real)) return NoMatch{};
  const auto& [grid, type, blocks] = *recovered;

  const ElementType working = WorkingType(real);
  const Array scale(context.evaluator, grid.scale.ToTensor(working, tensor->rank()));
  const Array zero(context.evaluator, grid.zero.ToTensor(working, tensor->rank()));
  const Array codes =
      Array(context.evaluator, *tensor)
          .As(working)
          .Apply(Quantize{.type = type, .zero_first = !grid.zero.IsIntegral(), .blocks = blocks},
                 {scale, zero});
  LOWBIT_ASSIGN_OR_RETURN(const Tensor stored, codes.tensor());
  Patch patch(graph);
  const Values operands = AddDequantizeOperands(patch, patch.Constant(stored), grid, real);
  patch.ReplaceInput(node, port, patch.Add(Dequantize{real, blocks}, operands));
  return patch;
}

}  // namespace

void AddWeightRecoveryRewrites(Rewrites& rewrites) {
  rewrites.push_back(
      {"recover-weights", Exactness::kReal, Stage::kLower,
       "Turns float weights that lie on a grid, per tensor, channel or group, back into codes.",
       At<MatMul, Gemm, Convolution>(), RecoverWeights});
}

}  // namespace lowbit
