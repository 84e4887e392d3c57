// Spoils lowered graphs in small ways, and expects verification to say where.
#include <iostream>

#include "lowbit/ir/patch.h"
#include "lowbit/passes/analysis/ranges.h"
#include "lowbit/passes/analysis/verify.h"
#include "lowbit/passes/verify/checkpoints.h"
#include "lowbit/tests/support/network.h"

namespace lowbit {
namespace {

struct Mutant {
  std::string what;
  Graph graph;
  // Whether it is in how codes are clamped or decoded, which is part of the layer that reads them.
  bool after_rounding = false;
};

// One code by 1, or one real by 1%.
Tensor Spoilt(const Tensor& tensor, Random& random) {
  std::vector<double> values = tensor.ToReals();
  double& value = values[random.Integer(0, tensor.size() - 1)];
  if (IsFloat(tensor.element())) {
    value *= 1.01;
  } else {
    value += value < RangeOf(tensor.element()).high ? 1 : -1;
  }
  return Tensor::FromReals(tensor.element(), tensor.extents(), values);
}

// Spoils each weight, scale, zero point, limit and fill value, and drops each Relu.
std::vector<Mutant> MutantsOf(const Graph& graph, Random& random) {
  std::vector<Mutant> mutants;
  for (const NodeId node : graph.Order()) {
    const Op& op = graph.op(node);
    const auto add = [&](const std::string& what, absl::FunctionRef<ValueId(Patch&)> build,
                         bool after_rounding = false) {
      Mutant mutant = {absl::StrCat(what, " of ", graph.Label(node), " (", op.name(), ")"), graph,
                       after_rounding};
      Patch patch(mutant.graph);
      patch.Replace(graph.output(node), build(patch));
      if (mutant.graph.Apply(std::move(patch)).ok()) mutants.push_back(std::move(mutant));
    };
    if (op.name() == "relu" || op.name() == "maximum" || op.name() == "clamp") {
      add("loss", [&](Patch&) { return graph.input(node, 0); });
    }
    if (const auto* quantize = op.As<Quantize>(); quantize && quantize->low) {
      Quantize unclamped = *quantize;
      unclamped.low.reset();
      add("lower limit",
          [&](Patch& patch) { return patch.AddInPlaceOf(node, unclamped, graph.inputs(node)); });
    }
    for (int port = 0; port < std::ssize(graph.inputs(node)); ++port) {
      const Tensor* constant = graph.constant(graph.input(node, port));
      if (constant == nullptr || constant->element() == ElementType::kI64) continue;
      const bool decodes =
          port >= 3 && op.As<FakeQuantize>() && !Ranges(graph).Codes(graph.output(node));
      add(
          absl::StrCat("operand ", port),
          [&](Patch& patch) {
            Values inputs(graph.inputs(node).begin(), graph.inputs(node).end());
            inputs[port] = patch.Constant(Spoilt(*constant, random));
            return patch.AddInPlaceOf(node, op, inputs);
          },
          op.As<Clamp>() || decodes);
    }
  }
  return mutants;
}

// The results of each quantizer, then the output.
Tensors CodesOf(const Graph& graph, const Tensor& input, const Evaluator& evaluator) {
  Tensors codes;
  const auto observe = [&](NodeId node, Tensors& results) {
    if (MakesCodes(graph, node)) codes.push_back(results[0]);
    // A Relu that follows a requantized layer clamps its codes.
    if (graph.Match<Clamp>(node) && BitWidth(results[0].element()) == 8) codes.back() = results[0];
    return absl::OkStatus();
  };
  codes.push_back(evaluator.Run(graph, {input}, {.observe = observe}).value()[0]);
  return codes;
}

// Lowers one network for each target and each of `forms`, which say whether it has intervals.
void ExpectCaught(double share, ElementType real, std::initializer_list<bool> forms) {
  const Evaluator evaluator;
  Random random(5);
  int changed = 0;
  int caught = 0;
  int located = 0;
  std::string misses;
  for (const char* target : {"generic", "onnx", "openvino"}) {
    for (const bool intervals : forms) {
      const Network network(random.Integer(1, 1000), intervals, real);
      const Lowered lowered = Lower(network.graph(), target);
      const Tensor input = RandomTensor(random, real, {2, 3, 8, 8}, {-3, 3});
      VerifyOptions options = {.samples = {{{"x", input}}}, .log = &lowered.report.log};
      // In f16, Verify rounds otherwise than the run below, so a slight fault flips other codes.
      while (real == ElementType::kF16 && std::ssize(options.samples) < options.seeded_samples) {
        options.samples.push_back({{"x", RandomTensor(random, real, input.extents(), {-3, 3})}});
      }
      ASSERT_EQ(lowered.report.float_layers(), 0);
      ASSERT_OK_AND_ASSIGN(const Verification sound,
                           Verify(network.graph(), lowered.graph, evaluator, options));
      ASSERT_EQ(sound.verdict(), Verification::Verdict::kPassed) << target << ToString(sound);
      const Tensors expected = CodesOf(lowered.graph, input, evaluator);
      ASSERT_EQ(expected.size(), network.layers().size() + 1) << target;

      for (const Mutant& mutant : MutantsOf(lowered.graph, random)) {
        const Tensors found = CodesOf(mutant.graph, input, evaluator);
        const size_t first = std::ranges::mismatch(expected, found).in1 - expected.begin();
        if (first == expected.size()) continue;
        ++changed;
        ASSERT_OK_AND_ASSIGN(const Verification result,
                             Verify(network.graph(), mutant.graph, evaluator, options));
        const size_t reader = first + (mutant.after_rounding ? 1 : 0);
        const std::string& layer = network.layers()[std::min(reader, network.layers().size() - 1)];
        caught += result.divergence ? 1 : 0;
        if (result.divergence && result.divergence->layer == layer) {
          ++located;
        } else {
          absl::StrAppend(&misses, target, intervals ? " with intervals: " : ": ", mutant.what,
                          " in ", layer, ": ", ToString(result));
        }
      }
    }
  }
  std::cout << changed << " mutants changed a value, " << caught << " were caught, " << located
            << " at their layer\n";
  EXPECT_GT(changed, 90 * std::ssize(forms));
  EXPECT_GE(caught, share * changed);
  EXPECT_GE(located, share * changed) << misses;
}

TEST(Mutation, NearlyEveryChangeIsCaughtAtItsLayer) {
  ExpectCaught(0.99, ElementType::kF32, {false, true});
}

TEST(Mutation, InHalfPrecisionToo) { ExpectCaught(0.99, ElementType::kF16, {false, false}); }

// Limits in f16 give a zero point only to within a twentieth of a step, which lowering rounds away.
// A change of one weight or bias can be smaller than that.
TEST(Mutation, MostAreCaughtUnderLimitsInHalfPrecision) {
  ExpectCaught(0.95, ElementType::kF16, {true});
}

}  // namespace
}  // namespace lowbit
