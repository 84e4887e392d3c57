// Ops that cut or join tensors. Axes may count from the end.
#pragma once

#include "lowbit/ir/op.h"

namespace lowbit {

// (x, starts, ends, [axes], [steps]), as ONNX's Slice.
struct Slice {
  static constexpr absl::string_view kName = "slice";
  static constexpr Traits kTraits = Copying();

  absl::StatusOr<TensorType> Infer(const Operands& in) const;
  std::optional<Movement> Move(const Operands& in, int result) const;
  std::optional<Dims> InferContents(const Operands& in) const;
};

// (x, begins, ends, [strides]), as OpenVINO's StridedSlice. Each mask is a list of 0 and 1.
struct StridedSlice {
  static constexpr absl::string_view kName = "strided_slice";
  static constexpr Traits kTraits = Copying();

  Ints begin_mask;
  Ints end_mask;
  Ints new_axis_mask;
  Ints shrink_axis_mask;
  Ints ellipsis_mask;

  FieldList Fields();
  absl::StatusOr<TensorType> Infer(const Operands& in) const;
  std::optional<Movement> Move(const Operands& in, int result) const;
  std::optional<Dims> InferContents(const Operands& in) const;
  absl::StatusOr<Values> Decompose(Builder& builder, ValueSpan inputs) const;
};

// (x) -> `count` parts of one extent, rounded up; the last may be shorter.
struct Split {
  static constexpr absl::string_view kName = "split";
  static constexpr Traits kTraits = Copying();

  int64_t axis = 0;
  int64_t count = 1;

  FieldList Fields();
  absl::StatusOr<ResultTypes> Infer(const Operands& in) const;
  std::optional<Movement> Move(const Operands& in, int result) const;
};

// (x, lengths) -> `count` parts. One length may be -1, for whatever is left.
struct VariadicSplit {
  static constexpr absl::string_view kName = "variadic_split";
  static constexpr Traits kTraits = Copying();

  int64_t axis = 0;
  int64_t count = 1;

  FieldList Fields();
  absl::StatusOr<ResultTypes> Infer(const Operands& in) const;
  std::optional<Movement> Move(const Operands& in, int result) const;
};

// (x...)
struct Concat {
  static constexpr absl::string_view kName = "concat";
  static constexpr Traits kTraits = Copying(/*fills=*/false, PortMask::All());

  int64_t axis = 0;

  FieldList Fields();
  absl::StatusOr<TensorType> Infer(const Operands& in) const;
  std::optional<Movement> Move(const Operands& in, int result) const;
  std::optional<Dims> InferContents(const Operands& in) const;
};

void AddSlicingOps(OpRegistry& registry);

}  // namespace lowbit
