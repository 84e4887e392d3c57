// How one quantized operand of a layer becomes an operand of the integer op.
#pragma once

#include "lowbit/passes/analysis/accumulator.h"
#include "lowbit/passes/quantization/layer.h"

namespace lowbit {

// The operand is (codes + offset - zero - excess) * scale. Where they are computed at run time,
// runtime_scale is a further factor, and runtime_zero or runtime_excess a further zero point.
struct LayerOperand {
  ValueId codes = kNoValue;
  Interval range;  // Of the codes, before the offset.
  Param scale = 1;
  ValueId runtime_scale = kNoValue;
  ValueId runtime_zero = kNoValue;    // One that the op subtracts.
  ValueId runtime_excess = kNoValue;  // One that takes a correction term.
  bool in_blocks = false;             // Its grid changes along the sum, and has not been read.

  ElementType type = ElementType::kUnknown;  // What the op reads the codes as.
  int64_t offset = 0;                        // Moves them into that type.
  Param zero;                                // The part of the zero point that the op subtracts.
  Param excess;                              // The rest, which takes a correction term.

  bool has_excess() const { return runtime_excess != kNoValue || !excess.Is(0); }
};

// Checks one operand of a layer, and fits it to the target's port. With `only_unsigned`, it passes
// over the port's signed types.
OrDeclined<LayerOperand> FitOperand(const RuleContext& context, const Layer& layer, int port,
                                    bool only_unsigned = false);

// Whether this operand would let the layer be lowered.
bool IsReady(const RuleContext& context, const Layer& layer, int port);

// The operand as the accumulator analysis sees it. Differences are the same without the offset.
Factor FactorOf(const Graph& graph, const LayerOperand& operand);

// Adds `codes`, the operand's or its run-time zero point, as the op reads them.
ValueId AddShifted(Patch& patch, const LayerOperand& operand, ValueId codes);

// Adds an operand's run-time scale or excess, placed so that it broadcasts to the layer's result.
ValueId AddForResult(Patch& patch, const Layer& layer, int port, ValueId parameter);

// The refusal of a layer with an operand in blocks.
Declined DeclineBlocks(const Graph& graph, const Layer& layer, int port);

}  // namespace lowbit
