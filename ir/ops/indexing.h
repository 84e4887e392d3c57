// Ops that read or write at computed positions. Axes and indices may count from the end.
#pragma once

#include "lowbit/ir/op.h"

namespace lowbit {

// (x, indices). Replaces `axis` by the axes of `indices` that follow its first `batch_dims`.
// With batch axes, Move describes it by a Pick of unknown positions.
struct Gather {
  static constexpr absl::string_view kName = "gather";

  int64_t axis = 0;
  int64_t batch_dims = 0;
  bool zero_outside = false;  // Whether an index out of range gives 0, as in OpenVINO, or an error.

  FieldList Fields();
  absl::StatusOr<TensorType> Infer(const Operands& in) const;
  Traits traits() const { return Copying(/*fills=*/zero_outside); }
  std::optional<Movement> Move(const Operands& in, int result) const;
  std::optional<Dims> InferContents(const Operands& in) const;
};

// (x, indices), as ONNX's GatherElements.
struct GatherElements {
  static constexpr absl::string_view kName = "gather_elements";
  static constexpr Traits kTraits = Copying();

  int64_t axis = 0;

  FieldList Fields();
  absl::StatusOr<TensorType> Infer(const Operands& in) const;
};

// (x, indices), as ONNX's GatherND.
struct GatherNd {
  static constexpr absl::string_view kName = "gather_nd";
  static constexpr Traits kTraits = Copying();

  int64_t batch_dims = 0;

  FieldList Fields();
  absl::StatusOr<TensorType> Infer(const Operands& in) const;
};

// (x, indices, updates), as ONNX's ScatterND without a reduction.
struct ScatterNd {
  static constexpr absl::string_view kName = "scatter_nd";
  static constexpr Traits kTraits = Copying(/*fills=*/false, {0, 2});

  absl::StatusOr<TensorType> Infer(const Operands& in) const;
};

// (x, [diagonal]). Zeroes all but the upper or lower triangle of the last two axes.
struct Triangle {
  static constexpr absl::string_view kName = "triangle";
  static constexpr Traits kTraits = Copying(/*fills=*/true);

  bool upper = true;

  FieldList Fields();
  absl::StatusOr<TensorType> Infer(const Operands& in) const;
};

void AddIndexingOps(OpRegistry& registry);

}  // namespace lowbit
