// Checks that a rewritten graph computes what the original does, by evaluating both.
#pragma once

#include "lowbit/passes/pipeline.h"
#include "lowbit/passes/rules/log.h"
#include "lowbit/tools/testing/samples.h"

namespace lowbit {

struct EquivalenceOptions {
  // kExact: the same values.
  // kReal: they differ only as much as noise of the size of float rounding, put into every step of
  //   the original, can move them. So a code may flip at a tie, with all that follows from it.
  // kLossy: the same, plus `bounds`. Without those, only types and shapes are compared.
  Exactness numerics = Exactness::kReal;
  std::optional<std::vector<double>> bounds;  // For each output.
  NamedNumbers inputs;                        // The others are seeded.
  NamedNumbers expected;                      // What the original gives in its first run.
  // Whether to ignore samples on which the original overflows or meets a NaN.
  bool only_finite = false;
  int samples = 4;
  uint64_t seed = 1;
};

// The weakest class among the rewrites that were applied.
Exactness NumericsOf(const PassLog& log);

// The logged error bounds of each output, if every lossy rewrite has one and replaced an output.
std::optional<std::vector<double>> OutputBounds(const Graph& original, const PassLog& log);

// Also checks that inputs and outputs keep their names and types. Errors name the first element
// that differs.
absl::Status CheckEquivalent(const Graph& original, const Graph& rewritten,
                             const Evaluator& evaluator, const EquivalenceOptions& options);

}  // namespace lowbit
