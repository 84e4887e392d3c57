// Integer layers, in the one form that OpenVINO runs on integer kernels: u8 data and i8 weights,
// each converted to f32 and multiplied by a scale. Its own passes then take the scales out again.
#include <cmath>

#include "absl/algorithm/container.h"
#include "lowbit/ir/formats/openvino/layer_builder.h"
#include "lowbit/ir/ops/contraction.h"
#include "lowbit/ir/ops/expansion.h"
#include "lowbit/ir/ops/inference.h"
#include "lowbit/ir/ops/pairs.h"
#include "lowbit/ir/ops/quantization.h"
#include "lowbit/ir/ops/reshaping.h"

namespace lowbit::openvino {
namespace {

using enum ElementType;

struct Codes {
  ValueId value;
  ValueId zero;
};

// Whether the codes have 8 bits or fewer, and their zero point is one of them.
bool AreBytes(const LayerBuilder& b, const Codes& codes) {
  const ElementType type = b.element(codes.value);
  return IsInteger(type) && BitWidth(type) <= 8 &&
         (codes.zero == kNoValue || b.element(codes.zero) == type);
}

Codes Unsigned(LayerBuilder& b, const Codes& codes) {
  const auto offset = static_cast<int64_t>(-RangeOf(b.element(codes.value)).low);
  const auto shift = [&](ValueId value) {
    if (const Tensor* tensor = b.constant(value)) {
      Ints shifted = tensor->ToIntegers();
      for (int64_t& code : shifted) code += offset;
      return b.Constant(Tensor::FromIntegers(kU8, tensor->extents(), shifted));
    }
    return offset == 0 ? b.ConvertTo(value, kU8) : b.Add(ShiftCodes{kU8, offset}, {value});
  };
  if (codes.zero != kNoValue) return {shift(codes.value), shift(codes.zero)};
  return {shift(codes.value), offset == 0 ? kNoValue : b.Scalar(kU8, static_cast<double>(offset))};
}

ValueId AsKernelOperand(LayerBuilder& b, const Codes& codes) {
  ValueId real = b.ConvertTo(codes.value, kF32);
  if (codes.zero != kNoValue) real = b.Add(kSubtract, {real, b.ConvertTo(codes.zero, kF32)});
  return b.Add(kMultiply, {real, b.Scalar(kF32, 1)});
}

// i8 tensors that add up to the weights less their zero point. If pairs of products can saturate,
// each is too small for that. OpenVINO computes them when it loads, so the file does not grow.
Values PartsOf(LayerBuilder& b, const Codes& weights, bool saturates) {
  const Interval room = saturates ? Interval{-kSafeWeight, kSafeWeight} : RangeOf(kI8);
  const ElementType type = b.element(weights.value);
  const Tensor* tensor = b.constant(weights.value);
  Interval range = RangeOf(type);
  if (saturates && type == kI8 && tensor != nullptr && PairsFit(*tensor)) range = room;
  if (const Tensor* zero = b.constant(weights.zero)) {
    const std::vector<double> zeros = zero->ToReals();
    range = {range.low - *absl::c_max_element(zeros), range.high - *absl::c_min_element(zeros)};
  }
  if (weights.zero == kNoValue && room.Contains(range)) return {b.ConvertTo(weights.value, kI8)};
  ValueId rest = b.ConvertTo(weights.value, kI32);
  if (weights.zero != kNoValue) rest = b.Add(kSubtract, {rest, b.ConvertTo(weights.zero, kI32)});
  Values parts;
  while (!room.Contains(range)) {
    const ValueId part =
        b.Add(Clamp(), {rest, b.Scalar(kI32, room.low), b.Scalar(kI32, room.high)});
    parts.push_back(b.ConvertTo(part, kI8));
    rest = b.Add(kSubtract, {rest, part});
    range = {std::min(range.low - room.low, 0.0), std::max(range.high - room.high, 0.0)};
  }
  parts.push_back(b.ConvertTo(rest, kI8));
  return parts;
}

// The sums in f32. `product` is the layer without its types.
ValueId AddProduct(LayerBuilder& b, const Op& product, Codes data, const Codes& weights,
                   bool saturates) {
  b.holds().integer_layer = true;
  if (!b.holds().quantizer) {
    const ValueId low = b.Scalar(kF32, 0);
    const ValueId high = b.Scalar(kF32, 255);
    data.value = b.Add(FakeQuantize{.type = kU8}, {data.value, low, high, low, high});
  }
  const ValueId x = AsKernelOperand(b, data);
  ValueId sum = kNoValue;
  saturates &= !b.exporters().assumes_vnni();
  const Values parts = PartsOf(b, weights, saturates);
  if (saturates && parts.size() > 1) ++b.holds().split_layers;
  for (const ValueId part : parts) {
    const ValueId term = b.Add(product, {x, AsKernelOperand(b, {part, kNoValue})});
    sum = sum == kNoValue ? term : b.Add(kAdd, {sum, term});
  }
  return sum;
}

// What a zero point of the data that no kernel takes adds to each sum: itself times the sum of the
// weights along `axes`.
ValueId AddExcess(LayerBuilder& b, ValueId zero, const Codes& weights, IntSpan axes) {
  const Arithmetic f(b, kF32);
  const ValueId centered =
      f.Apply(Binary::Kind::kSubtract, f.Widen(weights.value), f.Widen(weights.zero));
  return b.Add(kMultiply,
               {f.Apply(Reduce::Kind::kSum, centered, axes), f.Widen(AsScalar(b, zero))});
}

// Takes the padding out of `op`, and fills it with the zero point. kNoValue if that is not
// constant, which OpenVINO would take for 0.
ValueId AddPadded(LayerBuilder& b, Convolution& op, const WindowAxes& window, const Codes& data) {
  const size_t rank = window.size() + 2;
  Ints pads(2 * rank);
  for (size_t axis = 2; axis < rank; ++axis) {
    pads[axis] = window[axis - 2].pad_begin;
    pads[rank + axis] = window[axis - 2].pad_end;
  }
  op.window = {.strides = op.window.strides, .dilations = op.window.dilations};
  if (absl::c_count(pads, 0) == std::ssize(pads)) return data.value;
  const Tensor* zero = b.constant(data.zero);
  if (zero == nullptr) return kNoValue;
  return b.Add(Pad(), {data.value, b.List(pads), b.Constant(zero->Reshaped({}))});
}

// Has the layer decomposed.
Values InFloat(const ExportCall& call) {
  if (IsInteger(call.element(0)) && IsInteger(call.element(1))) ++call.b.holds().float_layers;
  return {};
}

bool HasKernel(const ExportCall& call, const Codes& data, const Codes& weights) {
  const Tensor* zero = call.b.constant(weights.zero);
  return AreBytes(call.b, data) && AreBytes(call.b, weights) && call.types[0].element != kF64 &&
         call.b.constant(data.value) == nullptr &&
         (weights.zero == kNoValue || (zero != nullptr && zero->size() > 0));
}

}  // namespace

Values ExportIntegerLayer(const MatMul& op, const ExportCall& call) {
  LayerBuilder& b = call.b;
  Codes data = {call.input(0), call.input(MatMul::kFirstZeroPort)};
  const Codes weights = {call.input(1), call.input(MatMul::kFirstZeroPort + 1)};
  if (!HasKernel(call, data, weights)) return InFloat(call);
  // Without VNNI, signed data would have its weights halved.
  const bool stays = b.exporters().assumes_vnni() && b.holds().quantizer && call.element(0) == kI8;
  if (!stays) data = Unsigned(b, data);
  if (data.zero != kNoValue && (b.shape(data.zero).elements() != 1 || call.shape(0).rank() < 2 ||
                                call.shape(1).rank() < 2)) {
    return InFloat(call);
  }
  ValueId sum = AddProduct(b, MatMul{op.transpose_a, op.transpose_b}, {data.value, kNoValue},
                           weights, /*saturates=*/true);
  if (data.zero != kNoValue) {
    const ValueId excess = AddExcess(b, data.zero, weights, {op.transpose_b ? -1 : -2});
    sum = b.Add(kSubtract, {sum, op.transpose_b ? SwapLastAxes(b, excess) : excess});
  }
  return {b.ConvertTo(sum, call.types[0].element)};
}

Values ExportIntegerLayer(const Convolution& op, const ExportCall& call) {
  LayerBuilder& b = call.b;
  Codes data = {call.input(0), call.input(Convolution::kFirstZeroPort)};
  const Codes weights = {call.input(1), call.input(Convolution::kFirstZeroPort + 1)};
  const Tensor* kernel = b.constant(weights.value);
  if (!HasKernel(call, data, weights) || kernel == nullptr || (op.transposed && op.groups > 1))
    return InFloat(call);
  // The kernel for few channels miscomputes a strided row that holds just one window.
  const Shape& result = call.types[0].shape;
  if (!op.transposed && !IsDepthwise(op, call.shape(1)) && kernel->extents()[1] < 4 &&
      kernel->extents().back() > 1 && result.ranked() && result.dims().back() == 1 &&
      !op.window.strides.empty() && op.window.strides.back() > 1) {
    return InFloat(call);
  }
  data = Unsigned(b, data);
  Convolution product = op;
  product.type = kUnknown;
  const bool depthwise = IsDepthwise(op, call.shape(1)) && kernel->rank() == 4;
  // Other kernels take no zero point, or write out of bounds with one.
  const bool takes_zero = !op.transposed && (op.groups == 1 || depthwise) && b.constant(data.zero);
  ValueId excess = kNoValue;
  if (data.zero != kNoValue && !takes_zero) {
    const std::optional<WindowAxes> window = op.Geometry(call.shape(0), call.shape(1));
    if (op.transposed || !window || b.shape(data.zero).elements() != 1) return InFloat(call);
    Ints extents(kernel->rank(), 1);
    extents[1] = -1;
    excess =
        b.Add(Reshape{extents}, {AddExcess(b, data.zero, weights, AxisRange(1, kernel->rank()))});
    data = {AddPadded(b, product, *window, data), kNoValue};
    if (data.value == kNoValue) return InFloat(call);
  }
  // OpenVINO would move the strides of a pointwise layer up between the codes and their scale.
  const auto is_zero = [](int64_t pad) { return pad == 0; };
  if (Window& window = product.window;
      !op.transposed && ElementCount(IntSpan(kernel->extents()).subspan(2)) == 1 &&
      ElementCount(window.strides) > 1 && absl::c_all_of(window.pads_begin, is_zero) &&
      absl::c_all_of(window.pads_end, is_zero)) {
    const Pool subsample = {.kind = Pool::Kind::kMax,
                            .kernel = Ints(kernel->rank() - 2, 1),
                            .window = {.strides = window.strides}};
    data.value = b.Add(subsample, {data.value});
    window = {};
  }
  ValueId sum = AddProduct(b, product, data, weights, /*saturates=*/!depthwise);
  if (excess != kNoValue) sum = b.Add(kSubtract, {sum, excess});
  sum = b.ConvertTo(sum, call.types[0].element);
  if (!call.has(Convolution::kBiasPort)) return {sum};
  return {b.Add(kAdd, {sum, AlongAxis(b, call.input(Convolution::kBiasPort), kernel->rank() - 2)})};
}

}  // namespace lowbit::openvino
