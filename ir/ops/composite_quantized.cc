// ONNX Runtime's ops on packed or quantized weights. The weights stay views of their bytes.
#include "lowbit/ir/ops/composite_call.h"
#include "lowbit/ir/ops/contraction.h"
#include "lowbit/ir/ops/control_flow.h"
#include "lowbit/ir/ops/expansion.h"
#include "lowbit/ir/ops/indexing.h"
#include "lowbit/ir/ops/inference.h"
#include "lowbit/ir/ops/quantization.h"
#include "lowbit/ir/ops/reshaping.h"
#include "lowbit/ir/ops/slicing.h"
#include "lowbit/ir/packing.h"

namespace lowbit {
namespace {

ElementType UnsignedCodes(CompositeCall& c) {
  const int64_t bits = c.Int("bits", 4);
  c.Require(bits == 2 || bits == 4 || bits == 8, "its attribute 'bits' is ", bits,
            "; expected 2, 4 or 8");
  return bits == 2 ? ElementType::kU2 : bits == 4 ? ElementType::kU4 : ElementType::kU8;
}

// The codes in the bytes at `port`, each of whose rows starts a byte. Null after a failure.
Tensor UnpackedCodes(CompositeCall& c, int port, ElementType type, Ints extents) {
  const Tensor* bytes = c.builder().constant(c.Input(port));
  c.builder().Fail(CheckExtents(extents));
  if (!c.Require(bytes != nullptr && bytes->element() == ElementType::kU8, "its input ", port,
                 " is no constant of u8")) {
    return {};
  }
  const int64_t columns = extents.back();
  extents.back() = ByteSize(type, columns) * 8 / BitWidth(type);
  const int64_t needed = ByteSize(type, ElementCount(extents));
  if (!c.Require(bytes->size() == needed, "its input ", port, " has ", bytes->size(),
                 " bytes; expected ", needed)) {
    return {};
  }
  return WithRowLength(Reinterpreted(*bytes, type, extents), columns);
}

ValueId MiddleCode(CompositeCall& c, ElementType type) {
  return c.builder().Scalar(type, 1 << (BitWidth(type) - 1));
}

// (x, codes, scales, [zero points], [deprecated], [bias]). The weights are [N, K].
Values MatMulNBits(CompositeCall& c) {
  Builder& b = c.builder();
  c.Int("accuracy_level", 0);  // It lets a runtime round x, and does not make it.
  c.Fixed("weight_prepacked", 0);
  const ElementType type = UnsignedCodes(c);
  const int64_t rows = c.Count("N");
  const int64_t columns = c.Count("K");
  const int64_t size = c.Count("block_size");
  const Ints grid = {rows, CeilDivide(columns, size)};
  const int64_t padded = grid[1] * size;
  c.Require(size % 8 == 0, "its block_size is ", size, "; expected a multiple of 8");
  const Tensor codes = UnpackedCodes(c, 1, type, {rows, padded});
  const Tensor zeros =
      c.has(3) && !IsFloat(b.element(c.Input(3))) ? UnpackedCodes(c, 3, type, grid) : Tensor();
  ValueId x = c.Floats(0);
  if (!c.ok()) return {};
  const Values operands = {b.Constant(codes), c.Reshaped(c.Floats(2), grid),
                           zeros      ? b.Constant(zeros)
                           : c.has(3) ? c.Reshaped(c.Input(3), grid)
                                      : MiddleCode(c, type)};
  const Dequantize dequantize = {b.element(x), {1, size}};
  if (padded != columns) {
    // Zeros meet the codes that fill the last block, so the weights can stay as they are packed.
    Ints pads(2 * static_cast<size_t>(c.Rank(0, 1, kMaxRank)));
    pads.back() = padded - columns;
    x = c.Add(Pad{}, {x, b.List(pads)});
  }
  return {c.Plus(c.Add(MatMul{.transpose_b = true}, {x, c.Add(dequantize, operands)}), c.Maybe(5))};
}

// (x, codes, scales), as bitsandbytes stores them: the first code of a byte in its high half.
Values MatMulBnb4(CompositeCall& c) {
  c.Fixed("training_mode", 0);
  c.Require(c.Int("quant_type", 0) == 1, "its quant_type is not NF4");
  const int64_t rows = c.Count("N");
  const int64_t columns = c.Count("K");
  const int64_t size = c.Count("block_size");
  c.Require(columns % size == 0 && size % 2 == 0, "its blocks of ", size, " straddle rows of ",
            columns);
  const Tensor codes = UnpackedCodes(c, 1, ElementType::kNF4, {rows, columns});
  const ValueId x = c.Floats(0);
  if (!c.ok()) return {};
  const ValueId weights = c.Add(Dequantize{c.builder().element(x), {1, size}},
                                {c.builder().Constant(WithHalvesSwapped(codes)),
                                 c.Reshaped(c.Floats(2), {rows, columns / size})});
  return {c.Add(MatMul{.transpose_b = c.Int("transB", 1) != 0}, {x, weights})};
}

// (codes, indices, scales, [zero points]). Codes of u8 hold narrower ones along their last axis.
Values GatherBlockQuantized(CompositeCall& c) {
  Builder& b = c.builder();
  const int rank = c.Rank(0, 1, kMaxRank);
  const ElementType packed = UnsignedCodes(c);
  Values operands = {c.Input(0), c.Floats(2), c.Maybe(3)};
  if (b.element(operands[0]) == ElementType::kU8) {
    std::optional<Ints> extents = b.shape(operands[0]).extents();
    const std::optional<Ints> grid = b.shape(operands[1]).extents();
    if (!c.Require(extents && grid && std::ssize(*grid) == rank,
                   "its codes and scales have no known shapes of one rank")) {
      return {};
    }
    extents->back() *= 8 / BitWidth(packed);
    const Tensor codes = UnpackedCodes(c, 0, packed, *extents);
    const Tensor zeros = c.has(3) ? UnpackedCodes(c, 3, packed, *grid) : Tensor();
    if (!c.ok()) return {};
    operands[0] = b.Constant(codes);
    operands[2] = zeros ? b.Constant(zeros) : MiddleCode(c, packed);
  }
  const int64_t axis = c.Int("quantize_axis", 1);
  const Blocks blocks = {axis < 0 && axis >= -rank ? axis + rank : axis, c.Int("block_size", 128)};
  const ValueId table = c.Add(Dequantize{b.element(operands[1]), blocks}, operands);
  return {
      c.Add(Gather{.axis = c.Int("gather_axis", 0), .zero_outside = true}, {table, c.Input(1)})};
}

// Quantizes x on one grid that spans it, and multiplies it by (codes, scale, zero).
ValueId DynamicProduct(Builder& b, ValueId x, ValueSpan weights) {
  const Values data = b.AddMulti(DynamicQuantize{}, {x});
  const ValueId sums =
      b.Add(MatMul{.type = ElementType::kI32}, {data[0], weights[0], data[2], weights[2]});
  return b.Add(Dequantize{}, {sums, b.Add(kMultiply, {data[1], weights[1]})});
}

// (h, c, what x adds to the gates, codes, scale, zero) -> (h, c, h). It captures the last three.
Body QuantizedLstmStep(Builder& outer, const TensorType& state, ValueSpan weights) {
  Graph graph;
  GraphBuilder b(graph);
  const ValueId hidden = b.Input("", state);
  const ValueId cell = b.Input("", state);
  const ValueId from_x = b.Input("", {state.element, Shape::OfRank(2)});
  Values captured;
  for (const ValueId value : weights) captured.push_back(b.Input("", outer.type(value)));
  const ValueId all = b.Add(kAdd, {from_x, DynamicProduct(b, hidden, captured)});
  const Values gates = b.AddMulti(Split{1, 4}, {all});  // Input, output, forget, candidate.
  const auto gated = [&](int gate, ValueId x) {
    return b.Add(kMultiply, {b.Add(Unary{Unary::Kind::kSigmoid}, {gates[gate]}), x});
  };
  const Unary tanh = {Unary::Kind::kTanh};
  const ValueId next_cell = b.Add(kAdd, {gated(2, cell), gated(0, b.Add(tanh, {gates[3]}))});
  const ValueId next_hidden = gated(1, b.Add(tanh, {next_cell}));
  for (const ValueId result : {next_hidden, next_cell, next_hidden}) b.Output("", result);
  outer.Fail(b.status());
  for (const NodeId node : graph.Order()) {
    if (IsContraction(graph.op(node))) graph.SetName(node, "recurrence");
  }
  return {std::make_shared<const Graph>(std::move(graph)), {3, 4, 5}};
}

// (x, w, r, [bias], [lengths], [h], [c], [peepholes], w scale, w zero, r scale, r zero). It
// quantizes all of x at once, and h at each step. The weights are an LSTM's, transposed.
Values DynamicQuantizeLstm(CompositeCall& c) {
  Builder& b = c.builder();
  c.Fixed("input_forget", 0);
  c.Rank(0, 3, 3);
  const int64_t size = c.Count("hidden_size");
  const std::string direction = c.Text("direction", "forward");
  const int directions = direction == "bidirectional" ? 2 : 1;
  c.Require(directions == 2 || direction == "forward" || direction == "reverse",
            "its direction is '", direction, "'");
  const ValueId x = c.Floats(0);
  const ValueId state_shape = c.Add(Concat{}, {c.Add(ShapeOf{1, 2}, {x}), b.List({size})});
  const ValueId zeros = c.Add(Broadcast{}, {c.Number(x, 0), state_shape});
  std::array<Values, 3> parts;  // Of y, h and c, by direction.
  for (int64_t way = 0; way < directions && c.ok(); ++way) {
    const auto own = [&](int port) { return c.Add(Gather{}, {c.Input(port), c.Integer(way)}); };
    ValueId from_x = DynamicProduct(b, x, {own(1), own(8), own(9)});
    if (c.has(3)) {
      const Values halves = b.AddMulti(Split{0, 2}, {own(3)});
      from_x = c.Plus(from_x, c.Plus(halves[0], halves[1]));
    }
    const Values recurrent = {own(2), own(10), own(11)};
    const int64_t reversed = way == 1 || direction == "reverse" ? 1 : 0;
    const Scan scan = {.body = QuantizedLstmStep(b, {b.element(x), {Dim(), size}}, recurrent),
                       .input_reversed = {reversed},
                       .output_reversed = {reversed}};
    const Values ends = b.AddMulti(scan, {c.has(5) ? own(5) : zeros, c.has(6) ? own(6) : zeros,
                                          from_x, recurrent[0], recurrent[1], recurrent[2]});
    parts[0].push_back(c.Add(Unsqueeze{{1}}, {ends[2]}));
    for (const int i : {0, 1}) parts[i + 1].push_back(c.Add(Unsqueeze{{0}}, {ends[i]}));
  }
  return {c.Add(Concat{1}, parts[0]), c.Add(Concat{}, parts[1]), c.Add(Concat{}, parts[2])};
}

}  // namespace

CompositeDefinitions QuantizedComposites() {
  return {{kMicrosoftDomain, "DynamicQuantizeLSTM", DynamicQuantizeLstm, {{1, 9}, {2, 11}}},
          {kMicrosoftDomain, "GatherBlockQuantized", GatherBlockQuantized},
          {kMicrosoftDomain, "MatMulBnb4", MatMulBnb4},
          {kMicrosoftDomain, "MatMulNBits", MatMulNBits}};
}

}  // namespace lowbit
