#include "lowbit/ir/ops/recurrent.h"

#include "lowbit/ir/ops/inference.h"

namespace lowbit {
namespace {

enum Port : uint8_t { kX, kW, kR, kGateBias, kLengths, kH, kC };

}  // namespace

FieldList Recurrent::Fields() {
  static constexpr absl::string_view kDirections[] = {"forward", "reverse", "bidirectional"};
  return {{"hidden_size", &hidden_size},
          {"direction", EnumField(&direction, kDirections)},
          {"linear_before_reset", &linear_before_reset}};
}

absl::StatusOr<ResultTypes> Recurrent::Infer(const Operands& in) const {
  const bool lstm = cell == Cell::kLstm;
  LOWBIT_RETURN_IF_ERROR(in.Expect(3, lstm ? 4 : 3));
  LOWBIT_RETURN_IF_ERROR(ExpectElements(in, kX, kFloats));
  LOWBIT_RETURN_IF_ERROR(ExpectElements(in, kLengths, kIntegers));
  LOWBIT_RETURN_IF_ERROR(CheckPerAxis("hidden_size", {hidden_size}, 1, 1));
  LOWBIT_ASSIGN_OR_RETURN(const ElementType element,
                          CommonElement(in, {kX, kW, kR, kGateBias, kH, kC}));

  const int64_t directions = direction == Direction::kBidirectional ? 2 : 1;
  const int64_t gates = (lstm ? 4 : 3) * hidden_size;
  Shape x = Shape::OfRank(3);
  LOWBIT_RETURN_IF_ERROR(MergeShape(in, kX, x));
  Shape state = {directions, x[1], hidden_size};
  LOWBIT_RETURN_IF_ERROR(MergeShape(in, kH, state));
  LOWBIT_RETURN_IF_ERROR(MergeShape(in, kC, state));
  std::pair<Port, Shape> others[] = {{kW, {directions, gates, x[2]}},
                                     {kR, {directions, gates, hidden_size}},
                                     {kGateBias, {directions, 2 * gates}},
                                     {kLengths, {state[1]}}};
  for (auto& [port, shape] : others) LOWBIT_RETURN_IF_ERROR(MergeShape(in, port, shape));

  ResultTypes types(lstm ? 3 : 2, {element, state});
  types[0].shape = {x[0], directions, state[1], hidden_size};
  return types;
}

std::optional<Interval> Recurrent::Bound(const RangeQuery& in) const {
  return in.result < 2 ? in.Inexact(Hull({-1, 1}, in[kH]), 1) : kAnyNumber;
}

}  // namespace lowbit
