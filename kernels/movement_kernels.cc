#include "lowbit/kernels/movement_kernels.h"

#include <algorithm>
#include <cstring>

#include "lowbit/ir/ops/expansion.h"
#include "lowbit/kernels/converter.h"
#include "lowbit/kernels/lazy_source.h"
#include "lowbit/kernels/map_elements.h"
#include "lowbit/kernels/permute.h"
#include "lowbit/kernels/unaligned.h"

namespace lowbit {
namespace {

// A lazy input is worth reading in pieces of at least this many elements.
constexpr int64_t kShortestLazyRead = 32;

// Each row of the result is the same list of segments, taken from that row of some inputs.
class RowSource final : public LazySource {
 public:
  // `pieces` times `length` neighbouring elements, the pieces starting `step` apart.
  struct Segment {
    size_t input = 0;
    int64_t row_stride = 0;
    int64_t start = 0;
    int64_t step = 0;
    int64_t pieces = 1;
    int64_t length = 0;
  };

  explicit RowSource(Tensors inputs)
      : inputs_(std::move(inputs)), width_(WidthOf(inputs_[0].element())) {
    for (const Tensor& input : inputs_) {
      cost_ = std::max(cost_, CostOf(input) + 1);
      grain_ = std::max(grain_, GrainOf(input));
    }
  }

  void Add(const Segment& segment) {
    if (segment.pieces * segment.length == 0) return;
    segments_.push_back(segment);
    starts_.push_back(starts_.back() + segment.pieces * segment.length);
  }

  void Read(int64_t first, int64_t count, std::byte* out) const override {
    int64_t row = first / starts_.back();
    const int64_t column = first % starts_.back();
    size_t index = std::upper_bound(starts_.begin(), starts_.end(), column) - starts_.begin() - 1;
    for (int64_t skip = column - starts_[index]; count > 0; skip = 0) {
      const int64_t length = std::min(count, starts_[index + 1] - starts_[index] - skip);
      Copy(segments_[index], row, skip, length, out);
      count -= length;
      out += length * width_;
      if (++index == segments_.size()) {
        index = 0;
        ++row;
      }
    }
  }

 private:
  void Copy(const Segment& segment, int64_t row, int64_t skip, int64_t count,
            std::byte* out) const {
    const Tensor& input = inputs_[segment.input];
    int64_t start = row * segment.row_stride + segment.start;
    if (segment.pieces == 1) return input.Read(start + skip, count, out);
    if (segment.length == 1 && input.data() && width_ <= 8) {
      return WithWidth(width_, [&, data = input.data(), step = segment.step]<typename T>(T) {
        for (int64_t i = 0; i < count; ++i) {
          StoreAt(out, i, LoadAt<T>(data, start + (skip + i) * step));
        }
      });
    }
    start += skip / segment.length * segment.step;
    for (skip %= segment.length; count > 0; skip = 0) {
      const int64_t length = std::min(count, segment.length - skip);
      input.Read(start + skip, length, out);
      start += segment.step;
      count -= length;
      out += length * width_;
    }
  }

  Tensors inputs_;
  int width_;
  std::vector<Segment> segments_;
  Ints starts_ = {0};  // Where each segment starts in a row, and then the row's length.
};

absl::StatusOr<Tensor> Unpacked(const Evaluator& evaluator, const Tensor& tensor) {
  if (BitWidth(tensor.element()) == 0) {
    return Unsupported("cannot rearrange elements of type ", ToString(tensor.element()));
  }
  return ConvertElements(evaluator, tensor, UnpackedType(tensor.element()));
}

absl::StatusOr<Tensor> FillValue(const Evaluator& evaluator, const Tensor& fill, ElementType type) {
  if (fill) return ConvertElements(evaluator, fill, type);
  LOWBIT_ASSIGN_OR_RETURN(Tensor zero, Tensor::Allocate(type, {}));
  std::memset(zero.mutable_data(), 0, zero.byte_size());
  return zero;
}

absl::StatusOr<Tensor> AppendOperands(const Append& step, const KernelCall& call) {
  Ints extents = call.inputs[0].extents();
  const int axis = step.axis;
  extents[axis] = step.extent.value();
  const int64_t rows = ElementCount(IntSpan(extents).first(axis));
  Tensors inputs;
  for (const Tensor& input : call.inputs) {
    LOWBIT_ASSIGN_OR_RETURN(Tensor part, Unpacked(call.evaluator, input));
    LOWBIT_ASSIGN_OR_RETURN(
        part, SourceOperand(call.evaluator, part, rows == 1 ? kMaxGrain : kSmallSize,
                            part.size() / rows < kShortestLazyRead ? 0 : kCostBudget));
    inputs.push_back(std::move(part));
  }
  const ElementType type = inputs[0].element();
  RowSource lazy(std::move(inputs));
  for (size_t i = 0; i < call.inputs.size(); ++i) {
    const int64_t length = call.inputs[i].size() / rows;
    lazy.Add({.input = i, .row_stride = length, .length = length});
  }
  return FromSource(type, extents, std::move(lazy));
}

absl::StatusOr<Tensor> TakeStep(const KernelCall& call, const MovementStep& step,
                                const Tensor& tensor, const Tensor& fill) {
  if (const auto* append = std::get_if<Append>(&step)) return AppendOperands(*append, call);
  if (const auto* pick = std::get_if<Pick>(&step)) {
    if (!pick->runs) return Unsupported("its positions are not known");
    return PickElements(call.evaluator, tensor, pick->axis, *pick->runs, fill);
  }
  if (const auto* permute = std::get_if<Permute>(&step)) {
    LOWBIT_ASSIGN_OR_RETURN(const Tensor unpacked, Unpacked(call.evaluator, tensor));
    return PermuteElements(call.evaluator, unpacked, permute->order);
  }
  const std::optional<Ints> extents = ShapeAfter(step, Shape(tensor.extents())).extents();
  if (!extents) return Unsupported("its shape is not known");
  return tensor.Reshaped(*extents);
}

absl::StatusOr<Tensor> ComputeShapeOf(const ShapeOf& op, const KernelCall& call) {
  const Ints& extents = call.inputs[0].extents();
  const int64_t rank = call.inputs[0].rank();
  const int64_t start = std::clamp<int64_t>(op.start < 0 ? op.start + rank : op.start, 0, rank);
  return Tensor::List(IntSpan(extents).subspan(start, ResultExtents(call)[0]));
}

absl::StatusOr<Tensor> ComputeRange(const Range&, const KernelCall& call) {
  const ElementType type = call.results[0].element;
  if (!call.results[0].shape.is_static()) return Invalid("its length is not a number");
  LOWBIT_ASSIGN_OR_RETURN(Tensor result, Tensor::Allocate(type, ResultExtents(call)));
  if (IsFloat(type)) {
    const double start = call.inputs[0].Real(0);
    const double step = call.inputs[2].Real(0);
    for (int64_t i = 0; i < result.size(); ++i) {
      StoreReal(type, result.mutable_data(), i, start + static_cast<double>(i) * step);
    }
  } else {
    const auto start = static_cast<uint64_t>(call.inputs[0].Integer(0));
    const auto step = static_cast<uint64_t>(call.inputs[2].Integer(0));
    for (int64_t i = 0; i < result.size(); ++i) {
      StoreInteger(type, result.mutable_data(), i, static_cast<int64_t>(start + i * step));
    }
  }
  return result;
}

}  // namespace

absl::StatusOr<Tensor> PickElements(const Evaluator& evaluator, const Tensor& tensor, int axis,
                                    absl::Span<const Pick::Run> runs, const Tensor& fill) {
  Ints extents = tensor.extents();
  const int64_t inner = ElementCount(IntSpan(extents).subspan(axis + 1));
  const int64_t row_stride = extents[axis] * inner;
  int64_t reads = 0;
  extents[axis] = 0;
  for (const Pick::Run& run : runs) {
    extents[axis] += run.count;
    reads += run.step == 1 ? 1 : run.count;
  }
  LOWBIT_RETURN_IF_ERROR(CheckExtents(extents));
  const bool reads_are_long = extents[axis] * inner / kShortestLazyRead >= reads;
  const bool repeats = ElementCount(extents) / 2 >= tensor.size();
  LOWBIT_ASSIGN_OR_RETURN(Tensor input, Unpacked(evaluator, tensor));
  LOWBIT_ASSIGN_OR_RETURN(input, SourceOperand(evaluator, input, kSmallSize,
                                               reads_are_long && !repeats ? kCostBudget : 0));
  const ElementType type = input.element();
  LOWBIT_ASSIGN_OR_RETURN(const Tensor fill_value, FillValue(evaluator, fill, type));

  RowSource lazy({input, fill_value});
  for (const Pick::Run& run : runs) {
    if (run.start == Pick::Run::kFill) {
      lazy.Add({.input = 1, .pieces = run.count * inner, .length = 1});
    } else if (run.step == 1 || run.count <= 1) {
      lazy.Add({.row_stride = row_stride, .start = run.start * inner, .length = run.count * inner});
    } else {
      lazy.Add({.row_stride = row_stride,
                .start = run.start * inner,
                .step = run.step * inner,
                .pieces = run.count,
                .length = inner});
    }
  }
  return FromSource(type, extents, std::move(lazy));
}

absl::StatusOr<Tensors> MoveElements(const KernelCall& call) {
  Tensors results;
  for (int i = 0; i < static_cast<int>(call.results.size()); ++i) {
    const std::optional<Movement> movement = call.op.Move(call.operands, i);
    if (!movement) return Unsupported("there is no kernel for this form of it");
    const Tensor fill = movement->fill_operand ? InputAt(call, *movement->fill_operand) : Tensor();
    Tensor tensor = call.inputs[0];
    for (const MovementStep& step : movement->steps) {
      LOWBIT_ASSIGN_OR_RETURN(tensor, TakeStep(call, step, tensor, fill));
    }
    LOWBIT_ASSIGN_OR_RETURN(tensor,
                            ConvertElements(call.evaluator, tensor, call.inputs[0].element()));
    results.push_back(std::move(tensor));
  }
  return results;
}

void AddMovementKernels(KernelRegistry& registry) {
  AddKernel(registry, ComputeShapeOf);
  AddKernel(registry, ComputeRange);
}

}  // namespace lowbit
