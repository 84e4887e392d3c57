#include "lowbit/kernels/contraction_kernels.h"

#include <algorithm>
#include <numeric>

#include "lowbit/ir/ops/contraction.h"
#include "lowbit/ir/ops/narrow_sums.h"
#include "lowbit/kernels/map_elements.h"
#include "lowbit/kernels/matrix_product.h"
#include "lowbit/kernels/patches.h"
#include "lowbit/kernels/permute.h"
#include "lowbit/kernels/saturating_product.h"

namespace lowbit {
namespace {

// A product this shallow, and larger than its operands, is cheaper to compute as it is read than
// to store.
constexpr int64_t kMaxLazyDepth = 256;

// Operands 0 and 1, less their zero points.
struct Factors {
  Arithmetic arithmetic;
  Tensor a;
  Tensor b;
};

absl::StatusOr<Factors> FactorsOf(const KernelCall& call, int first_zero_port) {
  const Evaluator& evaluator = call.evaluator;
  const Tensor a_zero = InputAt(call, first_zero_port);
  const Tensor b_zero = InputAt(call, first_zero_port + 1);
  LOWBIT_ASSIGN_OR_RETURN(const Arithmetic arithmetic,
                          ChooseArithmetic(evaluator, call.inputs[0], a_zero, call.inputs[1],
                                           b_zero, call.results[0].element));
  LOWBIT_ASSIGN_OR_RETURN(Tensor a, Centered(evaluator, call.inputs[0], a_zero, arithmetic.factor));
  LOWBIT_ASSIGN_OR_RETURN(Tensor b, Centered(evaluator, call.inputs[1], b_zero, arithmetic.factor));
  return Factors{arithmetic, std::move(a), std::move(b)};
}

absl::StatusOr<Tensor> AsResult(const KernelCall& call, const absl::StatusOr<Tensor>& sums) {
  if (!sums.ok()) return sums;
  return ConvertElements(call.evaluator, sums->Reshaped(ResultExtents(call)),
                         call.results[0].element);
}

absl::StatusOr<Tensor> SumProducts(const KernelCall& call, const Products& products) {
  const Accumulator* narrow = AccumulatorOf(call.op);
  return narrow == nullptr
             ? Multiply(call.evaluator, products)
             : MultiplySaturating(call.evaluator, products, static_cast<int>(narrow->bits));
}

// For each position of `batch`, the index of the matrix that an operand broadcasts to it.
Ints MatrixIndices(IntSpan operand_batch, IntSpan batch) {
  if (ElementCount(operand_batch) == 1) return {0};
  Ints indices = {0};
  int64_t stride = 1;
  for (size_t back = 1; back <= operand_batch.size(); ++back) {
    const int64_t extent = operand_batch[operand_batch.size() - back];
    const size_t inner = indices.size();
    for (int64_t i = 1; i < batch[batch.size() - back]; ++i) {
      for (size_t j = 0; j < inner; ++j) indices.push_back(indices[j] + i % extent * stride);
    }
    stride *= extent;
  }
  return indices;
}

// `operand` has rank 2 or more.
std::shared_ptr<StoredMatrices> Stack(const Loops& loops, const Tensor& operand, bool transposed,
                                      IntSpan batch) {
  const IntSpan own_batch = IntSpan(operand.extents()).first(operand.rank() - 2);
  const Ints extents = {ElementCount(own_batch), operand.extents()[operand.rank() - 2],
                        operand.extents().back()};
  return std::make_shared<StoredMatrices>(loops, operand.Reshaped(extents), transposed,
                                          MatrixIndices(own_batch, batch));
}

absl::StatusOr<Tensor> ComputeMatMul(const MatMul& op, const KernelCall& call) {
  const Evaluator& evaluator = call.evaluator;
  LOWBIT_ASSIGN_OR_RETURN(const Factors factors, FactorsOf(call, MatMul::kFirstZeroPort));
  Tensor a = factors.a;
  Tensor b = factors.b;
  const Ints extents = ResultExtents(call);
  const IntSpan batch = IntSpan(extents).first(std::max({a.rank(), b.rank(), 2}) - 2);
  const bool transpose_a = op.transpose_a && a.rank() > 1;
  const bool transpose_b = op.transpose_b || b.rank() == 1;
  if (a.rank() == 1) a = a.Reshaped({1, a.size()});
  if (b.rank() == 1) b = b.Reshaped({1, b.size()});

  Products products = {.arithmetic = factors.arithmetic,
                       .count = ElementCount(batch),
                       .rows = a.extents()[a.rank() - (transpose_a ? 1 : 2)],
                       .columns = b.extents()[b.rank() - (transpose_b ? 2 : 1)],
                       .depth = a.extents()[a.rank() - (transpose_a ? 2 : 1)]};
  if (!transpose_a && b.rank() == 2) {
    // The whole batch is one tall matrix.
    products.rows *= std::exchange(products.count, 1);
    a = a.Reshaped({products.rows, products.depth});
  }
  const bool lazy = AccumulatorOf(call.op) == nullptr && products.depth <= kMaxLazyDepth &&
                    ElementCount(extents) > 2 * (a.size() + b.size());
  if (lazy) {
    LOWBIT_ASSIGN_OR_RETURN(a, SourceOperand(evaluator, a, 1, 0));
    LOWBIT_ASSIGN_OR_RETURN(b, SourceOperand(evaluator, b, 1, 0));
  }
  products.a = Stack(evaluator.loops(), a, transpose_a, batch);
  products.b = Stack(evaluator.loops(), b, transpose_b, batch);
  return AsResult(call, lazy ? MultiplyLazily(evaluator, products) : SumProducts(call, products));
}

// [groups, outputs, inputs * taps], counting the channels of one group.
absl::StatusOr<Tensor> WeightMatrices(const Evaluator& evaluator, const Convolution& op,
                                      const Tensor& weights) {
  const int64_t first = weights.extents()[0] / op.groups;
  const int64_t second = weights.extents()[1];
  const int64_t taps = ElementCount(IntSpan(weights.extents()).subspan(2));
  if (!op.transposed) return weights.Reshaped({op.groups, first, second * taps});
  LOWBIT_ASSIGN_OR_RETURN(
      const Tensor swapped,
      PermuteElements(evaluator, weights.Reshaped({op.groups, first, second, taps}), {0, 2, 1, 3}));
  return evaluator.Materialize(swapped.Reshaped({op.groups, second, first * taps}));
}

absl::StatusOr<Tensor> ComputeConvolution(const Convolution& op, const KernelCall& call) {
  const Evaluator& evaluator = call.evaluator;
  const std::optional<WindowAxes> axes =
      op.Geometry(call.operands.shape(0), call.operands.shape(1));
  if (!axes || axes->empty()) return Unsupported("its window is not known");
  LOWBIT_ASSIGN_OR_RETURN(const Factors factors, FactorsOf(call, Convolution::kFirstZeroPort));
  LOWBIT_ASSIGN_OR_RETURN(const Tensor x, SourceOperand(evaluator, factors.a, 1, 0));
  LOWBIT_ASSIGN_OR_RETURN(const Tensor weights, WeightMatrices(evaluator, op, factors.b));
  Tensor bias = InputAt(call, Convolution::kBiasPort);
  if (bias) {
    LOWBIT_ASSIGN_OR_RETURN(bias, ConvertElements(evaluator, bias, factors.arithmetic.sum));
    LOWBIT_ASSIGN_OR_RETURN(bias, SourceOperand(evaluator, bias, 1, 0));
  }
  Ints groups(op.groups);
  std::iota(groups.begin(), groups.end(), 0);
  const Ints extents = ResultExtents(call);
  const Products products = {
      .arithmetic = factors.arithmetic,
      .count = extents[0] * op.groups,
      .rows = weights.extents()[1],
      .columns = ElementCount(IntSpan(extents).subspan(2)),
      .depth = weights.extents()[2],
      .a = std::make_shared<StoredMatrices>(evaluator.loops(), weights, false, std::move(groups)),
      .b =
          std::make_shared<Patches>(evaluator, x, x.extents()[1] / op.groups, *axes, op.transposed),
      .bias = bias};
  return AsResult(call, SumProducts(call, products));
}

absl::StatusOr<Tensor> ComputeNarrowMatMul(const NarrowMatMul& op, const KernelCall& call) {
  if (op.accumulator.overflow == Accumulator::Overflow::kWrap) return Unsupported("it wraps");
  return ComputeMatMul(op.product, call);
}

absl::StatusOr<Tensor> ComputeNarrowConvolution(const NarrowConvolution& op,
                                                const KernelCall& call) {
  if (op.accumulator.overflow == Accumulator::Overflow::kWrap) return Unsupported("it wraps");
  return ComputeConvolution(op.product, call);
}

}  // namespace

void AddContractionKernels(KernelRegistry& registry) {
  AddKernel(registry, ComputeMatMul);
  AddKernel(registry, ComputeConvolution);
  AddKernel(registry, ComputeNarrowMatMul);
  AddKernel(registry, ComputeNarrowConvolution);
}

}  // namespace lowbit
