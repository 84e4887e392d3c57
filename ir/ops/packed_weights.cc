#include "lowbit/ir/ops/packed_weights.h"

#include "lowbit/ir/ops/elementwise.h"
#include "lowbit/ir/ops/indexing.h"
#include "lowbit/ir/ops/inference.h"
#include "lowbit/ir/ops/reshaping.h"
#include "lowbit/ir/packing.h"

namespace lowbit {
namespace {

ValueId FirstOperand(const Graph& graph, ValueId value) {
  return graph.input(graph.producer(value), 0);
}

bool IsMatrixTranspose(const Graph& graph, ValueId value) {
  const auto* op = graph.Match<Transpose>(value);
  return op != nullptr && graph.shape(value).rank() == 2 &&
         (op->order.empty() || FromFront(op->order[0], 2) == 1);
}

ValueId BeforeWidening(const Graph& graph, ValueId value) {
  if (graph.Match<Convert>(value) == nullptr) return value;
  const ValueId input = FirstOperand(graph, value);
  return IsLossless(graph.element(input), graph.element(value)) ? input : value;
}

// The codes that `value` looks up in the table of their type, which ONNX lacks or cannot widen.
Tensor CodesOfTable(const Graph& graph, ValueId value) {
  if (graph.Match<Gather>(value) == nullptr) return {};
  const Tensor* table = graph.constant(FirstOperand(graph, value));
  const Tensor* codes =
      graph.constant(BeforeWidening(graph, graph.input(graph.producer(value), 1)));
  if (table == nullptr || codes == nullptr) return {};
  for (const ElementType type : {ElementType::kNF4, ElementType::kF4E2M1, ElementType::kF8E8M0}) {
    if (codes->element() == IntegerType(BitWidth(type), false) && *table == LevelsOf(type)) {
      return Reinterpreted(*codes, type, codes->extents());
    }
  }
  return {};
}

// A constant as the file stores it.
struct StoredConstant {
  Tensor tensor;
  bool transposed = false;
  bool looked_up = false;
};

StoredConstant MatchStored(const Graph& graph, ValueId value) {
  if (value == kNoValue) return {};
  value = BeforeWidening(graph, value);
  const bool transposed = IsMatrixTranspose(graph, value);
  if (transposed) value = BeforeWidening(graph, FirstOperand(graph, value));
  // NF4 has more digits than f16, in which NNCF scales it all the same.
  const bool narrows_table = graph.Match<Convert>(value) != nullptr &&
                             IsFloat(graph.element(value)) && BitWidth(graph.element(value)) >= 16;
  const ValueId source = narrows_table ? FirstOperand(graph, value) : value;
  if (graph.element(source) == ElementType::kNF4) value = source;
  if (const Tensor* constant = graph.constant(value)) return {*constant, transposed};
  return {CodesOfTable(graph, source), transposed, true};
}

// Matches the arithmetic alone.
std::optional<PackedWeights> MatchGrid(const Graph& graph, ValueId value) {
  const NodeId node = graph.producer(value);
  const auto* dequantize = graph.Match<Dequantize>(node);
  if (dequantize == nullptr && !graph.op(node).Is(kMultiply)) return std::nullopt;
  std::array<ValueId, 3> operands = {graph.input(node, 0), graph.input(node, 1),
                                     graph.input(node, 2)};
  if (dequantize == nullptr) {
    if (graph.shape(operands[0]) != graph.shape(value)) std::swap(operands[0], operands[1]);
    if (const NodeId centered = graph.producer(operands[0]); graph.op(centered).Is(kSubtract)) {
      operands = {graph.input(centered, 0), operands[1], graph.input(centered, 1)};
    }
  }
  const StoredConstant codes = MatchStored(graph, operands[0]);
  const ElementType type = codes.tensor.element();
  if (!IsNumber(type) || BitWidth(type) > 8 || codes.tensor.size() == 0 ||
      graph.shape(operands[0]) != graph.shape(value)) {
    return std::nullopt;
  }
  PackedWeights weights = {.codes = codes.tensor,
                           .blocks = dequantize != nullptr ? dequantize->blocks : Blocks(),
                           .type = graph.element(value),
                           .transposed = codes.transposed,
                           .rearranged = codes.transposed || codes.looked_up};
  weights.blocks.axis = FromFront(weights.blocks.axis, codes.tensor.rank());
  if (codes.transposed && weights.blocks.size != 0) weights.blocks.axis = 1 - weights.blocks.axis;
  for (const int port : {1, 2}) {
    if (operands[port] == kNoValue) continue;
    StoredConstant stored = MatchStored(graph, operands[port]);
    Tensor& tensor = stored.tensor;
    if (!IsNumber(tensor.element())) return std::nullopt;
    if (stored.transposed != codes.transposed && tensor.size() > 1) {
      // To transpose a row or a column is to reshape it.
      const int64_t columns = tensor.extents().back();
      if (columns != 1 && columns != tensor.size()) return std::nullopt;
      tensor = tensor.Reshaped({columns, tensor.size() / columns});
    }
    weights.rearranged |= stored.looked_up;
    (port == 1 ? weights.scale : weights.zero) = tensor;
  }
  return IsFloat(weights.scale.element()) && IsFloat(weights.type) ? std::optional(weights)
                                                                   : std::nullopt;
}

// Takes in a Reshape to `matrix`. The scale must be the same along one axis, which holds a group,
// and vary along all others.
bool MergeGroups(PackedWeights& weights, const Ints& matrix) {
  const Ints extents = weights.codes.extents();
  const Tensor& scale = weights.scale;
  if (weights.transposed || weights.blocks.size != 0 || scale.rank() != std::ssize(extents) ||
      (weights.zero.size() > 1 && weights.zero.extents() != scale.extents())) {
    return false;
  }
  const auto* group = std::ranges::mismatch(extents, scale.extents()).in1;
  if (group == extents.end() || scale.size() * *group != weights.codes.size()) return false;
  const int64_t inner = ElementCount(Ints(group + 1, extents.end()));
  const Blocks blocks = {.axis = inner == 1 ? 1 : 0, .size = *group};
  const int64_t length = matrix[blocks.axis];
  if ((inner != 1 && inner != matrix[1]) || length % blocks.size != 0) return false;
  Ints by_block = matrix;
  by_block[blocks.axis] /= blocks.size;
  if (length != blocks.size) weights.blocks = blocks;
  weights.codes = weights.codes.Reshaped(matrix);
  weights.scale = scale.Reshaped(by_block);
  if (weights.zero)
    weights.zero = weights.zero.Reshaped(weights.zero.size() == 1 ? Ints() : by_block);
  return true;
}

bool HoldsComputedCodes(const Graph& graph, ValueId value) {
  const ElementType type = graph.element(value);
  return (IsInteger(type) ? BitWidth(type) <= 16 : IsTinyFloat(type)) &&
         !MatchStored(graph, value).tensor;
}

}  // namespace

std::optional<PackedWeights> PackedWeights::Match(const Graph& graph, ValueId value) {
  if (value == kNoValue || !graph.shape(value).is_static()) return std::nullopt;
  ElementType narrowest = graph.element(value);
  const auto before_convert = [&](ValueId real) {
    if (graph.Match<Convert>(real) == nullptr) return real;
    real = FirstOperand(graph, real);
    if (BitWidth(graph.element(real)) < BitWidth(narrowest)) narrowest = graph.element(real);
    return real;
  };
  value = before_convert(value);
  const bool transposed = IsMatrixTranspose(graph, value);
  if (transposed) value = before_convert(FirstOperand(graph, value));
  std::optional<Ints> matrix;
  if (graph.Match<Reshape>(value) != nullptr) {
    matrix = graph.shape(value).extents();
    if (!matrix || matrix->size() != 2) return std::nullopt;
    value = before_convert(FirstOperand(graph, value));
  }
  std::optional<PackedWeights> weights = MatchGrid(graph, value);
  if (!weights || !IsFloat(narrowest) || IsTinyFloat(narrowest) ||
      (matrix && !MergeGroups(*weights, *matrix))) {
    return std::nullopt;
  }
  weights->type = narrowest;
  weights->transposed ^= transposed;
  return weights;
}

Values PackedWeights::AddOperands(Builder& builder) const {
  return {builder.Constant(codes), builder.Constant(scale),
          zero ? builder.Constant(zero) : kNoValue};
}

bool IsQuantizedData(const Graph& graph, ValueId value) {
  constexpr int kReach = 8;  // A dequantization in arithmetic, and changes of layout.
  for (int step = 0; step < kReach && value != kNoValue; ++step) {
    if (HoldsComputedCodes(graph, value)) return true;
    const NodeId node = graph.producer(value);
    const Op& op = graph.op(node);
    const ValueId data = graph.input(node, 0);
    if (op.As<FakeQuantize>() || op.As<FakeConvert>()) return graph.constant(data) == nullptr;
    // A factor that is computed at run time is a scale only where it meets the codes.
    const bool scales = op.Is(kMultiply) && (graph.constant(graph.input(node, 1)) != nullptr ||
                                             graph.Match<Convert>(data) != nullptr ||
                                             graph.op(graph.producer(data)).Is(kSubtract));
    if (!scales && !op.Is(kSubtract) && !op.As<Dequantize>() && !op.As<ScaleShift>() &&
        !op.As<Convert>() && !op.traits().copies) {
      break;
    }
    value = data;
  }
  return false;
}

std::optional<ValueId> AddDequantizeByGroups(Builder& builder, const Dequantize& op,
                                             ValueSpan inputs) {
  const std::optional<Ints> extents = builder.shape(inputs[0]).extents();
  if (op.blocks.size == 0 || !extents || builder.shape(inputs[1]).rank() != std::ssize(*extents)) {
    return std::nullopt;
  }
  const int axis = FromFront(op.blocks.axis, static_cast<int>(extents->size()));
  if ((*extents)[axis] % op.blocks.size != 0) return std::nullopt;
  Ints split = *extents;
  split[axis] /= op.blocks.size;
  split.insert(split.begin() + axis + 1, op.blocks.size);
  Values operands = {builder.Add(Reshape{split, /*zero_copies=*/false}, {inputs[0]})};
  for (const ValueId grid : inputs.subspan(1)) {
    const bool single = builder.shape(grid).elements() == 1;
    operands.push_back(single ? grid : builder.Add(Unsqueeze{{axis + 1}}, {grid}));
  }
  return builder.Add(Reshape{*extents, /*zero_copies=*/false},
                     {builder.Add(Dequantize{op.type}, operands)});
}

}  // namespace lowbit
