#include <cmath>
#include <random>

#include "lowbit/ir/builder.h"
#include "lowbit/ir/formats/text/text.h"
#include "lowbit/ir/ops/contraction.h"
#include "lowbit/ir/ops/elementwise.h"
#include "lowbit/passes/pipeline.h"
#include "lowbit/passes/quantization/layer.h"
#include "lowbit/passes/quantization/param.h"
#include "lowbit/tests/support/expect.h"

namespace lowbit {
namespace {

constexpr ElementType kF32 = ElementType::kF32;
constexpr int64_t kChannels = 8;

class Fp16Test : public testing::Test {
 protected:
  Tensor Noise(IntSpan extents, double size) {
    std::vector<double> values(ElementCount(extents));
    for (double& value : values) value = size * (static_cast<double>(random_()) * 0x1p-31 - 1);
    return Tensor::FromReals(kF32, extents, values);
  }

  // Three convolutions with biases, Relus and a shortcut.
  Graph Network(double weight_size) {
    Graph graph;
    GraphBuilder builder(graph);
    ValueId x = builder.Input("x", {kF32, {1, kChannels, 6, 6}});
    double bias_size = 1;
    for (int layer = 0; layer < 3; ++layer) {
      bias_size *= weight_size;
      const ValueId weights = builder.Constant(Noise({kChannels, kChannels, 3, 3}, weight_size));
      const ValueId bias = builder.Constant(Noise({kChannels}, bias_size));
      const Convolution same = {.window = {.auto_pad = Window::AutoPad::kSameUpper}};
      const ValueId sum = builder.Add(same, {x, weights, bias});
      x = builder.Add(kAdd, {builder.Add(kRelu, {sum}), sum});
    }
    builder.Output("y", x);
    EXPECT_OK(builder.status());
    return graph;
  }

  // The error of the fp16 target against f32, relative to the size of the result.
  double Error(const Graph& graph, const Tensor& input, PassOptions options) {
    Graph half = graph;
    options.target = BuiltinTarget("fp16").value();
    EXPECT_OK(pipeline_.Lower(half, options));
    for (const NodeId node : half.Order()) {
      if (!IsContraction(half.op(node))) continue;
      EXPECT_EQ(half.element(half.output(node)), ElementType::kF16);
    }
    const std::vector<double> wanted = pipeline_.evaluator().Run(graph, {input})->front().ToReals();
    const std::vector<double> found = pipeline_.evaluator().Run(half, {input})->front().ToReals();
    double error = 0;
    double size = 0;
    for (size_t i = 0; i < wanted.size(); ++i) {
      error = std::hypot(error, found[i] - wanted[i]);
      size = std::hypot(size, wanted[i]);
    }
    return error / size;
  }

  absl::Status LowerWith(PassOptions options) {
    Graph graph = Network(0.1);
    options.target = BuiltinTarget("fp16").value();
    return pipeline_.Lower(graph, options).status();
  }

  const PassOptions unscaled_ = {.skip = {"choose-network-scale", "scale-layer-weights"}};
  const Pipeline pipeline_;
  std::mt19937 random_{1};
};

TEST_F(Fp16Test, ScalingCutsTheErrorOfSmallWeightsTenfold) {
  for (const double weight_size : {1e-3, 1e-4, 1e-5}) {
    SCOPED_TRACE(weight_size);
    const Graph graph = Network(weight_size);
    const Tensor input = Noise({1, kChannels, 6, 6}, 1);
    const double scaled = Error(graph, input, {});
    const double plain = Error(graph, input, unscaled_);
    RecordProperty(absl::StrCat("errors at ", weight_size), absl::StrCat(plain, " ", scaled));
    EXPECT_LT(scaled * 10, plain);
  }
}

TEST_F(Fp16Test, TheLargestInputsDoNotOverflow) {
  const Graph graph = Network(1e-3);
  EXPECT_LT(Error(graph, Noise({1, kChannels, 6, 6}, 65000), {}), 0.01);
  EXPECT_LT(Error(graph, Noise({1, kChannels, 6, 6}, 2), {.input_ranges = {{"x", {-2, 2}}}}), 0.01);
}

TEST_F(Fp16Test, OrdinaryWeightsLoseNothing) {
  const Graph graph = Network(0.1);
  const Tensor input = Noise({1, kChannels, 6, 6}, 1);
  EXPECT_LE(Error(graph, input, {}), Error(graph, input, unscaled_));
}

TEST_F(Fp16Test, ASecondLoweringChangesNothing) {
  Graph graph = Network(1e-4);
  const PassOptions options = {.target = BuiltinTarget("fp16").value()};
  ASSERT_OK(pipeline_.Lower(graph, options));
  const std::string once = PrintGraph(graph);
  ASSERT_OK(pipeline_.Lower(graph, options));
  EXPECT_EQ(PrintGraph(graph), once);
}

TEST_F(Fp16Test, RefusesBadFactorsAndRanges) {
  EXPECT_OK(LowerWith({.scale_factors = {{"x", 4}, {"y", 8}}}));
  EXPECT_ERROR(LowerWith({.scale_factors = {{"z", 4}}}), "no input or intermediate is named \"z\"");
  EXPECT_ERROR(LowerWith({.scale_factors = {{"x", 4}, {"x", 2}}}), "\"x\" is given twice");
  EXPECT_ERROR(LowerWith({.scale_factors = {{"x", 3}}}), "expected a power of two");
  EXPECT_ERROR(LowerWith({.scale_factors = {{"x", -4}}}), "expected a power of two");
  EXPECT_ERROR(LowerWith({.input_ranges = {{"y", {0, 1}}}}), "no input");
  EXPECT_ERROR(LowerWith({.input_ranges = {{"x", {1, 0}}}}), "runs from 1 down to 0");
}

}  // namespace
}  // namespace lowbit
