// QONNX's quantizers, as integer codes behind a Dequantize.
#include <cmath>
#include <numbers>

#include "absl/algorithm/container.h"
#include "absl/strings/match.h"
#include "lowbit/ir/formats/onnx/node_reader.h"
#include "lowbit/ir/ops/elementwise.h"
#include "lowbit/ir/ops/minifloat.h"
#include "lowbit/ir/ops/quantization.h"

namespace lowbit::onnx {
namespace {

using enum ElementType;

constexpr Binary kPower{Binary::Kind::kPower};

Quantize::Rounding ReadRounding(NodeReader& n, absl::string_view fallback) {
  using enum Quantize::Rounding;
  static constexpr std::pair<absl::string_view, Quantize::Rounding> kModes[] = {
      {"ROUND", kHalfEven},   {"HALF_EVEN", kHalfEven},
      {"HALF_UP", kHalfAway}, {"HALF_DOWN", kHalfTowardZero},
      {"FLOOR", kFloor},      {"CEIL", kCeil},
      {"DOWN", kTowardZero},  {"ROUND_TO_ZERO", kTowardZero},
      {"UP", kAway}};
  const absl::string_view name = n.attributes().TextOr("rounding_mode", fallback);
  for (const auto& [known, mode] : kModes) {
    if (absl::EqualsIgnoreCase(name, known)) return mode;
  }
  n.Fail(Invalid("unknown rounding mode '", name, "'"));
  return kHalfEven;
}

ElementType RealType(NodeReader& n) {
  const ElementType type = n.input_type(0).element;
  return IsFloat(type) ? type : kF32;
}

ValueId Real(NodeReader& n, int port) { return n.ConvertTo(n.ScalarIfSingle(port), RealType(n)); }
ValueId Number(NodeReader& n, double value) { return n.Scalar(RealType(n), value); }

// The shape of a constant scale or zero point: a scalar, or of the data's rank.
Ints ParameterExtents(NodeReader& n, const Tensor& tensor) {
  if (tensor.size() == 1) return {};
  Ints extents = tensor.extents();
  extents.insert(extents.begin(), std::max(n.input_type(0).rank() - tensor.rank(), 0), 1);
  return extents;
}

ValueId Scale(NodeReader& n, int port) {
  const Tensor* tensor = n.input_constant(port);
  if (tensor == nullptr || !IsFloat(tensor->element())) return Real(n, port);
  return n.Reshaped(port, ParameterExtents(n, *tensor));
}

// Left out if it is 0, and of the type of the codes if that holds it.
ValueId ZeroPoint(NodeReader& n, ElementType codes) {
  const Tensor* tensor = n.input_constant(2);
  if (tensor == nullptr) return Real(n, 2);
  const std::vector<double> values = tensor->ToReals();
  if (absl::c_count(values, 0) == tensor->size()) return kNoValue;
  const bool fits = absl::c_all_of(values, [&](double v) { return RoundTo(codes, v) == v; });
  return n.Constant(
      Tensor::FromReals(fits ? codes : RealType(n), ParameterExtents(n, *tensor), values));
}

// One whole number of bits that i64 codes can hold.
std::optional<int> FixedBitWidth(NodeReader& n, int port) {
  const Tensor* tensor = n.input_constant(port);
  if (tensor == nullptr || tensor->size() == 0) return std::nullopt;
  const std::vector<double> widths = tensor->ToReals();
  if (!absl::c_all_of(widths, [](double width) { return width >= 1; })) {
    n.Fail(Invalid("its bit width is below 1"));
    return std::nullopt;
  }
  const double bits = widths[0];
  if (absl::c_count(widths, bits) != tensor->size() || bits != std::floor(bits) || bits > 62) {
    return std::nullopt;
  }
  return static_cast<int>(bits);
}

struct CodeRange {
  bool is_signed;
  bool narrow;

  // Clamps to the range of a width that varies, or is known only at run time.
  ValueId Clamped(NodeReader& n, ValueId value, ValueId bits) const {
    const ValueId count = n.Add(kPower, {Number(n, 2), bits});
    const ValueId top = is_signed ? n.Add(kMultiply, {count, Number(n, 0.5)}) : count;
    const ValueId low =
        is_signed ? n.Add(kSubtract, {Number(n, narrow ? 1 : 0), top}) : Number(n, 0);
    const ValueId high = n.Add(kSubtract, {top, Number(n, narrow && !is_signed ? 2 : 1)});
    return n.Add(kMaximum, {n.Add(kMinimum, {value, high}), low});
  }
};

CodeRange ReadCodeRange(NodeReader& n) {
  return {n.attributes().IntOr("signed", 1) != 0, n.attributes().IntOr("narrow", 0) != 0};
}

// x / scale + zero
ValueId Steps(NodeReader& n, ValueId scale, ValueId zero) {
  const ValueId steps = n.Add(kDivide, {Real(n, 0), n.ConvertTo(scale, RealType(n))});
  return zero == kNoValue ? steps : n.Add(kAdd, {steps, n.ConvertTo(zero, RealType(n))});
}

ValueId Bipolar(NodeReader& n, ValueId value) {
  const ValueId positive = n.Add(Binary{Binary::Kind::kGreaterEqual}, {value, Number(n, 0)});
  return n.EmitOne(Where{}, {positive, n.Scalar(kI8, 1), n.Scalar(kI8, -1)});
}

// Whole numbers in a float type.
ValueId Rounded(NodeReader& n, ValueId value, Quantize::Rounding rounding) {
  return n.Add(Quantize{.type = RealType(n), .rounding = rounding}, {value, Number(n, 1)});
}

ValueId Data(NodeReader& n) { return n.ConvertTo(n.input(0), RealType(n)); }

Values Dequantized(NodeReader& n, ValueId codes, ValueId scale, ValueId zero) {
  return {n.Add(Dequantize{.type = RealType(n)}, {codes, scale, zero})};
}

bool HasInputs(NodeReader& n, int count) {
  bool complete = n.input_count() == count;
  for (int port = 0; port < count; ++port) complete = complete && n.has(port);
  if (!complete) n.Fail(Invalid("it needs ", count, " inputs"));
  return complete;
}

// (x, scale, zero, bits)
Values ReadQuant(NodeReader& n) {
  const CodeRange range = ReadCodeRange(n);
  const Quantize::Rounding rounding = ReadRounding(n, "ROUND");
  if (!HasInputs(n, 4)) return {};
  const ValueId scale = Scale(n, 1);
  const std::optional<int> bits = FixedBitWidth(n, 3);
  Quantize op =
      bits ? QuantizerOfWidth(*bits, range.is_signed, range.narrow) : Quantize{.type = RealType(n)};
  const ValueId zero = ZeroPoint(n, op.type);
  // One signed bit means -1 or 1.
  if (bits == 1 && range.is_signed)
    return Dequantized(n, Bipolar(n, Steps(n, scale, zero)), scale, zero);
  if (bits) {
    op.rounding = rounding;
    op.zero_first = zero != kNoValue;
    return Dequantized(n, n.EmitOne(op, {Data(n), scale, zero}), scale, zero);
  }
  const ValueId steps = Steps(n, scale, zero);
  const ValueId width = Real(n, 3);
  ValueId codes = Rounded(n, range.Clamped(n, steps, width), rounding);
  if (range.is_signed) {
    const ValueId one_bit = n.Add(Binary{Binary::Kind::kEqual}, {width, Number(n, 1)});
    codes = n.Add(Where{}, {one_bit, n.ConvertTo(Bipolar(n, steps), RealType(n)), codes});
  }
  return Dequantized(n, codes, scale, zero);
}

// (x, scale)
Values ReadBipolarQuant(NodeReader& n) {
  if (!HasInputs(n, 2)) return {};
  return Dequantized(n, Bipolar(n, Data(n)), Scale(n, 1), kNoValue);
}

// The value of a constant operand, if all its elements agree.
std::optional<double> UniformValue(NodeReader& n, int port) {
  const Tensor* tensor = n.input_constant(port);
  return tensor != nullptr && tensor->IsUniform() ? std::optional(tensor->Real(0)) : std::nullopt;
}

// The element type that has exactly the values of a FloatQuant, if there is one.
std::optional<ElementType> MinifloatType(NodeReader& n) {
  const std::optional<double> largest = UniformValue(n, 5);
  for (const auto& [type, mantissa, bias] : kMinifloatFormats) {
    const int exponent = BitWidth(type) - 1 - mantissa;
    const double top = std::ldexp(2 - std::exp2(-mantissa), (1 << exponent) - 1 - bias);
    if (UniformValue(n, 2) == exponent && UniformValue(n, 3) == mantissa &&
        UniformValue(n, 4) == bias && largest && std::min(*largest, top) == RangeOf(type).high) {
      return type;
    }
  }
  return std::nullopt;
}

// (x, scale, exponent_bits, mantissa_bits, exponent_bias, largest)
Values ReadFloatQuant(NodeReader& n) {
  AttributeReader& attributes = n.attributes();
  const Quantize::Rounding rounding = ReadRounding(n, "ROUND");
  const bool saturates = attributes.IntOr("saturation", 1) != 0;
  const bool has_inf = attributes.IntOr("has_inf", 0) != 0;
  const bool has_nan = attributes.IntOr("has_nan", 0) != 0;
  attributes.Take("has_subnormal");  // qonnx computes with subnormal numbers whatever this says.
  attributes.Fixed("signed", 1);
  if (!HasInputs(n, 6)) return {};
  if (UniformValue(n, 2).value_or(1) < 1 || UniformValue(n, 3).value_or(0) < 0 ||
      UniformValue(n, 5).value_or(1) <= 0) {
    n.Fail(Invalid(
        "it needs an exponent bit, no negative mantissa width and a positive largest value"));
    return {};
  }
  const ValueId scale = Scale(n, 1);
  const std::optional<ElementType> type = MinifloatType(n);
  const bool overflows_alike =
      type && BitWidth(*type) == 8 && (has_inf || has_nan) && has_inf == (*type == kF8E5M2);
  if (type && rounding == Quantize::Rounding::kHalfEven && (saturates || overflows_alike)) {
    const Quantize op = {.type = *type, .saturate = saturates};
    return Dequantized(n, n.EmitOne(op, {Data(n), scale}), scale, kNoValue);
  }
  if (!saturates) return n.Decline();
  using enum Binary::Kind;
  const Arithmetic f(n, RealType(n));
  const auto operand = [&](int port) { return f.Widen(n.ScalarIfSingle(port)); };
  const auto two_to = [&](ValueId power) { return f.Apply(kPower, f.Number(2), power); };
  const ValueId mantissa = operand(3);
  const ValueId bias = operand(4);
  const ValueId top = f.Apply(
      kMultiply, f.Apply(kSubtract, f.Number(2), two_to(f.Apply(Unary::Kind::kNegate, mantissa))),
      two_to(f.Apply(kSubtract, f.Apply(kSubtract, two_to(operand(2)), 1), bias)));
  const ValueId steps = n.EmitOne(Binary{kDivide}, {f.Widen(n.input(0)), f.Widen(scale)});
  const ValueId values =
      RoundToMinifloat(n, steps, mantissa, bias, f.Apply(kMinimum, top, operand(5)), rounding);
  return Dequantized(n, values, scale, kNoValue);
}

// Version 1 is (x, scale, zero, in_bits, out_bits): it drops low bits, and neither clamps nor
// rescales. Version 2 is (x, scale, zero, in_bits, out_scale, out_bits).
Values ReadTrunc(NodeReader& n) {
  if (n.proto().domain.empty() && n.input_count() == 1) return n.Decline();  // Some other op.
  const CodeRange range = ReadCodeRange(n);
  const Quantize::Rounding rounding = ReadRounding(n, "FLOOR");
  const bool rescales = n.input_count() > 5;
  if (!HasInputs(n, rescales ? 6 : 5)) return {};
  const ValueId scale = Scale(n, 1);
  const ValueId zero = ZeroPoint(n, RealType(n));
  const ValueId whole =
      n.Add(Quantize{.type = RealType(n), .zero_first = zero != kNoValue}, {Data(n), scale, zero});
  if (!rescales) {
    const ValueId divisor =
        n.Add(kPower, {Number(n, 2), n.Add(kSubtract, {Real(n, 3), Real(n, 4)})});
    const ValueId codes = n.EmitOne(Quantize{.type = kI32, .rounding = rounding}, {whole, divisor});
    return Dequantized(n, codes, scale, zero);
  }
  const ValueId ratio = n.Add(kDivide, {Real(n, 4), Real(n, 1)});
  const ValueId log2 =
      n.Add(kDivide, {n.Add(Unary{Unary::Kind::kLog}, {ratio}), Number(n, std::numbers::ln2)});
  const ValueId divisor = n.Add(kPower, {Number(n, 2), n.Add(Unary{Unary::Kind::kRound}, {log2})});
  ValueId codes = kNoValue;
  if (const std::optional<int> bits = FixedBitWidth(n, 5)) {
    Quantize op = QuantizerOfWidth(*bits, range.is_signed, range.narrow);
    op.rounding = rounding;
    codes = n.EmitOne(op, {whole, divisor});
  } else {
    codes = Rounded(n, range.Clamped(n, n.Add(kDivide, {whole, divisor}), Real(n, 5)), rounding);
  }
  return Dequantized(n, codes, Scale(n, 4),
                     zero == kNoValue ? zero : n.Add(kDivide, {zero, divisor}));
}

}  // namespace

Quantize QuantizerOfWidth(int bits, bool is_signed, bool narrow) {
  const int64_t count = int64_t{1} << bits;
  const int64_t spare = narrow ? 1 : 0;
  const int64_t low = is_signed ? spare - count / 2 : 0;
  const int64_t high = is_signed ? count / 2 - 1 : count - 1 - spare;
  const int storage = bits <= 8 ? 8 : bits <= 16 ? 16 : bits <= 32 ? 32 : 64;
  Quantize op = {.type = IntegerType(storage, is_signed).value_or(kI64)};
  if (bits != storage || (narrow && is_signed)) op.low = low;
  if (bits != storage || (narrow && !is_signed)) op.high = high;
  return op;
}

ReadFunctions QonnxReaders() {
  return {{"BipolarQuant", ReadBipolarQuant},
          {"FloatQuant", ReadFloatQuant},
          {"IntQuant", ReadQuant},
          {"Quant", ReadQuant},
          {"Trunc", ReadTrunc}};
}

}  // namespace lowbit::onnx
