// The one place where patches are applied.
#pragma once

#include <vector>

#include "absl/container/flat_hash_map.h"
#include "lowbit/passes/analysis/ranges.h"
#include "lowbit/passes/rules/log.h"
#include "lowbit/passes/rules/marks.h"

namespace lowbit {

// Rewrites one graph, not its bodies. Marks last from one Run to the next.
class Driver final : private PassContext {
 public:
  Driver(Graph& graph, const PassOptions& options, const Evaluator& evaluator, PassLog& log,
         bool keep_notes, Origin scope);

  // Runs the passes among `rewrites` once, then the rules until none changes anything. At a node,
  // the first rule to offer a patch wins. Refusals of those in `quiet` are not logged. Takes time
  // linear in the graph, and fails if the rules keep undoing each other.
  absl::Status Run(absl::Span<const Rewrite* const> rewrites,
                   absl::Span<const Rewrite* const> quiet = {});

 private:
  struct Standing {
    NodeId node;
    const Rewrite* rewrite;
    Declined why;
  };

  const RuleContext& context() const override { return context_; }
  PrecisionMarks& marks() override { return marks_; }
  absl::Status Submit(NodeId node, Outcome outcome) override;
  void Note(NodeId node, absl::FunctionRef<std::string()> text) override;

  const std::vector<const Rewrite*>& RulesAt(const OpClass* op);
  absl::Status Sweep();
  absl::Status Visit(NodeId node);
  absl::Status Refresh(NodeId node);
  absl::Status Apply(NodeId node, Patch&& patch, const Lossy* lossy);
  void Enqueue(NodeId node, uint8_t flags);
  void LogRefusals(absl::Span<const Rewrite* const> quiet);

  Graph& graph_;
  PassLog& log_;
  bool keep_notes_;
  Origin scope_;
  PrecisionMarks marks_;
  Ranges ranges_;
  bool gave_up_ = false;
  RuleContext context_;

  std::vector<const Rewrite*> rules_;
  absl::flat_hash_map<const OpClass*, std::vector<const Rewrite*>> rules_by_op_;
  std::vector<const Rewrite*> constant_rules_;  // Half of all nodes need no look-up.
  const Rewrite* current_ = nullptr;
  std::vector<NodeId> order_;     // Of the graph, or empty if it has changed since.
  std::vector<NodeId> worklist_;  // The next node is last.
  std::vector<uint8_t> flags_;    // By node.
  std::vector<Standing> refusals_;
  Graph::Change change_;
  int64_t patches_left_ = 0;
};

}  // namespace lowbit
