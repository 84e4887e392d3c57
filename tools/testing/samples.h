// Seeded inputs, and runs of a graph on them.
#pragma once

#include <cstdint>
#include <map>
#include <random>
#include <string>
#include <vector>

#include "lowbit/kernels/evaluator.h"
#include "lowbit/passes/pipeline.h"

namespace lowbit {

// Gives the same numbers with every standard library, unlike the distributions of <random>.
class Random {
 public:
  explicit Random(uint64_t seed) : engine_(seed) {}

  // Both ends are included.
  int64_t Integer(int64_t low, int64_t high);
  double Real(double low, double high);
  bool Chance(double probability) { return Real(0, 1) < probability; }
  template <typename T>
  T OneOf(std::initializer_list<T> choices) {
    return choices.begin()[Integer(0, std::ssize(choices) - 1)];
  }

 private:
  std::mt19937_64 engine_;
};

// Elements by the name of an input or output. One number stands for all elements.
using NamedNumbers = std::map<std::string, std::vector<double>>;

// The inputs of consecutive runs, each in the order of the parameters.
using Sample = std::vector<Tensors>;

// One run, or several if the graph has state. `variant` picks the size of the values and of the
// dynamic extents. Inputs that are not `given` are random.
absl::StatusOr<Sample> MakeSample(const Graph& graph, const NamedNumbers& given, uint64_t variant,
                                  Random& random);

// The outputs of all runs, one after the other. State is reset before the last of several.
absl::StatusOr<Tensors> RunSample(const Graph& graph, const Sample& sample,
                                  const Evaluator& evaluator, RunOptions options = {});

}  // namespace lowbit
