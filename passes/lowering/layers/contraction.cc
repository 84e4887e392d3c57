// sum (qa - za) * sa * (qb - zb) * sb == sa * sb * sum (qa - za) * (qb - zb),
// where neither scale varies among the terms of one sum. Any sign and any real zero point will do.
#include "lowbit/ir/ops/contraction.h"

#include <array>

#include "lowbit/ir/ops/elementwise.h"
#include "lowbit/ir/ops/pairs.h"
#include "lowbit/passes/analysis/accumulator.h"
#include "lowbit/passes/analysis/ranges.h"
#include "lowbit/passes/analysis/row_sums.h"
#include "lowbit/passes/lowering/families.h"
#include "lowbit/passes/lowering/layer_operand.h"
#include "lowbit/passes/lowering/layers/corrections.h"
#include "lowbit/passes/quantization/elements.h"
#include "lowbit/passes/quantization/grid.h"
#include "lowbit/passes/quantization/layer.h"
#include "lowbit/passes/quantization/param.h"
#include "lowbit/passes/rules/rule.h"
#include "lowbit/passes/targets/target.h"

namespace lowbit {
namespace {

using OperandPair = std::array<LayerOperand, 2>;

ElementType AccumulatorFor(const Target& target, const OperandPair& operands) {
  const bool minifloats = IsTinyFloat(operands[0].type) || IsTinyFloat(operands[1].type);
  return minifloats ? ElementType::kF32 : target.accumulator;
}

// The accumulator's range where the length of the sum is unknown, but its left terms add up to
// little.
std::optional<Interval> RangeFromRowSums(const Graph& graph, const Layer& layer,
                                         const OperandPair& operands) {
  const auto& [a, b] = operands;
  if (layer.convolution() != nullptr || layer.SummedAxis(0) != layer.shape(0).rank() - 1 ||
      !a.zero.is_scalar() || a.runtime_zero != kNoValue || a.has_excess()) {
    return std::nullopt;
  }
  const std::optional<double> total =
      RowSumBound(graph, a.codes, a.zero.scalar() - static_cast<double>(a.offset));
  if (!total) return std::nullopt;
  const Factor right = FactorOf(graph, b);
  const double most =
      *total * Magnitude(right.codes - (right.zero ? HullOf(right.zero) : Interval{}));
  return Interval{-most, most};
}

std::optional<Declined> CheckAccumulator(const RuleContext& context, const Layer& layer,
                                         const OperandPair& operands) {
  const Graph& graph = context.graph;
  const ElementType type = AccumulatorFor(context.target, operands);
  if (!IsInteger(type) || !context.target.update_precisions || context.target.overflow) {
    return std::nullopt;
  }
  const std::optional<int> bits = context.target.accumulator_bits;
  const std::string size = bits ? absl::StrCat(*bits, " bits") : std::string(ToString(type));
  const Op product = layer.Product();
  const Interval room = context.target.AccumulatorRange();
  std::array<Factor, 2> factors = {FactorOf(graph, operands[0]), FactorOf(graph, operands[1])};
  std::optional<Interval> range = AccumulatorRange(product, factors[0], factors[1], room);
  if (range && !room.Contains(*range) && operands[0].runtime_zero == kNoValue) {
    range = context.ranges.SumsByChannel(product, operands[0].codes, factors[0], factors[1])
                .value_or(*range);
  }
  if (!range) range = RangeFromRowSums(graph, layer, operands);
  if (!range) {
    return Declined{.code = "sum-length-unknown",
                    .reason = absl::StrCat("the length of its sum is known only at run time, so "
                                           "nothing proves that it fits ",
                                           size),
                    .hint = "pin the shapes with --input-shape"};
  }
  // A correction sums one operand alone, which is a product with ones.
  for (const int port : {0, 1}) {
    if (!operands[port].has_excess()) continue;
    std::array<Factor, 2> alone = factors;
    alone[port] = {.shape = factors[port].shape, .codes = {1, 1}};
    range = Hull(*range, AccumulatorRange(product, alone[0], alone[1], room).value_or(*range));
  }
  if (room.Contains(*range)) return std::nullopt;
  return Declined{
      .code = "accumulator-overflow",
      .reason = absl::StrCat("its sums can reach [", range->low, ", ", range->high,
                             "], which does not fit ", size),
      .hint = absl::StrCat("quantize to fewer bits, or give the target a wider accumulator",
                           bits ? " or an overflow" : "")};
}

bool SaturatesPairs(const RuleContext& context, const Layer& layer, const OperandPair& operands) {
  if (!context.target.saturates_pairs || operands[0].type != ElementType::kU8 ||
      operands[1].type != ElementType::kI8) {
    return false;
  }
  if (!context.target.depthwise_saturates && layer.convolution() != nullptr &&
      IsDepthwise(*layer.convolution(), layer.shape(1))) {
    return false;
  }
  // Here the stored codes count, not their differences.
  std::array<Factor, 2> stored;
  for (const int port : {0, 1}) {
    const LayerOperand& operand = operands[port];
    const auto offset = static_cast<double>(operand.offset);
    stored[port] = {.shape = layer.shape(port),
                    .codes = operand.range + Interval{offset, offset},
                    .zero = operand.zero.ToTensor(ElementType::kF64, layer.shape(port).rank())};
    const Tensor* weights = context.graph.constant(operand.codes);
    if (weights != nullptr && offset == 0) stored[port].weights = *weights;
  }
  return PairsCanSaturate(layer.Product(), stored[0], stored[1]);
}

OrDeclined<OperandPair> FitOperands(const RuleContext& context, const Layer& layer) {
  if (auto why = CheckNotKept(context, layer.node())) return *std::move(why);
  OperandPair operands;
  for (const int port : {0, 1}) {
    LOWBIT_ASSIGN_OR_DECLINE(operands[port], FitOperand(context, layer, port));
  }
  for (const int port : {0, 1}) {
    if (operands[port].in_blocks) return DeclineBlocks(context.graph, layer, port);
  }
  if (SaturatesPairs(context, layer, operands)) {
    OrDeclined<LayerOperand> safe = FitOperand(context, layer, 1, /*only_unsigned=*/true);
    if (std::holds_alternative<Declined>(safe)) {
      return Declined{.code = "pairs-saturate",
                      .reason =
                          "two of its u8 * i8 products can exceed 16 bits, where the target "
                          "saturates, and the target takes no unsigned weights",
                      .hint = "quantize the weights to 7 bits"};
    }
    operands[1] = std::get<LayerOperand>(std::move(safe));
  }
  if (auto why = CheckAccumulator(context, layer, operands)) return *std::move(why);
  return operands;
}

IntegerProduct AddIntegerProduct(const Target& target, Patch& patch, const Layer& layer,
                                 const OperandPair& operands) {
  IntegerProduct product{.accumulator = AccumulatorFor(target, operands),
                         .zeros = {kNoValue, kNoValue}};
  for (const int port : {0, 1}) {
    const LayerOperand& operand = operands[port];
    if (!target.update_precisions) {
      product.accumulator = ElementType::kUnknown;
      product.operands[port] = AddCentered(patch, operand.codes, operand.zero, operand.type);
      continue;
    }
    product.operands[port] = AddShifted(patch, operand, operand.codes);
    if (operand.runtime_zero != kNoValue) {
      product.zeros[port] = AddShifted(patch, operand, operand.runtime_zero);
    } else if (!operand.zero.Is(0)) {
      const bool narrow =
          operand.zero.IsIntegral() && RangeOf(operand.type).Contains(operand.zero.Hull());
      product.zeros[port] =
          AddParam(patch, operand.zero, narrow ? operand.type : ElementType::kF32, operand.codes);
    }
  }
  product.sum = layer.AddProduct(patch, product.accumulator, product.operands, product.zeros);
  return product;
}

// On a target that keeps codes in floats, a lowered layer is one with nothing left to move.
bool IsLoweredOnReals(const RuleContext& context, const Layer& layer) {
  const auto centered = [&](int port) {
    const std::optional<Dequantized> input = MatchDequantize(context.graph, layer.operand(port));
    return input ? input->grid.scale.Is(1) : context.ranges.Codes(layer.operand(port)).has_value();
  };
  return !context.target.update_precisions && centered(0) && centered(1);
}

absl::StatusOr<Outcome> LowerLayer(const RuleContext& context, const Layer& layer) {
  const Graph& graph = context.graph;
  if (IsLoweredOnReals(context, layer)) return NoMatch{};
  LOWBIT_ASSIGN_OR_DECLINE(const OperandPair operands, FitOperands(context, layer));
  const ElementType real = graph.element(layer.output());
  const Param scale =
      layer.ToResult(0, operands[0].scale) * layer.alpha() * layer.ToResult(1, operands[1].scale);
  if (auto why = CheckRepresentable({.scale = scale}, real)) return *std::move(why);

  Patch patch(graph);
  const IntegerProduct product = AddIntegerProduct(context.target, patch, layer, operands);
  LOWBIT_ASSIGN_OR_RETURN(OrDeclined<Dequantized> corrected,
                          AddCorrections(context, patch, layer, operands, product));
  LOWBIT_ASSIGN_OR_DECLINE(const Dequantized sum, std::move(corrected));

  const bool runtime =
      operands[0].runtime_scale != kNoValue || operands[1].runtime_scale != kNoValue;
  ValueId result =
      AddDequantize(patch, sum.codes, {scale, sum.grid.zero}, runtime ? WorkingType(real) : real);
  for (const int port : {0, 1}) {
    if (operands[port].runtime_scale == kNoValue) continue;
    result = patch.Add(kMultiply,
                       {result, AddForResult(patch, layer, port, operands[port].runtime_scale)});
  }
  patch.Replace(layer.output(), layer.AddBias(patch, patch.ConvertTo(result, real)));
  return patch;
}

enum class LayerKind : uint8_t { kMatMul, kConvolution, kGroupConvolution, kDeconvolution };

LayerKind KindOf(const Layer& layer) {
  const Convolution* convolution = layer.convolution();
  if (convolution == nullptr) return LayerKind::kMatMul;
  if (convolution->transposed) return LayerKind::kDeconvolution;
  return convolution->groups == 1 ? LayerKind::kConvolution : LayerKind::kGroupConvolution;
}

}  // namespace

void AddContractionRewrites(Rewrites& rewrites) {
  const auto add = [&](const char* name, LayerKind kind, const char* meaning) {
    rewrites.push_back({name, Exactness::kReal, Stage::kLower, meaning,
                        kind == LayerKind::kMatMul ? At<MatMul, Gemm>() : At<Convolution>(),
                        [kind](const RuleContext& context, NodeId node) -> absl::StatusOr<Outcome> {
                          const std::optional<Layer> layer = Layer::Match(context.graph, node);
                          if (!layer || KindOf(*layer) != kind) return NoMatch{};
                          return LowerLayer(context, *layer);
                        }});
  };
  add("lower-matmul", LayerKind::kMatMul,
      "Multiplies matrices of codes, and scales the integer sums.");
  add("lower-convolution", LayerKind::kConvolution,
      "Convolves codes, and scales the integer sums.");
  add("lower-group-convolution", LayerKind::kGroupConvolution,
      "The same with groups, each of which may have its own input scale.");
  add("lower-deconvolution", LayerKind::kDeconvolution, "The same for a transposed convolution.");
}

}  // namespace lowbit
