#include "lowbit/passes/integer/chain.h"

#include <algorithm>
#include <cstring>

#include "absl/algorithm/container.h"
#include "lowbit/ir/ops/elementwise.h"
#include "lowbit/ir/ops/indexing.h"
#include "lowbit/ir/ops/normalization.h"
#include "lowbit/ir/ops/thresholds.h"
#include "lowbit/kernels/evaluator.h"
#include "lowbit/passes/integer/fixed_point.h"
#include "lowbit/passes/quantization/elements.h"
#include "lowbit/passes/quantization/quantizer.h"
#include "lowbit/passes/rules/walk.h"

namespace lowbit {
namespace {

// Whether the result of `node` only rises or only falls with operand `port`, whatever the constants
// that its other operands hold. Rounding keeps order, so this holds in floats too.
bool KeepsOrTurnsOrder(const Graph& graph, NodeId node, int port) {
  const Op& op = graph.op(node);
  if (const auto* binary = op.As<Binary>()) {
    using enum Binary::Kind;
    const Binary::Kind kind = binary->kind;
    if (kind == kPRelu) {
      const std::optional<Param> slope = Param::Of(graph, graph.input(node, 1));
      return slope && slope->Hull().low >= 0;
    }
    return kind == kAdd || kind == kSubtract || kind == kMultiply || kind == kMinimum ||
           kind == kMaximum || (kind == kDivide && port == 0) ||
           (kind >= kLess && kind <= kGreaterEqual);
  }
  if (port != 0) return false;
  if (const auto* unary = op.As<Unary>()) {
    using enum Unary::Kind;
    return absl::c_linear_search(
        std::array{kNegate, kSign, kRelu, kFloor, kCeil, kRound, kExp, kTanh, kSigmoid, kErf, kNot},
        unary->kind);
  }
  if (const auto* activation = op.As<Activation>()) {
    using enum Activation::Kind;
    const Activation::Kind kind = activation->kind;
    return kind == kHardSigmoid || kind == kSoftplus ||
           ((kind == kLeakyRelu || kind == kElu) && activation->alpha >= 0);
  }
  if (op.As<FakeQuantize>() != nullptr) {
    const std::optional<Limits> in = InputLimits(graph, node);
    return in && (in->high - in->low).Hull().low >= 0;
  }
  if (const auto* convert = op.As<Convert>()) {
    return (IsFloat(convert->type) && BitWidth(convert->type) >= 16) ||
           graph.element(graph.input(node, 0)) == ElementType::kBool;
  }
  if (const auto* quantize = op.As<Quantize>()) return quantize->saturate;
  return op.traits().monotone || op.As<Dequantize>() || op.As<ScaleShift>() || op.As<BatchNorm>() ||
         op.As<Where>();
}

}  // namespace

Chain::Chain(const RuleContext& context, ValueId result)
    : graph_(&context.graph),
      evaluator_(&context.evaluator),
      result_(result),
      extents_(context.graph.shape(result).rank(), 1) {}

std::optional<Chain> Chain::Above(const RuleContext& context, ValueId result, ValueId top) {
  Chain chain(context, result);
  if (!chain.Collect(context, top)) return std::nullopt;
  chain.Sort(result);
  return chain;
}

bool Chain::Collect(const RuleContext& context, ValueId top) {
  for (Walk walk(context, result_); const ValueId value : walk) {
    const NodeId node = graph_->producer(value);
    const Op& op = graph_->op(node);
    // These two place their constants by axis, which Evaluate allows for.
    const bool places = op.As<BatchNorm>() != nullptr || op.As<MultiThreshold>() != nullptr;
    const auto is_constant = [&](ValueId input) { return graph_->constant(input) != nullptr; };
    if (value == top || (value != result_ && IsInteger(graph_->element(value))) ||
        !(places ? absl::c_all_of(graph_->inputs(node).subspan(1), is_constant)
                 : op.traits().elementwise)) {
      sources_.push_back(value);
      continue;
    }
    for (const ValueId input : graph_->inputs(node)) {
      const Tensor* tensor = graph_->constant(input);
      if (!(tensor != nullptr ? CoverConstant(node, *tensor) : walk.Add(input))) return false;
    }
  }
  return true;
}

bool Chain::CoverConstant(NodeId node, const Tensor& tensor) {
  if (graph_->Match<MultiThreshold>(node) != nullptr) {
    return tensor.rank() > 0 && Cover(IntSpan(tensor.extents()).first(tensor.rank() - 1));
  }
  if (graph_->Match<BatchNorm>(node) == nullptr) return Cover(tensor.extents());
  const int rank = graph_->shape(graph_->output(node)).rank();
  if (rank < 2 || rank != std::ssize(extents_) || tensor.rank() != 1) return false;
  Ints extents(rank, 1);
  extents[1] = tensor.size();
  return Cover(extents);
}

bool Chain::Cover(IntSpan extents) {
  if (extents.size() > extents_.size() || ElementCount(extents) == 0) return false;
  std::transform(extents.rbegin(), extents.rend(), extents_.rbegin(), extents_.rbegin(),
                 [](int64_t a, int64_t b) { return std::max(a, b); });
  return true;
}

bool Chain::FitsIn(const Shape& shape) const {
  if (std::ssize(extents_) != shape.rank()) return false;
  for (int axis = 0; axis < shape.rank(); ++axis) {
    if (extents_[axis] != 1 && !shape[axis].SameAs(extents_[axis])) return false;
  }
  return true;
}

void Chain::Sort(ValueId value) {
  if (value == kNoValue || graph_->constant(value) != nullptr ||
      absl::c_linear_search(sources_, value) || absl::c_linear_search(order_, value)) {
    return;
  }
  const ValueSpan inputs = graph_->inputs(graph_->producer(value));
  for (const ValueId input : inputs) Sort(input);
  order_.push_back(value);
  if (absl::c_any_of(inputs, [&](ValueId input) { return Varies(input); })) {
    varying_.push_back(value);
  }
}

bool Chain::Varies(ValueId value) const {
  return absl::c_linear_search(sources_, value) || absl::c_linear_search(varying_, value);
}

ValueId Chain::Root() const {
  ValueId root = result_;
  Values needed = {result_};
  for (auto value = varying_.rbegin(); value != varying_.rend(); ++value) {
    needed.erase(absl::c_find(needed, *value));
    for (const ValueId input : graph_->inputs(graph_->producer(*value))) {
      if (Varies(input) && !absl::c_linear_search(needed, input)) needed.push_back(input);
    }
    if (needed.size() == 1) root = needed[0];
  }
  return root;
}

Values Chain::OpsThatTurn() const {
  const auto varies = [&](ValueId value) { return Varies(value); };
  Values turning;
  absl::c_copy_if(varying_, std::back_inserter(turning), [&](ValueId value) {
    const NodeId node = graph_->producer(value);
    const ValueSpan inputs = graph_->inputs(node);
    const auto port = static_cast<int>(absl::c_find_if(inputs, varies) - inputs.begin());
    return absl::c_count_if(inputs, varies) != 1 || !KeepsOrTurnsOrder(*graph_, node, port);
  });
  return turning;
}

ValueId Chain::Hinge() const {
  const Values turning = OpsThatTurn();
  if (turning.size() != 1) return kNoValue;
  // A positive factor passes through such an op, so it is linear on each side of 0.
  const bool bends = graph_->op(turning[0]).traits().homogeneous;
  const ValueSpan inputs = graph_->inputs(graph_->producer(turning[0]));
  const auto varies = [&](ValueId value) { return Varies(value); };
  return bends && absl::c_none_of(inputs.subspan(1), varies) ? inputs[0] : kNoValue;
}

absl::StatusOr<Ints> Chain::Evaluate(absl::Span<const Tensor> lists, ValueId hinge) const {
  const auto apply = [&](const Op& op, const Tensors& inputs) -> absl::StatusOr<Tensor> {
    LOWBIT_ASSIGN_OR_RETURN(Tensors results, evaluator_->Apply(op, inputs));
    return std::move(results[0]);
  };
  Ints extents = extents_;
  extents.insert(extents.begin(), lists[0].size() / rows());
  absl::flat_hash_map<ValueId, Tensor> values;
  for (size_t i = 0; i < sources_.size(); ++i) {
    LOWBIT_ASSIGN_OR_RETURN(values[sources_[i]], apply(Convert{graph_->element(sources_[i])},
                                                       {lists[i].Reshaped(extents)}));
  }
  for (const ValueId value : order_) {
    Tensors inputs;
    for (const ValueId input : graph_->inputs(graph_->producer(value))) {
      inputs.push_back(graph_->constant(input) ? *graph_->constant(input) : values[input]);
    }
    const bool merges = graph_->Match<BatchNorm>(value) != nullptr && Varies(value);
    if (merges) {
      Ints merged = extents_;
      merged[0] *= extents[0];
      inputs[0] = inputs[0].Reshaped(merged);
    }
    LOWBIT_ASSIGN_OR_RETURN(const Tensor result, apply(graph_->op(value), inputs));
    values[value] = merges ? result.Reshaped(extents) : result;
  }
  Tensor last = values[result_];
  if (hinge != kNoValue) {
    const Tensor zero = Tensor::Scalar(graph_->element(hinge), 0);
    LOWBIT_ASSIGN_OR_RETURN(last, apply(Binary{Binary::Kind::kLess}, {values[hinge], zero}));
  }
  LOWBIT_ASSIGN_OR_RETURN(const Tensor wide, apply(Convert{ElementType::kI64}, {last}));
  Ints results(wide.size());
  std::memcpy(results.data(), wide.data(), wide.byte_size());
  return results;
}

Tensor ViewList(IntSpan values) {
  const auto* bytes = reinterpret_cast<const std::byte*>(values.data());
  return Tensor::View(ElementType::kI64, {std::ssize(values)},
                      {bytes, values.size() * sizeof(int64_t)}, nullptr)
      .value_or(Tensor());
}

Table::Table(const Ints& extents, IntSpan results) {
  const int64_t rows = ElementCount(extents);
  width = std::ssize(results) / rows;
  absl::flat_hash_map<Ints, int64_t> known_rows;
  Param::Reals firsts;
  for (int64_t row = 0; row < rows; ++row) {
    Ints own(width);
    for (int64_t index = 0; index < width; ++index) own[index] = results[index * rows + row];
    const auto [known, added] = known_rows.try_emplace(own, entries.size());
    if (added) entries.insert(entries.end(), own.begin(), own.end());
    firsts.push_back(static_cast<double>(known->second));
  }
  starts = Param(extents, std::move(firsts));
}

ValueId AddLookUp(Patch& patch, NodeId node, ValueId indices, double first, const Table& table) {
  const ElementType type = patch.element(patch.graph().output(node));
  const Param offsets = table.starts - first;
  indices = AddOffset(patch, indices, offsets, WideTypeFor(Magnitude(offsets) + kMostTableEntries));
  const Tensor entries = Tensor::FromIntegers(type, {std::ssize(table.entries)}, table.entries);
  return patch.AddInPlaceOf(node, Gather{}, {patch.Constant(entries), indices});
}

}  // namespace lowbit
