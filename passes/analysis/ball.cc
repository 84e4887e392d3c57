#include "lowbit/passes/analysis/ball.h"

#include <deque>

#include "lowbit/ir/builder.h"
#include "lowbit/ir/ops/boundary.h"
#include "lowbit/ir/ops/contraction.h"
#include "lowbit/ir/ops/elementwise.h"
#include "lowbit/ir/ops/expansion.h"
#include "lowbit/ir/ops/quantization.h"
#include "lowbit/ir/ops/reduction.h"
#include "lowbit/passes/analysis/accumulator.h"
#include "lowbit/passes/analysis/codes.h"
#include "lowbit/passes/analysis/error_rules.h"
#include "lowbit/passes/analysis/intervals.h"

namespace lowbit {
namespace {

constexpr double kConstantError = 2 * kUlp;
constexpr double kHalfUnderflow = 0x1p-25;  // Half the least f16.
constexpr int64_t kMostScanned = 1 << 14;   // Enough for a zero point in each channel.

// Computes each node as it is added.
class EagerBuilder final : public Builder {
 public:
  explicit EagerBuilder(const BallArithmetic& math) : math_(math) {}

  ValueId Hold(Ball ball) {
    if (!ball.value) return kNoValue;
    types_.push_back(ball.value.type());
    balls_.push_back(std::move(ball));
    return ValueId{static_cast<int32_t>(balls_.size()) - 1};
  }

  Balls Held(ValueSpan values) const {
    Balls balls;
    for (const ValueId value : values) {
      balls.push_back(value == kNoValue ? Ball{.fixed = true} : balls_[Index(value)]);
    }
    return balls;
  }

  Operand operand(ValueId value) const override {
    if (value == kNoValue) return {};
    const Ball& ball = balls_[Index(value)];
    return {&types_[Index(value)], ball.fixed ? &ball.value : nullptr};
  }

 private:
  absl::StatusOr<Values> AddNode(Op op, ValueSpan inputs) override {
    if (const auto* constant = op.As<lowbit::Constant>()) {
      return Values{Hold(math_.OfConstant(constant->value))};
    }
    LOWBIT_ASSIGN_OR_RETURN(Balls results, math_.Apply(op, Held(inputs)));
    Values values;
    for (Ball& result : results) values.push_back(Hold(std::move(result)));
    return values;
  }

  const BallArithmetic& math_;
  std::deque<Ball> balls_;
  std::deque<TensorType> types_;
};

// `op` with f64 sums, if it takes long sums in f32.
template <typename T>
std::optional<Op> Widened(const Op& op, absl::Span<const Ball> inputs) {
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
bool AddsRoundoff(const Op& op, const Ball& input) {
  const ElementType data = input.value.element();
  if (const auto* convert = op.As<Convert>()) return !IsLossless(data, convert->type);
  return !Selects(op) && !Rounds(op, data);
}

bool IsOne(const Ball& ball) {
  return ball.fixed && ball.whole && Magnitude(HullOf(ball.value)) <= 1;
}

// Whether `op` is arithmetic on codes that floats merely carry, and so cannot round.
bool WorksOnCodes(const Op& op, absl::Span<const Ball> inputs, ElementType result) {
  const auto whole = [](const Ball& ball) { return ball.whole || !IsFloat(ball.value.element()); };
  if (inputs.empty() || Roundoff(result) > kUlp || !std::ranges::all_of(inputs, whole))
    return false;
  if (op.As<Convert>()) {
    return inputs[0].whole ? IsInteger(result) : IsLossless(inputs[0].value.element(), result);
  }
  if (op.name() == "multiply") return IsOne(inputs[0]) || IsOne(inputs[1]);
  return Selects(op) || op.name() == "add" || op.name() == "subtract" ||
         (op.As<Binary>() && result == ElementType::kBool);
}

}  // namespace

double Roundoff(ElementType type) {
  if (type == ElementType::kF16) return 0x1p-11 + kUlp;
  if (type == ElementType::kBF16) return 0x1p-8 + kUlp;
  return type == ElementType::kF32 || type == ElementType::kF64 ? kUlp : 0;
}

bool IsBarrier(const Op& op) { return !HasErrorRule(op) && !op.decomposes(); }

Array BallArithmetic::Size(const Ball& ball) const {
  const Array size = Real(ball).Abs();
  return Roundoff(ball.value.element()) > 0 ? Min(size, size.Number(kUnbounded)) : size;
}

Array BallArithmetic::Error(const Ball& ball) const {
  if (ball.relative == 0) return Of(ball.absolute);
  return Size(ball) * ball.relative + Of(ball.absolute);
}

Ball BallArithmetic::OfConstant(Tensor value) const {
  const double roundoff = bounded_ ? Roundoff(value.element()) : 0;
  const bool whole = roundoff == kUlp && value.size() <= kMostScanned && ScanCodes(value);
  return {std::move(value), roundoff > 0 ? kConstantError : 0, {}, true, whole};
}

absl::StatusOr<Ball> BallArithmetic::RoundedTo(ElementType type, const Ball& ball) const {
  return ball.value.element() == type ? ball : ApplyOne(Convert{.type = type}, {ball});
}

absl::StatusOr<Tensors> BallArithmetic::Compute(const Op& op, absl::Span<const Ball> inputs) const {
  std::optional<Op> wide = Widened<MatMul>(op, inputs);
  if (!wide) wide = Widened<Convolution>(op, inputs);
  if (!wide) {
    Tensors values;
    for (const Ball& input : inputs) values.push_back(input.value);
    return evaluator_.Defer(op, values);
  }
  std::vector<Array> operands;
  for (const Ball& input : inputs) operands.push_back(Of(input.value).As(ElementType::kF64));
  const Array sums = operands[0].Apply(*wide, absl::MakeSpan(operands).subspan(1));
  LOWBIT_ASSIGN_OR_RETURN(Tensor result, sums.As(ElementType::kF32).tensor());
  return Tensors{std::move(result)};
}

absl::StatusOr<Balls> BallArithmetic::Decompose(const Op& op, absl::Span<const Ball> inputs) const {
  EagerBuilder builder(*this);
  Values operands;
  for (const Ball& input : inputs) operands.push_back(builder.Hold(input));
  LOWBIT_ASSIGN_OR_RETURN(const Values results, op.Decompose(builder, operands));
  LOWBIT_RETURN_IF_ERROR(builder.status());
  return builder.Held(results);
}

absl::StatusOr<Balls> BallArithmetic::Apply(const Op& op, absl::Span<const Ball> inputs) const {
  if (GivesReals(op)) {
    LOWBIT_ASSIGN_OR_RETURN(const SplitLevels split, Split(op, inputs));
    const ElementType type = op.As<FakeQuantize>()->type;
    LOWBIT_ASSIGN_OR_RETURN(
        Ball result, Join(split, type == ElementType::kUnknown ? inputs[0].value.element() : type));
    return Balls{std::move(result)};
  }
  const bool of_shape = op.As<ShapeOf>() != nullptr;
  if (!HasErrorRule(op) && op.decomposes() && !of_shape) {
    absl::StatusOr<Balls> results = Decompose(op, inputs);
    if (!absl::IsUnimplemented(results.status())) return results;
  }
  LOWBIT_ASSIGN_OR_RETURN(Tensors values, Compute(op, inputs));
  const bool fixed = of_shape || std::ranges::all_of(inputs, &Ball::fixed);
  Balls results;
  for (Tensor& value : values) {
    // Weights stay recipes, and are computed as their layer reads them.
    LOWBIT_ASSIGN_OR_RETURN(value, fixed ? value : evaluator_.Materialize(value));
    const int index = static_cast<int>(results.size());
    Ball& result = results.emplace_back(Ball{.value = value, .fixed = fixed});
    const double roundoff = RoundoffOf(value.element());
    const bool rounds = !inputs.empty() && Rounds(op, inputs[0].value.element());
    const bool exact = roundoff == 0 && !rounds && std::ranges::all_of(inputs, &Ball::exact);
    if (!bounded_ || of_shape || exact || value.size() == 0) continue;

    const bool on_codes = WorksOnCodes(op, inputs, value.element());
    result.whole = Roundoff(value.element()) == kUlp && (on_codes || rounds);
    Balls operands(inputs.begin(), inputs.end());
    for (Ball& operand : operands) operand.relative = on_codes ? 0 : operand.relative;
    ErrorBound bound = BoundError(*this, op, operands, value, index);
    if (!on_codes && (inputs.empty() || AddsRoundoff(op, inputs[0]))) {
      bound.relative += roundoff * (1 + bound.relative);
      if (value.element() == ElementType::kF16 && roundoff > kUlp) {
        bound.absolute = bound.absolute + kHalfUnderflow;
      }
    }
    result.relative = bound.relative;
    if (bound.absolute.is_zero()) continue;
    // A quantizer's bound is read only where the two graphs differ, so it stays a recipe too.
    const Array capped = rounds ? bound.absolute : Min(bound.absolute, Of({}) + kUnbounded);
    LOWBIT_ASSIGN_OR_RETURN(result.absolute,
                            fixed || rounds ? capped.tensor() : capped.Materialize());
  }
  return results;
}

absl::StatusOr<Ball> BallArithmetic::ApplyOne(const Op& op, absl::Span<const Ball> inputs) const {
  LOWBIT_ASSIGN_OR_RETURN(Balls results, Apply(op, inputs));
  return std::move(results.front());
}

absl::StatusOr<SplitLevels> BallArithmetic::Split(const Op& op,
                                                  absl::Span<const Ball> inputs) const {
  const int64_t count = op.As<FakeQuantize>()->levels;
  const auto last = static_cast<double>(count - 1);
  const ElementType type = count <= 256       ? ElementType::kU8
                           : count <= 1 << 16 ? ElementType::kU16
                           : count <= 1 << 24 ? ElementType::kI32
                                              : ElementType::kI64;
  const auto limit = [&](double value) {
    return Ball{Tensor::Scalar(ElementType::kF32, value), 0, {}, true};
  };
  const Ball& low = inputs[3];
  const Ball& high = inputs[4];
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

absl::StatusOr<Ball> BallArithmetic::Join(const SplitLevels& split, ElementType type) const {
  if (split.first.whole) {
    LOWBIT_ASSIGN_OR_RETURN(const Ball levels, RoundedTo(ElementType::kF32, split.levels));
    LOWBIT_ASSIGN_OR_RETURN(const Ball codes, ApplyOne(kAdd, {levels, split.first}));
    return RoundedTo(type, codes);
  }
  LOWBIT_ASSIGN_OR_RETURN(const Ball reals,
                          ApplyOne(ScaleShift{}, {split.levels, split.step, split.first}));
  return RoundedTo(type, reals);
}

}  // namespace lowbit
