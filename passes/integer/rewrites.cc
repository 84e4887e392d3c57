#include "lowbit/passes/integer/rewrites.h"

#include "absl/algorithm/container.h"
#include "lowbit/ir/ops/elementwise.h"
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
}

}  // namespace lowbit
