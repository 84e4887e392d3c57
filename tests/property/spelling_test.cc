// Spells random quantizers in random ways before a MatMul, and lowers them. LOWBIT_PROPERTY_COUNT
// and LOWBIT_PROPERTY_SEED choose the spellings.
#include <gtest/gtest.h>

#include <cmath>

#include "lowbit/ir/formats/text/text.h"
#include "lowbit/ir/ops/contraction.h"
#include "lowbit/ir/ops/quantization.h"
#include "lowbit/passes/pipeline.h"
#include "lowbit/tests/support/random_spelling.h"

namespace lowbit {
namespace {

constexpr int64_t kTerms = 6;
constexpr int kDefaultSpellings = 300;

struct SpeltLayer {
  Graph layer;
  Graph codes;  // Gives the quantizer's codes as its arithmetic computes them.
  Tensor input;
};

// Each tie with the floats beside it, and some values of any size.
Tensor InputsAround(const std::vector<double>& ties, Random& random) {
  std::vector<double> values;
  for (const double tie : ties) {
    const auto x = static_cast<float>(tie);
    values.insert(values.end(), {x, std::nextafter(x, -HUGE_VALF), std::nextafter(x, HUGE_VALF)});
  }
  // Multiples of a half are ties under a scale that is computed from them.
  while (values.size() < ties.size() * 3 + 20 * kTerms || values.size() % kTerms != 0) {
    values.push_back(random.Chance(0.7) ? std::round(random.Real(-8, 8)) / 2 : random.Real(-9, 9));
  }
  return Tensor::FromReals(ElementType::kF32, {std::ssize(values) / kTerms, kTerms}, values);
}

SpeltLayer SpellLayer(uint64_t seed, Flaw flaw) {
  Random random(seed);
  SpeltLayer result;
  Draft d(result.layer, random, ElementType::kF32);
  const ValueId x = d.Input(d.real, {random.OneOf({Dim(), Dim::Named("N")}), kTerms});
  const SpeltQuantizer quantizer = SpellQuantizer(d, x, flaw);
  result.codes = result.layer;
  GraphBuilder(result.codes).Output("codes", quantizer.codes);
  const ValueId codes = d.Codes(ElementType::kI8, {kTerms, 3});
  d.Output(d.Add(MatMul{},
                 {quantizer.real, d.Add(Dequantize{}, {codes, d.RealConstant({3}, 0.01, 0.02)})}));
  EXPECT_TRUE(d.builder.status().ok()) << d.builder.status();
  result.layer.RemoveUnusedNodes();
  result.input = InputsAround(quantizer.ties, random);
  return result;
}

class SpellingTest : public testing::Test {
 protected:
  static void ForEachSeed(absl::FunctionRef<void(uint64_t)> check) {
    const int64_t first = FromEnvironment("LOWBIT_PROPERTY_SEED", 1);
    const int64_t count = FromEnvironment("LOWBIT_PROPERTY_COUNT", kDefaultSpellings);
    for (int64_t seed = first; seed < first + count && !HasFailure(); ++seed) check(seed);
  }

  std::vector<double> Output(const Graph& graph, const Tensor& input) const {
    return pipeline_.evaluator().Run(graph, {input}).value().back().ToReals();
  }

  void ExpectSameOutput(const SpeltLayer& spelt, const Graph& lowered) const {
    const std::vector<double> expected = Output(spelt.layer, spelt.input);
    const std::vector<double> found = Output(lowered, spelt.input);
    for (size_t i = 0; i < expected.size(); ++i) ASSERT_NEAR(found[i], expected[i], 1e-4);
  }

  // What the integer MatMul of `lowered` reads, in the order of the input's elements.
  std::vector<double> CodesRead(Graph lowered, const Tensor& input) const {
    for (const NodeId node : lowered.Order()) {
      if (!lowered.Match<MatMul>(node)) continue;
      ValueId codes = lowered.input(node, 0);
      while (lowered.op(lowered.producer(codes)).moves_data()) {
        codes = lowered.input(lowered.producer(codes), 0);
      }
      GraphBuilder(lowered).Output("codes", codes);
      break;
    }
    return Output(lowered, input);
  }

  const Pipeline pipeline_{Registry::Standard(), 1};
  const PassOptions options_{BuiltinTarget("generic").value()};
};

TEST_F(SpellingTest, EachQuantizerLowersWithItsOwnCodes) {
  ForEachSeed([&](uint64_t seed) {
    const SpeltLayer spelt = SpellLayer(seed, Flaw::kNone);
    Graph lowered = spelt.layer;
    const absl::StatusOr<Report> report = pipeline_.Lower(lowered, options_);
    SCOPED_TRACE(absl::StrCat("seed ", seed, "\n", PrintGraph(spelt.layer), PrintGraph(lowered)));
    ASSERT_TRUE(report.ok()) << report.status();
    ASSERT_EQ(report->integer_layers(), 1) << report->layers.front().why.reason;
    ExpectSameOutput(spelt, lowered);

    // Codes may be numbered from another start, or in reverse.
    const std::vector<double> expected = Output(spelt.codes, spelt.input);
    const std::vector<double> found = CodesRead(lowered, spelt.input);
    ASSERT_EQ(found.size(), expected.size());
    for (size_t i = 0; i < found.size(); ++i) {
      ASSERT_EQ(std::abs(found[i] - found[0]), std::abs(expected[i] - expected[0]))
          << "at " << spelt.input.Real(static_cast<int64_t>(i));
    }
  });
}

TEST_F(SpellingTest, NearMissesStayFloat) {
  ForEachSeed([&](uint64_t seed) {
    constexpr int kFlaws = static_cast<int>(Flaw::kGradientOfAnother);
    const SpeltLayer spelt = SpellLayer(seed, static_cast<Flaw>(1 + seed % kFlaws));
    Graph lowered = spelt.layer;
    const absl::StatusOr<Report> report = pipeline_.Lower(lowered, options_);
    SCOPED_TRACE(absl::StrCat("seed ", seed, "\n", PrintGraph(spelt.layer), PrintGraph(lowered)));
    ASSERT_TRUE(report.ok()) << report.status();
    EXPECT_EQ(report->integer_layers(), 0);
    ExpectSameOutput(spelt, lowered);
  });
}

}  // namespace
}  // namespace lowbit
