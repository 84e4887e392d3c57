// A composite stays whole, since runtimes need its fused form, unless a product in it can be
// lowered.
#include "absl/algorithm/container.h"
#include "lowbit/ir/ops/boundary.h"
#include "lowbit/ir/ops/composite.h"
#include "lowbit/ir/ops/contraction.h"
#include "lowbit/ir/ops/packed_weights.h"
#include "lowbit/passes/lowering/families.h"
#include "lowbit/passes/rules/editing.h"
#include "lowbit/passes/rules/walk.h"

namespace lowbit {
namespace {

// The decomposition of a composite, with what its parameters stand for.
struct Insides {
  Graph graph;
  Values arguments;
};

bool TakesWeights(const RuleContext& context, const std::optional<PackedWeights>& weights) {
  return weights && (weights->blocks.size == 0 ||
                     context.target.port(MatMul::kName, 1).granularity == Granularity::kPerBlock);
}

// Whether only dequantized codes reach this operand of a product within a composite.
bool IsFedByCodes(const RuleContext& context, const Insides& insides, ValueId operand) {
  const Graph& inner = insides.graph;
  for (Walk walk(context, operand); const ValueId value : walk) {
    const NodeId node = inner.producer(value);
    if (const auto parameter = absl::c_find(inner.parameters(), node);
        parameter != inner.parameters().end()) {
      const ValueId outer = insides.arguments[parameter - inner.parameters().begin()];
      if (!IsQuantizedData(context.graph, outer) &&
          !TakesWeights(context, PackedWeights::Match(context.graph, outer))) {
        return false;
      }
    } else if (const Traits traits = inner.op(node).traits(); traits.copies) {
      for (int port = 0; port < std::ssize(inner.inputs(node)); ++port) {
        if (traits.data.contains(port)) walk.Add(inner.input(node, port));
      }
    } else if (!TakesWeights(context, PackedWeights::Match(inner, value))) {
      return false;
    }
  }
  return true;
}

absl::StatusOr<Outcome> OpenQuantizedComposite(const RuleContext& context, NodeId node) {
  const Graph& graph = context.graph;
  const auto is_dequantized = [&](ValueId value) {
    return value != kNoValue && IsFloat(graph.element(value)) && IsQuantizedData(graph, value);
  };
  if (absl::c_none_of(graph.inputs(node), is_dequantized) || context.KeepsFloat(node)) {
    return NoMatch{};
  }
  Insides insides;
  LOWBIT_ASSIGN_OR_RETURN(insides.graph,
                          graph.Match<Composite>(node)->Expand(graph.operands(node)));
  absl::c_copy_if(graph.inputs(node), std::back_inserter(insides.arguments), [&](ValueId value) {
    return value != kNoValue && graph.constant(value) == nullptr;
  });
  for (const NodeId product : insides.graph.Order()) {
    if (IsContraction(insides.graph.op(product)) &&
        absl::c_all_of(insides.graph.inputs(product).first(2),
                       [&](ValueId operand) { return IsFedByCodes(context, insides, operand); })) {
      return DecomposeNode(context, node);
    }
  }
  return NoMatch{};
}

}  // namespace

void AddCompositeRewrites(Rewrites& rewrites) {
  rewrites.push_back({.name = "open-composite",
                      .stage = Stage::kPrepare,
                      .meaning = "Decomposes a fused op of ONNX or ONNX Runtime into plain ones.",
                      .anchors = At<Composite>(),
                      .rule = DecomposeNode,
                      .optional = true});
  rewrites.push_back({"open-quantized-composite", Exactness::kExact, Stage::kRecognize,
                      "The same only where both operands of a product in it are quantized.",
                      At<Composite>(), OpenQuantizedComposite});
}

}  // namespace lowbit
