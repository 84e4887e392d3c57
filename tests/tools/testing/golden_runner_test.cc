// The runner must catch wrong rewrites: these tests give it some.
#include <gmock/gmock.h>

#include "lowbit/ir/formats/file.h"
#include "lowbit/ir/formats/text/text.h"
#include "lowbit/ir/ops/elementwise.h"
#include "lowbit/passes/quantization/layer.h"
#include "lowbit/tests/support/expect.h"
#include "lowbit/tools/testing/equivalence.h"
#include "lowbit/tools/testing/golden.h"

namespace lowbit {
namespace {

constexpr absl::string_view kTwoRelus = R"(--- before
graph(%x: f32[N]) {
  %r = relu(%x)
  %y = relu(%r)
  return %y
}
)";

// Drops a Relu after a Relu, which is right, or every Relu, which is not.
Rewrite DropRelu(const std::string& name, bool always, bool lossy = false) {
  const auto rule = [=](const RuleContext& context, NodeId node) -> absl::StatusOr<Outcome> {
    const ValueId input = context.graph.input(node, 0);
    if (!always && context.graph.Match<Unary>(input) == nullptr) {
      return Declined{.code = "first", .reason = "its input may be negative"};
    }
    Patch patch(context.graph);
    patch.Replace(context.graph.output(node), input);
    if (lossy) return Lossy{std::move(patch)};
    return patch;
  };
  return {.name = name, .anchors = At<Unary>(), .rule = rule};
}

class GoldenRunnerTest : public testing::Test {
 protected:
  absl::Status CheckFile(bool regenerate) const {
    Registry registry = Registry::Standard();
    registry.rewrites = {DropRelu("right", false), DropRelu("wrong", true),
                         DropRelu("lossy", true, true)};
    registry.rewrites.back().exactness = Exactness::kLossy;
    const Pipeline pipeline(std::move(registry), 1);
    LOWBIT_ASSIGN_OR_RETURN(const std::vector<GoldenCase> cases, ReadGoldenFile(path_));
    for (const GoldenCase& test : cases)
      LOWBIT_RETURN_IF_ERROR(CheckGolden(test, pipeline, regenerate));
    return absl::OkStatus();
  }

  absl::Status Regenerate(absl::string_view settings) const {
    LOWBIT_RETURN_IF_ERROR(WriteFile(path_, absl::StrCat("=== one\n", settings, "\n", kTwoRelus)));
    return CheckFile(true);
  }

  std::string path_ = absl::StrCat(testing::TempDir(), "golden_runner_", getpid(), ".lowbit");

  void TearDown() override { std::remove(path_.c_str()); }
};

TEST_F(GoldenRunnerTest, RegeneratesOnlyWhatIsExpected) {
  const std::string head = absl::StrCat("run: right\n", kTwoRelus);
  const auto file = [&](absl::string_view first, absl::string_view second) {
    return absl::StrCat("// Top.\n=== one\n", head, first, "\n// Next.\n=== two\n", head, second);
  };
  ASSERT_OK(WriteFile(path_, file("", "--- unchanged\n")));
  EXPECT_ERROR(CheckFile(false), ":2: one: expected\nbut got");
  ASSERT_OK(CheckFile(true));
  const absl::string_view after = R"(--- after
graph(%x: f32[N]) {
  %r = relu(%x) : f32[N]
  return %r as "y"
}
declined %r: first
)";
  EXPECT_EQ(MapFile(path_)->bytes, file(after, after));
  EXPECT_OK(CheckFile(false));
}

TEST_F(GoldenRunnerTest, RegeneratingCannotApproveAWrongAnswer) {
  EXPECT_ERROR(Regenerate("run: wrong"), "of output y in run 1 was 0 and is -");
  EXPECT_ERROR(Regenerate("run: wrong\nnumerics: close"), "was 0 and is -");
  EXPECT_ERROR(Regenerate("run: wrong\nnumerics: lossy\nbound: 1\ninput x: -2 1"), "off by 2");
  EXPECT_ERROR(Regenerate("run: lossy"), "needs a `bound:`");
  EXPECT_OK(Regenerate("run: wrong\nnumerics: lossy\nbound: 2\ninput x: -2 1"));
  EXPECT_ERROR(Regenerate("run: right\ninput x: -2 1\nexpect y: 0 2"), "is 0 1; expected 0 2");
}

TEST_F(GoldenRunnerTest, ReportsMistakesInACase) {
  EXPECT_ERROR(Regenerate("target: onnx"), "no `run:` line");
  EXPECT_ERROR(Regenerate("run: right\ninput z: 1"), "no input is named z");
  EXPECT_ERROR(Regenerate("run: right\nalow: 1"), "alow: 1: there is no such setting");
  EXPECT_ERROR(Regenerate("=== two"), ":1: expected `=== name`, then `--- before`");
}

absl::Status CompareScales(absl::string_view before, absl::string_view after, Exactness numerics) {
  const auto graph = [](absl::string_view scale) {
    return *ParseGraph(
        absl::StrCat("graph(%x: f32[4]) {\n%y = quantize(%x, f32[]{", scale, "})\nreturn %y\n}"));
  };
  return CheckEquivalent(graph(before), graph(after), Evaluator(KernelRegistry::Standard(), 1),
                         {.numerics = numerics, .inputs = {{"x", {0.5, 1.5, 2.5, 3.45}}}});
}

TEST(EquivalenceTest, ForgivesAFlippedCodeOnlyAtATie) {
  EXPECT_OK(CompareScales("1", "0.9999999", Exactness::kReal));
  EXPECT_ERROR(CompareScales("1", "0.9999999", Exactness::kExact), "element 0");
  EXPECT_ERROR(CompareScales("1", "0.98", Exactness::kReal), "element 3");
}

TEST(EquivalenceTest, SeesWhatOnlyLaterRunsShow) {
  const auto graph = [](absl::string_view written) {
    return *ParseGraph(absl::StrCat(R"(graph(%x: f32[2]) {
      %y = read_state(f32[2]{0,0}) {variable="v"}
      %sum = add(%x, %y)
      write_state()",
                                    written, R"() {variable="v"}
      return %y
    })"));
  };
  EXPECT_ERROR(CheckEquivalent(graph("%sum"), graph("%x"), Evaluator(), {}), "in run 3");
}

}  // namespace
}  // namespace lowbit
