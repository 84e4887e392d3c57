#include "lowbit/ir/ops/contraction.h"

#include <algorithm>

#include "lowbit/ir/op_registry.h"
#include "lowbit/ir/ops/decomposition.h"
#include "lowbit/ir/ops/inference.h"
#include "lowbit/ir/ops/narrow_sums.h"
#include "lowbit/ir/ops/quantization.h"
#include "lowbit/ir/ops/reshaping.h"

namespace lowbit {
namespace {

// The operands of the requantized ops.
enum RequantizedPort : uint8_t { kA, kAScale, kAZero, kB, kBScale, kBZero, kScale, kZero, kBias };

absl::StatusOr<ElementType> SumType(const Operands& in, ElementType declared) {
  for (int port = 0; port < in.size(); ++port) {
    LOWBIT_RETURN_IF_ERROR(ExpectElements(in, port, kNumbers));
  }
  if (declared == ElementType::kUnknown) return CommonElement(in, {0, 1});
  LOWBIT_RETURN_IF_ERROR(ExpectType(declared, kNumbers));
  return declared;
}

// Checks a zero point, which may vary only along the axes of its operand that `may_vary` accepts.
absl::Status CheckZero(const Operands& in, int port, const Shape& operand,
                       absl::FunctionRef<bool(int)> may_vary) {
  if (!in.has(port)) return absl::OkStatus();
  Shape shape = operand;
  for (int axis = 0; axis < shape.rank(); ++axis) {
    if (!may_vary(axis)) shape[axis] = 1;
  }
  return ExpectFits(in, port, shape);
}

int SummedAxis(const Shape& shape, bool last) { return std::max(shape.rank() - (last ? 1 : 2), 0); }

absl::StatusOr<Shape> ProductShape(const MatMul& op, const Shape& a, const Shape& b) {
  if (a == Shape() || b == Shape()) return Invalid("cannot multiply a scalar");
  if (!a.ranked() || !b.ranked()) return Shape::Unranked();
  const Dim& a_terms = a[SummedAxis(a, !op.transpose_a)];
  const Dim& b_terms = b[SummedAxis(b, op.transpose_b)];
  if (a_terms.known() && b_terms.known() && a_terms != b_terms) {
    return Invalid("cannot multiply ", ToString(a), " by ", ToString(b), ": the summed extents ",
                   a_terms.value(), " and ", b_terms.value(), " differ");
  }
  LOWBIT_ASSIGN_OR_RETURN(Shape shape,
                          BroadcastShapes(Shape(Subrange(a, 0, SummedAxis(a, false))),
                                          Shape(Subrange(b, 0, SummedAxis(b, false)))));
  if (a.rank() > 1) shape.push_back(a[SummedAxis(a, op.transpose_a)]);
  if (b.rank() > 1) shape.push_back(b[SummedAxis(b, !op.transpose_b)]);
  return shape;
}

// Whether a contraction has zero points, or operands of another type than its sum.
bool Widens(const Builder& builder, ValueSpan inputs, size_t first_zero, ElementType type) {
  return Optional(inputs, first_zero) != kNoValue || Optional(inputs, first_zero + 1) != kNoValue ||
         (type != ElementType::kUnknown &&
          (builder.element(inputs[0]) != type || builder.element(inputs[1]) != type));
}

// The two factors, in `type` and less their zero points.
Values Centered(Builder& builder, ValueSpan inputs, size_t first_zero, ElementType type) {
  if (type == ElementType::kUnknown) type = builder.element(inputs[0]);
  Values factors;
  for (const size_t port : {0, 1}) {
    const ValueId factor = builder.ConvertTo(inputs[port], type);
    const ValueId zero = Optional(inputs, first_zero + port);
    factors.push_back(zero == kNoValue
                          ? factor
                          : builder.Add(kSubtract, {factor, builder.ConvertTo(zero, type)}));
  }
  return factors;
}

std::optional<WindowAxis> Spread(const Convolution& op, int index, WindowAxis axis) {
  const int64_t overhang =
      axis.span() - axis.stride + (op.output_padding.empty() ? 0 : op.output_padding[index]);
  const Dim strided = Product({axis.input, axis.stride});
  if (op.output_extents.empty() && op.window.auto_pad == Window::AutoPad::kExplicit) {
    axis.output = Sum(strided, overhang - axis.pad_begin - axis.pad_end);
    return axis;
  }
  // Automatic padding never adds positions that no tap reaches.
  int64_t total = std::max<int64_t>(overhang, 0);
  axis.output = Sum(strided, overhang - total);
  if (!op.output_extents.empty()) {
    if (!strided.known()) return std::nullopt;
    axis.output = op.output_extents[index];
    total = overhang + strided.value() - axis.output.value();
  }
  // An output that is longer than what the taps reach grows at its end.
  const int64_t cut = std::max<int64_t>(total, 0);
  axis.pad_begin = op.window.auto_pad == Window::AutoPad::kSameUpper ? cut / 2 : cut - cut / 2;
  axis.pad_end = total - axis.pad_begin;
  return axis;
}

std::optional<WindowAxis> AxisGeometry(const Convolution& op, int index, const Shape& x,
                                       const Shape& weights) {
  const Dim& kernel = weights[index + 2];
  if (!kernel.known()) return std::nullopt;
  WindowAxis axis = DeclaredWindow(op.window, index, kernel.value(), x[index + 2]);
  return op.transposed ? Spread(op, index, std::move(axis))
                       : Slide(std::move(axis), op.window.auto_pad, false);
}

absl::Status CheckAttributes(const Convolution& op, const Shape& weights) {
  const int spatial = weights.rank() - 2;
  LOWBIT_RETURN_IF_ERROR(CheckWindow(op.window, spatial, op.transposed));
  const int extra = op.transposed ? spatial : 0;
  LOWBIT_RETURN_IF_ERROR(CheckPerAxis("output_padding", op.output_padding, extra, 0));
  LOWBIT_RETURN_IF_ERROR(CheckPerAxis("output_extents", op.output_extents, extra, 0));
  for (int axis = 2; axis < weights.rank(); ++axis) {
    if (!weights[axis].known()) continue;
    LOWBIT_RETURN_IF_ERROR(CheckPerAxis("the kernel", {weights[axis].value()}, 1, 1));
  }
  return absl::OkStatus();
}

absl::StatusOr<Shape> ConvolvedShape(const Convolution& op, const Shape& x, const Shape& weights) {
  LOWBIT_RETURN_IF_ERROR(CheckPerAxis("groups", {op.groups}, 1, 1));
  if (!x.ranked() && !weights.ranked()) return Shape::Unranked();
  if (!x.ranked() || !weights.ranked()) {
    return ConvolvedShape(op, WithRank(x, weights.rank()), WithRank(weights, x.rank()));
  }
  const auto mismatch = [&](absl::string_view cause) {
    return Invalid("weights ", ToString(weights), " in ", op.groups, " groups do not fit data ",
                   ToString(x), ": ", cause);
  };
  if (x.rank() < 3 || x.rank() != weights.rank()) return mismatch("expected one rank, 3 or more");
  LOWBIT_RETURN_IF_ERROR(CheckAttributes(op, weights));
  const Dim grouped = Product({weights[1], op.groups});
  if (!Merge(x[1], op.transposed ? weights[0] : grouped).ok() ||
      !Quotient(weights[0], op.groups).ok()) {
    return mismatch("the channels differ");
  }
  Shape shape = {x[0], op.transposed ? grouped : weights[0]};
  for (int index = 0; index < x.rank() - 2; ++index) {
    LOWBIT_ASSIGN_OR_RETURN(Dim extent, OutputOf(AxisGeometry(op, index, x, weights)));
    shape.push_back(std::move(extent));
  }
  return shape;
}

absl::Status CheckPerChannel(const Operands& in, int port, const Shape& result) {
  if (!in.has(port)) return absl::OkStatus();
  Shape channels = {result.ranked() ? result[1] : Dim()};
  return MergeShape(in, port, channels);
}

absl::Status CheckRequantized(const Operands& in) {
  for (const int port : {kA, kB, kZero}) LOWBIT_RETURN_IF_ERROR(ExpectElements(in, port, kNumbers));
  for (const int port : {kAScale, kBScale, kScale}) {
    LOWBIT_RETURN_IF_ERROR(ExpectElements(in, port, kFloats));
  }
  LOWBIT_RETURN_IF_ERROR(CommonElement(in, {kA, kAZero}).status());
  LOWBIT_RETURN_IF_ERROR(CommonElement(in, {kB, kBZero}).status());
  LOWBIT_RETURN_IF_ERROR(ExpectScalar(in, kScale));
  return ExpectScalar(in, kZero);
}

// A scale or zero point of ONNX, where a list runs along the axis before `trailing` others.
ValueId Aligned(Builder& builder, ValueId value, int trailing) {
  const Shape shape = builder.shape(value);
  if (shape.elements() == 1) return AsScalar(builder, value);
  return shape.rank() == 1 ? AlongAxis(builder, value, trailing) : value;
}

absl::StatusOr<Values> Requantize(Builder& builder, ValueSpan inputs, ValueId sum, ValueId a_scale,
                                  ValueId b_scale) {
  const Arithmetic f(builder, ElementType::kF32);
  a_scale = f.Widen(a_scale);
  const ValueId scale = builder.Add(kMultiply, {a_scale, f.Widen(b_scale)});
  const ValueId real = builder.Add(Dequantize{}, {sum, scale});
  return Finish(builder, builder.Add(Quantize{.type = builder.element(inputs[kZero])},
                                     {real, AsScalar(builder, inputs[kScale]),
                                      AsScalar(builder, inputs[kZero])}));
}

}  // namespace

FieldList MatMul::Fields() {
  return {{"transpose_a", &transpose_a}, {"transpose_b", &transpose_b}, {"type", &type}};
}

absl::StatusOr<TensorType> MatMul::Infer(const Operands& in) const {
  LOWBIT_RETURN_IF_ERROR(in.Expect(2, 2));
  LOWBIT_ASSIGN_OR_RETURN(const ElementType element, SumType(in, type));
  LOWBIT_ASSIGN_OR_RETURN(Shape shape, ProductShape(*this, in.shape(0), in.shape(1)));
  for (const int port : {0, 1}) {
    const int summed = SummedAxis(in.shape(port), port == 0 ? !transpose_a : transpose_b);
    LOWBIT_RETURN_IF_ERROR(CheckZero(in, kFirstZeroPort + port, in.shape(port),
                                     [&](int axis) { return axis != summed; }));
  }
  return TensorType{element, std::move(shape)};
}

absl::StatusOr<Values> MatMul::Decompose(Builder& builder, ValueSpan inputs) const {
  if (Widens(builder, inputs, kFirstZeroPort, type)) {
    const Values factors = Centered(builder, inputs, kFirstZeroPort, type);
    return Finish(builder, builder.Add(MatMul{transpose_a, transpose_b}, factors));
  }
  if ((!transpose_a && !transpose_b) || (transpose_a && !builder.shape(inputs[0]).ranked()) ||
      (transpose_b && !builder.shape(inputs[1]).ranked())) {
    return Unsupported("matmul has no simpler form");
  }
  const ValueId a = transpose_a ? SwapLastAxes(builder, inputs[0]) : inputs[0];
  const ValueId b = transpose_b ? SwapLastAxes(builder, inputs[1]) : inputs[1];
  return Finish(builder, builder.Add(MatMul{}, {a, b}));
}

std::optional<WindowAxes> Convolution::Geometry(const Shape& x, const Shape& weights) const {
  if (!weights.ranked()) return std::nullopt;
  const Shape data = WithRank(x, weights.rank());
  WindowAxes axes;
  for (int index = 0; index < weights.rank() - 2; ++index) {
    std::optional<WindowAxis> axis = AxisGeometry(*this, index, data, weights);
    if (!axis) return std::nullopt;
    axes.push_back(*std::move(axis));
  }
  return axes;
}

FieldList Convolution::Fields() {
  FieldList fields = window.Fields();
  fields.insert(fields.end(), {{"groups", &groups},
                               {"output_padding", &output_padding},
                               {"output_extents", &output_extents},
                               {"type", &type}});
  return fields;
}

absl::StatusOr<TensorType> Convolution::Infer(const Operands& in) const {
  LOWBIT_RETURN_IF_ERROR(in.Expect(2, 3));
  LOWBIT_ASSIGN_OR_RETURN(const ElementType element, SumType(in, type));
  LOWBIT_ASSIGN_OR_RETURN(Shape shape, ConvolvedShape(*this, in.shape(0), in.shape(1)));
  LOWBIT_RETURN_IF_ERROR(CheckPerChannel(in, kBiasPort, shape));
  if (in.has(kBiasPort) && !Merge(TensorType{element}, in.type(kBiasPort)).ok()) {
    return Invalid("the bias is ", ToString(in.type(kBiasPort)), "; expected ", ToString(element));
  }
  LOWBIT_RETURN_IF_ERROR(
      CheckZero(in, kFirstZeroPort, in.shape(0), [](int axis) { return axis == 1; }));
  LOWBIT_RETURN_IF_ERROR(CheckZero(in, kFirstZeroPort + 1, in.shape(1),
                                   [&](int axis) { return axis <= (transposed ? 1 : 0); }));
  return TensorType{element, std::move(shape)};
}

absl::StatusOr<Values> Convolution::Decompose(Builder& builder, ValueSpan inputs) const {
  const ValueId bias = Optional(inputs, kBiasPort);
  const int rank = std::max(builder.shape(inputs[0]).rank(), builder.shape(inputs[1]).rank());
  if (rank == 0 || (bias == kNoValue && !Widens(builder, inputs, kFirstZeroPort, type))) {
    return Unsupported(name(), " has no simpler form");
  }
  Convolution plain = *this;
  plain.type = ElementType::kUnknown;
  const ValueId sum = builder.Add(plain, Centered(builder, inputs, kFirstZeroPort, type));
  if (bias == kNoValue) return Finish(builder, sum);
  return Finish(builder, builder.Add(kAdd, {sum, AlongAxis(builder, bias, rank - 2)}));
}

FieldList Gemm::Fields() {
  return {{"transpose_a", &transpose_a},
          {"transpose_b", &transpose_b},
          {"alpha", &alpha},
          {"beta", &beta}};
}

absl::StatusOr<TensorType> Gemm::Infer(const Operands& in) const {
  LOWBIT_RETURN_IF_ERROR(in.Expect(2, 1));
  LOWBIT_RETURN_IF_ERROR(ExpectElements(in, 0, kNumbers));
  LOWBIT_ASSIGN_OR_RETURN(const ElementType element, CommonElement(in, {0, 1, 2}));
  Shape a = Shape::OfRank(2);
  Shape b = a;
  LOWBIT_RETURN_IF_ERROR(MergeShape(in, 0, a));
  LOWBIT_RETURN_IF_ERROR(MergeShape(in, 1, b));
  LOWBIT_ASSIGN_OR_RETURN(Shape shape, ProductShape({transpose_a, transpose_b}, a, b));
  LOWBIT_RETURN_IF_ERROR(ExpectFits(in, 2, shape));
  return TensorType{element, std::move(shape)};
}

absl::StatusOr<Values> Gemm::Decompose(Builder& builder, ValueSpan inputs) const {
  const ElementType type = builder.element(inputs[0]);
  if (!IsFloat(type) && (RoundTo(type, alpha) != alpha || RoundTo(type, beta) != beta) &&
      (alpha != 1 || beta != 1)) {
    return Unsupported("gemm cannot scale ", ToString(type), " by ", alpha, " and ", beta);
  }
  const auto times = [&](ValueId x, double factor) {
    return factor == 1 ? x : builder.Add(kMultiply, {x, builder.Scalar(type, factor)});
  };
  const ValueId product =
      times(builder.Add(MatMul{transpose_a, transpose_b}, {inputs[0], inputs[1]}), alpha);
  if (Optional(inputs, 2) == kNoValue || beta == 0) return Finish(builder, product);
  return Finish(builder, builder.Add(kAdd, {product, times(inputs[2], beta)}));
}

absl::StatusOr<TensorType> RequantizedMatMul::Infer(const Operands& in) const {
  LOWBIT_RETURN_IF_ERROR(in.Expect(8));
  LOWBIT_RETURN_IF_ERROR(CheckRequantized(in));
  LOWBIT_ASSIGN_OR_RETURN(Shape shape, ProductShape({}, in.shape(kA), in.shape(kB)));
  for (const int port : {kAScale, kAZero, kBScale, kBZero}) {
    Shape varying = in.shape(port < kB ? kA : kB);
    if (varying.ranked()) varying[SummedAxis(varying, port < kB)] = 1;
    if (port < kB && in.shape(port).rank() == 1 && varying.rank() > 1) {
      varying = {varying[varying.rank() - 2]};
    }
    LOWBIT_RETURN_IF_ERROR(ExpectFits(in, port, varying));
  }
  return TensorType{in.element(kZero), std::move(shape)};
}

absl::StatusOr<Values> RequantizedMatMul::Decompose(Builder& builder, ValueSpan inputs) const {
  const bool whole =
      IsInteger(builder.element(inputs[kA])) && IsInteger(builder.element(inputs[kB]));
  const ValueId sum = builder.Add(MatMul{.type = whole ? ElementType::kI32 : ElementType::kF32},
                                  {inputs[kA], inputs[kB], Aligned(builder, inputs[kAZero], 1),
                                   Aligned(builder, inputs[kBZero], 0)});
  const ValueId a_scale = Aligned(builder, inputs[kAScale], 1);
  return Requantize(builder, inputs, sum, a_scale, Aligned(builder, inputs[kBScale], 0));
}

FieldList RequantizedConvolution::Fields() {
  FieldList fields = window.Fields();
  fields.push_back({"groups", &groups});
  return fields;
}

absl::StatusOr<TensorType> RequantizedConvolution::Infer(const Operands& in) const {
  LOWBIT_RETURN_IF_ERROR(in.Expect(8, 1));
  LOWBIT_RETURN_IF_ERROR(CheckRequantized(in));
  LOWBIT_ASSIGN_OR_RETURN(Shape shape, ConvolvedShape({.window = window, .groups = groups},
                                                      in.shape(kA), in.shape(kB)));
  for (const int port : {kAScale, kAZero}) LOWBIT_RETURN_IF_ERROR(ExpectScalar(in, port));
  for (const int port : {kBScale, kBZero}) {
    if (!ExpectScalar(in, port).ok()) LOWBIT_RETURN_IF_ERROR(CheckPerChannel(in, port, shape));
  }
  LOWBIT_RETURN_IF_ERROR(ExpectElements(
      in, kBias, {[](ElementType type) { return type == ElementType::kI32; }, "i32"}));
  LOWBIT_RETURN_IF_ERROR(CheckPerChannel(in, kBias, shape));
  return TensorType{in.element(kZero), std::move(shape)};
}

absl::StatusOr<Values> RequantizedConvolution::Decompose(Builder& builder, ValueSpan inputs) const {
  const int rank = std::max(builder.shape(inputs[kA]).rank(), builder.shape(inputs[kB]).rank());
  if (rank == 0) return Unsupported("the rank of a requantized convolution is not known");
  const ValueId sum =
      builder.Add(Convolution{.window = window, .groups = groups, .type = ElementType::kI32},
                  {inputs[kA], inputs[kB], Optional(inputs, kBias),
                   AsScalar(builder, inputs[kAZero]), Aligned(builder, inputs[kBZero], rank - 1)});
  const ValueId a_scale = AsScalar(builder, inputs[kAScale]);
  return Requantize(builder, inputs, sum, a_scale, Aligned(builder, inputs[kBScale], rank - 2));
}

bool IsContraction(const Op& op) {
  return op.As<MatMul>() != nullptr || op.As<Convolution>() != nullptr ||
         op.As<Gemm>() != nullptr || op.As<RequantizedMatMul>() != nullptr ||
         op.As<RequantizedConvolution>() != nullptr || AccumulatorOf(op) != nullptr;
}

void AddContractionOps(OpRegistry& registry) {
  registry.AddAll({MatMul{}, Gemm{}, RequantizedMatMul{}, RequantizedConvolution{}, Convolution{},
                   Convolution{.transposed = true}});
}

}  // namespace lowbit
