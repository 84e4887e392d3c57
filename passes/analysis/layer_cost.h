// What a layer costs in hardware.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace lowbit {

// The least that holds every level of an operand.
struct TrueWidth {
  int bits = 0;
  std::string type;  // "bipolar" for -1 and 1, "ternary", "u4", "i3"; or a float type.
};

struct Cost {
  // For one run, with a dynamic batch counted as 1. Absent if another extent is unknown.
  std::optional<int64_t> macs = 0;
  std::optional<int64_t> bit_operations = 0;  // The MACs times the widths of both operands.
  int64_t weights = 0;                        // The elements of a constant operand.
  int64_t zero_weights = 0;
  int64_t weight_bits = 0;

  Cost& operator+=(const Cost& other);
};

struct LayerCost {
  TrueWidth input;
  TrueWidth weights;
  Cost cost;
};

}  // namespace lowbit
