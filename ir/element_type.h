// The types of tensor elements, and how one element is stored.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "absl/strings/string_view.h"
#include "absl/types/span.h"

namespace lowbit {

// Elements are little-endian. Those under 8 bits are packed, the first in the lowest bits.
enum class ElementType : uint8_t {
  kUnknown,  // The result of an op that we do not know, or a value that is no tensor.
  kBool,     // One byte, 0 or 1.
  kU2,
  kI2,
  kU4,
  kI4,
  kU8,
  kI8,
  kU16,
  kI16,
  kU32,
  kI32,
  kU64,
  kI64,
  kF4E2M1,
  kNF4,  // NormalFloat: 16 quantiles of a normal distribution, from -1 to 1.
  kF6E2M3,
  kF6E3M2,
  kF8E4M3,
  kF8E4M3Fnuz,
  kF8E5M2,
  kF8E5M2Fnuz,
  kF8E8M0,
  kF16,
  kBF16,
  kF32,
  kF64,
  kComplex64,  // This and the next two are carried, never computed with.
  kComplex128,
  kString,  // Each element is a u32 length, then its bytes.
};

// "u8", "f32", "f8e4m3", "bool"; "?" for kUnknown.
absl::string_view ToString(ElementType type);
std::optional<ElementType> ParseElementType(absl::string_view name);

int BitWidth(ElementType type);    // 0 for kUnknown and kString.
bool IsInteger(ElementType type);  // Not kBool.
bool IsFloat(ElementType type);    // Those of 8 bits and fewer too.
bool IsSigned(ElementType type);
// The floats of 8 bits or fewer, which store numbers but are not computed in, and the others.
inline bool IsTinyFloat(ElementType type) { return IsFloat(type) && BitWidth(type) <= 8; }
inline bool IsWideFloat(ElementType type) { return IsFloat(type) && BitWidth(type) > 8; }

// The integer type of exactly this width, if there is one.
std::optional<ElementType> IntegerType(int bits, bool is_signed);

// A closed range of numbers.
struct Interval {
  double low = 0;
  double high = 0;

  bool Contains(double value) const { return low <= value && value <= high; }
  bool Contains(const Interval& other) const { return low <= other.low && other.high <= high; }
  bool operator==(const Interval&) const = default;
};

// The least and greatest finite value of a numeric type.
Interval RangeOf(ElementType type);

// Whether every value of `from` is a value of `to`.
bool IsLossless(ElementType from, ElementType to);

// Bytes that hold `count` elements.
int64_t ByteSize(ElementType type, int64_t count);

// Reads element `index` of a numeric or bool array at any alignment.
double LoadReal(ElementType type, const std::byte* data, int64_t index);
int64_t LoadInteger(ElementType type, const std::byte* data, int64_t index);

// Writes element `index`, rounding once to nearest even. Integers and floats of 8 bits or fewer
// saturate; wider floats overflow to infinity. NaN becomes the integer 0.
void StoreReal(ElementType type, std::byte* data, int64_t index, double value);
// Keeps all 64 bits. Narrower integer types wrap.
void StoreInteger(ElementType type, std::byte* data, int64_t index, int64_t value);
// LoadReal and StoreReal for the first values.size() elements.
void LoadReals(ElementType type, const std::byte* data, absl::Span<double> values);
void StoreReals(ElementType type, std::byte* data, absl::Span<const double> values);

// The value that StoreReal would store.
double RoundTo(ElementType type, double value);

template <typename T>
inline constexpr ElementType kElementTypeOf = ElementType::kUnknown;
template <>
inline constexpr ElementType kElementTypeOf<bool> = ElementType::kBool;
template <>
inline constexpr ElementType kElementTypeOf<uint8_t> = ElementType::kU8;
template <>
inline constexpr ElementType kElementTypeOf<int8_t> = ElementType::kI8;
template <>
inline constexpr ElementType kElementTypeOf<uint16_t> = ElementType::kU16;
template <>
inline constexpr ElementType kElementTypeOf<int16_t> = ElementType::kI16;
template <>
inline constexpr ElementType kElementTypeOf<uint32_t> = ElementType::kU32;
template <>
inline constexpr ElementType kElementTypeOf<int32_t> = ElementType::kI32;
template <>
inline constexpr ElementType kElementTypeOf<uint64_t> = ElementType::kU64;
template <>
inline constexpr ElementType kElementTypeOf<int64_t> = ElementType::kI64;
template <>
inline constexpr ElementType kElementTypeOf<float> = ElementType::kF32;
template <>
inline constexpr ElementType kElementTypeOf<double> = ElementType::kF64;

}  // namespace lowbit
