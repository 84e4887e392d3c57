#include "lowbit/passes/verify/error_rules.h"

#include <cmath>

#include "lowbit/ir/ops/contraction.h"
#include "lowbit/ir/ops/elementwise.h"
#include "lowbit/ir/ops/quantization.h"
#include "lowbit/ir/ops/reduction.h"
#include "lowbit/ir/ops/resize.h"
#include "lowbit/ir/ops/thresholds.h"
#include "lowbit/passes/analysis/accumulator.h"

namespace lowbit {
namespace {

constexpr double kLibraryError = 8 * kUlp;  // Of exp, tanh and the like.
constexpr double kSnappedZero = 0x1p-16;    // Codes by which a rewrite may move a real zero point.
constexpr double kTiny = 1e-37;             // Keeps a divisor from 0.
constexpr double kEstimatedGain = 64;       // By which an op without a rule may amplify errors.

// Operands that say where, how many or which, such as shapes and indices, count as exact.
class ErrorRules {
 public:
  ErrorRules(const ErrorTerms& math, const Op& op, absl::Span<const Approximation> inputs,
             const Tensor& result, int index)
      : math_(math), op_(op), inputs_(inputs), result_{result}, index_(index) {}

  ErrorBound Bound() const {
    if (op_.As<Quantize>()) return OfQuantize();
    if (op_.As<FakeQuantize>()) return OfFakeQuantize();
    if (op_.As<Dequantize>()) return OfDequantize();
    if (op_.As<ScaleShift>()) return OfScaleShift();
    if (const auto* unary = op_.As<Unary>()) return OfUnary(unary->kind);
    if (const auto* binary = op_.As<Binary>()) return OfBinary(*binary);
    if (op_.As<Convert>() && Rounds(op_, in(0).value.element())) return OfStaircase(Error(0), {});
    if (op_.As<Convert>() || op_.As<ShiftCodes>() || op_.As<Clamp>()) return OfSelection();
    if (op_.As<MultiThreshold>()) return OfStaircase(Error(0), {Real(1)});
    if (op_.As<Where>()) return OfWhere();
    if (op_.As<MatMul>() || op_.As<Convolution>()) return OfContraction();
    if (op_.traits().copies) return OfCopy();
    if (const auto* pool = op_.As<Pool>()) return OfPool(*pool);
    if (const auto* reduce = op_.As<Reduce>()) return OfReduce(reduce->kind);
    if (const auto* resize = op_.As<Resize>()) return OfResize(*resize);
    return op_.traits().selects ? OfAnyElement() : Estimate();
  }

 private:
  const Approximation& in(size_t port) const {
    return port < inputs_.size() ? inputs_[port] : absent_;
  }
  Array Zero() const { return math_.Of(Tensor()); }
  Array Real(size_t port) const { return math_.Real(in(port)); }
  Array Size(size_t port) const { return math_.Size(in(port)); }
  Array Error(size_t port) const { return math_.Error(in(port)); }
  Array Absolute(size_t port) const { return math_.Of(in(port).absolute); }
  Array Full(const Array& array, size_t port) const {
    return array.BroadcastTo(in(port).value.extents());
  }
  // The rounding of an operand that is converted to f32.
  double Widening(size_t port) const {
    return in(port).value && !IsLossless(in(port).value.element(), ElementType::kF32) ? kUlp : 0;
  }

  // The op itself, with `data` for operand 0.
  Array Again(const Array& data) const {
    std::vector<Array> others;
    for (const Approximation& input : inputs_.subspan(1)) others.push_back(math_.Of(input.value));
    return data.Apply(op_, others, index_);
  }

  // How far the result moves when operand 0 moves by `error` either way.
  Array Swing(const Array& error, absl::Span<const Array> others, const Array& floor) const {
    if (error.is_zero()) return error;
    const Array result = math_.Real(result_);
    const Array lower = floor.is_zero() ? Real(0) - error : Max(Real(0) - error, floor);
    const auto shift = [&](const Array& x) {
      return (x.Apply(op_, others).As(ElementType::kF32) - result).Abs();
    };
    return Max(shift(lower), shift(Real(0) + error));
  }

  // Constants are rounded by the same kernel whenever that happens, so their ties are no excuse.
  ErrorBound OfStaircase(const Array& error, absl::Span<const Array> others) const {
    const bool fixed = std::ranges::all_of(inputs_, &Approximation::fixed);
    return {0, fixed ? Zero() : Swing(error, others, Zero())};
  }

  // The errors of the grid, and of the division, are charged to x.
  ErrorBound OfQuantize() const {
    const double relative = in(0).relative + in(1).relative + 2 * kUlp;
    const Array factor = Absolute(1) / Max(Size(1), Zero() + kTiny) + relative;
    Array small = Absolute(0);
    const bool rounded_zero = op_.As<Quantize>()->zero_first || IsFloat(result_.value.element());
    if (rounded_zero && in(2).value) small = small + (Error(2) + Size(2) * (2 * kUlp)) * Size(1);
    ErrorBound bound = OfStaircase(Size(0) * factor + small, {Real(1), math_.Of(in(2).value)});
    if (!rounded_zero) bound.absolute = bound.absolute + Absolute(2);
    return bound;
  }

  // One that gives codes.
  ErrorBound OfFakeQuantize() const {
    const Array limits = Error(1) + Error(2) + (Size(1) + Size(2)) * (2 * kUlp);
    return OfStaircase(Error(0) + limits, {Real(1), Real(2), Real(3), Real(4)});
  }

  // Since |q| <= |q - z| + |z|, the stored value's relative error needs no pass over it.
  ErrorBound OfDequantize() const {
    const double storage = in(0).relative + Widening(0);
    Array centered = Absolute(0);
    if (in(2).value) {
      centered = centered + Error(2) + Size(2) * (storage + Widening(2));
      if (IsFloat(in(2).value.element())) centered = centered + kSnappedZero;
    }
    return {storage + in(1).relative + kUlp,
            centered * (Size(1) + Error(1)) + (Real(0) - Real(2)).Abs() * Absolute(1)};
  }

  // Likewise, |x * scale| <= |result| + |shift|.
  ErrorBound OfScaleShift() const {
    ErrorBound product = OfProduct();
    product.relative += Widening(0) + math_.RoundoffOf(result_.value.element());
    return {product.relative, product.absolute + Size(2) * product.relative + Error(2)};
  }

  ErrorBound OfProduct() const {
    const double a = in(0).relative;
    const double b = in(1).relative;
    return {a + b + a * b, Absolute(0) * (Size(1) + Error(1)) + Absolute(1) * (1 + a) * Size(0)};
  }

  ErrorBound OfQuotient() const {
    const Array least = Max(Size(1) - Error(1), Zero() + kTiny);
    const Array absolute = (Absolute(0) + math_.Size(result_) * Absolute(1)) / least;
    if (IsFloat(result_.value.element())) {
      return {(in(0).relative + in(1).relative) * (1 + 2 * in(1).relative), absolute};
    }
    return {0, absolute.is_zero() ? absolute : absolute.Apply(Unary{Unary::Kind::kCeil})};
  }

  // For ops whose result is one of the operands, or follows it one to one.
  ErrorBound OfSelection() const {
    ErrorBound bound = {0, Zero()};
    for (size_t port = 0; port < inputs_.size(); ++port) {
      bound = {std::max(bound.relative, in(port).relative), bound.absolute + Absolute(port)};
    }
    return bound;
  }

  ErrorBound OfUnary(Unary::Kind kind) const {
    using enum Unary::Kind;
    if (Rounds(op_, in(0).value.element())) return OfStaircase(Error(0), {});
    switch (kind) {
      case kIsNan:
        return {0, Zero()};
      case kSin:
      case kCos:
        return {0, Error(0) + kLibraryError};
      case kReciprocal:
        return {kUlp, Error(0) * math_.Size(result_) / Max(Size(0) - Error(0), Zero() + kTiny)};
      case kSqrt:
      case kLog:
        return {kLibraryError, Swing(Error(0), {}, Zero().Number(0))};
      case kExp:
      case kTanh:
      case kSigmoid:
      case kErf:
        return {kLibraryError, Swing(Error(0), {}, Zero())};
      case kAbs:
      case kNegate:
      case kSign:
      case kRelu:
      case kFloor:
      case kCeil:
      case kRound:
      case kNot:
        break;
    }
    return OfSelection();
  }

  ErrorBound OfComparison() const {
    const Array error = Error(0) + Error(1);
    const bool sure = error.is_zero() || (in(0).fixed && in(1).fixed);
    return {0, sure ? Zero() : Below((Real(0) - Real(1)).Abs(), error)};
  }

  ErrorBound OfBinary(const Binary& op) const {
    using enum Binary::Kind;
    switch (op.kind) {
      case kEqual:
      case kLess:
      case kLessEqual:
      case kGreater:
      case kGreaterEqual:
        return OfComparison();
      case kAdd:
      case kSubtract:
        return {0, Error(0) + Error(1)};
      case kMultiply:
        return OfProduct();
      case kDivide:
        return OfQuotient();
      case kPRelu:
        return {in(0).relative + in(1).relative,
                Absolute(0) * Max(Size(1), Zero() + 1) + Size(0) * Absolute(1)};
      case kPower:
        return OfPower();
      case kModulo:
      case kRemainder:
        return {0, Swing(Error(0) + Size(0) * in(1).relative, {Real(1)}, Zero())};
      case kMinimum:
      case kMaximum:
      case kAnd:
      case kOr:
      case kXor:
        break;
    }
    return OfSelection();
  }

  // |a| ^ b is monotone in |a|, and changes with b by the factor log |a|.
  ErrorBound OfPower() const {
    if (!IsFloat(result_.value.element())) return {0, Zero()};
    const Array size = math_.Size(result_);
    const Array base = Max(Size(0), Zero() + kTiny);
    const auto shift = [&](const Array& x) { return (x.Apply(op_, {Real(1)}) - size).Abs(); };
    const Array exponent = size * base.Apply(Unary{Unary::Kind::kLog}).Abs() * Error(1);
    return {kLibraryError,
            Max(shift(Max(Size(0) - Error(0), Zero())), shift(Size(0) + Error(0))) + exponent};
  }

  ErrorBound OfWhere() const {
    Array absolute = Absolute(1) + Absolute(2);
    if (!absolute.is_zero()) {
      const Array zero = Zero().Number(0);
      absolute = math_.Of(in(0).value).Apply(op_, {Absolute(1) + zero, Absolute(2) + zero});
    }
    const Array other = Min((Real(1) - Real(2)).Abs(), Zero() + kUnbounded) + Error(1) + Error(2);
    return {std::max(in(1).relative, in(2).relative), absolute + Absolute(0) * other};
  }

  // An operand less its zero point.
  struct Centered {
    Array size;
    double relative;
    Array absolute;
  };

  Centered Center(size_t port, size_t zero) const {
    return {(Real(port) - Real(zero)).Abs(), in(port).relative,
            Absolute(port) + Error(zero) + Size(zero) * in(port).relative};
  }

  // The same sums again, of magnitudes and errors.
  ErrorBound OfContraction() const {
    const auto* convolution = op_.As<Convolution>();
    const size_t zeros = convolution ? Convolution::kFirstZeroPort : MatMul::kFirstZeroPort;
    const Centered a = Center(0, zeros);
    const Centered b = Center(1, zeros + 1);
    const int64_t length =
        SumLength(op_, in(0).value.type().shape, in(1).value.type().shape).value_or(0);
    const ElementType type = result_.value.element();
    const bool native = IsFloat(type) && type != ElementType::kF64 &&
                        (type != ElementType::kF32 || length <= kLongestNativeSum);
    const double summing = native ? static_cast<double>(length + 1) * kUlp / 2 : 0;

    const Op in_f32 = [&]() -> Op {
      if (!convolution) return MatMul{op_.As<MatMul>()->transpose_a, op_.As<MatMul>()->transpose_b};
      Convolution copy = *convolution;
      copy.type = ElementType::kUnknown;
      return copy;
    }();
    const auto sums = [&](const Array& left, const Array& right) {
      if (left.is_zero() || right.is_zero()) return Zero();
      return Full(left, 0).Apply(in_f32, {Full(right, 1)});
    };
    const double relative = a.relative + b.relative + a.relative * b.relative + summing;
    Array absolute = sums(a.size * relative + a.absolute * (1 + b.relative), b.size) +
                     sums(a.size * (1 + a.relative) + a.absolute, b.absolute);
    if (const size_t bias = Convolution::kBiasPort; convolution && in(bias).value) {
      Ints channels(result_.value.rank() - 1, 1);
      channels[0] = in(bias).value.size();
      const Array error = Error(bias) + Size(bias) * summing;
      if (!error.is_zero()) absolute = absolute + Full(error, bias).Reshaped(channels);
    }
    return {0, absolute};
  }

  // Errors move as the elements do.
  ErrorBound OfCopy() const {
    const auto holds_data = [&](size_t port) {
      return in(port).value && op_.traits().values().contains(static_cast<int>(port));
    };
    ErrorBound bound = {0, Zero()};
    bool uniform = true;
    for (size_t port = 0; port < inputs_.size(); ++port) {
      if (!holds_data(port)) continue;
      bound.relative = std::max(bound.relative, in(port).relative);
      uniform = uniform && Absolute(port).is_uniform();
      if (uniform && in(port).absolute)
        bound.absolute = Max(bound.absolute, Absolute(port).Largest());
    }
    if (uniform) return bound;
    std::vector<Array> others;
    for (size_t port = 1; port < inputs_.size(); ++port) {
      others.push_back(holds_data(port) ? Full(Absolute(port), port) : math_.Of(in(port).value));
    }
    return {bound.relative, Full(Absolute(0), 0).Apply(op_, others, index_)};
  }

  // For an op that may select any element.
  ErrorBound OfAnyElement() const {
    ErrorBound bound = {0, Zero()};
    for (size_t port = 0; port < inputs_.size(); ++port) {
      bound = {std::max(bound.relative, in(port).relative),
               bound.absolute + Absolute(port).Largest()};
    }
    return bound;
  }

  // An extreme moves no more than the element that moves most.
  ErrorBound OfExtreme(const Op& largest) const {
    if (Absolute(0).is_uniform()) return {in(0).relative, Absolute(0).Largest()};
    return {in(0).relative,
            Max(Full(Absolute(0), 0).Apply(largest, {math_.Of(in(1).value)}), Zero())};
  }

  // For sums with weights that are not negative, whose own error is `roundings` ulps.
  ErrorBound OfSum(double roundings) const {
    const double relative = IsFloat(in(0).value.element()) ? roundings * kUlp : 0;
    const Array error = Size(0) * (in(0).relative + relative) + Absolute(0);
    if (error.is_zero()) return {0, error};
    const Array sums = Again(Full(error, 0));
    return {0, relative > 0 ? sums : sums.Apply(Unary{Unary::Kind::kCeil})};
  }

  ErrorBound OfPool(const Pool& op) const {
    if (index_ > 0) return {0, Zero()};
    if (op.kind == Pool::Kind::kMax) return OfExtreme(op_);
    double taps = 0;
    for (const int64_t extent : op.kernel) taps += static_cast<double>(extent);
    return OfSum(taps / 2);
  }

  ErrorBound OfReduce(Reduce::Kind kind) const {
    if (kind == Reduce::Kind::kProduct) return Estimate();
    if (kind != Reduce::Kind::kMax && kind != Reduce::Kind::kMin) return OfSum(1);
    Reduce largest = *op_.As<Reduce>();
    largest.kind = Reduce::Kind::kMax;
    return OfExtreme(largest);
  }

  // Cubic weights may be negative, but their magnitudes add up to less than 2 along each axis.
  ErrorBound OfResize(const Resize& op) const {
    const int rank = in(0).value.rank();
    if (op.mode == Resize::Mode::kLinear) return OfSum(2 * rank);
    return {0, (Error(0) + Size(0) * (4 * rank * kUlp)).Largest() * std::exp2(rank)};
  }

  // Verification gives such an op the same data in both graphs, but its weights may round
  // otherwise.
  ErrorBound Estimate() const {
    if (!IsFloat(result_.value.element())) return {0, Zero()};
    Array error = math_.Size(result_).Largest() * kUlp;
    for (size_t port = 0; port < inputs_.size(); ++port) error = error + Error(port).Largest();
    return {0, error * kEstimatedGain};
  }

  const ErrorTerms& math_;
  const Op& op_;
  absl::Span<const Approximation> inputs_;
  Approximation result_;
  Approximation absent_;
  int index_;
};

}  // namespace

bool HasErrorRule(const Op& op) {
  if (const auto* quantize = op.As<Quantize>()) return quantize->blocks.size == 0;
  if (const auto* dequantize = op.As<Dequantize>()) return dequantize->blocks.size == 0;
  if (const auto* reduce = op.As<Reduce>()) return reduce->kind != Reduce::Kind::kProduct;
  return op.As<FakeQuantize>() || op.As<ScaleShift>() || op.As<Unary>() || op.As<Binary>() ||
         op.As<Convert>() || op.As<ShiftCodes>() || op.As<Clamp>() || op.As<Where>() ||
         op.As<MatMul>() || op.As<Convolution>() || op.As<Pool>() || op.As<Resize>() ||
         op.As<MultiThreshold>() || op.traits().selects;
}

bool Rounds(const Op& op, ElementType data) {
  if (op.As<Quantize>() || op.As<FakeQuantize>() || op.As<MultiThreshold>()) return true;
  if (Roundoff(data) == 0) return false;
  if (const auto* convert = op.As<Convert>()) return Roundoff(convert->type) == 0;
  if (const auto* binary = op.As<Binary>()) return binary->compares();
  const auto* unary = op.As<Unary>();
  using enum Unary::Kind;
  return unary && (unary->kind == kRound || unary->kind == kFloor || unary->kind == kCeil ||
                   unary->kind == kSign);
}

ErrorBound BoundError(const ErrorTerms& math, const Op& op, absl::Span<const Approximation> inputs,
                      const Tensor& result, int index) {
  return ErrorRules(math, op, inputs, result, index).Bound();
}

}  // namespace lowbit
