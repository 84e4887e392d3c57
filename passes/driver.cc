#include "lowbit/passes/driver.h"

#include <algorithm>

#include "absl/algorithm/container.h"
#include "lowbit/ir/ops/boundary.h"
#include "lowbit/kernels/evaluator.h"
#include "lowbit/passes/rules/walk.h"

namespace lowbit {
namespace {

constexpr uint8_t kQueued = 1;
constexpr uint8_t kStale = 2;  // An operand changed, so more may be known of the results.

// No sound set of rules comes near these.
constexpr int64_t kPatchesPerNode = 256;
constexpr int kMaxSweeps = 32;

constexpr int kVisitsPerProgress = 64;

bool IsFullyKnown(const TensorType& type) {
  const bool may_be_shape = type.rank() <= 1 && !IsFloat(type.element);
  return type.element != ElementType::kUnknown && type.shape.is_static() && !may_be_shape;
}

}  // namespace

Driver::Driver(Graph& graph, const PassOptions& options, const Evaluator& evaluator, PassLog& log,
               bool keep_notes, Origin scope)
    : graph_(graph),
      log_(log),
      keep_notes_(keep_notes),
      scope_(std::move(scope)),
      ranges_(graph, evaluator),
      context_{graph, options, options.target, evaluator, marks_, ranges_, gave_up_} {}

absl::Status Driver::Run(absl::Span<const Rewrite* const> rewrites,
                         absl::Span<const Rewrite* const> quiet) {
  patches_left_ = kPatchesPerNode * (graph_.node_count() + 16);
  rules_.clear();
  rules_by_op_.clear();
  for (const Rewrite* rewrite : rewrites) {
    if (!rewrite->pass) {
      rules_.push_back(rewrite);
      continue;
    }
    current_ = rewrite;
    LOWBIT_RETURN_IF_ERROR(Within(rewrite->name, rewrite->pass(*this)));
    gave_up_ = false;
    LogRefusals(quiet);
  }
  if (rules_.empty()) return absl::OkStatus();
  constant_rules_ = RulesAt(&kOpClass<Constant>);

  // The worklist follows each change to its neighbours. One more sweep catches the rules that look
  // further, and leaves just the refusals that hold for the final graph.
  for (int sweep = 0; sweep < kMaxSweeps; ++sweep) {
    const int64_t before = patches_left_;
    LOWBIT_RETURN_IF_ERROR(Sweep());
    if (patches_left_ == before) {
      LogRefusals(quiet);
      return absl::OkStatus();
    }
    refusals_.clear();
  }
  return absl::InternalError(
      absl::StrCat("the rewrites do not converge; the last was ", log_.applied.back().rewrite));
}

const std::vector<const Rewrite*>& Driver::RulesAt(const OpClass* op) {
  const auto [entry, added] = rules_by_op_.try_emplace(op);
  if (added) {
    for (const Rewrite* rule : rules_) {
      const bool anywhere = rule->anchors.empty() && op != &kOpClass<Constant>;
      if (anywhere || absl::c_linear_search(rule->anchors, op)) entry->second.push_back(rule);
    }
  }
  return entry->second;
}

absl::Status Driver::Sweep() {
  // New nodes without flags were added between runs, by someone else.
  if (order_.empty() || std::ssize(flags_) != graph_.node_capacity()) order_ = graph_.Order();
  worklist_.assign(order_.rbegin(), order_.rend());
  flags_.resize(graph_.node_capacity());
  for (const NodeId node : worklist_) flags_[Index(node)] |= kQueued;
  for (int64_t visits = 0; !worklist_.empty(); ++visits) {
    if (visits % kVisitsPerProgress == 0) {
      LOWBIT_RETURN_IF_ERROR(Tell(context_.evaluator.progress(), {Progress::Activity::kRewriting}));
    }
    const NodeId node = worklist_.back();
    worklist_.pop_back();
    const uint8_t flags = std::exchange(flags_[Index(node)], 0);
    if (!graph_.contains(node)) continue;
    if ((flags & kStale) != 0) LOWBIT_RETURN_IF_ERROR(Refresh(node));
    LOWBIT_RETURN_IF_ERROR(Visit(node));
  }
  return absl::OkStatus();
}

absl::Status Driver::Refresh(NodeId node) {
  if (graph_.output_count(node) == 1 && IsFullyKnown(graph_.type(graph_.output(node)))) {
    return absl::OkStatus();
  }
  const absl::StatusOr<bool> changed = graph_.Reinfer(node);
  if (!changed.ok()) return Within(graph_.Label(node), changed.status());
  if (!*changed) return absl::OkStatus();
  ranges_.Forget(node);
  for (const ValueId output : graph_.outputs(node)) {
    for (const Use& use : graph_.uses(output)) Enqueue(use.node, kStale);
  }
  return absl::OkStatus();
}

absl::Status Driver::Visit(NodeId node) {
  const OpClass* op = graph_.op(node).op_class();
  for (const Rewrite* rule : op == &kOpClass<Constant> ? constant_rules_ : RulesAt(op)) {
    absl::StatusOr<Outcome> outcome = rule->rule(context_, node);
    if (outcome.ok() && std::holds_alternative<NoMatch>(*outcome) && !gave_up_) continue;
    current_ = rule;
    const int64_t before = patches_left_;
    const absl::Status status = outcome.ok() ? Submit(node, *std::move(outcome)) : outcome.status();
    if (!status.ok()) return Within(absl::StrCat(rule->name, " at ", graph_.Label(node)), status);
    if (patches_left_ != before) break;
  }
  return absl::OkStatus();
}

absl::Status Driver::Submit(NodeId node, Outcome outcome) {
  if (std::exchange(gave_up_, false) && std::holds_alternative<NoMatch>(outcome)) {
    outcome = Declined{.code = "search-too-long",
                       .reason = absl::StrCat("what it looks for is not among the nearest ",
                                              Walk::kMostValues, " values"),
                       .hint = "put a quantizer nearer to this node"};
  }
  if (auto* patch = std::get_if<Patch>(&outcome)) return Apply(node, std::move(*patch), nullptr);
  if (auto* lossy = std::get_if<Lossy>(&outcome))
    return Apply(node, std::move(lossy->patch), lossy);
  if (auto* why = std::get_if<Declined>(&outcome)) {
    refusals_.push_back({node, current_, std::move(*why)});
  }
  return absl::OkStatus();
}

absl::Status Driver::Apply(NodeId node, Patch&& patch, const Lossy* lossy) {
  if (--patches_left_ < 0) return absl::InternalError("the rewrites do not converge");
  PassLog::Applied record{current_->name, graph_.Label(node),
                          std::min(current_->exactness, Exactness::kReal)};
  if (lossy != nullptr) {
    record = {record.rewrite, record.node, Exactness::kLossy, lossy->error_bound, lossy->unit};
    for (const ValueId value : patch.replaced())
      record.origins.push_back(OriginOf(scope_, graph_, value));
  }
  order_.clear();
  change_.added.clear();
  change_.touched.clear();
  LOWBIT_RETURN_IF_ERROR(graph_.Apply(std::move(patch), &change_));
  log_.applied.push_back(std::move(record));

  flags_.resize(graph_.node_capacity());
  for (const NodeId touched : change_.touched) {
    ranges_.Forget(touched);
    Enqueue(touched, kStale);
  }
  for (auto added = change_.added.rbegin(); added != change_.added.rend(); ++added) {
    Enqueue(*added, 0);
  }
  return absl::OkStatus();
}

void Driver::Enqueue(NodeId node, uint8_t flags) {
  uint8_t& state = flags_[Index(node)];
  if ((state & kQueued) == 0) worklist_.push_back(node);
  state |= kQueued | flags;
}

void Driver::Note(NodeId node, absl::FunctionRef<std::string()> text) {
  if (keep_notes_) log_.notes.push_back({current_->name, graph_.Label(node), text()});
}

void Driver::LogRefusals(absl::Span<const Rewrite* const> quiet) {
  absl::flat_hash_map<NodeId, size_t> logged;
  for (Standing& refusal : refusals_) {
    if (!graph_.contains(refusal.node) || absl::c_linear_search(quiet, refusal.rewrite)) continue;
    Declined& why = refusal.why;
    if (const auto cause = why.cause ? logged.find(*why.cause) : logged.end();
        cause != logged.end()) {
      const PassLog::Refusal& earlier = log_.refusals[cause->second];
      absl::StrAppend(&why.reason, "; ", earlier.rewrite, " declined at ", earlier.node, ": ",
                      earlier.why.reason);
      // That hint speaks of the other node.
      if (!earlier.why.hint.empty()) {
        why.hint = absl::StrCat(why.hint, why.hint.empty() ? "" : "; or ", "at ", earlier.node,
                                ", ", earlier.why.hint);
      }
    }
    // Only first causes are quoted, so that reasons stay short in a long chain of float layers.
    if (!why.cause) logged.try_emplace(refusal.node, log_.refusals.size());
    log_.refusals.push_back({refusal.rewrite->name, graph_.Label(refusal.node), std::move(why)});
  }
  refusals_.clear();
}

}  // namespace lowbit
