// Whether the target, and the ops below a value, can do anything with its codes.
#pragma once

#include <optional>
#include <variant>

#include "lowbit/passes/quantization/grid.h"

namespace lowbit {

// Declines unless the target's `node` takes this stored value and grid as its data.
std::optional<Declined> CheckAccepted(const RuleContext& context, NodeId node,
                                      const Dequantized& input);

// Whether the target takes a dequantization anywhere. Others fuse Dequantize, op, Quantize.
bool MovesFreely(const Target& target);

// Whether a MatMul or convolution reads `value`, directly or through a few ops that pass codes on.
bool FeedsContraction(const RuleContext& context, ValueId value);

// Whether a move past `node` that complicates the grid gains anything on this target.
bool IsWorthwhile(const RuleContext& context, NodeId node);

// Whether some user of `value` might compute with its codes, were it a dequantization.
bool FeedsIntegerOp(const RuleContext& context, ValueId value);

}  // namespace lowbit
