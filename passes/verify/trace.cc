#include "lowbit/passes/verify/trace.h"

#include <deque>

#include "absl/container/flat_hash_set.h"
#include "lowbit/ir/ops/boundary.h"
#include "lowbit/ir/ops/contraction.h"
#include "lowbit/ir/ops/elementwise.h"
#include "lowbit/ir/ops/opaque.h"
#include "lowbit/ir/ops/quantization.h"
#include "lowbit/kernels/control_flow.h"
#include "lowbit/passes/quantization/elements.h"
#include "lowbit/passes/verify/checkpoints.h"

namespace lowbit {
namespace {

using TracedList = std::vector<Traced>;

constexpr size_t kMostMarks = 32;

// What all the graphs of one run share.
struct Session {
  const Evaluator& evaluator;
  const TraceOptions& options;
  ErrorArithmetic math;
  const TracedState& state;
  TracedState written;
  Trace trace;
};

// One run of a graph or a body.
class Tracer {
 public:
  Tracer(Session& session, const Graph& graph, Origin scope)
      : session_(session),
        scope_(std::move(scope)),
        options_(session.options),
        math_(session.math),
        graph_(graph),
        values_(graph.value_capacity()),
        uses_left_(graph.value_capacity()) {}

  absl::StatusOr<TracedList> Run(TracedList inputs, bool outermost) {
    if (inputs.size() != graph_.parameters().size()) return Invalid("a body lacks an input");
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (outermost) inputs[i].layer = {&graph_, graph_.parameters()[i]};
      Store(graph_.output(graph_.parameters()[i]), std::move(inputs[i]));
    }
    for (const NodeId node : graph_.Order()) {
      if (outermost && options_.on_node) options_.on_node();
      if (graph_.Match<Result>(node) || graph_.Match<Parameter>(node)) continue;
      if (const absl::Status status = Step(node); !status.ok()) {
        return Within(absl::StrCat(graph_.Label(node), " (", graph_.op(node).name(), ")"), status);
      }
    }
    TracedList results;
    for (const NodeId node : graph_.results()) {
      results.push_back(at(graph_.input(node, 0)));
      LOWBIT_RETURN_IF_ERROR(Prepare(node, absl::MakeSpan(results).last(1)).status());
    }
    return results;
  }

 private:
  Traced& at(ValueId value) { return values_[Index(value)]; }

  void Store(ValueId value, Traced traced) {
    uses_left_[Index(value)] = graph_.uses(value).size();
    if (uses_left_[Index(value)] > 0) at(value) = std::move(traced);
  }

  // The op that computes `node`, with `inputs` in the types that it takes.
  absl::StatusOr<Op> Prepare(NodeId node, absl::Span<Traced> inputs) const {
    if (options_.half_floats == nullptr) return graph_.op(node);
    std::vector<Approximation*> operands;
    for (Traced& input : inputs) operands.push_back(&input.approx);
    return options_.half_floats->Prepare(graph_, node, std::ranges::any_of(inputs, &Traced::summed),
                                         options_.is_reference, math_, operands);
  }

  absl::Status CheckRoom(NodeId node, const TracedList& inputs) const {
    if (!options_.most_positions || graph_.output_count(node) == 0) return absl::OkStatus();
    const Shape& declared = graph_.shape(graph_.output(node));
    if (declared.is_static() || !std::ranges::all_of(inputs, &Traced::known))
      return absl::OkStatus();
    std::deque<TensorType> types;
    Operands operands;
    for (const Traced& input : inputs) {
      const Tensor& tensor = input.approx.value;
      operands.push_back(tensor ? Operand{&types.emplace_back(tensor.type()), &tensor} : Operand());
    }
    const absl::StatusOr<ResultTypes> results = graph_.op(node).InferTypes(operands);
    int64_t positions = results.ok() ? results->front().shape.elements().value_or(0) : 0;
    for (const Dim& dim : declared.dims())
      positions /= dim.known() ? std::max<int64_t>(dim.value(), 1) : 1;
    return positions > *options_.most_positions ? Invalid("it is too large") : absl::OkStatus();
  }

  absl::Status Step(NodeId node) {
    LOWBIT_RETURN_IF_ERROR(VisitOperands(node));
    TracedList inputs;
    for (const ValueId value : graph_.inputs(node)) {
      inputs.push_back(value == kNoValue ? Traced{.approx = {.fixed = true}} : at(value));
      if (value != kNoValue && --uses_left_[Index(value)] == 0) at(value) = Traced();
    }
    LOWBIT_RETURN_IF_ERROR(CheckRoom(node, inputs));
    LOWBIT_ASSIGN_OR_RETURN(const Op op, Prepare(node, absl::MakeSpan(inputs)));
    absl::StatusOr<TracedList> results = Compute(node, op, inputs);
    if (absl::IsUnimplemented(results.status())) {
      session_.trace.without_kernel.push_back({&graph_, node});
      results = Unknown(node);
    }
    LOWBIT_RETURN_IF_ERROR(results.status());
    for (int i = 0; i < graph_.output_count(node); ++i) {
      Traced& result = (*results)[i];
      if (options_.half_floats != nullptr && result.known) {
        const ElementType type = graph_.element(graph_.output(node, i));
        LOWBIT_RETURN_IF_ERROR(options_.half_floats->Overflow(type, math_, result.approx));
      }
      if (options_.on_layer && result.known && IsContraction(op)) options_.on_layer(result);
      if (options_.visit && result.known) {
        LOWBIT_RETURN_IF_ERROR(GrantLossyBound(node, i, result));
        LOWBIT_RETURN_IF_ERROR(VisitResult(node, i, inputs, result));
      }
      Store(graph_.output(node, i), std::move(result));
    }
    return absl::OkStatus();
  }

  TracedList Unknown(NodeId node) const {
    return TracedList(graph_.output_count(node), Traced{.known = false});
  }

  absl::StatusOr<TracedList> Compute(NodeId node, const Op& op, const TracedList& inputs) {
    if (const auto* constant = op.As<Constant>()) {
      return TracedList{{math_.OfConstant(constant->value)}};
    }
    if (const auto* read = op.As<ReadState>()) {
      const auto stored = session_.state.find(read->variable);
      if (stored != session_.state.end()) return TracedList{stored->second};
      if (inputs.empty()) return Invalid("variable ", read->variable, " has no initial value");
      TracedList initial = inputs;
      initial[0].approx.fixed = false;
      return initial;
    }
    if (const auto* write = op.As<WriteState>()) {
      (session_.written[write->variable] = inputs[0]).above.clear();
      return TracedList();
    }
    if (!std::ranges::all_of(inputs, &Traced::known)) {
      session_.trace.layers_skipped += IsContraction(op) ? 1 : 0;
      return Unknown(node);
    }
    return IsControlFlow(op) ? RunBodies(node, inputs) : Evaluate(node, op, inputs);
  }

  // What the results of `node` inherit from its operands.
  Traced Inherited(NodeId node, const TracedList& inputs) const {
    const Op& op = graph_.op(node);
    Traced inherited;
    for (const Traced& input : inputs) {
      inherited.lossy |= input.lossy;
      inherited.owed = std::max(inherited.owed, input.owed);
      if (input.approx.fixed) continue;
      if (input.layer.graph && (!inherited.summed || input.summed)) inherited.layer = input.layer;
      inherited.summed |= input.summed;
      AddMarks(inherited.above, input.above);
      if (!input.codes) continue;
      if (MovesCodes(op) || op.traits().clamps()) {
        inherited.codes = Hull(inherited.codes.value_or(kNoNumber), *input.codes);
      } else if (op.As<Unary>() || op.As<Binary>() || op.As<Where>()) {
        inherited.codes = kAnyNumber;
      }
    }
    const bool sums = IsContraction(op) || IsBarrier(op);
    if (sums || (!inherited.summed && !PartOfQuantizer(op))) inherited.layer = {&graph_, node};
    inherited.summed |= sums;
    return inherited;
  }

  absl::StatusOr<TracedList> Evaluate(NodeId node, const Op& op, const TracedList& inputs) {
    Approximations list = ApproximationsOf(inputs);
    Traced inherited = Inherited(node, inputs);
    if (op.As<FakeQuantize>() && !IsInteger(graph_.element(graph_.output(node))) &&
        options_.visit && !list[0].fixed && !LossyBound(node, 0)) {
      LOWBIT_ASSIGN_OR_RETURN(SplitLevels split, math_.Split(op, list));
      inherited.approx = split.levels;
      inherited.codes = Interval{0, static_cast<double>(op.As<FakeQuantize>()->levels - 1)};
      LOWBIT_RETURN_IF_ERROR(
          Visit(CodesAt(node, graph_.output(node), graph_.name(node), list[0].whole), inherited));
      split.levels = inherited.approx;
      // Where the result is the codes themselves, their counterpart may lie further down.
      const Interval limits = Hull(HullOf(list[3].value), HullOf(list[4].value));
      const bool open = inherited.codes && Width(limits) == Width(*inherited.codes) &&
                        limits.low == std::floor(limits.low);
      inherited.codes = open ? std::optional(limits) : std::nullopt;
      const ElementType type = op.As<FakeQuantize>()->type;
      LOWBIT_ASSIGN_OR_RETURN(inherited.approx,
                              math_.Join(split, IsFloat(type) ? type : list[0].value.element()));
      return TracedList{inherited};
    }
    LOWBIT_ASSIGN_OR_RETURN(list, math_.Apply(op, list));
    TracedList results(list.size(), inherited);
    for (size_t i = 0; i < list.size(); ++i) results[i].approx = std::move(list[i]);
    return results;
  }

  // `value` with a bound that covers any element of `sources`.
  absl::StatusOr<Traced> Covering(Traced inherited, const Tensor& value,
                                  absl::Span<const Traced> sources) const {
    Array absolute = math_.Of(Tensor());
    inherited.approx = {value};
    for (const Traced& source : sources) {
      if (source.approx.value.element() != value.element()) continue;
      inherited.approx.relative = std::max(inherited.approx.relative, source.approx.relative);
      if (source.approx.absolute)
        absolute = Max(absolute, math_.Of(source.approx.absolute).Largest());
    }
    LOWBIT_ASSIGN_OR_RETURN(inherited.approx.absolute, absolute.Materialize());
    return inherited;
  }

  // A value that passes whole into or out of a body keeps its bounds. Slices and stacks get one
  // that covers all they may be made of.
  absl::StatusOr<TracedList> RunBodies(NodeId node, const TracedList& inputs) {
    const Traced inherited = Inherited(node, inputs);
    TracedList latest;
    TracedList cover = inputs;
    const auto recall = [&](const Tensors& tensors) -> absl::StatusOr<TracedList> {
      TracedList list;
      for (const Tensor& tensor : tensors) {
        const auto same = [&](const Traced& traced) {
          const Tensor& held = traced.approx.value;
          return held.data() == tensor.data() && held.source() == tensor.source() &&
                 held.type() == tensor.type();
        };
        if (const auto found = std::ranges::find_if(latest, same); found != latest.end()) {
          list.push_back(*found);
        } else {
          LOWBIT_ASSIGN_OR_RETURN(list.emplace_back(), Covering(inherited, tensor, cover));
        }
      }
      return list;
    };
    const std::vector<Body> bodies = graph_.op(node).bodies();
    bool known = true;
    const auto run_body = [&](const Body& body, const Tensors& own) -> absl::StatusOr<Tensors> {
      LOWBIT_ASSIGN_OR_RETURN(TracedList parameters, recall(own));
      for (const int64_t port : body.captures) parameters.push_back(inputs[port]);
      const int index = std::ranges::find(bodies, body.graph, &Body::graph) - bodies.begin();
      LOWBIT_ASSIGN_OR_RETURN(
          latest, Tracer(session_, *body.graph, ScopeOfBody(scope_, graph_, node, index))
                      .Run(parameters, false));
      known = std::ranges::all_of(latest, &Traced::known);
      if (!known) return Unsupported("a result of its body is unknown");
      const size_t own_ports = inputs.size();
      cover.resize(own_ports + latest.size());
      for (size_t i = 0; i < latest.size(); ++i) {
        Traced& all = cover[own_ports + i];
        LOWBIT_ASSIGN_OR_RETURN(all, Covering(inherited, latest[i].approx.value, {all, latest[i]}));
      }
      return ValuesOf(latest);
    };
    const absl::StatusOr<Tensors> results =
        RunControlFlow(graph_.op(node), ValuesOf(inputs), session_.evaluator, run_body);
    if (!known) return Unknown(node);
    return results.ok() ? recall(*results) : results.status();
  }

  static Approximations ApproximationsOf(const TracedList& all) {
    Approximations list;
    for (const Traced& traced : all) list.push_back(traced.approx);
    return list;
  }

  static Tensors ValuesOf(const TracedList& list) {
    Tensors values;
    for (const Traced& traced : list) values.push_back(traced.approx.value);
    return values;
  }

  // The origin of this result, if the log gives a bound for it.
  std::optional<Origin> LossyBound(NodeId node, int index) const {
    if (options_.lossy_bounds == nullptr || options_.lossy_bounds->empty()) return std::nullopt;
    const Origin origin = OriginOf(scope_, graph_, graph_.output(node, index));
    return options_.lossy_bounds->contains(origin) ? std::optional(origin) : std::nullopt;
  }

  absl::Status GrantLossyBound(NodeId node, int index, Traced& result) {
    if (const std::optional<Origin> origin = LossyBound(node, index)) {
      session_.trace.lossy_placed.push_back(*origin);
      result.owed += options_.lossy_bounds->at(*origin);
      result.lossy = true;
    }
    if (result.owed == 0 || Roundoff(result.approx.value.element()) == 0) return absl::OkStatus();
    const Array absolute = math_.Of(result.approx.absolute) + std::exchange(result.owed, 0);
    LOWBIT_ASSIGN_OR_RETURN(result.approx.absolute, absolute.Materialize());
    return absl::OkStatus();
  }

  Checkpoint CodesAt(NodeId node, ValueId value, std::string label, bool copies) const {
    return {.place = {&graph_, node},
            .of_codes = true,
            .name = graph_.name(value),
            .label = std::move(label),
            .irregular = NumbersByChannel(graph_, node),
            .copies = copies};
  }

  Checkpoint RealsAt(ValueId value, std::string label = "") const {
    return {{&graph_, graph_.producer(value)}, false, graph_.name(value), std::move(label)};
  }

  absl::Status Visit(Checkpoint checkpoint, Traced& traced) {
    checkpoint.value = traced;
    LOWBIT_ASSIGN_OR_RETURN(const bool cut, options_.visit(checkpoint));
    traced = checkpoint.value;
    if (checkpoint.of_codes) traced.summed = false;
    if (!cut) return absl::OkStatus();
    traced = {
        .approx = {.value = checkpoint.tensor(),
                   .relative =
                       checkpoint.rounded ? math_.RoundoffOf(checkpoint.tensor().element()) : 0,
                   .whole = traced.approx.whole},
        .layer = traced.layer,
        .above = traced.above};
    return absl::OkStatus();
  }

  // Worst-case errors grow with every float layer, so graphs are cut between those too.
  absl::Status VisitOperands(NodeId node) {
    const Op& op = graph_.op(node);
    const bool stops = op.As<DynamicQuantize>() || (IsBarrier(op) && !IsControlFlow(op) &&
                                                    !op.As<WriteState>() && !op.As<ReadState>());
    if (!options_.visit || !(stops || IsContraction(op))) return absl::OkStatus();
    for (int port = 0; port < std::ssize(graph_.inputs(node)); ++port) {
      const ValueId value = graph_.input(node, port);
      if (value == kNoValue || !at(value).known || at(value).approx.fixed) continue;
      Traced& operand = at(value);
      const ElementType type = operand.approx.value.element();
      const bool opaque = op.As<Opaque>() && (IsFloat(type) || IsInteger(type));
      if (!opaque && (operand.approx.exact() || !(stops || operand.summed))) continue;
      const std::string label = opaque ? absl::StrCat(graph_.Label(node), " input ", port) : "";
      LOWBIT_RETURN_IF_ERROR(Visit(RealsAt(value, label), operand));
    }
    return absl::OkStatus();
  }

  absl::Status VisitResult(NodeId node, int index, const TracedList& inputs, Traced& result) {
    const ValueId value = graph_.output(node, index);
    const Op& op = graph_.op(node);
    if (result.approx.fixed || inputs.empty() || result.owed > 0) return absl::OkStatus();
    if (!ends_.contains(value) && index == 0 && !within_.contains(value)) {
      if (std::optional<Interval> codes =
              CodesMade(graph_, node, ApproximationsOf(inputs), result.approx.value.element(),
                        inputs[0].codes)) {
        const ValueId end = FollowCodes(graph_, value, *codes);
        ends_[end] = {node, *codes, inputs[0].approx.whole || op.traits().clamps()};
        for (ValueId next = value; next != end;) {
          next = graph_.output(graph_.uses(next).front().node);
          within_.insert(next);
        }
      }
    }
    if (const auto end = ends_.find(value); end != ends_.end()) {
      const auto& [first, codes, copies] = end->second;
      result.codes = codes;
      return Visit(CodesAt(node, value, graph_.name(first), copies), result);
    }
    // A quantizer may have moved up, across an op that only moves or clamps its codes.
    if (result.codes && !within_.contains(value) && (MovesCodes(op) || op.traits().clamps())) {
      return Visit(CodesAt(node, value, "", true), result);
    }
    return op.As<FakeConvert>() ? Visit(RealsAt(value), result) : absl::OkStatus();
  }

  struct Quantizer {
    NodeId first;
    Interval codes;
    bool copies;
  };

  Session& session_;
  Origin scope_;
  const TraceOptions& options_;
  const ErrorArithmetic& math_;
  const Graph& graph_;
  TracedList values_;
  std::vector<size_t> uses_left_;
  // The last value of each quantizer, and the values within them.
  absl::flat_hash_map<ValueId, Quantizer> ends_;
  absl::flat_hash_set<ValueId> within_;
};

}  // namespace

void AddMarks(Marks& marks, const Marks& more) {
  for (const int mark : more) {
    auto* const position = std::ranges::lower_bound(marks, mark);
    if (position == marks.end() || *position != mark) marks.insert(position, mark);
    if (marks.size() > kMostMarks) marks.erase(marks.begin());
  }
}

absl::StatusOr<Trace> RunTraced(const Graph& graph, absl::Span<const Tensor> inputs,
                                TracedState& state, const Evaluator& evaluator,
                                const TraceOptions& options) {
  Session session = {
      evaluator, options, {evaluator, options.visit != nullptr, options.coarsest}, state};
  TracedList parameters;
  int mark = 0;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Tensor& fallback = graph.Match<Parameter>(graph.parameters()[i])->fallback;
    // An input that can stand in for a constant may be one in the other graph.
    Approximation approx = fallback ? session.math.OfConstant(inputs[i] ? inputs[i] : fallback)
                                    : Approximation{inputs[i]};
    parameters.push_back(
        {.approx = std::move(approx), .above = fallback ? Marks() : Marks{--mark}});
  }
  LOWBIT_ASSIGN_OR_RETURN(session.trace.results,
                          Tracer(session, graph, {}).Run(std::move(parameters), true));
  for (auto& [variable, value] : session.written) state[variable] = std::move(value);
  return std::move(session.trace);
}

}  // namespace lowbit
