#include "lowbit/passes/analysis/ranges.h"

#include <algorithm>
#include <cmath>

#include "lowbit/ir/builder.h"
#include "lowbit/ir/ops/boundary.h"
#include "lowbit/ir/ops/contraction.h"
#include "lowbit/ir/ops/control_flow.h"
#include "lowbit/ir/ops/elementwise.h"
#include "lowbit/ir/ops/indexing.h"
#include "lowbit/ir/ops/narrow_sums.h"
#include "lowbit/ir/ops/quantization.h"
#include "lowbit/ir/ops/rescale.h"
#include "lowbit/ir/ops/thresholds.h"
#include "lowbit/kernels/control_flow.h"
#include "lowbit/passes/quantization/chain.h"
#include "lowbit/passes/quantization/elements.h"
#include "lowbit/passes/quantization/grid.h"
#include "lowbit/passes/quantization/layer.h"
#include "lowbit/passes/quantization/quantizer.h"

namespace lowbit {
namespace {

// Constants that outgrow their operands by more elements than this are bounded, not computed.
constexpr int64_t kMostGrowth = 1 << 20;
// Integer constants with more elements count as weights.
constexpr int64_t kFewCodes = 16;

// What `range` becomes when it is stored as `type`.
Interval Fitted(Interval range, ElementType type) {
  if (std::isnan(range.low)) range.low = -kInfinity;
  if (std::isnan(range.high)) range.high = kInfinity;
  if (type == ElementType::kBool) return {0, 1};
  if (IsInteger(type)) {
    const bool exact = RangeOf(type).Contains(range) && Magnitude(range) < 0x1p53;
    return exact ? Interval{std::floor(range.low), std::ceil(range.high)} : RangeOf(type);
  }
  if (!IsFloat(type)) return kAnyNumber;
  // An 8-bit float may saturate, or overflow to infinity.
  if (BitWidth(type) <= 8 && !RangeOf(type).Contains(range)) {
    return type == ElementType::kF8E5M2 ? kAnyNumber : RangeOf(type);
  }
  return {RoundTo(type, range.low), RoundTo(type, range.high)};
}

// Whether `node` is a Dequantize that subtracts a whole number and does no more.
bool OnlyCenters(const Graph& graph, NodeId node) {
  const Tensor* scale =
      graph.Match<Dequantize>(node) ? graph.constant(graph.input(node, 1)) : nullptr;
  if (scale == nullptr || scale->size() != 1 || scale->Real(0) != 1) return false;
  const std::optional<Grid> grid = GridOf(graph, node);
  return grid && grid->zero.IsIntegral();
}

// The results of a FakeQuantize, if they are consecutive whole numbers.
std::optional<Interval> CodesOfLevels(const Graph& graph, NodeId node) {
  const std::optional<Limits> out = OutputLimits(graph, node);
  if (!out || !out->low.IsIntegral()) return std::nullopt;
  const auto steps = static_cast<double>(graph.Match<FakeQuantize>(node)->levels - 1);
  if (!(out->high - out->low).All([&](double span) {
        return span == 0 || std::abs(span) == steps;
      }))
    return std::nullopt;
  return Hull(out->low.Hull(), out->high.Hull());
}

}  // namespace

Ranges::Ranges(const Graph& graph, const Evaluator& evaluator, absl::Span<const Interval> inputs)
    : graph_(&graph), evaluator_(&evaluator) {
  for (size_t i = 0; i < std::min(inputs.size(), graph.parameters().size()); ++i) {
    SetReal(graph.output(graph.parameters()[i]), {inputs[i]});
  }
}

Ranges Ranges::OfBody(NodeId node, const Body& body) const {
  Ranges inner(*body.graph);
  inner.evaluator_ = evaluator_;
  auto parameter = body.graph->parameters().end() - std::ssize(body.captures);
  for (const int64_t port : body.captures) {
    inner.SetReal(body.graph->output(*parameter++),
                  Get(graph_->input(node, static_cast<int>(port)), kReals));
  }
  return inner;
}

std::optional<Interval> Ranges::Codes(ValueId value) const {
  const Fact fact = Get(value, kCodes);
  return fact.whole ? std::optional(fact.range) : std::nullopt;
}

Interval Ranges::Integers(ValueId value, const Interval& enough) const {
  const Interval rough = Get(value, kSums).range;
  return enough.Contains(rough) ? rough : Get(value, kWeights).range;
}

void Ranges::Forget(NodeId node) {
  for (absl::InlinedVector<NodeId, 8> stale = {node}; !stale.empty();) {
    const NodeId next = stale.back();
    stale.pop_back();
    for (const ValueId value : graph_->outputs(next)) {
      size_t known = channels_.empty() ? 0 : channels_.erase(value);
      for (auto& facts : facts_) known += facts.empty() ? 0 : facts.erase(value);
      for (const Use& use : known > 0 ? graph_->uses(value) : absl::Span<const Use>())
        stale.push_back(use.node);
    }
  }
}

Ranges::Fact Ranges::Get(ValueId value, Depth depth) const {
  // Most codes come straight from a quantizer, and that is quicker to see than to remember.
  if (depth == kCodes && PortsFollowed(graph_->producer(value), depth) == PortMask()) {
    return OfWholeNumbers(value, depth);
  }
  auto& facts = facts_[depth];
  if (const auto known = facts.find(value); known != facts.end()) return known->second;
  for (Values pending = {value}; !pending.empty();) {
    const ValueId next = pending.back();
    const NodeId node = graph_->producer(next);
    const PortMask ports = facts.contains(next) ? PortMask() : PortsFollowed(node, depth);
    for (int port = 0; port < std::ssize(graph_->inputs(node)); ++port) {
      const ValueId input = graph_->input(node, port);
      if (ports.contains(port) && input != kNoValue && !facts.contains(input))
        pending.push_back(input);
    }
    if (pending.back() != next) continue;
    pending.pop_back();
    if (facts.contains(next)) continue;
    if (depth == kReals) {
      AnalyzeReals(node);
    } else {
      facts.emplace(next, OfWholeNumbers(next, depth));
    }
  }
  return facts.at(value);
}

PortMask Ranges::PortsFollowed(NodeId node, Depth depth) const {
  if (depth == kReals) return PortMask::All();
  const Op& op = graph_->op(node);
  if (op.As<Convert>() || op.As<ShiftCodes>() || OnlyCenters(*graph_, node)) return {0};
  if (const Traits traits = op.traits(); traits.selects && traits.data.contains(0))
    return traits.values();
  if (op.As<Where>() && IsInteger(graph_->element(graph_->output(node)))) return {1, 2};
  const bool computes = op.Is(kAdd) || op.Is(kSubtract) || op.Is(kMultiply);
  return computes && depth > kCodes && IsInteger(graph_->element(graph_->output(node)))
             ? PortMask{0, 1}
             : PortMask();
}

Ranges::Fact Ranges::OfWholeNumbers(ValueId value, Depth depth) const {
  const NodeId node = graph_->producer(value);
  const Op& op = graph_->op(node);
  const ElementType type = graph_->element(value);
  const PortMask ports = PortsFollowed(node, depth);
  std::optional<Interval> range;
  if (const Tensor* tensor = graph_->constant(value)) {
    if (depth > kCodes || !IsInteger(type) || tensor->size() <= kFewCodes)
      range = ScanCodes(*tensor);
  } else if (op.As<FakeQuantize>()) {
    range = CodesOfLevels(*graph_, node);
  } else if (op.As<MatMul>() || op.As<Convolution>()) {
    if (depth > kCodes && IsInteger(type) && OperandsOfLayer(*graph_, node).bias == kNoValue) {
      const auto [a, b] = Factors(node, kCodes);
      range = AccumulatorRange(op, a, b, depth == kSums ? kAnyNumber : kNoNumber);
    }
  } else if (!ports.empty() || op.As<Rescale>() || op.As<MultiThreshold>() || AccumulatorOf(op) ||
             (op.As<Quantize>() && !IsTinyFloat(type))) {
    absl::InlinedVector<Interval, 4> operands;
    bool whole = true;
    for (const ValueId input : graph_->inputs(node)) {
      const bool followed = input != kNoValue && ports.contains(static_cast<int>(operands.size()));
      const Fact fact = followed ? Get(input, depth) : Fact{.whole = true};
      // A grid, or a look-up table, may hold far narrower numbers than its type.
      const Tensor* tensor = graph_->constant(input);
      const bool scanned = tensor != nullptr && (followed ? op.As<Gather>() && tensor->rank() == 1
                                                          : op.As<Dequantize>() != nullptr);
      operands.push_back(scanned && fact.whole ? HullOf(*tensor) : fact.range);
      whole &= fact.whole;
    }
    if (whole)
      range = op.Bound({graph_->operands(node), operands, graph_->output_index(value), type});
    // Rounding keeps whole numbers whole, but may move the ends.
    if (range && !op.As<Quantize>() &&
        !(op.traits().selects ? std::isfinite(Width(*range)) : HoldsExactly(type, *range))) {
      range.reset();
    }
  }
  if (IsInteger(type)) return {Fitted(range.value_or(kAnyNumber), type), true};
  return range && IsFloat(type) ? Fact{*range, true} : Fact();
}

void Ranges::SetReal(ValueId value, Fact fact) const {
  // An empty tensor has no values at all, but arithmetic on its range must stay simple.
  Interval& range = fact.range =
      Fitted(fact.range.low > fact.range.high ? Interval{} : fact.range, graph_->element(value));
  if (const std::optional<Interval> codes = fact.constant ? std::nullopt : Codes(value)) {
    range = {std::max(range.low, codes->low), std::min(range.high, codes->high)};
  }
  facts_[kReals][value] = fact;
}

void Ranges::AnalyzeReals(NodeId node) const {
  if (Fold(node)) return;
  const Op& op = graph_->op(node);
  if (op.As<MatMul>() || op.As<Convolution>())
    return SetReal(graph_->output(node), {OfRealContraction(node)});
  std::vector<Interval> results(graph_->output_count(node), op.As<If>() ? kNoNumber : kAnyNumber);
  for (const Body& body : op.As<If>() ? op.bodies() : std::vector<Body>()) {
    const Ranges inner = OfBody(node, body);
    for (size_t i = 0; i < results.size(); ++i) {
      results[i] = Hull(results[i], inner[body.graph->input(body.graph->results()[i], 0)]);
    }
  }
  std::vector<Interval> operands;
  for (const ValueId input : graph_->inputs(node))
    operands.push_back(input == kNoValue ? Interval{} : (*this)[input]);
  // A Where that clamps gives its data only within the bound.
  const auto clamp = op.As<Where>() ? StepTo(*graph_, graph_->output(node)) : std::nullopt;
  if (const std::optional<Limits> bounds = clamp ? BoundsOf(*graph_, *clamp) : std::nullopt) {
    const Interval kept = {bounds->low.Hull().low, bounds->high.Hull().high};
    for (const int port : {1, 2}) operands[port] = Clamped(operands[port], kept);
  }
  for (int i = 0; i < std::ssize(results); ++i) {
    const ValueId value = graph_->output(node, i);
    const auto range = op.Bound({graph_->operands(node), operands, i, graph_->element(value)});
    if (!range && i == 0 && op.decomposes()) results = OfDecomposition(node);
    SetReal(value, {range.value_or(results[i])});
  }
}

bool Ranges::Fold(NodeId node) const {
  const Op& op = graph_->op(node);
  const auto record = [&](ValueId value, const Tensor& tensor) {
    const Interval range = HoldsNumbers(tensor) ? HullOf(tensor) : kAnyNumber;
    facts_[kReals][value] = {range == kNoNumber ? Interval{} : range, false, &tensor};
  };
  if (const auto* constant = op.As<Constant>()) {
    record(graph_->output(node), constant->value);
    return true;
  }
  if (evaluator_ == nullptr || !op.pure() || IsControlFlow(op)) return false;
  Tensors inputs;
  int64_t budget = kMostGrowth;
  for (const ValueId input : graph_->inputs(node)) {
    inputs.push_back(input == kNoValue ? Tensor() : Stored(input).weights);
    if (input != kNoValue && !inputs.back()) return false;
    budget += inputs.back().size();
  }
  if (graph_->shape(graph_->output(node)).elements().value_or(kMaxElements) > budget) return false;
  const absl::StatusOr<Tensors> results = evaluator_->Defer(op, inputs);
  if (!results.ok()) return false;
  for (int i = 0; i < graph_->output_count(node); ++i) {
    record(graph_->output(node, i), *folded_.emplace_back(std::make_unique<Tensor>((*results)[i])));
  }
  return true;
}

std::vector<Interval> Ranges::OfDecomposition(NodeId node) const {
  Graph parts;
  GraphBuilder builder(parts);
  Ranges inner(parts);
  inner.evaluator_ = evaluator_;
  Values inputs;
  for (const ValueId input : graph_->inputs(node)) {
    const Tensor* constant = graph_->constant(input);
    inputs.push_back(input == kNoValue ? kNoValue
                     : constant        ? builder.Constant(*constant)
                                       : builder.Input("", graph_->type(input)));
    if (input != kNoValue) inner.facts_[kReals][inputs.back()] = Get(input, kReals);
  }
  const absl::StatusOr<Values> values = graph_->op(node).Decompose(builder, inputs);
  std::vector<Interval> results(graph_->output_count(node), kAnyNumber);
  for (size_t i = 0; values.ok() && builder.status().ok() && i < results.size(); ++i)
    results[i] = inner[(*values)[i]];
  return results;
}

Factor Ranges::Stored(ValueId value, Depth depth) const {
  const Fact fact = Get(value, depth);
  const Tensor* constant = depth == kReals ? fact.constant : graph_->constant(value);
  return {graph_->shape(value), fact.range, constant ? *constant : Tensor()};
}

std::array<Factor, 2> Ranges::Factors(NodeId layer, Depth depth) const {
  const auto centered = [&](ValueId value, ValueId zero) {
    Factor factor = Stored(value, depth);
    if (zero == kNoValue) return factor;
    const Factor subtracted = Stored(zero, depth);
    factor.zero = subtracted.weights;
    return factor.zero ? factor : Factor{factor.shape, factor.codes - subtracted.codes};
  };
  const LayerOperands in = OperandsOfLayer(*graph_, layer);
  return {centered(in.a, in.a_zero), centered(in.b, in.b_zero)};
}

std::optional<SumRanges> Ranges::Results(NodeId layer) const {
  const ValueId given = OperandsOfLayer(*graph_, layer).bias;
  const Factor bias = given == kNoValue ? Factor() : Stored(given);
  const auto [a, b] = Factors(layer, kReals);
  std::optional<SumRanges> sums = RangesOfSums(graph_->op(layer), a, b, bias.weights);
  if (sums && !bias.weights) sums->biased = sums->biased + bias.codes;
  return sums;
}

std::optional<Interval> Ranges::Sums(NodeId layer) const {
  const std::optional<SumRanges> sums = Results(layer);
  if (!sums) return std::nullopt;
  const Interval all = Hull(sums->unbiased, sums->biased);
  const LayerOperands in = OperandsOfLayer(*graph_, layer);
  const auto [a, b] = Factors(layer, kReals);
  if (in.bias != kNoValue || (in.a_zero != kNoValue && !a.zero)) return all;
  const Interval own = SumsByChannel(graph_->op(layer), in.a, a, b).value_or(all);
  return Interval{std::max(all.low, own.low), std::min(all.high, own.high)};
}

Interval Ranges::OfRealContraction(NodeId layer) const {
  const LayerOperands in = OperandsOfLayer(*graph_, layer);
  const Interval range = Results(layer).value_or(SumRanges{kAnyNumber, kAnyNumber}).biased;
  const std::optional<int64_t> length =
      SumLength(graph_->op(layer), graph_->shape(in.a), graph_->shape(in.b));
  // The magnitudes of the terms add up to no more than the width of the range and the bias.
  const double size =
      range.high - range.low + (in.bias == kNoValue ? 0 : Magnitude((*this)[in.bias]));
  const double error = WithRoundoff({1, 1}, graph_->element(graph_->output(layer)),
                                    static_cast<double>(length.value_or(0) + 2), size)
                           .high -
                       1;
  return range + Interval{-error, error};
}

}  // namespace lowbit
