// Ops that keep every element once and change only where it stands. Axes may count from the end.
// Where an op has both an attribute and an operand for one thing, the operand, if there, wins.
#pragma once

#include "lowbit/ir/op.h"

namespace lowbit {

// (x)
struct Identity {
  static constexpr absl::string_view kName = "identity";
  static constexpr Traits kTraits = [] {
    Traits traits = Copying();
    traits.elementwise = true;
    return traits;
  }();

  absl::StatusOr<TensorType> Infer(const Operands& in) const;
  std::optional<Movement> Move(const Operands& in, int result) const;
  std::optional<Dims> InferContents(const Operands& in) const;
};

// (x, [shape]). One extent may be -1, for whatever is left.
struct Reshape {
  static constexpr absl::string_view kName = "reshape";
  static constexpr Traits kTraits = Copying();

  Ints shape;
  bool zero_copies = true;  // Whether 0 stands for the extent of x on the same axis.

  FieldList Fields();
  absl::StatusOr<TensorType> Infer(const Operands& in) const;
  std::optional<Movement> Move(const Operands& in, int result) const;
  std::optional<Dims> InferContents(const Operands& in) const;
};

// (x). A matrix whose rows span the axes before `axis`.
struct Flatten {
  static constexpr absl::string_view kName = "flatten";
  static constexpr Traits kTraits = Copying();

  int64_t axis = 1;

  FieldList Fields();
  absl::StatusOr<TensorType> Infer(const Operands& in) const;
  std::optional<Movement> Move(const Operands& in, int result) const;
  absl::StatusOr<Values> Decompose(Builder& builder, ValueSpan inputs) const;
};

// (x, [axes])
struct Squeeze {
  static constexpr absl::string_view kName = "squeeze";
  static constexpr Traits kTraits = Copying();

  std::optional<Ints> axes;  // Every axis of extent 1 if absent.

  FieldList Fields();
  absl::StatusOr<TensorType> Infer(const Operands& in) const;
  std::optional<Movement> Move(const Operands& in, int result) const;
  std::optional<Dims> InferContents(const Operands& in) const;
};

// (x, [axes]). The axes are those of the result.
struct Unsqueeze {
  static constexpr absl::string_view kName = "unsqueeze";
  static constexpr Traits kTraits = Copying();

  Ints axes;

  FieldList Fields();
  absl::StatusOr<TensorType> Infer(const Operands& in) const;
  std::optional<Movement> Move(const Operands& in, int result) const;
  std::optional<Dims> InferContents(const Operands& in) const;
};

// (x). Result axis i is axis order[i] of x. An empty order reverses the axes.
struct Transpose {
  static constexpr absl::string_view kName = "transpose";
  static constexpr Traits kTraits = Copying();

  Ints order;

  FieldList Fields();
  absl::StatusOr<TensorType> Infer(const Operands& in) const;
  std::optional<Movement> Move(const Operands& in, int result) const;
};

// (x). Named "depth_to_space", or "space_to_depth" if inverse.
struct DepthToSpace {
  static constexpr Traits kTraits = Copying();

  bool inverse = false;
  int64_t block = 1;
  bool depth_first = false;  // Channels are [depth, block...] (ONNX's CRD), not [block..., depth].

  absl::string_view name() const { return inverse ? "space_to_depth" : "depth_to_space"; }
  FieldList Fields();
  absl::StatusOr<TensorType> Infer(const Operands& in) const;
  std::optional<Movement> Move(const Operands& in, int result) const;
  absl::StatusOr<Values> Decompose(Builder& builder, ValueSpan inputs) const;
};

// (x). Views `axis` as [groups, rest] and transposes the two.
struct ShuffleChannels {
  static constexpr absl::string_view kName = "shuffle_channels";
  static constexpr Traits kTraits = Copying();

  int64_t axis = 1;
  int64_t groups = 1;

  FieldList Fields();
  absl::StatusOr<TensorType> Infer(const Operands& in) const;
  std::optional<Movement> Move(const Operands& in, int result) const;
  absl::StatusOr<Values> Decompose(Builder& builder, ValueSpan inputs) const;
};

void AddReshapingOps(OpRegistry& registry);

}  // namespace lowbit
