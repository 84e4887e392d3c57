// Carries power-of-two factors through the graph. A stored value is a dequantization with the scale
// 1 / factor, so the graph computes the same function after every step.
#include <algorithm>

#include "lowbit/ir/ops/boundary.h"
#include "lowbit/ir/ops/contraction.h"
#include "lowbit/ir/ops/elementwise.h"
#include "lowbit/ir/ops/quantization.h"
#include "lowbit/passes/quantization/grid.h"
#include "lowbit/passes/quantization/param.h"
#include "lowbit/passes/rules/marks.h"
#include "lowbit/passes/rules/rule.h"
#include "lowbit/passes/rules/walk.h"
#include "lowbit/passes/scaling/factors.h"
#include "lowbit/passes/scaling/rewrites.h"

namespace lowbit {
namespace {

// `stored` holds factor * x.
struct Scaled {
  ValueId stored;
  double factor = 1;
};

Scaled MatchScaled(const Graph& graph, ValueId value) {
  const std::optional<Dequantized> scaled = MatchDequantize(graph, value);
  if (!scaled || graph.element(scaled->codes) != graph.element(value) || !scaled->grid.zero.Is(0) ||
      !scaled->grid.is_scalar() || !IsPowerOfTwo(scaled->grid.scale.scalar())) {
    return {value};
  }
  return {scaled->codes, 1 / scaled->grid.scale.scalar()};
}

ValueId AddUnscaled(Patch& patch, const Scaled& scaled) {
  return AddDequantize(patch, scaled.stored, {.scale = 1 / scaled.factor},
                       patch.element(scaled.stored));
}

// How the factor of an op's results follows from those of its operands.
struct Law {
  enum class Kind : uint8_t {
    kReset,     // Every operand needs the factor 1.
    kShared,    // `ports` and the results have one factor.
    kProduct,   // The factors of operands 0 and 1 multiply, and `ports` are added to the product.
    kQuotient,  // They divide.
  };

  Kind kind = Kind::kReset;
  Ints ports;
};

Law LawOf(const Graph& graph, NodeId node) {
  const Op& op = graph.op(node);
  const auto count = std::ssize(graph.inputs(node));
  if (graph.output_count(node) == 0 || !IsWideFloat(graph.element(graph.output(node)))) return {};
  if (op.Is(kDivide)) return {Law::Kind::kQuotient};
  if (op.Is(Binary{Binary::Kind::kPower}) && Param::Of(graph, graph.input(node, 1)) == Param(1))
    return {Law::Kind::kShared, {0}};
  const bool multiplies = op.Is(kMultiply) || op.As<ScaleShift>() ||
                          (op.As<Convolution>() && count <= 3) || (op.As<MatMul>() && count == 2);
  if (!multiplies && !op.traits().homogeneous) return {};
  Law law = {multiplies ? Law::Kind::kProduct : Law::Kind::kShared};
  const PortMask ports = multiplies ? PortMask{2} : op.traits().values();
  for (int port = 0; port < count; ++port) {
    if (ports.contains(port) && graph.input(node, port) != kNoValue) law.ports.push_back(port);
  }
  return law;
}

// Whether `node` hands its operand to the outside, or to f32.
bool LeavesHalf(const Graph& graph, NodeId node) {
  const auto* convert = graph.Match<Convert>(node);
  return graph.Match<Result>(node) != nullptr ||
         (convert != nullptr && convert->type == ElementType::kF32);
}

class Propagator {
 public:
  Propagator(PassContext& pass, std::vector<double> headroom)
      : pass_(pass), graph_(pass.context().graph), headroom_(std::move(headroom)) {}

  absl::Status Visit(NodeId node) {
    Values results = graph_.outputs(node);
    const auto is_plain = [&](ValueId in) {
      return MatchScaled(graph_, in).factor == 1 && !requests().contains(in);
    };
    if (!LeavesHalf(graph_, node) && !std::ranges::all_of(graph_.inputs(node), is_plain)) {
      LOWBIT_ASSIGN_OR_RETURN(results, Propagate(node));
    }
    for (const ValueId result : results) LOWBIT_RETURN_IF_ERROR(MeetRequest(result));
    return absl::OkStatus();
  }

 private:
  // The factors that a node needs on each operand, and gives its results. All are absolute.
  struct Plan {
    std::vector<double> operands;
    double results = 1;
  };

  absl::flat_hash_map<ValueId, double>& requests() { return pass_.marks().requested_factors; }
  double Headroom(ValueId value) const { return headroom_[Index(value)]; }

  // By how much the request on `value` would lift it. The user names the factor itself.
  double Lift(ValueId value) {
    const auto request = requests().find(value);
    if (request == requests().end()) return 1;
    const bool absolute = !pass_.context().options.scale_factors.empty();
    return request->second / (absolute ? MatchScaled(graph_, value).factor : 1);
  }

  // Whether the sole user of `value` can absorb a factor into the constant that multiplies it.
  bool UserCreatesFactor(ValueId value) const {
    const std::optional<NodeId> user = graph_.sole_user(value);
    if (!user || LawOf(graph_, *user).kind != Law::Kind::kProduct) return false;
    const int port = graph_.uses(value).front().port;
    return port < 2 && graph_.constant(graph_.input(*user, 1 - port)) != nullptr;
  }

  // Multiplies a requested value, unless its user will see to that.
  absl::Status MeetRequest(ValueId value) {
    if (!requests().contains(value) || UserCreatesFactor(value)) return absl::OkStatus();
    const Scaled old = MatchScaled(graph_, value);
    const double factor = std::min(old.factor * Lift(value), Headroom(value));
    requests().erase(value);
    if (factor == old.factor) return absl::OkStatus();
    Patch patch(graph_);
    const ValueId stored = AddRescaled(pass_.context(), patch, old.stored, factor / old.factor);
    Replace(patch, value, {stored, factor});
    return pass_.Submit(graph_.producer(value), std::move(patch));
  }

  ValueId Replace(Patch& patch, ValueId old, const Scaled& scaled) {
    const ValueId value = AddUnscaled(patch, scaled);
    patch.Replace(old, value);
    if (patch.status().ok()) {
      headroom_.resize(std::max<size_t>(headroom_.size(), Index(value) + 1), 1);
      headroom_[Index(value)] = Headroom(old);
      if (auto request = requests().extract(old)) requests()[value] = request.mapped();
    }
    return value;
  }

  Plan PlanFor(NodeId node) {
    const ValueSpan in = graph_.inputs(node);
    const Law law = LawOf(graph_, node);
    Plan plan = {.operands = std::vector<double>(in.size(), 1)};
    if (law.kind == Law::Kind::kReset) return plan;
    double room = Headroom(graph_.output(node));
    for (const ValueId result : graph_.outputs(node)) {
      if (IsWideFloat(graph_.element(result))) room = std::min(room, Headroom(result));
    }
    for (const int64_t port : law.ports) room = std::min(room, Headroom(in[port]));

    if (law.kind == Law::Kind::kShared) {
      double largest = 0;
      for (const int64_t port : law.ports) {
        if (graph_.constant(in[port]) != nullptr) continue;
        largest = std::max(largest, MatchScaled(graph_, in[port]).factor);
      }
      plan.results = largest == 0 ? 1 : std::min(largest, room);
    } else {
      plan.results = PlanPair(in, law.kind == Law::Kind::kQuotient, room, plan.operands);
    }
    for (const int64_t port : law.ports) plan.operands[port] = plan.results;
    return plan;
  }

  // Sets the factors of the first two operands, and returns that of their product or quotient.
  double PlanPair(ValueSpan in, bool divides, double room, std::vector<double>& factors) {
    double& a = factors[0] = MatchScaled(graph_, in[0]).factor;
    double& b = factors[1] = MatchScaled(graph_, in[1]).factor;
    if (divides) {
      b = std::min(b, std::max(a, 1.0));
      a = std::min(a, room * b);
      return a / b;
    }
    while (a * b > room) (a > b ? a : b) /= 2;
    for (const int port : {0, 1}) {
      if (!requests().contains(in[port])) continue;
      factors[1 - port] = std::min({Lift(in[port]), room / factors[port], Headroom(in[1 - port])});
    }
    return a * b;
  }

  // Adds `value` under `factor`, or finds the copy that an earlier user needed.
  ValueId Bring(Patch& patch, ValueId value, double factor) {
    const Scaled scaled = MatchScaled(graph_, value);
    if (scaled.factor == factor) return scaled.stored;
    const auto [copy, is_new] = copies_.emplace(std::pair(value, factor), kNoValue);
    if (is_new) {
      copy->second = AddRescaled(pass_.context(), patch, scaled.stored, factor / scaled.factor);
    }
    return copy->second;
  }

  // Whether `node` multiplies by a constant that the plan turns into 1.
  bool Vanishes(NodeId node, const Plan& plan) const {
    if (!graph_.op(node).Is(kMultiply)) return false;
    const ValueId other = graph_.input(node, 1);
    return graph_.shape(other) == Shape() &&
           Param::Of(graph_, other) == Param(1 / plan.operands[1]);
  }

  // Returns the values that stand for the results of `node` afterwards.
  absl::StatusOr<Values> Propagate(NodeId node) {
    const Plan plan = PlanFor(node);
    const ValueSpan in = graph_.inputs(node);
    const bool vanishes = Vanishes(node, plan);
    Patch patch(graph_);
    Values operands;
    for (size_t port = 0; port < (vanishes ? 1 : in.size()); ++port) {
      operands.push_back(Bring(patch, in[port], plan.operands[port]));
    }
    Values results = graph_.outputs(node);
    if (plan.results == 1 && !vanishes) {
      if (ValueSpan(operands) == in) return results;
      for (size_t port = 0; port < in.size(); ++port) {
        if (operands[port] != in[port])
          patch.ReplaceInput(node, static_cast<int>(port), operands[port]);
      }
    } else {
      const Values stored =
          vanishes ? operands : patch.AddMultiInPlaceOf(node, graph_.op(node), operands);
      LOWBIT_RETURN_IF_ERROR(patch.status());
      for (size_t i = 0; i < results.size(); ++i) {
        const bool real = IsWideFloat(graph_.element(results[i]));
        results[i] = Replace(patch, results[i], {stored[i], real ? plan.results : 1});
      }
    }
    LOWBIT_RETURN_IF_ERROR(pass_.Submit(node, std::move(patch)));
    return results;
  }

  PassContext& pass_;
  const Graph& graph_;
  std::vector<double> headroom_;
  absl::flat_hash_map<std::pair<ValueId, double>, ValueId> copies_;
};

absl::Status PropagateScale(PassContext& pass) {
  const Graph& graph = pass.context().graph;
  const std::vector<NodeId> order = graph.Order();
  const auto is_scaled = [&](NodeId node) {
    return graph.Match<Dequantize>(node) != nullptr &&
           MatchScaled(graph, graph.output(node)).factor != 1;
  };
  if (pass.marks().requested_factors.empty() && std::ranges::none_of(order, is_scaled)) {
    return absl::OkStatus();
  }
  LOWBIT_ASSIGN_OR_RETURN(std::vector<double> headroom, FindHeadroom(pass.context()));
  Propagator propagator(pass, std::move(headroom));
  for (const NodeId node : order) {
    if (graph.contains(node)) LOWBIT_RETURN_IF_ERROR(propagator.Visit(node));
  }
  return absl::OkStatus();
}

// Divides after a conversion to f32 rather than before it, where a small result keeps its digits.
absl::Status RestoreOutputs(PassContext& pass) {
  const RuleContext& context = pass.context();
  const Graph& graph = context.graph;
  return ForEachNode(graph, [&](NodeId node) {
    if (!LeavesHalf(graph, node)) return absl::OkStatus();
    const ValueId value = graph.input(node, 0);
    const Scaled scaled = MatchScaled(graph, value);
    if (scaled.factor == 1) return absl::OkStatus();
    Patch patch(graph);
    if (graph.Match<Result>(node) != nullptr) {
      const ValueId restored = AddRescaled(context, patch, scaled.stored, 1 / scaled.factor);
      patch.NameValue(restored, graph.name(value));
      patch.ReplaceInput(node, 0, restored);
    } else {
      const ValueId wide = patch.AddInPlaceOf(node, graph.op(node), {scaled.stored});
      const ValueId inverse = patch.Scalar(ElementType::kF32, 1 / scaled.factor);
      patch.Replace(graph.output(node), patch.Add(kMultiply, {wide, inverse}));
    }
    return pass.Submit(node, std::move(patch));
  });
}

}  // namespace

void AddFactorPropagation(Rewrites& rewrites) {
  rewrites.push_back(
      {.name = "propagate-scale",
       .exactness = Exactness::kReal,
       .stage = Stage::kAdapt,
       .meaning = "Stores values times the factors asked for, as far as f16 has room for them.",
       .pass = PropagateScale,
       .optional = true});
  rewrites.push_back({.name = "restore-outputs",
                      .exactness = Exactness::kReal,
                      .stage = Stage::kAdapt,
                      .meaning = "Divides by its factor each value that leaves the graph or f16.",
                      .pass = RestoreOutputs,
                      .optional = true});
}

}  // namespace lowbit
