#include "lowbit/kernels/patches.h"

#include <algorithm>
#include <cstring>

#include "lowbit/kernels/unaligned.h"

namespace lowbit {
namespace {

constexpr int64_t kPadding = -1;
constexpr int64_t kPlansPerTask = 64;

// The input position that `tap` reads for the output position `output`.
int64_t SourceOf(const WindowAxis& axis, bool transposed, int64_t tap, int64_t output) {
  int64_t source = output * axis.stride + tap * axis.dilation - axis.pad_begin;
  if (transposed) {
    source = output + axis.pad_begin - tap * axis.dilation;
    if (source % axis.stride != 0) return kPadding;
    source /= axis.stride;
  }
  return source >= 0 && source < axis.input.value() ? source : kPadding;
}

// The same over all axes but the last: where that line of the input starts.
int64_t LineOf(const WindowAxes& axes, bool transposed, int64_t tap, int64_t line) {
  int64_t start = 0;
  int64_t stride = axes.back().input.value();
  for (auto axis = axes.rbegin() + 1; axis != axes.rend(); ++axis) {
    const int64_t source =
        SourceOf(*axis, transposed, tap % axis->kernel, line % axis->output.value());
    if (source == kPadding) return kPadding;
    start += source * stride;
    stride *= axis->input.value();
    tap /= axis->kernel;
    line /= axis->output.value();
  }
  return start;
}

template <typename T>
void CopyEvery(int64_t step, const std::byte* __restrict in, int64_t count,
               std::byte* __restrict out) {
  for (int64_t i = 0; i < count; ++i) StoreAt(out, i, LoadAt<T>(in, i * step));
}

}  // namespace

Patches::Patches(const Evaluator& evaluator, Tensor x, int64_t channels, const WindowAxes& axes,
                 bool transposed)
    : x_(std::move(x)), channels_(channels), step_(transposed ? 1 : axes.back().stride) {
  int64_t columns = 1;
  for (const WindowAxis& axis : axes) {
    taps_ *= axis.kernel;
    positions_ *= axis.input.value();
    columns *= axis.output.value();
  }
  block_width_ = BlockWidth(columns);
  plans_.resize(DivideUp(columns, block_width_) * taps_);
  evaluator.ParallelFor(std::ssize(plans_), kPlansPerTask, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const int64_t first = i / taps_ * block_width_;
      plans_[i] =
          MakePlan(axes, transposed, i % taps_, first, std::min(block_width_, columns - first));
    }
  });
}

Patches::Plan Patches::MakePlan(const WindowAxes& axes, bool transposed, int64_t tap, int64_t first,
                                int64_t count) const {
  Plan plan;
  const WindowAxis& last = axes.back();
  const int64_t last_tap = tap % last.kernel;
  for (int32_t column = 0; column < count;) {
    const int64_t line =
        LineOf(axes, transposed, tap / last.kernel, (first + column) / last.output.value());
    for (int64_t output = (first + column) % last.output.value();
         output < last.output.value() && column < count;) {
      const int64_t source = SourceOf(last, transposed, last_tap, output);
      int32_t length = 1;
      if (line == kPadding || source == kPadding) {
        plan.padding.push_back(static_cast<int16_t>(column));
      } else {
        if (!transposed || last.stride == 1) {
          length = static_cast<int32_t>(std::min({count - column, last.output.value() - output,
                                                  DivideUp(last.input.value() - source, step_)}));
        }
        Run* run = plan.runs.empty() ? nullptr : &plan.runs.back();
        if (run && line + source == run->source + (column - run->column) * step_) {
          run->count = column - run->column + length;
        } else {
          plan.runs.push_back({line + source, column, length});
        }
      }
      output += length;
      column += length;
    }
  }
  return plan;
}

void Patches::Read(const Block& block, std::byte* out, int64_t stride) const {
  const Plan* plans = &plans_[block.column / block_width_ * taps_];
  WithWidth(WidthOf(x_.element()), [&, step = step_]<typename T>(T) {
    constexpr int64_t kWidth = sizeof(T);
    int64_t tap = block.row % taps_;
    int64_t channel = block.product * channels_ + block.row / taps_;
    for (int64_t i = 0; i < block.rows; ++i) {
      const Plan& plan = plans[tap];
      std::byte* row = out + i * stride * kWidth;
      for (const Run run : plan.runs) {
        const std::byte* source = x_.data() + (channel * positions_ + run.source) * kWidth;
        std::byte* target = row + run.column * kWidth;
        if (step == 1 && run.count > 1) {
          std::memcpy(target, source, run.count * kWidth);
        } else if (step == 2) {
          CopyEvery<T>(2, source, run.count, target);  // A known step lets the compiler vectorize.
        } else {
          CopyEvery<T>(step, source, run.count, target);
        }
      }
      for (const int16_t column : plan.padding) StoreAt(row, column, T{0});
      if (++tap == taps_) {
        tap = 0;
        ++channel;
      }
    }
  });
}

}  // namespace lowbit
