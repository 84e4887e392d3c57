// Products of blocks that fit a core's cache.
#include "lowbit/kernels/isa/isa.h"

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace lowbit::LOWBIT_ISA {
namespace {

template <typename T>
struct Lanes {
  using Vector [[gnu::vector_size(kVectorBytes)]] = T;
};

// Each lane holds two i16, or a sum that wraps.
using Pairs = Lanes<uint32_t>::Vector;

// The dot product of the pairs in each lane.
Pairs Times(Pairs a, Pairs b) {
#if defined(__AVX512F__)
  return Pairs(_mm512_madd_epi16(__m512i(a), __m512i(b)));
#elif defined(__AVX2__)
  return Pairs(_mm256_madd_epi16(__m256i(a), __m256i(b)));
#elif defined(__x86_64__)
  return Pairs(_mm_madd_epi16(__m128i(a), __m128i(b)));
#elif defined(__aarch64__)
  const auto x = int16x8_t(a);
  const auto y = int16x8_t(b);
  return Pairs(vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y)));
#else
  using Signed = Lanes<int32_t>::Vector;
  return Pairs((Signed(a << 16) >> 16) * (Signed(b << 16) >> 16)) +
         Pairs((Signed(a) >> 16) * (Signed(b) >> 16));
#endif
}

template <typename Vector>
Vector Times(Vector a, Vector b) {
  return a * b;
}

template <typename T>
struct OrderedProduct {
  using Vector = typename Lanes<T>::Vector;
  static constexpr int64_t kLanes = kVectorBytes / sizeof(T);
  // Six rows of this many vectors fill the registers.
  static constexpr int kWide = kVectorBytes == 64 ? 4 : 2;

  template <int kRows, int kVectors>
  static void Tile(const Product& product, int64_t row, int64_t column) {
    constexpr int64_t kWidth = sizeof(T);
    const int64_t a_stride = product.a_stride;
    const int64_t b_stride = product.b_stride * kWidth;
    const int64_t c_stride = product.c_stride * kWidth;
    const char* a = static_cast<const char*>(product.a) + row * a_stride * kWidth;
    const char* b = static_cast<const char*>(product.b) + column * kWidth;
    char* c = static_cast<char*>(product.c) + row * c_stride + column * kWidth;
    const auto each = [](auto visit) {
#pragma GCC unroll 8
      for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 8
        for (int j = 0; j < kVectors; ++j) visit(i, j);
      }
    };
    Vector sums[kRows][kVectors];
    each([&](int i, int j) {
      sums[i][j] = product.accumulate ? LoadAt<Vector>(c + i * c_stride, j) : Vector{};
    });
    for (int64_t k = 0; k < product.depth; ++k) {
      each([&](int i, int j) {
        // Taking away 0 fills the lanes, and keeps the sign of a zero.
        const Vector factor = LoadAt<T>(a, i * a_stride + k) - Vector{};
        sums[i][j] += Times(factor, LoadAt<Vector>(b + k * b_stride, j));
      });
    }
    each([&](int i, int j) { StoreAt(c + i * c_stride, j, sums[i][j]); });
  }

  template <int kRows>
  static void Rows(const Product& product, int64_t row) {
    int64_t column = 0;
    for (; column + (kWide - 1) * kLanes < product.columns; column += kWide * kLanes) {
      Tile<kRows, kWide>(product, row, column);
    }
    for (; column < product.columns; column += kLanes) Tile<kRows, 1>(product, row, column);
  }

  static void Multiply(const Product& product) {
    int64_t row = 0;
    for (; row + 6 <= product.rows; row += 6) Rows<6>(product, row);
    for (; row + 2 <= product.rows; row += 2) Rows<2>(product, row);
    if (row < product.rows) Rows<1>(product, row);
  }
};

}  // namespace

void MultiplyF32(const Product& product) { OrderedProduct<float>::Multiply(product); }
void MultiplyF64(const Product& product) { OrderedProduct<double>::Multiply(product); }
void MultiplyPairs(const Product& product) { OrderedProduct<uint32_t>::Multiply(product); }

void PairRows(const void* __restrict in, int64_t pairs, int64_t stride, void* __restrict out) {
  for (int64_t pair = 0; pair < pairs; ++pair) {
    for (int64_t column = 0; column < stride; column += kLoopBlock) {
      for (int64_t i = column; i < column + kLoopBlock; ++i) {
        const uint32_t first = LoadAt<uint16_t>(in, 2 * pair * stride + i);
        const uint32_t second = LoadAt<uint16_t>(in, (2 * pair + 1) * stride + i);
        StoreAt(out, pair * stride + i, first | second << 16);
      }
    }
  }
}

}  // namespace lowbit::LOWBIT_ISA
