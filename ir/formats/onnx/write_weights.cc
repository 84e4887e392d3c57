// Packed weights in the forms that ONNX Runtime keeps packed. It computes the Casts and Transposes
// of constants when it loads, so the codes are written as they are stored.
#include "lowbit/ir/formats/onnx/node_writer.h"
#include "lowbit/ir/ops/contraction.h"
#include "lowbit/ir/ops/indexing.h"
#include "lowbit/ir/ops/packed_weights.h"
#include "lowbit/ir/ops/reshaping.h"
#include "lowbit/ir/packing.h"

namespace lowbit::onnx {
namespace {

// Whether the zero point is one that DequantizeLinear takes, and the scale covers each row.
bool HasPlainGrid(const PackedWeights& weights) {
  return IsInteger(weights.codes.element()) && weights.codes.rank() == 2 &&
         (weights.zero.size() <= 1 || weights.zero.element() == weights.codes.element()) &&
         (weights.scale.size() == 1 || weights.scale.rank() == 2);
}

// Codes of fewer than `bits` bits are widened to bytes.
ValueId WithAtLeast(NodeWriter& w, ValueId codes, int bits) {
  const ElementType type = w.element(codes);
  if (!IsInteger(type) || BitWidth(type) >= bits) return codes;
  return w.Cast(codes, IsSigned(type) ? ElementType::kI8 : ElementType::kU8);
}

// A DequantizeLinear becomes MatMulNBits only if it goes straight into a MatMul.
Values WritePackedProduct(NodeWriter& w, const Graph& graph, NodeId node) {
  const auto& op = w.op<MatMul>();
  const ValueId real = graph.input(node, 1);
  const bool is_dequantize = graph.Match<Dequantize>(real) != nullptr;
  // ONNX Runtime miscomputes the MatMulNBits that it makes of 2-bit codes.
  const bool is_fine =
      is_dequantize && !op.transpose_b && BitWidth(graph.element(graph.input(real, 0))) > 2;
  // What an ONNX source spells in another way may be meant for another runtime.
  if (is_fine || (!is_dequantize && w.program().from_onnx)) return {};
  std::optional<PackedWeights> weights = PackedWeights::Match(graph, real);
  if (!weights || w.inputs().size() != 2 || IsQuantizedData(graph, graph.input(node, 0))) return {};
  Dequantize dequantize = {graph.element(real), weights->blocks};
  // It has no kernel for codes from a table, and unpacks them once unless that takes f16
  // arithmetic.
  if (w.MustLookUp(weights->codes.element()) && weights->type != dequantize.type) {
    const MatMul product = {op.transpose_a, weights->transposed != op.transpose_b};
    return {w.Add(product, {w.input(0), w.Add(dequantize, weights->AddOperands(w))})};
  }
  if (!HasPlainGrid(*weights)) return {};
  if (weights->zero.size() == 1 && weights->blocks.size != 0) {
    weights->zero = Repeated(weights->zero, weights->scale.extents());
  }
  Values operands = weights->AddOperands(w);
  for (const int port : {0, 2}) operands[port] = WithAtLeast(w, operands[port], 4);
  // The scales of blocks are too many to be stored in a wider type.
  if (weights->blocks.size != 0 && weights->scale.element() != dequantize.type) {
    operands[1] = w.Cast(operands[1], dequantize.type);
  }
  if (weights->transposed != op.transpose_b) {
    dequantize.blocks.axis = 1 - dequantize.blocks.axis;
    for (ValueId& operand : operands) {
      const Shape shape = w.shape(operand);
      if (shape.rank() != 2) continue;
      const bool is_list = shape[0] == 1 || shape[1] == 1;
      operand =
          w.Add(is_list ? Op(Reshape{{shape[1].value(), shape[0].value()}}) : Transpose{{1, 0}},
                {operand});
    }
  }
  return {w.Add(MatMul{.transpose_a = op.transpose_a}, {w.input(0), w.Add(dequantize, operands)})};
}

// Picks the rows before it dequantizes them. Else each run would dequantize the whole table.
Values WritePackedGather(NodeWriter& w, const Graph& graph, NodeId node) {
  const auto& op = w.op<Gather>();
  // ONNX's own Gather stays as its source has it.
  if (!op.zero_outside || op.axis != 0 || op.batch_dims != 0) return {};
  const std::optional<PackedWeights> weights = PackedWeights::Match(graph, graph.input(node, 0));
  if (!weights || !HasPlainGrid(*weights) || weights->transposed || !w.result().shape.ranked() ||
      (weights->blocks.size != 0 && weights->blocks.axis != 1)) {
    return {};
  }
  Values operands = weights->AddOperands(w);
  if (weights->scale.size() == 1 || weights->scale.extents()[0] == 1) return {};
  for (ValueId& operand : operands) {
    const TensorType type = w.type(operand);
    if (type.rank() != 2 || type.shape[0] == 1) continue;
    // ONNX Runtime gathers nothing narrower than a byte.
    operand = w.Add(op, {WithAtLeast(w, operand, 8), w.input(1)});
  }
  const Blocks blocks = {w.result().rank() - 1, weights->blocks.size};
  return {w.ConvertTo(w.Add(Dequantize{weights->type, blocks}, operands), w.result().element)};
}

}  // namespace

Values WriteWithPackedWeights(NodeWriter& w, const Graph& graph, NodeId node) {
  if (w.op().As<MatMul>() != nullptr) return WritePackedProduct(w, graph, node);
  return w.op().As<Gather>() != nullptr ? WritePackedGather(w, graph, node) : Values();
}

}  // namespace lowbit::onnx
