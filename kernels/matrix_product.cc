#include "lowbit/kernels/matrix_product.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "lowbit/kernels/converter.h"
#include "lowbit/kernels/elementwise_kernels.h"
#include "lowbit/kernels/unaligned.h"

namespace lowbit {
namespace {

using enum ElementType;

// Blocks of a, b and the sums fit a core's second-level cache together.
constexpr int64_t kBlockDepth = 256;
constexpr int64_t kBlockColumns = 256;
constexpr int64_t kBlockRows = 264;
// The loops take rows six at a time.
constexpr int64_t kRowStep = 6;
constexpr int64_t kLazyRows = 48;
constexpr int64_t kProductsPerTask = int64_t{1} << 20;

// The range of a byte is taken from its type, and that of anything wider from its values.
absl::StatusOr<Interval> Bounds(const Evaluator& evaluator, const Tensor& tensor, bool is_zero) {
  if (!tensor) return Interval();
  if (!is_zero && BitWidth(tensor.element()) <= 8) return RangeOf(tensor.element());
  LOWBIT_ASSIGN_OR_RETURN(const Tensor values, evaluator.Materialize(tensor));
  Interval bounds;
  for (int64_t i = 0; i < values.size(); ++i) {
    const double value = LoadReal(values.element(), values.data(), i);
    if (i == 0) bounds = {value, value};
    bounds = {std::min(bounds.low, value), std::max(bounds.high, value)};
  }
  return bounds;
}

// Bounds the magnitudes of the elements, the zero points and their differences. At least 1.
absl::StatusOr<double> Magnitude(const Evaluator& evaluator, const Tensor& tensor,
                                 const Tensor& zero) {
  LOWBIT_ASSIGN_OR_RETURN(const Interval x, Bounds(evaluator, tensor, false));
  LOWBIT_ASSIGN_OR_RETURN(const Interval z, Bounds(evaluator, zero, true));
  return std::max({1.0, x.high - z.low, z.high - x.low, x.high, -x.low, z.high, -z.low});
}

void MultiplyIntegers(const Product& product) {
  for (int64_t i = 0; i < product.rows; ++i) {
    const int64_t first = i * product.c_stride;
    for (int64_t j = 0; j < product.columns && !product.accumulate; ++j)
      StoreAt<uint64_t>(product.c, first + j, 0);
    for (int64_t k = 0; k < product.depth; ++k) {
      const auto factor = LoadAt<uint64_t>(product.a, i * product.a_stride + k);
      for (int64_t j = 0; j < product.columns; ++j) {
        const uint64_t term = factor * LoadAt<uint64_t>(product.b, k * product.b_stride + j);
        StoreAt(product.c, first + j, LoadAt<uint64_t>(product.c, first + j) + term);
      }
    }
  }
}

// Computes blocks of the result on one thread.
class Multiplier {
 public:
  Multiplier(const Loops& loops, const Products& products)
      : loops_(loops),
        products_(products),
        factor_width_(WidthOf(products.arithmetic.factor)),
        sum_width_(WidthOf(products.arithmetic.sum)),
        paired_(products.arithmetic.factor == kI16),
        to_sum_(loops, products.arithmetic.factor, products.arithmetic.sum),
        add_(BinaryFormula(loops, kAdd.kind, products.arithmetic.sum).loop) {}

  // `out` is where the block starts in the result.
  void Compute(const Block& block, std::byte* out) {
    // An odd number of cache lines spreads the rows over the cache.
    stride_ = (DivideUp(block.columns, kLoopBlock) | 1) * kLoopBlock;
    // Fewer columns leave room for longer pieces of a's rows, which are quicker to read.
    depth_ = kBlockDepth * (paired_ ? std::clamp<int64_t>(kBlockColumns / stride_, 1, 4) : 1);
    const bool by_slices = !paired_ && !to_sum_.copies();
    if (!by_slices && products_.depth > 0 && !products_.bias && block.columns % kLoopBlock == 0) {
      for (int64_t k = 0; k < products_.depth; k += depth_) {
        MultiplySlice(block, k, out, products_.columns, k > 0);
      }
      return;
    }
    const int64_t size = block.rows * stride_;
    std::byte* sums = sums_.Reserve(size * sum_width_);
    if (by_slices || products_.depth == 0) std::memset(sums, 0, size * sum_width_);
    for (int64_t k = 0; k < products_.depth; k += depth_) {
      std::byte* slice = by_slices ? slice_.Reserve(size * factor_width_) : sums;
      MultiplySlice(block, k, slice, stride_, k > 0 && !by_slices);
      if (by_slices) AddSlice(block, slice, sums);
    }
    for (int64_t i = 0; i < block.rows; ++i) {
      StoreRow(block, i, sums + i * stride_ * sum_width_, out + i * products_.columns * sum_width_);
    }
  }

 private:
  struct Row {
    alignas(64) std::byte bytes[kBlockColumns * sizeof(double)];
  };

  ProductLoop Loop() const {
    if (paired_) return loops_.multiply_pairs;
    if (products_.arithmetic.factor == kI64) return MultiplyIntegers;
    return products_.arithmetic.factor == kF64 ? loops_.multiply_f64 : loops_.multiply_f32;
  }

  void MultiplySlice(const Block& block, int64_t k, std::byte* out, int64_t out_stride,
                     bool accumulate) {
    const int64_t depth = std::min(depth_, products_.depth - k);
    const int64_t step = paired_ ? 2 : 1;
    const int64_t padded = RoundUp(depth, step);
    const int64_t row_bytes = stride_ * factor_width_;
    std::byte* b = b_.Reserve(padded * row_bytes);
    // Stale bytes in the padding could be subnormal numbers, which are slow.
    if (!paired_ && k == 0 && block.columns % kLoopBlock != 0) std::memset(b, 0, depth * row_bytes);
    products_.b->Read({block.product, k, depth, block.column, block.columns}, b, stride_);
    if (paired_) {
      std::memset(b + depth * row_bytes, 0, (padded - depth) * row_bytes);
      std::byte* pairs = slice_.Reserve(padded * row_bytes);
      loops_.pair_rows(b, padded / 2, stride_, pairs);
      b = pairs;
    }

    const Block a_block = {block.product, block.row, block.rows, k, depth};
    const std::byte* a = products_.depth % step == 0 ? products_.a->Find(a_block) : nullptr;
    const int64_t a_stride = a ? products_.depth : padded;
    if (!a) {
      std::byte* copy = a_.Reserve(block.rows * padded * factor_width_);
      products_.a->Read(a_block, copy, padded);
      a = copy;
    }
    Loop()({block.rows, block.columns, padded / step, a, a_stride / step, b, stride_, out,
            out_stride, accumulate});
  }

  void AddSlice(const Block& block, const std::byte* slice, std::byte* sums) const {
    Row terms;
    Row total;
    for (int64_t i = 0; i < block.rows; ++i) {
      std::byte* row = sums + i * stride_ * sum_width_;
      to_sum_(slice, i * stride_, terms.bytes, 0, block.columns);
      const Stream streams[] = {{row, false}, {terms.bytes, false}};
      add_(streams, {}, total.bytes, block.columns);
      std::memcpy(row, total.bytes, block.columns * sum_width_);
    }
  }

  void StoreRow(const Block& block, int64_t i, const std::byte* sums, std::byte* out) const {
    Row bias;
    Row total;
    if (products_.bias) {
      const int64_t row = (block.product * products_.rows + block.row + i) % products_.bias.size();
      loops_.repeat(sum_width_, products_.bias.data() + row * sum_width_, 1, 1, bias.bytes);
      const Stream streams[] = {{sums, false}, {bias.bytes, true}};
      add_(streams, {}, total.bytes, block.columns);
      sums = total.bytes;
    }
    std::memcpy(out, sums, block.columns * sum_width_);
  }

  const Loops& loops_;
  const Products& products_;
  int factor_width_;
  int sum_width_;
  bool paired_;  // Whether the loop takes two steps of the sum at once.
  Converter to_sum_;
  MapLoop add_;
  int64_t stride_ = 0;  // Of the rows of b_, slice_ and sums_.
  int64_t depth_ = 0;   // Of a slice.
  Scratch a_;
  Scratch b_;
  Scratch slice_;
  Scratch sums_;
};

class ProductSource final : public LazySource {
 public:
  ProductSource(const Loops& loops, Products products)
      : loops_(&loops), products_(std::move(products)) {
    grain_ = std::min(kLazyRows * products_.columns, kMaxGrain);
    // Two of these in one lazy source are as many as are worth computing again.
    cost_ = kCostBudget / 3;
  }

  void Read(int64_t first, int64_t count, std::byte* out) const override {
    Multiplier multiplier(*loops_, products_);
    const int width = WidthOf(products_.arithmetic.sum);
    const int64_t columns = products_.columns;
    for (const int64_t end = first + count; first < end;) {
      const int64_t product = first / columns / products_.rows;
      const int64_t row = first / columns % products_.rows;
      const int64_t column = first % columns;
      const int64_t length = std::min(columns - column, end - first);
      const int64_t rows =
          length < columns ? 1
                           : std::min({(end - first) / columns, products_.rows - row, kBlockRows});
      for (int64_t done = 0; done < length; done += kBlockColumns) {
        multiplier.Compute(
            {product, row, rows, column + done, std::min(kBlockColumns, length - done)},
            out + done * width);
      }
      first += rows * length;
      out += rows * length * width;
    }
  }

 private:
  const Loops* loops_;
  Products products_;
};

// Rows are cut finer than the cache needs only to give every thread work.
int64_t BlockHeight(const Products& products, int threads) {
  const int64_t others = products.count * DivideUp(products.columns, kBlockColumns);
  const int64_t wanted = threads == 1 ? 1 : DivideUp(int64_t{2} * threads, others);
  const int64_t blocks = std::max(DivideUp(products.rows, kBlockRows),
                                  std::min(wanted, DivideUp(products.rows, kLazyRows)));
  return RoundUp(DivideUp(products.rows, blocks), kRowStep);
}

}  // namespace

absl::StatusOr<Arithmetic> ChooseArithmetic(const Evaluator& evaluator, const Tensor& a,
                                            const Tensor& a_zero, const Tensor& b,
                                            const Tensor& b_zero, ElementType result) {
  if (IsFloat(result)) return result == kF64 ? Arithmetic{kF64, kF64} : Arithmetic{kF32, kF32};
  for (const Tensor* operand : {&a, &a_zero, &b, &b_zero}) {
    if (*operand && !IsInteger(operand->element())) {
      return Unsupported("an integer sum needs integer operands");
    }
  }
  LOWBIT_ASSIGN_OR_RETURN(const double a_magnitude, Magnitude(evaluator, a, a_zero));
  LOWBIT_ASSIGN_OR_RETURN(const double b_magnitude, Magnitude(evaluator, b, b_zero));
  if (std::max(a_magnitude, b_magnitude) <= INT16_MAX && BitWidth(result) <= 32)
    return Arithmetic{kI16, kI32};
  const double block_sum = a_magnitude * b_magnitude * kBlockDepth;
  return Arithmetic{block_sum < 0x1p53 ? kF64 : kI64, kI64};
}

absl::StatusOr<Tensor> Centered(const Evaluator& evaluator, const Tensor& tensor,
                                const Tensor& zero, ElementType factor) {
  LOWBIT_ASSIGN_OR_RETURN(const Tensor input, SourceOperand(evaluator, tensor, kSmallSize));
  if (!zero) return ConvertElements(evaluator, input, factor);
  return MapElements(evaluator, BinaryFormula(evaluator.loops(), kSubtract.kind, factor),
                     {input, zero}, input.extents());
}

int64_t StoredMatrices::Offset(int64_t product, int64_t row, int64_t column) const {
  const int64_t index = indices_[product % indices_.size()];
  return (index * tensor_.extents()[1] + row) * tensor_.extents()[2] + column;
}

const std::byte* StoredMatrices::Find(const Block& block) const {
  if (transposed_ || !tensor_.data()) return nullptr;
  return tensor_.data() +
         Offset(block.product, block.row, block.column) * WidthOf(tensor_.element());
}

void StoredMatrices::ReadStored(const Block& block, std::byte* out, int64_t stride) const {
  const int64_t first = Offset(block.product, block.row, block.column);
  const int64_t columns = tensor_.extents()[2];
  if (block.columns == columns && stride == columns) {
    return tensor_.Read(first, block.rows * columns, out);
  }
  const int width = WidthOf(tensor_.element());
  for (int64_t i = 0; i < block.rows; ++i) {
    tensor_.Read(first + i * columns, block.columns, out + i * stride * width);
  }
}

void StoredMatrices::Read(const Block& block, std::byte* out, int64_t stride) const {
  if (!transposed_) return ReadStored(block, out, stride);
  const int width = WidthOf(tensor_.element());
  Scratch scratch;
  std::byte* stored = scratch.Reserve(kLoopBlock * block.rows * width);
  for (int64_t done = 0; done < block.columns; done += kLoopBlock) {
    const int64_t count = std::min(kLoopBlock, block.columns - done);
    ReadStored({block.product, block.column + done, count, block.row, block.rows}, stored,
               block.rows);
    loops_->transpose(width, stored, block.rows, count, block.rows, out + done * width, stride,
                      nullptr);
  }
}

int64_t BlockWidth(int64_t columns) {
  return RoundUp(DivideUp(columns, DivideUp(columns, kBlockColumns)), kLoopBlock);
}

absl::StatusOr<Tensor> Multiply(const Evaluator& evaluator, const Products& products) {
  const ElementType type = products.arithmetic.sum;
  LOWBIT_ASSIGN_OR_RETURN(
      Tensor result, Tensor::Allocate(type, {products.count, products.rows, products.columns}));
  const int64_t height = BlockHeight(products, evaluator.threads());
  const int64_t width = BlockWidth(products.columns);
  const int64_t down = DivideUp(products.rows, height);
  const int64_t across = DivideUp(products.columns, width);
  const int64_t grain = DivideUp(kProductsPerTask, height * width * (products.depth + 1));
  evaluator.ParallelFor(products.count * down * across, grain, [&](int64_t begin, int64_t end) {
    Multiplier multiplier(evaluator.loops(), products);
    for (int64_t task = begin; task < end; ++task) {
      const int64_t product = task / across / down;
      const int64_t row = task / across % down * height;
      const int64_t column = task % across * width;
      const int64_t first = (product * products.rows + row) * products.columns + column;
      multiplier.Compute({product, row, std::min(height, products.rows - row), column,
                          std::min(width, products.columns - column)},
                         result.mutable_data() + first * WidthOf(type));
    }
  });
  return result;
}

absl::StatusOr<Tensor> MultiplyLazily(const Evaluator& evaluator, Products products) {
  const ElementType type = products.arithmetic.sum;
  const Ints extents = {products.count, products.rows, products.columns};
  return FromSource(type, extents, ProductSource(evaluator.loops(), std::move(products)));
}

}  // namespace lowbit
