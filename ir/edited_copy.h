// Finds values by name, and copies a graph with other inputs, constants or outputs.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "lowbit/ir/graph.h"

namespace lowbit {

// The name of a value, or "%" and its id if it has none.
std::string NameOrId(const Graph& graph, ValueId value);

// Knows each value by NameOrId, and by the names of the outputs that it feeds.
class ValueIndex {
 public:
  explicit ValueIndex(const Graph& graph);

  // Fails if no value has that name, or several have.
  absl::StatusOr<ValueId> Find(absl::string_view name) const;

 private:
  absl::flat_hash_map<std::string, ValueId> values_;  // kNoValue for a name that repeats.
};

struct GraphEdits {
  // These values become inputs.
  Values inputs;
  // These become constants. Other shapes are fine, if the ops below them agree.
  absl::flat_hash_map<ValueId, Tensor> constants;
  // In place of the graph's own, unless there are none.
  std::vector<std::pair<std::string, ValueId>> outputs;
  bool drop_unused_inputs = false;
};

// Leaves out the nodes that no output needs, and infers types anew. Errors name the node.
absl::StatusOr<Graph> EditedCopy(const Graph& graph, const GraphEdits& edits);

}  // namespace lowbit
