// A computed tensor with a bound on its float error.
#pragma once

#include "lowbit/ir/interval.h"
#include "lowbit/passes/analysis/array.h"

namespace lowbit {

// A computed tensor, and how far each element can be from what exact arithmetic would give:
// relative * |value| + absolute. After a quantizer that is 0, or one step near a tie.
struct Approximation {
  Tensor value;
  double relative = 0;
  Tensor absolute;     // f32. Broadcasts to the value. Null for 0.
  bool fixed = false;  // Whether it depends on nothing but constants and shapes.
  bool whole = false;  // Whether it is an f32 or f64 that is sure to hold whole numbers.

  bool exact() const { return relative == 0 && !absolute; }
};

using Approximations = std::vector<Approximation>;

// Stands for a bound that says nothing. Unlike infinity, it can be multiplied by 0.
inline constexpr double kUnbounded = 1e30;

// The tensors in which bounds are written.
class ErrorTerms {
 public:
  // Bounds make room for no roundoff above `coarsest`, so rounding to a narrower type is a fault
  // like any other.
  ErrorTerms(const Evaluator& evaluator, double coarsest)
      : evaluator_(evaluator), coarsest_(coarsest) {}

  double RoundoffOf(ElementType type) const {
    return Roundoff(type) <= coarsest_ ? Roundoff(type) : kUlp;
  }
  Array Of(const Tensor& tensor) const { return {evaluator_, tensor}; }
  Array Real(const Approximation& approx) const { return Of(approx.value).As(ElementType::kF32); }
  // |value|, but finite.
  Array Size(const Approximation& approx) const {
    const Array size = Real(approx).Abs();
    return Roundoff(approx.value.element()) > 0 ? Min(size, size.Number(kUnbounded)) : size;
  }

  // Broadcasts to the value.
  Array Error(const Approximation& approx) const {
    if (approx.relative == 0) return Of(approx.absolute);
    return Size(approx) * approx.relative + Of(approx.absolute);
  }

 protected:
  const Evaluator& evaluator_;

 private:
  double coarsest_;
};

}  // namespace lowbit
