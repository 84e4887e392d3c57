// Absorbs a shift of codes into its neighbours: adding a whole number to both the codes and the
// zero point changes nothing.
#include <cmath>

#include "lowbit/ir/ops/expansion.h"
#include "lowbit/ir/ops/quantization.h"
#include "lowbit/ir/ops/recurrent.h"
#include "lowbit/ir/ops/reduction.h"
#include "lowbit/passes/lowering/families.h"
#include "lowbit/passes/quantization/grid.h"
#include "lowbit/passes/quantization/param.h"
#include "lowbit/passes/quantization/quantizer.h"
#include "lowbit/passes/rules/editing.h"
#include "lowbit/passes/rules/rule.h"
#include "lowbit/passes/rules/walk.h"

namespace lowbit {
namespace {

absl::StatusOr<Outcome> IntoDequantize(const Graph& graph, NodeId node) {
  const auto* shift = graph.Match<ShiftCodes>(graph.input(node, 0));
  const std::optional<Grid> grid = shift != nullptr ? GridOf(graph, node) : std::nullopt;
  if (!grid || !grid->zero.IsIntegral()) return NoMatch{};
  // A recurrent cell consumes the Dequantize itself, and wants the type that the shift gives.
  for (const Use& use : graph.uses(graph.output(node))) {
    if (graph.Match<Recurrent>(use.node) != nullptr) return NoMatch{};
  }
  const Param offset = static_cast<double>(shift->offset);
  const Grid before = shift->negate ? Grid{Param(0) - grid->scale, offset - grid->zero}
                                    : Grid{grid->scale, grid->zero - offset};
  const ValueId codes = graph.input(graph.input(node, 0), 0);
  constexpr double kExactInFloat = 1 << 23;
  if (BitWidth(graph.element(codes)) > 16 || Magnitude(before.zero) > kExactInFloat) {
    return NoMatch{};
  }
  return ReplaceByDequantize(Patch(graph), graph.output(node), codes, before);
}

absl::StatusOr<Outcome> IntoQuantize(const Graph& graph, NodeId node, const ShiftCodes& shift) {
  const ValueId codes = graph.input(node, 0);
  const NodeId producer = graph.producer(codes);
  Quantize quantize = *graph.Match<Quantize>(producer);
  const std::optional<Grid> grid = GridOf(graph, producer);
  // Adding the zero point before rounding makes the result depend on its float value.
  if (!grid || !graph.sole_user(codes) || shift.negate || quantize.zero_first ||
      !IsInteger(quantize.type)) {
    return NoMatch{};
  }
  const auto offset = static_cast<double>(shift.offset);
  const Param zero = grid->zero + offset;
  const Interval range{quantize.codes().low + offset, quantize.codes().high + offset};
  const Interval whole = RangeOf(shift.type);
  if (!zero.IsIntegral() || !whole.Contains(zero.Hull()) || !whole.Contains(range)) {
    return NoMatch{};
  }
  quantize.type = shift.type;
  SetCodes(quantize, range);
  Patch patch(graph);
  const ValueId x = graph.input(producer, 0);
  patch.Replace(graph.output(node), patch.AddInPlaceOf(producer, quantize,
                                                       {x, graph.input(producer, 1),
                                                        AddParam(patch, zero, shift.type, x)}));
  return patch;
}

// Whether ops that only copy or compare codes, and feed nothing else, lead from a shift or a
// Quantize to `value`.
bool LeadsFromQuantizer(const RuleContext& context, ValueId start) {
  const Graph& graph = context.graph;
  for (Walk walk(context, start); const ValueId value : walk) {
    const NodeId node = graph.producer(value);
    const Op& op = graph.op(node);
    if (!graph.sole_user(value) || graph.output_count(node) != 1) break;
    if (op.As<Quantize>() || op.As<ShiftCodes>()) return value != start;
    const std::optional<Movement> movement =
        op.moves_data() && !op.As<Pad>() ? op.Move(graph.operands(node)) : std::nullopt;
    if (movement ? !movement->Fills() : op.As<Pool>() && op.traits().selects)
      walk.Add(graph.input(node, 0));
  }
  return false;
}

absl::StatusOr<Outcome> AbsorbShift(const RuleContext& context, NodeId node) {
  const Graph& graph = context.graph;
  const auto* shift = graph.Match<ShiftCodes>(node);
  if (shift == nullptr) return IntoDequantize(graph, node);
  const ValueId input = graph.input(node, 0);
  // A lone Dequantize takes the shift, so that a quantizer keeps the type that was chosen for it.
  const std::optional<NodeId> user = graph.sole_user(graph.output(node));
  if (user && graph.Match<Dequantize>(*user) != nullptr &&
      !std::holds_alternative<NoMatch>(IntoDequantize(graph, *user).value_or(NoMatch{}))) {
    return NoMatch{};
  }
  if (graph.Match<Quantize>(input) != nullptr) return IntoQuantize(graph, node, *shift);
  if (const NodeId above = graph.producer(input);
      !shift->negate && context.target.port(graph.op(above).name(), 0).Accepts(shift->type) &&
      LeadsFromQuantizer(context, input)) {
    Patch patch(graph);
    const ValueId shifted = patch.Add(*shift, {graph.input(above, 0)});
    patch.Replace(graph.output(node), AddWithData(patch, above, graph.op(above), shifted)[0]);
    return patch;
  }
  const auto* earlier = graph.Match<ShiftCodes>(input);
  if (earlier == nullptr) return NoMatch{};

  const ValueId codes = graph.input(input, 0);
  const ShiftCodes both{.type = shift->type,
                        .offset = shift->offset + (shift->negate ? -1 : 1) * earlier->offset,
                        .negate = shift->negate != earlier->negate};
  Patch patch(graph);
  patch.Replace(graph.output(node), both.offset == 0 && !both.negate
                                        ? patch.ConvertTo(codes, both.type)
                                        : patch.Add(both, {codes}));
  return patch;
}

}  // namespace

void AddCodeShiftRewrites(Rewrites& rewrites) {
  rewrites.push_back({"shift-codes", Exactness::kExact, Stage::kLower,
                      "Absorbs a shift of codes, such as i8 to u8, into the zero point next to it.",
                      At<ShiftCodes, Dequantize>(), AbsorbShift});
}

}  // namespace lowbit
