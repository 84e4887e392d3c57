#include "lowbit/ir/ops/minifloat.h"

#include <algorithm>
#include <numbers>

namespace lowbit {

ValueId RoundToMinifloat(Builder& builder, ValueId x, ValueId mantissa_bits, ValueId exponent_bias,
                         ValueId largest, Quantize::Rounding rounding) {
  using enum Binary::Kind;
  using enum Unary::Kind;
  const Arithmetic f(builder, builder.element(x));
  const auto within = [&](ValueId value, ValueId limit) {
    return f.Apply(kMaximum, f.Apply(kMinimum, value, limit), f.Apply(kNegate, limit));
  };
  x = within(x, f.Apply(kMultiply, largest, 2));  // An infinity has no exponent.
  // The logarithm can miss only beside a power of two, which lies on the steps of both exponents.
  const ValueId size = f.Apply(kMaximum, f.Apply(kAbs, x), 0x1p-126);
  ValueId exponent = f.Apply(kFloor, f.Apply(kDivide, f.Apply(kLog, size), std::numbers::ln2));
  exponent = f.Apply(kMaximum, exponent, f.Apply(kSubtract, f.Number(1), exponent_bias));
  const ValueId step = f.Apply(kPower, f.Number(2), f.Apply(kSubtract, exponent, mantissa_bits));
  ValueId steps = f.Apply(kDivide, x, step);
  steps = rounding == Quantize::Rounding::kHalfEven
              ? f.Apply(kRound, steps)
              : builder.Add(Quantize{.type = f.type(), .rounding = rounding}, {steps, f.Number(1)});
  return within(f.Apply(kMultiply, steps, step), largest);
}

ValueId RoundToMinifloat(Builder& builder, ValueId x, ElementType type) {
  const MinifloatFormat& format =
      *std::ranges::find(kMinifloatFormats, type, &MinifloatFormat::type);
  const Arithmetic f(builder, builder.element(x));
  return RoundToMinifloat(builder, f.Widen(x), f.Number(format.mantissa_bits),
                          f.Number(format.exponent_bias), f.Number(RangeOf(type).high),
                          Quantize::Rounding::kHalfEven);
}

}  // namespace lowbit
