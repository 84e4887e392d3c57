// How one quantized operand of a layer becomes an operand of the integer op.
#pragma once

#include "lowbit/passes/analysis/accumulator.h"
#include "lowbit/passes/quantization/layer.h"

namespace lowbit {

// The operand is (codes + offset - zero - excess) * scale, or with the run-time values,
// (codes - runtime_zero) * runtime_scale.
struct LayerOperand {
  ValueId codes = kNoValue;
  Interval range;  // Of the codes, before the offset.
  Param scale = 1;
  ValueId runtime_scale = kNoValue;
  ValueId runtime_zero = kNoValue;

  ElementType type = ElementType::kUnknown;  // What the op reads the codes as.
  int64_t offset = 0;                        // Moves them into that type.
  Param zero;                                // The part of the zero point that the op subtracts.
  Param excess;                              // The rest, which takes a correction term.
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

// Adds the run-time scale, reshaped so that it broadcasts to the result of the layer.
ValueId AddRuntimeScale(Patch& patch, const Layer& layer, int port, const LayerOperand& operand);

}  // namespace lowbit
