#include "lowbit/ir/edited_copy.h"

#include "absl/algorithm/container.h"
#include "lowbit/ir/builder.h"
#include "lowbit/ir/ops/boundary.h"

namespace lowbit {
namespace {

class GraphCopier {
 public:
  GraphCopier(const Graph& graph, const GraphEdits& edits)
      : graph_(graph),
        edits_(edits),
        needed_(graph.node_capacity()),
        copies_(graph.value_capacity(), kNoValue) {
    for (const ValueId input : edits.inputs) sources_[input] = Parameter{.type = graph.type(input)};
    for (const auto& [value, tensor] : edits.constants) {
      sources_[value] = Constant{tensor};
      const bool may_be_shape = tensor.rank() <= 1 && tensor.size() <= 2 * kMaxRank;
      same_types_ &= tensor.type() == graph.type(value) && !may_be_shape;
    }
  }

  absl::StatusOr<Graph> Copy() && {
    const std::vector<NodeId> order = graph_.Order();
    MarkNeeded(order);
    for (const ValueId input : edits_.inputs) LOWBIT_RETURN_IF_ERROR(AddSource(input));
    for (const NodeId node : order) {
      if (!needed_[Index(node)]) continue;
      if (const absl::Status status = CopyNode(node); !status.ok()) {
        return Within(graph_.Label(node), status);
      }
    }
    GraphBuilder builder(copy_);
    for (const auto& [name, value] : edits_.outputs) {
      LOWBIT_RETURN_IF_ERROR(AddSource(value));
      builder.Output(name, copies_[Index(value)]);
    }
    LOWBIT_RETURN_IF_ERROR(builder.status());
    return std::move(copy_);
  }

 private:
  void Need(NodeId root) {
    for (std::vector<NodeId> pending = {root}; !pending.empty();) {
      const NodeId node = pending.back();
      pending.pop_back();
      if (std::exchange(needed_[Index(node)], 1) != 0) continue;
      for (const ValueId input : graph_.inputs(node)) {
        if (input != kNoValue && !sources_.contains(input))
          pending.push_back(graph_.producer(input));
      }
      if (const auto* read = graph_.Match<ReadState>(node)) {
        absl::c_copy(writes_[read->variable], std::back_inserter(pending));
      }
    }
  }

  void MarkNeeded(const std::vector<NodeId>& order) {
    for (const NodeId node : order) {
      if (const auto* write = graph_.Match<WriteState>(node))
        writes_[write->variable].push_back(node);
    }
    for (const NodeId node : order) {
      const bool is_input =
          graph_.Match<Parameter>(node) && !sources_.contains(graph_.output(node));
      if (is_input ? !edits_.drop_unused_inputs
                   : edits_.outputs.empty() && graph_.output_count(node) == 0) {
        Need(node);
      }
    }
    for (const auto& [name, value] : edits_.outputs) {
      if (!sources_.contains(value)) Need(graph_.producer(value));
    }
  }

  // Adds the input or constant that stands for `value`, if there is one, the first time.
  absl::Status AddSource(ValueId value) {
    const auto source = sources_.find(value);
    if (source == sources_.end() || copies_[Index(value)] != kNoValue) return absl::OkStatus();
    LOWBIT_ASSIGN_OR_RETURN(const NodeId node, copy_.Add(source->second, {}));
    copies_[Index(value)] = copy_.output(node);
    copy_.SetName(copy_.output(node), NameOrId(graph_, value));
    return absl::OkStatus();
  }

  absl::Status CopyNode(NodeId node) {
    Values inputs;
    for (const ValueId input : graph_.inputs(node)) {
      LOWBIT_RETURN_IF_ERROR(AddSource(input));
      inputs.push_back(input == kNoValue ? kNoValue : copies_[Index(input)]);
    }
    LOWBIT_ASSIGN_OR_RETURN(const NodeId copy, copy_.Add(graph_.op(node), inputs));
    copy_.SetName(copy, graph_.name(node));
    copy_.SetMetadata(copy, graph_.metadata(node));
    if (copy_.output_count(copy) != graph_.output_count(node)) {
      return Invalid("it would have another number of results");
    }
    for (int index = 0; index < graph_.output_count(node); ++index) {
      const ValueId old = graph_.output(node, index);
      if (sources_.contains(old)) continue;
      const ValueId value = copies_[Index(old)] = copy_.output(copy, index);
      copy_.SetName(value, graph_.name(old));
      if (same_types_) LOWBIT_RETURN_IF_ERROR(copy_.Refine(value, graph_.type(old)));
    }
    return absl::OkStatus();
  }

  const Graph& graph_;
  const GraphEdits& edits_;
  absl::flat_hash_map<ValueId, Op> sources_;
  absl::flat_hash_map<std::string, std::vector<NodeId>> writes_;
  bool same_types_ = true;  // Whether what the file declared of each value still holds.
  std::vector<uint8_t> needed_;
  std::vector<ValueId> copies_;
  Graph copy_;
};

}  // namespace

std::string NameOrId(const Graph& graph, ValueId value) {
  return graph.name(value).empty() ? absl::StrCat("%", Index(value)) : graph.name(value);
}

ValueIndex::ValueIndex(const Graph& graph) {
  for (const NodeId node : graph.Order()) {
    for (const ValueId value : graph.outputs(node)) {
      const auto [entry, added] = values_.try_emplace(NameOrId(graph, value), value);
      if (!added) entry->second = kNoValue;
    }
  }
  for (const NodeId result : graph.results()) values_[graph.name(result)] = graph.input(result, 0);
}

absl::StatusOr<ValueId> ValueIndex::Find(absl::string_view name) const {
  const auto found = values_.find(name);
  if (found == values_.end()) return Invalid("no value is named '", name, "'");
  if (found->second == kNoValue) return Invalid("several values are named '", name, "'");
  return found->second;
}

absl::StatusOr<Graph> EditedCopy(const Graph& graph, const GraphEdits& edits) {
  return GraphCopier(graph, edits).Copy();
}

}  // namespace lowbit
