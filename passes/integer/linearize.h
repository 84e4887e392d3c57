// Reads the float ops above a value as a LinearForm, adding the integer ops that this takes.
#pragma once

#include "lowbit/passes/integer/fixed_point.h"

namespace lowbit {

// Follows sums, constant factors, BatchNorm, products, clamps, PRelu and averages up to integers.
OrDeclined<LinearForm> Linearize(const RuleContext& context, Patch& patch, ValueId value);

// These take the op of `node`, and the form of its data.
OrDeclined<LinearForm> LinearizePool(const Target& target, Patch& patch, NodeId node,
                                     const LinearForm& data);
OrDeclined<LinearForm> LinearizeReduction(const Target& target, Patch& patch, NodeId node,
                                          const LinearForm& data);

Declined DeclineFloatOp(const Graph& graph, NodeId node);

}  // namespace lowbit
