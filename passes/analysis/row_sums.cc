#include "lowbit/passes/analysis/row_sums.h"

#include <cmath>

#include "lowbit/ir/ops/elementwise.h"
#include "lowbit/ir/ops/expansion.h"
#include "lowbit/ir/ops/normalization.h"
#include "lowbit/ir/ops/quantization.h"
#include "lowbit/ir/ops/reshaping.h"
#include "lowbit/passes/quantization/grid.h"
#include "lowbit/passes/quantization/quantizer.h"
#include "lowbit/passes/rules/walk.h"

namespace lowbit {
namespace {

// The value whose shape `value` has, since only Softmax and ops on single elements lie between.
ValueId SourceOfShape(const Graph& graph, ValueId value) {
  Walk walk(value);
  for (const ValueId next : walk) {
    const Op& op = graph.op(next);
    if (op.As<Softmax>() || op.As<Dequantize>() || IsQuantizer(graph, graph.producer(next)) ||
        (op.traits().elementwise && graph.inputs(graph.producer(next)).size() == 1)) {
      walk.Add(graph.input(next, 0));
    }
  }
  return walk.values().back();
}

// Whether `node` gives a Softmax of flattened rows its old shape back, as ONNX did before opset 13.
bool RestoresShape(const Graph& graph, NodeId node) {
  const auto* query = graph.Match<ShapeOf>(graph.input(node, 1));
  if (!graph.Match<Reshape>(node) || query == nullptr || query->start != 0 || query->end) {
    return false;
  }
  const ValueId original = SourceOfShape(graph, graph.input(graph.input(node, 1), 0));
  const ValueId flat = SourceOfShape(graph, graph.input(node, 0));
  const auto* flatten = graph.Match<Flatten>(flat);
  return flatten != nullptr && SourceOfShape(graph, graph.input(flat, 0)) == original &&
         (flatten->axis == -1 || flatten->axis == graph.shape(original).rank() - 1);
}

// Whether each row of the result along its last axis is a row of the input.
bool KeepsRows(const Graph& graph, NodeId node) {
  if (RestoresShape(graph, node)) return true;
  const std::optional<Movement> movement = graph.op(node).Move(graph.operands(node));
  if (!movement || !graph.op(node).moves_data()) return false;
  Shape shape = graph.shape(graph.input(node, 0));
  for (const MovementStep& step : movement->steps) {
    const Shape after = ShapeAfter(step, shape);
    const int last = shape.rank() - 1;
    if (last < 0 || after.rank() == 0 || std::holds_alternative<Pick>(step)) return false;
    const auto* permute = std::get_if<Permute>(&step);
    const auto* regroup = std::get_if<Regroup>(&step);
    const bool keeps = permute != nullptr ? permute->order.back() == last
                                          : regroup->first + regroup->count <= last ||
                                                shape[last].SameAs(after[after.rank() - 1]);
    if (!keeps) return false;
    shape = after;
  }
  return true;
}

// The real step of the quantizer at `node`, if it rounds to nearest and gives `zero` for a real 0.
std::optional<double> StepAround(const Graph& graph, NodeId node, double zero) {
  if (const auto* quantize = graph.Match<Quantize>(node)) {
    const std::optional<Grid> grid = GridOf(graph, node);
    const bool nearest = quantize->rounding <= Quantize::Rounding::kHalfTowardZero;
    if (!grid || !grid->is_scalar() || !nearest || !grid->zero.Is(zero) ||
        !grid->zero.IsIntegral() || !quantize->codes().Contains(zero)) {
      return std::nullopt;
    }
    return std::abs(grid->scale.scalar());
  }
  const std::optional<Limits> in = InputLimits(graph, node);
  const std::optional<Limits> out = OutputLimits(graph, node);
  if (!in || !out || !in->low.Is(0) || !in->high.is_scalar() || !out->low.Is(zero) ||
      !out->high.is_scalar() || in->high.scalar() <= 0) {
    return std::nullopt;
  }
  return in->high.scalar() / std::abs(out->high.scalar() - zero);
}

}  // namespace

std::optional<double> RowSumBound(const Graph& graph, ValueId codes, double zero) {
  constexpr double kRoundingSlack = 1.25;  // For the float errors of the Softmax and the steps.
  double bound = kRoundingSlack;
  for (Walk walk(codes); const ValueId value : walk) {
    const NodeId node = graph.producer(value);
    if (const auto* softmax = graph.Match<Softmax>(node)) {
      const bool last = softmax->axis == -1 || softmax->axis == graph.shape(value).rank() - 1;
      return last && !softmax->log && zero == 0 ? std::optional(bound) : std::nullopt;
    }
    if (const auto* shift = graph.Match<ShiftCodes>(node)) {
      zero = (zero - static_cast<double>(shift->offset)) * (shift->negate ? -1 : 1);
    } else if (IsQuantizer(graph, node)) {
      const std::optional<double> size = StepAround(graph, node, zero);
      if (!size) return std::nullopt;
      bound *= 2 / *size;
      zero = 0;
    } else if (const std::optional<Dequantized> input = MatchDequantize(graph, value)) {
      if (zero != 0 || !input->grid.is_scalar()) return std::nullopt;
      bound *= std::abs(input->grid.scale.scalar());
      zero = input->grid.zero.scalar();
    } else if (const bool widens =
                   graph.Match<Convert>(node) &&
                   IsLossless(graph.element(graph.input(node, 0)), graph.element(value));
               !widens && !KeepsRows(graph, node)) {
      return std::nullopt;
    }
    walk.Add(graph.input(node, 0));
  }
  return std::nullopt;
}

}  // namespace lowbit
