#include "lowbit/ir/graph.h"

#include <algorithm>

#include "lowbit/ir/ops/boundary.h"
#include "lowbit/ir/patch.h"

namespace lowbit {
namespace {

// The elements of a short integer list, where shapes decide some of them.
std::shared_ptr<const Dims> InferContents(const Op& op, const Operands& operands,
                                          const TensorType& type) {
  if (op.op_class()->infer_contents == nullptr || !type.shape.ranked() || type.rank() > 1 ||
      !(IsInteger(type.element) || type.element == ElementType::kBool)) {
    return nullptr;
  }
  const std::optional<int64_t> count = type.shape.elements();
  if (!count || *count > 4 * kMaxRank) return nullptr;
  std::optional<Dims> contents = op.InferContents(operands);
  if (!contents || static_cast<int64_t>(contents->size()) != *count) return nullptr;
  return std::make_shared<const Dims>(*std::move(contents));
}

template <typename T>
void Erase(std::vector<T>& list, T item) {
  list.erase(std::remove(list.begin(), list.end(), item), list.end());
}

// Makes room for `size` items, and for the several that rewrites add for each. Memory costs nothing
// until it is touched.
template <typename T>
void MakeRoom(std::vector<T>& list, size_t size) {
  if (size > list.capacity()) list.reserve(std::max<size_t>(3 * size, 8));
}

// The edges of a graph in compact arrays. Following them through the nodes themselves would miss
// the cache twice at each step.
struct Edges {
  explicit Edges(const Graph& graph) : producers(graph.value_capacity()) {
    starts.reserve(graph.node_capacity() + 1);
    inputs.reserve(size_t{2} * graph.node_count());
    for (int index = 0; index < graph.node_capacity(); ++index) {
      const NodeId node{index};
      starts.push_back(static_cast<int32_t>(inputs.size()));
      for (const ValueId input : graph.inputs(node)) {
        if (input != kNoValue) inputs.push_back(input);
      }
      std::fill_n(producers.begin() + Index(graph.output(node)), graph.output_count(node), node);
    }
    starts.push_back(static_cast<int32_t>(inputs.size()));
  }

  std::vector<int32_t> starts;  // By node: where its inputs begin.
  std::vector<ValueId> inputs;
  std::vector<NodeId> producers;  // By value.
};

}  // namespace

absl::StatusOr<Graph::Node> Graph::MakeNode(Op op, ValueSpan inputs, const Operands& operands,
                                            ValueId first_output, std::vector<Value>& values) {
  absl::StatusOr<ResultTypes> types = op.InferTypes(operands);
  if (!types.ok()) return Within(op.name(), types.status());
  for (const TensorType& type : *types) {
    if (absl::Status fits = CheckShape(type.shape); !fits.ok()) return Within(op.name(), fits);
  }
  // The operands point into `values`, so read them before it grows.
  std::shared_ptr<const Dims> contents =
      types->size() == 1 ? InferContents(op, operands, types->front()) : nullptr;
  Node node{.op = std::move(op),
            .inputs = Values(inputs.begin(), inputs.end()),
            .first_output = first_output,
            .output_count = static_cast<int32_t>(types->size())};
  MakeRoom(values, values.size() + types->size());
  for (TensorType& type : *types) values.emplace_back().type = std::move(type);
  if (contents) values.back().contents = std::move(contents);
  return node;
}

absl::StatusOr<NodeId> Graph::Add(Op op, ValueSpan inputs) {
  while (!inputs.empty() && inputs.back() == kNoValue) inputs.remove_suffix(1);
  Operands operands;
  for (const ValueId input : inputs) {
    if (input != kNoValue &&
        (Index(input) < 0 || Index(input) >= value_capacity() || !contains(producer(input)))) {
      return Invalid(op.name(), ": an operand is not a value of this graph");
    }
    operands.push_back(operand(input));
  }
  const NodeId id{node_capacity()};
  LOWBIT_ASSIGN_OR_RETURN(
      Node node, MakeNode(std::move(op), inputs, operands, ValueId{value_capacity()}, values_));
  Append(std::move(node), {});
  LinkInputs(id);
  return id;
}

void Graph::Reserve(int nodes) {
  MakeRoom(nodes_, nodes);
  MakeRoom(notes_, nodes);
  MakeRoom(use_slots_, nodes);
  MakeRoom(values_, nodes);
  MakeRoom(wirings_, nodes);
}

void Graph::Append(Node&& node, NodeNotes&& notes) {
  const NodeId id{node_capacity()};
  if (nodes_.size() == nodes_.capacity()) Reserve(node_capacity() + 1);
  const auto* constant = node.op.As<Constant>();
  for (int index = 0; index < node.output_count; ++index) {
    const ElementType element = values_[wirings_.size()].type.element;
    const ValueId value{static_cast<int32_t>(wirings_.size())};
    wirings_.push_back({id, element, constant == nullptr ? nullptr : &constant->value, {}, value});
  }
  use_slots_.emplace_back(node.inputs.size());
  nodes_.push_back(std::move(node));
  notes_.push_back(std::move(notes));
  if (Match<Parameter>(id) != nullptr) parameters_.push_back(id);
  if (Match<Result>(id) != nullptr) results_.push_back(id);
  ++node_count_;
}

void Graph::LinkInputs(NodeId node) {
  for (int port = 0; port < std::ssize(inputs(node)); ++port) Link(node, port);
}

void Graph::Link(NodeId node, int port) {
  const ValueId value = at(node).inputs[port];
  if (value == kNoValue) return;
  use_slots_[Index(node)][port] = static_cast<int32_t>(uses(value).size());
  wiring(value).uses.push_back({node, port});
}

void Graph::Unlink(NodeId node, int port) {
  const ValueId value = at(node).inputs[port];
  if (value == kNoValue) return;
  const int32_t slot = use_slots_[Index(node)][port];
  const Use last = uses(value).back();
  wiring(value).uses[slot] = last;
  use_slots_[Index(last.node)][last.port] = slot;
  wiring(value).uses.pop_back();
}

void Graph::Rewire(Use use, ValueId value) {
  Unlink(use.node, use.port);
  at(use.node).inputs[use.port] = value;
  Link(use.node, use.port);
}

std::vector<NodeId> Graph::Order() const {
  std::vector<NodeId> order;
  order.reserve(node_count_);
  std::vector<uint8_t> seen(nodes_.size());
  const Edges edges(*this);
  std::vector<std::pair<NodeId, int32_t>> path;  // Each node on it, with the next edge to follow.
  const auto enter = [&](NodeId node) {
    if (std::exchange(seen[Index(node)], 1) == 0)
      path.emplace_back(node, edges.starts[Index(node)]);
  };
  const auto visit = [&](NodeId root) {
    for (enter(root); !path.empty();) {
      auto& [node, edge] = path.back();
      if (edge == edges.starts[Index(node) + 1]) {
        order.push_back(node);
        path.pop_back();
      } else {
        enter(edges.producers[Index(edges.inputs[edge++])]);
      }
    }
  };
  for (const NodeId node : parameters_) visit(node);
  for (const NodeId node : results_) visit(node);
  if (static_cast<int>(order.size()) == node_count_) return order;
  // Starting from the nodes that nothing reads keeps the order independent of the others' ids.
  for (int index = 0; index < node_capacity(); ++index) {
    const NodeId node{index};
    if (!contains(node)) continue;
    const Values results = outputs(node);
    if (std::all_of(results.begin(), results.end(), [&](ValueId v) { return uses(v).empty(); })) {
      visit(node);
    }
  }
  return order;
}

Operands Graph::operands(NodeId node) const {
  Operands operands;
  for (const ValueId input : inputs(node)) operands.push_back(operand(input));
  return operands;
}

Values Graph::outputs(NodeId node) const {
  Values values;
  for (int index = 0; index < output_count(node); ++index) values.push_back(output(node, index));
  return values;
}

std::optional<NodeId> Graph::sole_user(ValueId value) const {
  if (uses(value).size() != 1) return std::nullopt;
  return uses(value).front().node;
}

std::string Graph::Label(NodeId node) const {
  constexpr int kMostSteps = 8;
  NodeId current = node;
  for (int step = 0; step < kMostSteps; ++step) {
    if ((step == 0 || output_count(current) == 0) && !name(current).empty()) return name(current);
    if (output_count(current) == 0) break;
    for (const ValueId value : outputs(current)) {
      if (!name(value).empty()) return name(value);
    }
    if (uses(output(current)).empty()) break;
    current = uses(output(current)).front().node;
  }
  return absl::StrCat(op(node).name(), "_", Index(node));
}

const Metadata& Graph::metadata(NodeId node) const {
  static const Metadata kNone;
  const auto& metadata = notes_[Index(node)].metadata;
  return metadata ? *metadata : kNone;
}

void Graph::SetMetadata(NodeId node, Metadata metadata) {
  notes_[Index(node)].metadata =
      metadata.empty() ? nullptr : std::make_shared<const Metadata>(std::move(metadata));
}

absl::Status Graph::Apply(Patch&& patch, Change* change) {
  LOWBIT_RETURN_IF_ERROR(patch.status());
  const int first_new = node_capacity();
  const int first_value = value_capacity();
  MakeRoom(values_, values_.size() + patch.values_.size());
  values_.insert(values_.end(), std::make_move_iterator(patch.values_.begin()),
                 std::make_move_iterator(patch.values_.end()));

  for (Patch::Draft& draft : patch.nodes_) Append(std::move(draft.node), std::move(draft.notes));

  for (int index = first_value; index < value_capacity(); ++index) {
    SetOrigin(ValueId{index},
              patch.replacements_.empty() ? kNoValue : origin(patch.replacements_[0].old));
  }

  // The new nodes are not linked yet, so those that read a replaced value keep it.
  std::vector<NodeId> suspects;
  suspects.reserve(patch.nodes_.size() + 8);
  const auto rewire = [&](Use use, ValueId value) {
    Rewire(use, value);
    if (change != nullptr) change->touched.push_back(use.node);
  };
  for (const Patch::Replacement& replacement : patch.replacements_) {
    const auto [old, value, use] = replacement;
    if (old == value) continue;
    suspects.push_back(producer(old));
    if (Index(value) >= first_value) SetOrigin(value, origin(old));
    if (use) {
      rewire(*use, value);
      continue;
    }
    while (!uses(old).empty()) rewire(uses(old).back(), value);
    if (name(value).empty() && Match<Parameter>(old) == nullptr) at(value).name.swap(at(old).name);
  }
  for (int index = first_new; index < node_capacity(); ++index) {
    LinkInputs(NodeId{index});
    if (change != nullptr) change->added.push_back(NodeId{index});
    suspects.push_back(NodeId{index});
  }
  for (const NodeId node : patch.removed_) Remove(node, suspects, change);
  RemoveIfUnused(std::move(suspects), change);
  return absl::OkStatus();
}

void Graph::Remove(NodeId node, std::vector<NodeId>& orphans, Change* change) {
  for (int port = 0; port < static_cast<int>(inputs(node).size()); ++port) {
    const ValueId value = inputs(node)[port];
    if (value == kNoValue) continue;
    Unlink(node, port);
    if (uses(value).empty()) orphans.push_back(producer(value));
    if (uses(value).size() == 1 && change != nullptr && constant(value) == nullptr) {
      change->touched.push_back(uses(value).front().node);
    }
  }
  if (Match<Result>(node) != nullptr) Erase(results_, node);
  if (output_count(node) == 1) wiring(output(node)).constant = nullptr;
  Node& removed = at(node);
  removed.op = Op();
  removed.inputs.clear();
  --node_count_;
}

void Graph::RemoveIfUnused(std::vector<NodeId> pending, Change* change) {
  while (!pending.empty()) {
    const NodeId node = pending.back();
    pending.pop_back();
    if (!contains(node) || output_count(node) == 0 || Match<Parameter>(node) != nullptr) continue;
    bool used = false;
    for (int index = 0; index < output_count(node) && !used; ++index) {
      used = !uses(output(node, index)).empty();
    }
    if (!used) Remove(node, pending, change);
  }
}

void Graph::RemoveUnusedNodes() {
  std::vector<NodeId> all(nodes_.size());
  for (int index = 0; index < node_capacity(); ++index) all[index] = NodeId{index};
  RemoveIfUnused(std::move(all), nullptr);
}

absl::StatusOr<bool> Graph::Reinfer(NodeId node) {
  const Operands in = operands(node);
  absl::StatusOr<ResultTypes> types = op(node).InferTypes(in);
  if (!types.ok()) return Within(op(node).name(), types.status());
  bool changed = false;
  for (int index = 0; index < output_count(node); ++index) {
    LOWBIT_ASSIGN_OR_RETURN(const bool narrowed, Narrow(output(node, index), (*types)[index]));
    changed |= narrowed;
  }
  if (output_count(node) != 1) return changed;
  Value& value = at(output(node));
  std::shared_ptr<const Dims> contents = InferContents(op(node), in, value.type);
  if (contents && (!value.contents || *contents != *value.contents)) {
    value.contents = std::move(contents);
    changed = true;
  }
  return changed;
}

absl::Status Graph::Refine(ValueId value, const TensorType& declared) {
  return Narrow(value, declared).status();
}

absl::StatusOr<bool> Graph::Narrow(ValueId value, const TensorType& type) {
  TensorType& known = at(value).type;
  if (type == known) return false;
  LOWBIT_ASSIGN_OR_RETURN(TensorType merged, Merge(known, type));
  LOWBIT_RETURN_IF_ERROR(CheckShape(merged.shape));
  wiring(value).element = merged.element;
  return std::exchange(known, merged) != merged;
}

}  // namespace lowbit
