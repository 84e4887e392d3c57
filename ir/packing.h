// Other views of the codes in a tensor. None reads the tensor before it is read itself.
#pragma once

#include "lowbit/ir/tensor.h"

namespace lowbit {

// The same bytes as other elements, which must fill as many.
Tensor Reinterpreted(const Tensor& tensor, ElementType type, IntSpan extents);

// Codes of 8 bits or fewer, with their last axis cut to `length` or filled up with zero bits.
Tensor WithRowLength(const Tensor& codes, int64_t length);

// Codes of 4 bits, with the two in each byte exchanged.
Tensor WithHalvesSwapped(const Tensor& codes);

// The one element of `single`, at every position.
Tensor Repeated(const Tensor& single, IntSpan extents);

// The f32 value of each code of a type of 4 or 8 bits, in the order of the codes.
Tensor LevelsOf(ElementType type);

}  // namespace lowbit
