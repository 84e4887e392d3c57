// A change to a graph, built and type-checked without touching it.
#pragma once

#include <string>
#include <vector>

#include "lowbit/ir/builder.h"

namespace lowbit {

// New nodes, and the old values that they replace. Graph::Apply makes the change whole or not at
// all. New values have ids of their own already: ask the patch about them, not the graph.
class Patch final : public Builder {
 public:
  explicit Patch(const Graph& graph) : graph_(&graph) {}

  const Graph& graph() const { return *graph_; }

  // Points the old users of `old` at `value`, which must have a compatible type and must not
  // depend on them. New nodes that read `old` keep it. An unnamed `value` takes the old name.
  void Replace(ValueId old, ValueId value);
  // The same for every result of `node`.
  void ReplaceOutputs(NodeId node, ValueSpan values);
  // The same for one use.
  void ReplaceInput(NodeId node, int port, ValueId value);
  // The old values that it replaces, for some uses or for all.
  Values replaced() const;

  // Removes a node that has no results to replace, such as a write of state.
  void Remove(NodeId node) { removed_.push_back(node); }

  // Adds a node that is the new form of `old`, and so takes its name and metadata.
  ValueId AddInPlaceOf(NodeId old, Op op, ValueSpan inputs);
  Values AddMultiInPlaceOf(NodeId old, Op op, ValueSpan inputs);

  // These name a new value, or the new node that makes it. They ignore old ones.
  void NameValue(ValueId value, std::string name);
  void NameProducer(ValueId value, std::string name);

  // Replaces `node` by its decomposition. The new node that does its main work takes its name.
  // Any later product is called "NAME/product2", and so on.
  static constexpr absl::string_view kLaterProduct = "/product";
  absl::Status Decompose(NodeId node);

  Operand operand(ValueId value) const override;

 private:
  friend class Graph;

  struct Draft {
    Graph::Node node;
    Graph::NodeNotes notes;
  };

  struct Replacement {
    ValueId old;
    ValueId value;
    std::optional<Use> use;  // Every old use if absent.
  };

  absl::StatusOr<Values> AddNode(Op op, ValueSpan inputs) override;
  void AddReplacement(const Replacement& replacement);
  bool IsNew(ValueId value) const { return Index(value) >= graph_->value_capacity(); }
  int ValueSlot(ValueId value) const { return Index(value) - graph_->value_capacity(); }
  int ProducerSlot(ValueId value) const { return producer_slots_[ValueSlot(value)]; }
  void Inherit(NodeId old, Draft& draft) const { draft.notes = graph_->notes_[Index(old)]; }

  const Graph* graph_;
  std::vector<Draft> nodes_;
  std::vector<Graph::Value> values_;
  absl::InlinedVector<int32_t, 8> producer_slots_;  // By new value.
  absl::InlinedVector<Replacement, 1> replacements_;
  std::vector<NodeId> removed_;
};

// Lets `edit` change a copy of each body in `graph`, given its node and its place among that
// node's.
absl::Status EditBodies(Graph& graph, absl::FunctionRef<absl::Status(NodeId, int, Graph&)> edit);

}  // namespace lowbit
