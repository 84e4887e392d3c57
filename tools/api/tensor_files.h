// The inputs and outputs of a run, as NumPy's files.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "lowbit/kernels/evaluator.h"

namespace lowbit {

// Each argument is NAME=FILE, FILE.npz, or just FILE.npy if the graph needs only one input. The
// tensors are as FitInputs leaves them. `paths` gains the files that are read.
absl::StatusOr<NamedTensors> LoadInputs(const Graph& graph,
                                        const std::vector<std::string>& arguments,
                                        std::vector<std::string>* paths = nullptr);

// Converts floats to the float type of their input, and integers to its integer type. Fails on a
// value that is out of that type's range.
absl::StatusOr<NamedTensors> FitInputs(const Graph& graph, NamedTensors inputs);

struct SaveTensorsOptions {
  std::vector<std::string> inputs;  // Files that must not be overwritten, the model first.
  ProgressCallback progress;
};

// The file in `folder` for each name, with `_` for each character that is unsafe there. Fails if
// one is among `inputs`.
absl::StatusOr<std::map<std::string, std::string>> TensorPaths(
    std::vector<std::string> names, const std::string& folder,
    absl::Span<const std::string> inputs);

// Writes each tensor into `folder`, which it makes if need be, and returns their TensorPaths.
absl::StatusOr<std::map<std::string, std::string>> SaveTensors(
    const NamedTensors& tensors, const std::string& folder, const SaveTensorsOptions& options = {});

}  // namespace lowbit
