#include "lowbit/passes/quantization/weights.h"

#include <algorithm>

#include "lowbit/ir/ops/elementwise.h"
#include "lowbit/ir/ops/quantization.h"
#include "lowbit/kernels/evaluator.h"
#include "lowbit/passes/quantization/quantizer.h"
#include "lowbit/passes/rules/walk.h"

namespace lowbit {
namespace {

// Whether `node` copies or maps its first operand, with constants for all others.
bool TransformsWeights(const Graph& graph, NodeId node) {
  const Op& op = graph.op(node);
  const bool simple = op.moves_data() || op.As<Convert>() != nullptr ||
                      op.As<Dequantize>() != nullptr || op.As<ScaleShift>() != nullptr ||
                      op.As<Binary>() != nullptr || IsQuantizer(graph, node);
  // What a Broadcast makes of a few elements is better left unstored.
  return simple && graph.output_count(node) == 1 &&
         graph.shape(graph.output(node)).elements() <=
             graph.shape(graph.input(node, 0)).elements() &&
         std::ranges::all_of(graph.inputs(node).subspan(1), [&](ValueId other) {
           return other == kNoValue || graph.constant(other) != nullptr;
         });
}

}  // namespace

absl::StatusOr<Tensor> ApplyToData(const RuleContext& context, NodeId node, Tensor data) {
  const Graph& graph = context.graph;
  Tensors inputs = {std::move(data)};
  for (const ValueId other : graph.inputs(node).subspan(1)) {
    inputs.push_back(other == kNoValue ? Tensor() : *graph.constant(other));
  }
  LOWBIT_ASSIGN_OR_RETURN(Tensors results, context.evaluator.Defer(graph.op(node), inputs));
  return std::move(results.front());
}

absl::StatusOr<Tensor> EvaluateWeights(const RuleContext& context, ValueId value) {
  const Graph& graph = context.graph;
  Walk walk(context, value);
  for (const ValueId link : walk) {
    if (TransformsWeights(graph, graph.producer(link))) walk.Add(graph.input(link, 0));
  }
  const ValueSpan chain = walk.values();
  if (graph.constant(chain.back()) == nullptr) return Tensor();
  Tensor weights = *graph.constant(chain.back());
  for (size_t link = chain.size() - 1; link-- > 0;) {
    LOWBIT_ASSIGN_OR_RETURN(weights, ApplyToData(context, graph.producer(chain[link]), weights));
  }
  return weights;
}

}  // namespace lowbit
