// What an op says of itself, so that passes need no lists of ops.
#pragma once

#include <algorithm>
#include <cstdint>
#include <initializer_list>

namespace lowbit {

// A set of operands, by position. The last that it can name stands for all later ones too.
class PortMask {
 public:
  constexpr PortMask() = default;
  constexpr PortMask(std::initializer_list<int> ports) {
    for (const int port : ports) bits_ |= uint32_t{1} << port;
  }
  static constexpr PortMask All() { return PortMask().WithBits(~uint32_t{0}); }

  constexpr bool empty() const { return bits_ == 0; }
  constexpr bool contains(int port) const { return (bits_ >> std::min(port, 31) & 1) != 0; }
  constexpr PortMask operator|(PortMask other) const { return WithBits(other.bits_); }
  constexpr bool operator==(const PortMask&) const = default;

 private:
  constexpr PortMask WithBits(uint32_t more) const {
    PortMask result = *this;
    result.bits_ |= more;
    return result;
  }

  uint32_t bits_ = 0;
};

// An op that states none gets the cautious ones: it needs f32, and nothing moves past it.
struct Traits {
  PortMask data = {0};  // The other operands are shapes, axes, indices, conditions or parameters.
  PortMask limits;      // Scalars in the units of the data: bounds and fill values.

  // Each element of the result is an element of the data or a limit...
  bool selects = false;
  // ...and the data has no say in which. Such an op is also monotone and homogeneous.
  bool copies = false;
  bool fills = false;  // It may put its limit, or else 0, where it has no element to copy.

  bool elementwise = false;  // After NumPy broadcasting.
  bool monotone = false;     // No result falls when an element of the data rises.
  bool homogeneous = false;  // A positive factor on all data and limits multiplies the result.
  bool needs_reals = false;  // Codes are of no use to it, unless a target says so.
  bool needs_f32 = false;    // f16 would overflow within it, or misplace codes.

  // The operands that are in the units of the result, if it selects or is homogeneous.
  constexpr PortMask values() const { return data | limits; }
  constexpr bool clamps() const { return selects && !copies && elementwise && monotone; }
};

// Those of an op that only copies.
constexpr Traits Copying(bool fills = false, PortMask data = {0}, PortMask limits = {}) {
  return {data, limits, true, true, fills, false, true, true};
}

// Those of an op that takes the largest or least of some elements of its data.
constexpr Traits Extreme(bool elementwise = false, PortMask data = {0}, PortMask limits = {}) {
  return {data, limits, true, false, false, elementwise, true, true};
}

}  // namespace lowbit
