#include "lowbit/ir/formats/onnx/mapping.h"

#include "absl/container/flat_hash_map.h"
#include "lowbit/ir/formats/onnx/schema.h"
#include "lowbit/ir/ops/contraction.h"
#include "lowbit/ir/ops/control_flow.h"
#include "lowbit/ir/ops/elementwise.h"
#include "lowbit/ir/ops/expansion.h"
#include "lowbit/ir/ops/indexing.h"
#include "lowbit/ir/ops/normalization.h"
#include "lowbit/ir/ops/quantization.h"
#include "lowbit/ir/ops/recurrent.h"
#include "lowbit/ir/ops/reduction.h"
#include "lowbit/ir/ops/reshaping.h"
#include "lowbit/ir/ops/resize.h"
#include "lowbit/ir/ops/scanning.h"
#include "lowbit/ir/ops/slicing.h"

namespace lowbit::onnx {
namespace {

using enum ElementType;

void Bind(Binder& b, Convert& op) {
  int64_t data_type = DataTypeOf(op.type);
  b.Int("to", data_type, std::nullopt, 1);
  op.type = ElementOf(data_type);
  bool saturate = op.saturate || !IsFloat(op.type) || BitWidth(op.type) != 8;
  b.Flag("saturate", saturate, true, 19);
  op.saturate = saturate;
}

void Bind(Binder& b, Activation& op) {
  using enum Activation::Kind;
  if (op.kind == kLeakyRelu) b.Real("alpha", op.alpha, 0.01F);
  if (op.kind == kElu || op.kind == kSwish) b.Real("alpha", op.alpha, 1);
  if (op.kind == kHardSigmoid) {
    b.Real("alpha", op.alpha, 0.2F);
    b.Real("beta", op.beta, 0.5F);
  }
  if (op.kind == kGelu || op.kind == kGeluTanh) {
    absl::string_view form = op.kind == kGelu ? "none" : "tanh";
    b.Text("approximate", form, "none", 1);
    op.kind = form == "tanh" ? kGeluTanh : kGelu;
  }
}

void BindModulo(Binder& b, Binary& op) {
  bool remainder = op.kind == Binary::Kind::kRemainder;
  b.Flag("fmod", remainder);
  op.kind = remainder ? Binary::Kind::kRemainder : Binary::Kind::kModulo;
}

void Bind(Binder& b, Convolution& op) {
  b.BindWindow(op.window);
  b.Int("group", op.groups, 1, 1);
  if (!op.transposed) return;
  b.List("output_padding", op.output_padding, 1);
  b.List("output_shape", op.output_extents, 1);
}

void Bind(Binder& b, RequantizedConvolution& op) {
  b.BindWindow(op.window);
  b.Int("group", op.groups, 1, 1);
}

void Bind(Binder& b, Gemm& op) {
  b.Flag("transA", op.transpose_a);
  b.Flag("transB", op.transpose_b);
  b.Real("alpha", op.alpha, 1);
  b.Real("beta", op.beta, 1);
}

void Bind(Binder& b, Pool& op) {
  const bool is_max = op.kind == Pool::Kind::kMax;
  b.List("kernel_shape", op.kernel, 1);
  b.BindWindow(op.window, is_max ? 10 : 19);
  b.Flag("ceil_mode", op.ceil_mode, false, 10);
  if (is_max) {
    b.Fixed("storage_order", 0);
  } else {
    b.Flag("count_include_pad", op.count_padding);
  }
}

void Bind(Binder& b, Reduce& op) { b.Flag("keepdims", op.keep_dims, true); }

void Bind(Binder& b, ArgExtreme& op) {
  b.Axis(op.axis, 0);
  b.Flag("keepdims", op.keep_dims, true);
  b.Flag("select_last_index", op.last, false, 12);
}

// Sorted results are also right where any order would do.
void Bind(Binder& b, TopK& op) {
  bool sorted = true;
  b.Axis(op.axis, -1);
  b.Flag("largest", op.largest, true, 11);
  b.Flag("sorted", sorted, true, 11);
}

void Bind(Binder& b, CumulativeSum& op) {
  b.Flag("exclusive", op.exclusive);
  b.Flag("reverse", op.reverse);
}

void Bind(Binder& b, Reshape& op) {
  bool allow_zero = !op.zero_copies;
  b.Flag("allowzero", allow_zero, false, 14);
  op.zero_copies = !allow_zero;
}

void Bind(Binder& b, DepthToSpace& op) {
  b.Int("blocksize", op.block, std::nullopt, 1);
  absl::string_view mode = op.depth_first ? "CRD" : "DCR";
  b.Text("mode", mode, "DCR", op.inverse ? 28 : 11);
  op.depth_first = mode == "CRD";
}

void Bind(Binder& b, Pad& op) {
  static constexpr absl::string_view kModes[] = {"constant", "edge", "reflect", "", "wrap"};
  b.Choice("mode", {&op.mode, kModes});
  if (op.mode == Pad::Mode::kWrap) b.Require(19);
}

void Bind(Binder& b, ShapeOf& op) {
  int64_t end = op.end.value_or(INT64_MAX);
  b.Int("start", op.start, 0, 15);
  b.Int("end", end, INT64_MAX, 15);
  if (end != INT64_MAX) op.end = end;
}

void Bind(Binder& b, Resize& op) {
  static constexpr absl::string_view kModes[] = {"nearest", "linear", "cubic"};
  static constexpr absl::string_view kCoordinates[] = {
      "half_pixel",    "half_pixel_symmetric", "pytorch_half_pixel",
      "align_corners", "asymmetric",           "tf_half_pixel_for_nn"};
  static constexpr absl::string_view kNearest[] = {"round_prefer_floor", "round_prefer_ceil",
                                                   "floor", "ceil"};
  b.Choice("mode", {&op.mode, kModes});
  b.Choice("coordinate_transformation_mode", {&op.coordinates, kCoordinates});
  b.Choice("nearest_mode", {&op.nearest, kNearest});
  b.Real("cubic_coeff_a", op.cubic_coefficient, -0.75F);
  b.Flag("exclude_outside", op.exclude_outside);
  b.List("axes", op.axes, 18);
  b.Fixed("antialias", 0);
  if (op.coordinates == Resize::Coordinates::kHalfPixelSymmetric) b.Require(19);
}

void Bind(Binder& b, Recurrent& op) {
  static constexpr absl::string_view kDirections[] = {"forward", "reverse", "bidirectional"};
  b.Int("hidden_size", op.hidden_size, 0, 1);
  b.Choice("direction", {&op.direction, kDirections});
  b.Fixed("layout", 0);
  if (op.cell == Recurrent::Cell::kLstm) {
    b.Fixed("input_forget", 0);
  } else {
    b.Flag("linear_before_reset", op.linear_before_reset);
  }
}

void Bind(Binder& b, Scan& op) {
  b.Int("num_scan_inputs", op.scanned_count, std::nullopt, 1);
  b.List("scan_input_axes", op.input_axes, 1);
  b.List("scan_input_directions", op.input_reversed, 1);
  b.List("scan_output_axes", op.output_axes, 1);
  b.List("scan_output_directions", op.output_reversed, 1);
}

template <typename T>
requires std::same_as<T, LayerNorm> || std::same_as<T, RmsNorm>
void Bind(Binder& b, T& op) {
  b.Axis(op.axis, -1);
  b.Real("epsilon", op.epsilon, 1e-5F);
  b.Fixed("stash_type", DataTypeOf(kF32));
}

void Bind(Binder& b, BatchNorm& op) {
  double momentum = 0.9F;  // Only training uses it.
  b.Real("momentum", momentum, 0.9F);
  b.Real("epsilon", op.epsilon, 1e-5F);
  b.Fixed("training_mode", 0);
  b.Fixed("spatial", 1);
}

void Bind(Binder& b, InstanceNorm& op) { b.Real("epsilon", op.epsilon, 1e-5F); }
void Bind(Binder& b, Softmax& op) { b.Axis(op.axis, -1); }
void Bind(Binder& b, Flatten& op) { b.Axis(op.axis, 1); }
void Bind(Binder& b, Transpose& op) { b.List("perm", op.order, 1); }
void Bind(Binder& b, Concat& op) { b.Axis(op.axis, std::nullopt); }
void Bind(Binder& b, Split& op) { b.Axis(op.axis, 0); }
void Bind(Binder& b, VariadicSplit& op) { b.Axis(op.axis, 0); }
void Bind(Binder& b, Gather& op) { b.Int("axis", op.axis, 0, 1); }
void Bind(Binder& b, GatherElements& op) { b.Axis(op.axis, 0); }
void Bind(Binder& b, GatherNd& op) { b.Int("batch_dims", op.batch_dims, 0, 12); }
void Bind(Binder& b, Triangle& op) { b.Flag("upper", op.upper, true); }

void Bind(Binder& b, ScatterNd& /*op*/) {
  absl::string_view reduction = "none";
  b.Text("reduction", reduction, "none", 16);
  if (reduction != "none") b.Decline();
}

template <typename T, void (*kBind)(Binder&, T&)>
Mapping WithBinding(Mapping mapping) {
  mapping.read = [](const Op& prototype, Binder& binder) -> Op {
    T op = *prototype.As<T>();
    kBind(binder, op);
    return op;
  };
  mapping.write = [](const Op& op, Binder& binder) {
    T copy = *op.As<T>();
    kBind(binder, copy);
  };
  return mapping;
}

constexpr PortSet kNone = 0;
constexpr PortSet kFirst = 1;
constexpr PortSet kAll = 0xFF;
constexpr PortSet kRest = 0xFE;

template <typename T>
Mapping Map(absl::string_view type, int since, T prototype, Kernels kernels, PortSet data = kAll,
            PortSet indices = kNone) {
  Mapping mapping = {type, since, prototype, kernels, data, indices};
  if constexpr (requires(Binder & binder) { Bind(binder, prototype); }) {
    return WithBinding<T, Bind>(std::move(mapping));
  } else {
    mapping.read = [](const Op& op, Binder&) { return op; };
    mapping.write = [](const Op&, Binder&) {};
    return mapping;
  }
}

constexpr ElementSet kFloats = SetOf(kF16, kF32, kF64);
constexpr ElementSet kBytes = SetOf(kU8, kI8);
constexpr ElementSet kShorts = SetOf(kU16, kI16);
constexpr ElementSet kSigned = SetOf(kI32, kI64);
constexpr ElementSet kWords = kSigned | SetOf(kU32, kU64);
constexpr ElementSet kNumbers = kFloats | kBytes | kShorts | kWords;
constexpr ElementSet kBools = SetOf(kBool);
constexpr Kernels kAny = {~ElementSet{0}};
constexpr Kernels kReal = {kFloats};
constexpr Kernels kCopy = {kNumbers | kBools | SetOf(kBF16)};
constexpr Kernels kFill = {kNumbers | kBools};
constexpr Kernels kArithmetic = {kFloats | kWords, kBytes | kShorts, 14};
constexpr Kernels kSelection = {kFloats, kBytes | kWords, 12};
constexpr Kernels kOrder = {kFloats | kBools, kNumbers, 9};
constexpr Kernels kSum = {kFloats | kSigned};
constexpr Kernels kExtreme = {kFloats | kSigned, kBytes, 12};

std::vector<Mapping> ElementwiseMappings() {
  using U = Unary::Kind;
  using B = Binary::Kind;
  using A = Activation::Kind;
  return {
      Map("Cast", 6, Convert{}, kAny),
      Map("Abs", 6, Unary{U::kAbs}, {kNumbers}),
      Map("Neg", 6, Unary{U::kNegate}, {kFloats | kSigned | SetOf(kI8, kI16)}),
      Map("Sign", 9, Unary{U::kSign}, {kNumbers}),
      Map("Relu", 6, kRelu, {kFloats, SetOf(kI8, kI32), 14}),
      Map("Floor", 6, Unary{U::kFloor}, kReal),
      Map("Ceil", 6, Unary{U::kCeil}, kReal),
      Map("Round", 11, Unary{U::kRound}, kReal),
      Map("Sqrt", 6, Unary{U::kSqrt}, kReal),
      Map("Reciprocal", 6, Unary{U::kReciprocal}, kReal),
      Map("Exp", 6, Unary{U::kExp}, kReal),
      Map("Log", 6, Unary{U::kLog}, kReal),
      Map("Sin", 7, Unary{U::kSin}, kReal),
      Map("Cos", 7, Unary{U::kCos}, kReal),
      Map("Tanh", 6, Unary{U::kTanh}, kReal),
      Map("Sigmoid", 6, Unary{U::kSigmoid}, kReal),
      Map("Erf", 9, Unary{U::kErf}, kReal),
      Map("Not", 1, Unary{U::kNot}, kAny),
      Map("IsNaN", 9, Unary{U::kIsNan}, kReal),
      Map("Add", 7, kAdd, kArithmetic),
      Map("Sub", 7, kSubtract, kArithmetic),
      Map("Mul", 7, kMultiply, kArithmetic),
      Map("Div", 7, kDivide, kArithmetic),
      WithBinding<Binary, BindModulo>(Map("Mod", 10, Binary{B::kModulo}, {kNumbers})),
      WithBinding<Binary, BindModulo>(Map("Mod", 10, Binary{B::kRemainder}, {kNumbers})),
      Map("Pow", 7, Binary{B::kPower}, {kFloats, kSigned, 12}, kFirst),
      Map("Min", 8, kMinimum, kSelection),
      Map("Max", 8, kMaximum, kSelection),
      Map("PRelu", 7, kPRelu, kReal),
      Map("Equal", 7, Binary{B::kEqual}, {kSigned | kBools, kNumbers, 11}),
      Map("Less", 7, Binary{B::kLess}, kOrder),
      Map("LessOrEqual", 12, Binary{B::kLessEqual}, kOrder),
      Map("Greater", 7, Binary{B::kGreater}, kOrder),
      Map("GreaterOrEqual", 12, Binary{B::kGreaterEqual}, kOrder),
      Map("And", 7, Binary{B::kAnd}, kAny),
      Map("Or", 7, Binary{B::kOr}, kAny),
      Map("Xor", 7, Binary{B::kXor}, kAny),
      Map("Where", 9, Where{}, {kFloats | kSigned | SetOf(kU8)}, kRest),
      Map("Clip", 6, Clamp{}, {SetOf(kF16, kF32), kSelection.later | SetOf(kF64), 12}),
      Map("LeakyRelu", 6, Activation{A::kLeakyRelu}, kReal),
      Map("Elu", 6, Activation{A::kElu}, kReal),
      Map("HardSigmoid", 6, Activation{A::kHardSigmoid}, kReal),
      Map("HardSwish", 14, Activation{A::kHardSwish}, kReal),
      Map("Swish", 24, Activation{A::kSwish}, kReal),
      Map("Gelu", 20, Activation{A::kGelu}, kReal),
      Map("Gelu", 20, Activation{A::kGeluTanh}, kReal),
      Map("Softplus", 1, Activation{A::kSoftplus}, kReal),
      Map("Mish", 18, Activation{A::kMish}, kReal),
  };
}

std::vector<Mapping> LayerMappings() {
  using R = Reduce::Kind;
  constexpr PortSet kAllButLengths = 0b11101111;
  return {
      Map("MatMul", 1, MatMul{}, {kFloats, kWords, 9}),
      Map("Gemm", 7, Gemm{}, kReal),
      Map("Conv", 1, Convolution{}, kReal),
      Map("ConvTranspose", 1, Convolution{.transposed = true}, kReal),
      Map("QLinearMatMul", 10, RequantizedMatMul{}, kAny),
      Map("QLinearConv", 10, RequantizedConvolution{}, kAny),
      Map("DynamicQuantizeLinear", 11, DynamicQuantize{}, {SetOf(kF32)}),
      Map("MaxPool", 1, Pool{.kind = Pool::Kind::kMax}, {kFloats, kBytes, 12}),
      Map("AveragePool", 1, Pool{.kind = Pool::Kind::kAverage}, kReal),
      Map("ReduceSum", 1, Reduce{R::kSum}, kSum, kFirst, kRest),
      Map("ReduceMean", 1, Reduce{R::kMean}, kSum, kFirst, kRest),
      Map("ReduceProd", 1, Reduce{R::kProduct}, kSum, kFirst, kRest),
      Map("ReduceL2", 1, Reduce{R::kL2}, kSum, kFirst, kRest),
      Map("ReduceMax", 1, Reduce{R::kMax}, kExtreme, kFirst, kRest),
      Map("ReduceMin", 1, Reduce{R::kMin}, kExtreme, kFirst, kRest),
      Map("ArgMax", 1, ArgExtreme{.largest = true}, {kFloats | kSigned | kBytes}),
      Map("ArgMin", 1, ArgExtreme{.largest = false}, {kFloats | kSigned | kBytes}),
      Map("TopK", 10, TopK{}, {kFloats, kSigned, 11}, kFirst, kRest),
      Map("NonZero", 9, NonZero{}, {kSigned | kBools | SetOf(kF32, kU8)}),
      Map("CumSum", 11, CumulativeSum{}, {kSigned | SetOf(kF32, kF64)}, kFirst),
      Map("Softmax", 1, Softmax{}, kReal),
      Map("LogSoftmax", 1, Softmax{.log = true}, kReal),
      Map("LayerNormalization", 17, LayerNorm{}, kReal),
      Map("RMSNormalization", 23, RmsNorm{}, kReal),
      Map("BatchNormalization", 7, BatchNorm{}, kReal),
      Map("InstanceNormalization", 6, InstanceNorm{}, kReal),
      Map("LSTM", 7, Recurrent{Recurrent::Cell::kLstm}, kReal, kAllButLengths),
      Map("GRU", 7, Recurrent{Recurrent::Cell::kGru}, kReal, kAllButLengths),
      Map("If", 1, If{}, kAny),
      Map("Loop", 1, Loop{}, kAny),
      Map("Scan", 9, Scan{}, kAny),
  };
}

std::vector<Mapping> MovementMappings() {
  constexpr Kernels kReshaping = {kCopy.always, SetOf(kF8E4M3, kF8E5M2), 21};
  constexpr PortSet kSecond = 0b10;
  constexpr PortSet kFirstAndThird = 0b101;
  return {
      Map("Identity", 1, Identity{}, kReshaping),
      Map("Reshape", 5, Reshape{}, kReshaping, kFirst, kRest),
      Map("Flatten", 1, Flatten{}, {kFloats, kCopy.always, 9}),
      Map("Squeeze", 1, Squeeze{}, kCopy, kFirst, kRest),
      Map("Unsqueeze", 1, Unsqueeze{}, kCopy, kFirst, kRest),
      Map("Transpose", 1, Transpose{}, {kCopy.always, kReshaping.later | SetOf(kU4, kI4), 21}),
      Map("DepthToSpace", 1, DepthToSpace{}, {kFloats, SetOf(kU8), 11}),
      Map("SpaceToDepth", 1, DepthToSpace{.inverse = true}, kReal),
      Map("Expand", 8, Broadcast{}, kFill, kFirst, kRest),
      Map("Tile", 6, Tile{}, kFill, kFirst, kRest),
      Map("Pad", 2, Pad{}, {kFloats, kBytes | kWords, 11}, kFirstAndThird, kSecond),
      Map("Shape", 1, ShapeOf{}, kAny),
      Map("Range", 11, Range{}, {SetOf(kF32, kF64, kI16) | kSigned}),
      Map("Slice", 1, Slice{}, kCopy, kFirst, kRest),
      Map("Split", 2, Split{}, kCopy, kFirst, kRest),
      Map("Split", 2, VariadicSplit{}, kCopy, kFirst, kRest),
      Map("Concat", 4, Concat{}, kCopy),
      Map("Gather", 1, Gather{}, kCopy, kFirst, kRest),
      Map("GatherElements", 11, GatherElements{}, kCopy, kFirst, kRest),
      Map("GatherND", 11, GatherNd{}, kCopy, kFirst, kRest),
      Map("ScatterND", 11, ScatterNd{}, kCopy, kFirstAndThird, kSecond),
      Map("Trilu", 14, Triangle{}, {kFloats | kBools | SetOf(kI64)}, kFirst, kRest),
      Map("Resize", 11, Resize{}, {kFloats | kBytes | SetOf(kI32)}, kFirst, 0b1000),
  };
}

// Where two ops share an ONNX type, the first is what it is read as.
struct Tables {
  Tables() {
    for (const auto& list : {ElementwiseMappings(), LayerMappings(), MovementMappings()}) {
      mappings.insert(mappings.end(), list.begin(), list.end());
    }
    for (const Mapping& mapping : mappings) {
      by_type.emplace(mapping.type, &mapping);
      by_name.emplace(mapping.prototype.name(), &mapping);
    }
  }

  std::vector<Mapping> mappings;
  absl::flat_hash_map<absl::string_view, const Mapping*> by_type;
  absl::flat_hash_map<absl::string_view, const Mapping*> by_name;
};

const Tables& GetTables() {
  static const Tables tables;
  return tables;
}

}  // namespace

const Mapping* FindMapping(absl::string_view type) {
  const auto& table = GetTables().by_type;
  const auto found = table.find(type);
  return found == table.end() ? nullptr : found->second;
}

const Mapping* FindMapping(const Op& op) {
  const auto& table = GetTables().by_name;
  const auto found = table.find(op.name());
  const bool same = found != table.end() && found->second->prototype.op_class() == op.op_class();
  return same ? found->second : nullptr;
}

}  // namespace lowbit::onnx
