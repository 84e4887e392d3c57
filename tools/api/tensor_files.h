// The inputs and outputs of a run, as NumPy's files.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "lowbit/ir/formats/file.h"
#include "lowbit/kernels/evaluator.h"

namespace lowbit {

// Each argument is NAME=FILE, FILE.npz, or just FILE.npy if the graph needs only one input. The
// tensors are as FitInputs leaves them. `paths` gains the files that are read.
absl::StatusOr<NamedTensors> LoadInputs(const Graph& graph,
                                        const std::vector<std::string>& arguments,
                                        std::vector<std::string>* paths = nullptr);

// The same, but in the types of the files. `read_file` opens those that are not archives.
absl::StatusOr<NamedTensors> ReadInputs(const Graph& graph,
                                        const std::vector<std::string>& arguments,
                                        std::vector<std::string>* paths,
                                        const FileReader& read_file);

// A .npy file, or of a .npz file the array named "labels" or its only one.
absl::StatusOr<Tensor> LoadLabels(const std::string& path);

// Converts floats to the float type of their input, and integers to its integer type. Fails on a
// value that is out of that type's range.
absl::StatusOr<NamedTensors> FitInputs(const Graph& graph, NamedTensors inputs);
// The same for one of the graph's parameters.
absl::StatusOr<Tensor> FitInput(const Graph& graph, NodeId parameter, const Tensor& tensor);

struct SaveTensorsOptions {
  std::vector<std::string> inputs;  // Files that must not be overwritten, the model first.
  ProgressCallback progress;
};

// The file in `folder` for each name, with `_` for each character that is unsafe there. Fails if
// one is among `inputs`.
absl::StatusOr<std::map<std::string, std::string>> TensorPaths(
    std::vector<std::string> names, const std::string& folder, absl::Span<const std::string> inputs,
    absl::string_view extension = ".npy");

absl::Status MakeFolder(const std::string& folder);

// Writes each tensor into `folder`, which it makes if need be, and returns their TensorPaths.
absl::StatusOr<std::map<std::string, std::string>> SaveTensors(
    const NamedTensors& tensors, const std::string& folder, const SaveTensorsOptions& options = {});

}  // namespace lowbit
