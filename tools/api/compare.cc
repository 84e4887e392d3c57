#include "lowbit/tools/api/compare.h"

#include <cmath>

#include "absl/algorithm/container.h"
#include "absl/container/flat_hash_set.h"
#include "lowbit/ir/decompose.h"
#include "lowbit/ir/edited_copy.h"
#include "lowbit/ir/ops/boundary.h"
#include "lowbit/ir/ops/composite.h"
#include "lowbit/ir/ops/contraction.h"
#include "lowbit/ir/ops/opaque.h"
#include "lowbit/passes/analysis/array.h"
#include "lowbit/passes/rules/walk.h"
#include "lowbit/passes/verify/agreement.h"
#include "lowbit/passes/verify/samples.h"
#include "lowbit/tools/api/layer_meter.h"
#include "lowbit/tools/api/reports.h"
#include "lowbit/tools/api/tensor_files.h"

namespace lowbit {
namespace {

// A graph, run for the values that are wanted of it. Unknown ops stop only what lies below them.
class Recorder {
 public:
  explicit Recorder(const Graph& graph) : graph_(graph), blocked_(graph.node_capacity()) {
    for (const NodeId node : graph.Order()) {
      ForEachWithin(node, [&](const Op& op) { blocked_[Index(node)] |= op.As<Opaque>() ? 1 : 0; });
      for (const ValueId input : graph.inputs(node)) {
        if (input != kNoValue) blocked_[Index(node)] |= blocked_[Index(graph.producer(input))];
      }
    }
  }

  const RecordedValues& values() const { return values_; }

  void Want(ValueSpan values) {
    for (const ValueId value : values) {
      if (blocked_[Index(graph_.producer(value))] == 0 && wanted_.insert(value).second) {
        edits_.outputs.emplace_back("", value);
      }
    }
  }

  absl::Status Run(const Tensors& inputs, const Evaluator& evaluator) {
    if (edits_.outputs.empty()) return absl::OkStatus();
    if (!probe_) {
      LOWBIT_ASSIGN_OR_RETURN(probe_, EditedCopy(graph_, edits_));
    }
    values_.clear();
    LOWBIT_ASSIGN_OR_RETURN(Tensors results, evaluator.Run(*probe_, inputs));
    for (size_t i = 0; i < results.size(); ++i) {
      values_[edits_.outputs[i].second] = std::move(results[i]);
    }
    return absl::OkStatus();
  }

 private:
  void ForEachWithin(NodeId node, absl::FunctionRef<void(const Op&)> visit) const {
    visit(graph_.op(node));
    for (const Body& body : graph_.op(node).bodies()) {
      ForEachNodeWithin(*body.graph, [&](const Graph& inner, NodeId id) { visit(inner.op(id)); });
    }
  }

  const Graph& graph_;
  std::vector<uint8_t> blocked_;  // By node.
  absl::flat_hash_set<ValueId> wanted_;
  GraphEdits edits_;
  std::optional<Graph> probe_;
  RecordedValues values_;
};

absl::Status ExposeFusedLayers(Graph& graph) {
  return DecomposeUnless(graph, [](const Graph& whole, NodeId node) {
    return !whole.Match<RequantizedConvolution>(node) && !whole.Match<RequantizedMatMul>(node) &&
           !whole.Match<Composite>(node);
  });
}

std::string PortName(const Graph& graph, NodeId node) {
  return graph.Match<Parameter>(node) ? graph.name(graph.output(node)) : graph.name(node);
}

// The input or output of `other` with the name of `ports[index]`, else the one in its place.
std::optional<size_t> SamePort(const Graph& graph, const std::vector<NodeId>& ports, size_t index,
                               const Graph& other, const std::vector<NodeId>& others) {
  const std::string name = PortName(graph, ports[index]);
  const auto found =
      absl::c_find_if(others, [&](NodeId node) { return PortName(other, node) == name; });
  if (found != others.end()) return found - others.begin();
  return ports.size() == others.size() ? std::optional(index) : std::nullopt;
}

// Every layer's values are held for a run, so a large batch is run a few rows at a time.
absl::StatusOr<std::vector<Tensors>> SplitBatch(const Graph& graph, const Tensors& inputs) {
  constexpr int64_t kMostRows = 8;
  constexpr int64_t kMostElements = 1 << 17;
  int64_t elements = 0;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Shape& shape = graph.shape(graph.output(graph.parameters()[i]));
    if (shape.rank() < 2 || shape[0].known() || inputs[i].size() == 0 || !inputs[i].data() ||
        BitWidth(inputs[i].element()) < 8 || inputs[i].extents()[0] != inputs[0].extents()[0]) {
      return std::vector<Tensors>{inputs};
    }
    elements += inputs[i].size();
  }
  if (inputs.empty()) return std::vector<Tensors>{inputs};
  const int64_t rows = inputs[0].extents()[0];
  const int64_t step = std::clamp<int64_t>(kMostElements * rows / elements, 1, kMostRows);
  std::vector<Tensors> parts;
  for (int64_t first = 0; first < rows; first += step) {
    Tensors& part = parts.emplace_back();
    for (const Tensor& input : inputs) {
      Ints extents = input.extents();
      extents[0] = std::min(step, rows - first);
      const int64_t bytes = input.byte_size() / rows;
      LOWBIT_ASSIGN_OR_RETURN(
          part.emplace_back(),
          Tensor::View(input.element(), extents,
                       {input.data() + first * bytes, static_cast<size_t>(extents[0] * bytes)},
                       std::make_shared<Tensor>(input)));
    }
  }
  return parts;
}

class ModelComparer {
 public:
  ModelComparer(const Graph& original, const Graph& quantized, const Evaluator& evaluator)
      : original_(original),
        quantized_(quantized),
        evaluator_(evaluator),
        original_layers_(FindLayerParts(original)),
        quantized_layers_(FindLayerParts(quantized)),
        original_run_(original),
        quantized_run_(quantized),
        agreements_(original.results().size()) {}

  absl::Status Compare(const VerifyOptions& options, ModelComparison& comparison) {
    LOWBIT_RETURN_IF_ERROR(PairLayers(comparison.layers));
    for (const NodeId node : original_.results()) original_run_.Want(original_.inputs(node));
    for (const NodeId node : quantized_.results()) quantized_run_.Want(quantized_.inputs(node));
    LOWBIT_ASSIGN_OR_RETURN(const std::vector<Tensors> runs, MakeRuns(options, comparison));
    for (size_t run = 0; run < runs.size(); ++run) {
      LOWBIT_RETURN_IF_ERROR(
          Tell(evaluator_.progress(), {Progress::Activity::kRunning, 1.0 * run / runs.size()}));
      LOWBIT_RETURN_IF_ERROR(Measure(runs[run]));
    }
    for (const auto& [position, meter] : meters_) meter.Fill(comparison.layers[position]);
    for (size_t i = 0; i < agreements_.size(); ++i) {
      if (!agreements_[i].seen()) continue;
      comparison.outputs.push_back(agreements_[i].Sum(original_.name(original_.results()[i])));
    }
    return absl::OkStatus();
  }

 private:
  absl::Status PairLayers(std::vector<LayerLoss>& losses) {
    LOWBIT_ASSIGN_OR_RETURN(
        const auto partners,
        FindPartners(original_, original_layers_, quantized_, quantized_layers_, evaluator_));
    const auto list = [&](const Graph& graph, NodeId node, const char* note) -> LayerLoss& {
      return losses.emplace_back(LayerLoss{.name = graph.Label(node),
                                           .op = std::string(graph.op(node).name()),
                                           .position = static_cast<int>(losses.size()),
                                           .note = note});
    };
    std::vector<bool> paired(quantized_layers_.size());
    for (size_t i = 0; i < partners.size(); ++i) {
      LayerLoss& loss =
          list(original_, original_layers_[i].node, "no partner in the quantized model");
      if (!partners[i]) continue;
      const LayerParts& partner = quantized_layers_[*partners[i]];
      paired[*partners[i]] = true;
      loss.partner = quantized_.Label(partner.node);
      loss.quantized_node = partner.node;
      meters_.emplace_back(i,
                           LayerMeter({original_, original_layers_[i], original_run_.values()},
                                      {quantized_, partner, quantized_run_.values()}, evaluator_));
      original_run_.Want(meters_.back().second.WantedOfOriginal());
      quantized_run_.Want(meters_.back().second.WantedOfQuantized());
    }
    for (size_t i = 0; i < paired.size(); ++i) {
      const NodeId node = quantized_layers_[i].node;
      if (!paired[i]) list(quantized_, node, "no partner in the float model").quantized_node = node;
    }
    ForEachNodeWithin(original_, [&](const Graph& graph, NodeId node) {
      if (&graph == &original_ || !IsContraction(graph.op(node))) return;
      list(graph, node, "no partner is sought in the body of an If, Loop or Scan");
    });
    return absl::OkStatus();
  }

  // The inputs of the quantized graph, whose quantizers tell the range of those that are made up.
  absl::StatusOr<std::vector<Tensors>> MakeRuns(VerifyOptions options,
                                                ModelComparison& comparison) const {
    for (NamedTensors& sample : options.samples) {
      NamedTensors renamed;
      for (size_t i = 0; i < original_.parameters().size(); ++i) {
        auto entry = sample.extract(PortName(original_, original_.parameters()[i]));
        const std::optional<size_t> port = QuantizedInput(i);
        if (entry && port)
          renamed[PortName(quantized_, quantized_.parameters()[*port])] = entry.mapped();
      }
      renamed.merge(sample);
      LOWBIT_ASSIGN_OR_RETURN(sample, FitInputs(quantized_, std::move(renamed)));
    }
    LOWBIT_ASSIGN_OR_RETURN(Sampler sampler,
                            Sampler::For(quantized_, original_, options, evaluator_));
    comparison.made_up = options.samples.empty();
    std::vector<Tensors> runs;
    for (int index = 0; comparison.samples < sampler.count(); ++index) {
      LOWBIT_ASSIGN_OR_RETURN(const Sampler::Sample sample, sampler.Make(index, {}));
      if (sample.loud) continue;
      LOWBIT_ASSIGN_OR_RETURN(const std::vector<Tensors> parts,
                              SplitBatch(quantized_, sample.inputs));
      runs.insert(runs.end(), parts.begin(), parts.end());
      ++comparison.samples;
    }
    return runs;
  }

  std::optional<size_t> QuantizedInput(size_t index) const {
    return SamePort(original_, original_.parameters(), index, quantized_, quantized_.parameters());
  }

  absl::Status Measure(const Tensors& inputs) {
    Tensors original_inputs(original_.parameters().size());
    for (size_t i = 0; i < original_inputs.size(); ++i) {
      const std::optional<size_t> port = QuantizedInput(i);
      if (!port || !inputs[*port]) continue;
      const ElementType type = original_.element(original_.output(original_.parameters()[i]));
      const Array input(evaluator_, inputs[*port]);
      const bool same_kind = IsFloat(type) == IsFloat(inputs[*port].element());
      LOWBIT_ASSIGN_OR_RETURN(original_inputs[i],
                              (same_kind ? input.As(type) : input).Materialize());
    }
    LOWBIT_RETURN_IF_ERROR(
        Within("the float model", original_run_.Run(original_inputs, evaluator_)));
    LOWBIT_RETURN_IF_ERROR(Within("the quantized model", quantized_run_.Run(inputs, evaluator_)));

    std::vector<absl::Status> statuses(meters_.size());
    evaluator_.ParallelFor(std::ssize(meters_), 1, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) statuses[i] = meters_[i].second.Measure();
    });
    for (const absl::Status& status : statuses) LOWBIT_RETURN_IF_ERROR(status);

    for (size_t i = 0; i < agreements_.size(); ++i) {
      const auto port =
          SamePort(original_, original_.results(), i, quantized_, quantized_.results());
      if (!port) continue;
      const auto expected = original_run_.values().find(original_.input(original_.results()[i], 0));
      const auto actual =
          quantized_run_.values().find(quantized_.input(quantized_.results()[*port], 0));
      if (expected != original_run_.values().end() && actual != quantized_run_.values().end()) {
        agreements_[i].Add(expected->second, actual->second);
      }
    }
    return absl::OkStatus();
  }

  const Graph& original_;
  const Graph& quantized_;
  const Evaluator& evaluator_;
  std::vector<LayerParts> original_layers_;
  std::vector<LayerParts> quantized_layers_;
  Recorder original_run_;
  Recorder quantized_run_;
  std::vector<std::pair<size_t, LayerMeter>> meters_;  // With the positions of their layers.
  std::vector<Agreement> agreements_;
};

}  // namespace

std::optional<double> LayerLoss::clipped() const {
  std::optional<double> most;
  for (const QuantizerUse& use : quantizers) most = std::max(most, use.clipped);
  return most;
}

std::optional<double> LayerLoss::codes_used() const {
  std::optional<double> least;
  for (const QuantizerUse& use : quantizers) least = std::min(least.value_or(1), use.codes_used);
  return least;
}

absl::StatusOr<ModelComparison> CompareModels(const Model& original, Model quantized,
                                              const Evaluator& evaluator,
                                              const CompareOptions& options) {
  VerifyOptions sampling = options.sampling;
  std::vector<std::string> read = original.sources;
  read.insert(read.end(), quantized.sources.begin(), quantized.sources.end());
  if (!options.sample_files.empty()) {
    LOWBIT_ASSIGN_OR_RETURN(sampling.samples.emplace_back(),
                            LoadInputs(original.graph, options.sample_files, &read));
  }
  std::optional<ReportFormat> format;
  if (!options.report.empty()) {
    LOWBIT_ASSIGN_OR_RETURN(format, ReportFormatOf(options.report));
    LOWBIT_RETURN_IF_ERROR(CheckSpares(options.report, read));
  }

  ModelComparison comparison = {.quantized = std::move(quantized)};
  Graph reference = original.graph;
  LOWBIT_RETURN_IF_ERROR(ExposeFusedLayers(reference));
  LOWBIT_RETURN_IF_ERROR(ExposeFusedLayers(comparison.quantized.graph));
  LOWBIT_RETURN_IF_ERROR(ModelComparer(reference, comparison.quantized.graph, evaluator)
                             .Compare(sampling, comparison));
  const auto rank = [](const LayerLoss& loss) {
    const double decibels = loss.own_sqnr_db.value_or(0);
    return std::pair(!loss.own_sqnr_db, std::isnan(decibels) ? -kInfinity : decibels);
  };
  absl::c_stable_sort(comparison.layers,
                      [&](const LayerLoss& a, const LayerLoss& b) { return rank(a) < rank(b); });
  if (format) {
    LOWBIT_RETURN_IF_ERROR(
        WriteFile(options.report,
                  format == ReportFormat::kJson ? JsonReport(comparison) : HtmlReport(comparison),
                  {.progress = evaluator.progress()}));
  }
  return comparison;
}

}  // namespace lowbit
