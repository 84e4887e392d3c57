// The quantized ops of the standard, of ONNX Runtime's com.microsoft domain, and of AMD Quark.
#include "lowbit/ir/formats/onnx/node_reader.h"
#include "lowbit/ir/formats/onnx/schema.h"
#include "lowbit/ir/formats/overhang.h"
#include "lowbit/ir/ops/contraction.h"
#include "lowbit/ir/ops/decomposition.h"
#include "lowbit/ir/ops/elementwise.h"
#include "lowbit/ir/ops/quantization.h"
#include "lowbit/ir/ops/reduction.h"
#include "lowbit/ir/ops/slicing.h"

namespace lowbit::onnx {
namespace {

using enum ElementType;

// Operands 0, 1 and 2 of QuantizeLinear or DequantizeLinear, shaped for lowbit's ops.
Values GridOperands(NodeReader& n, Blocks& blocks) {
  const int64_t axis = n.attributes().IntOr("axis", 1);
  blocks.size = n.attributes().IntOr("block_size", 0);
  if (blocks.size == 0) return {n.input(0), n.AlongAxis(1, 0, axis), n.AlongAxis(2, 0, axis)};
  const int rank = n.input_type(1).rank();
  blocks.axis = axis < 0 && axis >= -rank ? axis + rank : axis;
  return n.inputs();
}

// The type in which QuantizeLinear divides. Earlier operator sets leave it open.
ElementType Precision(NodeReader& n) {
  if (const int64_t given = n.attributes().IntOr("precision", 0)) return ElementOf(given);
  const ElementType scale = n.input_type(1).element;
  return n.opset() >= 23 && (scale == kF16 || scale == kBF16) ? scale : kF32;
}

Values ReadQuantize(NodeReader& n) {
  AttributeReader& attributes = n.attributes();
  Quantize op = {.saturate = attributes.IntOr("saturate", 1) != 0};
  Values inputs = GridOperands(n, op.blocks);
  const int64_t data_type = attributes.IntOr("output_dtype", 0);
  if (n.has(2)) {
    op.type = n.element(inputs[2]);
  } else if (data_type != 0) {
    op.type = ElementOf(data_type);
  }
  const ElementType precision = Precision(n);
  if (op.type == kUnknown || !IsFloat(precision) || BitWidth(precision) < 16) return n.Decline();
  if (precision != kF32) {
    // Runtimes divide half floats in f32, and round the quotient only where a Cast tells them to.
    const Arithmetic f(n, precision);
    const auto rounded = [&](ValueId value) { return f.Widen(n.ConvertTo(value, precision)); };
    const ValueId x = rounded(inputs[0]);
    const Blocks blocks = std::exchange(op.blocks, {});
    const ValueId steps = n.Add(kDivide, {x, blocks.Repeat(n, rounded(inputs[1]), x)});
    return n.Emit(op, {n.ConvertTo(steps, precision), n.Scalar(kF32, 1),
                       blocks.Repeat(n, Optional(inputs, 2), x)});
  }
  if (n.element(inputs[0]) == kI32) inputs[0] = n.ConvertTo(inputs[0], kF32);
  if (n.element(inputs[1]) == kI32) inputs[1] = n.ConvertTo(inputs[1], kF32);
  return n.Emit(op, inputs);
}

Values ReadDequantize(NodeReader& n) {
  Dequantize op;
  const Values inputs = GridOperands(n, op.blocks);
  const int64_t data_type = n.attributes().IntOr("output_dtype", 0);
  op.type = data_type != 0 ? ElementOf(data_type) : n.element(inputs[1]);
  return op.type == kUnknown && n.has(1) ? n.Decline() : n.Emit(op, inputs);
}

// Quark's codes may also be bf16 or f16. Some of its builds only cast f16, whatever the grid.
bool HasQuarkGrid(NodeReader& n) {
  const auto is = [&](int port, double value) {
    const Tensor* tensor = n.input_constant(port);
    return tensor != nullptr && tensor->IsUniform() && tensor->Real(0) == value;
  };
  const ElementType codes = n.input_type(2).element;
  return n.input_type(1).element == kF32 &&
         (IsInteger(codes) || codes == kBF16 || (codes == kF16 && is(1, 1) && is(2, 0)));
}

Values ReadExtendedQuantize(NodeReader& n) {
  if (!HasQuarkGrid(n)) return n.Decline();
  const ElementType codes = n.input_type(2).element;
  if (IsInteger(codes)) return ReadQuantize(n);
  Blocks blocks;
  const Values in = GridOperands(n, blocks);
  if (blocks.size != 0) return n.Decline();
  const Arithmetic f(n, kF32);
  const double largest = RangeOf(kF16).high;
  const ValueId x = f.Widen(in[0]);
  return n.Emit(Convert{codes},
                {codes == kF16 ? n.Add(Clamp{}, {x, f.Number(-largest), f.Number(largest)})
                               : n.Add(kAdd, {n.Add(kDivide, {x, in[1]}), f.Widen(in[2])})});
}

Values ReadExtendedDequantize(NodeReader& n) {
  return HasQuarkGrid(n) ? ReadDequantize(n) : n.Decline();
}

// A list holds one zero point per row of the left matrix, or per column of the right one.
ValueId MatrixParameter(NodeReader& n, int port, int data, int64_t axis) {
  return n.input_type(port).rank() > 1 ? n.ScalarIfSingle(port) : n.AlongAxis(port, data, axis);
}

Values ReadMatMulInteger(NodeReader& n) {
  return n.Emit(MatMul{.type = kI32}, {n.input(0), n.input(1), MatrixParameter(n, 2, 0, -2),
                                       MatrixParameter(n, 3, 1, -1)});
}

Values ReadConvInteger(NodeReader& n) {
  auto op = n.Mapped<Convolution>("Conv");
  op.type = kI32;
  n.attributes().Take("kernel_shape");
  return n.Emit(std::move(op),
                {n.input(0), n.input(1), kNoValue, n.AlongAxis(2, 0, 1), n.AlongAxis(3, 1, 0)});
}

Values RequantizedOperands(NodeReader& n) {
  Values inputs;
  for (int port = 0; port < n.input_count(); ++port) {
    const bool is_data = port == 0 || port == 3 || port == 8;
    inputs.push_back(is_data ? n.input(port) : n.ScalarIfSingle(port));
  }
  return inputs;
}

Values ReadQLinearMatMul(NodeReader& n) {
  if (IsFloat(n.input_type(0).element) || IsFloat(n.input_type(3).element)) return n.Decline();
  return n.Emit(RequantizedMatMul{}, RequantizedOperands(n));
}

Values ReadQLinearConv(NodeReader& n) {
  n.attributes().Take("kernel_shape");
  n.attributes().Fixed("channels_last", 0);
  return n.Emit(n.MappedOp("QLinearConv"), RequantizedOperands(n));
}

// The codes at `port`, with the scale and zero point that follow them.
ValueId Dequantized(NodeReader& n, int port) {
  return n.Add(Dequantize{},
               {n.input(port), n.ScalarIfSingle(port + 1), n.ScalarIfSingle(port + 2)});
}

// Quantizes with the scale at `port` and the zero point after it, else to the type of `like`.
Values Quantized(NodeReader& n, ValueId value, int port, int like = 0) {
  const ElementType type = n.input_type(n.has(port + 1) ? port + 1 : like).element;
  if (type == kUnknown) return n.Decline();
  return {
      n.Add(Quantize{.type = type}, {value, n.ScalarIfSingle(port), n.ScalarIfSingle(port + 1)})};
}

// QLinearAdd is Add between quantizers, and so on.
Op FloatOp(NodeReader& n) { return n.MappedOp(n.proto().type.substr(sizeof("QLinear") - 1)); }

Values ReadQLinearUnary(NodeReader& n) {
  return Quantized(n, n.EmitOne(FloatOp(n), {Dequantized(n, 0)}), 3);
}

// Unlike AveragePool, it divides by the whole window if it counts padding.
Values ReadQLinearAveragePool(NodeReader& n) {
  n.attributes().Fixed("channels_last", 0);
  auto op = n.Mapped<Pool>("AveragePool");
  const ValueId x = Dequantized(n, 0);
  n.Fail(op.Infer(n.operands({x})).status());
  if (!n.status().ok()) return {};
  const bool counts_overhang =
      op.ceil_mode && op.count_padding && op.window.auto_pad == Window::AutoPad::kExplicit;
  if (counts_overhang && !PadOverhang(op, n.shape(x))) return n.Decline();
  return Quantized(n, n.EmitOne(std::move(op), {x}), 3);
}

Values ReadQLinearBinary(NodeReader& n) {
  return Quantized(n, n.EmitOne(FloatOp(n), {Dequantized(n, 0), Dequantized(n, 3)}), 6);
}

Values ReadQLinearWhere(NodeReader& n) {
  return Quantized(n, n.EmitOne(Where{}, {n.input(0), Dequantized(n, 1), Dequantized(n, 4)}), 7, 1);
}

Values ReadQLinearConcat(NodeReader& n) {
  Values parts;
  for (int port = 2; port < n.input_count(); port += 3) parts.push_back(Dequantized(n, port));
  return Quantized(n, n.EmitOne(FloatOp(n), parts), 0, 2);
}

Values ReadQLinearGlobalAveragePool(NodeReader& n) {
  n.attributes().Fixed("channels_last", 0);
  return Quantized(n, EmitGlobalPool(n, Dequantized(n, 0), "ReduceMean"), 3);
}

Values ReadQLinearReduceMean(NodeReader& n) {
  auto op = n.Mapped<Reduce>("ReduceMean");
  n.attributes().List("axes", op.axes.emplace(), 1);
  if (op.axes->empty()) op.axes.reset();
  return Quantized(n, n.EmitOne(std::move(op), {Dequantized(n, 0)}), 3);
}

Values ReadQLinearSoftmax(NodeReader& n) {
  // Its axis is the last by default, whichever operator set it follows.
  const int64_t opset = n.attributes().IntOr("opset", 13);
  const bool has_axis = n.attributes().Take("axis") != nullptr;
  return Quantized(n, EmitSoftmax(n, Dequantized(n, 0), false, has_axis ? opset : 13), 3);
}

// (a, a_scale, a_zero, b, b_scale, b_zero, [i32 bias], [scale, zero])
Values ReadQGemm(NodeReader& n) {
  const auto gemm = n.Mapped<Gemm>("Gemm");
  const ValueId b_zero = n.AlongAxis(5, 3, gemm.transpose_b ? 0 : 1);
  ValueId sum = n.EmitOne(MatMul{gemm.transpose_a, gemm.transpose_b, kI32},
                          {n.input(0), n.input(3), n.ScalarIfSingle(2), b_zero});
  if (n.has(6)) sum = n.Add(kAdd, {sum, n.input(6)});
  ValueId scale = n.ScalarIfSingle(1);
  if (gemm.alpha != 1) scale = n.Add(kMultiply, {n.Scalar(kF32, gemm.alpha), scale});
  scale = n.Add(kMultiply, {scale, n.AlongAxis(4, 3, 1)});
  const ValueId result = n.Add(Dequantize{}, {sum, scale});
  return n.has(7) ? Quantized(n, result, 7) : Values{result};
}

// (codes, scale, zero) times operand 1, whose scale, zero point and bias are at the given ports.
Values EmitFloatProduct(NodeReader& n, ValueSpan a, int scale_port, int zero_port, int bias_port) {
  const ElementType type = n.element(a[1]);
  if (type != kF32) return n.Decline();
  const ValueId sum = n.EmitOne(MatMul{.type = kI32},
                                {a[0], n.input(1), a[2], MatrixParameter(n, zero_port, 1, -1)});
  const ValueId scale = n.Add(kMultiply, {a[1], n.ScalarIfSingle(scale_port)});
  const ValueId product = n.Add(Dequantize{}, {sum, scale});
  return {n.has(bias_port) ? n.Add(kAdd, {product, n.input(bias_port)}) : product};
}

Values ReadMatMulIntegerToFloat(NodeReader& n) {
  if (n.input_type(2).shape.elements() != 1) return n.Decline();
  return EmitFloatProduct(n, {n.input(0), n.ScalarIfSingle(2), n.ScalarIfSingle(4)}, 3, 5, 6);
}

Values ReadDynamicQuantizeMatMul(NodeReader& n) {
  const Values a = n.AddMulti(DynamicQuantize{}, {n.input(0)});
  return EmitFloatProduct(n, a, 2, 3, 4);
}

}  // namespace

ReadFunctions QuantizedReaders() {
  return {
      {"ConvInteger", ReadConvInteger},     {"DequantizeLinear", ReadDequantize},
      {"MatMulInteger", ReadMatMulInteger}, {"QLinearConv", ReadQLinearConv},
      {"QLinearMatMul", ReadQLinearMatMul}, {"QuantizeLinear", ReadQuantize},
  };
}

ReadFunctions QuarkReaders() {
  return {{"ExtendedDequantizeLinear", ReadExtendedDequantize},
          {"ExtendedQuantizeLinear", ReadExtendedQuantize}};
}

ReadFunctions MicrosoftReaders() {
  return {
      {"DequantizeLinear", ReadDequantize},
      {"DynamicQuantizeMatMul", ReadDynamicQuantizeMatMul},
      {"MatMulIntegerToFloat", ReadMatMulIntegerToFloat},
      {"QGemm", ReadQGemm},
      {"QLinearAdd", ReadQLinearBinary},
      {"QLinearAveragePool", ReadQLinearAveragePool},
      {"QLinearConcat", ReadQLinearConcat},
      {"QLinearConv", ReadQLinearConv},
      {"QLinearGlobalAveragePool", ReadQLinearGlobalAveragePool},
      {"QLinearLeakyRelu", ReadQLinearUnary},
      {"QLinearMul", ReadQLinearBinary},
      {"QLinearReduceMean", ReadQLinearReduceMean},
      {"QLinearSigmoid", ReadQLinearUnary},
      {"QLinearSoftmax", ReadQLinearSoftmax},
      {"QLinearWhere", ReadQLinearWhere},
      {"QuantizeLinear", ReadQuantize},
  };
}

}  // namespace lowbit::onnx
