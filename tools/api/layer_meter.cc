// With x the float model's input, x' the same after the input quantizer, f the float layer and q
// the quantized one, the layer's own error is q(x') - f(x). That is the sum of f(x') - f(x), due to
// the activations, and q(x') - f(x'), due to the weights. So q never has to run on unquantized
// input, which an integer layer could not.
#include "lowbit/tools/api/layer_meter.h"

#include <cmath>

#include "absl/algorithm/container.h"
#include "lowbit/ir/edited_copy.h"
#include "lowbit/ir/ops/elementwise.h"
#include "lowbit/ir/ops/quantization.h"
#include "lowbit/ir/ops/reshaping.h"
#include "lowbit/passes/analysis/array.h"

namespace lowbit {
namespace {

constexpr int kOutputSlot = 2;
constexpr double kMostLevelsTallied = 65536;

absl::Span<const float> FloatsOf(const Tensor& tensor) {
  return {reinterpret_cast<const float*>(tensor.data()), static_cast<size_t>(tensor.size())};
}

Array WithLastAxesSwapped(const Array& array) {
  if (!array.tensor().ok() || array.tensor()->rank() < 2) return array;
  Ints order(array.tensor()->rank());
  absl::c_iota(order, 0);
  std::swap(order.end()[-1], order.end()[-2]);
  return array.Apply(Transpose{order});
}

absl::StatusOr<Tensor> Recorded(const LayerMeter::Side& side, ValueId value) {
  const auto found = side.values.find(value);
  if (found == side.values.end()) return Unsupported("it lies below an op that lowbit cannot run");
  return found->second;
}

// Marks the levels at `steps`, which count from the lowest, and returns how many lie beyond all.
int64_t MarkLevels(absl::Span<const float> steps, absl::Span<uint8_t> seen) {
  const auto top = static_cast<float>(seen.size() - 1);
  int64_t beyond = 0;
  for (const float step : steps) {
    const float within = std::min(top, std::max(0.0F, step));
    // Symmetric grids put the greatest value half a step beyond the last level.
    beyond += static_cast<int>(std::abs(step - within) > 0.501F);
    seen[static_cast<int>(within + 0.5F)] = 1;  // NOLINT(bugprone-incorrect-roundings): it is >= 0.
  }
  return beyond;
}

double Decibels(double noise_ratio) { return -10 * std::log10(noise_ratio); }

}  // namespace

LayerMeter::LayerMeter(Side original, Side quantized, const Evaluator& evaluator)
    : original_(original), quantized_(quantized), evaluator_(evaluator) {
  if (original.layer.results.empty() || quantized.layer.results.empty()) {
    why_not_piled_up_ = why_not_own_ =
        "no value holds its result in the units of the float model; compare before lowering";
    return;
  }
  // An activation that the original spells in several ops has no value there to compare with.
  const int activations = original.layer.results.back().activations;
  const std::vector<LayerResult>& results = quantized.layer.results;
  for (size_t i = 0; i < results.size() && results[i].activations <= activations; ++i) {
    if (results[i].linear) linear_ = i;
    if (i < quantized.layer.own_results) own_end_ = i;
    end_ = i;
  }
}

Values LayerMeter::WantedOfOriginal() const {
  Values values;
  for (const OperandParts& operand : original_.layer.operands) {
    if (!operand.is_weights) values.push_back(operand.value);
  }
  for (const LayerResult& result : original_.layer.results) values.push_back(result.value);
  return values;
}

Values LayerMeter::WantedOfQuantized() const {
  if (!why_not_piled_up_.empty()) return {};
  Values values = {quantized_.layer.results[end_].value};
  for (const OperandParts& operand : quantized_.layer.operands) {
    if (!operand.is_weights) values.push_back(operand.value);
    if (!operand.factor) continue;
    values.push_back(quantized_.graph.input(*operand.factor, 0));
    values.push_back(quantized_.graph.output(*operand.factor));
  }
  return values;
}

absl::Status LayerMeter::Add(const Tensor& expected, const Tensor& actual, Energy& energy) const {
  if (expected.size() != actual.size()) {
    return Unsupported("its result is ", ToString(expected.type()), " in the float model, but ",
                       ToString(actual.type()), " in the quantized one");
  }
  LOWBIT_ASSIGN_OR_RETURN(const Tensor a,
                          Array(evaluator_, expected).As(ElementType::kF32).Materialize());
  LOWBIT_ASSIGN_OR_RETURN(const Tensor b,
                          Array(evaluator_, actual).As(ElementType::kF32).Materialize());
  const float* x = FloatsOf(a).data();
  const float* y = FloatsOf(b).data();
  // Short sums in floats, side by side, vectorize and still keep five digits.
  constexpr int kLanes = 16;
  constexpr int kBlock = 32 * kLanes;
  int64_t done = 0;
  for (; done + kBlock <= a.size(); done += kBlock) {
    std::array<float, kLanes> signal = {};
    std::array<float, kLanes> noise = {};
    for (int64_t first = done; first < done + kBlock; first += kLanes) {
      for (int lane = 0; lane < kLanes; ++lane) {
        const float error = x[first + lane] - y[first + lane];
        signal[lane] += x[first + lane] * x[first + lane];
        noise[lane] += error * error;
      }
    }
    energy.signal += absl::c_accumulate(signal, 0.0);
    energy.noise += absl::c_accumulate(noise, 0.0);
  }
  for (; done < a.size(); ++done) {
    energy.signal += std::pow(x[done], 2);
    energy.noise += std::pow(x[done] - y[done], 2);
  }
  return absl::OkStatus();
}

absl::StatusOr<Tensor> LayerMeter::Decoded(Replay& replay, const LayerResult& result) const {
  const Graph& graph = quantized_.graph;
  const Array value(evaluator_, replay.Get(result.value));
  if (!result.holds_codes) return value.Materialize();
  const NodeId node = *result.quantizer;
  const auto* quantize = graph.Match<Quantize>(node);
  const auto parameter = [&](int index) {
    return Array(evaluator_,
                 replay.Get(quantize ? graph.input(node, index) : graph.output(node, index)));
  };
  return value
      .Apply(Dequantize{.blocks = quantize ? quantize->blocks : Blocks()},
             {parameter(1), parameter(2)})
      .Materialize();
}

// A quantizer can absorb a Relu, and weights a BatchNorm, so only the numbers tell which value of
// the original stands for the same thing.
absl::StatusOr<size_t> LayerMeter::Nearest(const Tensor& actual, size_t first, bool linear) const {
  const std::vector<LayerResult>& results = original_.layer.results;
  std::vector<size_t> candidates;
  for (size_t i = first; i < results.size(); ++i) {
    if (!results[i].holds_codes && (results[i].linear || !linear)) candidates.push_back(i);
  }
  size_t nearest = first;
  double least = kInfinity;
  for (size_t i = 0; i < candidates.size() && candidates.size() > 1; ++i) {
    LOWBIT_ASSIGN_OR_RETURN(const Tensor expected,
                            Recorded(original_, results[candidates[i]].value));
    Energy energy;
    LOWBIT_RETURN_IF_ERROR(Add(expected, actual, energy));
    if (energy.ratio() <= least) nearest = candidates[i];
    least = std::min(least, energy.ratio());
  }
  return nearest;
}

absl::StatusOr<bool> LayerMeter::IsSmoothed(int port, const Tensor& input) const {
  const std::optional<NodeId> factor = quantized_.layer.operands[port].factor;
  if (!factor) return false;
  LOWBIT_ASSIGN_OR_RETURN(const Tensor above,
                          Recorded(quantized_, quantized_.graph.input(*factor, 0)));
  LOWBIT_ASSIGN_OR_RETURN(const Tensor below,
                          Recorded(quantized_, quantized_.graph.output(*factor)));
  if (above.extents() != input.extents() || below.extents() != input.extents()) return false;
  Energy to_above;
  Energy to_below;
  LOWBIT_RETURN_IF_ERROR(Add(input, above, to_above));
  LOWBIT_RETURN_IF_ERROR(Add(input, below, to_below));
  return to_above.noise < to_below.noise;
}

// Gives the quantized layer the original's operand. Returns that as its quantizer leaves it.
absl::StatusOr<Tensor> LayerMeter::Feed(int port, Replay& replay) {
  const Graph& graph = quantized_.graph;
  const OperandParts& theirs = original_.layer.operands[port];
  const OperandParts& ours = quantized_.layer.operands[port];
  if (theirs.holds_codes || (ours.holds_codes && !ours.quantizer)) {
    return Unsupported("it reads codes that no quantizer just above it makes");
  }
  LOWBIT_ASSIGN_OR_RETURN(const Tensor given, Recorded(original_, theirs.value));
  LOWBIT_ASSIGN_OR_RETURN(const Tensor usual, Recorded(quantized_, ours.value));
  if (given.size() != usual.size()) {
    return Unsupported("its input is ", ToString(given.type()), " in the float model, but ",
                       ToString(usual.type()), " in the quantized one");
  }
  const bool swaps = theirs.transposed != ours.transposed;
  const Array array(evaluator_, given);
  LOWBIT_ASSIGN_OR_RETURN(const Tensor turned,
                          (swaps ? WithLastAxesSwapped(array) : array).Materialize());
  const Tensor input = turned.Reshaped(usual.extents());
  if (!smoothed_[port]) {
    LOWBIT_ASSIGN_OR_RETURN(smoothed_[port], IsSmoothed(port, input));
  }
  const ValueId below_factor = ours.quantizer ? graph.input(*ours.quantizer, 0) : ours.value;
  const ValueId entry = *smoothed_[port] ? graph.input(*ours.factor, 0) : below_factor;
  const ElementType type = IsFloat(graph.element(entry)) ? graph.element(entry) : input.element();
  LOWBIT_ASSIGN_OR_RETURN(Tensor fed, Array(evaluator_, input).As(type).Materialize());
  replay.Set(entry, std::move(fed));
  if (!ours.quantizer) return given;

  for (const NodeId copy : ours.copies) replay.Skip(copy);
  LOWBIT_ASSIGN_OR_RETURN(const Tensor data, replay.Get(below_factor));
  LOWBIT_RETURN_IF_ERROR(TallyQuantizer(port, *ours.quantizer, replay, data));
  const ValueId codes =
      graph.Match<ShiftCodes>(ours.value) ? graph.input(ours.value, 0) : ours.value;
  LOWBIT_ASSIGN_OR_RETURN(const Tensor decoded, Decoded(replay, {.value = codes,
                                                                 .quantizer = ours.quantizer,
                                                                 .holds_codes = ours.holds_codes}));
  if (!ours.holds_codes) replay.Set(ours.value, decoded);
  Array rounded = Array(evaluator_, decoded).As(given.element());
  if (*smoothed_[port]) {
    const Array factor =
        Array(evaluator_, replay.Get(graph.input(*ours.factor, 1))).As(given.element());
    rounded = graph.op(*ours.factor).Is(kMultiply) ? rounded / factor : rounded * factor;
  }
  rounded = rounded.Reshaped(turned.extents());
  return (swaps ? WithLastAxesSwapped(rounded) : rounded).Materialize();
}

absl::Status LayerMeter::MeasureOwn() {
  Replay quantized(quantized_.graph, evaluator_);
  Replay original(original_.graph, evaluator_);
  bool rounds_inputs = false;
  for (const int port : {0, 1}) {
    const OperandParts& operand = quantized_.layer.operands[port];
    if (operand.is_weights != original_.layer.operands[port].is_weights) {
      return Unsupported("the two models multiply its operands in different orders");
    }
    if (operand.is_weights) {
      if (!linear_match_) LOWBIT_RETURN_IF_ERROR(TallyWeights(port, quantized));
      continue;
    }
    LOWBIT_ASSIGN_OR_RETURN(Tensor rounded, Feed(port, quantized));
    original.Set(original_.layer.operands[port].value, std::move(rounded));
    rounds_inputs |= operand.quantizer.has_value();
  }
  LOWBIT_ASSIGN_OR_RETURN(const Tensor actual,
                          Decoded(quantized, quantized_.layer.results[linear_]));
  if (!linear_match_) {
    LOWBIT_ASSIGN_OR_RETURN(linear_match_, Nearest(actual, 0, /*linear=*/true));
  }
  const ValueId match = original_.layer.results[*linear_match_].value;
  LOWBIT_ASSIGN_OR_RETURN(const Tensor expected, Recorded(original_, match));
  LOWBIT_ASSIGN_OR_RETURN(
      const Tensor halfway,
      rounds_inputs ? Array(evaluator_, original.Get(match)).Materialize() : expected);
  LOWBIT_RETURN_IF_ERROR(Add(expected, actual, own_));
  LOWBIT_RETURN_IF_ERROR(Add(expected, halfway, inputs_));
  LOWBIT_RETURN_IF_ERROR(Add(halfway, actual, weights_));
  weights_.signal = own_.signal;
  return MeasureTail(expected.Reshaped(actual.extents()));
}

// Sends the original's sums through what follows the quantized layer. A quantizer there counts for
// this layer, unless it is another's input.
absl::Status LayerMeter::MeasureTail(const Tensor& sums) {
  const std::vector<LayerResult>& results = quantized_.layer.results;
  Replay replay(quantized_.graph, evaluator_);
  const ValueId start = results[linear_].value;
  const ElementType type = quantized_.graph.element(start);
  LOWBIT_ASSIGN_OR_RETURN(
      Tensor fed, Array(evaluator_, sums).As(IsFloat(type) ? type : sums.element()).tensor());
  replay.Set(start, std::move(fed));
  if (!end_match_) {
    LOWBIT_ASSIGN_OR_RETURN(const Tensor end, Decoded(replay, results[end_]));
    LOWBIT_ASSIGN_OR_RETURN(end_match_, Nearest(end, *linear_match_, /*linear=*/false));
  }
  const LayerResult& last = results[own_end_];
  if (!last.quantizer) return absl::OkStatus();
  LOWBIT_ASSIGN_OR_RETURN(const Tensor actual, Decoded(replay, last));
  if (!own_end_match_) {
    LOWBIT_ASSIGN_OR_RETURN(own_end_match_, Nearest(actual, *linear_match_, /*linear=*/false));
  }
  LOWBIT_ASSIGN_OR_RETURN(const Tensor expected,
                          Recorded(original_, original_.layer.results[*own_end_match_].value));
  LOWBIT_RETURN_IF_ERROR(Add(expected, actual, output_));
  // What an absorbed Relu cuts off is not clipped, so the original's value is the one to tally.
  return TallyQuantizer(kOutputSlot, *last.quantizer, replay, expected.Reshaped(actual.extents()));
}

absl::Status LayerMeter::MeasurePiledUp() {
  const LayerResult& end = quantized_.layer.results[end_];
  Replay replay(quantized_.graph, evaluator_);
  LOWBIT_ASSIGN_OR_RETURN(Tensor recorded, Recorded(quantized_, end.value));
  replay.Set(end.value, std::move(recorded));
  LOWBIT_ASSIGN_OR_RETURN(const Tensor actual, Decoded(replay, end));
  if (!end_match_) {
    LOWBIT_ASSIGN_OR_RETURN(end_match_, Nearest(actual, 0, end.linear));
  }
  LOWBIT_ASSIGN_OR_RETURN(const Tensor expected,
                          Recorded(original_, original_.layer.results[*end_match_].value));
  return Add(expected, actual, piled_up_);
}

absl::Status LayerMeter::TallyQuantizer(int slot, NodeId quantizer, Replay& replay,
                                        const Tensor& data) {
  const Graph& graph = quantized_.graph;
  const auto reals = [&](ValueId value) {
    return Array(evaluator_, replay.Get(value)).As(ElementType::kF32);
  };
  const auto operand = [&](int port) { return reals(graph.input(quantizer, port)); };
  Array steps = Array(evaluator_, data).As(ElementType::kF32);
  Interval codes;
  if (const auto* fake = graph.Match<FakeQuantize>(quantizer)) {
    codes = {0, static_cast<double>(fake->levels - 1)};
    steps = (steps - operand(1)) / (operand(2) - operand(1)) * codes.high;
  } else if (graph.Match<DynamicQuantize>(quantizer)) {
    codes = RangeOf(ElementType::kU8);
    steps = steps / reals(graph.output(quantizer, 1)) + reals(graph.output(quantizer, 2));
  } else if (const auto* op = graph.Match<Quantize>(quantizer);
             op && op->blocks.size == 0 && (IsInteger(op->type) || BitWidth(op->type) > 8)) {
    codes = CodesAfterClamp(graph, quantizer);
    steps = steps / operand(1) + operand(2) + -codes.low;
  }
  if (!(Width(codes) > 0 && Width(codes) < kMostLevelsTallied)) return absl::OkStatus();
  LOWBIT_ASSIGN_OR_RETURN(const Tensor positions, steps.Materialize());
  Tally& tally = tallies_[slot];
  tally.use.name = graph.Label(quantizer);
  tally.seen.resize(static_cast<size_t>(Width(codes)) + 1);
  const int64_t beyond = MarkLevels(FloatsOf(positions), absl::MakeSpan(tally.seen));
  tally.values += positions.size();
  // A sign has no range to leave.
  if (tally.seen.size() > 2) tally.clipped = tally.clipped.value_or(0) + beyond;
  return absl::OkStatus();
}

absl::Status LayerMeter::TallyWeights(int port, Replay& replay) {
  const Graph& graph = quantized_.graph;
  const OperandParts& weights = quantized_.layer.operands[port];
  if (weights.quantizer) {
    LOWBIT_ASSIGN_OR_RETURN(const Tensor data, replay.Get(graph.input(*weights.quantizer, 0)));
    LOWBIT_RETURN_IF_ERROR(TallyQuantizer(port, *weights.quantizer, replay, data));
  }
  if (tallies_.contains(port) || weights.codes == kNoValue) return absl::OkStatus();
  const Interval codes = RangeOf(graph.element(weights.codes));
  if (Width(codes) >= kMostLevelsTallied) return absl::OkStatus();
  const Array steps =
      Array(evaluator_, replay.Get(weights.codes)).As(ElementType::kF32) + -codes.low;
  LOWBIT_ASSIGN_OR_RETURN(const Tensor positions, steps.Materialize());
  Tally& tally = tallies_[port];
  tally.use.name = graph.Label(graph.producer(weights.codes));
  tally.seen.resize(static_cast<size_t>(Width(codes)) + 1);
  MarkLevels(FloatsOf(positions), absl::MakeSpan(tally.seen));
  return absl::OkStatus();
}

absl::Status LayerMeter::Measure() {
  const auto note = [](const absl::Status& status, std::string& why) {
    if (!absl::IsUnimplemented(status) && !absl::IsInvalidArgument(status)) return status;
    why = std::string(status.message());
    return absl::OkStatus();
  };
  if (why_not_own_.empty()) LOWBIT_RETURN_IF_ERROR(note(MeasureOwn(), why_not_own_));
  return why_not_piled_up_.empty() ? note(MeasurePiledUp(), why_not_piled_up_) : absl::OkStatus();
}

void LayerMeter::Fill(LayerLoss& loss) const {
  loss.note = why_not_piled_up_.empty() ? why_not_own_ : why_not_piled_up_;
  if (why_not_piled_up_.empty()) {
    loss.sqnr_db = Decibels(piled_up_.ratio());
    loss.tensor = NameOrId(original_.graph, original_.layer.results[*end_match_].value);
  }
  if (!why_not_own_.empty()) return;
  loss.own_sqnr_db = Decibels(own_.ratio() + output_.ratio());
  loss.activations_sqnr_db = Decibels(inputs_.ratio() + output_.ratio());
  const auto& [a, b] = quantized_.layer.operands;
  if (a.is_weights || b.is_weights) loss.weights_sqnr_db = Decibels(weights_.ratio());
  for (const auto& [slot, tally] : tallies_) {
    QuantizerUse& use = loss.quantizers.emplace_back(tally.use);
    use.role = slot == kOutputSlot                          ? "output"
               : quantized_.layer.operands[slot].is_weights ? "weights"
                                                            : "input";
    use.levels = std::ssize(tally.seen);
    use.codes_used = 1.0 * absl::c_count(tally.seen, 1) / use.levels;
    if (tally.clipped && tally.values > 0) use.clipped = 1.0 * *tally.clipped / tally.values;
  }
}

}  // namespace lowbit
