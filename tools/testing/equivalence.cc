#include "lowbit/tools/testing/equivalence.h"

#include <algorithm>
#include <cmath>

#include "absl/algorithm/container.h"
#include "absl/strings/str_join.h"
#include "lowbit/ir/ops/boundary.h"
#include "lowbit/ir/ops/elementwise.h"
#include "lowbit/ir/ops/quantization.h"
#include "lowbit/passes/audit.h"
#include "lowbit/passes/quantization/layer.h"
#include "lowbit/passes/quantization/param.h"

namespace lowbit {
namespace {

constexpr int kNoisyRuns = 64;
constexpr double kUsualSpan = 16;  // The width of a typical grid, where there is none to see.
constexpr int kSpareVariants = 7;  // The original may not run with every dynamic extent.

// Some tens of units in the last place of f32, or a few of a narrower type.
double RelativeNoise(ElementType type) {
  if (type == ElementType::kF16) return 0x1p-10;
  return type == ElementType::kBF16 ? 0x1p-7 : 0x1p-19;
}

bool IsReal(ElementType type) { return IsFloat(type) && BitWidth(type) > 8; }

double Largest(const Tensor& tensor) {
  double largest = 0;
  for (const double value : tensor.ToReals()) {
    if (std::isfinite(value)) largest = std::max(largest, std::abs(value));
  }
  return largest;
}

double Distance(double a, double b) {
  if (a == b || (std::isnan(a) && std::isnan(b))) return 0;
  return std::isfinite(a - b) ? std::abs(a - b) : HUGE_VAL;
}

// Disturbs each step of a run by as much as another order of float operations could.
class Noise {
 public:
  // Every disturbance has the sign of `direction`, or a random one if that is 0. With `even`, all
  // have full size, which finds the ties of a grid that is taken from the extremes of the data.
  Noise(const Graph& graph, const Evaluator& evaluator, Random& random, int direction, bool even)
      : graph_(graph),
        evaluator_(evaluator),
        random_(random),
        direction_(direction),
        even_(even),
        values_(graph.value_capacity()),
        spans_(graph.value_capacity()) {}

  absl::Status operator()(NodeId node, Tensors& results) {
    Tensors inputs;
    for (const ValueId input : graph_.inputs(node)) {
      inputs.push_back(input == kNoValue ? Tensor() : values_[Index(input)]);
    }
    const Op& op = graph_.op(node);
    if (const std::optional<double> span = InputSpan(op, inputs)) {
      const ElementType type = inputs[0].element();
      inputs[0] = Disturb(inputs[0], IsReal(type) ? type : ElementType::kF32, *span);
      LOWBIT_ASSIGN_OR_RETURN(results, evaluator_.Apply(op, inputs));
    }
    for (int i = 0; i < std::ssize(results); ++i) {
      const int value = Index(graph_.output(node, i));
      if (IsReal(results[i].element()) && !inputs.empty()) {
        spans_[value] = std::max(Largest(results[i]), OutputSpan(node, inputs));
        results[i] = Disturb(results[i], results[i].element(), spans_[value]);
      }
      values_[value] = results[i];
    }
    return absl::OkStatus();
  }

 private:
  // For an op that rounds to a grid: the size of the terms that decide where its input falls.
  static std::optional<double> InputSpan(const Op& op, const Tensors& inputs) {
    if (op.As<FakeQuantize>() != nullptr) return std::max(Largest(inputs[1]), Largest(inputs[2]));
    if (op.As<Quantize>() != nullptr) return Largest(inputs[1]) * (1 + LargestZero(inputs));
    return op.As<FakeConvert>() != nullptr ? std::optional(0.0) : std::nullopt;
  }

  // The size of the terms that may cancel in the result.
  double OutputSpan(NodeId node, const Tensors& inputs) const {
    const Op& op = graph_.op(node);
    // What an op selects may be zeros, which a zero point has to cancel all the same.
    if (op.moves_data() || op.As<Clamp>() != nullptr || op.name() == kRelu.name()) {
      return spans_[Index(graph_.input(node, 0))];
    }
    if (op.As<ReadState>() != nullptr) return Largest(inputs[0]) == 0 ? kUsualSpan : 0;
    if (op.As<FakeQuantize>() != nullptr) return std::max(Largest(inputs[3]), Largest(inputs[4]));
    if (op.As<ScaleShift>() != nullptr) return LargestZero(inputs);
    if (op.name() == kAdd.name() || op.name() == kSubtract.name()) return Largest(inputs[1]);
    if (op.As<Convert>() != nullptr) return LargestCode(inputs[0]);
    if (op.As<Dequantize>() == nullptr) return 0;
    return Largest(inputs[1]) * std::max(LargestCode(inputs[0]), LargestZero(inputs));
  }

  // Narrow codes may be shifted to anywhere in their type.
  static double LargestCode(const Tensor& codes) {
    const bool narrow = IsInteger(codes.element()) && BitWidth(codes.element()) <= 16;
    return std::max(Largest(codes), narrow ? RangeOf(codes.element()).high : 0);
  }

  static double LargestZero(const Tensors& inputs) {
    return inputs.size() > 2 ? Largest(inputs[2]) : 0;
  }

  Tensor Disturb(const Tensor& tensor, ElementType type, double span) {
    // Below its least normal number, f16 rounds to a fixed step.
    const double least = type == ElementType::kF16 ? 0x1p-14 : 0;
    const double size = RelativeNoise(type) * std::max({span, Largest(tensor), least});
    std::vector<double> values = tensor.ToReals();
    for (double& value : values) {
      value += size * (even_ ? 1 : random_.Real(0.5, 1)) *
               (direction_ != 0 ? direction_ : random_.OneOf({-1, 1}));
    }
    return Tensor::FromReals(type, tensor.extents(), values);
  }

  const Graph& graph_;
  const Evaluator& evaluator_;
  Random& random_;
  int direction_;
  bool even_;
  Tensors values_;
  std::vector<double> spans_;
};

// An element in which the two graphs differ.
struct Difference {
  size_t output;  // Among those of all runs.
  int64_t element;
  double expected;
  double actual;
  double tolerance;
};

class EquivalenceCheck {
 public:
  EquivalenceCheck(const Graph& original, const Evaluator& evaluator,
                   const EquivalenceOptions& options)
      : original_(original), evaluator_(evaluator), options_(options) {}

  absl::Status Check(const Sample& sample, const Tensors& expected, const Tensors& actual) {
    differences_.clear();
    for (size_t output = 0; output < expected.size(); ++output) {
      if (expected[output].type() != actual[output].type()) {
        return Invalid(Describe(output), " was ", ToString(expected[output].type()), " and is ",
                       ToString(actual[output].type()));
      }
      Collect(output, expected[output], actual[output]);
    }
    if (options_.numerics != Exactness::kExact) DropThoseThatNoiseExplains(sample);
    if (differences_.empty() || (options_.only_finite && !StaysFinite(sample))) {
      return absl::OkStatus();
    }
    const Difference& first = differences_.front();
    return Invalid("element ", first.element, " of ", Describe(first.output), " was ",
                   first.expected, " and is ", first.actual, " (off by ",
                   Distance(first.expected, first.actual), "; ", differences_.size(),
                   " elements differ)", DescribeInputs(sample[first.output / OutputCount()]));
  }

 private:
  size_t OutputCount() const { return original_.results().size(); }

  std::string Describe(size_t output) const {
    return absl::StrCat("output ", original_.name(original_.results()[output % OutputCount()]),
                        " in run ", output / OutputCount() + 1);
  }

  std::string DescribeInputs(const Tensors& inputs) const {
    std::string text;
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (inputs[i].size() > 64) continue;
      absl::StrAppend(&text, "\ninput ",
                      original_.name(original_.output(original_.parameters()[i])), ": ",
                      absl::StrJoin(inputs[i].ToReals(), " "));
    }
    return text;
  }

  void Collect(size_t output, const Tensor& expected, const Tensor& actual) {
    double tolerance = 0;
    if (options_.numerics == Exactness::kLossy) {
      if (!options_.bounds) return;
      tolerance = (*options_.bounds)[output % OutputCount()];
    }
    if (options_.numerics != Exactness::kExact && IsReal(expected.element())) {
      tolerance += RelativeNoise(expected.element()) * Largest(expected);
    }
    for (int64_t i = 0; i < expected.size(); ++i) {
      if (Distance(expected.Real(i), actual.Real(i)) > tolerance) {
        differences_.push_back({output, i, expected.Real(i), actual.Real(i), tolerance});
      }
    }
  }

  bool StaysFinite(const Sample& sample) const {
    bool finite = true;
    const auto watch = [&](NodeId, Tensors& results) {
      for (const Tensor& result : results) {
        finite &= absl::c_all_of(result.ToReals(), [](double x) { return std::isfinite(x); });
      }
      return absl::OkStatus();
    };
    return RunSample(original_, sample, evaluator_, {.observe = watch}).ok() && finite;
  }

  void DropThoseThatNoiseExplains(const Sample& sample) {
    Random random(options_.seed);
    for (int run = 0; run < kNoisyRuns && !differences_.empty(); ++run) {
      const Noise noise(original_, evaluator_, random, run < 4 ? 1 - 2 * (run % 2) : 0,
                        run == 2 || run == 3);
      const absl::StatusOr<Tensors> noisy =
          RunSample(original_, sample, evaluator_, {.observe = noise});
      if (!noisy.ok()) continue;
      std::erase_if(differences_, [&](const Difference& one) {
        const Tensor& tensor = (*noisy)[one.output];
        // A few runs do not find the worst case, so allow half as much again.
        return one.element < tensor.size() &&
               Distance(one.expected, one.actual) <=
                   one.tolerance + 1.5 * Distance(one.expected, tensor.Real(one.element));
      });
    }
  }

  const Graph& original_;
  const Evaluator& evaluator_;
  const EquivalenceOptions& options_;
  std::vector<Difference> differences_;
};

std::string Interface(const Graph& graph) {
  std::string text;
  for (const NodeId node : graph.parameters()) {
    const ValueId input = graph.output(node);
    absl::StrAppend(&text, graph.name(input), ": ", ToString(graph.element(input)), " ");
  }
  text += "->";
  for (const NodeId node : graph.results()) absl::StrAppend(&text, " ", graph.name(node));
  return text;
}

absl::Status CheckExpected(const Graph& graph, const Tensors& outputs,
                           const NamedNumbers& expected) {
  for (const auto& entry : expected) {
    const auto& [name, numbers] = entry;
    const auto found = absl::c_find_if(
        graph.results(), [&](NodeId result) { return graph.name(result) == entry.first; });
    if (found == graph.results().end()) return Invalid("no output is named ", name);
    const Tensor& tensor = outputs[found - graph.results().begin()];
    const std::vector<double> values = tensor.ToReals();
    // Expected numbers are written with about five digits.
    const double tolerance =
        IsReal(tensor.element()) ? (1e-4 + RelativeNoise(tensor.element())) * Largest(tensor) : 0;
    bool agrees = numbers.size() == 1 || numbers.size() == values.size();
    for (size_t i = 0; agrees && i < values.size(); ++i) {
      agrees = Distance(values[i], numbers[i % numbers.size()]) <= tolerance;
    }
    if (!agrees) {
      return Invalid("output ", name, " is ", absl::StrJoin(values, " "), "; expected ",
                     absl::StrJoin(numbers, " "));
    }
  }
  return absl::OkStatus();
}

absl::Status CheckInputNames(const Graph& graph, const NamedNumbers& inputs) {
  for (const auto& entry : inputs) {
    const auto is_named = [&](NodeId node) {
      return graph.name(graph.output(node)) == entry.first;
    };
    if (absl::c_none_of(graph.parameters(), is_named)) {
      return Invalid("no input is named ", entry.first);
    }
  }
  return absl::OkStatus();
}

}  // namespace

Exactness NumericsOf(const PassLog& log) {
  Exactness weakest = Exactness::kExact;
  for (const PassLog::Applied& applied : log.applied)
    weakest = std::max(weakest, applied.exactness);
  return weakest;
}

std::optional<std::vector<double>> OutputBounds(const Graph& original, const PassLog& log) {
  const auto is_result = [&](const Use& use) {
    return original.Match<Result>(use.node) != nullptr;
  };
  std::vector<double> bounds(original.results().size());
  for (const PassLog::Applied& applied : log.applied) {
    if (applied.exactness != Exactness::kLossy) continue;
    bool placed = false;
    for (size_t i = 0; i < bounds.size() && applied.error_bound; ++i) {
      const ValueId value = original.input(original.results()[i], 0);
      if (absl::c_linear_search(applied.origins, OriginOf({}, original, value)) &&
          absl::c_all_of(original.uses(value), is_result)) {
        if (applied.unit == BoundUnit::kSteps && !IsInteger(original.element(value)))
          return std::nullopt;
        bounds[i] += applied.unit == BoundUnit::kSteps ? CodesApart(*applied.error_bound)
                                                       : *applied.error_bound;
        placed = true;
      }
    }
    if (!placed) return std::nullopt;
  }
  return bounds;
}

absl::Status CheckEquivalent(const Graph& original, const Graph& rewritten,
                             const Evaluator& evaluator, const EquivalenceOptions& options) {
  if (Interface(original) != Interface(rewritten)) {
    return Invalid("the graph was ", Interface(original), " and is ", Interface(rewritten));
  }
  LOWBIT_RETURN_IF_ERROR(CheckInputNames(original, options.inputs));
  Random random(options.seed);
  EquivalenceCheck comparison(original, evaluator, options);
  absl::Status obstacle;
  int done = 0;
  for (int variant = 0; done < options.samples && variant < options.samples + kSpareVariants;
       ++variant) {
    LOWBIT_ASSIGN_OR_RETURN(const Sample sample, MakeSample(original, options.inputs,
                                                            options.seed - 1 + variant, random));
    const absl::StatusOr<Tensors> expected = RunSample(original, sample, evaluator);
    obstacle.Update(expected.status());
    if (!expected.ok()) continue;
    const absl::StatusOr<Tensors> actual = RunSample(rewritten, sample, evaluator);
    LOWBIT_RETURN_IF_ERROR(Within("the rewritten graph does not run", actual.status()));
    LOWBIT_RETURN_IF_ERROR(comparison.Check(sample, *expected, *actual));
    if (done++ > 0) continue;
    LOWBIT_RETURN_IF_ERROR(Within("before", CheckExpected(original, *expected, options.expected)));
    if (options.numerics == Exactness::kLossy) continue;
    LOWBIT_RETURN_IF_ERROR(Within("after", CheckExpected(rewritten, *actual, options.expected)));
  }
  return done > 0 ? absl::OkStatus() : Within("the original graph does not run", obstacle);
}

}  // namespace lowbit
