// Steps of random graphs that only copy elements.
#include "lowbit/ir/ops/boundary.h"
#include "lowbit/ir/ops/elementwise.h"
#include "lowbit/ir/ops/expansion.h"
#include "lowbit/ir/ops/indexing.h"
#include "lowbit/ir/ops/inference.h"
#include "lowbit/ir/ops/quantization.h"
#include "lowbit/ir/ops/reshaping.h"
#include "lowbit/ir/ops/resize.h"
#include "lowbit/ir/ops/slicing.h"
#include "lowbit/passes/rules/walk.h"
#include "lowbit/tests/support/random_graph.h"

namespace lowbit {
namespace {

ValueId Reshaped(Draft& d, ValueId x) {
  Ints shape(d.AnyAxis(x), 0);
  if (d.random.Chance(0.5)) shape.push_back(d.random.Integer(1, 3));
  shape.push_back(-1);
  if (d.random.Chance(0.5))
    shape.push_back(d.random.OneOf<int64_t>({2, d.Extent(x, d.Rank(x) - 1)}));
  return d.Add(Reshape{}, {x, d.builder.List(shape)});
}

ValueId ReshapedByItsShape(Draft& d, ValueId x) {
  const ValueId batch = d.Add(Gather{}, {d.Add(ShapeOf{}, {x}), d.builder.List({0})});
  return d.Add(Reshape{}, {x, d.Add(Concat{}, {batch, d.builder.List({-1})})});
}

ValueId Regrouped(Draft& d, ValueId x) {
  const int64_t axis = d.AnyAxis(x);
  if (d.random.Chance(0.1)) {
    if (axis > 0) return d.Add(Identity{}, {x});
    const ValueId always = d.builder.Constant(Tensor::FromIntegers(ElementType::kBool, {1}, {1}));
    return d.Add(Where{}, {always, x, x});
  }
  if (d.random.Chance(0.2)) return d.Add(Flatten{axis}, {x});
  if (d.random.Chance(0.4)) return d.Add(Unsqueeze{}, {x, d.builder.List({axis})});
  return d.random.Chance(0.3) ? d.Add(Squeeze{}, {x}) : d.Add(Squeeze{Ints{axis}}, {x});
}

ValueId Transposed(Draft& d, ValueId x) {
  Ints order = AxisRange(0, d.Rank(x));
  for (int axis = 1; axis < d.Rank(x); ++axis)
    std::swap(order[axis], order[d.random.Integer(0, axis)]);
  return d.Add(Transpose{order}, {x});
}

ValueId Shuffled(Draft& d, ValueId x) {
  if (d.random.Chance(0.3)) return d.Add(ShuffleChannels{d.AnyAxis(x), 2}, {x});
  return d.Add(DepthToSpace{d.random.Chance(0.5), 2, d.random.Chance(0.5)}, {x});
}

ValueId Batched(Draft& d, ValueId x) {
  SpaceToBatch op = {d.random.Chance(0.5), Ints(d.Rank(x), 1), Ints(d.Rank(x)), Ints(d.Rank(x))};
  if (const int64_t axis = d.AnyAxis(x); axis > 0) {
    op.block[axis] = 2;
    op.begin[axis] = d.random.Integer(0, 1);
    op.end[axis] = op.inverse ? 0 : (d.Extent(x, axis) + op.begin[axis]) % 2;
  }
  return d.Add(op, {x});
}

ValueId Parted(Draft& d, ValueId x) {
  const int64_t axis = d.AnyAxis(x);
  const Values parts =
      d.random.Chance(0.5)
          ? d.builder.AddMulti(Split{axis, 2}, {x})
          : d.builder.AddMulti(VariadicSplit{axis, 2},
                               {x, d.builder.List({-1, d.random.OneOf({0, 1, 1})})});
  if (d.random.Chance(0.2)) return d.Add(Concat{axis}, {parts[1], parts[0]});
  if (d.random.Chance(0.5)) d.Output(parts[1]);
  return parts[0];
}

ValueId Sliced(Draft& d, ValueId x) {
  const int64_t step = d.random.OneOf({1, 1, 2, -1});
  const ValueId start = d.builder.List({step < 0 ? -1 : d.random.OneOf({0, 0, 1, -2})});
  const ValueId end = d.builder.List({step < 0 ? -9 : d.random.OneOf({2, 9, 9})});
  return d.Add(Slice{}, {x, start, end, d.builder.List({d.AnyAxis(x)}), d.builder.List({step})});
}

ValueId SlicedWithMasks(Draft& d, ValueId x) {
  const int64_t count = d.AnyAxis(x) + 1;
  const auto rare = [&] {
    Ints mask(count);
    for (int64_t& bit : mask) bit = d.random.Chance(0.15) ? 1 : 0;
    return mask;
  };
  const StridedSlice op = {d.Integers(count, 0, 1), d.Integers(count, 0, 1), rare(), rare(),
                           rare()};
  return d.Add(
      op, {x, d.builder.List(d.Integers(count, -1, 0)), d.builder.List(d.Integers(count, 2, 4)),
           d.builder.List(d.Integers(count, 1, 2))});
}

ValueId Gathered(Draft& d, ValueId x) {
  Gather op = {.axis = d.AnyAxis(x), .zero_outside = d.random.Chance(0.3)};
  Ints extents = d.Integers(d.random.Integer(0, 2), 1, 2);
  if (op.axis > 0 && d.random.Chance(0.15)) {
    op.batch_dims = 1;
    extents.insert(extents.begin(), d.Extent(x, 0));
  }
  if (d.random.Chance(0.3)) return d.Add(op, {x, d.Input(ElementType::kI64, Shape(extents))});
  const int64_t extent = d.Extent(x, op.axis);
  const Ints indices =
      d.Integers(ElementCount(extents), -extent, op.zero_outside ? extent : extent - 1);
  return d.Add(op,
               {x, d.builder.Constant(Tensor::FromIntegers(ElementType::kI64, extents, indices))});
}

ValueId Repeated(Draft& d, ValueId x) {
  if (d.random.Chance(0.4)) return d.Add(Tile{}, {x, d.builder.List(d.Integers(d.Rank(x), 1, 2))});
  return d.Add(Broadcast{},
               {x, d.builder.List(d.Integers(d.Rank(x) + d.random.Integer(-1, 1), 1, 2))});
}

ValueId Padded(Draft& d, ValueId x) {
  Ints pads(2 * int64_t{d.Rank(x)});
  for (int64_t& pad : pads) pad = d.random.OneOf({0, 0, 0, 0, 0, 0, 1, 1, 2, -1});
  const Pad op = {static_cast<Pad::Mode>(d.random.Chance(0.6) ? 0 : d.random.Integer(1, 4))};
  const ValueId fill = d.random.Chance(0.5)
                           ? kNoValue
                           : d.builder.Scalar(d.real, d.random.OneOf({0.0, 0.5, -0.3, 50.0}));
  return d.Add(op, {x, d.builder.List(pads), fill});
}

ValueId Resized(Draft& d, ValueId x) {
  const Resize op = {.mode = static_cast<Resize::Mode>(d.random.OneOf({0, 0, 1, 1, 2})),
                     .coordinates = static_cast<Resize::Coordinates>(d.random.Integer(0, 4)),
                     .nearest = static_cast<Resize::Nearest>(d.random.Integer(0, 3)),
                     .axes = {d.random.Chance(0.5) ? d.Rank(x) - 1 : d.AnyAxis(x)}};
  if (d.random.Chance(0.5))
    return d.Add(op, {x, kNoValue, d.builder.List({d.random.Integer(1, 5)})});
  return d.Add(op, {x, d.builder.Constant(Tensor::FromReals(ElementType::kF32, {1}, {2}))});
}

ValueId Joined(Draft& d, ValueId x) {
  const int64_t axis = d.Rank(x) > 1 && d.random.Chance(0.5) ? 1 : d.AnyAxis(x);
  const Shape shape = d.builder.shape(x);
  Values parts = {x};
  for (int64_t more = d.random.Integer(1, 2); more > 0; --more) {
    if (d.random.Chance(0.15)) {
      parts.push_back(d.random.Chance(0.5) ? x : d.Input(d.real, shape));
    } else if (shape.is_static() && d.random.Chance(0.15)) {
      const Ints extents = shape.extents().value_or(Ints());
      parts.push_back(d.random.Chance(0.5) ? d.Weights(extents, 0) : d.RealConstant(extents, 0, 0));
    } else {
      parts.push_back(d.QuantizedInput(shape));
    }
  }
  return d.Add(Concat{axis}, parts);
}

// Gives what the run before it had.
ValueId Delayed(Draft& d, ValueId x) {
  const std::string variable = d.NewName("v");
  const Ints extents = d.builder.shape(x).extents().value_or(Ints{7});
  const ValueId initial = d.RealConstant(extents, 0, d.random.OneOf({0, 0, 0, 1}));
  const ValueId past = d.Add(ReadState{variable, d.builder.type(x)}, {initial});
  d.Add(WriteState{variable}, {x});
  return past;
}

// Appends to a cache of 8-bit floats, and gives its latest entries.
ValueId Cached(Draft& d, ValueId x) {
  const std::string variable = d.NewName("cache");
  const int64_t axis = d.AnyAxis(x);
  TensorType type = d.builder.type(x);
  Ints extents = type.shape.extents().value_or(Ints());
  if (extents.empty()) return kNoValue;
  type.shape[axis] = Dim();
  extents[axis] = d.random.Integer(0, 1);
  ValueId past = d.Add(ReadState{variable, type}, {d.RealConstant(extents, -1, 1)});
  if (axis > 0 && d.random.Chance(0.5)) {
    past = d.Add(Gather{}, {past, d.builder.List(d.Integers(extents[0], 0, extents[0] - 1))});
  }
  const ValueId all = d.Add(Concat{axis}, {past, x});
  d.Add(WriteState{variable}, {all});
  const FakeConvert rounding = {d.random.OneOf({ElementType::kF8E4M3, ElementType::kF8E5M2})};
  const ValueId rounded =
      d.Add(rounding, {all, d.builder.Scalar(d.real, d.random.OneOf({1.0, 4.0, 3.3})),
                       d.builder.Scalar(d.real, d.random.OneOf({0.0, 0.0, 0.5}))});
  return d.Add(Slice{}, {rounded, d.builder.List({-3}), d.builder.List({INT64_MAX}),
                         d.builder.List({axis})});
}

}  // namespace

absl::Span<const Step> MovementSteps() {
  static constexpr Step kSteps[] = {Reshaped,  Reshaped,  ReshapedByItsShape,
                                    Regrouped, Regrouped, Transposed,
                                    Shuffled,  Shuffled,  Batched,
                                    Parted,    Sliced,    SlicedWithMasks,
                                    Gathered,  Repeated,  Padded,
                                    Padded,    Resized,   Joined,
                                    Joined,    Joined,    Delayed,
                                    Cached};
  return kSteps;
}

}  // namespace lowbit
