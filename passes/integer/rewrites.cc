#include "lowbit/passes/integer/rewrites.h"

#include "absl/algorithm/container.h"
#include "lowbit/ir/ops/contraction.h"
#include "lowbit/ir/ops/elementwise.h"
#include "lowbit/ir/ops/thresholds.h"
#include "lowbit/passes/quantization/quantizer.h"
#include "lowbit/passes/rules/walk.h"

namespace lowbit {
namespace {

// Tries `rule` once at each quantizer, and at those that it adds.
absl::Status AtEachQuantizer(PassContext& pass, const Rule& rule) {
  const Graph& graph = pass.context().graph;
  return ForEachNode(graph, [&](NodeId node) -> absl::Status {
    if (!QuantizesData(graph, node)) return absl::OkStatus();
    absl::StatusOr<Outcome> outcome = rule(pass.context(), node);
    if (!outcome.ok()) return Within(graph.Label(node), outcome.status());
    return pass.Submit(node, *std::move(outcome));
  });
}

bool EndsQuantizer(const Graph& graph, NodeId node) {
  if (graph.Match<MultiThreshold>(node)) return IsFloat(graph.element(graph.input(node, 0)));
  if (graph.Match<Where>(node) == nullptr) return QuantizesData(graph, node);
  const ValueId condition = graph.input(node, 0);
  return IsInteger(graph.element(graph.output(node))) &&
         BitWidth(graph.element(graph.output(node))) <= 16 &&
         graph.constant(graph.input(node, 1)) && graph.constant(graph.input(node, 2)) &&
         graph.Match<Binary>(condition) && IsFloat(graph.element(graph.input(condition, 0)));
}

// Tries `rule` from the inputs down, since a range depends on what became of the nodes above. What
// it adds is tried at once.
GraphPass InOrder(bool (*wanted)(const Graph&, NodeId), Rule rule) {
  return [wanted, rule = std::move(rule)](PassContext& pass) -> absl::Status {
    const Graph& graph = pass.context().graph;
    std::vector<NodeId> pending = graph.Order();
    absl::c_reverse(pending);
    while (!pending.empty()) {
      const NodeId node = pending.back();
      pending.pop_back();
      if (!graph.contains(node) || !wanted(graph, node)) continue;
      const int before = graph.node_capacity();
      absl::StatusOr<Outcome> outcome = rule(pass.context(), node);
      if (!outcome.ok()) return Within(graph.Label(node), outcome.status());
      LOWBIT_RETURN_IF_ERROR(pass.Submit(node, *std::move(outcome)));
      for (int added = graph.node_capacity(); added > before;) pending.push_back(NodeId{--added});
    }
    return absl::OkStatus();
  };
}

}  // namespace

bool QuantizesData(const Graph& graph, NodeId node) {
  return IsQuantizer(graph, node) && IsInteger(graph.element(graph.output(node))) &&
         IsFloat(graph.element(graph.input(node, 0))) &&
         graph.constant(graph.input(node, 0)) == nullptr;
}

bool ComesFromCodes(const RuleContext& context, ValueId value) {
  const Graph& graph = context.graph;
  for (Walk walk(context, value); const ValueId next : walk) {
    for (const ValueId input : graph.inputs(graph.producer(next))) {
      if (input == kNoValue || graph.constant(input) != nullptr) continue;
      if (!IsInteger(graph.element(input))) {
        walk.Add(input);
      } else if (input == graph.input(next, 0)) {
        return true;
      }
    }
  }
  return false;
}

void AddIntegerRewrites(Rewrites& rewrites) {
  const auto add = [&](absl::string_view name, Exactness exactness, const Rule& rule,
                       const char* meaning) {
    rewrites.push_back({.name = std::string(name),
                        .exactness = exactness,
                        .stage = Stage::kAdapt,
                        .meaning = meaning,
                        .pass = [rule](PassContext& pass) { return AtEachQuantizer(pass, rule); },
                        .optional = true});
  };
  add("raise-quantizer", Exactness::kExact, RaiseQuantizer,
      "Quantizes before a Concat, MaxPool or data movement, which then runs on codes.");
  add("tabulate-chain", Exactness::kExact, TabulateChain,
      "Turns the elementwise ops between codes of up to 8 bits and a quantizer into a table.");
  add(kRescaleRewrite, Exactness::kLossy, RescaleInIntegers,
      "Computes a quantizer's input in integers, and rounds it with a multiplier and a shift.");
  rewrites.push_back(
      {.name = "compare-in-integers",
       .exactness = Exactness::kReal,
       .stage = Stage::kAdapt,
       .meaning = "Compares integers with a threshold, in place of their real values.",
       .anchors = At<Binary>(),
       .rule = CompareInIntegers,
       .optional = true});
  const auto is_layer = [](const Graph& graph, NodeId node) {
    return IsContraction(graph.op(node));
  };
  rewrites.push_back(
      {.name = std::string(kNarrowRewrite),
       .exactness = Exactness::kLossy,
       .stage = Stage::kFinish,
       .meaning = "Lets the sums of a layer wrap or saturate, if they may not fit the accumulator.",
       .pass = InOrder(is_layer, NarrowAccumulator)});
  rewrites.push_back(
      {.name = std::string(kThresholdRewrite),
       .exactness = Exactness::kReal,
       .stage = Stage::kFinish,
       .meaning = "Computes a quantizer from the integers above it, with no loss: by a multiplier "
                  "and a shift, by thresholds, or by a table.",
       .pass = InOrder(EndsQuantizer, ThresholdInIntegers),
       .optional = true});
  rewrites.push_back(
      {.name = "threshold-floats",
       .exactness = Exactness::kExact,
       .stage = Stage::kFinish,
       .meaning = "Writes a quantizer of floats, and the monotone ops before it, as thresholds.",
       .pass = InOrder(EndsQuantizer, ThresholdFloats),
       .optional = true});
}

}  // namespace lowbit
