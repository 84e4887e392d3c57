// Recurrent layers.
#pragma once

#include "lowbit/ir/op.h"

namespace lowbit {

// (x, w, r, [bias], [lengths], [h], [c]) -> (y, last h), and last c for an LSTM. Named "lstm" or
// "gru". Layouts and gate order are ONNX's, time first, with the default activations.
struct Recurrent {
  static constexpr Traits kTraits = {.data = PortMask::All()};

  enum class Cell : uint8_t { kLstm, kGru };
  enum class Direction : uint8_t { kForward, kReverse, kBidirectional };

  Cell cell = Cell::kLstm;
  int64_t hidden_size = 0;
  Direction direction = Direction::kForward;
  bool linear_before_reset = false;  // Only for a GRU.

  absl::string_view name() const { return cell == Cell::kLstm ? "lstm" : "gru"; }
  FieldList Fields();
  absl::StatusOr<ResultTypes> Infer(const Operands& in) const;
  std::optional<Interval> Bound(const RangeQuery& in) const;
};

}  // namespace lowbit
