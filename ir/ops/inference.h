// What the Infer and Move methods of ops share. Checks pass where a type is unknown or an optional
// operand is left out.
#pragma once

#include "lowbit/ir/ops/window.h"

namespace lowbit {

inline bool IsNumber(ElementType type) { return IsInteger(type) || IsFloat(type); }

struct TypeSet {
  bool (*contains)(ElementType);
  absl::string_view name;
};

inline constexpr TypeSet kNumbers{IsNumber, "numbers"};
inline constexpr TypeSet kFloats{IsFloat, "floats"};
inline constexpr TypeSet kIntegers{IsInteger, "integers"};
inline constexpr TypeSet kBools{[](ElementType type) { return type == ElementType::kBool; },
                                "bool"};

absl::Status ExpectElements(const Operands& in, int port, const TypeSet& types);
// The same for a type attribute, which must be known.
absl::Status ExpectType(ElementType type, const TypeSet& types);
// The one element type of these operands.
absl::StatusOr<ElementType> CommonElement(const Operands& in, absl::Span<const int> ports);

// One element, at any rank.
absl::Status ExpectScalar(const Operands& in, int port);
// Integers, at rank 0 or 1.
absl::Status ExpectList(const Operands& in, int port);
absl::Status ExpectRankAtLeast(const Operands& in, int port, int rank);
// Broadcasts to `shape` without enlarging it.
absl::Status ExpectFits(const Operands& in, int port, const Shape& shape);
// Adds to `shape` what the operand, which must have that shape, says of it.
absl::Status MergeShape(const Operands& in, int port, Shape& shape);
// The shape to which all operands broadcast.
absl::StatusOr<Shape> BroadcastOperands(const Operands& in);

// Keeps the order. Fails if an axis repeats.
absl::StatusOr<Ints> NormalizeAxes(IntSpan axes, int rank);
// [first, last)
Ints AxisRange(int64_t first, int64_t last);
// The permutation that undoes `order`.
Ints InverseOrder(IntSpan order);
// An axis that Infer has accepted, counted from the front.
inline int FromFront(int64_t axis, int rank) {
  return static_cast<int>(axis < 0 ? axis + rank : axis);
}

// Sums and products of extents stop far above kMaxElements, and so never overflow.
Dim Sum(const Dim& a, const Dim& b);
Dim Product(absl::Span<const Dim> dims);
// Fails if `divisor`, which is positive, leaves a remainder.
absl::StatusOr<Dim> Quotient(const Dim& dim, int64_t divisor);
inline int64_t CeilDivide(int64_t a, int64_t b) { return a / b + (a % b > 0 ? 1 : 0); }

// The number of positions along `axes`, if it is known.
std::optional<double> CountOver(const Shape& shape, const std::optional<Ints>& axes);

Dims Subrange(const Shape& shape, int first, int last);
// `shape`, or unknown extents of this rank if it is unranked.
Shape WithRank(const Shape& shape, int rank);

Shape ShapeAfterAll(const Movement& movement, Shape shape);

// The checked movement of an op, as far as it is known. Both Infer and Move derive from it.
using Plan = absl::StatusOr<std::optional<Movement>>;

// What a plan makes of operand 0. Unranked if the movement is not known.
absl::StatusOr<TensorType> TypeAfter(const Plan& plan, const Operands& in);
// The same for the contents of a list.
std::optional<Dims> ContentsAfter(const std::optional<Movement>& movement, const Operands& in);
// Adds one position, or Run::kFill, to the end of a Pick.
void AppendPosition(std::vector<Pick::Run>& runs, int64_t position);

// Kernels, strides, pads and blocks may be this large.
inline constexpr int64_t kMaxWindow = int64_t{1} << 30;

// A list that is empty, or has `count` entries in [least, kMaxWindow].
absl::Status CheckPerAxis(absl::string_view name, IntSpan list, int count, int64_t least);
absl::Status CheckWindow(const Window& window, int spatial_rank, bool negative_pads = false);
// The window along spatial axis `axis`, with its explicit pads and no output yet.
WindowAxis DeclaredWindow(const Window& window, int axis, int64_t kernel, const Dim& input);
// Resolves its padding and output. The output is negative if the window does not fit.
std::optional<WindowAxis> Slide(WindowAxis axis, Window::AutoPad auto_pad, bool ceil_mode);
// The output extent, or an error if the window does not fit.
absl::StatusOr<Dim> OutputOf(const std::optional<WindowAxis>& axis);

// Checks that the captures of a body name operands from `first_port` on, of the right types.
absl::Status CheckCaptures(const Body& body, const Operands& in, int first_port);

}  // namespace lowbit
