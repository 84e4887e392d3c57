#include "lowbit/passes/rules/editing.h"

#include "lowbit/ir/ops/elementwise.h"

namespace lowbit {

absl::StatusOr<Outcome> DecomposeNode(const RuleContext& context, NodeId node) {
  Patch patch(context.graph);
  const absl::Status status = patch.Decompose(node);
  if (absl::IsUnimplemented(status)) return NoMatch{};
  LOWBIT_RETURN_IF_ERROR(status);
  return patch;
}

Values AddWithData(Patch& patch, NodeId node, const Op& op, ValueId data) {
  const Graph& graph = patch.graph();
  Values inputs(graph.inputs(node).begin(), graph.inputs(node).end());
  if (op.As<Binary>() != nullptr) inputs[1] = patch.ConvertTo(inputs[1], patch.element(data));
  inputs[0] = data;
  return patch.AddMultiInPlaceOf(node, op, inputs);
}

}  // namespace lowbit
