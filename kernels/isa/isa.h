// The members of Loops for the instruction set that is being compiled.
#pragma once

#include "lowbit/kernels/loops.h"
#include "lowbit/kernels/unaligned.h"

namespace lowbit::LOWBIT_ISA {

inline constexpr int64_t kCacheLine = 64;

#if defined(__AVX512F__)
inline constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
inline constexpr int kVectorBytes = 32;
#else
inline constexpr int kVectorBytes = 16;
#endif

// Asks for the line at `data + offset`, which may lie outside the array. GCC drops a call that
// only prefetches, unless it is inlined first.
[[gnu::always_inline]] inline void Prefetch(const void* data, int64_t offset) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): pointer arithmetic may not leave the array.
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(data) + offset));
}

MapLoop FindMap(Function function, Native type);

void Transpose(int width, const void* in, int64_t in_stride, int64_t rows, int64_t columns,
               void* out, int64_t out_stride, void* stage);

void WidenBounds(const double* values, int64_t count, double& low, double& high);
void AddBySign(const double* values, const double* zeros, int64_t count, double* negative,
               double* positive);
ExponentTally TallyExponents(const double* values, int64_t count, int least);

void MultiplyF32(const Product& product);
void MultiplyF64(const Product& product);
void MultiplyPairs(const Product& product);
void PairRows(const void* in, int64_t pairs, int64_t stride, void* out);

extern const Loops kLoops;

}  // namespace lowbit::LOWBIT_ISA
