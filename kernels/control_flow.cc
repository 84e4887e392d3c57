#include "lowbit/kernels/control_flow.h"

#include <algorithm>

#include "lowbit/ir/ops/control_flow.h"
#include "lowbit/ir/ops/indexing.h"
#include "lowbit/ir/ops/reshaping.h"
#include "lowbit/ir/ops/slicing.h"
#include "lowbit/kernels/structured_kernels.h"
#include "lowbit/kernels/work_type.h"

namespace lowbit {
namespace {

// Far more than any network needs, and few enough that a loop with no end is found out in seconds.
constexpr int64_t kMaxTrips = 1'000'000;

struct FlowCall {
  const Op& op;
  absl::Span<const Tensor> inputs;
  const Evaluator& evaluator;
  BodyRunner run_body;
};

absl::StatusOr<int64_t> OnlyElement(const Tensor& tensor, absl::string_view role) {
  if (tensor.size() == 1) return tensor.Integer(0);
  return Invalid("the ", role, " is ", ToString(tensor.type()), "; expected one element");
}

int64_t EntryOrZero(const Ints& list, size_t index) { return list.empty() ? 0 : list[index]; }

// The type of parameter or result `index` of a body.
const TensorType& ParameterType(const Body& body, size_t index) {
  return body.graph->type(body.graph->output(body.graph->parameters()[index]));
}
const TensorType& ResultType(const Body& body, size_t index) {
  return body.graph->type(body.graph->input(body.graph->results()[index], 0));
}

// Joins `parts` along a new axis. `type` is what is known of a part, for when there are none.
absl::StatusOr<Tensor> Stack(const Evaluator& evaluator, Tensors parts, int64_t axis,
                             const TensorType& type) {
  Ints extents;
  for (const Dim& dim : type.shape.dims()) extents.push_back(dim.known() ? dim.value() : 0);
  if (!parts.empty()) extents = parts.front().extents();
  LOWBIT_ASSIGN_OR_RETURN(axis, NormalizeAxis(axis, static_cast<int>(extents.size()) + 1));
  Ints slab = extents;
  slab.insert(slab.begin() + axis, parts.empty() ? 0 : 1);
  if (parts.empty()) return Tensor::Allocate(type.element, slab);
  for (Tensor& part : parts) {
    if (part.extents() != extents) {
      return Invalid("a stacked result changes from ", ToString(Shape(extents)), " to ",
                     ToString(Shape(part.extents())));
    }
    part = part.Reshaped(slab);
  }
  return ApplyOne(evaluator, Concat{.axis = axis}, parts);
}

// The values that pass from one iteration to the next, and those that each one leaves behind.
class Iterations {
 public:
  // The carried values are the body's results from `first` on, and the stacked ones follow.
  Iterations(const Body& body, absl::Span<const Tensor> initial, size_t first)
      : body_(body),
        first_(first),
        carried_(initial.begin(), initial.end()),
        stacks_(body.graph->results().size() - first - initial.size()) {}

  const Tensors& carried() const { return carried_; }

  void Take(const Tensors& results) {
    size_t next = first_;
    for (Tensor& value : carried_) value = results[next++];
    for (Tensors& stack : stacks_) stack.push_back(results[next++]);
  }

  absl::StatusOr<Tensors> Finish(const Evaluator& evaluator, const Ints& axes,
                                 const Ints& reversed) {
    Tensors results = carried_;
    for (size_t i = 0; i < stacks_.size(); ++i) {
      if (EntryOrZero(reversed, i) != 0) std::reverse(stacks_[i].begin(), stacks_[i].end());
      const TensorType& type = ResultType(body_, first_ + results.size());
      LOWBIT_ASSIGN_OR_RETURN(Tensor stacked,
                              Stack(evaluator, std::move(stacks_[i]), EntryOrZero(axes, i), type));
      results.push_back(std::move(stacked));
    }
    return results;
  }

 private:
  const Body& body_;
  size_t first_;
  Tensors carried_;
  std::vector<Tensors> stacks_;
};

size_t OwnParameterCount(const Body& body) {
  return body.graph->parameters().size() - body.captures.size();
}

absl::StatusOr<Tensors> RunIf(const FlowCall& call) {
  const If& op = *call.op.As<If>();
  LOWBIT_ASSIGN_OR_RETURN(const int64_t condition, OnlyElement(call.inputs[0], "condition"));
  return call.run_body(condition != 0 ? op.then_body : op.else_body, {});
}

// Exporters declare a loop's counter and condition as scalars or as lists of one.
Tensor LoopControl(const Body& body, size_t index, ElementType type, int64_t value) {
  const TensorType& declared = ParameterType(body, index);
  return Tensor::FromIntegers(declared.element == ElementType::kUnknown ? type : declared.element,
                              Ints(declared.rank(), 1), {value});
}

// Whether it is plain that the body never turns the condition off.
bool KeepsGoing(const Graph& body) {
  ValueId going = body.input(body.results()[0], 0);
  while (body.Match<Identity>(going) != nullptr) going = body.input(body.producer(going), 0);
  const Tensor* constant = body.constant(going);
  if (constant != nullptr) return constant->size() == 1 && constant->Integer(0) != 0;
  return going == body.output(body.parameters()[1]);
}

absl::StatusOr<Tensors> RunLoop(const FlowCall& call) {
  const Body& body = call.op.As<Loop>()->body;
  const Tensor limit = call.inputs.empty() ? Tensor() : call.inputs[0];
  const Tensor condition = call.inputs.size() < 2 ? Tensor() : call.inputs[1];
  if (!limit && !condition) return Invalid("without a trip count or a condition it never ends");
  LOWBIT_ASSIGN_OR_RETURN(const int64_t trips,
                          limit ? OnlyElement(limit, "trip count") : INT64_MAX);
  LOWBIT_ASSIGN_OR_RETURN(int64_t going, condition ? OnlyElement(condition, "condition") : 1);
  const size_t first_carried = std::min<size_t>(2, call.inputs.size());
  Iterations iterations(body, call.inputs.subspan(first_carried, OwnParameterCount(body) - 2), 1);
  const bool too_long = trips > kMaxTrips && (!condition || KeepsGoing(*body.graph));
  for (int64_t trip = 0; trip < trips && (going != 0 || !condition); ++trip) {
    if (too_long || trip == kMaxTrips) {
      return Unsupported("it takes more than the limit of ", kMaxTrips, " trips");
    }
    LOWBIT_RETURN_IF_ERROR(Tell(call.evaluator.progress()));
    Tensors inputs = {LoopControl(body, 0, ElementType::kI64, trip),
                      LoopControl(body, 1, ElementType::kBool, going)};
    inputs.insert(inputs.end(), iterations.carried().begin(), iterations.carried().end());
    LOWBIT_ASSIGN_OR_RETURN(const Tensors results, call.run_body(body, std::move(inputs)));
    LOWBIT_ASSIGN_OR_RETURN(going, OnlyElement(results[0], "condition"));
    iterations.Take(results);
  }
  return iterations.Finish(call.evaluator, {}, {});
}

absl::StatusOr<int64_t> ScanLength(const Scan& op, absl::Span<const Tensor> scanned) {
  int64_t length = 0;
  for (size_t i = 0; i < scanned.size(); ++i) {
    LOWBIT_ASSIGN_OR_RETURN(const int axis,
                            NormalizeAxis(EntryOrZero(op.input_axes, i), scanned[i].rank()));
    const int64_t extent = scanned[i].extents()[axis];
    if (i > 0 && extent != length) {
      return Invalid("the scanned operands have lengths ", length, " and ", extent);
    }
    length = extent;
  }
  return length;
}

absl::StatusOr<Tensors> RunScan(const FlowCall& call) {
  const Scan& op = *call.op.As<Scan>();
  const size_t carried = OwnParameterCount(op.body) - op.scanned_count;
  const absl::Span<const Tensor> scanned = call.inputs.subspan(carried, op.scanned_count);
  LOWBIT_ASSIGN_OR_RETURN(const int64_t length, ScanLength(op, scanned));
  Iterations iterations(op.body, call.inputs.first(carried), 0);
  for (int64_t step = 0; step < length; ++step) {
    Tensors inputs = iterations.carried();
    for (size_t i = 0; i < scanned.size(); ++i) {
      const int64_t position = EntryOrZero(op.input_reversed, i) != 0 ? length - 1 - step : step;
      const Tensor index = Tensor::FromIntegers(ElementType::kI64, {}, {position});
      LOWBIT_ASSIGN_OR_RETURN(
          inputs.emplace_back(),
          ApplyOne(call.evaluator, Gather{.axis = EntryOrZero(op.input_axes, i)},
                   {scanned[i], index}));
    }
    LOWBIT_ASSIGN_OR_RETURN(const Tensors results, call.run_body(op.body, std::move(inputs)));
    iterations.Take(results);
  }
  return iterations.Finish(call.evaluator, op.output_axes, op.output_reversed);
}

absl::StatusOr<Tensors> ControlFlowKernel(const KernelCall& call) {
  // A lazy operand would be computed again in every iteration.
  Tensors inputs(call.inputs.begin(), call.inputs.end());
  for (Tensor& input : inputs) {
    if (!input.source() || call.op.As<If>()) continue;
    LOWBIT_ASSIGN_OR_RETURN(input, call.evaluator.Materialize(input));
  }
  return RunControlFlow(call.op, inputs, call.evaluator, [&](const Body& body, Tensors own) {
    for (const int64_t port : body.captures) own.push_back(inputs[port]);
    return call.evaluator.Run(*body.graph, own);
  });
}

}  // namespace

bool IsControlFlow(const Op& op) { return op.As<If>() || op.As<Loop>() || op.As<Scan>(); }

absl::StatusOr<Tensors> RunControlFlow(const Op& op, absl::Span<const Tensor> inputs,
                                       const Evaluator& evaluator, BodyRunner run_body) {
  const FlowCall call = {op, inputs, evaluator, run_body};
  if (op.As<If>()) return RunIf(call);
  return op.As<Loop>() ? RunLoop(call) : RunScan(call);
}

void AddControlFlowKernels(KernelRegistry& kernels) {
  kernels.Add<If>(ControlFlowKernel);
  kernels.Add<Loop>(ControlFlowKernel);
  kernels.Add<Scan>(ControlFlowKernel);
}

}  // namespace lowbit
