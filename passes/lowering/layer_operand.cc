#include "lowbit/passes/lowering/layer_operand.h"

#include <cmath>
#include <numeric>

#include "absl/algorithm/container.h"
#include "absl/strings/str_join.h"
#include "lowbit/ir/ops/decomposition.h"
#include "lowbit/ir/ops/inference.h"
#include "lowbit/ir/ops/quantization.h"
#include "lowbit/ir/ops/reshaping.h"
#include "lowbit/passes/analysis/ranges.h"
#include "lowbit/passes/analysis/widths.h"
#include "lowbit/passes/lowering/recognize/written_quantizer.h"
#include "lowbit/passes/quantization/elements.h"
#include "lowbit/passes/quantization/grid.h"
#include "lowbit/passes/rules/walk.h"

namespace lowbit {
namespace {

constexpr int kMaxCodeBits = 16;

// The nearest node above `value`, along first operands, that reads a dequantization.
std::optional<NodeId> FindBlocker(const Graph& graph, ValueId value) {
  for (Walk walk(value); const ValueId next : walk) {
    const NodeId node = graph.producer(next);
    for (const ValueId input : graph.inputs(node)) {
      if (graph.Match<Dequantize>(input) == nullptr) continue;
      // No rewrite would turn an accumulator into codes.
      const ElementType codes = graph.element(graph.input(input, 0));
      return BitWidth(codes) <= kMaxCodeBits ? std::optional(node) : std::nullopt;
    }
    walk.Add(graph.input(node, 0));
  }
  return std::nullopt;
}

Declined DeclineReal(const RuleContext& context, const Layer& layer, int port, ValueId value) {
  const Graph& graph = context.graph;
  if (graph.constant(value) != nullptr) {
    return {.code = "weights-not-quantized",
            .reason = absl::StrCat("its ", layer.Role(port), " is a constant of ",
                                   ToString(graph.element(value)), " with no quantizer"),
            .hint = "quantize the weights of this layer"};
  }
  for (Walk walk(value); const ValueId next : walk) {
    auto match = MatchWrittenQuantizer(context, next);
    if (auto* why = std::get_if<Declined>(&match)) {
      why->reason = absl::StrCat("its ", layer.Role(port), " is rounded at ",
                                 graph.Label(graph.producer(next)), ", but ", why->reason);
      return std::move(*why);
    }
    if (const std::optional<ChainStep> step = StepTo(graph, next)) walk.Add(step->input);
  }
  const NodeId source = graph.producer(value);
  return {.code = "input-not-quantized",
          .reason = absl::StrCat("its ", layer.Role(port), " comes from ", graph.op(source).name(),
                                 " ", graph.Label(source), " with no quantizer after it"),
          .hint = "put a quantizer before this layer",
          .cause = FindBlocker(graph, value)};
}

Declined DeclineVarying(const Layer& layer, int port, absl::string_view what, int axis) {
  return {.code = "scale-varies-in-sum",
          .reason = absl::StrCat("the ", what, " of its ", layer.Role(port), " varies along axis ",
                                 axis, ", which is summed"),
          .hint = port == 0 ? "quantize this operand per tensor"
                            : "quantize this operand per tensor or per output channel"};
}

// Whether a parameter of this shape keeps its axes in the result, up to a transposition.
bool KeepsItsAxes(const Layer& layer, int port, const Shape& parameter) {
  if (layer.convolution() == nullptr) return layer.shape(0).rank() > 1 && layer.shape(1).rank() > 1;
  return port == 0 && parameter.rank() == layer.shape(1).rank() &&
         Product(Subrange(parameter, 1, parameter.rank())) == Dim(1);
}

// Stands in for a run-time parameter: each element is its own position. Where only its axes
// matter, two positions stand for any extent.
std::optional<Param> Positions(const Layer& layer, int port, const Shape& parameter) {
  std::optional<Ints> extents = parameter.extents();
  const bool keeps_axes = parameter.ranked() && KeepsItsAxes(layer, port, parameter);
  if (keeps_axes) {
    extents.emplace();
    for (const Dim& dim : parameter.dims()) extents->push_back(dim == Dim(1) ? 1 : 2);
  }
  const int64_t size = extents ? ElementCount(*extents) : 0;
  if (size == 0 || size > kMaxParamSize) return std::nullopt;
  Param::Reals values(size);
  std::iota(values.begin(), values.end(), 0);
  Param positions(*extents, std::move(values));
  if (!keeps_axes && !positions.FitsIn(layer.shape(port))) return std::nullopt;
  return positions;
}

Declined DeclineRuntimeGrid(const Layer& layer, int port) {
  return {.code = "grid-not-constant",
          .reason = absl::StrCat("the scale or zero point of its ", layer.Role(port),
                                 " is not a finite constant, and has no form that the integer op "
                                 "can take at run time"),
          .hint = "store finite scales and zero points as constants, or make them scalars"};
}

// Whether split-blocks can give each block of a matrix a product of its own.
bool HasSummedBlocks(const Layer& layer, int port, const Blocks& blocks) {
  if (layer.convolution() != nullptr || layer.shape(0).rank() < 2 || layer.shape(1).rank() < 2) {
    return false;
  }
  const int axis = layer.SummedAxis(port);
  const Dim& length = layer.shape(port)[axis];
  return FromFront(blocks.axis, layer.shape(port).rank()) == axis && length.known() &&
         length.value() > 0;
}

// Reads the Dequantize behind an operand, or the whole numbers in it. Leaves a constant zero point
// in `excess`.
OrDeclined<LayerOperand> ReadOperand(const RuleContext& context, const Layer& layer, int port,
                                     const PortProfile& profile) {
  const Graph& graph = context.graph;
  const ValueId value = layer.operand(port);
  const NodeId node = graph.producer(value);
  const auto* dequantize = graph.Match<Dequantize>(node);
  if (graph.constant(value) != nullptr) return DeclineReal(context, layer, port, value);
  LayerOperand operand{.codes = dequantize != nullptr ? graph.input(node, 0) : value,
                       .in_blocks = dequantize != nullptr && dequantize->blocks.size != 0};
  if (operand.in_blocks && (profile.granularity != Granularity::kPerBlock ||
                            !HasSummedBlocks(layer, port, dequantize->blocks))) {
    return DeclineBlocks(graph, layer, port);
  }
  const ElementType stored = graph.element(operand.codes);
  const std::optional<Interval> range =
      IsTinyFloat(stored) ? RangeOf(stored) : context.ranges.Codes(operand.codes);
  const bool wide = range && !IsTinyFloat(stored) && Width(*range) >= 1 << kMaxCodeBits;
  if (!range || (wide && graph.constant(operand.codes) == nullptr)) {
    return DeclineReal(context, layer, port, operand.codes);
  }
  operand.range = *range;
  if (dequantize == nullptr || operand.in_blocks) return operand;

  for (const int index : {1, 2}) {
    const ValueId parameter = graph.input(node, index);
    if (parameter == kNoValue) continue;
    if (graph.constant(parameter) == nullptr) {
      (index == 1 ? operand.runtime_scale : operand.runtime_zero) = parameter;
      continue;
    }
    std::optional<Param> param = Param::Of(graph, parameter);
    if (!param || !param->IsFinite() || !param->FitsIn(graph.shape(operand.codes))) {
      return DeclineRuntimeGrid(layer, port);
    }
    (index == 1 ? operand.scale : operand.excess) = *std::move(param);
  }
  return operand;
}

// The positions of a run-time parameter, if it can be placed in the result.
OrDeclined<Param> CheckRuntimeParameter(const Layer& layer, int port, const Shape& shape,
                                        absl::string_view what) {
  const std::optional<Param> positions = Positions(layer, port, shape);
  if (!positions) return DeclineRuntimeGrid(layer, port);
  if (auto why = layer.CheckShapes(port, *positions)) return *std::move(why);
  if (const std::optional<int> axis = layer.AxisVaryingInSum(port, *positions)) {
    return DeclineVarying(layer, port, what, *axis);
  }
  if (layer.ToResult(port, *positions).values() != positions->values()) {
    return DeclineRuntimeGrid(layer, port);
  }
  return *positions;
}

std::optional<Declined> CheckScale(const Graph& graph, const Layer& layer, int port,
                                   const LayerOperand& operand, const PortProfile& profile) {
  Param scale = operand.scale;
  if (auto why = layer.CheckShapes(port, scale)) return why;
  if (auto why = layer.CheckShapes(port, operand.excess)) return why;
  if (const std::optional<int> axis = layer.AxisVaryingInSum(port, scale)) {
    return DeclineVarying(layer, port, absl::StrCat("scale ", ToString(scale)), *axis);
  }
  if (operand.runtime_scale != kNoValue) {
    LOWBIT_ASSIGN_OR_DECLINE(
        scale, CheckRuntimeParameter(layer, port, graph.shape(operand.runtime_scale), "scale"));
  }
  if (profile.granularity == Granularity::kPerTensor && !scale.is_scalar()) {
    return Declined{
        .code = "granularity-not-accepted",
        .reason = absl::StrCat("the target takes its ", layer.Role(port), " only per tensor"),
        .hint = "quantize this operand per tensor"};
  }
  return std::nullopt;
}

// One way to hold the codes.
struct Choice {
  CodeType type;
  double offset = 0;
};

// Prefers, in this order: no wider type than needed, a zero point that the op can take whole, and
// leaving the codes as they are, in their own type or a narrower one. Then the profile's order
// counts.
std::optional<Choice> ChooseType(const PortProfile& profile, ElementType stored,
                                 const Interval& range, const Param& zero, bool only_unsigned,
                                 bool bipolar) {
  std::optional<Choice> best;
  int best_cost = 0;
  const Interval zeros = zero.Hull();
  const int usual_bits = std::max(8, IsInteger(stored) ? BitWidth(stored) : 0);
  for (const CodeType& type : profile.types) {
    if ((only_unsigned && type.is_signed) || (type.is_bipolar() && !bipolar)) continue;
    const bool narrows = IsInteger(stored) && BitWidth(type.storage()) < BitWidth(stored);
    const Interval room = type.range();
    const double half = (room.high - room.low + 1) / 2;
    for (const double offset :
         {0.0, type.is_signed ? -half : half, -std::rint(zeros.low), room.low - range.low}) {
      const Interval shift{offset, offset};
      if (!room.Contains(range + shift)) continue;
      const Interval allowed = profile.zero_points == ZeroPoints::kNone ? Interval{} : room;
      const bool corrected =
          profile.zero_points != ZeroPoints::kAny && !allowed.Contains(zeros + shift);
      const int cost = 4 * static_cast<int>(type.bits > usual_bits) +
                       2 * static_cast<int>(corrected) +
                       static_cast<int>(offset != 0 || (type.storage() != stored && !narrows));
      if (!best || cost < best_cost) {
        best = {type, offset};
        best_cost = cost;
      }
    }
  }
  return best;
}

// The part of `zero` that the op subtracts, given the range of its zero points.
Param ZeroOnOp(const Layer& layer, int port, const Param& zero, const PortProfile& profile,
               const Interval& room, bool sums_reals) {
  if (profile.zero_points == ZeroPoints::kNone) return 0;
  const bool any = profile.zero_points == ZeroPoints::kAny;
  // Integer kernels take one zero point for each channel, row or column, and none for a batch.
  const int rank = layer.shape(port).rank();
  const bool per_batch =
      layer.convolution() != nullptr ? port == 0 && zero.VariesOn(0, rank) : !any && rank > 2;
  const bool shape_fits =
      zero.is_scalar() || (profile.zero_point_granularity != Granularity::kPerTensor &&
                           !per_batch && !layer.AxisVaryingInSum(port, zero));
  const bool value_fits = zero.IsIntegral() ? any || room.Contains(zero.Hull()) : any && sums_reals;
  if (shape_fits && value_fits) return zero;
  // Any element will do, and one from the middle avoids the zero points of a padded border.
  double common = zero.values()[zero.size() / 2];
  // But a remote one would drown the rows with small codes when the correction cancels it in f32.
  constexpr double kWidestSpread = 1024;
  const bool real_per_row = !zero.IsIntegral() && !layer.AxisVaryingInSum(port, zero);
  if (const Interval hull = zero.Hull(); real_per_row || hull.high - hull.low > kWidestSpread) {
    common = std::clamp(0.0, hull.low, hull.high);
  }
  return std::clamp(std::rint(common), room.low, room.high) + 0.0;
}

Declined DeclineType(const RuleContext& context, const Layer& layer, int port,
                     const PortProfile& profile, const Interval& range) {
  const std::string types = absl::StrJoin(
      profile.types, ", ", [](std::string* out, const CodeType& type) { *out += ToString(type); });
  return {.code = "codes-too-wide",
          .reason = absl::StrCat("the codes of its ", layer.Role(port), " span [", range.low, ", ",
                                 range.high, "], and target ", context.target.name, " takes ",
                                 types.empty() ? "no integers there" : types),
          .hint = "quantize this operand to fewer bits, or choose another target"};
}

// Minifloat codes cannot be shifted, so all of their zero point takes a correction term.
OrDeclined<LayerOperand> FitMinifloat(const RuleContext& context, const Layer& layer, int port,
                                      const PortProfile& profile, LayerOperand operand) {
  const ElementType stored = context.graph.element(operand.codes);
  auto type = absl::c_find(profile.minifloats, stored);
  if (type == profile.minifloats.end()) {
    type =
        absl::c_find_if(profile.minifloats, [&](ElementType t) { return IsLossless(stored, t); });
  }
  if (type == profile.minifloats.end() || !context.target.update_precisions) {
    return Declined{
        .code = "codes-are-floats",
        .reason = absl::StrCat("its ", layer.Role(port), " is quantized to ", ToString(stored)),
        .hint = "quantize this operand to integers, or list its type in the target profile"};
  }
  operand.type = *type;
  return operand;
}

}  // namespace

OrDeclined<LayerOperand> FitOperand(const RuleContext& context, const Layer& layer, int port,
                                    bool only_unsigned) {
  const Graph& graph = context.graph;
  const PortProfile& profile = context.target.port(
      layer.convolution() != nullptr ? layer.convolution()->name() : MatMul::kName, port);
  LOWBIT_ASSIGN_OR_DECLINE(LayerOperand operand, ReadOperand(context, layer, port, profile));
  if (auto why = CheckScale(graph, layer, port, operand, profile)) return *std::move(why);

  const ElementType stored = graph.element(operand.codes);
  if (operand.runtime_zero != kNoValue) {
    const Shape& shape = graph.shape(operand.runtime_zero);
    if (shape.elements() == 1 && IsInteger(stored) &&
        graph.element(operand.runtime_zero) == stored && context.target.update_precisions &&
        profile.zero_points != ZeroPoints::kNone) {
      operand.range = RangeOf(stored);  // The zero point takes the same shift.
    } else {
      LOWBIT_ASSIGN_OR_DECLINE(std::ignore,
                               CheckRuntimeParameter(layer, port, shape, "zero point"));
      operand.runtime_excess = std::exchange(operand.runtime_zero, kNoValue);
    }
  }
  if (IsTinyFloat(stored)) return FitMinifloat(context, layer, port, profile, std::move(operand));
  const Param zero = SnapToCodes(operand.excess);
  const bool bipolar = std::ranges::any_of(profile.types, &CodeType::is_bipolar) &&
                       IsBipolar(graph, context.ranges, operand.codes);
  std::optional<Choice> choice =
      ChooseType(profile, stored, operand.range, zero, only_unsigned, bipolar);
  const Tensor* weights = graph.constant(operand.codes);
  if (weights != nullptr && operand.runtime_zero == kNoValue &&
      (!choice || BitWidth(stored) > kMaxCodeBits ||
       profile.types.front().bits < BitWidth(stored))) {
    operand.range = ScanCodes(*weights).value_or(operand.range);
    choice = ChooseType(profile, stored, operand.range, zero, only_unsigned, bipolar);
  }
  if (!choice) return DeclineType(context, layer, port, profile, operand.range);

  if (operand.runtime_zero == kNoValue) {
    const bool sums_reals =
        !context.target.update_precisions || IsFloat(context.target.accumulator);
    operand.zero =
        ZeroOnOp(layer, port, zero + choice->offset, profile, choice->type.range(), sums_reals);
    operand.excess = zero + choice->offset - operand.zero;
  }
  if (context.target.update_precisions) {
    operand.type = choice->type.storage();
    operand.offset = static_cast<int64_t>(choice->offset);
  } else {
    operand.type = WorkingType(graph.element(layer.output()));
    operand.zero = operand.zero - choice->offset;
  }
  return operand;
}

bool IsReady(const RuleContext& context, const Layer& layer, int port) {
  return !context.KeepsFloat(layer.node()) &&
         std::holds_alternative<LayerOperand>(FitOperand(context, layer, port));
}

Factor FactorOf(const Graph& graph, const LayerOperand& operand) {
  Factor factor{.shape = graph.shape(operand.codes), .codes = operand.range};
  if (operand.runtime_zero != kNoValue) {
    const double span = operand.range.high - operand.range.low;
    factor.codes = {-span, span};
    return factor;
  }
  if (const Tensor* weights = graph.constant(operand.codes)) factor.weights = *weights;
  const Param zero = operand.zero - static_cast<double>(operand.offset);
  if (!zero.Is(0)) factor.zero = zero.ToTensor(ElementType::kF64, factor.shape.rank());
  return factor;
}

ValueId AddShifted(Patch& patch, const LayerOperand& operand, ValueId codes) {
  if (operand.offset == 0) return patch.ConvertTo(codes, operand.type);
  if (!IsInteger(patch.element(codes))) codes = patch.ConvertTo(codes, ElementType::kI32);
  return patch.Add(ShiftCodes{.type = operand.type, .offset = operand.offset}, {codes});
}

ValueId AddForResult(Patch& patch, const Layer& layer, int port, ValueId parameter) {
  const Shape shape = patch.shape(parameter);
  if (shape.elements() != 1 && KeepsItsAxes(layer, port, shape)) {
    if (layer.convolution() == nullptr && layer.Transposes(port)) {
      parameter = SwapLastAxes(patch, AtRank(patch, parameter, 2));
    }
  } else if (const Ints extents =
                 layer.ToResult(port, Positions(layer, port, shape).value_or(0)).extents();
             shape != Shape(extents)) {
    parameter = patch.Add(Reshape{.shape = extents, .zero_copies = false}, {parameter});
  }
  return patch.ConvertTo(parameter, WorkingType(patch.element(layer.output())));
}

Declined DeclineBlocks(const Graph& graph, const Layer& layer, int port) {
  const Blocks& blocks = graph.Match<Dequantize>(layer.operand(port))->blocks;
  return {.code = "scale-in-blocks",
          .reason = absl::StrCat("the scale of its ", layer.Role(port), " changes every ",
                                 blocks.size, " positions of axis ", blocks.axis),
          .hint =
              "quantize this operand per tensor or per output channel, or, for a MatMul, choose "
              "a target that takes blocks along the sum, such as generic"};
}

}  // namespace lowbit
