#include "lowbit/passes/folding/rewrites.h"

#include "absl/algorithm/container.h"
#include "lowbit/ir/ops/elementwise.h"
#include "lowbit/ir/ops/expansion.h"
#include "lowbit/ir/ops/indexing.h"
#include "lowbit/ir/ops/quantization.h"
#include "lowbit/ir/ops/reshaping.h"
#include "lowbit/ir/ops/resize.h"
#include "lowbit/ir/ops/slicing.h"
#include "lowbit/kernels/evaluator.h"
#include "lowbit/passes/folding/policy.h"
#include "lowbit/passes/quantization/param.h"

namespace lowbit {
namespace {

constexpr char kFoldConvert[] = "fold-convert";
constexpr char kFoldQuantizer[] = "fold-quantizer";

bool HasConstantOperands(const Graph& graph, NodeId node) {
  return absl::c_all_of(graph.inputs(node), [&](ValueId input) {
    return input == kNoValue || graph.constant(input) != nullptr;
  });
}

Declined DeclineWeights() {
  return {.code = "quantized-weights",
          .reason = "quantized weights stay integers",
          .hint = "fold with --expand"};
}

// Replaces a node with constant operands by its results. Large ones stay lazy until written.
absl::StatusOr<Outcome> Evaluate(const RuleContext& context, NodeId node) {
  const Graph& graph = context.graph;
  if (!context.options.expand) {
    if (std::optional<Declined> declined = CheckGrowth(graph, node)) return *std::move(declined);
  }
  absl::InlinedVector<Tensor, 5> inputs;
  for (const ValueId input : graph.inputs(node)) {
    inputs.push_back(input == kNoValue ? Tensor() : *graph.constant(input));
  }
  absl::StatusOr<Tensors> results = context.evaluator.Defer(graph.op(node), inputs);
  if (absl::IsResourceExhausted(results.status())) return results.status();
  if (!results.ok()) {
    return Declined{.code = "cannot-evaluate", .reason = std::string(results.status().message())};
  }
  Patch patch(graph);
  for (int i = 0; i < graph.output_count(node); ++i) {
    patch.Replace(graph.output(node, i), patch.Constant(std::move((*results)[i])));
  }
  return patch;
}

absl::StatusOr<Outcome> FoldConvert(const RuleContext& context, NodeId node) {
  if (!HasConstantOperands(context.graph, node)) return NoMatch{};
  if (!context.options.expand && WidensCodes(context.graph, node)) return DeclineWeights();
  return Evaluate(context, node);
}

// A FakeQuantize whose output limits are equal everywhere gives them, whatever its input.
Outcome FoldSingleLevel(const Graph& graph, NodeId node) {
  const Tensor* low = graph.constant(graph.input(node, 3));
  const Tensor* high = graph.constant(graph.input(node, 4));
  if (low == nullptr || high == nullptr || low->size() == 0 || high->size() == 0 ||
      low->Real(0) != high->Real(0) || Param(*low) != Param(*high)) {
    return NoMatch{};
  }
  Patch patch(graph);
  const ValueId old = graph.output(node);
  const std::optional<Ints> extents = graph.shape(old).extents();
  const ValueId shape =
      extents ? patch.List(*extents) : patch.Add(ShapeOf{}, {graph.input(node, 0)});
  const ValueId level = patch.Constant(Param(*low).ToTensor(graph.element(old), low->rank()));
  patch.Replace(old, patch.AddInPlaceOf(node, Broadcast{}, {level, shape}));
  return patch;
}

absl::StatusOr<Outcome> FoldQuantizer(const RuleContext& context, NodeId node) {
  const Graph& graph = context.graph;
  const bool is_fake = graph.Match<FakeQuantize>(node) || graph.Match<FakeConvert>(node);
  const ValueId output = graph.output(node);
  if (!HasConstantOperands(graph, node)) {
    const bool is_live = graph.constant(graph.input(node, 0)) == nullptr;
    return is_live && graph.Match<FakeQuantize>(node) ? FoldSingleLevel(graph, node) : NoMatch{};
  }
  if (is_fake && !context.options.expand && !IsInteger(graph.element(output)) &&
      !IsQuantizationParameter(graph, output)) {
    return DeclineWeights();
  }
  return Evaluate(context, node);
}

bool IsSkipped(const RuleContext& context, const char* rewrite) {
  return absl::c_linear_search(context.options.skip, rewrite) ||
         absl::c_linear_search(context.target.skip, rewrite);
}

// It covers the narrower folds too, so that it can finish a mixed chain when it runs alone.
absl::StatusOr<Outcome> FoldConstants(const RuleContext& context, NodeId node) {
  const Graph& graph = context.graph;
  const Op& op = graph.op(node);
  if (!HasConstantOperands(graph, node) || !op.pure()) return NoMatch{};
  if (op.As<Convert>()) {
    return IsSkipped(context, kFoldConvert) ? NoMatch{} : FoldConvert(context, node);
  }
  if (op.As<Quantize>() || op.As<FakeQuantize>() || op.As<FakeConvert>()) {
    return IsSkipped(context, kFoldQuantizer) ? NoMatch{} : FoldQuantizer(context, node);
  }
  const bool dequantizes = op.As<Dequantize>() ||
                           (op.As<ScaleShift>() && IsInteger(graph.element(graph.input(node, 0))));
  if (dequantizes && !context.options.expand &&
      !IsQuantizationParameter(graph, graph.output(node))) {
    return NoMatch{};
  }
  // A body may hold state, or loop without end.
  if (!op.bodies().empty()) return NoMatch{};
  return Evaluate(context, node);
}

absl::StatusOr<Outcome> FoldDequantize(const RuleContext& context, NodeId node) {
  const Graph& graph = context.graph;
  if (!HasConstantOperands(graph, node)) return NoMatch{};
  const ElementType storage = graph.element(graph.input(node, 0));
  const bool holds_codes =
      !IsFloat(storage) || BitWidth(storage) <= 8 || !context.target.update_precisions;
  if (context.options.expand || !holds_codes) return Evaluate(context, node);
  if (HasUseAsCodes(graph, graph.output(node))) return NoMatch{};
  constexpr int64_t kLargestBias = 4096;
  if (BitWidth(storage) < 32 && graph.constant(graph.input(node, 0))->size() > kLargestBias) {
    return Declined{.code = "would-grow-model",
                    .reason = "the constant is smaller as codes",
                    .hint = "fold with --expand"};
  }
  return Evaluate(context, node);
}

// Type inference follows the extents through these ops, so some are known though others are not.
Outcome FoldShape(const RuleContext& context, NodeId node) {
  const Graph& graph = context.graph;
  const ValueId old = graph.output(node);
  const Dims* contents = graph.operand(old).contents;
  if (contents == nullptr) return NoMatch{};
  const std::optional<Ints> values = Shape(*contents).extents();
  const std::optional<Ints> extents = graph.shape(old).extents();
  if (!values || !extents) return NoMatch{};
  Patch patch(graph);
  patch.Replace(old, patch.Constant(Tensor::FromIntegers(graph.element(old), *extents, *values)));
  return patch;
}

// OpenVINO does this as it loads, and then misreads a quantizer that it finds on a constant.
Outcome FoldWhere(const RuleContext& context, NodeId node) {
  const Graph& graph = context.graph;
  const Tensor* condition = graph.constant(graph.input(node, 0));
  if (condition == nullptr || condition->size() == 0 || !condition->IsUniform()) return NoMatch{};
  const ValueId old = graph.output(node);
  const int taken = condition->Integer(0) != 0 ? 1 : 2;
  Patch patch(graph);
  ValueId result = graph.input(node, taken);
  // The other operands still have a say in the shape.
  for (const ValueId other : {graph.input(node, 0), graph.input(node, 3 - taken)}) {
    const Shape& shape = graph.shape(other);
    if (shape.elements() == 1 && shape.rank() <= patch.shape(result).rank()) continue;
    if (graph.shape(old).is_static() && patch.shape(result) == graph.shape(old)) break;
    const std::optional<Ints> extents = shape.extents();
    result = patch.Add(Broadcast{},
                       {result, extents ? patch.List(*extents) : patch.Add(ShapeOf{}, {other})});
  }
  patch.Replace(old, result);
  return patch;
}

// The op of `node` with its constant shape operand as an attribute.
std::optional<Op> WithShapeAttribute(const Graph& graph, NodeId node) {
  const Tensor* list = graph.constant(graph.input(node, 1));
  if (const auto* resize = graph.Match<Resize>(node)) {
    const Tensor* sizes = graph.constant(graph.input(node, 2));
    Resize op = *resize;
    if (list != nullptr) op.scales = list->ToReals();
    if (sizes != nullptr) op.sizes = sizes->ToIntegers();
    return op.scales != resize->scales || op.sizes != resize->sizes ? std::optional<Op>(op)
                                                                    : std::nullopt;
  }
  if (list == nullptr) return std::nullopt;
  if (const auto* reshape = graph.Match<Reshape>(node)) {
    return Reshape{list->ToIntegers(), reshape->zero_copies};
  }
  if (graph.Match<Unsqueeze>(node)) return Unsqueeze{list->ToIntegers()};
  return Squeeze{list->ToIntegers()};
}

Outcome TrimShapeInputs(const RuleContext& context, NodeId node) {
  const Graph& graph = context.graph;
  std::optional<Op> op = WithShapeAttribute(graph, node);
  if (!op) return NoMatch{};
  Patch patch(graph);
  patch.Replace(graph.output(node),
                patch.AddInPlaceOf(node, *std::move(op), {graph.input(node, 0)}));
  return patch;
}

Outcome RemoveIdentity(const RuleContext& context, NodeId node) {
  const Graph& graph = context.graph;
  const ValueId input = graph.input(node, 0);
  const auto* convert = graph.Match<Convert>(node);
  if (convert != nullptr && convert->type != graph.element(input)) return NoMatch{};
  Patch patch(graph);
  patch.Replace(graph.output(node), input);
  return patch;
}

}  // namespace

void AddFoldingRewrites(Rewrites& rewrites) {
  const auto add = [&](const char* name, const char* meaning, std::vector<const OpClass*> anchors,
                       Rule rule, Stage stage = Stage::kFold) {
    rewrites.push_back({.name = name,
                        .stage = stage,
                        .meaning = meaning,
                        .anchors = std::move(anchors),
                        .rule = std::move(rule)});
  };
  add("remove-identity", "Removes an Identity, or a Convert to the same type.",
      At<Identity, Convert>(), RemoveIdentity);
  add(kFoldConvert, "Converts a constant, unless it holds quantized weights.", At<Convert>(),
      FoldConvert);
  add(kFoldQuantizer, "Computes the codes of a constant, and a quantizer that has just one level.",
      At<Quantize, FakeQuantize, FakeConvert>(), FoldQuantizer);
  add("fold-constants",
      "Computes a node whose operands are constant, unless that grows the model or undoes "
      "quantization.",
      {}, FoldConstants);
  add("fold-shape", "Replaces a query for extents that are known by a constant.",
      At<ShapeOf, Gather, Slice, StridedSlice>(), FoldShape);
  add("fold-where",
      "Replaces a Where whose condition is always the same by the operand that it takes.",
      At<Where>(), FoldWhere);
  add("trim-shape-inputs",
      "Makes an attribute of the constant shape operand of a Reshape, Squeeze, Unsqueeze or "
      "Resize.",
      At<Reshape, Squeeze, Unsqueeze, Resize>(), TrimShapeInputs);
  add("fold-dequantize", "Dequantizes a small constant that no integer op can use, such as a bias.",
      At<Dequantize>(), FoldDequantize, Stage::kFuse);
}

}  // namespace lowbit
