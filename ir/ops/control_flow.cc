#include "lowbit/ir/ops/control_flow.h"

#include "lowbit/ir/graph.h"
#include "lowbit/ir/op_registry.h"
#include "lowbit/ir/ops/inference.h"

namespace lowbit {
namespace {

const TensorType& ParameterType(const Body& body, int64_t index) {
  return body.graph->type(body.graph->output(body.graph->parameters()[index]));
}

const TensorType& ResultType(const Body& body, int64_t index) {
  return body.graph->type(body.graph->input(body.graph->results()[index], 0));
}

int ResultCount(const Body& body) { return static_cast<int>(body.graph->results().size()); }

// The number of parameters that the op itself feeds.
absl::StatusOr<int> OwnParameters(const Body& body) {
  if (body.graph == nullptr) return Invalid("a body is missing");
  const int64_t count = std::ssize(body.graph->parameters()) - std::ssize(body.captures);
  if (count < 0) return Invalid("a body has fewer parameters than captures");
  return static_cast<int>(count);
}

absl::Status CheckArgument(const Body& body, int64_t parameter, const TensorType& argument) {
  if (Merge(ParameterType(body, parameter), argument).ok()) return absl::OkStatus();
  return Invalid("parameter ", parameter, " of a body is ",
                 ToString(ParameterType(body, parameter)), ", but gets ", ToString(argument));
}

// What holds for a value that may be either.
absl::StatusOr<TensorType> Either(const TensorType& a, const TensorType& b) {
  LOWBIT_ASSIGN_OR_RETURN(TensorType type, Merge(TensorType{a.element}, TensorType{b.element}));
  if (!a.shape.ranked() || !b.shape.ranked() || a.rank() != b.rank()) return type;
  type.shape = a.shape;
  for (int axis = 0; axis < a.rank(); ++axis) {
    if (a.shape[axis] != b.shape[axis]) type.shape[axis] = Dim();
  }
  return type;
}

// The final types of `count` values that start as operands and parameters from `first_port` on,
// and that the body gives as results from `first_result` on.
absl::StatusOr<ResultTypes> CarriedTypes(const Body& body, const Operands& in, int count,
                                         int first_port, int first_result) {
  if (count < 0 || ResultCount(body) < first_result + count) {
    return Invalid("the body has too few parameters or results");
  }
  ResultTypes types;
  for (int i = 0; i < count; ++i) {
    const int port = first_port + i;
    if (!in.has(port)) return Invalid("operand ", port, " is missing");
    LOWBIT_RETURN_IF_ERROR(CheckArgument(body, port, in.type(port)));
    LOWBIT_ASSIGN_OR_RETURN(TensorType type,
                            Either(in.type(port), ResultType(body, first_result + i)));
    types.push_back(std::move(type));
  }
  return types;
}

absl::StatusOr<TensorType> Stacked(const TensorType& type, int64_t axis, const Dim& extent) {
  if (!type.shape.ranked()) return type;
  LOWBIT_ASSIGN_OR_RETURN(const int position, NormalizeAxis(axis, type.rank() + 1));
  return TensorType{type.element, ShapeAfter(Regroup{position, 0, {extent}}, type.shape)};
}

int64_t EntryOrZero(const Ints& list, int64_t index) { return list.empty() ? 0 : list[index]; }

absl::StatusOr<Dim> ScanLength(const Scan& op, const Operands& in, int first_port) {
  Dim length;
  for (int i = 0; i < op.scanned_count; ++i) {
    const int port = first_port + i;
    if (!in.has(port)) return Invalid("operand ", port, " is missing");
    TensorType slice = in.type(port);
    if (slice.shape.ranked()) {
      LOWBIT_ASSIGN_OR_RETURN(const int axis,
                              NormalizeAxis(EntryOrZero(op.input_axes, i), slice.rank()));
      LOWBIT_ASSIGN_OR_RETURN(length, Merge(length, slice.shape[axis]));
      slice.shape = ShapeAfter(Regroup{axis, 1}, slice.shape);
    }
    LOWBIT_RETURN_IF_ERROR(CheckArgument(op.body, port, slice));
  }
  return length;
}

absl::Status ExpectCondition(const Operands& in, int port) {
  LOWBIT_RETURN_IF_ERROR(ExpectElements(in, port, kBools));
  return ExpectScalar(in, port);
}

}  // namespace

absl::Status CheckCaptures(const Body& body, const Operands& in, int first_port) {
  LOWBIT_ASSIGN_OR_RETURN(int parameter, OwnParameters(body));
  for (const int64_t port : body.captures) {
    if (port < first_port || port >= in.size() || !in.has(static_cast<int>(port))) {
      return Invalid("a body cannot capture operand ", port);
    }
    LOWBIT_RETURN_IF_ERROR(CheckArgument(body, parameter++, in.type(static_cast<int>(port))));
  }
  return absl::OkStatus();
}

FieldList If::Fields() { return {{"then", &then_body}, {"else", &else_body}}; }

absl::StatusOr<ResultTypes> If::Infer(const Operands& in) const {
  LOWBIT_RETURN_IF_ERROR(in.Expect(1, in.size()));
  LOWBIT_RETURN_IF_ERROR(ExpectCondition(in, 0));
  for (const Body* body : {&then_body, &else_body}) {
    LOWBIT_RETURN_IF_ERROR(CheckCaptures(*body, in, 1));
    if (OwnParameters(*body).value_or(0) != 0) return Invalid("a branch may only capture values");
  }
  if (ResultCount(then_body) != ResultCount(else_body)) {
    return Invalid("the branches have ", ResultCount(then_body), " and ", ResultCount(else_body),
                   " results");
  }
  ResultTypes types(ResultCount(then_body));
  for (int i = 0; i < ResultCount(then_body); ++i) {
    LOWBIT_ASSIGN_OR_RETURN(types[i], Either(ResultType(then_body, i), ResultType(else_body, i)));
  }
  return types;
}

FieldList Loop::Fields() { return {{"body", &body}}; }

absl::StatusOr<ResultTypes> Loop::Infer(const Operands& in) const {
  LOWBIT_RETURN_IF_ERROR(ExpectElements(in, 0, kIntegers));
  LOWBIT_RETURN_IF_ERROR(ExpectScalar(in, 0));
  LOWBIT_RETURN_IF_ERROR(ExpectCondition(in, 1));
  LOWBIT_ASSIGN_OR_RETURN(const int own, OwnParameters(body));
  LOWBIT_RETURN_IF_ERROR(CheckCaptures(body, in, own));
  LOWBIT_ASSIGN_OR_RETURN(ResultTypes types, CarriedTypes(body, in, own - 2, 2, 1));
  Operands next;
  next.push_back({.type = &ResultType(body, 0)});
  LOWBIT_RETURN_IF_ERROR(Within("the body's condition", ExpectCondition(next, 0)));
  for (int i = own - 1; i < ResultCount(body); ++i) {
    LOWBIT_ASSIGN_OR_RETURN(TensorType type, Stacked(ResultType(body, i), 0, Dim()));
    types.push_back(std::move(type));
  }
  return types;
}

FieldList Scan::Fields() {
  return {{"scanned_count", &scanned_count},     {"input_axes", &input_axes},
          {"input_reversed", &input_reversed},   {"output_axes", &output_axes},
          {"output_reversed", &output_reversed}, {"body", &body}};
}

absl::StatusOr<ResultTypes> Scan::Infer(const Operands& in) const {
  LOWBIT_ASSIGN_OR_RETURN(const int own, OwnParameters(body));
  LOWBIT_RETURN_IF_ERROR(CheckCaptures(body, in, own));
  if (scanned_count < 1 || scanned_count > own) {
    return Invalid("scans ", scanned_count, " inputs; expected 1 to ", own);
  }
  const int carried = own - static_cast<int>(scanned_count);
  LOWBIT_ASSIGN_OR_RETURN(ResultTypes types, CarriedTypes(body, in, carried, 0, 0));
  const int stacked = ResultCount(body) - carried;
  LOWBIT_RETURN_IF_ERROR(CheckPerAxis("input_axes", input_axes, own - carried, -kMaxRank));
  LOWBIT_RETURN_IF_ERROR(CheckPerAxis("input_reversed", input_reversed, own - carried, 0));
  LOWBIT_RETURN_IF_ERROR(CheckPerAxis("output_axes", output_axes, stacked, -kMaxRank));
  LOWBIT_RETURN_IF_ERROR(CheckPerAxis("output_reversed", output_reversed, stacked, 0));
  LOWBIT_ASSIGN_OR_RETURN(const Dim length, ScanLength(*this, in, carried));
  for (int i = 0; i < stacked; ++i) {
    LOWBIT_ASSIGN_OR_RETURN(TensorType type, Stacked(ResultType(body, carried + i),
                                                     EntryOrZero(output_axes, i), length));
    types.push_back(std::move(type));
  }
  return types;
}

void AddControlFlowOps(OpRegistry& registry) { registry.AddAll({If{}, Loop{}, Scan{}}); }

}  // namespace lowbit
