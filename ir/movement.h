// How an op that only copies elements rearranges them. Every such op is a short list of four
// kinds of step, so kernels and rewrites handle the steps once and never the ops one by one.
#pragma once

#include <cstdint>
#include <optional>
#include <variant>
#include <vector>

#include "lowbit/ir/shape.h"

namespace lowbit {

// Replaces axes [first, first + count) by `dims`, keeping the row-major order of elements.
struct Regroup {
  int first = 0;
  int count = 0;
  Dims dims;
};

// Result axis i is input axis order[i], or a new axis of extent 1. Axes left out have extent 1.
struct Permute {
  static constexpr int64_t kNewAxis = -1;

  Ints order;
};

// Picks positions along one axis.
struct Pick {
  // Positions start, start + step, ..., `count` of them. Or `count` times the fill value.
  struct Run {
    static constexpr int64_t kFill = -1;

    int64_t start = 0;
    int64_t step = 1;
    int64_t count = 0;
  };

  int axis = 0;
  Dim extent;                            // Of the result.
  std::optional<std::vector<Run>> runs;  // Absent if they are known only at run time.
  bool fills = false;                    // Whether any position may get the fill value.
};

// Appends all other operands along one axis. Only a first step can be one.
struct Append {
  int axis = 0;
  Dim extent;  // Of the result.
};

using MovementStep = std::variant<Regroup, Permute, Pick, Append>;

// Turns operand 0 into one result. Axes that a Pick would leave as they are get no step.
struct Movement {
  std::vector<MovementStep> steps;
  std::optional<int> fill_operand;  // The scalar operand that holds the fill value; else it is 0.

  bool Fills() const;  // Whether it may insert the fill value.
};

// The shape that `step` makes of a ranked shape.
Shape ShapeAfter(const MovementStep& step, const Shape& shape);

}  // namespace lowbit
