// Loops that change how elements are stored. Eigen has no packets of most of these types, so they
// are written for the compiler to vectorise.
#include <bit>
#include <limits>
#include <type_traits>

#include "lowbit/kernels/isa/isa.h"
#include "lowbit/kernels/isa/narrow_float.h"

namespace lowbit::LOWBIT_ISA {
namespace {

constexpr uint32_t kQuietNan = 0x7FC00000;

template <typename To, typename From>
To Saturate(From x) {
  constexpr To kMax = std::numeric_limits<To>::max();
  constexpr auto kLow = static_cast<From>(std::numeric_limits<To>::min());
  constexpr auto kHigh = static_cast<From>(kMax);
  x = x == x ? x : 0;  // NOLINT(misc-redundant-expression): false for NaN.
  x = x > kLow ? x : kLow;
  if constexpr (sizeof(To) < sizeof(From)) {
    return static_cast<To>(x < kHigh ? x : kHigh);
  } else {
    return x < kHigh ? static_cast<To>(x) : kMax;  // kHigh was rounded up.
  }
}

template <typename From, typename To>
void Cast(const void* __restrict in, const Encoding&, void* __restrict out, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    const From x = LoadAt<From>(in, i);
    if constexpr (std::is_same_v<To, bool>) {
      StoreAt<uint8_t>(out, i, x != 0);
    } else if constexpr (std::is_floating_point_v<From> && std::is_integral_v<To>) {
      StoreAt(out, i, Saturate<To>(x));
    } else {
      StoreAt(out, i, static_cast<To>(x));
    }
  }
}

template <typename Visit>
CastLoop WithNative(Native type, Visit visit) {
  switch (type) {
    case Native::kBool:
    case Native::kU8:
      return visit(uint8_t{});
    case Native::kI8:
      return visit(int8_t{});
    case Native::kU16:
      return visit(uint16_t{});
    case Native::kI16:
      return visit(int16_t{});
    case Native::kU32:
      return visit(uint32_t{});
    case Native::kI32:
      return visit(int32_t{});
    case Native::kU64:
      return visit(uint64_t{});
    case Native::kI64:
      return visit(int64_t{});
    case Native::kF32:
      return visit(float{});
    case Native::kF64:
      return visit(double{});
  }
  return nullptr;
}

template <typename From>
CastLoop CastFrom(Native to) {
  if (to == Native::kBool) return Cast<From, bool>;
  return WithNative(to, []<typename To>(To) -> CastLoop { return Cast<From, To>; });
}

template <typename To>
CastLoop CastTo(Native from) {
  return WithNative(from, []<typename From>(From) -> CastLoop { return Cast<From, To>; });
}

CastLoop FindCast(Native from, Native to) {
  if (from == Native::kF32) return CastFrom<float>(to);
  if (from == Native::kI32) return CastFrom<int32_t>(to);
  if (to == Native::kF32) return CastTo<float>(from);
  if (to == Native::kI16 && from == Native::kU8) return Cast<uint8_t, int16_t>;
  if (to == Native::kI16 && from == Native::kI8) return Cast<int8_t, int16_t>;
  return to == Native::kI32 ? CastTo<int32_t>(from) : nullptr;
}

template <typename Code>
void Widen(const void* __restrict in, const Encoding format, void* __restrict out, int64_t count) {
  const int32_t sign_bit = 1 << (format.bits - 1);
  const int32_t nan_for_zero = format.nan == sign_bit ? sign_bit : Encoding::kNone;
  const int32_t least_normal = 1 << format.mantissa_bits;
  const float least = PowerOfTwo(1 - format.bias - format.mantissa_bits);
  for (int64_t i = 0; i < count; ++i) {
    const int32_t code = LoadAt<Code>(in, i);
    const int32_t magnitude = code & (sign_bit - 1);
    const uint32_t normal = (magnitude << (kMantissaBits - format.mantissa_bits)) +
                            ((kBias - format.bias) << kMantissaBits);
    const auto subnormal = std::bit_cast<uint32_t>(static_cast<float>(magnitude) * least);
    uint32_t bits = magnitude < least_normal ? subnormal : normal;
    bits = magnitude > format.largest ? kQuietNan : bits;
    bits = magnitude == format.infinity ? kInfinity : bits;
    bits |= static_cast<uint32_t>(code & sign_bit) << (32 - format.bits);
    StoreAt(out, i, code == nan_for_zero ? kQuietNan : bits);
  }
}

void WidenFloat(const void* __restrict in, const Encoding& format, void* __restrict out,
                int64_t count) {
  if (format.bits <= 8) return Widen<uint8_t>(in, format, out, count);
  if (format.bias != kBias) return Widen<uint16_t>(in, format, out, count);
  for (int64_t i = 0; i < count; ++i) StoreAt(out, i, uint32_t{LoadAt<uint16_t>(in, i)} << 16);
}

void NarrowFloats(const void* __restrict in, const Encoding& format, void* __restrict out,
                  int64_t count) {
  const auto run = [=, narrow = NarrowFloat(format)]<typename Code>(Code) {
    for (int64_t i = 0; i < count; ++i) StoreAt<Code>(out, i, narrow(LoadAt<float>(in, i)));
  };
  format.bits <= 8 ? run(uint8_t{}) : run(uint16_t{});
}

template <int kBits>
void UnpackBits(const uint8_t* __restrict in, bool is_signed, uint8_t* __restrict out,
                int64_t count) {
  constexpr int kPerByte = 8 / kBits;
  const uint8_t sign = is_signed ? 1 << (kBits - 1) : 0;
  const auto field = [sign](uint8_t byte, int64_t slot) {
    return static_cast<uint8_t>((((byte >> (slot * kBits)) & ((1 << kBits) - 1)) ^ sign) - sign);
  };
  const int64_t bytes = count / kPerByte;
  for (int64_t i = 0; i < bytes; ++i) {
    for (int slot = 0; slot < kPerByte; ++slot) out[i * kPerByte + slot] = field(in[i], slot);
  }
  for (int64_t i = bytes * kPerByte; i < count; ++i) out[i] = field(in[bytes], i % kPerByte);
}

void Unpack(const void* in, const Encoding& format, void* out, int64_t count) {
  (format.bits == 4 ? UnpackBits<4> : UnpackBits<2>)(static_cast<const uint8_t*>(in),
                                                     format.low < 0, static_cast<uint8_t*>(out),
                                                     count);
}

template <int kBits>
void PackBits(const int8_t* __restrict in, int8_t low, int8_t high, uint8_t* __restrict out,
              int64_t count) {
  constexpr int kPerByte = 8 / kBits;
  const auto join = [=](int64_t byte, int64_t slots) {
    uint8_t joined = 0;
    for (int slot = 0; slot < slots; ++slot) {
      int8_t value = in[byte * kPerByte + slot];
      value = value < low ? low : value;
      value = value > high ? high : value;
      joined |= (value & ((1 << kBits) - 1)) << (slot * kBits);
    }
    return joined;
  };
  const int64_t bytes = count / kPerByte;
  for (int64_t i = 0; i < bytes; ++i) out[i] = join(i, kPerByte);
  if (count % kPerByte != 0) out[bytes] = join(bytes, count % kPerByte);
}

void Pack(const void* in, const Encoding& format, void* out, int64_t count) {
  (format.bits == 4 ? PackBits<4> : PackBits<2>)(static_cast<const int8_t*>(in), format.low,
                                                 format.high, static_cast<uint8_t*>(out), count);
}

void Repeat(int width, const void* in, int64_t count, int64_t times, void* out) {
  WithWidth(width, [=]<typename T>(T) {
    for (int64_t i = 0; i < count; ++i) {
      T block[kLoopBlock];
      for (T& element : block) element = LoadAt<T>(in, i);
      for (int64_t done = 0; done < times; done += kLoopBlock) {
        std::memcpy(static_cast<char*>(out) + (i * times + done) * sizeof(T), block, sizeof(block));
      }
    }
  });
}

}  // namespace

#define LOWBIT_QUOTE_INNER(name) #name
#define LOWBIT_QUOTE(name) LOWBIT_QUOTE_INNER(name)

constinit const Loops kLoops = {
    .name = LOWBIT_QUOTE(LOWBIT_ISA),
    .find_map = FindMap,
    .find_cast = FindCast,
    .widen_float = WidenFloat,
    .narrow_float = NarrowFloats,
    .unpack = Unpack,
    .pack = Pack,
    .repeat = Repeat,
    .transpose = Transpose,
    .widen_bounds = WidenBounds,
    .add_by_sign = AddBySign,
    .tally_exponents = TallyExponents,
    .multiply_f32 = MultiplyF32,
    .multiply_f64 = MultiplyF64,
    .multiply_pairs = MultiplyPairs,
    .pair_rows = PairRows,
};

}  // namespace lowbit::LOWBIT_ISA
