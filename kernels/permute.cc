#include "lowbit/kernels/permute.h"

#include <algorithm>

#include "lowbit/kernels/lazy_source.h"
#include "lowbit/kernels/loops.h"

namespace lowbit {
namespace {

// A transposition reads this many neighbouring elements of a lazy input, to spread the cost of a
// call.
constexpr int64_t kLazyStrip = 256;
constexpr int64_t kStagedElements = 16384;

struct Axis {
  int64_t extent;
  int64_t in_stride;
  int64_t out_stride;
};
using Axes = absl::InlinedVector<Axis, 4>;

// The result's axes, without those of extent 1, and merged where they stay neighbours.
Axes MergedAxes(IntSpan extents, IntSpan order) {
  Axes axes;
  for (const int64_t source : order) {
    if (source == Permute::kNewAxis || extents[source] == 1) continue;
    const Axis axis = {extents[source], ElementCount(extents.subspan(source + 1)), 0};
    if (!axes.empty() && axes.back().in_stride == axis.extent * axis.in_stride) {
      axes.back() = {axes.back().extent * axis.extent, axis.in_stride, 0};
    } else {
      axes.push_back(axis);
    }
  }
  int64_t stride = 1;
  for (auto axis = axes.rbegin(); axis != axes.rend(); ++axis) {
    axis->out_stride = stride;
    stride *= axis->extent;
  }
  return axes;
}

class PermuteSource final : public LazySource {
 public:
  PermuteSource(const Loops& loops, Tensor input, Axes axes)
      : loops_(&loops),
        input_(std::move(input)),
        axes_(std::move(axes)),
        width_(WidthOf(input_.element())) {
    cost_ += CostOf(input_);
    while (axes_[dense_].in_stride != 1) ++dense_;
    if (dense_ + 1 == axes_.size()) return;
    const Axis& dense = axes_[dense_];
    const int64_t strip = input_.source() ? kLazyStrip : TransposeStrip(width_);
    const int64_t fitting = std::max<int64_t>(kMaxGrain / dense.out_stride, 1);
    grain_ = std::min(std::min({strip, dense.extent, fitting}) * dense.out_stride, kMaxGrain);
  }

  // Cuts the range into boxes, each as large as its start allows.
  void Read(int64_t first, int64_t count, std::byte* out) const override {
    Scratch stage;
    for (const int64_t end = first + count; first < end;) {
      size_t top = 0;
      while (first % axes_[top].out_stride != 0 || axes_[top].out_stride > end - first) ++top;
      Axes box = axes_;
      int64_t offset = 0;
      for (size_t i = 0; i <= top; ++i) {
        const int64_t index = first / box[i].out_stride % box[i].extent;
        offset += index * box[i].in_stride;
        box[i].extent =
            i < top ? 1 : std::min(box[i].extent - index, (end - first) / box[i].out_stride);
      }
      CopyBox(box, 0, offset, out, stage);
      const int64_t size = box[top].extent * box[top].out_stride;
      first += size;
      out += size * width_;
    }
  }

 private:
  void CopyBox(const Axes& box, size_t axis, int64_t offset, std::byte* out, Scratch& stage) const {
    if (axis + 1 == box.size()) {
      if (axis == dense_) return input_.Read(offset, box[axis].extent, out);
      return CopyPlane(box[axis], box[dense_], offset, out, stage);
    }
    const int64_t extent = axis == dense_ ? 1 : box[axis].extent;
    for (int64_t i = 0; i < extent; ++i) {
      CopyBox(box, axis + 1, offset + i * box[axis].in_stride,
              out + i * box[axis].out_stride * width_, stage);
    }
  }

  // `rows` and `columns` are those of the input.
  void CopyPlane(const Axis& rows, const Axis& columns, int64_t offset, std::byte* out,
                 Scratch& stage) const {
    if (!input_.source()) {
      const bool is_large = rows.extent * columns.extent > kStagedElements;
      return loops_->transpose(width_, input_.data() + offset * width_, rows.in_stride, rows.extent,
                               columns.extent, out, columns.out_stride,
                               is_large ? stage.Reserve(kTransposeStageBytes) : nullptr);
    }
    for (int64_t column = 0; column < columns.extent; column += kLazyStrip) {
      CopyLazyStrip(rows, std::min(kLazyStrip, columns.extent - column), offset + column,
                    out + column * columns.out_stride * width_, columns.out_stride, stage);
    }
  }

  void CopyLazyStrip(const Axis& rows, int64_t length, int64_t offset, std::byte* out,
                     int64_t out_stride, Scratch& stage) const {
    // Short rows are computed together, with what lies between them.
    const bool together = rows.in_stride <= kLazyStrip;
    const int64_t stride = together ? rows.in_stride : length;
    const int64_t batch = std::min(rows.extent, kStagedElements / stride);
    std::byte* staged = stage.Reserve(batch * stride * width_);
    for (int64_t row = 0; row < rows.extent; row += batch) {
      const int64_t count = std::min(batch, rows.extent - row);
      const int64_t start = offset + row * rows.in_stride;
      if (together) {
        input_.Read(start, (count - 1) * stride + length, staged);
      } else {
        for (int64_t i = 0; i < count; ++i) {
          input_.Read(start + i * rows.in_stride, length, staged + i * stride * width_);
        }
      }
      loops_->transpose(width_, staged, stride, count, length, out + row * width_, out_stride,
                        nullptr);
    }
  }

  const Loops* loops_;
  Tensor input_;
  Axes axes_;
  int width_;
  size_t dense_ = 0;  // The axis along which the input is contiguous.
};

}  // namespace

absl::StatusOr<Tensor> PermuteElements(const Evaluator& evaluator, const Tensor& tensor,
                                       IntSpan order) {
  Ints extents;
  for (const int64_t source : order) {
    extents.push_back(source == Permute::kNewAxis ? 1 : tensor.extents()[source]);
  }
  Axes axes = MergedAxes(tensor.extents(), order);
  if (axes.size() <= 1 || tensor.size() == 0) return tensor.Reshaped(extents);
  const int width = WidthOf(tensor.element());
  if (width == 0 || width > 8) {
    return Unsupported("cannot transpose elements of type ", ToString(tensor.element()));
  }
  LOWBIT_ASSIGN_OR_RETURN(Tensor input, SourceOperand(evaluator, tensor, kSmallSize));
  return FromSource(tensor.element(), extents,
                    PermuteSource(evaluator.loops(), std::move(input), std::move(axes)));
}

}  // namespace lowbit
