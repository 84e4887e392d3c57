// Runs two graphs on one sample, and decides which of their differences are faults.
#pragma once

#include "lowbit/passes/analysis/verify.h"
#include "lowbit/passes/verify/pairing.h"

namespace lowbit {

// One tensor of one sample, judged.
struct Finding {
  TensorCheck::Kind kind;
  Checkpoint reference;
  Checkpoint candidate;
  Comparison comparison;
  std::string mismatch;
  bool sure = false;  // Whether a failure stands even if the outputs turn out the same.

  bool failed() const { return comparison.failures > 0 || !mismatch.empty(); }
};

// One of the two graphs, with what it runs on.
struct Side {
  const Graph* graph = nullptr;
  TraceOptions options;
  Tensors inputs;
  TracedState state;
};

// Both graphs run once.
struct Attempt {
  Pairing pairing;
  TracedState reference_state;
  TracedState candidate_state;
  Trace reference;
  Trace candidate;
  std::vector<Finding> findings;  // Of the pairs in the order of the reference, then the outputs.
};

// Tries the graphs as often as it takes to tell a fault from a wrong cut, and returns the attempt
// that decides. Adds to `doubts` what later samples should know. An error is the reference's.
absl::StatusOr<Attempt> TrySample(const Side& reference, const Side& candidate, Grace grace,
                                  Doubts& doubts, const Evaluator& evaluator);

}  // namespace lowbit
