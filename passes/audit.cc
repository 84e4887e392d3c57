#include "lowbit/passes/audit.h"

#include <cmath>

#include "absl/algorithm/container.h"
#include "absl/container/flat_hash_map.h"
#include "absl/strings/match.h"
#include "lowbit/ir/ops/contraction.h"
#include "lowbit/ir/ops/expansion.h"
#include "lowbit/ir/ops/quantization.h"
#include "lowbit/passes/integer/rewrites.h"
#include "lowbit/passes/rules/walk.h"
#include "lowbit/passes/unknown_ops.h"

namespace lowbit {
namespace {

// The layers whose sums reach `node` through wide integers.
std::vector<std::string> LayersAbove(const Graph& graph, NodeId node) {
  std::vector<std::string> layers;
  for (Walk walk(graph.output(node)); const ValueId value : walk) {
    if (IsContraction(graph.op(value))) {
      layers.push_back(graph.Label(graph.producer(value)));
      continue;
    }
    for (const ValueId input : graph.inputs(graph.producer(value))) {
      if (input != kNoValue && !graph.constant(input) && BitWidth(graph.element(input)) >= 32)
        walk.Add(input);
    }
  }
  return layers;
}

bool ReadsFloats(const Graph& graph, NodeId node, const std::vector<bool>& below_codes) {
  return absl::c_any_of(graph.inputs(node), [&](ValueId input) {
    return input != kNoValue && MayBeReal(graph.element(input)) &&
           below_codes[Index(graph.producer(input))];
  });
}

bool MakesCodes(const Graph& graph, NodeId node) {
  if (graph.Match<FakeQuantize>(node) != nullptr) return true;
  return graph.output_count(node) > 0 && IsInteger(graph.element(graph.output(node))) &&
         BitWidth(graph.element(graph.output(node))) <= 16;
}

// By node: whether its results depend on codes that the graph's inputs decide.
std::vector<bool> BelowCodes(const Graph& graph, absl::Span<const NodeId> order) {
  std::vector<bool> varies(graph.node_capacity());
  std::vector<bool> below(graph.node_capacity());
  for (const NodeId node : graph.parameters()) varies[Index(node)] = true;
  for (const NodeId node : order) {
    if (graph.Match<ShapeOf>(node) != nullptr) continue;
    for (const ValueId input : graph.inputs(node)) {
      if (input == kNoValue) continue;
      if (varies[Index(graph.producer(input))]) varies[Index(node)] = true;
      if (below[Index(graph.producer(input))]) below[Index(node)] = true;
    }
    if (varies[Index(node)] && MakesCodes(graph, node)) below[Index(node)] = true;
  }
  return below;
}

class Auditor {
 public:
  explicit Auditor(const PassLog& log) {
    for (const PassLog::Applied& applied : log.applied) {
      if (applied.unit != BoundUnit::kSteps) continue;
      // The copies of a raised quantizer share an origin, but not a name.
      double& error = errors_[{applied.origins.at(0), applied.node}];
      error = std::max(error, applied.error_bound.value_or(0));
    }
    for (const PassLog::Refusal& refusal : log.refusals) {
      if (absl::EndsWith(refusal.rewrite, "-in-integers"))
        reasons_[refusal.node] = refusal.why.reason;
    }
  }

  void Add(const Graph& graph, const Origin& scope, IntegerAudit& audit) const {
    const std::vector<NodeId> order = graph.Order();
    AddFloatNodes(graph, order, audit);
    for (const NodeId node : order) {
      for (int index = 0; const Body& body : graph.op(node).bodies())
        Add(*body.graph, ScopeOfBody(scope, graph, node, index++), audit);
      if (graph.Match<Rescale>(node) == nullptr) continue;
      const auto error =
          errors_.find({OriginOf(scope, graph, graph.output(node)), graph.name(node)});
      if (error != errors_.end()) {
        audit.rescaled.push_back({graph.name(node), LayersAbove(graph, node), error->second});
      }
    }
  }

 private:
  void AddFloatNodes(const Graph& graph, const std::vector<NodeId>& order,
                     IntegerAudit& audit) const {
    const std::vector<bool> below = BelowCodes(graph, order);
    // Set for each node that feeds a quantizer or layer in float.
    std::vector<std::optional<absl::string_view>> reasons(graph.node_capacity());
    const size_t first = audit.float_nodes.size();
    for (auto node = order.rbegin(); node != order.rend(); ++node) {
      std::optional<absl::string_view>& reason = reasons[Index(*node)];
      if (!reason && (MakesCodes(graph, *node) || IsContraction(graph.op(*node)))) reason = "";
      if (!reason) continue;
      if (ReadsFloats(graph, *node, below)) {
        const std::string name = graph.Label(*node);
        if (const auto found = reasons_.find(name); found != reasons_.end()) reason = found->second;
        audit.float_nodes.push_back(
            {name, std::string(graph.op(*node).name()), std::string(*reason)});
      }
      for (const ValueId input : graph.inputs(*node)) {
        if (input == kNoValue || IsInteger(graph.element(input))) continue;
        reasons[Index(graph.producer(input))] = reason;
      }
    }
    std::reverse(audit.float_nodes.begin() + static_cast<int64_t>(first), audit.float_nodes.end());
  }

  absl::flat_hash_map<std::pair<Origin, std::string>, double> errors_;
  absl::flat_hash_map<absl::string_view, absl::string_view> reasons_;
};

}  // namespace

std::optional<IntegerAudit> AuditIntegers(const Graph& lowered, const Target& target,
                                          const PassLog& log) {
  IntegerAudit audit;
  for (const PassLog::Applied& applied : log.applied) {
    audit.exact += applied.rewrite == kThresholdRewrite || applied.rewrite == "tabulate-chain";
  }
  if (!absl::c_linear_search(target.allow, kRescaleRewrite) &&
      !absl::c_linear_search(target.allow, kThresholdRewrite) && CodesApart(log) == 0) {
    return std::nullopt;
  }
  Auditor(log).Add(lowered, {}, audit);
  return audit;
}

}  // namespace lowbit
