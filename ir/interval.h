// Interval arithmetic.
#pragma once

#include <algorithm>
#include <limits>

#include "lowbit/ir/element_type.h"

namespace lowbit {

inline constexpr double kInfinity = std::numeric_limits<double>::infinity();
inline constexpr Interval kAnyNumber = {-kInfinity, kInfinity};
inline constexpr Interval kNoNumber = {kInfinity, -kInfinity};  // Changes no hull.

inline Interval Hull(const Interval& a, const Interval& b) {
  return {std::min(a.low, b.low), std::max(a.high, b.high)};
}
inline Interval Hull(const Interval& a, double value) { return Hull(a, {value, value}); }
inline double Width(const Interval& a) { return a.high - a.low; }
inline double Magnitude(const Interval& a) { return std::max(-a.low, a.high); }

inline Interval operator+(const Interval& a, const Interval& b) {
  return {a.low + b.low, a.high + b.high};
}
inline Interval operator-(const Interval& a, const Interval& b) {
  return {a.low - b.high, a.high - b.low};
}
// An infinite end stands for no bound, so 0 times it is 0.
Interval operator*(const Interval& a, const Interval& b);

// Absent bounds are infinite, so a divisor that may be 0 gives kAnyNumber.
Interval operator/(const Interval& a, const Interval& b);

// The image under a function that never decreases.
Interval Rising(const Interval& x, auto function) { return {function(x.low), function(x.high)}; }
Interval Larger(const Interval& a, const Interval& b);
Interval Smaller(const Interval& a, const Interval& b);
Interval Clamped(const Interval& x, const Interval& limits);
Interval Absolute(const Interval& x);
Interval Outwards(const Interval& x);  // To whole numbers.

// Whether `type` has every whole number in `range`.
bool HoldsExactly(ElementType type, const Interval& range);

// One unit in the last place of an f32. Bounds are computed in f32, so f64 gets no less.
inline constexpr double kUlp = 0x1p-23;

// The relative error of rounding a result to `type`. 0 for integers and 8-bit floats: codes.
double Roundoff(ElementType type);

// `range` with room for the error of `roundings` operations in `type` on numbers up to `size`.
Interval WithRoundoff(const Interval& range, ElementType type, double roundings, double size);

}  // namespace lowbit
