#include "lowbit/bench/yardsticks.h"

#include <Eigen/Core>

#include "lowbit/kernels/unaligned.h"
#include "lowbit/passes/rules/walk.h"

namespace lowbit {

void PlainPass(const void* in, int in_width, void* out, int out_width, int64_t count) {
  WithWidth(in_width, [=]<typename In>(In) {
    WithWidth(out_width, [=]<typename Out>(Out) {
      const auto* __restrict source = static_cast<const In*>(in);
      auto* __restrict target = static_cast<Out*>(out);
      // Without the complement, the compiler could call memcpy.
      for (int64_t i = 0, end = count; i < end; ++i) target[i] = ~static_cast<Out>(source[i]);
    });
  });
}

void EigenProduct(const float* a, const float* b, float* c, int64_t rows, int64_t columns,
                  int64_t depth) {
  using Matrix = Eigen::Matrix<float, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;
  Eigen::Map<Matrix>(c, rows, columns).noalias() =
      Eigen::Map<const Matrix>(a, rows, depth) * Eigen::Map<const Matrix>(b, depth, columns);
}

}  // namespace lowbit
