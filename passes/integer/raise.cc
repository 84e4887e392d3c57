// Q(M(x)) == M(Q(x)) for a per-tensor quantizer Q, if M only copies elements, or picks the largest
// and Q never decreases. A clamp between the two goes along with Q. A Pad fills with a code.
#include "absl/algorithm/container.h"
#include "lowbit/ir/ops/expansion.h"
#include "lowbit/ir/ops/quantization.h"
#include "lowbit/ir/ops/reduction.h"
#include "lowbit/kernels/evaluator.h"
#include "lowbit/passes/integer/rewrites.h"
#include "lowbit/passes/quantization/affine.h"
#include "lowbit/passes/quantization/grid.h"
#include "lowbit/passes/quantization/param.h"
#include "lowbit/passes/quantization/quantizer.h"
#include "lowbit/passes/rules/rule.h"

namespace lowbit {
namespace {

// Each user that raises its quantizer gets its own copy of the op.
constexpr size_t kMostUsers = 4;

bool HasScalarParameters(const Graph& graph, NodeId node) {
  const auto* quantize = graph.Match<Quantize>(node);
  if (quantize != nullptr && quantize->blocks.size != 0) return false;
  return absl::c_all_of(graph.inputs(node).subspan(1), [&](ValueId input) {
    const std::optional<Param> param = input == kNoValue ? Param() : Param::Of(graph, input);
    return param && param->is_scalar();
  });
}

bool NeverDecreases(const Graph& graph, NodeId node) {
  if (const std::optional<Grid> grid = GridOf(graph, node)) return grid->scale.scalar() > 0;
  const auto ordered = [](const std::optional<Limits>& limits) {
    return limits && limits->low.scalar() <= limits->high.scalar();
  };
  return ordered(InputLimits(graph, node)) && ordered(OutputLimits(graph, node));
}

bool Commutes(const Graph& graph, NodeId quantizer, NodeId node) {
  if (graph.output_count(node) != 1) return false;
  if (const Traits traits = graph.op(node).traits();
      graph.op(node).has_movement() && traits.data.contains(1))
    return !traits.fills;
  if (graph.Match<Pad>(node) != nullptr) {
    return graph.input(node, Pad::kFillPort) == kNoValue ||
           graph.constant(graph.input(node, Pad::kFillPort));
  }
  if (const auto* pool = graph.Match<Pool>(node)) {
    return pool->kind == Pool::Kind::kMax && NeverDecreases(graph, quantizer) &&
           pool->AlwaysSeesData(graph.shape(graph.input(node, 0)));
  }
  const std::optional<Movement> movement = graph.op(node).Move(graph.operands(node));
  return movement && !movement->Fills();
}

Tensor AsScalar(const Tensor& uniform) {
  return Tensor::Scalar(uniform.element(), uniform.Real(0));
}

// Adds `node` again for other data, with parameters that suit any rank.
ValueId AddCopy(Patch& patch, NodeId node, ValueId data) {
  const Graph& graph = patch.graph();
  Values inputs = {data};
  for (const ValueId input : graph.inputs(node).subspan(1)) {
    const Tensor* tensor = graph.constant(input);
    const bool fits = tensor == nullptr || tensor->rank() == 0;
    inputs.push_back(fits ? input : patch.Constant(AsScalar(*tensor)));
  }
  return patch.Add(graph.op(node), inputs);
}

absl::StatusOr<double> CodeOf(const RuleContext& context, NodeId quantizer, double value) {
  const Graph& graph = context.graph;
  Tensors inputs = {Tensor::Scalar(graph.element(graph.input(quantizer, 0)), value)};
  for (const ValueId input : graph.inputs(quantizer).subspan(1)) {
    inputs.push_back(input == kNoValue ? Tensor() : AsScalar(*graph.constant(input)));
  }
  LOWBIT_ASSIGN_OR_RETURN(const Tensors codes,
                          context.evaluator.Apply(graph.op(quantizer), inputs));
  return codes[0].Real(0);
}

}  // namespace

absl::StatusOr<Outcome> RaiseQuantizer(const RuleContext& context, NodeId node) {
  const Graph& graph = context.graph;
  const NodeId above = graph.producer(graph.input(node, 0));
  const std::optional<Interval> clamp = ClampLimits(graph, above);
  const ValueId moved = graph.input(clamp ? above : node, 0);
  const NodeId mover = graph.producer(moved);
  const Op& op = graph.op(mover);
  if (graph.uses(moved).size() > kMostUsers || !HasScalarParameters(graph, node) ||
      !Commutes(graph, node, mover) || !ComesFromCodes(context, moved) ||
      !context.target.port(op.name(), 0).Accepts(graph.element(graph.output(node)))) {
    return NoMatch{};
  }
  Patch patch(graph);
  Values inputs(graph.inputs(mover).begin(), graph.inputs(mover).end());
  for (size_t port = 0; port < inputs.size() && op.traits().data.contains(static_cast<int>(port));
       ++port) {
    ValueId& data = inputs[port];
    data = AddCopy(patch, node, clamp ? AddCopy(patch, above, data) : data);
    patch.NameProducer(data, absl::StrCat(graph.Label(mover), "/input", port));
  }
  if (op.As<Pad>() != nullptr) {
    const Tensor* given = graph.constant(graph.input(mover, Pad::kFillPort));
    double fill = given != nullptr ? given->Real(0) : 0;
    if (clamp) fill = std::clamp(fill, clamp->low, clamp->high);
    LOWBIT_ASSIGN_OR_RETURN(const double code, CodeOf(context, node, fill));
    inputs.resize(Pad::kFillPort + 1);
    inputs[Pad::kFillPort] = patch.Scalar(graph.element(graph.output(node)), code);
  }
  patch.Replace(graph.output(node), patch.AddInPlaceOf(mover, op, inputs));
  return patch;
}

}  // namespace lowbit
