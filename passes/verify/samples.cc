#include "lowbit/passes/verify/samples.h"

#include <cmath>
#include <random>

#include "absl/algorithm/container.h"
#include "lowbit/ir/ops/boundary.h"
#include "lowbit/ir/ops/elementwise.h"
#include "lowbit/ir/ops/indexing.h"
#include "lowbit/ir/ops/quantization.h"
#include "lowbit/ir/ops/slicing.h"
#include "lowbit/ir/ops/thresholds.h"
#include "lowbit/passes/analysis/stacks.h"
#include "lowbit/passes/quantization/elements.h"
#include "lowbit/passes/rules/walk.h"

namespace lowbit {
namespace {

constexpr double kOvershoot = 0.05;     // Of a quantizer's range, so that both ends saturate.
constexpr double kLoud = 64;            // Times the usual range.
constexpr double kFarthestClamp = 1e6;  // A limit beyond it stands for none.
constexpr int64_t kShortList = 8;       // May hold extents or counts, which must stay small.
// The search for sizes touches about this many elements, in no more than kMostTrials runs.
constexpr double kSearchWork = 0x1p30;
constexpr int64_t kMostTrials = 4096;
// As attention is quadratic, a modest input can make a tensor that no memory holds.
constexpr int64_t kMostPositions = 1 << 22;

// The hull of a small constant, which may stand behind a Convert or the like.
std::optional<Interval> ConstantHull(const Graph& graph, ValueId start) {
  for (Walk walk(start); const ValueId value : walk) {
    if (const Tensor* tensor = graph.constant(value)) return HullOf(*tensor);
    if (graph.Match<Convert>(value) || graph.op(value).moves_data())
      walk.Add(graph.input(value, 0));
  }
  return std::nullopt;
}

// The values of operand `use` that `node` tells apart, if it is a quantizer or a table.
std::optional<Interval> RangeReadBy(const Graph& graph, Use use) {
  const auto operand = [&](int port) { return ConstantHull(graph, graph.input(use.node, port)); };
  if (const auto* gather = graph.Match<Gather>(use.node); gather && use.port == 1) {
    const Shape& table = graph.shape(graph.input(use.node, 0));
    const absl::StatusOr<int> axis = NormalizeAxis(gather->axis, table.rank());
    if (!axis.ok() || !table[*axis].known()) return std::nullopt;
    return Interval{0, static_cast<double>(table[*axis].value() - 1)};
  }
  const std::optional<Interval> first = operand(1);
  const std::optional<Interval> second = operand(2);
  if (use.port != 0 || !first) return std::nullopt;
  if (const auto* quantize = graph.Match<Quantize>(use.node)) {
    return (quantize->codes() - second.value_or(Interval{})) * *first;
  }
  if (graph.Match<MultiThreshold>(use.node)) return first;
  if (graph.Match<FakeQuantize>(use.node) && second) return Hull(*first, *second);
  return std::nullopt;
}

// A value that is about (input * scale + shift).
struct Image {
  ValueId value;
  double scale = 1;
  double shift = 0;
};

std::optional<Image> ImageAfter(const Graph& graph, Use use, const Image& image) {
  const Op& op = graph.op(use.node);
  if (graph.output_count(use.node) == 0) return std::nullopt;
  const ValueId result = graph.output(use.node);
  if (op.traits().data.contains(use.port) && (op.preserves_codes() || op.As<Convert>())) {
    return Image{result, image.scale, image.shift};
  }
  if (!op.As<Binary>()) return std::nullopt;
  const std::optional<Interval> other = ConstantHull(graph, graph.input(use.node, 1 - use.port));
  if (!other) return std::nullopt;
  const double c = (other->low + other->high) / 2;
  if (op.Is(kAdd)) return Image{result, image.scale, image.shift + c};
  if (op.Is(kMultiply)) return Image{result, image.scale * c, image.shift * c};
  if (use.port != 0) return std::nullopt;
  if (op.Is(kSubtract)) return Image{result, image.scale, image.shift - c};
  if (op.Is(kDivide)) return Image{result, image.scale / c, image.shift / c};
  return std::nullopt;
}

// The inputs that span the first quantizers below `input`, if there are any.
std::optional<Interval> SpanOf(const Graph& graph, ValueId input) {
  Interval span = kNoNumber;
  absl::flat_hash_map<ValueId, Image> images = {{input, {input}}};
  for (Walk walk(input); const ValueId value : walk) {
    const Image image = images.at(value);
    for (const Use use : graph.uses(image.value)) {
      if (const std::optional<Interval> range = RangeReadBy(graph, use)) {
        const Interval inputs = (*range - Interval{image.shift, image.shift}) *
                                Interval{1 / image.scale, 1 / image.scale};
        if (inputs.low < inputs.high && Magnitude(inputs) < 1e9) span = Hull(span, inputs);
      } else if (const std::optional<Image> next = ImageAfter(graph, use, image)) {
        images.emplace(next->value, *next);
        walk.Add(next->value);
      }
    }
  }
  return span == kNoNumber ? std::nullopt : std::optional(span);
}

Interval RangeToSeed(const Graph& graph, ValueId input) {
  const ElementType type = graph.element(input);
  const std::optional<Interval> span = SpanOf(graph, input);
  if (IsFloat(type)) {
    const double margin = span ? kOvershoot * (span->high - span->low) : 0;
    return span.value_or(Interval{-1, 1}) + Interval{-margin, margin};
  }
  if (IsInteger(type) && BitWidth(type) <= 16 && !span) return RangeOf(type);
  return span.value_or(Interval{0, 1});
}

// The magnitude of the farthest constant with which `outermost` clamps or compares.
double FarthestClamp(const Graph& outermost) {
  double farthest = 0;
  ForEachNodeWithin(outermost, [&](const Graph& graph, NodeId node) {
    const Op& op = graph.op(node);
    const bool compares =
        op.As<Binary>() && graph.element(graph.output(node)) == ElementType::kBool;
    if (!compares && !op.traits().clamps()) return;
    for (const ValueId input : graph.inputs(node)) {
      const double limit = Magnitude(ConstantHull(graph, input).value_or(Interval{}));
      if (limit <= kFarthestClamp) farthest = std::max(farthest, limit);
    }
  });
  return farthest;
}

int64_t TrialsFor(const Graph& outermost) {
  double work = 1;
  ForEachNodeWithin(outermost, [&](const Graph& graph, NodeId node) {
    for (const ValueId value : graph.outputs(node)) {
      double size = 1;
      for (const Dim& dim : graph.shape(value).dims())
        size *= dim.known() ? static_cast<double>(dim.value()) : 1;
      work += size + 1024;
    }
  });
  return std::min(static_cast<int64_t>(kSearchWork / work), kMostTrials);
}

// Whole numbers are louder only where nothing says what they are for.
Interval WholeRange(const Graph& graph, ValueId input, int64_t size, double loudness) {
  const Interval range = RangeToSeed(graph, input);
  const ElementType type = graph.element(input);
  if (loudness <= 1 || !IsInteger(type) || BitWidth(type) <= 16 || SpanOf(graph, input)) {
    return range;
  }
  if (size <= kShortList) return {0, kShortList};
  return {std::max(-std::floor(loudness), RangeOf(type).low), std::floor(loudness)};
}

absl::StatusOr<Tensor> Seeded(const Graph& graph, ValueId input, const Sizes& sizes, int sample,
                              double loudness, std::mt19937_64& random) {
  const TensorType& type = graph.type(input);
  if (!type.shape.ranked() ||
      !(IsFloat(type.element) || IsInteger(type.element) || type.element == ElementType::kBool)) {
    return Invalid("cannot make up input ", graph.name(input), " of type ", ToString(type),
                   "; give a sample of it");
  }
  LOWBIT_ASSIGN_OR_RETURN(Tensor tensor,
                          Tensor::Allocate(type.element, ExtentsOf(type.shape, sizes)));
  std::fill_n(tensor.mutable_data(), tensor.byte_size(), std::byte{0});
  const bool whole = !IsFloat(type.element);
  const Interval range =
      whole ? WholeRange(graph, input, tensor.size(), loudness) : RangeToSeed(graph, input);
  const double center = range.Contains(0) ? 0 : (range.low + range.high) / 2;
  for (int64_t i = 0; i < tensor.size(); ++i) {
    const double unit = static_cast<double>(random() >> 11) * 0x1p-53;
    double value = range.low + unit * (Width(range) + (whole ? 1 : 0));
    // A single truth value takes turns, so that both branches of an If run.
    if (type.element == ElementType::kBool && tensor.size() == 1) value = sample % 2;
    StoreReal(type.element, tensor.mutable_data(), i,
              whole ? std::floor(value) : center + (value - center) * loudness);
  }
  return tensor;
}

// A named axis has the extent of what the input is joined with, as a cache has that of new keys.
void BindByNeighbours(const Graph& graph, ValueId input, Sizes& sizes) {
  const Shape& own = graph.shape(input);
  for (const Use use : graph.uses(input)) {
    const auto* concat = graph.Match<Concat>(use.node);
    for (int axis = 0; concat != nullptr && axis < own.rank(); ++axis) {
      const Dim& joined = graph.shape(graph.output(use.node))[axis];
      if (joined.known()) BindSizes({own[axis]}, {joined.value()}, sizes);
    }
  }
}

// Appends the runs that `given` holds.
absl::Status AppendGiven(const Graph& graph, const NamedTensors& given, const Evaluator& evaluator,
                         std::vector<Tensors>& samples) {
  LOWBIT_ASSIGN_OR_RETURN(const Stacks stacks, Stacks::Of(graph, given));
  for (int64_t run = 0; run < stacks.runs(); ++run) {
    LOWBIT_ASSIGN_OR_RETURN(samples.emplace_back(), stacks.Inputs(run));
    for (size_t i = 0; Tensor & input : samples.back()) {
      const ElementType type = graph.element(graph.output(graph.parameters()[i++]));
      if (!input || type == ElementType::kUnknown) continue;
      LOWBIT_ASSIGN_OR_RETURN(input, Array(evaluator, input).As(type).Materialize());
    }
  }
  return absl::OkStatus();
}

}  // namespace

Sampler::Sampler(const Graph& graph, const Evaluator& evaluator, uint64_t seed)
    : graph_(&graph), evaluator_(&evaluator), random_(seed), search_(TrialsFor(graph)) {}

absl::StatusOr<Sampler> Sampler::For(const Graph& reference, const Graph& candidate,
                                     const VerifyOptions& options, const Evaluator& evaluator) {
  Sampler sampler(reference, evaluator, options.seed);
  for (const NamedTensors& given : options.samples) {
    LOWBIT_RETURN_IF_ERROR(AppendGiven(reference, given, evaluator, sampler.given_));
  }
  sampler.count_ =
      sampler.given_.empty() ? options.seeded_samples : static_cast<int>(sampler.given_.size());
  if (sampler.count_ < 1) return Invalid("verification needs at least one sample");
  sampler.loudest_ = 4 * std::max(FarthestClamp(reference), FarthestClamp(candidate));
  return sampler;
}

absl::StatusOr<Tensors> Sampler::Filled(Tensors inputs, const Sizes& sizes, int index,
                                        double loudness) {
  for (size_t i = 0; i < inputs.size(); ++i) {
    const NodeId node = graph_->parameters()[i];
    if (inputs[i] || graph_->Match<Parameter>(node)->fallback) continue;
    LOWBIT_ASSIGN_OR_RETURN(inputs[i],
                            Seeded(*graph_, graph_->output(node), sizes, index, loudness, random_));
  }
  return inputs;
}

absl::StatusOr<double> Sampler::Score(const absl::StatusOr<Tensors>& inputs, TracedState state,
                                      bool finite) const {
  LOWBIT_RETURN_IF_ERROR(inputs.status());
  double done = 0;
  const absl::StatusOr<Trace> trace =
      RunTraced(*graph_, *inputs, state, *evaluator_,
                {.most_positions = kMostPositions, .on_node = [&] { ++done; }});
  if (absl::IsCancelled(trace.status())) return trace.status();
  if (!trace.ok()) return done / (2 * done + 1);
  double score = 1;
  for (const Traced& result : trace->results) {
    const Tensor& value = result.approx.value;
    if (!result.known || result.approx.fixed || !HoldsNumbers(value)) continue;
    if (value.size() == 0) score = std::max(0.5, score - 1.0 / 16);
    const auto is_finite = [](double x) { return std::isfinite(x); };
    if (finite && !absl::c_all_of(value.ToReals(), is_finite)) return 0;
  }
  return score;
}

absl::StatusOr<Sampler::Sample> Sampler::Make(int index, const TracedState& state) {
  const bool given = index < std::ssize(given_);
  const Tensors inputs = given ? given_[index] : Tensors(graph_->parameters().size());
  std::vector<Shape> shapes;
  Sizes bound;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const NodeId node = graph_->parameters()[i];
    const Shape& shape = graph_->shape(graph_->output(node));
    if (inputs[i]) {
      BindSizes(shape, inputs[i].extents(), bound);
    } else if (!graph_->Match<Parameter>(node)->fallback) {
      shapes.push_back(shape);
      BindByNeighbours(*graph_, graph_->output(node), bound);
    }
  }
  // Samples beyond those asked for are there to be compared with each other, so they share a size.
  if (index <= count_) {
    LOWBIT_ASSIGN_OR_RETURN(sizes_,
                            search_.Find(shapes, bound, index % count_, [&](const Sizes& tried) {
                              return Score(Filled(inputs, tried, index, 1), state, false);
                            }));
  }
  // Every fourth sample is as loud as the reference can bear.
  if (index % 4 == 3 && !given) {
    for (const double loudness : {std::max(loudest_, kLoud), kLoud / 4, kLoud / 16}) {
      const absl::StatusOr<Tensors> loud = Filled(inputs, sizes_, index, loudness);
      LOWBIT_ASSIGN_OR_RETURN(const double score, Score(loud, state, true));
      if (score >= 0.5) return Sample{*loud, true};
    }
  }
  // Full-range noise saturates the deeper layers of many networks, so some samples are quieter.
  constexpr double kLoudness[] = {1, 0.25, 0.5, 1, 1, 0.05, 1, 1};
  LOWBIT_ASSIGN_OR_RETURN(Tensors filled, Filled(inputs, sizes_, index, kLoudness[index % 8]));
  return Sample{std::move(filled)};
}

}  // namespace lowbit
