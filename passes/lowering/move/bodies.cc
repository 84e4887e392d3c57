// A body sees outer values only as parameters, so it cannot know that one is a dequantization or a
// constant. This copies those nodes in, after which the body is lowered like any graph.
#include <vector>

#include "absl/algorithm/container.h"
#include "absl/container/flat_hash_map.h"
#include "lowbit/ir/ops/boundary.h"
#include "lowbit/ir/ops/contraction.h"
#include "lowbit/ir/ops/control_flow.h"
#include "lowbit/ir/ops/elementwise.h"
#include "lowbit/ir/ops/quantization.h"
#include "lowbit/passes/lowering/families.h"
#include "lowbit/passes/rules/rule.h"

namespace lowbit {
namespace {

bool HoldsLayer(const Graph& graph) {
  return absl::c_any_of(graph.Order(), [&](NodeId node) {
    return IsContraction(graph.op(node)) ||
           absl::c_any_of(graph.op(node).bodies(),
                          [](const Body& body) { return HoldsLayer(*body.graph); });
  });
}

bool IsCopied(const Graph& graph, ValueId value) {
  // In an f16 graph, a Convert may follow the Dequantize.
  if (graph.Match<Convert>(value) != nullptr) {
    return graph.Match<Dequantize>(graph.input(value, 0)) != nullptr;
  }
  return graph.constant(value) != nullptr || graph.Match<Dequantize>(value) != nullptr;
}

// Builds a body anew. `operands` are those of its node, to which it adds what it captures.
class BodyBuilder {
 public:
  BodyBuilder(const Graph& outer, Values& operands, size_t first_captured, bool sinks)
      : outer_(outer), operands_(operands), first_captured_(first_captured), sinks_(sinks) {}

  absl::StatusOr<Body> Build(NodeId owner, const Body& old) {
    const Graph& inner = *old.graph;
    const size_t own = inner.parameters().size() - old.captures.size();
    std::vector<ValueId> copies(inner.value_capacity(), kNoValue);
    size_t parameter = 0;
    for (const NodeId node : inner.Order()) {
      const bool is_parameter = inner.Match<Parameter>(node) != nullptr;
      if (is_parameter && parameter++ >= own) {
        const ValueId outside = outer_.inputs(owner)[old.captures[parameter - own - 1]];
        LOWBIT_ASSIGN_OR_RETURN(copies[Index(inner.output(node))], Import(outside, sinks_));
        graph_.SetOrigin(copies[Index(inner.output(node))], inner.origin(inner.output(node)));
        continue;
      }
      Values inputs;
      for (const ValueId input : inner.inputs(node)) {
        inputs.push_back(input == kNoValue ? kNoValue : copies[Index(input)]);
      }
      LOWBIT_ASSIGN_OR_RETURN(const NodeId copy, graph_.Add(inner.op(node), inputs));
      graph_.SetName(copy, inner.name(node));
      graph_.SetMetadata(copy, inner.metadata(node));
      for (int index = 0; index < inner.output_count(node); ++index) {
        const ValueId value = inner.output(node, index);
        copies[Index(value)] = graph_.output(copy, index);
        graph_.SetName(copies[Index(value)], inner.name(value));
        graph_.SetOrigin(copies[Index(value)], inner.origin(value));
        LOWBIT_RETURN_IF_ERROR(graph_.Refine(copies[Index(value)], inner.type(value)));
      }
    }
    return Body{std::make_shared<const Graph>(std::move(graph_)), std::move(captures_)};
  }

 private:
  // An outer value inside the body. Recurses only to a Dequantize and its operands.
  absl::StatusOr<ValueId> Import(ValueId value, bool may_dequantize) {
    if (value == kNoValue) return value;
    if (const auto known = imported_.find(value); known != imported_.end()) return known->second;
    const bool copied =
        sinks_ && (may_dequantize ? IsCopied(outer_, value) : outer_.constant(value) != nullptr);
    Values inputs;
    for (const ValueId input : copied ? outer_.inputs(outer_.producer(value)) : ValueSpan()) {
      LOWBIT_ASSIGN_OR_RETURN(inputs.emplace_back(),
                              Import(input, outer_.Match<Convert>(value) != nullptr));
    }
    LOWBIT_ASSIGN_OR_RETURN(const NodeId node, graph_.Add(copied ? outer_.op(outer_.producer(value))
                                                                 : Parameter{outer_.type(value)},
                                                          inputs));
    if (!copied) {
      const auto* found = std::find(operands_.begin() + first_captured_, operands_.end(), value);
      captures_.push_back(found - operands_.begin());
      if (found == operands_.end()) operands_.push_back(value);
      graph_.SetName(graph_.output(node), outer_.name(value));
    }
    graph_.SetOrigin(graph_.output(node), kNoValue);
    return imported_[value] = graph_.output(node);
  }

  const Graph& outer_;
  Values& operands_;
  size_t first_captured_;
  bool sinks_;
  Graph graph_;
  Ints captures_;
  absl::flat_hash_map<ValueId, ValueId> imported_;
};

absl::StatusOr<Outcome> SinkIntoBodies(const RuleContext& context, NodeId node) {
  const Graph& graph = context.graph;
  std::vector<Body> bodies = graph.op(node).bodies();
  const ValueSpan inputs = graph.inputs(node);
  size_t first_captured = inputs.size();
  std::vector<bool> sinks;
  for (const Body& body : bodies) {
    for (const int64_t port : body.captures)
      first_captured = std::min<size_t>(first_captured, port);
    const auto copied = [&](int64_t port) { return IsCopied(graph, inputs[port]); };
    sinks.push_back(absl::c_any_of(body.captures, copied) && HoldsLayer(*body.graph));
  }
  if (!absl::c_linear_search(sinks, true) || graph.output_count(node) == 0) return NoMatch{};

  Values operands(inputs.begin(), inputs.begin() + first_captured);
  for (size_t index = 0; index < bodies.size(); ++index) {
    BodyBuilder builder(graph, operands, first_captured, sinks[index]);
    LOWBIT_ASSIGN_OR_RETURN(bodies[index], builder.Build(node, bodies[index]));
  }
  Patch patch(graph);
  patch.ReplaceOutputs(node,
                       patch.AddMultiInPlaceOf(node, graph.op(node).WithBodies(bodies), operands));
  return patch;
}

}  // namespace

void AddBodyRewrites(Rewrites& rewrites) {
  rewrites.push_back({"sink-into-body", Exactness::kExact, Stage::kLower,
                      "Copies the dequantizations and constants that a body's layers read into it.",
                      At<If, Loop, Scan>(), SinkIntoBodies});
}

}  // namespace lowbit
