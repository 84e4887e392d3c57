#include "lowbit/ir/interval.h"

#include <cmath>

namespace lowbit {

Interval operator*(const Interval& a, const Interval& b) {
  Interval result = kNoNumber;
  for (const double x : {a.low, a.high}) {
    for (const double y : {b.low, b.high}) result = Hull(result, x == 0 || y == 0 ? 0 : x * y);
  }
  return result;
}

Interval operator/(const Interval& a, const Interval& b) {
  if (b.Contains(0)) return kAnyNumber;
  Interval result = kNoNumber;
  for (const double x : {a.low, a.high}) {
    for (const double y : {b.low, b.high})
      result = Hull(result, std::isinf(x) && std::isinf(y) ? 0 : x / y);
  }
  return result;
}

Interval Larger(const Interval& a, const Interval& b) {
  return {std::max(a.low, b.low), std::max(a.high, b.high)};
}

Interval Smaller(const Interval& a, const Interval& b) {
  return {std::min(a.low, b.low), std::min(a.high, b.high)};
}

Interval Clamped(const Interval& x, const Interval& limits) {
  return Smaller(Larger(x, {limits.low, limits.low}), {limits.high, limits.high});
}

Interval Absolute(const Interval& x) {
  return {x.Contains(0) ? 0 : std::min(std::abs(x.low), std::abs(x.high)), Magnitude(x)};
}

Interval Outwards(const Interval& x) { return {std::floor(x.low), std::ceil(x.high)}; }

bool HoldsExactly(ElementType type, const Interval& range) {
  if (IsInteger(type)) return RangeOf(type).Contains(range);
  const double odd = 2 * std::ceil(Magnitude(range) / 2) - 1;
  return IsFloat(type) && RoundTo(type, odd) == odd;
}

double Roundoff(ElementType type) {
  if (type == ElementType::kF16) return 0x1p-11 + kUlp;
  if (type == ElementType::kBF16) return 0x1p-8 + kUlp;
  return type == ElementType::kF32 || type == ElementType::kF64 ? kUlp : 0;
}

Interval WithRoundoff(const Interval& range, ElementType type, double roundings, double size) {
  if (Roundoff(type) == 0) return range;
  // Narrower floats are computed in f32, and what is too small for that is lost.
  const double error = std::expm1(roundings * kUlp) * size + (size > 0 ? 1e-37 : 0);
  const Interval wide = range + Interval{-error, error};
  // Rounding never crosses 0.
  return {range.low >= 0 && !(wide.low >= 0) ? 0 : wide.low,
          range.high <= 0 && !(wide.high <= 0) ? 0 : wide.high};
}

}  // namespace lowbit
