// Random graphs, written for qonnx and for FINN and then read again, are the same function.
#include "lowbit/tools/api/dialects.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>

#include "lowbit/ir/formats/text/text.h"
#include "lowbit/tests/support/expect.h"
#include "lowbit/tests/support/random_graph.h"
#include "lowbit/tools/api/lowering.h"

namespace lowbit {
namespace {

class DialectsTest : public testing::Test {
 protected:
  void TearDown() override { std::filesystem::remove(path_); }

  // Absent if there is no verdict.
  absl::StatusOr<std::optional<Verification>> RoundTrip(const Graph& graph, Dialect dialect) const {
    Model model = {graph};
    if (dialect == Dialect::kFinn) {
      const auto is_static = [&](NodeId input) {
        return graph.shape(graph.output(input)).is_static();
      };
      if (!std::ranges::all_of(graph.parameters(), is_static)) return std::nullopt;
      LOWBIT_ASSIGN_OR_RETURN(const Target target, BuiltinTarget("finn"));
      LOWBIT_RETURN_IF_ERROR(pipeline_.Lower(model.graph, {target}).status());
    }
    const absl::Status saved = SaveInDialect(model, path_, dialect, {}, &pipeline_).status();
    if (absl::IsUnimplemented(saved)) return std::nullopt;
    LOWBIT_RETURN_IF_ERROR(saved);
    LOWBIT_ASSIGN_OR_RETURN(const Model read, Load(path_));
    const Evaluator& evaluator = pipeline_.evaluator();
    if (!Verify(graph, graph, evaluator, {.seeded_samples = 1}).ok()) return std::nullopt;
    return Verify(model.graph, read.graph, evaluator, {.seeded_samples = 1});
  }

  void CheckAll(Dialect dialect) const {
    const char* wanted = std::getenv("LOWBIT_PROPERTY_COUNT");     // NOLINT(concurrency-mt-unsafe)
    const int count = wanted != nullptr ? std::atoi(wanted) : 60;  // NOLINT(cert-err34-c)
    int passed = 0;
    for (int seed = 1; seed <= count; ++seed) {
      const Graph graph = RandomGraph(seed);
      const auto result = RoundTrip(graph, dialect);
      EXPECT_OK(result) << "seed " << seed << "\n" << PrintGraph(graph);
      if (!result.ok() || !*result) continue;
      const Verification::Verdict verdict = (*result)->verdict();
      EXPECT_NE(verdict, Verification::Verdict::kFailed)
          << "seed " << seed << ": " << ToString(**result) << PrintGraph(graph);
      passed += verdict == Verification::Verdict::kPassed ? 1 : 0;
    }
    EXPECT_GT(passed, count / 2);
  }

  Pipeline pipeline_{Registry::Standard(), 1};
  std::string path_ = absl::StrCat(testing::TempDir(), "lowbit-dialect-", getpid(), ".onnx");
};

TEST_F(DialectsTest, QonnxKeepsTheFunction) { CheckAll(Dialect::kQonnx); }
TEST_F(DialectsTest, FinnKeepsTheFunction) { CheckAll(Dialect::kFinn); }

}  // namespace
}  // namespace lowbit
