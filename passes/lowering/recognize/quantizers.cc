// Brings quantizers that are written as arithmetic into a Quantize and a Dequantize.
#include <array>

#include "absl/algorithm/container.h"
#include "lowbit/ir/ops/elementwise.h"
#include "lowbit/kernels/evaluator.h"
#include "lowbit/passes/analysis/ranges.h"
#include "lowbit/passes/lowering/families.h"
#include "lowbit/passes/lowering/recognize/written_quantizer.h"
#include "lowbit/passes/quantization/elements.h"
#include "lowbit/passes/rules/editing.h"
#include "lowbit/passes/rules/walk.h"

namespace lowbit {
namespace {

Outcome ReplaceWritten(const Graph& graph, NodeId node, const WrittenQuantizer& quantizer) {
  const ValueId x = quantizer.data;
  const ElementType working = WorkingType(graph.element(x));
  const auto& [scale, zero] = quantizer.encoding;
  const bool is_code = zero.IsIntegral() && RangeOf(quantizer.op.type).Contains(zero.Hull());
  Patch patch(graph);
  const Values inputs = {
      x, AddParam(patch, scale, working, x),
      zero.Is(0) ? kNoValue : AddParam(patch, zero, is_code ? quantizer.op.type : working, x)};
  const ValueId codes = x == graph.output(node) ? patch.Add(quantizer.op, inputs)
                                                : patch.AddInPlaceOf(node, quantizer.op, inputs);
  const ElementType type = graph.element(quantizer.end);
  patch.Replace(quantizer.end, IsInteger(type)
                                   ? patch.ConvertTo(codes, type)
                                   : AddDequantize(patch, codes, quantizer.decoding, type));
  return patch;
}

// where(c, a, b) == (where(c, 1, -1) - z) * s, with s = (a - b) / 2 and z = -(a + b) / (a - b).
Outcome RecognizeTwoLevels(const Graph& graph, NodeId node) {
  const ValueId condition = graph.input(node, 0);
  const ValueId old = graph.output(node);
  const std::optional<Param> a = RealConstant(graph, graph.input(node, 1));
  const std::optional<Param> b = a ? RealConstant(graph, graph.input(node, 2)) : std::nullopt;
  if (!b || !a->is_scalar() || !b->is_scalar() || a == b ||
      !BroadcastsInto(graph, graph.input(node, 1), condition) ||
      !BroadcastsInto(graph, graph.input(node, 2), condition) || !FeedsLayer(graph, old)) {
    return NoMatch{};
  }
  Patch patch(graph);
  const ValueId codes = patch.AddInPlaceOf(
      node, Where{},
      {condition, patch.Scalar(ElementType::kI8, 1), patch.Scalar(ElementType::kI8, -1)});
  return ReplaceByDequantize(std::move(patch), old, codes, {(*a - *b) / 2, (*a + *b) / (*b - *a)});
}

Outcome RecognizeQuantizer(const RuleContext& context, NodeId node) {
  const Graph& graph = context.graph;
  const ValueId own = graph.output(node);
  if (!IsFloat(graph.element(own))) return NoMatch{};
  if (!IsRounded(graph, own))
    return graph.Match<Where>(node) ? RecognizeTwoLevels(graph, node) : NoMatch{};
  // The earliest whole numbers of the chain give the quantizer that absorbs most.
  Walk walk(own);
  for (const ValueId value : walk) {
    const std::optional<ChainStep> step = StepTo(graph, value);
    if (step && IsRounded(graph, step->input)) walk.Add(step->input);
  }
  for (ValueSpan chain = walk.values(); !chain.empty(); chain.remove_suffix(1)) {
    auto match = MatchWrittenQuantizer(context, chain.back());
    if (const auto* quantizer = std::get_if<WrittenQuantizer>(&match)) {
      return ReplaceWritten(graph, graph.producer(chain.back()), *quantizer);
    }
    if (auto* why = std::get_if<Declined>(&match); why && chain.size() == 1) return std::move(*why);
  }
  return NoMatch{};
}

// Whether steps and copies lead from a quantizer of any spelling to `real`.
bool ComesFromQuantizer(const Graph& graph, ValueId real) {
  for (Walk walk(real); const ValueId value : walk) {
    const NodeId node = graph.producer(value);
    const Op& op = graph.op(node);
    if (op.As<Dequantize>() || op.As<FakeQuantize>() || op.As<FakeConvert>() ||
        IsRounded(graph, value)) {
      return true;
    }
    if (const std::optional<ChainStep> step = StepTo(graph, value)) walk.Add(step->input);
    if (op.moves_data()) walk.Add(graph.input(node, 0));
  }
  return false;
}

bool IsSumOrDifference(const Op& op) { return op.Is(kAdd) || op.Is(kSubtract); }

// x + (q - x) == q, in any order of the three terms. Training needs x only for its gradient.
Outcome RemoveStraightThrough(const RuleContext& context, NodeId node) {
  const Graph& graph = context.graph;
  if (!IsSumOrDifference(graph.op(node)) || !IsFloat(graph.element(graph.output(node)))) {
    return NoMatch{};
  }
  const auto sign = [&](NodeId sum, int port) {
    return port == 1 && graph.op(sum).Is(kSubtract) ? -1 : 1;
  };
  for (const int port : {0, 1}) {
    const NodeId inner = graph.producer(graph.input(node, port));
    if (!IsSumOrDifference(graph.op(inner))) continue;
    const std::array terms = {graph.input(node, 1 - port), graph.input(inner, 0),
                              graph.input(inner, 1)};
    const std::array signs = {sign(node, 1 - port), sign(node, port),
                              sign(node, port) * sign(inner, 1)};
    for (const int kept : {0, 1, 2}) {
      const int a = (kept + 1) % 3;
      const int b = (kept + 2) % 3;
      if (terms[a] != terms[b] || signs[a] == signs[b] || signs[kept] < 0 ||
          !ComesFromQuantizer(graph, terms[kept]) ||
          !BroadcastsInto(graph, terms[a], terms[kept])) {
        continue;
      }
      Patch patch(graph);
      patch.Replace(graph.output(node), terms[kept]);
      return patch;
    }
  }
  return NoMatch{};
}

// Folding computes the codes of weights, in floats. This keeps it from scaling them back.
absl::StatusOr<Outcome> RecognizeWeightCodes(const RuleContext& context, NodeId node) {
  const Graph& graph = context.graph;
  if (!graph.constant(graph.input(node, 0)) || !graph.constant(graph.input(node, 1)) ||
      context.options.expand || !context.target.update_precisions) {
    return NoMatch{};
  }
  const ValueId old = graph.output(node);
  const ElementType real = graph.element(old);
  const std::optional<ChainStep> step = StepTo(graph, old);
  if (!step || !(step->scales() || step->kind == ChainStep::Kind::kSubtract) || !IsFloat(real) ||
      graph.shape(old).rank() < 2 || !FeedsLayer(graph, old, /*through_clamps=*/false)) {
    return NoMatch{};
  }
  const Tensor& weights = *graph.constant(step->input);
  const std::optional<Interval> range = ScanCodes(weights);
  std::optional<ElementType> type = range ? TypeForCodes(*range) : std::nullopt;
  if (!type || weights.IsUniform()) return NoMatch{};
  if (RangeOf(ElementType::kI8).Contains(*range)) type = ElementType::kI8;  // As kernels like them.
  LOWBIT_ASSIGN_OR_RETURN(const Tensors codes, context.evaluator.Defer(Convert{*type}, {weights}));
  Patch patch(graph);
  Values inputs = {patch.Constant(codes.front()), step->operand};
  if (step->kind == ChainStep::Kind::kDivide) {
    inputs[1] =
        patch.Add(Unary{Unary::Kind::kReciprocal}, {patch.ConvertTo(inputs[1], WorkingType(real))});
  } else if (step->shifts()) {
    inputs.insert(inputs.begin() + 1, patch.Scalar(WorkingType(real), 1));
  }
  patch.Replace(old, patch.AddInPlaceOf(node, Dequantize{real}, inputs));
  return patch;
}

// A Dequantize computes in f32 and then rounds to its type, as the Convert does.
Outcome DequantizeToHalf(const RuleContext& context, NodeId node) {
  const Graph& graph = context.graph;
  const ValueId real = graph.input(node, 0);
  const ValueId half = graph.output(node);
  const auto* dequantize = graph.Match<Dequantize>(real);
  if (dequantize == nullptr || dequantize->type != ElementType::kF32 ||
      graph.element(half) != ElementType::kF16 ||
      BitWidth(graph.element(graph.input(graph.producer(real), 0))) > 16 ||
      !FeedsLayer(graph, half)) {
    return NoMatch{};
  }
  Patch patch(graph);
  patch.Replace(half, patch.Add(Dequantize{ElementType::kF16, dequantize->blocks},
                                graph.inputs(graph.producer(real))));
  return patch;
}

// Its decomposition holds the minifloat codes, and the steps that dequantize them.
absl::StatusOr<Outcome> SplitFakeConvert(const RuleContext& context, NodeId node) {
  const ElementType storage = context.graph.Match<FakeConvert>(node)->storage;
  const auto takes = [&](const PortProfile& port) {
    return absl::c_linear_search(port.minifloats, storage);
  };
  const auto has_port = [&](const auto& op) { return absl::c_any_of(op.second, takes); };
  if (absl::c_none_of(context.target.ops, has_port) ||
      !FeedsLayer(context.graph, context.graph.output(node))) {
    return NoMatch{};
  }
  return DecomposeNode(context, node);
}

}  // namespace

void AddWrittenQuantizerRewrites(Rewrites& rewrites) {
  rewrites.push_back(
      {"recognize-weight-codes", Exactness::kReal, Stage::kFold,
       "Stores as integers the whole numbers that are scaled into a layer's weights.", At<Binary>(),
       RecognizeWeightCodes});
  rewrites.push_back({"remove-straight-through", Exactness::kReal, Stage::kRecognize,
                      "Reads x + (q - x) as q, where q comes from a quantizer.", At<Binary>(),
                      RemoveStraightThrough});
  rewrites.push_back(
      {"recognize-quantizer", Exactness::kReal, Stage::kRecognize,
       "Reads scaling, shifting, rounding and clamping as a Quantize that gives the same codes.",
       At<Unary, Binary, Where, Convert, Clamp>(), RecognizeQuantizer});
  rewrites.push_back(
      {"dequantize-to-half", Exactness::kExact, Stage::kRecognize,
       "Merges a Convert to f16 on the way to a layer into the Dequantize before it.",
       At<Convert>(), DequantizeToHalf});
  rewrites.push_back({"split-fake-convert", Exactness::kExact, Stage::kRecognize,
                      "Splits a FakeConvert into codes and their dequantization, if the target's "
                      "layers take them.",
                      At<FakeConvert>(), SplitFakeConvert});
}

}  // namespace lowbit
