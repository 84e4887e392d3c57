#include "lowbit/passes/analysis/verify.h"

#include <gmock/gmock.h>

#include "absl/strings/str_replace.h"
#include "lowbit/ir/formats/text/text.h"
#include "lowbit/passes/quantization/layer.h"
#include "lowbit/passes/quantization/param.h"
#include "lowbit/tests/passes/verify/texts.h"
#include "lowbit/tests/support/network.h"

namespace lowbit {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using enum Verification::Verdict;

constexpr absl::string_view kRounder = R"(graph(%x: f32[N]) {
  %q = quantize(%x, f32{0.5}, u8{101})
  %y = dequantize(%q, f32{0.5}, u8{101})
  return %y
})";

TEST(Verify, CountsOneStepAtATieAsATie) {
  const Verification result = VerifyTexts(
      kRounder,
      With(kRounder, "%x, f32{0.5}, u8{101})", "%x, f32{0.5}, u8{101}) {rounding=half_away}"),
      OnInput({0.25, 0.75, 1.25, 1.3, 7}));
  EXPECT_EQ(result.verdict(), kPassed);
  EXPECT_EQ(result.total().ties, 2);
  EXPECT_EQ(result.outputs[0].largest_difference, 0.5);
}

TEST(Verify, FailsOneStepAwayFromATieAndSaysWhere) {
  const PassLog log = {.applied = {{"rescale", "q"}, {"other", "elsewhere"}}};
  VerifyOptions options = OnInput({0.1, 1, 50.2501, 7});
  options.log = &log;
  const Verification result =
      VerifyTexts(kRounder, With(kRounder, "%x, f32{0.5}", "%x, f32{0.500005}"), options);
  ASSERT_EQ(result.verdict(), kFailed);
  EXPECT_EQ(result.divergence->tensor, "q");
  EXPECT_THAT(result.divergence->element, ElementsAre(2));
  EXPECT_EQ(result.divergence->expected, 202);
  EXPECT_EQ(result.divergence->actual, 201);
  EXPECT_THAT(result.divergence->rewrites, ElementsAre("rescale"));
  EXPECT_THAT(ToString(result), HasSubstr("element [2]: expected 202, found 201"));
}

TEST(Verify, FailsAFaultThatPutsTheCandidateOnTies) {
  constexpr absl::string_view kHalving = R"(graph(%c: u8[512]) {
    %x = dequantize(%c, f32{0.5}, u8{8})
    %y = quantize(%x, f32{1})
    return %y })";
  EXPECT_EQ(VerifyTexts(kHalving, With(kHalving, "u8{8}", "u8{9}")).verdict(), kFailed);
}

TEST(Verify, PairsQuantizersHoweverTheyAreSpelt) {
  for (const absl::string_view lines :
       {"%c = quantize(%x, f32{0.5}, i8{-27}) {type=i8}\n%y = dequantize(%c, f32{0.5}, i8{-27})",
        "%c = quantize(%x, f32{-0.5}, u8{154})\n%y = dequantize(%c, f32{-0.5}, u8{154})",
        "%y = fake_quantize(%x, f32{-50.5}, f32{77}, f32{-50.5}, f32{77})",
        R"(%a = divide(%x, f32{0.5})  %b = round(%a)  %c = add(%b, f32{101})
              %d = clamp(%c, f32{0}, f32{255})  %e = convert(%d) {type=u8}
              %y = scale_shift(%e, f32{0.5}, f32{-50.5}))",
        R"(%a = divide(%x, f32{0.5})  %b = round(%a)
              %c = fake_quantize(%b, f32{-101}, f32{154}, f32{0}, f32{255})
              %d = convert(%c) {type=u8}  %e = convert(%d)  %f = multiply(%e, f32{1})
              %g = fake_quantize(%f, f32{0}, f32{255}, f32{0}, f32{255})  %h = maximum(%g, %g)
              %y = scale_shift(%h, f32{0.5}, f32{-50.5}))"}) {
    const Verification result =
        VerifyTexts(kRounder, absl::StrCat("graph(%x: f32[N]) {\n", lines, "\nreturn %y }"),
                    OnInput({-90, 0.25, 0.75, 1.3, 7, 90}));
    EXPECT_EQ(result.verdict(), kPassed) << lines << ToString(result);
    EXPECT_EQ(result.tensors.size(), 2) << lines;
  }
}

TEST(Verify, DoesNotFailCodesThatAreStoredInAnUnknownWay) {
  constexpr absl::string_view kMixed = R"(graph(%x: f32[9,2]) {
    %q = quantize(%x, f32[2]{0.5, -0.5}, u8[2]{101, 101})
    %y = dequantize(%q, f32[2]{0.5, -0.5}, u8[2]{101, 101})
    return %y })";
  const Verification result =
      VerifyTexts(kMixed, With(kMixed, "-0.5}, u8[2]{101, 101}", "0.5}, u8[2]{101, 154}"));
  EXPECT_EQ(result.verdict(), kPassed) << ToString(result);
  EXPECT_THAT(result.unpaired, ElementsAre("q"));
}

TEST(Verify, PairsCodesWhoseChannelsArePadded) {
  constexpr absl::string_view kPlain = R"(graph(%x: f32[64,2]) {
    %m = matmul(%x, f32[2,2]{40, 20, -30, 50})
    %q = quantize(%m, f32{0.5}) {type=i8}
    %d = dequantize(%q, f32{0.5})
    %y = slice(%d, i64[1]{0}, i64[1]{2}, i64[1]{1})
    return %y })";
  const std::string repeated =
      With(kPlain, "[2,2]{40, 20, -30, 50}", "[2,3]{40, 20, 20, -30, 50, 50}");
  EXPECT_THAT(VerifyTexts(kPlain, repeated).unpaired, ElementsAre());
  const std::string padded = With(kPlain, "[2,2]{40, 20, -30, 50}", "[2,3]{40, 20, 0, -30, 50, 0}");
  const Verification same = VerifyTexts(kPlain, padded);
  EXPECT_EQ(same.verdict(), kPassed) << ToString(same);
  EXPECT_THAT(same.unpaired, ElementsAre());
  const Verification result = VerifyTexts(kPlain, With(padded, "40", "40.5"));
  ASSERT_EQ(result.verdict(), kFailed);
  EXPECT_EQ(result.divergence->tensor, "q");
}

TEST(Verify, CarriesTheTiesOfAQuantizerThatHasNoCounterpart) {
  const Verification result = VerifyTexts(R"(graph(%x: f32[4]) {
    %a = quantize(%x, f32{0.5})
    %b = dequantize(%a, f32{0.5})
    %y = reduce_max(%b)
    return %y })",
                                          R"(graph(%x: f32[4]) {
    %m = reduce_max(%x)
    %c = quantize(%m, f32{0.5}) {rounding=half_away}
    %y = dequantize(%c, f32{0.5})
    return %y })",
                                          OnInput({0.1, 20.25, 3, 1}));
  EXPECT_EQ(result.verdict(), kPassed) << ToString(result);
  EXPECT_EQ(result.outputs[0].largest_difference, 0.5);
}

TEST(Verify, SeededInputsReachBothEndsOfAQuantizer) {
  for (const absl::string_view limit : {"low=1", "high=254"}) {
    const std::string wide = With(kRounder, "[N]", "[200]");
    const std::string narrow =
        With(wide, "%x, f32{0.5}, u8{101})", absl::StrCat("%x, f32{0.5}, u8{101}) {", limit, "}"));
    EXPECT_EQ(VerifyTexts(wide, narrow).verdict(), kFailed) << limit;
  }
}

TEST(Verify, AllowsStepsOnlyWhenAsked) {
  const std::string floored =
      With(kRounder, "%x, f32{0.5}, u8{101})", "%x, f32{0.5}, u8{101}) {rounding=floor}");
  EXPECT_EQ(VerifyTexts(kRounder, floored).verdict(), kFailed);
  const Verification result = VerifyTexts(kRounder, floored, {.allowed_steps = 1});
  EXPECT_EQ(result.verdict(), kPassed);
  EXPECT_GT(result.total().allowed, 0);
  EXPECT_EQ(result.total().largest_difference, 1);
  EXPECT_EQ(
      VerifyTexts(kRounder, With(kRounder, "%x, f32{0.5}", "%x, f32{0.52}"), {.allowed_steps = 1})
          .verdict(),
      kFailed);
}

TEST(Verify, DoesNotLetACoarseQuantizerHideAFaultAboveIt) {
  constexpr absl::string_view kCoarse = R"(graph(%x: f32[64]) {
    %q = quantize(%x, f32{0.5})
    %d = dequantize(%q, f32{0.5})
    %y = fake_quantize(%d, f32{0}, f32{128}, f32{0}, f32{128}) {levels=3}
    return %y })";
  const Verification result =
      VerifyTexts(kCoarse, With(kCoarse, "%x, f32{0.5}", "%x, f32{0.7}"), {.allowed_steps = 1});
  ASSERT_EQ(result.verdict(), kFailed);
  EXPECT_EQ(result.divergence->tensor, "q");
}

TEST(Verify, HoldsLossyRewritesToTheirBounds) {
  constexpr absl::string_view kExact = R"(graph(%q: u8[64]) {
    %d = dequantize(%q, f32{0.5}, f32{127.5})
    %y = multiply(%d, f32{3})
    return %y })";
  const auto verdict = [&](std::optional<double> bound) {
    const Graph graph = ParseGraph(kExact).value();
    const ValueId d = graph.input(graph.input(graph.results()[0], 0), 0);
    const PassLog log = {.applied = {{"round-zero-point",
                                      "any label",
                                      Exactness::kLossy,
                                      bound,
                                      BoundUnit::kValue,
                                      {OriginOf({}, graph, d)}}}};
    return VerifyTexts(kExact, With(kExact, "127.5", "128"), {.log = &log}).verdict();
  };
  EXPECT_EQ(verdict(0.25), kPassed);
  EXPECT_EQ(verdict(0.2), kFailed);
  EXPECT_EQ(verdict(std::nullopt), kIncomplete);
}

TEST(Verify, NeverPassesWhatItCannotRun) {
  constexpr absl::string_view kHeaded = R"(graph(%x: f32[8]) {
    %a = multiply(%x, f32{2})
    %y = opaque(%a) {domain="my", type="Detect", results=[f32[8]]}
    return %y })";
  const Verification result = VerifyTexts(kHeaded, kHeaded);
  EXPECT_EQ(result.verdict(), kIncomplete);
  EXPECT_THAT(result.unchecked, ElementsAre(HasSubstr("no kernel for Detect")));
  EXPECT_EQ(VerifyTexts(kHeaded, With(kHeaded, "{2}", "{2.001}")).verdict(), kFailed);
}

TEST(Verify, FindsASmallFaultDeepInAFloatNetwork) {
  const auto build = [](double spoil) {
    Graph graph;
    GraphBuilder builder(graph);
    Random random(1);
    ValueId x = builder.Input("x", {ElementType::kF32, {4, 64}});
    for (int layer = 0; layer < 12; ++layer) {
      const Tensor weights = RandomTensor(random, ElementType::kF32, {64, 64}, {-0.25, 0.25});
      x = builder.Add(MatMul{}, {x, builder.Constant(weights)});
      graph.SetName(graph.producer(x), absl::StrCat("dense", layer));
      x = builder.Add(kMultiply, {x, builder.Scalar(ElementType::kF32, layer == 9 ? spoil : 1)});
      x = builder.Add(Activation{Activation::Kind::kGelu}, {x});
    }
    builder.Output("y", x);
    return graph;
  };
  EXPECT_EQ(Verify(build(1), build(1 + 2e-7), Evaluator())->verdict(), kPassed);
  ASSERT_OK_AND_ASSIGN(const Verification result, Verify(build(1), build(1.001), Evaluator()));
  ASSERT_EQ(result.verdict(), kFailed) << ToString(result);
  EXPECT_EQ(result.divergence->layer, "dense9");
}

TEST(Verify, FindsAFaultInAChannelFarSmallerThanTheOthers) {
  constexpr absl::string_view kUneven = R"(graph(%q: u8[8,2]) {
    %y = dequantize(%q, f32[2]{1, 1e-9})
    return %y })";
  EXPECT_EQ(VerifyTexts(kUneven, With(kUneven, "1e-9", "1.01e-9")).verdict(), kFailed);
}

TEST(Verify, LooksInsideBodiesAndCarriesState) {
  constexpr absl::string_view kLooping = R"(graph(%x: f32[16]) {
    %past = read_state(f32[16]{0}) {variable="v"}
    %y = loop(i64{3}, bool{true}, %past, %x) {
      body=graph(%i: i64[], %go: bool[], %h: f32[16], %in: f32[16]) {
        %sum = add(%h, %in)
        %q = quantize(%sum, f32{0.1}) {type=i8}
        %next = dequantize(%q, f32{0.1})
        return %go, %next
      } captures [3]}
    %half = multiply(%y, f32{0.5})
    write_state(%half) {variable="v"}
    return %y })";
  const Verification same = VerifyTexts(kLooping, kLooping);
  EXPECT_EQ(same.verdict(), kPassed);
  EXPECT_EQ(same.tensors[0].elements, 16 * 3 * same.samples);
  const Verification result = VerifyTexts(kLooping, With(kLooping, "{0.5}", "{0.6}"));
  ASSERT_EQ(result.verdict(), kFailed);
  EXPECT_EQ(result.divergence->tensor, "q");
  EXPECT_EQ(result.divergence->sample, 1);
}

TEST(Verify, FailsOutputsThatCannotBeCompared) {
  constexpr absl::string_view kPlain = "graph(%x: f32[4]) { %y = relu(%x) return %y, %x }";
  EXPECT_THAT(VerifyTexts(kPlain, With(kPlain, "relu", "reduce_max")).divergence->mismatch,
              HasSubstr("f32[4] in the first graph, but f32[]"));
  EXPECT_THAT(VerifyTexts(kPlain, With(kPlain, "%y, %x", "%x")).divergence->mismatch,
              HasSubstr("no such output"));
  EXPECT_EQ(VerifyTexts(kPlain, With(kPlain, "relu", "sqrt")).verdict(), kFailed);
}

TEST(Verify, ComparesTheInterface) {
  constexpr absl::string_view kTwo =
      "graph(%a: f32[N,4], %b: f32[4]) { %y = add(%a, %b) %z = negate(%a) return %y, %z }";
  const auto why = [&](absl::string_view from, absl::string_view to) {
    return VerifyTexts(kTwo, With(kTwo, from, to)).divergence.value_or(Divergence()).mismatch;
  };
  EXPECT_THAT(why("[N,4]", "[1,4]"), HasSubstr("f32[N,4] in the first graph, but f32[1,4]"));
  EXPECT_THAT(why("f32", "f64"), HasSubstr("but f64[N,4]"));
  EXPECT_THAT(why("%y, %z", "%z, %y"), HasSubstr("(y, z) in the first graph, but (z, y)"));
  EXPECT_THAT(why("%y, %z", "%y, %z, %b"), HasSubstr("but (y, z, b)"));
  EXPECT_THAT(why("%a: f32[N,4], %b: f32[4]", "%b: f32[4], %a: f32[N,4]"), HasSubstr("but (b, a)"));
  EXPECT_THAT(why("negate(%a)", "convert(%a) {type=f16}"), HasSubstr("but f16[N,4]"));
  EXPECT_EQ(VerifyTexts(With(kTwo, "[N,4]", "[1,4]"), kTwo).verdict(), kIncomplete);

  const Verification renamed = VerifyTexts(kTwo, With(With(kTwo, "%b", "%c"), "%z", "%w"));
  EXPECT_EQ(renamed.verdict(), kPassed);
  EXPECT_THAT(renamed.renamed, ElementsAre("input b with c", "output z with w"));
  EXPECT_THAT(ToString(renamed), HasSubstr("input b with c"));
}

TEST(Verify, TriesSeveralSizesWithDistinctExtents) {
  constexpr absl::string_view kPlain = "graph(%x: f32[N,H,W]) { %y = identity(%x) return %y }";
  for (const absl::string_view wrong : {"reduce_max(%x) {axes=[0], keep_dims=true}",
                                        "slice(%x, i64[1]{0}, i64[1]{100}, i64[1]{1})"}) {
    EXPECT_EQ(VerifyTexts(kPlain, With(kPlain, "identity(%x)", wrong)).verdict(), kFailed) << wrong;
  }
  const std::string swapped =
      With(kPlain, "%y = identity(%x)",
           "%t = transpose(%x) {order=[0,2,1]} %s = shape_of(%t) %y = reshape(%x, %s)");
  EXPECT_EQ(VerifyTexts(kPlain, swapped).verdict(), kFailed);
}

TEST(Verify, FindsSizesAtWhichTheGraphRuns) {
  constexpr absl::string_view kPicky = R"(graph(%x: f32[T,H,W]) {
    %a = reshape(%x) {shape=[0,0,11]}
    %b = gather(%a, i64[2]{0, 4})
    %y = add(%b, f32[3,1]{1, 2, 3})
    return %y })";
  EXPECT_EQ(VerifyTexts(kPicky, kPicky).verdict(), kPassed);
  constexpr absl::string_view kOuter = R"(graph(%x: f32[1,A,B,C]) {
    %a = reshape(%x) {shape=[-1,1]}
    %b = reshape(%x) {shape=[1,-1]}
    %p = multiply(%a, %b)
    %y = reduce_max(%p) {axes=[0]}
    return %y })";
  EXPECT_LE(VerifyTexts(kOuter, kOuter, {.seeded_samples = 1}).total().elements, 2048);
  const std::string hopeless = With(With(kPicky, "0,0,11", "0,0,1009"), "T,H", "5,3");
  EXPECT_ERROR(TryTexts(hopeless, hopeless), "so it needs samples");
}

TEST(Verify, TakesNoEvidenceFromOutputsThatShowNothing) {
  constexpr absl::string_view kDead = R"(graph(%x: f32[2,2]) {
    %q = quantize(%x, f32{0.5})
    %d = dequantize(%q, f32{0.5})
    %m = matmul(%d, f32[2,2]{-1, -2, -3, -4})
    %n = subtract(%m, f32{1})
    %y = relu(%n)
    return %y })";
  for (const auto& [op, word] : {std::pair("relu(%n)", "constant"),
                                 {"sqrt(%n)", "all NaN"},
                                 {"slice(%n, i64[1]{0}, i64[1]{0})", "empty"}}) {
    const std::string text = With(kDead, "relu(%n)", op);
    const Verification result = VerifyTexts(text, With(text, "-3", "-5"));
    EXPECT_EQ(result.verdict(), kIncomplete) << op;
    EXPECT_THAT(result.unchecked, ElementsAre(HasSubstr(word)));
  }
  // Here a quantizer shows what the layer does.
  const std::string seen = With(kDead, "subtract(%m, f32{1})",
                                "fake_quantize(%m, f32{-900}, f32{0}, f32{-900}, f32{-1})");
  EXPECT_EQ(VerifyTexts(seen, seen).verdict(), kPassed);
}

TEST(Verify, SeededInputsReachTheClampsOfEitherGraph) {
  constexpr absl::string_view kOpen = R"(graph(%x: f32[16]) {
    %h = multiply(%x, f32{0.5})
    %y = relu(%h)
    return %y })";
  for (const absl::string_view limit : {"6", "5000"}) {
    const std::string clamped =
        With(kOpen, "relu(%h)", absl::StrCat("clamp(%h, f32{0}, f32{", limit, "})"));
    EXPECT_EQ(VerifyTexts(kOpen, clamped).verdict(), kFailed) << limit;
    EXPECT_EQ(VerifyTexts(clamped, kOpen).verdict(), kFailed) << limit;
  }
}

TEST(Verify, ComparesIntegersExactly) {
  constexpr absl::string_view kSum = "graph(%x: i64[16]) { %y = add(%x, i64{16777216}) return %y }";
  const std::string huge = With(kSum, "16777216", "1152921504606846976");
  EXPECT_EQ(VerifyTexts(huge, With(huge, "976}", "977}")).verdict(), kFailed);
  const std::string through_floats =
      With(kSum, "%y = add(%x, i64{16777216})",
           "%s = add(%x, i64{16777216}) %f = convert(%s) %y = convert(%f) {type=i64}");
  EXPECT_EQ(VerifyTexts(kSum, through_floats).verdict(), kFailed);
  EXPECT_EQ(
      VerifyTexts(kSum, With(kSum, "%y = add(%x,", "%s = multiply(%x, %x) %y = add(%s,")).verdict(),
      kFailed);
}

TEST(Verify, GrantsOnlyTheRoundingOfTheFirstGraph) {
  constexpr absl::string_view kPlain =
      "graph(%x: f32[16]) { %h = tanh(%x) %y = relu(%h) return %y }";
  const std::string narrow =
      With(kPlain, "%h = tanh(%x)", "%t = tanh(%x) %n = convert(%t) {type=f16} %h = convert(%n)");
  EXPECT_EQ(VerifyTexts(kPlain, narrow).verdict(), kFailed);
  EXPECT_EQ(VerifyTexts(narrow, kPlain).verdict(), kPassed);
  EXPECT_EQ(VerifyTexts(narrow, With(narrow, "f16", "bf16")).verdict(), kFailed);
}

TEST(Verify, SeesAnOverflowOfHalfFloats) {
  constexpr absl::string_view kScaled = R"(graph(%x: f16[4,2]) {
    %m = matmul(%x, f16[2,1]{1, 2})
    %up = multiply(%m, f16{2})
    %y = divide(%up, f16{2})
    return %y })";
  EXPECT_EQ(VerifyTexts(kScaled, With(kScaled, "f16{2}", "f16{4}")).verdict(), kPassed);
  EXPECT_EQ(VerifyTexts(kScaled, With(kScaled, "f16{2}", "f16{32768}")).verdict(), kFailed);
}

TEST(Verify, SplitsStackedSamplesAndReportsProgress) {
  const std::string fixed = With(kRounder, "[N]", "[2]");
  std::vector<double> progress;
  VerifyOptions options = OnInput({1, 2, 3, 4, 5, 6});
  options.progress = [&](double done) { progress.push_back(done); };
  const Verification result = VerifyTexts(fixed, fixed, options);
  EXPECT_EQ(result.samples, 3);
  EXPECT_EQ(result.outputs[0].top1, 1);
  EXPECT_TRUE(progress.size() > 3 && std::ranges::is_sorted(progress) && progress.back() == 1);
  EXPECT_ERROR(TryTexts(fixed, fixed, OnInput({1, 2, 3})),
               "input x: it is f32[3]; expected f32[2]");
}

TEST(Verify, PassesEveryLoweringWithEveryQuantizerPaired) {
  for (const char* target : {"generic", "onnx", "onnx-vnni", "openvino"}) {
    for (const bool intervals : {false, true}) {
      const Network network(7, intervals);
      const Lowered lowered = Lower(network.graph(), target);
      ASSERT_OK_AND_ASSIGN(const Verification result,
                           Verify(network.graph(), lowered.graph, Evaluator()));
      EXPECT_EQ(result.verdict(), kPassed) << target << ToString(result);
      EXPECT_EQ(result.tensors.size(), network.layers().size() + 1) << target;
    }
  }
}

}  // namespace
}  // namespace lowbit
