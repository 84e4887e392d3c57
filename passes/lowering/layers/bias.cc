// D(sums; z, s) + c == D(sums + c / s; z, s), which stays integer if c lies on the grid of s.
#include "lowbit/passes/lowering/layers/bias.h"

#include <algorithm>

#include "lowbit/ir/ops/contraction.h"
#include "lowbit/ir/ops/elementwise.h"
#include "lowbit/ir/ops/quantization.h"
#include "lowbit/passes/analysis/ranges.h"
#include "lowbit/passes/lowering/families.h"
#include "lowbit/passes/quantization/affine.h"
#include "lowbit/passes/quantization/grid.h"
#include "lowbit/passes/quantization/refusals.h"
#include "lowbit/passes/rules/walk.h"

namespace lowbit {
namespace {

bool IsSums(const RuleContext& context, ValueId value) {
  for (Walk walk(context, value); const ValueId next : walk) {
    const Op& op = context.graph.op(next);
    if (IsContraction(op)) return true;
    if (op.Is(kAdd) || op.Is(kSubtract) || op.As<Dequantize>())
      walk.Add(context.graph.input(next, 0));
  }
  return false;
}

// Adds `steps` to the sums, into the constant that they already get if they are its only user.
ValueId AddSteps(Patch& patch, NodeId node, ValueId real, ValueId sums, Param steps) {
  const Graph& graph = patch.graph();
  const NodeId producer = graph.producer(sums);
  if (graph.op(producer).Is(kAdd) && graph.sole_user(sums) && graph.sole_user(real)) {
    const std::optional<Param> earlier = RealConstant(graph, graph.input(producer, 1));
    const ValueId before = graph.input(producer, 0);
    if (earlier && graph.shape(before) == graph.shape(sums) &&
        RangeOf(graph.element(sums)).Contains((steps + *earlier).Hull())) {
      steps = steps + *earlier;
      sums = before;
    }
  }
  if (steps.Is(0)) return sums;
  return patch.AddInPlaceOf(node, kAdd, {sums, AddParam(patch, steps, graph.element(sums), sums)});
}

absl::StatusOr<Outcome> MoveBias(const RuleContext& context, NodeId node, bool rounds) {
  const Graph& graph = context.graph;
  if (graph.Match<Binary>(node)->kind != Binary::Kind::kAdd) return NoMatch{};
  for (const int port : {0, 1}) {
    const ValueId real = graph.input(node, port);
    if (graph.Match<Dequantize>(real) == nullptr) continue;
    const ValueId sums = graph.input(real, 0);
    const ElementType type = graph.element(sums);
    if (!IsInteger(type) || BitWidth(type) < 32 || !IsSums(context, sums)) continue;
    const std::optional<Param> bias = RealConstant(graph, graph.input(node, 1 - port));
    const std::optional<Dequantized> input = bias ? MatchDequantize(graph, real) : std::nullopt;
    if (!input || !IsBias(context, sums, *bias) || !bias->FitsIn(graph.shape(sums)) ||
        Enlarges(graph.shape(graph.input(node, 1 - port)), graph.shape(sums))) {
      continue;
    }
    const Param& scale = input->grid.scale;
    const std::optional<Param> exact = DivideWhereNeeded(*bias, scale);
    if (!exact) return DeclineZeroScale(scale);
    const Param steps = rounds ? SnapToCodes(*exact, 0.5) : SnapDerived(*exact);
    if (!steps.IsIntegral()) {
      return Declined{
          .code = "bias-off-grid",
          .reason = absl::StrCat("the bias is ", ToString(*exact),
                                 " steps of the accumulator, not a whole number"),
          .hint = "quantize the bias at the accumulator's scale, or --allow round-bias"};
    }
    const Interval room = RangeOf(type);
    const Interval added = steps.Hull();
    const Interval left{room.low - added.low, room.high - added.high};
    if (!room.Contains(added) || !left.Contains(context.ranges.Integers(sums, left))) {
      return Declined{.code = "bias-overflow",
                      .reason = absl::StrCat("with a bias of up to ", Magnitude(added),
                                             " steps, the sums may not fit ", ToString(type)),
                      .hint = "raise the smallest weight scales"};
    }
    Patch patch(graph);
    const ValueId biased = AddSteps(patch, node, real, sums, steps);
    patch.Replace(graph.output(node),
                  AddDequantize(patch, biased, input->grid, graph.element(real)));
    if (!rounds) return patch;
    return Lossy{std::move(patch), Magnitude((steps - *exact) * scale)};
  }
  return NoMatch{};
}

}  // namespace

bool IsBias(const RuleContext& context, ValueId storage, const Param& constant) {
  const Ints& extents = constant.extents();
  return std::count_if(extents.begin(), extents.end(), [](int64_t n) { return n > 1; }) <= 1 &&
         IsSums(context, storage);
}

void AddBiasRewrites(Rewrites& rewrites) {
  rewrites.push_back({"absorb-bias", Exactness::kReal, Stage::kLower,
                      "Adds a bias that lies on the accumulator's grid as an integer.",
                      At<Binary>(), [](const RuleContext& context, NodeId node) {
                        return MoveBias(context, node, /*rounds=*/false);
                      }});
  rewrites.push_back({"round-bias", Exactness::kLossy, Stage::kLower,
                      "Rounds any other bias to the accumulator's grid.", At<Binary>(),
                      [](const RuleContext& context, NodeId node) {
                        return MoveBias(context, node, /*rounds=*/true);
                      }});
}

}  // namespace lowbit
