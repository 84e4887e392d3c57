#include "lowbit/ir/ops/pairs.h"

#include <algorithm>
#include <array>

namespace lowbit {

bool PairsFit(const Tensor& weights) {
  std::array<int8_t, 4096> chunk = {};
  for (int64_t first = 0; first < weights.size(); first += std::ssize(chunk)) {
    weights.Read(first, std::min(std::ssize(chunk), weights.size() - first),
                 reinterpret_cast<std::byte*>(chunk.data()));
    uint8_t most = 0;
    for (const int8_t weight : chunk) most = std::max<uint8_t>(most, weight + kSafeWeight);
    if (most > 2 * kSafeWeight) return false;
  }
  return true;
}

bool IsDepthwise(const Convolution& op, const Shape& weights) {
  return !op.transposed && op.groups > 1 && weights.rank() > 2 && weights[0].SameAs(op.groups) &&
         weights[1].SameAs(1);
}

}  // namespace lowbit
