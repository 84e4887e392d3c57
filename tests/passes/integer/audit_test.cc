#include "lowbit/passes/audit.h"

#include <gtest/gtest.h>

#include <cmath>
#include <numeric>

#include "lowbit/ir/formats/text/text.h"
#include "lowbit/passes/pipeline.h"
#include "lowbit/tests/support/expect.h"

namespace lowbit {
namespace {

constexpr absl::string_view kLayer = R"(graph(%q: u8[256,1]) {
  %x = dequantize(%q, f32{0.1}, u8{100})
  %w = dequantize(i8[1,2]{77, -31}, f32[2]{0.011, 0.0173})
  %s = matmul(%x, %w) @dense
  %b = add(%s, f32[2]{0.1234, -0.5})
  %y = quantize(%b, f32{0.09}, u8{120}) @codes
)";

const Pipeline& SharedPipeline() {
  static const Pipeline kPipeline(Registry::Standard(), 1);
  return kPipeline;
}

absl::StatusOr<IntegerAudit> Lower(Graph& graph, const Target& target) {
  LOWBIT_ASSIGN_OR_RETURN(const Report report, SharedPipeline().Lower(graph, {.target = target}));
  if (!report.integer_only) return Invalid("the report has no audit");
  return *report.integer_only;
}

// Each code lies within half a step, and the stated error, of the real value.
TEST(IntegerAuditTest, TheBoundHoldsForEveryInputAndEachWidth) {
  Ints all(256);
  std::iota(all.begin(), all.end(), 0);
  ASSERT_OK_AND_ASSIGN(Target target, BuiltinTarget("integer-only"));
  for (const auto rounding : {Rescale::Rounding::kHalfEven, Rescale::Rounding::kDouble}) {
    for (const int bits : {4, 8, 16, 32}) {
      target.rounding = rounding;
      target.multiplier_bits = bits;
      ASSERT_OK_AND_ASSIGN(Graph graph, ParseGraph(absl::StrCat(kLayer, "return %y }")));
      ASSERT_OK_AND_ASSIGN(const IntegerAudit audit, Lower(graph, target));
      ASSERT_EQ(audit.rescaled.size(), 1);
      EXPECT_EQ(audit.rescaled[0].name, "codes");
      EXPECT_EQ(audit.rescaled[0].layers, std::vector<std::string>{"dense"});
      ASSERT_OK_AND_ASSIGN(const Tensors codes,
                           SharedPipeline().evaluator().Run(
                               graph, {Tensor::FromIntegers(ElementType::kU8, {256, 1}, all)}));
      double worst = 0;
      for (int i = 0; i < 512; ++i) {
        const double x = (i / 2 - 100) * 0.1;  // NOLINT(bugprone-integer-division)
        const double real = i % 2 == 0 ? x * 77 * 0.011 + 0.1234 : x * -31 * 0.0173 - 0.5;
        const double steps = std::clamp(real / 0.09 + 120, 0.0, 255.0);
        worst = std::max(worst, std::abs(codes[0].Real(i) - steps));
      }
      EXPECT_LE(worst, 0.5 + audit.rescaled[0].error + 1e-4) << bits;
      EXPECT_LT(audit.rescaled[0].error, 0.02 + std::exp2(9 - bits)) << bits;
    }
  }
}

TEST(IntegerAuditTest, NamesTheFloatsBetweenQuantizersAndNoOthers) {
  ASSERT_OK_AND_ASSIGN(Graph graph, ParseGraph(absl::StrCat(kLayer, R"(
    %d = dequantize(%y, f32{0.09}, u8{120})
    %p = softmax(%d) {axis=1} @scores
    %z = quantize(%p, f32{0.004}) @last
    %e = dequantize(%z, f32{0.004})
    %t = tanh(%e)
    return %t })")));
  ASSERT_OK_AND_ASSIGN(const Target target, BuiltinTarget("integer-only"));
  ASSERT_OK_AND_ASSIGN(const IntegerAudit audit, Lower(graph, target));
  ASSERT_EQ(audit.float_nodes.size(), 2);
  EXPECT_EQ(audit.float_nodes[0].name, "scores");
  EXPECT_EQ(audit.float_nodes[0].reason, "scores (softmax) has no integer form here");
  EXPECT_EQ(audit.float_nodes[1].name, "last");
}

}  // namespace
}  // namespace lowbit
