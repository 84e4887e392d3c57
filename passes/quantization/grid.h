// Dequantizations as rules see them: x = (codes - zero) * scale.
#pragma once

#include <optional>

#include "lowbit/passes/quantization/param.h"
#include "lowbit/passes/rules/rule.h"

namespace lowbit {

// Rules make no scale or zero point with more elements than this, unless it had them before.
inline constexpr int64_t kMaxParamSize = int64_t{1} << 18;

// Both are finite. A scale may be negative or 0; a zero point may be fractional or out of range.
struct Grid {
  Param scale = 1;
  Param zero = 0;

  bool is_scalar() const { return scale.is_scalar() && zero.is_scalar(); }
  bool VariesOn(int axis, int rank) const {
    return scale.VariesOn(axis, rank) || zero.VariesOn(axis, rank);
  }
  bool operator==(const Grid&) const = default;
};

struct Dequantized {
  ValueId codes;  // What is stored: codes, an accumulator, or a real intermediate.
  Grid grid;
};

// The grid of a Quantize or Dequantize node, if it is constant, finite and not in blocks.
std::optional<Grid> GridOf(const Graph& graph, NodeId node);

// Matches a Dequantize that has such a grid. `value` may be kNoValue.
std::optional<Dequantized> MatchDequantize(const Graph& graph, ValueId value);

// The type of derived scales and codes in floats behind a value of type `real`.
ElementType WorkingType(ElementType real);

// Declines a derived grid that overflows that type, or whose non-zero scale underflows it. A dead
// channel, whose scale is nothing beside the largest, may underflow.
std::optional<Declined> CheckRepresentable(const Grid& grid, ElementType real);

// Adds a Dequantize in canonical form: the zero point has the type of the codes if it fits, and is
// left out if 0. Adds nothing for a stored value of type `real` under the identity grid.
ValueId AddDequantize(Builder& builder, ValueId codes, const Grid& grid, ElementType real);

// Just its operands.
Values AddDequantizeOperands(Builder& builder, ValueId codes, const Grid& grid, ElementType real);

// Ends a rule by replacing `old` with the dequantization of `codes`, if it is representable.
Outcome ReplaceByDequantize(Patch patch, ValueId old, ValueId codes, const Grid& grid);

// Adds codes - zero as the working type of `real`: the stored value over which a scale moves alone.
ValueId AddCentered(Builder& builder, ValueId codes, const Param& zero, ElementType real);

// Param::Of, if that is finite.
std::optional<Param> FiniteParam(const Graph& graph, ValueId value);
// A constant of modest size, which may sit behind a Convert or a Dequantize, if it is finite.
std::optional<Param> RealConstant(const Graph& graph, ValueId value);

// Adds a constant that broadcasts to `data`.
ValueId AddParam(Builder& builder, const Param& param, ElementType type, ValueId data);

// `parameter` with axes of extent 1 in front, up to `rank`.
ValueId AtRank(Builder& builder, ValueId parameter, int rank);

// `zero` with each element that lies within `tolerance` codes of a whole number set to it.
Param SnapToCodes(const Param& zero, double tolerance = 1.0 / 65536);

// The same for a quotient of stored floats, whose rounding error grows with its size.
Param SnapDerived(const Param& quotient);

// a / b, taking 0 / 0 as 0. Absent if anything else is divided by 0.
std::optional<Param> DivideWhereNeeded(const Param& a, const Param& b);

// The largest absolute value.
double Magnitude(const Param& param);

}  // namespace lowbit
