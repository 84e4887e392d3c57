// Pooling, resampling and recurrent layers.
#include "absl/algorithm/container.h"
#include "lowbit/ir/formats/openvino/layer_builder.h"
#include "lowbit/ir/ops/expansion.h"
#include "lowbit/ir/ops/indexing.h"
#include "lowbit/ir/ops/inference.h"
#include "lowbit/ir/ops/recurrent.h"
#include "lowbit/ir/ops/reshaping.h"
#include "lowbit/ir/ops/resize.h"
#include "lowbit/ir/ops/slicing.h"

namespace lowbit::openvino {
namespace {

// Pads with zeros first. The pool's own padding is then just the overhang, and is not counted.
Values ExportOverhangingAverage(const Pool& op, const ExportCall& call) {
  Pool inner = op;
  if (!PadOverhang(inner, call.shape(0))) {
    return call.Lacks("average of unknown extents that counts padding but no overhang");
  }
  const int64_t count = std::ssize(op.kernel);
  const Ints begin = OrElse(op.window.pads_begin, count, 0);
  const Ints end = OrElse(op.window.pads_end, count, 0);
  Ints pads(2 * (count + 2));
  for (int64_t i = 0; i < count; ++i) {
    pads[i + 2] = begin[i];
    pads[count + i + 4] = std::min(end[i], inner.window.pads_end[i]);
    inner.window.pads_end[i] -= pads[count + i + 4];
  }
  inner.window.pads_begin.clear();
  inner.count_padding = false;
  return {call.b.Add(inner, {call.b.Add(Pad(), {call.input(0), call.b.List(pads)})})};
}

// Ceil mode allows a window that is larger than its padded data. OpenVINO refuses one.
bool MayExceedData(const Pool& op, const Shape& x) {
  if (!op.ceil_mode || op.window.auto_pad != Window::AutoPad::kExplicit) return false;
  return absl::c_any_of(op.Geometry(x).value_or(WindowAxes()), [](const WindowAxis& axis) {
    const int64_t least = axis.input.known() ? axis.input.value() : 1;
    return least + axis.pad_begin + axis.pad_end < axis.span();
  });
}

// The oldest version of the layer that can do the job, since more releases run it.
Values ExportPool(const Pool& op, const ExportCall& call) {
  if (MayCountOverhang(op)) return ExportOverhangingAverage(op, call);
  if (Pool padded = op; MayExceedData(op, call.shape(0)) && PadOverhang(padded, call.shape(0))) {
    padded.count_padding = false;  // If it counted any, it had none.
    return call.b.AddMulti(padded, call.inputs);
  }
  const bool average = op.kind == Pool::Kind::kAverage;
  const bool dilated = absl::c_any_of(op.window.dilations, [](int64_t d) { return d != 1; });
  const bool ceil = op.ceil_mode && op.window.auto_pad == Window::AutoPad::kExplicit;
  const bool as_torch = ceil && !CeilModesAgree(op, call.shape(0));
  int version = as_torch ? 14 : 1;
  if (dilated || op.with_indices) version = std::max(version, average ? 16 : 8);

  const bool has_indices = !average && version > 1;
  Attributes attributes =
      WindowAttributes(op.window, std::ssize(op.kernel), dilated || has_indices);
  attributes.push_back({"kernel", op.kernel});
  attributes.push_back({"rounding_type", as_torch ? "ceil_torch" : ceil ? "ceil" : "floor"});
  if (average) attributes.push_back({"exclude-pad", Flag(!op.count_padding)});
  ResultTypes types = {call.types[0]};
  if (has_indices) {
    attributes.push_back({"index_element_type", "i64"});
    attributes.push_back({"axis", int64_t{0}});
    types.push_back({ElementType::kI64, call.types[0].shape});
  }
  Values results = call.b.Layer(average ? "AvgPool" : "MaxPool", version, call.inputs,
                                std::move(attributes), types);
  results.resize(call.types.size());
  return results;
}

// OpenVINO copies an axis that a scale is too small to lengthen, where Resize still resamples it.
bool ResamplesInPlace(const Resize& op, const ExportCall& call) {
  if (op.coordinates == Resize::Coordinates::kAlignCorners) return false;
  const Shape x = call.shape(0);
  return absl::c_any_of(
      op.ResizedAxes(call.b.operands(call.inputs)).value_or(Ints()), [&](int64_t axis) {
        return x[axis].known() && x[axis].value() > 1 && x[axis] == call.types[0].shape[axis];
      });
}

Values ExportResize(const Resize& op, const ExportCall& call) {
  const std::string coordinates = WordOf(op.coordinates, kCoordinatesWords);
  if (coordinates.empty()) return call.Lacks("resize with symmetric half-pixel coordinates");
  if (op.exclude_outside && op.mode == Resize::Mode::kCubic) {
    return call.Lacks("cubic resize that excludes what lies outside");
  }
  if (ResamplesInPlace(op, call)) return call.Lacks("resize by a scale that keeps the extent");
  LayerBuilder& b = call.b;
  // OpenVINO rounds the integers that it interpolates, and Resize truncates them.
  if (const ElementType type = call.element(0);
      IsInteger(type) && op.mode != Resize::Mode::kNearest) {
    const ValueId reals = b.ConvertTo(call.input(0), ElementType::kF32);
    const Interval range = RangeOf(type);
    const ValueId y = b.Add(
        Clamp(), {b.Add(op, {reals, call.input(1), call.input(2)}),
                  b.Scalar(ElementType::kF32, range.low), b.Scalar(ElementType::kF32, range.high)});
    return {b.ConvertTo(y, type)};
  }
  // Exporters pass an empty list for the one that they do not use.
  const bool given_scales = call.has(1) && call.shape(1).elements() != 0;
  ValueId amounts = call.input(given_scales ? 1 : 2);
  if (!op.sizes.empty()) amounts = b.List(op.sizes);
  if (!op.scales.empty()) {
    amounts = b.Constant(Tensor::FromReals(ElementType::kF32, {std::ssize(op.scales)}, op.scales));
  }
  Ints axes = op.axes;
  for (int64_t& axis : axes) axis += axis < 0 ? call.shape(0).rank() : 0;
  const bool by_scales = given_scales || !op.scales.empty();
  return call.Emit("Interpolate", 11,
                   {call.input(0), amounts, axes.empty() ? kNoValue : b.List(axes)},
                   {{"mode", WordOf(op.mode, kResizeModeWords)},
                    {"shape_calculation_mode", by_scales ? "scales" : "sizes"},
                    {"coordinate_transformation_mode", coordinates},
                    {"nearest_mode", WordOf(op.nearest, kNearestWords)},
                    {"antialias", "false"},
                    {"pads_begin", "0"},
                    {"pads_end", "0"},
                    {"cube_coeff", op.cubic_coefficient}});
}

// OpenVINO holds the sum of our two biases, but for the last gate of a linear_before_reset GRU.
ValueId OneBias(LayerBuilder& b, const Recurrent& op, ValueId bias) {
  if (!op.linear_before_reset) {
    const Values halves = b.AddMulti(Split{.axis = 1, .count = 2}, {bias});
    return b.Add(kAdd, {halves[0], halves[1]});
  }
  const int64_t hidden = op.hidden_size;
  const Values parts = b.AddMulti(VariadicSplit{.axis = 1, .count = 4},
                                  {bias, b.List({2 * hidden, hidden, 2 * hidden, hidden})});
  return b.Add(Concat{.axis = 1}, {b.Add(kAdd, {parts[0], parts[2]}), parts[1], parts[3]});
}

// (x, h, [c], lengths, w, r, bias), with the batch first and LSTM gates in the order f, i, c, o.
Values SequenceOperands(const Recurrent& op, const ExportCall& call, int64_t directions) {
  LayerBuilder& b = call.b;
  const bool lstm = op.cell == Recurrent::Cell::kLstm;
  const ValueId x = call.input(0);
  const ValueId batch = ExtentsAt(b, x, {1});
  const auto zeros = [&](ValueId shape) {
    return b.Add(Broadcast(), {b.Scalar(call.element(0), 0), shape});
  };
  const auto batch_first = [&](int port) {
    return call.has(port) ? b.Add(Transpose{{1, 0, 2}}, {call.input(port)})
                          : zeros(b.Add(Concat(), {batch, b.List({directions, op.hidden_size})}));
  };
  Values operands = {batch_first(0), batch_first(5)};
  if (lstm) operands.push_back(batch_first(6));
  operands.push_back(call.has(4) ? call.input(4)
                                 : b.Add(Broadcast(), {ExtentsAt(b, x, {0}), batch}));
  const ValueId bias =
      call.has(3) ? call.input(3) : zeros(b.List({directions, (lstm ? 8 : 6) * op.hidden_size}));
  const ValueId order = lstm ? b.List(BlockIndices({2, 0, 3, 1}, op.hidden_size)) : kNoValue;
  for (const ValueId gates : {call.input(1), call.input(2), OneBias(b, op, bias)}) {
    operands.push_back(lstm ? b.Add(Gather{.axis = 1}, {gates, order}) : gates);
  }
  return operands;
}

Values ExportRecurrent(const Recurrent& op, const ExportCall& call) {
  const bool lstm = op.cell == Recurrent::Cell::kLstm;
  const int64_t directions = op.direction == Recurrent::Direction::kBidirectional ? 2 : 1;
  const Shape x = WithRank(call.shape(0), 3);
  ResultTypes types(call.types.size(), {call.element(0), {x[1], directions, op.hidden_size}});
  types[0].shape = {x[1], directions, x[0], op.hidden_size};
  Attributes attributes = {{"direction", WordOf(op.direction, kDirectionWords)},
                           {"hidden_size", op.hidden_size},
                           {"activations", lstm ? "sigmoid,tanh,tanh" : "sigmoid,tanh"},
                           {"clip", "0"}};
  if (!lstm) attributes.push_back({"linear_before_reset", Flag(op.linear_before_reset)});
  Values results =
      call.b.Layer(lstm ? "LSTMSequence" : "GRUSequence", 5, SequenceOperands(op, call, directions),
                   std::move(attributes), types);
  for (size_t i = 0; i < results.size(); ++i) {
    results[i] = call.b.Add(Transpose{i == 0 ? Ints{2, 1, 0, 3} : Ints{1, 0, 2}}, {results[i]});
  }
  return results;
}

}  // namespace

void AddStructuredExporters(Exporters& exporters) {
  exporters.Add(ExportPool);
  exporters.Add(ExportResize);
  exporters.Add(ExportRecurrent);
}

}  // namespace lowbit::openvino
