// Steps of random graphs that compute.
#include "lowbit/ir/ops/composite.h"
#include "lowbit/ir/ops/contraction.h"
#include "lowbit/ir/ops/control_flow.h"
#include "lowbit/ir/ops/elementwise.h"
#include "lowbit/ir/ops/normalization.h"
#include "lowbit/ir/ops/quantization.h"
#include "lowbit/ir/ops/recurrent.h"
#include "lowbit/ir/ops/reduction.h"
#include "lowbit/ir/ops/slicing.h"
#include "lowbit/passes/analysis/verify.h"
#include "lowbit/tests/support/random_graph.h"

namespace lowbit {
namespace {

using enum ElementType;

ValueId Bounded(Draft& d, ValueId x) {
  if (d.random.Chance(0.5)) return d.Add(kRelu, {x});
  const auto bound = [&](double value) {
    return d.random.Chance(0.15) ? kNoValue : d.builder.Scalar(d.real, value);
  };
  return d.Add(Clamp{}, {x, bound(d.random.OneOf({0.0, 0.0, -1.0, -0.3, -99.0})),
                         bound(d.random.OneOf({6.0, 1.0, 0.7, 99.0}))});
}

ValueId Activated(Draft& d, ValueId x) {
  if (d.random.Chance(0.3)) return d.Add(Activation{.alpha = 0.1}, {x});
  if (d.random.Chance(0.2)) return d.Add(Unary{Unary::Kind::kTanh}, {x});
  if (d.random.Chance(0.2)) return d.Add(Softmax{}, {x});
  return d.Add(kPRelu, {x, d.RealConstant(d.ParameterExtents(d.builder.shape(x), 1), -0.5, 1.5)});
}

Window AnyWindow(Draft& d, int spatial) {
  Window window;
  if (d.random.Chance(0.4)) window.strides = d.Integers(spatial, 1, 2);
  if (d.random.Chance(0.15)) window.dilations = d.Integers(spatial, 1, 2);
  if (d.random.Chance(0.4)) {
    window.pads_begin = d.Integers(spatial, 0, 1);
    window.pads_end = d.Integers(spatial, 0, 1);
  } else if (d.random.Chance(0.2)) {
    window.auto_pad = d.random.OneOf({Window::AutoPad::kSameUpper, Window::AutoPad::kSameLower});
  }
  return window;
}

ValueId Pooled(Draft& d, ValueId x) {
  const int spatial = d.Rank(x) - 2;
  Pool op = {.kind = d.random.OneOf({Pool::Kind::kMax, Pool::Kind::kAverage}),
             .kernel = d.Integers(spatial, 2, 3),
             .window = AnyWindow(d, spatial),
             .ceil_mode = d.random.Chance(0.3)};
  op.window.dilations.clear();  // Dilated windows may miss the data altogether.
  op.count_padding = op.kind == Pool::Kind::kAverage && d.random.Chance(0.5);
  return d.Add(op, {x});
}

ValueId Reduced(Draft& d, ValueId x) {
  const auto kind = static_cast<Reduce::Kind>(d.random.Integer(0, 3));
  return d.Add(Reduce{kind, d.AnyAxes(x), d.random.Chance(0.5)}, {x});
}

ValueId Normalized(Draft& d, ValueId x) {
  const double epsilon = d.random.OneOf({1e-3, 0.1});
  if (d.random.Chance(0.3)) {
    const auto list = [&](double low) { return d.RealConstant({d.Extent(x, 1)}, low, 2); };
    return d.Add(BatchNorm{epsilon}, {x, list(-1), list(-1), list(-1), list(0.5)});
  }
  if (d.random.Chance(0.5))
    return d.Add(NormalizeL2{d.AnyAxes(x), epsilon, d.random.Chance(0.5)}, {x});
  return d.Add(Mvn{d.AnyAxes(x), d.random.Chance(0.7), epsilon, d.random.Chance(0.5)}, {x});
}

ValueId Combined(Draft& d, ValueId a, ValueId b) {
  if (d.random.Chance(0.3)) std::swap(a, b);
  return d.Add(d.random.OneOf({kAdd, kAdd, kSubtract, kMultiply}), {a, b});
}

ValueId WithConstant(Draft& d, ValueId x) {
  Ints extents = d.ParameterExtents(d.builder.shape(x), 1);
  if (!extents.empty() && extents.back() == 1 && d.random.Chance(0.15)) extents.back() = 2;
  if (d.random.Chance(0.1)) return d.Add(kDivide, {x, d.RealConstant(extents, 0.5, 2)});
  if (d.random.Chance(0.1)) {
    return d.Add(ScaleShift{}, {x, d.RealConstant(extents, -1, 2), d.RealConstant(extents, -1, 1)});
  }
  return Combined(d, x,
                  d.random.Chance(0.25) ? d.Weights(extents, 1) : d.RealConstant(extents, -1, 2));
}

ValueId WithBranch(Draft& d, ValueId x) {
  if (d.random.Chance(0.1)) return Combined(d, x, x);
  if (d.random.Chance(0.25)) return Combined(d, x, d.Quantized(Bounded(d, x)));
  Shape shape = d.builder.shape(x);
  if (shape.rank() > 0 && d.random.Chance(0.3)) shape[d.AnyAxis(x)] = 1;
  return Combined(d, x, d.QuantizedInput(shape));
}

// Quantizers whose grid the data is already on, and codes that a user has shifted.
ValueId OnWholeNumbers(Draft& d, ValueId x) {
  const auto number = [&](double value) { return d.builder.Scalar(d.real, value); };
  ValueId codes = d.Add(FakeQuantize{256, kU8}, {x, number(-2), number(3), number(0), number(255)});
  if (d.random.Chance(0.3)) codes = d.Add(ShiftCodes{kI8, -128}, {codes});
  ValueId whole = d.builder.ConvertTo(codes, d.real);
  if (d.random.Chance(0.5)) {
    const double top = d.random.OneOf({255, 254});
    whole = d.Add(FakeQuantize{256}, {whole, number(0), number(top), number(0), number(top)});
  }
  return d.Add(kMultiply, {whole, number(0.02)});
}

ValueId Thresholded(Draft& d, ValueId x) {
  using enum Binary::Kind;
  const Binary test = {d.random.OneOf({kLess, kLessEqual, kGreater, kGreaterEqual})};
  const ValueId limit = d.RealConstant(d.ParameterExtents(d.builder.shape(x), 1), -1, 1);
  return d.builder.ConvertTo(d.Add(test, {x, limit}), d.real);
}

ValueId Converted(Draft& d, ValueId x) {
  return d.builder.ConvertTo(d.builder.ConvertTo(x, d.real == kF32 ? kF64 : kF32), d.real);
}

ValueId Bias(Draft& d, const Ints& extents) {
  if (d.random.Chance(0.6)) return d.RealConstant(extents, -1, 1);
  const Tensor codes =
      Tensor::FromIntegers(kI32, extents, d.Integers(ElementCount(extents), -64, 64));
  return d.Add(Dequantize{d.real}, {d.builder.Constant(codes), d.builder.Scalar(d.real, 0x1p-6)});
}

// A run of convolutions as quantization tools write it, with a u8 grid for each whole tensor.
ValueId Calibrated(Draft& d, ValueId x) {
  const auto quantized = [&](ValueId real) {
    const ValueId scale = d.RealConstant({}, 0.02, 0.05);
    const ValueId zero = d.Codes(kU8, {});
    const Values operands = d.random.Chance(0.1) ? Values{d.Add(kDivide, {real, scale}),
                                                          d.builder.Scalar(d.real, 1), zero}
                                                 : Values{real, scale, zero};
    return d.Add(Dequantize{d.real}, {d.Add(Quantize{}, operands), scale, zero});
  };
  const int spatial = d.Rank(x) - 2;
  for (int64_t layers = d.random.Integer(1, 2); layers > 0; --layers) {
    const int64_t groups = d.random.OneOf({int64_t{1}, std::max<int64_t>(d.Extent(x, 1), 1)});
    Ints extents = d.Integers(spatial, 1, 2);
    extents.insert(extents.begin(), {groups * d.random.Integer(1, 2), d.Extent(x, 1) / groups});
    const ValueId weights =
        d.Add(Dequantize{d.real}, {d.Codes(kI8, extents), d.RealConstant({}, 0.004, 0.01)});
    const bool transposed = extents[0] == groups && groups > 1 && d.random.Chance(0.5);
    const Window window = {.pads_end = Ints(std::max(spatial, 0), transposed ? 0 : 1)};
    x = d.Add(Convolution{transposed, window, groups},
              {quantized(x), weights, Bias(d, {extents[0]})});
    if (d.random.Chance(0.25)) {
      x = d.Add(Pool{Pool::Kind::kAverage, d.Integers(spatial, 1, 2)}, {quantized(x)});
    } else if (d.random.Chance(0.4)) {
      x = d.Add(Activation{.alpha = 0.1}, {x});
    } else {
      x = d.random.OneOf<Step>({Bounded, Normalized})(d, d.random.Chance(0.5) ? quantized(x) : x);
    }
  }
  return quantized(x);
}

ValueId Multiplied(Draft& d, ValueId x) {
  const MatMul op = {d.Rank(x) > 1 && d.random.Chance(0.15), d.random.Chance(0.3)};
  const int64_t terms = d.Extent(x, d.Rank(x) - (op.transpose_a ? 2 : 1));
  const int64_t columns = d.random.Chance(0.3) ? terms : d.random.Integer(1, 3);
  Ints extents = op.transpose_b ? Ints{columns, terms} : Ints{terms, columns};
  if (d.random.Chance(0.06)) return d.Add(MatMul{op.transpose_a}, {x, d.Weights({terms}, 0)});
  if (d.random.Chance(0.06)) return d.Add(MatMul{.transpose_b = true}, {x, x});
  if (d.Rank(x) == 2 && d.random.Chance(0.4)) {
    const Gemm gemm = {op.transpose_a, op.transpose_b, d.random.OneOf({1.0, 1.0, -0.5}),
                       d.random.OneOf({1.0, 1.0, 2.0})};
    return d.Add(gemm, {x, d.Weights(extents, op.transpose_b ? 0 : 1), Bias(d, {columns})});
  }
  if (d.random.Chance(0.15)) extents.insert(extents.begin(), d.Extent(x, d.Rank(x) - 3));
  const int output_axis = static_cast<int>(extents.size()) - (op.transpose_b ? 2 : 1);
  const ValueId y = d.Add(op, {x, d.random.Chance(0.25) ? d.QuantizedInput(Shape(extents))
                                                        : d.Weights(extents, output_axis)});
  return d.random.Chance(0.4) ? d.Add(kAdd, {y, Bias(d, {columns})}) : y;
}

ValueId WeightsFirst(Draft& d, ValueId x) {
  return d.Add(MatMul{}, {d.Weights({2, d.Extent(x, std::max(d.Rank(x) - 2, 0))}, 0), x});
}

ValueId Convolved(Draft& d, ValueId x) {
  const int spatial = d.Rank(x) - 2;
  const int64_t channels = d.Extent(x, 1);
  if (spatial < 1 || spatial > 3 || channels == 0) return kNoValue;
  Convolution op = {.transposed = d.random.Chance(0.25),
                    .window = AnyWindow(d, spatial),
                    .groups = d.random.OneOf<int64_t>({1, 1, 1, 2, channels})};
  if (op.transposed && !op.window.strides.empty() && d.random.Chance(0.3)) {
    for (const int64_t stride : op.window.strides) op.output_padding.push_back(stride - 1);
  }
  const int64_t per_group = d.random.Integer(1, 2);
  Ints extents = {per_group * op.groups, channels / op.groups};
  if (op.transposed) extents = {channels, per_group};
  for (const int64_t extent : d.Integers(spatial, 1, 4 - spatial / 2 - spatial / 3)) {
    extents.push_back(std::min<int64_t>(extent, 3));
  }
  const ValueId weights = d.random.Chance(0.05) ? d.QuantizedInput(Shape(extents))
                                                : d.Weights(extents, op.transposed ? 1 : 0);
  return d.Add(op,
               {x, weights, d.random.Chance(0.5) ? Bias(d, {per_group * op.groups}) : kNoValue});
}

ValueId OverAConcat(Draft& d, ValueId x) {
  const int64_t axis = d.Rank(x) > 2 ? 1 : -1;
  x = d.Add(Concat{axis}, {d.Quantized(x), d.QuantizedInput(d.builder.shape(x))});
  return axis == 1 ? Convolved(d, x) : Multiplied(d, x);
}

ValueId OverAnAverage(Draft& d, ValueId x) {
  return Multiplied(d, d.Add(Reduce{Reduce::Kind::kMean, d.AnyAxes(x), true}, {d.Quantized(x)}));
}

ValueId Requantized(Draft& d, ValueId x) {
  const auto scale = [&](double size) {
    return d.builder.Scalar(kF32, size * d.random.Real(1, 2));
  };
  Values in = {kNoValue,    scale(0.02),     d.Codes(kU8, {}),
               kNoValue,    scale(0.005),    d.builder.Scalar(kI8, 0),
               scale(0.05), d.Codes(kU8, {})};
  in[0] = d.Add(Quantize{}, {x, in[1], in[2]});
  const bool convolves = d.Rank(x) == 3;
  in[3] =
      d.Codes(kI8, convolves ? Ints{2, d.Extent(x, 1), 2} : Ints{d.Extent(x, d.Rank(x) - 1), 2});
  const ValueId codes = convolves ? d.Add(RequantizedConvolution{AnyWindow(d, 1)}, in)
                                  : d.Add(RequantizedMatMul{}, in);
  return d.Add(Dequantize{d.real}, {codes, in[6], in[7]});
}

ValueId Recurred(Draft& d, ValueId x) {
  const Recurrent op = {d.random.OneOf({Recurrent::Cell::kLstm, Recurrent::Cell::kGru}), 1};
  const int64_t gates = op.cell == Recurrent::Cell::kLstm ? 4 : 3;
  const auto weights = [&](int64_t inputs) {
    return d.Add(Dequantize{d.real},
                 {d.Codes(kU8, {1, gates, inputs}), d.builder.Scalar(d.real, 0.005),
                  d.builder.Scalar(kU8, d.random.OneOf({128, 128, 100}))});
  };
  return d.Add(op, {x, weights(d.Extent(x, 2)), weights(1)});
}

// A body that multiplies the two values which it captures from `first_port` on.
Body ProductBody(const Draft& d, ValueSpan captured, int64_t first_port, bool loops) {
  auto graph = std::make_shared<Graph>();
  GraphBuilder body(*graph);
  if (loops) {
    body.Input("trip", {kI64, {}});
    body.Output("again", body.Input("condition", {kBool, {}}));
  }
  const ValueId x = body.Input("a", d.builder.type(captured[0]));
  body.Output("product", body.Add(MatMul{}, {x, body.Input("b", d.builder.type(captured[1]))}));
  return {graph, {first_port, first_port + 1}};
}

ValueId InABody(Draft& d, ValueId x) {
  const auto weights = [&] { return d.Weights({d.Extent(x, d.Rank(x) - 1), 2}, 1); };
  const Values first = {x, weights()};
  if (d.random.Chance(0.4)) {
    const ValueId trips = d.builder.Scalar(kI64, 2);
    return d.Add(Loop{ProductBody(d, first, 2, true)}, {trips, kNoValue, x, first[1]});
  }
  const Values second = {x, weights()};
  return d.Add(If{ProductBody(d, first, 1, false), ProductBody(d, second, 3, false)},
               {d.Input(kBool, {}), x, first[1], x, second[1]});
}

ValueId InAComposite(Draft& d, ValueId x) {
  if (d.Rank(x) < 2) return kNoValue;
  const Composite op = {std::string(kMicrosoftDomain), "FusedMatMul", 1, {{"alpha", 0.5}}};
  return d.Add(op, {x, d.Weights({d.Extent(x, d.Rank(x) - 1), d.random.Integer(1, 4)}, 1)});
}

// Weights in blocks as long as those of a language model.
ValueId ThroughLongBlocks(Draft& d, ValueId x) {
  constexpr int64_t kBlock = 16;
  if (d.Rank(x) < 2) return kNoValue;
  x = d.Add(MatMul{}, {x, d.RealConstant({d.Extent(x, d.Rank(x) - 1), 3 * kBlock}, -0.3, 0.3)});
  const MatMul op = {.transpose_b = d.random.Chance(0.5)};
  const auto extents = [&](int64_t summed) {
    return op.transpose_b ? Ints{2, summed} : Ints{summed, 2};
  };
  const ElementType type = d.random.OneOf({kU4, kI4, kU8, kI2});
  const ValueId zero = d.random.Chance(0.5) ? d.Codes(type, extents(3)) : kNoValue;
  return d.Add(op, {x, d.Add(Dequantize{d.real, {op.transpose_b ? 1 : 0, kBlock}},
                             {d.Codes(type, extents(3 * kBlock)),
                              d.RealConstant(extents(3), 0.001, 0.004), zero})});
}

}  // namespace

absl::Span<const Step> ArithmeticSteps() {
  static constexpr Step kSteps[] = {
      Bounded,    Bounded,      Bounded,      Activated,  Pooled,         Pooled,
      Pooled,     Reduced,      Reduced,      Normalized, WithBranch,     WithBranch,
      WithBranch, WithConstant, WithConstant, Converted,  OnWholeNumbers, Thresholded};
  return kSteps;
}

absl::Span<const Step> LayerSteps() {
  static constexpr Step kSteps[] = {
      Calibrated,   Calibrated, Multiplied,    Multiplied,   Multiplied,        Multiplied,
      WeightsFirst, Convolved,  Convolved,     Convolved,    Convolved,         Convolved,
      Convolved,    Convolved,  Convolved,     OverAConcat,  OverAConcat,       Requantized,
      Recurred,     InABody,    OverAnAverage, InAComposite, ThroughLongBlocks, ThroughLongBlocks};
  return kSteps;
}

}  // namespace lowbit
