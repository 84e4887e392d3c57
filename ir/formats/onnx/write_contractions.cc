// Matrix products and convolutions, each in a form for which ONNX Runtime has a kernel.
#include "absl/algorithm/container.h"
#include "lowbit/ir/formats/onnx/node_writer.h"
#include "lowbit/ir/ops/contraction.h"
#include "lowbit/ir/ops/decomposition.h"
#include "lowbit/ir/ops/elementwise.h"
#include "lowbit/ir/ops/expansion.h"
#include "lowbit/ir/ops/indexing.h"
#include "lowbit/ir/ops/reshaping.h"
#include "lowbit/ir/ops/slicing.h"

namespace lowbit::onnx {
namespace {

using enum ElementType;

constexpr int kIntegerOpsSince = 10;

bool IsUniform(const NodeWriter& w, ValueId value) {
  if (value == kNoValue || w.TypeOf(value).shape.elements() == 1) return true;
  const std::optional<Ints> values = w.Integers(value);
  return values && !values->empty() &&
         absl::c_count(*values, values->front()) == std::ssize(*values);
}

// An operand of MatMulInteger or ConvInteger.
struct ByteOperand {
  ValueId codes;
  ValueId zero;  // A scalar if it is the same everywhere.
  bool per_tensor;
};

std::optional<ByteOperand> MatchBytes(NodeWriter& w, int port, int zero_port) {
  const ValueId codes = w.input(port);
  ValueId zero = w.input(zero_port);
  const ElementType type = w.element(codes);
  if (type != kUnknown && (!IsInteger(type) || BitWidth(type) > 8)) return std::nullopt;
  const bool per_tensor = IsUniform(w, zero);
  if (per_tensor && w.TypeOf(zero).rank() > 0) {
    const Tensor* tensor = w.constant(zero);
    zero = tensor != nullptr ? w.Scalar(tensor->element(), tensor->Real(0)) : w.WithRank(zero, 0);
  }
  if (type == kUnknown) return ByteOperand{codes, zero, per_tensor};
  const ElementType bytes = IsSigned(type) ? kI8 : kU8;
  const ValueId exact = w.Exactly(zero, bytes);
  if (zero != kNoValue && exact == kNoValue) return std::nullopt;
  return ByteOperand{w.ConvertTo(codes, bytes), exact, per_tensor};
}

// Whether there is nothing to convert or subtract.
bool IsPlain(const NodeWriter& w, int first_zero_port) {
  const auto agrees = [&](int port) {
    return w.element(w.input(port)) == w.result().element || w.element(w.input(port)) == kUnknown;
  };
  return std::ssize(w.inputs()) <= first_zero_port && agrees(0) && agrees(1);
}

Values WriteTransposedMatMul(NodeWriter& w, const MatMul& op) {
  Values inputs = w.inputs();
  for (const int port : {0, 1}) {
    if (!(port == 0 ? op.transpose_a : op.transpose_b)) continue;
    if (!w.TypeOf(inputs[port]).shape.ranked())
      return w.Refuse("a transposed operand has no known rank");
    inputs[port] = SwapLastAxes(w, inputs[port]);
    const int zero_port = MatMul::kFirstZeroPort + port;
    const ValueId zero = w.input(zero_port);
    const Dims dims = w.TypeOf(zero).shape.dims();
    if (dims.size() > 2) inputs[zero_port] = SwapLastAxes(w, zero);
    // Such a zero point varies along one axis at most, so reshaping transposes it.
    if (dims.size() == 1 || dims.size() == 2) {
      inputs[zero_port] = w.Add(Reshape{dims.back() == Dim(1) ? Ints{1, -1} : Ints{-1, 1}}, {zero});
    }
  }
  return {w.Add(MatMul{.type = op.type}, inputs)};
}

Values WriteMatMul(NodeWriter& w) {
  const auto& op = w.op<MatMul>();
  if (op.transpose_a || op.transpose_b) return WriteTransposedMatMul(w, op);
  if (op.type == kI32) {
    const std::optional<ByteOperand> a = MatchBytes(w, 0, MatMul::kFirstZeroPort);
    std::optional<ByteOperand> b = MatchBytes(w, 1, MatMul::kFirstZeroPort + 1);
    if (a && b && a->per_tensor) {
      // The zero points of a batch of matrices have its rank and its batch extents.
      const Shape& weights = w.TypeOf(b->codes).shape;
      if (!b->per_tensor && weights.rank() == 2) b->zero = w.WithRank(b->zero, 1);
      if (!b->per_tensor && weights.rank() > 2) {
        const ValueId batch = w.Add(ShapeOf{0, -2}, {b->codes});
        b->zero = w.Add(Broadcast{}, {b->zero, w.Add(Concat{}, {batch, w.List({1, 1})})});
      }
      w.attributes().Require(kIntegerOpsSince);
      return w.Emit("MatMulInteger", {a->codes, b->codes, a->zero, b->zero});
    }
  }
  return IsPlain(w, MatMul::kFirstZeroPort) ? w.Mapped(w.inputs()) : w.Decomposed();
}

Values WriteGemm(NodeWriter& w) {
  if (w.input(2) == kNoValue) w.attributes().Require(11);
  return w.Mapped(w.inputs());
}

// The attribute is optional, but many tools need it.
void PutKernelShape(NodeWriter& w, ValueId weights) {
  const std::optional<Ints> extents = w.TypeOf(weights).shape.extents();
  if (extents) w.attributes().Put({"kernel_shape", Ints(extents->begin() + 2, extents->end())});
}

// The extent of the result along spatial axis `index`, as an i64 scalar.
ValueId OutputExtent(NodeWriter& w, const WindowAxis& axis, int64_t index) {
  if (axis.output.known()) return w.Integer(axis.output.value());
  const auto& op = w.op<Convolution>();
  const ValueId extent = w.Extent(w.input(0), 2 + index);
  const ValueId stride = w.Integer(axis.stride);
  const int64_t overhang = axis.span() - axis.stride - axis.pad_begin - axis.pad_end;
  if (!op.transposed)
    return w.Add(kDivide, {w.Add(kSubtract, {extent, w.Integer(overhang)}), stride});
  const int64_t extra = op.output_padding.empty() ? 0 : op.output_padding[index];
  return w.Add(kAdd, {w.Add(kMultiply, {extent, stride}), w.Integer(overhang + extra)});
}

// A window along one axis, with what may be known only at run time as i64 scalars.
struct Sweep {
  WindowAxis axis;
  ValueId outputs;
  ValueId pad_begin;
};

// Automatic padding of an unknown extent.
Sweep SameSweep(NodeWriter& w, int64_t kernel, int index) {
  const Window& window = w.op<Convolution>().window;
  const WindowAxis axis = {kernel, window.stride(index), window.dilation(index)};
  const ValueId extent = w.Extent(w.input(0), 2 + index);
  const ValueId stride = w.Integer(axis.stride);
  const ValueId outputs =
      w.Add(kDivide, {w.Add(kAdd, {extent, w.Integer(axis.stride - 1)}), stride});
  // One more gives the odd element to the beginning.
  const int64_t odd = window.auto_pad == Window::AutoPad::kSameLower ? 1 : 0;
  const ValueId reach = w.Add(
      kAdd, {w.Add(kMultiply, {outputs, stride}), w.Integer(axis.span() - axis.stride + odd)});
  const ValueId total =
      w.Add(Binary{Binary::Kind::kMaximum}, {w.Add(kSubtract, {reach, extent}), w.Integer(0)});
  return {axis, outputs, w.Add(kDivide, {total, w.Integer(2)})};
}

// For each tap and output position, the position that it reads, or -1 if it reads padding.
ValueId TapPositions(NodeWriter& w, const Sweep& sweep, int64_t index) {
  const auto& [axis, outputs, pad_begin] = sweep;
  using B = Binary::Kind;
  const ValueId none = w.Integer(-1);
  const ValueId stride = w.Integer(axis.stride);
  const ValueId taps =
      w.Add(Range{}, {w.Integer(0), w.Integer(axis.span()), w.Integer(axis.dilation)});
  const ValueId shifts = w.Add(Unsqueeze{{1}}, {w.Add(kSubtract, {taps, pad_begin})});
  ValueId positions = w.Add(Range{}, {w.Integer(0), outputs, w.Integer(1)});
  if (w.op<Convolution>().transposed) {
    const ValueId spread = w.Add(kSubtract, {positions, shifts});
    const ValueId hit =
        w.Add(Binary{B::kEqual}, {w.Add(Binary{B::kModulo}, {spread, stride}), w.Integer(0)});
    positions = w.Add(Where{}, {hit, w.Add(kDivide, {spread, stride}), none});
  } else {
    positions = w.Add(kAdd, {w.Add(kMultiply, {positions, stride}), shifts});
  }
  const ValueId below_end = w.Add(Binary{B::kLess}, {positions, w.Extent(w.input(0), 2 + index)});
  const ValueId inside =
      w.Add(Binary{B::kAnd}, {w.Add(Binary{B::kLess}, {none, positions}), below_end});
  return w.Add(Where{}, {inside, positions, none});
}

// ONNX convolves no wide integers, so gather each window and multiply matrices.
Values WriteAsMatMul(NodeWriter& w) {
  const auto& op = w.op<Convolution>();
  const std::optional<Ints> kernel = w.TypeOf(w.input(1)).shape.extents();
  const auto axes = op.Geometry(w.TypeOf(w.input(0)).shape, w.TypeOf(w.input(1)).shape);
  if (!kernel || (!axes && op.transposed))
    return w.Refuse("in these integer types it needs a known kernel and padding");
  const int64_t count = std::ssize(*kernel) - 2;
  // Position -1 of each axis then holds a 0.
  Ints pads(2 * (count + 2));
  std::fill(pads.end() - count, pads.end(), 1);
  ValueId windows = w.Add(Pad{}, {w.input(0), w.List(pads)});
  Ints order(2 * count + 2);
  order[1] = 1;
  Values result = {w.List({0, -1})};
  for (int i = 0; i < count; ++i) {
    const Sweep sweep =
        axes ? Sweep{(*axes)[i], OutputExtent(w, (*axes)[i], i), w.Integer((*axes)[i].pad_begin)}
             : SameSweep(w, (*kernel)[2 + i], i);
    windows = w.Add(Gather{2 + 2 * i}, {windows, TapPositions(w, sweep, i)});
    order[2 + i] = 2 + 2 * i;
    order[2 + count + i] = 3 + 2 * i;
    result.push_back(w.WithRank(sweep.outputs, 1));
  }
  const int64_t rows = (*kernel)[0] / op.groups;
  const int64_t taps = ElementCount(absl::MakeSpan(*kernel).subspan(2));
  const int64_t depth = taps * (op.transposed ? rows : (*kernel)[1]);
  windows = w.Add(Reshape{{0, op.groups, depth, -1}}, {w.Add(Transpose{order}, {windows})});

  ValueId weights = w.Add(Reshape{{op.groups, rows, (*kernel)[1], taps}}, {w.input(1)});
  if (op.transposed) weights = w.Add(Transpose{{0, 2, 1, 3}}, {weights});
  const ValueId sums = w.Add(MatMul{}, {w.Add(Reshape{{0, 0, depth}}, {weights}), windows});
  return {w.Add(Reshape{}, {sums, w.Add(Concat{}, result)})};
}

// ONNX Runtime refuses automatic padding together with dilation.
Convolution WithExplicitPads(const NodeWriter& w) {
  Convolution op = w.op<Convolution>();
  if (op.transposed || absl::c_all_of(op.window.dilations, [](int64_t d) { return d == 1; }))
    return op;
  const auto axes = op.Geometry(w.TypeOf(w.input(0)).shape, w.TypeOf(w.input(1)).shape);
  if (!axes) return op;
  op.window = {.strides = op.window.strides, .dilations = op.window.dilations};
  for (const WindowAxis& axis : *axes) {
    op.window.pads_begin.push_back(axis.pad_begin);
    op.window.pads_end.push_back(axis.pad_end);
  }
  return op;
}

ValueId AddBias(NodeWriter& w, ValueId sum) {
  const ValueId bias = w.input(Convolution::kBiasPort);
  if (bias == kNoValue) return sum;
  const int rank = w.result().rank();
  if (rank < 3) w.Refuse("its rank is unknown");
  return w.Add(kAdd, {sum, AlongAxis(w, bias, std::max(rank - 2, 0))});
}

// ONNX Runtime takes no zero point per output channel, so it multiplies the sums of the windows.
ValueId SubtractWeightZeros(NodeWriter& w, const ByteOperand& x, const ByteOperand& weights) {
  const auto& op = w.op<Convolution>();
  const ValueId ones = w.Add(Broadcast{}, {w.Scalar(kU8, 1), w.Add(ShapeOf{}, {weights.codes})});
  const ValueId windows = w.Add(op, {x.codes, ones, kNoValue, x.zero});
  const ValueId zeros =
      AlongAxis(w, w.ConvertTo(w.WithRank(weights.zero, 1), kI32), w.result().rank() - 2);
  const ValueId excess = w.Add(kMultiply, {windows, zeros});
  return w.Add(kSubtract, {w.Add(op, {x.codes, weights.codes, kNoValue, x.zero}), excess});
}

Values WriteConvolution(NodeWriter& w) {
  const auto& op = w.op<Convolution>();
  if (op.type == kI32 && !op.transposed) {
    const std::optional<ByteOperand> x = MatchBytes(w, 0, Convolution::kFirstZeroPort);
    const std::optional<ByteOperand> weights = MatchBytes(w, 1, Convolution::kFirstZeroPort + 1);
    if (x && weights && x->per_tensor && weights->per_tensor) {
      FindMapping(w.op())->write(WithExplicitPads(w), w.attributes());
      PutKernelShape(w, weights->codes);
      w.attributes().Require(kIntegerOpsSince);
      return {
          AddBias(w, w.Emit("ConvInteger", {x->codes, weights->codes, x->zero, weights->zero})[0])};
    }
    if (x && weights && x->per_tensor && w.result().shape.ranked())
      return {AddBias(w, SubtractWeightZeros(w, *x, *weights))};
  }
  if (!IsPlain(w, Convolution::kFirstZeroPort)) return w.Decomposed();
  if (IsInteger(w.result().element)) {
    const Values sum = WriteAsMatMul(w);
    return sum.empty() ? sum : Values{AddBias(w, sum[0])};
  }
  PutKernelShape(w, w.input(1));
  return w.Mapped(WithExplicitPads(w), w.inputs());
}

// (a, a_scale, a_zero, b, b_scale, b_zero, scale, zero)
Values WriteRequantized(NodeWriter& w) {
  const bool is_convolution = w.op().As<RequantizedConvolution>() != nullptr;
  const ElementType a = w.element(w.input(2));
  const ElementType b = w.element(w.input(5));
  const bool types_run =
      BitWidth(a) == 8 && BitWidth(b) == 8 && (a == kU8 || b == kI8) && w.element(w.input(7)) == a;
  const bool per_tensor = absl::c_all_of(std::array{1, 2, 6, 7}, [&](int port) {
    return w.TypeOf(w.input(port)).shape.elements().value_or(1) == 1;
  });
  const bool unequal_zeros = w.constant(w.input(5)) != nullptr && !IsUniform(w, w.input(5));
  if (!types_run || !per_tensor || (is_convolution && unequal_zeros)) return w.Decomposed();
  Values inputs = w.inputs();
  for (const int port : {1, 4, 6}) {
    if (IsFloat(w.element(inputs[port]))) inputs[port] = w.ConvertTo(inputs[port], kF32);
  }
  if (is_convolution) PutKernelShape(w, inputs[3]);
  return w.Mapped(std::move(inputs));
}

}  // namespace

WriteFunctions ContractionWriters() {
  return {{&kOpClass<Convolution>, WriteConvolution},
          {&kOpClass<Gemm>, WriteGemm},
          {&kOpClass<MatMul>, WriteMatMul},
          {&kOpClass<RequantizedConvolution>, WriteRequantized},
          {&kOpClass<RequantizedMatMul>, WriteRequantized}};
}

}  // namespace lowbit::onnx
