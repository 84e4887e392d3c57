// The one evaluator: folding, running and verifying all compute with it.
#pragma once

#include <map>
#include <memory>
#include <string>

#include "lowbit/ir/graph.h"
#include "lowbit/ir/progress.h"
#include "lowbit/kernels/kernel_registry.h"

namespace lowbit {

struct Loops;
class ThreadPool;

using NamedTensors = std::map<std::string, Tensor>;

struct RunOptions {
  // Variables, read and updated. If null, every run is a first run.
  NamedTensors* state = nullptr;
  // Sees the results of each node, parameters and constants too, and may replace them.
  std::function<absl::Status(NodeId, Tensors&)> observe;
  // Hears, from Run, of the share of the nodes that are done.
  ProgressCallback progress;
};

// Integer and elementwise results are the same bits on every CPU and for every number of threads.
// Several threads may use one evaluator at once.
class Evaluator {
 public:
  // 0 threads means one per core. They start when first needed. Null `loops` means those of the
  // best instruction set that this processor has. `progress` hears of all the work that uses this
  // evaluator, and can cancel it between two ops.
  explicit Evaluator(KernelRegistry kernels = KernelRegistry::Standard(), int threads = 0,
                     const Loops* loops = nullptr, ProgressCallback progress = {});
  ~Evaluator();

  int threads() const;
  const Loops& loops() const { return *loops_; }
  const ProgressCallback& progress() const { return progress_; }

  // Computes one op. The results are in memory. Unimplemented if it has no kernel.
  absl::StatusOr<Tensors> Apply(const Op& op, absl::Span<const Tensor> inputs) const;

  // The same, but a large result may be a lazy tensor. A chain of those is one pass over memory
  // when it is read. They do not depend on the evaluator staying alive.
  absl::StatusOr<Tensors> Defer(const Op& op, absl::Span<const Tensor> inputs) const;

  // Tensor::Materialize on all threads.
  absl::StatusOr<Tensor> Materialize(const Tensor& tensor) const;

  // Computes a graph's results from its parameters, both in order. A null input takes the
  // parameter's fallback. Each value is freed after its last use. Errors name the node.
  absl::StatusOr<Tensors> Run(const Graph& graph, absl::Span<const Tensor> inputs,
                              const RunOptions& options = {}) const;
  // The same, by name.
  absl::StatusOr<NamedTensors> RunNamed(const Graph& graph, const NamedTensors& inputs,
                                        const RunOptions& options = {}) const;

  // Calls work(begin, end) on disjoint ranges that cover [0, count), each at least `grain` long
  // unless it is the last. Calls may nest.
  void ParallelFor(int64_t count, int64_t grain,
                   absl::FunctionRef<void(int64_t, int64_t)> work) const;

 private:
  KernelRegistry kernels_;
  const Loops* loops_;
  std::unique_ptr<ThreadPool> pool_;
  ProgressCallback progress_;
};

}  // namespace lowbit
