#include "lowbit/kernels/structured_kernels.h"

#include "lowbit/ir/ops/elementwise.h"
#include "lowbit/kernels/work_type.h"

namespace lowbit {

ElementType ArithmeticType(ElementType type) {
  if (type == ElementType::kF64 || type == ElementType::kU64) return type;
  return IsFloat(type) ? ElementType::kF32 : ElementType::kI64;
}

ElementType ComparisonType(ElementType type) {
  return BitWidth(type) <= 16 ? ElementType::kF32 : ArithmeticType(type);
}

absl::StatusOr<Tensor> ApplyOne(const Evaluator& evaluator, const Op& op,
                                absl::Span<const Tensor> inputs) {
  LOWBIT_ASSIGN_OR_RETURN(Tensors results, evaluator.Apply(op, inputs));
  return std::move(results.front());
}

absl::StatusOr<Tensor> Converted(const Evaluator& evaluator, const Tensor& tensor,
                                 ElementType type) {
  if (tensor.element() == type) return evaluator.Materialize(tensor);
  return ApplyOne(evaluator, Convert{.type = type}, {tensor});
}

absl::StatusOr<Tensors> AsResult(const KernelCall& call, const Tensor& tensor) {
  return OneResult(
      Converted(call.evaluator, tensor.Reshaped(ResultExtents(call)), call.results[0].element));
}

void AddStructuredKernels(KernelRegistry& kernels) {
  AddReductionKernels(kernels);
  AddResamplingKernels(kernels);
  AddIndexingKernels(kernels);
  AddThresholdKernel(kernels);
  AddScanningKernels(kernels);
  AddRecurrentKernels(kernels);
  AddControlFlowKernels(kernels);
}

}  // namespace lowbit
