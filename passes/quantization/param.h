// A scale, zero point or limit, as a rule computes with it.
#pragma once

#include <algorithm>
#include <optional>
#include <string>

#include "lowbit/ir/graph.h"

namespace lowbit {

// A small array of doubles that broadcasts as in NumPy. Every axis along which it is uniform has
// extent 1, and leading ones are dropped. Derive with these, and round once when storing.
class Param {
 public:
  using Reals = absl::InlinedVector<double, 1>;

  Param(double value = 0) : values_({value}) {}  // NOLINT(google-explicit-constructor)
  Param(Ints extents, Reals values);
  explicit Param(const Tensor& tensor);
  // Absent unless `value` is a numeric constant that is not empty.
  static std::optional<Param> Of(const Graph& graph, ValueId value);

  const Ints& extents() const { return extents_; }
  int rank() const { return static_cast<int>(extents_.size()); }
  absl::Span<const double> values() const { return values_; }
  int64_t size() const { return static_cast<int64_t>(values_.size()); }
  bool is_scalar() const { return extents_.empty(); }
  double scalar() const { return values_.front(); }
  bool Is(double value) const { return is_scalar() && scalar() == value; }

  // Axes are those of data of rank `rank`, to which this broadcasts.
  int64_t Extent(int axis, int rank) const;
  bool VariesOn(int axis, int rank) const { return Extent(axis, rank) > 1; }
  Ints ExtentsAt(int rank) const;
  // Whether it broadcasts to `shape` without enlarging it, whatever its unknown extents are.
  bool FitsIn(const Shape& shape) const;

  bool All(auto test) const { return std::ranges::all_of(values(), test); }
  bool Any(auto test) const { return std::ranges::any_of(values(), test); }
  bool IsFinite() const;
  bool IsIntegral() const;
  Interval Hull() const;

  Param Map(auto function) const {
    Reals results(values_.size());
    std::ranges::transform(values(), results.data(), function);
    return {extents_, std::move(results)};
  }
  Param RoundedTo(ElementType type) const;  // Also turns -0 into 0.
  // The extents of `a` and `b` must broadcast.
  static Param Zip(const Param& a, const Param& b, auto function) {
    if (b.is_scalar()) return a.Map([&, y = b.scalar()](double x) { return function(x, y); });
    Ints extents = BroadcastExtents(a, b);
    Reals results = a.Expand(extents);
    std::ranges::transform(results, b.Expand(extents), results.data(), function);
    return {std::move(extents), std::move(results)};
  }
  static Ints BroadcastExtents(const Param& a, const Param& b);
  // The values under `extents`, to which this broadcasts.
  Reals Expand(IntSpan extents) const;

  // Axis i of the result is axis order[i], or a new one if that is negative. It must be uniform
  // on the axes left out.
  Param Permuted(IntSpan order, int rank) const;
  Param WithoutAxes(IntSpan axes, int rank) const;
  // The slices at `positions` along `axis`, and `fill` for negative ones. There must be some.
  Param Picked(int axis, int rank, IntSpan positions, double fill = 0) const;

  // A scalar, or else a tensor of rank `rank`.
  Tensor ToTensor(ElementType type, int rank) const;

  bool operator==(const Param& other) const;

 private:
  void Collapse();
  Ints StridesAt(int rank) const;
  Reals ReadStrided(IntSpan extents, IntSpan strides) const;

  Ints extents_;
  Reals values_;
};

Param operator+(const Param& a, const Param& b);
Param operator-(const Param& a, const Param& b);
Param operator*(const Param& a, const Param& b);
Param operator/(const Param& a, const Param& b);

// How many elements a result of `a` and `b` has at most.
int64_t BroadcastSize(const Param& a, const Param& b);

std::string ToString(const Param& param);  // Shortened, for messages.

}  // namespace lowbit
