// Absorbs the arithmetic before or after a FakeQuantize into its limits.
#include <algorithm>
#include <cmath>

#include "lowbit/ir/ops/contraction.h"
#include "lowbit/ir/ops/elementwise.h"
#include "lowbit/ir/ops/quantization.h"
#include "lowbit/passes/lowering/acceptance.h"
#include "lowbit/passes/lowering/families.h"
#include "lowbit/passes/quantization/affine.h"
#include "lowbit/passes/quantization/grid.h"
#include "lowbit/passes/quantization/param.h"
#include "lowbit/passes/quantization/quantizer.h"
#include "lowbit/passes/rules/marks.h"
#include "lowbit/passes/rules/rule.h"
#include "lowbit/passes/rules/walk.h"

namespace lowbit {
namespace {

// Whether `value` is the result of a contraction, up to its dequantization.
bool FollowsContraction(const Graph& graph, ValueId value) {
  constexpr int kDequantizationOps = 3;
  for (int step = 0; step <= kDequantizationOps; ++step) {
    const NodeId node = graph.producer(value);
    if (IsContraction(graph.op(node))) return true;
    if (const std::optional<Dequantized> affine = MatchAffine(graph, value)) {
      value = affine->codes;
    } else if (graph.Match<Convert>(node) != nullptr || graph.Match<ScaleShift>(node) != nullptr) {
      value = graph.input(node, 0);
    } else {
      break;
    }
  }
  return false;
}

absl::Status MarkBias(PassContext& pass) {
  const Graph& graph = pass.context().graph;
  return ForEachNode(graph, [&](NodeId node) {
    const auto* binary = graph.Match<Binary>(node);
    if (binary == nullptr || binary->kind != Binary::Kind::kAdd) return absl::OkStatus();
    const std::optional<Dequantized> sum = MatchAffine(graph, graph.output(node));
    if (sum && FollowsContraction(graph, sum->codes) &&
        std::ranges::count_if(sum->grid.zero.extents(), [](int64_t n) { return n > 1; }) <= 1) {
      pass.marks().biases.insert(node);
      pass.Note(node, [] { return "is a bias"; });
    }
    return absl::OkStatus();
  });
}

// Declines limits that `type` would move by a noticeable part of a level, or cannot hold at all.
std::optional<Declined> CheckLimits(const Limits& limits, int64_t levels, ElementType type) {
  constexpr double kMostOfALevel = 1.0 / 64;
  const Param fit = Param::Zip(limits.low, limits.high, [&](double low, double high) {
    const double moved = std::abs(RoundTo(type, low) - low) + std::abs(RoundTo(type, high) - high);
    const double step = std::abs(high - low) / static_cast<double>(levels - 1);
    return moved <= (low == high ? std::abs(low) * 0x1p-22 : step * kMostOfALevel);
  });
  if (fit.Is(1)) return std::nullopt;
  return Declined{.code = "limits-lose-precision",
                  .reason = absl::StrCat(ToString(type), " cannot hold ", levels, " levels from ",
                                         ToString(limits.low), " to ", ToString(limits.high)),
                  .hint = "avoid scales and shifts that dwarf the quantizer's range"};
}

Outcome FuseConvertIntoQuantizer(const Graph& graph, NodeId node) {
  const ValueId converted = graph.input(node, 0);
  const ValueId x = graph.input(converted, 0);
  if (!IsLossless(graph.element(x), graph.element(converted))) {
    if (!IsFloat(graph.element(x))) return NoMatch{};
    return Declined{
        .code = "lossy-convert",
        .reason = absl::StrCat("the conversion from ", ToString(graph.element(x)), " to ",
                               ToString(graph.element(converted)), " changes values"),
        .hint = "quantize before converting"};
  }
  // The quantizer computes in f32 unless its data is f64.
  if (!IsInteger(graph.element(x)) || graph.element(converted) == ElementType::kF64) {
    return NoMatch{};
  }
  const FakeQuantize op = {graph.Match<FakeQuantize>(node)->levels,
                           graph.element(graph.output(node))};
  const ValueSpan in = graph.inputs(node);
  Patch patch(graph);
  patch.Replace(graph.output(node), patch.AddInPlaceOf(node, op, {x, in[1], in[2], in[3], in[4]}));
  return patch;
}

// FQ((q - z) * s; il, ih) == FQ(q; il / s + z, ih / s + z).
//
// A negative s reverses the order of q, so both pairs of limits swap. That holds only for
// il < ih, since what lies outside an inverted or empty interval does not run backwards.
Outcome FuseIntoQuantizerInput(const RuleContext& context, NodeId node) {
  const Graph& graph = context.graph;
  const ValueId real = graph.input(node, 0);
  if (graph.Match<Convert>(real) != nullptr) return FuseConvertIntoQuantizer(graph, node);
  if (context.marks.biases.contains(graph.producer(real))) return NoMatch{};
  const std::optional<Dequantized> input = MatchAffine(graph, real);
  const std::optional<Limits> in = InputLimits(graph, node);
  const std::optional<Limits> out = OutputLimits(graph, node);
  if (!input || !in || !out || graph.element(real) == ElementType::kF64) return NoMatch{};
  const auto& [scale, zero] = input->grid;

  const Param usable = Param::Zip(scale, in->high - in->low, [](double s, double width) {
    return s > 0 || (s < 0 && width > 0);
  });
  if (!usable.Is(1)) {
    return Declined{.code = "scale-not-invertible",
                    .reason = absl::StrCat("the scale ", ToString(scale),
                                           " is 0, or negative where the input limits do not rise"),
                    .hint = "remove pruned channels, and order the quantizer's limits"};
  }
  FakeQuantize op = *graph.Match<FakeQuantize>(node);
  const Param negative = scale.Map([](double s) { return s < 0; });
  const Limits moved = SwapWhere({in->low / scale + zero, in->high / scale + zero}, negative);
  const ElementType working = WorkingType(graph.element(real));
  if (std::optional<Declined> why = CheckLimits(moved, op.levels, working)) return *std::move(why);

  if (graph.element(input->codes) != graph.element(real))
    op.type = graph.element(graph.output(node));
  Patch patch(graph);
  Values operands = {input->codes, AddParam(patch, moved.low, working, real),
                     AddParam(patch, moved.high, working, real), graph.input(node, 3),
                     graph.input(node, 4)};
  if (!negative.Is(0)) {
    const Limits swapped = SwapWhere(*out, negative);
    operands[3] = AddParam(patch, swapped.low, working, real);
    operands[4] = AddParam(patch, swapped.high, working, real);
  }
  patch.Replace(graph.output(node), patch.AddInPlaceOf(node, op, operands));
  return patch;
}

// Arithmetic on the result of a FakeQuantize that nothing else reads.
struct Tail {
  NodeId quantizer;
  Limits limits;
  Grid grid;
};

std::optional<Tail> MatchTail(const Graph& graph, NodeId node) {
  const auto is_quantizer = [&](ValueId in) { return graph.Match<FakeQuantize>(in) != nullptr; };
  if (std::ranges::none_of(graph.inputs(node), is_quantizer)) return std::nullopt;
  std::optional<Dequantized> affine = MatchAffine(graph, graph.output(node));
  if (!affine || !graph.sole_user(affine->codes)) return std::nullopt;
  const NodeId quantizer = graph.producer(affine->codes);
  std::optional<Limits> limits = OutputLimits(graph, quantizer);
  if (!limits) return std::nullopt;
  return Tail{quantizer, *std::move(limits), std::move(affine->grid)};
}

// The same, unless it is a dequantization that an integer op may use.
std::optional<Tail> MatchSpareTail(const RuleContext& context, NodeId node) {
  std::optional<Tail> tail = MatchTail(context.graph, node);
  if (tail && GivesCodes(context, tail->quantizer) &&
      FeedsIntegerOp(context, context.graph.output(node))) {
    return std::nullopt;
  }
  return tail;
}

// (FQ(x; ol, oh) - z) * s == FQ(x; (ol - z) * s, (oh - z) * s), for any s. `rest` is the part of
// the tail's scale that stays outside.
Outcome Absorb(const Graph& graph, NodeId node, const Tail& tail, const Grid& absorbed,
               const Param& rest) {
  const ValueId old = graph.output(node);
  const ElementType working = WorkingType(graph.element(old));
  const Limits limits = {(tail.limits.low - absorbed.zero) * absorbed.scale,
                         (tail.limits.high - absorbed.zero) * absorbed.scale};
  const FakeQuantize op = {graph.Match<FakeQuantize>(tail.quantizer)->levels,
                           rest.Is(1) ? graph.element(old) : working};
  if (std::optional<Declined> why = CheckLimits(limits, op.levels, working)) return *std::move(why);
  Patch patch(graph);
  const ValueId fused = AddWithOutputLimits(patch, tail.quantizer, op, limits);
  return ReplaceByDequantize(std::move(patch), old, fused, {.scale = rest});
}

// A pass, so that it runs once and split-quantizer has the last word.
absl::Status ComposeQuantizers(PassContext& pass) {
  const RuleContext& context = pass.context();
  return ForEachNode(context.graph, [&](NodeId node) {
    if (context.graph.Match<Dequantize>(node) == nullptr) return absl::OkStatus();
    const std::optional<Tail> tail = MatchTail(context.graph, node);
    if (!tail || !GivesCodes(context, tail->quantizer)) return absl::OkStatus();
    return pass.Submit(node, Absorb(context.graph, node, *tail, tail->grid, 1));
  });
}

Outcome FuseSubtractIntoQuantizer(const RuleContext& context, NodeId node) {
  const std::optional<Tail> tail = MatchSpareTail(context, node);
  if (!tail || tail->grid.zero.Is(0)) return NoMatch{};
  return Absorb(context.graph, node, *tail, {.zero = tail->grid.zero}, tail->grid.scale);
}

Outcome FuseMultiplyIntoQuantizer(const RuleContext& context, NodeId node) {
  const std::optional<Tail> tail = MatchSpareTail(context, node);
  if (!tail || !tail->grid.zero.Is(0)) return NoMatch{};
  return Absorb(context.graph, node, *tail, tail->grid, 1);
}

// Arithmetic with a constant on losslessly converted integers is one dequantization of them.
Outcome FuseConvert(const RuleContext& context, NodeId node) {
  const Graph& graph = context.graph;
  const auto is_convert = [&](ValueId in) { return graph.Match<Convert>(in) != nullptr; };
  if (std::ranges::none_of(graph.inputs(node), is_convert)) return NoMatch{};
  const ValueId old = graph.output(node);
  const std::optional<Dequantized> affine = MatchAffine(graph, old);
  if (!affine || !is_convert(affine->codes)) return NoMatch{};
  const ValueId codes = graph.input(affine->codes, 0);
  if (!IsInteger(graph.element(codes)) || !IsLossless(graph.element(codes), graph.element(old))) {
    return NoMatch{};
  }
  return ReplaceByDequantize(Patch(graph), old, codes, affine->grid);
}

}  // namespace

void AddQuantizerFusions(Rewrites& rewrites) {
  rewrites.push_back(
      {.name = "compose-quantizer",
       .exactness = Exactness::kReal,
       .stage = Stage::kChoose,
       .meaning = "Joins a split quantizer with its dequantization, so its type is chosen again.",
       .pass = ComposeQuantizers,
       .optional = true});
  rewrites.push_back({.name = "mark-bias",
                      .stage = Stage::kFuse,
                      .meaning = "Keeps the constant added to a layer out of the next quantizer.",
                      .pass = MarkBias});
  rewrites.push_back({.name = "fuse-convert",
                      .stage = Stage::kFuse,
                      .meaning = "Joins a lossless Convert of integers with the arithmetic on it.",
                      .anchors = At<Binary>(),
                      .rule = FuseConvert});
  rewrites.push_back(
      {.name = "fuse-into-quantizer-input",
       .exactness = Exactness::kReal,
       .stage = Stage::kFuse,
       .meaning = "Absorbs a dequantization or a constant shift into a quantizer's input limits.",
       .anchors = At<FakeQuantize>(),
       .rule = FuseIntoQuantizerInput});
  rewrites.push_back({.name = "fuse-subtract-into-quantizer",
                      .exactness = Exactness::kReal,
                      .stage = Stage::kFuse,
                      .meaning = "Absorbs a zero point into a quantizer's output limits.",
                      .anchors = At<Dequantize, Binary>(),
                      .rule = FuseSubtractIntoQuantizer});
  rewrites.push_back({.name = "fuse-multiply-into-quantizer",
                      .exactness = Exactness::kReal,
                      .stage = Stage::kFuse,
                      .meaning = "Absorbs a scale into a quantizer's output limits.",
                      .anchors = At<Dequantize, Binary>(),
                      .rule = FuseMultiplyIntoQuantizer});
}

}  // namespace lowbit
