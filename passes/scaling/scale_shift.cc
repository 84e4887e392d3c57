// Gathers each run of constant affine arithmetic into one ScaleShift.
#include <algorithm>
#include <cmath>

#include "lowbit/ir/ops/elementwise.h"
#include "lowbit/ir/ops/normalization.h"
#include "lowbit/passes/quantization/affine.h"
#include "lowbit/passes/quantization/grid.h"
#include "lowbit/passes/quantization/param.h"
#include "lowbit/passes/rules/rule.h"
#include "lowbit/passes/scaling/rewrites.h"

namespace lowbit {
namespace {

Outcome ReplaceByScaleShift(const Graph& graph, NodeId node, const Affine& affine) {
  const ValueId old = graph.output(node);
  const ElementType working = WorkingType(graph.element(old));
  if (auto why = CheckRepresentable({affine.scale, affine.shift}, working)) return *std::move(why);
  Patch patch(graph);
  const ValueId x =
      IsFloat(graph.element(affine.x)) ? patch.ConvertTo(affine.x, working) : affine.x;
  const ValueId scale = AddParam(patch, affine.scale, working, x);
  const ValueId shift = affine.shift.Is(0) ? kNoValue : AddParam(patch, affine.shift, working, x);
  const ValueId result = patch.AddInPlaceOf(node, ScaleShift{}, {x, scale, shift});
  patch.Replace(old, patch.ConvertTo(result, graph.element(old)));
  return patch;
}

Outcome BatchNormToScaleShift(const RuleContext& context, NodeId node) {
  if (const std::optional<Affine> affine = MatchBatchNorm(context.graph, node)) {
    return ReplaceByScaleShift(context.graph, node, *affine);
  }
  return Declined{.code = "statistics-not-constant",
                  .reason = "the normalization's parameters, or its input's rank, are not fixed",
                  .hint = "export the model for inference"};
}

// `value` before any conversions between wide floats, which are the identity over the reals.
ValueId SkipRounding(const Graph& graph, ValueId value) {
  for (int step = 0; step < 2 && graph.Match<Convert>(value) != nullptr; ++step) {
    const ValueId from = graph.input(value, 0);
    if (!IsWideFloat(graph.element(from)) || !IsWideFloat(graph.element(value))) break;
    value = from;
  }
  return value;
}

// (x * a + b) * c + d == x * (a * c) + (b * c + d). One of the two may be a plain Add, Subtract or
// Multiply. A shift appears wherever either has one.
Outcome MergeScaleShift(const RuleContext& context, NodeId node) {
  const Graph& graph = context.graph;
  const std::optional<Affine> outer = MatchScaleShift(graph, graph.output(node));
  if (!outer) return NoMatch{};
  const ValueId between = SkipRounding(graph, outer->x);
  if (graph.Match<ScaleShift>(node) == nullptr && graph.Match<ScaleShift>(between) == nullptr) {
    return NoMatch{};
  }
  const std::optional<Affine> inner = MatchScaleShift(graph, between);
  if (!inner) return NoMatch{};

  const int rank = graph.shape(inner->x).rank();
  const auto params = {&inner->scale, &inner->shift, &outer->scale, &outer->shift};
  int varying_axes = 0;
  for (int axis = 0; axis < rank; ++axis) {
    varying_axes +=
        std::ranges::any_of(params, [&](const Param* p) { return p->VariesOn(axis, rank); }) ? 1
                                                                                             : 0;
  }
  if (varying_axes > 1) {
    return Declined{.code = "not-per-channel",
                    .reason = absl::StrCat("the merged scale and shift would vary along ",
                                           varying_axes, " axes"),
                    .hint = "keep both on the same channel axis"};
  }
  return ReplaceByScaleShift(
      graph, node,
      {inner->x, inner->scale * outer->scale, inner->shift * outer->scale + outer->shift});
}

}  // namespace

void AddScalingRewrites(Rewrites& rewrites) {
  rewrites.push_back({.name = "batch-norm-to-scale-shift",
                      .exactness = Exactness::kReal,
                      .stage = Stage::kRecognize,
                      .meaning = "Writes a batch normalization as one per-channel ScaleShift.",
                      .anchors = At<BatchNorm>(),
                      .rule = BatchNormToScaleShift,
                      .optional = true});
  rewrites.push_back(
      {.name = "merge-scale-shift",
       .exactness = Exactness::kReal,
       .stage = Stage::kSpell,
       .meaning = "Merges a ScaleShift with a neighbouring one, or with a constant bias or scale.",
       .anchors = At<ScaleShift, Binary>(),
       .rule = MergeScaleShift,
       .optional = true});
  AddFactorChoices(rewrites);
  AddFactorPropagation(rewrites);
  AddNarrowing(rewrites);
}

}  // namespace lowbit
