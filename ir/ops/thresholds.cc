#include "lowbit/ir/ops/thresholds.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "lowbit/ir/ops/decomposition.h"
#include "lowbit/ir/ops/indexing.h"
#include "lowbit/ir/ops/inference.h"
#include "lowbit/ir/ops/reshaping.h"

namespace lowbit {
namespace {

constexpr Binary kReaches{Binary::Kind::kGreaterEqual};

ValueId CountByComparing(Builder& builder, ValueId x, ValueId thresholds) {
  const ValueId reached = builder.Add(kReaches, {builder.Add(Unsqueeze{{-1}}, {x}), thresholds});
  return builder.Add(Reduce{.axes = Ints{-1}}, {builder.ConvertTo(reached, ElementType::kI32)});
}

// Each row is filled up to 2^n - 1 entries with its last one, so the count may come out too high.
ValueId CountBySearching(Builder& builder, ValueId x, const Tensor& sorted) {
  const int64_t count = sorted.extents().back();
  const auto width = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(count) + 1)) - 1;
  const int64_t rows = sorted.size() / count;
  const ElementType type = builder.element(x);
  Ints positions(rows * width);
  for (int64_t i = 0; i < rows * width; ++i) {
    positions[i] = i / width * count + std::min(i % width, count - 1);
  }
  const auto picked = [&](auto values) {
    decltype(values) result;
    for (const int64_t position : positions) result.push_back(values[position]);
    return result;
  };
  const ValueId table = builder.Constant(
      IsFloat(type) ? Tensor::FromReals(type, {rows * width}, picked(sorted.ToReals()))
                    : Tensor::FromIntegers(type, {rows * width}, picked(sorted.ToIntegers())));
  const auto in_each_row = [&](int64_t position) {
    Ints starts(rows);
    for (int64_t row = 0; row < rows; ++row) starts[row] = row * width + position;
    const IntSpan extents = IntSpan(sorted.extents()).first(sorted.rank() - 1);
    return builder.Constant(Tensor::FromIntegers(ElementType::kI32, extents, starts));
  };
  const auto number = [&](int64_t value) {
    return builder.Scalar(ElementType::kI32, static_cast<double>(value));
  };
  ValueId probe = in_each_row(width / 2);
  for (int64_t half = (width + 1) / 2; half > 0; half /= 2) {
    const ValueId reached = builder.Add(kReaches, {x, builder.Add(Gather{}, {table, probe})});
    const ValueId move =
        builder.Add(Where{}, {reached, number((half + 1) / 2), number(-(half / 2))});
    probe = builder.Add(kAdd, {probe, move});
  }
  return rows == 1 ? probe : builder.Add(kSubtract, {probe, in_each_row(0)});
}

}  // namespace

Tensor SortThresholds(const Tensor& thresholds) {
  const int64_t count = thresholds.extents().back();
  const auto sorted = [&](auto values) {
    for (auto row = values.begin(); row != values.end(); row += count) {
      const auto end = std::partition(row, row + count, [](auto t) { return !std::isnan(t); });
      if (!std::is_sorted(row, end)) std::sort(row, end);
    }
    return values;
  };
  const ElementType type = thresholds.element();
  return IsFloat(type)
             ? Tensor::FromReals(type, thresholds.extents(), sorted(thresholds.ToReals()))
             : Tensor::FromIntegers(type, thresholds.extents(), sorted(thresholds.ToIntegers()));
}

Interval MultiThreshold::codes(const Shape& thresholds) const {
  const auto count = static_cast<double>(thresholds[thresholds.rank() - 1].value());
  return {static_cast<double>(low), static_cast<double>(low) + static_cast<double>(step) * count};
}

FieldList MultiThreshold::Fields() { return {{"type", &type}, {"low", &low}, {"step", &step}}; }

absl::StatusOr<TensorType> MultiThreshold::Infer(const Operands& in) const {
  LOWBIT_RETURN_IF_ERROR(in.Expect(2));
  for (const int port : {0, 1}) {
    LOWBIT_RETURN_IF_ERROR(ExpectElements(in, port, kNumbers));
    if (in.element(port) == ElementType::kU64) return Invalid("it does not compare u64");
  }
  if (IsFloat(in.element(0)) || IsFloat(in.element(1))) {
    LOWBIT_RETURN_IF_ERROR(CommonElement(in, {0, 1}).status());
  }
  const Shape& shape = in.shape(1);
  if (shape.rank() == 0 || !shape[shape.rank() - 1].known() || shape[shape.rank() - 1] == Dim(0)) {
    return Invalid("its thresholds are ", ToString(shape),
                   "; expected a last axis of known length, at least 1");
  }
  const TensorType rows = {in.element(1), Shape(Subrange(shape, 0, shape.rank() - 1))};
  Operands alone;
  alone.push_back({&rows});
  LOWBIT_RETURN_IF_ERROR(Within("thresholds", ExpectFits(alone, 0, in.shape(0))));
  LOWBIT_RETURN_IF_ERROR(ExpectType(type, kIntegers));
  const Interval range = codes(shape);
  const Interval room = RangeOf(ElementType::kI32);
  if (step < 1 || !RangeOf(type).Contains(range) || !room.Contains(range) ||
      !room.Contains(range.high - range.low)) {
    return Invalid("cannot give ", ToString(type), " codes from ", range.low, " to ", range.high,
                   " in steps of ", step);
  }
  return TensorType{type, in.shape(0)};
}

absl::StatusOr<Values> MultiThreshold::Decompose(Builder& builder, ValueSpan inputs) const {
  const ElementType data = builder.element(inputs[0]);
  ElementType common = builder.element(inputs[1]);
  if (IsInteger(common)) {
    const bool narrow =
        IsLossless(data, ElementType::kI32) && IsLossless(common, ElementType::kI32);
    common = narrow ? ElementType::kI32 : ElementType::kI64;
  }
  const ValueId x = builder.ConvertTo(inputs[0], common);
  const Tensor* known = builder.constant(inputs[1]);
  ValueId count = known != nullptr && known->size() > 0 && known->size() < INT32_MAX / 2
                      ? CountBySearching(builder, x, SortThresholds(*known))
                      : CountByComparing(builder, x, builder.ConvertTo(inputs[1], common));
  const auto number = [&](double value) { return builder.Scalar(ElementType::kI32, value); };
  const Interval range = codes(builder.shape(inputs[1]));
  if (step != 1) count = builder.Add(kMultiply, {count, number(static_cast<double>(step))});
  if (low != 0) count = builder.Add(kAdd, {count, number(range.low)});
  const ValueId clamped = builder.Add(Clamp{}, {count, number(range.low), number(range.high)});
  return Finish(builder, builder.ConvertTo(clamped, type));
}

}  // namespace lowbit
