// How each op passes on the errors of its operands, and what it adds.
#pragma once

#include "lowbit/passes/analysis/ball.h"

namespace lowbit {

// As in Ball, but before the result is rounded to its type.
struct ErrorBound {
  double relative = 0;
  Array absolute;
};

// Longer float sums are taken in f64.
inline constexpr int64_t kLongestNativeSum = 9;

// Whether BoundError knows `op`. If not, it gives an estimate.
bool HasErrorRule(const Op& op);

// Whether each element of the result is one of the operands' elements.
bool Selects(const Op& op);

// Whether `op` on `data` rounds reals to whole numbers, truth values or 8-bit floats.
bool Rounds(const Op& op, ElementType data);

// Bounds result `index` of `op`, which was computed as `result`.
ErrorBound BoundError(const BallArithmetic& math, const Op& op, absl::Span<const Ball> inputs,
                      const Tensor& result, int index);

}  // namespace lowbit
