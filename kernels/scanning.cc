// Ops that go through all elements in order.
#include "lowbit/ir/ops/scanning.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "lowbit/ir/ops/indexing.h"
#include "lowbit/ir/ops/inference.h"
#include "lowbit/kernels/structured_kernels.h"
#include "lowbit/kernels/work_type.h"

namespace lowbit {
namespace {

// Keys that sort as the elements do, so that one sort serves all types.
absl::StatusOr<std::vector<int64_t>> SortKeys(const Evaluator& evaluator, const Tensor& tensor) {
  const bool is_real = IsFloat(tensor.element());
  const ElementType type = is_real ? ElementType::kF64 : ArithmeticType(tensor.element());
  LOWBIT_ASSIGN_OR_RETURN(const Tensor wide, Converted(evaluator, tensor, type));
  std::vector<int64_t> keys(wide.size());
  for (int64_t i = 0; i < wide.size(); ++i) {
    const int64_t bits = LoadInteger(ElementType::kI64, wide.data(), i);
    if (!is_real) {
      keys[i] = type == ElementType::kU64 ? bits ^ INT64_MIN : bits;
    } else if (std::isnan(ElementsOf<double>(wide)[i])) {
      keys[i] = INT64_MAX;
    } else {
      keys[i] = bits < 0 ? -(bits & INT64_MAX) : bits;
    }
  }
  return keys;
}

absl::StatusOr<Tensors> TopKKernel(const KernelCall& call) {
  const TopK& op = *call.op.As<TopK>();
  const Tensor& x = call.inputs[0];
  const int axis = FromFront(op.axis, x.rank());
  const AxisView view(x.extents(), axis, axis);
  const int64_t k = call.inputs[1].Integer(0);
  LOWBIT_ASSIGN_OR_RETURN(const std::vector<int64_t> keys, SortKeys(call.evaluator, x));
  LOWBIT_ASSIGN_OR_RETURN(Tensor positions,
                          Tensor::Allocate(ElementType::kI64, ResultExtents(call)));
  auto* out = MutableElementsOf<int64_t>(positions);
  const int64_t rows = k == 0 ? 0 : view.outer * view.inner;
  call.evaluator.ParallelFor(rows, GrainFor(view.length), [&](int64_t row, int64_t end) {
    std::vector<int64_t> order(view.length);
    for (; row < end; ++row) {
      const auto [outer, inner] = std::div(row, view.inner);
      const int64_t* first = keys.data() + outer * view.length * view.inner + inner;
      std::iota(order.begin(), order.end(), 0);
      std::partial_sort(order.begin(), order.begin() + k, order.end(), [&](int64_t a, int64_t b) {
        const int64_t left = first[a * view.inner];
        const int64_t right = first[b * view.inner];
        return left == right ? a < b : (left > right) == op.largest;
      });
      for (int64_t i = 0; i < k; ++i) out[(outer * k + i) * view.inner + inner] = order[i];
    }
  });
  LOWBIT_ASSIGN_OR_RETURN(Tensor values,
                          ApplyOne(call.evaluator, GatherElements{axis}, {x, positions}));
  return Tensors{std::move(values), std::move(positions)};
}

absl::StatusOr<Tensor> ComputeNonZero(const NonZero& /*op*/, const KernelCall& call) {
  LOWBIT_ASSIGN_OR_RETURN(const Tensor x,
                          Converted(call.evaluator, call.inputs[0], ElementType::kBool));
  const bool* set = ElementsOf<bool>(x);
  const int64_t count = std::count(set, set + x.size(), true);
  LOWBIT_ASSIGN_OR_RETURN(Tensor result, Tensor::Allocate(ElementType::kI64, {x.rank(), count}));
  auto* out = MutableElementsOf<int64_t>(result);
  for (int64_t i = 0, column = 0; i < x.size(); ++i) {
    if (!set[i]) continue;
    for (int64_t axis = x.rank() - 1, rest = i; axis >= 0; rest /= x.extents()[axis--]) {
      out[axis * count + column] = rest % x.extents()[axis];
    }
    ++column;
  }
  return result;
}

template <typename T>
void Accumulate(const CumulativeSum& op, const AxisView& view, const T* in, T* out) {
  const int64_t step = op.reverse ? -view.inner : view.inner;
  for (int64_t row = 0; row < view.outer * view.inner; ++row) {
    const auto [outer, inner] = std::div(row, view.inner);
    int64_t at = (outer * view.length + (op.reverse ? view.length - 1 : 0)) * view.inner + inner;
    T sum = 0;
    for (int64_t i = 0; i < view.length; ++i, at += step) {
      out[at] = op.exclusive ? sum : sum + in[at];
      sum += in[at];
    }
  }
}

absl::StatusOr<Tensors> CumulativeSumKernel(const KernelCall& call) {
  const auto& op = *call.op.As<CumulativeSum>();
  // Unsigned sums wrap as signed ones should.
  const ElementType type =
      IsFloat(call.inputs[0].element()) ? ElementType::kF64 : ElementType::kU64;
  LOWBIT_ASSIGN_OR_RETURN(const Tensor x, Converted(call.evaluator, call.inputs[0], type));
  LOWBIT_ASSIGN_OR_RETURN(Tensor sums, Tensor::Allocate(type, x.extents()));
  const int axis = FromFront(call.inputs[1].Integer(0), x.rank());
  const AxisView view(x.extents(), axis, axis);
  if (IsFloat(type)) {
    Accumulate(op, view, ElementsOf<double>(x), MutableElementsOf<double>(sums));
  } else {
    Accumulate(op, view, ElementsOf<uint64_t>(x), MutableElementsOf<uint64_t>(sums));
  }
  return AsResult(call, sums);
}

}  // namespace

void AddScanningKernels(KernelRegistry& kernels) {
  kernels.Add<TopK>(TopKKernel);
  AddKernel(kernels, ComputeNonZero);
  kernels.Add<CumulativeSum>(CumulativeSumKernel);
}

}  // namespace lowbit
