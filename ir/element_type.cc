#include "lowbit/ir/element_type.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <iterator>
#include <limits>

namespace lowbit {
namespace {

static_assert(std::endian::native == std::endian::little);

using enum ElementType;

enum class Family : uint8_t { kOther, kUnsigned, kSigned, kFloat };

constexpr uint32_t kNoCode = UINT32_MAX;

// The float fields describe the types that the language lacks. Codes leave out the sign bit.
struct Format {
  absl::string_view name;
  int bits = 0;
  Family family = Family::kOther;
  int fraction_bits = 0;
  int bias = 0;
  uint32_t largest = 0;
  uint32_t nan = 0;
  uint32_t infinity = kNoCode;

  uint32_t sign_bit() const { return uint32_t{1} << (bits - 1); }
  // The FNUZ types spend the code of -0 on NaN.
  bool has_negative_zero() const { return nan != sign_bit(); }
};

constexpr Format kFormats[] = {
    {"?"},
    {"bool", 8},
    {"u2", 2, Family::kUnsigned},
    {"i2", 2, Family::kSigned},
    {"u4", 4, Family::kUnsigned},
    {"i4", 4, Family::kSigned},
    {"u8", 8, Family::kUnsigned},
    {"i8", 8, Family::kSigned},
    {"u16", 16, Family::kUnsigned},
    {"i16", 16, Family::kSigned},
    {"u32", 32, Family::kUnsigned},
    {"i32", 32, Family::kSigned},
    {"u64", 64, Family::kUnsigned},
    {"i64", 64, Family::kSigned},
    {"f4e2m1", 4, Family::kFloat, 1, 1, 0x7, 0x7},
    {"nf4", 4, Family::kFloat, 23, 127, 0xf},
    {"f6e2m3", 6, Family::kFloat, 3, 1, 0x1f, 0x1f},
    {"f6e3m2", 6, Family::kFloat, 2, 3, 0x1f, 0x1f},
    {"f8e4m3", 8, Family::kFloat, 3, 7, 0x7e, 0x7f},
    {"f8e4m3fnuz", 8, Family::kFloat, 3, 8, 0x7f, 0x80},
    {"f8e5m2", 8, Family::kFloat, 2, 15, 0x7b, 0x7e, 0x7c},
    {"f8e5m2fnuz", 8, Family::kFloat, 2, 16, 0x7f, 0x80},
    {"f8e8m0", 8, Family::kFloat, 0, 127, 0xfe, 0xff},
    {"f16", 16, Family::kFloat, 10, 15, 0x7bff, 0x7e00, 0x7c00},
    {"bf16", 16, Family::kFloat, 7, 127, 0x7f7f, 0x7fc0, 0x7f80},
    {"f32", 32, Family::kFloat, 23, 127},
    {"f64", 64, Family::kFloat, 52, 1023},
    {"complex64", 64},
    {"complex128", 128},
    {"string"},
};
static_assert(std::size(kFormats) == static_cast<size_t>(kString) + 1);

// From Dettmers et al., "QLoRA", 2023, as bitsandbytes and NNCF hold them.
constexpr float kNormalFloats[] = {-1.0F,        -0.6961928F,  -0.52507305F,  -0.3949175F,
                                   -0.28444138F, -0.18477343F, -0.091050036F, 0.0F,
                                   0.0795803F,   0.1609302F,   0.2461123F,    0.33791524F,
                                   0.44070983F,  0.562617F,    0.72295684F,   1.0F};

const Format& FormatOf(ElementType type) { return kFormats[static_cast<int>(type)]; }

template <typename T>
T Load(const std::byte* data, int64_t index) {
  T value;
  std::memcpy(&value, data + index * int64_t{sizeof(T)}, sizeof(T));
  return value;
}

template <typename T>
void Store(std::byte* data, int64_t index, T value) {
  std::memcpy(data + index * int64_t{sizeof(T)}, &value, sizeof(T));
}

uint64_t LoadBits(int bits, const std::byte* data, int64_t index) {
  if (bits == 8) return Load<uint8_t>(data, index);
  if (bits == 64) return Load<uint64_t>(data, index);
  if (bits == 32) return Load<uint32_t>(data, index);
  if (bits == 16) return Load<uint16_t>(data, index);
  if (bits > 64) return 0;
  const int64_t first = index * bits / 8;
  const int64_t shift = index * bits % 8;
  uint32_t window = Load<uint8_t>(data, first);
  if (shift + bits > 8) window |= uint32_t{Load<uint8_t>(data, first + 1)} << 8;
  return (window >> shift) & ((1U << bits) - 1);
}

void StoreBits(int bits, std::byte* data, int64_t index, uint64_t code) {
  if (bits == 8) return Store(data, index, static_cast<uint8_t>(code));
  if (bits == 64) return Store(data, index, code);
  if (bits == 32) return Store(data, index, static_cast<uint32_t>(code));
  if (bits == 16) return Store(data, index, static_cast<uint16_t>(code));
  if (bits > 64) return;
  const int64_t shift = index * bits % 8;
  std::byte* byte = data + index * bits / 8;
  code <<= shift;
  // An element of 6 bits may reach into the next byte.
  for (uint32_t mask = ((1U << bits) - 1) << shift; mask != 0; mask >>= 8, code >>= 8, ++byte) {
    *byte = (*byte & static_cast<std::byte>(~mask)) | static_cast<std::byte>(code & mask);
  }
}

double PowerOfTwo(int exponent) {
  return std::bit_cast<double>(static_cast<uint64_t>(exponent + 1023) << 52);
}

int ExponentOf(double magnitude) {
  return static_cast<int>(std::bit_cast<uint64_t>(magnitude) >> 52) - 1023;
}

double DecodeFloat(ElementType type, uint32_t code) {
  constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
  const Format& format = FormatOf(type);
  if (type == kNF4) return kNormalFloats[code];
  if (type == kF8E8M0) {
    return code == format.nan ? kNan : PowerOfTwo(static_cast<int>(code) - format.bias);
  }
  if (code == format.sign_bit() && !format.has_negative_zero()) return kNan;
  const double sign = (code & format.sign_bit()) != 0 ? -1 : 1;
  code &= ~format.sign_bit();
  if (code == format.infinity) return sign * HUGE_VAL;
  if (code > format.largest) return std::copysign(kNan, sign);
  const int exponent = std::max(static_cast<int>(code >> format.fraction_bits), 1);
  const uint32_t significand = code - (static_cast<uint32_t>(exponent - 1) << format.fraction_bits);
  return sign * significand * PowerOfTwo(exponent - format.bias - format.fraction_bits);
}

// The type has no sign and no zero, and ties go up.
uint32_t EncodeExponent(const Format& format, double magnitude) {
  if (std::isnan(magnitude)) return format.nan;
  magnitude = std::clamp(magnitude, PowerOfTwo(-format.bias), PowerOfTwo(format.bias));
  const int exponent = ExponentOf(magnitude);
  return exponent + format.bias + (magnitude >= 1.5 * PowerOfTwo(exponent) ? 1 : 0);
}

// Ties go down, and NaN becomes 0.
uint32_t EncodeNormalFloat(double value) {
  if (std::isnan(value)) value = 0;
  uint32_t code = 0;
  while (code < 15 && 2 * value > double{kNormalFloats[code]} + kNormalFloats[code + 1]) ++code;
  return code;
}

uint32_t EncodeFloat(ElementType type, double value) {
  if (type == kNF4) return EncodeNormalFloat(value);
  const Format& format = FormatOf(type);
  if (type == kF8E8M0) return EncodeExponent(format, std::fabs(value));
  const uint32_t sign = std::signbit(value) ? format.sign_bit() : 0;
  if (std::isnan(value)) return format.bits < 8 ? format.nan : format.nan | sign;
  const double magnitude = std::min(std::fabs(value), PowerOfTwo(200));
  const int least = 1 - format.bias;
  const int exponent = std::max(ExponentOf(magnitude), least);
  const double significand = std::rint(magnitude * PowerOfTwo(format.fraction_bits - exponent));
  uint32_t code = (static_cast<uint32_t>(exponent - least) << format.fraction_bits) +
                  static_cast<uint32_t>(significand);
  if (code > format.largest) code = format.bits <= 8 ? format.largest : format.infinity;
  return code == 0 && !format.has_negative_zero() ? 0 : code | sign;
}

uint64_t EncodeInteger(ElementType type, double value) {
  if (std::isnan(value)) return 0;
  const Interval range = RangeOf(type);
  value = std::clamp(std::rint(value), range.low, range.high);
  // As doubles, the greatest 64-bit integers round up and out of their types.
  if (type == kU64) return value == range.high ? UINT64_MAX : static_cast<uint64_t>(value);
  if (type == kI64 && value == range.high) return INT64_MAX;
  return static_cast<int64_t>(value);
}

// Calls visit(type), with the types that most parameters have as constants.
void WithCommonType(ElementType type, auto visit) {
  switch (type) {
    case kF32:
      return visit(std::integral_constant<ElementType, kF32>());
    case kF64:
      return visit(std::integral_constant<ElementType, kF64>());
    case kI32:
      return visit(std::integral_constant<ElementType, kI32>());
    case kI8:
      return visit(std::integral_constant<ElementType, kI8>());
    case kU8:
      return visit(std::integral_constant<ElementType, kU8>());
    default:
      return visit(type);
  }
}

}  // namespace

absl::string_view ToString(ElementType type) { return FormatOf(type).name; }

std::optional<ElementType> ParseElementType(absl::string_view name) {
  for (const Format& format : kFormats) {
    if (format.name == name) return static_cast<ElementType>(&format - kFormats);
  }
  return std::nullopt;
}

int BitWidth(ElementType type) { return FormatOf(type).bits; }

bool IsInteger(ElementType type) { return type >= kU2 && type <= kI64; }

bool IsFloat(ElementType type) { return FormatOf(type).family == Family::kFloat; }

bool IsSigned(ElementType type) {
  return FormatOf(type).family == Family::kSigned || (IsFloat(type) && type != kF8E8M0);
}

std::optional<ElementType> IntegerType(int bits, bool is_signed) {
  const Family family = is_signed ? Family::kSigned : Family::kUnsigned;
  for (const Format& format : kFormats) {
    if (format.bits == bits && format.family == family) {
      return static_cast<ElementType>(&format - kFormats);
    }
  }
  return std::nullopt;
}

Interval RangeOf(ElementType type) {
  const Format& format = FormatOf(type);
  if (type == kBool) return {0, 1};
  if (format.family == Family::kUnsigned) return {0, PowerOfTwo(format.bits) - 1};
  if (format.family == Family::kSigned) {
    return {-PowerOfTwo(format.bits - 1), PowerOfTwo(format.bits - 1) - 1};
  }
  double largest = std::numeric_limits<double>::max();
  if (type == kF32) largest = std::numeric_limits<float>::max();
  if (format.largest != 0) largest = DecodeFloat(type, format.largest);
  return {type == kF8E8M0 ? DecodeFloat(type, 0) : -largest, largest};
}

bool IsLossless(ElementType from, ElementType to) {
  if (from == to) return true;
  const Format& source = FormatOf(from);
  const Format& target = FormatOf(to);
  if (target.family == Family::kOther) return false;
  if (source.family == Family::kOther && from != kBool) return false;
  if (!RangeOf(to).Contains(RangeOf(from))) return false;
  if (!IsFloat(from)) {
    const int digits = from == kBool ? 1 : source.bits - (IsSigned(from) ? 1 : 0);
    return IsInteger(to) || digits <= target.fraction_bits + 1;
  }
  return IsFloat(to) && source.fraction_bits <= target.fraction_bits &&
         source.bias + source.fraction_bits <= target.bias + target.fraction_bits &&
         (source.infinity == kNoCode || target.bits > 8);
}

int64_t ByteSize(ElementType type, int64_t count) { return (count * BitWidth(type) + 7) / 8; }

double LoadReal(ElementType type, const std::byte* data, int64_t index) {
  if (type == kF32) return Load<float>(data, index);
  if (type == kF64) return Load<double>(data, index);
  if (type == kU64) return static_cast<double>(Load<uint64_t>(data, index));
  if (!IsFloat(type)) return static_cast<double>(LoadInteger(type, data, index));
  return DecodeFloat(type, static_cast<uint32_t>(LoadBits(BitWidth(type), data, index)));
}

int64_t LoadInteger(ElementType type, const std::byte* data, int64_t index) {
  if (type == kI64) return Load<int64_t>(data, index);
  const Format& format = FormatOf(type);
  if (format.family == Family::kFloat) {
    return static_cast<int64_t>(EncodeInteger(kI64, std::trunc(LoadReal(type, data, index))));
  }
  if (format.family == Family::kOther) return type == kBool && data[index] != std::byte{0} ? 1 : 0;
  const uint64_t code = LoadBits(format.bits, data, index);
  const int spare = format.family == Family::kSigned ? 64 - format.bits : 0;
  return static_cast<int64_t>(code << spare) >> spare;
}

void StoreReal(ElementType type, std::byte* data, int64_t index, double value) {
  if (type == kF32) return Store(data, index, static_cast<float>(value));
  if (type == kF64) return Store(data, index, value);
  if (type == kBool) return Store(data, index, value != 0);
  if (IsFloat(type)) return StoreBits(BitWidth(type), data, index, EncodeFloat(type, value));
  if (IsInteger(type)) StoreBits(BitWidth(type), data, index, EncodeInteger(type, value));
}

void StoreInteger(ElementType type, std::byte* data, int64_t index, int64_t value) {
  if (IsInteger(type)) return StoreBits(BitWidth(type), data, index, value);
  if (type == kF32) return Store(data, index, static_cast<float>(value));
  StoreReal(type, data, index, static_cast<double>(value));
}

[[gnu::flatten]] void LoadReals(ElementType type, const std::byte* data,
                                absl::Span<double> values) {
  WithCommonType(type, [=](auto known) {
    for (int64_t i = 0; i < std::ssize(values); ++i) values[i] = LoadReal(known, data, i);
  });
}

[[gnu::flatten]] void StoreReals(ElementType type, std::byte* data,
                                 absl::Span<const double> values) {
  WithCommonType(type, [=](auto known) {
    for (int64_t i = 0; i < std::ssize(values); ++i) StoreReal(known, data, i, values[i]);
  });
}

double RoundTo(ElementType type, double value) {
  if (type == kF32) return static_cast<float>(value);
  std::byte element[8] = {};
  StoreReal(type, element, 0, value);
  return LoadReal(type, element, 0);
}

}  // namespace lowbit
