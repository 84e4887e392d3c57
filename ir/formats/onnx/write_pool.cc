#include "lowbit/ir/formats/onnx/write_pool.h"

#include <cmath>

#include "absl/algorithm/container.h"
#include "lowbit/ir/formats/overhang.h"
#include "lowbit/ir/ops/elementwise.h"
#include "lowbit/ir/ops/expansion.h"
#include "lowbit/ir/ops/slicing.h"

namespace lowbit::onnx {
namespace {

using AutoPad = Window::AutoPad;

// Until then, shape inference counted a last window that starts in the end padding.
constexpr int kDropsLastWindowSince = 22;

int64_t SpanOf(const Pool& op, int axis) {
  return (op.kernel[axis] - 1) * op.window.dilation(axis) + 1;
}

// ONNX Runtime's automatic pads ignore dilation, and turn negative where windows leave gaps.
bool MisleadsRuntime(const Pool& op) {
  for (int axis = 0; axis < std::ssize(op.kernel); ++axis) {
    const int64_t span = SpanOf(op, axis);
    if (span != op.kernel[axis] || span < op.window.stride(axis)) return true;
  }
  return false;
}

// ONNX Runtime takes no pad as long as the kernel, however far dilation spreads that.
bool HasLongPads(const WindowAxes& axes) {
  return absl::c_any_of(axes, [](const WindowAxis& axis) {
    return std::max(axis.pad_begin, axis.pad_end) >= axis.kernel;
  });
}

// The operand of a Pad that does what the automatic padding of `op` does, at any extents.
ValueId ComputedPads(NodeWriter& w, const Pool& op) {
  Values smaller = {w.List({0, 0})};
  Values larger = smaller;
  for (int axis = 0; axis < std::ssize(op.kernel); ++axis) {
    const ValueId last = w.Add(kSubtract, {w.Extent(w.input(0), axis + 2), w.List({1})});
    const ValueId rest =
        w.Add(Binary{Binary::Kind::kModulo}, {last, w.Integer(op.window.stride(axis))});
    const ValueId missing = w.Add(kSubtract, {w.Integer(SpanOf(op, axis) - 1), rest});
    const ValueId none = w.Integer(0);
    const ValueId total =
        w.Add(Where{}, {w.Add(Binary{Binary::Kind::kLess}, {missing, none}), none, missing});
    smaller.push_back(w.Add(kDivide, {total, w.Integer(2)}));
    larger.push_back(w.Add(kSubtract, {total, smaller.back()}));
  }
  if (op.window.auto_pad == AutoPad::kSameLower) std::swap(smaller, larger);
  smaller.insert(smaller.end(), larger.begin(), larger.end());
  return w.Add(Concat{}, smaller);
}

// Pads first, and then pools with no padding.
Values WriteAfterPad(NodeWriter& w, Pool op, ValueId pads) {
  const ValueId x = w.input(0);
  const ElementType type = w.element(x);
  op.window = {.strides = op.window.strides, .dilations = op.window.dilations};
  const auto pooled = [&](ValueId data, double fill) {
    const ValueId padded = w.Add(Pad{}, {data, pads, w.Scalar(type, fill)});
    // Or else ONNX Runtime merges the two again.
    w.attributes().Put({"auto_pad", std::string("VALID")});
    const Values results = w.Mapped(op, {padded});
    return results.empty() ? kNoValue : results[0];
  };
  if (op.kind == Pool::Kind::kMax) return {pooled(x, -INFINITY)};
  const ValueId mean = pooled(x, 0);
  if (op.count_padding) return {mean};
  // Divides by the share of each window that is data. Where there is none, the mean is 0 already.
  const ValueId ones = w.Add(Broadcast{}, {w.Scalar(type, 1), w.Add(ShapeOf{}, {x})});
  const ValueId least = w.Scalar(type, 0.5 / static_cast<double>(ElementCount(op.kernel)));
  return {w.Add(kDivide, {mean, w.Add(kMaximum, {pooled(ones, 0), least})})};
}

// The same pool without ceil_mode, if there is one.
std::optional<Pool> Floored(const Pool& op, const Shape& x) {
  Pool floored = op;
  if (!PadOverhang(floored, x)) return std::nullopt;
  for (size_t i = 0; op.count_padding && i < op.kernel.size(); ++i) {
    const int64_t pad = op.window.pads_end.empty() ? 0 : op.window.pads_end[i];
    if (floored.window.pads_end[i] > pad) return std::nullopt;
  }
  return floored;
}

}  // namespace

Values WritePool(NodeWriter& w) {
  Pool op = w.op<Pool>();
  const TensorType& x = w.TypeOf(w.input(0));
  const bool can_pad = !op.with_indices && (IsFloat(x.element) || IsInteger(x.element)) &&
                       (op.kind == Pool::Kind::kMax || IsFloat(x.element));
  std::optional<WindowAxes> axes = op.Geometry(x.shape);
  if (op.window.auto_pad != AutoPad::kExplicit) {
    op.ceil_mode = false;
    if (!MisleadsRuntime(op)) return w.Mapped(op, w.inputs());
    if (!axes) return can_pad ? WriteAfterPad(w, op, ComputedPads(w, op)) : w.Mapped(w.inputs());
    op.window = {.strides = op.window.strides, .dilations = op.window.dilations};
    for (const WindowAxis& axis : *axes) {
      op.window.pads_begin.push_back(axis.pad_begin);
      op.window.pads_end.push_back(axis.pad_end);
    }
  }
  if (!axes) return w.Mapped(w.inputs());
  const bool is_miscounted =
      op.ceil_mode && w.opset() < kDropsLastWindowSince && absl::c_any_of(*axes, DropsLastWindow);
  if (is_miscounted || (op.ceil_mode && HasLongPads(*axes))) {
    if (const std::optional<Pool> floored = Floored(op, x.shape)) {
      op = *floored;
      axes = op.Geometry(x.shape).value_or(*axes);
    } else if (is_miscounted) {
      w.attributes().Require(kDropsLastWindowSince);
    }
  }
  if (op.ceil_mode || !can_pad || !HasLongPads(*axes)) return w.Mapped(op, w.inputs());
  Ints pads(2 * (axes->size() + 2));
  for (size_t i = 0; i < axes->size(); ++i) {
    pads[i + 2] = (*axes)[i].pad_begin;
    pads[axes->size() + i + 4] = (*axes)[i].pad_end;
  }
  return WriteAfterPad(w, op, w.List(pads));
}

}  // namespace lowbit::onnx
