// Elementwise ops, reductions, normalizations and state.
#include <cmath>

#include "absl/algorithm/container.h"
#include "lowbit/ir/formats/openvino/layer_builder.h"
#include "lowbit/ir/ops/boundary.h"
#include "lowbit/ir/ops/decomposition.h"
#include "lowbit/ir/ops/expansion.h"
#include "lowbit/ir/ops/inference.h"
#include "lowbit/ir/ops/normalization.h"
#include "lowbit/ir/ops/quantization.h"
#include "lowbit/ir/ops/reshaping.h"
#include "lowbit/ir/ops/scanning.h"
#include "lowbit/ir/ops/slicing.h"

namespace lowbit::openvino {
namespace {

template <typename Kind, size_t kCount>
Values EmitListed(const LayerOf<Kind> (&layers)[kCount], Kind kind, const ExportCall& call,
                  ValueSpan operands, const Attributes& attributes = {}) {
  for (const LayerOf<Kind>& layer : layers) {
    if (layer.kind == kind) {
      return call.Emit(layer.type, layer.version, operands, attributes);
    }
  }
  return {};
}

// Types that OpenVINO lacks get our spelling, and are refused when the result's port is written.
std::string TypeWord(ElementType type) {
  const TypeSpelling* spelling = FindSpelling(type);
  return spelling != nullptr ? spelling->attribute : std::string(ToString(type));
}

ValueId EmitConvert(LayerBuilder& b, ValueId x, ElementType type) {
  return b.Layer("Convert", 1, {x}, {{"destination_type", TypeWord(type)}},
                 {{type, b.shape(x)}})[0];
}

// The value of `type` that is nearest to x, as f32. OpenVINO rounds to f16 first, which can carry x
// onto a tie and so to the farther neighbour. The nearer one then lies on the other side of x.
ValueId NearestF8(LayerBuilder& b, ValueId x, ElementType type) {
  const Arithmetic f(b, ElementType::kF32);
  const auto distance = [&](ValueId value) {
    return f.Apply(Unary::Kind::kAbs, b.Add(kSubtract, {x, value}));
  };
  const ValueId first = f.Widen(EmitConvert(b, x, type));
  const ValueId mirrored = b.Add(kAdd, {x, b.Add(kSubtract, {x, first})});
  const ValueId second = f.Widen(EmitConvert(b, mirrored, type));
  return f.Choose(f.Apply(Binary::Kind::kLess, distance(second), distance(first)), second, first);
}

Values ExportConvert(const Convert& op, const ExportCall& call) {
  LayerBuilder& b = call.b;
  ValueId x = call.input(0);
  const ElementType from = call.element(0);
  if ((op.type == ElementType::kF8E4M3 || op.type == ElementType::kF8E5M2) && from != op.type) {
    const bool rounds_once = IsLossless(from, ElementType::kF16);
    if (op.saturate || !rounds_once) x = b.ConvertTo(x, ElementType::kF32);
    // OpenVINO turns large numbers into infinity or NaN.
    if (const Interval range = RangeOf(op.type); op.saturate) {
      x = b.Add(Clamp(), {x, b.Scalar(ElementType::kF32, range.low),
                          b.Scalar(ElementType::kF32, range.high)});
    }
    if (!rounds_once) x = NearestF8(b, x, op.type);
  }
  return {EmitConvert(b, x, op.type)};
}

Values ExportUnary(const Unary& op, const ExportCall& call) {
  if (op.kind == Unary::Kind::kReciprocal) {
    return {call.b.Add(kDivide, {call.b.Scalar(call.element(0), 1), call.input(0)})};
  }
  Attributes attributes;
  if (op.kind == Unary::Kind::kRound) attributes.push_back({"mode", "half_to_even"});
  return EmitListed(kUnaryLayers, op.kind, call, call.inputs, attributes);
}

// OpenVINO would lay a list of slopes along the channels, and never enlarges x.
Values ExportPRelu(const ExportCall& call) {
  LayerBuilder& b = call.b;
  const ValueId x = call.input(0);
  ValueId slope = call.input(1);
  const Shape shape = call.shape(0);
  const Shape slopes = call.shape(1);
  if (slopes.elements() != 1 || slopes.rank() > 1) {
    if (!shape.ranked() || !slopes.ranked() || call.types[0].shape != shape) {
      const ValueId negative = b.Add(Binary{Binary::Kind::kLess}, {x, b.Scalar(b.element(x), 0)});
      return {b.Add(Where(), {negative, b.Add(kMultiply, {x, slope}), x})};
    }
    slope = b.Add(Unsqueeze{.axes = AxisRange(0, shape.rank() - slopes.rank())}, {slope});
  }
  return call.Emit("PReLU", 1, {x, slope});
}

Values ExportBinary(const Binary& op, const ExportCall& call) {
  if (op.kind == Binary::Kind::kPRelu) return ExportPRelu(call);
  LayerBuilder& b = call.b;
  const ElementType type = call.element(0);
  ValueId right = call.input(1);
  if (op.kind == Binary::Kind::kPower && type != ElementType::kUnknown) {
    if (IsInteger(type) && IsFloat(call.element(1))) {
      return {b.ConvertTo(b.Add(op, {b.ConvertTo(call.input(0), call.element(1)), right}), type)};
    }
    right = b.ConvertTo(right, type);
  }
  Attributes attributes = {{"auto_broadcast", "numpy"}};
  if (op.kind == Binary::Kind::kDivide) attributes.push_back({"m_pythondiv", Flag(IsFloat(type))});
  return EmitListed(kBinaryLayers, op.kind, call, {call.input(0), right}, attributes);
}

Values ExportWhere(const Where& /*op*/, const ExportCall& call) {
  return call.Emit("Select", 1, call.inputs, {{"auto_broadcast", "numpy"}});
}

Values ExportClamp(const Clamp& /*op*/, const ExportCall& call) {
  const Tensor* low = call.b.constant(call.input(1));
  const Tensor* high = call.b.constant(call.input(2));
  if (low == nullptr || high == nullptr) return {};
  const double min = low->Real(0);
  const double max = high->Real(0);
  if (!std::isfinite(min) || !std::isfinite(max) || min > max) return {};
  return call.Emit("Clamp", 1, {call.input(0)}, {{"min", min}, {"max", max}});
}

Values ExportActivation(const Activation& op, const ExportCall& call) {
  using Kind = Activation::Kind;
  const ValueId x = call.input(0);
  const auto scalar = [&](double value) { return call.b.Scalar(call.element(0), value); };
  if (!IsFloat(call.element(0))) return {};
  switch (op.kind) {
    case Kind::kLeakyRelu:
      return call.Emit("PReLU", 1, {x, scalar(op.alpha)});
    case Kind::kElu:
      return call.Emit("Elu", 1, {x}, {{"alpha", op.alpha}});
    case Kind::kHardSigmoid:
      if (op.alpha == 1.0 / 6 && op.beta == 0.5) return call.Emit("HSigmoid", 5, {x});
      return call.Emit("HardSigmoid", 1, {x, scalar(op.alpha), scalar(op.beta)});
    case Kind::kSwish:
      return call.Emit("Swish", 4, {x, op.alpha == 1 ? kNoValue : scalar(op.alpha)});
    case Kind::kGelu:
    case Kind::kGeluTanh:
      return call.Emit("Gelu", 7, {x},
                       {{"approximation_mode", op.kind == Kind::kGelu ? "ERF" : "TANH"}});
    default:
      return EmitListed(kPlainActivationLayers, op.kind, call, {x});
  }
}

Values ExportFakeConvert(const FakeConvert& op, const ExportCall& call) {
  if (!op.via_f16 || (op.storage != ElementType::kF8E4M3 && op.storage != ElementType::kF8E5M2)) {
    return {};
  }
  return call.Emit("FakeConvert", 13, call.inputs, {{"destination_type", TypeWord(op.storage)}});
}

ValueId AllAxes(LayerBuilder& b, ValueId x) {
  const Shape shape = b.shape(x);
  if (shape.ranked()) return b.List(AxisRange(0, shape.rank()));
  const ValueId rank = AsScalar(b, b.Add(ShapeOf(), {b.Add(ShapeOf(), {x})}));
  return b.Add(Range(), {b.Scalar(ElementType::kI64, 0), rank, b.Scalar(ElementType::kI64, 1)});
}

Values ExportReduce(const Reduce& op, const ExportCall& call) {
  LayerBuilder& b = call.b;
  const ValueId x = call.input(0);
  // OpenVINO has no such reduction of bools, and miscomputes some of bytes.
  const bool selects = op.kind == Reduce::Kind::kMax || op.kind == Reduce::Kind::kMin;
  if (const ElementType type = call.element(0);
      type == ElementType::kBool || (selects && IsInteger(type) && BitWidth(type) == 8)) {
    return {b.ConvertTo(b.Add(op, {b.ConvertTo(x, ElementType::kI32), call.input(1)}), type)};
  }
  ValueId axes = call.input(1);
  if (axes == kNoValue) axes = op.axes ? b.List(*op.axes) : AllAxes(b, x);
  return EmitListed(kReduceLayers, op.kind, call, {x, axes}, {{"keep_dims", Flag(op.keep_dims)}});
}

// Of a TopK layer that prefers the first of equal elements.
Attributes TopKAttributes(int64_t axis, bool largest) {
  return {{"axis", axis},
          {"mode", largest ? "max" : "min"},
          {"sort", "value"},
          {"index_element_type", "i64"},
          {"stable", "true"}};
}

Values ExportArgExtreme(const ArgExtreme& op, const ExportCall& call) {
  LayerBuilder& b = call.b;
  const ValueId x = call.input(0);
  const ValueId one = b.Scalar(ElementType::kI64, 1);
  if (!op.keep_dims) {
    ArgExtreme kept = op;
    kept.keep_dims = true;
    return {b.Add(Squeeze{.axes = Ints{op.axis}}, {b.Add(kept, {x})})};
  }
  if (op.last) {
    ArgExtreme first = op;
    first.last = false;
    const ValueId reversed =
        b.Add(Slice(), {x, b.List({-1}), b.List({INT32_MIN}), b.List({op.axis}), b.List({-1})});
    const ValueId end = b.Add(kSubtract, {ExtentsAt(b, x, {op.axis}), one});
    return {b.Add(kSubtract, {end, b.Add(first, {reversed})})};
  }
  return {b.Layer("TopK", 11, {x, one}, TopKAttributes(op.axis, op.largest),
                  {{call.element(0), call.types[0].shape}, call.types[0]})[1]};
}

Values ExportTopK(const TopK& op, const ExportCall& call) {
  return call.Emit("TopK", 11, {call.input(0), AsScalar(call.b, call.input(1))},
                   TopKAttributes(op.axis, op.largest));
}

Values ExportNonZero(const NonZero& /*op*/, const ExportCall& call) {
  if (call.shape(0) == Shape()) return call.Lacks("NonZero that gives a scalar no coordinates");
  return call.Emit("NonZero", 3, call.inputs, {{"output_type", "i64"}});
}

Values ExportCumulativeSum(const CumulativeSum& op, const ExportCall& call) {
  return call.Emit("CumSum", 3, {call.input(0), AsScalar(call.b, call.input(1))},
                   {{"exclusive", Flag(op.exclusive)}, {"reverse", Flag(op.reverse)}});
}

Values ExportSoftmax(const Softmax& op, const ExportCall& call) {
  return call.Emit(op.log ? "LogSoftmax" : "SoftMax", op.log ? 5 : 8, call.inputs,
                   {{"axis", op.axis}});
}

Values ExportMvn(const Mvn& op, const ExportCall& call) {
  return call.Emit("MVN", 6, {call.input(0), call.b.List(op.axes)},
                   {{"eps", op.epsilon},
                    {"normalize_variance", Flag(op.normalize_variance)},
                    {"eps_mode", op.epsilon_outside_root ? "OUTSIDE_SQRT" : "INSIDE_SQRT"}});
}

Values ExportLayerNorm(const LayerNorm& op, const ExportCall& call) {
  const int rank = call.shape(0).rank();
  if (rank == 0 || call.element(1) != call.element(0)) return {};
  LayerBuilder& b = call.b;
  const Mvn mvn = {.axes = AxisRange(FromFront(op.axis, rank), rank), .epsilon = op.epsilon};
  const ValueId scaled = b.Add(kMultiply, {b.Add(mvn, {call.input(0)}), call.input(1)});
  return {call.has(2) ? b.Add(kAdd, {scaled, call.input(2)}) : scaled};
}

Values ExportNormalizeL2(const NormalizeL2& op, const ExportCall& call) {
  if (op.axes.empty()) return {};
  return call.Emit("NormalizeL2", 1, {call.input(0), call.b.List(op.axes)},
                   {{"eps", op.epsilon}, {"eps_mode", op.epsilon_is_floor ? "max" : "add"}});
}

Values ExportBatchNorm(const BatchNorm& op, const ExportCall& call) {
  const auto is_alike = [&](ValueId value) { return call.b.element(value) == call.element(0); };
  if (call.shape(0).rank() < 2 || !absl::c_all_of(call.inputs, is_alike)) return {};
  return call.Emit("BatchNormInference", 5, call.inputs, {{"epsilon", op.epsilon}});
}

Values ExportReadState(const ReadState& op, const ExportCall& call) {
  return call.Emit("ReadValue", 6, call.inputs,
                   {{"variable_id", op.variable},
                    {"variable_type", TypeWord(call.types[0].element)},
                    {"variable_shape", PrintShape(call.types[0].shape)}});
}

Values ExportWriteState(const WriteState& op, const ExportCall& call) {
  call.b.Layer("Assign", 6, call.inputs, {{"variable_id", op.variable}},
               {call.b.type(call.input(0))});
  return {};
}

}  // namespace

void AddMathExporters(Exporters& exporters) {
  exporters.Add(ExportConvert);
  exporters.Add(ExportUnary);
  exporters.Add(ExportBinary);
  exporters.Add(ExportWhere);
  exporters.Add(ExportClamp);
  exporters.Add(ExportActivation);
  exporters.Add(ExportFakeConvert);
  exporters.Add(ExportReduce);
  exporters.Add(ExportArgExtreme);
  exporters.Add(ExportTopK);
  exporters.Add(ExportNonZero);
  exporters.Add(ExportCumulativeSum);
  exporters.Add(ExportSoftmax);
  exporters.Add(ExportMvn);
  exporters.Add(ExportLayerNorm);
  exporters.Add(ExportNormalizeL2);
  exporters.Add(ExportBatchNorm);
  exporters.Add(ExportReadState);
  exporters.Add(ExportWriteState);
}

}  // namespace lowbit::openvino
