// ONNX Runtime's quick convolutions take channels 16 at a time. Where a run of them has another
// number, the first makes spare channels, and the last gives those a weight of 0.
#include "absl/algorithm/container.h"
#include "absl/container/flat_hash_map.h"
#include "lowbit/ir/ops/contraction.h"
#include "lowbit/ir/ops/elementwise.h"
#include "lowbit/ir/ops/expansion.h"
#include "lowbit/ir/ops/pairs.h"
#include "lowbit/ir/ops/reduction.h"
#include "lowbit/ir/ops/slicing.h"
#include "lowbit/kernels/evaluator.h"
#include "lowbit/passes/quantization/param.h"
#include "lowbit/passes/rules/rule.h"
#include "lowbit/passes/rules/walk.h"
#include "lowbit/passes/runtime/rewrites.h"

namespace lowbit {
namespace {

constexpr int64_t kLanes = 16;
// With shorter sums, cutting the spare channels off again costs more than they gain.
constexpr int64_t kLongSum = 128;

enum class Role : uint8_t { kOther, kDense, kDepthwise, kByElement };

Role RoleOf(const Graph& graph, NodeId node) {
  const auto is_known = [&](ValueId value) { return value == kNoValue || graph.constant(value); };
  const ValueSpan in = graph.inputs(node);
  if (const auto* op = graph.Match<RequantizedConvolution>(node)) {
    if (!absl::c_all_of(in.subspan(1), is_known) || graph.element(in[0]) != ElementType::kU8 ||
        graph.element(in[requantized::kB]) != ElementType::kI8 ||
        Param::Of(graph, in[requantized::kBZero]) != Param(0) ||
        graph.constant(in[requantized::kB])->size() == 0) {
      return Role::kOther;
    }
    if (op->groups == 1) return Role::kDense;
    return IsDepthwise({.groups = op->groups}, graph.shape(in[requantized::kB])) ? Role::kDepthwise
                                                                                 : Role::kOther;
  }
  const Op& op = graph.op(node);
  const bool by_element = op.Is(kMaximum) ? graph.shape(in[0]) == graph.shape(in[1])
                                          : op.As<Clamp>() || op.Is(Pool{Pool::Kind::kMax});
  return by_element && graph.output_count(node) == 1 ? Role::kByElement : Role::kOther;
}

// The values that must have as many channels as each other.
class Region {
 public:
  Region(const RuleContext& context, NodeId first)
      : context_(context),
        graph_(context.graph),
        patch_(graph_),
        walk_(graph_.output(first)),
        channels_(graph_.constant(graph_.input(first, requantized::kB))->extents()[0]),
        spare_((kLanes - channels_ % kLanes) % kLanes) {}

  absl::StatusOr<Outcome> Widen() && {
    if (spare_ == 0 || !Collect() || !Gains()) return NoMatch{};
    for (const Use& use : ends_) {
      const ValueId padded = Padded(graph_.input(use.node, use.port));
      if (use.port != 0 || RoleOf(graph_, use.node) != Role::kDense) {
        patch_.ReplaceInput(use.node, use.port,
                            patch_.Add(Slice{}, {padded, patch_.List({0}), patch_.List({channels_}),
                                                 patch_.List({1})}));
        continue;
      }
      Values inputs(graph_.inputs(use.node).begin(), graph_.inputs(use.node).end());
      inputs[0] = padded;
      inputs[requantized::kB] = Extended(inputs[requantized::kB], 1, Pad::Mode::kConstant);
      patch_.Replace(graph_.output(use.node),
                     patch_.AddInPlaceOf(use.node, graph_.op(use.node), inputs));
    }
    LOWBIT_RETURN_IF_ERROR(patch_.status());
    return std::move(patch_);
  }

 private:
  int DataPorts(NodeId node) const { return graph_.op(node).Is(kMaximum) ? 2 : 1; }

  // False unless dense convolutions make all that enters.
  bool Collect() {
    bool fits = true;
    const auto add = [&](ValueId value) { fits &= walk_.Add(value); };
    for (const ValueId value : walk_) {
      const NodeId node = graph_.producer(value);
      const Role role = RoleOf(graph_, node);
      if (role == Role::kOther) return false;
      for (int port = 0; role != Role::kDense && port < DataPorts(node); ++port)
        add(graph_.input(node, port));
      has_depthwise_ |= role == Role::kDepthwise;
      for (const Use& use : graph_.uses(value)) {
        if (RoleOf(graph_, use.node) >= Role::kDepthwise) {
          add(graph_.output(use.node));
        } else {
          ends_.push_back(use);
        }
      }
    }
    return fits && absl::c_none_of(ends_, [&](const Use& use) {
             return graph_.output_count(use.node) == 1 &&
                    absl::c_linear_search(walk_.values(), graph_.output(use.node));
           });
  }

  bool Gains() const {
    if (has_depthwise_) return true;
    if (channels_ > kLanes && channels_ % (kLanes / 2) == 0) return false;
    const Tensor& weights = *graph_.constant(graph_.input(walk_.values()[0], requantized::kB));
    const auto takes_spares = [&](const Use& use) {
      return RoleOf(graph_, use.node) == Role::kDense;
    };
    return weights.extents()[1] % 4 == 0 &&
           (weights.size() / channels_ >= kLongSum || absl::c_all_of(ends_, takes_spares));
  }

  ValueId Extended(ValueId constant, int axis, Pad::Mode mode) {
    const Tensor& tensor = *graph_.constant(constant);
    Ints pads(2 * static_cast<size_t>(tensor.rank()));
    pads[tensor.rank() + axis] = spare_;
    const absl::StatusOr<Tensors> results =
        context_.evaluator.Defer(Pad{mode}, {tensor, Tensor::List(pads)});
    patch_.Fail(results.status());
    return results.ok() ? patch_.Constant(results->front()) : kNoValue;
  }

  // The spare channels repeat the last one.
  ValueId Padded(ValueId value) {
    if (const auto known = padded_.find(value); known != padded_.end()) return known->second;
    const NodeId node = graph_.producer(value);
    const Role role = RoleOf(graph_, node);
    Values inputs(graph_.inputs(node).begin(), graph_.inputs(node).end());
    for (int port = 0; role != Role::kDense && port < DataPorts(node); ++port)
      inputs[port] = Padded(inputs[port]);
    for (const size_t port :
         {requantized::kB, requantized::kBScale, requantized::kBZero, requantized::kBias}) {
      if (role == Role::kByElement || port >= inputs.size() ||
          graph_.shape(inputs[port]).rank() == 0)
        continue;
      if (graph_.shape(inputs[port])[0] == channels_)
        inputs[port] = Extended(inputs[port], 0, Pad::Mode::kEdge);
    }
    Op op = graph_.op(node);
    if (role == Role::kDepthwise)
      op = RequantizedConvolution{op.As<RequantizedConvolution>()->window, channels_ + spare_};
    return padded_[value] = patch_.AddInPlaceOf(node, op, inputs);
  }

  const RuleContext& context_;
  const Graph& graph_;
  Patch patch_;
  Walk walk_;
  std::vector<Use> ends_;
  absl::flat_hash_map<ValueId, ValueId> padded_;
  int64_t channels_;
  int64_t spare_;
  bool has_depthwise_ = false;
};

}  // namespace

void AddChannelRewrites(Rewrites& rewrites) {
  rewrites.push_back(
      {.name = "pad-channels",
       .stage = Stage::kFinish,
       .meaning = "Pads the channels between fused convolutions to a multiple of 16.",
       .anchors = At<RequantizedConvolution>(),
       .rule = [](const RuleContext& context, NodeId node) -> absl::StatusOr<Outcome> {
         if (RoleOf(context.graph, node) != Role::kDense) return NoMatch{};
         return Region(context, node).Widen();
       },
       .optional = true});
}

}  // namespace lowbit
