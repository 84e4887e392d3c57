// Keeps what recurrent cells read, and what variables store, in low precision.
#include <algorithm>

#include "lowbit/ir/ops/boundary.h"
#include "lowbit/ir/ops/elementwise.h"
#include "lowbit/ir/ops/expansion.h"
#include "lowbit/ir/ops/indexing.h"
#include "lowbit/ir/ops/quantization.h"
#include "lowbit/ir/ops/recurrent.h"
#include "lowbit/ir/ops/slicing.h"
#include "lowbit/kernels/evaluator.h"
#include "lowbit/passes/analysis/ranges.h"
#include "lowbit/passes/lowering/families.h"
#include "lowbit/passes/quantization/grid.h"
#include "lowbit/passes/quantization/param.h"
#include "lowbit/passes/rules/rule.h"
#include "lowbit/passes/targets/target.h"

namespace lowbit {
namespace {

bool TakesZeroPoint(const PortProfile& port, const CodeType& type, const Param& zero) {
  if (port.zero_points == ZeroPoints::kNone) return zero.Is(0);
  if (port.zero_point_granularity == Granularity::kPerTensor && !zero.is_scalar()) return false;
  return port.zero_points == ZeroPoints::kAny ||
         (zero.IsIntegral() && type.range().Contains(zero.Hull()));
}

// The shift that brings `input` to a type and a zero point that `port` takes.
std::optional<ShiftCodes> ShiftFor(const RuleContext& context, const PortProfile& port,
                                   const Dequantized& input) {
  const Graph& graph = context.graph;
  const ElementType element = graph.element(input.codes);
  const std::optional<Interval> codes = context.ranges.Codes(input.codes);
  if (!codes || !IsInteger(element)) return std::nullopt;
  if (port.granularity == Granularity::kPerTensor && !input.grid.is_scalar()) return std::nullopt;
  std::optional<ShiftCodes> best;
  for (const CodeType& type : port.types) {
    const double centring = -std::round(input.grid.zero.values().front());
    for (const double offset : {0.0, type.range().low - RangeOf(element).low, centring}) {
      if (!type.range().Contains({codes->low + offset, codes->high + offset}) ||
          !TakesZeroPoint(port, type, input.grid.zero + offset)) {
        continue;
      }
      const ShiftCodes shift = {type.storage(), static_cast<int64_t>(offset)};
      if (!best || (shift.type == element && offset == 0)) best = shift;
    }
  }
  return best;
}

// No dequantization crosses the gates, so they stay on the data, the weights and the first state,
// in the types that the target's kernel consumes.
Outcome LowerRecurrent(const RuleContext& context, NodeId node) {
  constexpr std::pair<int, const char*> kOperands[] = {
      {0, "input"}, {1, "weights"}, {2, "recurrent weights"}, {5, "first state"}};
  constexpr int kFirstStatePort = 5;
  const Graph& graph = context.graph;
  const absl::string_view cell = graph.op(node).name();
  const auto is_quantized = [&](ValueId in) { return graph.Match<Dequantize>(in) != nullptr; };
  if (context.target.port(cell, 0).types.empty() ||
      std::ranges::none_of(graph.inputs(node), is_quantized)) {
    return NoMatch{};
  }
  Patch patch(graph);
  bool changed = false;
  for (const auto& [index, role] : kOperands) {
    const ValueId real = graph.input(node, index);
    const std::optional<Dequantized> input = MatchDequantize(graph, real);
    if (!input && index == kFirstStatePort) continue;
    if (!input) {
      return Declined{.code = "cell-operand-not-quantized",
                      .reason = absl::StrCat("no quantizer gives the cell's ", role),
                      .hint = "quantize the cell's input and both of its weights"};
    }
    const std::optional<ShiftCodes> shift =
        ShiftFor(context, context.target.port(cell, index), *input);
    if (!shift) {
      return Declined{.code = "cell-codes-unsupported",
                      .reason = absl::StrCat("the target does not take the cell's ", role, " as ",
                                             ToString(graph.element(input->codes)),
                                             " with the zero point ", ToString(input->grid.zero)),
                      .hint = "quantize the cell to 8 bits, and its weights symmetrically"};
    }
    if (shift->offset == 0 && shift->type == graph.element(input->codes)) continue;
    const Grid grid = {input->grid.scale, input->grid.zero + static_cast<double>(shift->offset)};
    const ValueId codes = patch.Add(*shift, {input->codes});
    patch.ReplaceInput(node, index, AddDequantize(patch, codes, grid, graph.element(real)));
    changed = true;
  }
  return changed ? Outcome(std::move(patch)) : NoMatch{};
}

struct Variable {
  std::vector<NodeId> reads;
  std::vector<NodeId> writes;
};

Variable FindVariable(const Graph& graph, const std::string& name) {
  Variable variable;
  for (int index = 0; index < graph.node_capacity(); ++index) {
    const NodeId node{index};
    const auto* read = graph.Match<ReadState>(node);
    const auto* write = graph.Match<WriteState>(node);
    if (read != nullptr && read->variable == name) variable.reads.push_back(node);
    if (write != nullptr && write->variable == name) variable.writes.push_back(node);
  }
  return variable;
}

// Adds the read at `node` again, for a variable that holds the type of `initial`.
ValueId AddRead(Patch& patch, NodeId node, ValueId initial) {
  const Graph& graph = patch.graph();
  const ReadState read = {.variable = graph.Match<ReadState>(node)->variable,
                          .type = {patch.element(initial), graph.shape(graph.output(node))}};
  return patch.AddInPlaceOf(node, read, {initial});
}

void ReplaceWrite(Patch& patch, NodeId node, ValueId value) {
  patch.AddMultiInPlaceOf(node, patch.graph().op(node), {value});
  patch.Remove(node);
}

// Adds the codes that `grid` decodes to exactly `initial`, or gives kNoValue if there are none.
absl::StatusOr<ValueId> EncodeInitial(const RuleContext& context, Patch& patch, ValueId initial,
                                      const Grid& grid, ElementType type) {
  const Graph& graph = context.graph;
  if (const std::optional<Dequantized> coded = MatchDequantize(graph, initial);
      coded && coded->grid == grid && graph.element(coded->codes) == type) {
    return coded->codes;
  }
  const NodeId producer = graph.producer(initial);
  const bool broadcast = graph.Match<Broadcast>(producer) != nullptr;
  const Tensor* real = graph.constant(broadcast ? graph.input(producer, 0) : initial);
  if (real == nullptr) return kNoValue;
  const Shape shape(real->extents());
  if (!grid.scale.FitsIn(shape) || !grid.zero.FitsIn(shape)) return kNoValue;

  const Tensor scale = grid.scale.ToTensor(WorkingType(real->element()), real->rank());
  const Tensor zero = grid.zero.ToTensor(scale.element(), real->rank());
  const Evaluator& evaluator = context.evaluator;
  LOWBIT_ASSIGN_OR_RETURN(const Tensors wide, evaluator.Apply(Convert{scale.element()}, {*real}));
  LOWBIT_ASSIGN_OR_RETURN(
      const Tensors codes,
      evaluator.Apply(Quantize{.type = type, .zero_first = true}, {wide.front(), scale, zero}));
  LOWBIT_ASSIGN_OR_RETURN(const Tensors decoded, evaluator.Apply(Dequantize{real->element()},
                                                                 {codes.front(), scale, zero}));
  if (decoded.front().ToReals() != real->ToReals()) return kNoValue;
  const ValueId constant = patch.Constant(codes.front());
  return broadcast ? patch.Add(Broadcast{}, {constant, graph.input(producer, 1)}) : constant;
}

// If every write stores D(q) under one grid, and the initial value lies on it, the variable can
// store q, and each read applies D.
absl::StatusOr<Outcome> LowerState(const RuleContext& context, NodeId node) {
  const Graph& graph = context.graph;
  const std::optional<Dequantized> stored = MatchDequantize(graph, graph.input(node, 0));
  if (!stored) return NoMatch{};
  const ElementType type = graph.element(stored->codes);
  if (BitWidth(type) > 16 || !context.target.port(WriteState::kName, 0).Accepts(type)) {
    return NoMatch{};
  }
  const std::string& name = graph.Match<WriteState>(node)->variable;
  const Variable variable = FindVariable(graph, name);
  if (variable.reads.empty()) return NoMatch{};

  Patch patch(graph);
  for (const NodeId write : variable.writes) {
    const std::optional<Dequantized> other = MatchDequantize(graph, graph.input(write, 0));
    if (!other || other->grid != stored->grid || graph.element(other->codes) != type) {
      return Declined{.code = "writes-differ",
                      .reason = absl::StrCat("not every write of ", name, " is on the same grid"),
                      .hint = "quantize all writes of the variable alike"};
    }
    ReplaceWrite(patch, write, other->codes);
  }
  for (const NodeId read : variable.reads) {
    const ValueId old = graph.output(read);
    LOWBIT_ASSIGN_OR_RETURN(
        const ValueId initial,
        EncodeInitial(context, patch, graph.input(read, 0), stored->grid, type));
    if (initial == kNoValue) {
      return Declined{
          .code = "initial-value-off-grid",
          .reason = absl::StrCat("no codes under the scale ", ToString(stored->grid.scale),
                                 " and the zero point ", ToString(stored->grid.zero),
                                 " give the initial value of ", name),
          .hint = "start from a constant that the quantizer can give, such as 0"};
    }
    const ValueId codes = AddRead(patch, read, initial);
    patch.Replace(old, AddDequantize(patch, codes, stored->grid, graph.element(old)));
  }
  return patch;
}

// A FakeConvert with constant scalar parameters.
struct Rounding {
  ElementType storage;
  double scale = 1;
  double shift = 0;
  bool via_f16 = false;

  bool operator==(const Rounding&) const = default;
};

std::optional<Rounding> MatchStateRounding(const Graph& graph, NodeId node) {
  const auto* op = graph.Match<FakeConvert>(node);
  if (op == nullptr) return std::nullopt;
  const ValueId shift_operand = graph.input(node, 2);
  const std::optional<Param> scale = Param::Of(graph, graph.input(node, 1));
  const std::optional<Param> shift =
      shift_operand == kNoValue ? Param(0) : Param::Of(graph, shift_operand);
  if (!scale || !shift || !scale->is_scalar() || !shift->is_scalar()) return std::nullopt;
  return Rounding{op->storage, scale->scalar(), shift->scalar(), op->via_f16};
}

// The two halves of a FakeConvert, with the same arithmetic.
ValueId AddEncoded(Builder& builder, ValueId real, const Rounding& rounding) {
  const ElementType type = WorkingType(builder.element(real));
  ValueId x = builder.ConvertTo(real, type);
  if (rounding.scale != 1) x = builder.Add(kMultiply, {x, builder.Scalar(type, rounding.scale)});
  if (rounding.shift != 0) x = builder.Add(kSubtract, {x, builder.Scalar(type, rounding.shift)});
  if (rounding.via_f16) x = builder.ConvertTo(x, ElementType::kF16);
  return builder.ConvertTo(x, rounding.storage);
}

ValueId AddDecoded(Builder& builder, ValueId codes, const Rounding& rounding, ElementType real) {
  const ElementType type = WorkingType(real);
  ValueId x = builder.ConvertTo(codes, type);
  if (rounding.shift != 0) x = builder.Add(kAdd, {x, builder.Scalar(type, rounding.shift)});
  if (rounding.scale != 1) x = builder.Add(kDivide, {x, builder.Scalar(type, rounding.scale)});
  return builder.ConvertTo(x, real);
}

// Declines unless decoding and encoding gives every finite code back, so that rounding a stored
// value again changes nothing.
absl::StatusOr<std::optional<Declined>> CheckStable(const RuleContext& context,
                                                    const Rounding& rounding, ElementType real) {
  std::vector<double> values;
  for (int bits = 0; bits < (1 << BitWidth(rounding.storage)); ++bits) {
    const auto code = static_cast<std::byte>(bits);
    const double value = LoadReal(rounding.storage, &code, 0);
    if (RangeOf(rounding.storage).Contains(value)) values.push_back(value);
  }
  Graph trial;
  GraphBuilder builder(trial);
  const ValueId codes = builder.Constant(
      Tensor::FromReals(rounding.storage, {static_cast<int64_t>(values.size())}, values));
  builder.Output("again",
                 AddEncoded(builder, AddDecoded(builder, codes, rounding, real), rounding));
  LOWBIT_RETURN_IF_ERROR(builder.status());
  LOWBIT_ASSIGN_OR_RETURN(const Tensors again, context.evaluator.Run(trial, {}));
  if (again.front().ToReals() == values) return std::nullopt;
  return Declined{.code = "rounding-not-stable",
                  .reason = absl::StrCat("with the scale ", rounding.scale, " and the shift ",
                                         rounding.shift, ", rounding a value twice changes it"),
                  .hint = "use a shift of 0"};
}

// The read of `variable` whose value reaches `user` and nothing else, directly or by one Gather.
// Queries of its shape do not count.
std::optional<NodeId> PrivateRead(const Graph& graph, const Variable& variable, NodeId user) {
  const auto only_reader = [&](ValueId value) {
    std::optional<Use> reader;
    for (const Use& use : graph.uses(value)) {
      if (graph.Match<ShapeOf>(use.node) != nullptr) continue;
      if (reader) return std::optional<Use>();
      reader = use;
    }
    return reader;
  };
  if (variable.reads.size() != 1 || variable.writes.size() != 1) return std::nullopt;
  std::optional<Use> reader = only_reader(graph.output(variable.reads.front()));
  if (reader && reader->port == 0 && graph.Match<Gather>(reader->node) != nullptr) {
    reader = only_reader(graph.output(reader->node));
  }
  return reader && reader->node == user ? std::optional(variable.reads.front()) : std::nullopt;
}

// FC(concat(past, new)) == concat(FC(past), FC(new)). A variable may then store the rounded
// Concat, if it is only ever read back into it and rounding twice equals rounding once.
absl::StatusOr<Outcome> HoistFakeConvert(const RuleContext& context, NodeId node) {
  const Graph& graph = context.graph;
  const ValueId joined = graph.input(node, 0);
  const NodeId concat = graph.producer(joined);
  const std::optional<Rounding> rounding = MatchStateRounding(graph, node);
  if (graph.Match<Concat>(concat) == nullptr || !rounding) return NoMatch{};

  std::vector<NodeId> duplicates;
  bool stored = false;
  for (const Use& use : graph.uses(joined)) {
    const auto* write = graph.Match<WriteState>(use.node);
    if (MatchStateRounding(graph, use.node) == rounding) {
      duplicates.push_back(use.node);
    } else if (write != nullptr &&
               PrivateRead(graph, FindVariable(graph, write->variable), concat)) {
      stored = true;
    } else if (graph.Match<ShapeOf>(use.node) == nullptr) {
      return Declined{.code = "unrounded-reader",
                      .reason = absl::StrCat("the unrounded result of the Concat is also seen by ",
                                             graph.Label(use.node)),
                      .hint = "let every reader of the cache go through the same FakeConvert"};
    }
  }
  if (stored) {
    LOWBIT_ASSIGN_OR_RETURN(auto why, CheckStable(context, *rounding, graph.element(joined)));
    if (why) return *std::move(why);
  }
  Patch patch(graph);
  Values operands(graph.inputs(node).begin(), graph.inputs(node).end());
  for (ValueId& parameter : absl::MakeSpan(operands).subspan(1)) {
    parameter = patch.Scalar(graph.element(parameter), graph.constant(parameter)->Real(0));
  }
  Values parts;
  for (const ValueId part : graph.inputs(concat)) {
    operands[0] = part;
    parts.push_back(patch.Add(graph.op(node), operands));
  }
  const ValueId rounded = patch.AddInPlaceOf(concat, graph.op(concat), parts);
  for (const NodeId duplicate : duplicates) patch.Replace(graph.output(duplicate), rounded);
  patch.Replace(joined, rounded);
  return patch;
}

// write(concat(FC(gather(read)), FC(new))) with one FC: the variable, the Gather and the Concat
// all hold its 8-bit floats, which are decoded once for the other users.
absl::StatusOr<Outcome> LowerKvCache(const RuleContext& context, NodeId node) {
  const Graph& graph = context.graph;
  const ValueId joined = graph.input(node, 0);
  const NodeId concat = graph.producer(joined);
  if (graph.Match<Concat>(concat) == nullptr) return NoMatch{};
  const ValueSpan parts = graph.inputs(concat);
  const std::optional<Rounding> rounding = MatchStateRounding(graph, graph.producer(parts.front()));
  if (!rounding) return NoMatch{};
  const Variable variable = FindVariable(graph, graph.Match<WriteState>(node)->variable);
  const auto past = std::ranges::find_if(parts, [&](ValueId part) {
    return PrivateRead(graph, variable, graph.producer(part)).has_value();
  });
  if (past == parts.end()) return NoMatch{};
  for (const ValueId part : parts) {
    if (MatchStateRounding(graph, graph.producer(part)) == rounding) continue;
    return Declined{.code = "cache-roundings-differ",
                    .reason = absl::StrCat(graph.Label(graph.producer(part)),
                                           " is not rounded like the rest of the cache"),
                    .hint = "give all inputs of the Concat the same FakeConvert"};
  }
  LOWBIT_ASSIGN_OR_RETURN(auto why, CheckStable(context, *rounding, graph.element(joined)));
  if (why) return *std::move(why);
  const NodeId read = variable.reads.front();
  const NodeId source = graph.producer(graph.input(*past, 0));
  const auto* gather = graph.Match<Gather>(source);
  if (gather != nullptr && gather->zero_outside && rounding->shift != 0) {
    return Declined{.code = "cache-fill-not-zero",
                    .reason = absl::StrCat("the Gather gives 0 for a bad index, but the shift ",
                                           rounding->shift, " decodes the code 0 otherwise"),
                    .hint = "use a shift of 0"};
  }

  Patch patch(graph);
  const ElementType real = graph.element(joined);
  const ValueId stored = AddRead(patch, read, AddEncoded(patch, graph.input(read, 0), *rounding));
  const ValueId picked =
      gather == nullptr ? stored
                        : patch.AddInPlaceOf(source, *gather, {stored, graph.input(source, 1)});
  Values codes;
  for (const ValueId part : parts) {
    const ValueId x = graph.input(part, 0);
    codes.push_back(part == *past || x == *past ? picked : AddEncoded(patch, x, *rounding));
  }
  const ValueId cache = patch.AddInPlaceOf(concat, graph.op(concat), codes);
  ReplaceWrite(patch, node, cache);
  patch.Replace(joined, AddDecoded(patch, cache, *rounding, real));
  // Any other users of the past see only its shape, or its rounded values.
  patch.Replace(*past, AddDecoded(patch, picked, *rounding, real));
  for (const auto& [old, value] : {std::pair(read, stored), std::pair(source, picked)}) {
    for (const Use& use : graph.uses(graph.output(old))) {
      if (graph.Match<ShapeOf>(use.node) == nullptr) continue;
      patch.Replace(graph.output(use.node),
                    patch.AddInPlaceOf(use.node, graph.op(use.node), {value}));
    }
  }
  return patch;
}

}  // namespace

void AddStateRewrites(Rewrites& rewrites) {
  rewrites.push_back(
      {.name = "lower-recurrent",
       .exactness = Exactness::kReal,
       .stage = Stage::kAdapt,  // After shift-codes, which would absorb the shifts again.
       .meaning = "Brings the codes before an LSTM or GRU to the types that its kernel consumes.",
       .anchors = At<Recurrent>(),
       .rule = LowerRecurrent});
  rewrites.push_back({.name = "lower-state",
                      .meaning = "Stores codes in a variable whose writes all share one grid.",
                      .anchors = At<WriteState>(),
                      .rule = LowerState});
  rewrites.push_back({.name = "hoist-fake-convert",
                      .meaning = "Moves a FakeConvert from after a Concat onto each of its inputs.",
                      .anchors = At<FakeConvert>(),
                      .rule = HoistFakeConvert});
  rewrites.push_back({.name = "lower-kv-cache",
                      .meaning = "Reads, gathers, extends and writes a cache as 8-bit floats.",
                      .anchors = At<WriteState>(),
                      .rule = LowerKvCache});
}

}  // namespace lowbit
