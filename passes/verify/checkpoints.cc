#include "lowbit/passes/verify/checkpoints.h"

#include "lowbit/ir/ops/contraction.h"
#include "lowbit/ir/ops/elementwise.h"
#include "lowbit/ir/ops/indexing.h"
#include "lowbit/ir/ops/quantization.h"
#include "lowbit/ir/ops/rescale.h"
#include "lowbit/ir/ops/thresholds.h"
#include "lowbit/passes/analysis/ranges.h"
#include "lowbit/passes/quantization/elements.h"
#include "lowbit/passes/quantization/layer.h"
#include "lowbit/passes/verify/error_rules.h"

namespace lowbit {
namespace {

// The limits of `codes` after `node`, if it clamps them all by the same constants.
std::optional<Interval> Clamped(const Graph& graph, NodeId node, Interval codes) {
  const Op& op = graph.op(node);
  if (!op.traits().clamps()) return std::nullopt;
  if (op.Is(kRelu)) codes.low = std::max(codes.low, 0.0);
  for (int port = 1; port < std::ssize(graph.inputs(node)); ++port) {
    if (graph.input(node, port) == kNoValue) continue;
    const Tensor* bound = graph.constant(graph.input(node, port));
    if (bound == nullptr || Width(HullOf(*bound)) != 0) return std::nullopt;
    if (op.Is(kMaximum) || (op.As<Clamp>() && port == 1)) {
      codes.low = std::max(codes.low, HullOf(*bound).low);
    } else {
      codes.high = std::min(codes.high, HullOf(*bound).high);
    }
  }
  return codes;
}

Interval LimitsOf(ElementType type) {
  if (type == ElementType::kBool) return {0, 1};
  return Roundoff(type) == 0 && BitWidth(type) <= 16 ? RangeOf(type) : kAnyNumber;
}

}  // namespace

bool MakesCodes(const Graph& graph, NodeId node) {
  const Op& op = graph.op(node);
  const ValueId data = graph.input(node, 0);
  if (data == kNoValue || graph.constant(data) != nullptr) return false;
  if (IsContraction(op)) return OperandsOfLayer(graph, node).requantized;
  return op.As<DynamicQuantize>() || Rounds(op, graph.element(data));
}

std::optional<Interval> CodesMade(const Graph& graph, NodeId node,
                                  absl::Span<const Approximation> operands, ElementType type,
                                  const std::optional<Interval>& open) {
  const Op& op = graph.op(node);
  if (const auto* quantize = op.As<Quantize>()) return quantize->codes();
  if (const auto* unit = op.As<MultiThreshold>())
    return unit->codes(operands[1].value.type().shape);
  if (op.As<FakeQuantize>()) {
    if (!IsInteger(type)) return std::nullopt;
    return Hull(HullOf(operands[3].value), HullOf(operands[4].value));
  }
  // Whole numbers are not rounded again when they are compared or stored.
  if (operands[0].whole && (type == ElementType::kBool || (op.As<Convert>() && !open)))
    return std::nullopt;
  const Interval limits = LimitsOf(type);
  if (MakesCodes(graph, node) || (op.traits().clamps() && open == kAnyNumber)) {
    return Clamped(graph, node, limits).value_or(limits);
  }
  if (limits == kAnyNumber) return std::nullopt;
  // Without floats, codes come from integer arithmetic or from a table.
  if (const auto* rescale = op.As<Rescale>()) return rescale->codes();
  if (op.As<Convert>() && BitWidth(operands[0].value.element()) > 16) {
    return Ranges(graph).Codes(graph.output(node)).value_or(limits);
  }
  if (op.As<Gather>() && operands[0].fixed) return HullOf(operands[0].value);
  // An op that takes scales and gives codes has a quantizer in it.
  const auto is_real = [](const Approximation& operand) {
    return IsFloat(operand.value.element());
  };
  const bool requantizes = !HasErrorRule(op) && op.decomposes() && IsInteger(type) &&
                           std::ranges::any_of(operands, is_real);
  return requantizes ? std::optional(limits) : std::nullopt;
}

ValueId FollowCodes(const Graph& graph, ValueId value, Interval& codes) {
  while (const std::optional<NodeId> user = graph.sole_user(value)) {
    if (graph.input(*user, 0) != value || graph.output_count(*user) != 1) break;
    const ValueId next = graph.output(*user);
    const bool adds_zero = codes == kAnyNumber && graph.op(*user).Is(kAdd) &&
                           graph.constant(graph.input(*user, 1)) != nullptr;
    const bool stores = graph.Match<Convert>(*user) && IsInteger(graph.element(next)) &&
                        !IsInteger(graph.element(value));
    if (const std::optional<Interval> clamped = Clamped(graph, *user, codes)) {
      codes = *clamped;
    } else if (stores) {
      const Interval room = LimitsOf(graph.element(next));
      codes = {std::max(codes.low, room.low), std::min(codes.high, room.high)};
    } else if (!adds_zero) {
      break;
    }
    value = next;
  }
  return value;
}

bool PartOfQuantizer(const Op& op) {
  return op.As<Quantize>() || op.As<Dequantize>() || op.As<FakeQuantize>() || op.As<Convert>() ||
         op.As<ShiftCodes>() || op.As<DynamicQuantize>() || op.As<Rescale>() ||
         op.As<MultiThreshold>();
}

bool MovesCodes(const Op& op) { return op.preserves_codes() && !op.traits().clamps(); }

bool NumbersByChannel(const Graph& graph, NodeId node) {
  if (MovesCodes(graph.op(node))) return true;  // From a table, or from several quantizers.
  return graph.Match<FakeQuantize>(node) && IsInteger(graph.element(graph.output(node))) &&
         (graph.shape(graph.input(node, 3)).elements() != 1 ||
          graph.shape(graph.input(node, 4)).elements() != 1);
}

}  // namespace lowbit
