// Inputs that hold many samples each.
#pragma once

#include <vector>

#include "lowbit/kernels/evaluator.h"

namespace lowbit {

// A tensor that does not fit its input is a stack if its samples do: along a new leading axis, or
// along a batch axis of fixed extent. An input with one sample serves every run.
class Stacks {
 public:
  // Errors name the input. Element types are not checked.
  static absl::StatusOr<Stacks> Of(const Graph& graph, const NamedTensors& given);

  int64_t runs() const { return runs_; }
  // Whether an input has a new leading axis, even of extent 1.
  bool adds_axis() const { return adds_axis_; }

  // In the order of the parameters; null where none was given. Copies nothing.
  absl::StatusOr<Tensors> Inputs(int64_t run) const;

 private:
  struct Stack {
    Tensor whole;
    Ints extents;  // Of one sample.
  };

  std::vector<Stack> stacks_;
  int64_t runs_ = 1;
  bool adds_axis_ = false;
};

}  // namespace lowbit
