#include "lowbit/kernels/lazy_source.h"

namespace lowbit {

int CostOf(const Tensor& tensor) {
  if (!tensor.source()) return 0;
  const auto* lazy = dynamic_cast<const LazySource*>(tensor.source().get());
  return lazy ? lazy->cost() : 1;
}

int64_t GrainOf(const Tensor& tensor) { return tensor.source() ? tensor.source()->grain() : 1; }

absl::StatusOr<Tensor> SourceOperand(const Evaluator& evaluator, const Tensor& tensor,
                                     int64_t max_grain, int budget) {
  if (!tensor.source() || (CostOf(tensor) <= budget && GrainOf(tensor) <= max_grain)) return tensor;
  return evaluator.Materialize(tensor);
}

std::byte* Scratch::Reserve(int64_t size) {
  constexpr int64_t kLine = 64;
  if (size > size_) {
    bytes_.reset(new std::byte[size + kLine]);
    size_ = size;
  }
  return bytes_.get() + (-reinterpret_cast<uintptr_t>(bytes_.get()) & (kLine - 1));
}

absl::StatusOr<Tensors> OneResult(absl::StatusOr<Tensor> result) {
  if (!result.ok()) return std::move(result).status();
  Tensors results;
  results.push_back(*std::move(result));
  return results;
}

}  // namespace lowbit
