#include "lowbit/kernels/converter.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "lowbit/ir/packing.h"

namespace lowbit {
namespace {

using enum ElementType;

constexpr int64_t kChunk = 2048;

struct FloatFormat {
  ElementType type;
  Encoding plain;
  Encoding saturating;
};

constexpr FloatFormat Format(ElementType type, Encoding plain) {
  Encoding saturating = plain;
  if (plain.bits <= 8) saturating.overflow = plain.largest;
  return {type, plain, saturating};
}

// Bits, mantissa bits, bias, then the codes: largest, infinity, NaN, overflow.
constexpr FloatFormat kFloatFormats[] = {
    Format(kF16, {16, 10, 15, 0x7BFF, 0x7C00, 0x7E00, 0x7C00}),
    Format(kBF16, {16, 7, 127, 0x7F7F, 0x7F80, 0x7FC0, 0x7F80}),
    Format(kF8E4M3, {8, 3, 7, 0x7E, Encoding::kNone, 0x7F, 0x7F}),
    Format(kF8E4M3Fnuz, {8, 3, 8, 0x7F, Encoding::kNone, 0x80, 0x80}),
    Format(kF8E5M2, {8, 2, 15, 0x7B, 0x7C, 0x7E, 0x7C}),
    Format(kF8E5M2Fnuz, {8, 2, 16, 0x7F, Encoding::kNone, 0x80, 0x80}),
    Format(kF4E2M1, {4, 1, 1, 7, Encoding::kNone, 7, 7}),
};

const Encoding* PackedEncoding(ElementType type, bool wraps) {
  static constexpr Encoding kEncodings[2][3] = {
      {{.bits = 2, .low = 0, .high = 3}, {.bits = 2, .low = -2, .high = 1}, {.bits = 2}},
      {{.bits = 4, .low = 0, .high = 15}, {.bits = 4, .low = -8, .high = 7}, {.bits = 4}}};
  const int kind = IsInteger(type) && IsSigned(type) ? 1 : 0;
  return &kEncodings[BitWidth(type) == 4 ? 1 : 0][wraps ? 2 : kind];
}

void UnpackNormalFloats(const void* in, const Encoding& /*encoding*/, void* out, int64_t count) {
  static const Tensor levels = LevelsOf(kNF4);
  const std::byte* table = levels.data();
  for (int64_t i = 0; i < count; ++i) {
    const int code = static_cast<const uint8_t*>(in)[i / 2] >> (i % 2 * 4) & 0xF;
    std::memcpy(static_cast<std::byte*>(out) + i * sizeof(float), table + code * sizeof(float),
                sizeof(float));
  }
}

// The type through which vector loops can convert with just one rounding.
std::optional<ElementType> HubBetween(ElementType from, ElementType to, bool saturate) {
  for (const ElementType type : {from, to}) {
    if (type == kF8E8M0 || BitWidth(type) == 6) return std::nullopt;
  }
  if (to == kNF4) return std::nullopt;
  const bool is_narrow = BitWidth(from) <= 16;
  if (!IsFloat(from) && !IsFloat(to) && (is_narrow || from == kI32 || to == kI32)) return kI32;
  if (is_narrow || from == kF32 || to == kF32) return kF32;
  if ((from == kI32 && to == kF64) || (from == kF64 && to == kI32)) return kI32;
  // StoreReal always saturates.
  if (!saturate && IsFloat(to) && BitWidth(to) == 8) return kF32;
  return std::nullopt;
}

}  // namespace

std::optional<Native> NativeOf(ElementType type) {
  // In the order of Native.
  static constexpr ElementType kTypes[] = {kBool, kU8,  kI8,  kU16, kI16, kU32,
                                           kI32,  kU64, kI64, kF32, kF64};
  const ElementType* found = std::find(std::begin(kTypes), std::end(kTypes), type);
  if (found == std::end(kTypes)) return std::nullopt;
  return static_cast<Native>(found - kTypes);
}

bool IsComputable(ElementType type) { return type == kBool || IsInteger(type) || IsFloat(type); }

ElementType UnpackedType(ElementType type) {
  if (BitWidth(type) >= 8 || !IsComputable(type)) return type;
  return IsFloat(type) ? kF32 : kI8;
}

const Encoding* FloatEncoding(ElementType type, bool saturate) {
  for (const FloatFormat& format : kFloatFormats) {
    if (format.type == type) return saturate ? &format.saturating : &format.plain;
  }
  return nullptr;
}

Converter::Converter(const Loops& loops, ElementType from, ElementType to, bool saturate)
    : from_(from),
      to_(to),
      from_bits_(BitWidth(from)),
      to_bits_(BitWidth(to)),
      copies_(from_bits_ == to_bits_ && to_bits_ >= 8 &&
              (from == to || (!IsFloat(from) && IsInteger(to)))) {
  if (copies_) return;
  if (const std::optional<ElementType> hub = HubBetween(from, to, saturate)) {
    Plan(loops, *hub, saturate);
  }
}

void Converter::Plan(const Loops& loops, ElementType hub, bool saturate) {
  static constexpr Encoding kNative;
  const auto add = [this](CastLoop loop, const Encoding* encoding) {
    steps_[step_count_++] = {loop, encoding};
  };
  const auto add_cast = [&](ElementType from, ElementType to) {
    // Packed integers travel as i8.
    const Native in = NativeOf(from).value_or(Native::kI8);
    const Native out = NativeOf(to).value_or(Native::kI8);
    if (in != out) add(loops.find_cast(in, out), &kNative);
  };
  if (from_bits_ < 8) {
    add(from_ == kNF4 ? UnpackNormalFloats : loops.unpack, PackedEncoding(from_, false));
  }
  if (hub == kI32 && from_bits_ <= 8 && to_ == kI16 && from_ != kBool) {
    add_cast(from_, to_);
  } else if (hub != kI32 || from_bits_ > 8 || to_bits_ > 8 || to_ == kBool) {
    const Encoding* from_format = FloatEncoding(from_, false);
    const Encoding* to_format = FloatEncoding(to_, saturate);
    from_format ? add(loops.widen_float, from_format) : add_cast(from_ == kNF4 ? kF32 : from_, hub);
    to_format ? add(loops.narrow_float, to_format) : add_cast(hub, to_);
  }
  if (to_bits_ < 8) add(loops.pack, PackedEncoding(to_, hub == kI32 || IsFloat(to_)));
}

void Converter::ConvertOne(const std::byte* in, int64_t in_index, std::byte* out,
                           int64_t out_index) const {
  // A byte is cleared by the first element that reaches it.
  if (const int64_t used = ByteSize(to_, out_index); to_bits_ < 8) {
    std::fill(out + used, out + ByteSize(to_, out_index + 1), std::byte{0});
  }
  if (!IsFloat(from_) && IsInteger(to_)) {
    return StoreInteger(to_, out, out_index, LoadInteger(from_, in, in_index));
  }
  const double value = LoadReal(from_, in, in_index);
  if (to_ == kBool) return StoreInteger(to_, out, out_index, value != 0 ? 1 : 0);
  StoreReal(to_, out, out_index, IsInteger(to_) ? std::trunc(value) : value);
}

void Converter::operator()(const std::byte* in, int64_t in_first, std::byte* out, int64_t out_first,
                           int64_t count) const {
  if (copies_) {
    const int width = to_bits_ / 8;
    std::memcpy(out + out_first * width, in + in_first * width, count * width);
    return;
  }
  alignas(64) std::byte buffers[2][kChunk * sizeof(float)];
  for (int64_t done = 0; done < count;) {
    const int64_t in_bit = (in_first + done) * from_bits_;
    const int64_t out_bit = (out_first + done) * to_bits_;
    if (step_count_ == 0 || in_bit % 8 != 0 || out_bit % 8 != 0) {
      ConvertOne(in, in_first + done, out, out_first + done);
      ++done;
      continue;
    }
    const int64_t length = step_count_ == 1 ? count - done : std::min(kChunk, count - done);
    const std::byte* source = in + in_bit / 8;
    for (int i = 0; i < step_count_; ++i) {
      std::byte* target = i + 1 == step_count_ ? out + out_bit / 8 : buffers[i % 2];
      steps_[i].loop(source, *steps_[i].encoding, target, length);
      source = target;
    }
    done += length;
  }
}

}  // namespace lowbit
