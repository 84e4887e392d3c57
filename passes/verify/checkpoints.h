// Recognizes where a graph makes codes, however its quantizers are spelt.
#pragma once

#include <optional>

#include "lowbit/passes/verify/approximation.h"

namespace lowbit {

// Whether `node` turns data, not constants, into codes.
bool MakesCodes(const Graph& graph, NodeId node);

// The limits of the codes that `node` makes from `operands`, if it begins a quantizer. `open` has
// the limits of its first operand, if that holds codes which nothing has matched yet.
std::optional<Interval> CodesMade(const Graph& graph, NodeId node,
                                  absl::Span<const Approximation> operands, ElementType type,
                                  const std::optional<Interval>& open);

// A quantizer may be spelt as a rounding, the addition of a zero point, clamps and a Convert.
// Returns the last value of that chain, and narrows `codes` to its limits.
ValueId FollowCodes(const Graph& graph, ValueId value, Interval& codes);

bool PartOfQuantizer(const Op& op);
bool MovesCodes(const Op& op);  // So that they keep their meaning.

// Whether each channel of the codes from `node` may number them in its own way.
bool NumbersByChannel(const Graph& graph, NodeId node);

}  // namespace lowbit
