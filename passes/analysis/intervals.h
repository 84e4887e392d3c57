// Interval arithmetic, and reading tensors of any size as doubles.
#pragma once

#include <algorithm>
#include <limits>
#include <vector>

#include "lowbit/ir/tensor.h"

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

// Whether its elements can be read as doubles.
bool HoldsNumbers(const Tensor& tensor);

// The least and greatest element that is not NaN, or kNoNumber.
Interval HullOf(const Tensor& tensor);
Interval HullOf(absl::Span<const double> values);

bool AreWhole(absl::Span<const double> values);  // And finite.

// Converts elements [first, first + count) of a tensor, which may be lazy. `first` starts a byte.
void ReadReals(const Tensor& tensor, int64_t first, int64_t count, std::vector<double>& reals);

// Hands out a tensor's elements in order, holding only a chunk of them at a time.
class RealReader {
 public:
  explicit RealReader(Tensor tensor) : tensor_(std::move(tensor)) {}

  // Up to `most` further elements; none at the end. Valid until the next call.
  absl::Span<const double> Next(int64_t most = kMaxElements);

 private:
  Tensor tensor_;
  int64_t read_ = 0;
  std::vector<double> reals_;
  absl::Span<const double> left_;
};

}  // namespace lowbit
