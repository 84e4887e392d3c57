// A small quantized network with random weights, as a quantizer of ONNX models would write it.
#pragma once

#include <cmath>
#include <string>
#include <vector>

#include "lowbit/ir/builder.h"
#include "lowbit/ir/ops/contraction.h"
#include "lowbit/ir/ops/elementwise.h"
#include "lowbit/ir/ops/expansion.h"
#include "lowbit/ir/ops/quantization.h"
#include "lowbit/ir/ops/reduction.h"
#include "lowbit/ir/ops/reshaping.h"
#include "lowbit/passes/pipeline.h"
#include "lowbit/passes/quantization/layer.h"
#include "lowbit/passes/quantization/param.h"
#include "lowbit/tests/support/expect.h"
#include "lowbit/tools/testing/samples.h"

namespace lowbit {

inline Tensor RandomTensor(Random& random, ElementType type, IntSpan extents, Interval range) {
  std::vector<double> values(ElementCount(extents));
  for (double& value : values) value = random.Real(range.low, range.high);
  return Tensor::FromReals(type, extents, values);
}

// Each of its layers ends in a quantizer.
class Network {
 public:
  // With `intervals`, activations go through FakeQuantize and not Quantize and Dequantize.
  Network(uint64_t seed, bool intervals, ElementType real = ElementType::kF32)
      : random_(seed), intervals_(intervals), real_(real) {
    const Window same = {.pads_begin = {1, 1}, .pads_end = {1, 1}};
    ValueId x = Quantized("x", builder_.Input("x", {real, {2, 3, 8, 8}}));
    x = Quantized(
        "stem", builder_.Add(kRelu, {Layer("stem", Convolution{.window = same}, x, {8, 3, 3, 3})}));
    const ValueId skip = x;
    x = Quantized("depthwise",
                  Layer("depthwise", Convolution{.window = same, .groups = 8}, x, {8, 1, 3, 3}));
    x = builder_.Add(Pad{}, {x, builder_.List({0, 0, 1, 1, 0, 0, 1, 1})});
    x = Quantized("padded", builder_.Add(kRelu, {Layer("padded", Convolution{}, x, {8, 8, 3, 3})}));
    x = Quantized("sum", Named("sum", builder_.Add(kAdd, {x, skip})));
    x = builder_.Add(Pool{.kernel = {2, 2}, .window = {.strides = {2, 2}}}, {x});
    x = builder_.Add(Reshape{.shape = {2, 128}}, {x});
    builder_.Output("y",
                    Quantized("dense", Layer("dense", MatMul{.transpose_b = true}, x, {40, 128})));
    EXPECT_OK(builder_.status());
  }

  const Graph& graph() const { return graph_; }
  // What each quantizer of activations follows, in order.
  const std::vector<std::string>& layers() const { return layers_; }

 private:
  ValueId Named(const std::string& name, ValueId value) {
    if (value != kNoValue) graph_.SetName(graph_.producer(value), name);
    return value;
  }

  ValueId Quantized(const std::string& layer, ValueId x) {
    layers_.push_back(layer);
    scale_ = RoundTo(real_, random_.Real(0.015, 0.025));
    const auto zero = static_cast<double>(random_.Integer(90, 140));
    if (intervals_) {
      const ValueId low = builder_.Scalar(real_, -zero * scale_);
      const ValueId high = builder_.Scalar(real_, (255 - zero) * scale_);
      return builder_.Add(FakeQuantize{}, {x, low, high, low, high});
    }
    const ValueId scale = builder_.Scalar(real_, scale_);
    const ValueId offset = builder_.Scalar(ElementType::kI8, zero - 128);
    const ValueId codes = builder_.Add(Quantize{.type = ElementType::kI8}, {x, scale, offset});
    return builder_.Add(Dequantize{real_}, {codes, scale, offset});
  }

  ValueId Layer(const std::string& name, const Op& op, ValueId x, const Ints& extents) {
    const auto length = static_cast<double>(ElementCount(IntSpan(extents).subspan(1)));
    const double unit = 1 / (64 * std::sqrt(length));
    Ints rows(extents.size(), 1);
    rows[0] = extents[0];
    const Tensor scales = RandomTensor(random_, real_, rows, {unit / 2, unit});
    const Tensor codes = RandomTensor(random_, ElementType::kI8, extents, {-127, 127});
    Values inputs = {
        x, builder_.Add(Dequantize{real_}, {builder_.Constant(codes), builder_.Constant(scales)})};
    if (op.As<Convolution>()) {
      std::vector<double> steps = scales.ToReals();
      for (double& step : steps) step *= scale_;
      const Tensor bias = RandomTensor(random_, ElementType::kI32, {extents[0]}, {-2000, 2000});
      inputs.push_back(builder_.Add(
          Dequantize{real_}, {builder_.Constant(bias),
                              builder_.Constant(Tensor::FromReals(real_, {extents[0]}, steps))}));
    }
    return Named(name, builder_.Add(op, inputs));
  }

  Random random_;
  bool intervals_;
  ElementType real_;
  Graph graph_;
  GraphBuilder builder_{graph_};
  std::vector<std::string> layers_;
  double scale_ = 1;  // Of the last quantizer.
};

struct Lowered {
  Graph graph;
  Report report;
};

inline Lowered Lower(const Graph& graph, absl::string_view target,
                     std::vector<std::string> allow = {}) {
  Lowered lowered = {graph};
  const PassOptions options = {.target = BuiltinTarget(target).value(), .allow = std::move(allow)};
  lowered.report = Pipeline().Lower(lowered.graph, options).value();
  return lowered;
}

}  // namespace lowbit
