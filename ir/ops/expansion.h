// Ops that make a tensor larger, or compute with its shape.
#pragma once

#include "lowbit/ir/op.h"

namespace lowbit {

// (x, shape). Broadcasts both ways, as ONNX's Expand.
struct Broadcast {
  static constexpr absl::string_view kName = "broadcast";
  static constexpr Traits kTraits = Copying();

  absl::StatusOr<TensorType> Infer(const Operands& in) const;
  std::optional<Movement> Move(const Operands& in, int result) const;
  std::optional<Dims> InferContents(const Operands& in) const;
};

// (x, repeats), with one count per axis.
struct Tile {
  static constexpr absl::string_view kName = "tile";
  static constexpr Traits kTraits = Copying();

  absl::StatusOr<TensorType> Infer(const Operands& in) const;
  std::optional<Movement> Move(const Operands& in, int result) const;
};

// (x, pads, [fill]). `pads` lists every axis's beginning, then every axis's end. Negative pads
// crop. The fill is a scalar of the type of x, and 0 if left out.
struct Pad {
  static constexpr absl::string_view kName = "pad";
  static constexpr int kFillPort = 2;

  enum class Mode : uint8_t { kConstant, kEdge, kReflect, kSymmetric, kWrap };

  Mode mode = Mode::kConstant;

  FieldList Fields();
  absl::StatusOr<TensorType> Infer(const Operands& in) const;
  Traits traits() const { return Copying(mode == Mode::kConstant, {0}, {kFillPort}); }
  std::optional<Movement> Move(const Operands& in, int result) const;
};

// (x). OpenVINO's op, named "space_to_batch", or "batch_to_space" if inverse. Each list has one
// entry per axis. `begin` and `end` are zero padding, or for the inverse what is cropped.
struct SpaceToBatch {
  bool inverse = false;
  Ints block;
  Ints begin;
  Ints end;

  absl::string_view name() const { return inverse ? "batch_to_space" : "space_to_batch"; }
  FieldList Fields();
  absl::StatusOr<TensorType> Infer(const Operands& in) const;
  Traits traits() const { return Copying(/*fills=*/!inverse); }
  std::optional<Movement> Move(const Operands& in, int result) const;
  absl::StatusOr<Values> Decompose(Builder& builder, ValueSpan inputs) const;
};

// (x). The i64 extents of axes [start, end), which may count from the end.
struct ShapeOf {
  static constexpr absl::string_view kName = "shape_of";
  static constexpr Traits kTraits = {};

  int64_t start = 0;
  std::optional<int64_t> end;

  FieldList Fields();
  absl::StatusOr<TensorType> Infer(const Operands& in) const;
  std::optional<Interval> Bound(const RangeQuery& /*in*/) const {
    return Interval{0, kMaxElements};
  }
  std::optional<Dims> InferContents(const Operands& in) const;
  absl::StatusOr<Values> Decompose(Builder& builder, ValueSpan inputs) const;
};

// (start, limit, step), all scalars.
struct Range {
  static constexpr absl::string_view kName = "range";
  static constexpr Traits kTraits = {};

  absl::StatusOr<TensorType> Infer(const Operands& in) const;
};

void AddExpansionOps(OpRegistry& registry);

}  // namespace lowbit
