// Bounds on the sums of an integer MatMul or Convolution, without any data.
#pragma once

#include <optional>

#include "lowbit/ir/op.h"

namespace lowbit {

// What is known of one operand of a contraction.
struct Factor {
  Shape shape;
  Interval codes;  // Every element lies in here.
  Tensor weights;  // Its elements, if it is constant. May be lazy.
  Tensor zero;     // What the op subtracts from it. Null for 0.
};

// An interval that holds every result and every partial sum, without the bias. It is exact for a
// constant operand against one that takes any values in `codes`. Absent if the length of the sum
// is unknown. If the ranges alone give an interval within `enough`, no weights are read.
std::optional<Interval> AccumulatorRange(const Op& contraction, const Factor& a, const Factor& b,
                                         std::optional<Interval> enough = std::nullopt);

// The same, and also for sums that start from a convolution's `bias`, which may be null.
struct SumRanges {
  Interval unbiased = kNoNumber;
  Interval biased = kNoNumber;
};
std::optional<SumRanges> RangesOfSums(const Op& contraction, const Factor& a, const Factor& b,
                                      const Tensor& bias);

// Whether any two products of stored codes in one sum can add up to more than 16 signed bits
// hold, whichever two a kernel pairs. Stops reading weights at the first such pair.
bool PairsCanSaturate(const Op& contraction, const Factor& a, const Factor& b);

// The most products in one sum, if the shapes of the operands tell.
std::optional<int64_t> SumLength(const Op& contraction, const Shape& a, const Shape& b);

}  // namespace lowbit
