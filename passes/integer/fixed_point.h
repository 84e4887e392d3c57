// Real values as weighted sums of integer tensors, and the integer arithmetic that rounds them.
#pragma once

#include <vector>

#include "lowbit/ir/ops/rescale.h"
#include "lowbit/passes/quantization/param.h"
#include "lowbit/passes/rules/rule.h"

namespace lowbit {

// (integers - zero) * factor
struct Term {
  ValueId integers = kNoValue;
  Interval range;  // Of the integers.
  Param factor = 1;
  Param zero = 0;  // Whole numbers.

  double reach() const;  // The largest |integers - zero|.
};

// The sum of the terms and `offset`, which is within `error` of the value that it stands for.
// The integers broadcast to the shape of that value, and no parameter enlarges it.
struct LinearForm {
  std::vector<Term> terms;
  Param offset = 0;
  double error = 0;

  LinearForm Times(const Param& factor) const;
  LinearForm Plus(const LinearForm& other) const;
  Param Bound() const;  // On its magnitude.
};

// The integers to which a form is rounded: clamp(round(form) + zero).
struct CodeSpace {
  ElementType type = ElementType::kI32;
  Interval limits;
  Param zero = 0;  // Whole numbers.
  Rescale::Rounding rounding = Rescale::Rounding::kHalfEven;
};

struct Rounded {
  ValueId codes = kNoValue;
  double error = 0;  // The most by which the value moves before it is rounded, unless it saturates.
};

// Adds a Rescale. One term takes the offset as a rounded bias, if that is fine enough. Otherwise
// each term is multiplied first, and their sum is shifted.
OrDeclined<Rounded> AddRounded(Builder& builder, const LinearForm& form, const CodeSpace& space,
                               int multiplier_bits);

// clamp(round((n + bias) * multiplier / 2^shift) + zero), for an i32 n.
struct ProposedRescale {
  Param bias;
  Param multiplier;
  Param zero;
  Rescale op;

  ValueId AddTo(Builder& builder, ValueId n) const;
};

// The nearest such form of `form`, which has one term, with the shortest shift. Absent if none
// fits.
std::optional<ProposedRescale> NearestRescale(const LinearForm& form, const CodeSpace& space,
                                              int multiplier_bits);

// The same value as one term of i32 within 2^bits, with a positive factor and no zero or offset.
OrDeclined<LinearForm> AddCollapsed(Builder& builder, const LinearForm& form, int bits,
                                    const Target& target);

// integers + offset, as `type`.
ValueId AddOffset(Builder& builder, ValueId integers, const Param& offset, ElementType type);

// i32 if it holds this magnitude, else i64.
ElementType WideTypeFor(double magnitude);

}  // namespace lowbit
