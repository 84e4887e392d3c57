// Standard ops that take more to read than their mapping.
#include "absl/algorithm/container.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "lowbit/ir/formats/onnx/node_reader.h"
#include "lowbit/ir/formats/onnx/schema.h"
#include "lowbit/ir/formats/reading.h"
#include "lowbit/ir/ops/contraction.h"
#include "lowbit/ir/ops/control_flow.h"
#include "lowbit/ir/ops/elementwise.h"
#include "lowbit/ir/ops/expansion.h"
#include "lowbit/ir/ops/inference.h"
#include "lowbit/ir/ops/normalization.h"
#include "lowbit/ir/ops/recurrent.h"
#include "lowbit/ir/ops/reduction.h"
#include "lowbit/ir/ops/reshaping.h"
#include "lowbit/ir/ops/resize.h"
#include "lowbit/ir/ops/slicing.h"

namespace lowbit::onnx {
namespace {

bool IsEmptyList(NodeReader& n, int port) { return n.input_type(port).shape.elements() == 0; }

Values EmitConvert(NodeReader& n, Convert op) {
  using enum ElementType;
  // ONNX rounds where Convert truncates, and rounds up to f8e8m0.
  const bool rounds =
      IsInteger(op.type) && BitWidth(op.type) < 8 && IsFloat(n.input_type(0).element);
  if (rounds || op.type == kUnknown || op.type == kF8E8M0 || op.type >= kComplex64) {
    return n.Decline();
  }
  n.attributes().Take("round_mode");
  return n.Emit(op, {n.input(0)});
}

Values ReadCast(NodeReader& n) {
  return n.opset() < FindMapping("Cast")->since ? n.Decline() : EmitConvert(n, n.Mapped<Convert>());
}

Values ReadCastLike(NodeReader& n) {
  return EmitConvert(n, {n.input_type(1).element, n.attributes().IntOr("saturate", 1) != 0});
}

Values ReadVariadic(NodeReader& n) {
  const absl::string_view type = n.proto().type;
  const Binary op = type == "Min" ? kMinimum : type == "Max" ? kMaximum : kAdd;
  const int count = n.input_count();
  if (count < 2) return n.Emit(Identity{}, n.inputs());
  ValueId value = n.input(0);
  for (int port = 1; port + 1 < count; ++port) value = n.Add(op, {value, n.input(port)});
  if (type == "Mean" && !IsFloat(n.element(value))) return n.Decline();
  value = n.EmitOne(op, {value, n.input(count - 1)});
  if (type != "Mean" || value == kNoValue) return {value};
  return {n.Add(kDivide, {value, n.Scalar(n.element(value), count)})};
}

Values ReadClip(NodeReader& n) {
  return n.Emit(Clamp{}, {n.input(0), n.ScalarIfSingle(1), n.ScalarIfSingle(2)});
}

Values ReadRange(NodeReader& n) {
  n.attributes().Fixed("stash_type", DataTypeOf(ElementType::kF32));
  return n.Emit(Range{}, {n.ScalarIfSingle(0), n.ScalarIfSingle(1), n.ScalarIfSingle(2)});
}

Values ReadDropout(NodeReader& n) {
  const Tensor* training = n.input_constant(2);
  const bool infers =
      !n.has(2) || (training != nullptr && training->size() == 1 && training->Real(0) == 0);
  if (!infers || n.opset() < 7) return n.Decline();
  n.attributes().Take("seed");
  return n.Emit(Identity{}, {n.input(0)});
}

Values ReadConvolution(NodeReader& n) {
  auto op = n.Mapped<Convolution>();
  n.attributes().Take("kernel_shape");
  // Some exporters list the batch and the channels too.
  if (const int rank = n.input_type(1).rank(); rank > 2 && std::ssize(op.output_extents) == rank) {
    op.output_extents.erase(op.output_extents.begin(), op.output_extents.begin() + 2);
  }
  if (n.input_count() > 3) n.Fail(Invalid("it has ", n.input_count(), " inputs, not 2 or 3"));
  return n.Emit(std::move(op), n.inputs());
}

// From operator set 29, the left operand may have any rank.
Values ReadGemm(NodeReader& n) {
  if (n.opset() < FindMapping("Gemm")->since) return n.Decline();
  const auto op = n.Mapped<Gemm>();
  const TensorType a = n.input_type(0);
  if (n.opset() < 29 || a.rank() == 2) return n.Emit(op, n.inputs());
  const bool scales = op.alpha != 1 || op.beta != 1;
  if (n.input_type(1).rank() != 2 || (op.transpose_a && !a.shape.ranked()) ||
      (scales && !IsFloat(a.element))) {
    return n.Decline();
  }
  const auto times = [&](ValueId x, double factor) {
    return factor == 1 ? x : n.Add(kMultiply, {x, n.Scalar(a.element, factor)});
  };
  const MatMul product = {op.transpose_a && a.rank() > 1, op.transpose_b};
  const ValueId y = times(n.EmitOne(product, {n.input(0), n.input(1)}), op.alpha);
  return {n.has(2) && op.beta != 0 ? n.Add(kAdd, {y, times(n.input(2), op.beta)}) : y};
}

// Whether `labels` is `batch` and then the two of `matrix` swapped. Absent if it is neither order.
std::optional<bool> IsTransposed(absl::string_view labels, absl::string_view batch, char row,
                                 char column) {
  if (labels.size() < 2 || !absl::EndsWith(batch, labels.substr(0, labels.size() - 2))) {
    return std::nullopt;
  }
  const char first = labels[labels.size() - 2];
  if (first == row && labels.back() == column) return false;
  if (first == column && labels.back() == row) return true;
  return std::nullopt;
}

// Only an equation that is a plain matrix product.
Values ReadEinsum(NodeReader& n) {
  const std::string equation =
      absl::StrReplaceAll(n.attributes().TextOr("equation", ""), {{" ", ""}, {"->", ","}});
  const std::vector<absl::string_view> terms = absl::StrSplit(equation, ',');
  if (n.input_count() != 2 || terms.size() != 3 || terms[0].size() < 2 || terms[2].size() < 2) {
    return n.Decline();
  }
  const absl::string_view result = terms[2];
  const absl::string_view batch = result.substr(0, result.size() - 2);
  const char row = result[batch.size()];
  const char inner = terms[0][terms[0].size() - (terms[0].back() == row ? 2 : 1)];
  const std::string labels = std::string(result) + inner;
  const bool distinct = absl::c_all_of(labels, [&](char label) {
    return absl::ascii_isalpha(label) && absl::c_count(labels, label) == 1;
  });
  const std::optional<bool> transpose_a = IsTransposed(terms[0], batch, row, inner);
  const std::optional<bool> transpose_b = IsTransposed(terms[1], batch, inner, result.back());
  if (!distinct || !transpose_a || !transpose_b ||
      std::max(terms[0].size(), terms[1].size()) != result.size()) {
    return n.Decline();
  }
  Values results = n.Emit(MatMul{*transpose_a, *transpose_b}, n.inputs());
  // Einsum also broadcasts along the sum.
  return n.status().ok() ? results : n.Decline();
}

// Whether the standard's formula gives an extent of 0. To Pool, such a window does not fit.
bool HasNoWindows(const Pool& op, const Shape& x) {
  const int count = static_cast<int>(op.kernel.size());
  if (!CheckPerAxis("", op.kernel, count, 1).ok() || !CheckWindow(op.window, count).ok())
    return false;
  return absl::c_any_of(op.Geometry(x).value_or(WindowAxes()), [&](const WindowAxis& axis) {
    if (!axis.output.known() || axis.output.value() >= 0) return false;
    const int64_t missing = axis.span() - axis.input.value() - axis.pad_begin - axis.pad_end;
    return missing <= (op.ceil_mode ? 2 * axis.stride - 1 : axis.stride);
  });
}

Values ReadPool(NodeReader& n) {
  auto op = n.Mapped<Pool>();
  op.with_indices = n.proto().outputs.size() > 1 && !n.proto().outputs[1].empty();
  const Shape x = n.input_type(0).shape;
  if (x.rank() == std::ssize(op.kernel) + 2 && HasNoWindows(op, x)) return n.Decline();
  return n.Emit(std::move(op), n.inputs());
}

Values ReadGlobalPool(NodeReader& n) {
  const bool is_max = n.proto().type == "GlobalMaxPool";
  return {EmitGlobalPool(n, n.input(0), is_max ? "ReduceMax" : "ReduceMean")};
}

Values ReadReduce(NodeReader& n) {
  auto op = n.Mapped<Reduce>();
  const bool empty_means_none = n.attributes().IntOr("noop_with_empty_axes", 0) != 0;
  if (!n.has(1) || IsEmptyList(n, 1)) {
    if (empty_means_none) op.axes.emplace();
    return n.Emit(std::move(op), {n.input(0)});
  }
  op.axes = DistinctAxes(n.input_integers(1), n.input_type(0).rank());
  if (op.axes) return n.Emit(std::move(op), {n.input(0)});
  if (!empty_means_none && !n.input_type(1).shape.is_static()) return n.Decline();
  return n.Emit(std::move(op), n.inputs());
}

Values ReadSoftmax(NodeReader& n) {
  return {EmitSoftmax(n, n.input(0), n.proto().type == "LogSoftmax", n.opset())};
}

// In training it has more outputs, and newer operator sets let its types differ.
Values ReadBatchNorm(NodeReader& n) {
  for (int port = 1; port < n.input_count(); ++port) {
    const ElementType x = n.input_type(0).element;
    if (x != ElementType::kUnknown && n.input_type(port).element != x) return n.Decline();
  }
  if (n.opset() < 7) return n.Decline();
  Values inputs = n.inputs();
  if (n.input_type(0).rank() != 1) return n.Emit(n.Mapped<BatchNorm>(), inputs);
  // A list is a batch with one channel.
  inputs[0] = n.Add(Unsqueeze{{1}}, {inputs[0]});
  return {n.Add(Squeeze{Ints{1}}, {n.EmitOne(n.Mapped<BatchNorm>(), inputs)})};
}

// ONNX Runtime also saves it in operator sets that lack it.
Values ReadLayerNorm(NodeReader& n) { return n.Emit(n.Mapped<LayerNorm>(), n.inputs()); }

Values ReadRecurrent(NodeReader& n) {
  constexpr int kPeepholePort = 7;
  auto op = n.Mapped<Recurrent>();
  if (const AttributeProto* list = n.attributes().Take("activations", AttributeKind::kStrings)) {
    const size_t period = op.cell == Recurrent::Cell::kLstm ? 3 : 2;
    const std::vector<std::string> names = list->Strings();
    for (size_t i = 0; i < names.size(); ++i) {
      if (!absl::EqualsIgnoreCase(names[i], i % period == 0 ? "sigmoid" : "tanh"))
        return n.Decline();
    }
  }
  if (op.hidden_size == 0 || n.has(kPeepholePort) || n.opset() < 7) return n.Decline();
  return n.Emit(op, n.inputs());
}

Values ReadReshape(NodeReader& n) {
  auto op = n.Mapped<Reshape>();
  std::optional<Ints> shape = n.input_integers(1);
  if (!n.has(1)) return n.Decline();
  if (!shape) return n.Emit(std::move(op), n.inputs());
  op.shape = *std::move(shape);
  return n.Emit(std::move(op), {n.input(0)});
}

Values ReadSqueeze(NodeReader& n) {
  if (IsEmptyList(n, 1)) return n.Decline();  // Runtimes disagree on what that means.
  if (n.has(1) && !n.input_integers(1)) return n.Emit(Squeeze{}, n.inputs());
  return n.Emit(Squeeze{DistinctAxes(n.input_integers(1), n.input_type(0).rank())}, {n.input(0)});
}

Values ReadUnsqueeze(NodeReader& n) {
  if (std::optional<Ints> axes = n.input_integers(1)) {
    return n.Emit(Unsqueeze{*std::move(axes)}, {n.input(0)});
  }
  if (!n.has(1)) n.Fail(Invalid("it has no axes"));
  return n.Emit(Unsqueeze{}, n.inputs());
}

Values ReadSplit(NodeReader& n) {
  const int64_t axis = n.Mapped<Split>().axis;
  const int64_t count = std::ssize(n.proto().outputs);
  if (n.attributes().IntOr("num_outputs", count) != count) {
    n.Fail(Invalid("num_outputs is not its number of outputs, ", count));
  }
  if (!n.has(1) || IsEmptyList(n, 1)) return n.Emit(Split{axis, count}, {n.input(0)});
  return n.Emit(VariadicSplit{axis, count}, n.inputs());
}

Values ReadPad(NodeReader& n) {
  const auto op = n.Mapped<Pad>();
  const bool fills = op.mode == Pad::Mode::kConstant && !IsEmptyList(n, 2);
  const ValueId fill = fills ? n.ScalarIfSingle(2) : kNoValue;
  if (!n.has(3)) return n.Emit(op, {n.input(0), n.input(1), fill});

  const std::optional<Ints> axes = n.input_integers(3);
  const std::optional<Ints> listed = n.input_integers(1);
  const int rank = n.input_type(0).rank();
  if (!axes || !listed || listed->size() != 2 * axes->size()) return n.Decline();
  Ints pads(2 * static_cast<size_t>(rank));
  for (size_t i = 0; i < axes->size(); ++i) {
    const absl::StatusOr<int> axis = NormalizeAxis((*axes)[i], rank);
    if (!axis.ok()) return n.Decline();
    pads[*axis] = (*listed)[i];
    pads[*axis + rank] = (*listed)[i + axes->size()];
  }
  return n.Emit(op, {n.input(0), n.List(pads), fill});
}

Values ReadConstantOfShape(NodeReader& n) {
  Tensor fill = Tensor::Scalar(ElementType::kF32, 0);
  if (const AttributeProto* value = n.attributes().Take("value", AttributeKind::kTensor)) {
    absl::StatusOr<NamedTensor> named = n.tensors().Read(value->bytes);
    if (!named.ok() || named->tensor.size() != 1) return n.Decline();
    fill = named->tensor.Reshaped({});
  }
  return n.Emit(Broadcast{}, {n.Constant(std::move(fill)), n.input(0)});
}

Values ReadSize(NodeReader& n) {
  return n.Emit(Reduce{.kind = Reduce::Kind::kProduct}, {n.Add(ShapeOf{}, n.inputs())});
}

// Constant scales and sizes become attributes.
Values EmitResize(NodeReader& n, Resize op, int scales_port, int sizes_port) {
  Values inputs = {n.input(0), kNoValue, kNoValue};
  if (n.has(sizes_port) && !IsEmptyList(n, sizes_port)) {
    op.sizes = n.input_integers(sizes_port).value_or(Ints());
    if (op.sizes.empty()) inputs[2] = n.input(sizes_port);
  } else if (const Tensor* scales = n.input_constant(scales_port);
             scales != nullptr && IsFloat(scales->element())) {
    op.scales = scales->ToReals();
  } else {
    inputs[1] = n.input(scales_port);
  }
  return n.Emit(std::move(op), inputs);
}

// Upsample, and Resize before operator set 11. The nearest mode rounds down when it enlarges, and
// up when it shrinks.
Values ReadEarlyResize(NodeReader& n) {
  const absl::string_view mode = n.attributes().TextOr("mode", "nearest");
  Resize op = {.coordinates = Resize::Coordinates::kAsymmetric, .nearest = Resize::Nearest::kFloor};
  if (n.opset() < 7) return n.Decline();
  if (mode == "linear" || mode == "bilinear") {
    op.mode = Resize::Mode::kLinear;
  } else if (mode != "nearest") {
    return n.Decline();
  } else if (n.proto().type == "Resize") {
    const Tensor* constant = n.input_constant(1);
    if (constant == nullptr || !IsFloat(constant->element())) return n.Decline();
    const std::vector<double> scales = constant->ToReals();
    if (absl::c_any_of(scales, [](double scale) { return scale < 1; })) {
      if (absl::c_any_of(scales, [](double scale) { return scale > 1; })) return n.Decline();
      op.nearest = Resize::Nearest::kCeil;
    }
  }
  return EmitResize(n, std::move(op), 1, 2);
}

Values ReadResize(NodeReader& n) {
  if (n.opset() < 11) return ReadEarlyResize(n);
  n.attributes().Take("extrapolation_value");  // Only cropping uses it.
  if (n.attributes().TextOr("keep_aspect_ratio_policy", "stretch") != "stretch") return n.Decline();
  return EmitResize(n, n.Mapped<Resize>(), 2, 3);
}

Values ReadIf(NodeReader& n) {
  return n.Emit(If{n.body("then_branch"), n.body("else_branch")}, n.inputs());
}

Values ReadLoop(NodeReader& n) { return n.Emit(Loop{n.body("body")}, n.inputs()); }

Values ReadScan(NodeReader& n) {
  if (n.opset() < FindMapping("Scan")->since) return n.Decline();
  auto op = n.Mapped<Scan>();
  op.body = n.body("body");
  return n.Emit(std::move(op), n.inputs());
}

}  // namespace

ValueId EmitSoftmax(NodeReader& n, ValueId x, bool log, int64_t opset) {
  const int64_t axis = n.attributes().IntOr("axis", opset < 13 ? 1 : -1);
  const Shape shape = n.shape(x);
  if (opset >= 13 || axis == -1 || (shape.ranked() && axis == shape.rank() - 1)) {
    return n.EmitOne(Softmax{log, axis}, {x});
  }
  // It used to normalize over `axis` and all later axes together.
  const ValueId rows = n.EmitOne(Softmax{log, 1}, {n.Add(Flatten{axis}, {x})});
  return n.Add(Reshape{}, {rows, n.Add(ShapeOf{}, {x})});
}

ValueId EmitGlobalPool(NodeReader& n, ValueId x, absl::string_view reduction) {
  const Shape shape = n.shape(x);
  if (!shape.ranked()) n.Decline();
  auto op = n.Mapped<Reduce>(reduction);
  op.global_pool = true;
  op.axes.emplace();
  for (int axis = 2; axis < shape.rank(); ++axis) op.axes->push_back(axis);
  return n.EmitOne(std::move(op), {x});
}

ReadFunctions StandardReaders() {
  return {
      {"AveragePool", ReadPool},
      {"BatchNormalization", ReadBatchNorm},
      {"Cast", ReadCast},
      {"CastLike", ReadCastLike},
      {"Clip", ReadClip},
      {"ConstantOfShape", ReadConstantOfShape},
      {"Conv", ReadConvolution},
      {"ConvTranspose", ReadConvolution},
      {"Dropout", ReadDropout},
      {"Einsum", ReadEinsum},
      {"GRU", ReadRecurrent},
      {"Gemm", ReadGemm},
      {"GlobalAveragePool", ReadGlobalPool},
      {"GlobalMaxPool", ReadGlobalPool},
      {"If", ReadIf},
      {"LSTM", ReadRecurrent},
      {"LayerNormalization", ReadLayerNorm},
      {"LogSoftmax", ReadSoftmax},
      {"Loop", ReadLoop},
      {"Max", ReadVariadic},
      {"MaxPool", ReadPool},
      {"Mean", ReadVariadic},
      {"Min", ReadVariadic},
      {"Pad", ReadPad},
      {"Range", ReadRange},
      {"ReduceL2", ReadReduce},
      {"ReduceMax", ReadReduce},
      {"ReduceMean", ReadReduce},
      {"ReduceMin", ReadReduce},
      {"ReduceProd", ReadReduce},
      {"ReduceSum", ReadReduce},
      {"Reshape", ReadReshape},
      {"Resize", ReadResize},
      {"Scan", ReadScan},
      {"Size", ReadSize},
      {"Softmax", ReadSoftmax},
      {"Split", ReadSplit},
      {"Squeeze", ReadSqueeze},
      {"Sum", ReadVariadic},
      {"Unsqueeze", ReadUnsqueeze},
      {"Upsample", ReadEarlyResize},
  };
}

}  // namespace lowbit::onnx
