// Sums of products: the layers that lowering makes integer.
//
// MatMul and Convolution compute the sum of (a - a_zero) * (b - b_zero). A zero point broadcasts
// to its operand and does not vary along the sum. `type` is the type of the sum and the result:
// u8 * i8 -> i32 is an ordinary MatMul. If it is unknown, it is the type of the operands.
#pragma once

#include "lowbit/ir/ops/window.h"

namespace lowbit {

// (a, b, [a_zero], [b_zero]). As NumPy's matmul, after transposing the last two axes where asked.
struct MatMul {
  static constexpr absl::string_view kName = "matmul";
  static constexpr int kFirstZeroPort = 2;
  static constexpr Traits kTraits = {.data = {0, 1}};

  bool transpose_a = false;
  bool transpose_b = false;
  ElementType type = ElementType::kUnknown;

  FieldList Fields();
  absl::StatusOr<TensorType> Infer(const Operands& in) const;
  // Converts the operands to `type` and subtracts their zero points first.
  absl::StatusOr<Values> Decompose(Builder& builder, ValueSpan inputs) const;
};

// (x, weights, [bias], [x_zero], [weights_zero]). Weights are [out, in / groups, kernel...], or
// [in, out / groups, kernel...] if transposed. The bias is [out], of the result's type. x_zero is a
// scalar or per channel, and padding reads it.
struct Convolution {
  static constexpr int kBiasPort = 2;
  static constexpr int kFirstZeroPort = 3;
  static constexpr Traits kTraits = {.data = {0, 1}};

  bool transposed = false;  // Named "deconvolution" then, else "convolution".
  Window window;
  int64_t groups = 1;
  Ints output_padding;  // Only if transposed: added to the end of each spatial axis.
  Ints output_extents;  // Only if transposed: spatial extents that decide the pads, as in ONNX.
  ElementType type = ElementType::kUnknown;

  std::optional<WindowAxes> Geometry(const Shape& x, const Shape& weights) const;

  absl::string_view name() const { return transposed ? "deconvolution" : "convolution"; }
  FieldList Fields();
  absl::StatusOr<TensorType> Infer(const Operands& in) const;
  // Converts the operands to `type` and subtracts their zero points first, and adds the bias after.
  absl::StatusOr<Values> Decompose(Builder& builder, ValueSpan inputs) const;
};

// (a, b, [c]). alpha * a * b + beta * c, of matrices.
struct Gemm {
  static constexpr absl::string_view kName = "gemm";
  static constexpr Traits kTraits = {.data = {0, 1}};

  bool transpose_a = false;
  bool transpose_b = false;
  double alpha = 1;
  double beta = 1;

  FieldList Fields();
  absl::StatusOr<TensorType> Infer(const Operands& in) const;
  absl::StatusOr<Values> Decompose(Builder& builder, ValueSpan inputs) const;
};

// The operands of the next two ops.
namespace requantized {
enum Port : uint8_t { kA, kAScale, kAZero, kB, kBScale, kBZero, kScale, kZero, kBias };
}  // namespace requantized

// These are an i32 contraction, a Dequantize by a_scale * b_scale and a Quantize in one,
// with the operands and shapes of ONNX's QLinearMatMul and QLinearConv.

// (a, a_scale, a_zero, b, b_scale, b_zero, scale, zero)
struct RequantizedMatMul {
  static constexpr absl::string_view kName = "requantized_matmul";
  static constexpr Traits kTraits = {.data = {0, requantized::kB}};

  absl::StatusOr<TensorType> Infer(const Operands& in) const;
  absl::StatusOr<Values> Decompose(Builder& builder, ValueSpan inputs) const;
};

// (x, x_scale, x_zero, weights, weights_scale, weights_zero, scale, zero, [i32 bias])
struct RequantizedConvolution {
  static constexpr absl::string_view kName = "requantized_convolution";
  static constexpr Traits kTraits = {.data = {0, requantized::kB}};

  Window window;
  int64_t groups = 1;

  FieldList Fields();
  absl::StatusOr<TensorType> Infer(const Operands& in) const;
  absl::StatusOr<Values> Decompose(Builder& builder, ValueSpan inputs) const;
};

// Whether `op` is one of the ops in this file.
bool IsContraction(const Op& op);

void AddContractionOps(OpRegistry& registry);

}  // namespace lowbit
