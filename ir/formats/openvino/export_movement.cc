// Ops that rearrange, cut, join and index tensors.
#include "absl/algorithm/container.h"
#include "lowbit/ir/formats/openvino/layer_builder.h"
#include "lowbit/ir/ops/decomposition.h"
#include "lowbit/ir/ops/expansion.h"
#include "lowbit/ir/ops/indexing.h"
#include "lowbit/ir/ops/inference.h"
#include "lowbit/ir/ops/reshaping.h"
#include "lowbit/ir/ops/slicing.h"

namespace lowbit::openvino {
namespace {

constexpr ElementType kIndex = ElementType::kI64;

// A constant needs no layer to change its shape.
Values ReshapedConstant(const ExportCall& call) {
  const Tensor* constant = call.b.constant(call.input(0));
  const std::optional<Ints> extents = call.types[0].shape.extents();
  if (constant == nullptr || !extents) return {};
  return {call.b.Constant(constant->Reshaped(*extents))};
}

Values ExportIdentity(const Identity& /*op*/, const ExportCall& call) { return {call.input(0)}; }

Values ExportReshape(const Reshape& op, const ExportCall& call) {
  if (Values constant = ReshapedConstant(call); !constant.empty()) return constant;
  ValueId x = call.input(0);
  // Grouped weights would otherwise gain two layers on every trip through lowbit.
  const ValueId origin = call.b.OperandOf(x, "Reshape");
  if (origin != kNoValue && !op.zero_copies && !call.has(1)) {
    if (call.b.shape(origin) == Shape(op.shape)) return {origin};
    x = origin;
  }
  return call.Emit("Reshape", 1, {x, call.has(1) ? call.input(1) : call.b.List(op.shape)},
                   {{"special_zero", Flag(op.zero_copies)}});
}

// To OpenVINO, an empty list of axes means all of them, or is an error.
Values EmitWithAxes(absl::string_view type, const std::optional<Ints>& axes,
                    const ExportCall& call) {
  if (Values constant = ReshapedConstant(call); !constant.empty()) return constant;
  if (call.has(1) ? call.shape(1).elements() == 0 : axes == Ints()) return {call.input(0)};
  // The body of a Scan would otherwise gain such pairs on every trip through lowbit.
  const ValueId origin =
      call.b.OperandOf(call.input(0), type == "Squeeze" ? "Unsqueeze" : "Squeeze");
  if (call.b.shape(origin).is_static() && call.b.type(origin) == call.types[0]) return {origin};
  if (call.has(1) || !axes) return call.Emit(type, 1, call.inputs);
  return call.Emit(type, 1, {call.input(0), call.b.List(*axes)});
}

Values ExportSqueeze(const Squeeze& op, const ExportCall& call) {
  return EmitWithAxes("Squeeze", op.axes, call);
}

Values ExportUnsqueeze(const Unsqueeze& op, const ExportCall& call) {
  return EmitWithAxes("Unsqueeze", op.axes, call);
}

Values ExportTranspose(const Transpose& op, const ExportCall& call) {
  Ints order = op.order;
  if (order.empty()) order = AxisRange(-call.shape(0).rank(), 0);
  if (op.order.empty()) absl::c_reverse(order);
  for (int64_t& axis : order) axis += axis < 0 ? std::ssize(order) : 0;
  return call.Emit("Transpose", 1, {call.input(0), call.b.List(order)});
}

Values ExportDepthToSpace(const DepthToSpace& op, const ExportCall& call) {
  return call.Emit(
      op.inverse ? "SpaceToDepth" : "DepthToSpace", 1, call.inputs,
      {{"block_size", op.block}, {"mode", op.depth_first ? "depth_first" : "blocks_first"}});
}

Values ExportShuffleChannels(const ShuffleChannels& op, const ExportCall& call) {
  return call.Emit("ShuffleChannels", 3, call.inputs, {{"axis", op.axis}, {"group", op.groups}});
}

Values ExportSpaceToBatch(const SpaceToBatch& op, const ExportCall& call) {
  LayerBuilder& b = call.b;
  return call.Emit(op.inverse ? "BatchToSpace" : "SpaceToBatch", 2,
                   {call.input(0), b.List(op.block), b.List(op.begin), b.List(op.end)});
}

Values ExportSlice(const Slice& /*op*/, const ExportCall& call) {
  LayerBuilder& b = call.b;
  const ValueId starts = call.input(1);
  ValueId steps = call.input(4);
  if (steps == kNoValue) {
    const std::optional<int64_t> count = call.shape(1).elements();
    const ElementType type = call.element(1);
    steps = count && *count <= kMaxRank && IsInteger(type)
                ? b.Constant(Tensor::FromIntegers(type, {*count}, Ints(*count, 1)))
                : b.Add(Broadcast(), {b.Scalar(kIndex, 1), b.Add(ShapeOf(), {starts})});
  }
  return call.Emit("Slice", 8, {call.input(0), starts, call.input(2), steps, call.input(3)});
}

Values ExportStridedSlice(const StridedSlice& op, const ExportCall& call) {
  return call.Emit("StridedSlice", 1, call.inputs,
                   {{"begin_mask", op.begin_mask},
                    {"end_mask", op.end_mask},
                    {"new_axis_mask", op.new_axis_mask},
                    {"shrink_axis_mask", op.shrink_axis_mask},
                    {"ellipsis_mask", op.ellipsis_mask}});
}

Values ExportVariadicSplit(const VariadicSplit& op, const ExportCall& call) {
  const auto axis = static_cast<double>(op.axis);
  return call.Emit("VariadicSplit", 1, {call.input(0), call.b.Scalar(kIndex, axis), call.input(1)});
}

// OpenVINO's Split makes only equal parts.
Values ExportSplit(const Split& op, const ExportCall& call) {
  LayerBuilder& b = call.b;
  const ValueId x = call.input(0);
  const ValueId extent = ExtentsAt(b, x, {op.axis});
  const Tensor* known = b.constant(extent);
  if (known != nullptr && known->Integer(0) % op.count == 0) {
    return call.Emit("Split", 1, {x, b.Scalar(kIndex, static_cast<double>(op.axis))},
                     {{"num_splits", op.count}});
  }
  ValueId lengths = kNoValue;
  if (known != nullptr) {
    Ints list(op.count, known->Integer(0) / op.count + 1);
    list.back() = -1;
    lengths = b.List(list);
  } else {
    const ValueId padded = b.Add(kAdd, {extent, b.List({op.count - 1})});
    Values parts(op.count, b.Add(kDivide, {padded, b.List({op.count})}));
    parts.back() = b.List({-1});
    lengths = b.Add(Concat(), parts);
  }
  return b.AddMulti(VariadicSplit{.axis = op.axis, .count = op.count}, {x, lengths});
}

Values ExportConcat(const Concat& op, const ExportCall& call) {
  return call.Emit("Concat", 1, call.inputs, {{"axis", op.axis}});
}

Values ExportBroadcast(const Broadcast& /*op*/, const ExportCall& call) {
  // In its bidirectional mode, OpenVINO does not stretch an extent of 1 to 0.
  if (const std::optional<Ints> extents = call.types[0].shape.extents();
      extents && ElementCount(*extents) == 0) {
    return call.Emit("Broadcast", 3, {call.input(0), call.b.List(*extents)}, {{"mode", "numpy"}});
  }
  return call.Emit("Broadcast", 3, call.inputs, {{"mode", "bidirectional"}});
}

Values ExportTile(const Tile& op, const ExportCall& call) {
  const Shape& shape = call.shape(0);
  if (shape == Shape()) return {call.input(0)};  // OpenVINO would leave it unwritten.
  // With unknown extents it mixes up the layouts of a single channel. Rank 6 has only one layout.
  if ((shape.rank() == 4 || shape.rank() == 5) && !shape.is_static() &&
      (!shape[1].known() || shape[1] == 1)) {
    LayerBuilder& b = call.b;
    const Ints added = AxisRange(0, 6 - shape.rank());
    const ValueId repeats =
        b.Add(Concat{0}, {b.List(Ints(added.size(), 1)), b.ConvertTo(call.input(1), kIndex)});
    const ValueId tiled = b.Add(op, {b.Add(Unsqueeze{added}, {call.input(0)}), repeats});
    return {b.Add(Squeeze{added}, {tiled})};
  }
  return call.Emit("Tile", 1, call.inputs);
}

// Position i of the result is position (i - begin) modulo the extent.
Values ExportWrappingPad(const ExportCall& call) {
  const std::optional<Ints> pads = call.Integers(1);
  if (!pads || absl::c_any_of(*pads, [](int64_t pad) { return pad < 0; })) {
    return call.Lacks("pad that wraps by computed or negative amounts");
  }
  LayerBuilder& b = call.b;
  const auto scalar = [&](int64_t value) { return b.Scalar(kIndex, static_cast<double>(value)); };
  const int64_t rank = std::ssize(*pads) / 2;
  ValueId x = call.input(0);
  for (int64_t axis = 0; axis < rank; ++axis) {
    const int64_t begin = (*pads)[axis];
    const int64_t end = (*pads)[rank + axis];
    if (begin == 0 && end == 0) continue;
    const ValueId extent = AsScalar(b, ExtentsAt(b, x, {axis}));
    const ValueId positions =
        b.Add(Range(), {scalar(-begin), b.Add(kAdd, {extent, scalar(end)}), scalar(1)});
    x = b.Add(Gather{.axis = axis}, {x, b.Add(Binary{Binary::Kind::kModulo}, {positions, extent})});
  }
  return {x};
}

Values ExportPad(const Pad& op, const ExportCall& call) {
  if (op.mode == Pad::Mode::kWrap) return ExportWrappingPad(call);
  LayerBuilder& b = call.b;
  ValueId x = call.input(0);
  ValueId pads = call.input(1);
  if (const auto signs = op.mode == Pad::Mode::kConstant ? std::nullopt : SplitMixedPads(b, pads)) {
    x = b.Add(Pad(), {x, signs->cropped});
    pads = signs->added;
  }
  Values halves;
  if (const std::optional<Ints> known = b.operands({pads}).Integers(0)) {
    const IntSpan all = *known;
    halves = {b.List(all.first(all.size() / 2)), b.List(all.last(all.size() / 2))};
  } else {
    halves = b.AddMulti(Split{.count = 2}, {pads});
  }
  ValueId fill = op.mode == Pad::Mode::kConstant ? call.input(2) : kNoValue;
  if (fill != kNoValue) fill = AsScalar(b, fill);
  return call.Emit("Pad", 12, {x, halves[0], halves[1], fill},
                   {{"pad_mode", std::string(kPadModeWords[static_cast<int>(op.mode)])}});
}

Values ExportShapeOf(const ShapeOf& op, const ExportCall& call) {
  if (op.start != 0 || op.end) return {};
  return call.Emit("ShapeOf", 3, call.inputs, {{"output_type", "i64"}});
}

Values ExportRange(const Range& /*op*/, const ExportCall& call) {
  const TypeSpelling* type = FindSpelling(call.types[0].element);
  if (type == nullptr) return {};
  Values bounds(call.inputs.begin(), call.inputs.end());
  for (ValueId& bound : bounds) bound = AsScalar(call.b, bound);
  return call.Emit("Range", 4, bounds, {{"output_type", type->attribute}});
}

Values ExportGather(const Gather& op, const ExportCall& call) {
  const ValueId axis = call.b.Scalar(kIndex, static_cast<double>(op.axis));
  return call.Emit("Gather", 8, {call.input(0), call.input(1), axis},
                   {{"batch_dims", op.batch_dims}});
}

// Along the other axes, OpenVINO takes no data that is longer than the indices. A Pad crops it,
// since OpenVINO removes a Slice here.
Values ExportGatherElements(const GatherElements& op, const ExportCall& call) {
  const Shape data = call.shape(0);
  const Shape indices = call.shape(1);
  const int rank = std::min(data.rank(), indices.rank());
  Ints pads(2 * static_cast<size_t>(rank));
  for (int axis = 0; axis < rank; ++axis) {
    if (axis == FromFront(op.axis, rank) || !indices[axis].known() || !data[axis].known()) continue;
    pads[rank + axis] = std::min<int64_t>(indices[axis].value() - data[axis].value(), 0);
  }
  ValueId x = call.input(0);
  if (absl::c_count(pads, 0) != std::ssize(pads)) x = call.b.Add(Pad(), {x, call.b.List(pads)});
  return call.Emit("GatherElements", 6, {x, call.input(1)}, {{"axis", op.axis}});
}

Values ExportGatherNd(const GatherNd& op, const ExportCall& call) {
  return call.Emit("GatherND", 8, call.inputs, {{"batch_dims", op.batch_dims}});
}

Values ExportScatterNd(const ScatterNd& /*op*/, const ExportCall& call) {
  return call.Emit("ScatterNDUpdate", 4, call.inputs);
}

Values ExportTriangle(const Triangle& op, const ExportCall& call) {
  LayerBuilder& b = call.b;
  const ValueId x = call.input(0);
  const auto positions = [&](int64_t axis) {
    const ValueId extent = AsScalar(b, ExtentsAt(b, x, {axis}));
    return b.Add(Range(), {b.Scalar(kIndex, 0), extent, b.Scalar(kIndex, 1)});
  };
  ValueId diagonal = b.Add(Unsqueeze{.axes = {1}}, {positions(-2)});
  if (call.has(1)) diagonal = b.Add(kAdd, {diagonal, b.ConvertTo(call.input(1), kIndex)});
  const Binary keeps = {op.upper ? Binary::Kind::kGreaterEqual : Binary::Kind::kLessEqual};
  return {
      b.Add(Where(), {b.Add(keeps, {positions(-1), diagonal}), x, b.Scalar(call.element(0), 0)})};
}

}  // namespace

ValueId ExtentsAt(Builder& b, ValueId x, IntSpan axes) {
  const Shape shape = b.shape(x);
  Ints extents;
  for (const int64_t axis : axes) {
    const absl::StatusOr<int> index = NormalizeAxis(axis, shape.rank());
    if (!index.ok() || !shape[*index].known()) {
      return b.Add(Gather(), {b.Add(ShapeOf(), {x}), b.List(axes)});
    }
    extents.push_back(shape[*index].value());
  }
  return b.List(extents);
}

void AddMovementExporters(Exporters& exporters) {
  exporters.Add(ExportIdentity);
  exporters.Add(ExportReshape);
  exporters.Add(ExportSqueeze);
  exporters.Add(ExportUnsqueeze);
  exporters.Add(ExportTranspose);
  exporters.Add(ExportDepthToSpace);
  exporters.Add(ExportShuffleChannels);
  exporters.Add(ExportSpaceToBatch);
  exporters.Add(ExportSlice);
  exporters.Add(ExportStridedSlice);
  exporters.Add(ExportVariadicSplit);
  exporters.Add(ExportSplit);
  exporters.Add(ExportConcat);
  exporters.Add(ExportBroadcast);
  exporters.Add(ExportTile);
  exporters.Add(ExportPad);
  exporters.Add(ExportShapeOf);
  exporters.Add(ExportRange);
  exporters.Add(ExportGather);
  exporters.Add(ExportGatherElements);
  exporters.Add(ExportGatherNd);
  exporters.Add(ExportScatterNd);
  exporters.Add(ExportTriangle);
}

}  // namespace lowbit::openvino
