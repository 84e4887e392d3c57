// Running a model on many samples.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "lowbit/kernels/evaluator.h"

namespace lowbit {

struct DataSetOptions {
  // The right class for each row of scores of the first output. May be null.
  Tensor labels;
  // If false, nothing that grows with the number of samples is held.
  bool keep_outputs = true;
  Values watched;  // Other values of the graph to keep.
};

struct Accuracy {
  int64_t right = 0;
  int64_t total = 0;
};

// Of a layer with a narrow accumulator, outside any body.
struct LayerOverflows {
  std::string layer;
  int64_t overflows = 0;  // Results that differ from the exact sum.
  int64_t sums = 0;
};

struct DataSetRun {
  int64_t runs = 0;
  // Those of all runs, stacked as the inputs were: along a new axis, or else along their first.
  NamedTensors outputs;
  Tensors watched;
  std::optional<Accuracy> top1;  // If there were labels.
  std::vector<LayerOverflows> overflows;
};

// Runs `graph` once if `inputs` fit it. If they are stacks of samples, along a new leading axis or
// a batch axis of fixed extent, each thread runs one at a time; a graph with state runs them in
// order. They may be in any type that FitInputs converts.
absl::StatusOr<DataSetRun> RunDataSet(const Graph& graph, const NamedTensors& inputs,
                                      const Evaluator& evaluator,
                                      const DataSetOptions& options = {});

// The accuracy and the overflows, a line each.
std::string Summary(const DataSetRun& run);

}  // namespace lowbit
