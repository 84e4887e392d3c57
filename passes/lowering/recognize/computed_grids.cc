// Dequantizations whose scales and zero points are computed at run time, per tensor, token or
// group. Their values are never read, so the same rules serve constants that are too many to read.
#include "lowbit/ir/ops/decomposition.h"
#include "lowbit/ir/ops/elementwise.h"
#include "lowbit/ir/ops/expansion.h"
#include "lowbit/ir/ops/inference.h"
#include "lowbit/ir/ops/reshaping.h"
#include "lowbit/ir/ops/slicing.h"
#include "lowbit/passes/analysis/ranges.h"
#include "lowbit/passes/lowering/acceptance.h"
#include "lowbit/passes/lowering/families.h"
#include "lowbit/passes/quantization/chain.h"
#include "lowbit/passes/rules/editing.h"

namespace lowbit {
namespace {

// The operands of a Dequantize of codes of up to 16 bits.
struct ComputedGrid {
  ValueId codes;
  ValueId scale;
  ValueId zero;
  Blocks blocks;
};

std::optional<ComputedGrid> MatchComputedGrid(const Graph& graph, ValueId value) {
  const auto* op = graph.Match<Dequantize>(value);
  if (op == nullptr) return std::nullopt;
  const NodeId node = graph.producer(value);
  const ElementType type = graph.element(graph.input(node, 0));
  if (BitWidth(type) == 0 || BitWidth(type) > (IsInteger(type) ? 16 : 8)) return std::nullopt;
  return ComputedGrid{graph.input(node, 0), graph.input(node, 1), graph.input(node, 2), op->blocks};
}

bool IsReadable(const Graph& graph, ValueId parameter) {
  const Tensor* tensor = graph.constant(parameter);
  return parameter == kNoValue || (tensor != nullptr && tensor->size() <= kMaxParamSize);
}

// D(q; z, s) * t == D(q; z, s * t), and D(q; 0, s) + m == D(q; -m / s, s).
Outcome RecognizeComputedGrid(const RuleContext& context, NodeId node) {
  const Graph& graph = context.graph;
  if (!graph.Match<Dequantize>(graph.input(node, 0)) &&
      !graph.Match<Dequantize>(graph.input(node, 1))) {
    return NoMatch{};
  }
  const std::optional<ChainStep> step = StepTo(graph, graph.output(node));
  std::optional<ComputedGrid> grid = step ? MatchComputedGrid(graph, step->input) : std::nullopt;
  if (!grid || grid->blocks.size != 0 || !(step->scales() || step->shifts())) return NoMatch{};
  const bool constant = IsReadable(graph, step->operand) || RealConstant(graph, step->operand);
  if (constant && IsReadable(graph, grid->scale) && IsReadable(graph, grid->zero)) return NoMatch{};
  const bool unscaled =
      graph.shape(grid->scale).elements() == 1 && Param::Of(graph, grid->scale) == Param(1);
  // Any other operand is a gate or a mask, and no part of the quantizer.
  if (!(unscaled || constant || IsMadeWith(graph, grid->codes, step->operand)) ||
      !BroadcastsInto(graph, step->operand, grid->codes) ||
      !FeedsLayer(graph, step->output, /*through_clamps=*/false)) {
    return NoMatch{};
  }
  constexpr double kLeastDivisor = 1e-12;
  if (step->shifts() &&
      (grid->zero != kNoValue || !(unscaled || context.ranges[grid->scale].low >= kLeastDivisor))) {
    return NoMatch{};
  }

  Patch patch(graph);
  const ElementType real = graph.element(step->output);
  const auto wide = [&](ValueId value) { return patch.ConvertTo(value, WorkingType(real)); };
  if (step->shifts()) {
    grid->zero = wide(step->operand);
    if (step->kind == ChainStep::Kind::kAdd) grid->zero = patch.Add(kNegate, {grid->zero});
    if (!unscaled) grid->zero = patch.Add(kDivide, {grid->zero, wide(grid->scale)});
  } else if (unscaled && step->kind == ChainStep::Kind::kMultiply) {
    grid->scale = step->operand;
  } else {
    grid->scale = patch.Add(graph.op(node), {wide(grid->scale), wide(step->operand)});
  }
  patch.Replace(step->output,
                patch.AddInPlaceOf(node, Dequantize{real}, {grid->codes, grid->scale, grid->zero}));
  return patch;
}

// The extents of `data`, with `last` on its last axis.
ValueId AddShapeEndingIn(Patch& patch, ValueId data, int64_t last) {
  return patch.Add(Concat{}, {patch.Add(ShapeOf{0, -1}, {data}), patch.List({last})});
}

// Moves a parameter that has one value for each row of the codes. If rows are joined, each becomes
// a block. If they are cut up, each piece gets a copy.
ValueId AddForNewRows(Patch& patch, ValueId parameter, ValueId codes, ValueId moved) {
  Shape rows = patch.shape(codes);
  const int64_t length = rows.dims().back().value();
  const int64_t new_length = patch.shape(moved).dims().back().value();
  const int64_t copies = std::max<int64_t>(length / new_length, 1);
  rows[rows.rank() - 1] = copies;
  if (!rows.is_static() || patch.shape(parameter) != rows) {
    parameter = patch.Add(Broadcast{}, {parameter, AddShapeEndingIn(patch, codes, copies)});
  }
  const int64_t blocks = std::max<int64_t>(new_length / length, 1);
  return patch.Add(Reshape{.zero_copies = false},
                   {parameter, AddShapeEndingIn(patch, moved, blocks)});
}

// The blocks that the rows of `from` make in `to`: none if they stay whole or are cut up.
std::optional<Blocks> BlocksOfRows(const Shape& from, const Shape& to) {
  if (from.rank() == 0 || to.rank() == 0) return std::nullopt;
  const Dim& row = from.dims().back();
  const Dim& new_row = to.dims().back();
  if (!row.known() || !new_row.known() || row.value() == 0 || new_row.value() == 0) return {};
  if (row.value() % new_row.value() == 0) return Blocks();
  if (new_row.value() % row.value() != 0 || row.value() == 1) return std::nullopt;
  return Blocks{to.rank() - 1, row.value()};
}

// M(D(q; z, s)) == D(Mq; Mz, Ms), for an op M that reshapes or transposes.
Outcome MoveComputedGrid(const RuleContext& context, NodeId node) {
  const Graph& graph = context.graph;
  const ValueId real = graph.input(node, 0);
  const ValueId old = graph.output(node);
  const std::optional<ComputedGrid> grid = MatchComputedGrid(graph, real);
  if (!grid) return NoMatch{};
  const Shape& shape = graph.shape(real);
  const auto* transpose = graph.Match<Transpose>(node);
  const auto varies = [&](ValueId in) { return in != kNoValue && graph.shape(in).elements() != 1; };
  const auto is_known = [&](ValueId in) { return in == kNoValue || graph.constant(in); };
  const bool uniform = !varies(grid->scale) && !varies(grid->zero);
  const bool known = is_known(grid->scale) && is_known(grid->zero);
  const bool weights = graph.constant(grid->codes) != nullptr;
  if (known &&
      (uniform || weights == (transpose != nullptr) || (transpose && grid->blocks.size == 0))) {
    return NoMatch{};
  }

  Blocks blocks = uniform ? Blocks() : grid->blocks;
  Ints order;
  if (!uniform && transpose != nullptr) {
    const std::optional<Movement> movement = graph.op(node).Move(graph.operands(node));
    if (!movement || movement->steps.size() != 1) return NoMatch{};
    order = std::get<Permute>(movement->steps.front()).order;
    if (blocks.size != 0) blocks.axis = InverseOrder(order)[FromFront(blocks.axis, shape.rank())];
  } else if (!uniform) {
    const auto per_row = [&](ValueId in) {
      return !varies(in) || (graph.shape(in).ranked() && graph.shape(in).dims().back() == Dim(1));
    };
    const std::optional<Blocks> joined = BlocksOfRows(shape, graph.shape(old));
    if (!joined || blocks.size != 0 || !per_row(grid->scale) || !per_row(grid->zero)) {
      return NoMatch{};
    }
    // Constants that are not in groups move as any other grid does.
    const Shape& scales = graph.shape(grid->scale);
    if (known && (joined->size == 0 || scales.rank() < 2 || scales[scales.rank() - 2] == Dim(1) ||
                  graph.shape(old).rank() != 2)) {
      return NoMatch{};
    }
    blocks = *joined;
  }
  if (!FeedsLayer(graph, old, /*through_clamps=*/false)) return NoMatch{};
  if (!weights) {
    if (auto why = CheckAccepted(context, node, {grid->codes, Grid()})) return *std::move(why);
  }

  Patch patch(graph);
  const ValueId codes = AddWithData(patch, node, graph.op(node), grid->codes)[0];
  const auto moved = [&](ValueId parameter) {
    if (parameter == kNoValue) return parameter;
    if (!varies(parameter)) return AsScalar(patch, parameter);
    if (transpose == nullptr) return AddForNewRows(patch, parameter, grid->codes, codes);
    return patch.Add(Transpose{order}, {AtRank(patch, parameter, shape.rank())});
  };
  patch.Replace(old, patch.Add(Dequantize{graph.element(real), blocks},
                               {codes, moved(grid->scale), moved(grid->zero)}));
  return patch;
}

}  // namespace

void AddComputedGridRewrites(Rewrites& rewrites) {
  rewrites.push_back({"recognize-computed-grid", Exactness::kReal, Stage::kRecognize,
                      "Takes a scale or zero point that is computed at run time into a Dequantize.",
                      At<Binary>(), RecognizeComputedGrid});
  rewrites.push_back(
      {"move-computed-grid", Exactness::kExact, Stage::kRecognize,
       "Reshapes or transposes the codes under such a grid. Groups that are joined become blocks.",
       At<Reshape, Flatten, Squeeze, Unsqueeze, Transpose>(), MoveComputedGrid});
}

}  // namespace lowbit
