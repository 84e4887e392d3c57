#include "lowbit/ir/ops/slicing.h"

#include <algorithm>

#include "lowbit/ir/op_registry.h"
#include "lowbit/ir/ops/decomposition.h"
#include "lowbit/ir/ops/indexing.h"
#include "lowbit/ir/ops/inference.h"
#include "lowbit/ir/ops/reshaping.h"

namespace lowbit {
namespace {

constexpr int64_t kMaxParts = 1 << 16;
// Bounds beyond any extent. A Dim cannot hold INT64_MIN.
constexpr int64_t kEnd = INT64_MAX;
constexpr int64_t kBeforeStart = -INT64_MAX;

// A list of bounds or steps, if its length is known.
std::optional<Dims> Bounds(const Operands& in, int port) {
  const std::optional<Ints> values = in.Integers(port);
  if (!values) return in.Contents(port);
  Dims bounds;
  for (const int64_t value : *values) bounds.push_back(std::max(value, kBeforeStart));
  return bounds;
}

void AddRun(Movement& movement, int axis, const Dim& extent, const Pick::Run& run) {
  if (run.start == 0 && run.step == 1 && run.count == extent.value()) return;
  Pick pick{.axis = axis, .extent = run.count, .runs = std::vector<Pick::Run>()};
  if (run.count > 0) pick.runs->push_back(run);
  movement.steps.emplace_back(std::move(pick));
}

struct Stretch {
  Dim start;
  Dim end;
  Dim step;
};

absl::Status AddSlice(Movement& movement, int axis, const Dim& extent, const Stretch& slice) {
  const int64_t step = slice.step.value();
  if (step == 0) return Invalid("the step along axis ", axis, " is 0");
  // Exporters write the greatest i32 or i64 for an open end.
  const bool open = slice.end.value() >= INT32_MAX || slice.end.SameAs(extent);
  if (!extent.known() && step == 1 && slice.start.value() == 0 && open) return absl::OkStatus();
  if (!extent.known() || !slice.start.known() || !slice.end.known() || !slice.step.known()) {
    movement.steps.emplace_back(Pick{.axis = axis});
    return absl::OkStatus();
  }
  const int64_t size = extent.value();
  if (size == 0) return absl::OkStatus();
  const auto resolve = [&](const Dim& bound, int64_t least) {
    return std::clamp(bound.value() < 0 ? bound.value() + size : bound.value(), least,
                      step < 0 ? size - 1 : size);
  };
  const int64_t start = resolve(slice.start, 0);
  const int64_t length = step < 0 ? start - resolve(slice.end, -1) : resolve(slice.end, 0) - start;
  const int64_t count = std::max<int64_t>(CeilDivide(length, std::abs(step)), 0);
  AddRun(movement, axis, extent, {start, count > 1 ? step : 1, count});
  return absl::OkStatus();
}

// Checks operands 1 and on, and gives their common length if any has one.
absl::StatusOr<std::optional<int64_t>> ListLength(const Operands& in) {
  std::optional<int64_t> length;
  for (int port = 1; port < in.size(); ++port) {
    LOWBIT_RETURN_IF_ERROR(ExpectList(in, port));
    const std::optional<int64_t> own = in.has(port) ? in.shape(port).elements() : std::nullopt;
    if (own && (length.value_or(*own) != *own || *own > 2 * kMaxRank)) {
      return Invalid("operand ", port, " has ", *own, " entries; expected one per sliced axis");
    }
    if (own) length = own;
  }
  return length;
}

Plan PlanOfSlice(const Operands& in) {
  LOWBIT_RETURN_IF_ERROR(in.Expect(3, 2));
  LOWBIT_ASSIGN_OR_RETURN(const std::optional<int64_t> length, ListLength(in));
  const Shape& x = in.shape(0);
  if (!x.ranked()) return std::nullopt;
  Movement movement;
  const std::optional<Ints> listed = in.has(3) ? in.Integers(3) : AxisRange(0, length.value_or(0));
  if (!listed || !length) {
    for (int axis = 0; axis < x.rank(); ++axis) movement.steps.emplace_back(Pick{.axis = axis});
    return movement;
  }
  LOWBIT_ASSIGN_OR_RETURN(const Ints axes, NormalizeAxes(*listed, x.rank()));
  const Dims starts = Bounds(in, 1).value_or(Dims(*length));
  const Dims ends = Bounds(in, 2).value_or(Dims(*length));
  const Dims steps = Bounds(in, 4).value_or(Dims(*length, in.has(4) ? Dim() : 1));
  for (int i = 0; i < *length; ++i) {
    const int axis = static_cast<int>(axes[i]);
    LOWBIT_RETURN_IF_ERROR(AddSlice(movement, axis, x[axis], {starts[i], ends[i], steps[i]}));
  }
  return movement;
}

// A StridedSlice without its masks.
struct Unmasked {
  struct Entry {
    int index = 0;  // In the operands.
    int axis = 0;
    bool shrinks = false;
    Stretch slice;
  };

  std::vector<Entry> entries;
  Ints order;  // As in Permute.
};

bool IsSet(const Ints& mask, int index) { return index < std::ssize(mask) && mask[index] != 0; }

// The number of axes that no entry names.
absl::StatusOr<int> SpareAxes(const StridedSlice& op, int length, int rank) {
  int ellipses = 0;
  int spare = rank;
  for (int i = 0; i < length; ++i) {
    if (IsSet(op.ellipsis_mask, i)) {
      ++ellipses;
    } else if (!IsSet(op.new_axis_mask, i)) {
      --spare;
    }
  }
  if (ellipses > 1) return Invalid("has more than one ellipsis");
  if (spare < 0) return Invalid("slices ", rank - spare, " axes of rank ", rank);
  return spare;
}

absl::StatusOr<std::optional<Unmasked>> Unmask(const StridedSlice& op, const Operands& in) {
  LOWBIT_RETURN_IF_ERROR(in.Expect(3, 1));
  LOWBIT_ASSIGN_OR_RETURN(const std::optional<int64_t> length, ListLength(in));
  if (!in.shape(0).ranked() || !length) return std::nullopt;
  const int rank = in.shape(0).rank();
  LOWBIT_ASSIGN_OR_RETURN(const int spare, SpareAxes(op, static_cast<int>(*length), rank));
  const Dims begins = Bounds(in, 1).value_or(Dims(*length));
  const Dims ends = Bounds(in, 2).value_or(Dims(*length));
  const Dims steps = Bounds(in, 3).value_or(Dims(*length, in.has(3) ? Dim() : 1));
  Unmasked result;
  int axis = 0;
  for (int i = 0; i < *length; ++i) {
    if (IsSet(op.ellipsis_mask, i)) {
      for (int skipped = 0; skipped < spare; ++skipped) result.order.push_back(axis++);
    } else if (IsSet(op.new_axis_mask, i)) {
      result.order.push_back(Permute::kNewAxis);
    } else {
      Unmasked::Entry entry = {
          i, axis++, IsSet(op.shrink_axis_mask, i), {begins[i], ends[i], steps[i]}};
      const bool backwards = !entry.shrinks && steps[i].known() && steps[i].value() < 0;
      if (IsSet(op.begin_mask, i)) entry.slice.start = backwards ? kEnd : 0;
      if (IsSet(op.end_mask, i)) entry.slice.end = backwards ? kBeforeStart : kEnd;
      if (!entry.shrinks) result.order.push_back(entry.axis);
      result.entries.push_back(std::move(entry));
    }
  }
  while (axis < rank) result.order.push_back(axis++);
  return result;
}

Plan PlanOf(const StridedSlice& op, const Operands& in) {
  LOWBIT_ASSIGN_OR_RETURN(const std::optional<Unmasked> unmasked, Unmask(op, in));
  if (!unmasked) return std::nullopt;
  Movement movement;
  for (const Unmasked::Entry& entry : unmasked->entries) {
    const Dim& extent = in.shape(0)[entry.axis];
    const int64_t index = entry.slice.start.value();
    if (!entry.shrinks) {
      LOWBIT_RETURN_IF_ERROR(AddSlice(movement, entry.axis, extent, entry.slice));
    } else if (!extent.known() || !entry.slice.start.known()) {
      movement.steps.emplace_back(Pick{.axis = entry.axis, .extent = 1});
    } else if (index < -extent.value() || index >= extent.value()) {
      return Invalid("index ", index, " is outside axis ", entry.axis, " of ",
                     ToString(in.shape(0)));
    } else {
      AddRun(movement, entry.axis, extent, {index < 0 ? index + extent.value() : index, 1, 1});
    }
  }
  if (unmasked->order != AxisRange(0, in.shape(0).rank())) {
    movement.steps.emplace_back(Permute{unmasked->order});
  }
  return movement;
}

// An i64 list of `known`, with the entries that are not taken from `list` at `indices`.
ValueId BoundList(Builder& builder, const Dims& known, ValueId list, const Ints& indices) {
  if (const std::optional<Ints> values = Shape(known).extents()) return builder.List(*values);
  Values parts;
  for (size_t i = 0; i < known.size(); ++i) {
    parts.push_back(
        known[i].known()
            ? builder.List({known[i].value()})
            : builder.ConvertTo(builder.Add(Gather{}, {list, builder.List({indices[i]})}),
                                ElementType::kI64));
  }
  return parts.size() == 1 ? parts[0] : builder.Add(Concat{}, parts);
}

absl::Status CheckParts(int64_t count) {
  if (count >= 1 && count <= kMaxParts) return absl::OkStatus();
  return Invalid("has ", count, " parts; expected 1 to ", kMaxParts);
}

absl::StatusOr<Dims> PartExtents(const Split& op, const Operands& /*in*/, const Dim& extent) {
  if (!extent.known()) return Dims(op.count);
  const int64_t part = CeilDivide(extent.value(), op.count);
  Dims parts(op.count, part);
  parts.back() = extent.value() - part * (op.count - 1);
  if (parts.back().value() < 0) {
    return Invalid("cannot split extent ", extent.value(), " into ", op.count, " parts");
  }
  return parts;
}

absl::StatusOr<Dims> PartExtents(const VariadicSplit& op, const Operands& in, const Dim& extent) {
  if (in.shape(1).elements().value_or(op.count) != op.count) {
    return Invalid("has lengths ", ToString(in.type(1)), " for ", op.count, " parts");
  }
  Dims parts = Bounds(in, 1).value_or(Dims(op.count));
  Dim* rest = nullptr;
  Dim total = 0;
  for (Dim& part : parts) {
    if (part.value() == -1 && rest == nullptr) {
      rest = &part;
    } else if (part.known() && (part.value() < 0 || part.value() > kMaxElements)) {
      return Invalid("a part cannot have length ", part.value());
    } else {
      total = Sum(total, part);
    }
  }
  const bool known = total.known() && extent.known();
  if (known && (rest != nullptr ? total.value() > extent.value() : total != extent)) {
    return Invalid("lengths that add up to ", total.value(), " do not split extent ",
                   extent.value());
  }
  if (rest != nullptr) *rest = known ? extent.value() - total.value() : Dim();
  return parts;
}

template <typename AnySplit>
absl::StatusOr<ResultTypes> InferParts(const AnySplit& op, const Operands& in) {
  LOWBIT_RETURN_IF_ERROR(CheckParts(op.count));
  ResultTypes types(op.count, in.type(0));
  if (!in.shape(0).ranked()) return types;
  LOWBIT_ASSIGN_OR_RETURN(const int axis, NormalizeAxis(op.axis, in.shape(0).rank()));
  LOWBIT_ASSIGN_OR_RETURN(const Dims parts, PartExtents(op, in, in.shape(0)[axis]));
  for (int i = 0; i < op.count; ++i) types[i].shape[axis] = parts[i];
  return types;
}

template <typename AnySplit>
std::optional<Movement> MovePart(const AnySplit& op, const Operands& in, int result) {
  if (!in.shape(0).ranked()) return std::nullopt;
  const int axis = FromFront(op.axis, in.shape(0).rank());
  const absl::StatusOr<Dims> parts = PartExtents(op, in, in.shape(0)[axis]);
  if (!parts.ok()) return std::nullopt;
  Dim start = 0;
  for (int i = 0; i < result; ++i) start = Sum(start, (*parts)[i]);
  const Dim& extent = (*parts)[result];
  Movement movement;
  if (start.known() && extent.known()) {
    AddRun(movement, axis, in.shape(0)[axis], {start.value(), 1, extent.value()});
  } else if (op.count > 1) {
    movement.steps.emplace_back(Pick{.axis = axis, .extent = extent});
  }
  return movement;
}

}  // namespace

absl::StatusOr<TensorType> Slice::Infer(const Operands& in) const {
  return TypeAfter(PlanOfSlice(in), in);
}

std::optional<Movement> Slice::Move(const Operands& in, int /*result*/) const {
  return PlanOfSlice(in).value_or(std::nullopt);
}

std::optional<Dims> Slice::InferContents(const Operands& in) const {
  return ContentsAfter(Move(in, 0), in);
}

FieldList StridedSlice::Fields() {
  return {{"begin_mask", &begin_mask},
          {"end_mask", &end_mask},
          {"new_axis_mask", &new_axis_mask},
          {"shrink_axis_mask", &shrink_axis_mask},
          {"ellipsis_mask", &ellipsis_mask}};
}

absl::StatusOr<TensorType> StridedSlice::Infer(const Operands& in) const {
  return TypeAfter(PlanOf(*this, in), in);
}

std::optional<Movement> StridedSlice::Move(const Operands& in, int /*result*/) const {
  return PlanOf(*this, in).value_or(std::nullopt);
}

std::optional<Dims> StridedSlice::InferContents(const Operands& in) const {
  return ContentsAfter(Move(in, 0), in);
}

absl::StatusOr<Values> StridedSlice::Decompose(Builder& builder, ValueSpan inputs) const {
  LOWBIT_ASSIGN_OR_RETURN(const auto unmasked, Unmask(*this, builder.operands(inputs)));
  if (!unmasked) return Unsupported("strided_slice needs to know the rank of its input");
  ValueId x = inputs[0];
  Dims starts;
  Dims ends;
  Ints steps;
  Ints axes;
  Ints indices;
  int removed = 0;
  for (const Unmasked::Entry& entry : unmasked->entries) {
    if (entry.shrinks) {
      const ValueId index = BoundList(builder, {entry.slice.start}, inputs[1], {entry.index});
      x = builder.Add(Gather{.axis = entry.axis - removed++}, {x, AsScalar(builder, index)});
      continue;
    }
    if (!entry.slice.step.known()) return Unsupported("strided_slice needs constant strides");
    starts.push_back(entry.slice.start);
    ends.push_back(entry.slice.end);
    steps.push_back(entry.slice.step.value());
    axes.push_back(entry.axis - removed);
    indices.push_back(entry.index);
  }
  if (!axes.empty()) {
    x = builder.Add(Slice{}, {x, BoundList(builder, starts, inputs[1], indices),
                              BoundList(builder, ends, inputs[2], indices), builder.List(axes),
                              builder.List(steps)});
  }
  Unsqueeze unsqueeze;
  for (int axis = 0; axis < std::ssize(unmasked->order); ++axis) {
    if (unmasked->order[axis] == Permute::kNewAxis) unsqueeze.axes.push_back(axis);
  }
  return Finish(builder, unsqueeze.axes.empty() ? x : builder.Add(unsqueeze, {x}));
}

FieldList Split::Fields() { return {{"axis", &axis}, {"count", &count}}; }

absl::StatusOr<ResultTypes> Split::Infer(const Operands& in) const {
  LOWBIT_RETURN_IF_ERROR(in.Expect(1));
  return InferParts(*this, in);
}

std::optional<Movement> Split::Move(const Operands& in, int result) const {
  return MovePart(*this, in, result);
}

FieldList VariadicSplit::Fields() { return {{"axis", &axis}, {"count", &count}}; }

absl::StatusOr<ResultTypes> VariadicSplit::Infer(const Operands& in) const {
  LOWBIT_RETURN_IF_ERROR(in.Expect(2));
  LOWBIT_RETURN_IF_ERROR(ExpectList(in, 1));
  return InferParts(*this, in);
}

std::optional<Movement> VariadicSplit::Move(const Operands& in, int result) const {
  return MovePart(*this, in, result);
}

FieldList Concat::Fields() { return {{"axis", &axis}}; }

absl::StatusOr<TensorType> Concat::Infer(const Operands& in) const {
  LOWBIT_RETURN_IF_ERROR(in.Expect(std::max(in.size(), 1)));
  TensorType type;
  Dim total = 0;
  for (int port = 0; port < in.size(); ++port) {
    TensorType part = in.type(port);
    Dim extent;
    if (part.shape.ranked()) {
      LOWBIT_ASSIGN_OR_RETURN(const int joined, NormalizeAxis(axis, part.rank()));
      std::swap(extent, part.shape[joined]);
    }
    total = Sum(total, extent);
    absl::StatusOr<TensorType> merged = Merge(type, part);
    if (!merged.ok()) {
      return Invalid("operand ", port, " is ", ToString(in.type(port)), "; expected ",
                     ToString(type));
    }
    type = *std::move(merged);
  }
  if (type.shape.ranked()) type.shape[FromFront(axis, type.rank())] = total;
  return type;
}

std::optional<Movement> Concat::Move(const Operands& in, int /*result*/) const {
  const Shape joined = Infer(in).value_or(TensorType()).shape;
  if (!joined.ranked() || !in.shape(0).ranked()) return std::nullopt;
  const int along = FromFront(axis, joined.rank());
  return Movement{{Append{along, joined[along]}}};
}

std::optional<Dims> Concat::InferContents(const Operands& in) const {
  Dims contents;
  for (int port = 0; port < in.size(); ++port) {
    const std::optional<Dims> part = in.Contents(port);
    if (!part) return std::nullopt;
    contents.insert(contents.end(), part->begin(), part->end());
  }
  return contents;
}

void AddSlicingOps(OpRegistry& registry) {
  registry.AddAll({Slice{}, StridedSlice{}, Split{}, VariadicSplit{}, Concat{}});
}

}  // namespace lowbit
