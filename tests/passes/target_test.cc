#include "lowbit/passes/targets/target.h"

#include <fstream>
#include <sstream>

#include "absl/strings/str_split.h"
#include "lowbit/ir/formats/text/text.h"
#include "lowbit/passes/pipeline.h"
#include "lowbit/tests/support/expect.h"
#include "lowbit/tests/support/source_path.h"

namespace lowbit {
namespace {

absl::StatusOr<Target> ParseWith(absl::string_view members) {
  return ParseTarget(absl::StrCat(R"({"version": 1, "name": "mine", )", members, "}"));
}

TEST(CodeTypeTest, KnowsItsRangeAndStorage) {
  constexpr CodeType kI3 = {.bits = 3, .is_signed = true};
  EXPECT_EQ(ToString(kI3), "i3");
  EXPECT_EQ(kI3.range(), (Interval{-4, 3}));
  EXPECT_EQ(kI3.storage(), ElementType::kI4);
  EXPECT_EQ((CodeType{.bits = 9}).range(), (Interval{0, 511}));
  EXPECT_EQ((CodeType{.bits = 9}).storage(), ElementType::kU16);
}

TEST(TargetTest, BuiltinsNameOnlyKnownOpsAndRewrites) {
  const Pipeline pipeline;
  ASSERT_FALSE(BuiltinTargetNames().empty());
  for (const std::string& name : BuiltinTargetNames()) {
    SCOPED_TRACE(name);
    ASSERT_OK_AND_ASSIGN(const Target target, BuiltinTarget(name));
    EXPECT_EQ(target.name, name);
    for (const auto& [op, ports] : target.ops) {
      EXPECT_TRUE(op == "*" || pipeline.registry().ops.Find(op) != nullptr) << op;
    }
    Graph graph;
    EXPECT_OK(pipeline.Lower(graph, {.target = target}));
  }
}

TEST(TargetTest, AnUnknownNameListsTheBuiltins) {
  EXPECT_ERROR(BuiltinTarget("tpu"), "generic");
  EXPECT_OK(BuiltinTarget("ONNX"));
}

TEST(TargetTest, PortsFallBackToTheLastAndToTheWildcard) {
  ASSERT_OK_AND_ASSIGN(const Target target, ParseWith(R"("ops": [
      {"names": ["matmul"], "ports": [{"types": ["u3"], "granularity": "per-tensor"},
                                      {"types": ["i8"], "zero_points": "none"}]},
      {"names": ["*"], "ports": [{"types": ["u16"]}]}])"));
  EXPECT_TRUE(target.port("matmul", 0).Accepts(ElementType::kU4));
  EXPECT_FALSE(target.port("matmul", 0).Accepts(ElementType::kU8));
  EXPECT_EQ(target.port("matmul", 0).granularity, Granularity::kPerTensor);
  EXPECT_EQ(target.port("matmul", 5).zero_points, ZeroPoints::kNone);
  EXPECT_TRUE(target.port("concat", 7).Accepts(ElementType::kU16));
  EXPECT_TRUE(Target().port("concat", 0).types.empty());
}

TEST(TargetTest, AProfileChangesItsBase) {
  ASSERT_OK_AND_ASSIGN(const Target target, ParseWith(R"("base": "onnx", "update_precisions": false,
      "ops": [{"names": ["max_pool"], "ports": [{"types": []}]}],
      "allow": ["move-mvn"], "skip": ["absorb-clamp"])"));
  EXPECT_EQ(target.name, "mine");
  EXPECT_FALSE(target.update_precisions);
  EXPECT_TRUE(target.saturates_pairs);
  EXPECT_TRUE(target.port("max_pool", 0).types.empty());
  EXPECT_TRUE(target.port("matmul", 0).Accepts(ElementType::kU8));
  EXPECT_EQ(std::count(target.skip.begin(), target.skip.end(), "move-mvn"), 0);
  EXPECT_EQ(std::count(target.allow.begin(), target.allow.end(), "absorb-clamp"), 0);
}

TEST(TargetTest, ReadsHowToRequantize) {
  ASSERT_OK_AND_ASSIGN(const Target target,
                       ParseWith(R"("multiplier_bits": 16, "rounding": "double")"));
  EXPECT_EQ(target.multiplier_bits, 16);
  EXPECT_EQ(target.rounding, Rescale::Rounding::kDouble);
}

TEST(TargetTest, ReadsAFileAsEditorsSaveIt) {
  ASSERT_OK_AND_ASSIGN(
      const Target target,
      ParseTarget("\xEF\xBB\xBF{\r\n\"version\": 1, // why\r\n\"name\": \"a\","
                  "\"activation_types\": [\"I8\"], \"accumulator\": \"F32\"}\r\n"));
  EXPECT_EQ(target.activation_types, (std::vector<CodeType>{{8, true}}));
  EXPECT_EQ(target.accumulator, ElementType::kF32);
}

TEST(TargetTest, AMistakeIsReportedWithItsKey) {
  const std::pair<const char*, const char*> cases[] = {
      {R"("acumulator": "i32")", "acumulator: unknown key"},
      {R"("accumulator": "i16")", R"(accumulator: found "i16"; expected one of i32, i64, f32)"},
      {R"("saturates_pairs": 1)", "saturates_pairs: found 1; expected true or false"},
      {R"("activation_types": "u8")", "activation_types: found \"u8\"; expected a list"},
      {R"("activation_types": ["u8", "u17"])", "activation_types[1]: found \"u17\""},
      {R"("activation_types": ["f8"])", "activation_types[0]: found \"f8\""},
      {R"("multiplier_bits": 99)", "multiplier_bits: found 99; expected a whole number"},
      {R"("rounding": "up")", "rounding: found \"up\"; expected one of half-even"},
      {R"("base": "tpu")", "base: unknown target"},
      {R"("name": "again")", "name: this key is given twice"},
      {R"("allow": ["a"], "skip": ["a"])", "skip: \"a\" is in allow too"},
      {R"("ops": [{"names": ["matmul"]}])", "ops[0].ports: this key is missing"},
      {R"("ops": [{"names": ["matmul"], "ports": []}])", "ops[0].ports: expected at least one"},
      {R"("ops": [{"names": ["pad", "pad"], "ports": [{"types": []}]}])",
       "\"pad\" is listed twice"},
      {R"("ops": [{"names": [], "ports": [{"types": [], "zero": 1}]}])",
       "ops[0].ports[0].zero: unknown key"},
      {R"("ops": [{"names": [], "ports": [{"types": [], "granularity": "row"}]}])",
       "ops[0].ports[0].granularity: found \"row\""},
  };
  for (const auto& [members, words] : cases) EXPECT_ERROR(ParseWith(members), words);
}

TEST(TargetTest, RefusesWhatIsNoProfile) {
  EXPECT_ERROR(ParseTarget(R"({"version": 2, "novel": 1})"), "version: found 2; expected 1");
  EXPECT_ERROR(ParseTarget(R"({"name": "a"})"), "version: this key is missing");
  EXPECT_ERROR(ParseTarget("{\n  \"version\": 1,\n}"), "line 3");
  EXPECT_ERROR(ParseTarget(""), "not valid JSON");
  EXPECT_ERROR(ParseTarget(std::string(100000, '[') + std::string(100000, ']')), "an object");
}

TEST(TargetTest, TheExampleInTheManualLowersAsShown) {
  std::stringstream page;
  page << std::ifstream(SourcePath("docs/targets.md")).rdbuf();
  // Every second part is a block: the profile, the network and the result.
  const std::vector<std::string> parts = absl::StrSplit(page.str(), "```");
  ASSERT_EQ(parts.size(), 7);
  const auto block = [&](int index) { return parts[index].substr(parts[index].find('\n') + 1); };
  ASSERT_OK_AND_ASSIGN(const Target target, ParseTarget(block(1)));
  ASSERT_OK_AND_ASSIGN(Model model, DecodeText(block(3), "net.lowbit"));
  ASSERT_OK_AND_ASSIGN(const Report report, Pipeline().Lower(model.graph, {.target = target}));
  EXPECT_EQ(report.float_layers(), 0);
  EXPECT_EQ("lowbit 1\n" + PrintGraph(model.graph), block(5));
}

}  // namespace
}  // namespace lowbit
