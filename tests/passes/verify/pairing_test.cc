// Graphs whose quantizers are easily paired with the wrong ones.
#include "lowbit/passes/quantization/layer.h"
#include "lowbit/passes/quantization/param.h"
#include "lowbit/tests/passes/verify/texts.h"
#include "lowbit/tests/support/network.h"

namespace lowbit {
namespace {

using testing::ElementsAre;
using enum Verification::Verdict;

TEST(Verify, DoesNotPairARequantizationWithItsOwnInput) {
  // The second graph requantizes before it pools, by less than the step that it is allowed.
  const Verification result = VerifyTexts(R"(graph(%x: f32[1,2,64]) {
    %a = quantize(%x, f32{0.5})
    %b = dequantize(%a, f32{0.5})
    %m = max_pool(%b) {kernel=[2], strides=[2]}
    %c = quantize(%m, f32{0.502})
    %y = dequantize(%c, f32{0.502})
    return %y })",
                                          R"(graph(%x: f32[1,2,64]) {
    %k = quantize(%x, f32{0.5})
    %l = dequantize(%k, f32{0.5})
    %n = quantize(%l, f32{0.502})
    %p = max_pool(%n) {kernel=[2], strides=[2]}
    %y = dequantize(%p, f32{0.502})
    return %y })",
                                          {.allowed_steps = 1});
  EXPECT_EQ(result.verdict(), kPassed) << ToString(result);
  EXPECT_THAT(result.unpaired, ElementsAre());
}

TEST(Verify, FollowsTheCodesOfAFakeQuantizeAcrossPadding) {
  const Verification result = VerifyTexts(R"(graph(%x: f32[64]) {
    %p = pad(%x, i64[2]{1, -1}, f32{2})
    %q = quantize(%p, f32{0.5})
    %y = dequantize(%q, f32{0.5})
    return %y })",
                                          R"(graph(%x: f32[64]) {
    %f = fake_quantize(%x, f32{0}, f32{127.5}, f32{0}, f32{255})
    %c = convert(%f) {type=u8}
    %k = pad(%c, i64[2]{1, -1}, u8{4})
    %y = dequantize(%k, f32{0.5})
    return %y })");
  EXPECT_EQ(result.verdict(), kPassed) << ToString(result);
  EXPECT_THAT(result.unpaired, ElementsAre());
}

TEST(Verify, DoesNotPreferAClampedCopyThatHidesATie) {
  constexpr absl::string_view kCopied = R"(graph(%x: f32[N]) {
    %a = quantize(%x, f32{0.5})
    %b = dequantize(%a, f32{0.5})
    %c = quantize(%b, f32{0.5})
    %d = clamp(%c, u8{0}, u8{3})
    %e = dequantize(%d, f32{0.5})
    %j = concat(%b, %e) {axis=0}
    %y = quantize(%j, f32{0.49})
    return %y })";
  const std::string other = With(With(kCopied, "%a = quantize(%x, f32{0.5})",
                                      "%k = quantize(%x, f32{0.5}) {rounding=half_away}"),
                                 "(%a,", "(%k,");
  std::vector<double> values = {20.25};
  for (int i = 0; i < 63; ++i) values.push_back(i * 0.5);
  const Verification result = VerifyTexts(kCopied, other, OnInput(values));
  EXPECT_EQ(result.verdict(), kPassed) << ToString(result);
  EXPECT_EQ(result.total().ties, 1);
}

TEST(Verify, KnowsThatATableHasAbsorbedARelu) {
  const Verification result = VerifyTexts(R"(graph(%x: f32[64]) {
    %a = quantize(%x, f32{0.5}, u8{2})
    %k = clamp(%a, u8{0}, u8{7})
    %b = dequantize(%k, f32{0.5}, u8{2})
    %c = quantize(%b, f32{0.25}, u8{1})
    %d = dequantize(%c, f32{0.25}, u8{1})
    %y = relu(%d)
    return %y })",
                                          R"(graph(%x: f32[64]) {
    %a = quantize(%x, f32{0.5}, u8{2})
    %k = clamp(%a, u8{0}, u8{7})
    %i = convert(%k) {type=i32}
    %c = gather(u8[8]{1, 1, 1, 3, 5, 7, 9, 11}, %i)
    %y = dequantize(%c, f32{0.25}, u8{1})
    return %y })",
                                          {.allowed_steps = 1});
  EXPECT_EQ(result.verdict(), kPassed) << ToString(result);
  EXPECT_EQ(result.total().allowed, 0);
}

TEST(Verify, DoesNotFailAQuantizerThatOnlyResemblesAnother) {
  // %c changes nothing and is dropped, and %n, which is close to it, is %e moved above the Concat.
  const Verification result = VerifyTexts(R"(graph(%x: f32[64]) {
    %a = quantize(%x, f32{0.5})
    %b = dequantize(%a, f32{0.5})
    %c = quantize(%b, f32{0.5})
    %d = dequantize(%c, f32{0.5})
    %j = concat(%d, %d)
    %e = quantize(%j, f32{0.52})
    return %e })",
                                          R"(graph(%x: f32[64]) {
    %k = quantize(%x, f32{0.5})
    %l = dequantize(%k, f32{0.5})
    %n = quantize(%l, f32{0.52})
    %e = concat(%n, %n)
    return %e })");
  EXPECT_EQ(result.verdict(), kPassed) << ToString(result);
}

TEST(Verify, FindsAGrossFaultEarlyInADeepNetworkWithoutNames) {
  const auto build = [](uint64_t spoil) {
    Graph graph;
    GraphBuilder builder(graph);
    ValueId x = builder.Input("x", {ElementType::kF32, {4, 64}});
    const ValueId limits[] = {builder.Scalar(ElementType::kF32, -2),
                              builder.Scalar(ElementType::kF32, 2)};
    for (int layer = 0; layer < 10; ++layer) {
      x = builder.Add(FakeQuantize{}, {x, limits[0], limits[1], limits[0], limits[1]});
      Random random(layer + (layer == 1 ? spoil : 0));
      const Tensor weights = RandomTensor(random, ElementType::kF32, {64, 64}, {-0.22, 0.22});
      x = builder.Add(MatMul{}, {x, builder.Constant(weights)});
      graph.SetName(graph.producer(x), absl::StrCat("dense", layer));
    }
    builder.Output("y", x);
    return graph;
  };
  for (const int steps : {0, 1}) {
    ASSERT_OK_AND_ASSIGN(const Verification result,
                         Verify(build(0), build(99), Evaluator(), {.allowed_steps = steps}));
    ASSERT_EQ(result.verdict(), kFailed) << ToString(result);
    EXPECT_EQ(result.divergence->layer, "dense1");
  }
}

// The table's codes reach neither end of the four bits that it stores unsigned.
TEST(Verify, PairsATableOfSignedCodesThatStartAtZero) {
  ASSERT_OK_AND_ASSIGN(const Graph original, ParseGraph(R"(graph(%x: f32[400]) {
  %a = quantize(%x, f32{0.02433684}, u8{113})
  %b = dequantize(%a, f32{0.02433684}, u8{113})
  %c = sigmoid(%b)
  %d = quantize(%c, f32{0.06883788}, i4{-8}) {type=i4}
  %e = dequantize(%d, f32{0.06883788}, i4{-8})
  %f = subtract(%e, f32{-0.395712})
  %g = quantize(%f, f32{0.005483557}, u8{0})
  %h = dequantize(%g, f32{0.005483557})
  %i = divide(%h, f32{-1.877266})
  %j = quantize(%i, f32{0.0023670297}, u8{255})
  %y = dequantize(%j, f32{0.0023670297}, u8{255})
  return %y
})"));
  const Lowered lowered = Lower(original, "integer-only");
  ASSERT_OK_AND_ASSIGN(const Verification result,
                       Verify(original, lowered.graph, Evaluator(), {.allowed_steps = 1}));
  EXPECT_EQ(result.verdict(), kPassed) << ToString(result);
  EXPECT_EQ(result.total().allowed, 0) << ToString(result);
}

// The clamp makes all codes equal, and f16 rounds their real value across a tie.
TEST(Verify, DoesNotTakeATieOfEqualCodesForAShift) {
  constexpr absl::string_view kHalf = R"(graph(%x: f32[200]) {
  %q = quantize(%x, f32{0.5}, u8{0})
  %low = dequantize(%q, f16{0.017211914}, u8{255}) {type=f16}
  %again = quantize(%low, f16{0.018798828}, i8{106}) {type=i8}
  %y = dequantize(%again, f32{0.018798828}, i8{106})
  return %y
})";
  const std::string wide = absl::StrReplaceAll(kHalf, {{" {type=f16}", ""}, {"f16{", "f32{"}});
  const Verification result = VerifyTexts(kHalf, wide, OnInput(std::vector<double>(200, -1)));
  EXPECT_NE(result.verdict(), kFailed) << ToString(result);
  EXPECT_GT(result.outputs[0].largest_difference, 0.01);
}

}  // namespace
}  // namespace lowbit
