// f * (q - z) + b >= c  <=>  sign(f) * q >= ceil((c - b) / |f| + sign(f) * z), and likewise for the
// other comparisons. This is how a quantizer of one bit reads a layer's sums.
#include <algorithm>
#include <cmath>

#include "lowbit/ir/ops/elementwise.h"
#include "lowbit/passes/integer/fixed_point.h"
#include "lowbit/passes/integer/linearize.h"
#include "lowbit/passes/integer/rewrites.h"
#include "lowbit/passes/quantization/affine.h"
#include "lowbit/passes/quantization/grid.h"
#include "lowbit/passes/quantization/param.h"
#include "lowbit/passes/rules/rule.h"

namespace lowbit {

absl::StatusOr<Outcome> CompareInIntegers(const RuleContext& context, NodeId node) {
  using enum Binary::Kind;
  const Graph& graph = context.graph;
  const Binary& op = *graph.Match<Binary>(node);
  const bool rounds_up = op.kind == kGreaterEqual || op.kind == kLess;
  if (!rounds_up && op.kind != kGreater && op.kind != kLessEqual) return NoMatch{};
  const ValueId x = graph.input(node, 0);
  const std::optional<Param> limit = ConstantOperand(graph, node, 1, 0);
  if (!limit || !IsFloat(graph.element(x)) || !ComesFromCodes(context, x)) return NoMatch{};

  Patch patch(graph);
  LOWBIT_ASSIGN_OR_DECLINE(const LinearForm form, Linearize(context, patch, x));
  const Term& term = form.terms.front();
  const double beyond = Magnitude(term.range) + 1;
  if (form.terms.size() != 1 || form.error != 0 || beyond > 0x1p53) {
    return DeclineFloatOp(graph, node);
  }
  const auto sign_of = [](double value) { return value > 0 ? 1 : value < 0 ? -1 : 0; };
  const Param sign = term.factor.Map(sign_of);
  const Param steps = Param::Zip(*limit - form.offset, term.factor, [&](double gap, double factor) {
    return factor == 0 ? sign_of(gap) : gap / std::abs(factor);
  });
  const Param threshold = SnapDerived(steps + sign * term.zero).Map([&](double exact) {
    return std::clamp(rounds_up ? std::ceil(exact) : std::floor(exact), -beyond, beyond);
  });
  const ElementType type = WideTypeFor(beyond);
  ValueId sums = patch.ConvertTo(term.integers, type);
  if (!sign.Is(1)) sums = patch.Add(Binary{kMultiply}, {sums, AddParam(patch, sign, type, sums)});
  patch.Replace(graph.output(node),
                patch.AddInPlaceOf(node, op, {sums, AddParam(patch, threshold, type, sums)}));
  return patch;
}

}  // namespace lowbit
