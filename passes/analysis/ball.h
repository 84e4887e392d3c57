// Computing with a running bound on float error.
#pragma once

#include <vector>

#include "lowbit/passes/analysis/array.h"

namespace lowbit {

// A computed tensor, and how far each element can be from what exact arithmetic would give:
// relative * |value| + absolute. After a quantizer that is 0, or one step near a tie.
struct Ball {
  Tensor value;
  double relative = 0;
  Tensor absolute;     // f32. Broadcasts to the value. Null for 0.
  bool fixed = false;  // Whether it depends on nothing but constants and shapes.
  bool whole = false;  // Whether it is an f32 or f64 that is sure to hold whole numbers.

  bool exact() const { return relative == 0 && !absolute; }
};

using Balls = std::vector<Ball>;

// One unit in the last place of an f32. Bounds are computed in f32, so f64 gets no less.
inline constexpr double kUlp = 0x1p-23;
// Stands for a bound that says nothing. Unlike infinity, it can be multiplied by 0.
inline constexpr double kUnbounded = 1e30;

// The relative error of rounding a result to `type`. 0 for integers and 8-bit floats: codes.
double Roundoff(ElementType type);

// Whether no rule follows errors through `op`: BallArithmetic only estimates them.
bool IsBarrier(const Op& op);

// A real FakeQuantize as the two steps that it is.
struct SplitLevels {
  Ball levels;
  Ball step;
  Ball first;
};

class BallArithmetic {
 public:
  // Unless `bounded`, it gives the same values but no bounds. These make room for no roundoff above
  // `coarsest`, so rounding to a narrower type is a fault like any other.
  BallArithmetic(const Evaluator& evaluator, bool bounded, double coarsest)
      : evaluator_(evaluator), bounded_(bounded), coarsest_(coarsest) {}

  double RoundoffOf(ElementType type) const {
    return Roundoff(type) <= coarsest_ ? Roundoff(type) : kUlp;
  }

  // A constant may have been derived, and rounded to f32, a few times over.
  Ball OfConstant(Tensor value) const;

  absl::StatusOr<Ball> RoundedTo(ElementType type, const Ball& ball) const;

  // Unimplemented if the op has no kernel. Long float sums are taken in f64 and rounded once,
  // since the worst case of an f32 sum would excuse real faults.
  absl::StatusOr<Balls> Apply(const Op& op, absl::Span<const Ball> inputs) const;
  absl::StatusOr<Ball> ApplyOne(const Op& op, absl::Span<const Ball> inputs) const;

  // `op` is a FakeQuantize. Its result is levels * step + first.
  absl::StatusOr<SplitLevels> Split(const Op& op, absl::Span<const Ball> inputs) const;
  absl::StatusOr<Ball> Join(const SplitLevels& split, ElementType type) const;

  Array Of(const Tensor& tensor) const { return {evaluator_, tensor}; }
  Array Real(const Ball& ball) const { return Of(ball.value).As(ElementType::kF32); }
  Array Size(const Ball& ball) const;   // |value|, but finite.
  Array Error(const Ball& ball) const;  // Broadcasts to the value.

 private:
  absl::StatusOr<Balls> Decompose(const Op& op, absl::Span<const Ball> inputs) const;
  absl::StatusOr<Tensors> Compute(const Op& op, absl::Span<const Ball> inputs) const;

  const Evaluator& evaluator_;
  bool bounded_;
  double coarsest_;
};

}  // namespace lowbit
