#include "lowbit/ir/ops/scanning.h"

#include "lowbit/ir/ops/inference.h"

namespace lowbit {
namespace {

// Checks that operand 0 holds numbers, and operand 1 one integer. Gives that as far as it is known.
absl::StatusOr<Dim> CheckNumbersAndInteger(const Operands& in) {
  LOWBIT_RETURN_IF_ERROR(in.Expect(2));
  LOWBIT_RETURN_IF_ERROR(ExpectElements(in, 0, kNumbers));
  LOWBIT_RETURN_IF_ERROR(ExpectList(in, 1));
  LOWBIT_RETURN_IF_ERROR(ExpectScalar(in, 1));
  return in.Contents(1).value_or(Dims(1)).front();
}

}  // namespace

FieldList TopK::Fields() { return {{"axis", &axis}, {"largest", &largest}}; }

absl::StatusOr<ResultTypes> TopK::Infer(const Operands& in) const {
  LOWBIT_ASSIGN_OR_RETURN(const Dim k, CheckNumbersAndInteger(in));
  Shape shape = in.shape(0);
  if (shape.ranked()) {
    LOWBIT_ASSIGN_OR_RETURN(const int index, NormalizeAxis(axis, shape.rank()));
    const Dim length = std::exchange(shape[index], k);
    if (k.known() && (k.value() < 0 || (length.known() && k.value() > length.value()))) {
      return Invalid("cannot take ", k.value(), " of ", ToString(length), " elements");
    }
  }
  return ResultTypes{{in.element(0), shape}, {ElementType::kI64, shape}};
}

absl::StatusOr<TensorType> NonZero::Infer(const Operands& in) const {
  LOWBIT_RETURN_IF_ERROR(in.Expect(1));
  if (in.element(0) != ElementType::kBool) LOWBIT_RETURN_IF_ERROR(ExpectElements(in, 0, kNumbers));
  const Shape& x = in.shape(0);
  return TensorType{ElementType::kI64, {x.ranked() ? Dim(x.rank()) : Dim(), Dim()}};
}

FieldList CumulativeSum::Fields() { return {{"exclusive", &exclusive}, {"reverse", &reverse}}; }

absl::StatusOr<TensorType> CumulativeSum::Infer(const Operands& in) const {
  LOWBIT_ASSIGN_OR_RETURN(const Dim axis, CheckNumbersAndInteger(in));
  if (axis.known() && in.shape(0).ranked()) {
    LOWBIT_RETURN_IF_ERROR(NormalizeAxis(axis.value(), in.shape(0).rank()).status());
  }
  return in.type(0);
}

}  // namespace lowbit
