// Requantization without floats.
#pragma once

#include "lowbit/ir/op.h"

namespace lowbit {

// (x, multiplier, [zero]). clamp(round(x * multiplier / 2^shift) + zero, low, high), as `type`.
// All are integers, and broadcast to x without enlarging it. The product is taken in 64 bits.
struct Rescale {
  static constexpr absl::string_view kName = "rescale";
  static constexpr int kMaxShift = 61;
  static constexpr int kMinMultiplierBits = 4;
  static constexpr int kMaxMultiplierBits = 32;

  enum class Rounding : uint8_t {
    kHalfEven,
    kHalfUp,  // Ties go toward +infinity.
    // As TensorFlow Lite: up to multiplier_bits - 1 bits are dropped half up, and then any others
    // half away from zero.
    kDouble,
  };

  ElementType type = ElementType::kU8;
  Tensor shift;                // Each in [1, kMaxShift].
  std::optional<int64_t> low;  // These default to the range of `type`.
  std::optional<int64_t> high;
  Rounding rounding = Rounding::kHalfEven;
  int64_t multiplier_bits = kMaxMultiplierBits;  // With the sign.

  Interval codes() const;  // [low, high] with the defaults filled in.

  FieldList Fields();
  absl::StatusOr<TensorType> Infer(const Operands& in) const;
  std::optional<Interval> Bound(const RangeQuery& /*in*/) const { return codes(); }
  // Arithmetic on i64.
  absl::StatusOr<Values> Decompose(Builder& builder, ValueSpan inputs) const;
};

absl::string_view ToString(Rescale::Rounding rounding);

}  // namespace lowbit
