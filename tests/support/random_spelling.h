// Random quantizers, written as arithmetic in random ways.
#pragma once

#include "lowbit/tests/support/random_graph.h"

namespace lowbit {

// What is wrong with a quantizer that no integer type can stand for.
enum class Flaw : uint8_t {
  kNone,
  kNoRounding,
  kOneSidedClamp,
  kClampBetweenCodes,
  kCutoffAtAnotherValue,  // where(q > high, high - 0.5, q)
  kGradientOfAnother,     // y + (round(y) - y')
};

struct SpeltQuantizer {
  ValueId codes;  // In floats, with the zero point added.
  ValueId real;
  std::vector<double> ties;  // Inputs at which a code changes, if the scale is constant.
};

// Quantizes `x`, whose last axis has a known extent, per tensor, row or group.
SpeltQuantizer SpellQuantizer(Draft& draft, ValueId x, Flaw flaw = Flaw::kNone);

}  // namespace lowbit
