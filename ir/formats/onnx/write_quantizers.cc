// Quantize and Dequantize: as QuantizeLinear and DequantizeLinear where those give the same bits,
// and otherwise as arithmetic.
#include "absl/algorithm/container.h"
#include "lowbit/ir/formats/onnx/node_writer.h"
#include "lowbit/ir/formats/onnx/schema.h"
#include "lowbit/ir/ops/elementwise.h"
#include "lowbit/ir/ops/expansion.h"
#include "lowbit/ir/ops/inference.h"
#include "lowbit/ir/ops/packed_weights.h"
#include "lowbit/ir/ops/quantization.h"
#include "lowbit/ir/packing.h"

namespace lowbit::onnx {
namespace {

using enum ElementType;

constexpr int kLinearSince = 10;
constexpr int kAxisSince = 13;
constexpr int kHalfSince = 19;
constexpr int kBlocksSince = 21;  // 16-bit codes and output_dtype came with them.

bool IsCodeType(ElementType type) {
  if (IsInteger(type)) return BitWidth(type) <= 16;
  return IsTinyFloat(type) && type != kF8E8M0;
}

bool IsAllZero(const NodeWriter& w, ValueId zero) {
  const Tensor* tensor = w.constant(zero);
  if (tensor == nullptr) return zero == kNoValue;
  return absl::c_count(tensor->ToReals(), 0) == tensor->size();
}

// Notes the axis along which `shape` varies, counted from the end. False if that makes two.
bool NoteAxis(const Shape& shape, std::optional<int64_t>& axis) {
  for (int i = 0; i < shape.rank(); ++i) {
    if (shape[i] == Dim(1)) continue;
    if (axis && *axis != i - shape.rank()) return false;
    axis = i - shape.rank();
  }
  return shape.ranked();
}

// `value` broadcast to the shape of `like`.
ValueId Spread(NodeWriter& w, ValueId value, ValueId like) {
  const Shape& shape = w.TypeOf(like).shape;
  if (w.TypeOf(value).shape == shape) return value;
  const Tensor* tensor = w.constant(value);
  const std::optional<Ints> extents = shape.extents();
  if (tensor != nullptr && tensor->size() == 1 && extents) {
    return w.Constant(Repeated(*tensor, *extents));
  }
  return w.Add(Broadcast{}, {value, extents ? w.List(*extents) : w.Add(ShapeOf{}, {like})});
}

// The operands and attributes that QuantizeLinear and DequantizeLinear share.
struct LinearGrid {
  ValueId scale;
  ValueId zero;
  std::optional<int64_t> axis;
  int64_t block_size = 0;

  int Since(ElementType codes) const {
    const int layout = block_size > 0 ? kBlocksSince : axis ? kAxisSince : kLinearSince;
    return std::max({layout, SinceOf(codes), BitWidth(codes) == 16 ? kBlocksSince : 1});
  }

  Values Emit(NodeWriter& w, absl::string_view type, ValueId data, ElementType codes) {
    w.attributes().Require(Since(codes));
    if (axis) w.attributes().Int("axis", *axis, 1, kAxisSince);
    w.attributes().Int("block_size", block_size, 0, kBlocksSince);
    return w.Emit(type, {data, scale, zero});
  }
};

bool CoversOtherAxes(const Shape& parameter, const Shape& data, int64_t blocked_axis) {
  for (int axis = 0; axis < std::min(parameter.rank(), data.rank()); ++axis) {
    const bool broadcasts = parameter[axis] == Dim(1) && data[axis].known() && data[axis] != Dim(1);
    if (broadcasts && axis != blocked_axis) return false;
  }
  return true;
}

// Absent unless the grid varies along at most one axis, or by blocks, and `codes` holds its zero.
std::optional<LinearGrid> MatchLinearGrid(NodeWriter& w, const Blocks& blocks, ElementType codes) {
  const Shape& data = w.TypeOf(w.input(0)).shape;
  const bool has_zero = w.input(2) != kNoValue;
  LinearGrid grid = {.scale = w.input(1), .zero = w.Exactly(w.input(2), codes)};
  if (has_zero && grid.zero == kNoValue) return std::nullopt;
  if (blocks.size > 0) {
    if (!data.ranked() || w.TypeOf(grid.scale).rank() != data.rank()) return std::nullopt;
    const Shape& shape = w.TypeOf(grid.scale).shape;
    grid.axis = FromFront(blocks.axis, shape.rank());
    grid.block_size = blocks.size;
    if (has_zero) grid.zero = Spread(w, grid.zero, grid.scale);
    const bool agree = !has_zero || Merge(w.TypeOf(grid.zero), {.shape = shape}).ok();
    return agree && CoversOtherAxes(shape, data, *grid.axis) ? std::optional(grid) : std::nullopt;
  }
  if (!NoteAxis(w.TypeOf(grid.scale).shape, grid.axis)) return std::nullopt;
  const bool scale_varies = grid.axis.has_value();
  if (has_zero && !NoteAxis(w.TypeOf(grid.zero).shape, grid.axis)) return std::nullopt;
  grid.scale = w.WithRank(grid.scale, scale_varies ? 1 : 0);
  if (has_zero)
    grid.zero = w.WithRank(grid.zero, w.TypeOf(grid.zero).shape.elements() == 1 ? 0 : 1);
  if (!grid.axis) return grid;
  *grid.axis += data.rank();
  if (!scale_varies) grid.scale = Spread(w, grid.scale, grid.zero);
  if (has_zero && w.TypeOf(grid.zero).rank() == 0) grid.zero = Spread(w, grid.zero, grid.scale);
  return grid;
}

ValueId ToF32(NodeWriter& w, ValueId value) {
  return w.element(value) == kUnknown ? value : w.ConvertTo(value, kF32);
}

// The full range of the type, then a Clip on the integers.
Values WriteNarrowQuantize(NodeWriter& w, Quantize op) {
  const Interval codes = op.codes();
  op.low.reset();
  op.high.reset();
  const ValueId full = w.Add(op, w.inputs());
  return {w.Add(Clamp{}, {full, w.Scalar(op.type, codes.low), w.Scalar(op.type, codes.high)})};
}

Values WriteQuantize(NodeWriter& w) {
  const auto& op = w.op<Quantize>();
  // Adding the zero point before rounding moves the ties, and rounds once more.
  const bool rounds_alike =
      op.rounding == Quantize::Rounding::kHalfEven && (!op.zero_first || IsAllZero(w, w.input(2)));
  if (!rounds_alike || !IsCodeType(op.type) || w.MustLookUp(op.type) ||
      w.element(w.input(0)) == kF64)
    return w.Decomposed();
  std::optional<LinearGrid> grid = MatchLinearGrid(w, op.blocks, op.type);
  if (!grid) return w.Decomposed();
  if (op.codes() != RangeOf(op.type) && IsInteger(op.type)) return WriteNarrowQuantize(w, op);

  if (grid->zero == kNoValue && op.type != kU8) {
    if (w.opset() >= kBlocksSince && (op.type != kI8 || grid->block_size > 0)) {
      w.attributes().Put({"output_dtype", DataTypeOf(op.type)});
    } else {
      grid->zero = Spread(w, w.Scalar(op.type, 0), grid->scale);
    }
  }
  bool saturate = op.saturate || !IsFloat(op.type) || BitWidth(op.type) != 8;
  w.attributes().Flag("saturate", saturate, true, kHalfSince);
  // Half-precision operands would make the division less exact than lowbit's.
  grid->scale = ToF32(w, grid->scale);
  return grid->Emit(w, "QuantizeLinear", ToF32(w, w.input(0)), op.type);
}

Values WriteDequantize(NodeWriter& w) {
  const auto& op = w.op<Dequantize>();
  const ValueId storage = w.input(0);
  ElementType codes = w.element(storage);
  // After an op that we do not know, the codes have the type of the zero point, as in the source.
  const bool is_unknown = codes == kUnknown;
  if (is_unknown) codes = w.input(2) == kNoValue ? kU8 : w.element(w.input(2));
  // ONNX has i32 codes for a bias. Runtimes mistake an accumulator for one.
  const bool is_bias =
      codes == kI32 && (is_unknown || w.constant(storage) != nullptr) && IsAllZero(w, w.input(2));
  if ((!IsCodeType(codes) && !is_bias) || op.type == kF64 || !IsFloat(op.type))
    return w.Decomposed();
  if (w.constant(storage) != nullptr && w.MustLookUp(codes)) {
    if (const auto grouped = AddDequantizeByGroups(w, op, w.inputs())) return {*grouped};
    // The scales of groups are too many to be stored in a wider type.
    if (w.element(w.input(1)) != kF16 || w.TypeOf(w.input(1)).rank() < 3) return w.Decomposed();
    return {w.Add(op, {storage, w.Cast(w.input(1), kF32), w.input(2)})};
  }
  if (w.MustLookUp(codes)) return w.Decomposed();
  std::optional<LinearGrid> grid = MatchLinearGrid(w, op.blocks, codes);
  if (!grid) return w.Decomposed();
  const bool is_plain = grid->block_size == 0 && SinceOf(codes) <= w.opset();
  if (is_plain && grid->Since(codes) > w.opset()) return w.Decomposed();

  // Without a zero point, ONNX Runtime takes the codes for unsigned when it moves the node.
  if (grid->zero == kNoValue && codes == kI8 && grid->block_size == 0) {
    grid->zero = Spread(w, w.Scalar(codes, 0), grid->scale);
  }
  if (op.type == kF16 && w.element(grid->scale) == kF16 && w.opset() >= kHalfSince) {
    return grid->Emit(w, "DequantizeLinear", storage, codes);
  }
  if (op.type != kF32) {
    return {w.ConvertTo(w.Add(Dequantize{kF32, op.blocks}, w.inputs()), op.type)};
  }
  grid->scale = ToF32(w, grid->scale);
  return grid->Emit(w, "DequantizeLinear", storage, codes);
}

}  // namespace

WriteFunctions QuantizerWriters() {
  return {{&kOpClass<Quantize>, WriteQuantize}, {&kOpClass<Dequantize>, WriteDequantize}};
}

}  // namespace lowbit::onnx
