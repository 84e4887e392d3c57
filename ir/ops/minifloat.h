// Floats of a few bits, in any format, computed with ordinary arithmetic.
#pragma once

#include "lowbit/ir/ops/decomposition.h"
#include "lowbit/ir/ops/quantization.h"

namespace lowbit {

// A sign, an exponent and a mantissa, with subnormal numbers.
struct MinifloatFormat {
  ElementType type;
  int mantissa_bits;
  int exponent_bias;
};

inline constexpr MinifloatFormat kMinifloatFormats[] = {
    {ElementType::kF4E2M1, 1, 1},      {ElementType::kF6E2M3, 3, 1},
    {ElementType::kF6E3M2, 2, 3},      {ElementType::kF8E4M3, 3, 7},
    {ElementType::kF8E4M3Fnuz, 3, 8},  {ElementType::kF8E5M2, 2, 15},
    {ElementType::kF8E5M2Fnuz, 2, 16},
};

// The values of `x` in such a format, saturated at `largest`. All are of the working type.
ValueId RoundToMinifloat(Builder& builder, ValueId x, ValueId mantissa_bits, ValueId exponent_bias,
                         ValueId largest, Quantize::Rounding rounding);
// The same for one of kMinifloatFormats, to nearest even.
ValueId RoundToMinifloat(Builder& builder, ValueId x, ElementType type);

}  // namespace lowbit
