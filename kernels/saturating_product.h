// Matrix products in an accumulator that saturates.
#pragma once

#include "lowbit/kernels/matrix_product.h"

namespace lowbit {

// As Multiply for integers, without a bias, but each sum is clamped to `bits` signed bits after
// every product, in the order of depth.
absl::StatusOr<Tensor> MultiplySaturating(const Evaluator& evaluator, const Products& products,
                                          int bits);

}  // namespace lowbit
