// Quantization by comparison, as dataflow accelerators do it.
#pragma once

#include "lowbit/ir/op.h"

namespace lowbit {

// (x, thresholds). low + step * (the number of thresholds that x reaches or exceeds), as `type`.
// The last axis of `thresholds` lists them, in any order. Its other axes broadcast to x without
// enlarging it. Both hold integers, of any types, or both hold floats of one type.
struct MultiThreshold {
  static constexpr absl::string_view kName = "multi_threshold";
  static constexpr Traits kTraits = {.needs_f32 = true};

  ElementType type = ElementType::kU8;
  int64_t low = 0;
  int64_t step = 1;

  // The least and greatest result, for thresholds of this shape.
  Interval codes(const Shape& thresholds) const;

  FieldList Fields();
  absl::StatusOr<TensorType> Infer(const Operands& in) const;
  std::optional<Interval> Bound(const RangeQuery& in) const { return codes(in.operands.shape(1)); }
  // A binary search if the thresholds are constant.
  absl::StatusOr<Values> Decompose(Builder& builder, ValueSpan inputs) const;
};

// `thresholds` in ascending order along its last axis, with NaN last.
Tensor SortThresholds(const Tensor& thresholds);

}  // namespace lowbit
