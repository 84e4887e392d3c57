// Quantizers to integers, and their inverse.
#include <cmath>

#include "absl/algorithm/container.h"
#include "lowbit/ir/formats/openvino/layer_builder.h"
#include "lowbit/ir/ops/inference.h"
#include "lowbit/ir/ops/packed_weights.h"
#include "lowbit/ir/ops/quantization.h"
#include "lowbit/ir/ops/reshaping.h"

namespace lowbit::openvino {
namespace {

constexpr int64_t kByteLevels = 256;

// OpenVINO refuses or miscomputes a FakeQuantize that varies along any axis but the second.
bool VariesOnlyByChannel(const ExportCall& call) {
  return absl::c_all_of(call.inputs.subspan(1), [&](ValueId value) {
    const Shape shape = call.b.shape(value);
    const int axis = 1 - (call.shape(0).rank() - shape.rank());
    return value == kNoValue || shape.elements() == 1 ||
           (call.shape(0).rank() > 1 && axis >= 0 && axis < shape.rank() && shape[axis].known() &&
            shape.elements() == shape[axis].value());
  });
}

// OpenVINO wants one type for the five operands and the result.
Values ExportFakeQuantize(const FakeQuantize& op, const ExportCall& call) {
  // It also moves the codes of one that has fewer levels than a byte.
  if (IsInteger(op.type) && call.b.constant(call.input(0)) == nullptr &&
      (op.levels != kByteLevels || !VariesOnlyByChannel(call))) {
    return {};
  }
  const ElementType result = call.types[0].element;
  ElementType type = call.element(0);
  const auto has_type = [&](ValueId value) { return call.b.element(value) == type; };
  if (type != ElementType::kF64 &&
      !(IsFloat(type) && IsLossless(result, type) && absl::c_all_of(call.inputs, has_type))) {
    type = ElementType::kF32;
  }
  Values operands = {call.b.ConvertTo(call.input(0), type)};
  for (const ValueId limit : call.inputs.subspan(1)) {
    const Tensor* constant = call.b.constant(limit);
    operands.push_back(
        constant == nullptr || has_type(limit)
            ? call.b.ConvertTo(limit, type)
            : call.b.Constant(Tensor::FromReals(type, constant->extents(), constant->ToReals())));
  }
  call.b.holds().fake_quantizer |= !IsInteger(result);
  call.b.holds().quantizer |= op.levels == kByteLevels - 1 || op.levels == kByteLevels;
  const Values levels = call.b.Layer("FakeQuantize", 1, operands,
                                     {{"levels", op.levels}, {"auto_broadcast", "numpy"}},
                                     {{type, call.types[0].shape}});
  return {result == ElementType::kUnknown ? levels[0] : call.b.ConvertTo(levels[0], result)};
}

// The input limits of a FakeQuantize that gives the codes of `op`, ties apart, if there is one.
std::optional<std::pair<Tensor, Tensor>> LimitsOf(const Quantize& op, const Tensor& scale,
                                                  const Tensor& zero) {
  if (scale.size() != 1 && zero.size() != 1 && scale.extents() != zero.extents()) {
    return std::nullopt;
  }
  const Tensor& larger = zero.size() > scale.size() ? zero : scale;
  const Interval codes = op.codes();
  std::vector<double> lows;
  std::vector<double> highs;
  for (int64_t i = 0; i < larger.size(); ++i) {
    const double step = scale.Real(scale.size() == 1 ? 0 : i);
    const double origin = zero.Real(zero.size() == 1 ? 0 : i);
    lows.push_back((codes.low - origin) * step);
    highs.push_back((codes.high - origin) * step);
    if (step <= 0 || !std::isnormal(static_cast<float>(step)) ||
        !std::isfinite(static_cast<float>(highs.back() - lows.back()))) {
      return std::nullopt;
    }
  }
  return std::pair(Tensor::FromReals(ElementType::kF32, larger.extents(), lows),
                   Tensor::FromReals(ElementType::kF32, larger.extents(), highs));
}

// Gives no particular code for NaN, like a FakeQuantize. The decomposition takes a Select for that,
// which OpenVINO miscomputes.
Values ExportAsArithmetic(const Quantize& op, const ExportCall& call) {
  const Arithmetic f(call.b, ElementType::kF32);
  const ValueId zero = f.Widen(call.input(2));
  ValueId x = call.b.Add(kDivide, {f.Widen(call.input(0)), f.Widen(call.input(1))});
  x = f.Apply(Unary::Kind::kRound, f.Apply(Binary::Kind::kAdd, x, op.zero_first ? zero : kNoValue));
  x = f.Apply(Binary::Kind::kAdd, x, op.zero_first ? kNoValue : zero);
  x = call.b.Add(Clamp(), {x, f.Number(op.codes().low), f.Number(op.codes().high)});
  return {call.b.ConvertTo(x, op.type)};
}

// FakeQuantize is what OpenVINO fuses into integer kernels.
Values ExportQuantize(const Quantize& op, const ExportCall& call) {
  LayerBuilder& b = call.b;
  if (!IsInteger(op.type) || BitWidth(op.type) > 16 || op.blocks.size != 0 ||
      op.rounding != Quantize::Rounding::kHalfEven || call.element(0) == ElementType::kF64 ||
      b.constant(call.input(0)) != nullptr) {
    return {};
  }
  const Tensor none = Tensor::Scalar(ElementType::kF32, 0);
  const Tensor* scale = b.constant(call.input(1));
  const Tensor* zero = call.has(2) ? b.constant(call.input(2)) : &none;
  const Interval codes = op.codes();
  if (scale == nullptr || zero == nullptr || scale->size() == 0 || zero->size() == 0 ||
      BitWidth(op.type) != 8 || codes != RangeOf(op.type) || !VariesOnlyByChannel(call)) {
    return ExportAsArithmetic(op, call);
  }
  // It breaks ties towards an even level. Unless `op` counts from one, a Round goes first.
  const bool ties_agree = op.zero_first || absl::c_all_of(zero->ToReals(), [](double origin) {
                            return std::fmod(origin, 2) == 0;
                          });
  const auto limits =
      LimitsOf(op, ties_agree ? *scale : Tensor::Scalar(ElementType::kF32, 1), *zero);
  if (!limits) return ExportAsArithmetic(op, call);
  ValueId x = call.input(0);
  if (!ties_agree) {
    const Arithmetic f(b, ElementType::kF32);
    x = f.Apply(Unary::Kind::kRound, b.Add(kDivide, {f.Widen(x), f.Widen(call.input(1))}));
  }
  return {b.Add(FakeQuantize{.type = op.type},
                {x, b.Constant(limits->first), b.Constant(limits->second),
                 b.Scalar(ElementType::kF32, codes.low), b.Scalar(ElementType::kF32, codes.high)})};
}

// Blocks get an axis of their own, which is how OpenVINO keeps such weights packed.
Values ExportDequantize(const Dequantize& op, const ExportCall& call) {
  const std::optional<ValueId> grouped = AddDequantizeByGroups(call.b, op, call.inputs);
  return grouped ? Values{*grouped} : Values();
}

}  // namespace

void AddQuantizerExporters(Exporters& exporters) {
  exporters.Add(ExportFakeQuantize);
  exporters.Add(ExportQuantize);
  exporters.Add(ExportDequantize);
}

}  // namespace lowbit::openvino
