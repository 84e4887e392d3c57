// Makes up for the parts of zero points that an integer op cannot subtract itself. With a and b
// the operands as the op centers them, and da and db those parts,
//
//   sum (a - da) * (b - db) == sum a * b - sum da * (b - db) - sum a * db.
//
// Padding adds to none of these sums, so a correction may differ at the borders.
#pragma once

#include <array>

#include "lowbit/passes/lowering/layer_operand.h"
#include "lowbit/passes/quantization/grid.h"

namespace lowbit {

// The integer op in a patch.
struct IntegerProduct {
  ElementType accumulator;
  std::array<ValueId, 2> operands;
  std::array<ValueId, 2> zeros;
  ValueId sum;
};

// Adds the corrections. Returns the corrected sum as a stored value and a zero point.
absl::StatusOr<OrDeclined<Dequantized>> AddCorrections(const RuleContext& context, Patch& patch,
                                                       const Layer& layer,
                                                       const std::array<LayerOperand, 2>& operands,
                                                       const IntegerProduct& product);

}  // namespace lowbit
