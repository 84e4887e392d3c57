// Lowers random graphs for every target. LOWBIT_PROPERTY_COUNT says how many, and
// LOWBIT_PROPERTY_SEED is the seed of the first. Failures are printed as small golden cases.
#include <gtest/gtest.h>

#include <iostream>
#include <set>

#include "absl/algorithm/container.h"
#include "absl/strings/str_join.h"
#include "lowbit/ir/formats/onnx/onnx.h"
#include "lowbit/ir/formats/openvino/openvino.h"
#include "lowbit/ir/formats/text/text.h"
#include "lowbit/ir/ops/boundary.h"
#include "lowbit/ir/verifier.h"
#include "lowbit/passes/analysis/verify.h"
#include "lowbit/passes/audit.h"
#include "lowbit/passes/pipeline.h"
#include "lowbit/passes/quantization/layer.h"
#include "lowbit/passes/quantization/param.h"
#include "lowbit/tests/support/random_graph.h"
#include "lowbit/tools/testing/equivalence.h"

namespace lowbit {
namespace {

constexpr int kDefaultCount = 25;
constexpr int kCountThatFiresAll = 10000;
constexpr int kMostFailures = 200;
constexpr double kMostSkipped = 0.15;  // The share of checks that may end without a verdict.

using Names = std::vector<std::string>;

enum class Property : uint8_t { kKeepsFunction, kSettles, kVerifies, kExports };

// One way to rewrite a graph.
struct Plan {
  std::string target;  // As a golden case names it.
  PassOptions options;
  Names run;  // Single rewrites, or none for a whole lowering.
};

// Profiles that the built-in ones do not cover.
// NOLINTBEGIN(bugprone-suspicious-missing-comma)
constexpr absl::string_view kOtherTargets[] = {
    R"({"version": 1, "name": "short", "base": "thresholds", "accumulator_bits": 12, )"
    R"("overflow": "saturate"})",
    R"({"version": 1, "name": "plain", "base": "generic"})",
    R"({"version": 1, "name": "reals", "base": "generic", "update_precisions": false})",
    R"({"version": 1, "name": "narrow", "base": "generic", "dequantize": "dequantize", )"
    R"("activation_types": ["i8"], "ops": [{"names": ["matmul", "convolution", "deconvolution"], )"
    R"("ports": [{"types": ["i8"], "granularity": "per-tensor", "zero_points": "none"}, )"
    R"({"types": ["i8"], "zero_points": "none"}]}]})",
    R"({"version": 1, "name": "fp8", "base": "generic", "ops": [{"names": ["matmul", "convolution"], )"
    R"("ports": [{"types": ["u8", "f8e4m3", "f8e5m2"]}, {"types": ["i8", "f8e4m3"]}]}]})",
};
// NOLINTEND(bugprone-suspicious-missing-comma)

// Rebuilds `graph` with `replacement` in place of `value`, and with just `output` if there is one.
// A new input stands in for kNoValue.
Graph Simplified(Graph graph, ValueId value, ValueId replacement, ValueId output) {
  GraphBuilder builder(graph);
  if (value != kNoValue && replacement == kNoValue) {
    replacement = builder.Input(absl::StrCat("cut", Index(value)), graph.type(value));
  }
  const std::vector<NodeId> old = graph.Order();
  if (output != kNoValue) builder.Output("y", output);
  Patch patch(graph);
  if (value != kNoValue) patch.Replace(value, replacement);
  for (const NodeId node : old) {
    if (output != kNoValue && graph.output_count(node) == 0) patch.Remove(node);
  }
  EXPECT_TRUE(graph.Apply(std::move(patch)).ok());
  return graph;
}

std::vector<Graph> SimplerGraphs(const Graph& graph) {
  std::vector<Graph> simpler;
  for (const NodeId node : graph.Order()) {
    if (graph.inputs(node).empty() || graph.output_count(node) == 0) continue;
    const ValueId value = graph.output(node);
    const ValueId input = graph.inputs(node)[0];
    simpler.push_back(Simplified(graph, kNoValue, kNoValue, value));
    simpler.push_back(Simplified(graph, value, kNoValue, kNoValue));
    if (graph.type(input) == graph.type(value)) {
      simpler.push_back(Simplified(graph, value, input, kNoValue));
    }
  }
  return simpler;
}

absl::StatusOr<Model> ThroughOnnx(const Model& model) {
  LOWBIT_ASSIGN_OR_RETURN(const EncodedModel encoded, EncodeOnnx(model, "model.onnx"));
  return DecodeOnnx(Share(encoded.files.back().ToString(1)), "");
}

absl::StatusOr<Model> ThroughOpenVino(const Model& model) {
  LOWBIT_ASSIGN_OR_RETURN(const EncodedModel encoded, EncodeOpenVino(model, "model.xml"));
  return DecodeOpenVino(encoded.files.back().ToString(1), Share(encoded.files.front().ToString(1)),
                        "model.xml");
}

// Once another rewrite has been at a node, its label may also be that of new nodes before it.
std::optional<std::vector<double>> BoundsOf(const Graph& graph, const PassLog& log) {
  std::set<std::string> rewritten;
  for (const PassLog::Applied& applied : log.applied) {
    const bool first = rewritten.insert(applied.node).second;
    if (!first && applied.exactness == Exactness::kLossy) return std::nullopt;
  }
  return OutputBounds(graph, log);
}

bool LosesWithoutBound(const PassLog& log) {
  return std::ranges::any_of(log.applied, [](const PassLog::Applied& applied) {
    return applied.exactness == Exactness::kLossy && !applied.error_bound;
  });
}

int OpCount(const Graph& graph) {
  return graph.node_count() - static_cast<int>(graph.parameters().size());
}

// What a failure starts with, which a smaller graph must keep.
absl::string_view KindOf(const absl::Status& status) {
  return status.message().substr(0, status.message().find(':'));
}

class LoweringPropertyTest : public testing::Test {
 protected:
  LoweringPropertyTest() {
    for (const std::string& name : BuiltinTargetNames()) {
      Plan plan = {name, {BuiltinTarget(name).value()}};
      builtin_.push_back(plan);
      // Values can be compared closely only without the rewrites that lose by design.
      for (const std::string& allowed : plan.options.target.allow) {
        if (pipeline_.registry().FindRewrite(allowed)->exactness == Exactness::kLossy) {
          plan.options.skip.push_back(allowed);
        }
      }
      if (!plan.options.skip.empty()) builtin_.push_back(plan);
    }
    for (const absl::string_view json : kOtherTargets) {
      others_.push_back({std::string(json), {ParseTarget(json).value()}});
    }
  }

  // Every built-in target, another with unusual rewrites, and some rewrites on their own.
  std::vector<Plan> Plans(uint64_t seed) const {
    Random random(~seed);
    const auto any_of = [&](const std::vector<Plan>& plans) {
      return plans[random.Integer(0, std::ssize(plans) - 1)];
    };
    Plan unusual = any_of(random.Chance(0.7) ? others_ : builtin_);
    Plan single = any_of(random.Chance(0.3) ? others_ : builtin_);
    const bool lossy = random.Chance(0.3);
    for (const Rewrite& rewrite : pipeline_.registry().rewrites) {
      const bool is_lossy = rewrite.exactness == Exactness::kLossy;
      const bool wanted = is_lossy ? lossy : rewrite.optional && rewrite.stage != Stage::kSpell;
      if (wanted && random.Chance(0.3)) unusual.options.allow.push_back(rewrite.name);
      if (!is_lossy && random.Chance(0.6)) single.run.push_back(rewrite.name);
    }
    std::vector<Plan> plans = builtin_;
    plans.insert(plans.end(), {unusual, single});
    return plans;
  }

  absl::StatusOr<PassLog> Rewritten(Graph& graph, const Plan& plan) const {
    if (!plan.run.empty()) return pipeline_.RunRewrites(graph, plan.run, plan.options);
    LOWBIT_ASSIGN_OR_RETURN(Report report, pipeline_.Lower(graph, plan.options));
    return std::move(report.log);
  }

  absl::Status Skip(const std::string& why) const {
    ++skipped_[why];
    return absl::OkStatus();
  }

  absl::Status CheckSettled(Graph lowered, const Plan& plan) const {
    const std::string text = PrintGraph(lowered);
    LOWBIT_ASSIGN_OR_RETURN(const Graph read, ParseGraph(text));
    if (PrintGraph(read) != text) return Invalid("text: it reads as\n", PrintGraph(read));
    // Only a target as it ships must settle: compose-quantizer, for one, undoes another rewrite.
    // So does lower-only-fused.
    if (!plan.run.empty() || !plan.options.allow.empty() || !plan.options.skip.empty() ||
        absl::c_linear_search(plan.options.target.allow, "lower-only-fused")) {
      return absl::OkStatus();
    }
    LOWBIT_ASSIGN_OR_RETURN(const PassLog log, Rewritten(lowered, plan));
    if (PrintGraph(lowered) == text) return absl::OkStatus();
    return Invalid("second lowering: it applies ", FiredIn(log), " and gives\n",
                   PrintGraph(lowered));
  }

  // Verify cuts graphs at their quantizers, so it can also hold lossy rewrites to their bounds.
  absl::Status CheckVerifies(const Graph& graph, const Graph& lowered, const PassLog& log) const {
    if (LosesWithoutBound(log)) return Skip("a lossy rewrite states no bound");
    const absl::StatusOr<Verification> result =
        Verify(graph, lowered, pipeline_.evaluator(),
               {.seeded_samples = 1, .allowed_steps = CodesApart(log), .log = &log});
    // An index may be out of range for every seeded input.
    if (!result.ok()) return Skip("the original does not run");
    if (result->verdict() == Verification::Verdict::kPassed) return absl::OkStatus();
    if (result->verdict() == Verification::Verdict::kIncomplete) return Skip("incomplete");
    return Invalid("verify: ", ToString(*result));
  }

  absl::Status CheckExports(const Graph& lowered, const Plan& plan, uint64_t seed) const {
    const bool onnx = plan.target == "onnx";
    const absl::StatusOr<Model> read = onnx ? ThroughOnnx({lowered}) : ThroughOpenVino({lowered});
    if (absl::IsUnimplemented(read.status())) return Skip("the format cannot hold it");
    if (!read.ok()) return Within(plan.target + " file", read.status());
    absl::Status status = CheckEquivalent(lowered, read->graph, pipeline_.evaluator(),
                                          {.only_finite = true, .samples = 2, .seed = seed});
    if (status.ok()) return status;
    return Invalid(plan.target, " values: ", status.message(), "\nIt reads as\n",
                   PrintGraph(read->graph));
  }

  absl::Status CheckResult(const Graph& graph, const Graph& lowered, const Plan& plan,
                           uint64_t seed, const PassLog& log) const {
    if (property_ == Property::kSettles) return CheckSettled(lowered, plan);
    if (property_ == Property::kVerifies) return CheckVerifies(graph, lowered, log);
    if (property_ == Property::kExports) return CheckExports(lowered, plan, seed);
    LOWBIT_RETURN_IF_ERROR(Within("structure", CheckGraph(lowered)));
    const EquivalenceOptions options = {.numerics = NumericsOf(log),
                                        .bounds = BoundsOf(graph, log),
                                        .only_finite = true,
                                        .samples = 2,
                                        .seed = seed};
    // The bounds that do not reach an output are left to PassesVerification.
    if (LosesWithoutBound(log)) ++skipped_["only types were compared"];
    return Within("values", CheckEquivalent(graph, lowered, pipeline_.evaluator(), options));
  }

  absl::Status Check(const Graph& graph, const Plan& plan, uint64_t seed, PassLog& log) const {
    Graph lowered = graph;
    absl::StatusOr<PassLog> result = Rewritten(lowered, plan);
    if (!result.ok()) return Within("rewriting", result.status());
    log = *std::move(result);
    const absl::Status status = CheckResult(graph, lowered, plan, seed, log);
    return status.ok() ? status : Invalid(status.message(), "\n--- after\n", PrintGraph(lowered));
  }

  bool Runs(const Graph& graph, uint64_t seed) const {
    const EquivalenceOptions options = {.numerics = Exactness::kExact, .samples = 1, .seed = seed};
    return CheckEquivalent(graph, graph, pipeline_.evaluator(), options).ok();
  }

  static std::string FiredIn(const PassLog& log) {
    std::set<std::string> names;
    for (const PassLog::Applied& applied : log.applied) names.insert(applied.rewrite);
    return absl::StrJoin(names, ",");
  }

  // Shrinks the graph and the list of rewrites for as long as they fail in the same way.
  void Shrink(Graph& graph, Plan& plan, uint64_t seed, absl::string_view kind) const {
    PassLog log;
    for (int size = 0; size != OpCount(graph);) {
      size = OpCount(graph);
      for (Graph& simpler : SimplerGraphs(graph)) {
        if (OpCount(simpler) < OpCount(graph) && KindOf(Check(simpler, plan, seed, log)) == kind &&
            Runs(simpler, seed)) {
          graph = std::move(simpler);
        }
      }
    }
    for (Names* names : {&plan.run, &plan.options.allow}) {
      for (const std::string& name : Names(*names)) {
        const Names all = *names;
        if (names != &plan.run || names->size() > 1) std::erase(*names, name);
        if (KindOf(Check(graph, plan, seed, log)) != kind) *names = all;
      }
    }
  }

  // Only the first failure of each kind and set of rewrites is shown.
  void ReportFailure(Graph graph, Plan plan, uint64_t seed, absl::string_view kind) {
    Shrink(graph, plan, seed, kind);
    PassLog log;
    const absl::Status status = Check(graph, plan, seed, log);
    if (!reported_.insert(absl::StrCat(kind, FiredIn(log))).second) return;
    ADD_FAILURE() << "=== seed_" << seed << "\n// " << kind << " after " << FiredIn(log)
                  << "\nrun: " << (plan.run.empty() ? "lower" : absl::StrJoin(plan.run, ","))
                  << "\ntarget: " << plan.target
                  << "\nskip: " << absl::StrJoin(plan.options.skip, ",")
                  << "\nallow: " << absl::StrJoin(plan.options.allow, ",") << "\n--- before\n"
                  << PrintGraph(graph) << status.message();
  }

  bool Passes(const Graph& graph, uint64_t seed) {
    for (const Plan& plan : Plans(seed)) {
      const bool has_format = plan.target == "onnx" || plan.target == "openvino";
      if (property_ == Property::kExports && !has_format) continue;
      PassLog log;
      ++checks_;
      if (const absl::Status status = Check(graph, plan, seed, log); !status.ok()) {
        ReportFailure(graph, plan, seed, KindOf(status));
        return false;
      }
    }
    return true;
  }

  void CheckAll(Property property) {
    property_ = property;
    const int64_t count = FromEnvironment("LOWBIT_PROPERTY_COUNT", kDefaultCount);
    uint64_t seed = FromEnvironment("LOWBIT_PROPERTY_SEED", 1);
    int failures = 0;
    for (; graphs_ < count && failures < kMostFailures; ++seed) {
      // A dynamic extent or an index may make a graph fail for every input.
      const Graph graph = RandomGraph(seed);
      if (!Runs(graph, seed)) continue;
      ++graphs_;
      if (!Passes(graph, seed)) ++failures;
    }
    std::cout << failures << " of " << graphs_ << " graphs failed; the next seed is " << seed
              << "\n";
    for (const auto& [why, skips] : skipped_) {
      std::cout << skips << " of " << checks_ << " checks had no verdict: " << why << "\n";
      EXPECT_LE(skips, kMostSkipped * checks_) << why;
    }
  }

  const Pipeline pipeline_{Registry::Standard(), 1};
  std::vector<Plan> builtin_;
  std::vector<Plan> others_;
  Property property_ = Property::kKeepsFunction;
  int64_t graphs_ = 0;
  int checks_ = 0;
  mutable std::map<std::string, int> skipped_;
  std::set<std::string> reported_;
};

TEST_F(LoweringPropertyTest, KeepsTheFunction) { CheckAll(Property::kKeepsFunction); }

// Otherwise no count of graphs would test that rewrite.
TEST_F(LoweringPropertyTest, ReachesEveryRewrite) {
  std::set<std::string> missing;
  for (const Rewrite& rewrite : pipeline_.registry().rewrites) missing.insert(rewrite.name);
  uint64_t seed = 0;
  while (!missing.empty() && ++seed <= kCountThatFiresAll) {
    const Graph graph = RandomGraph(seed);
    const std::vector<Plan> plans = Plans(seed);
    // To be quick, each graph gets one of the built-in targets, and the two plans of its own.
    for (const size_t index : {seed % builtin_.size(), builtin_.size(), builtin_.size() + 1}) {
      Graph lowered = graph;
      const PassLog log = Rewritten(lowered, plans[index]).value_or(PassLog());
      for (const PassLog::Applied& applied : log.applied) missing.erase(applied.rewrite);
      for (const PassLog::Note& note : log.notes) missing.erase(note.rewrite);
    }
  }
  std::cout << "It took " << seed << " graphs\n";
  EXPECT_EQ(absl::StrJoin(missing, " "), "");
}

TEST_F(LoweringPropertyTest, SettlesAndSurvivesAsText) { CheckAll(Property::kSettles); }

TEST_F(LoweringPropertyTest, PassesVerification) { CheckAll(Property::kVerifies); }

TEST_F(LoweringPropertyTest, SurvivesInTheFormatOfItsTarget) { CheckAll(Property::kExports); }

}  // namespace
}  // namespace lowbit
