// Writes each Dequantize as the target wants it.
#include "lowbit/ir/ops/elementwise.h"
#include "lowbit/ir/ops/quantization.h"
#include "lowbit/passes/lowering/families.h"
#include "lowbit/passes/quantization/grid.h"
#include "lowbit/passes/quantization/param.h"
#include "lowbit/passes/rules/editing.h"
#include "lowbit/passes/rules/rule.h"

namespace lowbit {
namespace {

// Constant parameters take their canonical form, so that a second lowering writes the same.
absl::StatusOr<Outcome> SpellAsArithmetic(const RuleContext& context, NodeId node) {
  const Graph& graph = context.graph;
  // Arithmetic would need a scale for each element. Each writer has a compact form of its own.
  if (graph.Match<Dequantize>(node)->blocks.size != 0) return NoMatch{};
  const std::optional<Dequantized> input = MatchDequantize(graph, graph.output(node));
  if (!input) return DecomposeNode(context, node);
  Patch patch(graph);
  const Values operands =
      AddDequantizeOperands(patch, input->codes, input->grid, graph.element(graph.output(node)));
  LOWBIT_ASSIGN_OR_RETURN(const Values results, graph.op(node).Decompose(patch, operands));
  patch.ReplaceOutputs(node, results);
  return patch;
}

// (q - z) * s == s * q + (-z * s)
absl::StatusOr<Outcome> SpellAsScaleShift(const RuleContext& context, NodeId node) {
  const Graph& graph = context.graph;
  const ValueId real = graph.output(node);
  const std::optional<Dequantized> input = MatchDequantize(graph, real);
  if (!input || input->grid == Grid()) return SpellAsArithmetic(context, node);
  const Param shift = Param(0) - input->grid.zero * input->grid.scale;
  const ElementType working = WorkingType(graph.element(real));
  if (auto why = CheckRepresentable({input->grid.scale, shift}, working)) return *std::move(why);

  Patch patch(graph);
  const ValueId scaled =
      patch.AddInPlaceOf(node, ScaleShift{},
                         {input->codes, AddParam(patch, input->grid.scale, working, input->codes),
                          shift.Is(0) ? kNoValue : AddParam(patch, shift, working, input->codes)});
  patch.Replace(real, patch.ConvertTo(scaled, graph.element(real)));
  return patch;
}

}  // namespace

void AddSpellingRewrites(Rewrites& rewrites) {
  rewrites.push_back({.name = "dequantize-to-scale-shift",
                      .exactness = Exactness::kReal,
                      .stage = Stage::kSpell,
                      .meaning = "Writes a Dequantize as a ScaleShift.",
                      .anchors = At<Dequantize>(),
                      .rule = SpellAsScaleShift,
                      .optional = true});
  rewrites.push_back({.name = "spell-dequantize",
                      .stage = Stage::kSpell,
                      .meaning = "Writes a Dequantize as Convert, Subtract and Multiply.",
                      .anchors = At<Dequantize>(),
                      .rule = SpellAsArithmetic,
                      .optional = true});
}

}  // namespace lowbit
