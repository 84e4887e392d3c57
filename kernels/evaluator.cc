#include "lowbit/kernels/evaluator.h"

#include <algorithm>
#include <numeric>

#include "absl/strings/str_join.h"
#include "lowbit/ir/builder.h"
#include "lowbit/ir/ops/boundary.h"
#include "lowbit/ir/ops/composite.h"
#include "lowbit/ir/ops/opaque.h"
#include "lowbit/ir/thread_pool.h"
#include "lowbit/kernels/lazy_source.h"
#include "lowbit/kernels/loops.h"
#include "lowbit/kernels/movement_kernels.h"

namespace lowbit {
namespace {

// Fewer elements than this are not worth another thread.
constexpr int64_t kElementsPerTask = int64_t{1} << 16;

absl::Status MaterializeAll(const Evaluator& evaluator, Tensors& tensors) {
  for (Tensor& tensor : tensors) {
    LOWBIT_ASSIGN_OR_RETURN(tensor, evaluator.Materialize(tensor));
  }
  return absl::OkStatus();
}

// One run of a graph. A value that is used once stays lazy, so its user computes it on the fly.
class Execution {
 public:
  Execution(const Evaluator& evaluator, const Graph& graph, const RunOptions& options)
      : evaluator_(evaluator),
        graph_(graph),
        options_(options),
        values_(graph.value_capacity()),
        uses_left_(graph.value_capacity()) {}

  // The results may be lazy.
  absl::StatusOr<Tensors> Run(absl::Span<const Tensor> inputs,
                              const ProgressCallback& progress = {}) {
    if (inputs.size() != graph_.parameters().size()) {
      return Invalid("the graph has ", graph_.parameters().size(), " inputs, but ", inputs.size(),
                     " were given");
    }
    for (size_t i = 0; i < inputs.size(); ++i) {
      LOWBIT_RETURN_IF_ERROR(Bind(graph_.parameters()[i], inputs[i]));
    }
    double done = 0;
    for (const NodeId node : graph_.Order()) {
      LOWBIT_RETURN_IF_ERROR(
          Tell(progress, {Progress::Activity::kRunning, done++ / graph_.node_count()}));
      if (graph_.Match<Result>(node)) continue;
      if (const absl::Status status = Step(node); !status.ok()) {
        return Within(absl::StrCat(graph_.Label(node), " (", graph_.op(node).name(), ")"), status);
      }
    }
    if (options_.state) {
      for (auto& [variable, value] : written_) (*options_.state)[variable] = std::move(value);
    }
    Tensors results;
    for (const NodeId node : graph_.results()) results.push_back(at(graph_.input(node, 0)));
    return results;
  }

 private:
  Tensor& at(ValueId value) { return values_[Index(value)]; }

  absl::Status Bind(NodeId node, const Tensor& given) {
    const ValueId value = graph_.output(node);
    const Tensor& tensor = given ? given : graph_.Match<Parameter>(node)->fallback;
    if (!tensor) return Invalid("input ", graph_.name(value), " is missing");
    if (!Merge(graph_.type(value), tensor.type()).ok()) {
      return Invalid("input ", graph_.name(value), " is ", ToString(tensor.type()), "; expected ",
                     ToString(graph_.type(value)));
    }
    at(value) = tensor;
    return absl::OkStatus();
  }

  absl::Status Step(NodeId node) {
    LOWBIT_ASSIGN_OR_RETURN(Tensors results, Compute(node, TakeInputs(node)));
    if (options_.observe) LOWBIT_RETURN_IF_ERROR(options_.observe(node, results));
    if (static_cast<int>(results.size()) != graph_.output_count(node)) {
      return absl::InternalError("its kernel gave the wrong number of results");
    }
    for (int i = 0; i < graph_.output_count(node); ++i) {
      const ValueId value = graph_.output(node, i);
      const size_t uses = uses_left_[Index(value)] = graph_.uses(value).size();
      if (uses > 1 && results[i].source()) {
        LOWBIT_ASSIGN_OR_RETURN(results[i], evaluator_.Materialize(results[i]));
      }
      at(value) = uses > 0 ? std::move(results[i]) : Tensor();
    }
    return absl::OkStatus();
  }

  Tensors TakeInputs(NodeId node) {
    Tensors inputs;
    inputs.reserve(graph_.inputs(node).size());
    for (const ValueId value : graph_.inputs(node)) {
      inputs.push_back(value == kNoValue ? Tensor() : at(value));
      if (value != kNoValue && --uses_left_[Index(value)] == 0) at(value) = Tensor();
    }
    return inputs;
  }

  absl::StatusOr<Tensors> Compute(NodeId node, const Tensors& inputs) {
    const Op& op = graph_.op(node);
    if (const auto* constant = op.As<Constant>()) return Tensors{constant->value};
    if (op.As<Parameter>()) return Tensors{at(graph_.output(node))};
    if (const auto* read = op.As<ReadState>()) {
      if (options_.state && options_.state->contains(read->variable)) {
        return Tensors{options_.state->at(read->variable)};
      }
      if (inputs.empty()) return Invalid("variable ", read->variable, " has no initial value");
      return inputs;
    }
    if (const auto* write = op.As<WriteState>()) {
      LOWBIT_ASSIGN_OR_RETURN(written_[write->variable], evaluator_.Materialize(inputs[0]));
      return Tensors();
    }
    return options_.observe ? evaluator_.Apply(op, inputs) : evaluator_.Defer(op, inputs);
  }

  const Evaluator& evaluator_;
  const Graph& graph_;
  const RunOptions& options_;
  Tensors values_;
  std::vector<size_t> uses_left_;
  NamedTensors written_;  // Reads in this run must not see these.
};

absl::StatusOr<Tensors> RunDecomposition(const KernelCall& call) {
  Graph graph;
  GraphBuilder builder(graph);
  Values inputs;
  for (const Tensor& input : call.inputs) {
    inputs.push_back(input ? builder.Constant(input) : kNoValue);
  }
  LOWBIT_ASSIGN_OR_RETURN(const Values results, call.op.Decompose(builder, inputs));
  for (const ValueId result : results) builder.Output("", result);
  LOWBIT_RETURN_IF_ERROR(builder.status());
  return Execution(call.evaluator, graph, {}).Run({});
}

absl::StatusOr<Tensors> Dispatch(const Kernel* kernel, const KernelCall& call) {
  const Op& op = call.op;
  if (call.results.size() == 1 && op.pure() && call.results[0].shape.elements() == 0) {
    return OneResult(Tensor::Allocate(call.results[0].element, ResultExtents(call)));
  }
  if (kernel) {
    absl::StatusOr<Tensors> results = (*kernel)(call);
    if (!absl::IsUnimplemented(results.status()) || !(op.has_movement() || op.decomposes())) {
      return results;
    }
  }
  if (op.has_movement()) {
    absl::StatusOr<Tensors> results = MoveElements(call);
    if (!absl::IsUnimplemented(results.status()) || !op.decomposes()) return results;
  }
  if (op.decomposes()) return RunDecomposition(call);
  const auto* opaque = op.As<Opaque>();
  const std::string cause = opaque ? WhyOpaque(*opaque, call.operands) : "";
  return Unsupported("there is no kernel for ", opaque ? opaque->type : op.name(),
                     cause.empty() ? "" : ": ", cause);
}

}  // namespace

Evaluator::Evaluator(KernelRegistry kernels, int threads, const Loops* loops,
                     ProgressCallback progress)
    : kernels_(std::move(kernels)),
      loops_(loops ? loops : SupportedLoops()),
      pool_(std::make_unique<ThreadPool>(threads)),
      progress_(std::move(progress)) {}

Evaluator::~Evaluator() = default;

int Evaluator::threads() const { return pool_->threads(); }

absl::StatusOr<Tensors> Evaluator::Defer(const Op& op, absl::Span<const Tensor> inputs) const {
  LOWBIT_RETURN_IF_ERROR(Tell(progress_));
  while (!inputs.empty() && !inputs.back()) inputs.remove_suffix(1);
  absl::InlinedVector<TensorType, 5> types(inputs.size());
  Operands operands;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (inputs[i]) types[i] = inputs[i].type();
    operands.push_back(inputs[i] ? Operand{&types[i], &inputs[i]} : Operand());
  }
  LOWBIT_ASSIGN_OR_RETURN(const ResultTypes results, op.InferTypes(operands));
  for (const TensorType& result : results) LOWBIT_RETURN_IF_ERROR(CheckShape(result.shape));
  return Dispatch(kernels_.Find(op), {op, inputs, operands, results, *this});
}

absl::StatusOr<Tensors> Evaluator::Apply(const Op& op, absl::Span<const Tensor> inputs) const {
  LOWBIT_ASSIGN_OR_RETURN(Tensors results, Defer(op, inputs));
  LOWBIT_RETURN_IF_ERROR(MaterializeAll(*this, results));
  return results;
}

absl::StatusOr<Tensor> Evaluator::Materialize(const Tensor& tensor) const {
  if (!tensor.source()) return tensor ? tensor.Materialize() : tensor;
  LOWBIT_ASSIGN_OR_RETURN(Tensor result, Tensor::Allocate(tensor.element(), tensor.extents()));
  // Every task starts a byte.
  const int64_t grain = std::lcm(GrainOf(tensor), BitWidth(tensor.element()) < 8 ? 4 : 1);
  const int64_t task = RoundUp(kElementsPerTask, grain);
  ParallelFor(DivideUp(tensor.size(), task), 1, [&](int64_t begin, int64_t end) {
    const int64_t first = begin * task;
    tensor.Read(first, std::min(end * task, tensor.size()) - first,
                result.mutable_data() + ByteSize(tensor.element(), first));
  });
  return result;
}

absl::StatusOr<Tensors> Evaluator::Run(const Graph& graph, absl::Span<const Tensor> inputs,
                                       const RunOptions& options) const {
  LOWBIT_ASSIGN_OR_RETURN(Tensors results,
                          Execution(*this, graph, options).Run(inputs, options.progress));
  LOWBIT_RETURN_IF_ERROR(MaterializeAll(*this, results));
  return results;
}

absl::StatusOr<NamedTensors> Evaluator::RunNamed(const Graph& graph, const NamedTensors& inputs,
                                                 const RunOptions& options) const {
  std::vector<absl::string_view> names;
  Tensors ordered;
  for (const NodeId node : graph.parameters()) {
    const std::string& name = graph.name(graph.output(node));
    names.emplace_back(name);
    ordered.push_back(inputs.contains(name) ? inputs.at(name) : Tensor());
  }
  for (const auto& [name, tensor] : inputs) {
    if (std::find(names.begin(), names.end(), name) == names.end()) {
      return Invalid("there is no input named ", name,
                     "; the inputs are: ", absl::StrJoin(names, ", "));
    }
  }
  // Bodies and decompositions never run by name, so the share is that of the whole run.
  LOWBIT_ASSIGN_OR_RETURN(Tensors results,
                          Execution(*this, graph, options).Run(ordered, progress_));
  LOWBIT_RETURN_IF_ERROR(MaterializeAll(*this, results));
  NamedTensors named;
  for (size_t i = 0; i < results.size(); ++i) {
    named[graph.name(graph.results()[i])] = std::move(results[i]);
  }
  return named;
}

void Evaluator::ParallelFor(int64_t count, int64_t grain,
                            absl::FunctionRef<void(int64_t, int64_t)> work) const {
  pool_->ParallelFor(count, grain, work);
}

}  // namespace lowbit
