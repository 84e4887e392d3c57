// FINN's MultiThreshold.
#include <cmath>

#include "lowbit/ir/formats/onnx/node_reader.h"
#include "lowbit/ir/ops/elementwise.h"
#include "lowbit/ir/ops/quantization.h"
#include "lowbit/ir/ops/thresholds.h"

namespace lowbit::onnx {
namespace {

// Without a layout, qonnx takes data of rank 3 for NWC.
int ChannelAxisOf(absl::string_view layout, int rank) {
  if (layout.empty()) return rank == 3 ? 2 : 1;
  const size_t axis = layout.find('C');
  return axis == absl::string_view::npos ? 1 : static_cast<int>(axis);
}

ElementType CodeTypeHolding(const Interval& codes) {
  using enum ElementType;
  for (const ElementType type : {kU8, kI8, kU16, kI16}) {
    if (RangeOf(type).Contains(codes)) return type;
  }
  return kI32;
}

// (x, thresholds[channels or 1, count]). out_scale * reached + out_bias, as codes behind a
// Dequantize.
Values ReadMultiThreshold(NodeReader& n) {
  double scale = 1;
  double bias = 0;
  n.attributes().Real("out_scale", scale, 1);
  n.attributes().Real("out_bias", bias, 0);
  n.attributes().TextOr("out_dtype", "");
  const absl::string_view layout = n.attributes().TextOr("data_layout", "");
  if (n.input_count() != 2 || !n.has(0) || !n.has(1)) {
    n.Fail(Invalid("it needs 2 inputs"));
    return {};
  }
  const TensorType data = n.input_type(0);
  const std::optional<Ints> table = n.input_type(1).shape.extents();
  if (!table || table->size() != 2 || table->back() == 0) return n.Decline();
  Ints extents = {table->back()};
  if (table->front() != 1) {
    const int axis = ChannelAxisOf(layout, data.rank());
    if (axis >= data.rank()) return n.Decline();
    extents.insert(extents.begin(), data.rank() - axis, 1);
    extents[0] = table->front();
  }
  const ElementType real = IsFloat(data.element) ? data.element : ElementType::kF32;
  const ElementType compared = n.input_type(1).element == real ? real : ElementType::kF64;
  const ValueId x =
      data.element == ElementType::kUnknown ? n.ConvertTo(n.input(0), real) : n.input(0);

  const auto count = static_cast<double>(table->back());
  const bool whole = scale >= 1 && scale == std::floor(scale) && bias == std::floor(bias) &&
                     std::abs(bias) + scale * count <= 0x1p15;
  MultiThreshold op;
  if (whole) op = {.low = static_cast<int64_t>(bias), .step = static_cast<int64_t>(scale)};
  op.type = CodeTypeHolding(op.codes(Shape(extents)));
  const ValueId codes =
      n.EmitOne(op, {n.ConvertTo(x, compared), n.ConvertTo(n.Reshaped(1, extents), compared)});
  const ValueId scaled = n.Add(Dequantize{real}, {codes, n.Scalar(real, whole ? 1 : scale)});
  return {whole || bias == 0 ? scaled : n.Add(kAdd, {scaled, n.Scalar(real, bias)})};
}

}  // namespace

ReadFunctions ThresholdReaders() { return {{"MultiThreshold", ReadMultiThreshold}}; }

}  // namespace lowbit::onnx
