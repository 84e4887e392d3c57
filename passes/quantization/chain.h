// The elementwise steps that quantizers are written with: shifts, scalings, clamps and conversions.
#pragma once

#include <optional>

#include "lowbit/passes/quantization/quantizer.h"

namespace lowbit {

// One op on `input`, whose other operands are constant or repeat along some axis of it.
struct ChainStep {
  enum class Kind : uint8_t {
    kAdd,
    kSubtract,
    kSubtractFrom,  // operand - input. A negation has no operand.
    kMultiply,
    kDivide,
    kClamp,  // Clamp, Relu, Minimum, Maximum, or a Where that acts as one of them.
    kConvert,
  };

  Kind kind = Kind::kConvert;
  ValueId input = kNoValue;
  ValueId output = kNoValue;
  ValueId operand = kNoValue;  // For a clamp, the low bound.
  ValueId high = kNoValue;

  bool shifts() const { return kind == Kind::kAdd || kind == Kind::kSubtract; }
  bool scales() const { return kind == Kind::kMultiply || kind == Kind::kDivide; }
};

// The step that makes `output`.
std::optional<ChainStep> StepTo(const Graph& graph, ValueId output);
// The step that `use` takes from the value that it reads.
std::optional<ChainStep> StepAt(const Graph& graph, Use use);

// The operand of an arithmetic step, if it is a finite constant of modest size.
std::optional<Param> ConstantOf(const Graph& graph, const ChainStep& step);
// The constant bounds of a clamp; infinite where it has none.
std::optional<Limits> BoundsOf(const Graph& graph, const ChainStep& step);

// Whether a layer multiplies `value`, after steps and ops that pass codes on.
bool FeedsLayer(const Graph& graph, ValueId value, bool through_clamps = true);

// Whether `data` is computed, element by element, from `other` or from what steps make it of.
bool IsMadeWith(const Graph& graph, ValueId data, ValueId other);
// Whether `other` broadcasts to `data` without enlarging it, whatever their unknown extents are.
bool BroadcastsInto(const Graph& graph, ValueId other, ValueId data);

}  // namespace lowbit
