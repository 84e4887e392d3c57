// Lets a kernel be written for four element types and serve all the numeric ones.
#pragma once

#include "lowbit/kernels/lazy_source.h"

namespace lowbit {

// Elements that are worth handing to another thread.
inline constexpr int64_t kParallelElements = 1 << 15;

// The grain for items that each cost `elements`.
inline int64_t GrainFor(int64_t elements) {
  return 1 + kParallelElements / std::max<int64_t>(elements, 1);
}

// The work types are f32, f64, i64 and u64. Sums of `type` are taken in this one.
ElementType ArithmeticType(ElementType type);
// The narrowest of them that holds every value of `type`.
ElementType ComparisonType(ElementType type);

// Calls function(T()) with the C++ type of a work type.
template <typename Function>
auto WithWorkType(ElementType type, Function function) {
  if (type == ElementType::kF32) return function(float{});
  if (type == ElementType::kF64) return function(double{});
  if (type == ElementType::kU64) return function(uint64_t{});
  return function(int64_t{});
}

// The only result of an op.
absl::StatusOr<Tensor> ApplyOne(const Evaluator& evaluator, const Op& op,
                                absl::Span<const Tensor> inputs);

// `tensor` as `type`, in aligned memory.
absl::StatusOr<Tensor> Converted(const Evaluator& evaluator, const Tensor& tensor,
                                 ElementType type);

// Ends a kernel that has computed its only result in another type or under other extents.
absl::StatusOr<Tensors> AsResult(const KernelCall& call, const Tensor& tensor);

template <typename T>
const T* ElementsOf(const Tensor& aligned) {
  return reinterpret_cast<const T*>(aligned.data());
}
template <typename T>
T* MutableElementsOf(Tensor& allocated) {
  return reinterpret_cast<T*>(allocated.mutable_data());
}

// A tensor seen as [outer, length, inner], where `length` spans axes [first, last].
struct AxisView {
  AxisView(IntSpan extents, int64_t first, int64_t last)
      : outer(ElementCount(extents.first(first))),
        length(ElementCount(extents.subspan(first, last - first + 1))),
        inner(ElementCount(extents.subspan(last + 1))) {}

  int64_t outer;
  int64_t length;
  int64_t inner;
};

}  // namespace lowbit
