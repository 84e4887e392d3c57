#include "lowbit/ir/ops/reduction.h"

#include <algorithm>
#include <cmath>

#include "lowbit/ir/op_registry.h"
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

// Whether every window along `axis` holds an element of the input.
bool NeverAllPadding(const WindowAxis& axis) {
  if (axis.pad_begin == 0 && axis.pad_end == 0) return true;
  if (!axis.input.known() || !axis.output.known()) {
    return axis.dilation == 1 && std::max(axis.pad_begin, axis.pad_end) < axis.kernel;
  }
  for (int64_t position = 0; position < axis.output.value(); ++position) {
    const int64_t start = position * axis.stride - axis.pad_begin;
    const int64_t tap = start >= 0 ? 0 : (axis.dilation - 1 - start) / axis.dilation;
    if (tap >= axis.kernel || start + tap * axis.dilation >= axis.input.value()) return false;
  }
  return true;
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

// An axis of unknown extent is taken not to be empty.
std::optional<Interval> Reduce::Bound(const RangeQuery& in) const {
  const std::optional<double> count = CountOver(in.operands.shape(0), Axes(in.operands));
  const Interval counts = count ? Interval{*count, *count} : Interval{0, kInfinity};
  if (count == 0 || kind == Kind::kProduct) return kAnyNumber;
  if (kind == Kind::kSum) return in.Inexact(in[0] * counts, 1);
  if (kind == Kind::kMean) return in.Inexact(in[0], 1);
  if (kind != Kind::kL2) return in[0];
  return in.Inexact(Absolute(in[0]) * Interval{0, std::sqrt(counts.high)}, 1);
}

std::optional<Interval> Pool::Bound(const RangeQuery& in) const {
  if (in.result > 0) return Interval{-1, kMaxElements};
  const bool sees_data = AlwaysSeesData(in.operands.shape(0));
  if (kind == Kind::kMax) {
    return sees_data ? in[0] : Hull(in[0], IsFloat(in.type) ? -kInfinity : RangeOf(in.type).low);
  }
  return in.Inexact(sees_data && !count_padding ? in[0] : Hull(in[0], 0),
                    static_cast<double>(ElementCount(kernel)));
}

bool Pool::AlwaysSeesData(const Shape& x) const {
  if (const std::optional<WindowAxes> axes = Geometry(x))
    return std::ranges::all_of(*axes, NeverAllPadding);
  // Automatic padding is always shorter than the window.
  return window.auto_pad != Window::AutoPad::kExplicit &&
         std::ranges::all_of(window.dilations, [](int64_t dilation) { return dilation == 1; });
}

// The L2 norm is homogeneous too, but a factor would overflow its squares.
Traits Reduce::traits() const {
  if (kind == Kind::kMax || kind == Kind::kMin) return Extreme();
  const bool adds = kind == Kind::kSum || kind == Kind::kMean;
  return {.monotone = adds, .homogeneous = adds};
}

void AddReductionOps(OpRegistry& registry) {
  registry.AddAll({ArgExtreme{}, ArgExtreme{.largest = false}, Pool{}, Pool{Pool::Kind::kAverage}});
  registry.AddKinds<Reduce>(Reduce::Kind::kL2);
}

}  // namespace lowbit
