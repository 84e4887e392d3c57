// The inputs on which two graphs are compared.
#pragma once

#include <vector>

#include "lowbit/passes/analysis/verify.h"
#include "lowbit/passes/verify/sizes.h"
#include "lowbit/passes/verify/trace.h"

namespace lowbit {

class Sampler {
 public:
  struct Sample {
    Tensors inputs;     // In the order of the parameters. Null where a fallback serves.
    bool loud = false;  // Whether it is far beyond the usual range, so as to reach the clamps.
  };

  // A given tensor that stacks several samples along its first axis is split.
  static absl::StatusOr<Sampler> For(const Graph& reference, const Graph& candidate,
                                     const VerifyOptions& options, const Evaluator& evaluator);

  // How many samples were given or asked for. More can be made.
  int count() const { return count_; }

  // Inputs that are not given are seeded. They span the quantizers that they feed, at sizes with
  // which the reference runs from `state`.
  absl::StatusOr<Sample> Make(int index, const TracedState& state);

 private:
  Sampler(const Graph& graph, const Evaluator& evaluator, uint64_t seed);

  absl::StatusOr<Tensors> Filled(Tensors inputs, const Sizes& sizes, int index, double loudness);
  // As a probe of SizeSearch. With `finite`, an output that is not counts as a failure.
  absl::StatusOr<double> Score(const absl::StatusOr<Tensors>& inputs, TracedState state,
                               bool finite) const;

  const Graph* graph_;
  const Evaluator* evaluator_;
  std::vector<Tensors> given_;
  int count_ = 0;
  double loudest_ = 0;
  std::mt19937_64 random_;
  SizeSearch search_;
  Sizes sizes_;  // Of the last sample.
};

}  // namespace lowbit
