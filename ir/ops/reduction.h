// Ops that combine elements along axes or within windows. Axes may count from the end.
#pragma once

#include "lowbit/ir/ops/window.h"

namespace lowbit {

// (x, [axes]). Named "reduce_sum" and so on. The operand, if there, replaces the attribute.
struct Reduce {
  enum class Kind : uint8_t { kSum, kMean, kMax, kMin, kProduct, kL2 };

  Kind kind = Kind::kSum;
  std::optional<Ints> axes;  // All if absent, none if empty.
  bool keep_dims = false;
  bool global_pool = false;  // Whether the source spelt it as one. It changes no value.

  // Ascending, each in [0, rank). Absent if the rank or the axes are not known.
  std::optional<Ints> Axes(const Operands& in) const;

  absl::string_view name() const;
  FieldList Fields();
  absl::StatusOr<TensorType> Infer(const Operands& in) const;
  std::optional<Interval> Bound(const RangeQuery& in) const;
  Traits traits() const;
  std::optional<Dims> InferContents(const Operands& in) const;
};

// (x). The i64 position of the first or last extreme element. Named "arg_max" or "arg_min".
struct ArgExtreme {
  static constexpr Traits kTraits = {};

  bool largest = true;
  int64_t axis = 0;
  bool keep_dims = false;
  bool last = false;

  absl::string_view name() const { return largest ? "arg_max" : "arg_min"; }
  FieldList Fields();
  absl::StatusOr<TensorType> Infer(const Operands& in) const;
  std::optional<Interval> Bound(const RangeQuery& /*in*/) const {
    return Interval{0, kMaxElements};
  }
};

// (x). Named "max_pool" or "avg_pool". Padding never wins a maximum.
struct Pool {
  enum class Kind : uint8_t { kMax, kAverage };

  Kind kind = Kind::kMax;
  Ints kernel;
  Window window;
  bool ceil_mode = false;      // Keeps a last partial window, unless it starts in the end padding.
  bool count_padding = false;  // Whether an average counts padding. It never counts an overhang.
  bool with_indices = false;   // Whether a second, i64 result holds each maximum's flat position.

  std::optional<WindowAxes> Geometry(const Shape& x) const;
  // Whether it is sure that no window holds only padding.
  bool AlwaysSeesData(const Shape& x) const;

  absl::string_view name() const { return kind == Kind::kMax ? "max_pool" : "avg_pool"; }
  FieldList Fields();
  absl::StatusOr<ResultTypes> Infer(const Operands& in) const;
  std::optional<Interval> Bound(const RangeQuery& in) const;
  Traits traits() const {
    return kind == Kind::kMax ? Extreme() : Traits{.monotone = true, .homogeneous = true};
  }
};

void AddReductionOps(OpRegistry& registry);

}  // namespace lowbit
