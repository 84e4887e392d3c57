// What qonnx and FINN add to ONNX besides quantizers: channels-last ops, the ops of streamlined
// graphs, and datatype annotations.
#include <cmath>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "lowbit/ir/formats/onnx/node_reader.h"
#include "lowbit/ir/ops/contraction.h"
#include "lowbit/ir/ops/elementwise.h"
#include "lowbit/ir/ops/expansion.h"
#include "lowbit/ir/ops/indexing.h"
#include "lowbit/ir/ops/inference.h"
#include "lowbit/ir/ops/normalization.h"
#include "lowbit/ir/ops/quantization.h"
#include "lowbit/ir/ops/reduction.h"
#include "lowbit/ir/ops/reshaping.h"

namespace lowbit::onnx {
namespace {

Ints ChannelsFirstOrder(int rank) {
  Ints order = AxisRange(0, rank - 1);
  order.insert(order.begin() + 1, rank - 1);
  return order;
}

// `op` between transposes. The first `images` operands have their channels last.
Values EmitChannelsLast(NodeReader& n, Op op, int images = 1) {
  const int rank = n.input_type(0).rank();
  if (rank < 2 || n.input_count() < images) return n.Decline();
  const Ints order = ChannelsFirstOrder(rank);
  Values inputs = n.inputs();
  for (int port = 0; port < images; ++port) inputs[port] = n.Add(Transpose{order}, {inputs[port]});
  return {n.Add(Transpose{InverseOrder(order)}, {n.EmitOne(std::move(op), inputs)})};
}

Values ReadChannelsLastConv(NodeReader& n) {
  n.attributes().Take("kernel_shape");
  return EmitChannelsLast(n, n.MappedOp("Conv"), 2);
}

Values ReadChannelsLastPool(NodeReader& n) { return EmitChannelsLast(n, n.MappedOp("MaxPool")); }

Values ReadChannelsLastNorm(NodeReader& n) {
  return EmitChannelsLast(n, n.MappedOp("BatchNormalization"));
}

// A list of `count` entries in [least, kMaxWindow]. If it is left out, each is `least`.
Ints WindowList(NodeReader& n, absl::string_view name, int count, int64_t least) {
  Ints list;
  n.attributes().List(name, list, 1);
  n.Fail(CheckPerAxis(name, list, count, least));
  list.resize(count, least);
  return list;
}

// [N, H, W, C] -> [N, H', W', window rows * window columns * C]
Values ReadIm2Col(NodeReader& n) {
  const Ints kernel = WindowList(n, "kernel_size", 2, 1);
  const Ints strides = WindowList(n, "stride", 2, 1);
  const Ints dilations = WindowList(n, "dilations", 2, 1);
  const Ints pads = WindowList(n, "pad_amount", 4, 0);
  const auto fill = static_cast<double>(n.attributes().IntOr("pad_value", 0));
  n.attributes().Take("input_shape");
  n.attributes().Take("depthwise");  // It only tells FINN how the weights are laid out.
  const TensorType type = n.input_type(0);
  if (!n.status().ok() || type.rank() != 4 || !IsFloat(type.element) ||
      !Shape(Subrange(type.shape, 1, 4)).is_static()) {
    return n.Decline();
  }
  ValueId x = n.input(0);
  if (pads != Ints(4, 0)) {
    x = n.Add(Pad{}, {x, n.List({0, pads[0], pads[1], 0, 0, pads[2], pads[3], 0}),
                      n.Scalar(type.element, fill)});
  }
  Ints extents = {0, 0, 0, 0};
  for (const int axis : {1, 0}) {
    const int64_t slack = type.shape[axis + 1].value() + pads[axis] + pads[axis + 2] -
                          dilations[axis] * (kernel[axis] - 1) - 1;
    const int64_t windows = extents[axis + 1] = slack / strides[axis] + 1;
    constexpr int64_t kMostPositions = 1 << 20;
    if (slack < 0 || windows > kMostPositions / kernel[axis]) return n.Decline();
    Ints positions(windows * kernel[axis]);
    for (int64_t i = 0; i < std::ssize(positions); ++i) {
      positions[i] = i / kernel[axis] * strides[axis] + i % kernel[axis] * dilations[axis];
    }
    const Tensor indices = Tensor::List(positions).Reshaped({windows, kernel[axis]});
    x = n.Add(Gather{.axis = axis + 1}, {x, n.Constant(indices)});
  }
  extents[3] = Product({kernel[0], kernel[1], type.shape[3]}).value();
  return n.Emit(Reshape{extents}, {n.Add(Transpose{{0, 1, 3, 2, 4, 5}}, {x})});
}

// Counts the positions at which two binary vectors agree: (sum (2a - 1) * (2b - 1) + length) / 2.
Values ReadXnorPopcount(NodeReader& n) {
  const TensorType weights = n.input_type(1);
  if (weights.rank() != 2 || !weights.shape[0].known() || !IsFloat(weights.element)) {
    return n.Decline();
  }
  const auto number = [&](double value) { return n.Scalar(weights.element, value); };
  const auto bipolar = [&](int port) {
    return n.Add(kSubtract, {n.Add(kMultiply, {n.input(port), number(2)}), number(1)});
  };
  const ValueId sum = n.EmitOne(MatMul{}, {bipolar(0), bipolar(1)});
  const ValueId length = number(static_cast<double>(weights.shape[0].value()));
  return {n.Add(kMultiply, {n.Add(kAdd, {sum, length}), number(0.5)})};
}

// Sums each window of codes, and drops the low bits that `obits` has no room for.
Values ReadQuantAvgPool(NodeReader& n) {
  AttributeReader& attributes = n.attributes();
  const int64_t kernel = attributes.IntOr("kernel", 1);
  const int64_t stride = attributes.IntOr("stride", 1);
  const int64_t in_bits = attributes.IntOr("ibits", 1);
  const int64_t out_bits = attributes.IntOr("obits", 1);
  attributes.Take("signed");
  const absl::string_view layout = attributes.TextOr("data_layout", "NCHW");
  const ElementType real = n.input_type(0).element;
  if ((layout != "NCHW" && layout != "NHWC") || !IsFloat(real) || std::min(in_bits, out_bits) < 1 ||
      std::max(in_bits, out_bits) > 32) {
    return n.Decline();
  }
  const Pool pool = {.kind = Pool::Kind::kAverage,
                     .kernel = {kernel, kernel},
                     .window = {.strides = {stride, stride}}};
  const Values means = layout == "NHWC" ? EmitChannelsLast(n, pool) : n.Emit(pool, n.inputs());
  if (means.empty() || !n.status().ok()) return {};
  const double taps = std::pow(kernel, 2);
  const int sum_bits = std::ilogb((std::exp2(in_bits) - 1) * taps) + 1;
  const double divisor = std::exp2(std::max<int64_t>(sum_bits - out_bits, 0));
  const ValueId sums =
      n.Add(Unary{Unary::Kind::kRound}, {n.Add(kMultiply, {means[0], n.Scalar(real, taps)})});
  return {n.Add(Unary{Unary::Kind::kFloor}, {n.Add(kDivide, {sums, n.Scalar(real, divisor)})})};
}

Values ReadDebugMarker(NodeReader& n) {
  n.attributes().Take("export_debug_name");
  return n.Emit(Identity{}, n.inputs());
}

}  // namespace

ReadFunctions ChannelsLastReaders() {
  return {{"BatchNormalization", ReadChannelsLastNorm},
          {"Conv", ReadChannelsLastConv},
          {"MaxPool", ReadChannelsLastPool}};
}

ReadFunctions StreamlinedReaders() {
  return {{"DebugMarker", ReadDebugMarker},
          {"Im2Col", ReadIm2Col},
          {"MaxPoolNHWC", ReadChannelsLastPool},
          {"QuantAvgPool2d", ReadQuantAvgPool},
          {"XnorPopcountMatMul", ReadXnorPopcount}};
}

ValueId WithDatatype(Builder& builder, ValueId input, absl::string_view datatype) {
  if (datatype == "BINARY") datatype = "UINT1";
  const bool unit = datatype == "BIPOLAR" || datatype == "TERNARY";
  const bool is_signed = !absl::ConsumePrefix(&datatype, "UINT");
  int bits = 2;
  int whole_bits = bits;
  if (is_signed && absl::ConsumePrefix(&datatype, "FIXED<") &&
      absl::ConsumeSuffix(&datatype, ">")) {
    const std::pair<absl::string_view, absl::string_view> widths = absl::StrSplit(datatype, ',');
    if (!absl::SimpleAtoi(widths.first, &bits) || !absl::SimpleAtoi(widths.second, &whole_bits)) {
      return input;
    }
  } else if (!unit) {
    if ((is_signed && !absl::ConsumePrefix(&datatype, "INT")) ||
        !absl::SimpleAtoi(datatype, &bits)) {
      return input;
    }
    whole_bits = bits;
  }
  const ElementType real = builder.element(input);
  if (real != ElementType::kF32 || bits < 1 || bits > 16 || whole_bits < -64 || whole_bits > 64) {
    return input;
  }
  Quantize op = QuantizerOfWidth(bits, is_signed, /*narrow=*/unit);
  const ValueId scale = builder.Scalar(real, std::exp2(whole_bits - bits));
  return builder.Add(Dequantize{}, {builder.Add(op, {input, scale}), scale});
}

}  // namespace lowbit::onnx
