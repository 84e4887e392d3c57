#include "lowbit/passes/verify/error_arithmetic.h"

#include <deque>

#include "lowbit/ir/builder.h"
#include "lowbit/ir/ops/boundary.h"
#include "lowbit/ir/ops/contraction.h"
#include "lowbit/ir/ops/elementwise.h"
#include "lowbit/ir/ops/expansion.h"
#include "lowbit/ir/ops/quantization.h"
#include "lowbit/passes/analysis/accumulator.h"
#include "lowbit/passes/quantization/elements.h"
#include "lowbit/passes/verify/error_rules.h"

namespace lowbit {
namespace {

constexpr double kConstantError = 2 * kUlp;
constexpr double kHalfUnderflow = 0x1p-25;  // Half the least f16.
constexpr int64_t kMostScanned = 1 << 14;   // Enough for a zero point in each channel.

// Computes each node as it is added.
class EagerBuilder final : public Builder {
 public:
  explicit EagerBuilder(const ErrorArithmetic& math) : math_(math) {}

  ValueId Hold(Approximation approx) {
    if (!approx.value) return kNoValue;
    types_.push_back(approx.value.type());
    held_.push_back(std::move(approx));
    return ValueId{static_cast<int32_t>(held_.size()) - 1};
  }

  Approximations Held(ValueSpan values) const {
    Approximations list;
    for (const ValueId value : values) {
      list.push_back(value == kNoValue ? Approximation{.fixed = true} : held_[Index(value)]);
    }
    return list;
  }

  Operand operand(ValueId value) const override {
    if (value == kNoValue) return {};
    const Approximation& approx = held_[Index(value)];
    return {&types_[Index(value)], approx.fixed ? &approx.value : nullptr};
  }

 private:
  absl::StatusOr<Values> AddNode(Op op, ValueSpan inputs) override {
    if (const auto* constant = op.As<lowbit::Constant>()) {
      return Values{Hold(math_.OfConstant(constant->value))};
    }
    LOWBIT_ASSIGN_OR_RETURN(Approximations results, math_.Apply(op, Held(inputs)));
    Values values;
    for (Approximation& result : results) values.push_back(Hold(std::move(result)));
    return values;
  }

  const ErrorArithmetic& math_;
  std::deque<Approximation> held_;
  std::deque<TensorType> types_;
};

// `op` with f64 sums, if it takes long sums in f32.
template <typename T>
std::optional<Op> Widened(const Op& op, absl::Span<const Approximation> inputs) {
  const T* contraction = op.As<T>();
  if (contraction == nullptr) return std::nullopt;
  const TensorType a = inputs[0].value.type();
  const ElementType type =
      contraction->type == ElementType::kUnknown ? a.element : contraction->type;
  if (type != ElementType::kF32 ||
      SumLength(op, a.shape, inputs[1].value.type().shape) <= kLongestNativeSum) {
    return std::nullopt;
  }
  T wide = *contraction;
  wide.type = ElementType::kUnknown;
  return wide;
}

bool GivesReals(const Op& op) {
  return op.As<FakeQuantize>() && !IsInteger(op.As<FakeQuantize>()->type);
}

// Whether the result is rounded to its type, and is not just one of the operands or a whole number.
bool AddsRoundoff(const Op& op, const Approximation& input) {
  const ElementType data = input.value.element();
  if (const auto* convert = op.As<Convert>()) return !IsLossless(data, convert->type);
  return !op.traits().selects && !Rounds(op, data);
}

bool IsOne(const Approximation& approx) {
  return approx.fixed && approx.whole && Magnitude(HullOf(approx.value)) <= 1;
}

// Whether `op` is arithmetic on codes that floats merely carry, and so cannot round.
bool WorksOnCodes(const Op& op, absl::Span<const Approximation> inputs, ElementType result) {
  const auto whole = [](const Approximation& approx) {
    return approx.whole || !IsFloat(approx.value.element());
  };
  if (inputs.empty() || Roundoff(result) > kUlp || !std::ranges::all_of(inputs, whole))
    return false;
  if (op.As<Convert>()) {
    return inputs[0].whole ? IsInteger(result) : IsLossless(inputs[0].value.element(), result);
  }
  if (op.Is(kMultiply)) return IsOne(inputs[0]) || IsOne(inputs[1]);
  return op.traits().selects || op.Is(kAdd) || op.Is(kSubtract) ||
         (op.As<Binary>() && result == ElementType::kBool);
}

}  // namespace

bool IsBarrier(const Op& op) { return !HasErrorRule(op) && !op.decomposes(); }

Approximation ErrorArithmetic::OfConstant(Tensor value) const {
  const double roundoff = bounded_ ? Roundoff(value.element()) : 0;
  const bool whole = roundoff == kUlp && value.size() <= kMostScanned && ScanCodes(value);
  return {std::move(value), roundoff > 0 ? kConstantError : 0, {}, true, whole};
}

absl::StatusOr<Approximation> ErrorArithmetic::RoundedTo(ElementType type,
                                                         const Approximation& approx) const {
  return approx.value.element() == type ? approx : ApplyOne(Convert{.type = type}, {approx});
}

absl::StatusOr<Tensors> ErrorArithmetic::Compute(const Op& op,
                                                 absl::Span<const Approximation> inputs) const {
  std::optional<Op> wide = Widened<MatMul>(op, inputs);
  if (!wide) wide = Widened<Convolution>(op, inputs);
  if (!wide) {
    Tensors values;
    for (const Approximation& input : inputs) values.push_back(input.value);
    return evaluator_.Defer(op, values);
  }
  std::vector<Array> operands;
  for (const Approximation& input : inputs)
    operands.push_back(Of(input.value).As(ElementType::kF64));
  const Array sums = operands[0].Apply(*wide, absl::MakeSpan(operands).subspan(1));
  LOWBIT_ASSIGN_OR_RETURN(Tensor result, sums.As(ElementType::kF32).tensor());
  return Tensors{std::move(result)};
}

absl::StatusOr<Approximations> ErrorArithmetic::Decompose(
    const Op& op, absl::Span<const Approximation> inputs) const {
  EagerBuilder builder(*this);
  Values operands;
  for (const Approximation& input : inputs) operands.push_back(builder.Hold(input));
  LOWBIT_ASSIGN_OR_RETURN(const Values results, op.Decompose(builder, operands));
  LOWBIT_RETURN_IF_ERROR(builder.status());
  return builder.Held(results);
}

absl::StatusOr<Approximations> ErrorArithmetic::Apply(
    const Op& op, absl::Span<const Approximation> inputs) const {
  if (GivesReals(op)) {
    LOWBIT_ASSIGN_OR_RETURN(const SplitLevels split, Split(op, inputs));
    const ElementType type = op.As<FakeQuantize>()->type;
    LOWBIT_ASSIGN_OR_RETURN(
        Approximation result,
        Join(split, type == ElementType::kUnknown ? inputs[0].value.element() : type));
    return Approximations{std::move(result)};
  }
  const bool of_shape = op.As<ShapeOf>() != nullptr;
  if (!HasErrorRule(op) && op.decomposes() && !of_shape) {
    absl::StatusOr<Approximations> results = Decompose(op, inputs);
    if (!absl::IsUnimplemented(results.status())) return results;
  }
  LOWBIT_ASSIGN_OR_RETURN(Tensors values, Compute(op, inputs));
  const bool fixed = of_shape || std::ranges::all_of(inputs, &Approximation::fixed);
  Approximations results;
  for (Tensor& value : values) {
    // Weights stay lazy, and are computed as their layer reads them.
    LOWBIT_ASSIGN_OR_RETURN(value, fixed ? value : evaluator_.Materialize(value));
    const int index = static_cast<int>(results.size());
    Approximation& result = results.emplace_back(Approximation{.value = value, .fixed = fixed});
    const double roundoff = RoundoffOf(value.element());
    const bool rounds = !inputs.empty() && Rounds(op, inputs[0].value.element());
    const bool exact =
        roundoff == 0 && !rounds && std::ranges::all_of(inputs, &Approximation::exact);
    if (!bounded_ || of_shape || exact || value.size() == 0) continue;

    const bool on_codes = WorksOnCodes(op, inputs, value.element());
    result.whole = Roundoff(value.element()) == kUlp && (on_codes || rounds);
    Approximations operands(inputs.begin(), inputs.end());
    for (Approximation& operand : operands) operand.relative = on_codes ? 0 : operand.relative;
    ErrorBound bound = BoundError(*this, op, operands, value, index);
    if (!on_codes && (inputs.empty() || AddsRoundoff(op, inputs[0]))) {
      bound.relative += roundoff * (1 + bound.relative);
      if (value.element() == ElementType::kF16 && roundoff > kUlp) {
        bound.absolute = bound.absolute + kHalfUnderflow;
      }
    }
    result.relative = bound.relative;
    if (bound.absolute.is_zero()) continue;
    // A quantizer's bound is read only where the two graphs differ, so it stays lazy too.
    const Array capped = rounds ? bound.absolute : Min(bound.absolute, Of({}) + kUnbounded);
    LOWBIT_ASSIGN_OR_RETURN(result.absolute,
                            fixed || rounds ? capped.tensor() : capped.Materialize());
  }
  return results;
}

absl::StatusOr<Approximation> ErrorArithmetic::ApplyOne(
    const Op& op, absl::Span<const Approximation> inputs) const {
  LOWBIT_ASSIGN_OR_RETURN(Approximations results, Apply(op, inputs));
  return std::move(results.front());
}

absl::StatusOr<SplitLevels> ErrorArithmetic::Split(const Op& op,
                                                   absl::Span<const Approximation> inputs) const {
  const int64_t count = op.As<FakeQuantize>()->levels;
  const auto last = static_cast<double>(count - 1);
  const ElementType type = count <= 256       ? ElementType::kU8
                           : count <= 1 << 16 ? ElementType::kU16
                           : count <= 1 << 24 ? ElementType::kI32
                                              : ElementType::kI64;
  const auto limit = [&](double value) {
    return Approximation{Tensor::Scalar(ElementType::kF32, value), 0, {}, true};
  };
  const Approximation& low = inputs[3];
  const Approximation& high = inputs[4];
  const bool fixed = low.fixed && high.fixed;
  SplitLevels split = {.step = {.fixed = fixed}, .first = {.fixed = fixed}};
  LOWBIT_ASSIGN_OR_RETURN(split.levels,
                          ApplyOne(FakeQuantize{count, type},
                                   {inputs[0], inputs[1], inputs[2], limit(0), limit(last)}));
  const Array step = (Real(high) - Real(low)) / Real(low).Number(last);
  LOWBIT_ASSIGN_OR_RETURN(split.step.value, step.Materialize());
  LOWBIT_ASSIGN_OR_RETURN(split.first.value, Real(low).Materialize());
  if (!bounded_) return split;
  // Such limits make the levels codes, which a later op decodes.
  split.first.whole = low.whole && high.whole && HullOf(split.step.value) == Interval{1, 1};
  if (split.first.whole) return split;

  // Lowering snaps a zero point that is whole to within the rounding of the limits.
  const Array zero = Size(low) / Max(step.Abs(), step.Number(1 / kUnbounded));
  const Array distance = (zero - zero.Apply(Unary{Unary::Kind::kRound})).Abs();
  const Array reach = zero * (2 * RoundoffOf(low.value.element())) + 0x1p-15;
  const Array snap = distance * Below(distance, reach) * step.Abs();
  // As |high| <= |low| + |high - low|, the limits' relative errors need no pass over the levels.
  split.step.relative = std::max(low.relative, high.relative) + kUlp;
  const Array first =
      snap + Size(low) * (2 * split.step.relative) + Of(low.absolute) + Of(high.absolute);
  LOWBIT_ASSIGN_OR_RETURN(split.first.absolute, first.Materialize());
  return split;
}

absl::StatusOr<Approximation> ErrorArithmetic::Join(const SplitLevels& split,
                                                    ElementType type) const {
  if (split.first.whole) {
    LOWBIT_ASSIGN_OR_RETURN(const Approximation levels, RoundedTo(ElementType::kF32, split.levels));
    LOWBIT_ASSIGN_OR_RETURN(const Approximation codes, ApplyOne(kAdd, {levels, split.first}));
    return RoundedTo(type, codes);
  }
  LOWBIT_ASSIGN_OR_RETURN(const Approximation reals,
                          ApplyOne(ScaleShift{}, {split.levels, split.step, split.first}));
  return RoundedTo(type, reals);
}

}  // namespace lowbit
