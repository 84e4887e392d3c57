#include "lowbit/tools/api/test_vectors.h"

#include <cmath>
#include <filesystem>
#include <nlohmann/json.hpp>

#include "absl/algorithm/container.h"
#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "lowbit/ir/builder.h"
#include "lowbit/ir/formats/file.h"
#include "lowbit/ir/ops/contraction.h"
#include "lowbit/passes/analysis/layer_values.h"
#include "lowbit/passes/analysis/ranges.h"
#include "lowbit/passes/analysis/verify.h"
#include "lowbit/passes/pipeline.h"
#include "lowbit/passes/quantization/elements.h"
#include "lowbit/tools/api/tensor_files.h"

namespace lowbit {
namespace {

using Json = nlohmann::ordered_json;
using Captured = absl::flat_hash_map<ValueId, Tensor>;

constexpr int kIndexVersion = 1;
constexpr size_t kMaxLabelLength = 100;

// Adds the decomposition of a requantized op beside it, and returns the sums in there.
absl::StatusOr<ValueId> ExposeSums(Graph& graph, NodeId layer) {
  const Op op = graph.op(layer);
  const Values inputs(graph.inputs(layer).begin(), graph.inputs(layer).end());
  int added = graph.node_capacity();
  GraphBuilder builder(graph);
  LOWBIT_RETURN_IF_ERROR(Within(graph.Label(layer), op.Decompose(builder, inputs).status()));
  while (!IsContraction(graph.op(NodeId{added}))) ++added;
  return graph.output(NodeId{added});
}

// A number, a list along the one axis that varies, or else a shape and a list.
Json ToJson(const std::optional<Param>& param, bool whole) {
  if (!param) return nullptr;
  Json values = Json::array();
  whole = whole && param->IsIntegral();
  for (const double x : param->values()) values.push_back(whole ? Json(std::llround(x)) : Json(x));
  if (param->is_scalar()) return values[0];
  if (absl::c_linear_search(param->extents(), param->size())) return values;
  return {{"shape", param->extents()}, {"values", values}};
}

Json ToJson(const std::optional<Rescaling>& rescaling) {
  if (!rescaling) return nullptr;
  return {{"multiplier", ToJson(rescaling->multiplier, true)},
          {"shift", ToJson(rescaling->shift, true)},
          {"rounding", absl::StrReplaceAll(ToString(rescaling->rounding), {{"_", "-"}})}};
}

// Of the names of a layer's files.
std::string PrefixOf(size_t index, const std::string& layer) {
  return absl::StrFormat("%03d_%s.", index, layer.substr(0, kMaxLabelLength));
}

std::string IndexPath(const std::string& folder) {
  return std::filesystem::path(folder) / "index.json";
}

absl::Status CheckDumpSpares(const Graph& graph, const std::vector<LayerValues>& layers,
                             const std::string& folder, const std::vector<std::string>& spared) {
  std::vector<std::string> names;
  for (size_t i = 0; i < layers.size(); ++i) {
    for (const char* role : {"input", "weights", "bias", "accumulator", "output"}) {
      names.push_back(PrefixOf(i, graph.Label(layers[i].node)) + role);
    }
  }
  LOWBIT_RETURN_IF_ERROR(TensorPaths(names, folder, spared).status());
  return CheckSpares(IndexPath(folder), spared);
}

// Collects the tensors and the index.
class Dump {
 public:
  Dump(const Graph& graph, const Captured& values) : graph_(graph), values_(values) {}

  void Add(const LayerValues& found) {
    const std::string name = graph_.Label(found.node);
    prefix_ = PrefixOf(layers_.size(), name);
    const LayerOperands& in = found.operands;
    layers_.push_back(
        {{"name", name},
         {"op", std::string(graph_.op(found.node).name())},
         {"input", Codes("input", in.a, found.input_scale, ZeroPoint(in.a_zero))},
         {"weights", Codes("weights", in.b, found.weight_scale, ZeroPoint(in.b_zero))},
         {"bias", Bias(found)},
         {"accumulator", Codes("accumulator", found.accumulator, found.accumulator_scale, 0)},
         {"rescale", ToJson(found.rescaling)},
         {"output", Codes("output", found.output, found.output_scale, found.output_zero)}});
  }

  absl::Status Save(const std::string& folder, const SaveTensorsOptions& options) {
    LOWBIT_ASSIGN_OR_RETURN(const auto paths, SaveTensors(tensors_, folder, options));
    for (Json& layer : layers_) {
      for (Json& entry : layer) {
        if (!entry.contains("file")) continue;
        entry["file"] = std::filesystem::path(paths.at(entry["file"])).filename().string();
      }
    }
    const Json index = {{"version", kIndexVersion}, {"layers", layers_}};
    // Names come from the model, and need not be UTF-8.
    return WriteFile(IndexPath(folder),
                     index.dump(2, ' ', false, Json::error_handler_t::replace) + "\n",
                     {.progress = options.progress});
  }

 private:
  Param ZeroPoint(ValueId zero) const {
    return zero == kNoValue || values_.at(zero).size() == 0 ? Param(0) : Param(values_.at(zero));
  }

  Json Entry(absl::string_view role, const Tensor& tensor, const std::optional<Interval>& range) {
    const std::string key = absl::StrCat(prefix_, role);
    tensors_[key] = tensor;
    const int bits = range ? static_cast<int>(std::ceil(std::log2(range->high - range->low + 1)))
                           : BitWidth(tensor.element());
    return {{"file", key},
            {"type", std::string(ToString(tensor.element()))},
            {"shape", tensor.extents()},
            {"bits", std::max(bits, 1)},
            {"range", range ? Json{std::llround(range->low), std::llround(range->high)} : Json()}};
  }

  Json Codes(absl::string_view role, ValueId value, const std::optional<Param>& scale,
             const std::optional<Param>& zero) {
    if (value == kNoValue) return nullptr;
    const Tensor& tensor = values_.at(value);
    std::optional<Interval> range;
    if (BitWidth(tensor.element()) <= 16) {
      range = graph_.constant(value) != nullptr ? ScanCodes(tensor) : Ranges(graph_).Codes(value);
    }
    Json entry = Entry(role, tensor, range);
    entry["scale"] = ToJson(scale, false);
    entry["zero_point"] = ToJson(zero, true);
    return entry;
  }

  // All of them as one, in a shape that broadcasts to the accumulator.
  Json Bias(const LayerValues& found) {
    const Tensor& sums = values_.at(found.accumulator);
    if (found.biases.empty() || sums.size() == 0) return nullptr;
    Param total = 0;
    for (const ValueId bias : found.biases) {
      const Tensor& tensor = values_.at(bias);
      Ints channels(std::max(sums.rank() - 1, 1), 1);
      channels[0] = tensor.size();
      total = total + Param(bias == found.operands.bias ? tensor.Reshaped(channels) : tensor);
    }
    return Entry("bias", total.ToTensor(sums.element(), sums.rank()), std::nullopt);
  }

  const Graph& graph_;
  const Captured& values_;
  std::string prefix_;
  NamedTensors tensors_;
  Json layers_ = Json::array();
};

}  // namespace

absl::StatusOr<NamedTensors> RunAndDump(const Graph& graph, const NamedTensors& inputs,
                                        const Evaluator& evaluator, const std::string& folder,
                                        const std::vector<std::string>& spared) {
  Graph exposed = graph;
  std::vector<LayerValues> layers;
  Captured values;
  for (const NodeId node : graph.Order()) {
    std::optional<LayerValues> found = FindLayerValues(graph, node);
    if (!found) continue;
    if (found->accumulator == kNoValue) {
      LOWBIT_ASSIGN_OR_RETURN(found->accumulator, ExposeSums(exposed, node));
    }
    const LayerOperands& in = found->operands;
    for (const ValueId value :
         {in.a, in.b, in.a_zero, in.b_zero, found->accumulator, found->output}) {
      values[value];
    }
    for (const ValueId bias : found->biases) values[bias];
    layers.push_back(*std::move(found));
  }
  if (layers.empty()) return Invalid("it has no integer layer to dump; lower it first");
  LOWBIT_RETURN_IF_ERROR(CheckDumpSpares(graph, layers, folder, spared));

  const auto capture = [&](NodeId node, Tensors& results) {
    for (int i = 0; i < exposed.output_count(node); ++i) {
      const auto wanted = values.find(exposed.output(node, i));
      if (wanted != values.end()) wanted->second = results[i];
    }
    return absl::OkStatus();
  };
  LOWBIT_ASSIGN_OR_RETURN(NamedTensors outputs,
                          evaluator.RunNamed(exposed, inputs, {.observe = capture}));
  Dump dump(graph, values);
  for (const LayerValues& found : layers) dump.Add(found);
  LOWBIT_RETURN_IF_ERROR(dump.Save(folder, {spared, evaluator.progress()}));
  return outputs;
}

}  // namespace lowbit
