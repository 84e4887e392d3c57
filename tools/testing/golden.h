// Golden tests of rewrites: text files of cases, each with a graph before and after.
//
//   === name_of_the_case
//   run: move-relu, move-clamp     Rewrites in order; or `lower`, or `fold`.
//   --- before
//   graph(...) { ... }
//   --- after                      Or `--- unchanged`, without a graph.
//   graph(...) { ... }
//   declined %node: code           One line for each refusal,
//   note rewrite %node: text       and for each finding of an analysis.
//
// These lines may follow `run`, and so may comments, which start with //:
//
//   target: NAME or {json}         generic by default.
//   allow, skip, keep-float, expand, strip-levels       As in PassOptions.
//   scale-factor NAME: 8           As in PassOptions.
//   input-range NAME: -1 1         As in PassOptions.
//   numerics: exact, close, lossy  By default, the class of the rewrites that fired. `none` is for
//                                  graphs that cannot run.
//   bound: 0.5                     By how much a lossy case may move each output. By default, the
//                                  logged bounds. A rewrite that logs none needs one here.
//   input NAME: 1 2 3              Other inputs are seeded.
//   expect NAME: 2 4 6             An output of both graphs, or of the first if the case is lossy.
#pragma once

#include <string>
#include <vector>

#include "lowbit/passes/pipeline.h"

namespace lowbit {

struct GoldenCase {
  std::string name;
  std::string path;
  int line = 0;
  std::vector<std::string> settings;  // The lines between the name and the graph.
  std::string before;
  int before_line = 0;
  std::string expected;   // From `--- after` or `--- unchanged` on. Empty if there is neither.
  int expected_line = 0;  // Where that is, or belongs.
};

absl::StatusOr<std::vector<GoldenCase>> ReadGoldenFile(const std::string& path);

// Only runs the rewrites of a case.
absl::StatusOr<PassLog> RunGolden(const GoldenCase& test, const Pipeline& pipeline);

// Runs a case, checks the resulting graph, evaluates both graphs, and compares the text. To
// `regenerate` is to write the text to the file instead, if the rest has passed.
absl::Status CheckGolden(const GoldenCase& test, const Pipeline& pipeline, bool regenerate = false);

}  // namespace lowbit
