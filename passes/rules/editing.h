// Steps that many rules take to build their patch.
#pragma once

#include "lowbit/passes/rules/rule.h"

namespace lowbit {

// The rule that replaces a node by its decomposition, if it has one.
absl::StatusOr<Outcome> DecomposeNode(const RuleContext& context, NodeId node);

// Adds `node` again, as `op`, with `data` for its first operand. That of a Binary gets its type.
Values AddWithData(Patch& patch, NodeId node, const Op& op, ValueId data);

}  // namespace lowbit
