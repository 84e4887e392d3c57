#include "lowbit/tests/support/random_graph.h"

#include <cmath>
#include <cstdlib>

#include "lowbit/ir/ops/elementwise.h"
#include "lowbit/ir/ops/inference.h"
#include "lowbit/ir/ops/quantization.h"
#include "lowbit/ir/ops/reshaping.h"
#include "lowbit/passes/analysis/ranges.h"
#include "lowbit/passes/quantization/grid.h"
#include "lowbit/passes/quantization/layer.h"
#include "lowbit/passes/quantization/param.h"
#include "lowbit/passes/targets/target.h"
#include "lowbit/tests/support/random_spelling.h"

namespace lowbit {
namespace {

using enum ElementType;

constexpr int64_t kMostElements = 300;

// Scales and zero points, one for each element of `extents`.
struct RandomGrid {
  Ints extents;
  std::vector<double> scales;
  std::vector<double> zeros;
};

ElementType AnyCodeType(Random& random) {
  if (random.Chance(0.8)) return random.OneOf({kU8, kI8});
  return random.OneOf({kU4, kI4, kU16, kI16, kU2, kI2});
}

// A grid that a calibration could give: positive scales and whole zero points among the codes.
RandomGrid PlainGrid(Random& random, const Ints& extents, const Interval& codes, double width) {
  const auto low = static_cast<int64_t>(codes.low);
  const auto high = static_cast<int64_t>(codes.high);
  const bool powers_of_two = random.Chance(0.3);
  const bool zeros_vary = random.Chance(0.3);
  int64_t zero = random.OneOf<int64_t>({0, 0, (low + high + 1) / 2, random.Integer(low, high)});
  RandomGrid grid = {extents};
  for (int64_t i = 0; i < ElementCount(extents); ++i) {
    const double scale = width * random.Real(0.5, 2) / (codes.high - codes.low);
    grid.scales.push_back(powers_of_two ? std::exp2(std::round(std::log2(scale))) : scale);
    if (zeros_vary) zero = random.Integer(low, high);
    grid.zeros.push_back(static_cast<double>(zero));
  }
  return grid;
}

// Now and then makes scales negative, mixed, zero or tiny, and zero points fractional or remote.
RandomGrid Spoiled(Random& random, RandomGrid grid, const Interval& codes) {
  const double factor = random.Chance(0.2) ? random.OneOf({-1.0, -1.0, -1.0, 0.0, 1e-3}) : 1;
  const double share = random.OneOf({0.5, 1.0});
  for (double& scale : grid.scales) scale *= random.Chance(share) ? factor : 1;
  const double span = codes.high - codes.low + 1;
  const double shift = random.Chance(0.2) ? random.OneOf({0.5, -0.25, span, -span}) : 0;
  for (double& zero : grid.zeros) zero += shift;
  return grid;
}

ValueId OnGrid(Draft& d, const RandomGrid& grid, ElementType type,
               const std::vector<double>& values) {
  return d.builder.Constant(Tensor::FromReals(type, grid.extents, values));
}

// The real value of one code.
ValueId Limit(Draft& d, const RandomGrid& grid, double code) {
  std::vector<double> limits = grid.scales;
  for (size_t i = 0; i < limits.size(); ++i) limits[i] *= code - grid.zeros[i];
  return OnGrid(d, grid, d.real, limits);
}

// Left out if it is 0, and stored as a code where it is one.
ValueId ZeroPoint(Draft& d, const RandomGrid& grid, ElementType codes) {
  if (grid.zeros == std::vector<double>(grid.zeros.size()) && d.random.Chance(0.5)) return kNoValue;
  const bool narrow = Tensor::FromReals(codes, grid.extents, grid.zeros).ToReals() == grid.zeros;
  return OnGrid(d, grid, narrow ? codes : kF32, grid.zeros);
}

ValueId Dequantized(Draft& d, ValueId codes, const RandomGrid& grid) {
  const ValueId scale = OnGrid(d, grid, d.real, grid.scales);
  const ValueId zero = ZeroPoint(d, grid, d.builder.element(codes));
  const bool overflows = d.real == kF16 && BitWidth(d.builder.element(codes)) > 8;
  if (overflows || d.random.Chance(0.7)) return d.Add(Dequantize{d.real}, {codes, scale, zero});
  if (d.random.Chance(0.25)) return d.Add(ScaleShift{}, {codes, scale, Limit(d, grid, 0)});
  ValueId x = d.builder.ConvertTo(codes, d.real);
  if (zero != kNoValue) {
    const ValueId wide = d.builder.ConvertTo(zero, d.real);
    x = d.random.Chance(0.9) ? d.Add(kSubtract, {x, wide}) : d.Add(kSubtract, {wide, x});
  }
  return d.random.Chance(0.8) ? d.Add(kMultiply, {x, scale}) : d.Add(kMultiply, {scale, x});
}

ValueId FakeQuantized(Draft& d, ValueId x, const Ints& extents, double width) {
  const int64_t levels = d.random.OneOf({256, 256, 256, 256, 255, 255, 16, 15, 65536, 7, 4, 2});
  const Interval codes = {0, static_cast<double>(levels - 1)};
  const RandomGrid in = PlainGrid(d.random, extents, codes, width);
  const RandomGrid out = Spoiled(d.random, in, codes);
  Values inputs = {x, Limit(d, in, 0), Limit(d, in, codes.high), Limit(d, out, 0),
                   Limit(d, out, codes.high)};
  if (d.random.Chance(0.04)) {
    std::swap(inputs[1], inputs[2]);
    std::swap(inputs[3], inputs[4]);
  } else if (d.random.Chance(0.03)) {
    inputs[2] = inputs[1];
  } else if (d.random.Chance(0.1)) {
    inputs[1] = inputs[3];
    inputs[2] = inputs[4];
  }
  return d.Add(FakeQuantize{levels}, inputs);
}

ValueId QuantizedAndBack(Draft& d, ValueId x, const Ints& extents, double width) {
  Quantize op = {.type = AnyCodeType(d.random)};
  if (d.random.Chance(0.1)) {
    op = {.type = d.random.OneOf({kI8, kF32}),
          .low = d.random.OneOf({-127, -7, -4, 0}),
          .high = d.random.OneOf({127, 7, 3}),
          .rounding = static_cast<Quantize::Rounding>(d.random.Integer(0, 6)),
          .zero_first = d.random.Chance(0.5)};
  }
  const RandomGrid grid = PlainGrid(d.random, extents, op.codes(), width);
  ValueId codes = d.Add(op, {x, OnGrid(d, grid, d.real, grid.scales), ZeroPoint(d, grid, op.type)});
  if (d.random.Chance(0.06)) {
    codes = d.Add(Clamp{}, {codes, d.builder.Scalar(op.type, op.codes().low / 2),
                            d.builder.Scalar(op.type, op.codes().high / 2)});
  }
  return Dequantized(d, codes, Spoiled(d.random, grid, op.codes()));
}

// Quantizers that most rewrites must leave alone.
ValueId Unusual(Draft& d, ValueId x, const Ints& extents) {
  if (d.random.Chance(0.1)) {
    return d.builder.ConvertTo(d.builder.ConvertTo(QuantizedAndBack(d, x, extents, 6), kF16),
                               d.real);
  }
  const ValueId scale = d.RealConstant(extents, 0.5, 4);
  const ElementType f8 = d.random.OneOf({kF8E4M3, kF8E5M2});
  if (d.random.Chance(0.3)) return d.Add(FakeConvert{f8}, {x, scale});
  if (d.random.Chance(0.3)) {
    return d.Add(Dequantize{d.real}, {d.Add(Quantize{f8}, {x, scale}), scale});
  }
  return d.Add(Dequantize{d.real}, d.builder.AddMulti(DynamicQuantize{}, {x}));
}

ValueId DequantizedAnyhow(Draft& d, ValueId codes, const Ints& extents, double width) {
  // In a draft that has failed, and will be dropped, the codes have no type.
  const Interval range = RangeOf(codes == kNoValue ? kU8 : d.builder.element(codes));
  return Dequantized(d, codes,
                     Spoiled(d.random, PlainGrid(d.random, extents, range, width), range));
}

ValueId BlockedWeights(Draft& d, const Ints& extents) {
  const Blocks blocks = {d.random.Integer(0, std::ssize(extents) - 1), 2};
  Ints coarse = extents;
  coarse[blocks.axis] = CeilDivide(coarse[blocks.axis], blocks.size);
  if (Ints groups = coarse; extents[blocks.axis] % blocks.size == 0 && d.random.Chance(0.5)) {
    groups.insert(groups.begin() + blocks.axis + 1, 1);
    const ValueId scale = d.RealConstant(groups, 0.05, 0.2);
    groups[blocks.axis + 1] = blocks.size;
    const ValueId real = d.Add(Dequantize{d.real}, {d.Codes(kI4, groups), scale});
    return d.Add(Reshape{extents, /*zero_copies=*/false}, {real});
  }
  return d.Add(Dequantize{d.real, blocks},
               {d.Codes(kI4, extents), d.RealConstant(coarse, 0.05, 0.2)});
}

ValueId WeightsOnAGrid(Draft& d, const Ints& extents) {
  std::vector<double> values(ElementCount(extents));
  const double scale = d.random.Chance(0.3) ? 1 : d.random.Real(0.004, 0.01);
  for (double& value : values) value = scale * static_cast<double>(d.random.Integer(-127, 127));
  if (!values.empty()) values[0] = 127 * scale;
  const ValueId weights = d.builder.Constant(Tensor::FromReals(d.real, extents, values));
  return scale == 1 ? d.Add(kMultiply, {weights, d.RealConstant({}, 0.004, 0.01)}) : weights;
}

Shape AnyShape(Random& random) {
  const int rank = random.OneOf({0, 1, 2, 2, 2, 3, 3, 3, 3, 4, 4, 4, 4, 4, 5, 6});
  const int64_t side = random.Chance(0.25) ? 2 : 0;  // Square shapes hide mistaken axes.
  Shape shape;
  for (int axis = 0; axis < rank; ++axis) {
    const int64_t extent =
        axis == 0 || rank > 4 ? random.Integer(1, 2) : random.OneOf({1, 2, 3, 4, 4});
    shape.push_back(side > 0 ? side : extent);
    if (random.Chance(axis == 0 ? 0.2 : 0.04)) shape[axis] = random.OneOf({Dim(), Dim::Named("N")});
    if (random.Chance(0.005)) shape[axis] = 0;
  }
  return shape;
}

bool IsModest(const Shape& shape) {
  int64_t count = 1;
  for (const Dim& dim : shape.dims()) count *= dim.known() ? dim.value() : 3;
  return shape.ranked() && shape.rank() <= 6 && count <= kMostElements;
}

// Applies some step that fits, or none.
ValueId Advance(Graph& graph, Random& random, ElementType real, ValueId x) {
  const absl::Span<const Step> steps =
      random.OneOf({MovementSteps(), ArithmeticSteps(), LayerSteps()});
  for (int attempt = 0; attempt < 6; ++attempt) {
    Graph trial = graph;
    Draft draft(trial, random, real);
    ValueId y = steps[random.Integer(0, std::ssize(steps) - 1)](draft, x);
    if (random.Chance(0.4)) y = draft.Quantized(y);
    if (!draft.builder.status().ok() || !IsModest(draft.builder.shape(y))) continue;
    if (random.Chance(0.08)) draft.Output(x);
    graph = std::move(trial);
    return y;
  }
  return x;
}

// As files do, but for constants, which read better in place.
void NameValues(Graph& graph) {
  for (const NodeId node : graph.Order()) {
    if (graph.inputs(node).empty()) continue;
    for (const ValueId value : graph.outputs(node))
      graph.SetName(value, absl::StrCat("v", Index(value)));
  }
  for (const NodeId result : graph.results()) {
    const ValueId value = graph.input(result, 0);
    if (!graph.inputs(graph.producer(value)).empty()) graph.SetName(value, graph.name(result));
  }
}

}  // namespace

std::string Draft::NewName(absl::string_view prefix) const {
  return absl::StrCat(prefix, builder.graph().node_capacity());
}

ValueId Draft::Input(ElementType type, Shape shape) {
  return builder.Input(NewName("x"), {type, std::move(shape)});
}

void Draft::Output(ValueId value) { builder.Output(NewName("y"), value); }

int64_t Draft::Extent(ValueId value, int64_t axis) const {
  const Shape shape = builder.shape(value);
  return axis >= 0 && axis < shape.rank() && shape[axis].known() ? shape[axis].value() : 1;
}

Ints Draft::AnyAxes(ValueId value) {
  if (Rank(value) > 2 && random.Chance(0.4)) return AxisRange(2, Rank(value));
  Ints axes = {AnyAxis(value)};
  if (const int64_t other = AnyAxis(value); other < axes[0]) axes.push_back(other - Rank(value));
  return axes;
}

Ints Draft::Integers(int64_t count, int64_t low, int64_t high) {
  Ints values(std::max<int64_t>(count, 0));
  for (int64_t& value : values) value = random.Integer(low, std::max(low, high));
  return values;
}

Ints Draft::ParameterExtents(const Shape& shape, int usual_axis) {
  if (shape.rank() == 0 || random.Chance(0.55)) return {};
  Ints extents(shape.rank(), 1);
  const auto vary = [&](int64_t axis) {
    if (shape[axis].value() > 0) extents[axis] = shape[axis].value();
  };
  const bool usual = usual_axis >= 0 && usual_axis < shape.rank() && random.Chance(0.6);
  vary(usual ? usual_axis : random.Integer(0, shape.rank() - 1));
  if (random.Chance(0.15)) vary(random.Integer(0, shape.rank() - 1));
  while (extents.size() > 1 && extents[0] == 1 && random.Chance(0.5))
    extents.erase(extents.begin());
  return extents;
}

Tensor Draft::Reals(IntSpan extents, double low, double high) {
  std::vector<double> values(ElementCount(extents));
  for (double& value : values) value = std::round(random.Real(low, high) * 1000) / 1000;
  return Tensor::FromReals(real, extents, values);
}

ValueId Draft::RealConstant(IntSpan extents, double low, double high) {
  return builder.Constant(Reals(extents, low, high));
}

ValueId Draft::Codes(ElementType type, IntSpan extents) {
  const Interval range = RangeOf(type);
  return builder.Constant(
      Tensor::FromIntegers(type, extents,
                           Integers(ElementCount(extents), static_cast<int64_t>(range.low),
                                    static_cast<int64_t>(range.high))));
}

ValueId Draft::Quantized(ValueId x, int usual_axis) {
  constexpr double kWidth = 6;
  const Ints extents = ParameterExtents(builder.shape(x), usual_axis);
  if (random.Chance(0.06)) return Unusual(*this, x, extents);
  if (random.Chance(0.08) && Rank(x) > 0) return SpellQuantizer(*this, x).real;
  return random.Chance(0.5) ? FakeQuantized(*this, x, extents, kWidth)
                            : QuantizedAndBack(*this, x, extents, kWidth);
}

ValueId Draft::QuantizedInput(const Shape& shape) {
  if (random.Chance(0.6)) return Quantized(Input(real, shape));
  const ValueId codes = Input(AnyCodeType(random), shape);
  return DequantizedAnyhow(*this, codes, ParameterExtents(shape, 1), 6);
}

ValueId Draft::Weights(const Ints& extents, int output_axis) {
  const int rank = static_cast<int>(extents.size());
  if (rank > 0 && random.Chance(0.07)) {
    const ValueId reversed =
        Weights(Ints(extents.rbegin(), extents.rend()), rank - 1 - output_axis);
    return Add(Transpose{}, {reversed});
  }
  if (rank > 1 && random.Chance(0.07)) {
    const ValueId flat = Weights({extents[0], ElementCount(IntSpan(extents).subspan(1))}, 0);
    return Add(Reshape{.zero_copies = false}, {flat, builder.List(extents)});
  }
  if (rank > 0 && random.Chance(0.05)) return BlockedWeights(*this, extents);
  if (random.Chance(0.06)) return WeightsOnAGrid(*this, extents);
  const Ints varying = ParameterExtents(Shape(extents), output_axis);
  if (random.Chance(0.5))
    return DequantizedAnyhow(*this, Codes(AnyCodeType(random), extents), varying, 2);
  const ValueId floats = RealConstant(extents, -1, 1);
  if (random.Chance(0.06)) return floats;
  return random.Chance(0.6) ? FakeQuantized(*this, floats, varying, 2)
                            : QuantizedAndBack(*this, floats, varying, 2);
}

int64_t FromEnvironment(const char* name, int64_t fallback) {
  const char* text = std::getenv(name);
  return text != nullptr ? std::stoll(text) : fallback;
}

Graph RandomGraph(uint64_t seed) {
  Random random(seed);
  Graph graph;
  Draft draft(graph, random, random.Chance(0.12) ? kF16 : kF32);
  ValueId x = draft.QuantizedInput(AnyShape(random));
  for (int64_t steps = random.Integer(1, 4); steps > 0; --steps) {
    x = Advance(graph, random, draft.real, x);
  }
  draft.Output(x);
  graph.RemoveUnusedNodes();
  if (random.Chance(0.9)) NameValues(graph);
  return graph;
}

}  // namespace lowbit
