// Writes integer layers in the forms that a target has kernels for.
#include "lowbit/passes/lowering/adapt/layer_forms.h"

#include <algorithm>

#include "absl/algorithm/container.h"
#include "lowbit/ir/ops/contraction.h"
#include "lowbit/ir/ops/elementwise.h"
#include "lowbit/ir/ops/expansion.h"
#include "lowbit/ir/ops/inference.h"
#include "lowbit/ir/ops/quantization.h"
#include "lowbit/ir/ops/reshaping.h"
#include "lowbit/ir/ops/slicing.h"
#include "lowbit/ir/ops/window.h"
#include "lowbit/passes/lowering/acceptance.h"
#include "lowbit/passes/lowering/families.h"
#include "lowbit/passes/quantization/grid.h"
#include "lowbit/passes/quantization/layer.h"
#include "lowbit/passes/quantization/refusals.h"
#include "lowbit/passes/rules/editing.h"

namespace lowbit {
namespace {

// Follows each spatial element with stride - 1 copies of `fill`.
ValueId AddSpread(Patch& patch, ValueId x, const WindowAxes& window, ValueId fill) {
  if (std::all_of(window.begin(), window.end(),
                  [](const WindowAxis& a) { return a.stride == 1; })) {
    return x;
  }
  const size_t rank = 2 + 2 * window.size();
  Ints new_axes;
  Ints pads(2 * rank, 0);
  Ints factors = {1, 1};
  for (const WindowAxis& axis : window) {
    new_axes.push_back(3 + 2 * static_cast<int64_t>(new_axes.size()));
    pads[rank + new_axes.back()] = axis.stride - 1;
    factors.insert(factors.end(), {axis.stride, 1});
  }
  const ValueId wide = patch.Add(Unsqueeze{new_axes}, {x});
  const ValueId spread = patch.Add(Pad{}, {wide, patch.List(pads), fill});
  // A Reshape reads an extent of 0 as a copy, so each axis keeps its place until afterwards.
  const ValueId shape = patch.Add(kMultiply, {patch.Add(ShapeOf{}, {wide}), patch.List(factors)});
  return patch.Add(Squeeze{new_axes}, {patch.Add(Reshape{}, {spread, shape})});
}

// From [in, out / groups, kernel...] to [out, in / groups, kernel...], with the kernel reversed.
ValueId AddFlipped(Patch& patch, ValueId weights, const Ints& extents, int64_t groups) {
  const int64_t taps = ElementCount(IntSpan(extents).subspan(2));
  weights = patch.Add(Reshape{{groups, extents[0] / groups, extents[1], taps}}, {weights});
  weights = patch.Add(Transpose{{0, 2, 1, 3}}, {weights});
  weights = patch.Add(Slice{}, {weights, patch.List({-1}), patch.List({-taps - 1}), patch.List({3}),
                                patch.List({-1})});
  Ints flipped = extents;
  flipped[0] = groups * extents[1];
  flipped[1] = extents[0] / groups;
  return patch.Add(Reshape{flipped}, {weights});
}

// The transposes then fold into constant weights.
absl::StatusOr<Outcome> SeparateTransposes(const RuleContext& context, NodeId node) {
  const Graph& graph = context.graph;
  // A runtime keeps weights packed only if they go straight into a MatMul. The writer leaves it to
  // transpose those in blocks, which are many, and shared ones, which would be stored twice.
  const auto* packed = graph.Match<Dequantize>(graph.input(node, 1));
  if (packed != nullptr && graph.constant(graph.input(graph.input(node, 1), 0)) == nullptr)
    packed = nullptr;
  if (graph.Match<Gemm>(node) != nullptr) {
    return packed != nullptr && packed->blocks.size != 0 ? DecomposeNode(context, node) : NoMatch{};
  }
  const MatMul& op = *graph.Match<MatMul>(node);
  const bool moves_weights =
      packed != nullptr && packed->blocks.size == 0 && graph.sole_user(graph.input(node, 1));
  if ((!IsInteger(graph.element(graph.input(node, 0))) && !moves_weights) ||
      !(op.transpose_a || op.transpose_b)) {
    return NoMatch{};
  }
  Patch patch(graph);
  Values inputs(graph.inputs(node).begin(), graph.inputs(node).end());
  for (size_t port = 0; port < inputs.size(); ++port) {
    const Shape& operand = graph.shape(graph.inputs(node)[port % 2]);
    if (!operand.ranked()) return NoMatch{};
    const int rank = operand.rank();
    if (!(port % 2 == 0 ? op.transpose_a : op.transpose_b) || rank < 2 ||
        inputs[port] == kNoValue || (port >= 2 && graph.shape(inputs[port]).elements() == 1)) {
      continue;
    }
    if (graph.shape(inputs[port]).rank() != rank) return NoMatch{};
    Ints order = AxisRange(0, rank);
    std::swap(order[rank - 1], order[rank - 2]);
    inputs[port] = patch.Add(Transpose{order}, {inputs[port]});
  }
  patch.Replace(graph.output(node), patch.AddInPlaceOf(node, MatMul{.type = op.type}, inputs));
  return patch;
}

// D(q) == D(q convolved with ones, a group for each channel). For hardware whose only way to
// rescale is the output stage of a convolution.
absl::StatusOr<Outcome> MultiplyToDepthwise(const RuleContext& context, NodeId node) {
  const Graph& graph = context.graph;
  const ValueId real = graph.output(node);
  const std::optional<Dequantized> input = MatchDequantize(graph, real);
  if (!input || input->grid.scale.Is(1) || graph.constant(input->codes) != nullptr ||
      FeedsContraction(context, real)) {
    return NoMatch{};
  }
  const Shape& shape = graph.shape(input->codes);
  const Target& target = context.target;
  const std::vector<CodeType>& weight_types = target.port("convolution", 1).types;
  if (shape.rank() < 3 || shape.rank() > 5 || weight_types.empty() ||
      !target.port("convolution", 0).Accepts(graph.element(input->codes))) {
    return NoMatch{};
  }
  if (!shape[1].known()) return DeclineDynamicShape("the number of channels");
  if (shape.elements() == 0 || shape[1].value() == 0) return NoMatch{};

  Ints extents(shape.rank(), 1);
  extents[0] = shape[1].value();
  Patch patch(graph);
  const ValueId ones = patch.Constant(
      Tensor::FromIntegers(weight_types.front().storage(), extents, Ints(extents[0], 1)));
  const ValueId wide = patch.Add(Convolution{.groups = extents[0], .type = target.accumulator},
                                 {input->codes, ones});
  patch.NameProducer(wide, absl::StrCat(graph.Label(node), "/depthwise"));
  return ReplaceByDequantize(std::move(patch), real, wide, input->grid);
}

}  // namespace

// A deconvolution is a convolution, with the kernel reversed, of its input spread out by the
// strides. What is inserted must be a real 0, which is the zero point.
absl::StatusOr<Outcome> DeconvolutionToConvolution(const RuleContext& context, NodeId node) {
  const Graph& graph = context.graph;
  const Convolution& op = *graph.Match<Convolution>(node);
  const ValueId x = graph.input(node, 0);
  if (!op.transposed || !IsInteger(graph.element(x))) return NoMatch{};
  if (absl::c_linear_search(graph.shape(x).dims(), Dim(0))) return NoMatch{};  // Nothing to sum.
  const ValueId x_zero = graph.input(node, Convolution::kFirstZeroPort);
  const ValueId weights_zero = graph.input(node, Convolution::kFirstZeroPort + 1);
  for (const ValueId zero : {x_zero, weights_zero}) {
    if (zero != kNoValue &&
        (graph.shape(zero).elements() != 1 || !IsInteger(graph.element(zero)))) {
      return NoMatch{};
    }
  }
  const Shape& kernel = graph.shape(graph.input(node, 1));
  const std::optional<Ints> extents = kernel.extents();
  const std::optional<WindowAxes> window = NetGeometry(op, graph.shape(x), kernel);
  if (!window || !extents) return DeclineDynamicShape("the padding of the deconvolution");

  Convolution plain{
      .window = {.dilations = op.window.dilations}, .groups = op.groups, .type = op.type};
  const size_t rank = window->size() + 2;
  Ints crops(2 * rank, 0);
  for (size_t axis = 2; axis < rank; ++axis) {
    const WindowAxis& along = (*window)[axis - 2];
    if (along.output.SameAs(0)) return NoMatch{};  // No convolution has an empty window.
    const int64_t begin = along.span() - 1 - along.pad_begin;
    const int64_t end = along.span() - along.stride - along.pad_end;
    plain.window.pads_begin.push_back(std::max<int64_t>(begin, 0));
    plain.window.pads_end.push_back(std::max<int64_t>(end, 0));
    crops[axis] = std::min<int64_t>(begin, 0);
    crops[rank + axis] = std::min<int64_t>(end, 0);
    // The shortest input must fill a window too, though all of its result may then be cropped.
    const int64_t missing =
        along.span() - along.stride - plain.window.pads_begin.back() - plain.window.pads_end.back();
    if (!along.input.known() && missing > 0) {
      plain.window.pads_end.back() += missing;
      crops[rank + axis] -= missing;
    }
  }
  Patch patch(graph);
  const bool scalar_fill = x_zero == kNoValue || graph.shape(x_zero).rank() == 0;
  const ValueId spread =
      AddSpread(patch, x, *window, scalar_fill ? x_zero : patch.Add(Reshape{}, {x_zero}));
  // Cropping the result is safe even where the input is too short to be cropped.
  ValueId result =
      patch.AddInPlaceOf(node, plain,
                         {spread, AddFlipped(patch, graph.input(node, 1), *extents, op.groups),
                          graph.input(node, Convolution::kBiasPort), x_zero, weights_zero});
  if (std::any_of(crops.begin(), crops.end(), [](int64_t crop) { return crop != 0; })) {
    Ints starts;
    Ints ends;
    for (size_t axis = 0; axis < rank; ++axis) {
      starts.push_back(-crops[axis]);
      ends.push_back(crops[rank + axis] == 0 ? INT64_MAX : crops[rank + axis]);
    }
    result = patch.Add(Slice{}, {result, patch.List(starts), patch.List(ends)});
  }
  patch.Replace(graph.output(node), result);
  return patch;
}

void AddLayerFormRewrites(Rewrites& rewrites) {
  const auto add = [&](const char* name, const char* meaning, std::vector<const OpClass*> anchors,
                       Rule rule) {
    rewrites.push_back({name, Exactness::kExact, Stage::kAdapt, meaning, std::move(anchors),
                        std::move(rule), nullptr, /*optional=*/true});
  };
  add("deconvolution-to-convolution",
      "Writes an integer deconvolution as a convolution of its input spread with the zero point.",
      At<Convolution>(), DeconvolutionToConvolution);
  add("separate-transposes",
      "Takes the transposes out of a MatMul of codes or packed weights, so that they fold.",
      At<MatMul, Gemm>(), SeparateTransposes);
  add("multiply-to-depthwise",
      "Puts an identity depthwise convolution before a dequantization that no layer reads.",
      At<Dequantize>(), MultiplyToDepthwise);
}

}  // namespace lowbit
