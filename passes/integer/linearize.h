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

// What the quantizer at `node` comes nearest to, as a function of the sum of `weighted`, whose
// factors are whole weights. That sum lies in `range`. Nothing says that it gives the same codes.
std::optional<ProposedRescale> ProposeRescale(const RuleContext& context, NodeId node,
                                              absl::Span<const Term> weighted,
                                              const Interval& range);

Declined DeclineFloatOp(const Graph& graph, NodeId node);

}  // namespace lowbit
