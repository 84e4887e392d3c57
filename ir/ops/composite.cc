#include "lowbit/ir/ops/composite.h"

#include <map>

#include "absl/algorithm/container.h"
#include "lowbit/ir/ops/boundary.h"
#include "lowbit/ir/ops/composite_call.h"
#include "lowbit/ir/ops/inference.h"
#include "lowbit/ir/patch.h"

namespace lowbit {
namespace {

const CompositeDefinition* FindDefinition(absl::string_view domain, absl::string_view type) {
  static const auto definitions = [] {
    std::map<std::pair<absl::string_view, absl::string_view>, CompositeDefinition> all;
    for (const auto& family :
         {AttentionComposites(), FusedComposites(), QuantizedComposites(), StandardComposites()}) {
      for (const CompositeDefinition& each : family) all[{each.type, each.domain}] = each;
    }
    return all;
  }();
  const auto found = definitions.find({type, domain});
  return found == definitions.end() ? nullptr : &found->second;
}

// The op of `node` with the composites in its bodies decomposed, if they hold any.
std::optional<Op> WithOpenBodies(const Graph& graph, NodeId node) {
  std::vector<Body> bodies = graph.op(node).bodies();
  bool opened = false;
  for (Body& body : bodies) {
    if (std::optional<Graph> open = WithoutComposites(*body.graph)) {
      body.graph = std::make_shared<const Graph>(*std::move(open));
      opened = true;
    }
  }
  return opened ? std::optional(graph.op(node).WithBodies(bodies)) : std::nullopt;
}

}  // namespace

bool Composite::Knows(absl::string_view domain, absl::string_view type) {
  return FindDefinition(domain, type) != nullptr;
}

Opaque Composite::AsOpaque(absl::Span<const TensorType> results) const {
  Opaque op = {domain, type, version, attributes};
  op.results.resize(outputs.back() + 1);
  for (size_t i = 0; i < outputs.size(); ++i) op.results[outputs[i]] = results[i];
  return op;
}

absl::StatusOr<Graph> Composite::Expand(const Operands& in) const {
  Graph graph;
  GraphBuilder builder(graph);
  Values inputs(in.size(), kNoValue);
  for (int port = 0; port < in.size(); ++port) {
    if (!in.has(port)) continue;
    const Tensor* constant = in.constant(port);
    inputs[port] = constant ? builder.Constant(*constant) : builder.Input("", in.type(port));
  }
  LOWBIT_ASSIGN_OR_RETURN(const Values results, Decompose(builder, inputs));
  for (const ValueId result : results) builder.Output("", result);
  LOWBIT_RETURN_IF_ERROR(builder.status());
  return graph;
}

std::vector<Composite::WeightPorts> Composite::ByteWeights() const {
  return FindDefinition(domain, type)->byte_weights;
}

FieldList Composite::Fields() {
  return {{"domain", &domain},
          {"type", &type},
          {"version", &version},
          {"attributes", &attributes},
          {"outputs", &outputs}};
}

absl::StatusOr<ResultTypes> Composite::Infer(const Operands& in) const {
  LOWBIT_ASSIGN_OR_RETURN(const Graph graph, Expand(in));
  ResultTypes types;
  for (const NodeId node : graph.results()) types.push_back(graph.type(graph.input(node, 0)));
  return types;
}

absl::StatusOr<Values> Composite::Decompose(Builder& builder, ValueSpan inputs) const {
  const CompositeDefinition* definition = FindDefinition(domain, type);
  if (definition == nullptr) return Invalid("'", type, "' of domain '", domain, "' is not known");
  if (!domain.empty() && version != 1) return Unsupported("only its version 1 is supported");
  if (outputs.empty() || absl::c_adjacent_find(outputs, std::greater_equal()) != outputs.end()) {
    return Invalid("its outputs are not in ascending order");
  }
  CompositeCall call(*this, builder, inputs);
  const Values all = definition->decompose(call);
  call.RequireAllRead();
  Values results;
  for (const int64_t output : outputs) {
    results.push_back(Optional(all, output));
    call.Require(results.back() != kNoValue, "its output ", output, " is not supported");
  }
  LOWBIT_RETURN_IF_ERROR(builder.status());
  return results;
}

std::string WhyOpaque(const Opaque& op, const Operands& in) {
  if (!Composite::Knows(op.domain, op.type)) return "";
  Composite composite = {op.domain, op.type, op.version, op.attributes};
  absl::Status status = composite.Infer(in).status();
  // If its first output is no trouble, one of the others is.
  composite.outputs = AxisRange(0, std::ssize(op.results));
  status.Update(composite.Infer(in).status());
  return std::string(status.message());
}

std::optional<Graph> WithoutComposites(const Graph& graph) {
  std::optional<Graph> open;
  for (int index = 0; index < graph.node_capacity(); ++index) {
    const NodeId node{index};
    if (!graph.contains(node) || graph.inputs(node).empty()) continue;
    const std::optional<Op> with_bodies = WithOpenBodies(graph, node);
    if (!with_bodies && graph.Match<Composite>(node) == nullptr) continue;
    if (!open) open = graph;
    if (!open->contains(node)) continue;
    open->SetName(node, graph.Label(node));
    Patch patch(*open);
    if (with_bodies) {
      patch.ReplaceOutputs(node, patch.AddMultiInPlaceOf(node, *with_bodies, open->inputs(node)));
    } else {
      patch.Fail(patch.Decompose(node));
    }
    // A node whose operands have since proved unfit stays whole, and says why when it runs.
    open->Apply(std::move(patch)).IgnoreError();
  }
  return open;
}

}  // namespace lowbit
