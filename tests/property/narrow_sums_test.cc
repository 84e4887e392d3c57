// Sums that wrap or saturate, against loops that take one product at a time.
#include "lowbit/ir/ops/narrow_sums.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>

#include "lowbit/kernels/evaluator.h"
#include "lowbit/tests/support/expect.h"

namespace lowbit {
namespace {

class NarrowSumsTest : public testing::Test {
 protected:
  static constexpr int kCases = 150;

  int64_t Draw(int64_t low, int64_t high) {
    return low + static_cast<int64_t>(random_() % static_cast<uint64_t>(high - low + 1));
  }

  // Small codes are summed in floats, and large ones in integers.
  void DrawAccumulator() {
    most_ = int64_t{1} << Draw(1, 15);
    accumulator_ = {Draw(4, 36), static_cast<Accumulator::Overflow>(Draw(0, 1))};
    type_ = accumulator_.bits > 32 || Draw(0, 3) == 0 ? ElementType::kI64 : ElementType::kI32;
  }

  Tensor DrawCodes(const Ints& extents) {
    Ints values(ElementCount(extents));
    for (int64_t& value : values) value = Draw(-most_, most_ - 1);
    return Tensor::FromIntegers(ElementType::kI16, extents, values);
  }

  int64_t Accumulate(int64_t sum, int64_t product) {
    const int64_t half = int64_t{1} << (accumulator_.bits - 1);
    const int64_t exact = sum + product;
    overflows_ += exact < -half || exact >= half ? 1 : 0;
    return accumulator_.overflow == Accumulator::Overflow::kWrap
               ? ((exact + half) & (2 * half - 1)) - half
               : std::clamp(exact, -half, half - 1);
  }

  void Check(const Op& op, const Tensors& inputs, const Ints& expected) {
    ASSERT_OK_AND_ASSIGN(const Tensors results, evaluator_.Apply(op, inputs));
    ASSERT_EQ(results[0].ToIntegers(), expected)
        << accumulator_.bits << " bits, " << ToString(accumulator_.overflow);
  }

  void TearDown() override { EXPECT_GT(overflows_, kCases); }

  std::mt19937_64 random_{1};
  Evaluator evaluator_;
  Accumulator accumulator_;
  ElementType type_ = ElementType::kI32;
  int64_t most_ = 0;
  int64_t overflows_ = 0;
};

TEST_F(NarrowSumsTest, AMatMulSumsAlongItsAxis) {
  for (int i = 0; i < kCases; ++i) {
    DrawAccumulator();
    const int64_t rows = Draw(1, 4);
    const int64_t depth = Draw(1, 150);
    const int64_t columns = Draw(1, 40);
    const bool transposed = Draw(0, 1) == 1;
    const Tensor a = DrawCodes({2, rows, depth});
    const Tensor b = DrawCodes(transposed ? Ints{columns, depth} : Ints{depth, columns});
    const Tensor zero = DrawCodes({});
    Ints sums(2 * rows * columns);
    for (int64_t place = 0; place < std::ssize(sums); ++place) {
      const int64_t column = place % columns;
      for (int64_t k = 0; k < depth; ++k) {
        const int64_t x = a.Integer(place / columns * depth + k) - zero.Integer(0);
        sums[place] = Accumulate(
            sums[place], x * b.Integer(transposed ? column * depth + k : k * columns + column));
      }
    }
    Check(NarrowMatMul{{.transpose_b = transposed, .type = type_}, accumulator_}, {a, b, zero},
          sums);
  }
}

TEST_F(NarrowSumsTest, AConvolutionSumsByChannelAndThenByTap) {
  for (int i = 0; i < kCases; ++i) {
    DrawAccumulator();
    const int64_t groups = Draw(1, 2);
    const int64_t channels = Draw(1, 9);
    const int64_t side = Draw(3, 8);
    const int64_t stride = Draw(1, 2);
    const int64_t out = (side - 1) / stride + 1;
    const Tensor x = DrawCodes({1, groups * channels, side, side});
    const Tensor weights = DrawCodes({2 * groups, channels, 3, 3});
    const Tensor zero = DrawCodes({});
    Ints sums(2 * groups * out * out);
    for (int64_t place = 0; place < std::ssize(sums); ++place) {
      const int64_t filter = place / (out * out);
      for (int64_t k = 0; k < channels * 9; ++k) {
        const int64_t row = place / out % out * stride + k / 3 % 3 - 1;
        const int64_t column = place % out * stride + k % 3 - 1;
        if (std::min(row, column) < 0 || std::max(row, column) >= side) continue;
        const int64_t code =
            x.Integer(((filter / 2 * channels + k / 9) * side + row) * side + column);
        sums[place] = Accumulate(
            sums[place], (code - zero.Integer(0)) * weights.Integer(filter * channels * 9 + k));
      }
    }
    const Window window = {.strides = {stride, stride}, .pads_begin = {1, 1}, .pads_end = {1, 1}};
    Check(NarrowConvolution{{.window = window, .groups = groups, .type = type_}, accumulator_},
          {x, weights, Tensor(), zero}, sums);
  }
}

}  // namespace
}  // namespace lowbit
