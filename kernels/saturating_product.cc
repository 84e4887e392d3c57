#include "lowbit/kernels/saturating_product.h"

#include <algorithm>
#include <vector>

#include "lowbit/kernels/work_type.h"

namespace lowbit {
namespace {

// An f32 holds such a sum exactly, and any product that does not saturate it.
constexpr int kMostBitsInF32 = 24;
constexpr int64_t kDepthAtOnce = 64;

void AddSaturating(int16_t a, const int16_t* b, int64_t count, int bits, float* sums) {
  const auto half = static_cast<float>(1 << (bits - 1));
  for (int64_t i = 0; i < count; ++i) {
    const float sum = sums[i] + static_cast<float>(a * b[i]);
    const float raised = sum > -half ? sum : -half;
    sums[i] = raised < half - 1 ? raised : half - 1;
  }
}

template <typename Factor>
void AddSaturating(Factor a, const Factor* b, int64_t count, int bits, int64_t* sums) {
  __extension__ using Wide = __int128;
  const Wide half = Wide{1} << (bits - 1);
  for (int64_t i = 0; i < count; ++i) {
    const Wide sum = sums[i] + Wide{static_cast<int64_t>(a)} * static_cast<int64_t>(b[i]);
    sums[i] = static_cast<int64_t>(std::clamp(sum, -half, half - 1));
  }
}

template <typename Factor, typename Sum>
absl::StatusOr<Tensor> SumInOrder(const Evaluator& evaluator, const Products& p, int bits) {
  LOWBIT_ASSIGN_OR_RETURN(Tensor result,
                          Tensor::Allocate(kElementTypeOf<Sum>, {p.count, p.rows, p.columns}));
  Sum* sums = MutableElementsOf<Sum>(result);
  std::fill_n(sums, result.size(), 0);
  const int64_t width = BlockWidth(p.columns);
  const int64_t blocks = DivideUp(p.columns, width);
  const int64_t grain = GrainFor(p.rows * p.depth * width);
  evaluator.ParallelFor(p.count * blocks, grain, [&](int64_t begin, int64_t end) {
    std::vector<Factor> a(p.rows * kDepthAtOnce);
    std::vector<Factor> b(kDepthAtOnce * width);
    for (int64_t task = begin; task < end; ++task) {
      const int64_t product = task / blocks;
      const int64_t column = task % blocks * width;
      const int64_t columns = std::min(width, p.columns - column);
      for (int64_t first = 0; first < p.depth; first += kDepthAtOnce) {
        const int64_t depth = std::min(kDepthAtOnce, p.depth - first);
        p.a->Read({product, 0, p.rows, first, depth}, reinterpret_cast<std::byte*>(a.data()),
                  depth);
        p.b->Read({product, first, depth, column, columns}, reinterpret_cast<std::byte*>(b.data()),
                  width);
        for (int64_t row = 0; row < p.rows; ++row) {
          Sum* out = sums + (product * p.rows + row) * p.columns + column;
          for (int64_t k = 0; k < depth; ++k) {
            AddSaturating(a[row * depth + k], &b[k * width], columns, bits, out);
          }
        }
      }
    }
  });
  return result;
}

}  // namespace

absl::StatusOr<Tensor> MultiplySaturating(const Evaluator& evaluator, const Products& products,
                                          int bits) {
  if (products.arithmetic.factor == ElementType::kI16) {
    return bits <= kMostBitsInF32 ? SumInOrder<int16_t, float>(evaluator, products, bits)
                                  : SumInOrder<int16_t, int64_t>(evaluator, products, bits);
  }
  return products.arithmetic.factor == ElementType::kF64
             ? SumInOrder<double, int64_t>(evaluator, products, bits)
             : SumInOrder<int64_t, int64_t>(evaluator, products, bits);
}

}  // namespace lowbit
