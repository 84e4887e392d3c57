// A sum over a Concat is the sum of the sums over its inputs, and each of those has one scale.
#include <vector>

#include "lowbit/ir/ops/contraction.h"
#include "lowbit/ir/ops/elementwise.h"
#include "lowbit/ir/ops/inference.h"
#include "lowbit/ir/ops/quantization.h"
#include "lowbit/ir/ops/slicing.h"
#include "lowbit/passes/lowering/families.h"
#include "lowbit/passes/lowering/layer_operand.h"
#include "lowbit/passes/quantization/grid.h"
#include "lowbit/passes/quantization/layer.h"
#include "lowbit/passes/quantization/param.h"
#include "lowbit/passes/rules/rule.h"
#include "lowbit/passes/rules/walk.h"

namespace lowbit {
namespace {

// The Concat that `codes` come from, perhaps through ops that only copy or compare.
std::optional<NodeId> FindConcat(const RuleContext& context, ValueId codes) {
  const Graph& graph = context.graph;
  for (Walk walk(context, codes); const ValueId value : walk) {
    if (graph.Match<Concat>(value) != nullptr) return graph.producer(value);
    if (graph.op(value).preserves_codes()) walk.Add(graph.input(value, 0));
  }
  return std::nullopt;
}

// Positions [start, end) of the summed axis.
struct Run {
  int64_t start;
  int64_t end;
};

std::vector<Run> RunsOfOneScale(const Param& scale, int axis, int rank, size_t most) {
  std::vector<Run> runs;
  Param current;
  for (int64_t position = 0; position < scale.Extent(axis, rank) && runs.size() <= most;
       ++position) {
    Param here = scale.Picked(axis, rank, {position});
    if (runs.empty() || here != current) runs.push_back({position, position});
    runs.back().end = position + 1;
    current = std::move(here);
  }
  return runs;
}

// The input of a Concat along `axis` that is exactly this run, if there is one.
ValueId InputAt(const Graph& graph, ValueId codes, int axis, const Run& run) {
  const auto* concat = graph.Match<Concat>(codes);
  const int rank = graph.shape(codes).rank();
  if (concat == nullptr || (concat->axis + rank) % rank != axis) return kNoValue;
  int64_t start = 0;
  for (const ValueId input : graph.inputs(graph.producer(codes))) {
    if (!graph.shape(input).ranked() || !graph.shape(input)[axis].known()) break;
    const int64_t end = start + graph.shape(input)[axis].value();
    if (start == run.start && end == run.end) return input;
    start = end;
  }
  return kNoValue;
}

ValueId AddPart(Patch& patch, const Dequantized& whole, int axis, const Run& run,
                ElementType real) {
  const Graph& graph = patch.graph();
  ValueId codes = InputAt(graph, whole.codes, axis, run);
  if (codes == kNoValue) {
    codes = patch.Add(
        Slice{}, {whole.codes, patch.List({run.start}), patch.List({run.end}), patch.List({axis})});
  }
  const int rank = graph.shape(whole.codes).rank();
  const auto part = [&](const Param& param) {
    if (!param.VariesOn(axis, rank)) return param;
    return param.Picked(axis, rank, AxisRange(run.start, run.end));
  };
  return AddDequantize(patch, codes, {part(whole.grid.scale), part(whole.grid.zero)}, real);
}

Outcome SplitAt(const RuleContext& context, const Layer& layer, int port) {
  const Graph& graph = context.graph;
  const ValueId real_operand = layer.operand(port);
  if (graph.Match<Dequantize>(real_operand) == nullptr) return NoMatch{};
  const auto concat = FindConcat(context, graph.input(real_operand, 0));
  const auto joined = concat ? MatchDequantize(graph, real_operand) : std::nullopt;
  if (!concat || !joined || joined->grid.scale.is_scalar() || !IsReady(context, layer, 1 - port) ||
      !layer.shape(1 - port).ranked() || BitWidth(graph.element(joined->codes)) > 16 ||
      !IsInteger(graph.element(joined->codes))) {
    return NoMatch{};
  }
  const std::optional<Dequantized> other = MatchDequantize(graph, layer.operand(1 - port));
  const int axis = layer.SummedAxis(port);
  const int rank = layer.shape(port).rank();
  if (!other || layer.AxisVaryingInSum(port, joined->grid.scale) != axis) return NoMatch{};
  const size_t most = graph.inputs(*concat).size();
  const std::vector<Run> runs = RunsOfOneScale(joined->grid.scale, axis, rank, most);
  if (runs.size() > most) return NoMatch{};

  const ElementType real = graph.element(layer.output());
  const ElementType working = WorkingType(real);
  Patch patch(graph);
  ValueId total = kNoValue;
  for (size_t index = 0; index < runs.size(); ++index) {
    std::array<ValueId, 2> operands = {};
    operands[port] = AddPart(patch, *joined, axis, runs[index], working);
    operands[1 - port] = AddPart(patch, *other, layer.SummedAxis(1 - port), runs[index], working);
    const ValueId sum = layer.AddProduct(patch, ElementType::kUnknown, operands);
    patch.NameProducer(sum, absl::StrCat(graph.Label(layer.node()), "/part", index));
    total = index == 0 ? sum : patch.Add(kAdd, {total, sum});
  }
  if (layer.alpha() != 1)
    total = patch.Add(kMultiply, {total, patch.Scalar(working, layer.alpha())});
  patch.Replace(layer.output(), layer.AddBias(patch, patch.ConvertTo(total, real)));
  return patch;
}

absl::StatusOr<Outcome> SplitContraction(const RuleContext& context, NodeId node) {
  const std::optional<Layer> layer = Layer::Match(context.graph, node);
  if (!layer || (layer->convolution() != nullptr && layer->convolution()->groups != 1)) {
    return NoMatch{};
  }
  Outcome outcome = SplitAt(context, *layer, 0);
  if (layer->convolution() != nullptr || !std::holds_alternative<NoMatch>(outcome)) return outcome;
  return SplitAt(context, *layer, 1);
}

}  // namespace

void AddContractionSplitRewrites(Rewrites& rewrites) {
  rewrites.push_back(
      {"split-contraction", Exactness::kReal, Stage::kLower,
       "Turns a layer over a Concat of differently scaled inputs into a sum of layers.",
       At<MatMul, Gemm, Convolution>(), SplitContraction});
}

}  // namespace lowbit
