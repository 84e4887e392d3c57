// Brings every spelling of a dequantization into one Dequantize node, and tidies that node.
#include <cmath>

#include "absl/algorithm/container.h"
#include "lowbit/ir/ops/contraction.h"
#include "lowbit/ir/ops/elementwise.h"
#include "lowbit/ir/ops/quantization.h"
#include "lowbit/ir/ops/window.h"
#include "lowbit/passes/analysis/accumulator.h"
#include "lowbit/passes/analysis/ranges.h"
#include "lowbit/passes/lowering/acceptance.h"
#include "lowbit/passes/lowering/families.h"
#include "lowbit/passes/lowering/layer_operand.h"
#include "lowbit/passes/quantization/grid.h"
#include "lowbit/passes/quantization/layer.h"
#include "lowbit/passes/quantization/param.h"
#include "lowbit/passes/quantization/refusals.h"
#include "lowbit/passes/rules/editing.h"
#include "lowbit/passes/rules/rule.h"
#include "lowbit/passes/targets/target.h"

namespace lowbit {
namespace {

// Wider integers are indices or counts, unless a scale or zero point says otherwise.
bool IsCodeType(ElementType type) {
  return IsInteger(type) ? BitWidth(type) <= 16 : IsTinyFloat(type);
}

// Whether `value` is only ever quantized again or taken as a zero point, scale or limit.
bool IsOnlyParameter(const Graph& graph, ValueId value) {
  for (const Use& use : graph.uses(value)) {
    const bool subtracted = use.port == 1 && graph.op(use.node).Is(kSubtract);
    if (!subtracted && graph.Match<FakeQuantize>(use.node) == nullptr) return false;
  }
  return true;
}

absl::StatusOr<Outcome> RecognizeConvert(const Graph& graph, NodeId node) {
  const ValueId codes = graph.input(node, 0);
  const ValueId real = graph.output(node);
  const bool exact = IsLossless(graph.element(codes), graph.element(real));
  if (!IsCodeType(graph.element(codes)) || !IsWideFloat(graph.element(real)) || !exact ||
      (graph.constant(codes) != nullptr && IsOnlyParameter(graph, real))) {
    return NoMatch{};
  }
  return ReplaceByDequantize(Patch(graph), real, codes, Grid());
}

// `value` as a dequantization that has not been scaled yet, but perhaps negated.
std::optional<Dequantized> MatchUnscaled(const RuleContext& context, ValueId value) {
  const Graph& graph = context.graph;
  if (graph.Match<Dequantize>(value) != nullptr) {
    std::optional<Dequantized> input = MatchDequantize(graph, value);
    if (input && (input->grid.scale.Is(1) || input->grid.scale.Is(-1))) return input;
    return std::nullopt;
  }
  if (graph.Match<Convert>(value) != nullptr) {
    const ValueId codes = graph.input(value, 0);
    if (graph.element(codes) == ElementType::kI32 && BitWidth(graph.element(value)) >= 32) {
      return Dequantized{codes, Grid()};
    }
  }
  if (graph.constant(value) != nullptr || !context.ranges.Codes(value)) return std::nullopt;
  return Dequantized{value, Grid()};
}

// Whether `real` holds every q - zero exactly, as the Dequantize that computes in f32 does.
bool HoldsDifference(const RuleContext& context, ValueId codes, const Param& zero,
                     ElementType real) {
  if (BitWidth(real) >= 32) return true;
  const std::optional<Interval> range = context.ranges.Codes(codes);
  const double limit = real == ElementType::kF16 ? 2048 : 256;
  return range && zero.IsIntegral() && range->high - zero.Hull().low <= limit &&
         zero.Hull().high - range->low <= limit;
}

// In 1 - x, a converted bool or wide integer is a mask. Runtimes find attention by that spelling.
bool IsMask(const Graph& graph, ValueId value) {
  return graph.Match<Convert>(value) != nullptr &&
         !IsCodeType(graph.element(graph.input(value, 0)));
}

// (q - z) and (z - q), then times s. Each step gives the same bits as the ops that it replaces.
absl::StatusOr<Outcome> RecognizeStep(const RuleContext& context, NodeId node, bool multiplies) {
  const Graph& graph = context.graph;
  const ValueId real = graph.output(node);
  if (!IsWideFloat(graph.element(real))) return NoMatch{};
  for (const int port : {0, 1}) {
    const ValueId other = graph.input(node, 1 - port);
    if (graph.constant(other) == nullptr && graph.Match<Convert>(other) == nullptr &&
        graph.Match<Dequantize>(other) == nullptr) {
      continue;
    }
    const std::optional<Dequantized> input = MatchUnscaled(context, graph.input(node, port));
    const std::optional<Param> constant = input ? RealConstant(graph, other) : std::nullopt;
    if (!constant || !constant->FitsIn(graph.shape(input->codes)) ||
        graph.shape(real).rank() != graph.shape(input->codes).rank()) {
      continue;
    }
    if (!multiplies && input->grid != Grid()) continue;
    if (!multiplies && port == 1 && constant->Is(1) && IsMask(graph, graph.input(node, 1)))
      continue;
    const Grid grid = multiplies ? Grid{input->grid.scale * *constant, input->grid.zero}
                                 : Grid{port == 0 ? 1 : -1, *constant};
    if (!HoldsDifference(context, input->codes, grid.zero, graph.element(real))) continue;
    return ReplaceByDequantize(Patch(graph), real, input->codes, grid);
  }
  return NoMatch{};
}

absl::StatusOr<Outcome> Recognize(const RuleContext& context, NodeId node) {
  const Binary* binary = context.graph.Match<Binary>(node);
  if (binary == nullptr) return RecognizeConvert(context.graph, node);
  const bool multiplies = binary->kind == Binary::Kind::kMultiply;
  if (!multiplies && binary->kind != Binary::Kind::kSubtract) return NoMatch{};
  return RecognizeStep(context, node, multiplies);
}

// A Quantize begins with that same division.
Outcome AbsorbDivisor(const RuleContext& context, NodeId node) {
  const Graph& graph = context.graph;
  const ValueId quotient = graph.input(node, 0);
  const Binary* binary = graph.Match<Binary>(quotient);
  if (binary == nullptr || binary->kind != kDivide.kind ||
      graph.element(quotient) != ElementType::kF32)
    return NoMatch{};
  const ValueSpan in = graph.inputs(graph.producer(quotient));
  const std::optional<Grid> grid = GridOf(graph, node);
  const std::optional<Param> divisor = RealConstant(graph, in[1]);
  if (!grid || !grid->scale.Is(1) || !divisor || divisor->Hull().low <= 0 ||
      !divisor->FitsIn(graph.shape(in[0])) ||
      graph.shape(in[0]).rank() != graph.shape(quotient).rank()) {
    return NoMatch{};
  }
  Patch patch(graph);
  const ValueId scale = AddParam(patch, *divisor, ElementType::kF32, in[0]);
  patch.Replace(graph.output(node),
                patch.AddInPlaceOf(node, graph.op(node), {in[0], scale, graph.input(node, 2)}));
  return patch;
}

// a * q + b == (q - (-b / a)) * a, where a is 0 only if b is.
absl::StatusOr<Outcome> ScaleShiftToDequantize(const RuleContext& context, NodeId node) {
  const Graph& graph = context.graph;
  const ValueId codes = graph.input(node, 0);
  const std::optional<Param> scale = RealConstant(graph, graph.input(node, 1));
  const std::optional<Param> shift =
      graph.input(node, 2) == kNoValue ? Param(0) : RealConstant(graph, graph.input(node, 2));
  const Shape& shape = graph.shape(codes);
  if (!scale || !shift || !scale->FitsIn(shape) || !shift->FitsIn(shape) ||
      graph.shape(graph.output(node)).rank() != shape.rank()) {
    return NoMatch{};
  }
  const bool quantized = graph.constant(codes) != nullptr
                             ? IsCodeType(graph.element(codes))
                             : IsCodeType(graph.element(codes)) || context.ranges.Codes(codes) ||
                                   graph.Match<Dequantize>(codes) != nullptr;
  // On a target that ends in ScaleShifts, one is final unless a layer can use its codes.
  const bool is_final =
      context.target.dequantize == Spelling::kScaleShift &&
      (graph.element(codes) == ElementType::kI32 || !FeedsContraction(context, graph.output(node)));
  if (!quantized || is_final) return NoMatch{};
  const std::optional<Param> zero = DivideWhereNeeded(Param(0) - *shift, *scale);
  if (!zero) return DeclineZeroScale(*scale);
  return ReplaceByDequantize(Patch(graph), graph.output(node), codes, {*scale, SnapDerived(*zero)});
}

// D(D(q; z, s); z', s') == D(q; z + z' / s, s * s'), where s is 0 only if z' is. A widening
// Convert is the identity grid.
absl::StatusOr<Outcome> MergeDequantize(const RuleContext& context, NodeId node) {
  const Graph& graph = context.graph;
  const ValueId input = graph.input(node, 0);
  const ValueId real = graph.output(node);
  if (graph.Match<Dequantize>(input) == nullptr || !IsWideFloat(graph.element(real))) {
    return NoMatch{};
  }
  const bool converts = graph.Match<Convert>(node) != nullptr;
  if (converts && !IsLossless(graph.element(input), graph.element(real))) return NoMatch{};
  const std::optional<Dequantized> inner = MatchDequantize(graph, input);
  const std::optional<Grid> outer = converts ? Grid() : GridOf(graph, node);
  if (!inner || !outer) return NoMatch{};
  const std::optional<Param> offset = DivideWhereNeeded(outer->zero, inner->grid.scale);
  if (!offset) return DeclineZeroScale(inner->grid.scale);
  return ReplaceByDequantize(Patch(graph), real, inner->codes,
                             {inner->grid.scale * outer->scale, inner->grid.zero + *offset});
}

absl::StatusOr<Outcome> NarrowZeroPoint(const RuleContext& context, NodeId node) {
  const Graph& graph = context.graph;
  const ValueId codes = graph.input(node, 0);
  const ElementType type = graph.element(codes);
  const Tensor* stored = graph.constant(graph.input(node, 2));
  if (stored == nullptr || !IsInteger(type)) return NoMatch{};
  // A stored 0 costs nothing, and is how ONNX files usually state the type of the codes.
  if (stored->element() == type && context.target.dequantize == Spelling::kDequantize) {
    return NoMatch{};
  }
  const std::optional<Grid> grid = GridOf(graph, node);
  if (!grid || !grid->zero.IsIntegral() || !RangeOf(type).Contains(grid->zero.Hull()) ||
      (stored->element() == type && !grid->zero.Is(0))) {
    return NoMatch{};
  }
  Patch patch(graph);
  const ValueId zero = grid->zero.Is(0) ? kNoValue : AddParam(patch, grid->zero, type, codes);
  patch.Replace(graph.output(node),
                patch.AddInPlaceOf(node, graph.op(node), {codes, graph.input(node, 1), zero}));
  return patch;
}

// Each element moves by |s * (round(z) - z)|, which is at most |s| / 2.
absl::StatusOr<Outcome> RoundZeroPoint(const RuleContext& context, NodeId node) {
  const Graph& graph = context.graph;
  const ValueId real = graph.output(node);
  const std::optional<Dequantized> input = MatchDequantize(graph, real);
  if (!input || input->grid.zero.IsIntegral()) return NoMatch{};
  const ElementType type = graph.element(input->codes);
  if (!IsInteger(type) || !IsCodeType(type)) return NoMatch{};
  const Param zero = SnapToCodes(input->grid.zero, 0.5);
  if (!RangeOf(type).Contains(zero.Hull())) {
    return Declined{.code = "zero-point-out-of-range",
                    .reason = absl::StrCat("the zero point ", ToString(input->grid.zero),
                                           " lies outside ", ToString(type)),
                    .hint = "calibrate so that the quantizer's range holds 0"};
  }
  Patch patch(graph);
  patch.Replace(real,
                AddDequantize(patch, input->codes, {input->grid.scale, zero}, graph.element(real)));
  return Lossy{std::move(patch), Magnitude((zero - input->grid.zero) * input->grid.scale)};
}

// Without padding, a fractional zero point costs nothing: its correction joins the bias.
absl::StatusOr<Outcome> RoundPaddedZeroPoint(const RuleContext& context, NodeId node) {
  const Graph& graph = context.graph;
  const std::optional<Layer> layer = Layer::Match(graph, node);
  if (!layer || !IsReady(context, *layer, 0) || !IsReady(context, *layer, 1)) return NoMatch{};
  const Convolution& op = *layer->convolution();
  const std::optional<Dequantized> data = MatchDequantize(graph, layer->operand(0));
  const std::optional<Dequantized> weights = MatchDequantize(graph, layer->operand(1));
  const std::optional<WindowAxes> window = op.Geometry(layer->shape(0), layer->shape(1));
  const auto is_padded = [](const WindowAxis& axis) { return axis.pad_begin + axis.pad_end != 0; };
  if (!data || !weights || !window || data->grid.zero.IsIntegral() ||
      absl::c_none_of(*window, is_padded)) {
    return NoMatch{};
  }
  const Param zero = SnapToCodes(data->grid.zero, 0.5);
  const Interval codes = context.ranges.Codes(weights->codes).value_or(kAnyNumber);
  const auto terms =
      static_cast<double>(SumLength(op, layer->shape(0), layer->shape(1)).value_or(0));
  const double weight =
      Magnitude(codes - weights->grid.zero.Hull()) * Magnitude(weights->grid.scale);
  Patch patch(graph);
  const ValueId rounded =
      AddDequantize(patch, data->codes, {data->grid.scale, zero}, graph.element(layer->operand(0)));
  patch.Replace(layer->output(), AddWithData(patch, node, op, rounded)[0]);
  return Lossy{std::move(patch),
               Magnitude((zero - data->grid.zero) * data->grid.scale) * terms * weight};
}

}  // namespace

void AddCanonicalRewrites(Rewrites& rewrites) {
  rewrites.push_back({"recognize-dequantize", Exactness::kExact, Stage::kRecognize,
                      "Reads Convert, Subtract and Multiply on codes as one Dequantize.",
                      At<Convert, Binary>(), Recognize});
  rewrites.push_back({"absorb-divisor", Exactness::kExact, Stage::kRecognize,
                      "Takes a division by a constant as the scale of the Quantize after it.",
                      At<Quantize>(), AbsorbDivisor});
  rewrites.push_back({"scale-shift-to-dequantize", Exactness::kReal, Stage::kRecognize,
                      "Reads a ScaleShift of codes as a Dequantize.", At<ScaleShift>(),
                      ScaleShiftToDequantize});
  rewrites.push_back({"merge-dequantize", Exactness::kReal, Stage::kRecognize,
                      "Merges a Dequantize, or a widening Convert, into the Dequantize before it.",
                      At<Dequantize, Convert>(), MergeDequantize});
  rewrites.push_back({"round-zero-point", Exactness::kLossy, Stage::kLower,
                      "Rounds a fractional zero point to the nearest code.", At<Dequantize>(),
                      RoundZeroPoint});
  rewrites.push_back({"round-padded-zero-point", Exactness::kLossy, Stage::kLower,
                      "The same only for the data of a convolution with padding.",
                      At<Convolution>(), RoundPaddedZeroPoint});
  rewrites.push_back({"narrow-zero-point", Exactness::kExact, Stage::kFuse,
                      "Stores a whole zero point in the type of the codes, and drops a zero.",
                      At<Dequantize>(), NarrowZeroPoint});
}

}  // namespace lowbit
