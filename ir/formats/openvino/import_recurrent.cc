// LSTM and GRU layers. OpenVINO puts the batch first, and LSTM gates in the order f, i, c, o.
#include "absl/strings/str_replace.h"
#include "lowbit/ir/formats/openvino/layer.h"
#include "lowbit/ir/ops/expansion.h"
#include "lowbit/ir/ops/indexing.h"
#include "lowbit/ir/ops/recurrent.h"
#include "lowbit/ir/ops/reshaping.h"
#include "lowbit/ir/ops/slicing.h"

namespace lowbit::openvino {
namespace {

bool HasUsualActivations(ImportCall& layer, bool lstm) {
  const absl::string_view usual = lstm ? "sigmoid,tanh,tanh" : "sigmoid,tanh";
  return absl::StrReplaceAll(layer.Word("activations", usual), {{" ", ""}}) == usual &&
         layer.Real("clip", 0) == 0;
}

// OpenVINO holds the sum of our two biases, but for the last gate of a linear_before_reset GRU.
ValueId TwoBiases(Builder& b, const Recurrent& op, ValueId bias, int64_t directions) {
  const auto zeros = [&](int64_t gates) {
    return b.Add(Broadcast(),
                 {b.Scalar(b.element(bias), 0), b.List({directions, gates * op.hidden_size})});
  };
  if (!op.linear_before_reset) {
    return b.Add(Concat{.axis = 1}, {bias, zeros(op.cell == Recurrent::Cell::kLstm ? 4 : 3)});
  }
  const Values parts =
      b.AddMulti(VariadicSplit{.axis = 1, .count = 2}, {bias, b.List({-1, op.hidden_size})});
  return parts.size() == 2 ? b.Add(Concat{.axis = 1}, {parts[0], zeros(2), parts[1]}) : kNoValue;
}

std::optional<Recurrent> ReadRecurrent(ImportCall& layer, Recurrent::Cell cell) {
  constexpr int64_t kLargestHiddenSize = 1 << 16;
  const auto direction =
      FromWord<Recurrent::Direction>(layer.Word("direction", "forward"), kDirectionWords);
  const int64_t hidden = layer.Int("hidden_size");
  if (!direction || !HasUsualActivations(layer, cell == Recurrent::Cell::kLstm) ||
      !IsFloat(layer.element(0)) || hidden < 1 || hidden > kLargestHiddenSize) {
    return std::nullopt;
  }
  return Recurrent{cell, hidden, *direction, layer.Flag("linear_before_reset", false)};
}

// `operands` are ours in order and layout, but for the gates and the bias.
Values AddRecurrent(Builder& b, const Recurrent& op, Values operands) {
  constexpr int kBias = 3;
  if (op.cell == Recurrent::Cell::kLstm) {
    const ValueId order = b.List(BlockIndices({1, 3, 0, 2}, op.hidden_size));
    for (int port = 1; port <= kBias; ++port) {
      operands[port] = b.Add(Gather{.axis = 1}, {operands[port], order});
    }
  }
  const int64_t directions = op.direction == Recurrent::Direction::kBidirectional ? 2 : 1;
  operands[kBias] = TwoBiases(b, op, operands[kBias], directions);
  return b.AddMulti(op, operands);
}

// (x, h, [c], lengths, w, r, bias) -> (y, h, [c])
Values ImportSequence(ImportCall& layer, Recurrent::Cell cell) {
  const std::optional<Recurrent> op = ReadRecurrent(layer, cell);
  if (!op || layer.version() < 5) return {};
  Builder& b = layer.builder();
  const bool lstm = cell == Recurrent::Cell::kLstm;
  const int w = lstm ? 4 : 3;
  const auto swapped = [&](ValueId value) { return b.Add(Transpose{{1, 0, 2}}, {value}); };
  Values results =
      AddRecurrent(b, *op,
                   {swapped(layer.input(0)), layer.input(w), layer.input(w + 1), layer.input(w + 2),
                    b.ConvertTo(layer.input(w - 1), ElementType::kI32), swapped(layer.input(1)),
                    lstm ? swapped(layer.input(2)) : kNoValue});
  for (size_t i = 0; i < results.size(); ++i) {
    results[i] = i == 0 ? b.Add(Transpose{{2, 1, 0, 3}}, {results[i]}) : swapped(results[i]);
  }
  return results;
}

// (x, h, [c], w, r, bias) -> (h, [c]), as a sequence of one step.
Values ImportCell(ImportCall& layer, Recurrent::Cell cell) {
  const std::optional<Recurrent> op = ReadRecurrent(layer, cell);
  const bool lstm = cell == Recurrent::Cell::kLstm;
  const int w = lstm ? 3 : 2;
  // The first LSTMCell had peepholes, and gates in any order.
  if (!op || std::ssize(layer.inputs()) != w + 3 || (lstm && layer.version() < 4)) return {};
  Builder& b = layer.builder();
  const auto lifted = [&](int port) { return b.Add(Unsqueeze{{0}}, {layer.input(port)}); };
  Values results = AddRecurrent(b, *op,
                                {lifted(0), lifted(w), lifted(w + 1), lifted(w + 2), kNoValue,
                                 lifted(1), lstm ? lifted(2) : kNoValue});
  results.erase(results.begin());
  for (ValueId& state : results) state = b.Add(Squeeze{Ints{0}}, {state});
  return results;
}

}  // namespace

void AddRecurrentImporters(Importers& importers) {
  for (const Recurrent::Cell cell : {Recurrent::Cell::kLstm, Recurrent::Cell::kGru}) {
    const std::string name(Recurrent{cell}.name());
    importers.Add(name + "Sequence",
                  [cell](ImportCall& layer) { return ImportSequence(layer, cell); });
    importers.Add(name + "Cell", [cell](ImportCall& layer) { return ImportCell(layer, cell); });
  }
}

}  // namespace lowbit::openvino
