// How each op passes on the errors of its operands, and what it adds.
#pragma once

#include "lowbit/passes/verify/approximation.h"

namespace lowbit {

// As in Approximation, but before the result is rounded to its type.
struct ErrorBound {
  double relative = 0;
  Array absolute;
};

// Longer float sums are taken in f64.
inline constexpr int64_t kLongestNativeSum = 9;

// Whether BoundError knows `op`. If not, it gives an estimate.
bool HasErrorRule(const Op& op);

// Whether `op` on `data` rounds reals to whole numbers, truth values or 8-bit floats.
bool Rounds(const Op& op, ElementType data);

// Bounds result `index` of `op`, which was computed as `result`.
ErrorBound BoundError(const ErrorTerms& math, const Op& op, absl::Span<const Approximation> inputs,
                      const Tensor& result, int index);

}  // namespace lowbit
