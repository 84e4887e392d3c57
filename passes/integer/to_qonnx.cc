// Quant(x, s, z) is (q - z) * s. So it holds the codes q with the gain 1 / s and the offset z, and
// a Dequantize on the same grid adds nothing to it.
#include <cmath>

#include "lowbit/ir/ops/contraction.h"
#include "lowbit/ir/ops/decomposition.h"
#include "lowbit/ir/ops/inference.h"
#include "lowbit/ir/ops/minifloat.h"
#include "lowbit/ir/ops/narrow_sums.h"
#include "lowbit/ir/ops/quantization.h"
#include "lowbit/ir/ops/thresholds.h"
#include "lowbit/passes/analysis/widths.h"
#include "lowbit/passes/integer/dialects.h"
#include "lowbit/passes/integer/translator.h"
#include "lowbit/passes/quantization/elements.h"
#include "lowbit/passes/quantization/grid.h"
#include "lowbit/passes/quantization/layer.h"

namespace lowbit {
namespace {

std::string RoundingMode(Quantize::Rounding rounding) {
  constexpr const char* kModes[] = {"ROUND", "HALF_UP", "HALF_DOWN", "FLOOR", "CEIL", "DOWN", "UP"};
  return kModes[static_cast<int>(rounding)];
}

// The Quant with the fewest bits that has these levels. Its codes are theirs less `shift`.
struct QuantFormat {
  QuantFormat(const Interval& codes, const Param& zero)
      : bits(CodeType::Holding({0, Width(codes)}).bits) {
    const double count = std::exp2(bits);
    narrow = bits > 1 && Width(codes) == count - 2;
    has_spare_levels = Width(codes) < count - (narrow ? 2 : 1);
    const double least_signed = (narrow ? 1 : 0) - count / 2;
    // One signed bit would mean -1 and 1.
    is_signed = bits > 1 && !zero.Is(codes.low) &&
                (codes.low == least_signed || zero.Is(codes.low - least_signed));
    shift = codes.low - (is_signed ? least_signed : 0);
  }

  std::vector<OpaqueAttribute> Attributes(Quantize::Rounding rounding) const {
    return {{"signed", int64_t{is_signed}},
            {"narrow", int64_t{narrow}},
            {"rounding_mode", RoundingMode(rounding)}};
  }

  int bits;
  bool is_signed;
  bool narrow;
  bool has_spare_levels;
  double shift;
};

class QonnxTranslator final : public Translator {
 public:
  QonnxTranslator(const Graph& old, const Evaluator& evaluator) : Translator(old, evaluator) {}

 private:
  static constexpr auto kNearest = Quantize::Rounding::kHalfEven;

  std::optional<Held> Translate(NodeId node) override {
    const Op& op = old().op(node);
    if (op.As<Quantize>()) return OfQuantize(node);
    if (op.As<FakeQuantize>()) return OfFakeQuantize(node);
    if (op.As<MultiThreshold>()) return OfThresholds(node);
    if (op.As<MatMul>() || op.As<Convolution>()) return OfIntegerLayer(node);
    if (!op.As<Dequantize>()) return std::nullopt;
    const ValueId codes = old().input(node, 0);
    std::optional<Held> result = IsTinyFloat(old().element(codes)) ? OfMinifloats(node)
                                 : constant(held(codes).id)        ? OfWeights(node)
                                                                   : OfSpecialQuantizer(node);
    if (!result && op.As<Dequantize>()->blocks.size != 0) result = OfBlocks(node);
    if (result) result->id = ConvertTo(result->id, old().element(old().output(node)));
    return result;
  }

  ValueId Whole(ValueId value) override {
    return AddQuant(value, 1, 0, RangeOf(ElementType::kI32), kNearest);
  }

  ValueId Data(NodeId node) { return ConvertTo(Plain(old().input(node, 0)), ElementType::kF32); }
  ValueId Number(double value) { return Scalar(ElementType::kF32, value); }

  // The scale or zero point of a Quantize or Dequantize, with one entry for each place in a block.
  std::optional<Param> GridParam(NodeId node, int port) {
    const auto* quantize = old().Match<Quantize>(node);
    const Blocks& blocks = quantize ? quantize->blocks : old().Match<Dequantize>(node)->blocks;
    std::optional<Param> param = Known(old().input(node, port));
    if (!param || blocks.size == 0 || param->is_scalar()) return param;
    const Shape& data = old().shape(old().input(node, 0));
    if (!data.ranked()) return std::nullopt;
    const int axis = FromFront(blocks.axis, data.rank());
    if (!data[axis].known() || data[axis].value() == 0) return std::nullopt;
    if (!param->VariesOn(axis, data.rank())) return param;
    Ints positions(data[axis].value());
    for (int64_t i = 0; i < std::ssize(positions); ++i) positions[i] = i / blocks.size;
    return param->Picked(axis, data.rank(), positions);
  }

  ValueId AddQuant(ValueId x, const Param& scale, const Param& zero, const Interval& codes,
                   Quantize::Rounding rounding) {
    const QuantFormat format(codes, zero);
    const int rank = shape(x).rank();
    if (format.has_spare_levels) {
      const Param top = (codes.high - zero) * scale;
      const auto bound = [&](double sign) {
        return Param::Zip(top, scale,
                          [&](double t, double s) { return s * sign > 0 ? t : sign * kInfinity; });
      };
      if (scale.Hull().high > 0) x = Add(kMinimum, {x, Reals(bound(1), rank)});
      if (scale.Hull().low < 0) x = Add(kMaximum, {x, Reals(bound(-1), rank)});
    }
    return AddCustom("Quant",
                     {x, Reals(scale, rank), Reals(zero - format.shift, rank), Number(format.bits)},
                     format.Attributes(rounding), shape(x));
  }

  std::optional<Held> OfQuantize(NodeId node) {
    const auto& op = *old().Match<Quantize>(node);
    if (!IsInteger(op.type) || BitWidth(op.type) > 32) return std::nullopt;
    const std::optional<Param> scale = GridParam(node, 1);
    const std::optional<Param> zero = GridParam(node, 2);
    // Quant rounds after it adds the zero point, which only some modes hardly notice.
    using enum Quantize::Rounding;
    const bool commutes = op.rounding == kHalfEven || op.rounding == kFloor || op.rounding == kCeil;
    const bool shifts = zero && QuantFormat(op.codes(), *zero).shift != 0;
    if (scale && zero && !scale->Any([](double s) { return s == 0; }) &&
        (op.zero_first ? commutes || !shifts
                       : zero->IsIntegral() && (commutes || (zero->Is(0) && !shifts)))) {
      return Held{AddQuant(Data(node), *scale, *zero, op.codes(), op.rounding), 1 / *scale, *zero};
    }
    if (!commutes) return std::nullopt;
    const auto parameter = [&](int port) {
      const ValueId value = Plain(old().input(node, port));
      if (value == kNoValue) return value;
      return op.blocks.Repeat(*this, ConvertTo(value, ElementType::kF32), Data(node));
    };
    ValueId steps = Add(kDivide, {Data(node), parameter(1)});
    if (const ValueId shift = parameter(2); shift != kNoValue) {
      if (!op.zero_first) steps = AddQuant(steps, 1, 0, RangeOf(ElementType::kI32), op.rounding);
      steps = Add(kAdd, {steps, shift});
    }
    return Held{AddQuant(steps, 1, 0, op.codes(), op.rounding)};
  }

  std::optional<Held> OfFakeQuantize(NodeId node) {
    std::vector<Param> limits;
    for (const ValueId input : old().inputs(node).subspan(1)) {
      const std::optional<Param> limit = Known(input);
      if (!limit) return std::nullopt;
      limits.push_back(*limit);
    }
    const auto top = static_cast<double>(old().Match<FakeQuantize>(node)->levels - 1);
    const Param scale = (limits[1] - limits[0]) / top;
    if (scale.Hull().low <= 0) return std::nullopt;
    const Param zero = SnapDerived(0 - limits[0] / scale);
    const ValueId id = AddQuant(Data(node), scale, zero, {0, top}, kNearest);
    const Param step = (limits[3] - limits[2]) / top;
    const bool same = limits[0] == limits[2] && limits[1] == limits[3];
    const Held result = same ? Held{id} : Held{id, step / scale, zero * step + limits[2]};
    const ElementType type = old().element(old().output(node));
    const bool whole = IsInteger(type) || (step.IsIntegral() && limits[2].IsIntegral());
    if (whole && !step.Any([](double s) { return s == 0; })) return result;
    const ValueId real = Affine(id, result.gain, result.offset);
    return Held{IsInteger(type) ? Whole(real) : ConvertTo(whole ? Whole(real) : real, type)};
  }

  std::optional<Held> OfThresholds(NodeId node) {
    const auto& op = *old().Match<MultiThreshold>(node);
    const ValueId table = Plain(old().input(node, 1));
    if (constant(table) == nullptr || element(table) != ElementType::kF32) return std::nullopt;
    const Tensor thresholds = *constant(table);
    const Interval codes = op.codes(Shape(thresholds.extents()));
    const bool bipolar = op.step == 2 && codes == Interval{-1, 1};
    return Held{AddMultiThreshold(Data(node), thresholds, false, static_cast<double>(op.step),
                                  codes.low, bipolar ? "BIPOLAR" : QonnxDatatype(codes))};
  }

  // Stored codes become the reals that they stand for, behind a Quant that finds them again.
  ValueId QuantizedWeights(ValueId codes, const Param& given_scale, const Param& zero) {
    // A pruned channel is 0 on any grid.
    const Param scale = given_scale.Map([](double s) { return s == 0 ? 1 : s; });
    const ValueId reals = Affine(Affine(Plain(codes), 1, 0 - zero), given_scale, 0);
    const int rank = shape(reals).rank();
    if (zero.is_scalar() && given_scale.Hull().low > 0 && old().constant(codes) != nullptr &&
        IsBipolar(old(), ranges(), codes, zero.scalar())) {
      return AddCustom("BipolarQuant", {reals, Reals(scale, rank)}, {}, shape(reals));
    }
    Interval hull = HullOf(*constant(held(codes).id));
    if (given_scale != scale) hull = Hull(hull, zero.Hull());
    const auto bits = [](const Interval& range) { return CodeType::Holding(range).bits; };
    const bool centers =
        zero.is_scalar() && zero.IsIntegral() && bits(hull - zero.Hull()) <= bits(hull);
    if (centers) hull = hull - zero.Hull();
    // qonnx's tools take a bias for a wide integer, however small its values are.
    const bool is_bias = BitWidth(old().element(codes)) == 32;
    Interval levels = (is_bias ? CodeType{32, true} : CodeType::Holding(hull)).range();
    if (levels.low < std::min(hull.low, 0.0) && !is_bias) ++levels.low;
    return AddQuant(reals, scale, centers ? 0 : zero, levels, kNearest);
  }

  std::optional<Held> OfWeights(NodeId node) {
    const ValueId codes = old().input(node, 0);
    const std::optional<Param> scale = GridParam(node, 1);
    const std::optional<Param> zero = GridParam(node, 2);
    if (std::optional<Held> special = OfSpecialQuantizer(node)) return special;
    if (!scale || !zero || !IsInteger(old().element(codes)) ||
        BitWidth(old().element(codes)) > 32 || constant(held(codes).id)->size() == 0) {
      return std::nullopt;
    }
    return Held{QuantizedWeights(codes, *scale, *zero)};
  }

  std::optional<Held> OfBlocks(NodeId node) {
    const std::optional<Param> scale = GridParam(node, 1);
    const std::optional<Param> zero = GridParam(node, 2);
    if (!scale || !zero) return std::nullopt;
    const Held codes = InFloats(old().input(node, 0));
    return Held{
        Affine(Affine(codes.id, 1, (codes.offset - *zero) / codes.gain), codes.gain * *scale, 0)};
  }

  // A Dequantize of the sign of a value, or of two Quantizes in a row.
  std::optional<Held> OfSpecialQuantizer(NodeId node) {
    const Graph& graph = old();
    const NodeId maker = graph.producer(graph.input(node, 0));
    const std::optional<Param> scale = GridParam(node, 1);
    const std::optional<Param> zero = GridParam(node, 2);
    if (!scale || !zero || graph.inputs(maker).empty()) return std::nullopt;
    const NodeId first = graph.producer(graph.input(maker, 0));
    if (graph.Match<Quantize>(maker) && graph.Match<Quantize>(first)) {
      return OfTruncation(first, maker, {*scale, *zero});
    }
    if (!graph.Match<Where>(maker) || !graph.op(first).Is(Binary{Binary::Kind::kGreaterEqual}) ||
        Known(graph.input(first, 1)) != Param(0) || Known(graph.input(maker, 1)) != *zero + 1 ||
        Known(graph.input(maker, 2)) != *zero - 1 ||
        !IsFloat(graph.element(graph.input(first, 0)))) {
      return std::nullopt;
    }
    const ValueId x = Data(first);
    const ValueId id = AddCustom("BipolarQuant", {x, Reals(*scale, shape(x).rank())}, {}, shape(x));
    NameAfter(id, maker);
    return Held{id};
  }

  // `first` gives whole numbers, of which `second` drops the low bits.
  std::optional<Held> OfTruncation(NodeId first, NodeId second, const Grid& out) {
    const auto& whole = *old().Match<Quantize>(first);
    const auto& op = *old().Match<Quantize>(second);
    const std::optional<Param> scale = GridParam(first, 1);
    const std::optional<Param> zero = GridParam(first, 2);
    const std::optional<Param> divisor = GridParam(second, 1);
    if (!scale || !zero || !divisor || !divisor->is_scalar() || divisor->scalar() <= 0 ||
        whole.type != ElementType::kF32 || whole.low || whole.high || whole.rounding != kNearest ||
        !(whole.zero_first || zero->Is(0)) || old().input(second, 2) != kNoValue ||
        !IsInteger(op.type)) {
      return std::nullopt;
    }
    const double dropped = std::log2(divisor->scalar());
    const QuantFormat format(op.codes(), 0);
    if (dropped != std::floor(dropped) || format.shift != 0 || format.has_spare_levels) {
      return std::nullopt;
    }
    const ValueId x = Data(first);
    const int rank = shape(x).rank();
    Values inputs = {x, Reals(*scale, rank), Reals(*zero, rank), Number(format.bits + dropped)};
    const auto rounds_to_divisor = [&](double ratio) {
      return std::rint(std::log2(ratio)) == dropped;
    };
    if ((out.scale / *scale).All(rounds_to_divisor) && out.zero == *zero / *divisor) {
      inputs.insert(inputs.end(), {Reals(out.scale, rank), Number(format.bits)});
      return Held{AddCustom("Trunc", inputs, format.Attributes(op.rounding), shape(x), 2)};
    }
    // The first version of Trunc neither clamps nor rescales.
    if (format.bits < 32 || out != Grid{*scale, *zero}) return std::nullopt;
    inputs[3] = Number(format.bits);
    inputs.push_back(Number(format.bits - dropped));
    return Held{
        AddCustom("Trunc", inputs, {{"rounding_mode", RoundingMode(op.rounding)}}, shape(x))};
  }

  std::optional<Held> OfMinifloats(NodeId node) {
    const ValueId stored = old().input(node, 0);
    const ElementType type = old().element(stored);
    const auto* format = std::ranges::find(kMinifloatFormats, type, &MinifloatFormat::type);
    const std::optional<Param> scale = GridParam(node, 1);
    if (format == std::end(kMinifloatFormats) || !scale || GridParam(node, 2) != Param(0) ||
        scale->Any([](double s) { return s == 0; })) {
      return std::nullopt;
    }
    const NodeId maker = old().producer(stored);
    const auto* quantize = old().Match<Quantize>(maker);
    std::optional<Param> own_scale = scale;
    ValueId x = kNoValue;
    if (quantize != nullptr && quantize->saturate && GridParam(maker, 2) == Param(0)) {
      own_scale = GridParam(maker, 1);
      x = Data(maker);
    } else if (constant(held(stored).id) != nullptr) {
      x = Affine(Data(node), *scale, 0);
    }
    if (x == kNoValue || !own_scale) return std::nullopt;
    const ValueId id = AddCustom(
        "FloatQuant",
        {x, Reals(*own_scale, shape(x).rank()), Number(BitWidth(type) - 1 - format->mantissa_bits),
         Number(format->mantissa_bits), Number(format->exponent_bias), Number(RangeOf(type).high)},
        {{"has_inf", int64_t{type == ElementType::kF8E5M2}},
         {"has_nan", int64_t{BitWidth(type) == 8}},
         {"has_subnormal", int64_t{1}},
         {"saturation", int64_t{1}},
         {"rounding_mode", RoundingMode(kNearest)}},
        shape(x));
    NameAfter(id, maker);
    return Held{Affine(id, *scale / *own_scale, 0)};
  }

  // The layer in floats, on operands that are 0 at their zero points.
  std::optional<Held> OfIntegerLayer(NodeId node) {
    const LayerOperands in = OperandsOfLayer(old(), node);
    if (!IsInteger(old().element(in.a)) || BitWidth(old().element(in.a)) > 16) return std::nullopt;
    double gain = 1;
    const auto centered = [&](ValueId value, ValueId zero_point) {
      const std::optional<Param> zero = Known(zero_point);
      if (!zero) return Add(kSubtract, {Plain(value), Plain(zero_point)});
      const Tensor* weights = constant(held(value).id);
      if (weights != nullptr && weights->size() > 0) return QuantizedWeights(value, 1, *zero);
      const Held codes = InFloats(value);
      if (!codes.gain.is_scalar()) return Affine(Plain(value), 1, 0 - *zero);
      gain *= codes.gain.scalar();
      return Affine(codes.id, 1, (codes.offset - *zero) / codes.gain);
    };
    const Values operands = {centered(in.a, in.a_zero), centered(in.b, in.b_zero)};
    const auto in_floats = [&](auto op) {
      op.type = ElementType::kUnknown;
      return Add(std::move(op), operands);
    };
    const auto* matmul = old().Match<MatMul>(node);
    ValueId id = matmul ? in_floats(*matmul) : in_floats(*old().Match<Convolution>(node));
    NameAfter(id, node);
    if (in.bias != kNoValue) {
      const ValueId bias = Affine(Plain(in.bias), 1 / gain, 0);
      id = Add(kAdd, {id, AlongAxis(*this, bias, shape(operands[1]).rank() - 2)});
    }
    const ElementType type = old().element(old().output(node));
    return IsInteger(type) ? Held{id, gain} : Held{ConvertTo(Affine(id, gain, 0), type)};
  }
};

}  // namespace

absl::StatusOr<Graph> ToQonnx(Graph graph, const Evaluator& evaluator) {
  LOWBIT_RETURN_IF_ERROR(DecomposeAll(graph, [](const Op& op) {
    return op.As<RequantizedMatMul>() || op.As<RequantizedConvolution>() ||
           op.As<DynamicQuantize>();
  }));
  return QonnxTranslator(graph, evaluator).Run();
}

}  // namespace lowbit
