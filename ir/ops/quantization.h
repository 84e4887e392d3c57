// Quantizers and their inverse. Scales, zero points and limits broadcast to the data, as in NumPy,
// without enlarging it. Arithmetic is in f32, or in f64 for f64 data. Each decomposition gives the
// same bits as its op.
#pragma once

#include "lowbit/ir/op.h"

namespace lowbit {

// With a `size`, scale and zero point have the data's rank, and each of their positions along
// `axis` covers that many positions of the data.
struct Blocks {
  int64_t axis = 0;
  int64_t size = 0;

  // A scale or zero point of `data`, repeated within each block so that it broadcasts.
  ValueId Repeat(Builder& builder, ValueId parameter, ValueId data) const;
};

// (x, scale, [zero]). Codes: clamp(round(x / scale) + zero, low, high). NaN gives `low`.
// A float `type` of 8 bits or fewer rounds x / scale + zero to that type instead.
struct Quantize {
  static constexpr absl::string_view kName = "quantize";

  enum class Rounding : uint8_t {
    kHalfEven,
    kHalfAway,
    kHalfTowardZero,
    kFloor,
    kCeil,
    kTowardZero,
    kAway,
  };

  ElementType type = ElementType::kU8;  // f16 and wider floats hold whole numbers.
  std::optional<int64_t> low;           // These default to the range of `type`.
  std::optional<int64_t> high;
  Rounding rounding = Rounding::kHalfEven;
  bool zero_first = false;  // round(x / scale + zero), as QONNX does. `zero` may be fractional.
  bool saturate = true;     // Whether the 8-bit floats saturate.
  Blocks blocks;

  Interval codes() const;  // [low, high] with the defaults filled in.

  FieldList Fields();
  absl::StatusOr<TensorType> Infer(const Operands& in) const;
  std::optional<Interval> Bound(const RangeQuery& in) const;
  Traits traits() const { return {.elementwise = blocks.size == 0, .needs_f32 = true}; }
  absl::StatusOr<Values> Decompose(Builder& builder, ValueSpan inputs) const;
};

// (stored, scale, [zero]). (stored - zero) * scale, rounded to `type`. The stored value and the
// zero point may each have any numeric type; both are converted before they are subtracted.
struct Dequantize {
  static constexpr absl::string_view kName = "dequantize";

  ElementType type = ElementType::kF32;
  Blocks blocks;

  FieldList Fields();
  absl::StatusOr<TensorType> Infer(const Operands& in) const;
  std::optional<Interval> Bound(const RangeQuery& in) const;
  Traits traits() const { return {.elementwise = blocks.size == 0, .needs_f32 = true}; }
  // Convert, Subtract, Multiply. A scalar scale of 1 is left out.
  absl::StatusOr<Values> Decompose(Builder& builder, ValueSpan inputs) const;
};

// (x, in_low, in_high, out_low, out_high). The level k is 0 if x <= min(in_low, in_high),
// levels - 1 if x > max(in_low, in_high), and otherwise
// round((x - in_low) / (in_high - in_low) * (levels - 1)), ties to even. The result is
// k * ((out_high - out_low) / (levels - 1)) + out_low. The limits may have any float type.
struct FakeQuantize {
  static constexpr absl::string_view kName = "fake_quantize";
  static constexpr Traits kTraits = {.elementwise = true, .needs_f32 = true};

  int64_t levels = 256;
  // That of x if unknown. An integer type needs output limits that make every level a code.
  ElementType type = ElementType::kUnknown;

  FieldList Fields();
  absl::StatusOr<TensorType> Infer(const Operands& in) const;
  std::optional<Interval> Bound(const RangeQuery& in) const;
  absl::StatusOr<Values> Decompose(Builder& builder, ValueSpan inputs) const;
};

// (x, scale, [shift]). (f8(x * scale - shift) + shift) / scale, where f8 rounds to `storage`.
struct FakeConvert {
  static constexpr absl::string_view kName = "fake_convert";
  static constexpr Traits kTraits = {.elementwise = true, .needs_f32 = true};

  ElementType storage = ElementType::kF8E4M3;
  bool via_f16 = false;  // Whether f8 rounds to f16 first, as in OpenVINO.

  FieldList Fields();
  absl::StatusOr<TensorType> Infer(const Operands& in) const;
  absl::StatusOr<Values> Decompose(Builder& builder, ValueSpan inputs) const;
};

// (codes). offset + codes, or offset - codes, as `type`, which must hold every result.
struct ShiftCodes {
  static constexpr absl::string_view kName = "shift_codes";
  static constexpr Traits kTraits = {.elementwise = true};

  ElementType type = ElementType::kU8;
  int64_t offset = 0;
  bool negate = false;

  FieldList Fields();
  absl::StatusOr<TensorType> Infer(const Operands& in) const;
  std::optional<Interval> Bound(const RangeQuery& in) const;
  absl::StatusOr<Values> Decompose(Builder& builder, ValueSpan inputs) const;
};

// (x) -> (u8 codes, scale, zero), with a grid that spans x and 0, as ONNX's DynamicQuantizeLinear.
struct DynamicQuantize {
  static constexpr absl::string_view kName = "dynamic_quantize";

  absl::StatusOr<ResultTypes> Infer(const Operands& in) const;
  absl::StatusOr<Values> Decompose(Builder& builder, ValueSpan inputs) const;
};

void AddQuantizationOps(OpRegistry& registry);

}  // namespace lowbit
