// Values stored as factor * x, with a power of two that lifts them out of f16's subnormal range.
#pragma once

#include <vector>

#include "lowbit/passes/rules/rule.h"

namespace lowbit {

bool IsPowerOfTwo(double value);

// For every value, by its id, the largest factor under which it stays finite in f16, but at least
// 1. An input without a stated range may hold any finite f16, and a value without a bound has no
// headroom, so no factor adds an overflow. Only a user who names factors vouches for the unknown.
absl::StatusOr<std::vector<double>> FindHeadroom(const RuleContext& context);

// Adds factor * value: as a constant if `value` is one, or else by multiplying.
ValueId AddRescaled(const RuleContext& context, Patch& patch, ValueId value, double factor);

}  // namespace lowbit
