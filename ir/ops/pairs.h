// Without VNNI, x86 kernels add each two products of u8 data and i8 weights in 16 bits, and
// saturate. Writers keep a runtime from getting there.
#pragma once

#include "lowbit/ir/ops/contraction.h"

namespace lowbit {

// Two products of 255 and a weight of at most this magnitude fit 16 bits.
inline constexpr int kSafeWeight = 64;

// Whether all of these i8 weights are that small. Stops reading at the first that is not.
bool PairsFit(const Tensor& weights);

// Whether each channel of the data makes one channel of the result. Kernels for that multiply in 32
// bits.
bool IsDepthwise(const Convolution& op, const Shape& weights);

}  // namespace lowbit
