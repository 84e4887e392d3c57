// Contractions, attention, pooling and resampling.
#include <cmath>

#include "absl/algorithm/container.h"
#include "lowbit/ir/formats/openvino/layer.h"
#include "lowbit/ir/ops/contraction.h"
#include "lowbit/ir/ops/expansion.h"
#include "lowbit/ir/ops/indexing.h"
#include "lowbit/ir/ops/inference.h"
#include "lowbit/ir/ops/normalization.h"
#include "lowbit/ir/ops/quantization.h"
#include "lowbit/ir/ops/reshaping.h"
#include "lowbit/ir/ops/resize.h"

namespace lowbit::openvino {
namespace {

bool AllAre(const Ints& values, int64_t wanted) {
  return absl::c_all_of(values, [&](int64_t value) { return value == wanted; });
}

Ints UnlessAll(Ints values, int64_t usual) {
  if (AllAre(values, usual)) values.clear();
  return values;
}

Window ReadWindow(ImportCall& layer) {
  Window window = {.strides = UnlessAll(layer.IntList("strides"), 1),
                   .dilations = UnlessAll(layer.IntList("dilations"), 1)};
  const std::string mode = layer.Word("auto_pad", "explicit");
  if (mode == "same_upper" || mode == "auto") {
    window.auto_pad = Window::AutoPad::kSameUpper;
  } else if (mode == "same_lower") {
    window.auto_pad = Window::AutoPad::kSameLower;
  } else if (mode != "valid") {
    window.pads_begin = UnlessAll(layer.IntList("pads_begin"), 0);
    window.pads_end = UnlessAll(layer.IntList("pads_end"), 0);
  }
  return window;
}

bool HasNegativePads(const Window& window) {
  const auto is_negative = [](int64_t pad) { return pad < 0; };
  return absl::c_any_of(window.pads_begin, is_negative) ||
         absl::c_any_of(window.pads_end, is_negative);
}

// Merges the group axis of weights into the next.
ValueId Ungrouped(GraphBuilder& b, ValueId weights, const Ints& grouped) {
  Ints extents(grouped.begin() + 1, grouped.end());
  extents[0] *= grouped[0];
  const Graph& graph = b.graph();
  if (const Tensor* constant = graph.constant(weights)) {
    const ValueId merged = b.Constant(constant->Reshaped(extents));
    if (merged != kNoValue) b.graph().SetName(merged, graph.name(weights));
    return merged;
  }
  if (graph.Match<Reshape>(weights)) weights = graph.input(graph.producer(weights), 0);
  if (graph.shape(weights) == Shape(extents)) return weights;
  return b.Add(Reshape{.shape = extents, .zero_copies = false}, {weights});
}

// Sets the pads that give a deconvolution the extents in its third input.
bool FitPadsToExtents(ImportCall& layer, ValueId weights, Window::AutoPad auto_pad,
                      Convolution& op) {
  const std::optional<Ints> extents = layer.Integers(2);
  const Shape whole =
      op.Infer(layer.builder().operands({layer.input(0), weights})).value_or(TensorType()).shape;
  if (!extents || std::ssize(*extents) + 2 != whole.rank() || !CheckExtents(*extents).ok()) {
    return false;
  }
  for (Ints* list : {&op.window.pads_begin, &op.window.pads_end, &op.output_padding}) {
    list->resize(extents->size());
  }
  for (int axis = 0; axis < std::ssize(*extents); ++axis) {
    if (!whole[axis + 2].known()) return false;
    const int64_t excess = whole[axis + 2].value() - (*extents)[axis];
    if (excess < 0) {
      op.output_padding[axis] -= excess;
      continue;
    }
    // The larger half goes to the other side than in a convolution.
    int64_t begin = 0;
    if (auto_pad == Window::AutoPad::kSameLower) begin = excess / 2;
    if (auto_pad == Window::AutoPad::kSameUpper) begin = excess - excess / 2;
    op.window.pads_begin[axis] += begin;
    op.window.pads_end[axis] += excess - begin;
  }
  return true;
}

// ONNX takes no output padding as long as a stride. What the end pad does not cancel of that is
// zeros, so this moves it out of `op` and into the operand of a Pad.
Ints TakeLongOutputPadding(Convolution& op) {
  const size_t count = op.output_padding.size();
  Ints zeros(2 * (count + 2));
  for (int axis = 0; axis < static_cast<int>(count); ++axis) {
    int64_t& extra = op.output_padding[axis];
    if (extra < op.window.stride(axis)) continue;
    op.window.pads_end.resize(count);
    const int64_t cancelled = std::min(extra, op.window.pads_end[axis]);
    op.window.pads_end[axis] -= cancelled;
    zeros[count + axis + 4] = std::exchange(extra, 0) - cancelled;
  }
  return zeros;
}

Values ImportConvolution(ImportCall& layer, bool grouped, bool transposed) {
  Convolution op = {.transposed = transposed, .window = ReadWindow(layer)};
  if (HasNegativePads(op.window)) return {};
  ValueId weights = layer.input(1);
  if (grouped) {
    const std::optional<Ints> extents = layer.shape(1).extents();
    if (!extents || extents->size() < 2 || ElementCount(*extents) == 0) return {};
    op.groups = extents->front();
    weights = Ungrouped(layer.builder(), weights, *extents);
  }
  if (transposed) {
    op.output_padding = UnlessAll(layer.IntList("output_padding"), 0);
    // Without extents to aim for, OpenVINO's automatic pads are zero.
    const auto auto_pad = std::exchange(op.window.auto_pad, Window::AutoPad::kExplicit);
    if (layer.has(2) && !FitPadsToExtents(layer, weights, auto_pad, op)) return {};
    Builder& b = layer.builder();
    const bool fits = op.Infer(b.operands({layer.input(0), weights})).ok();
    if (const Ints zeros = fits ? TakeLongOutputPadding(op) : Ints(); !AllAre(zeros, 0)) {
      const Values y = layer.AddInCommonType(op, {layer.input(0), weights});
      return y.empty() ? y : layer.Add(Pad(), {y[0], b.List(zeros)});
    }
  }
  return layer.AddInCommonType(op, {layer.input(0), weights});
}

Values ImportMatMul(ImportCall& layer) {
  // Vectors are never transposed.
  const MatMul op = {.transpose_a = layer.Flag("transpose_a", false) && layer.shape(0).rank() != 1,
                     .transpose_b = layer.Flag("transpose_b", false) && layer.shape(1).rank() != 1};
  return layer.AddInCommonType(op, layer.inputs());
}

ValueId AttentionScale(ImportCall& layer) {
  if (layer.has(4)) return layer.input(4);
  Builder& b = layer.builder();
  const Dim depth = layer.shape(0).dims().back();
  const ElementType type = layer.element(0);
  if (depth.known()) return b.Scalar(type, 1 / std::sqrt(static_cast<double>(depth.value())));
  const ValueId extent = b.ConvertTo(b.Add(ShapeOf{.start = -1}, {layer.input(0)}), type);
  return b.Add(kDivide, {b.Scalar(type, 1), b.Add(Unary{Unary::Kind::kSqrt}, {extent})});
}

// Spelt out, so that its two products can be lowered and ONNX can hold it.
Values ImportAttention(ImportCall& layer) {
  const ElementType type = layer.element(0);
  if (!IsFloat(type) || layer.shape(0).rank() < 2 || layer.has(5)) return {};
  Builder& b = layer.builder();
  ValueId scores = b.Add(MatMul{.transpose_b = true}, {layer.input(0), layer.input(1)});
  scores = b.Add(kMultiply, {scores, AttentionScale(layer)});
  ValueId mask = layer.has(3) ? layer.input(3) : kNoValue;
  if (layer.Flag("causal", false)) {
    const ValueId all = b.Add(
        Broadcast(), {b.Scalar(ElementType::kBool, 1), b.Add(ShapeOf{.start = -2}, {scores})});
    mask = b.Add(Triangle{.upper = false}, {all});
  }
  if (b.element(mask) == ElementType::kBool) {
    scores = b.Add(Where(), {mask, scores, b.Scalar(type, RangeOf(type).low)});
  } else if (mask != kNoValue) {
    scores = b.Add(kAdd, {scores, mask});
  }
  return layer.Add(MatMul(), {b.Add(Softmax(), {scores}), layer.input(2)});
}

Values ImportPool(ImportCall& layer, Pool::Kind kind) {
  Pool op = {.kind = kind, .kernel = layer.IntList("kernel"), .window = ReadWindow(layer)};
  const std::string rounding = layer.Word("rounding_type", "floor");
  op.ceil_mode = rounding != "floor" && op.window.auto_pad == Window::AutoPad::kExplicit;
  op.count_padding = kind == Pool::Kind::kAverage && !layer.Flag("exclude-pad", false);
  op.with_indices = layer.outputs().size() == 2 && layer.outputs()[1].used;
  if (op.with_indices && layer.Int("axis", 0) != 0) return {};
  layer.builder().Fail(op.Infer(layer.builder().operands(layer.inputs())).status());
  if (!layer.builder().status().ok()) return {};
  if (rounding == "ceil" && !CeilModesAgree(op, layer.shape(0))) return {};
  if (MayCountOverhang(op) && !PadOverhang(op, layer.shape(0))) return {};
  Values results = layer.Add(op, layer.inputs());
  if (op.with_indices) {
    const std::optional<ElementType> type = layer.Element("index_element_type", "i64");
    results[1] = layer.builder().ConvertTo(results[1], type.value_or(ElementType::kI64));
  }
  return results;
}

// Whether no axis is known to shrink, or might.
bool OnlyGrows(const Resize& op, const Shape& before, const Shape& after) {
  if (!op.scales.empty()) return absl::c_all_of(op.scales, [](double s) { return s >= 1; });
  if (!before.ranked() || before.rank() != after.rank()) return false;
  for (int axis = 0; axis < before.rank(); ++axis) {
    const bool resized = op.axes.empty() || absl::c_linear_search(op.axes, axis) ||
                         absl::c_linear_search(op.axes, axis - before.rank());
    if (resized && !(before[axis].known() && after[axis].known() &&
                     before[axis].value() <= after[axis].value())) {
      return false;
    }
  }
  return true;
}

// OpenVINO copies an axis that its scale is too small to lengthen.
void DropIdleScales(Resize& op, const Shape& x) {
  for (size_t i = 0; i < op.scales.size(); ++i) {
    const int64_t listed = i < op.axes.size() ? op.axes[i] : static_cast<int64_t>(i);
    const absl::StatusOr<int> axis = NormalizeAxis(listed, x.rank());
    if (!axis.ok() || !x[*axis].known()) continue;
    const auto extent = static_cast<float>(x[*axis].value());
    if (std::floor(extent * static_cast<float>(op.scales[i])) == extent) op.scales[i] = 1;
  }
}

// Adds the Resize of `x` with the scales or sizes at `port`.
ValueId AddResize(ImportCall& layer, Resize& op, ValueId x, bool by_scales, int port) {
  Builder& b = layer.builder();
  const Tensor* constant = layer.Constant(port);
  if (constant == nullptr || constant->size() > kMaxRank) {
    return by_scales ? b.Add(op, {x, b.ConvertTo(layer.input(port), ElementType::kF32)})
                     : b.Add(op, {x, kNoValue, layer.Indices(port)});
  }
  if (by_scales) op.scales = constant->ToReals();
  if (!by_scales) op.sizes = constant->ToIntegers();
  DropIdleScales(op, b.shape(x));
  return b.Add(op, {x});
}

Values ImportInterpolate(ImportCall& layer) {
  const bool oldest = layer.version() < 4;
  const std::string mode_word = layer.Word("mode", "nearest");
  const auto mode =
      FromWord<Resize::Mode>(mode_word == "linear" ? "linear_onnx" : mode_word, kResizeModeWords);
  std::string coordinates_word = layer.Word("coordinate_transformation_mode", "half_pixel");
  if (oldest) coordinates_word = layer.Flag("align_corners", true) ? "align_corners" : "asymmetric";
  const auto coordinates = FromWord<Resize::Coordinates>(coordinates_word, kCoordinatesWords);
  // "simple" rounds down, but up along an axis that shrinks.
  const std::string rounding = layer.Word("nearest_mode", oldest ? "simple" : "round_prefer_floor");
  const auto nearest =
      FromWord<Resize::Nearest>(rounding == "simple" ? "floor" : rounding, kNearestWords);
  const int axes_port = layer.version() < 11 ? 3 : 2;
  const std::optional<Ints> axes =
      layer.has(axes_port) ? layer.Integers(axes_port) : layer.IntList("axes");
  if (!mode || !coordinates || !nearest || !axes || layer.Flag("antialias", false) ||
      !AllAre(layer.IntList("pads_begin"), 0) || !AllAre(layer.IntList("pads_end"), 0)) {
    return {};
  }
  Resize op = {.mode = *mode,
               .coordinates = *coordinates,
               .nearest = *nearest,
               .cubic_coefficient = layer.Real("cube_coeff", -0.75),
               .axes = *axes};
  const bool by_scales = layer.Word("shape_calculation_mode", "sizes") == "scales";
  // OpenVINO rounds the integers that it interpolates, and Resize truncates them.
  Builder& b = layer.builder();
  const bool rounds = IsInteger(layer.element(0)) && mode != Resize::Mode::kNearest;
  const ValueId x = rounds ? b.ConvertTo(layer.input(0), ElementType::kF32) : layer.input(0);
  ValueId y = AddResize(layer, op, x, by_scales, by_scales && layer.version() < 11 ? 2 : 1);
  if (rounds) y = b.Add(Quantize{.type = layer.element(0)}, {y, b.Scalar(ElementType::kF32, 1)});
  const TensorType type = b.type(y);
  if (rounding == "simple" && mode == Resize::Mode::kNearest &&
      !OnlyGrows(op, layer.shape(0), type.shape)) {
    return {};
  }
  // OpenVINO adds a little before it rounds a scaled extent down.
  if (by_scales && !layer.outputs().empty() && !Merge(type, layer.outputs()[0].declared).ok()) {
    return {};
  }
  return {y};
}

}  // namespace

void AddNetworkImporters(Importers& importers) {
  for (const bool grouped : {false, true}) {
    for (const bool transposed : {false, true}) {
      importers.Add(ConvolutionType(grouped, transposed), [=](ImportCall& layer) {
        return ImportConvolution(layer, grouped, transposed);
      });
    }
  }
  importers.Add("MatMul", ImportMatMul);
  importers.Add("ScaledDotProductAttention", ImportAttention);
  importers.Add("MaxPool", [](ImportCall& layer) { return ImportPool(layer, Pool::Kind::kMax); });
  importers.Add("AvgPool",
                [](ImportCall& layer) { return ImportPool(layer, Pool::Kind::kAverage); });
  importers.Add("Interpolate", ImportInterpolate);
}

}  // namespace lowbit::openvino
