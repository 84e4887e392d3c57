#include "lowbit/ir/ops/reduction.h"

#include <algorithm>

#include "lowbit/ir/ops/inference.h"

namespace lowbit {
namespace {

Shape ReducedShape(const Shape& shape, IntSpan axes, bool keep_dims) {
  Shape result;
  for (int axis = 0; axis < shape.rank(); ++axis) {
    if (std::count(axes.begin(), axes.end(), axis) == 0) {
      result.push_back(shape[axis]);
    } else if (keep_dims) {
      result.push_back(1);
    }
  }
  return result;
}

absl::StatusOr<std::optional<Ints>> CheckedAxes(const Reduce& op, const Operands& in) {
  const Shape& x = in.shape(0);
  if (!x.ranked()) return std::nullopt;
  const std::optional<Ints> listed =
      in.has(1) ? in.Integers(1) : op.axes.value_or(AxisRange(0, x.rank()));
  if (!listed) return std::nullopt;
  LOWBIT_ASSIGN_OR_RETURN(Ints axes, NormalizeAxes(*listed, x.rank()));
  std::sort(axes.begin(), axes.end());
  return axes;
}

std::optional<WindowAxis> AxisGeometry(const Pool& op, int index, const Shape& x) {
  return Slide(DeclaredWindow(op.window, index, op.kernel[index], x[index + 2]), op.window.auto_pad,
               op.ceil_mode);
}

}  // namespace

std::optional<Ints> Reduce::Axes(const Operands& in) const {
  return CheckedAxes(*this, in).value_or(std::nullopt);
}

absl::string_view Reduce::name() const {
  static constexpr absl::string_view kNames[] = {"reduce_sum", "reduce_mean",    "reduce_max",
                                                 "reduce_min", "reduce_product", "reduce_l2"};
  return kNames[static_cast<int>(kind)];
}

FieldList Reduce::Fields() {
  return {{"axes", &axes}, {"keep_dims", &keep_dims}, {"global_pool", &global_pool}};
}

absl::StatusOr<TensorType> Reduce::Infer(const Operands& in) const {
  LOWBIT_RETURN_IF_ERROR(in.Expect(1, 1));
  LOWBIT_RETURN_IF_ERROR(ExpectList(in, 1));
  if (in.element(0) != ElementType::kBool || (kind != Kind::kMax && kind != Kind::kMin)) {
    LOWBIT_RETURN_IF_ERROR(ExpectElements(in, 0, kNumbers));
  }
  const Shape& x = in.shape(0);
  LOWBIT_ASSIGN_OR_RETURN(const std::optional<Ints> reduced, CheckedAxes(*this, in));
  TensorType type = {in.element(0)};
  if (reduced) {
    type.shape = ReducedShape(x, *reduced, keep_dims);
  } else if (keep_dims && x.ranked()) {
    type.shape = Shape::OfRank(x.rank());
  } else if (!keep_dims && !axes && !in.has(1)) {
    type.shape = Shape();
  }
  return type;
}

std::optional<Dims> Reduce::InferContents(const Operands& in) const {
  if (kind != Kind::kProduct || in.element(0) != ElementType::kI64 || Axes(in) != Ints{0}) {
    return std::nullopt;
  }
  const std::optional<Dims> factors = in.Contents(0);
  if (!factors || !CheckShape(Shape(*factors)).ok()) return std::nullopt;
  return Dims{Product(*factors)};
}

FieldList ArgExtreme::Fields() {
  return {{"axis", &axis}, {"keep_dims", &keep_dims}, {"last", &last}};
}

absl::StatusOr<TensorType> ArgExtreme::Infer(const Operands& in) const {
  LOWBIT_RETURN_IF_ERROR(in.Expect(1));
  LOWBIT_RETURN_IF_ERROR(ExpectElements(in, 0, kNumbers));
  const Shape& x = in.shape(0);
  if (!x.ranked()) return TensorType{ElementType::kI64};
  LOWBIT_ASSIGN_OR_RETURN(const int searched, NormalizeAxis(axis, x.rank()));
  if (x[searched].value() == 0) return Invalid("axis ", searched, " of ", ToString(x), " is empty");
  return TensorType{ElementType::kI64, ReducedShape(x, {searched}, keep_dims)};
}

std::optional<WindowAxes> Pool::Geometry(const Shape& x) const {
  const int spatial = static_cast<int>(kernel.size());
  const Shape data = WithRank(x, spatial + 2);
  WindowAxes axes;
  for (int index = 0; index < spatial; ++index) {
    std::optional<WindowAxis> axis = AxisGeometry(*this, index, data);
    if (!axis) return std::nullopt;
    axes.push_back(*std::move(axis));
  }
  return axes;
}

FieldList Pool::Fields() {
  FieldList fields = window.Fields();
  fields.insert(fields.begin(), {"kernel", &kernel});
  fields.insert(fields.end(), {{"ceil_mode", &ceil_mode},
                               {"count_padding", &count_padding},
                               {"with_indices", &with_indices}});
  return fields;
}

absl::StatusOr<ResultTypes> Pool::Infer(const Operands& in) const {
  LOWBIT_RETURN_IF_ERROR(in.Expect(1));
  LOWBIT_RETURN_IF_ERROR(ExpectElements(in, 0, kNumbers));
  if (kernel.empty()) return Invalid("needs a kernel");
  if (with_indices && kind != Kind::kMax) return Invalid("an average has no indices");
  const int spatial = static_cast<int>(kernel.size());
  LOWBIT_RETURN_IF_ERROR(CheckPerAxis("kernel", kernel, spatial, 1));
  LOWBIT_RETURN_IF_ERROR(CheckWindow(window, spatial));
  Shape shape = Shape::OfRank(spatial + 2);
  LOWBIT_RETURN_IF_ERROR(MergeShape(in, 0, shape));
  for (int index = 0; index < spatial; ++index) {
    LOWBIT_ASSIGN_OR_RETURN(shape[index + 2], OutputOf(AxisGeometry(*this, index, shape)));
  }
  ResultTypes types = {{in.element(0), shape}};
  if (with_indices) types.push_back({ElementType::kI64, shape});
  return types;
}

}  // namespace lowbit
