#include "lowbit/passes/folding/policy.h"

#include "absl/algorithm/container.h"
#include "lowbit/ir/ops/contraction.h"
#include "lowbit/ir/ops/elementwise.h"
#include "lowbit/ir/ops/quantization.h"
#include "lowbit/ir/ops/recurrent.h"
#include "lowbit/passes/rules/walk.h"

namespace lowbit {
namespace {

// Whether the op hands on the values of its first operand.
bool PassesOn(const Op& op) { return op.moves_data() || op.As<Convert>() != nullptr; }

// Whether `test` holds for a use of `value`, or of what ops that pass it on make of it.
bool AnyUse(const Graph& graph, ValueId value, absl::FunctionRef<bool(Use, ValueId)> test) {
  for (Walk walk(value); const ValueId next : walk) {
    for (const Use use : graph.uses(next)) {
      if (test(use, next)) return true;
      if (use.port == 0 && PassesOn(graph.op(use.node))) walk.Add(graph.output(use.node));
    }
  }
  return false;
}

bool ComesFromConstant(const Graph& graph, ValueId value) {
  for (Walk walk(value); const ValueId next : walk) {
    if (graph.constant(next) != nullptr) return true;
    if (PassesOn(graph.op(next))) walk.Add(graph.input(next, 0));
  }
  return false;
}

bool TakesGrid(const Op& op) {
  return op.As<Quantize>() || op.As<Dequantize>() || op.As<FakeQuantize>() ||
         op.As<FakeConvert>() || op.As<ScaleShift>();
}

bool IsWeightPort(const Graph& graph, Use use) {
  const Op& op = graph.op(use.node);
  return (IsContraction(op) && use.port <= 1) || (op.As<Recurrent>() && use.port <= 2);
}

// Whether `use` subtracts a zero point from `value`, or multiplies it by a scale.
bool StartsDequantization(const Graph& graph, Use use, ValueId value) {
  const bool subtracts = graph.op(use.node).Is(kSubtract);
  if (!subtracts && !graph.op(use.node).Is(kMultiply)) return false;
  const ValueId other = graph.input(use.node, 1 - use.port);
  if (!ComesFromConstant(graph, other)) return false;
  const int64_t size = graph.shape(value).elements().value_or(0);
  const int64_t other_size = graph.shape(other).elements().value_or(0);
  return subtracts && use.port == 1 ? size > other_size : size >= other_size;
}

bool GivesCodes(const Graph& graph, NodeId node) {
  return graph.Match<Quantize>(node) ||
         (graph.Match<FakeQuantize>(node) && IsInteger(graph.element(graph.output(node))));
}

// Whether a chain of nodes, each with constants for its other operands, quantizes `start`.
bool EndsAsCodes(const Graph& graph, ValueId start) {
  for (Walk walk(start); const ValueId value : walk) {
    const std::optional<NodeId> user = graph.sole_user(value);
    if (!user || graph.output_count(*user) != 1) return false;
    const auto is_known = [&](ValueId input) {
      return input == value || input == kNoValue || graph.constant(input) != nullptr;
    };
    if (!absl::c_all_of(graph.inputs(*user), is_known)) return false;
    if (GivesCodes(graph, *user)) return graph.input(*user, 0) == value;
    if (PassesOn(graph.op(*user)) || graph.Match<Binary>(*user)) walk.Add(graph.output(*user));
  }
  return false;
}

// Whether the Convert at `node` gives scales or zero points, far fewer than the values they serve.
bool ConvertsParameters(const Graph& graph, NodeId node) {
  if (!graph.Match<Convert>(node)) return false;
  const ValueId value = graph.output(node);
  if (IsQuantizationParameter(graph, value)) return true;
  return absl::c_all_of(graph.uses(value), [&](Use use) {
    return (graph.op(use.node).Is(kSubtract) || graph.op(use.node).Is(kMultiply)) &&
           graph.shape(graph.output(use.node)).elements().value_or(0) / 8 >=
               graph.shape(value).elements();
  });
}

}  // namespace

std::optional<Declined> CheckGrowth(const Graph& graph, NodeId node) {
  int64_t growth = 0;
  for (const ValueId output : graph.outputs(node)) {
    if (graph.uses(output).empty()) continue;
    growth += ByteSize(graph.element(output), graph.shape(output).elements().value_or(0));
  }
  if (growth <= kGrowthBudget) return std::nullopt;
  for (const ValueId input : graph.inputs(node)) {
    // A shared constant goes only with the last of its users.
    if (input != kNoValue)
      growth -= graph.constant(input)->byte_size() / std::ssize(graph.uses(input));
  }
  if (growth <= kGrowthBudget || GivesCodes(graph, node) || graph.Match<ShiftCodes>(node) ||
      ConvertsParameters(graph, node) ||
      (graph.output_count(node) == 1 && EndsAsCodes(graph, graph.output(node)))) {
    return std::nullopt;
  }
  return Declined{.code = "would-grow-model",
                  .reason = absl::StrCat("folding would add ", growth, " bytes to the model"),
                  .hint = "fold with --expand"};
}

bool WidensCodes(const Graph& graph, NodeId node) {
  const ElementType from = graph.element(graph.input(node, 0));
  const ElementType to = graph.element(graph.output(node));
  const bool holds_codes = IsInteger(from) || (IsTinyFloat(from));
  if (!holds_codes || !IsFloat(to) || BitWidth(from) >= BitWidth(to) || BitWidth(from) > 16) {
    return false;
  }
  return AnyUse(graph, graph.output(node), [&](Use use, ValueId value) {
    return (use.port == 0 && TakesGrid(graph.op(use.node)) && !GivesCodes(graph, use.node)) ||
           IsWeightPort(graph, use) || StartsDequantization(graph, use, value);
  });
}

bool IsQuantizationParameter(const Graph& graph, ValueId value) {
  return absl::c_all_of(graph.uses(value),
                        [&](Use use) { return use.port > 0 && TakesGrid(graph.op(use.node)); });
}

bool HasUseAsCodes(const Graph& graph, ValueId value) {
  return AnyUse(graph, value, [&](Use use, ValueId) {
    if (!graph.op(use.node).Is(kAdd)) return IsWeightPort(graph, use);
    const ValueId other = graph.input(use.node, 1 - use.port);
    if (!graph.Match<Dequantize>(other)) return false;
    // A bias beside an accumulator is no such pair.
    const ValueId codes = graph.input(other, 0);
    return BitWidth(graph.element(codes)) <= 16 && graph.constant(codes) == nullptr;
  });
}

}  // namespace lowbit
