// What ONNX Runtime's optimizers make of normalizations, activations and float layers.
#include "lowbit/ir/ops/composite_call.h"
#include "lowbit/ir/ops/contraction.h"
#include "lowbit/ir/ops/expansion.h"
#include "lowbit/ir/ops/indexing.h"
#include "lowbit/ir/ops/inference.h"
#include "lowbit/ir/ops/normalization.h"
#include "lowbit/ir/ops/quantization.h"
#include "lowbit/ir/ops/reshaping.h"

namespace lowbit {
namespace {

constexpr float kFusedEpsilon = 1e-12F;

// (x, scale)
Values SimplifiedLayerNorm(CompositeCall& c) {
  c.Fixed("stash_type", 1);
  const RmsNorm norm = {c.Int("axis", -1), c.Real("epsilon", 1e-5F)};
  return {c.Add(norm, {c.Floats(0), c.Input(1)})};
}

// Outputs 1 and 2 of the next two ops are statistics for training, and output 3 is the sum.

// (x, skip, scale, [shift], [bias])
Values SkipLayerNorm(CompositeCall& c) {
  const ValueId sum = c.Plus(c.Plus(c.Floats(0), c.Input(1)), c.Maybe(4));
  const LayerNorm norm = {.epsilon = c.Real("epsilon", kFusedEpsilon)};
  return {c.Add(norm, {sum, c.Input(2), c.Maybe(3)}), kNoValue, kNoValue, sum};
}

// (x, skip, scale, [bias])
Values SkipSimplifiedLayerNorm(CompositeCall& c) {
  const ValueId sum = c.Plus(c.Plus(c.Floats(0), c.Input(1)), c.Maybe(3));
  const RmsNorm norm = {.epsilon = c.Real("epsilon", kFusedEpsilon)};
  return {c.Add(norm, {sum, c.Input(2)}), kNoValue, kNoValue, sum};
}

// (words, [segments], word table, position table, [segment table], scale, shift, [mask])
// -> (y, length of each sample, sum). `reals` makes floats of what operand `port` stores.
Values Embed(CompositeCall& c, ValueId positions,
             absl::FunctionRef<ValueId(int port, ValueId stored)> reals) {
  c.Rank(0, 2, 2);
  const auto look_up = [&](int table, ValueId indices) {
    return reals(table, c.Add(Gather{}, {c.Input(table), indices}));
  };
  const ValueId words = c.Input(0);
  if (positions == kNoValue) positions = c.Positions(c.Extent(words, 1));
  ValueId sum = c.Plus(look_up(2, words), look_up(3, positions));
  if (c.has(1)) sum = c.Plus(sum, look_up(4, c.Input(1)));
  const ValueId y = c.Add(LayerNorm{.epsilon = c.Real("epsilon", kFusedEpsilon)},
                          {sum, reals(5, c.Input(5)), reals(6, c.Input(6))});
  const ValueId mask = c.has(7) ? c.Input(7) : c.Times(words, 0);
  const ValueId counted = c.Add(Binary{Binary::Kind::kEqual}, {mask, c.Number(mask, 1)});
  const ValueId ones = c.builder().ConvertTo(counted, ElementType::kI32);
  return {y, c.Add(Reduce{.axes = Ints{1}}, {ones}), sum};
}

// Operand 8 may give the positions.
Values EmbedLayerNorm(CompositeCall& c) {
  c.Int("mask_index_type", 0);  // Only shape inference uses it.
  return Embed(c, c.Maybe(8), [](int /*port*/, ValueId stored) { return stored; });
}

// Operands 2 to 6 hold codes. Their scales are operands 8 to 12, and their zero points follow.
Values QuantizedEmbedLayerNorm(CompositeCall& c) {
  return Embed(c, kNoValue, [&](int port, ValueId codes) {
    return c.Add(Dequantize{},
                 {codes, c.Reshaped(c.Input(port + 6), {}), c.Reshaped(c.Input(port + 11), {})});
  });
}

// (x, [bias])
template <Activation::Kind kKind>
Values BiasedActivation(CompositeCall& c) {
  return {c.Add(Activation{kKind}, {c.Plus(c.Floats(0), c.Maybe(1))})};
}

Values QuickGelu(CompositeCall& c) {
  return {c.Add(Activation{Activation::Kind::kSwish, c.Real("alpha", 1.702F)}, {c.Floats(0)})};
}

// The attribute "activation", with its two parameters.
ValueId Activated(CompositeCall& c, ValueId x, double alpha, double beta) {
  using enum Activation::Kind;
  const std::string name = c.Text("activation", "");
  if (name == "Clip") return c.Add(Clamp{}, {x, c.Number(x, alpha), c.Number(x, beta)});
  const std::pair<absl::string_view, Op> ops[] = {
      {"Relu", kRelu},
      {"Tanh", Unary{Unary::Kind::kTanh}},
      {"Sigmoid", Unary{Unary::Kind::kSigmoid}},
      {"LeakyRelu", Activation{kLeakyRelu, alpha}},
      {"Elu", Activation{kElu, alpha}},
      {"HardSigmoid", Activation{kHardSigmoid, alpha, beta}},
      {"HardSwish", Activation{kHardSwish}},
      {"Softplus", Activation{kSoftplus}}};
  for (const auto& [type, op] : ops) {
    if (name == type) return c.Add(op, {x});
  }
  c.Require(name.empty(), "its activation '", name, "' is not supported");
  return x;
}

// (x, weights, [bias], [addend])
Values FusedConvolution(CompositeCall& c) {
  Convolution op = {.window = {.strides = c.List("strides"), .dilations = c.List("dilations")},
                    .groups = c.Count("group", 1)};
  c.List("kernel_shape");  // The weights say it too.
  const Ints pads = c.List("pads");
  const std::string mode = c.Text("auto_pad", "NOTSET");
  if (mode == "NOTSET" || mode.empty()) {
    op.window.pads_begin.assign(pads.begin(), pads.begin() + pads.size() / 2);
    op.window.pads_end.assign(pads.begin() + pads.size() / 2, pads.end());
  } else if (mode != "VALID") {
    c.Require(mode == "SAME_UPPER" || mode == "SAME_LOWER", "its auto_pad is '", mode, "'");
    op.window.auto_pad =
        mode == "SAME_UPPER" ? Window::AutoPad::kSameUpper : Window::AutoPad::kSameLower;
  }
  std::vector<double> parameters = c.Reals("activation_params");
  const std::string activation = c.Text("activation", "");
  const size_t needed = activation == "LeakyRelu" || activation == "Elu"      ? 1
                        : activation == "Clip" || activation == "HardSigmoid" ? 2
                                                                              : 0;
  c.Require(parameters.size() >= needed, "its ", activation, " needs ", needed, " parameters");
  parameters.resize(2);
  const ValueId y = c.Plus(c.Add(op, {c.Floats(0), c.Input(1), c.Maybe(2)}), c.Maybe(3));
  return {Activated(c, y, parameters[0], parameters[1])};
}

// (a, b, [c])
Values FusedGemm(CompositeCall& c) {
  const Gemm op = {c.Int("transA", 0) != 0, c.Int("transB", 0) != 0, c.Real("alpha", 1),
                   c.Real("beta", 1)};
  const ValueId y = c.Add(op, {c.Floats(0), c.Input(1), c.Maybe(2)});
  return {Activated(c, y, c.Real("activation_alpha", 0), c.Real("activation_beta", 0))};
}

// (a, b). An operand may have its rows on the first axis, before those of the batch.
Values FusedMatMul(CompositeCall& c) {
  const auto operand = [&](int port, const char* rows_first) {
    if (c.Int(rows_first, 0) == 0) return c.Floats(port);
    const int rank = c.Rank(port, 3, kMaxRank);
    Ints order = AxisRange(1, rank - 1);
    order.insert(order.end(), {0, rank - 1});
    return c.Add(Transpose{order}, {c.Floats(port)});
  };
  const Values factors = {operand(0, "transBatchA"), operand(1, "transBatchB")};
  const MatMul op = {c.Int("transA", 0) != 0 && c.builder().shape(factors[0]).rank() != 1,
                     c.Int("transB", 0) != 0 && c.builder().shape(factors[1]).rank() != 1};
  return {c.Times(c.Add(op, factors), c.Real("alpha", 1))};
}

}  // namespace

CompositeDefinitions FusedComposites() {
  return {{"", "SimplifiedLayerNormalization", SimplifiedLayerNorm},
          {kMicrosoftDomain, "BiasGelu", BiasedActivation<Activation::Kind::kGelu>},
          {kMicrosoftDomain, "EmbedLayerNormalization", EmbedLayerNorm},
          {kMicrosoftDomain, "FastGelu", BiasedActivation<Activation::Kind::kGeluTanh>},
          {kMicrosoftDomain, "FusedConv", FusedConvolution},
          {kMicrosoftDomain, "FusedGemm", FusedGemm},
          {kMicrosoftDomain, "FusedMatMul", FusedMatMul},
          {kMicrosoftDomain, "Gelu", BiasedActivation<Activation::Kind::kGelu>},
          {kMicrosoftDomain, "QEmbedLayerNormalization", QuantizedEmbedLayerNorm},
          {kMicrosoftDomain, "QuickGelu", QuickGelu},
          {kMicrosoftDomain, "SkipLayerNormalization", SkipLayerNorm},
          {kMicrosoftDomain, "SkipSimplifiedLayerNormalization", SkipSimplifiedLayerNorm}};
}

}  // namespace lowbit
