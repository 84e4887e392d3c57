// Compares a tensor of the reference with one of the candidate.
#pragma once

#include "lowbit/passes/verify/trace.h"

namespace lowbit {

// How the candidate stores a value of the reference: value * scale + offset.
struct Recoding {
  double scale = 1;
  double offset = 0;

  bool operator==(const Recoding&) const = default;
};

struct Comparison {
  struct Element {
    int64_t index = 0;
    double expected = 0;
    double actual = 0;
    double tolerance = 0;
  };

  int64_t rounded = 0;  // Elements that differ, but within both error bounds.
  int64_t allowed = 0;  // Likewise, given the allowed steps or the bound of a lossy rewrite.
  int64_t failures = 0;
  int64_t mirrored = 0;  // Failures that are reflections about the middle of the limits.
  int64_t interior = 0;  // Failures at neither tensor's extremes, which no clamp explains.
  double largest_difference = 0;
  double failed_by = 0;  // The sum of the differences that are failures.
  Element first_failure;
  int64_t unclamped = 0;  // Expected values that lie strictly within the limits.
  double spread = 0;      // Of the expected values.
  // Whether the bounds excused a difference that is more than noise, or a large part of the range.
  bool visible = false;
  bool wide = false;
  bool gross = false;  // Wide in most of many elements, as between unrelated tensors.
  bool loose = false;  // Wide, and more than lossy rewrites and steps account for.
  Tensor corrected;  // The candidate's tensor with the reference's values, if the caller wants it.

  int64_t differing() const { return rounded + allowed + failures; }
};

// What the candidate may do beyond the reference's own float error.
struct Grace {
  int steps = 0;             // By which any code may be off.
  bool half_floats = false;  // Whether it computes in f16 or bf16, where many codes are near a tie.
};

struct CompareOptions {
  Recoding recoding;
  Grace grace;
  int64_t most_failures = kMaxElements;  // Stops after more than these.
  bool correct = true;
};

// The share of its range by which float rounding alone moves a tensor, when no code flips.
double NoiseShare(const Tensor& a, const Tensor& b);

// The recodings that the limits of two checkpoints suggest, or else their values: shifts and
// reflections of codes, and for reals a power of two.
std::vector<Recoding> LikelyRecodings(const Checkpoint& reference, const Checkpoint& candidate);

// The tensors have equally many elements. Codes are compared within the limits that both share,
// since one graph may clamp later what the other clamps here.
absl::StatusOr<Comparison> Compare(const Checkpoint& reference, const Checkpoint& candidate,
                                   const CompareOptions& options, const Evaluator& evaluator);

}  // namespace lowbit
