// Splits a FakeQuantize into codes and their dequantization.
#include <algorithm>
#include <cmath>

#include "lowbit/ir/ops/contraction.h"
#include "lowbit/ir/ops/elementwise.h"
#include "lowbit/ir/ops/quantization.h"
#include "lowbit/kernels/evaluator.h"
#include "lowbit/passes/lowering/families.h"
#include "lowbit/passes/quantization/elements.h"
#include "lowbit/passes/quantization/grid.h"
#include "lowbit/passes/quantization/param.h"
#include "lowbit/passes/quantization/quantizer.h"
#include "lowbit/passes/quantization/weights.h"
#include "lowbit/passes/rules/marks.h"
#include "lowbit/passes/rules/rule.h"
#include "lowbit/passes/rules/walk.h"
#include "lowbit/passes/targets/target.h"

namespace lowbit {
namespace {

Declined DeclineLevels(const Target& target, int64_t count) {
  return {.code = "too-many-levels",
          .reason = absl::StrCat("no integer type of the target ", target.name, " holds ", count,
                                 " levels"),
          .hint = "quantize to fewer levels, or use a target with wider types"};
}

// FQ(x; il, ih, ol, oh) == D(FQ(x; il, ih, qmin, qmax); z, s), with s = (oh - ol) / (L - 1) and
// z = qmin - ol / s. The input limits stay, so every element keeps its level.
Outcome SplitQuantizer(const RuleContext& context, NodeId node) {
  const Graph& graph = context.graph;
  if (context.marks.real_nodes.contains(node) || GivesCodes(context, node)) return NoMatch{};
  const std::optional<Levels> levels = LevelsToSplit(context, node);
  if (!levels) {
    return Declined{.code = "output-limits-not-constant",
                    .reason = "the quantizer's output limits are not finite constants",
                    .hint = "calibrate it, so that its limits are fixed"};
  }
  const auto marked = context.marks.code_types.find(node);
  const std::optional<CodeType> type =
      marked != context.marks.code_types.end()
          ? marked->second
          : ChooseCodeType(context.target.activation_types, *levels);
  if (!type) return DeclineLevels(context.target, levels->count);

  const Coding coding = Encode(*levels, *type);
  const ValueId old = graph.output(node);
  const FakeQuantize op = {levels->count, StorageType(context.target, *type, graph.element(old))};
  Patch patch(graph);
  const ValueId codes = AddWithOutputLimits(patch, node, op, coding.codes);
  return ReplaceByDequantize(std::move(patch), old, codes, coding.grid);
}

// The types that the consumer of `weights` takes, the narrowest first.
std::vector<CodeType> WeightTypes(const RuleContext& context, ValueId weights) {
  const Graph& graph = context.graph;
  std::vector<CodeType> types = context.target.activation_types;
  for (Walk walk(weights); const ValueId value : walk) {
    if (graph.uses(value).empty()) break;
    const Use use = std::ranges::min(graph.uses(value), {}, &Use::node);
    const Op& op = graph.op(use.node);
    if (op.moves_data() || op.As<ScaleShift>() != nullptr || op.As<Dequantize>() != nullptr) {
      walk.Add(graph.output(use.node));
      continue;
    }
    const std::vector<CodeType>& taken = context.target.port(op.name(), use.port).types;
    if (!taken.empty()) types = taken;
    if (!IsContraction(op)) return types;
  }
  std::ranges::stable_sort(types, {}, &CodeType::bits);
  return types;
}

// The same split for constant data, with the codes computed.
absl::StatusOr<Outcome> QuantizeWeights(const RuleContext& context, NodeId node) {
  const Graph& graph = context.graph;
  if (!context.target.update_precisions) return NoMatch{};
  LOWBIT_ASSIGN_OR_RETURN(const Tensor weights, EvaluateWeights(context, graph.input(node, 0)));
  if (!weights) return NoMatch{};
  const std::optional<Levels> levels = LevelsToSplit(context, node);
  const Tensor* in_low = graph.constant(graph.input(node, 1));
  const Tensor* in_high = graph.constant(graph.input(node, 2));
  if (!levels || in_low == nullptr || in_high == nullptr) return NoMatch{};
  const ValueId old = graph.output(node);
  const std::optional<CodeType> type = ChooseCodeType(WeightTypes(context, old), *levels);
  if (!type) return DeclineLevels(context.target, levels->count);

  const Coding coding = Encode(*levels, *type);
  LOWBIT_ASSIGN_OR_RETURN(
      Tensors codes,
      context.evaluator.Defer(
          FakeQuantize{levels->count, type->storage()},
          {weights, *in_low, *in_high, coding.codes.low.ToTensor(ElementType::kF32, weights.rank()),
           coding.codes.high.ToTensor(ElementType::kF32, weights.rank())}));
  Patch patch(graph);
  const ValueId stored = patch.Constant(std::move(codes.front()));
  return ReplaceByDequantize(std::move(patch), old, stored, coding.grid);
}

// `codes` with each element under a negative scale reflected: q -> mirror - q.
Param Reflect(const Param& codes, const Param& scale, double mirror) {
  return Param::Zip(codes, scale, [&](double q, double s) { return s < 0 ? mirror - q : q; });
}

absl::StatusOr<Tensor> ReflectWeights(const Evaluator& evaluator, const Tensor& codes,
                                      const Param& scale, double mirror) {
  const Tensor sign =
      scale.Map([](double s) { return s < 0 ? -1 : 1; }).ToTensor(ElementType::kF32, codes.rank());
  const Tensor offset = Reflect(0, scale, mirror).ToTensor(ElementType::kF32, codes.rank());
  LOWBIT_ASSIGN_OR_RETURN(const Tensors real, evaluator.Defer(Dequantize{}, {codes, sign, offset}));
  LOWBIT_ASSIGN_OR_RETURN(const Tensors result, evaluator.Defer(Convert{codes.element()}, real));
  return result.front();
}

// (q - z) * s == ((m - q) - (m - z)) * -s, with m = qmin + qmax, so that the codes stay in range.
absl::StatusOr<Outcome> MakeScalePositive(const RuleContext& context, NodeId node) {
  const Graph& graph = context.graph;
  const ValueId old = graph.output(node);
  const std::optional<Dequantized> input = MatchDequantize(graph, old);
  if (!input || input->grid.scale.Hull().low >= 0) return NoMatch{};
  const Param& scale = input->grid.scale;
  const NodeId producer = graph.producer(input->codes);
  const Tensor* weights = graph.constant(input->codes);
  const std::optional<Limits> limits = OutputLimits(graph, producer);

  Patch patch(graph);
  ValueId codes = kNoValue;
  double mirror = 0;
  if (weights != nullptr && IsInteger(weights->element()) && BitWidth(weights->element()) <= 16) {
    const Interval range = RangeOf(weights->element());
    const bool symmetric = range.low < 0 && HullOf(*weights).low > range.low;
    mirror = symmetric ? 0 : range.low + range.high;
    // A layer takes a negative scale more readily than a new or varying zero point.
    const Param& zero = input->grid.zero;
    const Param reflected = Reflect(zero, scale, mirror);
    if (zero.is_scalar() && reflected != zero && (zero.Is(0) || !reflected.is_scalar())) {
      return NoMatch{};
    }
    LOWBIT_ASSIGN_OR_RETURN(Tensor tensor,
                            ReflectWeights(context.evaluator, *weights, scale, mirror));
    codes = patch.Constant(std::move(tensor));
  } else if (limits && GivesCodes(context, producer) && graph.sole_user(input->codes)) {
    const Interval range = Hull(limits->low.Hull(), limits->high.Hull());
    mirror = range.low + range.high;
    codes = AddWithOutputLimits(
        patch, producer, *graph.Match<FakeQuantize>(producer),
        {Reflect(limits->low, scale, mirror), Reflect(limits->high, scale, mirror)});
  } else {
    return NoMatch{};
  }
  return ReplaceByDequantize(std::move(patch), old, codes,
                             {.scale = scale.Map([](double s) { return std::abs(s); }),
                              .zero = Reflect(input->grid.zero, scale, mirror)});
}

}  // namespace

void AddSplitRewrites(Rewrites& rewrites) {
  rewrites.push_back({.name = "quantize-weights",
                      .exactness = Exactness::kReal,
                      .meaning = "Stores fake-quantized weights as codes and a dequantization.",
                      .anchors = At<FakeQuantize>(),
                      .rule = QuantizeWeights});
  rewrites.push_back(
      {.name = "split-quantizer",
       .exactness = Exactness::kReal,
       .meaning = "Splits a FakeQuantize into one that gives codes and their dequantization.",
       .anchors = At<FakeQuantize>(),
       .rule = SplitQuantizer});
  rewrites.push_back(
      {.name = "make-scale-positive",
       .exactness = Exactness::kReal,
       .meaning = "Reflects the codes of a quantizer or constant wherever their scale is negative.",
       .anchors = At<Dequantize>(),
       .rule = MakeScalePositive});
}

}  // namespace lowbit
