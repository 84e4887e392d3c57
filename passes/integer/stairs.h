// A quantizer as a step function of one number, and the MultiThreshold that computes it.
#pragma once

#include <vector>

#include "absl/functional/function_ref.h"
#include "lowbit/passes/rules/rule.h"

namespace lowbit {

// Maps each whole number in [low, high] to a code, in each row. A number may stand for an f32.
struct Stairs {
  struct Step {
    int64_t at;    // The first number with the new code.
    int64_t code;  // Differs from the one before.
  };

  Ints extents;  // Of the rows.
  int64_t low = 0;
  int64_t high = 0;
  std::vector<std::vector<Step>> rows;  // Each in ascending order, from a step at `low`.
};

// Gives the codes for a list of numbers, of which element i is for row i % rows.
using CodesOfNumbers = absl::FunctionRef<absl::StatusOr<Ints>(IntSpan)>;

// Fills in the rows: by bisection if they are known to be monotone, else by trying every number.
// With `turns`, each row is monotone below its turn, and again from there on.
absl::StatusOr<OrDeclined<Stairs>> FindStairs(Stairs stairs, bool monotone, CodesOfNumbers codes,
                                              IntSpan turns = {});

// The numbers from -kInfiniteRank to kInfiniteRank stand for all f32 but NaN, in their order.
inline constexpr int64_t kInfiniteRank = 0x7f800000;
double FloatOfRank(int64_t rank);

// Adds the codes of `x`, in place of those of `node`. If `x` is an f32, the numbers are its ranks.
OrDeclined<ValueId> AddThresholds(Patch& patch, NodeId node, ValueId x, const Stairs& stairs);

}  // namespace lowbit
