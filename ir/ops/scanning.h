// Ops whose result at a position depends on the order of all elements. Axes may count from the end.
#pragma once

#include "lowbit/ir/op.h"

namespace lowbit {

// (x, k) -> (the k largest or least elements along `axis`, their i64 positions), the most extreme
// first. Of equal elements the earlier comes first, and NaN is larger than any number.
struct TopK {
  static constexpr absl::string_view kName = "top_k";
  static constexpr Traits kTraits = {};

  int64_t axis = -1;
  bool largest = true;

  FieldList Fields();
  absl::StatusOr<ResultTypes> Infer(const Operands& in) const;
};

// (x). The i64 coordinates of the elements that are not 0, with a row for each axis.
struct NonZero {
  static constexpr absl::string_view kName = "non_zero";
  static constexpr Traits kTraits = {};

  absl::StatusOr<TensorType> Infer(const Operands& in) const;
};

// (x, axis). Running sums.
struct CumulativeSum {
  static constexpr absl::string_view kName = "cumulative_sum";

  bool exclusive = false;  // Whether a sum leaves out the element at its own position.
  bool reverse = false;

  FieldList Fields();
  absl::StatusOr<TensorType> Infer(const Operands& in) const;
};

}  // namespace lowbit
