#include "lowbit/passes/quantization/grid.h"

#include <cmath>
#include <limits>

#include "lowbit/ir/ops/elementwise.h"
#include "lowbit/ir/ops/inference.h"
#include "lowbit/ir/ops/quantization.h"
#include "lowbit/ir/ops/reshaping.h"

namespace lowbit {
namespace {

std::optional<Param> SmallConstant(const Graph& graph, ValueId value) {
  const Tensor* tensor = graph.constant(value);
  if (tensor == nullptr || tensor->size() > kMaxParamSize) return std::nullopt;
  return Param::Of(graph, value);
}

}  // namespace

std::optional<Grid> GridOf(const Graph& graph, NodeId node) {
  const auto* quantize = graph.Match<Quantize>(node);
  const auto* dequantize = graph.Match<Dequantize>(node);
  if (quantize == nullptr && dequantize == nullptr) return std::nullopt;
  const bool blocked = (quantize != nullptr ? quantize->blocks : dequantize->blocks).size != 0;
  if (blocked) return std::nullopt;

  const Shape& shape = graph.shape(graph.input(node, 0));
  Grid grid;
  for (const int port : {1, 2}) {
    if (graph.input(node, port) == kNoValue) continue;
    std::optional<Param> param = Param::Of(graph, graph.input(node, port));
    if (!param || !param->IsFinite() || !param->FitsIn(shape)) return std::nullopt;
    (port == 1 ? grid.scale : grid.zero) = *std::move(param);
  }
  return grid;
}

std::optional<Dequantized> MatchDequantize(const Graph& graph, ValueId value) {
  if (graph.Match<Dequantize>(value) == nullptr) return std::nullopt;
  const NodeId node = graph.producer(value);
  const ValueId codes = graph.input(node, 0);
  std::optional<Grid> grid = GridOf(graph, node);
  if (!grid || graph.element(codes) == ElementType::kUnknown) return std::nullopt;
  return Dequantized{codes, *std::move(grid)};
}

std::optional<Param> FiniteParam(const Graph& graph, ValueId value) {
  std::optional<Param> param = Param::Of(graph, value);
  return param && param->IsFinite() ? param : std::nullopt;
}

std::optional<Param> RealConstant(const Graph& graph, ValueId value) {
  std::optional<Param> constant = SmallConstant(graph, value);
  if (!constant && (graph.Match<Convert>(value) || graph.Match<Dequantize>(value))) {
    const NodeId node = graph.producer(value);
    const ElementType type = graph.element(value);
    constant = SmallConstant(graph, graph.input(node, 0));
    if (!constant || !IsFloat(type)) return std::nullopt;
    const std::optional<Grid> grid = graph.Match<Convert>(node) ? Grid() : GridOf(graph, node);
    if (!grid) return std::nullopt;
    constant =
        ((*constant - grid->zero) * grid->scale).Map([&](double x) { return RoundTo(type, x); });
  }
  return constant && constant->IsFinite() ? constant : std::nullopt;
}

ElementType WorkingType(ElementType real) {
  return real == ElementType::kF64 ? real : ElementType::kF32;
}

std::optional<Declined> CheckRepresentable(const Grid& grid, ElementType real) {
  const bool wide = WorkingType(real) == ElementType::kF64;
  const double most = wide ? std::numeric_limits<double>::max() : std::numeric_limits<float>::max();
  const double least =
      wide ? std::numeric_limits<double>::min() : std::numeric_limits<float>::min();
  const bool has_live_channel = Magnitude(grid.scale) >= least * 0x1p64;
  // A subnormal scale has lost digits, unless it was stored so.
  const auto scale_fits = [&](double s) {
    return std::abs(s) <= most &&
           (has_live_channel || std::abs(s) >= least || RoundTo(WorkingType(real), s) == s);
  };
  if (grid.scale.All(scale_fits) && grid.zero.All([&](double z) { return std::abs(z) <= most; })) {
    return std::nullopt;
  }
  return Declined{
      .code = "grid-not-representable",
      .reason = absl::StrCat("the derived scale ", ToString(grid.scale), " or zero point ",
                             ToString(grid.zero), " does not fit ", ToString(WorkingType(real))),
      .hint = "calibrate again, so that no scale is extremely large or small"};
}

ValueId AddParam(Builder& builder, const Param& param, ElementType type, ValueId data) {
  const int rank = data == kNoValue ? 0 : builder.operand(data).type->rank();
  return builder.Constant(param.ToTensor(type, std::max(rank, param.rank())));
}

ValueId AtRank(Builder& builder, ValueId parameter, int rank) {
  const int missing = rank - builder.shape(parameter).rank();
  return missing > 0 ? builder.Add(Unsqueeze{AxisRange(0, missing)}, {parameter}) : parameter;
}

Values AddDequantizeOperands(Builder& builder, ValueId codes, const Grid& grid, ElementType real) {
  const ElementType working = WorkingType(real);
  // What is stored decides the form, so that reading the result back gives the same one.
  const ValueId scale = AddParam(builder, grid.scale.RoundedTo(working), working, codes);
  const Param zero = grid.zero.RoundedTo(working);
  if (zero.Is(0)) return {codes, scale};
  const ElementType storage = builder.element(codes);
  const bool narrow =
      IsInteger(storage) && zero.IsIntegral() && RangeOf(storage).Contains(zero.Hull());
  return {codes, scale, AddParam(builder, zero, narrow ? storage : working, codes)};
}

ValueId AddDequantize(Builder& builder, ValueId codes, const Grid& grid, ElementType real) {
  if (builder.element(codes) == real && grid == Grid()) return codes;
  return builder.Add(Dequantize{.type = real}, AddDequantizeOperands(builder, codes, grid, real));
}

Outcome ReplaceByDequantize(Patch patch, ValueId old, ValueId codes, const Grid& grid) {
  const ElementType real = patch.graph().element(old);
  if (std::optional<Declined> why = CheckRepresentable(grid, real)) return *std::move(why);
  patch.Replace(old, AddDequantize(patch, codes, grid, real));
  return patch;
}

ValueId AddCentered(Builder& builder, ValueId codes, const Param& zero, ElementType real) {
  return AddDequantize(builder, codes, {.zero = zero}, WorkingType(real));
}

Param SnapToCodes(const Param& zero, double tolerance) {
  return zero.Map([&](double z) {
    const double nearest = std::rint(z);
    return std::abs(z - nearest) <= tolerance ? nearest : z;
  });
}

Param SnapDerived(const Param& quotient) {
  return quotient.Map([](double x) {
    const double nearest = std::rint(x);
    const double tolerance = std::max(0x1p-16, std::abs(x) * 0x1p-22);
    return std::abs(x - nearest) <= tolerance ? nearest : x;
  });
}

std::optional<Param> DivideWhereNeeded(const Param& a, const Param& b) {
  bool defined = true;
  Param quotient = Param::Zip(a, b, [&](double x, double y) {
    defined &= x == 0 || y != 0;
    return x == 0 || y == 0 ? 0 : x / y;
  });
  if (!defined) return std::nullopt;
  return quotient;
}

double Magnitude(const Param& param) { return Magnitude(param.Hull()); }

}  // namespace lowbit
