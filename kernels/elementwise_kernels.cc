#include "lowbit/kernels/elementwise_kernels.h"

#include "lowbit/ir/ops/quantization.h"
#include "lowbit/kernels/converter.h"
#include "lowbit/kernels/lazy_source.h"
#include "lowbit/kernels/movement_kernels.h"
#include "lowbit/kernels/scalar_loops.h"

namespace lowbit {
namespace {

using enum ElementType;

ElementType ResultElement(const KernelCall& call) { return call.results[0].element; }
ElementType RealType(ElementType type) { return type == kF64 ? kF64 : kF32; }

bool FitsByte(ElementType type) { return IsInteger(type) && BitWidth(type) <= 8; }

// The type in which scalar loops compute `type`.
ElementType ScalarType(ElementType type) {
  if (IsFloat(type)) return RealType(type);
  return type == kU64 ? kU64 : kI64;
}

MapLoop VectorLoop(const Loops& loops, std::optional<Function> function, ElementType working) {
  const std::optional<Native> native = NativeOf(working);
  return function && native ? loops.find_map(*function, *native) : nullptr;
}

// For the functions of three or more operands.
Formula RealFormula(const KernelCall& call, Function function, ElementType real) {
  return {.working = RealType(real),
          .loop = VectorLoop(call.evaluator.loops(), function, RealType(real)),
          .result = ResultElement(call),
          .widens_bytes = real != kF64};
}

absl::StatusOr<Tensor> Map(const KernelCall& call, const Formula& formula,
                           absl::Span<const Tensor> inputs) {
  return MapElements(call.evaluator, formula, inputs, ResultExtents(call));
}

// The operand, or else a value that leaves the arithmetic as it is.
Tensor InputOr(const KernelCall& call, size_t port, double neutral) {
  Tensor input = InputAt(call, port);
  return input ? input : Tensor::Scalar(kF32, neutral);
}

std::optional<Function> FunctionOf(Unary::Kind kind) {
  static constexpr std::pair<Unary::Kind, Function> kFunctions[] = {
      {Unary::Kind::kAbs, Function::kAbs},   {Unary::Kind::kNegate, Function::kNegate},
      {Unary::Kind::kRelu, Function::kRelu}, {Unary::Kind::kFloor, Function::kFloor},
      {Unary::Kind::kCeil, Function::kCeil}, {Unary::Kind::kRound, Function::kRound},
      {Unary::Kind::kSqrt, Function::kSqrt}};
  for (const auto& [known, function] : kFunctions) {
    if (known == kind) return function;
  }
  return std::nullopt;
}

std::optional<Function> FunctionOf(Binary::Kind kind) {
  using Kind = Binary::Kind;
  static constexpr std::pair<Kind, Function> kFunctions[] = {
      {Kind::kAdd, Function::kAdd},           {Kind::kSubtract, Function::kSubtract},
      {Kind::kMultiply, Function::kMultiply}, {Kind::kDivide, Function::kDivide},
      {Kind::kMinimum, Function::kMinimum},   {Kind::kMaximum, Function::kMaximum},
      {Kind::kPRelu, Function::kPRelu},       {Kind::kEqual, Function::kEqual},
      {Kind::kLess, Function::kLess},         {Kind::kLessEqual, Function::kLessEqual},
      {Kind::kAnd, Function::kMinimum},       {Kind::kOr, Function::kMaximum}};
  for (const auto& [known, function] : kFunctions) {
    if (known == kind) return function;
  }
  return std::nullopt;
}

// The narrowest type with vector loops in which `kind` of `type` comes out right.
ElementType VectorType(Binary::Kind kind, ElementType type) {
  if (IsFloat(type)) return RealType(type);
  const bool wraps = kind == kAdd.kind || kind == kSubtract.kind || kind == kMultiply.kind;
  if (BitWidth(type) <= 8 && (wraps || !IsSigned(type))) return kU8;
  if (type == kI16) return kI16;
  return BitWidth(type) <= 32 && (wraps || type != kU32) ? kI32 : ScalarType(type);
}

absl::StatusOr<Tensor> Combine(const KernelCall& call, Binary::Kind kind, const Tensor& a,
                               const Tensor& b) {
  Formula formula = BinaryFormula(call.evaluator.loops(), kind, a.element());
  formula.result = ResultElement(call);
  return Map(call, formula, {a, b});
}

absl::StatusOr<Tensor> ComputeConvert(const Convert& op, const KernelCall& call) {
  return ConvertElements(call.evaluator, call.inputs[0], op.type, op.saturate);
}

absl::StatusOr<Tensor> ComputeUnary(const Unary& op, const KernelCall& call) {
  const Tensor& x = call.inputs[0];
  ElementType working = ScalarType(x.element());
  if (!IsFloat(working)) {
    if (op.kind == kRelu.kind)
      return Combine(call, kMaximum.kind, x, Tensor::Scalar(x.element(), 0));
    if (op.kind >= Unary::Kind::kSqrt && op.kind <= Unary::Kind::kErf) working = kF64;
  }
  MapLoop loop = VectorLoop(call.evaluator.loops(), FunctionOf(op.kind), working);
  if (!loop) loop = ScalarLoop(op.kind, working);
  return Map(call, {.working = working, .loop = loop, .result = ResultElement(call)}, call.inputs);
}

// Where `op` and the pending op before it are one affine function, computes both in its loop.
std::optional<absl::StatusOr<Tensor>> FuseAffine(const Binary& op, const KernelCall& call) {
  const ElementType type = ResultElement(call);
  const bool adds = op.kind == kAdd.kind;
  if (type != RealType(type) || (!adds && op.kind != kMultiply.kind)) return std::nullopt;
  const Formula before =
      BinaryFormula(call.evaluator.loops(), adds ? kMultiply.kind : kSubtract.kind, type);
  const Tensors first = PendingInputs(call.inputs[0], before);
  // Broadcasting a pending result would compute it many times.
  if (first.empty() || call.inputs[0].extents() != ResultExtents(call)) return std::nullopt;
  const Tensor& last = call.inputs[1];
  return adds
             ? Map(call, RealFormula(call, Function::kScaleShift, type), {first[0], first[1], last})
             : Map(call, RealFormula(call, Function::kDequantize, type),
                   {first[0], last, first[1]});
}

absl::StatusOr<Tensor> ComputeBinary(const Binary& op, const KernelCall& call) {
  using Kind = Binary::Kind;
  const Tensor& a = call.inputs[0];
  const Tensor& b = call.inputs[1];
  if (op.kind == Kind::kGreater) return Combine(call, Kind::kLess, b, a);
  if (op.kind == Kind::kGreaterEqual) return Combine(call, Kind::kLessEqual, b, a);
  if (op.kind == Kind::kPower && a.element() != b.element() &&
      (IsFloat(a.element()) || IsFloat(b.element()))) {
    return Map(call, {.working = kF64, .loop = ScalarLoop(op.kind, kF64), .result = a.element()},
               call.inputs);
  }
  if (auto fused = FuseAffine(op, call)) return *std::move(fused);
  return Combine(call, op.kind, a, b);
}

absl::StatusOr<Tensor> ComputeWhere(const Where&, const KernelCall& call) {
  const ElementType type = ResultElement(call);
  if (IsFloat(type) || BitWidth(type) <= 16) {
    Formula formula = RealFormula(call, Function::kWhere, type);
    formula.saturate = false;
    return Map(call, formula, call.inputs);
  }
  return Map(call, {.working = kI64, .loop = WhereOfIntegers, .result = type}, call.inputs);
}

absl::StatusOr<Tensor> ComputeClamp(const Clamp&, const KernelCall& call) {
  Tensor x = call.inputs[0];
  for (const auto& [port, kind] : {std::pair(1, kMaximum.kind), std::pair(2, kMinimum.kind)}) {
    const Tensor bound = InputAt(call, port);
    if (!bound) continue;
    LOWBIT_ASSIGN_OR_RETURN(x, Combine(call, kind, x, bound.Reshaped({})));
  }
  return x;
}

absl::StatusOr<Tensor> ComputeScaleShift(const ScaleShift&, const KernelCall& call) {
  if (!IsFloat(ResultElement(call))) return Unsupported("a scale_shift of integers decomposes");
  return Map(call, RealFormula(call, Function::kScaleShift, ResultElement(call)),
             {call.inputs[0], call.inputs[1], InputOr(call, 2, -0.0)});
}

// Maps (data, scale, zero). An axis of whole blocks is cut in two, so that they broadcast.
absl::StatusOr<Tensor> MapBlocks(const KernelCall& call, const Formula& formula,
                                 const Blocks& blocks, double neutral_zero) {
  Tensor inputs[] = {call.inputs[0], call.inputs[1], InputOr(call, 2, neutral_zero)};
  if (blocks.size == 0) return Map(call, formula, inputs);
  const Ints extents = inputs[0].extents();
  LOWBIT_ASSIGN_OR_RETURN(const int axis, NormalizeAxis(blocks.axis, inputs[0].rank()));
  const int64_t extent = extents[axis];
  for (Tensor& input : inputs) {
    if (input.rank() == 0) continue;
    const bool is_data = &input == inputs;
    if (extent % blocks.size == 0) {
      Ints cut = input.extents();
      if (is_data) cut[axis] /= blocks.size;
      cut.insert(cut.begin() + axis + 1, is_data ? blocks.size : 1);
      input = input.Reshaped(cut);
    } else if (!is_data && input.extents()[axis] > 1) {
      std::vector<Pick::Run> runs;
      for (int64_t i = 0; i < extent; i += blocks.size) {
        runs.push_back({i / blocks.size, 0, std::min(blocks.size, extent - i)});
      }
      LOWBIT_ASSIGN_OR_RETURN(input, PickElements(call.evaluator, input, axis, runs, Tensor()));
    }
  }
  LOWBIT_ASSIGN_OR_RETURN(const Tensor result,
                          MapElements(call.evaluator, formula, inputs, inputs[0].extents()));
  return result.Reshaped(extents);
}

MapOptions::Rounding RoundingOf(Quantize::Rounding rounding) {
  using enum MapOptions::Rounding;
  // In the order of Quantize::Rounding.
  static constexpr MapOptions::Rounding kRoundings[] = {kHalfEven, kHalfUp, kHalfDown, kFloor,
                                                        kCeil,     kDown,   kUp};
  return kRoundings[static_cast<size_t>(rounding)];
}

absl::StatusOr<Tensor> ComputeQuantize(const Quantize& op, const KernelCall& call) {
  const bool gives_codes = !IsFloat(op.type) || BitWidth(op.type) > 8;
  Formula formula = RealFormula(call, gives_codes ? Function::kQuantize : Function::kDivideShift,
                                call.inputs[0].element());
  const Interval codes = op.codes();
  const Interval finite = RangeOf(formula.working);
  formula.options = {.low = std::max(codes.low, finite.low),
                     .high = std::min(codes.high, finite.high),
                     .rounding = RoundingOf(op.rounding),
                     .zero_first = op.zero_first,
                     .bytes = FitsByte(op.type)};
  formula.options.nibbles = formula.options.bytes && BitWidth(op.type) == 4 &&
                            op.rounding == Quantize::Rounding::kHalfEven && !op.zero_first;
  formula.saturate = op.saturate;
  if (formula.working == kF32 && BitWidth(op.type) == 8 && !gives_codes) {
    formula.options.small_float = FloatEncoding(op.type, op.saturate);
    formula.options.bytes = formula.options.small_float != nullptr;
  }
  return MapBlocks(call, formula, op.blocks, -0.0);
}

absl::StatusOr<Tensor> ComputeDequantize(const Dequantize& op, const KernelCall& call) {
  return MapBlocks(call, RealFormula(call, Function::kDequantize, op.type), op.blocks, 0.0);
}

absl::StatusOr<Tensor> ComputeFakeQuantize(const FakeQuantize& op, const KernelCall& call) {
  Formula formula = RealFormula(call, Function::kFakeQuantize, call.inputs[0].element());
  formula.options = {.low = RangeOf(formula.result).low,
                     .high = RangeOf(formula.result).high,
                     .top_level = static_cast<double>(op.levels - 1),
                     .whole = IsInteger(formula.result),
                     .bytes = FitsByte(formula.result)};
  return Map(call, formula, call.inputs);
}

absl::StatusOr<Tensor> ComputeShiftCodes(const ShiftCodes& op, const KernelCall& call) {
  const Tensor& codes = call.inputs[0];
  // The result fits its type, so integers may wrap on the way.
  ElementType type = op.type;
  if (IsFloat(codes.element()) || IsFloat(type)) {
    type = std::max(BitWidth(codes.element()), BitWidth(type)) > 16 ? kF64 : kF32;
  }
  Formula formula =
      BinaryFormula(call.evaluator.loops(), op.negate ? kSubtract.kind : kAdd.kind, type);
  formula.result = op.type;
  const Tensor offset = IsFloat(type) ? Tensor::Scalar(type, static_cast<double>(op.offset))
                                      : Tensor::FromIntegers(formula.working, {}, {op.offset});
  return Map(call, formula, {offset, codes});
}

}  // namespace

Formula BinaryFormula(const Loops& loops, Binary::Kind kind, ElementType type) {
  const ElementType working = VectorType(kind, type);
  if (const MapLoop loop = VectorLoop(loops, FunctionOf(kind), working)) {
    return {.working = working, .loop = loop, .result = type};
  }
  return {.working = ScalarType(type), .loop = ScalarLoop(kind, ScalarType(type)), .result = type};
}

void AddElementwiseKernels(KernelRegistry& registry) {
  AddKernel(registry, ComputeConvert);
  AddKernel(registry, ComputeUnary);
  AddKernel(registry, ComputeBinary);
  AddKernel(registry, ComputeWhere);
  AddKernel(registry, ComputeClamp);
  AddKernel(registry, ComputeScaleShift);
  AddKernel(registry, ComputeQuantize);
  AddKernel(registry, ComputeDequantize);
  AddKernel(registry, ComputeFakeQuantize);
  AddKernel(registry, ComputeShiftCodes);
}

}  // namespace lowbit
