#include "lowbit/tools/api/data_sets.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <mutex>

#include "absl/strings/str_format.h"
#include "lowbit/ir/builder.h"
#include "lowbit/ir/formats/npy.h"
#include "lowbit/ir/formats/printable.h"
#include "lowbit/ir/ops/boundary.h"
#include "lowbit/ir/ops/elementwise.h"
#include "lowbit/ir/ops/narrow_sums.h"
#include "lowbit/passes/analysis/ranges.h"
#include "lowbit/passes/analysis/stacks.h"
#include "lowbit/tools/api/tensor_files.h"

namespace lowbit {
namespace {

// Adds, as an output, where the sums of a narrow layer are the exact ones.
void AddExactnessOutput(GraphBuilder& builder, NodeId layer, bool fits_i32) {
  const Graph& graph = builder.graph();
  const ElementType type = fits_i32 ? ElementType::kI32 : ElementType::kI64;
  const auto in_type = [&](auto product) {
    product.type = type;
    return Op(std::move(product));
  };
  const Op wide = WideForm(graph.op(layer));
  const Values inputs(graph.inputs(layer).begin(), graph.inputs(layer).end());
  const ValueId exact = builder.Add(
      wide.As<MatMul>() ? in_type(*wide.As<MatMul>()) : in_type(*wide.As<Convolution>()), inputs);
  const ValueId narrow = builder.ConvertTo(graph.output(layer), type);
  builder.Output("", builder.Add(Binary{Binary::Kind::kEqual}, {narrow, exact}));
}

// The classes lie along the last axis that is longer than 1. An output of whole numbers with one
// for each label holds the classes themselves.
absl::StatusOr<int64_t> CountRight(const Tensor& output, absl::Span<const double> labels) {
  const std::vector<double> scores = output.ToReals();
  const bool decided = IsInteger(output.element()) && scores.size() == labels.size();
  int64_t classes = 1;
  for (const int64_t extent : output.extents()) classes = extent > 1 && !decided ? extent : classes;
  if (std::ssize(labels) * classes != output.size() || (classes == 1 && !decided)) {
    return Invalid("labels: there are ", labels.size(), " for an output of ",
                   ToString(output.type()), "; expected one for each row of scores");
  }
  int64_t right = 0;
  for (int64_t i = 0; i < std::ssize(labels); ++i) {
    if (labels[i] != std::floor(labels[i]) ||
        (!decided && (labels[i] < 0 || labels[i] >= static_cast<double>(classes)))) {
      return Invalid("labels: ", labels[i], " is none of the model's classes");
    }
    const auto row = scores.begin() + i * classes;
    const auto best = static_cast<double>(std::max_element(row, row + classes) - row);
    right += (decided ? *row : best) == labels[i] ? 1 : 0;
  }
  return right;
}

// The results of its graph are the outputs, the watched values, and one for each narrow layer.
class DataSetRunner {
 public:
  DataSetRunner(const Graph& graph, const Stacks& stacks, const Evaluator& evaluator,
                const DataSetOptions& options)
      : graph_(graph),
        stacks_(stacks),
        evaluator_(evaluator),
        options_(options),
        outputs_(graph.results().size()),
        kept_(outputs_ + options.watched.size()) {
    GraphBuilder builder(graph_);
    for (const ValueId value : options.watched) builder.Output("", value);
    Ranges ranges(graph, evaluator);
    for (const NodeId node : graph.Order()) {
      has_state_ |= graph.Match<WriteState>(node) != nullptr;
      if (AccumulatorOf(graph.op(node)) == nullptr) continue;
      const std::optional<Interval> sums = ranges.Sums(node);
      AddExactnessOutput(builder, node, sums && RangeOf(ElementType::kI32).Contains(*sums));
      result_.overflows.push_back({graph.Label(node)});
    }
    status_ = builder.status();
  }

  absl::StatusOr<DataSetRun> Run() && {
    LOWBIT_RETURN_IF_ERROR(status_);
    const int64_t runs = result_.runs = stacks_.runs();
    LOWBIT_RETURN_IF_ERROR(ReadLabels());
    // The first run shows the shapes, and any fault that all would have.
    LOWBIT_RETURN_IF_ERROR(RunOne(0));
    std::atomic<int64_t> next = 1;
    evaluator_.ParallelFor(has_state_ ? 1 : evaluator_.threads(), 1, [&](int64_t, int64_t) {
      for (int64_t run = next++; run < runs; run = next++) {
        const absl::Status status = RunOne(run);
        if (status.ok()) continue;
        next = runs;
        const std::lock_guard lock(mutex_);
        status_.Update(Within(absl::StrCat("sample ", run), status));
      }
    });
    LOWBIT_RETURN_IF_ERROR(status_);
    for (size_t i = 0; i < outputs_ && options_.keep_outputs; ++i) {
      result_.outputs[graph_.name(graph_.results()[i])] = kept_[i];
    }
    result_.watched.assign(kept_.begin() + static_cast<int64_t>(outputs_), kept_.end());
    return std::move(result_);
  }

 private:
  absl::Status ReadLabels() {
    const Tensor& labels = options_.labels;
    if (!labels) return absl::OkStatus();
    if (outputs_ == 0 || labels.size() == 0 || labels.size() % stacks_.runs() != 0 ||
        !(IsInteger(labels.element()) || IsFloat(labels.element()))) {
      return Invalid("labels: they are ", ToString(labels.type()), "; expected numbers for ",
                     stacks_.runs(), " runs");
    }
    labels_ = labels.ToReals();
    result_.top1 = {.total = labels.size()};
    return absl::OkStatus();
  }

  absl::StatusOr<Tensors> Compute(int64_t run) {
    LOWBIT_ASSIGN_OR_RETURN(Tensors inputs, stacks_.Inputs(run));
    for (size_t i = 0; i < inputs.size(); ++i) {
      LOWBIT_ASSIGN_OR_RETURN(inputs[i], FitInput(graph_, graph_.parameters()[i], inputs[i]));
    }
    RunOptions options = {.state = has_state_ ? &state_ : nullptr};
    if (result_.runs == 1) options.progress = evaluator_.progress();
    return evaluator_.Run(graph_, inputs, options);
  }

  absl::Status RunOne(int64_t run) {
    LOWBIT_ASSIGN_OR_RETURN(const Tensors results, Compute(run));
    for (size_t i = options_.keep_outputs ? 0 : outputs_; i < kept_.size(); ++i) {
      LOWBIT_RETURN_IF_ERROR(Keep(run, results[i], kept_[i]));
    }
    int64_t right = 0;
    if (const size_t each = labels_.size() / result_.runs; each > 0) {
      LOWBIT_ASSIGN_OR_RETURN(
          right, CountRight(results[0], absl::MakeSpan(labels_).subspan(run * each, each)));
    }
    const std::lock_guard lock(mutex_);
    if (result_.top1) result_.top1->right += right;
    for (size_t i = 0; i < result_.overflows.size(); ++i) {
      const Tensor& exact = results[kept_.size() + i];
      result_.overflows[i].sums += exact.size();
      result_.overflows[i].overflows +=
          std::count(exact.data(), exact.data() + exact.size(), std::byte{0});
    }
    const double share = static_cast<double>(++done_) / static_cast<double>(result_.runs);
    return Tell(evaluator_.progress(), {Progress::Activity::kRunning, share});
  }

  absl::Status Keep(int64_t run, Tensor part, Tensor& all) const {
    if (result_.runs == 1 && !stacks_.adds_axis()) {
      all = std::move(part);
      return absl::OkStatus();
    }
    if (BitWidth(part.element()) < 8) {
      LOWBIT_ASSIGN_OR_RETURN(part, InNumpyType(part));
    }
    Ints extents = part.extents();
    if (stacks_.adds_axis() || extents.empty()) extents.insert(extents.begin(), 1);
    extents[0] *= result_.runs;
    if (run == 0) {
      LOWBIT_ASSIGN_OR_RETURN(all, Tensor::Allocate(part.element(), extents));
    }
    if (all.extents() != extents) {
      return Invalid("an output is ", ToString(part.type()),
                     ", unlike that of the first sample, so they cannot be stacked");
    }
    std::copy_n(part.data(), part.byte_size(), all.mutable_data() + run * part.byte_size());
    return absl::OkStatus();
  }

  Graph graph_;
  const Stacks& stacks_;
  const Evaluator& evaluator_;
  const DataSetOptions& options_;
  size_t outputs_;
  Tensors kept_;
  std::vector<double> labels_;
  bool has_state_ = false;
  NamedTensors state_;

  std::mutex mutex_;  // Guards the rest.
  DataSetRun result_;
  int64_t done_ = 0;
  absl::Status status_;
};

}  // namespace

absl::StatusOr<DataSetRun> RunDataSet(const Graph& graph, const NamedTensors& inputs,
                                      const Evaluator& evaluator, const DataSetOptions& options) {
  LOWBIT_ASSIGN_OR_RETURN(const Stacks stacks, Stacks::Of(graph, inputs));
  return DataSetRunner(graph, stacks, evaluator, options).Run();
}

std::string Summary(const DataSetRun& run) {
  const auto share = [](int64_t part, int64_t whole) {
    const double percent =
        100 * static_cast<double>(part) / std::max(static_cast<double>(whole), 1.0);
    return absl::StrFormat("%d of %d (%.2f%%)", part, whole, percent);
  };
  std::string text;
  if (run.top1) absl::StrAppend(&text, "Top-1: ", share(run.top1->right, run.top1->total), "\n");
  for (const LayerOverflows& layer : run.overflows) {
    absl::StrAppend(&text, "Overflows in ", Printable(layer.layer), ": ",
                    share(layer.overflows, layer.sums), "\n");
  }
  return text;
}

}  // namespace lowbit
