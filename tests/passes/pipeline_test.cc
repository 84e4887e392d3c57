#include "lowbit/passes/pipeline.h"

#include <gmock/gmock.h>

#include "lowbit/ir/formats/text/text.h"
#include "lowbit/ir/ops/contraction.h"
#include "lowbit/ir/ops/elementwise.h"
#include "lowbit/ir/ops/quantization.h"
#include "lowbit/ir/ops/reshaping.h"
#include "lowbit/passes/quantization/layer.h"
#include "lowbit/passes/quantization/param.h"
#include "lowbit/tests/support/expect.h"

namespace lowbit {
namespace {

using testing::HasSubstr;

constexpr char kLayerAfterPool[] = R"(graph(%q: u8[1,2,4]) {
  %x = dequantize(%q, f32[1,2,1]{0.5, -1})
  %p = max_pool(%x) {kernel=[2]}
  %w = dequantize(i8[2,1,1]{1, 2}, f32{2})
  %y = convolution(%p, %w) {groups=2}
  return %y
})";

PassOptions Generic() { return {.target = BuiltinTarget("generic").value_or(Target())}; }

TEST(PipelineTest, TracesAFloatLayerToTheRefusalAboveIt) {
  ASSERT_OK_AND_ASSIGN(Graph graph, ParseGraph(kLayerAfterPool));
  ASSERT_OK_AND_ASSIGN(const Report report, Pipeline().Lower(graph, Generic()));
  ASSERT_EQ(report.layers.size(), 1U);
  EXPECT_EQ(report.layers[0].why.code, "input-not-quantized");
  EXPECT_THAT(report.layers[0].why.reason, HasSubstr("move-max-pool declined at p"));
  EXPECT_EQ(report.layers[0].why.hint,
            "put a quantizer before this layer; or at p, quantize with positive scales");
}

TEST(PipelineTest, ALayerOfMinifloatsIsLoweredButNotInteger) {
  ASSERT_OK_AND_ASSIGN(Graph graph, ParseGraph(R"(graph(%q: f8e4m3[1,2]) {
    %x = dequantize(%q, f32{0.5})
    %w = dequantize(f8e4m3[2,1]{1.5, -24}, f32{0.1})
    %y = matmul(%x, %w)
    return %y
  })"));
  PassOptions options = Generic();
  for (PortProfile& port : options.target.ops["matmul"]) port.minifloats = {ElementType::kF8E4M3};
  ASSERT_OK_AND_ASSIGN(const Report report, Pipeline().Lower(graph, options));
  EXPECT_FALSE(report.all_products_integer());
  EXPECT_THAT(report.layers.at(0).why.reason, HasSubstr("multiplies minifloat codes"));
}

TEST(PipelineTest, RecoversLargeWeightsOnlyIfEveryChannelLiesOnAGrid) {
  using enum ElementType;
  constexpr int64_t kRows = 701;
  constexpr int64_t kColumns = 203;
  for (const double flaw : {0.0, 0.3}) {
    std::vector<double> weights(kRows * kColumns);
    for (int64_t i = 0; i < std::ssize(weights); ++i) {
      const int64_t column = i % kColumns;
      const int64_t code = i / kColumns * 7 % 256 - column;
      weights[i] = (static_cast<double>(code) + (i + 1 == std::ssize(weights) ? flaw : 0)) *
                   static_cast<double>(300 + column) / 1024;
    }
    const Tensor real = Tensor::FromReals(kF32, {kRows, kColumns}, weights);
    Graph graph;
    GraphBuilder builder(graph);
    const ValueId x =
        builder.Add(Dequantize{}, {builder.Input("q", {kU8, {1, kRows}}), builder.Scalar(kF32, 2)});
    builder.Output("y", builder.Add(MatMul{}, {x, builder.Constant(real)}));
    const Pipeline pipeline;
    ASSERT_OK(pipeline.RunRewrites(graph, {"recover-weights"}, Generic()));
    const ValueId found = graph.input(graph.producer(graph.input(graph.results()[0], 0)), 1);
    ASSERT_EQ(graph.Match<Dequantize>(found) != nullptr, flaw == 0);
    builder.Output("weights", found);
    ASSERT_OK_AND_ASSIGN(const Tensors results,
                         pipeline.evaluator().Run(graph, {Tensor::FromReals(kU8, {1, kRows}, {})}));
    EXPECT_TRUE(results[1] == real);
  }
}

TEST(PipelineTest, RejectsNamesThatMatchNothing) {
  ASSERT_OK_AND_ASSIGN(Graph graph, ParseGraph(kLayerAfterPool));
  const Pipeline pipeline;
  PassOptions options = Generic();
  options.skip = {"move-maxpool"};
  EXPECT_ERROR(pipeline.Lower(graph, options), "no rewrite is named \"move-maxpool\"");
  options = Generic();
  options.target.ops["conv"] = {PortProfile()};
  EXPECT_ERROR(pipeline.Lower(graph, options), "no op is named \"conv\"");
  options = Generic();
  options.keep_float = {"head/*"};
  EXPECT_ERROR(pipeline.Lower(graph, options), "no layer to keep in float matches \"head/*\"");
}

TEST(PipelineTest, RunsALossyRewriteOnlyWhenAllowed) {
  for (const bool allowed : {false, true}) {
    ASSERT_OK_AND_ASSIGN(Graph graph, ParseGraph(R"(graph(%q: u8[2]) {
      %y = dequantize(%q, f32{2}, f32{7.25})
      return %y
    })"));
    PassOptions options = Generic();
    if (allowed) options.allow = {"round-zero-point"};
    ASSERT_OK_AND_ASSIGN(const Report report, Pipeline().Lower(graph, options));
    std::vector<double> bounds;
    for (const PassLog::Applied& applied : report.log.applied) {
      if (applied.exactness == Exactness::kLossy)
        bounds.push_back(applied.error_bound.value_or(-1));
    }
    EXPECT_EQ(bounds, allowed ? std::vector{0.5} : std::vector<double>());
  }
}

TEST(PipelineTest, FailsOnARuleThatNeverSettles) {
  Registry registry = Registry::Standard();
  registry.rewrites.push_back({.name = "again",
                               .anchors = At<Unary>(),
                               .rule = [](const RuleContext& context, NodeId node) {
                                 Patch patch(context.graph);
                                 patch.Replace(
                                     context.graph.output(node),
                                     patch.Add(context.graph.op(node), context.graph.inputs(node)));
                                 return Outcome(std::move(patch));
                               }});
  ASSERT_OK_AND_ASSIGN(Graph graph, ParseGraph("graph(%x: f32[2]) { %y = exp(%x) return %y }"));
  EXPECT_ERROR(Pipeline(registry).Lower(graph, Generic()),
               "again at y: the rewrites do not converge");
}

TEST(PipelineTest, MovesADequantizationDownADeepChainWithOnePatchANode) {
  constexpr int kDepth = 5000;
  Graph graph;
  GraphBuilder builder(graph);
  const ValueId codes = builder.Input("q", {ElementType::kU8, {2, 3}});
  ValueId value = builder.Add(Dequantize{}, {codes, builder.Scalar(ElementType::kF32, 0.5)});
  for (int step = 0; step < kDepth; ++step) value = builder.Add(Transpose{}, {value});
  builder.Output("y", value);
  ASSERT_OK(builder.status());
  ASSERT_OK_AND_ASSIGN(const PassLog log,
                       Pipeline().RunRewrites(graph, {"move-transpose"}, Generic()));
  EXPECT_EQ(std::ssize(log.applied), kDepth);
  EXPECT_NE(graph.Match<Dequantize>(graph.input(graph.results()[0], 0)), nullptr);
}

}  // namespace
}  // namespace lowbit
