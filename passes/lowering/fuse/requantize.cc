// An integer layer, its dequantization and the next quantizer as one op, and back.
#include <cmath>

#include "absl/algorithm/container.h"
#include "lowbit/ir/ops/contraction.h"
#include "lowbit/ir/ops/elementwise.h"
#include "lowbit/ir/ops/quantization.h"
#include "lowbit/kernels/evaluator.h"
#include "lowbit/passes/lowering/families.h"
#include "lowbit/passes/quantization/affine.h"
#include "lowbit/passes/quantization/grid.h"
#include "lowbit/passes/quantization/layer.h"
#include "lowbit/passes/quantization/param.h"
#include "lowbit/passes/quantization/quantizer.h"
#include "lowbit/passes/rules/editing.h"
#include "lowbit/passes/rules/rule.h"
#include "lowbit/passes/rules/walk.h"

namespace lowbit {
namespace {

constexpr ElementType kF32 = ElementType::kF32;

bool IsByte(ElementType type) { return type == ElementType::kU8 || type == ElementType::kI8; }

// Q(clamp(x, a, b)) == clamp(Q(x), Q(a), Q(b)), since Q never decreases.
absl::StatusOr<Outcome> AbsorbClamp(const RuleContext& context, NodeId node) {
  const Graph& graph = context.graph;
  const NodeId clamp = graph.producer(graph.input(node, 0));
  const std::optional<Interval> limits = ClampLimits(graph, clamp);
  const std::optional<Grid> grid = limits ? GridOf(graph, node) : std::nullopt;
  Quantize quantize = *graph.Match<Quantize>(node);
  const ValueId x = graph.input(clamp, 0);
  if (!limits || !grid || !grid->is_scalar() || grid->scale.scalar() <= 0 ||
      !IsInteger(quantize.type) || !IsFloat(graph.element(x)) ||
      graph.shape(graph.input(node, 1)).elements() != 1) {
    return NoMatch{};
  }
  const ElementType zero_type = quantize.zero_first ? kF32 : quantize.type;
  LOWBIT_ASSIGN_OR_RETURN(
      const Tensors ends,
      context.evaluator.Apply(
          quantize,
          {Tensor::FromReals(graph.element(x), {2}, {limits->low, limits->high}),
           graph.constant(graph.input(node, 1))->Reshaped({}), grid->zero.ToTensor(zero_type, 0)}));
  const Interval codes{ends[0].Real(0), ends[0].Real(1)};
  // A narrower quantizer takes an op of its own, which pays only if the layer can then fuse.
  const bool after_layer = graph.Match<Dequantize>(x) != nullptr &&
                           graph.element(graph.input(x, 0)) == ElementType::kI32;
  if (codes != quantize.codes() && (!after_layer || codes.low == codes.high)) return NoMatch{};

  SetCodes(quantize, codes);
  Patch patch(graph);
  patch.Replace(graph.output(node), AddWithData(patch, node, quantize, x)[0]);
  return patch;
}

// The scale of the quantizer that `codes` come from, else 1.
float ScaleOfCodes(const Graph& graph, ValueId codes) {
  for (Walk walk(codes); const ValueId value : walk) {
    const NodeId node = graph.producer(value);
    const bool fused =
        graph.Match<RequantizedConvolution>(node) || graph.Match<RequantizedMatMul>(node);
    if (fused || graph.Match<Quantize>(node) != nullptr) {
      const Tensor* scale = graph.constant(graph.input(node, fused ? requantized::kScale : 1));
      return scale != nullptr && scale->size() == 1 ? static_cast<float>(scale->Real(0)) : 1;
    }
    if (graph.op(node).preserves_codes()) walk.Add(graph.input(node, 0));
  }
  return 1;
}

// The op wants the scales of both operands, of which only the product matters. This gives the ones
// that the model had, if they make exactly that product.
std::pair<float, Param> SplitScale(const Param& product, float input_scale) {
  bool exact = input_scale > 0;
  const Param weight_scale = product.Map([&](double wanted) {
    const auto guess = static_cast<float>(wanted / input_scale);
    for (const float scale :
         {guess, std::nextafter(guess, 0.0F), std::nextafter(guess, HUGE_VALF)}) {
      if (scale * input_scale == wanted) return scale;
    }
    exact = false;
    return guess;
  });
  if (!exact) return {1, product};
  return {input_scale, weight_scale};
}

// An 8-bit layer with its bias, whose sums only `real` reads.
struct FusableLayer {
  NodeId node;
  LayerOperands operands;
  std::optional<Param> bias;
  Param scale;
  int64_t channels = 0;
};

std::optional<FusableLayer> MatchFusable(const Graph& graph, ValueId real) {
  if (graph.Match<Dequantize>(real) == nullptr || !graph.sole_user(real) ||
      graph.element(real) != kF32) {
    return std::nullopt;
  }
  ValueId sums = graph.input(real, 0);
  if (graph.element(sums) != ElementType::kI32 || !graph.sole_user(sums)) return std::nullopt;
  const Shape& shape = graph.shape(sums);
  FusableLayer layer;
  if (graph.op(sums).Is(kAdd)) {
    layer.bias = Param::Of(graph, graph.input(sums, 1));
    sums = graph.input(sums, 0);
    if (!layer.bias || !graph.sole_user(sums) || graph.shape(sums) != shape) return std::nullopt;
  }
  layer.node = graph.producer(sums);
  const auto* convolution = graph.Match<Convolution>(layer.node);
  const auto* matmul = graph.Match<MatMul>(layer.node);
  if (convolution != nullptr
          ? convolution->transposed
          : !matmul || matmul->transpose_a || matmul->transpose_b || layer.bias) {
    return std::nullopt;
  }
  layer.operands = OperandsOfLayer(graph, layer.node);
  const std::optional<Grid> grid = GridOf(graph, graph.producer(real));
  const LayerOperands& in = layer.operands;
  if (!grid || !grid->zero.Is(0) || grid->scale.Any([](double s) { return s == 0; }) ||
      in.bias != kNoValue || !IsByte(graph.element(in.a)) || !IsByte(graph.element(in.b)) ||
      graph.shape(in.a).rank() < 2 || graph.shape(in.b).rank() < 2) {
    return std::nullopt;
  }
  for (const auto& [zero, codes] : {std::pair(in.a_zero, in.a), std::pair(in.b_zero, in.b)}) {
    if (zero != kNoValue &&
        (graph.shape(zero) != Shape() || graph.element(zero) != graph.element(codes))) {
      return std::nullopt;
    }
  }
  const int axis = convolution != nullptr ? 1 : shape.rank() - 1;
  const auto per_channel = [&](const Param& param) {
    return param.size() == param.Extent(axis, shape.rank());
  };
  layer.scale = grid->scale;
  // Per-column scales of a batch of matrices take another shape.
  const bool batched = matmul != nullptr && graph.shape(in.b).rank() > 2;
  if (!shape[axis].known() || !per_channel(layer.scale) || !per_channel(layer.bias.value_or(0)) ||
      (batched && !layer.scale.is_scalar())) {
    return std::nullopt;
  }
  layer.channels = shape[axis].value();
  return layer;
}

ValueId AddList(Patch& patch, ElementType type, const Param& param, int64_t count) {
  const Param::Reals values = param.is_scalar()
                                  ? param.Expand({count})
                                  : Param::Reals(param.values().begin(), param.values().end());
  return patch.Constant(Tensor::FromReals(type, {count}, values));
}

absl::StatusOr<Outcome> FuseRequantize(const RuleContext& context, NodeId node) {
  const Graph& graph = context.graph;
  Quantize quantize = *graph.Match<Quantize>(node);
  if (!IsByte(quantize.type) || quantize.rounding != Quantize::Rounding::kHalfEven)
    return NoMatch{};
  const std::optional<FusableLayer> layer = MatchFusable(graph, graph.input(node, 0));
  const std::optional<Grid> grid = layer ? GridOf(graph, node) : std::nullopt;
  if (!layer || !grid || !grid->is_scalar() || grid->scale.scalar() <= 0) return NoMatch{};
  const LayerOperands& in = layer->operands;
  // The op gives the type that it takes, so signed codes are made unsigned and shifted back.
  const bool shifts = quantize.type == ElementType::kI8 && graph.element(in.a) == ElementType::kU8;
  const double zero = grid->zero.scalar() + (shifts ? 128 : 0);
  if (const Interval signed_codes = quantize.codes(); shifts) {
    quantize.type = ElementType::kU8;
    SetCodes(quantize, {signed_codes.low + 128, signed_codes.high + 128});
  }
  // An even zero point breaks ties the same way before and after rounding.
  if (quantize.type != graph.element(in.a) || RoundTo(quantize.type, zero) != zero ||
      (quantize.zero_first && std::fmod(zero, 2) != 0) ||
      (quantize.type == ElementType::kI8 && graph.element(in.b) == ElementType::kU8) ||
      CheckRepresentable({.scale = layer->scale / grid->scale}, kF32)) {
    return NoMatch{};
  }

  Patch patch(graph);
  const auto zero_of = [&](ValueId given, ValueId codes) {
    return given != kNoValue ? given : patch.Scalar(graph.element(codes), 0);
  };
  const auto [a_scale, b_scale] = SplitScale(layer->scale, ScaleOfCodes(graph, in.a));
  const auto* convolution = graph.Match<Convolution>(layer->node);
  Values inputs = {in.a,
                   patch.Scalar(kF32, a_scale),
                   zero_of(in.a_zero, in.a),
                   in.b,
                   b_scale.is_scalar() ? patch.Scalar(kF32, b_scale.scalar())
                                       : AddList(patch, kF32, b_scale, layer->channels),
                   zero_of(in.b_zero, in.b),
                   patch.Scalar(kF32, grid->scale.scalar()),
                   patch.Scalar(quantize.type, zero)};
  if (!b_scale.is_scalar()) {
    // The format asks for as many zero points as scales.
    const std::optional<Param> b_zero =
        in.b_zero == kNoValue ? Param(0) : Param::Of(graph, in.b_zero);
    if (!b_zero) return NoMatch{};
    inputs[requantized::kBZero] = AddList(patch, graph.element(in.b), *b_zero, layer->channels);
  }
  if (layer->bias)
    inputs.push_back(AddList(patch, ElementType::kI32, *layer->bias, layer->channels));
  ValueId codes = patch.AddInPlaceOf(
      layer->node,
      convolution != nullptr ? Op(RequantizedConvolution{convolution->window, convolution->groups})
                             : Op(RequantizedMatMul{}),
      inputs);
  if (const Interval range = quantize.codes(); range != RangeOf(quantize.type)) {
    codes = patch.Add(Clamp{}, {codes, patch.Scalar(quantize.type, range.low),
                                patch.Scalar(quantize.type, range.high)});
  }
  if (shifts) codes = patch.Add(ShiftCodes{.type = ElementType::kI8, .offset = -128}, {codes});
  patch.Replace(graph.output(node), codes);
  return patch;
}

// A FakeQuantize counts levels from its low limit, and a Quantize from 0. Ties break alike if the
// two are an even number of steps apart.
Outcome AsQuantize(const RuleContext& context, NodeId node) {
  const Graph& graph = context.graph;
  const FakeQuantize& op = *graph.Match<FakeQuantize>(node);
  const std::optional<Limits> in = InputLimits(graph, node);
  const std::optional<Limits> out = OutputLimits(graph, node);
  const ValueId x = graph.input(node, 0);
  if (!IsByte(op.type) || !in || !out || graph.element(x) != kF32 || graph.constant(x) != nullptr ||
      !absl::c_all_of(std::array{&in->low, &in->high, &out->low, &out->high},
                      std::mem_fn(&Param::is_scalar))) {
    return NoMatch{};
  }
  const auto steps = static_cast<double>(op.levels - 1);
  const double scale = (in->high.scalar() - in->low.scalar()) / steps;
  const Interval codes = {out->low.scalar(), out->high.scalar()};
  if (scale <= 0 || codes.high - codes.low != steps || CheckRepresentable({.scale = scale}, kF32))
    return NoMatch{};
  const double below = SnapToCodes(-in->low.scalar() / scale).scalar();
  if (std::fmod(below, 2) != 0 || !RangeOf(op.type).Contains(Hull(codes, codes.low + below)))
    return NoMatch{};
  Quantize quantize = {.type = op.type};
  SetCodes(quantize, codes);
  Patch patch(graph);
  patch.Replace(graph.output(node), patch.AddInPlaceOf(node, quantize,
                                                       {x, patch.Scalar(kF32, scale),
                                                        patch.Scalar(op.type, codes.low + below)}));
  return patch;
}

}  // namespace

void AddRequantizeRewrites(Rewrites& rewrites) {
  rewrites.push_back(
      {"expand-requantize", Exactness::kReal, Stage::kRecognize,
       "Splits QLinearConv and QLinearMatMul into a layer, a Dequantize and a Quantize.",
       At<RequantizedConvolution, RequantizedMatMul>(), DecomposeNode});
  rewrites.push_back({"fake-quantize-to-quantize", Exactness::kReal, Stage::kRecognize,
                      "Writes a FakeQuantize that gives codes as a Quantize, if ties break alike.",
                      At<FakeQuantize>(), AsQuantize, nullptr, /*optional=*/true});
  rewrites.push_back({"absorb-clamp", Exactness::kExact, Stage::kLower,
                      "Takes a Relu or Clamp into the limits of the Quantize after it.",
                      At<Quantize>(), AbsorbClamp, nullptr, /*optional=*/true});
  rewrites.push_back(
      {"fuse-requantize", Exactness::kReal, Stage::kAdapt,
       "Joins a layer, its Dequantize and a Quantize into QLinearConv or QLinearMatMul.",
       At<Quantize>(), FuseRequantize, nullptr, /*optional=*/true});
}

}  // namespace lowbit
