#include <gmock/gmock.h>

#include <atomic>
#include <filesystem>

#include "lowbit/ir/formats/text/text.h"
#include "lowbit/lowbit.h"
#include "lowbit/passes/quantization/layer.h"
#include "lowbit/passes/quantization/param.h"
#include "lowbit/passes/quantization/quantizer.h"
#include "lowbit/tests/support/expect.h"
#include "lowbit/tests/support/source_path.h"

namespace lowbit {
namespace {

using Activity = Progress::Activity;

// Cancels from the first news of `activity` on.
ProgressCallback CancelAt(Activity activity) {
  return [activity, seen = std::make_shared<std::atomic<bool>>()](const Progress& progress) {
    if (progress.activity == activity) *seen = true;
    return *seen ? absl::CancelledError("enough") : absl::OkStatus();
  };
}

TEST(Progress, EachPartOfALoweringCanBeCancelled) {
  const std::string output = testing::TempDir() + "lowbit-cancelled.onnx";
  for (const Activity activity : {Activity::kRewriting, Activity::kVerifying, Activity::kWriting}) {
    const Pipeline pipeline(Registry::Standard(), 1, CancelAt(activity));
    const absl::StatusOr<Lowering> lowering =
        LowerFile(SourcePath("tools/demo/fashion_cnn.onnx"), output, {.verify = true}, pipeline);
    EXPECT_TRUE(absl::IsCancelled(lowering.status())) << lowering.status();
    EXPECT_FALSE(std::filesystem::remove(output));
  }
}

// The body's condition is `going`.
Graph LoopGraph(absl::string_view controls, absl::string_view going) {
  return ParseGraph(absl::StrCat("graph() { %y = loop(", controls, R"(, i64{0}) {
      body=graph(%i: i64[], %go: bool[], %x: i64[]) {
        %next = add(%x, i64{1})
        %soon = less(%i, i64{999})
        return )",
                                 going, ", %next }} return %y }"))
      .value();
}

TEST(Progress, ALoopCanBeCancelledFromWithin) {
  int calls = 0;
  const Evaluator evaluator(KernelRegistry::Standard(), 1, nullptr, [&](const Progress&) {
    return ++calls > 100 ? absl::CancelledError("enough") : absl::OkStatus();
  });
  EXPECT_TRUE(absl::IsCancelled(evaluator.RunNamed(LoopGraph("i64{1000}, _", "%go"), {}).status()));
}

TEST(Limits, TheFillsOfATextAreCountedTogether) {
  const auto fills = [](int count) {
    std::string text = "graph(%x: u8) {";
    for (int i = 0; i < count; ++i) absl::StrAppend(&text, " %c", i, " = constant u8[16777216]{1}");
    return ParseGraph(text + " return %x }");
  };
  EXPECT_OK(fills(64));
  EXPECT_ERROR(fills(65), "1073741824 in all");
}

TEST(Limits, ALoopThatPlainlyNeverEndsIsRefusedAtOnce) {
  int calls = 0;
  const Evaluator evaluator(KernelRegistry::Standard(), 1, nullptr, [&](const Progress&) {
    ++calls;
    return absl::OkStatus();
  });
  constexpr const char* kWhile = "i64{9223372036854775807}, bool{true}";
  for (const Graph& graph : {LoopGraph("i64{1000001}, _", "%soon"), LoopGraph(kWhile, "%go"),
                             LoopGraph("_, bool{true}", "bool{true}")}) {
    EXPECT_ERROR(evaluator.Run(graph, {}), "limit of 1000000 trips");
  }
  EXPECT_LT(calls, 10);
  ASSERT_OK_AND_ASSIGN(const Tensors results, evaluator.Run(LoopGraph(kWhile, "%soon"), {}));
  EXPECT_EQ(results[0].Integer(0), 1000);
}

}  // namespace
}  // namespace lowbit
