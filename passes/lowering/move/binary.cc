// Moves dequantizations past addition and multiplication. Parameters broadcast by shape.
#include <array>

#include "lowbit/ir/ops/contraction.h"
#include "lowbit/ir/ops/elementwise.h"
#include "lowbit/ir/ops/expansion.h"
#include "lowbit/ir/ops/quantization.h"
#include "lowbit/passes/lowering/acceptance.h"
#include "lowbit/passes/lowering/families.h"
#include "lowbit/passes/lowering/layers/bias.h"
#include "lowbit/passes/quantization/affine.h"
#include "lowbit/passes/quantization/grid.h"
#include "lowbit/passes/quantization/param.h"
#include "lowbit/passes/quantization/quantizer.h"
#include "lowbit/passes/quantization/refusals.h"
#include "lowbit/passes/rules/rule.h"
#include "lowbit/passes/rules/walk.h"

namespace lowbit {
namespace {

using Kind = Binary::Kind;

bool FitsIn(const Grid& grid, const Shape& shape) {
  return grid.scale.FitsIn(shape) && grid.zero.FitsIn(shape);
}

bool HasZero(const Param& param) {
  return param.Any([](double x) { return x == 0; });
}

struct WithConstant {
  Dequantized input;
  Param constant;
  int constant_port = 1;
};

std::optional<WithConstant> MatchWithConstant(const Graph& graph, NodeId node) {
  for (const int port : {1, 0}) {
    const ValueId other = graph.input(node, 1 - port);
    if (graph.Match<Dequantize>(other) == nullptr) continue;
    std::optional<Param> constant = RealConstant(graph, graph.input(node, port));
    std::optional<Dequantized> input = constant ? MatchDequantize(graph, other) : std::nullopt;
    if (input) return WithConstant{*std::move(input), *std::move(constant), port};
  }
  return std::nullopt;
}

// Ends a rule on a constant operand. Where that enlarges the shape, the codes are broadcast.
Outcome ReplaceGrid(const RuleContext& context, NodeId node, const WithConstant& match,
                    const Grid& grid) {
  const Graph& graph = context.graph;
  const ValueId output = graph.output(node);
  const Shape& shape = graph.shape(match.input.codes);
  const Shape& constant = graph.shape(graph.input(node, match.constant_port));
  Patch patch(graph);
  ValueId codes = match.input.codes;
  if (Enlarges(constant, shape)) {
    // Broadcasting weights would only make them larger.
    if (graph.constant(codes) != nullptr || !FitsIn(grid, graph.shape(output))) return NoMatch{};
    codes = patch.Add(Broadcast{}, {codes, patch.List(constant.extents().value_or(Ints()))});
  }
  return ReplaceByDequantize(std::move(patch), output, codes, grid);
}

// D(q; z, s) + c == D(q; z - c / s, s), and c - D(q; z, s) == D(q; z + c / s, -s).
absl::StatusOr<Outcome> AddConstant(const RuleContext& context, NodeId node) {
  const Graph& graph = context.graph;
  const Kind kind = graph.Match<Binary>(node)->kind;
  if (kind != Kind::kAdd && kind != Kind::kSubtract) return NoMatch{};
  if (!IsWorthwhile(context, node)) return NoMatch{};
  const std::optional<WithConstant> match = MatchWithConstant(graph, node);
  if (!match || (kind == Kind::kAdd && IsBias(context, match->input.codes, match->constant))) {
    return NoMatch{};
  }
  const Grid& grid = match->input.grid;
  const int64_t size = BroadcastSize(match->constant, grid.scale + grid.zero);
  if (size > kMaxParamSize) return DeclineLargeParam(size);
  const std::optional<Param> steps = DivideWhereNeeded(match->constant, grid.scale);
  if (!steps) return DeclineZeroScale(grid.scale);
  const bool negates = kind == Kind::kSubtract && match->constant_port == 0;
  return ReplaceGrid(context, node, *match,
                     {negates ? Param(0) - grid.scale : grid.scale,
                      kind == Kind::kAdd ? grid.zero - *steps : grid.zero + *steps});
}

Outcome Negate(const Graph& graph, NodeId node) {
  if (graph.Match<Unary>(node)->kind != Unary::Kind::kNegate) return NoMatch{};
  const std::optional<Dequantized> input = MatchDequantize(graph, graph.input(node, 0));
  if (!input) return NoMatch{};
  return ReplaceByDequantize(Patch(graph), graph.output(node), input->codes,
                             {Param(0) - input->grid.scale, input->grid.zero});
}

// D(q; z, s) * c == D(q; z, s * c)
absl::StatusOr<Outcome> MultiplyConstant(const RuleContext& context, NodeId node) {
  if (context.graph.Match<Unary>(node) != nullptr) return Negate(context.graph, node);
  const Kind kind = context.graph.Match<Binary>(node)->kind;
  if (kind != Kind::kMultiply && kind != Kind::kDivide) return NoMatch{};
  const std::optional<WithConstant> match = MatchWithConstant(context.graph, node);
  if (!match) return NoMatch{};
  if (kind == Kind::kDivide && (match->constant_port == 0 || HasZero(match->constant))) {
    return NoMatch{};
  }
  const Grid& grid = match->input.grid;
  const int64_t size = BroadcastSize(match->constant, grid.scale);
  if (size > std::max(kMaxParamSize, grid.scale.size())) return DeclineLargeParam(size);
  // Sums that other ops read too would be converted twice, and runtimes would miss a Gelu.
  const ValueId real = context.graph.input(node, 1 - match->constant_port);
  const bool forks = context.graph.uses(real).size() > 1 &&
                     BitWidth(context.graph.element(match->input.codes)) >= 32;
  if ((forks || !match->constant.is_scalar()) && !IsWorthwhile(context, node)) return NoMatch{};
  const Param scale =
      kind == Kind::kDivide ? grid.scale / match->constant : grid.scale * match->constant;
  return ReplaceGrid(context, node, *match, {scale, grid.zero});
}

using Pair = std::array<Dequantized, 2>;

// Two dequantizations, neither a constant, which has rules of its own, nor bare, as these rules
// leave one.
std::optional<Pair> MatchPair(const Graph& graph, NodeId node, Kind kind) {
  if (graph.Match<Binary>(node)->kind != kind) return std::nullopt;
  Pair pair;
  for (const int port : {0, 1}) {
    std::optional<Dequantized> input = MatchDequantize(graph, graph.input(node, port));
    if (!input || graph.constant(input->codes) != nullptr || input->grid == Grid())
      return std::nullopt;
    pair[port] = *std::move(input);
  }
  return pair;
}

// Whether a layer makes `codes`, through at most a bias, scaling and a quantizer.
bool FollowsLayer(const Graph& graph, ValueId codes) {
  for (Walk walk(codes); const ValueId value : walk) {
    const NodeId node = graph.producer(value);
    if (IsContraction(graph.op(node))) return true;
    const bool with_constant = graph.Match<Binary>(node) && graph.constant(graph.input(node, 1));
    if (with_constant || IsQuantizer(graph, node) || graph.Match<Dequantize>(node))
      walk.Add(graph.input(node, 0));
  }
  return false;
}

bool IsSpatiallyBroadcast(const Shape& shape) {
  for (int axis = 2; axis < shape.rank(); ++axis) {
    if (!shape[axis].SameAs(1)) return false;
  }
  return shape.rank() > 2;
}

// The operand that keeps its real arithmetic: the one whose producer can best absorb it.
int ChooseRealBranch(const Graph& graph, NodeId node, const Pair& pair) {
  std::array<std::array<bool, 5>, 2> merits = {};
  const bool layers_tie = FollowsLayer(graph, pair[0].codes) == FollowsLayer(graph, pair[1].codes);
  for (const int port : {0, 1}) {
    const ValueId codes = pair[port].codes;
    const bool quantizer = IsQuantizer(graph, graph.producer(codes));
    const bool sole = graph.sole_user(codes) && graph.sole_user(graph.input(node, port));
    merits[port] = {quantizer, quantizer && sole,
                    layers_tie && IsSpatiallyBroadcast(graph.shape(codes)), sole,
                    FollowsLayer(graph, codes)};
  }
  return merits[1] > merits[0] ? 1 : 0;
}

Declined DeclineEnlarging() {
  return {.code = "parameter-enlarges-operand",
          .reason = "the scale of each operand varies along an axis that the other broadcasts",
          .hint = "quantize one operand per tensor"};
}

// Adds the node again, on the two stored values under these grids.
ValueId AddOnStored(Patch& patch, NodeId node, const Pair& pair, int first, const Grid& of_first,
                    const Grid& of_second) {
  const ElementType working = WorkingType(patch.graph().element(patch.graph().output(node)));
  std::array<ValueId, 2> inputs = {};
  for (const int port : {0, 1}) {
    inputs[port] =
        AddDequantize(patch, pair[port].codes, port == first ? of_first : of_second, working);
  }
  return patch.AddInPlaceOf(node, patch.graph().op(node), inputs);
}

// x1 + x2 == s2 * (D(q1; z1 + z2 * s2 / s1, s1 / s2) + q2), for s1, s2 != 0. Leaving z2 on the
// outer dequantization needs only s2 != 0. A difference has -z2 in those places.
absl::StatusOr<Outcome> FactorSum(const RuleContext& context, NodeId node, Kind kind) {
  const Graph& graph = context.graph;
  const std::optional<Pair> pair = MatchPair(graph, node, kind);
  if (!pair) return NoMatch{};
  const ValueId output = graph.output(node);
  const int preferred = ChooseRealBranch(graph, node, *pair);
  std::optional<Declined> why;
  for (const int port : {preferred, 1 - preferred}) {
    const Grid& first = (*pair)[port].grid;
    const Grid& second = (*pair)[1 - port].grid;
    const Shape& shape = graph.shape((*pair)[port].codes);
    if (second.scale.Is(1)) continue;
    if (HasZero(second.scale)) {
      why = DeclineZeroScale(second.scale);
      continue;
    }
    const double sign = kind == Kind::kAdd ? 1 : -1;
    Grid inner{first.scale / second.scale, first.zero};
    Grid outer{second.scale, second.zero * (port == 0 ? sign : 1)};
    if (const auto steps = DivideWhereNeeded(second.zero * sign, inner.scale);
        steps && (inner.zero + *steps).FitsIn(shape)) {
      inner.zero = inner.zero + *steps;
      outer.zero = 0;
    }
    why = FitsIn(inner, shape) && FitsIn(outer, graph.shape(output))
              ? CheckRepresentable(inner, graph.element(output))
              : DeclineEnlarging();
    if (why) continue;
    Patch patch(graph);
    const ValueId storage = AddOnStored(patch, node, *pair, port, inner, Grid());
    return ReplaceByDequantize(std::move(patch), output, storage, outer);
  }
  return why ? Outcome(*std::move(why)) : NoMatch{};
}

// x1 * x2 == s1 * s2 * ((q1 - z1) * (q2 - z2))
absl::StatusOr<Outcome> MultiplyDequantized(const RuleContext& context, NodeId node) {
  const Graph& graph = context.graph;
  const std::optional<Pair> pair = MatchPair(graph, node, Kind::kMultiply);
  if (!pair) return NoMatch{};
  const auto& [a, b] = *pair;
  if (a.grid.scale.Is(1) && b.grid.scale.Is(1)) return NoMatch{};
  const Grid outer{.scale = a.grid.scale * b.grid.scale};
  if (!FitsIn(outer, graph.shape(graph.output(node)))) return DeclineEnlarging();
  Patch patch(graph);
  const ValueId storage =
      AddOnStored(patch, node, *pair, 0, {.zero = a.grid.zero}, {.zero = b.grid.zero});
  return ReplaceByDequantize(std::move(patch), graph.output(node), storage, outer);
}

// x1 * x2 == D(q1; z1, s1 * s2) * q2, for z2 == 0.
absl::StatusOr<Outcome> MultiplyPartial(const RuleContext& context, NodeId node) {
  const Graph& graph = context.graph;
  const std::optional<Pair> pair = MatchPair(graph, node, Kind::kMultiply);
  if (!pair) return NoMatch{};
  const ValueId output = graph.output(node);
  const int preferred = ChooseRealBranch(graph, node, *pair);
  std::optional<Declined> why;
  for (const int port : {preferred, 1 - preferred}) {
    const Grid& second = (*pair)[1 - port].grid;
    if (!second.zero.Is(0)) continue;
    const Grid inner{(*pair)[port].grid.scale * second.scale, (*pair)[port].grid.zero};
    why = FitsIn(inner, graph.shape((*pair)[port].codes))
              ? CheckRepresentable(inner, graph.element(output))
              : DeclineEnlarging();
    if (why) continue;
    Patch patch(graph);
    const ValueId product = AddOnStored(patch, node, *pair, port, inner, Grid());
    patch.Replace(output, patch.ConvertTo(product, graph.element(output)));
    return patch;
  }
  return why ? Outcome(*std::move(why)) : NoMatch{};
}

}  // namespace

void AddBinaryRewrites(Rewrites& rewrites) {
  const auto add = [&](const char* name, const char* meaning, Rule rule) -> Rewrite& {
    return rewrites.emplace_back(
        Rewrite{name, Exactness::kReal, Stage::kLower, meaning, At<Binary>(), std::move(rule)});
  };
  add("add-constant", "Takes an added or subtracted constant, unless a bias, into the zero point.",
      AddConstant);
  add("multiply-constant", "Takes a constant factor or divisor, or a negation, into the scale.",
      MultiplyConstant)
      .anchors = At<Binary, Unary>();
  add("add-dequantized", "Factors one operand's scale out of a sum, leaving that operand bare.",
      [](const RuleContext& context, NodeId node) { return FactorSum(context, node, Kind::kAdd); });
  add("subtract-dequantized", "The same for a difference.",
      [](const RuleContext& context, NodeId node) {
        return FactorSum(context, node, Kind::kSubtract);
      });
  add("multiply-partial", "Moves both scales of a product to one operand, leaving the other bare.",
      MultiplyPartial)
      .optional = true;
  add("multiply-dequantized", "Multiplies centered codes, and then by both scales.",
      MultiplyDequantized);
}

}  // namespace lowbit
