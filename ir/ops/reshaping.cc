#include "lowbit/ir/ops/reshaping.h"

#include <algorithm>

#include "absl/algorithm/container.h"
#include "lowbit/ir/op_registry.h"
#include "lowbit/ir/ops/decomposition.h"
#include "lowbit/ir/ops/inference.h"

namespace lowbit {
namespace {

// The shape that a Reshape asks for.
struct Request {
  Shape shape = Shape::Unranked();
  uint64_t copied = 0;  // A bit for each axis that takes its extent from the input.

  bool copies(int axis) const { return (copied >> axis & 1) != 0; }
};

// Uses the number of elements to check `request`, and to fill in one unknown extent.
absl::Status Balance(const Shape& input, Request& request) {
  // A copied extent that is unknown or 0 says nothing about the one to fill in.
  const bool has_open = !request.shape.is_static();
  const auto cancels = [&](int axis) {
    return request.copies(axis) && (!input[axis].known() || (has_open && input[axis].value() == 0));
  };
  Dims have;
  for (int axis = 0; axis < input.rank(); ++axis) {
    if (!cancels(axis)) have.push_back(input[axis]);
  }
  Dims want;
  Dim* open = nullptr;
  for (int axis = 0; axis < request.shape.rank(); ++axis) {
    Dim& dim = request.shape[axis];
    if (cancels(axis)) continue;
    if (dim.known()) {
      want.push_back(dim);
    } else if (auto* same = absl::c_find(have, dim); same != have.end() && dim.SameAs(*same)) {
      have.erase(same);
    } else if (open == nullptr) {
      open = &dim;
    } else {
      return absl::OkStatus();
    }
  }
  const int64_t wanted = Product(want).value();
  const Dim total = Product(have);
  const bool divides = open != nullptr && wanted != 0 && total.value() % wanted == 0;
  if (total.known() && (open == nullptr ? total.value() != wanted : !divides)) {
    return Invalid("cannot reshape ", ToString(input), " to ", ToString(request.shape));
  }
  if (open == nullptr || !open->name().empty()) return absl::OkStatus();
  if (total.known()) {
    *open = total.value() / wanted;
    return absl::OkStatus();
  }
  auto* dynamic = std::partition(have.begin(), have.end(), [](const Dim& d) { return d.known(); });
  if (dynamic + 1 == have.end() && Product({have.data(), have.size() - 1}) == wanted) {
    *open = *dynamic;
  }
  return absl::OkStatus();
}

absl::StatusOr<Request> Resolve(const Reshape& op, const Operands& in) {
  std::optional<Dims> dims = in.has(1) ? in.Contents(1) : Dims(op.shape.begin(), op.shape.end());
  if (!dims) return Request();
  if (dims->size() > kMaxRank) return CheckShape(Shape(*std::move(dims)));
  if (absl::c_count(*dims, Dim(-1)) > 1) return Invalid("the shape holds -1 more than once");
  const Shape& input = in.shape(0);
  Request request{.shape = Shape(*std::move(dims))};
  for (int axis = 0; axis < request.shape.rank(); ++axis) {
    Dim& dim = request.shape[axis];
    if (dim.value() == -1) dim = Dim();
    if (dim.value() != 0 || !op.zero_copies) continue;
    if (input.ranked() && axis >= input.rank()) {
      return Invalid("the shape copies axis ", axis, ", which ", ToString(input), " lacks");
    }
    dim = input.ranked() ? input[axis] : Dim();
    request.copied |= uint64_t{1} << axis;
  }
  LOWBIT_RETURN_IF_ERROR(CheckShape(request.shape));
  if (input.ranked()) LOWBIT_RETURN_IF_ERROR(Balance(input, request));
  return request;
}

// A boundary that lies before these axes of the input and of the result of a Reshape.
struct Cut {
  int from = 0;
  int to = 0;
};

// The next boundary after `cut`, towards `limit` in `direction`, with as many elements on each
// side.
std::optional<Cut> NextCut(const Shape& from, const Request& to, Cut cut, Cut limit,
                           int direction) {
  if (cut.from == limit.from || cut.to == limit.to) return std::nullopt;
  const int offset = direction < 0 ? -1 : 0;
  if (from[cut.from + offset].SameAs(to.shape[cut.to + offset]) ||
      (cut.from == cut.to && to.copies(cut.to + offset))) {
    return Cut{cut.from + direction, cut.to + direction};
  }
  int64_t have = 1;
  int64_t want = 1;
  do {
    const bool input = have < want || (have == want && to.shape[cut.to + offset].value() != 1);
    int& axis = input ? cut.from : cut.to;
    if (axis == (input ? limit.from : limit.to)) return std::nullopt;
    const Dim& dim = (input ? from : to.shape)[axis + offset];
    if (!dim.known() || dim.value() == 0) return std::nullopt;
    (input ? have : want) *= dim.value();
    axis += direction;
  } while (have != want);
  return cut;
}

// One step for each smallest group of axes that is known to keep its elements to itself.
Movement Regroups(const Shape& from, const Request& to) {
  absl::InlinedVector<Cut, 8> cuts = {Cut(), Cut{from.rank(), to.shape.rank()}};
  size_t back = 1;
  if (Product(from.dims()).value() != 0) {
    while (const std::optional<Cut> cut = NextCut(from, to, cuts[back - 1], cuts[back], 1)) {
      cuts.insert(cuts.begin() + back++, *cut);
    }
    while (const std::optional<Cut> cut = NextCut(from, to, cuts[back], cuts[back - 1], -1)) {
      cuts.insert(cuts.begin() + back, *cut);
    }
  }
  Movement movement;
  for (size_t i = 1; i < cuts.size(); ++i) {
    const int count = cuts[i].from - cuts[i - 1].from;
    Dims dims = Subrange(to.shape, cuts[i - 1].to, cuts[i].to);
    if (count == std::ssize(dims) && count <= 1 && Product(from.dims()).value() != 0) continue;
    movement.steps.emplace_back(Regroup{cuts[i - 1].to, count, std::move(dims)});
  }
  return movement;
}

Movement Permutation(Ints order) { return {.steps = {Permute{std::move(order)}}}; }

Plan PlanOf(const Flatten& op, const Operands& in) {
  LOWBIT_RETURN_IF_ERROR(in.Expect(1));
  const Shape& x = in.shape(0);
  if (!x.ranked()) return std::nullopt;
  if (op.axis != x.rank()) LOWBIT_RETURN_IF_ERROR(NormalizeAxis(op.axis, x.rank()).status());
  const int axis = FromFront(op.axis, x.rank());
  Movement movement;
  if (axis != 1) movement.steps.emplace_back(Regroup{0, axis, {Product(Subrange(x, 0, axis))}});
  if (const int rest = x.rank() - axis; rest != 1) {
    movement.steps.emplace_back(Regroup{1, rest, {Product(Subrange(x, axis, x.rank()))}});
  }
  return movement;
}

Plan PlanOf(const Squeeze& op, const Operands& in) {
  LOWBIT_RETURN_IF_ERROR(in.Expect(1, 1));
  LOWBIT_RETURN_IF_ERROR(ExpectList(in, 1));
  const Shape& x = in.shape(0);
  const std::optional<Ints> listed = in.has(1) ? in.Integers(1) : op.axes;
  if (!x.ranked() || (!listed && (in.has(1) || !x.is_static()))) return std::nullopt;
  LOWBIT_ASSIGN_OR_RETURN(const Ints axes, NormalizeAxes(listed.value_or(Ints()), x.rank()));
  Ints order;
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (listed ? !absl::c_linear_search(axes, axis) : x[axis].value() != 1) {
      order.push_back(axis);
    } else if (x[axis].known() && x[axis].value() != 1) {
      return Invalid("cannot squeeze axis ", axis, " of ", ToString(x));
    }
  }
  return Permutation(std::move(order));
}

Plan PlanOf(const Unsqueeze& op, const Operands& in) {
  LOWBIT_RETURN_IF_ERROR(in.Expect(1, 1));
  LOWBIT_RETURN_IF_ERROR(ExpectList(in, 1));
  const std::optional<Ints> listed = in.has(1) ? in.Integers(1) : op.axes;
  if (!in.shape(0).ranked() || !listed) return std::nullopt;
  if (listed->size() > kMaxRank) return Invalid("adds more than ", kMaxRank, " axes");
  const int rank = in.shape(0).rank() + static_cast<int>(listed->size());
  LOWBIT_ASSIGN_OR_RETURN(const Ints axes, NormalizeAxes(*listed, rank));
  Ints order;
  for (int axis = 0, next = 0; axis < rank; ++axis) {
    order.push_back(absl::c_linear_search(axes, axis) ? Permute::kNewAxis : next++);
  }
  return Permutation(std::move(order));
}

Plan PlanOf(const Transpose& op, const Operands& in) {
  LOWBIT_RETURN_IF_ERROR(in.Expect(1));
  const Shape& x = in.shape(0);
  if (!op.order.empty() &&
      (x.ranked() ? std::ssize(op.order) != x.rank() : op.order.size() > kMaxRank)) {
    return Invalid("an order of ", op.order.size(), " axes does not fit ", ToString(x));
  }
  LOWBIT_ASSIGN_OR_RETURN(Ints order, NormalizeAxes(op.order, static_cast<int>(op.order.size())));
  if (!x.ranked()) return std::nullopt;
  for (int axis = x.rank() - 1; op.order.empty() && axis >= 0; --axis) order.push_back(axis);
  return Permutation(std::move(order));
}

// From [batch, channels split into depth and blocks, space...] to [batch, depth, space, block...].
Ints InterleavingOrder(int spatial, bool depth_first) {
  Ints order = {0, depth_first ? 1 : spatial + 1};
  for (int i = 0; i < spatial; ++i) {
    order.insert(order.end(), {spatial + 2 + i, (depth_first ? 2 : 1) + i});
  }
  return order;
}

Plan PlanOf(const DepthToSpace& op, const Operands& in) {
  LOWBIT_RETURN_IF_ERROR(in.Expect(1));
  LOWBIT_RETURN_IF_ERROR(ExpectRankAtLeast(in, 0, 3));
  LOWBIT_RETURN_IF_ERROR(CheckPerAxis("block", {op.block}, 1, 1));
  const Shape& x = in.shape(0);
  if (!x.ranked()) return std::nullopt;
  const int spatial = x.rank() - 2;
  const Ints order = InterleavingOrder(spatial, op.depth_first);
  Dims channels(spatial, op.block);
  LOWBIT_RETURN_IF_ERROR(CheckShape(Shape(channels)));
  const int64_t volume = Product(channels).value();
  Movement movement;
  if (op.inverse) {
    for (int i = 0; i < spatial; ++i) {
      LOWBIT_ASSIGN_OR_RETURN(const Dim coarse, Quotient(x[2 + i], op.block));
      movement.steps.emplace_back(Regroup{2 + 2 * i, 1, {coarse, op.block}});
    }
    movement.steps.emplace_back(Permute{InverseOrder(order)});
    movement.steps.emplace_back(Regroup{1, spatial + 1, {Product({x[1], volume})}});
    return movement;
  }
  LOWBIT_ASSIGN_OR_RETURN(const Dim depth, Quotient(x[1], volume));
  channels.insert(op.depth_first ? channels.begin() : channels.end(), depth);
  movement.steps = {Regroup{1, 1, channels}, Permute{order}};
  for (int i = 0; i < spatial; ++i) {
    movement.steps.emplace_back(Regroup{2 + i, 2, {Product({x[2 + i], op.block})}});
  }
  return movement;
}

Plan PlanOf(const ShuffleChannels& op, const Operands& in) {
  LOWBIT_RETURN_IF_ERROR(in.Expect(1));
  LOWBIT_RETURN_IF_ERROR(CheckPerAxis("groups", {op.groups}, 1, 1));
  const Shape& x = in.shape(0);
  if (!x.ranked()) return std::nullopt;
  LOWBIT_ASSIGN_OR_RETURN(const int axis, NormalizeAxis(op.axis, x.rank()));
  LOWBIT_ASSIGN_OR_RETURN(const Dim rest, Quotient(x[axis], op.groups));
  Ints order = AxisRange(0, x.rank() + 1);
  std::swap(order[axis], order[axis + 1]);
  return Movement{
      .steps = {Regroup{axis, 1, {op.groups, rest}}, Permute{order}, Regroup{axis, 2, {x[axis]}}}};
}

absl::StatusOr<Values> Spell(const Op& op, Builder& builder, ValueSpan inputs) {
  const std::optional<Movement> movement = op.Move(builder.operands(inputs));
  if (!movement) return Unsupported(op.name(), " needs to know the rank of its input");
  return Finish(builder, Rearrange(builder, inputs[0], *movement));
}

}  // namespace

absl::StatusOr<TensorType> Identity::Infer(const Operands& in) const {
  LOWBIT_RETURN_IF_ERROR(in.Expect(1));
  return in.type(0);
}

std::optional<Movement> Identity::Move(const Operands& /*in*/, int /*result*/) const {
  return Movement();
}

std::optional<Dims> Identity::InferContents(const Operands& in) const { return in.Contents(0); }

FieldList Reshape::Fields() { return {{"shape", &shape}, {"zero_copies", &zero_copies}}; }

absl::StatusOr<TensorType> Reshape::Infer(const Operands& in) const {
  LOWBIT_RETURN_IF_ERROR(in.Expect(1, 1));
  LOWBIT_RETURN_IF_ERROR(ExpectList(in, 1));
  LOWBIT_ASSIGN_OR_RETURN(Request request, Resolve(*this, in));
  return TensorType{in.element(0), std::move(request.shape)};
}

std::optional<Movement> Reshape::Move(const Operands& in, int /*result*/) const {
  const absl::StatusOr<Request> request = Resolve(*this, in);
  if (!request.ok() || !request->shape.ranked() || !in.shape(0).ranked()) return std::nullopt;
  return Regroups(in.shape(0), *request);
}

std::optional<Dims> Reshape::InferContents(const Operands& in) const { return in.Contents(0); }

FieldList Flatten::Fields() { return {{"axis", &axis}}; }

absl::StatusOr<TensorType> Flatten::Infer(const Operands& in) const {
  LOWBIT_ASSIGN_OR_RETURN(const TensorType type, TypeAfter(PlanOf(*this, in), in));
  return TensorType{type.element, WithRank(type.shape, 2)};
}

std::optional<Movement> Flatten::Move(const Operands& in, int /*result*/) const {
  return PlanOf(*this, in).value_or(std::nullopt);
}

absl::StatusOr<Values> Flatten::Decompose(Builder& builder, ValueSpan inputs) const {
  if (axis != 1 || builder.shape(inputs[0]).ranked()) return Spell(*this, builder, inputs);
  return Finish(builder, builder.Add(Reshape{.shape = {0, -1}}, inputs));
}

FieldList Squeeze::Fields() { return {{"axes", &axes}}; }

absl::StatusOr<TensorType> Squeeze::Infer(const Operands& in) const {
  return TypeAfter(PlanOf(*this, in), in);
}

std::optional<Movement> Squeeze::Move(const Operands& in, int /*result*/) const {
  return PlanOf(*this, in).value_or(std::nullopt);
}

std::optional<Dims> Squeeze::InferContents(const Operands& in) const { return in.Contents(0); }

FieldList Unsqueeze::Fields() { return {{"axes", &axes}}; }

absl::StatusOr<TensorType> Unsqueeze::Infer(const Operands& in) const {
  return TypeAfter(PlanOf(*this, in), in);
}

std::optional<Movement> Unsqueeze::Move(const Operands& in, int /*result*/) const {
  return PlanOf(*this, in).value_or(std::nullopt);
}

std::optional<Dims> Unsqueeze::InferContents(const Operands& in) const { return in.Contents(0); }

FieldList Transpose::Fields() { return {{"order", &order}}; }

absl::StatusOr<TensorType> Transpose::Infer(const Operands& in) const {
  LOWBIT_ASSIGN_OR_RETURN(TensorType type, TypeAfter(PlanOf(*this, in), in));
  if (!order.empty()) type.shape = WithRank(type.shape, static_cast<int>(order.size()));
  return type;
}

std::optional<Movement> Transpose::Move(const Operands& in, int /*result*/) const {
  return PlanOf(*this, in).value_or(std::nullopt);
}

FieldList DepthToSpace::Fields() { return {{"block", &block}, {"depth_first", &depth_first}}; }

absl::StatusOr<TensorType> DepthToSpace::Infer(const Operands& in) const {
  return TypeAfter(PlanOf(*this, in), in);
}

std::optional<Movement> DepthToSpace::Move(const Operands& in, int /*result*/) const {
  return PlanOf(*this, in).value_or(std::nullopt);
}

absl::StatusOr<Values> DepthToSpace::Decompose(Builder& builder, ValueSpan inputs) const {
  return Spell(*this, builder, inputs);
}

FieldList ShuffleChannels::Fields() { return {{"axis", &axis}, {"groups", &groups}}; }

absl::StatusOr<TensorType> ShuffleChannels::Infer(const Operands& in) const {
  return TypeAfter(PlanOf(*this, in), in);
}

std::optional<Movement> ShuffleChannels::Move(const Operands& in, int /*result*/) const {
  return PlanOf(*this, in).value_or(std::nullopt);
}

absl::StatusOr<Values> ShuffleChannels::Decompose(Builder& builder, ValueSpan inputs) const {
  return Spell(*this, builder, inputs);
}

void AddReshapingOps(OpRegistry& registry) {
  registry.AddAll({Identity{}, Reshape{}, Flatten{}, Squeeze{}, Unsqueeze{}, Transpose{},
                   ShuffleChannels{}, DepthToSpace{}, DepthToSpace{.inverse = true}});
}

}  // namespace lowbit
