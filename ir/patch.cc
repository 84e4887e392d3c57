#include "lowbit/ir/patch.h"

#include "lowbit/ir/ops/boundary.h"
#include "lowbit/ir/ops/contraction.h"

namespace lowbit {

absl::StatusOr<Values> Patch::AddNode(Op op, ValueSpan inputs) {
  if (nodes_.empty()) {
    constexpr int kUsualSize = 8;
    nodes_.reserve(kUsualSize);
    values_.reserve(kUsualSize);
  }
  while (!inputs.empty() && inputs.back() == kNoValue) inputs.remove_suffix(1);
  const int first = graph_->value_capacity() + static_cast<int>(values_.size());
  LOWBIT_ASSIGN_OR_RETURN(Graph::Node node, Graph::MakeNode(std::move(op), inputs, operands(inputs),
                                                            ValueId{first}, values_));
  Values outputs;
  for (int index = 0; index < node.output_count; ++index) outputs.push_back(ValueId{first + index});
  producer_slots_.resize(values_.size(), static_cast<int32_t>(nodes_.size()));
  nodes_.push_back({std::move(node)});
  return outputs;
}

Operand Patch::operand(ValueId value) const {
  if (!IsNew(value)) return graph_->operand(value);
  const Graph::Value& record = values_[ValueSlot(value)];
  const auto* constant = nodes_[ProducerSlot(value)].node.op.As<lowbit::Constant>();
  return {&record.type, constant == nullptr ? nullptr : &constant->value, record.contents.get()};
}

void Patch::AddReplacement(const Replacement& replacement) {
  if (!status().ok()) return;
  if (replacement.old == kNoValue || replacement.value == kNoValue) {
    return Fail(absl::InternalError("a replacement lacks a value"));
  }
  const TensorType& before = graph_->type(replacement.old);
  const TensorType& after = *operand(replacement.value).type;
  if (before != after) {
    absl::StatusOr<TensorType> merged = Merge(before, after);
    if (!merged.ok()) {
      return Fail(absl::InternalError(
          absl::StrCat("cannot replace ", ToString(before), " by ", ToString(after))));
    }
    if (IsNew(replacement.value)) values_[ValueSlot(replacement.value)].type = *std::move(merged);
  }
  replacements_.push_back(replacement);
}

void Patch::Replace(ValueId old, ValueId value) { AddReplacement({old, value, std::nullopt}); }

Values Patch::replaced() const {
  Values values;
  for (const Replacement& replacement : replacements_) values.push_back(replacement.old);
  return values;
}

void Patch::ReplaceOutputs(NodeId node, ValueSpan values) {
  if (!status().ok()) return;
  if (static_cast<int>(values.size()) != graph_->output_count(node)) {
    return Fail(absl::InternalError("a replacement has another number of results"));
  }
  for (int index = 0; index < graph_->output_count(node); ++index) {
    Replace(graph_->output(node, index), values[index]);
  }
}

void Patch::ReplaceInput(NodeId node, int port, ValueId value) {
  AddReplacement({graph_->input(node, port), value, Use{node, port}});
}

Values Patch::AddMultiInPlaceOf(NodeId old, Op op, ValueSpan inputs) {
  Values values = AddMulti(std::move(op), inputs);
  if (status().ok()) Inherit(old, nodes_.back());
  return values;
}

ValueId Patch::AddInPlaceOf(NodeId old, Op op, ValueSpan inputs) {
  const Values values = AddMultiInPlaceOf(old, std::move(op), inputs);
  return values.empty() ? kNoValue : values.front();
}

void Patch::NameValue(ValueId value, std::string name) {
  if (IsNew(value)) values_[ValueSlot(value)].name = std::move(name);
}

void Patch::NameProducer(ValueId value, std::string name) {
  if (IsNew(value)) nodes_[ProducerSlot(value)].notes.name = std::move(name);
}

absl::Status Patch::Decompose(NodeId node) {
  const size_t first = nodes_.size();
  LOWBIT_ASSIGN_OR_RETURN(const Values values,
                          graph_->op(node).Decompose(*this, graph_->inputs(node)));
  ReplaceOutputs(node, values);
  if (!status().ok() || nodes_.size() == first) return status();
  size_t main = first;
  while (main + 1 < nodes_.size() && !IsContraction(nodes_[main].node.op)) ++main;
  Inherit(node, nodes_[main]);
  if (IsContraction(nodes_[main].node.op)) nodes_[main].notes.name = graph_->Label(node);
  for (size_t later = main + 1, count = 1; later < nodes_.size(); ++later) {
    if (!IsContraction(nodes_[later].node.op)) continue;
    nodes_[later].notes.name = absl::StrCat(graph_->Label(node), kLaterProduct, ++count);
  }
  return absl::OkStatus();
}

absl::Status EditBodies(Graph& graph, absl::FunctionRef<absl::Status(NodeId, int, Graph&)> edit) {
  const int count = graph.node_capacity();
  for (int index = 0; index < count; ++index) {
    const NodeId node{index};
    if (!graph.contains(node) || graph.inputs(node).empty()) continue;
    std::vector<Body> bodies = graph.op(node).bodies();
    if (bodies.empty()) continue;
    for (Body& body : bodies) {
      Graph copy = *body.graph;
      LOWBIT_RETURN_IF_ERROR(Within(graph.Label(node), edit(node, &body - bodies.data(), copy)));
      body.graph = std::make_shared<const Graph>(std::move(copy));
    }
    Patch patch(graph);
    patch.ReplaceOutputs(
        node, patch.AddMultiInPlaceOf(node, graph.op(node).WithBodies(bodies), graph.inputs(node)));
    if (graph.output_count(node) == 0) patch.Remove(node);
    LOWBIT_RETURN_IF_ERROR(graph.Apply(std::move(patch)));
  }
  return absl::OkStatus();
}

}  // namespace lowbit
