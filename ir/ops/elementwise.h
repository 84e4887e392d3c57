// Ops whose result at an index depends on the operands at that index, after NumPy broadcasting.
// Operands share one element type unless noted. Integer arithmetic wraps. Floats narrower than
// f32 are computed in f32 and rounded once.
#pragma once

#include "lowbit/ir/op.h"

namespace lowbit {

// (x). Float to integer truncates; integer to narrower integer wraps; the rest round to nearest
// even.
struct Convert {
  static constexpr absl::string_view kName = "convert";
  static constexpr Traits kTraits = {.elementwise = true, .needs_f32 = true};

  ElementType type = ElementType::kF32;
  bool saturate = true;  // Whether the 8-bit floats saturate.

  FieldList Fields();
  absl::StatusOr<TensorType> Infer(const Operands& in) const;
  std::optional<Interval> Bound(const RangeQuery& in) const;
  std::optional<Dims> InferContents(const Operands& in) const;
};

// (x). Named after its kind: "relu", "is_nan".
struct Unary {
  enum class Kind : uint8_t {
    kAbs,
    kNegate,
    kSign,
    kRelu,
    kFloor,
    kCeil,
    kRound,  // Ties to even.
    kSqrt,
    kReciprocal,
    kExp,
    kLog,
    kSin,
    kCos,
    kTanh,
    kSigmoid,
    kErf,
    kNot,    // Of bool.
    kIsNan,  // Gives bool.
  };

  Kind kind = Kind::kAbs;

  absl::string_view name() const;
  absl::StatusOr<TensorType> Infer(const Operands& in) const;
  std::optional<Interval> Bound(const RangeQuery& in) const;
  Traits traits() const;
};

// (a, b). Named after its kind: "add", "less_equal".
struct Binary {
  enum class Kind : uint8_t {
    kAdd,
    kSubtract,
    kMultiply,
    kDivide,     // Integers truncate.
    kModulo,     // Takes the sign of b.
    kRemainder,  // Takes the sign of a.
    kPower,      // b may have another type.
    kMinimum,
    kMaximum,
    kPRelu,  // a < 0 ? a * b : a
    kEqual,
    kLess,
    kLessEqual,
    kGreater,
    kGreaterEqual,  // These give bool.
    kAnd,
    kOr,
    kXor,  // Of bool.
  };

  Kind kind = Kind::kAdd;

  bool is_arithmetic() const { return kind <= Kind::kDivide; }
  bool compares() const { return kind >= Kind::kEqual && kind <= Kind::kGreaterEqual; }

  absl::string_view name() const;
  absl::StatusOr<TensorType> Infer(const Operands& in) const;
  std::optional<Interval> Bound(const RangeQuery& in) const;
  Traits traits() const;
  std::optional<Dims> InferContents(const Operands& in) const;
};

inline constexpr Unary kNegate{Unary::Kind::kNegate};
inline constexpr Unary kRelu{Unary::Kind::kRelu};
inline constexpr Binary kAdd{Binary::Kind::kAdd};
inline constexpr Binary kSubtract{Binary::Kind::kSubtract};
inline constexpr Binary kMultiply{Binary::Kind::kMultiply};
inline constexpr Binary kDivide{Binary::Kind::kDivide};
inline constexpr Binary kMinimum{Binary::Kind::kMinimum};
inline constexpr Binary kMaximum{Binary::Kind::kMaximum};
inline constexpr Binary kPRelu{Binary::Kind::kPRelu};

// (condition, a, b). a where the bool condition holds, else b.
struct Where {
  static constexpr absl::string_view kName = "where";
  static constexpr Traits kTraits = {
      .data = {1, 2}, .selects = true, .elementwise = true, .homogeneous = true};

  absl::StatusOr<TensorType> Infer(const Operands& in) const;
  std::optional<Dims> InferContents(const Operands& in) const;
};

// (x, [low], [high]). min(max(x, low), high), with scalar bounds.
struct Clamp {
  static constexpr absl::string_view kName = "clamp";
  static constexpr Traits kTraits = Extreme(/*elementwise=*/true, {0}, {1, 2});

  absl::StatusOr<TensorType> Infer(const Operands& in) const;
  std::optional<Interval> Bound(const RangeQuery& in) const;
  absl::StatusOr<Values> Decompose(Builder& builder, ValueSpan inputs) const;
};

// (x, scale, [shift]). x * scale + shift in the type of `scale`. x may hold integers.
struct ScaleShift {
  static constexpr absl::string_view kName = "scale_shift";
  static constexpr Traits kTraits = {.elementwise = true};

  absl::StatusOr<TensorType> Infer(const Operands& in) const;
  absl::StatusOr<Values> Decompose(Builder& builder, ValueSpan inputs) const;
};

// (x). A function of floats that is defined by its decomposition. Named after its kind.
struct Activation {
  enum class Kind : uint8_t {
    kLeakyRelu,    // x < 0 ? alpha * x : x
    kElu,          // x < 0 ? alpha * (exp(x) - 1) : x
    kHardSigmoid,  // clamp(alpha * x + beta, 0, 1)
    kHardSwish,    // x * clamp(x / 6 + 1 / 2, 0, 1)
    kSwish,        // x * sigmoid(alpha * x)
    kGelu,
    kGeluTanh,
    kSoftplus,
    kMish,
  };

  Kind kind = Kind::kLeakyRelu;
  double alpha = 1;
  double beta = 0;

  absl::string_view name() const;
  FieldList Fields();
  absl::StatusOr<TensorType> Infer(const Operands& in) const;
  Traits traits() const {
    return {.elementwise = true,
            .homogeneous = kind == Kind::kLeakyRelu,
            .needs_reals = kind != Kind::kLeakyRelu};
  }
  absl::StatusOr<Values> Decompose(Builder& builder, ValueSpan inputs) const;
};

inline constexpr Activation kLeakyRelu{Activation::Kind::kLeakyRelu};

void AddElementwiseOps(OpRegistry& registry);

}  // namespace lowbit
