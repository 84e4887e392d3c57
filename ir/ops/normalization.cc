#include "lowbit/ir/ops/normalization.h"

#include <cmath>

#include "lowbit/ir/op_registry.h"
#include "lowbit/ir/ops/decomposition.h"
#include "lowbit/ir/ops/inference.h"

namespace lowbit {
namespace {

using B = Binary::Kind;
using R = Reduce::Kind;
using U = Unary::Kind;

absl::StatusOr<TensorType> InferAlong(const Operands& in, IntSpan axes) {
  for (int port = 0; port < in.size(); ++port) {
    LOWBIT_RETURN_IF_ERROR(ExpectElements(in, port, kFloats));
  }
  if (in.shape(0).ranked()) {
    LOWBIT_RETURN_IF_ERROR(NormalizeAxes(axes, in.shape(0).rank()).status());
  }
  return in.type(0);
}

absl::StatusOr<TensorType> InferPerChannel(const Operands& in, int operands) {
  LOWBIT_RETURN_IF_ERROR(in.Expect(operands));
  LOWBIT_ASSIGN_OR_RETURN(TensorType type, InferAlong(in, {1}));
  Shape channels = {type.shape.ranked() ? type.shape[1] : Dim()};
  for (int port = 1; port < operands; ++port)
    LOWBIT_RETURN_IF_ERROR(MergeShape(in, port, channels));
  return type;
}

absl::StatusOr<Ints> AxesFrom(int64_t axis, const Shape& shape) {
  if (!shape.ranked() && (axis >= 0 || axis < -kMaxRank)) {
    return Unsupported("a normalization needs to know the rank of its input");
  }
  return AxisRange(axis, axis < 0 ? 0 : shape.rank());
}

ValueId Standardize(const Arithmetic& f, ValueId x, const Mvn& op) {
  const ValueId centered = f.Apply(B::kSubtract, x, f.Apply(R::kMean, x, op.axes));
  if (!op.normalize_variance) return centered;
  const ValueId variance = f.Apply(R::kMean, f.Apply(B::kMultiply, centered, centered), op.axes);
  const ValueId deviation = op.epsilon_outside_root
                                ? f.Apply(B::kAdd, f.Apply(U::kSqrt, variance), op.epsilon)
                                : f.Apply(U::kSqrt, f.Apply(B::kAdd, variance, op.epsilon));
  return f.Apply(B::kDivide, centered, deviation);
}

ValueId Affine(const Arithmetic& f, ValueId x, ValueId scale, ValueId bias) {
  x = f.Apply(B::kMultiply, x, f.Widen(scale));
  return f.Apply(B::kAdd, x, f.Widen(bias));
}

// The operands, with the lists among them aligned to axis 1 of the data.
absl::StatusOr<Values> PerChannel(Builder& builder, ValueSpan inputs) {
  const Shape x = builder.shape(inputs[0]);
  if (!x.ranked()) return Unsupported("a normalization needs to know the rank of its input");
  Values aligned = {inputs[0]};
  for (const ValueId list : inputs.subspan(1)) {
    aligned.push_back(AlongAxis(builder, list, x.rank() - 2));
  }
  return aligned;
}

}  // namespace

FieldList Softmax::Fields() { return {{"axis", &axis}}; }

absl::StatusOr<TensorType> Softmax::Infer(const Operands& in) const {
  LOWBIT_RETURN_IF_ERROR(in.Expect(1));
  return InferAlong(in, {axis});
}

absl::StatusOr<Values> Softmax::Decompose(Builder& builder, ValueSpan inputs) const {
  const ElementType type = builder.element(inputs[0]);
  const Arithmetic f(builder, type);
  const ValueId x = f.Widen(inputs[0]);
  const ValueId shifted = f.Apply(B::kSubtract, x, f.Apply(R::kMax, x, {axis}));
  const ValueId power = f.Apply(U::kExp, shifted);
  const ValueId sum = f.Apply(R::kSum, power, {axis});
  if (log) return f.Finish(f.Apply(B::kSubtract, shifted, f.Apply(U::kLog, sum)), type);
  return f.Finish(f.Apply(B::kDivide, power, sum), type);
}

FieldList Mvn::Fields() {
  return {{"axes", &axes},
          {"normalize_variance", &normalize_variance},
          {"epsilon", &epsilon},
          {"epsilon_outside_root", &epsilon_outside_root}};
}

absl::StatusOr<TensorType> Mvn::Infer(const Operands& in) const {
  LOWBIT_RETURN_IF_ERROR(in.Expect(1));
  return InferAlong(in, axes);
}

absl::StatusOr<Values> Mvn::Decompose(Builder& builder, ValueSpan inputs) const {
  const ElementType type = builder.element(inputs[0]);
  const Arithmetic f(builder, type);
  return f.Finish(Standardize(f, f.Widen(inputs[0]), *this), type);
}

FieldList NormalizeL2::Fields() {
  return {{"axes", &axes}, {"epsilon", &epsilon}, {"epsilon_is_floor", &epsilon_is_floor}};
}

absl::StatusOr<TensorType> NormalizeL2::Infer(const Operands& in) const {
  LOWBIT_RETURN_IF_ERROR(in.Expect(1));
  return InferAlong(in, axes);
}

absl::StatusOr<Values> NormalizeL2::Decompose(Builder& builder, ValueSpan inputs) const {
  const ElementType type = builder.element(inputs[0]);
  const Arithmetic f(builder, type);
  const ValueId x = f.Widen(inputs[0]);
  const ValueId sum = f.Apply(R::kSum, f.Apply(B::kMultiply, x, x), axes);
  const ValueId guarded = f.Apply(epsilon_is_floor ? B::kMaximum : B::kAdd, sum, epsilon);
  return f.Finish(f.Apply(B::kDivide, x, f.Apply(U::kSqrt, guarded)), type);
}

FieldList LayerNorm::Fields() { return {{"axis", &axis}, {"epsilon", &epsilon}}; }

absl::StatusOr<TensorType> LayerNorm::Infer(const Operands& in) const {
  LOWBIT_RETURN_IF_ERROR(in.Expect(2, 1));
  for (const int port : {1, 2}) LOWBIT_RETURN_IF_ERROR(ExpectFits(in, port, in.shape(0)));
  return InferAlong(in, {axis});
}

absl::StatusOr<Values> LayerNorm::Decompose(Builder& builder, ValueSpan inputs) const {
  const TensorType type = builder.type(inputs[0]);
  LOWBIT_ASSIGN_OR_RETURN(const Ints axes, AxesFrom(axis, type.shape));
  const Arithmetic f(builder, type.element);
  const Mvn mvn{.axes = axes, .epsilon = epsilon};
  const ValueId standard = Standardize(f, f.Widen(inputs[0]), mvn);
  return f.Finish(Affine(f, standard, inputs[1], Optional(inputs, 2)), type.element);
}

FieldList RmsNorm::Fields() { return {{"axis", &axis}, {"epsilon", &epsilon}}; }

absl::StatusOr<TensorType> RmsNorm::Infer(const Operands& in) const {
  LOWBIT_RETURN_IF_ERROR(in.Expect(2));
  LOWBIT_ASSIGN_OR_RETURN(const TensorType type, LayerNorm{axis}.Infer(in));
  return TensorType{in.element(1), type.shape};
}

absl::StatusOr<Values> RmsNorm::Decompose(Builder& builder, ValueSpan inputs) const {
  const TensorType type = builder.type(inputs[0]);
  LOWBIT_ASSIGN_OR_RETURN(const Ints axes, AxesFrom(axis, type.shape));
  const Arithmetic f(builder, type.element);
  const ValueId x = f.Widen(inputs[0]);
  const ValueId mean = f.Apply(R::kMean, f.Apply(B::kMultiply, x, x), axes);
  const ValueId unit = f.Apply(B::kDivide, x, f.Apply(U::kSqrt, f.Apply(B::kAdd, mean, epsilon)));
  return f.Finish(Affine(f, unit, inputs[1], kNoValue), builder.element(inputs[1]));
}

FieldList BatchNorm::Fields() { return {{"epsilon", &epsilon}}; }

absl::StatusOr<TensorType> BatchNorm::Infer(const Operands& in) const {
  return InferPerChannel(in, 5);
}

absl::StatusOr<Values> BatchNorm::Decompose(Builder& builder, ValueSpan inputs) const {
  LOWBIT_ASSIGN_OR_RETURN(const Values in, PerChannel(builder, inputs));
  const ElementType type = builder.element(in[0]);
  const Arithmetic f(builder, type);
  const ValueId deviation = f.Apply(U::kSqrt, f.Apply(B::kAdd, f.Widen(in[4]), epsilon));
  const ValueId scale = f.Apply(B::kDivide, f.Widen(in[1]), deviation);
  const ValueId x = f.Widen(in[0]);
  return f.Finish(Affine(f, f.Apply(B::kSubtract, x, f.Widen(in[3])), scale, in[2]), type);
}

FieldList InstanceNorm::Fields() { return {{"epsilon", &epsilon}}; }

absl::StatusOr<TensorType> InstanceNorm::Infer(const Operands& in) const {
  return InferPerChannel(in, 3);
}

absl::StatusOr<Values> InstanceNorm::Decompose(Builder& builder, ValueSpan inputs) const {
  LOWBIT_ASSIGN_OR_RETURN(const Values in, PerChannel(builder, inputs));
  const TensorType type = builder.type(in[0]);
  const Arithmetic f(builder, type.element);
  const Mvn mvn{.axes = AxisRange(2, type.rank()), .epsilon = epsilon};
  return f.Finish(Affine(f, Standardize(f, f.Widen(in[0]), mvn), in[1], in[2]), type.element);
}

std::optional<Interval> Softmax::Bound(const RangeQuery& in) const {
  if (log) return std::nullopt;
  return in.Inexact({0, 1}, 4);
}

// No element is further from the mean than sqrt(count) standard deviations.
std::optional<Interval> Mvn::Bound(const RangeQuery& in) const {
  const std::optional<double> count = CountOver(in.operands.shape(0), axes);
  const bool guarded = !epsilon_outside_root && epsilon >= 1e-12 && IsFloat(in.type) &&
                       RoundTo(in.type, epsilon) > 0;
  if (!count || !normalize_variance || !guarded) return std::nullopt;
  return in.Inexact(Interval{-1, 1} * Interval{0, std::sqrt(*count)}, 8);
}

void AddNormalizationOps(OpRegistry& registry) {
  registry.AddAll({Softmax{}, Softmax{.log = true}, Mvn{}, NormalizeL2{}, LayerNorm{}, RmsNorm{},
                   BatchNorm{}, InstanceNorm{}});
}

}  // namespace lowbit
