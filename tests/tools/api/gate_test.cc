// What the summary and `require_integer` say of a model must be so.
#include <gmock/gmock.h>

#include <nlohmann/json.hpp>

#include "lowbit/ir/formats/text/text.h"
#include "lowbit/lowbit.h"
#include "lowbit/passes/quantization/layer.h"
#include "lowbit/tests/support/expect.h"

namespace lowbit {
namespace {

using testing::HasSubstr;
using testing::Not;

Lowering Gate(absl::string_view graph, LowerOptions options = {}) {
  options.require_integer = true;
  absl::StatusOr<Graph> parsed = ParseGraph(graph);
  EXPECT_OK(parsed);
  absl::StatusOr<Lowering> lowering = Lower({parsed.value_or(Graph())}, "", options);
  EXPECT_OK(lowering);
  return std::move(lowering).value_or(Lowering());
}

std::string OneOp(const char* domain, const char* type, const char* in, const char* out) {
  return absl::StrCat("graph(%x: ", in, "[2]) { %y = opaque(%x) {domain=\"", domain, "\", type=\"",
                      type, "\", version=1, results=[", out, "[2]]} @odd return %y }");
}

TEST(Verdict, WeightOnlyLayersAreCountedApartAndFailTheGate) {
  const Lowering lowering = Gate(R"(graph(%x: f32[1,2,16]) {
    %a = composite(%x, u8[1,2,4]{1, 2, 3, 4, 5, 6, 7, 8}, f32[2]{1, 2}) {domain="com.microsoft", type="MatMulNBits", attributes=[K=16, N=1, block_size=8]}
    %w = dequantize(i8[1,2]{3, 4}, f32[2]{1, 2})
    %b = matmul(%a, %w)
    %y = composite(%b, %b, %b) {domain="com.microsoft", type="MultiHeadAttention", attributes=[num_heads=1]}
    return %y })");
  EXPECT_THAT(lowering.rejection, HasSubstr("4 of 4"));
  EXPECT_THAT(Summary(lowering), HasSubstr("Weight-only: 2 layers, 1 of int4 in groups of 8, 1 of "
                                           "int8 per channel\nFloat: 2 layers\n"));
  EXPECT_THAT(Explain(lowering), HasSubstr("weight-only, int4 in groups of 8"));
  EXPECT_THAT(Explain(lowering), HasSubstr("y/product2: it lies within a MultiHeadAttention"));
}

TEST(Verdict, AnUnsupportedFormIsCarriedWithItsCause) {
  EXPECT_THAT(Summary(Gate(OneOp("com.microsoft", "MatMulNBits", "f32", "f32"))),
              HasSubstr("cause: its attribute 'N' is 0 or missing"));
}

TEST(Verdict, TermsThatCancelInHalfAreComparedInFull) {
  ASSERT_OK_AND_ASSIGN(Graph graph, ParseGraph(R"(graph(%q: u8[64]) {
    %x = dequantize(%q, f16{0.0313}) {type=f16}
    %a = multiply(%x, f16{3})
    %b = divide(%a, f16{3.002})
    %y = subtract(%b, %x)
    return %y })"));
  ASSERT_OK_AND_ASSIGN(const Lowering lowering, Lower({std::move(graph)}, "", {.verify = true}));
  EXPECT_TRUE(lowering.verification->blurred_by_half);
  EXPECT_EQ(lowering.verification->verdict(), Verification::Verdict::kPassed);
}

TEST(Gate, AnUnknownOpOnRealsFailsIt) {
  for (const auto& [in, out] : {std::pair{"f32", "u8"}, {"u8", "f16"}, {"u8", "?"}}) {
    const Lowering lowering = Gate(OneOp("com.microsoft", "MatMulNBits", in, out));
    EXPECT_THAT(lowering.rejection, HasSubstr("odd (com.microsoft.MatMulNBits)"));
    for (const std::string& text : {Summary(lowering), Explain(lowering), HtmlReport(lowering)}) {
      EXPECT_THAT(text, HasSubstr("com.microsoft.MatMulNBits at odd: may hold a layer in float"));
      EXPECT_THAT(text, Not(HasSubstr("no MatMul")));
    }
    const auto report = nlohmann::json::parse(JsonReport(lowering));
    EXPECT_EQ(report["unknown_ops"][0]["may_hold_float_layer"], true);
  }
  EXPECT_NE(Gate(OneOp("", "Attention", "f32", "f32")).rejection, "");
  EXPECT_NE(Gate(OneOp("my", "TopK", "f32", "f32")).rejection, "");
}

TEST(Gate, AnUnknownOpWithNoFloatProductIsNamedAndPasses) {
  for (const std::string& graph : {OneOp("", "TopK", "f32", "f32"), OneOp("my", "Op", "u8", "i32"),
                                   OneOp("org.openvinotoolkit", "Roll", "f32", "f32")}) {
    const Lowering lowering = Gate(graph);
    EXPECT_EQ(lowering.rejection, "");
    EXPECT_THAT(Summary(lowering), HasSubstr(" at odd\n"));
  }
}

TEST(Gate, LooksIntoBodies) {
  const std::string body = OneOp("my", "Op", "f32", "f32");
  EXPECT_THAT(Gate(absl::StrCat("graph(%c: bool[], %x: f32[2]) { %y = if(%c, %x) {then=", body,
                                " captures [1], else=", body, " captures [1]} return %y }"))
                  .rejection,
              HasSubstr("my.Op"));
}

TEST(Gate, ARecurrentCellPassesOnlyWhereItHasAnIntegerKernel) {
  constexpr absl::string_view kCell = R"(graph(%q: u8[2,1,2]) {
    %x = dequantize(%q, f32{0.5}, u8{3})
    %w = dequantize(i8[1,3,2]{1, 2, 3, 4, 5, 6}, f32{0.25})
    %r = dequantize(i8[1,3,1]{1, 2, 3}, f32{0.25})
    %y, %h = gru(%x, %w, %r) {hidden_size=1} @cell
    return %y })";
  EXPECT_THAT(Gate(kCell).rejection, HasSubstr("the products of cell stay in float"));
  EXPECT_EQ(Gate(kCell, {.target = "openvino"}).rejection, "");
}

TEST(Gate, ClaimsNoAbsenceOfFloatsBesideAFloatLayer) {
  const Lowering lowering =
      Gate("graph(%x: f32[1,2], %w: f32[2,2]) { %y = matmul(%x, %w) return %y }",
           {.target = "integer-only"});
  EXPECT_THAT(Summary(lowering), HasSubstr("Float: 1 layer"));
  EXPECT_THAT(Summary(lowering), Not(HasSubstr("no float")));
}

TEST(Layers, ACorrectionIsNoLayer) {
  const Lowering lowering = Gate(R"(graph(%q: u8[1,2,3,3]) {
    %x = dequantize(%q, f32{0.5})
    %w = dequantize(u8[2,2,1,1]{1, 2, 3, 4}, f32{0.25}, u8[2,1,1,1]{1, 7})
    %y = convolution(%x, %w) @conv
    return %y })",
                                 {.bound_accumulators = true});
  ASSERT_THAT(PrintGraph(lowering.model.graph), HasSubstr("conv/input_sum"));
  ASSERT_EQ(lowering.report.layers.size(), 1);
  EXPECT_EQ(lowering.report.layers[0].name, "conv");
  EXPECT_TRUE(lowering.report.layers[0].sums);
}

TEST(Layers, AFloatLayerCountsWhateverItsName) {
  const Lowering lowering = Gate(R"(graph(%q: u8[1,2], %f: f32[1,2], %g: f32[2,2]) {
    %a = matmul(%q, i8[2,1]{1, 2}) {type=i32} @dense
    %b = matmul(%f, %g) @dense/input_sum
    return %a, %b })");
  EXPECT_THAT(lowering.rejection, HasSubstr("1 of 2 stay in float"));
}

TEST(Layers, ThePartsOfALayerAreOne) {
  const Lowering lowering = Gate(R"(graph(%p: u8[1,1], %q: u8[1,1]) {
    %a = dequantize(%p, f32{0.5})
    %b = dequantize(%q, f32{0.3})
    %x = concat(%a, %b) {axis=1}
    %w = dequantize(i8[2,1]{1, 100}, f32{0.25})
    %y = matmul(%x, %w) @dense
    return %y })",
                                 {.target = "generic", .bound_accumulators = true});
  ASSERT_THAT(PrintGraph(lowering.model.graph), HasSubstr("dense/part1"));
  ASSERT_EQ(lowering.report.layers.size(), 1);
  EXPECT_EQ(lowering.report.layers[0].name, "dense");
  EXPECT_EQ(lowering.report.layers[0].sums.value_or(AccumulatorReport()).range.high, 25500);
}

TEST(Hints, NameTheRewriteThatLowersEachLayerAndNoOther) {
  constexpr absl::string_view kGraph = R"(graph(%q: u8[1,1,1,2], %f: f32[1,1,1,1]) {
    %x = dequantize(%q, f32{10})
    %p = avg_pool(%x) {kernel=[1,2]}
    %w = dequantize(i8[1,1,1,1]{3}, f32{0.5})
    %a = convolution(%p, %w) @pooled
    %b = convolution(%f, %w) @real
    %c = convolution(%x, %w) @plain
    return %a, %b, %c })";
  const std::vector<LayerReport> layers = Gate(kGraph, {.target = "generic"}).report.layers;
  ASSERT_EQ(layers.size(), 3);
  EXPECT_THAT(layers[0].why.hint, HasSubstr("--allow keep-avg-pool-integer lowers it, but"));
  EXPECT_EQ(layers[1].why.hint, "put a quantizer before this layer");
  ASSERT_OK_AND_ASSIGN(const Lowering plain, Lower({*ParseGraph(kGraph)}));
  EXPECT_THAT(Summary(plain), testing::AllOf(HasSubstr("hint: --allow keep-avg-pool-integer"),
                                             HasSubstr("hint: put a quantizer")));
  const Lowering skipped = Gate(kGraph, {.rewrites = {.skip = {"lower-convolution"}}});
  EXPECT_THAT(skipped.report.layers.at(2).why.hint, HasSubstr("take lower-convolution out"));
}

TEST(Hints, StandByTheirOwnLayerWhenNamesRepeat) {
  const Lowering lowering = Gate(R"(graph(%q: u8[1,2], %f: f32[1,2], %g: f32[2,2]) {
    %x = dequantize(%q, f32{10})
    %a = matmul(%x, f32[2,2]{0.1234, 1e-9, 77.7, 3}) @dense
    %b = matmul(%f, %g) @dense
    return %a, %b })",
                                 {.rewrites = {.skip = {"recover-weights"}}});
  EXPECT_EQ(lowering.report.layers.at(0).why.code, "weights-not-quantized");
  EXPECT_EQ(lowering.report.layers.at(1).why.code, "input-not-quantized");
}

}  // namespace
}  // namespace lowbit
