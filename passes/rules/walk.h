// Visiting the values near one, or all the nodes of a graph.
#pragma once

#include <iterator>

#include "absl/algorithm/container.h"
#include "lowbit/passes/rules/rule.h"

namespace lowbit {

// The values that a search reaches, each once and the nearest first:
//
//   for (Walk walk(context, start); const ValueId value : walk) {
//     if (graph.op(value).moves_data()) walk.Add(graph.input(value, 0));
//   }
//
// Its length is limited, which keeps rewriting linear in the graph. If a rule finds no match after
// a walk was cut short, the driver reports that as a refusal.
class Walk {
 public:
  static constexpr size_t kMostValues = 64;

  explicit Walk(ValueId start) { Add(start); }
  Walk(const RuleContext& context, ValueId start) : gave_up_(&context.gave_up) { Add(start); }

  // Ignores kNoValue. Returns false if there is no room for `value`.
  bool Add(ValueId value) {
    if (value == kNoValue || absl::c_linear_search(values_, value)) return true;
    if (values_.size() < kMostValues) {
      values_.push_back(value);
      return true;
    }
    if (gave_up_ != nullptr) *gave_up_ = true;
    return false;
  }
  ValueSpan values() const { return values_; }

  struct Iterator {
    const Walk* walk;
    size_t next = 0;

    ValueId operator*() const { return walk->values_[next]; }
    void operator++() { ++next; }
    bool operator==(std::default_sentinel_t) const { return next == walk->values_.size(); }
  };
  Iterator begin() const { return {this}; }
  static std::default_sentinel_t end() { return {}; }

 private:
  absl::InlinedVector<ValueId, 16> values_;
  bool* gave_up_ = nullptr;
};

// Calls `visit` on each node, in no particular order, and also on those that it adds.
absl::Status ForEachNode(const Graph& graph, absl::FunctionRef<absl::Status(NodeId)> visit);

// Calls `visit` for the nodes of `graph` and of all bodies in it.
void ForEachNodeWithin(const Graph& graph, absl::FunctionRef<void(const Graph&, NodeId)> visit);

}  // namespace lowbit
