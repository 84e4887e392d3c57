// Layers that rearrange, cut, join and index tensors.
#include <cmath>

#include "absl/algorithm/container.h"
#include "lowbit/ir/formats/openvino/layer.h"
#include "lowbit/ir/ops/expansion.h"
#include "lowbit/ir/ops/indexing.h"
#include "lowbit/ir/ops/inference.h"
#include "lowbit/ir/ops/reshaping.h"
#include "lowbit/ir/ops/slicing.h"

namespace lowbit::openvino {
namespace {

// The extent of `axis`, which may count from the end. Unknown if there is no such axis.
Dim ExtentOf(const Shape& shape, int64_t axis) {
  const absl::StatusOr<int> index = NormalizeAxis(axis, shape.rank());
  return index.ok() ? shape[*index] : Dim();
}

Values ImportReshape(ImportCall& layer) {
  Reshape op = {.zero_copies = layer.Flag("special_zero", false)};
  const std::optional<Ints> extents = layer.Integers(1);
  // A computed shape stays computed, so that OpenVINO can still resize the model's inputs.
  if (!extents || layer.Constant(1) == nullptr) {
    return layer.Add(op, {layer.input(0), layer.IndexList(1)});
  }
  // Beside an extent of 0, any number would do for -1.
  if (!op.zero_copies && absl::c_linear_search(*extents, 0) && absl::c_linear_search(*extents, -1))
    return {};
  op.shape = *extents;
  return layer.Add(op, {layer.input(0)});
}

Values ImportSqueeze(ImportCall& layer) {
  const Shape x = layer.shape(0);
  std::optional<Ints> axes = layer.has(1) ? layer.Axes(1, x.rank()) : Ints();
  if (!axes) return layer.Add(Squeeze(), {layer.input(0), layer.IndexList(1)});
  if (axes->empty() || x == Shape()) return layer.Add(Squeeze(), {layer.input(0)});
  // OpenVINO passes over an axis whose extent is not 1.
  Ints kept;
  for (const int64_t axis : *axes) {
    const Dim extent = ExtentOf(x, axis);
    if (!extent.known() && layer.Flag("allow_axis_skip", false)) return {};
    if (!extent.known() || extent.value() == 1) kept.push_back(axis);
  }
  if (kept.empty()) return layer.Add(Identity(), {layer.input(0)});
  return layer.Add(Squeeze{.axes = kept}, {layer.input(0)});
}

Values ImportUnsqueeze(ImportCall& layer) {
  const std::optional<Ints> axes = layer.Axes(1, 0);
  return layer.Add(Unsqueeze{.axes = axes.value_or(Ints())},
                   {layer.input(0), axes ? kNoValue : layer.IndexList(1)});
}

Values ImportTranspose(ImportCall& layer) {
  const std::optional<Ints> order = layer.Integers(1);
  return order ? layer.Add(Transpose{.order = *order}, {layer.input(0)}) : Values();
}

Values ImportDepthToSpace(ImportCall& layer, bool inverse) {
  return layer.Add(DepthToSpace{.inverse = inverse,
                                .block = layer.Int("block_size", 1),
                                .depth_first = layer.Word("mode", "") == "depth_first"},
                   layer.inputs());
}

Values ImportSpaceToBatch(ImportCall& layer, bool inverse) {
  const std::optional<Ints> block = layer.Integers(1);
  const std::optional<Ints> begin = layer.Integers(2);
  const std::optional<Ints> end = layer.Integers(3);
  if (!block || !begin || !end) return {};
  return layer.Add(SpaceToBatch{inverse, *block, *begin, *end}, {layer.input(0)});
}

Values ImportSlice(ImportCall& layer) {
  return layer.Add(Slice(), {layer.input(0), layer.Indices(1), layer.Indices(2),
                             layer.has(4) ? layer.Indices(4) : kNoValue, layer.Indices(3)});
}

Values ImportReverse(ImportCall& layer) {
  const std::optional<Ints> axes = layer.Axes(1, layer.shape(0).rank());
  if (!axes || layer.Word("mode", "index") != "index") return {};
  Builder& b = layer.builder();
  const ValueId back = b.List(Ints(axes->size(), -1));
  return layer.Add(
      Slice(), {layer.input(0), back, b.List(Ints(axes->size(), INT64_MIN)), b.List(*axes), back});
}

Values ImportStridedSlice(ImportCall& layer) {
  const StridedSlice op = {layer.IntList("begin_mask"), layer.IntList("end_mask"),
                           layer.IntList("new_axis_mask"), layer.IntList("shrink_axis_mask"),
                           layer.IntList("ellipsis_mask")};
  return layer.Add(op, {layer.input(0), layer.Indices(1), layer.Indices(2),
                        layer.has(3) ? layer.Indices(3) : kNoValue});
}

Values ImportSplit(ImportCall& layer) {
  const std::optional<int64_t> axis = layer.Integer(1);
  const int64_t count = layer.Int("num_splits");
  if (count != std::ssize(layer.outputs())) {
    layer.builder().Fail(
        Invalid("num_splits is ", count, ", but it has ", layer.outputs().size(), " outputs"));
  }
  return axis ? layer.Add(Split{.axis = *axis, .count = count}, {layer.input(0)}) : Values();
}

Values ImportVariadicSplit(ImportCall& layer) {
  const std::optional<int64_t> axis = layer.Integer(1);
  if (!axis) return {};
  return layer.Add(VariadicSplit{.axis = *axis, .count = std::ssize(layer.outputs())},
                   {layer.input(0), layer.Indices(2)});
}

Values ImportBroadcast(ImportCall& layer) {
  const std::string mode = layer.Word("mode", "numpy");
  if (mode != "numpy" && mode != "bidirectional") return {};
  return layer.Add(Broadcast(), {layer.input(0), layer.IndexList(1)});
}

// The shorter of the shape and the repeats gets leading ones.
Values ImportTile(ImportCall& layer) {
  const std::optional<int64_t> count = layer.shape(1).elements();
  const Shape x = layer.shape(0);
  if (!count || !x.ranked() || *count > kMaxRank) return {};
  // To OpenVINO a negative count is 0.
  if (absl::c_any_of(layer.Integers(1).value_or(Ints()), [](int64_t n) { return n < 0; }))
    return {};
  Builder& b = layer.builder();
  ValueId data = layer.input(0);
  ValueId repeats = layer.IndexList(1);
  if (*count < x.rank()) repeats = b.Add(Concat(), {b.List(Ints(x.rank() - *count, 1)), repeats});
  if (*count > x.rank()) {
    data = b.Add(Unsqueeze{.axes = AxisRange(0, *count - x.rank())}, {data});
  }
  return layer.Add(Tile(), {data, repeats});
}

Values ImportPad(ImportCall& layer) {
  const auto mode = FromWord<Pad::Mode>(layer.Word("pad_mode", "constant"), kPadModeWords);
  if (!mode) return {};
  Builder& b = layer.builder();
  std::optional<Ints> begin = layer.Integers(1);
  const std::optional<Ints> end = layer.Integers(2);
  if (begin && end) begin->insert(begin->end(), end->begin(), end->end());
  const ValueId pads =
      begin && end ? b.List(*begin) : b.Add(Concat(), {layer.Indices(1), layer.Indices(2)});
  if (mode == Pad::Mode::kConstant) {
    return layer.Add(Pad(), {layer.input(0), pads, layer.has(3) ? layer.input(3) : kNoValue});
  }
  // OpenVINO copies from all the data, and crops afterwards. Older layers cannot crop.
  const auto signs = layer.version() < 12 ? std::nullopt : SplitMixedPads(b, pads);
  if (!signs) return layer.Add(Pad{*mode}, {layer.input(0), pads});
  return layer.Add(Pad(), {b.Add(Pad{*mode}, {layer.input(0), signs->added}), signs->cropped});
}

Values ImportShapeOf(ImportCall& layer) {
  const std::optional<ElementType> type = layer.Element("output_type", "i64");
  if (!type) return {};
  return {layer.builder().ConvertTo(layer.builder().Add(ShapeOf(), layer.inputs()), *type)};
}

Values ImportRange(ImportCall& layer) {
  Values bounds = layer.inputs();
  if (layer.Has("output_type")) {
    const std::optional<ElementType> type = layer.Element("output_type");
    if (!type || (IsInteger(*type) && std::fabs(layer.Scalar(2).value_or(1)) < 1)) return {};
    for (ValueId& bound : bounds) bound = layer.builder().ConvertTo(bound, *type);
  }
  return layer.Add(Range(), bounds);
}

Values ImportGather(ImportCall& layer) {
  const std::optional<int64_t> axis = layer.Integer(2);
  Gather op = {.axis = axis.value_or(0), .batch_dims = layer.Int("batch_dims", 0)};
  if (!axis || (op.batch_dims < 0 && !layer.shape(1).ranked())) return {};
  if (op.batch_dims < 0) op.batch_dims += layer.shape(1).rank();
  const Dim extent = ExtentOf(layer.shape(0), *axis);
  const Tensor* indices = layer.Constant(1);
  const auto is_inside = [&](int64_t i) { return -extent.value() <= i && i < extent.value(); };
  op.zero_outside = layer.version() >= 8 && !(extent.known() && indices != nullptr &&
                                              absl::c_all_of(indices->ToIntegers(), is_inside));
  return layer.Add(op, {layer.input(0), layer.Indices(1)});
}

Values ImportGatherNd(ImportCall& layer) {
  const int64_t batch_dims = layer.Int("batch_dims", 0);
  // Before opset8 the batch axes were flattened into one.
  if (batch_dims > 1 && layer.version() < 8) return {};
  return layer.Add(GatherNd{.batch_dims = batch_dims}, {layer.input(0), layer.Indices(1)});
}

Values ImportScatterNd(ImportCall& layer) {
  if (layer.Word("reduction", "none") != "none") return {};
  return layer.Add(ScatterNd(), {layer.input(0), layer.Indices(1), layer.input(2)});
}

}  // namespace

void AddMovementImporters(Importers& importers) {
  importers.Add("Identity",
                [](ImportCall& layer) { return layer.Add(Identity(), layer.inputs()); });
  importers.Add("Reshape", ImportReshape);
  importers.Add("Squeeze", ImportSqueeze);
  importers.Add("Unsqueeze", ImportUnsqueeze);
  importers.Add("Transpose", ImportTranspose);
  importers.Add("DepthToSpace", [](ImportCall& layer) { return ImportDepthToSpace(layer, false); });
  importers.Add("SpaceToDepth", [](ImportCall& layer) { return ImportDepthToSpace(layer, true); });
  importers.Add("SpaceToBatch", [](ImportCall& layer) { return ImportSpaceToBatch(layer, false); });
  importers.Add("BatchToSpace", [](ImportCall& layer) { return ImportSpaceToBatch(layer, true); });
  importers.Add("ShuffleChannels", [](ImportCall& layer) {
    return layer.Add(ShuffleChannels{.axis = layer.Int("axis", 1), .groups = layer.Int("group", 1)},
                     layer.inputs());
  });
  importers.Add("Slice", ImportSlice);
  importers.Add("Reverse", ImportReverse);
  importers.Add("StridedSlice", ImportStridedSlice);
  importers.Add("Split", ImportSplit);
  importers.Add("VariadicSplit", ImportVariadicSplit);
  importers.Add("Concat", [](ImportCall& layer) {
    return layer.AddInCommonType(Concat{.axis = layer.Int("axis")}, layer.inputs());
  });
  importers.Add("Broadcast", ImportBroadcast);
  importers.Add("Tile", ImportTile);
  importers.Add("Pad", ImportPad);
  importers.Add("ShapeOf", ImportShapeOf);
  importers.Add("Range", ImportRange);
  importers.Add("Gather", ImportGather);
  importers.Add("GatherElements", [](ImportCall& layer) {
    return layer.Add(GatherElements{.axis = layer.Int("axis")}, {layer.input(0), layer.Indices(1)});
  });
  importers.Add("GatherND", ImportGatherNd);
  importers.Add("ScatterNDUpdate", ImportScatterNd);
}

}  // namespace lowbit::openvino
