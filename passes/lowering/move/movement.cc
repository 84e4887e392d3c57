// Moves a dequantization past ops that only copy elements, and perhaps insert a fill value.
#include <cmath>
#include <vector>

#include "absl/algorithm/container.h"
#include "lowbit/ir/ops/expansion.h"
#include "lowbit/ir/ops/indexing.h"
#include "lowbit/ir/ops/reshaping.h"
#include "lowbit/ir/ops/resize.h"
#include "lowbit/ir/ops/slicing.h"
#include "lowbit/passes/lowering/acceptance.h"
#include "lowbit/passes/lowering/families.h"
#include "lowbit/passes/quantization/grid.h"
#include "lowbit/passes/quantization/moved_param.h"
#include "lowbit/passes/quantization/param.h"
#include "lowbit/passes/quantization/refusals.h"
#include "lowbit/passes/rules/editing.h"
#include "lowbit/passes/rules/rule.h"

namespace lowbit {
namespace {

constexpr int64_t kFewScales = 256;

// Moves one op that reads a dequantization.
class Mover {
 public:
  Mover(const RuleContext& context, NodeId node, Dequantized input)
      : context_(context),
        graph_(context.graph),
        node_(node),
        input_(std::move(input)),
        real_(graph_.element(graph_.input(node, 0))) {}

  // With `off_grid`, it handles only a fill value that no code decodes to exactly.
  Outcome Move(bool off_grid) {
    const Op& op = graph_.op(node_);
    const Operands operands = graph_.operands(node_);
    std::vector<Grid> grids(graph_.output_count(node_), input_.grid);
    if (input_.grid.is_scalar() && !op.traits().fills) return off_grid ? NoMatch{} : Copy(grids);
    for (int result = 0; result < graph_.output_count(node_); ++result) {
      const std::optional<Movement> movement = op.Move(operands, result);
      if (off_grid && !(movement && movement->Fills())) return NoMatch{};
      if (!movement) return DeclineDynamicShape("how the op moves its elements");
      if (movement->Fills()) return grids.size() == 1 ? Fill(*movement, off_grid) : NoMatch{};
      LOWBIT_ASSIGN_OR_DECLINE(grids[result], MoveGrid(input_.grid, shape(), movement->steps));
    }
    return Copy(grids);
  }

 private:
  const Shape& shape() const { return graph_.shape(input_.codes); }

  // Whether weights would get more scales than they had, and more than any layer can use.
  bool GrowsWeights(int64_t scales, const Shape& moved) const {
    return graph_.constant(input_.codes) != nullptr &&
           scales > BroadcastSize(input_.grid.scale, input_.grid.zero) &&
           absl::c_none_of(moved.dims(),
                           [&](const Dim& dim) { return !dim.known() || dim.value() >= scales; }) &&
           scales > kFewScales;
  }

  Outcome Copy(absl::Span<const Grid> grids) {
    Patch patch(graph_);
    const Values moved = AddOnCodes(patch, input_.codes, kNoValue);
    for (int result = 0; result < graph_.output_count(node_); ++result) {
      if (!grids[result].scale.FitsIn(patch.shape(moved[result])) ||
          !grids[result].zero.FitsIn(patch.shape(moved[result]))) {
        return DeclineDynamicShape("the extent of the quantized axis");
      }
      if (const int64_t size = BroadcastSize(grids[result].scale, grids[result].zero);
          GrowsWeights(size, patch.shape(moved[result]))) {
        return Declined{.code = "would-grow-model",
                        .reason = absl::StrCat("the weights would need ", size, " scales"),
                        .hint = "quantize them per output channel, or in blocks"};
      }
      patch.Replace(graph_.output(node_, result),
                    AddDequantize(patch, moved[result], grids[result], real_));
    }
    return patch;
  }

  // The op on `storage`. A Pad gets `fill`, since its own has the real type.
  Values AddOnCodes(Patch& patch, ValueId storage, ValueId fill) const {
    const Op& op = graph_.op(node_);
    if (op.As<Pad>() == nullptr) return AddWithData(patch, node_, op, storage);
    return patch.AddMultiInPlaceOf(node_, op, {storage, graph_.input(node_, 1), fill});
  }

  // The op on the codes, filling with `code`.
  ValueId AddFilling(Patch& patch, double code) const {
    if (code == 0) return AddOnCodes(patch, input_.codes, kNoValue)[0];
    const ValueId fill = patch.Scalar(graph_.element(input_.codes), code);
    const auto* blocks = graph_.Match<SpaceToBatch>(node_);
    if (blocks == nullptr) return AddOnCodes(patch, input_.codes, fill)[0];
    Ints pads = blocks->begin;
    pads.insert(pads.end(), blocks->end.begin(), blocks->end.end());
    const Ints none(blocks->block.size(), 0);
    return patch.AddInPlaceOf(node_,
                              SpaceToBatch{.block = blocks->block, .begin = none, .end = none},
                              {patch.Add(Pad{}, {input_.codes, patch.List(pads), fill})});
  }

  bool CanFillWith(double code) const {
    const bool settable = graph_.Match<Pad>(node_) || graph_.Match<SpaceToBatch>(node_);
    return code == 0 || (settable && RoundTo(graph_.element(input_.codes), code) == code);
  }

  // Whether a Dequantize makes exactly `value` of `code`, wherever `where` is not 0.
  bool Decodes(double code, const Grid& grid, double value, const Param& where = 1) const {
    const auto rounded = [&](double x) { return RoundTo(WorkingType(real_), x); };
    const Param decoded = (Param(code) - grid.zero.Map(rounded)).Map(rounded) * grid.scale;
    return Param::Zip(decoded, where,
                      [&](double x, double matters) {
                        return matters != 0 && RoundTo(real_, rounded(x)) != value;
                      })
        .Is(0);
  }

  Outcome Fill(const Movement& movement, bool off_grid) {
    const ValueId operand =
        movement.fill_operand ? graph_.input(node_, *movement.fill_operand) : kNoValue;
    const std::optional<Param> fill =
        operand == kNoValue ? Param(0) : RealConstant(graph_, operand);
    if (!fill || (operand != kNoValue && *movement.fill_operand != Pad::kFillPort)) {
      return off_grid ? Outcome() : DeclineFill();
    }
    const double value = fill->scalar();
    const Grid& grid = input_.grid;

    // One code decodes to the value.
    if (const std::optional<Param> steps = DivideWhereNeeded(value, grid.scale)) {
      const Param code = IsInteger(graph_.element(input_.codes))
                             ? SnapToCodes(*steps + grid.zero, 0.5)
                             : *steps + grid.zero;
      if (code.is_scalar() && CanFillWith(code.scalar()) && Decodes(code.scalar(), grid, value)) {
        if (off_grid) return NoMatch{};
        LOWBIT_ASSIGN_OR_DECLINE(const Grid moved, MoveGrid(grid, shape(), movement.steps));
        return Finish(code.scalar(), moved);
      }
    }
    if (!IsWorthwhile(context_, node_)) return NoMatch{};
    Outcome extended = FillByZeroPoint(movement, value, off_grid);
    if (off_grid || value != 0 || !std::holds_alternative<Declined>(extended) ||
        !MovesFreely(context_.target)) {
      return extended;
    }
    return MoveScaleAlone(movement);
  }

  // Gives the filled positions a zero point of their own, under which a code decodes to `value`.
  Outcome FillByZeroPoint(const Movement& movement, double value, bool off_grid) {
    const Param& zero = input_.grid.zero;
    const double code = zero.is_scalar() && CanFillWith(zero.scalar()) ? zero.scalar() : 0;
    LOWBIT_ASSIGN_OR_DECLINE(Grid moved, MoveGrid(input_.grid, shape(), movement.steps));
    LOWBIT_ASSIGN_OR_DECLINE(const Param filled, MoveParam(0, shape(), movement.steps, 1));
    const int64_t size = BroadcastSize(filled, value == 0 ? moved.zero : moved.zero + moved.scale);
    if (size > kMaxParamSize) return DeclineLargeParam(size);
    const std::optional<Param> steps = DivideWhereNeeded(filled * value, moved.scale);
    if (!steps) return DeclineZeroScale(moved.scale);
    moved.zero = (Param(1) - filled) * moved.zero + filled * code - *steps;
    if (Decodes(code, moved, value, filled) == off_grid) return NoMatch{};
    return Finish(code, moved);
  }

  // Zeros fill q - z as they fill the real tensor.
  Outcome MoveScaleAlone(const Movement& movement) {
    if (input_.grid.scale.Is(1)) return NoMatch{};
    LOWBIT_ASSIGN_OR_DECLINE(const Param scale,
                             MoveParam(input_.grid.scale, shape(), movement.steps));
    Patch patch(graph_);
    const ValueId centered = AddCentered(patch, input_.codes, input_.grid.zero, real_);
    const ValueId moved = AddOnCodes(patch, centered, kNoValue)[0];
    return ReplaceByDequantize(std::move(patch), graph_.output(node_), moved, {.scale = scale});
  }

  Outcome Finish(double code, const Grid& grid) {
    Patch patch(graph_);
    const ValueId moved = AddFilling(patch, code);
    return ReplaceByDequantize(std::move(patch), graph_.output(node_), moved, grid);
  }

  static Declined DeclineFill() {
    return {.code = "fill-not-constant",
            .reason = "the fill value is not a finite constant",
            .hint = "pad with a finite constant, or quantize after padding"};
  }

  const RuleContext& context_;
  const Graph& graph_;
  NodeId node_;
  Dequantized input_;
  ElementType real_;
};

enum class Codes : uint8_t { kAny, kComputed, kConstant };

struct Row {
  const char* name;
  std::vector<const OpClass*> ops;
  const char* meaning;
  Codes codes = Codes::kAny;
  std::optional<bool> inverse;  // Of a SpaceToBatch.
};

absl::StatusOr<Outcome> MovePast(const RuleContext& context, NodeId node, Codes which,
                                 bool off_grid = false) {
  const Graph& graph = context.graph;
  std::optional<Dequantized> input = MatchDequantize(graph, graph.input(node, 0));
  if (!input || !graph.op(node).moves_data()) return NoMatch{};
  const bool constant = graph.constant(input->codes) != nullptr;
  if (which == (constant ? Codes::kComputed : Codes::kConstant)) return NoMatch{};
  if (auto why = CheckAccepted(context, node, *input)) {
    return off_grid ? Outcome() : *std::move(why);
  }
  return Mover(context, node, *std::move(input)).Move(off_grid);
}

std::vector<Row> Rows() {
  return {
      {"pull-reshape-into-weights", At<Reshape, Flatten, Squeeze, Unsqueeze>(),
       "Reshapes quantized weights before they are dequantized, so that it folds.",
       Codes::kConstant},
      {"pull-transpose-into-weights", At<Transpose>(),
       "Transposes quantized weights before they are dequantized, so that it folds.",
       Codes::kConstant},
      {"move-reshape", At<Reshape, Flatten>(), "Reshapes the codes.", Codes::kComputed},
      {"move-squeeze", At<Squeeze>(), "Drops unit axes of the codes.", Codes::kComputed},
      {"move-unsqueeze", At<Unsqueeze>(), "Adds unit axes to the codes.", Codes::kComputed},
      {"move-transpose", At<Transpose>(), "Transposes the codes.", Codes::kComputed},
      {"move-depth-to-space", At<DepthToSpace>(), "Moves codes between channels and space."},
      {"move-batch-to-space", At<SpaceToBatch>(), "Moves codes from the batch into space.",
       Codes::kAny, true},
      {"move-space-to-batch", At<SpaceToBatch>(),
       "Moves codes from space into the batch, padding with the zero point.", Codes::kAny, false},
      {"move-shuffle-channels", At<ShuffleChannels>(), "Shuffles the channels of the codes."},
      {"move-split", At<Split>(), "Splits the codes into equal parts."},
      {"move-variadic-split", At<VariadicSplit>(), "Splits the codes into parts of given lengths."},
      {"move-slice", At<Slice>(), "Slices the codes."},
      {"move-strided-slice", At<StridedSlice>(), "Slices the codes, with masks."},
      {"move-gather", At<Gather>(), "Gathers codes, as from an embedding table."},
      {"move-broadcast", At<Broadcast>(), "Broadcasts the codes."},
      {"move-pad", At<Pad>(), "Pads the codes, with a code that decodes to the fill value."},
      {"move-resize-nearest", At<Resize>(), "Resizes the codes by nearest neighbour."},
  };
}

}  // namespace

void AddMovementRewrites(Rewrites& rewrites) {
  std::vector<const OpClass*> listed;
  for (const Row& row : Rows()) {
    const auto rule = [row](const RuleContext& context, NodeId node) -> absl::StatusOr<Outcome> {
      if (row.inverse && row.inverse != context.graph.Match<SpaceToBatch>(node)->inverse)
        return NoMatch{};
      return MovePast(context, node, row.codes);
    };
    rewrites.push_back(
        {.name = row.name, .meaning = row.meaning, .anchors = row.ops, .rule = rule});
    listed.insert(listed.end(), row.ops.begin(), row.ops.end());
  }
  rewrites.push_back(
      {"move-pad-off-grid", Exactness::kReal, Stage::kLower,
       "Pads the codes with a value that is no code, by giving the border its own zero point.",
       At<Pad>(), [](const RuleContext& context, NodeId node) {
         return MovePast(context, node, Codes::kAny, /*off_grid=*/true);
       }});
  rewrites.push_back(
      {.name = "move-copy",
       .meaning = "Runs any other op that only copies, such as Tile or a user's own, on the codes.",
       .rule = [listed](const RuleContext& context, NodeId node) -> absl::StatusOr<Outcome> {
         const Op& op = context.graph.op(node);
         if (!op.moves_data() || absl::c_linear_search(listed, op.op_class())) return NoMatch{};
         return MovePast(context, node, Codes::kAny);
       }});
}

}  // namespace lowbit
