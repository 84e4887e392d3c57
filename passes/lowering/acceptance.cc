#include "lowbit/passes/lowering/acceptance.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

#include "lowbit/ir/ops/contraction.h"
#include "lowbit/ir/ops/elementwise.h"
#include "lowbit/ir/ops/quantization.h"
#include "lowbit/passes/quantization/quantizer.h"
#include "lowbit/passes/rules/walk.h"

namespace lowbit {
namespace {

// Whether a dequantization at `use` could move past its node.
bool PassesCodesOn(const Graph& graph, const Use& use) {
  const Op& op = graph.op(use.node);
  if (const auto* binary = op.As<Binary>()) {
    return (binary->is_arithmetic() || op.traits().selects) &&
           graph.constant(graph.input(use.node, 1 - use.port)) != nullptr;
  }
  return op.traits().data.contains(use.port) && (op.Is(kNegate) || op.preserves_codes());
}

bool MightTakeCodes(const RuleContext& context, Use use) {
  const Op& op = context.graph.op(use.node);
  if (IsContraction(op) || IsQuantizer(context.graph, use.node) || !op.bodies().empty())
    return true;
  // These may become, or merge into, a dequantization whatever the target says.
  if ((op.As<Binary>() && op.As<Binary>()->is_arithmetic()) || op.As<ScaleShift>() ||
      op.As<Dequantize>() || op.As<FakeConvert>()) {
    return true;
  }
  if (op.traits().needs_reals && !context.target.ops.contains(op.name())) return false;
  return !context.target.port(op.name(), use.port).types.empty();
}

}  // namespace

bool MovesFreely(const Target& target) { return !target.port("*", 0).types.empty(); }

std::optional<Declined> CheckAccepted(const RuleContext& context, NodeId node,
                                      const Dequantized& input) {
  const Graph& graph = context.graph;
  const absl::string_view op = graph.op(node).name();
  const PortProfile& port = context.target.port(op, 0);
  const ElementType type = graph.element(input.codes);
  // On weights the op is folded away, so the target never sees it.
  const auto is_known = [&](ValueId value) {
    if (graph.Match<Dequantize>(value) != nullptr) value = graph.input(value, 0);
    return value == kNoValue || graph.constant(value) != nullptr;
  };
  if (std::all_of(graph.inputs(node).begin(), graph.inputs(node).end(), is_known))
    return std::nullopt;
  if (IsInteger(type) ? !port.Accepts(type) : port.types.empty() || !MovesFreely(context.target)) {
    return Declined{.code = "type-not-accepted",
                    .reason = absl::StrCat("target ", context.target.name, " has no ", op, " of ",
                                           ToString(type)),
                    .hint = "put a quantizer after this op, or add the type to the target profile"};
  }
  if (port.granularity == Granularity::kPerTensor && !input.grid.is_scalar()) {
    return Declined{.code = "granularity-not-accepted",
                    .reason = absl::StrCat("target ", context.target.name, " takes the input of ",
                                           op, " only per tensor"),
                    .hint = "quantize this input per tensor"};
  }
  return std::nullopt;
}

bool FeedsContraction(const RuleContext& context, ValueId value) {
  const Graph& graph = context.graph;
  for (Walk walk(context, value); const ValueId next : walk) {
    for (const Use& use : graph.uses(next)) {
      if (IsContraction(graph.op(use.node)) && use.port < 2) return true;
      if (!PassesCodesOn(graph, use)) continue;
      for (const ValueId output : graph.outputs(use.node)) walk.Add(output);
    }
  }
  return false;
}

bool FeedsIntegerOp(const RuleContext& context, ValueId value) {
  const Graph& graph = context.graph;
  for (Walk walk(context, value); const ValueId next : walk) {
    for (const Use& use : graph.uses(next)) {
      // A dequantization to f16 is spelt with a Convert at its end, which must not change the
      // answer.
      const auto* convert = graph.Match<Convert>(use.node);
      if (convert == nullptr && MightTakeCodes(context, use)) return true;
      if (convert != nullptr && IsFloat(convert->type)) walk.Add(graph.output(use.node));
    }
  }
  return false;
}

bool IsWorthwhile(const RuleContext& context, NodeId node) {
  return MovesFreely(context.target) || FeedsContraction(context, context.graph.output(node));
}

}  // namespace lowbit
