#include "lowbit/tools/api/tensor_files.h"

#include <filesystem>
#include <set>

#include "absl/algorithm/container.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "lowbit/ir/formats/npy.h"
#include "lowbit/ir/formats/printable.h"
#include "lowbit/ir/ops/boundary.h"
#include "lowbit/passes/quantization/layer.h"
#include "lowbit/passes/targets/target.h"

namespace lowbit {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMaxStemLength = 200;

struct InputNames {
  explicit InputNames(const Graph& graph) {
    for (const NodeId node : graph.parameters()) {
      all.push_back(graph.name(graph.output(node)));
      if (!graph.Match<Parameter>(node)->fallback) required.push_back(all.back());
    }
  }

  absl::Status NamesNone(absl::string_view argument) const {
    return Invalid("'", argument, "' names no input; expected NAME=FILE, where NAME is one of: ",
                   absl::StrJoin(required, ", "));
  }

  std::vector<std::string> all;
  std::vector<std::string> required;
};

struct Argument {
  std::optional<std::string> name;
  std::string path;
};

// Both a name and a path may hold `=`, so the reading that finds a file wins.
absl::StatusOr<Argument> SplitArgument(const InputNames& names, const std::string& argument) {
  std::vector<Argument> readings;
  for (const std::string& name : names.all) {
    if (!absl::StartsWith(argument, name + "=")) continue;
    readings.push_back({name, argument.substr(name.size() + 1)});
  }
  readings.push_back({.path = argument});
  for (const Argument& reading : readings) {
    if (std::error_code ignored; fs::exists(reading.path, ignored)) return reading;
  }
  if (readings.size() > 1 || !absl::StrContains(argument, '=')) return readings.front();
  return names.NamesNone(argument);
}

// The position of the array for each input. Other arrays, such as labels, are left out.
absl::StatusOr<std::map<std::string, size_t>> ChooseArrays(const std::vector<std::string>& keys,
                                                           const std::vector<std::string>& named,
                                                           const std::vector<std::string>& order) {
  std::map<std::string, size_t> chosen;
  bool unnamed = true;  // numpy.savez numbers the arrays that it gets without names.
  for (size_t i = 0; i < keys.size(); ++i) {
    if (absl::c_linear_search(named, keys[i])) chosen.emplace(keys[i], i);
    unnamed = unnamed && keys[i] == absl::StrCat("arr_", i);
  }
  if (chosen.empty() && keys.size() == order.size() && (unnamed || keys.size() == 1)) {
    for (size_t i = 0; i < order.size(); ++i) chosen.emplace(order[i], i);
  }
  if (!chosen.empty()) return chosen;
  return Invalid("it holds no array named ", absl::StrJoin(named, " or "),
                 "; its arrays are: ", absl::StrJoin(keys, ", "));
}

absl::StatusOr<NamedTensors> LoadArgument(const InputNames& names, const Argument& argument,
                                          const FileReader& read_file) {
  const auto& [name, path] = argument;
  const std::vector<std::string> order = name ? std::vector{*name} : names.required;
  NamedTensors tensors;
  if (!absl::EndsWithIgnoreCase(path, ".npz")) {
    if (order.size() != 1) return names.NamesNone(path);
    LOWBIT_ASSIGN_OR_RETURN(const SharedBytes file, read_file(path));
    const absl::StatusOr<Tensor> tensor = DecodeNpy(file);
    LOWBIT_RETURN_IF_ERROR(Within(path, tensor.status()));
    tensors[order.front()] = *tensor;
    return tensors;
  }
  LOWBIT_ASSIGN_OR_RETURN(const std::vector<std::string> keys, ListNpz(path));
  const auto chosen = ChooseArrays(keys, name ? order : names.all, order);
  LOWBIT_RETURN_IF_ERROR(Within(path, chosen.status()));
  for (const auto& [input, position] : *chosen) {
    LOWBIT_ASSIGN_OR_RETURN(tensors[input], LoadNpz(path, position));
  }
  return tensors;
}

// Leaves any other mismatch for the run to report.
absl::StatusOr<Tensor> Fit(const Tensor& tensor, ElementType type) {
  const ElementType given = tensor.element();
  const bool floats = IsFloat(given) && IsFloat(type);
  if (given == type || !(floats || (IsInteger(given) && IsInteger(type)))) return tensor;
  const std::vector<double> values = tensor.ToReals();
  const Interval range = RangeOf(type);
  for (const double value : values) {
    // Floats saturate or overflow, as they would in a cast.
    if (floats || range.Contains(value)) continue;
    return Invalid("it is ", ToString(type), ", which cannot hold ", value);
  }
  return floats ? Tensor::FromReals(type, tensor.extents(), values)
                : Tensor::FromIntegers(type, tensor.extents(), tensor.ToIntegers());
}

std::string SafeStem(absl::string_view name) {
  std::string stem;
  while (!name.empty() && stem.size() < kMaxStemLength) {
    const size_t length = std::max<size_t>(PrintableLength(name), 1);
    const bool safe =
        length > 1 || absl::ascii_isalnum(name[0]) || name[0] == '-' || name[0] == '.';
    absl::StrAppend(&stem, safe ? name.substr(0, length) : "_");
    name.remove_prefix(length);
  }
  return stem.empty() || stem[0] == '.' ? "_" + stem : stem;
}

}  // namespace

absl::StatusOr<NamedTensors> LoadInputs(const Graph& graph,
                                        const std::vector<std::string>& arguments,
                                        std::vector<std::string>* paths) {
  const auto read_file = [](const std::string& path) { return ReadFile(path); };
  LOWBIT_ASSIGN_OR_RETURN(NamedTensors inputs, ReadInputs(graph, arguments, paths, read_file));
  return FitInputs(graph, std::move(inputs));
}

absl::StatusOr<NamedTensors> ReadInputs(const Graph& graph,
                                        const std::vector<std::string>& arguments,
                                        std::vector<std::string>* paths,
                                        const FileReader& read_file) {
  const InputNames names(graph);
  NamedTensors inputs;
  for (const std::string& text : arguments) {
    LOWBIT_ASSIGN_OR_RETURN(const Argument argument, SplitArgument(names, text));
    LOWBIT_ASSIGN_OR_RETURN(NamedTensors tensors, LoadArgument(names, argument, read_file));
    if (paths != nullptr) paths->push_back(argument.path);
    inputs.merge(tensors);
    if (!tensors.empty()) return Invalid("input '", tensors.begin()->first, "' is given twice");
  }
  return inputs;
}

absl::StatusOr<Tensor> LoadLabels(const std::string& path) {
  if (!absl::EndsWithIgnoreCase(path, ".npz")) return LoadNpy(path);
  LOWBIT_ASSIGN_OR_RETURN(const std::vector<std::string> keys, ListNpz(path));
  const auto chosen = ChooseArrays(keys, {"labels"}, {"labels"});
  LOWBIT_RETURN_IF_ERROR(Within(path, chosen.status()));
  return LoadNpz(path, chosen->begin()->second);
}

absl::StatusOr<Tensor> FitInput(const Graph& graph, NodeId parameter, const Tensor& tensor) {
  const ValueId input = graph.output(parameter);
  absl::StatusOr<Tensor> fitted = Fit(tensor, graph.element(input));
  return fitted.ok() ? fitted : Within("input '" + graph.name(input) + "'", fitted.status());
}

absl::StatusOr<NamedTensors> FitInputs(const Graph& graph, NamedTensors inputs) {
  for (const NodeId node : graph.parameters()) {
    const auto input = inputs.find(graph.name(graph.output(node)));
    if (input == inputs.end()) continue;
    LOWBIT_ASSIGN_OR_RETURN(input->second, FitInput(graph, node, input->second));
  }
  return inputs;
}

absl::StatusOr<std::map<std::string, std::string>> TensorPaths(std::vector<std::string> names,
                                                               const std::string& folder,
                                                               absl::Span<const std::string> inputs,
                                                               absl::string_view extension) {
  absl::c_sort(names);
  std::map<std::string, std::string> paths;
  std::set<std::string> taken;  // In lower case, since some file systems ignore case.
  for (const std::string& name : names) {
    if (paths.contains(name)) continue;
    std::string stem = SafeStem(name);
    while (!taken.insert(absl::AsciiStrToLower(stem)).second)
      absl::StrAppend(&stem, "-", paths.size());
    paths[name] = fs::path(folder) / absl::StrCat(stem, extension);
    LOWBIT_RETURN_IF_ERROR(CheckSpares(paths[name], inputs));
  }
  return paths;
}

absl::Status MakeFolder(const std::string& folder) {
  std::error_code error;
  fs::create_directories(folder, error);
  return error ? Invalid(folder, ": cannot make the folder: ", error.message()) : absl::OkStatus();
}

absl::StatusOr<std::map<std::string, std::string>> SaveTensors(const NamedTensors& tensors,
                                                               const std::string& folder,
                                                               const SaveTensorsOptions& options) {
  LOWBIT_RETURN_IF_ERROR(MakeFolder(folder));
  std::vector<std::string> names;
  for (const auto& [name, tensor] : tensors) names.push_back(name);
  LOWBIT_ASSIGN_OR_RETURN(auto paths, TensorPaths(names, folder, options.inputs));
  const WriteOptions write = {.progress = options.progress,
                              .origin = options.inputs.empty() ? "" : options.inputs.front()};
  for (const auto& [name, tensor] : tensors) {
    LOWBIT_RETURN_IF_ERROR(SaveNpy(tensor, paths[name], write));
  }
  return paths;
}

}  // namespace lowbit
