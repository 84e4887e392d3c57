// What a caller can add through the registry, and what the pipeline then promises.
#include <gmock/gmock.h>

#include "lowbit/ir/formats/onnx/onnx.h"
#include "lowbit/ir/formats/text/text.h"
#include "lowbit/lowbit.h"
#include "lowbit/rules.h"
#include "lowbit/tests/support/expect.h"

namespace lowbit {
namespace {

using testing::HasSubstr;

PassOptions ForTarget(absl::string_view name) { return {.target = BuiltinTarget(name).value()}; }

// (x...). Joins matrices side by side, and transposes the result.
struct JoinTransposed {
  static constexpr absl::string_view kName = "join_transposed";
  static constexpr Traits kTraits = Copying(/*fills=*/false, PortMask::All());

  bool flag = false;
  Ints list;

  FieldList Fields() { return {{"flag", &flag}, {"list", &list}}; }
  absl::StatusOr<TensorType> Infer(const Operands& in) const { return TypeAfter(Move(in, 0), in); }
  std::optional<Movement> Move(const Operands& in, int result) const {
    std::optional<Movement> movement = Concat{1}.Move(in, result);
    if (movement) movement->steps.emplace_back(Permute{{1, 0}});
    return movement;
  }
};

Model JoinedModel() {
  Model model;
  GraphBuilder builder(model.graph);
  const auto part = [&](const char* name, double scale) {
    return AddDequantize(builder, builder.Input(name, {ElementType::kU8, {3, 2}}), {scale},
                         ElementType::kF32);
  };
  builder.Output("y", builder.Add(JoinTransposed{true, {4, 5}}, {part("a", 0.5), part("b", 2)}));
  return model;
}

TEST(Extension, AMovementOfSeveralOperandsRunsAndTakesCodes) {
  ASSERT_OK_AND_ASSIGN(
      const Lowering lowering,
      Lower(JoinedModel(), "", {.rewrites = ForTarget("generic"), .verify = true}));
  EXPECT_EQ(lowering.report.target, "generic");
  EXPECT_EQ(lowering.verification->verdict(), Verification::Verdict::kPassed);
  EXPECT_THAT(PrintGraph(lowering.model.graph), HasSubstr("join_transposed(%a, %b)"));
}

TEST(Extension, ATargetMayBeGivenOnlyOnce) {
  const auto lowering =
      Lower(JoinedModel(), "", {.target = "onnx", .rewrites = ForTarget("generic")});
  EXPECT_THAT(std::string(lowering.status().message()), HasSubstr("given twice"));
}

TEST(Extension, AMappedOpSurvivesEachFormat) {
  FormatRegistry formats = {.mappings = {{"my", "Join", JoinTransposed{}},
                                         {std::string(kOpenVinoDomain), "Join", JoinTransposed{}}}};
  formats.files.push_back({".mine", "my model", DecodeOnnx, EncodeOnnx});
  for (const char* extension : {".onnx", ".xml", ".MINE"}) {
    const std::string path = testing::TempDir() + "mapped" + extension;
    ASSERT_OK(Save(JoinedModel(), path, {.formats = &formats}));
    ASSERT_OK_AND_ASSIGN(const Model model, Load(path, {.formats = &formats}));
    EXPECT_THAT(PrintGraph(model.graph), HasSubstr("{flag=true, list=[4,5]} : f32[4,3]"))
        << extension;
  }
}

TEST(Extension, StagesThatUndoEachOtherAreAnError) {
  Registry registry = Registry::Standard();
  const auto negate_output = [](PassContext& pass) {
    const Graph& graph = pass.context().graph;
    Patch patch(graph);
    const NodeId result = graph.results()[0];
    patch.ReplaceInput(result, 0, patch.Add(kNegate, {graph.input(result, 0)}));
    return pass.Submit(result, std::move(patch));
  };
  registry.rewrites.push_back({.name = "restless", .stage = Stage::kSpell, .pass = negate_output});
  ASSERT_OK_AND_ASSIGN(Graph graph, ParseGraph("graph(%x: f32[2]) { return %x }"));
  EXPECT_THAT(std::string(Pipeline(registry).Lower(graph, ForTarget("generic")).status().message()),
              HasSubstr("do not settle in 32 rounds; the last rewrite was restless"));
}

TEST(Extension, BuiltInRewritesWithOppositeAimsSettle) {
  ASSERT_OK_AND_ASSIGN(const Graph original, ParseGraph(R"(graph(%x: u8[1,1,2], %r: f32[2]) {
  %q = requantized_convolution(%x, f32{0.04}, u8{202}, i8[1,1,2]{-71, 103}, f32{0.006}, i8{0}, f32{0.08}, u8{82})
  %y = dequantize(%q, f32{0.08}, u8{82})
  %z = relu(%r)
  return %y, %z
})"));
  PassOptions codes = ForTarget("generic");
  codes.target.activation_types = {{.bits = 8, .is_signed = true}};
  codes.allow = {"fuse-requantize"};
  PassOptions halves = ForTarget("onnx");
  halves.allow = {"narrow-to-half"};
  for (const PassOptions& options : {codes, halves}) {
    Graph graph = original;
    EXPECT_OK(Pipeline().Lower(graph, options));
  }
}

// Both dequantizations have one label, and the one in the body has none.
TEST(Extension, ABoundReachesItsOwnValueWhateverTheLabels) {
  ASSERT_OK_AND_ASSIGN(const Graph original, ParseGraph(R"(graph(%c: bool[], %q: u8[64]) {
    %0 = dequantize(%q, f32{0.5}, f32{127.25}) @same
    %1 = dequantize(%q, f32{0.25}, f32{3}) @same
    %2 = if(%c, %q) {
      then=graph(%a: u8[64]) { %0 = dequantize(%a, f32{8}, f32{0.5}) return %0 } captures [1],
      else=graph(%a: u8[64]) { %0 = dequantize(%a, f32{8}) return %0 } captures [1]}
    return %0, %1, %2 })"));
  Graph rounded = original;
  const Pipeline pipeline;
  ASSERT_OK_AND_ASSIGN(const PassLog log,
                       pipeline.RunRewrites(rounded, {"round-zero-point"}, ForTarget("generic")));
  ASSERT_EQ(log.applied.size(), 2);
  const auto verdict = [&] {
    return Verify(original, rounded, pipeline.evaluator(), {.log = &log}).value().verdict();
  };
  EXPECT_EQ(verdict(), Verification::Verdict::kPassed);

  Patch fault(rounded);
  const ValueId other = rounded.input(rounded.results()[1], 0);
  fault.Replace(other, fault.Add(kAdd, {other, fault.Scalar(ElementType::kF32, 0.1)}));
  ASSERT_OK(rounded.Apply(std::move(fault)));
  EXPECT_EQ(verdict(), Verification::Verdict::kFailed);
}

TEST(Extension, RangesFollowAnyNumberOfCopiesAndEachChange) {
  Graph graph;
  GraphBuilder builder(graph);
  const ValueId x = builder.Input("x", {ElementType::kF32, {2, 2}});
  const ValueId codes =
      builder.Add(Quantize{.high = 15}, {x, builder.Scalar(ElementType::kF32, 1)});
  ValueId last = codes;
  for (int i = 0; i < 10000; ++i) last = builder.Add(Transpose{}, {last});
  builder.Output("y", last);
  Ranges ranges(graph);
  EXPECT_EQ(ranges.Codes(last), (Interval{0, 15}));

  Patch patch(graph);
  patch.Replace(codes, patch.Add(Quantize{.high = 3}, graph.inputs(graph.producer(codes))));
  Graph::Change change;
  ASSERT_OK(graph.Apply(std::move(patch), &change));
  for (const NodeId node : change.touched) ranges.Forget(node);
  EXPECT_EQ(ranges.Codes(last), (Interval{0, 3}));
}

}  // namespace

}  // namespace lowbit
