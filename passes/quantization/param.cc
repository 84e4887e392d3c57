#include "lowbit/passes/quantization/param.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "absl/strings/str_join.h"
#include "lowbit/passes/quantization/elements.h"

namespace lowbit {
namespace {

// Whether `values`, seen as [outer, extent, inner], are equal along the middle axis.
bool IsUniform(absl::Span<const double> values, int64_t extent, int64_t inner) {
  for (size_t base = 0; base < values.size(); base += extent * inner) {
    const double* first = values.data() + base;
    if (!std::equal(first + inner, first + extent * inner, first)) return false;
  }
  return true;
}

}  // namespace

Param::Param(Ints extents, Reals values)
    : extents_(std::move(extents)), values_(std::move(values)) {
  Collapse();
}

Param::Param(const Tensor& tensor) {
  if (tensor.IsUniform()) {
    values_.push_back(tensor.Real(0));
    return;
  }
  extents_ = tensor.extents();
  values_.resize(tensor.size());
  tensor.ToReals(values_.data());
  Collapse();
}

std::optional<Param> Param::Of(const Graph& graph, ValueId value) {
  const Tensor* tensor = graph.constant(value);
  if (tensor == nullptr || tensor->size() == 0 ||
      !(IsInteger(tensor->element()) || IsFloat(tensor->element()))) {
    return std::nullopt;
  }
  return Param(*tensor);
}

void Param::Collapse() {
  int64_t inner = 1;
  for (int axis = rank() - 1; axis >= 0; --axis) {
    const int64_t extent = extents_[axis];
    if (extent > 1 && IsUniform(values_, extent, inner)) {
      const int64_t outer = size() / (extent * inner);
      for (int64_t row = 1; row < outer; ++row) {
        std::copy_n(values_.begin() + row * extent * inner, inner, values_.begin() + row * inner);
      }
      values_.resize(outer * inner);
      extents_[axis] = 1;
    }
    inner *= extents_[axis];
  }
  extents_.erase(extents_.begin(), std::find_if(extents_.begin(), extents_.end(),
                                                [](int64_t extent) { return extent != 1; }));
}

int64_t Param::Extent(int axis, int rank) const {
  const int own = axis - (rank - this->rank());
  return own < 0 ? 1 : extents_[own];
}

Ints Param::ExtentsAt(int rank) const {
  Ints extents(rank);
  for (int axis = 0; axis < rank; ++axis) extents[axis] = Extent(axis, rank);
  return extents;
}

bool Param::FitsIn(const Shape& shape) const {
  if (is_scalar()) return true;
  if (!shape.ranked() || rank() > shape.rank()) return false;
  for (int axis = 0; axis < shape.rank(); ++axis) {
    const int64_t extent = Extent(axis, shape.rank());
    if (extent != 1 && !shape[axis].SameAs(extent)) return false;
  }
  return true;
}

bool Param::IsFinite() const {
  // Only the greatest exponent carries into the sign. Unlike std::isfinite, this is vectorised.
  uint64_t carries = 0;
  for (const double x : values())
    carries |= std::bit_cast<uint64_t>(std::abs(x)) + (uint64_t{1} << 52);
  return carries >> 63 == 0;
}

bool Param::IsIntegral() const { return AreWhole(values()); }

Interval Param::Hull() const {
  return is_scalar() ? Interval{scalar(), scalar()} : HullOf(values());
}

Param Param::RoundedTo(ElementType type) const {
  if (type != ElementType::kF32) return Map([&](double x) { return RoundTo(type, x) + 0.0; });
  return Map([](double x) { return static_cast<float>(x) + 0.0; });
}

Ints Param::BroadcastExtents(const Param& a, const Param& b) {
  const int rank = std::max(a.rank(), b.rank());
  Ints extents(rank);
  for (int axis = 0; axis < rank; ++axis) {
    extents[axis] = std::max(a.Extent(axis, rank), b.Extent(axis, rank));
  }
  return extents;
}

Param::Reals Param::Expand(IntSpan extents) const {
  const int64_t count = ElementCount(extents);
  if (count == size()) return values_;
  if (is_scalar()) return Reals(count, scalar());
  return ReadStrided(extents, StridesAt(static_cast<int>(extents.size())));
}

Ints Param::StridesAt(int rank) const {
  Ints strides(rank);
  int64_t stride = 1;
  for (int axis = rank - 1; axis >= 0; --axis) {
    strides[axis] = VariesOn(axis, rank) ? stride : 0;
    stride *= Extent(axis, rank);
  }
  return strides;
}

Param::Reals Param::ReadStrided(IntSpan extents, IntSpan strides) const {
  Reals values(ElementCount(extents));
  Ints position(extents.size());
  int64_t source = 0;
  for (double& value : values) {
    value = values_[source];
    for (int axis = static_cast<int>(extents.size()) - 1; axis >= 0; --axis) {
      source += strides[axis];
      if (++position[axis] < extents[axis]) break;
      source -= strides[axis] * std::exchange(position[axis], 0);
    }
  }
  return values;
}

Param Param::Permuted(IntSpan order, int rank) const {
  const Ints own_strides = StridesAt(rank);
  Ints extents;
  Ints strides;
  for (const int64_t axis : order) {
    extents.push_back(axis < 0 ? 1 : Extent(static_cast<int>(axis), rank));
    strides.push_back(axis < 0 ? 0 : own_strides[axis]);
  }
  Reals values = ReadStrided(extents, strides);
  return {std::move(extents), std::move(values)};
}

Param Param::WithoutAxes(IntSpan axes, int rank) const {
  Ints kept;
  for (int axis = 0; axis < rank; ++axis) {
    if (std::find(axes.begin(), axes.end(), axis) == axes.end()) kept.push_back(axis);
  }
  return Permuted(kept, rank);
}

Param Param::Picked(int axis, int rank, IntSpan positions, double fill) const {
  Ints extents = ExtentsAt(rank);
  const int64_t extent = std::exchange(extents[axis], static_cast<int64_t>(positions.size()));
  const int64_t inner = ElementCount(IntSpan(extents).subspan(axis + 1));
  Reals values;
  values.reserve(ElementCount(extents));
  for (int64_t base = 0; base < size(); base += extent * inner) {
    for (const int64_t position : positions) {
      if (position < 0) {
        values.insert(values.end(), inner, fill);
      } else {
        const double* first = values_.data() + base + (extent == 1 ? 0 : position * inner);
        values.insert(values.end(), first, first + inner);
      }
    }
  }
  return {std::move(extents), std::move(values)};
}

Tensor Param::ToTensor(ElementType type, int rank) const {
  return Tensor::FromReals(type, is_scalar() ? Ints() : ExtentsAt(rank), values_);
}

bool Param::operator==(const Param& other) const {
  return extents_ == other.extents_ && values_ == other.values_;
}

Param operator+(const Param& a, const Param& b) { return Param::Zip(a, b, std::plus<>()); }
Param operator-(const Param& a, const Param& b) { return Param::Zip(a, b, std::minus<>()); }
Param operator*(const Param& a, const Param& b) { return Param::Zip(a, b, std::multiplies<>()); }
Param operator/(const Param& a, const Param& b) { return Param::Zip(a, b, std::divides<>()); }

int64_t BroadcastSize(const Param& a, const Param& b) {
  return ElementCount(Param::BroadcastExtents(a, b));
}

std::string ToString(const Param& param) {
  constexpr int64_t kShown = 4;
  if (param.is_scalar()) return absl::StrCat(param.scalar());
  return absl::StrCat("[", absl::StrJoin(param.values().subspan(0, kShown), ", "),
                      param.size() > kShown ? ", ...]" : "]");
}

}  // namespace lowbit
