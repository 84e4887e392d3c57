// Integer layers whose accumulator may overflow. It starts at 0 and takes one product at a time: of
// a MatMul along the summed axis, and of a convolution by input channel and then by tap, each in
// ascending order.
#pragma once

#include "lowbit/ir/ops/contraction.h"

namespace lowbit {

// A signed register in two's complement.
struct Accumulator {
  static constexpr int kMinBits = 4;
  static constexpr int kMaxBits = 64;

  enum class Overflow : uint8_t { kWrap, kSaturate };

  int64_t bits = 32;
  Overflow overflow = Overflow::kWrap;

  Interval range() const;
};

absl::string_view ToString(Accumulator::Overflow overflow);

// These take the operands of `product`, but no bias. Its type must hold the accumulator. Only sums
// that wrap have a decomposition.

struct NarrowMatMul {
  static constexpr absl::string_view kName = "narrow_matmul";
  static constexpr Traits kTraits = {.data = {0, 1}};

  MatMul product;
  Accumulator accumulator;

  FieldList Fields();
  absl::StatusOr<TensorType> Infer(const Operands& in) const;
  std::optional<Interval> Bound(const RangeQuery& /*in*/) const { return accumulator.range(); }
  absl::StatusOr<Values> Decompose(Builder& builder, ValueSpan inputs) const;
};

struct NarrowConvolution {
  static constexpr absl::string_view kName = "narrow_convolution";
  static constexpr Traits kTraits = {.data = {0, 1}};

  Convolution product;
  Accumulator accumulator;

  FieldList Fields();
  absl::StatusOr<TensorType> Infer(const Operands& in) const;
  std::optional<Interval> Bound(const RangeQuery& /*in*/) const { return accumulator.range(); }
  absl::StatusOr<Values> Decompose(Builder& builder, ValueSpan inputs) const;
};

// Null unless `op` is one of those two.
const Accumulator* AccumulatorOf(const Op& op);

// The product of one of those two. Any other op stays as it is.
Op WideForm(const Op& op);

}  // namespace lowbit
