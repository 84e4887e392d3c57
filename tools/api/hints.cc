#include "lowbit/tools/api/hints.h"

#include "absl/algorithm/container.h"
#include "absl/container/flat_hash_set.h"
#include "lowbit/ir/ops/boundary.h"
#include "lowbit/passes/quantization/layer.h"

namespace lowbit {
namespace {

struct Trial {
  PassOptions options;
  std::string hint;
};

// Nothing if the rewrite was on, or runs only after layers are lowered.
std::optional<Trial> TrialOf(const Rewrite& rewrite, const PassOptions& options) {
  if (rewrite.stage > Stage::kLower) return std::nullopt;
  Trial trial = {options};
  if (std::erase(trial.options.skip, rewrite.name) > 0) {
    trial.hint = absl::StrCat("take ", rewrite.name, " out of --skip, which lowers it");
    return trial;
  }
  const auto in = [&](const std::vector<std::string>& names) {
    return absl::c_linear_search(names, rewrite.name);
  };
  const bool lossy = rewrite.exactness == Exactness::kLossy;
  const bool on_unless_skipped = in(options.target.allow) || (!lossy && !rewrite.optional);
  if (in(options.allow) || (on_unless_skipped && !in(options.target.skip))) return std::nullopt;
  trial.options.allow.push_back(rewrite.name);
  trial.hint = absl::StrCat("--allow ", rewrite.name, " lowers it",
                            lossy ? ", but changes the function" : "");
  return trial;
}

}  // namespace

bool AreHintsCheap(const Graph& graph) {
  constexpr int kMostNodes = 500;
  constexpr int64_t kMostBytes = int64_t{4} << 20;
  if (graph.node_count() > kMostNodes) return false;
  int64_t bytes = 0;
  for (const NodeId node : graph.Order()) {
    if (!graph.op(node).bodies().empty()) return false;
    if (const auto* constant = graph.Match<Constant>(node)) bytes += constant->value.byte_size();
  }
  return bytes <= kMostBytes;
}

absl::Status AddRewriteHints(const Graph& original, const PassOptions& options,
                             const Pipeline& pipeline, Report& report) {
  std::vector<LayerReport*> open;
  for (LayerReport& layer : report.layers) {
    const bool chosen = layer.why.code == "kept-float" || layer.why.code == "float-is-quicker";
    if (!layer.integer && !chosen) open.push_back(&layer);
  }
  // Those that keep the function are offered first.
  std::vector<const Rewrite*> rewrites;
  for (const Rewrite& rewrite : pipeline.registry().rewrites) rewrites.push_back(&rewrite);
  absl::c_stable_partition(rewrites, [](auto* it) { return it->exactness != Exactness::kLossy; });

  for (const Rewrite* rewrite : rewrites) {
    const std::optional<Trial> trial = open.empty() ? std::nullopt : TrialOf(*rewrite, options);
    if (!trial) continue;
    Graph graph = original;
    const absl::StatusOr<Report> result = pipeline.Lower(graph, trial->options);
    LOWBIT_RETURN_IF_ERROR(Tell(pipeline.evaluator().progress()));
    if (!result.ok()) continue;
    absl::flat_hash_set<absl::string_view> lowered;
    for (const LayerReport& layer : result->layers) lowered.insert(layer.name);
    for (const LayerReport& layer : result->layers) {
      if (!layer.integer) lowered.erase(layer.name);
    }
    std::erase_if(open, [&](LayerReport* layer) {
      if (!lowered.contains(layer->name)) return false;
      layer->why.hint = trial->hint;
      return true;
    });
  }
  report.hints_name_rewrites = true;
  return absl::OkStatus();
}

}  // namespace lowbit
