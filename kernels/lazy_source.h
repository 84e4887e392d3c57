// Lazy tensors whose elements are computed from other tensors as they are read.
#pragma once

#include <memory>
#include <utility>

#include "lowbit/kernels/evaluator.h"

namespace lowbit {

// A result of at most this many elements is computed at once. A source whose grain is no larger
// can be read in any small pieces.
inline constexpr int64_t kSmallSize = 4096;
// No lazy source asks to be read in larger pieces.
inline constexpr int64_t kMaxGrain = int64_t{1} << 22;

class LazySource : public TensorSource {
 public:
  int64_t grain() const override { return grain_; }
  // How many lazy sources run for one element. It bounds both recursion and repeated work.
  int cost() const { return cost_; }

 protected:
  int64_t grain_ = 1;
  int cost_ = 1;
};

int CostOf(const Tensor& tensor);  // 0 if it is in memory.
int64_t GrainOf(const Tensor& tensor);

// `tensor` as an input of a lazy source: computed now if it costs more than `budget`, or if its
// grain exceeds `max_grain`.
inline constexpr int kCostBudget = 12;
absl::StatusOr<Tensor> SourceOperand(const Evaluator& evaluator, const Tensor& tensor,
                                     int64_t max_grain = kMaxGrain, int budget = kCostBudget);

// The tensor that `lazy` computes.
template <std::derived_from<LazySource> R>
absl::StatusOr<Tensor> FromSource(ElementType type, IntSpan extents, R lazy) {
  if (ElementCount(extents) > kSmallSize) {
    return Tensor::Lazy(type, extents, std::make_shared<R>(std::move(lazy)));
  }
  LOWBIT_ASSIGN_OR_RETURN(Tensor tensor, Tensor::Allocate(type, extents));
  if (tensor.size() > 0) lazy.Read(0, tensor.size(), tensor.mutable_data());
  return tensor;
}

// Uninitialized working memory that starts a cache line.
class Scratch {
 public:
  // Room for `size` bytes. What it held before may be lost.
  std::byte* Reserve(int64_t size);

 private:
  std::unique_ptr<std::byte[]> bytes_;
  int64_t size_ = -1;
};

inline int64_t DivideUp(int64_t a, int64_t b) { return (a + b - 1) / b; }
inline int64_t RoundUp(int64_t a, int64_t b) { return DivideUp(a, b) * b; }
// Bytes in an element that is not packed.
inline int WidthOf(ElementType type) { return BitWidth(type) / 8; }

// The extents of a kernel's first result, and that result as all of them.
inline Ints ResultExtents(const KernelCall& call) {
  return call.results[0].shape.extents().value_or(Ints());
}
absl::StatusOr<Tensors> OneResult(absl::StatusOr<Tensor> result);

// Null if the operand is left out.
inline Tensor InputAt(const KernelCall& call, size_t port) {
  return port < call.inputs.size() ? call.inputs[port] : Tensor();
}

// Registers a function from an op and its call to one tensor.
template <OpStruct T>
void AddKernel(KernelRegistry& registry,
               absl::StatusOr<Tensor> (*kernel)(const T&, const KernelCall&)) {
  registry.Add<T>(
      [kernel](const KernelCall& call) { return OneResult(kernel(*call.op.As<T>(), call)); });
}

}  // namespace lowbit
