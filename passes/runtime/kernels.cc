// Gives each layer the operand types for which a runtime has a kernel that is right and quick.
#include "absl/algorithm/container.h"
#include "absl/strings/match.h"
#include "lowbit/ir/ops/composite.h"
#include "lowbit/ir/ops/contraction.h"
#include "lowbit/ir/ops/elementwise.h"
#include "lowbit/ir/ops/pairs.h"
#include "lowbit/ir/ops/quantization.h"
#include "lowbit/kernels/evaluator.h"
#include "lowbit/passes/analysis/ranges.h"
#include "lowbit/passes/analysis/saturation.h"
#include "lowbit/passes/quantization/grid.h"
#include "lowbit/passes/quantization/layer.h"
#include "lowbit/passes/quantization/param.h"
#include "lowbit/passes/rules/editing.h"
#include "lowbit/passes/rules/rule.h"
#include "lowbit/passes/runtime/rewrites.h"

namespace lowbit {
namespace {

using enum ElementType;

// Adds 128 to an i8 operand of a node and to its zero point, which leaves each difference as it is.
absl::StatusOr<Outcome> ShiftToUnsigned(const RuleContext& context, NodeId node, int port,
                                        int zero_port) {
  const Graph& graph = context.graph;
  constexpr ShiftCodes kShift = {.type = kU8, .offset = 128};
  Values inputs(graph.inputs(node).begin(), graph.inputs(node).end());
  inputs.resize(std::max<size_t>(inputs.size(), zero_port + 1), kNoValue);
  Patch patch(graph);
  for (ValueId* codes : {&inputs[port], &inputs[zero_port]}) {
    if (*codes == kNoValue) {
      *codes = patch.Scalar(kU8, kShift.offset);
    } else if (graph.element(*codes) != kI8) {
      return NoMatch{};
    } else if (const Tensor* tensor = graph.constant(*codes)) {
      LOWBIT_ASSIGN_OR_RETURN(Tensors shifted, context.evaluator.Defer(kShift, {*tensor}));
      *codes = patch.Constant(std::move(shifted[0]));
    } else {
      *codes = patch.Add(kShift, {*codes});
    }
  }
  patch.Replace(graph.output(node), patch.AddInPlaceOf(node, graph.op(node), inputs));
  return patch;
}

// The same for the data (side 0) or the weights of a layer.
absl::StatusOr<Outcome> MakeUnsigned(const RuleContext& context, NodeId node, int side) {
  const Graph& graph = context.graph;
  const bool fused = OperandsOfLayer(graph, node).requantized;
  const int first_zero =
      graph.Match<MatMul>(node) ? MatMul::kFirstZeroPort : Convolution::kFirstZeroPort;
  const int port = fused && side == 1 ? requantized::kB : side;
  return ShiftToUnsigned(context, node, port, fused ? port + 2 : first_zero + side);
}

absl::StatusOr<Outcome> AvoidSaturationWithin(const RuleContext& context, NodeId node) {
  const Graph& graph = context.graph;
  for (const auto [codes, zero] : graph.Match<Composite>(node)->ByteWeights()) {
    const Tensor* weights = graph.constant(graph.input(node, codes));
    if (graph.element(graph.input(node, codes)) == kI8 &&
        (weights == nullptr || !PairsFit(*weights))) {
      return ShiftToUnsigned(context, node, codes, zero);
    }
  }
  return NoMatch{};
}

absl::StatusOr<Outcome> AvoidSaturation(const RuleContext& context, NodeId node) {
  const Graph& graph = context.graph;
  if (!context.target.saturates_pairs) return NoMatch{};
  if (graph.Match<Composite>(node) != nullptr) return AvoidSaturationWithin(context, node);
  const LayerOperands in = OperandsOfLayer(graph, node);
  // Kernels let the operands change places.
  if (graph.element(in.a) == kI8 && graph.element(in.b) == kU8 && !in.requantized) {
    return MakeUnsigned(context, node, 0);
  }
  if (!CanSaturate(graph, context.ranges, node, context.target.depthwise_saturates))
    return NoMatch{};
  return MakeUnsigned(context, node, 1);
}

// The Dequantize of the operand at `port`, whose scale and zero point follow it.
std::optional<ValueId> AddDequantized(Patch& patch, NodeId node, int port, int trailing_axes) {
  const Graph& graph = patch.graph();
  std::array<Param, 2> grid;
  for (const int i : {0, 1}) {
    const ValueId list = graph.input(node, port + 1 + i);
    const std::optional<Param> param = Param::Of(graph, list);
    if (!param || !param->IsFinite() || graph.shape(list).rank() > 1 ||
        (port == 0 && !param->is_scalar())) {
      return std::nullopt;
    }
    Ints extents(trailing_axes + 1, 1);
    extents[0] = param->size();
    grid[i] = Param(extents, {param->values().begin(), param->values().end()});
  }
  return AddDequantize(patch, graph.input(node, port), {grid[0], grid[1]}, kF32);
}

// Lowering then gives the layer the types that the target prefers.
Outcome ReopenSignedLayer(const RuleContext& context, NodeId node) {
  const Graph& graph = context.graph;
  const LayerOperands in = OperandsOfLayer(graph, node);
  const auto* convolution = graph.Match<RequantizedConvolution>(node);
  const Tensor* weights = graph.constant(in.b);
  const ElementType result = graph.element(graph.output(node));
  const auto is_scalar = [&](int port) { return graph.shape(graph.input(node, port)) == Shape(); };
  if (graph.element(in.a) != kI8 || weights == nullptr || weights->size() == 0 ||
      !is_scalar(requantized::kAScale) || !is_scalar(requantized::kScale) ||
      !is_scalar(requantized::kZero) || (convolution == nullptr && weights->rank() != 2)) {
    return NoMatch{};
  }
  const int trailing_axes = convolution != nullptr ? weights->rank() - 1 : 0;
  Patch patch(graph);
  const std::optional<ValueId> a = AddDequantized(patch, node, 0, 0);
  const std::optional<ValueId> b = AddDequantized(patch, node, requantized::kB, trailing_axes);
  if (!a || !b) return NoMatch{};
  Values inputs = {*a, *b};
  if (in.bias != kNoValue) {
    const Param scale = Param(*graph.constant(graph.input(node, 1))) *
                        Param(*graph.constant(graph.input(node, requantized::kBScale)));
    inputs.push_back(AddDequantize(patch, in.bias, {.scale = scale}, kF32));
  }
  const ValueId real = patch.AddInPlaceOf(
      node,
      convolution != nullptr
          ? Op(Convolution{.window = convolution->window, .groups = convolution->groups})
          : Op(MatMul{}),
      inputs);
  patch.Replace(graph.output(node),
                patch.Add(Quantize{.type = result}, {real, graph.input(node, requantized::kScale),
                                                     graph.input(node, requantized::kZero)}));
  return patch;
}

absl::StatusOr<Outcome> UnsignConvolution(const RuleContext& context, NodeId node) {
  const Graph& graph = context.graph;
  if (graph.element(graph.input(node, 0)) != kU8 || graph.element(graph.input(node, 1)) != kI8) {
    return NoMatch{};
  }
  return MakeUnsigned(context, node, 1);
}

// The same sums, as floats.
ValueId AddInFloat(Patch& patch, NodeId node) {
  const LayerOperands in = OperandsOfLayer(patch.graph(), node);
  Convolution op = *patch.graph().Match<Convolution>(node);
  op.type = kUnknown;
  const ValueId one = patch.Scalar(kF32, 1);
  return patch.AddInPlaceOf(node, op,
                            {patch.Add(Dequantize{}, {in.a, one, in.a_zero}),
                             patch.Add(Dequantize{}, {in.b, one, in.b_zero})});
}

Outcome ReturnToFloat(const Graph& graph, NodeId node) {
  std::optional<NodeId> last = graph.sole_user(graph.output(node));
  if (last && graph.op(*last).Is(kAdd)) last = graph.sole_user(graph.output(*last));
  // The sums that correct a zero point stay with their layer.
  if (!last || absl::EndsWith(graph.Label(node), "/input_sum")) return NoMatch{};
  Patch patch(graph);
  // A dynamically quantized layer is scaled at run time, so it gains only if it has groups.
  if (graph.Match<Convolution>(node)->groups > 1 && graph.Match<Convert>(*last) != nullptr &&
      graph.input(*last, 0) == graph.output(node) && graph.element(graph.output(*last)) == kF32 &&
      graph.input(node, Convolution::kBiasPort) == kNoValue &&
      graph.constant(graph.input(node, 1)) != nullptr) {
    patch.Replace(graph.output(*last), AddInFloat(patch, node));
    return patch;
  }
  if (graph.Match<Dequantize>(*last) == nullptr) return NoMatch{};
  const std::optional<ScaledSums> layer = MatchScaledSums(graph, graph.output(*last));
  if (!layer || layer->convolution != node) return NoMatch{};
  ValueId result = AddInFloat(patch, node);
  // The runtime folds both into the convolution.
  result = patch.Add(
      kMultiply,
      {result, patch.Constant(layer->grid.scale.ToTensor(kF32, patch.shape(result).rank() - 1))});
  if (const Param bias = 0 - layer->grid.zero * layer->grid.scale; !bias.Is(0)) {
    result = patch.Add(kAdd, {result, AddParam(patch, bias, kF32, result)});
  }
  patch.Replace(graph.output(*last), result);
  return patch;
}

Outcome LowerOnlyFused(const RuleContext& context, NodeId node) {
  const Graph& graph = context.graph;
  if (IsInteger(graph.element(graph.output(node)))) return ReturnToFloat(graph, node);
  const ValueId data = graph.input(node, 0);
  const Tensor* scale =
      graph.Match<Dequantize>(data) != nullptr ? graph.constant(graph.input(data, 1)) : nullptr;
  if (scale == nullptr || scale->size() != 1 || scale->Real(0) != 1 ||
      BitWidth(graph.element(graph.input(data, 0))) != 8) {
    return NoMatch{};
  }
  return Declined{
      .code = "float-is-quicker",
      .reason = "no quantizer can be fused with it, and without one it is quicker in float",
      .hint = "quantize its result per tensor, or --skip lower-only-fused"};
}

// A runtime folds arithmetic on constants when it loads, but dequantizes on every run.
absl::StatusOr<Outcome> UnpackWeights(const RuleContext& context, NodeId node) {
  const Graph& graph = context.graph;
  const Tensor* codes = graph.constant(graph.input(node, 0));
  const auto is_kernel = [&](const Use& use) {
    return use.port == 1 && graph.Match<Convolution>(use.node) != nullptr;
  };
  if (codes == nullptr || !IsInteger(codes->element()) || BitWidth(codes->element()) < 8 ||
      graph.Match<Dequantize>(node)->blocks.size != 0 ||
      !absl::c_all_of(graph.uses(graph.output(node)), is_kernel)) {
    return NoMatch{};
  }
  return DecomposeNode(context, node);
}

}  // namespace

void AddKernelRewrites(Rewrites& rewrites) {
  const auto add = [&](const char* name, Exactness exactness, Stage stage, const char* meaning,
                       std::vector<const OpClass*> anchors, Rule rule) {
    rewrites.push_back({name, exactness, stage, meaning, std::move(anchors), std::move(rule),
                        nullptr,
                        /*optional=*/true});
  };
  add("reopen-signed-layer", Exactness::kReal, Stage::kPrepare,
      "Takes a QLinearConv or QLinearMatMul of i8 data apart, so that it is lowered anew.",
      At<RequantizedConvolution, RequantizedMatMul>(), ReopenSignedLayer);
  rewrites.push_back(
      {"avoid-saturation", Exactness::kExact, Stage::kPrepare,
       "Makes both operands of an integer layer unsigned, if the target could saturate on it.",
       At<MatMul, Convolution, RequantizedConvolution, RequantizedMatMul, Composite>(),
       AvoidSaturation});
  add("lower-only-fused", Exactness::kReal, Stage::kFinish,
      "Returns a convolution to float if no quantizer was fused with it.", At<Convolution>(),
      LowerOnlyFused);
  add("unpack-kernel", Exactness::kExact, Stage::kFinish,
      "Writes the weights of a float convolution as arithmetic on their codes.", At<Dequantize>(),
      UnpackWeights);
  rewrites.push_back(
      {.name = "unsign-convolution",
       .stage = Stage::kFinish,
       .meaning = "Gives u8 weights to a convolution that no quantizer was fused with.",
       .anchors = At<Convolution>(),
       .rule = UnsignConvolution,
       .optional = true});
}

}  // namespace lowbit
