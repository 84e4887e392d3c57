#include "lowbit/ir/ops/elementwise.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "lowbit/ir/op_registry.h"
#include "lowbit/ir/ops/decomposition.h"
#include "lowbit/ir/ops/inference.h"

namespace lowbit {
namespace {

using B = Binary::Kind;
using U = Unary::Kind;

Dim Compute(B kind, int64_t a, int64_t b) {
  int64_t result = 0;
  switch (kind) {
    case B::kAdd:
      return __builtin_add_overflow(a, b, &result) ? Dim() : result;
    case B::kSubtract:
      return __builtin_sub_overflow(a, b, &result) ? Dim() : result;
    case B::kMultiply:
      return __builtin_mul_overflow(a, b, &result) ? Dim() : result;
    case B::kDivide:
      return b == 0 ? Dim() : a / b;
    case B::kModulo:
    case B::kRemainder:
      return a < 0 || b <= 0 ? Dim() : a % b;
    case B::kMinimum:
      return std::min(a, b);
    case B::kMaximum:
      return std::max(a, b);
    case B::kEqual:
      return a == b ? 1 : 0;
    default:
      return {};
  }
}

// A name stands for an extent, which is never negative.
Dim Compute(B kind, const Dim& a, const Dim& b) {
  if (a.known() && b.known()) return Compute(kind, a.value(), b.value());
  if (a.known() && (kind == B::kAdd || kind == B::kMultiply || kind == B::kEqual)) {
    return Compute(kind, b, a);
  }
  if (b.value() == 0 && (kind == B::kAdd || kind == B::kSubtract)) return a;
  if (b.value() == 1 && (kind == B::kMultiply || kind == B::kDivide)) return a;
  if (a.SameAs(b) && (kind == B::kMinimum || kind == B::kMaximum)) return a;
  if (kind != B::kEqual || a.name().empty()) return {};
  if (a == b) return 1;
  return b.known() && b.value() < 0 ? 0 : Dim();
}

// What is still known of `dim` once it is stored as `type`.
Dim StoredAs(ElementType type, const Dim& dim) {
  if (!dim.known()) return BitWidth(type) >= 32 ? dim : Dim();
  return RangeOf(type).Contains(static_cast<double>(dim.value())) ? dim : Dim();
}

const Dim& Broadcasted(const Dims& list, size_t index) {
  return list[list.size() == 1 ? 0 : index];
}

size_t BroadcastedSize(size_t a, size_t b) { return a == 1 ? b : a; }

ValueId HardSigmoid(Builder& builder, const Arithmetic& f, ValueId x, double alpha, double beta) {
  const ValueId line = f.Apply(B::kAdd, f.Apply(B::kMultiply, x, alpha), beta);
  return builder.Add(Clamp{}, {line, f.Number(0), f.Number(1)});
}

// max(x, 0) + log(1 + exp(-|x|)), which never overflows.
ValueId Softplus(const Arithmetic& f, ValueId x) {
  const ValueId decay = f.Apply(U::kExp, f.Apply(U::kNegate, f.Apply(U::kAbs, x)));
  const ValueId excess = f.Apply(U::kLog, f.Apply(B::kAdd, decay, 1));
  return f.Apply(B::kAdd, f.Apply(U::kRelu, x), excess);
}

ValueId Gelu(const Arithmetic& f, ValueId x, bool approximate) {
  ValueId odd = kNoValue;
  if (approximate) {
    const ValueId cube = f.Apply(B::kMultiply, f.Apply(B::kMultiply, x, x), x);
    const ValueId inner = f.Apply(B::kAdd, x, f.Apply(B::kMultiply, cube, 0.044715));
    const double slope = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
    odd = f.Apply(U::kTanh, f.Apply(B::kMultiply, inner, slope));
  } else {
    odd = f.Apply(U::kErf, f.Apply(B::kDivide, x, std::numbers::sqrt2));
  }
  return f.Apply(B::kMultiply, f.Apply(B::kMultiply, x, f.Apply(B::kAdd, odd, 1)), 0.5);
}

ValueId Activate(const Activation& op, Builder& builder, const Arithmetic& f, ValueId x) {
  using enum Activation::Kind;
  switch (op.kind) {
    case kLeakyRelu:
      return f.Apply(B::kPRelu, x, op.alpha);
    case kElu: {
      const ValueId decay = f.Apply(B::kSubtract, f.Apply(U::kExp, x), 1);
      const ValueId negative = f.Apply(B::kMultiply, decay, op.alpha);
      return f.Choose(f.Apply(B::kLess, x, 0), negative, x);
    }
    case kHardSigmoid:
      return HardSigmoid(builder, f, x, op.alpha, op.beta);
    case kHardSwish:
      return f.Apply(B::kMultiply, x, HardSigmoid(builder, f, x, 1.0 / 6, 0.5));
    case kSwish: {
      const ValueId scaled = op.alpha == 1 ? x : f.Apply(B::kMultiply, x, op.alpha);
      return f.Apply(B::kMultiply, x, f.Apply(U::kSigmoid, scaled));
    }
    case kGelu:
    case kGeluTanh:
      return Gelu(f, x, op.kind == kGeluTanh);
    case kSoftplus:
      return Softplus(f, x);
    case kMish:
      break;
  }
  return f.Apply(B::kMultiply, x, f.Apply(U::kTanh, Softplus(f, x)));
}

Interval Truncated(const Interval& x) {
  return Rising(x, [](double end) { return std::trunc(end); });
}

// For a function that a library computes to within a few ulps of each result.
Interval Approximate(const Interval& range, ElementType type) {
  return {WithRoundoff(range, type, 8, std::abs(range.low)).low,
          WithRoundoff(range, type, 8, std::abs(range.high)).high};
}

}  // namespace

FieldList Convert::Fields() { return {{"type", &type}, {"saturate", &saturate}}; }

absl::StatusOr<TensorType> Convert::Infer(const Operands& in) const {
  LOWBIT_RETURN_IF_ERROR(in.Expect(1));
  if (type == ElementType::kUnknown) return Invalid("needs a type");
  return TensorType{type, in.shape(0)};
}

std::optional<Dims> Convert::InferContents(const Operands& in) const {
  std::optional<Dims> contents = in.Contents(0);
  if (!contents) return std::nullopt;
  for (Dim& dim : *contents) dim = StoredAs(type, dim);
  return contents;
}

absl::string_view Unary::name() const {
  static constexpr absl::string_view kNames[] = {
      "abs", "negate", "sign", "relu", "floor", "ceil",    "round", "sqrt", "reciprocal",
      "exp", "log",    "sin",  "cos",  "tanh",  "sigmoid", "erf",   "not",  "is_nan"};
  return kNames[static_cast<int>(kind)];
}

absl::StatusOr<TensorType> Unary::Infer(const Operands& in) const {
  LOWBIT_RETURN_IF_ERROR(in.Expect(1));
  LOWBIT_RETURN_IF_ERROR(ExpectElements(in, 0, kind == Kind::kNot ? kBools : kNumbers));
  return TensorType{kind >= Kind::kNot ? ElementType::kBool : in.element(0), in.shape(0)};
}

absl::string_view Binary::name() const {
  static constexpr absl::string_view kNames[] = {
      "add",        "subtract", "multiply",      "divide", "modulo", "remainder",
      "power",      "minimum",  "maximum",       "prelu",  "equal",  "less",
      "less_equal", "greater",  "greater_equal", "and",    "or",     "xor"};
  return kNames[static_cast<int>(kind)];
}

absl::StatusOr<TensorType> Binary::Infer(const Operands& in) const {
  LOWBIT_RETURN_IF_ERROR(in.Expect(2));
  for (int port = 0; port < 2 && kind != Kind::kEqual; ++port) {
    LOWBIT_RETURN_IF_ERROR(ExpectElements(in, port, kind >= Kind::kAnd ? kBools : kNumbers));
  }
  LOWBIT_ASSIGN_OR_RETURN(const ElementType element,
                          CommonElement(in, {0, kind == Kind::kPower ? 0 : 1}));
  LOWBIT_ASSIGN_OR_RETURN(Shape shape, BroadcastOperands(in));
  return TensorType{kind >= Kind::kEqual ? ElementType::kBool : element, std::move(shape)};
}

std::optional<Dims> Binary::InferContents(const Operands& in) const {
  const std::optional<Dims> a = in.Contents(0);
  const std::optional<Dims> b = in.Contents(1);
  // A Dim cannot hold the upper half of u64.
  if (!a || !b || in.element(0) == ElementType::kU64) return std::nullopt;
  Dims contents(BroadcastedSize(a->size(), b->size()));
  for (size_t i = 0; i < contents.size(); ++i) {
    contents[i] = StoredAs(in.element(0), Compute(kind, Broadcasted(*a, i), Broadcasted(*b, i)));
  }
  return contents;
}

absl::StatusOr<TensorType> Where::Infer(const Operands& in) const {
  LOWBIT_RETURN_IF_ERROR(in.Expect(3));
  LOWBIT_RETURN_IF_ERROR(ExpectElements(in, 0, kBools));
  LOWBIT_ASSIGN_OR_RETURN(const ElementType element, CommonElement(in, {1, 2}));
  LOWBIT_ASSIGN_OR_RETURN(Shape shape, BroadcastOperands(in));
  return TensorType{element, std::move(shape)};
}

std::optional<Dims> Where::InferContents(const Operands& in) const {
  const std::optional<Dims> condition = in.Contents(0);
  const std::optional<Dims> a = in.Contents(1);
  const std::optional<Dims> b = in.Contents(2);
  if (!condition || !a || !b) return std::nullopt;
  Dims contents(BroadcastedSize(condition->size(), BroadcastedSize(a->size(), b->size())));
  for (size_t i = 0; i < contents.size(); ++i) {
    const Dim& holds = Broadcasted(*condition, i);
    if (holds.known()) contents[i] = Broadcasted(holds.value() != 0 ? *a : *b, i);
  }
  return contents;
}

absl::StatusOr<TensorType> Clamp::Infer(const Operands& in) const {
  LOWBIT_RETURN_IF_ERROR(in.Expect(1, 2));
  LOWBIT_RETURN_IF_ERROR(ExpectElements(in, 0, kNumbers));
  LOWBIT_RETURN_IF_ERROR(ExpectScalar(in, 1));
  LOWBIT_RETURN_IF_ERROR(ExpectScalar(in, 2));
  LOWBIT_ASSIGN_OR_RETURN(const ElementType element, CommonElement(in, {0, 1, 2}));
  return TensorType{element, in.shape(0)};
}

absl::StatusOr<Values> Clamp::Decompose(Builder& builder, ValueSpan inputs) const {
  ValueId x = inputs[0];
  for (const int port : {1, 2}) {
    const ValueId bound = AsScalar(builder, Optional(inputs, port));
    if (bound != kNoValue) x = builder.Add(port == 1 ? kMaximum : kMinimum, {x, bound});
  }
  return Finish(builder, x);
}

absl::StatusOr<TensorType> ScaleShift::Infer(const Operands& in) const {
  LOWBIT_RETURN_IF_ERROR(in.Expect(2, 1));
  LOWBIT_RETURN_IF_ERROR(ExpectElements(in, 0, kNumbers));
  LOWBIT_RETURN_IF_ERROR(ExpectElements(in, 1, kFloats));
  LOWBIT_ASSIGN_OR_RETURN(const ElementType element, CommonElement(in, {1, 2}));
  LOWBIT_ASSIGN_OR_RETURN(Shape shape, BroadcastOperands(in));
  return TensorType{element, std::move(shape)};
}

absl::StatusOr<Values> ScaleShift::Decompose(Builder& builder, ValueSpan inputs) const {
  const ElementType type = builder.element(inputs[1]);
  const Arithmetic f(builder, type);
  const ValueId x = f.Widen(inputs[0]);
  const ValueId scaled = f.Apply(B::kMultiply, x, f.Widen(inputs[1]));
  return f.Finish(f.Apply(B::kAdd, scaled, f.Widen(Optional(inputs, 2))), type);
}

absl::string_view Activation::name() const {
  static constexpr absl::string_view kNames[] = {"leaky_relu", "elu",      "hard_sigmoid",
                                                 "hard_swish", "swish",    "gelu",
                                                 "gelu_tanh",  "softplus", "mish"};
  return kNames[static_cast<int>(kind)];
}

FieldList Activation::Fields() { return {{"alpha", &alpha}, {"beta", &beta}}; }

absl::StatusOr<TensorType> Activation::Infer(const Operands& in) const {
  LOWBIT_RETURN_IF_ERROR(in.Expect(1));
  LOWBIT_RETURN_IF_ERROR(ExpectElements(in, 0, kFloats));
  return in.type(0);
}

absl::StatusOr<Values> Activation::Decompose(Builder& builder, ValueSpan inputs) const {
  const ElementType type = builder.element(inputs[0]);
  const Arithmetic f(builder, type);
  return f.Finish(Activate(*this, builder, f, f.Widen(inputs[0])), type);
}

Traits Unary::traits() const {
  if (kind == U::kRelu) return Extreme(/*elementwise=*/true);
  return {.elementwise = true,
          .homogeneous = kind == U::kAbs || kind == U::kNegate,
          .needs_reals = kind != U::kNegate};
}

Traits Binary::traits() const {
  if (kind == B::kMinimum || kind == B::kMaximum) return Extreme(/*elementwise=*/true, {0, 1});
  if (kind == B::kPRelu) return {.elementwise = true, .homogeneous = true};
  return {.data = {0, 1},
          .elementwise = true,
          .monotone = kind == B::kAdd,
          .homogeneous = kind == B::kAdd || kind == B::kSubtract};
}

std::optional<Interval> Unary::Bound(const RangeQuery& in) const {
  using enum Unary::Kind;
  const Interval x = in[0];
  switch (kind) {
    case kAbs:
      return Absolute(x);
    case kNegate:
      return Interval{} - x;
    case kSign:
      return Outwards(Clamped(x, Interval{-1, 1}));
    case kRelu:
      return Larger(x, {});
    case kFloor:
    case kCeil:
    case kRound:
      return Outwards(x);
    case kSqrt:
      return Rising(Larger(x, {}), [](double end) { return std::sqrt(end); });
    case kReciprocal:
      return Interval{1, 1} / x;
    case kExp:
      return Larger(Approximate(Rising(x, [](double end) { return std::exp(end); }), in.type), {});
    case kLog:
      return Approximate(Rising(Larger(x, {}), [](double end) { return std::log(end); }), in.type);
    case kTanh:
      return Approximate(Rising(x, [](double end) { return std::tanh(end); }), in.type);
    case kErf:
      return Approximate(Rising(x, [](double end) { return std::erf(end); }), in.type);
    case kSigmoid:
      return Clamped(
          Approximate(Rising(x, [](double end) { return 1 / (1 + std::exp(-end)); }), in.type),
          {0, 1});
    case kSin:
    case kCos:
      return Approximate({-1, 1}, in.type);
    case kNot:
    case kIsNan:
      return Interval{0, 1};
  }
  return std::nullopt;
}

std::optional<Interval> Binary::Bound(const RangeQuery& in) const {
  using enum Binary::Kind;
  const Interval a = in[0];
  const Interval b = in[1];
  const bool squares = &in.operands.type(0) == &in.operands.type(1);  // One value, read twice.
  switch (kind) {
    case kAdd:
      return a + b;
    case kSubtract:
      return a - b;
    case kMultiply:
      return squares ? Absolute(a) * Absolute(a) : a * b;
    case kDivide:
      return IsInteger(in.type) ? Truncated(a / b) : a / b;
    case kModulo:
      return Hull(b, 0);
    case kRemainder:
      return Hull(a, 0);
    case kPower:
      return b == Interval{2, 2} ? Approximate(Absolute(a) * Absolute(a), in.type) : kAnyNumber;
    case kMinimum:
      return Smaller(a, b);
    case kMaximum:
      return Larger(a, b);
    case kPRelu:
      return Hull(Larger(a, {}), Smaller(a, {}) * b);
    case kEqual:
    case kLess:
    case kLessEqual:
    case kGreater:
    case kGreaterEqual:
    case kAnd:
    case kOr:
    case kXor:
      return Interval{0, 1};
  }
  return std::nullopt;
}

std::optional<Interval> Convert::Bound(const RangeQuery& in) const {
  return IsInteger(type) ? Truncated(in[0]) : in[0];
}

std::optional<Interval> Clamp::Bound(const RangeQuery& in) const {
  const Interval raised = in.operands.has(1) ? Larger(in[0], in[1]) : in[0];
  return in.operands.has(2) ? Smaller(raised, in[2]) : raised;
}

void AddElementwiseOps(OpRegistry& registry) {
  registry.AddAll({Convert{}, Where{}, Clamp{}, ScaleShift{}});
  registry.AddKinds<Unary>(Unary::Kind::kIsNan);
  registry.AddKinds<Binary>(Binary::Kind::kXor);
  registry.AddKinds<Activation>(Activation::Kind::kMish);
}

}  // namespace lowbit
