#include "lowbit/ir/ops/narrow_sums.h"

#include <cmath>

#include "lowbit/ir/ops/decomposition.h"
#include "lowbit/ir/ops/inference.h"

namespace lowbit {
namespace {

constexpr absl::string_view kOverflows[] = {"wrap", "saturate"};

FieldList WithAccumulator(FieldList fields, Accumulator& accumulator) {
  fields.push_back({"bits", &accumulator.bits});
  fields.push_back({"overflow", EnumField(&accumulator.overflow, kOverflows)});
  return fields;
}

absl::Status CheckNarrowSum(const Operands& in, const Accumulator& accumulator, ElementType type) {
  for (int port = 0; port < in.size(); ++port) {
    LOWBIT_RETURN_IF_ERROR(ExpectElements(in, port, kIntegers));
  }
  if (type != ElementType::kI32 && type != ElementType::kI64) {
    return Invalid("its type is ", ToString(type), "; expected i32 or i64");
  }
  if (accumulator.bits < Accumulator::kMinBits || accumulator.bits > BitWidth(type)) {
    return Invalid("its accumulator has ", accumulator.bits, " bits; expected ",
                   Accumulator::kMinBits, " to ", BitWidth(type));
  }
  return absl::OkStatus();
}

// Wrapping once at the end gives what wrapping after each product does.
absl::StatusOr<Values> AddWrapped(Builder& builder, const Op& product, ValueSpan inputs,
                                  const Accumulator& accumulator) {
  if (accumulator.overflow != Accumulator::Overflow::kWrap) {
    return Unsupported("only a .lowbit file can hold sums that saturate");
  }
  const ValueId sums = builder.Add(product, inputs);
  const ElementType type = builder.element(sums);
  if (accumulator.bits == BitWidth(type)) return Finish(builder, sums);
  const Binary modulo{Binary::Kind::kModulo};
  const ValueId half = builder.Scalar(type, -accumulator.range().low);
  const ValueId rest = builder.Add(modulo, {sums, half});
  const ValueId halves = builder.Add(kDivide, {builder.Add(kSubtract, {sums, rest}), half});
  const ValueId sign = builder.Add(modulo, {halves, builder.Scalar(type, 2)});
  return Finish(builder, builder.Add(kSubtract, {rest, builder.Add(kMultiply, {sign, half})}));
}

}  // namespace

Interval Accumulator::range() const {
  const double half = std::ldexp(1.0, static_cast<int>(bits) - 1);
  return {-half, half - 1};
}

absl::string_view ToString(Accumulator::Overflow overflow) {
  return kOverflows[static_cast<int>(overflow)];
}

FieldList NarrowMatMul::Fields() { return WithAccumulator(product.Fields(), accumulator); }

absl::StatusOr<TensorType> NarrowMatMul::Infer(const Operands& in) const {
  LOWBIT_RETURN_IF_ERROR(CheckNarrowSum(in, accumulator, product.type));
  return product.Infer(in);
}

absl::StatusOr<Values> NarrowMatMul::Decompose(Builder& builder, ValueSpan inputs) const {
  return AddWrapped(builder, product, inputs, accumulator);
}

FieldList NarrowConvolution::Fields() {
  FieldList fields = product.Fields();
  fields.push_back({"transposed", &product.transposed});
  return WithAccumulator(std::move(fields), accumulator);
}

absl::StatusOr<TensorType> NarrowConvolution::Infer(const Operands& in) const {
  if (in.has(Convolution::kBiasPort)) return Invalid("it takes no bias");
  LOWBIT_RETURN_IF_ERROR(CheckNarrowSum(in, accumulator, product.type));
  return product.Infer(in);
}

absl::StatusOr<Values> NarrowConvolution::Decompose(Builder& builder, ValueSpan inputs) const {
  return AddWrapped(builder, product, inputs, accumulator);
}

const Accumulator* AccumulatorOf(const Op& op) {
  if (const auto* narrow = op.As<NarrowMatMul>()) return &narrow->accumulator;
  if (const auto* narrow = op.As<NarrowConvolution>()) return &narrow->accumulator;
  return nullptr;
}

Op WideForm(const Op& op) {
  if (const auto* narrow = op.As<NarrowMatMul>()) return narrow->product;
  if (const auto* narrow = op.As<NarrowConvolution>()) return narrow->product;
  return op;
}

}  // namespace lowbit
