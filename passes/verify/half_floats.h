// How verification treats f16 and bf16, whose worst-case rounding would excuse real faults.
#pragma once

#include "absl/container/flat_hash_set.h"
#include "lowbit/passes/verify/error_arithmetic.h"

namespace lowbit {

bool IsHalf(ElementType type);

// The roundoff of the coarsest type in which `graph` or a body computes on data. At least kUlp.
double CoarsestRoundoff(const Graph& graph);

// From the dequantizations before a layer to the quantizer after it, both graphs compute in f32, so
// that their bounds stay tight. Other ops round as they are written, since the other graph may hold
// their rounded results in a table or a folded constant.
class HalfFloats {
 public:
  // Types up to the roundoff `coarsest` are treated so.
  HalfFloats(const Graph& reference, const Graph& candidate, double coarsest);

  // Gives `operands` the types in which `node` is to compute, and returns the op that does so.
  // `summed` says that they come from a layer.
  absl::StatusOr<Op> Prepare(const Graph& graph, NodeId node, bool summed, bool is_reference,
                             const ErrorArithmetic& math,
                             absl::Span<Approximation* const> operands) const;

  // Rounds `approx` to `type` after all if it is beyond that type's range.
  absl::Status Overflow(ElementType type, const ErrorArithmetic& math, Approximation& approx) const;

 private:
  bool Covers(ElementType type) const { return IsHalf(type) && Roundoff(type) <= coarsest_; }
  bool MayBeRounded(const Tensor& constant) const;

  double coarsest_;
  absl::flat_hash_set<const std::byte*> shared_;  // The constants that both graphs hold.
};

}  // namespace lowbit
