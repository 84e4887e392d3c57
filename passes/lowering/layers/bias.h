// A constant added to the sums of a lowered layer.
#pragma once

#include "lowbit/passes/quantization/param.h"
#include "lowbit/passes/rules/rule.h"

namespace lowbit {

// Whether `constant` is a scalar or one-axis constant, and `storage` the sums of a layer.
bool IsBias(const RuleContext& context, ValueId storage, const Param& constant);

}  // namespace lowbit
