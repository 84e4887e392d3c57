// Ranges by channel. After a BatchNorm and a Relu, many channels reach only a part of their codes,
// which makes the next layer's sums narrower than the limits of its quantizer suggest.
#include <cmath>

#include "absl/algorithm/container.h"
#include "lowbit/ir/ops/elementwise.h"
#include "lowbit/ir/ops/indexing.h"
#include "lowbit/ir/ops/inference.h"
#include "lowbit/ir/ops/narrow_sums.h"
#include "lowbit/ir/ops/normalization.h"
#include "lowbit/ir/ops/quantization.h"
#include "lowbit/ir/ops/reduction.h"
#include "lowbit/ir/ops/rescale.h"
#include "lowbit/ir/ops/reshaping.h"
#include "lowbit/ir/ops/resize.h"
#include "lowbit/ir/ops/slicing.h"
#include "lowbit/ir/ops/thresholds.h"
#include "lowbit/passes/analysis/ranges.h"
#include "lowbit/passes/quantization/elements.h"
#include "lowbit/passes/quantization/layer.h"

namespace lowbit {
namespace {

using Intervals = std::vector<Interval>;

constexpr int64_t kMostChannels = 1 << 16;

// How many positions `value` has along axis 1, if that is known and modest. Else 0.
int64_t ChannelCount(const Graph& graph, ValueId value) {
  const Shape& shape = graph.shape(value);
  const bool known = shape.rank() >= 2 && shape[1].known() && shape[1].value() <= kMostChannels;
  return known ? shape[1].value() : 0;
}

// Whether each result only rises or only falls with the data at its own place.
bool MapsEnds(const Graph& graph, NodeId node) {
  const Op& op = graph.op(node);
  const auto is_fixed = [&](ValueId v) { return v == kNoValue || graph.constant(v) != nullptr; };
  const bool on_grid =
      (op.As<Quantize>() && IsInteger(op.As<Quantize>()->type)) || op.As<Dequantize>();
  return ((on_grid && op.traits().elementwise) || op.As<BatchNorm>() || op.As<MultiThreshold>() ||
          op.As<Rescale>()) &&
         absl::c_all_of(graph.inputs(node).subspan(1), is_fixed);
}

// Empty if the constants of the op vary along other axes.
Intervals AtEnds(const Graph& graph, const Evaluator& evaluator, NodeId node,
                 const Intervals& data) {
  Ints extents(graph.shape(graph.output(node)).rank(), 1);
  extents[1] = std::ssize(data);
  Tensors inputs;
  for (const ValueId input : graph.inputs(node)) {
    inputs.push_back(graph.constant(input) != nullptr ? *graph.constant(input) : Tensor());
  }
  Intervals results(data.size(), kNoNumber);
  for (const auto end : {&Interval::low, &Interval::high}) {
    std::vector<double> values;
    for (const Interval& range : data) values.push_back(range.*end);
    if (!absl::c_all_of(values, [](double value) { return std::abs(value) < 0x1p53; })) return {};
    inputs[0] = Tensor::FromReals(graph.element(graph.input(node, 0)), extents, values);
    const absl::StatusOr<Tensors> found = evaluator.Apply(graph.op(node), inputs);
    if (!found.ok()) return {};
    values = found->front().ToReals();
    if (absl::c_any_of(values, [](double value) { return std::isnan(value); })) return {};
    for (size_t i = 0; i < results.size(); ++i) results[i] = Hull(results[i], values[i]);
  }
  return results;
}

// Whether channel i of the result is made from channel i of the operands alone.
bool KeepsChannels(const Graph& graph, NodeId node) {
  const Op& op = graph.op(node);
  if (const auto* reduce = op.As<Reduce>()) {
    const std::optional<Ints> axes = reduce->Axes(graph.operands(node));
    return axes && !axes->empty() && axes->front() >= 2;
  }
  if (const auto* resize = op.As<Resize>()) {
    const std::optional<Ints> axes = resize->ResizedAxes(graph.operands(node));
    return axes && !absl::c_linear_search(*axes, 1);
  }
  return op.traits().elementwise || op.As<Pool>();
}

// Of a layer with constant weights.
struct ChannelSums {
  Intervals results;  // By output channel.
  Interval partial;   // Holds every sum so far, as the input channels are taken in order.
};

// `data` has a range for each input channel.
std::optional<ChannelSums> SumByChannel(const Op& op, Intervals data, const Factor& a,
                                        const Factor& b) {
  const auto* convolution = op.As<Convolution>();
  const auto* matmul = op.As<MatMul>();
  const bool plain = convolution != nullptr ? !convolution->transposed
                                            : matmul != nullptr && !matmul->transpose_a &&
                                                  a.shape.rank() == 2 && b.shape.rank() == 2;
  if (!plain || data.empty() || !b.weights || b.weights.size() == 0) return std::nullopt;
  const Ints& extents = b.weights.extents();
  const bool by_rows = convolution != nullptr || matmul->transpose_b;  // A row for each output.
  const int64_t outputs = extents[by_rows ? 0 : 1];
  const int64_t groups = convolution != nullptr ? convolution->groups : 1;
  const int64_t inputs = std::ssize(data) / groups;
  const int64_t taps = ElementCount(IntSpan(extents).subspan(2));
  if (inputs != extents[by_rows ? 1 : 0] ||
      (b.zero && b.zero.size() != 1 && b.zero.size() != outputs)) {
    return std::nullopt;
  }
  const std::vector<double> zeros = b.zero ? b.zero.ToReals() : std::vector<double>{0};
  const auto axes = convolution ? convolution->Geometry(a.shape, Shape(extents)) : WindowAxes();
  const bool pads = !axes || absl::c_any_of(*axes, [](const WindowAxis& axis) {
    return axis.pad_begin != 0 || axis.pad_end != 0;
  });
  for (Interval& range : data) {
    if (a.zero) range = range - HullOf(a.zero);
    if (pads) range = Hull(range, 0);
    if (!std::isfinite(Width(range))) return std::nullopt;
  }
  ChannelSums sums = {Intervals(outputs)};
  RealReader reader(b.weights);
  absl::Span<const double> weights;
  for (int64_t row = 0; row < extents[0]; ++row) {
    const int64_t first = by_rows ? row / (outputs / groups) * inputs : 0;
    for (int64_t column = 0; column < extents[1]; ++column) {
      const int64_t output = by_rows ? row : column;
      const double zero = zeros[zeros.size() == 1 ? 0 : output];
      double negative = 0;
      double positive = 0;
      for (int64_t tap = 0; tap < taps; ++tap, weights.remove_prefix(1)) {
        if (weights.empty()) weights = reader.Next();
        negative += std::min(weights.front() - zero, 0.0);
        positive += std::max(weights.front() - zero, 0.0);
      }
      const auto terms = [&](const Interval& x) {
        return Interval{negative * x.high + positive * x.low, negative * x.low + positive * x.high};
      };
      const Interval& x = data[by_rows ? first + column : row];
      Interval& sum = sums.results[output];
      sums.partial = Hull(sums.partial, sum + terms(Hull(x, 0)));
      sum = sum + terms(x);
    }
  }
  return sums;
}

}  // namespace

const Intervals& Ranges::Channels(ValueId value) const {
  for (Values pending = {value}; !pending.empty();) {
    const ValueId next = pending.back();
    const bool followed = !channels_.contains(next) && ChannelCount(*graph_, next) > 0;
    for (const ValueId input : followed ? graph_->inputs(graph_->producer(next)) : ValueSpan()) {
      if (input != kNoValue && !graph_->constant(input) && !channels_.contains(input)) {
        pending.push_back(input);
      }
    }
    if (pending.back() != next) continue;
    pending.pop_back();
    if (channels_.contains(next)) continue;
    const int64_t count = ChannelCount(*graph_, next);
    const ElementType type = graph_->element(next);
    Intervals ranges = count > 0 ? OfChannels(next) : Intervals();
    if (std::ssize(ranges) != count) ranges.assign(count, kAnyNumber);
    const Interval all = (*this)[next];
    for (Interval& range : ranges) {
      // Integers may have wrapped.
      if (!(range.low <= range.high) || (IsInteger(type) && !RangeOf(type).Contains(range)))
        range = all;
      if (IsFloat(type)) range = {RoundTo(type, range.low), RoundTo(type, range.high)};
      range = {std::clamp(range.low, all.low, all.high), std::clamp(range.high, all.low, all.high)};
    }
    channels_[next] = std::move(ranges);
  }
  return channels_.at(value);
}

Intervals Ranges::OfChannels(ValueId value) const {
  const Graph& graph = *graph_;
  const NodeId node = graph.producer(value);
  const Op& op = graph.op(node);
  const int rank = graph.shape(value).rank();
  const int64_t count = ChannelCount(graph, value);
  const ElementType type = graph.element(value);
  if (graph.output_index(value) != 0 || graph.inputs(node).empty() || IsTinyFloat(type)) return {};
  const auto own = [&](ValueId input) {
    const auto found = channels_.find(input);
    return found == channels_.end() ? Intervals() : found->second;
  };
  Intervals data = own(graph.input(node, op.As<Gather>() ? 1 : 0));
  if (op.As<MatMul>() || op.As<Convolution>()) {
    if (!IsInteger(type) || OperandsOfLayer(graph, node).bias != kNoValue) return {};
    const auto [a, b] = Factors(node, kReals);
    if (!a.zero && OperandsOfLayer(graph, node).a_zero != kNoValue) return {};
    return SumByChannel(op, std::move(data), a, b).value_or(ChannelSums()).results;
  }
  if (MapsEnds(graph, node)) {
    return evaluator_ != nullptr && !data.empty() ? AtEnds(graph, *evaluator_, node, data)
                                                  : Intervals();
  }
  if (const Tensor* table = op.As<Gather>() ? graph.constant(graph.input(node, 0)) : nullptr) {
    if (table->rank() != 1 || !IsInteger(type)) return {};
    const std::vector<double> entries = table->ToReals();
    for (Interval& range : data) {
      if (range.low < 0 || range.high >= static_cast<double>(entries.size())) return {};
      range = HullOf(absl::MakeSpan(entries).subspan(static_cast<size_t>(range.low),
                                                     static_cast<size_t>(Width(range)) + 1));
    }
    return data;
  }
  Intervals results;
  if (const auto* concat = op.As<Concat>();
      concat && (concat->axis == 1 || concat->axis == 1 - rank)) {
    for (const ValueId input : graph.inputs(node))
      absl::c_copy(own(input), std::back_inserter(results));
    return results;
  }
  if ((op.As<Flatten>() || op.As<Reshape>()) && rank == 2 && !data.empty()) {
    const Shape& before = graph.shape(graph.input(node, 0));
    if (Product(Subrange(before, 1, before.rank())) != Dim(count)) return {};
    for (const Interval& range : data) results.insert(results.end(), count / data.size(), range);
    return results;
  }
  if (!KeepsChannels(graph, node)) return {};
  std::vector<Intervals> operands;
  for (const ValueId input : graph.inputs(node)) {
    Intervals& ranges = operands.emplace_back();
    if (input == kNoValue) {
      ranges.resize(count);
    } else if (const Tensor* tensor = graph.constant(input); tensor != nullptr) {
      const int axis = tensor->rank() - rank + 1;
      if (op.traits().elementwise && axis >= 0 && tensor->size() == count &&
          tensor->extents()[axis] == count && HoldsNumbers(*tensor)) {
        for (const double x : tensor->ToReals()) ranges.push_back({x, x});
      }
    } else if (operands.size() == 1 || op.traits().elementwise) {
      if (!op.traits().elementwise || graph.shape(input).rank() == rank) ranges = own(input);
    }
    if (std::ssize(ranges) != count) ranges.assign(count, (*this)[input]);
  }
  const Operands in = graph.operands(node);
  Intervals each(operands.size());
  for (int64_t channel = 0; channel < count; ++channel) {
    for (size_t port = 0; port < each.size(); ++port) each[port] = operands[port][channel];
    results.push_back(op.Bound({in, each, 0, type}).value_or(kAnyNumber));
  }
  return results;
}

std::optional<Interval> Ranges::SumsByChannel(const Op& product, ValueId data, const Factor& a,
                                              const Factor& b) const {
  const std::optional<ChannelSums> sums = SumByChannel(WideForm(product), Channels(data), a, b);
  return sums ? std::optional(sums->partial) : std::nullopt;
}

}  // namespace lowbit
