// Ops that take more to write than their mapping.

#include "absl/algorithm/container.h"
#include "lowbit/ir/formats/onnx/node_writer.h"
#include "lowbit/ir/formats/onnx/write_pool.h"
#include "lowbit/ir/ops/boundary.h"
#include "lowbit/ir/ops/control_flow.h"
#include "lowbit/ir/ops/elementwise.h"
#include "lowbit/ir/ops/expansion.h"
#include "lowbit/ir/ops/indexing.h"
#include "lowbit/ir/ops/inference.h"
#include "lowbit/ir/ops/minifloat.h"
#include "lowbit/ir/ops/normalization.h"
#include "lowbit/ir/ops/recurrent.h"
#include "lowbit/ir/ops/reduction.h"
#include "lowbit/ir/ops/reshaping.h"
#include "lowbit/ir/ops/resize.h"
#include "lowbit/ir/ops/scanning.h"
#include "lowbit/ir/ops/slicing.h"
#include "lowbit/ir/packing.h"

namespace lowbit::onnx {
namespace {

using enum ElementType;

// Operand 1 as a list if it is there, else the attribute that it stands for.
ValueId ListOperand(NodeWriter& w, const std::optional<Ints>& attribute) {
  if (w.input(1) != kNoValue) return w.WithRank(w.input(1), 1);
  return attribute ? w.List(*attribute) : kNoValue;
}

bool IsEmptyList(NodeWriter& w, ValueId list) { return w.TypeOf(list).shape.elements() == 0; }

Values WriteUnary(NodeWriter& w) {
  const ValueId x = w.input(0);
  const ElementType type = w.element(x);
  if (w.op<Unary>().kind != Unary::Kind::kRelu || !IsInteger(type)) return w.Mapped(w.inputs());
  if (!IsSigned(type)) return {x};
  if (w.opset() >= 14 && type != kI64) return w.Mapped(w.inputs());
  return {w.Add(kMaximum, {x, w.Scalar(type, 0)})};
}

// An IR gives the constants of a sequence its rank. ONNX Runtime finds normalizations and biases
// only where they are scalars and lists.
ValueId WithoutLeadingOnes(NodeWriter& w, int port) {
  const Tensor* tensor = w.program().from_onnx ? nullptr : w.constant(w.input(port));
  const bool is_row =
      tensor != nullptr && tensor->rank() == 3 && tensor->extents()[2] == tensor->size();
  if (!is_row || w.constant(w.input(1 - port)) != nullptr ||
      w.TypeOf(w.input(1 - port)).rank() < 3) {
    return w.input(port);
  }
  return w.WithRank(w.input(port), tensor->size() == 1 ? 0 : 1);
}

Values WriteBinary(NodeWriter& w) {
  const Binary::Kind kind = w.op<Binary>().kind;
  const ValueId a = WithoutLeadingOnes(w, 0);
  const ValueId b = WithoutLeadingOnes(w, 1);
  const ElementType type = w.element(a);
  if (kind == Binary::Kind::kPower && w.element(b) != kUnknown) {
    if (w.opset() < 12 && IsFloat(type)) return w.Mapped({a, w.ConvertTo(b, type)});
    if (w.element(b) != type) w.attributes().Require(12);
    const bool is_rare = IsInteger(w.element(b)) && w.element(b) != kI32;
    return w.Mapped({a, is_rare ? w.ConvertTo(b, kI64) : b});
  }
  // ONNX Runtime finds a LayerNorm by its Pow. A square of a named value keeps its spelling.
  if (kind == Binary::Kind::kMultiply && a == b && type == kF32 &&
      w.program().wire(a).name.empty()) {
    return {w.Add(Binary{Binary::Kind::kPower}, {a, w.Scalar(type, 2)})};
  }
  // ONNX's PRelu broadcasts only the slope.
  const Shape& shape = w.TypeOf(a).shape;
  if (kind == Binary::Kind::kPRelu && type != kUnknown &&
      (IsInteger(type) || type == kF64 || (shape.is_static() && shape != w.result().shape))) {
    const ValueId negative = w.Add(Binary{Binary::Kind::kLess}, {a, w.Scalar(type, 0)});
    return {w.Add(Where{}, {negative, w.Add(kMultiply, {a, b}), a})};
  }
  // For floats, its Mod only takes the sign of a.
  if (kind == Binary::Kind::kModulo && IsFloat(type)) {
    const Binary remainder{Binary::Kind::kRemainder};
    const ValueId r = w.Add(remainder, {a, b});
    const ValueId signs = w.Add(kMultiply, {w.Add(Unary{Unary::Kind::kSign}, {r}), b});
    const ValueId opposed = w.Add(Binary{Binary::Kind::kLess}, {signs, w.Scalar(type, 0)});
    return {w.Add(Where{}, {opposed, w.Add(kAdd, {r, b}), r})};
  }
  return w.Mapped({a, b});
}

// The codes of a packed constant pick its values from a table.
ValueId LookedUp(NodeWriter& w, const Tensor& packed) {
  const ElementType code = BitWidth(packed.element()) == 4 ? kU4 : kU8;
  const ValueId codes = w.Constant(Reinterpreted(packed, code, packed.extents()));
  return w.Add(Gather{}, {w.Constant(LevelsOf(packed.element())), w.Cast(codes, kI32)});
}

Values WriteConvert(NodeWriter& w) {
  const ElementType to = w.op<Convert>().type;
  if (const Tensor* packed = w.constant(w.input(0));
      packed != nullptr && w.MustLookUp(packed->element()) && to != packed->element()) {
    // No integer type has six bits, but f8e4m3 holds all such floats.
    const ValueId values =
        BitWidth(packed->element()) == 6
            ? w.Cast(w.Constant(Tensor::FromReals(kF8E4M3, packed->extents(), packed->ToReals())),
                     kF32)
            : LookedUp(w, *packed);
    return {to == kF32 ? values : w.Add(w.op(), {values})};
  }
  if (to == kNF4) return w.Refuse("ONNX cannot round to nf4");
  // Its users then read the same values in f32.
  if (w.MustLookUp(to) && BitWidth(to) < 8)
    return {RoundToMinifloat(w, w.ConvertTo(w.input(0), kF32), to)};
  // A Cast to fewer than 8 bits rounds floats.
  const bool rounds = IsInteger(to) && BitWidth(to) < 8 && IsFloat(w.element(w.input(0)));
  return w.Mapped({rounds ? w.ConvertTo(w.input(0), kI8) : w.input(0)});
}

Values WriteWithScalars(NodeWriter& w) {
  Values inputs = w.inputs();
  const bool is_range = w.op().As<Range>() != nullptr;
  for (size_t port = is_range ? 0 : 1; port < inputs.size(); ++port) {
    if (w.TypeOf(inputs[port]).rank() > 0) inputs[port] = w.WithRank(inputs[port], 0);
  }
  return w.Mapped(std::move(inputs));
}

Values WriteReshape(NodeWriter& w) {
  Reshape op = w.op<Reshape>();
  // ONNX cannot fill in -1 beside an extent of 0.
  if (const std::optional<Ints> known = w.result().shape.extents();
      known && ElementCount(*known) == 0 && absl::c_linear_search(op.shape, -1) &&
      absl::c_linear_search(op.shape, 0)) {
    op = {*known, /*zero_copies=*/false};
  }
  const ValueId shape = ListOperand(w, op.shape);
  const std::optional<Ints> extents = w.Integers(shape);
  if (extents && !absl::c_linear_search(*extents, 0)) op.zero_copies = true;
  Values results = w.Mapped(op, {w.input(0), shape});
  if (w.status().ok()) w.program().wire(results[0]).reshaped_from = w.input(0);
  return results;
}

Values WriteWithAxes(NodeWriter& w, const std::optional<Ints>& attribute) {
  const ValueId axes = ListOperand(w, attribute);
  return IsEmptyList(w, axes) ? Values{w.input(0)} : w.Mapped({w.input(0), axes});
}

Values WriteSqueeze(NodeWriter& w) { return WriteWithAxes(w, w.op<Squeeze>().axes); }
Values WriteUnsqueeze(NodeWriter& w) { return WriteWithAxes(w, w.op<Unsqueeze>().axes); }

Values WriteTranspose(NodeWriter& w) {
  Transpose op = w.op<Transpose>();
  for (int64_t& axis : op.order) axis += axis < 0 ? std::ssize(op.order) : 0;
  return w.Mapped(op, w.inputs());
}

Values WriteDepthToSpace(NodeWriter& w) {
  const auto& op = w.op<DepthToSpace>();
  const Shape& shape = w.TypeOf(w.input(0)).shape;
  const bool fits = (!shape.ranked() || shape.rank() == 4) && !(op.inverse && op.depth_first);
  return fits ? w.Mapped(w.inputs()) : w.Decomposed();
}

// Runtimes fuse a global pool with the quantizers around it, but find a normalization only by its
// ReduceMean, and refuse to pool an empty axis. So the spelling of an ONNX source stays.
bool IsGlobalPool(NodeWriter& w, const Reduce& op) {
  const TensorType& x = w.TypeOf(w.input(0));
  const bool is_mean = op.kind == Reduce::Kind::kMean;
  if (!op.keep_dims || x.rank() < 3 || (!is_mean && op.kind != Reduce::Kind::kMax) ||
      (x.element != kF32 && x.element != kF16 && x.element != kUnknown) ||
      op.Axes(w.operands(w.inputs())) != AxisRange(2, x.rank())) {
    return false;
  }
  const auto is_filled = [](const Dim& dim) { return dim.known() && dim.value() > 0; };
  const bool is_image =
      x.rank() > 3 && std::all_of(x.shape.dims().begin() + 1, x.shape.dims().end(), is_filled);
  return op.global_pool || (is_mean && is_image && !w.program().from_onnx);
}

Values WriteReduce(NodeWriter& w) {
  const auto& op = w.op<Reduce>();
  const ValueId x = w.input(0);
  if (IsGlobalPool(w, op)) {
    return w.Emit(op.kind == Reduce::Kind::kMean ? "GlobalAveragePool" : "GlobalMaxPool", {x});
  }
  const ValueId axes = ListOperand(w, op.axes);
  if (IsEmptyList(w, axes)) {
    return {op.kind == Reduce::Kind::kL2 ? w.Add(Unary{Unary::Kind::kAbs}, {x}) : x};
  }
  bool may_be_empty = axes != kNoValue && !w.TypeOf(axes).shape.is_static();
  w.attributes().Flag("noop_with_empty_axes", may_be_empty);
  return w.Mapped({x, axes});
}

// Before operator set 13 it normalizes over `axis` and all later axes.
Values WriteSoftmax(NodeWriter& w) {
  if (w.opset() >= 13) return w.Mapped(w.inputs());
  Softmax op = w.op<Softmax>();
  const int rank = w.TypeOf(w.input(0)).rank();
  if (op.axis == -1 && rank == 0) {
    w.attributes().Require(kNegativeAxesSince);
    w.attributes().Put({"axis", op.axis});
    return w.Mapped(w.inputs());
  }
  if (op.axis < 0) op.axis += rank;
  if (op.axis == rank - 1) return w.Mapped(op, w.inputs());
  w.attributes().Require(13);
  return w.Emit(FindMapping(w.op())->type, w.inputs());
}

Values WriteRecurrent(NodeWriter& w) {
  constexpr int kLengthsPort = 4;
  Values inputs = w.inputs();
  if (IsInteger(w.element(w.input(kLengthsPort)))) {
    inputs[kLengthsPort] = w.ConvertTo(inputs[kLengthsPort], kI32);
  }
  return w.Mapped(std::move(inputs));
}

// In a backward slice, ONNX Runtime takes the largest i32 or i64 for "up to the first element".
ValueId WithoutSentinels(NodeWriter& w, ValueId ends, ValueId steps) {
  std::optional<Ints> list = w.Integers(ends);
  const std::optional<Ints> strides = w.Integers(steps);
  if (!list || !strides || list->size() != strides->size()) return ends;
  const Ints before = *list;
  for (size_t i = 0; i < list->size(); ++i) {
    int64_t& end = (*list)[i];
    if ((*strides)[i] < 0 && (end == INT32_MAX || end == INT64_MAX)) --end;
  }
  return *list == before ? ends : w.List(*list);
}

Values WriteSlice(NodeWriter& w) {
  constexpr int kStepsPort = 4;
  Values inputs = w.inputs();
  if (!w.program().from_onnx) inputs[2] = WithoutSentinels(w, inputs[2], w.input(kStepsPort));
  if (inputs.size() > kStepsPort && w.opset() < 10) {
    const std::optional<Ints> steps = w.Integers(inputs[kStepsPort]);
    if (steps && absl::c_count(*steps, 1) == std::ssize(*steps)) {
      inputs.pop_back();
    } else {
      w.attributes().Require(10);
    }
  }
  return w.Mapped(std::move(inputs));
}

// Null unless all are known.
ValueId ResultLengths(NodeWriter& w, int64_t axis, int64_t count) {
  Ints lengths;
  for (int i = 0; i < count; ++i) {
    const Shape& shape = w.result(i).shape;
    // A declared result need not have the axis if the rank of the operand is unknown.
    const absl::StatusOr<int> index = NormalizeAxis(axis, shape.rank());
    if (!index.ok() || !shape[*index].known()) return kNoValue;
    lengths.push_back(shape[*index].value());
  }
  return w.List(lengths);
}

Values WriteSplit(NodeWriter& w) {
  const auto& op = w.op<Split>();
  const ValueId lengths = ResultLengths(w, op.axis, op.count);
  const Ints list = w.Integers(lengths).value_or(Ints{0});
  if (list.front() != list.back()) return w.Mapped({w.input(0), lengths});
  if (w.opset() >= 18) w.attributes().Put({"num_outputs", op.count});
  return w.Mapped(w.inputs());
}

// ONNX has no length of -1.
Values WriteVariadicSplit(NodeWriter& w) {
  const auto& op = w.op<VariadicSplit>();
  const ValueId x = w.input(0);
  const std::optional<Ints> given = w.Integers(w.input(1));
  if (given ? !absl::c_linear_search(*given, -1) : w.program().from_onnx)
    return w.Mapped(w.inputs());
  if (const ValueId known = ResultLengths(w, op.axis, op.count); known != kNoValue) {
    return w.Mapped({x, known});
  }
  const ValueId lengths = w.ConvertTo(w.input(1), kI64);
  const ValueId sum = w.Add(kAdd, {w.Add(Reduce{}, {lengths}), w.Integer(1)});
  const ValueId rest = w.Add(kSubtract, {w.Extent(x, op.axis), sum});
  const ValueId is_rest = w.Add(Binary{Binary::Kind::kEqual}, {lengths, w.Integer(-1)});
  return w.Mapped({x, w.Add(Where{}, {is_rest, rest, lengths})});
}

// For an op that only picks positions. Absent unless they are known.
std::optional<Values> WriteAsGathers(NodeWriter& w) {
  const std::optional<Movement> movement = w.op().Move(w.operands(w.inputs()));
  if (!movement) return std::nullopt;
  ValueId value = w.input(0);
  for (const MovementStep& step : movement->steps) {
    const Pick* pick = std::get_if<Pick>(&step);
    if (pick == nullptr || !pick->runs) return std::nullopt;
    Ints positions;
    for (const Pick::Run& run : *pick->runs) {
      for (int64_t i = 0; i < run.count; ++i) positions.push_back(run.start + i * run.step);
    }
    value = w.Add(Gather{pick->axis}, {value, w.List(positions)});
  }
  return Values{value};
}

Values WritePad(NodeWriter& w) {
  if (w.op<Pad>().mode != Pad::Mode::kSymmetric) {
    const ValueId fill = w.TypeOf(w.input(2)).rank() > 0 ? w.WithRank(w.input(2), 0) : w.input(2);
    return w.Mapped({w.input(0), w.input(1), fill});
  }
  std::optional<Values> results = WriteAsGathers(w);
  return results ? *std::move(results) : w.Refuse("symmetric padding needs known pads and extents");
}

// Gathers at position 0 where an index is out of range, and then puts 0 there.
Values WriteGatherWithZeros(NodeWriter& w, Gather op) {
  const ValueId x = w.input(0);
  const ValueId extent = w.Extent(x, op.axis);
  op.zero_outside = false;
  const std::optional<Ints> known = w.Integers(w.input(1));
  const std::optional<Ints> limit = w.Integers(extent);
  const auto inside = [&](int64_t i) { return i >= -limit->front() && i < limit->front(); };
  if (known && limit && absl::c_all_of(*known, inside)) return {w.Add(op, w.inputs())};

  const int rank = w.TypeOf(x).rank();
  if (!w.result().shape.ranked()) return w.Refuse("the rank of its operands is unknown");
  const ValueId indices = w.ConvertTo(w.input(1), kI64);
  const Binary less{Binary::Kind::kLess};
  const ValueId below = w.Add(kSubtract, {w.Integer(-1), extent});
  const ValueId valid = w.Add(Binary{Binary::Kind::kAnd},
                              {w.Add(less, {indices, extent}), w.Add(less, {below, indices})});
  const ValueId picked = w.Add(op, {x, w.Add(Where{}, {valid, indices, w.Integer(0)})});
  const int64_t axis = FromFront(op.axis, rank);
  Ints new_axes = AxisRange(op.batch_dims, axis);
  for (const int64_t a : AxisRange(w.result().rank() - (rank - axis - 1), w.result().rank())) {
    new_axes.push_back(a);
  }
  const ValueId mask = w.Add(Unsqueeze{new_axes}, {valid});
  return {w.Add(Where{}, {mask, picked, w.Scalar(w.element(x), 0)})};
}

// GatherND has batch axes, but picks along the axis that follows them.
Values WriteBatchedGather(NodeWriter& w, const Gather& op) {
  if (!w.result().shape.ranked()) return w.Refuse("the rank of its operands is unknown");
  const int rank = w.TypeOf(w.input(0)).rank();
  const int index_rank = w.TypeOf(w.input(1)).rank();
  const int64_t batch = op.batch_dims;
  const int64_t axis = FromFront(op.axis, rank);
  const auto rotated = [&](ValueId value, int64_t middle, int64_t end) {
    if (middle == batch || middle == end) return value;
    Ints order = AxisRange(0, w.TypeOf(value).rank());
    std::rotate(order.begin() + batch, order.begin() + middle, order.begin() + end);
    return w.Add(Transpose{order}, {value});
  };
  const ValueId picked = w.Add(GatherNd{batch}, {rotated(w.input(0), axis, axis + 1),
                                                 w.Add(Unsqueeze{{index_rank}}, {w.input(1)})});
  if (!w.status().ok()) return {};
  return {rotated(picked, index_rank, index_rank + axis - batch)};
}

Values WriteGather(NodeWriter& w) {
  Gather op = w.op<Gather>();
  if (op.batch_dims < 0) op.batch_dims += w.TypeOf(w.input(1)).rank();
  if (op.zero_outside) return WriteGatherWithZeros(w, op);
  return op.batch_dims == 0 ? w.Mapped(w.inputs()) : WriteBatchedGather(w, op);
}

// Before operator set 18, scales and sizes list every axis.
void ListEveryAxis(Resize& op, const Shape& x) {
  if (op.axes.empty() || !x.ranked() || (op.scales.empty() && op.sizes.empty())) return;
  std::vector<double> scales(x.rank(), 1);
  Dims sizes = x.dims();
  for (size_t i = 0; i < op.axes.size(); ++i) {
    const int64_t axis = FromFront(op.axes[i], x.rank());
    if (op.sizes.empty()) {
      scales[axis] = op.scales[i];
    } else {
      sizes[axis] = op.sizes[i];
    }
  }
  const std::optional<Ints> extents = Shape(sizes).extents();
  if (!op.sizes.empty() && !extents) return;
  if (op.sizes.empty()) {
    op.scales = scales;
  } else {
    op.sizes = *extents;
  }
  op.axes.clear();
}

// Whether Upsample, or Resize before operator set 11, means the same.
bool FitsEarlyResize(NodeWriter& w, const Resize& op) {
  const bool enlarges = absl::c_all_of(op.scales, [](double scale) { return scale >= 1; });
  const bool shrinks = absl::c_all_of(op.scales, [](double scale) { return scale <= 1; });
  const bool known = !op.scales.empty();
  if (op.coordinates != Resize::Coordinates::kAsymmetric || !op.axes.empty() || w.opset() < 9 ||
      (!known && (w.input(1) == kNoValue || !w.program().from_onnx)) ||
      (w.opset() == 9 && !enlarges) || w.element(w.input(0)) != kF32) {
    return false;
  }
  if (op.mode != Resize::Mode::kNearest) return op.mode == Resize::Mode::kLinear;
  return op.nearest == Resize::Nearest::kFloor
             ? enlarges && (known || w.opset() == 9)
             : op.nearest == Resize::Nearest::kCeil && known && shrinks;
}

Values WriteResize(NodeWriter& w) {
  Resize op = w.op<Resize>();
  const ValueId x = w.input(0);
  // ONNX Runtime resizes no 64-bit elements.
  if (BitWidth(w.element(x)) == 64) {
    if (std::optional<Values> results = WriteAsGathers(w)) return *std::move(results);
  }
  if (w.opset() < 18) ListEveryAxis(op, w.TypeOf(x).shape);
  ValueId scales = w.input(1);
  if (!op.scales.empty())
    scales = w.Constant(Tensor::FromReals(kF32, {std::ssize(op.scales)}, op.scales));
  if (IsFloat(w.element(scales))) scales = w.ConvertTo(scales, kF32);
  if (w.opset() < 11 && FitsEarlyResize(w, op)) {
    if (op.mode == Resize::Mode::kLinear) w.attributes().Put({"mode", std::string("linear")});
    return w.Emit(w.opset() == 9 ? "Upsample" : "Resize", {x, scales});
  }
  // Before operator set 13, unused operands are empty and not left out.
  const ValueId unused = w.opset() < 13 ? w.Constant(Tensor::FromReals(kF32, {0}, {})) : kNoValue;
  const ValueId sizes = op.sizes.empty() ? w.input(2) : w.List(op.sizes);
  return w.Mapped(op, {x, unused, scales == kNoValue ? unused : scales, sizes});
}

Values WriteTopK(NodeWriter& w) { return w.Mapped({w.input(0), w.WithRank(w.input(1), 1)}); }

Values WriteIf(NodeWriter& w) {
  w.AddBody("then_branch", w.op<If>().then_body);
  w.AddBody("else_branch", w.op<If>().else_body);
  return w.Mapped(w.UncapturedInputs());
}

Values WriteLoop(NodeWriter& w) {
  w.AddBody("body", w.op<Loop>().body);
  Values inputs = w.UncapturedInputs();
  if (inputs.size() < 2) inputs.resize(2, kNoValue);
  if (IsInteger(w.element(inputs[0]))) inputs[0] = w.ConvertTo(inputs[0], kI64);
  return w.Mapped(std::move(inputs));
}

Values WriteScan(NodeWriter& w) {
  w.AddBody("body", w.op<Scan>().body);
  return w.Mapped(w.UncapturedInputs());
}

template <typename StateOp>
Values RefuseState(NodeWriter& w) {
  return w.Refuse(absl::StrCat("ONNX keeps no state between runs, so the variable '",
                               w.op<StateOp>().variable, "' has no place there"));
}

}  // namespace

WriteFunctions StandardWriters() {
  return {
      {&kOpClass<Binary>, WriteBinary},
      {&kOpClass<Clamp>, WriteWithScalars},
      {&kOpClass<Convert>, WriteConvert},
      {&kOpClass<DepthToSpace>, WriteDepthToSpace},
      {&kOpClass<Gather>, WriteGather},
      {&kOpClass<If>, WriteIf},
      {&kOpClass<Loop>, WriteLoop},
      {&kOpClass<Pad>, WritePad},
      {&kOpClass<Pool>, WritePool},
      {&kOpClass<Range>, WriteWithScalars},
      {&kOpClass<ReadState>, RefuseState<ReadState>},
      {&kOpClass<Recurrent>, WriteRecurrent},
      {&kOpClass<Reduce>, WriteReduce},
      {&kOpClass<Reshape>, WriteReshape},
      {&kOpClass<Resize>, WriteResize},
      {&kOpClass<Scan>, WriteScan},
      {&kOpClass<Slice>, WriteSlice},
      {&kOpClass<Softmax>, WriteSoftmax},
      {&kOpClass<Split>, WriteSplit},
      {&kOpClass<Squeeze>, WriteSqueeze},
      {&kOpClass<TopK>, WriteTopK},
      {&kOpClass<Transpose>, WriteTranspose},
      {&kOpClass<Unary>, WriteUnary},
      {&kOpClass<Unsqueeze>, WriteUnsqueeze},
      {&kOpClass<VariadicSplit>, WriteVariadicSplit},
      {&kOpClass<WriteState>, RefuseState<WriteState>},
  };
}

}  // namespace lowbit::onnx
