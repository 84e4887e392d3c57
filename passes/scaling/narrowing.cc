// Computes in f16 whatever a graph computes in f32 from its inputs.
#include <algorithm>
#include <cmath>

#include "absl/container/flat_hash_map.h"
#include "lowbit/ir/ops/boundary.h"
#include "lowbit/ir/ops/contraction.h"
#include "lowbit/ir/ops/elementwise.h"
#include "lowbit/ir/ops/normalization.h"
#include "lowbit/ir/ops/resize.h"
#include "lowbit/kernels/evaluator.h"
#include "lowbit/passes/quantization/affine.h"
#include "lowbit/passes/quantization/elements.h"
#include "lowbit/passes/quantization/grid.h"
#include "lowbit/passes/quantization/layer.h"
#include "lowbit/passes/rules/rule.h"
#include "lowbit/passes/scaling/rewrites.h"

namespace lowbit {
namespace {

bool StaysWide(const Graph& graph, NodeId node) {
  const Op& op = graph.op(node);
  return IsContraction(op) ? !Layer::Match(graph, node) : !op.pure() || op.traits().needs_f32;
}

// Whether `node` scales a graph input, or a value for the outputs: that is part of the conversion.
bool ScalesAtEdge(const Graph& graph, NodeId node) {
  if (!graph.op(node).Is(kMultiply)) return false;
  const std::optional<Dequantized> scaled = MatchAffine(graph, graph.output(node));
  return scaled && (graph.Match<Parameter>(scaled->codes) != nullptr ||
                    std::ranges::all_of(graph.uses(graph.output(node)), [&](Use use) {
                      return graph.Match<Result>(use.node) != nullptr;
                    }));
}

// Declines a constant that f16 would turn into an infinity, or a scalar that it would turn into 0.
std::optional<Declined> CheckConstant(const Graph& graph, NodeId node, const Tensor& constant) {
  const double largest = Magnitude(HullOf(constant));
  const double rounded = RoundTo(ElementType::kF16, largest);
  // An infinite bound clamps no more than a huge one.
  const bool overflows = largest > 0 && std::isinf(rounded) && !std::isinf(largest) &&
                         graph.Match<Clamp>(node) == nullptr;
  const bool vanishes =
      constant.size() == 1 && largest > 0 && rounded == 0 && !IsContraction(graph.op(node));
  if (!overflows && !vanishes) return std::nullopt;
  return Declined{.code = "constant-outside-half",
                  .reason = absl::StrCat("f16 cannot hold the constant ", largest),
                  .hint = "keep constants between 6e-8 and 65504 in size"};
}

class Narrower {
 public:
  explicit Narrower(PassContext& pass) : pass_(pass), graph_(pass.context().graph) {}

  absl::Status Visit(NodeId node) {
    const Op& op = graph_.op(node);
    const bool contraction = IsContraction(op);
    const auto any_input = [&](Role role) {
      return std::ranges::any_of(graph_.inputs(node),
                                 [&](ValueId in) { return RoleOf(in) == role; });
    };
    // Arithmetic on shapes starts from a Convert or a constant, and needs more than 11 bits.
    if (op.As<Constant>() != nullptr || op.As<Convert>() != nullptr) return absl::OkStatus();
    if (StaysWide(graph_, node) || ScalesAtEdge(graph_, node)) return Mark(node, Role::kData);
    if (any_input(Role::kExtreme) && !contraction) {
      return Mark(node, op.As<Softmax>() != nullptr ? Role::kData : Role::kExtreme);
    }
    for (const ValueId value : graph_.inputs(node)) {
      const Tensor* constant = graph_.constant(value);
      if (constant == nullptr || constant->element() != ElementType::kF32) continue;
      if (std::optional<Declined> why = CheckConstant(graph_, node, *constant)) {
        LOWBIT_RETURN_IF_ERROR(pass_.Submit(node, *std::move(why)));
        return Mark(node, Role::kExtreme);
      }
    }
    if (!any_input(Role::kData) && !contraction) return absl::OkStatus();
    return TakesHalf(node) ? Narrow(node) : Mark(node, Role::kData);
  }

 private:
  // Of an f32 value. One that an extreme constant went into stays f32 up to a softmax or a layer.
  enum class Role : uint8_t { kOther, kData, kExtreme };

  Role RoleOf(ValueId value) const {
    const auto found = roles_.find(value);
    return found == roles_.end() ? Role::kOther : found->second;
  }

  absl::Status Mark(NodeId node, Role role) {
    for (const ValueId value : graph_.outputs(node)) {
      if (graph_.element(value) == ElementType::kF32) roles_[value] = role;
    }
    return absl::OkStatus();
  }

  bool IsNarrowed(NodeId node, int port) const {
    const ValueId value = graph_.input(node, port);
    return value != kNoValue && graph_.element(value) == ElementType::kF32 &&
           (port == 0 || graph_.Match<Resize>(node) == nullptr);
  }

  // Whether `node` has operands to narrow, and its op accepts them so.
  bool TakesHalf(NodeId node) const {
    const ValueSpan in = graph_.inputs(node);
    std::vector<TensorType> halves;
    halves.reserve(in.size());
    Operands operands;
    for (int port = 0; port < static_cast<int>(in.size()); ++port) {
      if (IsNarrowed(node, port)) halves.push_back({ElementType::kF16, graph_.shape(in[port])});
      operands.push_back(IsNarrowed(node, port) ? Operand{&halves.back()}
                                                : graph_.operand(in[port]));
    }
    return !halves.empty() && graph_.op(node).InferTypes(operands).ok();
  }

  absl::StatusOr<ValueId> HalfOf(Patch& patch, ValueId value) {
    if (const auto found = halves_.find(value); found != halves_.end()) return found->second;
    const Tensor* constant = graph_.constant(value);
    if (constant == nullptr) return halves_[value] = patch.ConvertTo(value, ElementType::kF16);
    LOWBIT_ASSIGN_OR_RETURN(const Tensors half, pass_.context().evaluator.Defer(
                                                    Convert{ElementType::kF16}, {*constant}));
    return halves_[value] = patch.Constant(half.front());
  }

  // Each result goes back to f32 by a Convert, which is dropped once all its users are narrow too.
  absl::Status Narrow(NodeId node) {
    Patch patch(graph_);
    Values operands(graph_.inputs(node).begin(), graph_.inputs(node).end());
    for (int port = 0; port < static_cast<int>(operands.size()); ++port) {
      if (!IsNarrowed(node, port)) continue;
      LOWBIT_ASSIGN_OR_RETURN(operands[port], HalfOf(patch, operands[port]));
    }
    const Values results = patch.AddMultiInPlaceOf(node, graph_.op(node), operands);
    LOWBIT_RETURN_IF_ERROR(patch.status());
    for (int index = 0; index < graph_.output_count(node); ++index) {
      const ValueId old = graph_.output(node, index);
      const ValueId wide = patch.ConvertTo(results[index], graph_.element(old));
      patch.Replace(old, wide);
      if (graph_.element(old) == ElementType::kF32) roles_[wide] = Role::kData;
      if (wide == results[index]) continue;
      halves_[wide] = results[index];
      patch.NameValue(results[index], graph_.name(old));
    }
    return pass_.Submit(node, Lossy{std::move(patch), std::nullopt});
  }

  PassContext& pass_;
  const Graph& graph_;
  absl::flat_hash_map<ValueId, Role> roles_;
  absl::flat_hash_map<ValueId, ValueId> halves_;
};

absl::Status NarrowToHalf(PassContext& pass) {
  const Graph& graph = pass.context().graph;
  Narrower narrower(pass);
  for (const NodeId node : graph.Order()) {
    if (graph.contains(node)) LOWBIT_RETURN_IF_ERROR(narrower.Visit(node));
  }
  return absl::OkStatus();
}

}  // namespace

void AddNarrowing(Rewrites& rewrites) {
  rewrites.push_back({.name = "narrow-to-half",
                      .exactness = Exactness::kLossy,
                      .stage = Stage::kAdapt,
                      .meaning = "Computes in f16 between the graph's f32 inputs and outputs.",
                      .pass = NarrowToHalf});
}

}  // namespace lowbit
