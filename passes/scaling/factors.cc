// Chooses the factors to ask for, from the user or from the exponents of the weights.
#include "lowbit/passes/scaling/factors.h"

#include <algorithm>
#include <cmath>

#include "lowbit/ir/ops/contraction.h"
#include "lowbit/ir/ops/elementwise.h"
#include "lowbit/kernels/evaluator.h"
#include "lowbit/kernels/loops.h"
#include "lowbit/passes/analysis/ranges.h"
#include "lowbit/passes/quantization/affine.h"
#include "lowbit/passes/quantization/elements.h"
#include "lowbit/passes/quantization/grid.h"
#include "lowbit/passes/quantization/param.h"
#include "lowbit/passes/quantization/weights.h"
#include "lowbit/passes/rules/marks.h"
#include "lowbit/passes/rules/walk.h"
#include "lowbit/passes/scaling/rewrites.h"

namespace lowbit {
namespace {

constexpr double kHalfMax = 65504;
constexpr int kLeastHalfExponent = -14;
constexpr int kMostHalfExponent = 15;
constexpr double kMostFactor = 0x1p60;  // Keeps products of two factors within f32.

// The binary exponents of weights, without those of zeros.
class Exponents {
 public:
  void Add(const Tensor& weights) {
    constexpr int kLeastExponent = -1022;
    Tally(weights, kLeastHalfExponent, normal_);
    if (normal_.count == 0) Tally(weights, kLeastExponent, subnormal_);
  }

  // Truncated. It skips what f16 holds as subnormals, unless there is nothing else.
  int mean() const {
    const ExponentTally& tally = normal_.count > 0 ? normal_ : subnormal_;
    return tally.count == 0 ? 0 : static_cast<int>(tally.sum / tally.count);
  }
  int most() const { return std::max(static_cast<int>(normal_.most), kLeastHalfExponent); }

 private:
  static void Tally(const Tensor& weights, int least, ExponentTally& total) {
    RealReader reader(weights);
    for (auto chunk = reader.Next(); !chunk.empty(); chunk = reader.Next()) {
      const ExponentTally part =
          SupportedLoops()->tally_exponents(chunk.data(), std::ssize(chunk), least);
      total = {total.count + part.count, total.sum + part.sum, std::max(total.most, part.most)};
    }
  }

  ExponentTally normal_;
  ExponentTally subnormal_;
};

// A float convolution or fully connected layer.
struct WeightedLayer {
  NodeId node;
  Tensor weights;
};

absl::StatusOr<std::vector<WeightedLayer>> FindLayers(const RuleContext& context) {
  const Graph& graph = context.graph;
  std::vector<WeightedLayer> layers;
  for (const NodeId node : graph.Order()) {
    if (graph.Match<MatMul>(node) == nullptr && graph.Match<Convolution>(node) == nullptr) continue;
    const size_t ports = graph.Match<MatMul>(node) != nullptr ? 2 : 3;
    if (graph.inputs(node).size() > ports || !IsWideFloat(graph.element(graph.input(node, 1)))) {
      continue;
    }
    LOWBIT_ASSIGN_OR_RETURN(Tensor weights, EvaluateWeights(context, graph.input(node, 1)));
    if (weights) layers.push_back({node, std::move(weights)});
  }
  return layers;
}

// Finds the value that the user means by `name`, which may be that of a graph output.
absl::StatusOr<ValueId> FindValue(const Graph& graph, const std::string& name) {
  for (const NodeId node : graph.Order()) {
    for (const ValueId value : graph.outputs(node)) {
      if (graph.name(value) == name) return value;
    }
  }
  for (const NodeId result : graph.results()) {
    if (graph.name(result) == name) return graph.input(result, 0);
  }
  return Invalid("no input or intermediate is named \"", name, "\"");
}

absl::Status Request(PassContext& pass, ValueId value, double factor) {
  const Graph& graph = pass.context().graph;
  if (!pass.marks().requested_factors.emplace(value, factor).second) {
    return Invalid("the factor of \"", graph.name(value), "\" is given twice");
  }
  pass.Note(graph.producer(value), [&] { return absl::StrCat("asks for the factor ", factor); });
  return absl::OkStatus();
}

// The first float value from `value` on that is not just copied or converted for one user.
ValueId SkipPreparation(const Graph& graph, ValueId value) {
  while (const std::optional<NodeId> user = graph.sole_user(value)) {
    const bool copies = graph.op(*user).moves_data() && graph.inputs(*user).size() == 1;
    if (graph.output_count(*user) != 1 || !(copies || graph.Match<Convert>(*user) != nullptr))
      break;
    value = graph.output(*user);
  }
  return value;
}

absl::Status RequestNamedFactors(PassContext& pass) {
  const Graph& graph = pass.context().graph;
  for (const auto& [name, factor] : pass.context().options.scale_factors) {
    LOWBIT_ASSIGN_OR_RETURN(ValueId value, FindValue(graph, name));
    if (!IsPowerOfTwo(factor) || factor > kMostFactor || factor < 1 / kMostFactor) {
      return Invalid("the factor of \"", name, "\" is ", factor,
                     "; expected a power of two from 2^-60 to 2^60");
    }
    if (!IsWideFloat(graph.element(value))) value = SkipPreparation(graph, value);
    if (!IsWideFloat(graph.element(value))) {
      return Invalid("\"", name, "\" holds ", ToString(graph.element(value)),
                     ", which takes no factor");
    }
    LOWBIT_RETURN_IF_ERROR(Request(pass, value, factor));
  }
  return absl::OkStatus();
}

absl::Status CheckInputRanges(const RuleContext& context) {
  const Graph& graph = context.graph;
  absl::flat_hash_set<std::string> left;
  for (const NodeId parameter : graph.parameters())
    left.insert(graph.name(graph.output(parameter)));
  for (const auto& [name, range] : context.options.input_ranges) {
    if (left.erase(name) == 0) {
      return Invalid("a range is given for \"", name, "\", which is no input or has one already");
    }
    if (!(range.low <= range.high)) {
      return Invalid("the range of \"", name, "\" runs from ", range.low, " down to ", range.high);
    }
  }
  return absl::OkStatus();
}

absl::Status ChooseNetworkScale(PassContext& pass) {
  constexpr int kSmallExponent = -5;
  const RuleContext& context = pass.context();
  const Graph& graph = context.graph;
  LOWBIT_RETURN_IF_ERROR(CheckInputRanges(context));
  if (!context.options.scale_factors.empty()) return RequestNamedFactors(pass);
  if (graph.parameters().size() != 1) return absl::OkStatus();
  LOWBIT_ASSIGN_OR_RETURN(const std::vector<WeightedLayer> layers, FindLayers(context));
  Exponents exponents;
  for (const WeightedLayer& layer : layers) {
    exponents.Add(layer.weights);
    if (&layer == &layers.front() && exponents.mean() >= kSmallExponent) return absl::OkStatus();
  }
  const ValueId input = SkipPreparation(graph, graph.output(graph.parameters().front()));
  if (exponents.mean() >= 0 || !IsWideFloat(graph.element(input))) return absl::OkStatus();
  return Request(pass, input, std::min(std::ldexp(1.0, -exponents.mean()), kMostFactor));
}

// Whether the first layer sees several channels of raw input, such as pixels up to 255.
bool SeesRawChannels(const Graph& graph, const WeightedLayer& first) {
  constexpr double kNormalizingScale = 0.1;
  if (graph.Match<Convolution>(first.node) != nullptr && first.weights.extents()[1] == 1) {
    return false;
  }
  for (Walk walk(graph.input(first.node, 0)); const ValueId value : walk) {
    const NodeId node = graph.producer(value);
    const std::optional<Dequantized> affine = MatchAffine(graph, value);
    std::optional<Param> scale = affine ? std::optional(affine->grid.scale) : std::nullopt;
    if (graph.Match<ScaleShift>(node) != nullptr) scale = Param::Of(graph, graph.input(node, 1));
    if (scale && Magnitude(*scale) < kNormalizingScale) return false;
    walk.Add(affine ? affine->codes : graph.input(node, 0));
  }
  return true;
}

// The exponent by which to lift the weights of each layer.
std::vector<int> ChooseLifts(const Graph& graph, absl::Span<const WeightedLayer> layers) {
  std::vector<int> lifts;
  int caution = 0;
  for (const WeightedLayer& layer : layers) {
    Exponents exponents;
    exponents.Add(layer.weights);
    int lift = std::min(kMostHalfExponent - exponents.most(), -exponents.mean());
    if (lifts.empty() && lift > 10) lift -= 8;
    lift = std::min(lift, graph.Match<MatMul>(layer.node) != nullptr ? 9 : 8);
    if (lifts.empty() && lift < 4 && SeesRawChannels(graph, layer)) caution = 5;
    lifts.push_back(lift - caution);
  }
  return lifts;
}

// layer(x, w, b) == layer(x, f * w, f * b) / f
absl::Status ScaleLayerWeights(PassContext& pass) {
  const RuleContext& context = pass.context();
  const Graph& graph = context.graph;
  if (!context.options.scale_factors.empty()) return absl::OkStatus();
  LOWBIT_ASSIGN_OR_RETURN(std::vector<WeightedLayer> layers, FindLayers(context));
  // Weights that are stored as f16 have no digits left to save.
  std::erase_if(layers,
                [](const WeightedLayer& l) { return l.weights.element() == ElementType::kF16; });
  const std::vector<int> lifts = ChooseLifts(graph, layers);
  if (std::ranges::none_of(lifts, [](int lift) { return lift >= 1; })) return absl::OkStatus();
  LOWBIT_ASSIGN_OR_RETURN(const std::vector<double> headroom, FindHeadroom(context));

  std::vector<double> factors;
  for (size_t i = 0; i < layers.size(); ++i) {
    factors.push_back(
        std::min(std::ldexp(1.0, lifts[i]), headroom[Index(graph.output(layers[i].node))]));
    for (const ValueId scaled : graph.inputs(layers[i].node).subspan(1)) {
      factors.back() = std::min(factors.back(), headroom[Index(scaled)]);
    }
  }
  for (size_t i = 0; i < layers.size(); ++i) {
    if (factors[i] < 2) continue;
    const NodeId node = layers[i].node;
    Patch patch(graph);
    Values operands = {graph.input(node, 0)};
    for (const ValueId scaled : graph.inputs(node).subspan(1)) {
      operands.push_back(AddRescaled(context, patch, scaled, factors[i]));
    }
    const ValueId lifted = patch.AddInPlaceOf(node, graph.op(node), operands);
    const ValueId inverse = patch.Scalar(patch.element(lifted), 1 / factors[i]);
    patch.Replace(graph.output(node), patch.Add(kMultiply, {lifted, inverse}));
    LOWBIT_RETURN_IF_ERROR(pass.Submit(node, std::move(patch)));
    // Propagation then keeps the factor instead, as far as there is room for it.
    pass.marks().requested_factors[lifted] = factors[i];
  }
  return absl::OkStatus();
}

// The largest factor under which these values stay finite in f16, but at least 1.
double HeadroomOf(const Interval& values) {
  // Rounding in f16 can carry a value a little past its bound.
  constexpr double kMargin = 1 + 1.0 / 64;
  const double room = kHalfMax / (std::max(0.0, Magnitude(values)) * kMargin);
  return room >= 1 ? std::ldexp(1.0, std::ilogb(std::min(room, kMostFactor))) : 1;
}

}  // namespace

bool IsPowerOfTwo(double value) {
  int exponent = 0;
  return std::frexp(value, &exponent) == 0.5;
}

absl::StatusOr<std::vector<double>> FindHeadroom(const RuleContext& context) {
  const Graph& graph = context.graph;
  const bool vouched = !context.options.scale_factors.empty();
  std::vector<Interval> inputs;
  for (const NodeId parameter : graph.parameters()) {
    const ValueId value = graph.output(parameter);
    const auto& stated = context.options.input_ranges;
    const auto named = std::ranges::find_if(
        stated, [&](const auto& entry) { return entry.first == graph.name(value); });
    const bool assumed = !vouched && IsFloat(graph.element(value));
    inputs.push_back(named != stated.end() ? named->second
                     : assumed             ? Interval{-kHalfMax, kHalfMax}
                                           : kAnyNumber);
  }
  const Ranges ranges(graph, context.evaluator, inputs);
  std::vector<double> headroom;
  for (int index = 0; index < graph.value_capacity(); ++index) {
    const ValueId value{index};
    const Interval range = graph.contains(graph.producer(value)) ? ranges[value] : kAnyNumber;
    headroom.push_back(vouched && Magnitude(range) == kInfinity ? kMostFactor : HeadroomOf(range));
  }
  return headroom;
}

ValueId AddRescaled(const RuleContext& context, Patch& patch, ValueId value, double factor) {
  const ElementType type = context.graph.element(value);
  if (const std::optional<Dequantized> weights = MatchDequantize(context.graph, value);
      weights && context.graph.constant(weights->codes) != nullptr) {
    return AddDequantize(patch, weights->codes, {weights->grid.scale * factor, weights->grid.zero},
                         type);
  }
  const Tensor* constant = context.graph.constant(value);
  Tensor folded = constant != nullptr ? *constant : Tensor();
  while (factor != 1) {
    // In f16 the multiplier itself must be a normal number.
    const double step = type == ElementType::kF16 ? std::clamp(factor, 0x1p-14, 0x1p15) : factor;
    factor /= step;
    if (!folded) {
      value = patch.Add(kMultiply, {value, patch.Scalar(type, step)});
      continue;
    }
    const absl::StatusOr<Tensors> product =
        context.evaluator.Defer(kMultiply, {folded, Tensor::Scalar(type, step)});
    patch.Fail(product.status());
    if (product.ok()) folded = product->front();
    if (factor == 1) value = patch.Constant(folded);
  }
  return value;
}

void AddFactorChoices(Rewrites& rewrites) {
  rewrites.push_back(
      {.name = "choose-network-scale",
       .stage = Stage::kAdapt,
       .meaning = "Asks for a power-of-two factor on the input if the weights are small for f16.",
       .pass = ChooseNetworkScale,
       .optional = true});
  rewrites.push_back(
      {.name = "scale-layer-weights",
       .exactness = Exactness::kReal,
       .stage = Stage::kAdapt,
       .meaning = "Multiplies a layer's small weights by a power of two, and divides its result.",
       .pass = ScaleLayerWeights,
       .optional = true});
}

}  // namespace lowbit
