#include "lowbit/passes/analysis/layer_values.h"

#include <cmath>

#include "absl/algorithm/container.h"
#include "lowbit/ir/ops/elementwise.h"
#include "lowbit/ir/ops/quantization.h"
#include "lowbit/passes/quantization/grid.h"
#include "lowbit/passes/quantization/quantizer.h"
#include "lowbit/passes/rules/walk.h"

namespace lowbit {
namespace {

bool IsCodes(ElementType type) { return IsInteger(type) && BitWidth(type) <= 16; }

bool IsRequantized(const Graph& graph, NodeId node) {
  return IsContraction(graph.op(node)) && OperandsOfLayer(graph, node).requantized;
}

ValueId FirstCodesBelow(const Graph& graph, ValueId sums) {
  for (Walk walk(sums); const ValueId value : walk) {
    if (IsCodes(graph.element(value))) return value;
    for (const Use& use : graph.uses(value)) {
      if (graph.output_count(use.node) > 0 && !IsContraction(graph.op(use.node)))
        walk.Add(graph.output(use.node));
    }
  }
  return kNoValue;
}

// A quantizer of few bits may be a wider one and a Clamp.
ValueId AfterClamp(const Graph& graph, ValueId codes) {
  const std::optional<NodeId> user = codes == kNoValue ? std::nullopt : graph.sole_user(codes);
  return user && graph.Match<Clamp>(*user) != nullptr ? graph.output(*user) : codes;
}

// The grid of a dequantization in any spelling that starts at `node`.
std::optional<Grid> GridFrom(const Graph& graph, NodeId node) {
  if (graph.Match<Dequantize>(node) != nullptr) return GridOf(graph, node);
  const auto next_is = [&](const Binary& op) {
    const std::optional<NodeId> user = graph.sole_user(graph.output(node));
    if (!user || !graph.op(*user).Is(op)) return false;
    node = *user;
    return true;
  };
  const auto constant = [&](int port) {
    return graph.input(node, port) == kNoValue ? Param(0)
                                               : RealConstant(graph, graph.input(node, port));
  };
  if (graph.Match<ScaleShift>(node) != nullptr) {
    const std::optional<Param> scale = constant(1);
    const std::optional<Param> shift = constant(2);
    const auto zero = scale && shift ? DivideWhereNeeded(0 - *shift, *scale) : std::nullopt;
    return zero ? std::optional(Grid{*scale, SnapDerived(*zero)}) : std::nullopt;
  }
  if (graph.Match<Convert>(node) == nullptr || !IsFloat(graph.element(graph.output(node)))) {
    return std::nullopt;
  }
  const std::optional<Param> zero = next_is(kSubtract) ? constant(1) : Param(0);
  const std::optional<Param> scale = next_is(kMultiply) ? constant(1) : std::nullopt;
  return zero && scale ? std::optional(Grid{*scale, *zero}) : std::nullopt;
}

std::optional<Grid> GridOfReader(const Graph& graph, ValueId codes) {
  for (const Use& use : graph.uses(codes)) {
    if (use.port != 0) continue;
    if (std::optional<Grid> grid = GridFrom(graph, use.node)) return grid;
  }
  return std::nullopt;
}

std::optional<Grid> GridOfMaker(const Graph& graph, NodeId node) {
  if (graph.Match<Quantize>(node) != nullptr) return GridOf(graph, node);
  if (IsRequantized(graph, node)) {
    const std::optional<Param> scale = Param::Of(graph, graph.input(node, requantized::kScale));
    const std::optional<Param> zero = Param::Of(graph, graph.input(node, requantized::kZero));
    return scale && zero ? std::optional(Grid{*scale, *zero}) : std::nullopt;
  }
  const std::optional<Limits> in = InputLimits(graph, node);
  const std::optional<Limits> out = OutputLimits(graph, node);
  if (!in || !out) return std::nullopt;
  const Param scale = (in->high - in->low) / (out->high - out->low);
  const Param zero = SnapDerived(out->low - in->low / scale);
  return scale.IsFinite() && zero.IsFinite() ? std::optional(Grid{scale, zero}) : std::nullopt;
}

// From the quantizer that makes `codes`, or else a dequantization that reads them.
std::optional<Grid> GridOfCodes(const Graph& graph, ValueId codes) {
  for (Walk walk(codes); const ValueId value : walk) {
    const NodeId node = graph.producer(value);
    if (std::optional<Grid> grid = GridOfMaker(graph, node)) {
      if (value == codes || grid->is_scalar()) return grid;
    }
    // The other inputs of a Concat may have other grids.
    const Op& op = graph.op(node);
    if (op.preserves_codes() && !op.traits().data.contains(1)) walk.Add(graph.input(node, 0));
  }
  return GridOfReader(graph, codes);
}

// Neither ONNX nor an IR has a Rescale, so such a file holds its decomposition. Ties go to even if
// a remainder joins the sum, and away from zero if a comparison picks what is added.
std::optional<Rescaling> ReadDecomposed(const Graph& graph, ValueId codes, ValueId sums) {
  Rescaling rescaling = {.rounding = Rescale::Rounding::kHalfUp};
  for (Walk walk(codes); const ValueId value : walk) {
    const Op& op = graph.op(value);
    const ValueId other = graph.input(value, 1);
    const std::optional<Param> constant = Param::Of(graph, other);
    ValueId data = graph.input(value, op.As<Where>() ? 2 : 0);
    if (op.Is(kDivide) && constant) {
      rescaling.shift = rescaling.shift + constant->Map([](double x) { return std::log2(x); });
    } else if (op.Is(kAdd) && !constant) {
      rescaling.rounding =
          graph.op(other).Is(kDivide) ? Rescale::Rounding::kHalfEven : Rescale::Rounding::kDouble;
    } else if (op.Is(kAdd) && rescaling.shift.Is(0)) {
      rescaling.zero = *constant;
    } else if (op.Is(kMultiply)) {
      if (graph.Match<Convert>(data) != nullptr) data = graph.input(data, 0);
      if (!constant || rescaling.shift.Is(0) || data != sums || !rescaling.shift.IsIntegral())
        break;
      rescaling.multiplier = *constant;
      return rescaling;
    }
    if (data != kNoValue && IsInteger(graph.element(data))) walk.Add(data);
  }
  return std::nullopt;
}

std::optional<Rescaling> RescalingOf(const Graph& graph, ValueId codes, ValueId sums) {
  const auto* op = graph.Match<Rescale>(codes);
  if (op == nullptr) return ReadDecomposed(graph, codes, sums);
  const NodeId node = graph.producer(codes);
  const std::optional<Param> multiplier = Param::Of(graph, graph.input(node, 1));
  const std::optional<Param> zero =
      graph.input(node, 2) == kNoValue ? Param(0) : Param::Of(graph, graph.input(node, 2));
  if (graph.input(node, 0) != sums || !multiplier || !zero) return std::nullopt;
  return Rescaling{*multiplier, Param(op->shift), *zero, op->rounding};
}

void FindInRequantized(const Graph& graph, LayerValues& found) {
  found.output = graph.output(found.node);
  found.input_scale = Param::Of(graph, graph.input(found.node, requantized::kAScale));
  found.weight_scale = Param::Of(graph, graph.input(found.node, requantized::kBScale));
  if (found.input_scale && found.input_scale->is_scalar() && found.weight_scale) {
    found.accumulator_scale = *found.input_scale * *found.weight_scale;
  }
}

void FindAroundSums(const Graph& graph, LayerValues& found) {
  ValueId& sums = found.accumulator = graph.output(found.node);
  while (const std::optional<NodeId> user = graph.sole_user(sums)) {
    if (!graph.op(*user).Is(kAdd) || !graph.constant(graph.input(*user, 1))) break;
    found.biases.push_back(graph.input(*user, 1));
    sums = graph.output(*user);
  }
  found.output = FirstCodesBelow(graph, sums);
  if (found.output != kNoValue) found.rescaling = RescalingOf(graph, found.output, sums);
  if (const std::optional<Grid> grid = GridOfReader(graph, sums))
    found.accumulator_scale = grid->scale;
  if (const std::optional<Grid> grid = GridOfCodes(graph, found.operands.a)) {
    found.input_scale = grid->scale;
    if (found.accumulator_scale && grid->scale.is_scalar() && !grid->scale.Is(0)) {
      found.weight_scale = *found.accumulator_scale / grid->scale;
    }
  }
}

}  // namespace

std::optional<LayerValues> FindLayerValues(const Graph& graph, NodeId node) {
  if (!IsContraction(graph.op(node))) return std::nullopt;
  LayerValues found{.node = node, .operands = OperandsOfLayer(graph, node)};
  if (!IsInteger(graph.element(found.operands.a)) || !IsInteger(graph.element(found.operands.b))) {
    return std::nullopt;
  }
  if (found.operands.bias != kNoValue) found.biases.push_back(found.operands.bias);
  (found.operands.requantized ? FindInRequantized : FindAroundSums)(graph, found);
  found.output = AfterClamp(graph, found.output);
  if (found.rescaling) found.output_zero = found.rescaling->zero;
  if (const auto grid =
          found.output == kNoValue ? std::nullopt : GridOfCodes(graph, found.output)) {
    found.output_scale = grid->scale;
    found.output_zero = grid->zero;
  }
  return found;
}

}  // namespace lowbit
