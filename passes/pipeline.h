// Runs rewrites on a graph. After an error the graph is still valid, but partly rewritten.
#pragma once

#include <string>
#include <vector>

#include "lowbit/kernels/evaluator.h"
#include "lowbit/passes/registry.h"
#include "lowbit/passes/report.h"
#include "lowbit/passes/rules/log.h"

namespace lowbit {

// Holds the registry and the threads. Several threads may use one, each on its own graph.
class Pipeline {
 public:
  // 0 threads means one per core. `progress` hears of all the work, and can cancel it.
  explicit Pipeline(Registry registry = Registry::Standard(), int threads = 0,
                    ProgressCallback progress = {});

  const Registry& registry() const { return registry_; }
  const Evaluator& evaluator() const { return evaluator_; }

  // Makes every layer integer that the target can take. A second run changes nothing.
  absl::StatusOr<Report> Lower(Graph& graph, const PassOptions& options) const;

  // Folds constants.
  absl::StatusOr<PassLog> Fold(Graph& graph, const PassOptions& options) const;

  // Runs just these rewrites, lossy or not, in order, each until it changes nothing.
  absl::StatusOr<PassLog> RunRewrites(Graph& graph, const std::vector<std::string>& names,
                                      const PassOptions& options) const;

 private:
  Registry registry_;
  Evaluator evaluator_;
};

}  // namespace lowbit
