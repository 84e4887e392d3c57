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
Values ReshapedConstant(const Site& site) {
  const Tensor* constant = site.b.constant(site.input(0));
  const std::optional<Ints> extents = site.types[0].shape.extents();
  if (constant == nullptr || !extents) return {};
  return {site.b.Constant(constant->Reshaped(*extents))};
}

Values ExportIdentity(const Identity& /*op*/, const Site& site) { return {site.input(0)}; }

Values ExportReshape(const Reshape& op, const Site& site) {
  if (Values constant = ReshapedConstant(site); !constant.empty()) return constant;
  ValueId x = site.input(0);
  // Grouped weights would otherwise gain two layers on every trip through lowbit.
  const ValueId origin = site.b.OperandOf(x, "Reshape");
  if (origin != kNoValue && !op.zero_copies && !site.has(1)) {
    if (site.b.shape(origin) == Shape(op.shape)) return {origin};
    x = origin;
  }
  return site.Emit("Reshape", 1, {x, site.has(1) ? site.input(1) : site.b.List(op.shape)},
                   {{"special_zero", Flag(op.zero_copies)}});
}

// To OpenVINO, an empty list of axes means all of them, or is an error.
Values EmitWithAxes(absl::string_view type, const std::optional<Ints>& axes, const Site& site) {
  if (Values constant = ReshapedConstant(site); !constant.empty()) return constant;
  if (site.has(1) ? site.shape(1).elements() == 0 : axes == Ints()) return {site.input(0)};
  // The body of a Scan would otherwise gain such pairs on every trip through lowbit.
  const ValueId origin =
      site.b.OperandOf(site.input(0), type == "Squeeze" ? "Unsqueeze" : "Squeeze");
  if (site.b.shape(origin).is_static() && site.b.type(origin) == site.types[0]) return {origin};
  if (site.has(1) || !axes) return site.Emit(type, 1, site.inputs);
  return site.Emit(type, 1, {site.input(0), site.b.List(*axes)});
}

Values ExportSqueeze(const Squeeze& op, const Site& site) {
  return EmitWithAxes("Squeeze", op.axes, site);
}

Values ExportUnsqueeze(const Unsqueeze& op, const Site& site) {
  return EmitWithAxes("Unsqueeze", op.axes, site);
}

Values ExportTranspose(const Transpose& op, const Site& site) {
  Ints order = op.order;
  if (order.empty()) order = AxisRange(-site.shape(0).rank(), 0);
  if (op.order.empty()) absl::c_reverse(order);
  for (int64_t& axis : order) axis += axis < 0 ? std::ssize(order) : 0;
  return site.Emit("Transpose", 1, {site.input(0), site.b.List(order)});
}

Values ExportDepthToSpace(const DepthToSpace& op, const Site& site) {
  return site.Emit(
      op.inverse ? "SpaceToDepth" : "DepthToSpace", 1, site.inputs,
      {{"block_size", op.block}, {"mode", op.depth_first ? "depth_first" : "blocks_first"}});
}

Values ExportShuffleChannels(const ShuffleChannels& op, const Site& site) {
  return site.Emit("ShuffleChannels", 3, site.inputs, {{"axis", op.axis}, {"group", op.groups}});
}

Values ExportSpaceToBatch(const SpaceToBatch& op, const Site& site) {
  LayerBuilder& b = site.b;
  return site.Emit(op.inverse ? "BatchToSpace" : "SpaceToBatch", 2,
                   {site.input(0), b.List(op.block), b.List(op.begin), b.List(op.end)});
}

Values ExportSlice(const Slice& /*op*/, const Site& site) {
  LayerBuilder& b = site.b;
  const ValueId starts = site.input(1);
  ValueId steps = site.input(4);
  if (steps == kNoValue) {
    const std::optional<int64_t> count = site.shape(1).elements();
    const ElementType type = site.element(1);
    steps = count && *count <= kMaxRank && IsInteger(type)
                ? b.Constant(Tensor::FromIntegers(type, {*count}, Ints(*count, 1)))
                : b.Add(Broadcast(), {b.Scalar(kIndex, 1), b.Add(ShapeOf(), {starts})});
  }
  return site.Emit("Slice", 8, {site.input(0), starts, site.input(2), steps, site.input(3)});
}

Values ExportStridedSlice(const StridedSlice& op, const Site& site) {
  return site.Emit("StridedSlice", 1, site.inputs,
                   {{"begin_mask", op.begin_mask},
                    {"end_mask", op.end_mask},
                    {"new_axis_mask", op.new_axis_mask},
                    {"shrink_axis_mask", op.shrink_axis_mask},
                    {"ellipsis_mask", op.ellipsis_mask}});
}

Values ExportVariadicSplit(const VariadicSplit& op, const Site& site) {
  const auto axis = static_cast<double>(op.axis);
  return site.Emit("VariadicSplit", 1, {site.input(0), site.b.Scalar(kIndex, axis), site.input(1)});
}

// OpenVINO's Split makes only equal parts.
Values ExportSplit(const Split& op, const Site& site) {
  LayerBuilder& b = site.b;
  const ValueId x = site.input(0);
  const ValueId extent = ExtentsAt(b, x, {op.axis});
  const Tensor* known = b.constant(extent);
  if (known != nullptr && known->Integer(0) % op.count == 0) {
    return site.Emit("Split", 1, {x, b.Scalar(kIndex, static_cast<double>(op.axis))},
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

Values ExportConcat(const Concat& op, const Site& site) {
  return site.Emit("Concat", 1, site.inputs, {{"axis", op.axis}});
}

Values ExportBroadcast(const Broadcast& /*op*/, const Site& site) {
  // In its bidirectional mode, OpenVINO does not stretch an extent of 1 to 0.
  if (const std::optional<Ints> extents = site.types[0].shape.extents();
      extents && ElementCount(*extents) == 0) {
    return site.Emit("Broadcast", 3, {site.input(0), site.b.List(*extents)}, {{"mode", "numpy"}});
  }
  return site.Emit("Broadcast", 3, site.inputs, {{"mode", "bidirectional"}});
}

Values ExportTile(const Tile& op, const Site& site) {
  const Shape& shape = site.shape(0);
  if (shape == Shape()) return {site.input(0)};  // OpenVINO would leave it unwritten.
  // With unknown extents it mixes up the layouts of a single channel. Rank 6 has only one layout.
  if ((shape.rank() == 4 || shape.rank() == 5) && !shape.is_static() &&
      (!shape[1].known() || shape[1] == 1)) {
    LayerBuilder& b = site.b;
    const Ints added = AxisRange(0, 6 - shape.rank());
    const ValueId repeats =
        b.Add(Concat{0}, {b.List(Ints(added.size(), 1)), b.ConvertTo(site.input(1), kIndex)});
    const ValueId tiled = b.Add(op, {b.Add(Unsqueeze{added}, {site.input(0)}), repeats});
    return {b.Add(Squeeze{added}, {tiled})};
  }
  return site.Emit("Tile", 1, site.inputs);
}

// Position i of the result is position (i - begin) modulo the extent.
Values ExportWrappingPad(const Site& site) {
  const std::optional<Ints> pads = site.Integers(1);
  if (!pads || absl::c_any_of(*pads, [](int64_t pad) { return pad < 0; })) {
    return site.Lacks("pad that wraps by computed or negative amounts");
  }
  LayerBuilder& b = site.b;
  const auto scalar = [&](int64_t value) { return b.Scalar(kIndex, static_cast<double>(value)); };
  const int64_t rank = std::ssize(*pads) / 2;
  ValueId x = site.input(0);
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

Values ExportPad(const Pad& op, const Site& site) {
  if (op.mode == Pad::Mode::kWrap) return ExportWrappingPad(site);
  LayerBuilder& b = site.b;
  ValueId x = site.input(0);
  ValueId pads = site.input(1);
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
  ValueId fill = op.mode == Pad::Mode::kConstant ? site.input(2) : kNoValue;
  if (fill != kNoValue) fill = AsScalar(b, fill);
  return site.Emit("Pad", 12, {x, halves[0], halves[1], fill},
                   {{"pad_mode", std::string(kPadModeWords[static_cast<int>(op.mode)])}});
}

Values ExportShapeOf(const ShapeOf& op, const Site& site) {
  if (op.start != 0 || op.end) return {};
  return site.Emit("ShapeOf", 3, site.inputs, {{"output_type", "i64"}});
}

Values ExportRange(const Range& /*op*/, const Site& site) {
  const TypeSpelling* type = FindSpelling(site.types[0].element);
  if (type == nullptr) return {};
  Values bounds(site.inputs.begin(), site.inputs.end());
  for (ValueId& bound : bounds) bound = AsScalar(site.b, bound);
  return site.Emit("Range", 4, bounds, {{"output_type", type->attribute}});
}

Values ExportGather(const Gather& op, const Site& site) {
  const ValueId axis = site.b.Scalar(kIndex, static_cast<double>(op.axis));
  return site.Emit("Gather", 8, {site.input(0), site.input(1), axis},
                   {{"batch_dims", op.batch_dims}});
}

// Along the other axes, OpenVINO takes no data that is longer than the indices. A Pad crops it,
// since OpenVINO removes a Slice here.
Values ExportGatherElements(const GatherElements& op, const Site& site) {
  const Shape data = site.shape(0);
  const Shape indices = site.shape(1);
  const int rank = std::min(data.rank(), indices.rank());
  Ints pads(2 * static_cast<size_t>(rank));
  for (int axis = 0; axis < rank; ++axis) {
    if (axis == FromFront(op.axis, rank) || !indices[axis].known() || !data[axis].known()) continue;
    pads[rank + axis] = std::min<int64_t>(indices[axis].value() - data[axis].value(), 0);
  }
  ValueId x = site.input(0);
  if (absl::c_count(pads, 0) != std::ssize(pads)) x = site.b.Add(Pad(), {x, site.b.List(pads)});
  return site.Emit("GatherElements", 6, {x, site.input(1)}, {{"axis", op.axis}});
}

Values ExportGatherNd(const GatherNd& op, const Site& site) {
  return site.Emit("GatherND", 8, site.inputs, {{"batch_dims", op.batch_dims}});
}

Values ExportScatterNd(const ScatterNd& /*op*/, const Site& site) {
  return site.Emit("ScatterNDUpdate", 4, site.inputs);
}

Values ExportTriangle(const Triangle& op, const Site& site) {
  LayerBuilder& b = site.b;
  const ValueId x = site.input(0);
  const auto positions = [&](int64_t axis) {
    const ValueId extent = AsScalar(b, ExtentsAt(b, x, {axis}));
    return b.Add(Range(), {b.Scalar(kIndex, 0), extent, b.Scalar(kIndex, 1)});
  };
  ValueId diagonal = b.Add(Unsqueeze{.axes = {1}}, {positions(-2)});
  if (site.has(1)) diagonal = b.Add(kAdd, {diagonal, b.ConvertTo(site.input(1), kIndex)});
  const Binary keeps = {op.upper ? Binary::Kind::kGreaterEqual : Binary::Kind::kLessEqual};
  return {
      b.Add(Where(), {b.Add(keeps, {positions(-1), diagonal}), x, b.Scalar(site.element(0), 0)})};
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
