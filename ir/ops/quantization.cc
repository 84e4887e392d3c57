#include "lowbit/ir/ops/quantization.h"

#include <algorithm>
#include <cmath>

#include "lowbit/ir/op_registry.h"
#include "lowbit/ir/ops/decomposition.h"
#include "lowbit/ir/ops/expansion.h"
#include "lowbit/ir/ops/indexing.h"
#include "lowbit/ir/ops/inference.h"

namespace lowbit {
namespace {

using B = Binary::Kind;
using U = Unary::Kind;
using Rounding = Quantize::Rounding;

constexpr int64_t kMaxLevels = int64_t{1} << 32;

absl::Status CheckParameters(const Operands& in, const Shape& shape) {
  LOWBIT_RETURN_IF_ERROR(ExpectElements(in, 0, kNumbers));
  for (int port = 1; port < in.size(); ++port) {
    LOWBIT_RETURN_IF_ERROR(ExpectElements(in, port, kNumbers));
    LOWBIT_RETURN_IF_ERROR(ExpectFits(in, port, shape));
  }
  return absl::OkStatus();
}

// For (data, scale, [zero]).
absl::Status CheckGrid(const Operands& in, const Blocks& blocks) {
  LOWBIT_RETURN_IF_ERROR(in.Expect(2, 1));
  if (blocks.size < 0) return Invalid("the block size ", blocks.size, " is negative");
  if (blocks.size == 0 || !in.shape(0).ranked()) return CheckParameters(in, in.shape(0));
  Shape shape = in.shape(0);
  LOWBIT_ASSIGN_OR_RETURN(const int axis, NormalizeAxis(blocks.axis, shape.rank()));
  shape[axis] = shape[axis].known() ? CeilDivide(shape[axis].value(), blocks.size) : Dim();
  for (int port = 1; port < in.size(); ++port) {
    if (in.has(port) && in.shape(port).rank() > 0) {
      LOWBIT_RETURN_IF_ERROR(ExpectRankAtLeast(in, port, shape.rank()));
    }
  }
  return CheckParameters(in, shape);
}

// Operand `port` in the working type, repeated within each block.
ValueId GridParameter(Builder& builder, const Arithmetic& f, ValueSpan inputs, int port,
                      const Blocks& blocks) {
  return blocks.Repeat(builder, f.Widen(Optional(inputs, port)), inputs[0]);
}

ValueId RoundMagnitude(const Arithmetic& f, ValueId magnitude, Rounding rounding) {
  if (rounding == Rounding::kAway) return f.Apply(U::kCeil, magnitude);
  const ValueId below = f.Apply(U::kFloor, magnitude);
  if (rounding == Rounding::kTowardZero) return below;
  // The fraction is exact, whereas adding 0.5 would round.
  const ValueId fraction = f.Apply(B::kSubtract, magnitude, below);
  const ValueId above = f.Apply(B::kAdd, below, 1);
  if (rounding == Rounding::kHalfAway)
    return f.Choose(f.Apply(B::kLess, fraction, 0.5), below, above);
  return f.Choose(f.Apply(B::kGreater, fraction, 0.5), above, below);
}

ValueId Round(const Arithmetic& f, ValueId x, Rounding rounding) {
  if (rounding == Rounding::kHalfEven) return f.Apply(U::kRound, x);
  if (rounding == Rounding::kFloor) return f.Apply(U::kFloor, x);
  if (rounding == Rounding::kCeil) return f.Apply(U::kCeil, x);
  const ValueId magnitude = RoundMagnitude(f, f.Apply(U::kAbs, x), rounding);
  return f.Apply(B::kMultiply, magnitude, f.Apply(U::kSign, x));
}

// Unlike Clamp, takes NaN to the low end.
ValueId Saturate(Builder& builder, ValueId x, const Interval& codes) {
  const bool fits_f32 = RoundTo(ElementType::kF32, codes.low) == codes.low &&
                        RoundTo(ElementType::kF32, codes.high) == codes.high;
  const Arithmetic f(builder, fits_f32 ? builder.element(x) : ElementType::kF64);
  x = f.Widen(x);
  const ValueId low = f.Number(codes.low);
  return f.Apply(B::kMinimum, f.Choose(f.Apply(B::kGreater, x, low), x, low), codes.high);
}

// Rounding keeps order, so the ends of a range round like any other value.
Interval InF32(const RangeQuery& in, const Interval& range) {
  const bool wide = in.type == ElementType::kF64 || in.operands.element(0) == ElementType::kF64;
  return wide ? range : Rising(range, [](double end) { return RoundTo(ElementType::kF32, end); });
}

}  // namespace

ValueId Blocks::Repeat(Builder& builder, ValueId parameter, ValueId data) const {
  if (parameter == kNoValue || size <= 1) return parameter;
  const Shape shape = builder.shape(parameter);
  if (shape.elements() == 1) return parameter;
  if (const absl::StatusOr<int> index = NormalizeAxis(axis, shape.rank());
      index.ok() && shape[*index].value() == 1) {
    return parameter;
  }
  const auto integer = [&](int64_t value) {
    return builder.Constant(Tensor::FromIntegers(ElementType::kI64, {}, {value}));
  };
  const Shape whole = builder.shape(data);
  const Dim length =
      NormalizeAxis(axis, whole.rank()).ok() ? whole[FromFront(axis, whole.rank())] : Dim();
  const ValueId extent =
      length.known() ? integer(length.value())
                     : builder.Add(Gather{}, {builder.Add(ShapeOf{}, {data}), integer(axis)});
  const ValueId positions = builder.Add(Range{}, {integer(0), extent, integer(1)});
  const ValueId block = builder.Add(kDivide, {positions, integer(size)});
  return builder.Add(Gather{.axis = axis}, {parameter, block});
}

Interval Quantize::codes() const {
  const Interval range = RangeOf(type);
  return {low ? static_cast<double>(*low) : range.low,
          high ? static_cast<double>(*high) : range.high};
}

FieldList Quantize::Fields() {
  static constexpr absl::string_view kRoundings[] = {
      "half_even", "half_away", "half_toward_zero", "floor", "ceil", "toward_zero", "away"};
  return {{"type", &type},
          {"low", &low},
          {"high", &high},
          {"rounding", EnumField(&rounding, kRoundings)},
          {"zero_first", &zero_first},
          {"saturate", &saturate},
          {"block_axis", &blocks.axis},
          {"block_size", &blocks.size}};
}

absl::StatusOr<TensorType> Quantize::Infer(const Operands& in) const {
  LOWBIT_RETURN_IF_ERROR(CheckGrid(in, blocks));
  LOWBIT_RETURN_IF_ERROR(ExpectType(type, kNumbers));
  if (low || high) {
    const Interval range = codes();
    if (range.low > range.high || !RangeOf(type).Contains(range) || IsTinyFloat(type)) {
      return Invalid("[", range.low, ", ", range.high, "] is no range of ", ToString(type),
                     " codes");
    }
  }
  return TensorType{type, in.shape(0)};
}

absl::StatusOr<Values> Quantize::Decompose(Builder& builder, ValueSpan inputs) const {
  const Arithmetic f(builder, builder.element(inputs[0]));
  const ValueId scale = GridParameter(builder, f, inputs, 1, blocks);
  const ValueId zero = GridParameter(builder, f, inputs, 2, blocks);
  ValueId x = f.Apply(B::kDivide, f.Widen(inputs[0]), scale);
  if (IsTinyFloat(type)) {
    return Finish(builder, builder.Add(Convert{type, saturate}, {f.Apply(B::kAdd, x, zero)}));
  }
  x = zero_first ? Round(f, f.Apply(B::kAdd, x, zero), rounding)
                 : f.Apply(B::kAdd, Round(f, x, rounding), zero);
  return f.Finish(Saturate(builder, x, codes()), type);
}

FieldList Dequantize::Fields() {
  return {{"type", &type}, {"block_axis", &blocks.axis}, {"block_size", &blocks.size}};
}

absl::StatusOr<TensorType> Dequantize::Infer(const Operands& in) const {
  LOWBIT_RETURN_IF_ERROR(CheckGrid(in, blocks));
  LOWBIT_RETURN_IF_ERROR(ExpectType(type, kFloats));
  return TensorType{type, in.shape(0)};
}

absl::StatusOr<Values> Dequantize::Decompose(Builder& builder, ValueSpan inputs) const {
  const Arithmetic f(builder, type);
  const Tensor* scale = builder.constant(inputs[1]);
  const bool unscaled = scale != nullptr && scale->size() == 1 && scale->Real(0) == 1;
  ValueId x = f.Widen(inputs[0]);
  x = f.Apply(B::kSubtract, x, GridParameter(builder, f, inputs, 2, blocks));
  if (!unscaled) x = f.Apply(B::kMultiply, x, GridParameter(builder, f, inputs, 1, blocks));
  return f.Finish(x, type);
}

FieldList FakeQuantize::Fields() { return {{"levels", &levels}, {"type", &type}}; }

absl::StatusOr<TensorType> FakeQuantize::Infer(const Operands& in) const {
  LOWBIT_RETURN_IF_ERROR(in.Expect(5));
  LOWBIT_RETURN_IF_ERROR(CheckParameters(in, in.shape(0)));
  if (levels < 2 || levels > kMaxLevels) {
    return Invalid("has ", levels, " levels; expected 2 to ", kMaxLevels);
  }
  if (type == ElementType::kUnknown) return in.type(0);
  LOWBIT_RETURN_IF_ERROR(ExpectType(type, kNumbers));
  return TensorType{type, in.shape(0)};
}

absl::StatusOr<Values> FakeQuantize::Decompose(Builder& builder, ValueSpan inputs) const {
  const ElementType data = builder.element(inputs[0]);
  const Arithmetic f(builder, data);
  const ValueId x = f.Widen(inputs[0]);
  const ValueId in_low = f.Widen(inputs[1]);
  const ValueId in_high = f.Widen(inputs[2]);
  const ValueId out_low = f.Widen(inputs[3]);
  const ValueId out_high = f.Widen(inputs[4]);
  const ValueId top = f.Number(static_cast<double>(levels - 1));

  const ValueId width = f.Apply(B::kSubtract, in_high, in_low);
  const ValueId share = f.Apply(B::kDivide, f.Apply(B::kSubtract, x, in_low), width);
  ValueId level = f.Apply(U::kRound, f.Apply(B::kMultiply, share, top));
  level = f.Choose(f.Apply(B::kGreater, x, f.Apply(B::kMaximum, in_low, in_high)), top, level);
  const ValueId below = f.Apply(B::kLessEqual, x, f.Apply(B::kMinimum, in_low, in_high));
  level = f.Choose(below, f.Number(0), level);

  const ValueId step = f.Apply(B::kDivide, f.Apply(B::kSubtract, out_high, out_low), top);
  return f.Finish(f.Apply(B::kAdd, f.Apply(B::kMultiply, level, step), out_low),
                  type == ElementType::kUnknown ? data : type);
}

FieldList FakeConvert::Fields() { return {{"storage", &storage}, {"via_f16", &via_f16}}; }

absl::StatusOr<TensorType> FakeConvert::Infer(const Operands& in) const {
  LOWBIT_RETURN_IF_ERROR(CheckGrid(in, {}));
  LOWBIT_RETURN_IF_ERROR(ExpectElements(in, 0, kFloats));
  LOWBIT_RETURN_IF_ERROR(ExpectType(storage, {IsTinyFloat, "a float of 8 bits or fewer"}));
  return in.type(0);
}

absl::StatusOr<Values> FakeConvert::Decompose(Builder& builder, ValueSpan inputs) const {
  const ElementType type = builder.element(inputs[0]);
  const Arithmetic f(builder, type);
  const ValueId scale = f.Widen(inputs[1]);
  const ValueId shift = f.Widen(Optional(inputs, 2));
  ValueId x = f.Apply(B::kSubtract, f.Apply(B::kMultiply, f.Widen(inputs[0]), scale), shift);
  if (via_f16) x = builder.ConvertTo(x, ElementType::kF16);
  const ValueId rounded = f.Widen(builder.ConvertTo(x, storage));
  return f.Finish(f.Apply(B::kDivide, f.Apply(B::kAdd, rounded, shift), scale), type);
}

FieldList ShiftCodes::Fields() {
  return {{"type", &type}, {"offset", &offset}, {"negate", &negate}};
}

absl::StatusOr<TensorType> ShiftCodes::Infer(const Operands& in) const {
  LOWBIT_RETURN_IF_ERROR(in.Expect(1));
  LOWBIT_RETURN_IF_ERROR(ExpectElements(in, 0, kNumbers));
  LOWBIT_RETURN_IF_ERROR(ExpectType(type, kNumbers));
  if (offset < -kMaxLevels || offset > kMaxLevels)
    return Invalid("offset ", offset, " is too large");
  return TensorType{type, in.shape(0)};
}

absl::StatusOr<Values> ShiftCodes::Decompose(Builder& builder, ValueSpan inputs) const {
  const ElementType from = builder.element(inputs[0]);
  ElementType wide = ElementType::kI32;
  if (std::max(BitWidth(from), BitWidth(type)) >= 32) wide = ElementType::kI64;
  if (IsFloat(from)) wide = Arithmetic(builder, from).type();
  const ValueId codes = builder.ConvertTo(inputs[0], wide);
  const ValueId shift = builder.Scalar(wide, static_cast<double>(offset));
  const ValueId shifted =
      negate ? builder.Add(kSubtract, {shift, codes}) : builder.Add(kAdd, {codes, shift});
  return Finish(builder, builder.ConvertTo(shifted, type));
}

absl::StatusOr<ResultTypes> DynamicQuantize::Infer(const Operands& in) const {
  LOWBIT_RETURN_IF_ERROR(in.Expect(1));
  LOWBIT_RETURN_IF_ERROR(ExpectElements(in, 0, kFloats));
  return ResultTypes{
      {ElementType::kU8, in.shape(0)}, {ElementType::kF32, Shape()}, {ElementType::kU8, Shape()}};
}

absl::StatusOr<Values> DynamicQuantize::Decompose(Builder& builder, ValueSpan inputs) const {
  const Arithmetic f(builder, ElementType::kF32);
  const ValueId x = f.Widen(inputs[0]);
  const ValueId low = f.Apply(B::kMinimum, builder.Add(Reduce{Reduce::Kind::kMin}, {x}), 0);
  const ValueId high = f.Apply(B::kMaximum, builder.Add(Reduce{Reduce::Kind::kMax}, {x}), 0);
  const ValueId step = f.Apply(B::kDivide, f.Apply(B::kSubtract, high, low), 255);
  const ValueId flat = f.Apply(B::kEqual, high, low);
  const ValueId scale = f.Choose(flat, f.Number(1), step);
  const ValueId zero = builder.Add(Quantize{}, {f.Apply(U::kNegate, low), scale});
  const ValueId codes = builder.Add(Quantize{}, {x, scale, zero});
  LOWBIT_RETURN_IF_ERROR(builder.status());
  return Values{codes, scale, zero};
}

std::optional<Interval> Quantize::Bound(const RangeQuery& in) const {
  if (IsTinyFloat(type)) return saturate ? RangeOf(type) : kAnyNumber;
  const Interval scaled = InF32(in, in[0] / in[1]);
  const Interval rounded =
      Outwards(zero_first ? InF32(in, scaled + in[2]) : InF32(in, Outwards(scaled) + in[2]));
  // NaN becomes the lowest code, and only bounded data is free of it.
  const Interval clamped = Clamped(rounded, codes());
  return std::isinf(Magnitude(in[0])) ? Hull(clamped, codes().low) : clamped;
}

std::optional<Interval> Dequantize::Bound(const RangeQuery& in) const {
  return InF32(in, InF32(in, InF32(in, in[0]) - InF32(in, in[2])) * in[1]);
}

std::optional<Interval> FakeQuantize::Bound(const RangeQuery& in) const {
  return in.Inexact(Hull(in[3], in[4]), 4);
}

std::optional<Interval> ShiftCodes::Bound(const RangeQuery& in) const {
  const Interval shift = {static_cast<double>(offset), static_cast<double>(offset)};
  return negate ? shift - in[0] : shift + in[0];
}

void AddQuantizationOps(OpRegistry& registry) {
  registry.AddAll(
      {Quantize{}, Dequantize{}, FakeQuantize{}, FakeConvert{}, ShiftCodes{}, DynamicQuantize{}});
}

}  // namespace lowbit
