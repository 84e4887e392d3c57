// Weights with a scale for each group of elements, as one Dequantize in blocks. No scale is read,
// since a language model has millions.
#include "lowbit/ir/ops/elementwise.h"
#include "lowbit/ir/ops/quantization.h"
#include "lowbit/ir/ops/reshaping.h"
#include "lowbit/passes/lowering/families.h"
#include "lowbit/passes/rules/rule.h"

namespace lowbit {
namespace {

struct StoredGrid {
  const Tensor* codes = nullptr;
  const Tensor* scale = nullptr;
  const Tensor* zero = nullptr;
};

const Tensor* BeforeConvert(const Graph& graph, ValueId value) {
  if (graph.Match<Convert>(value) == nullptr) return graph.constant(value);
  const Tensor* tensor = graph.constant(graph.input(value, 0));
  return tensor != nullptr && IsLossless(tensor->element(), graph.element(value)) ? tensor
                                                                                  : nullptr;
}

// Matches a Dequantize of constants, or the same as Convert, Subtract and Multiply.
std::optional<StoredGrid> MatchStored(const Graph& graph, ValueId value) {
  const NodeId node = graph.producer(value);
  const auto* dequantize = graph.Match<Dequantize>(node);
  if (dequantize != nullptr ? dequantize->blocks.size != 0 : !graph.op(node).Is(kMultiply)) {
    return std::nullopt;
  }
  ValueId codes = graph.input(node, 0);
  ValueId zero = graph.input(node, 2);
  if (dequantize == nullptr && graph.op(codes).Is(kSubtract)) {
    zero = graph.input(codes, 1);
    codes = graph.input(codes, 0);
  }
  const StoredGrid grid = {BeforeConvert(graph, codes), BeforeConvert(graph, graph.input(node, 1)),
                           BeforeConvert(graph, zero)};
  if (grid.codes == nullptr || grid.scale == nullptr ||
      (zero != kNoValue && grid.zero == nullptr) || !IsInteger(grid.codes->element()) ||
      BitWidth(grid.codes->element()) > 8 || !IsFloat(grid.scale->element()) ||
      BitWidth(grid.scale->element()) < 16 || grid.scale->rank() != grid.codes->rank() ||
      graph.shape(value) != Shape(grid.codes->extents())) {
    return std::nullopt;
  }
  const bool zero_fits = grid.zero == nullptr || grid.zero->size() == 1 ||
                         grid.zero->extents() == grid.scale->extents();
  return zero_fits ? std::optional(grid) : std::nullopt;
}

Outcome RecognizeBlocks(const RuleContext& context, NodeId node) {
  const Graph& graph = context.graph;
  const std::optional<Ints> matrix = graph.shape(graph.output(node)).extents();
  const std::optional<StoredGrid> grid =
      matrix && matrix->size() == 2 ? MatchStored(graph, graph.input(node, 0)) : std::nullopt;
  if (!grid || grid->codes->size() == 0) return NoMatch{};
  // The scale must be the same along one axis, which holds a group, and vary along all others.
  const Ints& extents = grid->codes->extents();
  const auto group = std::ranges::mismatch(extents, grid->scale->extents()).in1;
  if (group == extents.end() || grid->scale->size() * *group != grid->codes->size())
    return NoMatch{};
  const int64_t inner = ElementCount(Ints(group + 1, extents.end()));
  const Blocks blocks = {.axis = inner == 1 ? 1 : 0, .size = *group};
  const int64_t length = (*matrix)[blocks.axis];
  if ((inner != 1 && inner != (*matrix)[1]) || length % blocks.size != 0 || length == blocks.size ||
      length == grid->codes->size()) {
    return NoMatch{};
  }
  Ints by_block = *matrix;
  by_block[blocks.axis] /= blocks.size;
  Patch patch(graph);
  Values inputs = {patch.Constant(grid->codes->Reshaped(*matrix)),
                   patch.Constant(grid->scale->Reshaped(by_block))};
  if (grid->zero != nullptr) {
    inputs.push_back(
        patch.Constant(grid->zero->Reshaped(grid->zero->size() == 1 ? Ints() : by_block)));
  }
  const ValueId old = graph.output(node);
  patch.Replace(old, patch.AddInPlaceOf(node, Dequantize{graph.element(old), blocks}, inputs));
  return patch;
}

Outcome TransposeBlocks(const RuleContext& context, NodeId node) {
  const Graph& graph = context.graph;
  const Transpose& transpose = *graph.Match<Transpose>(node);
  const ValueId real = graph.input(node, 0);
  const auto* dequantize = graph.Match<Dequantize>(real);
  if (dequantize == nullptr || dequantize->blocks.size == 0 || !graph.sole_user(real) ||
      graph.shape(real).rank() != 2 ||
      !(transpose.order.empty() || transpose.order == Ints{1, 0})) {
    return NoMatch{};
  }
  Patch patch(graph);
  Values inputs;
  for (const ValueId input : graph.inputs(graph.producer(real))) {
    if (graph.constant(input) == nullptr) return NoMatch{};
    inputs.push_back(graph.shape(input).rank() == 2 ? patch.Add(transpose, {input}) : input);
  }
  Dequantize op = *dequantize;
  op.blocks.axis = op.blocks.axis % 2 == 0 ? 1 : 0;
  patch.Replace(graph.output(node), patch.AddInPlaceOf(graph.producer(real), op, inputs));
  return patch;
}

}  // namespace

void AddBlockRewrites(Rewrites& rewrites) {
  rewrites.push_back(
      {"recognize-blocks", Exactness::kReal, Stage::kPrepare,
       "Reads weights that are scaled in groups and then reshaped as a Dequantize in blocks.",
       At<Reshape>(), RecognizeBlocks});
  rewrites.push_back({"transpose-blocks", Exactness::kExact, Stage::kLower,
                      "Transposes weights that are dequantized in blocks, so that it folds.",
                      At<Transpose>(), TransposeBlocks});
}

}  // namespace lowbit
