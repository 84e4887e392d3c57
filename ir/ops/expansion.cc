#include "lowbit/ir/ops/expansion.h"

#include <algorithm>
#include <cmath>

#include "lowbit/ir/op_registry.h"
#include "lowbit/ir/ops/decomposition.h"
#include "lowbit/ir/ops/inference.h"
#include "lowbit/ir/ops/slicing.h"

namespace lowbit {
namespace {

using Runs = std::vector<Pick::Run>;

// A pad may mirror or wrap its axis this many times.
constexpr int64_t kMaxPeriods = 1 << 16;

// Operand 1 as a list of `count` entries, each unknown or in [least, kMaxElements].
absl::StatusOr<Dims> PerAxisList(const Operands& in, int count, int64_t least) {
  if (in.shape(1).elements().value_or(count) != count) {
    return Invalid("operand 1 is ", ToString(in.type(1)), "; expected ", count, " entries for ",
                   ToString(in.type(0)));
  }
  Dims list = in.Contents(1).value_or(Dims(count));
  for (const Dim& entry : list) {
    if (entry.known() && (entry.value() < least || entry.value() > kMaxElements)) {
      return Invalid("operand 1 holds ", entry.value(), ", which is out of range");
    }
  }
  return list;
}

Pick Repeat(int axis, const Dim& count) {
  if (!count.known()) return {.axis = axis, .extent = count};
  return {axis, count, count.value() > 0 ? Runs{{0, 0, count.value()}} : Runs()};
}

Plan PlanOfTile(const Operands& in) {
  LOWBIT_RETURN_IF_ERROR(in.Expect(2));
  LOWBIT_RETURN_IF_ERROR(ExpectList(in, 1));
  const Shape& x = in.shape(0);
  if (!x.ranked()) return std::nullopt;
  LOWBIT_ASSIGN_OR_RETURN(const Dims repeats, PerAxisList(in, x.rank(), 0));
  Movement movement;
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (repeats[axis].value() == 1) continue;
    if (x[axis].value() == 1) {
      movement.steps.emplace_back(Repeat(axis, repeats[axis]));
      continue;
    }
    movement.steps.insert(movement.steps.end(),
                          {Regroup{axis, 0, {1}}, Repeat(axis, repeats[axis]),
                           Regroup{axis, 2, {Product({repeats[axis], x[axis]})}}});
  }
  return movement;
}

// `count` positions from `position` on, of an axis that repeats or mirrors `kept` endlessly.
Runs PeriodicRuns(Pad::Mode mode, const Pick::Run& kept, int64_t position, int64_t count) {
  const int64_t size = kept.count;
  const int64_t skip = mode == Pad::Mode::kReflect ? 1 : 0;
  const int64_t period = mode == Pad::Mode::kWrap ? size : 2 * (size - skip);
  Runs runs;
  for (int64_t phase = (position % period + period) % period; count > 0;) {
    const bool forwards = phase < size;
    const int64_t length = std::min((forwards ? size : period) - phase, count);
    const int64_t start = forwards ? phase : period - phase - 1 + skip;
    runs.push_back({kept.start + start, forwards ? 1 : -1, length});
    phase = (phase + length) % period;
    count -= length;
  }
  return runs;
}

// Negative pads crop first.
absl::StatusOr<Pick> PadAxis(Pad::Mode mode, int axis, const Dim& extent, const Dim& begin,
                             const Dim& end) {
  const bool constant = mode == Pad::Mode::kConstant;
  const bool known = begin.known() && end.known();
  Pick pick{.axis = axis, .fills = constant && (!known || begin.value() > 0 || end.value() > 0)};
  if (!known || !extent.known()) return pick;
  const int64_t total = extent.value() + begin.value() + end.value();
  const int64_t before = std::min(std::max<int64_t>(begin.value(), 0), total);
  Pick::Run kept = {.start = std::max<int64_t>(-begin.value(), 0)};
  kept.count =
      std::max<int64_t>(extent.value() - kept.start + std::min<int64_t>(end.value(), 0), 0);
  const bool periodic = !constant && mode != Pad::Mode::kEdge && kept.count > 1;
  if (total < 0 || (!constant && kept.count == 0 && total > 0) ||
      (periodic && total / kept.count > kMaxPeriods)) {
    return Invalid("cannot pad extent ", extent.value(), " of axis ", axis, " by ", begin.value(),
                   " and ", end.value());
  }
  pick.extent = total;
  if (periodic) {
    pick.runs = PeriodicRuns(mode, kept, -before, total);
    return pick;
  }
  const auto border = [&](int64_t position, int64_t count) {
    return Pick::Run{constant ? Pick::Run::kFill : position, 0, count};
  };
  pick.runs = {border(kept.start, before), kept,
               border(kept.start + kept.count - 1, total - before - kept.count)};
  std::erase_if(*pick.runs, [](const Pick::Run& run) { return run.count == 0; });
  return pick;
}

// `pads` is laid out as the operand of Pad.
absl::Status AddPads(Movement& movement, Pad::Mode mode, const Shape& shape, const Dims& pads) {
  for (int axis = 0; axis < shape.rank(); ++axis) {
    const Dim& end = pads[shape.rank() + axis];
    if (pads[axis].value() == 0 && end.value() == 0) continue;
    LOWBIT_ASSIGN_OR_RETURN(Pick pick, PadAxis(mode, axis, shape[axis], pads[axis], end));
    movement.steps.emplace_back(std::move(pick));
  }
  return absl::OkStatus();
}

Plan PlanOf(const Pad& op, const Operands& in) {
  LOWBIT_RETURN_IF_ERROR(in.Expect(2, 1));
  LOWBIT_RETURN_IF_ERROR(ExpectList(in, 1));
  LOWBIT_RETURN_IF_ERROR(ExpectScalar(in, 2));
  LOWBIT_RETURN_IF_ERROR(CommonElement(in, {0, 2}).status());
  const Shape& x = in.shape(0);
  if (!x.ranked()) return std::nullopt;
  LOWBIT_ASSIGN_OR_RETURN(const Dims pads, PerAxisList(in, 2 * x.rank(), -kMaxElements));
  Movement movement;
  if (in.has(2) && op.mode == Pad::Mode::kConstant) movement.fill_operand = 2;
  LOWBIT_RETURN_IF_ERROR(AddPads(movement, op.mode, x, pads));
  return movement;
}

// The padding of SpaceToBatch, or the cropping of its inverse, as the operand of Pad.
Ints PadsOf(const SpaceToBatch& op) {
  Ints pads = op.begin;
  pads.resize(op.block.size());
  pads.insert(pads.end(), op.end.begin(), op.end.end());
  pads.resize(2 * op.block.size());
  for (int64_t& pad : pads) pad = op.inverse ? -pad : pad;
  return pads;
}

// The part of SpaceToBatch that neither pads nor crops.
absl::Status AddBlocking(Movement& movement, const SpaceToBatch& op, const Shape& x) {
  Dims batch;
  Ints order;  // From axes that are each followed by their block, to blocks first.
  Ints others;
  for (int axis = 0; axis < x.rank(); ++axis) {
    const int split = axis + static_cast<int>(batch.size());
    others.push_back(split);
    if (op.block[axis] == 1) continue;
    batch.push_back(op.block[axis]);
    order.push_back(split + 1);
    if (op.inverse) continue;
    LOWBIT_ASSIGN_OR_RETURN(const Dim coarse, Quotient(x[axis], op.block[axis]));
    movement.steps.emplace_back(Regroup{split, 1, {coarse, op.block[axis]}});
  }
  order.insert(order.end(), others.begin(), others.end());
  LOWBIT_RETURN_IF_ERROR(CheckShape(Shape(batch)));
  if (!op.inverse) {
    batch.push_back(x[0]);
    movement.steps.emplace_back(Permute{order});
    movement.steps.emplace_back(Regroup{0, static_cast<int>(batch.size()), {Product(batch)}});
    return absl::OkStatus();
  }
  LOWBIT_ASSIGN_OR_RETURN(const Dim samples, Quotient(x[0], Product(batch).value()));
  batch.push_back(samples);
  movement.steps.insert(movement.steps.end(), {Regroup{0, 1, batch}, Permute{InverseOrder(order)}});
  for (int axis = 1; axis < x.rank(); ++axis) {
    if (op.block[axis] == 1) continue;
    movement.steps.emplace_back(Regroup{axis, 2, {Product({x[axis], op.block[axis]})}});
  }
  return absl::OkStatus();
}

Plan PlanOf(const SpaceToBatch& op, const Operands& in) {
  LOWBIT_RETURN_IF_ERROR(in.Expect(1));
  const int rank = static_cast<int>(op.block.size());
  if (rank < 2 || op.block[0] != 1 || (in.shape(0).ranked() && in.shape(0).rank() != rank)) {
    return Invalid("block needs an entry for each axis of ", ToString(in.type(0)), ", the first 1");
  }
  LOWBIT_RETURN_IF_ERROR(CheckPerAxis("block", op.block, rank, 1));
  LOWBIT_RETURN_IF_ERROR(CheckPerAxis("begin", op.begin, rank, 0));
  LOWBIT_RETURN_IF_ERROR(CheckPerAxis("end", op.end, rank, 0));
  if (!in.shape(0).ranked()) return std::nullopt;
  Movement movement;
  if (op.inverse) LOWBIT_RETURN_IF_ERROR(AddBlocking(movement, op, in.shape(0)));
  LOWBIT_RETURN_IF_ERROR(AddPads(movement, Pad::Mode::kConstant,
                                 ShapeAfterAll(movement, in.shape(0)), Shape(PadsOf(op)).dims()));
  if (!op.inverse) {
    LOWBIT_RETURN_IF_ERROR(AddBlocking(movement, op, ShapeAfterAll(movement, in.shape(0))));
  }
  return movement;
}

// The extents that a ShapeOf gives.
std::optional<Dims> Extents(const ShapeOf& op, const Shape& shape) {
  if (!shape.ranked()) return std::nullopt;
  const int rank = shape.rank();
  const auto resolve = [&](int64_t axis) {
    return FromFront(std::clamp<int64_t>(axis, -rank, rank), rank);
  };
  const int first = resolve(op.start);
  return Subrange(shape, first, std::max(first, resolve(op.end.value_or(rank))));
}

Dim ScalarOf(const Operands& in, int port) {
  const std::optional<Dims> contents = in.Contents(port);
  return contents ? contents->front() : Dim();
}

absl::StatusOr<Dim> RangeLength(const Operands& in) {
  double values[3];
  for (int port = 0; port < 3; ++port) {
    if (const Tensor* tensor = in.constant(port)) {
      values[port] = tensor->Real(0);
    } else if (const Dim dim = ScalarOf(in, port); dim.known()) {
      values[port] = static_cast<double>(dim.value());
    } else {
      return ScalarOf(in, 0).value() == 0 && ScalarOf(in, 2).value() == 1 ? ScalarOf(in, 1) : Dim();
    }
  }
  const auto [start, limit, step] = values;
  const double length = std::ceil((limit - start) / step);
  if (step == 0 || std::isnan(length) || length > kMaxElements) {
    return Invalid("cannot count from ", start, " to ", limit, " in steps of ", step);
  }
  return Dim(static_cast<int64_t>(std::max(length, 0.0)));
}

}  // namespace

absl::StatusOr<TensorType> Broadcast::Infer(const Operands& in) const {
  LOWBIT_RETURN_IF_ERROR(in.Expect(2));
  LOWBIT_RETURN_IF_ERROR(ExpectList(in, 1));
  if (in.shape(1).elements() > kMaxRank) return Invalid("the shape has over ", kMaxRank, " axes");
  const std::optional<Dims> dims = in.Contents(1);
  const Shape target = dims ? Shape(*dims) : Shape::Unranked();
  LOWBIT_RETURN_IF_ERROR(CheckShape(target));
  LOWBIT_ASSIGN_OR_RETURN(Shape shape, BroadcastShapes(in.shape(0), target));
  return TensorType{in.element(0), std::move(shape)};
}

std::optional<Movement> Broadcast::Move(const Operands& in, int /*result*/) const {
  const absl::StatusOr<TensorType> type = Infer(in);
  const std::optional<Dims> target = in.Contents(1);
  if (!type.ok() || !type->shape.ranked() || !target) return std::nullopt;
  const int rank = type->rank();
  const int added = rank - in.shape(0).rank();
  Movement movement;
  if (added > 0) movement.steps.emplace_back(Regroup{0, 0, Dims(added, 1)});
  for (int axis = rank - static_cast<int>(target->size()); axis < rank; ++axis) {
    const Dim own = axis < added ? 1 : in.shape(0)[axis - added];
    const Dim& wanted = (*target)[axis - rank + target->size()];
    if (wanted.value() == 1 || wanted.SameAs(own)) continue;
    if (own.value() == 1) movement.steps.emplace_back(Repeat(axis, wanted));
    if (!own.known()) movement.steps.emplace_back(Pick{.axis = axis, .extent = type->shape[axis]});
  }
  return movement;
}

std::optional<Dims> Broadcast::InferContents(const Operands& in) const {
  return ContentsAfter(Move(in, 0), in);
}

absl::StatusOr<TensorType> Tile::Infer(const Operands& in) const {
  return TypeAfter(PlanOfTile(in), in);
}

std::optional<Movement> Tile::Move(const Operands& in, int /*result*/) const {
  return PlanOfTile(in).value_or(std::nullopt);
}

FieldList Pad::Fields() {
  static constexpr absl::string_view kModes[] = {"constant", "edge", "reflect", "symmetric",
                                                 "wrap"};
  return {{"mode", EnumField(&mode, kModes)}};
}

absl::StatusOr<TensorType> Pad::Infer(const Operands& in) const {
  return TypeAfter(PlanOf(*this, in), in);
}

std::optional<Movement> Pad::Move(const Operands& in, int /*result*/) const {
  return PlanOf(*this, in).value_or(std::nullopt);
}

FieldList SpaceToBatch::Fields() { return {{"block", &block}, {"begin", &begin}, {"end", &end}}; }

absl::StatusOr<TensorType> SpaceToBatch::Infer(const Operands& in) const {
  return TypeAfter(PlanOf(*this, in), in);
}

std::optional<Movement> SpaceToBatch::Move(const Operands& in, int /*result*/) const {
  return PlanOf(*this, in).value_or(std::nullopt);
}

absl::StatusOr<Values> SpaceToBatch::Decompose(Builder& builder, ValueSpan inputs) const {
  if (!builder.shape(inputs[0]).ranked()) return Unsupported(name(), " needs to know the rank");
  const Ints pads = PadsOf(*this);
  const auto pad = [&](ValueId x) {
    return pads == Ints(pads.size(), 0) ? x : builder.Add(Pad{}, {x, builder.List(pads)});
  };
  ValueId x = inverse ? inputs[0] : pad(inputs[0]);
  Movement blocking;
  LOWBIT_RETURN_IF_ERROR(builder.status());
  LOWBIT_RETURN_IF_ERROR(AddBlocking(blocking, *this, builder.shape(x)));
  x = Rearrange(builder, x, blocking);
  return Finish(builder, inverse ? pad(x) : x);
}

FieldList ShapeOf::Fields() { return {{"start", &start}, {"end", &end}}; }

absl::StatusOr<TensorType> ShapeOf::Infer(const Operands& in) const {
  LOWBIT_RETURN_IF_ERROR(in.Expect(1));
  const std::optional<Dims> extents = InferContents(in);
  return TensorType{ElementType::kI64, {extents ? std::ssize(*extents) : Dim()}};
}

std::optional<Dims> ShapeOf::InferContents(const Operands& in) const {
  return Extents(*this, in.shape(0));
}

absl::StatusOr<Values> ShapeOf::Decompose(Builder& builder, ValueSpan inputs) const {
  if (start == 0 && !end) return Unsupported("shape_of has no simpler form");
  return Finish(builder,
                builder.Add(Slice{}, {builder.Add(ShapeOf{}, inputs), builder.List({start}),
                                      builder.List({end.value_or(INT64_MAX)})}));
}

absl::StatusOr<TensorType> Range::Infer(const Operands& in) const {
  LOWBIT_RETURN_IF_ERROR(in.Expect(3));
  for (int port = 0; port < 3; ++port) {
    LOWBIT_RETURN_IF_ERROR(ExpectElements(in, port, kNumbers));
    LOWBIT_RETURN_IF_ERROR(ExpectScalar(in, port));
  }
  LOWBIT_ASSIGN_OR_RETURN(const ElementType element, CommonElement(in, {0, 1, 2}));
  LOWBIT_ASSIGN_OR_RETURN(const Dim length, RangeLength(in));
  return TensorType{element, {length.known() && length.value() < 0 ? 0 : length}};
}

void AddExpansionOps(OpRegistry& registry) {
  registry.AddAll({Broadcast{}, Tile{}, Pad{}, ShapeOf{}, Range{}, SpaceToBatch{},
                   SpaceToBatch{.inverse = true}});
}

}  // namespace lowbit
