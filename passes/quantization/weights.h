// The elements of weights that a few ops compute from a constant.
#pragma once

#include "lowbit/passes/rules/rule.h"

namespace lowbit {

// The result of `node` for `data` in place of its first operand. The others must be constant.
absl::StatusOr<Tensor> ApplyToData(const RuleContext& context, NodeId node, Tensor data);

// The elements of `value`, if a short chain of ops computes it from a constant; folding spares such
// a chain when it looks like quantized weights. Else null. May be lazy.
absl::StatusOr<Tensor> EvaluateWeights(const RuleContext& context, ValueId value);

}  // namespace lowbit
