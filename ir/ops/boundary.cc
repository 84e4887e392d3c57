#include "lowbit/ir/ops/boundary.h"

#include "lowbit/ir/op_registry.h"

namespace lowbit {

FieldList Parameter::Fields() { return {{"type", &type}, {"fallback", &fallback}}; }

absl::StatusOr<TensorType> Parameter::Infer(const Operands& in) const {
  LOWBIT_RETURN_IF_ERROR(in.Expect(0));
  if (fallback) LOWBIT_RETURN_IF_ERROR(Within("fallback", Merge(type, fallback.type()).status()));
  return type;
}

FieldList Result::Fields() { return {{"declared", &declared}}; }

absl::StatusOr<ResultTypes> Result::Infer(const Operands& in) const {
  LOWBIT_RETURN_IF_ERROR(in.Expect(1));
  return ResultTypes();
}

FieldList Constant::Fields() { return {{"value", &value}}; }

absl::StatusOr<TensorType> Constant::Infer(const Operands& in) const {
  LOWBIT_RETURN_IF_ERROR(in.Expect(0));
  if (!value) return Invalid("has no value");
  return value.type();
}

FieldList ReadState::Fields() { return {{"variable", &variable}, {"type", &type}}; }

absl::StatusOr<TensorType> ReadState::Infer(const Operands& in) const {
  LOWBIT_RETURN_IF_ERROR(in.Expect(1));
  if (type == TensorType()) return in.type(0);
  LOWBIT_ASSIGN_OR_RETURN(const TensorType first, Merge(type, in.type(0)));
  return TensorType{first.element, type.shape};
}

FieldList WriteState::Fields() { return {{"variable", &variable}}; }

absl::StatusOr<ResultTypes> WriteState::Infer(const Operands& in) const {
  LOWBIT_RETURN_IF_ERROR(in.Expect(1));
  return ResultTypes();
}

void AddBoundaryOps(OpRegistry& registry) {
  registry.AddAll({Parameter{}, Result{}, Constant{}, ReadState{}, WriteState{}});
}

}  // namespace lowbit
