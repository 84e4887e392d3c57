#include "lowbit/passes/quantization/quantizer.h"

#include <algorithm>
#include <cmath>

namespace lowbit {
namespace {

std::optional<Limits> LimitsAt(const Graph& graph, NodeId node, int port) {
  if (graph.Match<FakeQuantize>(node) == nullptr) return std::nullopt;
  std::optional<Param> low = FiniteParam(graph, graph.input(node, port));
  std::optional<Param> high = FiniteParam(graph, graph.input(node, port + 1));
  if (!low || !high) return std::nullopt;
  return Limits{*std::move(low), *std::move(high)};
}

double UnitRoundoff(ElementType type) {
  if (type == ElementType::kF16) return 0x1p-11;
  return type == ElementType::kBF16 ? 0x1p-8 : 0x1p-24;
}

// How many steps the first level lies above real 0. It is a whole number if the rounding of the
// stored limits can explain the difference.
double StepsFromZero(const Levels& levels, double low, double high) {
  // For limits that are close together, that rounding would excuse any shift at all.
  constexpr double kMostSnap = 0.07;
  const double steps_per_unit = static_cast<double>(levels.count - 1) / (high - low);
  const double steps = low * steps_per_unit;
  // Far from 0 the step is less exact still, but snapping by that much would move the values.
  const double leverage = std::min(std::abs(high / (high - low)), 2.0);
  const double rounding = 2 * UnitRoundoff(levels.stored) * std::abs(steps) * leverage;
  const double whole = std::round(steps) + 0.0;
  return std::abs(steps - whole) <= std::clamp(rounding, 0x1p-16, kMostSnap) ? whole : steps;
}

// The first code under which no channel has a zero point, if `type` has room from there.
std::optional<double> FirstCodeWithoutZeroPoint(const Levels& levels, const CodeType& type) {
  std::optional<double> first;
  const Param agree =
      Param::Zip(levels.limits.low, levels.limits.high, [&](double low, double high) {
        if (low == high) return true;
        const double steps = StepsFromZero(levels, low, high);
        if (!first) first = steps;
        return steps == *first;
      });
  const double code = first.value_or(0);
  const Interval codes = {code, code + static_cast<double>(levels.count - 1)};
  if (!agree.Is(1) || code != std::round(code) || !type.range().Contains(codes)) return {};
  return code;
}

}  // namespace

Limits SwapWhere(const Limits& limits, const Param& swap) {
  const Param keep = 1 - swap;
  return {limits.low * keep + limits.high * swap, limits.high * keep + limits.low * swap};
}

std::optional<Limits> InputLimits(const Graph& graph, NodeId node) {
  return LimitsAt(graph, node, 1);
}

std::optional<Limits> OutputLimits(const Graph& graph, NodeId node) {
  return LimitsAt(graph, node, 3);
}

bool GivesCodes(const RuleContext& context, NodeId node) {
  const auto* op = context.graph.Match<FakeQuantize>(node);
  if (op == nullptr) return false;
  if (IsInteger(context.graph.element(context.graph.output(node)))) return true;
  if (context.target.update_precisions) return false;
  const std::optional<Limits> limits = OutputLimits(context.graph, node);
  if (!limits || !limits->low.IsIntegral()) return false;
  return (limits->high - limits->low).All([&](double span) {
    return span == 0 || std::abs(span) == static_cast<double>(op->levels - 1);
  });
}

std::optional<Levels> LevelsToSplit(const RuleContext& context, NodeId node) {
  const Graph& graph = context.graph;
  std::optional<Limits> limits = OutputLimits(graph, node);
  if (!limits || !IsFloat(graph.element(graph.output(node))) || GivesCodes(context, node)) {
    return std::nullopt;
  }
  return Levels{.limits = *std::move(limits),
                .count = graph.Match<FakeQuantize>(node)->levels,
                .stored = graph.element(graph.input(node, 3))};
}

bool Holds(const CodeType& type, int64_t level_count) {
  return type.bits <= 16 && !type.is_bipolar() && level_count <= (int64_t{1} << type.bits);
}

std::optional<CodeType> ChooseCodeType(absl::Span<const CodeType> types, const Levels& levels) {
  std::optional<CodeType> first;
  for (const CodeType& type : types) {
    if (!Holds(type, levels.count) || (first && type.bits != first->bits)) continue;
    if (FirstCodeWithoutZeroPoint(levels, type)) return type;
    if (!first) first = type;
  }
  return first;
}

Coding Encode(const Levels& levels, const CodeType& type) {
  const auto steps = static_cast<double>(levels.count - 1);
  const double first =
      FirstCodeWithoutZeroPoint(levels, type).value_or(type.is_signed ? -std::ceil(steps / 2) : 0);
  // A channel with one value c has no step. It gives the code 1 under the scale c, or 0 under 1.
  const auto each = [&](absl::FunctionRef<double(double)> constant,
                        absl::FunctionRef<double(double, double)> stepped) {
    return Param::Zip(levels.limits.low, levels.limits.high, [&](double low, double high) {
      return low == high ? constant(low) : stepped(low, high);
    });
  };
  const auto only_code = [](double value) { return value == 0 ? 0.0 : 1.0; };
  return {.codes = {each(only_code, [&](double, double) { return first; }),
                    each(only_code, [&](double, double) { return first + steps; })},
          .grid = {.scale = each([](double value) { return value == 0 ? 1 : value; },
                                 [&](double low, double high) { return (high - low) / steps; }),
                   .zero = each([](double) { return 0.0; },
                                [&](double low, double high) {
                                  return first - StepsFromZero(levels, low, high);
                                })}};
}

ElementType StorageType(const Target& target, const CodeType& type, ElementType real) {
  return target.update_precisions ? type.storage() : WorkingType(real);
}

ValueId AddWithOutputLimits(Patch& patch, NodeId node, const FakeQuantize& op,
                            const Limits& limits) {
  const ValueSpan in = patch.graph().inputs(node);
  const ElementType type = WorkingType(patch.element(in[3]));
  const ValueId low = AddParam(patch, limits.low, type, in[0]);
  const ValueId high = AddParam(patch, limits.high, type, in[0]);
  FakeQuantize plain = op;
  if (op.type == patch.element(in[0]) && IsFloat(op.type)) plain.type = ElementType::kUnknown;
  return patch.AddInPlaceOf(node, plain, {in[0], in[1], in[2], low, high});
}

void SetCodes(Quantize& op, const Interval& codes) {
  op.low = op.high = std::nullopt;
  const Interval implied = op.codes();
  if (codes.low != implied.low) op.low = static_cast<int64_t>(codes.low);
  if (codes.high != implied.high) op.high = static_cast<int64_t>(codes.high);
}

bool IsQuantizer(const Graph& graph, NodeId node) {
  return graph.Match<FakeQuantize>(node) != nullptr || graph.Match<Quantize>(node) != nullptr;
}

}  // namespace lowbit
