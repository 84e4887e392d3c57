// Pool and Resize. Both are separable, so each is one pass per axis.
#include <cmath>
#include <limits>
#include <numeric>

#include "lowbit/ir/ops/elementwise.h"
#include "lowbit/ir/ops/reduction.h"
#include "lowbit/ir/ops/resize.h"
#include "lowbit/kernels/structured_kernels.h"
#include "lowbit/kernels/work_type.h"

namespace lowbit {
namespace {

struct Tap {
  int64_t position = 0;
  double weight = 1;
};

// For each result position along an axis, the input positions that it combines.
using Taps = std::vector<absl::InlinedVector<Tap, 4>>;

absl::StatusOr<Tensor> AllocateAlong(const Tensor& x, int axis, const Taps& taps) {
  Ints extents = x.extents();
  extents[axis] = std::ssize(taps);
  return Tensor::Allocate(x.element(), extents);
}

// Each result is combine(... combine(start, element, weight) ...) over its taps.
template <typename T, typename Combine>
absl::StatusOr<Tensor> FoldTaps(const Evaluator& evaluator, const Tensor& x, int axis,
                                const Taps& taps, T start, Combine combine) {
  LOWBIT_ASSIGN_OR_RETURN(Tensor result, AllocateAlong(x, axis, taps));
  const AxisView view(x.extents(), axis, axis);
  const int64_t inner = view.inner;
  const auto fold_block = [&](const T* in, T* out) {
    for (const auto& list : taps) {
      if (inner == 1) {
        T total = start;
        for (const Tap& tap : list) total = combine(total, in[tap.position], tap.weight);
        *out = total;
      } else {
        std::fill_n(out, inner, start);
        for (const auto [position, weight] : list) {
          const T* row = in + position * inner;
          for (int64_t i = 0; i < inner; ++i) out[i] = combine(out[i], row[i], weight);
        }
      }
      out += inner;
    }
  };
  const int64_t block = std::ssize(taps) * inner;
  T* out = MutableElementsOf<T>(result);
  evaluator.ParallelFor(view.outer, GrainFor(block), [&](int64_t outer, int64_t end) {
    for (; outer < end; ++outer) {
      fold_block(ElementsOf<T>(x) + outer * view.length * inner, out + outer * block);
    }
  });
  return result;
}

// `x` is f32 or f64.
absl::StatusOr<Tensor> WeightedSum(const Evaluator& evaluator, const Tensor& x, int axis,
                                   const Taps& taps) {
  const auto add = []<typename T>(T total, T value, double weight) {
    return total + value * static_cast<T>(weight);
  };
  if (x.element() == ElementType::kF32) return FoldTaps(evaluator, x, axis, taps, 0.0F, add);
  return FoldTaps(evaluator, x, axis, taps, 0.0, add);
}

// What a window of nothing but padding gives, for data of `type` that is compared as T.
template <typename T>
T LeastOf(ElementType type) {
  if constexpr (std::is_floating_point_v<T>) {
    if (IsFloat(type)) return -std::numeric_limits<T>::infinity();
  }
  return static_cast<T>(RangeOf(type).low);
}

absl::StatusOr<Tensor> Maximum(const Evaluator& evaluator, const Tensor& x, int axis,
                               const Taps& taps, ElementType type) {
  return WithWorkType(x.element(), [&]<typename T>(T) {
    const auto larger = [](T a, T b, double) { return b > a ? b : a; };
    return FoldTaps(evaluator, x, axis, taps, LeastOf<T>(type), larger);
  });
}

// The entry of `positions` at the first tap where `x` equals its maximum, or -1.
absl::StatusOr<Tensor> PositionsOf(const Tensor& maxima, const Tensor& x, const Tensor& positions,
                                   int axis, const Taps& taps) {
  LOWBIT_ASSIGN_OR_RETURN(Tensor result, AllocateAlong(positions, axis, taps));
  const AxisView view(x.extents(), axis, axis);
  int64_t* out = MutableElementsOf<int64_t>(result);
  WithWorkType(x.element(), [&]<typename T>(T) {
    for (int64_t i = 0; i < result.size(); ++i) {
      const int64_t row = i / view.inner;
      const int64_t first = row / std::ssize(taps) * view.length * view.inner + i % view.inner;
      out[i] = -1;
      for (const Tap& tap : taps[row % taps.size()]) {
        const int64_t index = first + tap.position * view.inner;
        if (ElementsOf<T>(x)[index] != ElementsOf<T>(maxima)[i]) continue;
        out[i] = ElementsOf<int64_t>(positions)[index];
        break;
      }
    }
  });
  return result;
}

// The taps of window `output` that lie in [low, high), as [first, last).
std::pair<int64_t, int64_t> TapsWithin(const WindowAxis& axis, int64_t output, int64_t low,
                                       int64_t high) {
  const int64_t origin = output * axis.stride - axis.pad_begin;
  const auto first_from = [&](int64_t position) {
    return std::clamp<int64_t>((position - origin + axis.dilation - 1) / axis.dilation, 0,
                               axis.kernel);
  };
  return {first_from(low), first_from(high)};
}

Taps WindowTaps(const WindowAxis& axis) {
  Taps taps(axis.output.value());
  for (int64_t output = 0; output < axis.output.value(); ++output) {
    const auto [first, last] = TapsWithin(axis, output, 0, axis.input.value());
    for (int64_t k = first; k < last; ++k) {
      taps[output].push_back({output * axis.stride + k * axis.dilation - axis.pad_begin});
    }
  }
  return taps;
}

// What the sum of each window is divided by, over the spatial axes.
Tensor Divisors(const Pool& op, const WindowAxes& axes, ElementType type) {
  std::vector<double> counts = {1};
  Ints extents;
  for (const WindowAxis& axis : axes) {
    const int64_t low = op.count_padding ? -axis.pad_begin : 0;
    const int64_t high = axis.input.value() + (op.count_padding ? axis.pad_end : 0);
    std::vector<double> products;
    for (const double count : counts) {
      for (int64_t output = 0; output < axis.output.value(); ++output) {
        const auto [first, last] = TapsWithin(axis, output, low, high);
        products.push_back(count * static_cast<double>(std::max<int64_t>(last - first, 1)));
      }
    }
    counts = std::move(products);
    extents.push_back(axis.output.value());
  }
  return Tensor::FromReals(type, extents, counts);
}

// The type in which `type` is averaged.
ElementType WeightingType(ElementType type) {
  return IsFloat(type) ? ArithmeticType(type) : ElementType::kF64;
}

// ONNX does not say how interpolated integers round. They truncate, as in ONNX Runtime, and
// saturate.
absl::StatusOr<Tensors> AsRoundedResult(const KernelCall& call, const Tensor& reals) {
  const ElementType type = call.results[0].element;
  if (IsFloat(type)) return AsResult(call, reals);
  std::vector<double> values = reals.ToReals();
  for (double& value : values) value = std::trunc(value);
  return AsResult(call, Tensor::FromReals(type, reals.extents(), values));
}

absl::StatusOr<Tensors> AveragePool(const KernelCall& call, const Pool& op,
                                    const WindowAxes& axes) {
  const ElementType work = WeightingType(call.inputs[0].element());
  LOWBIT_ASSIGN_OR_RETURN(Tensor x, Converted(call.evaluator, call.inputs[0], work));
  for (int axis = 2; axis < x.rank(); ++axis) {
    LOWBIT_ASSIGN_OR_RETURN(x, WeightedSum(call.evaluator, x, axis, WindowTaps(axes[axis - 2])));
  }
  LOWBIT_ASSIGN_OR_RETURN(x, ApplyOne(call.evaluator, kDivide, {x, Divisors(op, axes, work)}));
  return AsRoundedResult(call, x);
}

absl::StatusOr<Tensors> MaxPool(const KernelCall& call, const Pool& op, const WindowAxes& axes) {
  const ElementType type = call.inputs[0].element();
  LOWBIT_ASSIGN_OR_RETURN(Tensor x,
                          Converted(call.evaluator, call.inputs[0], ComparisonType(type)));
  Tensor positions;
  if (op.with_indices) {
    LOWBIT_ASSIGN_OR_RETURN(positions, Tensor::Allocate(ElementType::kI64, x.extents()));
    int64_t* first = MutableElementsOf<int64_t>(positions);
    std::iota(first, first + positions.size(), 0);
  }
  for (int step = 2; step < x.rank(); ++step) {
    // Outer axes first is quicker, but inner ones first finds the first maximum of a window.
    const int axis = op.with_indices ? x.rank() + 1 - step : step;
    const Taps taps = WindowTaps(axes[axis - 2]);
    LOWBIT_ASSIGN_OR_RETURN(Tensor maxima, Maximum(call.evaluator, x, axis, taps, type));
    if (positions) {
      LOWBIT_ASSIGN_OR_RETURN(positions, PositionsOf(maxima, x, positions, axis, taps));
    }
    x = std::move(maxima);
  }
  LOWBIT_ASSIGN_OR_RETURN(Tensors results, AsResult(call, x));
  if (positions) results.push_back(std::move(positions));
  return results;
}

absl::StatusOr<Tensors> PoolKernel(const KernelCall& call) {
  const Pool& op = *call.op.As<Pool>();
  const std::optional<WindowAxes> axes = op.Geometry(call.operands.shape(0));
  if (!axes) return Invalid("the window does not fit the data");
  return op.kind == Pool::Kind::kMax ? MaxPool(call, op, *axes) : AveragePool(call, op, *axes);
}

// The weight of a sample at `distance`: a triangle, or Keys' cubic convolution.
double FilterWeight(const Resize& op, double distance) {
  if (op.mode == Resize::Mode::kLinear) return 1 - distance;
  const double a = op.cubic_coefficient;
  if (distance <= 1) return ((a + 2) * distance - (a + 3)) * distance * distance + 1;
  return a * (((distance - 5) * distance + 8) * distance - 4);
}

// Samples outside the data repeat its edge, or are left out.
Taps FilterTaps(const Resize& op, absl::Span<const double> coordinates, int64_t extent) {
  const int64_t radius = op.mode == Resize::Mode::kLinear ? 1 : 2;
  Taps taps;
  for (const double coordinate : coordinates) {
    auto& list = taps.emplace_back();
    const auto below = static_cast<int64_t>(std::floor(coordinate));
    double total = 0;
    for (int64_t position = below + 1 - radius; position <= below + radius; ++position) {
      const double distance = std::abs(coordinate - static_cast<double>(position));
      const int64_t inside = std::clamp<int64_t>(position, 0, extent - 1);
      const bool unused = distance >= 1 && distance == std::floor(distance);
      if (unused || (op.exclude_outside && inside != position)) continue;
      list.push_back({inside, FilterWeight(op, distance)});
      total += list.back().weight;
    }
    if (!op.exclude_outside) continue;
    for (Tap& tap : list) tap.weight /= total;
  }
  return taps;
}

absl::StatusOr<Tensors> ResizeKernel(const KernelCall& call) {
  const Resize& op = *call.op.As<Resize>();
  if (op.mode == Resize::Mode::kNearest) return Unsupported("nearest resizing is a movement");
  if (call.inputs[0].size() == 0) return Invalid("there are no elements to interpolate");
  const ElementType work = WeightingType(call.inputs[0].element());
  LOWBIT_ASSIGN_OR_RETURN(Tensor x, Converted(call.evaluator, call.inputs[0], work));
  const Ints axes = op.ResizedAxes(call.operands).value_or(Ints());
  for (auto next = axes.rbegin(); next != axes.rend(); ++next) {
    const int axis = static_cast<int>(*next);
    const auto coordinates = op.SourceCoordinates(call.operands, axis);
    if (!coordinates) return Invalid("cannot tell what axis ", axis, " samples");
    const Taps taps = FilterTaps(op, *coordinates, x.extents()[axis]);
    LOWBIT_ASSIGN_OR_RETURN(x, WeightedSum(call.evaluator, x, axis, taps));
  }
  return AsRoundedResult(call, x);
}

}  // namespace

void AddResamplingKernels(KernelRegistry& kernels) {
  kernels.Add<Pool>(PoolKernel);
  kernels.Add<Resize>(ResizeKernel);
}

}  // namespace lowbit
