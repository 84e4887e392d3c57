#include "lowbit/ir/ops/inference.h"

#include <algorithm>
#include <numeric>

namespace lowbit {
namespace {

constexpr int64_t kSaturated = int64_t{1} << 60;

template <typename... Parts>
absl::Status BadOperand(const Operands& in, int port, const Parts&... expected) {
  return Invalid("operand ", port, " is ", ToString(in.type(port)), "; expected ", expected...);
}

}  // namespace

absl::Status ExpectElements(const Operands& in, int port, const TypeSet& types) {
  if (!in.has(port) || in.element(port) == ElementType::kUnknown ||
      types.contains(in.element(port))) {
    return absl::OkStatus();
  }
  return BadOperand(in, port, types.name);
}

absl::Status ExpectType(ElementType type, const TypeSet& types) {
  if (types.contains(type)) return absl::OkStatus();
  return Invalid("the type is ", ToString(type), "; expected ", types.name);
}

absl::StatusOr<ElementType> CommonElement(const Operands& in, absl::Span<const int> ports) {
  ElementType common = ElementType::kUnknown;
  for (const int port : ports) {
    if (!in.has(port) || in.element(port) == ElementType::kUnknown) continue;
    if (common != ElementType::kUnknown && in.element(port) != common) {
      return BadOperand(in, port, ToString(common), ", like the operands before it");
    }
    common = in.element(port);
  }
  return common;
}

absl::Status ExpectScalar(const Operands& in, int port) {
  if (!in.has(port)) return absl::OkStatus();
  for (const Dim& dim : in.shape(port).dims()) {
    if (dim.known() && dim.value() != 1) return BadOperand(in, port, "a scalar");
  }
  return absl::OkStatus();
}

absl::Status ExpectList(const Operands& in, int port) {
  if (in.has(port) && in.shape(port).rank() > 1) return BadOperand(in, port, "a list");
  return ExpectElements(in, port, kIntegers);
}

absl::Status ExpectRankAtLeast(const Operands& in, int port, int rank) {
  if (!in.shape(port).ranked() || in.shape(port).rank() >= rank) return absl::OkStatus();
  return BadOperand(in, port, "rank ", rank, " or more");
}

absl::Status ExpectFits(const Operands& in, int port, const Shape& shape) {
  if (!in.has(port) || !shape.ranked()) return absl::OkStatus();
  const Shape& own = in.shape(port);
  bool fits = own.rank() <= shape.rank();
  for (int axis = 0; fits && axis < own.rank(); ++axis) {
    const Dim& dim = shape[axis + shape.rank() - own.rank()];
    fits = own[axis].value() == 1 || !own[axis].known() || !dim.known() || own[axis] == dim;
  }
  if (fits) return absl::OkStatus();
  return BadOperand(in, port, "a shape that broadcasts to ", ToString(shape));
}

absl::Status MergeShape(const Operands& in, int port, Shape& shape) {
  if (!in.has(port) || in.shape(port) == shape) return absl::OkStatus();
  absl::StatusOr<TensorType> merged = Merge(TensorType{.shape = shape}, in.type(port));
  if (!merged.ok()) return BadOperand(in, port, "shape ", ToString(shape));
  shape = std::move(merged->shape);
  return absl::OkStatus();
}

absl::StatusOr<Shape> BroadcastOperands(const Operands& in) {
  absl::StatusOr<Shape> shape = BroadcastShapes(in.shape(0), in.shape(1));
  for (int port = 2; shape.ok() && port < in.size(); ++port) {
    if (in.has(port)) shape = BroadcastShapes(*shape, in.shape(port));
  }
  return shape;
}

absl::StatusOr<Ints> NormalizeAxes(IntSpan axes, int rank) {
  Ints result;
  for (const int64_t axis : axes) {
    LOWBIT_ASSIGN_OR_RETURN(const int normalized, NormalizeAxis(axis, rank));
    if (std::count(result.begin(), result.end(), normalized) > 0) {
      return Invalid("axis ", normalized, " is listed twice");
    }
    result.push_back(normalized);
  }
  return result;
}

Ints AxisRange(int64_t first, int64_t last) {
  Ints axes(std::max<int64_t>(last - first, 0));
  std::iota(axes.begin(), axes.end(), first);
  return axes;
}

Ints InverseOrder(IntSpan order) {
  Ints inverse(order.size());
  for (int i = 0; i < std::ssize(order); ++i) inverse[order[i]] = i;
  return inverse;
}

Dim Sum(const Dim& a, const Dim& b) {
  if (a.value() == 0) return b;
  if (b.value() == 0) return a;
  return a.known() && b.known() ? std::min(a.value() + b.value(), kSaturated) : Dim();
}

Dim Product(absl::Span<const Dim> dims) {
  int64_t product = 1;
  const Dim* dynamic = nullptr;
  int dynamic_count = 0;
  for (const Dim& dim : dims) {
    if (!dim.known()) {
      dynamic = &dim;
      ++dynamic_count;
    } else if (__builtin_mul_overflow(product, dim.value(), &product) || product > kSaturated) {
      product = kSaturated;
    }
  }
  if (dynamic == nullptr || product == 0) return product;
  return dynamic_count == 1 && product == 1 ? *dynamic : Dim();
}

absl::StatusOr<Dim> Quotient(const Dim& dim, int64_t divisor) {
  if (!dim.known()) return divisor == 1 ? dim : Dim();
  if (dim.value() % divisor != 0) {
    return Invalid("extent ", dim.value(), " is not a multiple of ", divisor);
  }
  return Dim(dim.value() / divisor);
}

Dims Subrange(const Shape& shape, int first, int last) {
  return {shape.dims().begin() + first, shape.dims().begin() + last};
}

Shape WithRank(const Shape& shape, int rank) {
  return shape.ranked() ? shape : Shape::OfRank(rank);
}

Shape ShapeAfterAll(const Movement& movement, Shape shape) {
  for (const MovementStep& step : movement.steps) shape = ShapeAfter(step, shape);
  return shape;
}

absl::StatusOr<TensorType> TypeAfter(const Plan& plan, const Operands& in) {
  LOWBIT_RETURN_IF_ERROR(plan.status());
  const std::optional<Movement>& movement = *plan;
  if (!movement) return TensorType{in.element(0)};
  return TensorType{in.element(0), ShapeAfterAll(*movement, in.shape(0))};
}

std::optional<Dims> ContentsAfter(const std::optional<Movement>& movement, const Operands& in) {
  if (!movement || in.shape(0).elements() > 4 * kMaxRank) return std::nullopt;
  std::optional<Dims> contents = in.Contents(0);
  for (const MovementStep& step : movement->steps) {
    const Pick* pick = std::get_if<Pick>(&step);
    if (pick == nullptr) continue;
    if (!contents || !pick->runs || pick->fills) return std::nullopt;
    Dims picked;
    for (const Pick::Run& run : *pick->runs) {
      for (int64_t i = 0; i < run.count; ++i) {
        picked.push_back((*contents)[run.start + i * run.step]);
      }
    }
    contents = std::move(picked);
  }
  return contents;
}

void AppendPosition(std::vector<Pick::Run>& runs, int64_t position) {
  const bool fills = position == Pick::Run::kFill;
  if (!runs.empty() && fills == (runs.back().start == Pick::Run::kFill)) {
    Pick::Run& last = runs.back();
    if (last.count == 1 && !fills) last.step = position - last.start;
    if (fills || position == last.start + last.count * last.step) {
      ++last.count;
      return;
    }
  }
  runs.push_back({.start = position, .count = 1});
}

std::optional<double> CountOver(const Shape& shape, const std::optional<Ints>& axes) {
  if (!axes) return std::nullopt;
  double count = 1;
  for (const int64_t given : *axes) {
    const absl::StatusOr<int> axis = NormalizeAxis(given, shape.rank());
    if (!axis.ok() || !shape[*axis].known()) return std::nullopt;
    count *= static_cast<double>(shape[*axis].value());
  }
  return count;
}

}  // namespace lowbit
