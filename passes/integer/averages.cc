// An average is a sum of integers, whose count goes into the factor.
#include <cmath>

#include "lowbit/ir/ops/contraction.h"
#include "lowbit/ir/ops/elementwise.h"
#include "lowbit/ir/ops/expansion.h"
#include "lowbit/ir/ops/inference.h"
#include "lowbit/ir/ops/reduction.h"
#include "lowbit/ir/ops/slicing.h"
#include "lowbit/ir/ops/window.h"
#include "lowbit/passes/integer/fixed_point.h"
#include "lowbit/passes/integer/linearize.h"
#include "lowbit/passes/quantization/grid.h"
#include "lowbit/passes/quantization/param.h"
#include "lowbit/passes/quantization/refusals.h"
#include "lowbit/passes/rules/rule.h"
#include "lowbit/passes/targets/target.h"

namespace lowbit {
namespace {

// A window takes a Slice and an Add for each tap along each axis.
constexpr int64_t kMostTaps = 256;

// `data` as one term, with room to sum `count` of its elements along `axes`, and that sum's range.
OrDeclined<LinearForm> AddSummands(const Target& target, Patch& patch, const LinearForm& data,
                                   double count, IntSpan axes, int rank) {
  const int bits = 30 - static_cast<int>(std::ceil(std::log2(count)));
  LOWBIT_ASSIGN_OR_DECLINE(LinearForm form, AddCollapsed(patch, data, std::max(bits, 0), target));
  Term& term = form.terms[0];
  if (auto why = CheckUniform(term.factor, "scale", axes, rank)) return *std::move(why);
  term.range = term.range * Interval{0, count};
  return form;
}

// How many taps of each window count, as a parameter along the axis that has `after` after it.
Param Counts(const WindowAxis& axis, bool count_padding, int after) {
  const int64_t first = count_padding ? -axis.pad_begin : 0;
  const int64_t end = axis.input.value() + (count_padding ? axis.pad_end : 0);
  Param::Reals counts(axis.output.value());
  for (int64_t position = 0; position < axis.output.value(); ++position) {
    for (int64_t tap = 0; tap < axis.kernel; ++tap) {
      const int64_t read = position * axis.stride + tap * axis.dilation - axis.pad_begin;
      counts[position] += first <= read && read < end ? 1 : 0;
    }
  }
  Ints extents(after + 1, 1);
  extents[0] = axis.output.value();
  return {std::move(extents), std::move(counts)};
}

bool CoversAll(const WindowAxis& axis) {
  return axis.output.value() == 1 && axis.dilation == 1 &&
         axis.kernel - axis.pad_begin >= axis.input.value() && axis.pad_begin >= 0;
}

ValueId AddWindowSums(Patch& patch, ValueId x, const WindowAxis& axis, int along) {
  if (CoversAll(axis)) return patch.Add(Reduce{.axes = Ints{along}, .keep_dims = true}, {x});
  const int64_t starts = (axis.output.value() - 1) * axis.stride + 1;
  const int64_t overhang = starts - 1 + axis.span() - axis.pad_begin - axis.input.value();
  if (axis.pad_begin > 0 || overhang > 0) {
    const int rank = patch.type(x).rank();
    Ints pads(size_t{2} * rank, 0);
    pads[along] = axis.pad_begin;
    pads[rank + along] = std::max<int64_t>(overhang, 0);
    x = patch.Add(Pad{}, {x, patch.List(pads)});
  }
  ValueId sum = kNoValue;
  for (int64_t tap = 0; tap < axis.kernel; ++tap) {
    const int64_t begin = tap * axis.dilation;
    const ValueId taps = patch.Add(Slice{}, {x, patch.List({begin}), patch.List({begin + starts}),
                                             patch.List({along}), patch.List({axis.stride})});
    sum = sum == kNoValue ? taps : patch.Add(kAdd, {sum, taps});
  }
  return sum;
}

// FINN has no unit for slices, but sums windows as a depthwise convolution with ones.
ValueId AddWindowConvolution(Patch& patch, NodeId node, ValueId x, const WindowAxes& axes) {
  Convolution op = {.groups = patch.shape(x)[1].value(), .type = ElementType::kI32};
  Ints extents = {op.groups, 1};
  for (const WindowAxis& axis : axes) {
    const int64_t reach = (axis.output.value() - 1) * axis.stride + axis.span();
    op.window.strides.push_back(axis.stride);
    op.window.dilations.push_back(axis.dilation);
    op.window.pads_begin.push_back(axis.pad_begin);
    op.window.pads_end.push_back(std::max<int64_t>(reach - axis.pad_begin - axis.input.value(), 0));
    extents.push_back(axis.kernel);
  }
  const Tensor ones =
      Tensor::FromIntegers(ElementType::kI8, extents, Ints(ElementCount(extents), 1));
  const ValueId sums = patch.Add(op, {x, patch.Constant(ones)});
  patch.NameProducer(sums, absl::StrCat(patch.graph().Label(node), "/window_sum"));
  return sums;
}

}  // namespace

OrDeclined<LinearForm> LinearizePool(const Target& target, Patch& patch, NodeId node,
                                     const LinearForm& data) {
  const Graph& graph = patch.graph();
  const Pool& pool = *graph.Match<Pool>(node);
  const Shape& shape = graph.shape(graph.input(node, 0));
  const std::optional<WindowAxes> axes = pool.Geometry(shape);
  if (!axes) return DeclineDynamicShape("the padding of an average");
  const int spatial = static_cast<int>(axes->size());
  Param counts = 1;
  for (int i = 0; i < spatial; ++i) {
    const WindowAxis& axis = (*axes)[i];
    if (!axis.input.known() || !axis.output.known()) {
      return DeclineDynamicShape("the extent of an averaged axis");
    }
    if (axis.output.value() == 0 || axis.output.value() > kMaxParamSize ||
        axis.kernel > (CoversAll(axis) ? kMaxParamSize : kMostTaps)) {
      return DeclineFloatOp(graph, node);
    }
    const Param along = Counts(axis, pool.count_padding, spatial - 1 - i);
    const int64_t size = BroadcastSize(counts, along);
    if (size > kMaxParamSize) return DeclineLargeParam(size);
    counts = counts * along;
  }
  if (counts.Hull().low == 0) return DeclineFloatOp(graph, node);
  LOWBIT_ASSIGN_OR_DECLINE(LinearForm form, AddSummands(target, patch, data, Magnitude(counts),
                                                        AxisRange(2, shape.rank()), shape.rank()));
  Term& term = form.terms[0];
  const bool convolves = target.dialect == Dialect::kFinn && shape[1].known();
  if (convolves) term.integers = AddWindowConvolution(patch, node, term.integers, *axes);
  for (int i = 0; i < spatial && !convolves; ++i) {
    term.integers = AddWindowSums(patch, term.integers, (*axes)[i], i + 2);
  }
  term.factor = term.factor / counts;
  return form;
}

OrDeclined<LinearForm> LinearizeReduction(const Target& target, Patch& patch, NodeId node,
                                          const LinearForm& data) {
  const Graph& graph = patch.graph();
  const Reduce& reduce = *graph.Match<Reduce>(node);
  const Shape& shape = graph.shape(graph.input(node, 0));
  const std::optional<Ints> axes = reduce.Axes(graph.operands(node));
  if (!axes) return DeclineDynamicShape("the list of reduced axes");
  double count = 1;
  for (const int64_t axis : *axes) {
    if (!shape[axis].known()) return DeclineDynamicShape("the extent of an averaged axis");
    count *= static_cast<double>(shape[axis].value());
  }
  if (count == 0 || count > 0x1p30) return DeclineFloatOp(graph, node);
  LOWBIT_ASSIGN_OR_DECLINE(LinearForm form,
                           AddSummands(target, patch, data, count, *axes, shape.rank()));
  Term& term = form.terms[0];
  term.integers = patch.AddInPlaceOf(node, Reduce{.axes = axes, .keep_dims = reduce.keep_dims},
                                     {term.integers});
  if (!reduce.keep_dims) term.factor = term.factor.WithoutAxes(*axes, shape.rank());
  form.error *= count;
  return reduce.kind == Reduce::Kind::kMean ? form.Times(1 / count) : form;
}

}  // namespace lowbit
