// Computing with a running bound on float error.
#pragma once

#include <vector>

#include "lowbit/ir/ops/slicing.h"
#include "lowbit/passes/verify/approximation.h"

namespace lowbit {

// Whether no rule follows errors through `op`: ErrorArithmetic only estimates them.
bool IsBarrier(const Op& op);

// A real FakeQuantize as the two steps that it is.
struct SplitLevels {
  Approximation levels;
  Approximation step;
  Approximation first;
};

class ErrorArithmetic : public ErrorTerms {
 public:
  // Unless `bounded`, it gives the same values but no bounds.
  ErrorArithmetic(const Evaluator& evaluator, bool bounded, double coarsest)
      : ErrorTerms(evaluator, coarsest), bounded_(bounded) {}

  // A constant may have been derived, and rounded to f32, a few times over.
  Approximation OfConstant(Tensor value) const;

  absl::StatusOr<Approximation> RoundedTo(ElementType type, const Approximation& approx) const;

  // Unimplemented if the op has no kernel. Long float sums are taken in f64 and rounded once,
  // since the worst case of an f32 sum would excuse real faults.
  absl::StatusOr<Approximations> Apply(const Op& op, absl::Span<const Approximation> inputs) const;
  absl::StatusOr<Approximation> ApplyOne(const Op& op,
                                         absl::Span<const Approximation> inputs) const;

  // `op` is a FakeQuantize. Its result is levels * step + first.
  absl::StatusOr<SplitLevels> Split(const Op& op, absl::Span<const Approximation> inputs) const;
  absl::StatusOr<Approximation> Join(const SplitLevels& split, ElementType type) const;

 private:
  absl::StatusOr<Approximations> Decompose(const Op& op,
                                           absl::Span<const Approximation> inputs) const;
  absl::StatusOr<Tensors> Compute(const Op& op, absl::Span<const Approximation> inputs) const;

  bool bounded_;
};

}  // namespace lowbit
