// Concat(D(q1; z1, s1), ...) == D(Concat(q1, ...); Concat(z1, ...), Concat(s1, ...)), exactly.
#include <algorithm>
#include <vector>

#include "lowbit/ir/ops/quantization.h"
#include "lowbit/passes/lowering/acceptance.h"
#include "lowbit/passes/lowering/families.h"
#include "lowbit/passes/quantization/grid.h"
#include "lowbit/passes/quantization/moved_param.h"
#include "lowbit/passes/quantization/param.h"
#include "lowbit/passes/quantization/refusals.h"
#include "lowbit/passes/rules/rule.h"

namespace lowbit {
namespace {

// One input of the Concat.
struct Part {
  ValueId codes = kNoValue;
  Grid grid;
  std::optional<Param> constant;  // A real constant, which becomes its codes.
  int64_t offset = 0;             // Added to the codes on the way to the common type.
};

// The codes of `constant` on `grid`, if they decode to exactly it.
std::optional<Param> Encode(const Param& constant, const Grid& grid, ElementType type,
                            ElementType real) {
  const std::optional<Param> steps = DivideWhereNeeded(constant, grid.scale);
  if (!steps) return std::nullopt;
  Param codes = (*steps + grid.zero).Map([&](double x) { return RoundTo(type, x); });
  const auto rounded = [&](double x) { return RoundTo(WorkingType(real), x); };
  const Param decoded = ((codes - grid.zero).Map(rounded) * grid.scale).Map([&](double x) {
    return RoundTo(real, rounded(x));
  });
  if (decoded != constant) return std::nullopt;
  return codes;
}

// Brings the codes of all parts to one type. Equal widths shift; others widen.
OrDeclined<ElementType> UnifyTypes(const Graph& graph, std::vector<Part>& parts) {
  ElementType common = ElementType::kUnknown;
  for (const Part& part : parts) {
    if (part.constant) continue;
    const ElementType type = graph.element(part.codes);
    if (BitWidth(type) > BitWidth(common)) common = type;
  }
  for (Part& part : parts) {
    const ElementType type = part.constant ? common : graph.element(part.codes);
    if (type == common || IsLossless(type, common)) continue;
    if (!IsInteger(type) || !IsInteger(common) || BitWidth(common) > 16 ||
        !part.grid.zero.IsIntegral()) {
      return Declined{.code = "concat-types-differ",
                      .reason = absl::StrCat("no exact shift turns its ", ToString(type),
                                             " input into ", ToString(common)),
                      .hint = "quantize all inputs of the Concat to one type"};
    }
    part.offset = static_cast<int64_t>(RangeOf(common).low - RangeOf(type).low);
    part.grid.zero = part.grid.zero + static_cast<double>(part.offset);
  }
  return common;
}

// Joins one member of each part's grid along `axis`.
OrDeclined<Param> Join(const Graph& graph, NodeId node, const std::vector<Part>& parts,
                       Param Grid::*member, const Shape& shape, int axis) {
  const int rank = shape.rank();
  const Param& first = parts.front().grid.*member;
  const bool all_equal = std::all_of(parts.begin(), parts.end(),
                                     [&](const Part& part) { return part.grid.*member == first; });
  if (all_equal && (first.is_scalar() || (shape.ranked() && !first.VariesOn(axis, rank))))
    return first;
  if (!shape.ranked() || !shape[axis].known()) {
    return DeclineDynamicShape("the extent along which differently quantized inputs are joined");
  }
  if (shape[axis].value() == 0) return Param(first.scalar());

  Ints extents(rank, 1);
  for (const Part& part : parts) {
    for (int other = 0; other < rank; ++other) {
      extents[other] = std::max(extents[other], (part.grid.*member).Extent(other, rank));
    }
  }
  extents[axis] = shape[axis].value();
  const int64_t size = ElementCount(extents);
  if (size > kMaxParamSize) return DeclineLargeParam(size);

  const int64_t outer = ElementCount(IntSpan(extents).subspan(0, axis));
  Param::Reals values(size);
  int64_t start = 0;
  for (size_t port = 0; port < parts.size(); ++port) {
    Ints own = extents;
    own[axis] = graph.shape(graph.inputs(node)[port])[axis].value();
    if (own[axis] == 0) continue;
    const Param::Reals piece = (parts[port].grid.*member).Expand(own);
    const int64_t row = ElementCount(own) / outer;
    for (int64_t index = 0; index < outer; ++index) {
      std::copy_n(piece.begin() + index * row, row,
                  values.begin() + index * (size / outer) + start);
    }
    start += row;
  }
  return Param(std::move(extents), std::move(values));
}

Declined DeclineRealInput(const Graph& graph, ValueId input) {
  return {.code = "concat-input-not-quantized",
          .reason = absl::StrCat("its input from ", graph.Label(graph.producer(input)),
                                 " is neither quantized nor a constant on the grid of another"),
          .hint = "quantize every input of the Concat"};
}

ValueId AddCodes(Patch& patch, const Part& part, ElementType type, const Shape& shape) {
  if (part.constant) {
    const Ints extents = shape.extents().value_or(Ints());
    return patch.Constant(Tensor::FromReals(type, extents, part.constant->Expand(extents)));
  }
  if (part.offset == 0) return patch.ConvertTo(part.codes, type);
  return patch.Add(ShiftCodes{.type = type, .offset = part.offset}, {part.codes});
}

absl::StatusOr<Outcome> MoveConcat(const RuleContext& context, NodeId node) {
  const Graph& graph = context.graph;
  if (!graph.op(node).has_movement() || graph.op(node).moves_data()) return NoMatch{};
  const ValueSpan inputs = graph.inputs(node);
  const auto dequantized = [&](ValueId input) { return graph.Match<Dequantize>(input) != nullptr; };
  const auto* first = std::find_if(inputs.begin(), inputs.end(), dequantized);
  if (first == inputs.end()) return NoMatch{};
  std::vector<Part> parts;
  for (const ValueId input : inputs) {
    if (std::optional<Dequantized> match = MatchDequantize(graph, input)) {
      parts.push_back({.codes = match->codes, .grid = std::move(match->grid)});
    } else if (std::optional<Param> constant = RealConstant(graph, input)) {
      parts.push_back({.constant = std::move(constant)});
    } else {
      return DeclineRealInput(graph, input);
    }
  }
  LOWBIT_ASSIGN_OR_DECLINE(const ElementType type, UnifyTypes(graph, parts));

  const ValueId output = graph.output(node);
  const ElementType real = graph.element(output);
  const Part reference = parts[first - inputs.begin()];
  for (size_t port = 0; port < parts.size(); ++port) {
    Part& part = parts[port];
    if (!part.constant) continue;
    const Shape& shape = graph.shape(inputs[port]);
    const bool fits = reference.grid.scale.FitsIn(shape) && reference.grid.zero.FitsIn(shape);
    part.grid = reference.grid;
    part.constant = fits ? Encode(*part.constant, part.grid, type, real) : std::nullopt;
    if (!part.constant) return DeclineRealInput(graph, inputs[port]);
  }

  // Equal scalar grids need no shape.
  const std::optional<Movement> movement = graph.op(node).Move(graph.operands(node));
  const Append* append = movement && !movement->steps.empty()
                             ? std::get_if<Append>(&movement->steps.front())
                             : nullptr;
  if (movement ? movement->Fills() : graph.op(node).traits().fills) return NoMatch{};
  const Shape shape = append == nullptr             ? Shape::Unranked()
                      : movement->steps.size() == 1 ? graph.shape(output)
                                                    : ShapeAfter(*append, graph.shape(inputs[0]));
  Grid grid;
  for (Param Grid::*member : {&Grid::scale, &Grid::zero}) {
    LOWBIT_ASSIGN_OR_DECLINE(grid.*member,
                             Join(graph, node, parts, member, shape, append ? append->axis : 0));
  }
  if (append != nullptr) {
    LOWBIT_ASSIGN_OR_DECLINE(grid,
                             MoveGrid(grid, shape, absl::MakeSpan(movement->steps).subspan(1)));
  }
  if (grid != reference.grid && !IsWorthwhile(context, node)) return NoMatch{};
  const auto widest = std::find_if(parts.begin(), parts.end(), [&](const Part& part) {
    return !part.constant && graph.element(part.codes) == type;
  });
  if (auto why = CheckAccepted(context, node, {widest->codes, grid})) return *std::move(why);

  Patch patch(graph);
  Values codes;
  for (size_t port = 0; port < parts.size(); ++port) {
    codes.push_back(AddCodes(patch, parts[port], type, graph.shape(inputs[port])));
  }
  const ValueId joined = patch.AddInPlaceOf(node, graph.op(node), codes);
  return ReplaceByDequantize(std::move(patch), output, joined, grid);
}

}  // namespace

void AddConcatRewrites(Rewrites& rewrites) {
  rewrites.push_back({"move-concat",
                      Exactness::kExact,
                      Stage::kLower,
                      "Joins the codes, and their scales and zero points alike.",
                      {},
                      MoveConcat});
}

}  // namespace lowbit
