// The typed graph.
#pragma once

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "lowbit/ir/op.h"

namespace lowbit {

class Patch;

// Text that a format attaches to a model or node and gets back when it is written. Keys that
// start with a format's name and a colon ("onnx:doc") are that format's own; the rest are the
// user's.
using Metadata = std::vector<std::pair<std::string, std::string>>;

// Bodies may nest this deep.
inline constexpr int kMaxNesting = 64;

// Operand `port` of `node`.
struct Use {
  NodeId node;
  int32_t port;
};

// Nodes that compute values from values, without cycles. Inputs are Parameter nodes and outputs
// are Result nodes. Names are labels for people: they may be empty or repeat, and writers make
// them unique. A copy shares ops and tensors.
//
// References and spans that a graph hands out are valid until it next changes.
class Graph {
 public:
  // Adds a node and infers its types. On failure nothing changes. Trailing kNoValue are dropped.
  absl::StatusOr<NodeId> Add(Op op, ValueSpan inputs);
  // Makes room for this many nodes in all.
  void Reserve(int nodes);

  const std::vector<NodeId>& parameters() const { return parameters_; }
  const std::vector<NodeId>& results() const { return results_; }

  // Every node, after the nodes that it reads: parameters first, then depth first from each
  // result, then the rest. It depends on the structure, not on the order of edits.
  std::vector<NodeId> Order() const;

  // Bounds on ids, for side tables. Removed nodes keep their ids.
  int node_capacity() const { return static_cast<int>(nodes_.size()); }
  int value_capacity() const { return static_cast<int>(values_.size()); }
  int node_count() const { return node_count_; }
  bool contains(NodeId node) const { return at(node).op.op_class() != nullptr; }

  const Op& op(NodeId node) const { return at(node).op; }
  // The op that produces `value`.
  const Op& op(ValueId value) const { return op(producer(value)); }
  template <OpStruct T>
  const T* Match(NodeId node) const {
    return op(node).As<T>();
  }
  // The op that produces `value`, if it is a T. `value` may be kNoValue.
  template <OpStruct T>
  const T* Match(ValueId value) const {
    return value == kNoValue ? nullptr : Match<T>(producer(value));
  }

  ValueSpan inputs(NodeId node) const { return at(node).inputs; }
  // kNoValue if the operand is left out.
  ValueId input(NodeId node, int port) const {
    return port < static_cast<int>(inputs(node).size()) ? inputs(node)[port] : kNoValue;
  }
  // The same of the node that produces `value`.
  ValueId input(ValueId value, int port) const { return input(producer(value), port); }
  Operands operands(NodeId node) const;
  int output_count(NodeId node) const { return at(node).output_count; }
  ValueId output(NodeId node, int index = 0) const {
    return ValueId{Index(at(node).first_output) + index};
  }
  Values outputs(NodeId node) const;

  NodeId producer(ValueId value) const { return wiring(value).producer; }
  int output_index(ValueId value) const { return Index(value) - Index(output(producer(value))); }
  const TensorType& type(ValueId value) const { return at(value).type; }
  const Shape& shape(ValueId value) const { return type(value).shape; }
  ElementType element(ValueId value) const { return wiring(value).element; }
  // Null unless a Constant node produces `value`, which may be kNoValue.
  const Tensor* constant(ValueId value) const {
    return value == kNoValue ? nullptr : wiring(value).constant;
  }
  Operand operand(ValueId value) const {
    if (value == kNoValue) return {};
    return {&type(value), constant(value), at(value).contents.get()};
  }
  // In no particular order. A Result node is a use too.
  absl::Span<const Use> uses(ValueId value) const { return wiring(value).uses; }
  // The node that holds the only use, if there is just one.
  std::optional<NodeId> sole_user(ValueId value) const;

  const std::string& name(NodeId node) const { return notes_[Index(node)].name; }
  const std::string& name(ValueId value) const { return at(value).name; }
  void SetName(NodeId node, std::string name) { notes_[Index(node)].name = std::move(name); }
  void SetName(ValueId value, std::string name) { at(value).name = std::move(name); }
  // What messages call a node: its name, else that of a value that it makes or feeds.
  std::string Label(NodeId node) const;

  // The value that this one stands for, or helps to compute, in the graph as it was first built.
  // Patches hand it on, so unlike a name it is never empty, and no other first value has it.
  ValueId origin(ValueId value) const { return wiring(value).origin; }
  void SetOrigin(ValueId value, ValueId origin) { wiring(value).origin = origin; }

  const Metadata& metadata(NodeId node) const;
  void SetMetadata(NodeId node, Metadata metadata);

  // What Apply did, for a caller that keeps a worklist.
  struct Change {
    std::vector<NodeId> added;    // Each after those that it reads. Some may be gone again.
    std::vector<NodeId> touched;  // Old nodes that got another operand, or became a sole user.
  };

  // Makes the changes of a patch built on this graph as it is now, then removes the nodes that
  // this leaves unused. If the patch holds an error, returns it and changes nothing.
  absl::Status Apply(Patch&& patch, Change* change = nullptr);

  // Infers the types of `node` again, keeping what was known. Says whether any became more exact.
  absl::StatusOr<bool> Reinfer(NodeId node);

  // Adds what a file declares about a value to what was inferred. Fails on a contradiction.
  absl::Status Refine(ValueId value, const TensorType& declared);

  // Removes nodes that feed no result and write no state. Parameters stay.
  void RemoveUnusedNodes();

 private:
  friend class Patch;

  // A pass mostly follows edges. What it needs for that lies apart from the rest, so that a large
  // graph costs fewer cache misses.
  struct Node {
    Op op;
    Values inputs;
    ValueId first_output = kNoValue;
    int32_t output_count = 0;
  };

  struct NodeNotes {
    std::string name;
    std::shared_ptr<const Metadata> metadata;
  };

  struct Value {
    TensorType type;
    std::shared_ptr<const Dims> contents;
    std::string name;
  };

  struct Wiring {
    NodeId producer{};
    ElementType element = ElementType::kUnknown;  // That of the value's type.
    const Tensor* constant = nullptr;             // In the producer's op.
    absl::InlinedVector<Use, 2> uses;
    ValueId origin = kNoValue;
  };

  const Node& at(NodeId node) const { return nodes_[Index(node)]; }
  Node& at(NodeId node) { return nodes_[Index(node)]; }
  const Value& at(ValueId value) const { return values_[Index(value)]; }
  Value& at(ValueId value) { return values_[Index(value)]; }

  const Wiring& wiring(ValueId value) const { return wirings_[Index(value)]; }
  Wiring& wiring(ValueId value) { return wirings_[Index(value)]; }

  // Infers the results of a node, and appends them to `values`.
  static absl::StatusOr<Node> MakeNode(Op op, ValueSpan inputs, const Operands& operands,
                                       ValueId first_output, std::vector<Value>& values);
  // Adds a node whose results are in values_ already. It is not yet a use of its inputs.
  void Append(Node&& node, NodeNotes&& notes);
  void LinkInputs(NodeId node);
  absl::StatusOr<bool> Narrow(ValueId value, const TensorType& type);
  void Link(NodeId node, int port);
  void Unlink(NodeId node, int port);
  void Rewire(Use use, ValueId value);
  void Remove(NodeId node, std::vector<NodeId>& orphans, Change* change);
  void RemoveIfUnused(std::vector<NodeId> pending, Change* change);

  std::vector<Node> nodes_;
  std::vector<NodeNotes> notes_;
  std::vector<absl::InlinedVector<int32_t, 4>> use_slots_;  // Where each input lists its use.
  std::vector<Value> values_;
  std::vector<Wiring> wirings_;
  std::vector<NodeId> parameters_;
  std::vector<NodeId> results_;
  int node_count_ = 0;
};

// A graph with what its file says about it.
struct Model {
  Graph graph;
  std::string name;
  Metadata metadata;
  // The files that it was made from, its own first. Saving it under another name spares them.
  std::vector<std::string> sources;
};

}  // namespace lowbit
