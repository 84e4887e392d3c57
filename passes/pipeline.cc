#include "lowbit/passes/pipeline.h"

#include "absl/algorithm/container.h"
#include "lowbit/ir/ops/contraction.h"
#include "lowbit/passes/driver.h"
#include "lowbit/passes/fingerprint.h"

namespace lowbit {
namespace {

using RewriteList = std::vector<const Rewrite*>;

absl::StatusOr<RewriteList> FindAll(const Registry& registry,
                                    const std::vector<std::string>& names) {
  RewriteList found;
  for (const std::string& name : names) {
    found.push_back(registry.FindRewrite(name));
    if (found.back() == nullptr) {
      return Invalid("no rewrite is named \"", name, "\"; `lowbit passes` lists them");
    }
  }
  return found;
}

absl::string_view SpellingRewrite(Spelling spelling) {
  if (spelling == Spelling::kConvertSubtractMultiply) return "spell-dequantize";
  return spelling == Spelling::kScaleShift ? "dequantize-to-scale-shift" : "";
}

// The user's choice wins over the target's, and skipping over allowing.
bool IsEnabled(const Rewrite& rewrite, const PassOptions& options) {
  const auto in = [&](const std::vector<std::string>& names) {
    return absl::c_linear_search(names, rewrite.name);
  };
  if (in(options.skip)) return false;
  if (in(options.allow)) return true;
  if (in(options.target.skip)) return false;
  return in(options.target.allow) || rewrite.name == SpellingRewrite(options.target.dequantize) ||
         (!rewrite.optional && rewrite.exactness != Exactness::kLossy);
}

absl::StatusOr<RewriteList> EnabledRewrites(const Registry& registry, const PassOptions& options) {
  for (const auto* names : {&options.allow, &options.skip}) {
    LOWBIT_RETURN_IF_ERROR(FindAll(registry, *names).status());
  }
  for (const auto* names : {&options.target.allow, &options.target.skip}) {
    LOWBIT_RETURN_IF_ERROR(
        Within(absl::StrCat("target ", options.target.name), FindAll(registry, *names).status()));
  }
  for (const auto& [op, ports] : options.target.ops) {
    if (op != "*" && registry.ops.Find(op) == nullptr) {
      return Invalid("target ", options.target.name, ": ops: no op is named \"", op, "\"");
    }
  }
  RewriteList enabled;
  for (const Rewrite& rewrite : registry.rewrites) {
    if (IsEnabled(rewrite, options)) enabled.push_back(&rewrite);
  }
  // The two would undo each other in every round.
  if (absl::c_linear_search(enabled, registry.FindRewrite("narrow-to-half"))) {
    std::erase(enabled, registry.FindRewrite("widen-half"));
  }
  return enabled;
}

// One row of the pipeline.
struct Step {
  Stage stage;
  absl::InlinedVector<Stage, 2> along;  // Their rules are tried first, and their refusals dropped.
  // What it may leave for an earlier stage, so that the round has to be repeated.
  enum class Reopens : uint8_t { kNever, kByRefusing, kByRewriting } reopens = Reopens::kNever;
  bool then_bodies = false;  // By now each body holds the dequantizations that it captured.
};

absl::Span<const Step> StepsOfRound() {
  using enum Stage;
  using enum Step::Reopens;
  static const Step steps[] = {
      {kRecognize, {kFold}},
      {kChoose, {kFold}, kByRefusing},
      {kLower, {kFold, kRecognize}, kNever, /*then_bodies=*/true},
      {kFuse, {kFold}, kByRewriting},
      {kAdapt, {kFold}, kByRewriting},
      {kSpell, {}, kByRewriting},
  };
  return steps;
}

absl::Status RunStep(Driver& driver, const RewriteList& enabled, const Step& step) {
  RewriteList along;
  for (const Stage other : step.along) {
    absl::c_copy_if(enabled, std::back_inserter(along),
                    [&](const Rewrite* it) { return it->stage == other && it->rule; });
  }
  RewriteList all = along;
  absl::c_copy_if(enabled, std::back_inserter(all),
                  [&](const Rewrite* it) { return it->stage == step.stage; });
  return all.size() == along.size() ? absl::OkStatus() : driver.Run(all, along);
}

// Rewrites carry node names along, so a layer goes by one name in the log and the report.
void NameLayers(Graph& graph) {
  for (int index = 0; index < graph.node_capacity(); ++index) {
    const NodeId node{index};
    if (graph.contains(node) && graph.name(node).empty() && IsContraction(graph.op(node))) {
      graph.SetName(node, graph.Label(node));
    }
  }
}

// One run over a graph and all its bodies.
struct Job {
  const Graph& top;
  const PassOptions& options;
  const Evaluator& evaluator;
  RewriteList rewrites;
  PassLog log;
  std::optional<PassOptions> nameless_options;
  Origin scope;  // Of the graph in hand.
  bool first_round = true;
  bool unsettled = false;  // Whether this round may have left work for an earlier stage.

  // Options that name values name those of the top graph, as the user gave it.
  const PassOptions& OptionsFor(const Graph& graph) {
    if (&graph == &top && first_round) return options;
    if (!nameless_options) {
      nameless_options = options;
      nameless_options->scale_factors.clear();
      nameless_options->input_ranges.clear();
    }
    return *nameless_options;
  }

  // A late stage can open work for an early one, as when a fused scale turns out to feed a layer.
  // So rounds repeat until one ends where it began.
  absl::Status LowerUntilSettled(Graph& graph) {
    constexpr int kMaxRounds = 32;
    LOWBIT_RETURN_IF_ERROR(RunRound(graph));
    first_round = false;
    size_t before = unsettled ? Fingerprint(graph) : 0;
    size_t after_even = 0;
    for (int round = 2; std::exchange(unsettled, false); ++round) {
      if (round > kMaxRounds) {
        return absl::InternalError(absl::StrCat(
            "the stages do not settle in ", kMaxRounds, " rounds; the last rewrite was ",
            log.applied.back().rewrite, " at ", log.applied.back().node));
      }
      PassLog earlier = std::exchange(log, PassLog());
      LOWBIT_RETURN_IF_ERROR(RunRound(graph));
      const size_t after = Fingerprint(graph);
      const auto is_lossy = [](const PassLog::Applied& applied) {
        return applied.exactness == Exactness::kLossy;
      };
      const bool settled = after == std::exchange(before, after);
      // Lossy rewrites may undo each other and still cost accuracy, so they stay in the log.
      if (settled && absl::c_none_of(log.applied, is_lossy)) {
        log = std::move(earlier);
      } else {
        log.applied.insert(log.applied.begin(), earlier.applied.begin(), earlier.applied.end());
      }
      // Two stages that prefer different code types swap equivalent graphs. Ending on an even round
      // lets a second lowering end on the same one.
      if (settled || (round % 2 == 0 && after == std::exchange(after_even, after))) break;
    }
    return absl::OkStatus();
  }

  absl::Status InBodies(Graph& graph, absl::FunctionRef<absl::Status(Graph&)> run) {
    return EditBodies(graph, [&](NodeId node, int index, Graph& body) {
      Origin outer = std::exchange(scope, ScopeOfBody(scope, graph, node, index));
      absl::Status status = run(body);
      scope = std::move(outer);
      return status;
    });
  }

  absl::Status RunRound(Graph& graph) {
    graph.RemoveUnusedNodes();
    NameLayers(graph);
    Driver driver(graph, OptionsFor(graph), evaluator, log, /*keep_notes=*/false, scope);
    for (const Step& step : StepsOfRound()) {
      const size_t refused = log.refusals.size();
      const size_t applied = log.applied.size();
      LOWBIT_RETURN_IF_ERROR(RunStep(driver, rewrites, step));
      unsettled |= (step.reopens == Step::Reopens::kByRefusing && log.refusals.size() != refused) ||
                   (step.reopens == Step::Reopens::kByRewriting && log.applied.size() != applied);
      if (step.then_bodies)
        LOWBIT_RETURN_IF_ERROR(InBodies(graph, [&](Graph& body) { return RunRound(body); }));
    }
    return absl::OkStatus();
  }

  absl::Status RunOnce(Graph& graph, Stage stage) {
    if (absl::c_none_of(rewrites, [&](const Rewrite* r) { return r->stage == stage; })) {
      return absl::OkStatus();
    }
    graph.RemoveUnusedNodes();
    if (stage == Stage::kPrepare) NameLayers(graph);
    Driver driver(graph, OptionsFor(graph), evaluator, log, /*keep_notes=*/false, scope);
    LOWBIT_RETURN_IF_ERROR(RunStep(driver, rewrites, {stage}));
    return InBodies(graph, [&](Graph& body) { return RunOnce(body, stage); });
  }

  absl::Status RunEach(Graph& graph) {
    Driver driver(graph, OptionsFor(graph), evaluator, log, /*keep_notes=*/true, scope);
    for (const Rewrite* rewrite : rewrites) LOWBIT_RETURN_IF_ERROR(driver.Run({rewrite}));
    return InBodies(graph, [&](Graph& body) { return RunEach(body); });
  }
};

absl::Status CheckKeptLayers(const Report& report, const PassOptions& options) {
  for (const std::string& glob : options.keep_float) {
    const auto matches = [&](const LayerReport& layer) { return MatchesGlob(glob, layer.name); };
    if (absl::c_none_of(report.layers, matches)) {
      return Invalid("no layer to keep in float matches \"", glob,
                     "\"; `lowbit explain` lists their names");
    }
  }
  return absl::OkStatus();
}

}  // namespace

Pipeline::Pipeline(Registry registry, int threads, ProgressCallback progress)
    : registry_(std::move(registry)),
      evaluator_(registry_.kernels, threads, nullptr, std::move(progress)) {}

absl::StatusOr<Report> Pipeline::Lower(Graph& graph, const PassOptions& options) const {
  Job job{.top = graph, .options = options, .evaluator = evaluator_};
  LOWBIT_ASSIGN_OR_RETURN(job.rewrites, EnabledRewrites(registry_, options));
  LOWBIT_RETURN_IF_ERROR(job.RunOnce(graph, Stage::kPrepare));
  LOWBIT_RETURN_IF_ERROR(job.LowerUntilSettled(graph));
  LOWBIT_RETURN_IF_ERROR(job.RunOnce(graph, Stage::kFinish));
  Report report = MakeReport(graph, options.target, std::move(job.log));
  LOWBIT_RETURN_IF_ERROR(CheckKeptLayers(report, options));
  return report;
}

absl::StatusOr<PassLog> Pipeline::Fold(Graph& graph, const PassOptions& options) const {
  Job job{.top = graph, .options = options, .evaluator = evaluator_};
  LOWBIT_ASSIGN_OR_RETURN(job.rewrites, EnabledRewrites(registry_, options));
  LOWBIT_RETURN_IF_ERROR(job.RunOnce(graph, Stage::kFold));
  return std::move(job.log);
}

absl::StatusOr<PassLog> Pipeline::RunRewrites(Graph& graph, const std::vector<std::string>& names,
                                              const PassOptions& options) const {
  Job job{.top = graph, .options = options, .evaluator = evaluator_};
  LOWBIT_ASSIGN_OR_RETURN(job.rewrites, FindAll(registry_, names));
  LOWBIT_RETURN_IF_ERROR(job.RunEach(graph));
  return std::move(job.log);
}

}  // namespace lowbit
