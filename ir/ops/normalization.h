// Normalizations of floats, each defined by its decomposition. Axes may count from the end.
#pragma once

#include "lowbit/ir/op.h"

namespace lowbit {

// (x). Named "softmax" or "log_softmax".
struct Softmax {
  static constexpr Traits kTraits = {.needs_reals = true};

  bool log = false;
  int64_t axis = -1;

  absl::string_view name() const { return log ? "log_softmax" : "softmax"; }
  FieldList Fields();
  absl::StatusOr<TensorType> Infer(const Operands& in) const;
  std::optional<Interval> Bound(const RangeQuery& in) const;
  absl::StatusOr<Values> Decompose(Builder& builder, ValueSpan inputs) const;
};

// (x). x less its mean, over sqrt(variance + epsilon) or sqrt(variance) + epsilon.
struct Mvn {
  static constexpr absl::string_view kName = "mvn";

  Ints axes;
  bool normalize_variance = true;
  double epsilon = 0;
  bool epsilon_outside_root = false;

  FieldList Fields();
  absl::StatusOr<TensorType> Infer(const Operands& in) const;
  std::optional<Interval> Bound(const RangeQuery& in) const;
  absl::StatusOr<Values> Decompose(Builder& builder, ValueSpan inputs) const;
};

// (x). x over sqrt(sum(x * x) + epsilon), or over sqrt(max(sum(x * x), epsilon)).
struct NormalizeL2 {
  static constexpr absl::string_view kName = "normalize_l2";

  Ints axes;
  double epsilon = 0;
  bool epsilon_is_floor = false;

  FieldList Fields();
  absl::StatusOr<TensorType> Infer(const Operands& in) const;
  absl::StatusOr<Values> Decompose(Builder& builder, ValueSpan inputs) const;
};

// (x, scale, [bias]). Normalizes over `axis` and all later axes.
struct LayerNorm {
  static constexpr absl::string_view kName = "layer_norm";
  static constexpr Traits kTraits = {.needs_reals = true, .needs_f32 = true};

  int64_t axis = -1;
  double epsilon = 1e-5;

  FieldList Fields();
  absl::StatusOr<TensorType> Infer(const Operands& in) const;
  absl::StatusOr<Values> Decompose(Builder& builder, ValueSpan inputs) const;
};

// (x, scale). x over its root mean square along `axis` and all later axes, times the scale.
struct RmsNorm {
  static constexpr absl::string_view kName = "rms_norm";
  static constexpr Traits kTraits = LayerNorm::kTraits;

  int64_t axis = -1;
  double epsilon = 1e-5;

  FieldList Fields();
  absl::StatusOr<TensorType> Infer(const Operands& in) const;
  absl::StatusOr<Values> Decompose(Builder& builder, ValueSpan inputs) const;
};

// (x, scale, bias, mean, variance), with one parameter per position of axis 1.
struct BatchNorm {
  static constexpr absl::string_view kName = "batch_norm";

  double epsilon = 1e-5;

  FieldList Fields();
  absl::StatusOr<TensorType> Infer(const Operands& in) const;
  absl::StatusOr<Values> Decompose(Builder& builder, ValueSpan inputs) const;
};

// (x, scale, bias). Normalizes each channel of each sample over its spatial axes.
struct InstanceNorm {
  static constexpr absl::string_view kName = "instance_norm";
  static constexpr Traits kTraits = {.needs_reals = true, .needs_f32 = true};

  double epsilon = 1e-5;

  FieldList Fields();
  absl::StatusOr<TensorType> Infer(const Operands& in) const;
  absl::StatusOr<Values> Decompose(Builder& builder, ValueSpan inputs) const;
};

void AddNormalizationOps(OpRegistry& registry);

}  // namespace lowbit
