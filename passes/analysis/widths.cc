#include "lowbit/passes/analysis/widths.h"

#include <cmath>

#include "lowbit/ir/ops/elementwise.h"
#include "lowbit/ir/ops/narrow_sums.h"
#include "lowbit/ir/ops/packed_weights.h"
#include "lowbit/ir/ops/quantization.h"
#include "lowbit/ir/ops/thresholds.h"
#include "lowbit/passes/quantization/layer.h"
#include "lowbit/passes/rules/walk.h"

namespace lowbit {
namespace {

// How many elements equal their zero point, which may be null, and the hull of their differences.
std::pair<int64_t, Interval> ScanCentered(const Tensor& weights, const Tensor& zero) {
  const Param zeros = zero && zero.size() > 0 ? Param(zero) : Param(0);
  const Param::Reals each =
      zeros.is_scalar() ? Param::Reals{zeros.scalar()} : zeros.Expand(weights.extents());
  int64_t count = 0;
  Interval hull = kNoNumber;
  RealReader reader(weights);
  for (size_t index = 0; index < static_cast<size_t>(weights.size());) {
    for (const double weight : reader.Next()) {
      const double difference = weight - each[zeros.is_scalar() ? 0 : index];
      count += difference == 0 ? 1 : 0;
      hull = Hull(hull, difference);
      ++index;
    }
  }
  return {count, hull};
}

// The codes behind an operand, also of a float layer, and their zero point.
struct CodedOperand {
  ValueId codes;
  ValueId zero;
};

CodedOperand CodesBehind(const Graph& graph, ValueId value, ValueId zero) {
  if (!IsFloat(graph.element(value))) return {value, zero};
  for (Walk walk(value); const ValueId next : walk) {
    const NodeId node = graph.producer(next);
    const Op& op = graph.op(node);
    if (op.As<Dequantize>() != nullptr || op.As<FakeQuantize>() != nullptr) {
      const ValueId codes = op.As<Dequantize>() ? graph.input(node, 0) : next;
      if (op.As<FakeQuantize>() || BitWidth(graph.element(codes)) <= 16) {
        return {codes, op.As<Dequantize>() ? graph.input(node, 2) : kNoValue};
      }
    }
    if (op.As<Convert>() != nullptr && BitWidth(graph.element(graph.input(node, 0))) <= 8) {
      return {graph.input(node, 0), kNoValue};
    }
    const bool affine =
        (op.Is(kMultiply) || op.Is(kSubtract)) && graph.constant(graph.input(node, 1));
    if (op.moves_data() || affine) walk.Add(graph.input(node, 0));
  }
  return {value, zero};
}

struct OperandCost {
  TrueWidth width;
  int64_t zeros = 0;
};

OperandCost CostOfOperand(const Graph& graph, const Ranges& ranges, const CodedOperand& operand) {
  const auto [codes, zero] = operand;
  const ElementType type = graph.element(codes);
  if (const auto* quantizer = graph.Match<FakeQuantize>(codes); quantizer && IsFloat(type)) {
    const CodeType levels = CodeType::Holding({0, static_cast<double>(quantizer->levels - 1)});
    return {{levels.bits, ToString(levels)}};
  }
  if (!IsInteger(type) && !ranges.Codes(codes))
    return {{BitWidth(type), std::string(ToString(type))}};
  const Factor stored = ranges.Stored(codes);
  const Interval zeros = zero == kNoValue ? Interval{} : ranges[zero];
  Interval centered = stored.codes - zeros;
  OperandCost result;
  if (stored.weights && stored.weights.size() > 0) {
    Tensor each = zero == kNoValue ? Tensor() : ranges.Stored(zero).weights;
    // The requantized convolution has a plain list of them, by output channel.
    if (each && each.rank() == 1 && stored.weights.rank() > 2 &&
        each.size() == stored.weights.extents()[0]) {
      Ints extents(stored.weights.rank(), 1);
      extents[0] = each.size();
      each = each.Reshaped(extents);
    }
    if (zero == kNoValue || (each && each.size() > 0 && Param(each).FitsIn(stored.shape))) {
      std::tie(result.zeros, centered) = ScanCentered(stored.weights, each);
    }
  }
  if (centered == Interval{-1, 1}) {
    const bool bipolar =
        stored.weights ? result.zeros == 0 : IsBipolar(graph, ranges, codes, zeros.low);
    result.width = bipolar ? TrueWidth{1, "bipolar"} : TrueWidth{2, "ternary"};
    return result;
  }
  // Hardware stores the codes with or without their zero point, whichever takes fewer bits.
  CodeType best = CodeType::Holding(stored.codes);
  if (AreWhole({centered.low, centered.high}) && CodeType::Holding(centered).bits <= best.bits) {
    best = CodeType::Holding(centered);
  } else if (zero != kNoValue) {
    best = CodeType::Holding({0, Width(stored.codes)});
  }
  result.width = {best.bits, ToString(best)};
  return result;
}

std::optional<int64_t> CountWithBatchOfOne(Shape shape) {
  if (shape.rank() > 1 && !shape[0].known()) shape[0] = 1;
  return shape.elements();
}

std::optional<int64_t> CountMacs(const Graph& graph, NodeId layer, const LayerOperands& in) {
  const Op op = WideForm(graph.op(layer));
  const auto* convolution = op.As<Convolution>();
  const std::optional<Ints> kernel = graph.shape(in.b).extents();
  // Each input of a deconvolution meets each weight of its channel.
  const bool spreads = convolution != nullptr && convolution->transposed && kernel;
  const auto count = CountWithBatchOfOne(graph.shape(spreads ? in.a : graph.output(layer)));
  const auto each = spreads ? ElementCount(IntSpan(*kernel).subspan(1))
                            : SumLength(op, graph.shape(in.a), graph.shape(in.b));
  constexpr double kMostMacs = 0x1p50;  // So that the bit operations fit too.
  if (!count || !each || static_cast<double>(*count) * static_cast<double>(*each) > kMostMacs) {
    return std::nullopt;
  }
  return *count * *each;
}

// A language model has too many weights to read, so those of its layers count by their type.
std::optional<LayerCost> CostOfUnreadLayer(const Graph& graph, NodeId layer,
                                           const LayerOperands& in) {
  constexpr int64_t kMostRead = 1 << 22;
  const std::optional<PackedWeights> packed = PackedWeights::Match(graph, in.b);
  if (!packed || (packed->blocks.size == 0 && packed->codes.size() <= kMostRead) ||
      IsQuantizedData(graph, in.a)) {
    return std::nullopt;
  }
  const auto width = [](ElementType type) {
    return TrueWidth{BitWidth(type), std::string(ToString(type))};
  };
  LayerCost result = {width(graph.element(in.a)), width(packed->codes.element())};
  Cost& cost = result.cost;
  cost.macs = CountMacs(graph, layer, in);
  cost.bit_operations = cost.macs;
  if (cost.macs) *cost.bit_operations *= result.input.bits * result.weights.bits;
  cost.weights = packed->codes.size();
  cost.weight_bits = cost.weights * result.weights.bits;
  return result;
}

// Such a value holds no weights, and its range would take those of all layers before it.
bool FollowsAProduct(const Graph& graph, ValueId value) {
  for (Walk walk(value); const ValueId next : walk) {
    const NodeId node = graph.producer(next);
    if (graph.op(node).As<MatMul>() && !graph.constant(graph.input(node, 0))) return true;
    for (const ValueId input : graph.inputs(node)) {
      if (input != kNoValue) walk.Add(input);
    }
  }
  return false;
}

}  // namespace

Cost& Cost::operator+=(const Cost& other) {
  const auto add = [](std::optional<int64_t>& sum, const std::optional<int64_t>& more) {
    if (!sum || !more || __builtin_add_overflow(*sum, *more, &*sum)) sum.reset();
  };
  add(macs, other.macs);
  add(bit_operations, other.bit_operations);
  weights += other.weights;
  zero_weights += other.zero_weights;
  weight_bits += other.weight_bits;
  return *this;
}

bool IsBipolar(const Graph& graph, const Ranges& ranges, ValueId value, double zero) {
  if (ranges.Integers(value) != Interval{zero - 1, zero + 1}) return false;
  // Then it is enough that no code lies between the two.
  Walk walk(value);
  for (const ValueId next : walk) {
    if (const Tensor* tensor = graph.constant(next)) {
      const Interval hull = HullOf(*tensor);
      const Tensor middle = Tensor::Scalar(ElementType::kF64, (hull.low + hull.high) / 2);
      if (Width(hull) != 2 || ScanCentered(*tensor, middle).first > 0) return false;
      continue;
    }
    const NodeId node = graph.producer(next);
    const Op& op = graph.op(node);
    const auto is_scalar = [&](int port) {
      const Tensor* tensor = graph.constant(graph.input(node, port));
      return tensor != nullptr && tensor->size() == 1;
    };
    if (op.As<MultiThreshold>() ? op.As<MultiThreshold>()->step == 2
                                : op.As<Where>() && is_scalar(1) && is_scalar(2)) {
      continue;
    }
    const Traits traits = op.traits();
    const bool passes = traits.selects && !traits.fills && !traits.elementwise;
    if (!passes && !op.As<Convert>() && !op.As<ShiftCodes>()) return false;
    for (int port = 0; port < std::ssize(graph.inputs(node)); ++port) {
      if (traits.data.contains(port) && !walk.Add(graph.input(node, port))) return false;
    }
  }
  return true;
}

LayerCost CostOfLayer(const Graph& graph, const Ranges& ranges, NodeId layer) {
  const LayerOperands in = OperandsOfLayer(graph, layer);
  if (std::optional<LayerCost> unread = CostOfUnreadLayer(graph, layer, in))
    return *std::move(unread);
  const std::array operands = {CodesBehind(graph, in.a, in.a_zero),
                               CodesBehind(graph, in.b, in.b_zero)};
  const std::array costs = {CostOfOperand(graph, ranges, operands[0]),
                            CostOfOperand(graph, ranges, operands[1])};
  Cost cost = {.macs = CountMacs(graph, layer, in), .bit_operations = std::nullopt};
  if (cost.macs) cost.bit_operations = *cost.macs * costs[0].width.bits * costs[1].width.bits;
  for (const int port : {1, 0}) {
    if (FollowsAProduct(graph, operands[port].codes)) continue;
    const Tensor weights = ranges.Stored(operands[port].codes).weights;
    if (!weights) continue;
    cost.weights = weights.size();
    cost.zero_weights = costs[port].zeros;
    cost.weight_bits = weights.size() * costs[port].width.bits;
    break;
  }
  return {costs[0].width, costs[1].width, cost};
}

}  // namespace lowbit
