// LSTM and GRU. The products go through MatMul, and the gates are computed in f64.
#include "lowbit/ir/ops/recurrent.h"

#include <cmath>

#include "lowbit/ir/ops/contraction.h"
#include "lowbit/ir/ops/slicing.h"
#include "lowbit/kernels/structured_kernels.h"
#include "lowbit/kernels/work_type.h"

namespace lowbit {
namespace {

using Reals = std::vector<double>;

enum Port : uint8_t { kX, kW, kR, kBias, kLengths, kHidden, kCell };

double Sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

// One direction of a layer.
class Recurrence {
 public:
  Recurrence(const KernelCall& call, int64_t direction)
      : call_(call),
        op_(*call.op.As<Recurrent>()),
        work_(ArithmeticType(call.inputs[kX].element())),
        direction_(direction),
        steps_(call.inputs[kX].extents()[0]),
        batch_(call.inputs[kX].extents()[1]),
        size_(op_.hidden_size),
        width_(size_ * (op_.cell == Recurrent::Cell::kLstm ? 4 : 3)),
        bias_(Part(kBias, 2 * width_)),
        hidden_(Part(kHidden, batch_ * size_)),
        cell_(Part(kCell, batch_ * size_)) {}

  // Writes this direction's share of y, which is [steps, directions, batch, size].
  absl::Status Run(IntSpan lengths, int64_t directions, Reals& y) {
    LOWBIT_RETURN_IF_ERROR(Prepare());
    const bool backwards = direction_ == 1 || op_.direction == Recurrent::Direction::kReverse;
    for (int64_t count = 0; count < steps_; ++count) {
      const int64_t step = backwards ? steps_ - 1 - count : count;
      const double* input = inputs_.data() + step * batch_ * width_;
      LOWBIT_ASSIGN_OR_RETURN(const Reals gates, Gates(input));
      for (int64_t row = 0; row < batch_; ++row) {
        if (step >= lengths[row]) continue;
        Advance(row, gates.data() + row * width_);
        std::copy_n(hidden_.begin() + row * size_, size_,
                    y.begin() + ((step * directions + direction_) * batch_ + row) * size_);
      }
    }
    return absl::OkStatus();
  }

  const Reals& hidden() const { return hidden_; }
  const Reals& cell() const { return cell_; }

 private:
  // This direction's `count` elements of an operand, or zeros.
  Reals Part(Port port, int64_t count) const {
    const Tensor tensor = InputAt(call_, port);
    if (!tensor) return Reals(count);
    const Reals all = tensor.ToReals();
    return {all.begin() + direction_ * count, all.begin() + (direction_ + 1) * count};
  }

  // This direction's rows [first, last) of W or R.
  absl::StatusOr<Tensor> Rows(Port port, int64_t first, int64_t last) const {
    LOWBIT_ASSIGN_OR_RETURN(const Tensor rows,
                            ApplyOne(call_.evaluator, Slice{},
                                     {call_.inputs[port], Tensor::List({direction_, first}),
                                      Tensor::List({direction_ + 1, last})}));
    return Converted(call_.evaluator, rows.Reshaped({last - first, rows.extents()[2]}), work_);
  }

  absl::StatusOr<Reals> Product(const Tensor& x, const Tensor& rows) const {
    LOWBIT_ASSIGN_OR_RETURN(const Tensor product,
                            ApplyOne(call_.evaluator, MatMul{.transpose_b = true}, {x, rows}));
    return product.ToReals();
  }

  absl::StatusOr<Reals> StateProduct(const Reals& state, const Tensor& rows) const {
    return Product(Tensor::FromReals(work_, {batch_, size_}, state), rows);
  }

  absl::Status Prepare() {
    LOWBIT_ASSIGN_OR_RETURN(const Tensor x, Converted(call_.evaluator, call_.inputs[kX], work_));
    LOWBIT_ASSIGN_OR_RETURN(const Tensor w, Rows(kW, 0, width_));
    LOWBIT_ASSIGN_OR_RETURN(inputs_, Product(x, w));
    for (int64_t i = 0; i < std::ssize(inputs_); ++i) inputs_[i] += bias_[i % width_];
    const bool gru = op_.cell == Recurrent::Cell::kGru;
    LOWBIT_ASSIGN_OR_RETURN(gate_rows_, Rows(kR, 0, gru ? 2 * size_ : width_));
    if (gru) {
      LOWBIT_ASSIGN_OR_RETURN(candidate_rows_, Rows(kR, 2 * size_, width_));
    }
    return absl::OkStatus();
  }

  // The arguments of the activations, as [batch, gates * size].
  absl::StatusOr<Reals> Gates(const double* input) const {
    Reals gates(input, input + batch_ * width_);
    const int64_t direct = gate_rows_.extents()[0];
    LOWBIT_ASSIGN_OR_RETURN(const Reals product, StateProduct(hidden_, gate_rows_));
    for (int64_t i = 0; i < batch_ * direct; ++i) {
      gates[i / direct * width_ + i % direct] += product[i] + bias_[width_ + i % direct];
    }
    if (candidate_rows_) LOWBIT_RETURN_IF_ERROR(AddCandidate(gates));
    return gates;
  }

  // A GRU's reset gate scales the state either before or after its product.
  absl::Status AddCandidate(Reals& gates) const {
    const auto gate = [&](int64_t i, int64_t which) -> double& {
      return gates[i / size_ * width_ + which * size_ + i % size_];
    };
    Reals state = hidden_;
    for (int64_t i = 0; i < batch_ * size_ && !op_.linear_before_reset; ++i) {
      state[i] *= Sigmoid(gate(i, 1));
    }
    LOWBIT_ASSIGN_OR_RETURN(const Reals product, StateProduct(state, candidate_rows_));
    for (int64_t i = 0; i < batch_ * size_; ++i) {
      const double term = product[i] + bias_[width_ + 2 * size_ + i % size_];
      gate(i, 2) += op_.linear_before_reset ? Sigmoid(gate(i, 1)) * term : term;
    }
    return absl::OkStatus();
  }

  // The gates are input, output, forget and cell, or update, reset and candidate.
  void Advance(int64_t row, const double* gates) {
    for (int64_t i = 0; i < size_; ++i) {
      const auto gate = [&](int64_t which) { return gates[which * size_ + i]; };
      double& hidden = hidden_[row * size_ + i];
      double& cell = cell_[row * size_ + i];
      if (op_.cell == Recurrent::Cell::kLstm) {
        cell = Sigmoid(gate(2)) * cell + Sigmoid(gate(0)) * std::tanh(gate(3));
        hidden = Sigmoid(gate(1)) * std::tanh(cell);
      } else {
        const double update = Sigmoid(gate(0));
        hidden = (1 - update) * std::tanh(gate(2)) + update * hidden;
      }
    }
  }

  const KernelCall& call_;
  const Recurrent& op_;
  ElementType work_;
  int64_t direction_;
  int64_t steps_;
  int64_t batch_;
  int64_t size_;
  int64_t width_;
  Reals bias_;
  Reals hidden_;
  Reals cell_;
  Reals inputs_;  // x * W plus its bias, for all steps.
  Tensor gate_rows_;
  Tensor candidate_rows_;
};

absl::StatusOr<Tensors> RecurrentKernel(const KernelCall& call) {
  const int64_t steps = call.inputs[kX].extents()[0];
  const int64_t batch = call.inputs[kX].extents()[1];
  const int64_t directions = call.inputs[kW].extents()[0];
  const int64_t size = call.op.As<Recurrent>()->hidden_size;
  const Tensor given = InputAt(call, kLengths);
  const Ints lengths = given ? given.ToIntegers() : Ints(batch, steps);
  for (const int64_t length : lengths) {
    if (length < 0 || length > steps) {
      return Invalid("sequence length ", length, " is out of range; expected 0 to ", steps);
    }
  }
  Reals y(steps * directions * batch * size);
  Reals hidden;
  Reals cell;
  for (int64_t direction = 0; direction < directions; ++direction) {
    Recurrence recurrence(call, direction);
    LOWBIT_RETURN_IF_ERROR(recurrence.Run(lengths, directions, y));
    hidden.insert(hidden.end(), recurrence.hidden().begin(), recurrence.hidden().end());
    cell.insert(cell.end(), recurrence.cell().begin(), recurrence.cell().end());
  }
  // Runtimes end an empty sequence in zeros, and not in its first state.
  for (int64_t i = 0; given && i < std::ssize(hidden); ++i) {
    if (lengths[i / size % batch] == 0) hidden[i] = cell[i] = 0;
  }
  const ElementType type = call.results[0].element;
  Tensors results = {Tensor::FromReals(type, {steps, directions, batch, size}, y),
                     Tensor::FromReals(type, {directions, batch, size}, hidden),
                     Tensor::FromReals(type, {directions, batch, size}, cell)};
  results.resize(call.results.size());
  return results;
}

}  // namespace

void AddRecurrentKernels(KernelRegistry& kernels) { kernels.Add<Recurrent>(RecurrentKernel); }

}  // namespace lowbit
