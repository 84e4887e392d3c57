// Weights with a scale for each group of elements, as one Dequantize in blocks or as MatMulNBits.
// No scale is read, since a language model has millions.
#include <bit>

#include "absl/algorithm/container.h"
#include "lowbit/ir/ops/composite.h"
#include "lowbit/ir/ops/contraction.h"
#include "lowbit/ir/ops/packed_weights.h"
#include "lowbit/ir/ops/reshaping.h"
#include "lowbit/ir/packing.h"
#include "lowbit/kernels/evaluator.h"
#include "lowbit/passes/lowering/families.h"

namespace lowbit {
namespace {

bool IsDequantizeOfConstants(const Graph& graph, ValueId value) {
  return graph.Match<Dequantize>(value) != nullptr &&
         absl::c_all_of(graph.inputs(graph.producer(value)),
                        [&](ValueId input) { return graph.constant(input) != nullptr; });
}

// A MatMul also takes in the Transposes of its weights, so that no code has to move.
Outcome RecognizeBlocks(const RuleContext& context, NodeId node) {
  const Graph& graph = context.graph;
  const auto* product = graph.Match<MatMul>(node);
  const ValueId old = product != nullptr ? graph.input(node, 1) : graph.output(node);
  if (IsDequantizeOfConstants(graph, old) || (product && graph.inputs(node).size() > 2)) {
    return NoMatch{};
  }
  const std::optional<PackedWeights> weights = PackedWeights::Match(graph, old);
  if (!weights || weights->blocks.size == 0 || weights->codes.rank() != 2 ||
      (product == nullptr && weights->transposed)) {
    return NoMatch{};
  }
  Patch patch(graph);
  const ValueId real =
      patch.AddInPlaceOf(graph.producer(old), Dequantize{graph.element(old), weights->blocks},
                         weights->AddOperands(patch));
  if (product == nullptr) {
    patch.Replace(old, real);
    return patch;
  }
  MatMul op = *product;
  op.transpose_b ^= weights->transposed;
  patch.Replace(graph.output(node), patch.AddInPlaceOf(node, op, {graph.input(node, 0), real}));
  return patch;
}

Outcome TransposeBlocks(const RuleContext& context, NodeId node) {
  const Graph& graph = context.graph;
  const Transpose& transpose = *graph.Match<Transpose>(node);
  const ValueId real = graph.input(node, 0);
  const auto* dequantize = graph.Match<Dequantize>(real);
  if (dequantize == nullptr || dequantize->blocks.size == 0 || !graph.sole_user(real) ||
      graph.shape(real).rank() != 2 ||
      !(transpose.order.empty() || transpose.order == Ints{1, 0})) {
    return NoMatch{};
  }
  Patch patch(graph);
  Values inputs;
  for (const ValueId input : graph.inputs(graph.producer(real))) {
    if (graph.constant(input) == nullptr) return NoMatch{};
    inputs.push_back(graph.shape(input).rank() == 2 ? patch.Add(transpose, {input}) : input);
  }
  Dequantize op = *dequantize;
  op.blocks.axis = op.blocks.axis % 2 == 0 ? 1 : 0;
  patch.Replace(graph.output(node), patch.AddInPlaceOf(graph.producer(real), op, inputs));
  return patch;
}

// Codes or zero points as the bytes of MatMulNBits: unsigned, with a row for each output.
absl::StatusOr<Tensor> AsRowsOfBytes(const Evaluator& evaluator, Tensor codes, bool transposes) {
  const int bits = BitWidth(codes.element());
  const ShiftCodes shift = {*IntegerType(bits, false), int64_t{1} << (bits - 1)};
  for (const auto& [needed, op] : {std::pair<bool, Op>(transposes, Transpose{}),
                                   std::pair<bool, Op>(IsSigned(codes.element()), shift)}) {
    if (!needed) continue;
    LOWBIT_ASSIGN_OR_RETURN(Tensors results, evaluator.Defer(op, {codes}));
    codes = std::move(results[0]);
  }
  const int64_t bytes = ByteSize(codes.element(), codes.extents()[1]);
  return Reinterpreted(WithRowLength(codes, bytes * 8 / bits), ElementType::kU8,
                       {codes.extents()[0], bytes});
}

absl::StatusOr<Outcome> BlocksToMatMulNBits(const RuleContext& context, NodeId node) {
  const Graph& graph = context.graph;
  const MatMul& op = *graph.Match<MatMul>(node);
  const ValueId x = graph.input(node, 0);
  std::optional<PackedWeights> weights = PackedWeights::Match(graph, graph.input(node, 1));
  if (!weights || weights->blocks.size == 0 || graph.inputs(node).size() > 2) return NoMatch{};
  const bool transposes = weights->transposed == op.transpose_b;
  const ElementType type = weights->codes.element();
  const int64_t size = weights->blocks.size;
  const int summed = transposes ? 0 : 1;
  const Ints& extents = weights->codes.extents();
  constexpr int64_t kLeastBlock = 16;
  constexpr int64_t kLargestBlock = 256;
  if (!IsInteger(type) || op.transpose_a || extents.size() != 2 || weights->blocks.axis != summed ||
      !std::has_single_bit(static_cast<uint64_t>(size)) || size < kLeastBlock ||
      size > kLargestBlock || weights->scale.size() * size != weights->codes.size() ||
      (weights->zero && weights->zero.element() != type) ||
      (weights->zero.size() > 1 && weights->zero.size() != weights->scale.size())) {
    return Declined{.code = "not-matmul-nbits",
                    .reason =
                        "MatMulNBits takes only a matrix of integers whose whole blocks, of 16 "
                        "to 256 and a power of two, lie along the sum",
                    .hint = "quantize the weights in blocks of 32 or 128"};
  }
  const int64_t rows = extents[1 - summed];
  const int64_t columns = extents[summed];
  LOWBIT_ASSIGN_OR_RETURN(const Tensor bytes,
                          AsRowsOfBytes(context.evaluator, weights->codes, transposes));
  Patch patch(graph);
  ValueId scale = patch.ConvertTo(patch.Constant(weights->scale), graph.element(x));
  if (transposes) scale = patch.Add(Transpose{{1, 0}}, {scale});
  Values inputs = {x, patch.Constant(bytes.Reshaped({rows, columns / size, ByteSize(type, size)})),
                   scale};
  // Without a zero point, it takes the code in the middle.
  Tensor zero = weights->zero ? weights->zero : Tensor::Scalar(type, 0);
  if (zero.size() > 1 || zero.Real(0) != (IsSigned(type) ? 0 : 1 << (BitWidth(type) - 1))) {
    if (zero.size() == 1) zero = Repeated(zero, weights->scale.extents());
    LOWBIT_ASSIGN_OR_RETURN(zero, AsRowsOfBytes(context.evaluator, zero, transposes));
    inputs.push_back(patch.Constant(zero));
  }
  const Composite packed = {
      .domain = std::string(kMicrosoftDomain),
      .type = "MatMulNBits",
      .attributes = {
          {"K", columns}, {"N", rows}, {"bits", int64_t{BitWidth(type)}}, {"block_size", size}}};
  patch.Replace(graph.output(node), patch.AddInPlaceOf(node, packed, inputs));
  return patch;
}

}  // namespace

void AddBlockRewrites(Rewrites& rewrites) {
  rewrites.push_back(
      {"recognize-blocks", Exactness::kReal, Stage::kPrepare,
       "Reads weights that are scaled in groups, however spelt, as a Dequantize in blocks.",
       At<Reshape, MatMul>(), RecognizeBlocks});
  rewrites.push_back({"transpose-blocks", Exactness::kExact, Stage::kLower,
                      "Transposes weights that are dequantized in blocks, so that it folds.",
                      At<Transpose>(), TransposeBlocks});
  rewrites.push_back(
      {.name = "blocks-to-matmul-nbits",
       .exactness = Exactness::kReal,
       .stage = Stage::kFinish,
       .meaning = "Writes a MatMul of weights in blocks as ONNX Runtime's MatMulNBits.",
       .anchors = At<MatMul>(),
       .rule = BlocksToMatMulNBits,
       .optional = true});
}

}  // namespace lowbit
