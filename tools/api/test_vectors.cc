#include "lowbit/tools/api/test_vectors.h"

#include <cmath>
#include <filesystem>
#include <nlohmann/json.hpp>

#include "absl/algorithm/container.h"
#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "lowbit/ir/builder.h"
#include "lowbit/ir/formats/file.h"
#include "lowbit/ir/ops/boundary.h"
#include "lowbit/ir/ops/contraction.h"
#include "lowbit/ir/ops/elementwise.h"
#include "lowbit/ir/ops/expansion.h"
#include "lowbit/ir/ops/indexing.h"
#include "lowbit/ir/ops/narrow_sums.h"
#include "lowbit/ir/ops/reduction.h"
#include "lowbit/ir/ops/thresholds.h"
#include "lowbit/passes/analysis/layer_values.h"
#include "lowbit/passes/analysis/ranges.h"
#include "lowbit/passes/analysis/verify.h"
#include "lowbit/passes/pipeline.h"
#include "lowbit/passes/quantization/elements.h"
#include "lowbit/passes/targets/target.h"
#include "lowbit/tools/api/tensor_files.h"
#include "lowbit/tools/api/vector_files.h"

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

// The attributes that are numbers, lists or words.
Json AttributesOf(const Op& op) {
  Json attributes = Json::object();
  for (const auto& [name, value] : op.fields()) {
    const std::string key(name);
    if (const auto* flag = std::get_if<bool*>(&value)) attributes[key] = **flag;
    if (const auto* number = std::get_if<int64_t*>(&value)) attributes[key] = **number;
    if (const auto* list = std::get_if<Ints*>(&value)) attributes[key] = **list;
    if (const auto* list = std::get_if<std::optional<Ints>*>(&value); list && **list)
      attributes[key] = ***list;
    if (const auto* tensor = std::get_if<Tensor*>(&value))
      attributes[key] = ToJson(Param(**tensor), true);
    if (const auto* word = std::get_if<EnumField>(&value)) {
      attributes[key] = absl::StrReplaceAll(word->names[*word->value], {{"_", "-"}});
    }
  }
  return attributes;
}

// With defaults and automatic padding resolved.
void AddWindow(const std::optional<WindowAxes>& axes, Json& entry) {
  if (!axes) return;
  entry.erase("auto_pad");
  for (const auto& [key, member] : {std::pair("kernel", &WindowAxis::kernel),
                                    {"strides", &WindowAxis::stride},
                                    {"dilations", &WindowAxis::dilation},
                                    {"pads_begin", &WindowAxis::pad_begin},
                                    {"pads_end", &WindowAxis::pad_end}}) {
    Json& list = entry[key] = Json::array();
    for (const WindowAxis& axis : *axes) list.push_back(axis.*member);
  }
}

// The nodes that compute on integers below the layers' codes, other than layers and their biases.
std::vector<NodeId> FindUnits(const Graph& graph, const std::vector<LayerValues>& layers) {
  absl::flat_hash_set<NodeId> biases;
  for (const LayerValues& layer : layers) {
    for (ValueId sums = layer.accumulator; graph.op(sums).Is(kAdd); sums = graph.input(sums, 0)) {
      biases.insert(graph.producer(sums));
    }
  }
  std::vector<NodeId> units;
  std::vector<bool> varies(graph.node_capacity());  // With the values of an input.
  for (const NodeId node : graph.Order()) {
    const Op& op = graph.op(node);
    const auto input_varies = [&](ValueId v) {
      return v != kNoValue && varies[Index(graph.producer(v))];
    };
    varies[Index(node)] = op.As<Parameter>() ||
                          (!op.As<ShapeOf>() && absl::c_any_of(graph.inputs(node), input_varies));
    const bool computes = op.As<Binary>() || op.As<Pool>() || op.As<Reduce>() || op.As<Rescale>() ||
                          op.As<MultiThreshold>() ||
                          (op.As<Gather>() && graph.constant(graph.input(node, 0)));
    if (computes && varies[Index(node)] && !biases.contains(node) &&
        IsInteger(graph.element(graph.output(node))) &&
        IsInteger(graph.element(graph.input(node, 0)))) {
      units.push_back(node);
    }
  }
  return units;
}

// Collects the tensors and the index.
class Dump {
 public:
  Dump(const Graph& graph, const Evaluator& evaluator, const Captured& values)
      : graph_(graph), ranges_(graph, evaluator), values_(values) {}

  void Add(const LayerValues& found) {
    const std::string name = graph_.Label(found.node);
    prefix_ = PrefixOf(layers_.size(), name);
    const LayerOperands& in = found.operands;
    const Op op = WideForm(graph_.op(found.node));
    Json layer = {{"name", name}, {"op", std::string(op.name())}};
    std::optional<Convolution> convolution;
    if (op.As<Convolution>()) convolution = *op.As<Convolution>();
    if (const auto* fused = op.As<RequantizedConvolution>()) {
      convolution = {.window = fused->window, .groups = fused->groups};
    }
    if (convolution) {
      AddWindow(convolution->Geometry(ShapeOfRun(in.a), ShapeOfRun(in.b)), layer);
      layer["groups"] = convolution->groups;
    } else {
      layer.update(AttributesOf(op.As<MatMul>() ? op : MatMul{}));
    }
    const Accumulator* narrow = AccumulatorOf(graph_.op(found.node));
    layer["overflow"] = narrow == nullptr ? Json()
                                          : Json{{"bits", narrow->bits},
                                                 {"mode", std::string(ToString(narrow->overflow))}};
    layer["input"] = Codes("input", in.a, found.input_scale, ZeroPoint(in.a_zero));
    layer["weights"] = Codes("weights", in.b, found.weight_scale, ZeroPoint(in.b_zero));
    layer["bias"] = Bias(found);
    layer["accumulator"] =
        Codes("accumulator", found.accumulator, found.accumulator_scale, 0, SumsOf(found));
    layer["rescale"] = ToJson(found.rescaling);
    layer["output"] = Codes("output", found.output, found.output_scale, found.output_zero);
    layers_.push_back(std::move(layer));
  }

  void AddUnit(NodeId node) {
    const Op& op = graph_.op(node);
    prefix_ = "unit" + PrefixOf(units_.size(), std::string(op.name()));
    Json unit = {{"name", graph_.Label(node)}, {"op", std::string(op.name())}};
    unit.update(AttributesOf(op));
    if (const auto* pool = op.As<Pool>())
      AddWindow(pool->Geometry(ShapeOfRun(graph_.input(node, 0))), unit);
    Json& inputs = unit["inputs"] = Json::array();
    for (const ValueId input : graph_.inputs(node)) {
      inputs.push_back(Value(absl::StrCat("input", inputs.size()), input));
    }
    unit["output"] = Value("output", graph_.output(node));
    units_.push_back(std::move(unit));
  }

  absl::Status Save(const DumpOptions& dump, const ProgressCallback& progress) {
    std::vector<std::string> names;
    for (const auto& [name, vector] : vectors_) names.push_back(name);
    LOWBIT_ASSIGN_OR_RETURN(const auto paths,
                            TensorPaths(names, dump.folder, dump.spared, ExtensionOf(dump.format)));
    LOWBIT_RETURN_IF_ERROR(CheckSpares(IndexPath(dump.folder), dump.spared));
    LOWBIT_RETURN_IF_ERROR(MakeFolder(dump.folder));
    const WriteOptions write = {.progress = progress,
                                .origin = dump.spared.empty() ? "" : dump.spared.front()};
    for (const auto& [name, vector] : vectors_) {
      LOWBIT_RETURN_IF_ERROR(SaveVector(vector, paths.at(name), dump.format, write));
    }
    Json index = {{"version", kIndexVersion}, {"layers", layers_}, {"units", units_}};
    const auto name_file = [&](Json& entry) {
      if (!entry.contains("file")) return;
      const std::string& path = paths.at(entry["file"]);
      entry["file"] = std::filesystem::path(path).filename().string();
      if (dump.format == DumpFormat::kC) entry["symbol"] = SymbolOf(path);
    };
    for (const char* list : {"layers", "units"}) {
      for (Json& item : index[list]) {
        for (Json& entry : item) name_file(entry);
        if (item.contains("inputs")) absl::c_for_each(item["inputs"], name_file);
      }
    }
    // Names come from the model, and need not be UTF-8.
    return WriteFile(IndexPath(dump.folder),
                     index.dump(2, ' ', false, Json::error_handler_t::replace) + "\n", write);
  }

 private:
  const Tensor& TensorOf(ValueId value) const {
    return graph_.constant(value) != nullptr ? *graph_.constant(value) : values_.at(value);
  }

  // Without the axis along which samples are stacked.
  Shape ShapeOfRun(ValueId value) const {
    const IntSpan extents = TensorOf(value).extents();
    const Shape& shape = graph_.shape(value);
    return Shape(shape.ranked() ? extents.last(shape.rank()) : extents);
  }

  // Holds every partial sum, with and without the biases.
  Interval SumsOf(const LayerValues& found) const {
    const Interval results = ranges_[found.accumulator];
    const Accumulator* narrow = AccumulatorOf(graph_.op(found.node));
    const Interval sums = narrow ? narrow->range() : ranges_.Sums(found.node).value_or(results);
    Interval biased = sums;
    for (const ValueId bias : found.biases) {
      if (bias != found.operands.bias) biased = biased + ranges_[bias];
    }
    return Hull(sums, {std::max(biased.low, results.low), std::min(biased.high, results.high)});
  }

  Param ZeroPoint(ValueId zero) const {
    return zero == kNoValue || TensorOf(zero).size() == 0 ? Param(0) : Param(TensorOf(zero));
  }

  // `range` holds the values. Sums count as signed, whatever their range.
  Json Entry(absl::string_view role, const Tensor& tensor, const Interval& range, bool is_sum) {
    const std::string key = absl::StrCat(prefix_, role);
    const CodeType word = CodeType::Holding(is_sum ? Hull(range, -1) : range);
    vectors_[key] = {tensor, word};
    const bool codes = BitWidth(tensor.element()) <= 16;
    const auto whole = [](double end) { return end >= 0x1p63 ? INT64_MAX : std::llround(end); };
    return {{"file", key},
            {"type", std::string(ToString(tensor.element()))},
            {"shape", tensor.extents()},
            {"bits", codes ? CodeType::Holding({0, Width(range)}).bits : word.bits},
            {"range", {whole(range.low), whole(range.high)}},
            {"word_bits", word.bits},
            {"signed", word.is_signed}};
  }

  Json Value(absl::string_view role, ValueId value, const std::optional<Interval>& sums = {}) {
    if (value == kNoValue) return nullptr;
    const bool stored = graph_.constant(value) == nullptr && BitWidth(graph_.element(value)) <= 16;
    const Interval range = stored ? ranges_.Codes(value).value_or(ranges_[value]) : ranges_[value];
    Json entry = Entry(role, TensorOf(value), sums.value_or(range), sums.has_value());
    entry["id"] = ids_.try_emplace(value, ids_.size()).first->second;
    return entry;
  }

  Json Codes(absl::string_view role, ValueId value, const std::optional<Param>& scale,
             const std::optional<Param>& zero, const std::optional<Interval>& sums = {}) {
    Json entry = Value(role, value, sums);
    if (entry.is_null()) return entry;
    entry["scale"] = ToJson(scale, false);
    entry["zero_point"] = ToJson(zero, true);
    return entry;
  }

  // All of them as one, in a shape that broadcasts to the accumulator.
  Json Bias(const LayerValues& found) {
    const Tensor& sums = TensorOf(found.accumulator);
    if (found.biases.empty() || sums.size() == 0) return nullptr;
    const int rank = ShapeOfRun(found.accumulator).rank();
    Param total = 0;
    for (const ValueId bias : found.biases) {
      const Tensor& tensor = TensorOf(bias);
      Ints channels(std::max(rank - 1, 1), 1);
      channels[0] = tensor.size();
      total = total + Param(bias == found.operands.bias ? tensor.Reshaped(channels) : tensor);
    }
    return Entry("bias", total.ToTensor(sums.element(), rank), total.Hull(), true);
  }

  const Graph& graph_;
  Ranges ranges_;
  const Captured& values_;
  std::string prefix_;
  std::map<std::string, TestVector> vectors_;
  absl::flat_hash_map<ValueId, size_t> ids_;
  Json layers_ = Json::array();
  Json units_ = Json::array();
};

}  // namespace

absl::StatusOr<DataSetRun> DumpVectors(const Graph& graph, const NamedTensors& inputs,
                                       const Evaluator& evaluator, const DumpOptions& dump,
                                       DataSetOptions options) {
  Graph exposed = graph;
  std::vector<LayerValues> layers;
  const size_t first_own = options.watched.size();
  Captured values;
  const auto watch = [&](ValueSpan wanted) {
    for (const ValueId value : wanted) {
      if (value != kNoValue && !exposed.constant(value) && values.try_emplace(value).second) {
        options.watched.push_back(value);
      }
    }
  };
  for (const NodeId node : graph.Order()) {
    std::optional<LayerValues> found = FindLayerValues(graph, node);
    if (!found) continue;
    if (found->accumulator == kNoValue) {
      LOWBIT_ASSIGN_OR_RETURN(found->accumulator, ExposeSums(exposed, node));
    }
    const LayerOperands& in = found->operands;
    watch({in.a, in.b, in.a_zero, in.b_zero, found->accumulator, found->output});
    watch(found->biases);
    layers.push_back(*std::move(found));
  }
  if (layers.empty()) return Invalid("it has no integer layer to dump; lower it first");
  const std::vector<NodeId> units = FindUnits(exposed, layers);
  for (const NodeId node : units) {
    watch(exposed.inputs(node));
    watch({exposed.output(node)});
  }
  LOWBIT_ASSIGN_OR_RETURN(DataSetRun run, RunDataSet(exposed, inputs, evaluator, options));
  for (size_t i = first_own; i < run.watched.size(); ++i)
    values[options.watched[i]] = run.watched[i];
  run.watched.resize(first_own);
  Dump vectors(exposed, evaluator, values);
  for (const LayerValues& found : layers) vectors.Add(found);
  for (const NodeId node : units) vectors.AddUnit(node);
  LOWBIT_RETURN_IF_ERROR(vectors.Save(dump, evaluator.progress()));
  return run;
}

absl::StatusOr<NamedTensors> RunAndDump(const Graph& graph, const NamedTensors& inputs,
                                        const Evaluator& evaluator, const std::string& folder,
                                        const std::vector<std::string>& spared) {
  LOWBIT_ASSIGN_OR_RETURN(
      DataSetRun run, DumpVectors(graph, inputs, evaluator, {.folder = folder, .spared = spared}));
  return std::move(run.outputs);
}

}  // namespace lowbit
