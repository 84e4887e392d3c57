#include "lowbit/ir/ops/indexing.h"

#include "lowbit/ir/op_registry.h"
#include "lowbit/ir/ops/inference.h"

namespace lowbit {
namespace {

absl::Status ExpectIndexed(const Operands& in, int operands) {
  LOWBIT_RETURN_IF_ERROR(in.Expect(operands));
  LOWBIT_RETURN_IF_ERROR(ExpectRankAtLeast(in, 0, 1));
  return ExpectElements(in, 1, kIntegers);
}

absl::Status CheckBatch(const Operands& in, int64_t batch_dims, int most) {
  bool fits = batch_dims >= 0 && batch_dims <= most;
  for (int axis = 0; fits && axis < batch_dims; ++axis) {
    fits = Merge(in.shape(0)[axis], in.shape(1)[axis]).ok();
  }
  if (fits) return absl::OkStatus();
  return Invalid("data ", ToString(in.shape(0)), " and indices ", ToString(in.shape(1)),
                 " cannot share ", batch_dims, " batch axes");
}

absl::Status AddPositions(Pick& pick, const Ints& indices, int64_t extent, bool zero_outside) {
  pick.runs.emplace();
  pick.fills = false;
  for (const int64_t index : indices) {
    const bool outside = index < -extent || index >= extent;
    if (outside && !zero_outside) {
      return Invalid("index ", index, " is outside axis ", pick.axis, " of extent ", extent);
    }
    pick.fills |= outside;
    AppendPosition(*pick.runs, outside ? Pick::Run::kFill : index + (index < 0 ? extent : 0));
  }
  return absl::OkStatus();
}

Plan PlanOf(const Gather& op, const Operands& in) {
  LOWBIT_RETURN_IF_ERROR(ExpectIndexed(in, 2));
  const Shape& x = in.shape(0);
  const Shape& indices = in.shape(1);
  if (!x.ranked() || !indices.ranked()) return std::nullopt;
  LOWBIT_ASSIGN_OR_RETURN(const int axis, NormalizeAxis(op.axis, x.rank()));
  const int64_t batch = op.batch_dims < 0 ? op.batch_dims + indices.rank() : op.batch_dims;
  LOWBIT_RETURN_IF_ERROR(CheckBatch(in, batch, std::min(axis, indices.rank())));

  Dims dims = Subrange(indices, static_cast<int>(batch), indices.rank());
  Pick pick{.axis = axis, .extent = Product(dims), .fills = op.zero_outside};
  if (batch == 0 && x[axis].known()) {
    const std::optional<Ints> known =
        in.constant(1) ? in.constant(1)->ToIntegers() : in.Integers(1);
    if (known) LOWBIT_RETURN_IF_ERROR(AddPositions(pick, *known, x[axis].value(), op.zero_outside));
  }
  Movement movement;
  movement.steps.emplace_back(std::move(pick));
  if (dims.size() != 1) movement.steps.emplace_back(Regroup{axis, 1, std::move(dims)});
  return movement;
}

// The shape of what the index tuples of GatherNd or ScatterNd address.
absl::StatusOr<Shape> AddressedShape(const Operands& in, int64_t batch_dims) {
  LOWBIT_RETURN_IF_ERROR(ExpectRankAtLeast(in, 1, 1));
  const Shape& x = in.shape(0);
  const Shape& indices = in.shape(1);
  if (!x.ranked() || !indices.ranked()) return Shape::Unranked();
  LOWBIT_RETURN_IF_ERROR(CheckBatch(in, batch_dims, std::min(x.rank(), indices.rank()) - 1));
  const Dim& depth = indices[indices.rank() - 1];
  if (!depth.known()) return Shape::Unranked();
  if (batch_dims + depth.value() > x.rank()) {
    return Invalid("indices ", ToString(indices), " address more axes than ", ToString(x), " has");
  }
  Shape shape(Subrange(indices, 0, indices.rank() - 1));
  for (int64_t axis = batch_dims + depth.value(); axis < x.rank(); ++axis) shape.push_back(x[axis]);
  return shape;
}

}  // namespace

FieldList Gather::Fields() {
  return {{"axis", &axis}, {"batch_dims", &batch_dims}, {"zero_outside", &zero_outside}};
}

absl::StatusOr<TensorType> Gather::Infer(const Operands& in) const {
  return TypeAfter(PlanOf(*this, in), in);
}

std::optional<Movement> Gather::Move(const Operands& in, int /*result*/) const {
  return PlanOf(*this, in).value_or(std::nullopt);
}

std::optional<Dims> Gather::InferContents(const Operands& in) const {
  return ContentsAfter(Move(in, 0), in);
}

FieldList GatherElements::Fields() { return {{"axis", &axis}}; }

absl::StatusOr<TensorType> GatherElements::Infer(const Operands& in) const {
  LOWBIT_RETURN_IF_ERROR(ExpectIndexed(in, 2));
  const Shape& x = in.shape(0);
  if (!x.ranked()) return TensorType{in.element(0), in.shape(1)};
  LOWBIT_ASSIGN_OR_RETURN(const int gathered, NormalizeAxis(axis, x.rank()));
  Shape shape = Shape::OfRank(x.rank());
  LOWBIT_RETURN_IF_ERROR(MergeShape(in, 1, shape));
  for (int other = 0; other < x.rank(); ++other) {
    if (other != gathered && x[other].known() && shape[other].value() > x[other].value()) {
      return Invalid("indices ", ToString(shape), " exceed ", ToString(x), " along axis ", other);
    }
  }
  return TensorType{in.element(0), std::move(shape)};
}

FieldList GatherNd::Fields() { return {{"batch_dims", &batch_dims}}; }

absl::StatusOr<TensorType> GatherNd::Infer(const Operands& in) const {
  LOWBIT_RETURN_IF_ERROR(ExpectIndexed(in, 2));
  LOWBIT_ASSIGN_OR_RETURN(Shape shape, AddressedShape(in, batch_dims));
  return TensorType{in.element(0), std::move(shape)};
}

absl::StatusOr<TensorType> ScatterNd::Infer(const Operands& in) const {
  LOWBIT_RETURN_IF_ERROR(ExpectIndexed(in, 3));
  LOWBIT_ASSIGN_OR_RETURN(const ElementType element, CommonElement(in, {0, 2}));
  LOWBIT_ASSIGN_OR_RETURN(Shape updates, AddressedShape(in, 0));
  LOWBIT_RETURN_IF_ERROR(MergeShape(in, 2, updates));
  return TensorType{element, in.shape(0)};
}

FieldList Triangle::Fields() { return {{"upper", &upper}}; }

absl::StatusOr<TensorType> Triangle::Infer(const Operands& in) const {
  LOWBIT_RETURN_IF_ERROR(in.Expect(1, 1));
  LOWBIT_RETURN_IF_ERROR(ExpectRankAtLeast(in, 0, 2));
  LOWBIT_RETURN_IF_ERROR(ExpectElements(in, 1, kIntegers));
  LOWBIT_RETURN_IF_ERROR(ExpectScalar(in, 1));
  return in.type(0);
}

void AddIndexingOps(OpRegistry& registry) {
  registry.AddAll({Gather{}, GatherElements{}, GatherNd{}, ScatterNd{}, Triangle{}});
}

}  // namespace lowbit
