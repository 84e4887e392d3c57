#include "lowbit/ir/ops/rescale.h"

#include <gtest/gtest.h>

#include <random>

#include "absl/numeric/int128.h"
#include "lowbit/kernels/evaluator.h"
#include "lowbit/passes/quantization/param.h"
#include "lowbit/tests/support/expect.h"

namespace lowbit {
namespace {

using enum ElementType;
using enum Rescale::Rounding;

absl::StatusOr<Ints> Apply(Rescale op, const Ints& x, int64_t multiplier, int64_t shift,
                           int64_t zero = 0) {
  static const Evaluator kEvaluator(KernelRegistry::Standard(), 1);
  op.shift = Tensor::FromIntegers(kI8, {}, {shift});
  LOWBIT_ASSIGN_OR_RETURN(const Tensors results,
                          kEvaluator.Apply(op, {Tensor::FromIntegers(kI32, {std::ssize(x)}, x),
                                                Tensor::FromIntegers(kI32, {}, {multiplier}),
                                                Tensor::FromIntegers(kI32, {}, {zero})}));
  return results[0].ToIntegers();
}

Ints Round(Rescale::Rounding rounding, const Ints& x, int64_t multiplier, int64_t shift) {
  return Apply({.type = kI32, .rounding = rounding}, x, multiplier, shift).value_or(Ints());
}

constexpr int64_t kHalf = 1 << 30;  // As a multiplier of 32 bits.

TEST(RescaleTest, EachRoundingBreaksTiesItsOwnWay) {
  const Ints quarters = {-10, -6, -2, 2, 6, 10, -3, 3};
  EXPECT_EQ(Round(kHalfEven, quarters, kHalf, 32), Ints({-2, -2, 0, 0, 2, 2, -1, 1}));
  EXPECT_EQ(Round(kHalfUp, quarters, kHalf, 32), Ints({-2, -1, 0, 1, 2, 3, -1, 1}));
  EXPECT_EQ(Round(kDouble, quarters, kHalf, 32), Ints({-3, -2, -1, 1, 2, 3, -1, 1}));
}

// 1/4 goes to 1/2 in the first rounding, and on to 1 in the second. -1/4 goes up to 0.
TEST(RescaleTest, DoubleRoundingCanMissTheNearest) {
  EXPECT_EQ(Round(kDouble, {1, 5, -1, -5}, kHalf, 32), Ints({1, 2, 0, -1}));
  EXPECT_EQ(Round(kHalfUp, {1, 5, -1, -5}, kHalf, 32), Ints({0, 1, 0, -1}));
  const Rescale narrow{.type = kI32, .rounding = kDouble, .multiplier_bits = 16};
  EXPECT_EQ(*Apply(narrow, {1, 5, -1, -5}, 1 << 14, 16), Ints({1, 2, 0, -1}));
}

TEST(RescaleTest, DoubleRoundingOfAShortShiftIsHalfUp) {
  EXPECT_EQ(Round(kDouble, {-3, -1, 1, 3}, kHalf, 31), Ints({-1, 0, 1, 2}));
  EXPECT_EQ(Round(kDouble, {-3, -1, 1, 3}, 3 << 29, 30), Ints({-4, -1, 2, 5}));
}

absl::int128 Nearest(absl::int128 x, int shift, absl::FunctionRef<bool(absl::int128)> tie_goes_up) {
  const absl::int128 below = x >> shift;
  const absl::int128 unit = absl::int128(1) << shift;
  const absl::int128 twice_rest = 2 * (x - below * unit);
  return below + (twice_rest > unit || (twice_rest == unit && tie_goes_up(below)) ? 1 : 0);
}

int64_t Expected(Rescale::Rounding rounding, absl::int128 product, int shift) {
  const int first = rounding == kDouble ? std::min(shift, 31) : shift;
  absl::int128 result = Nearest(
      product, first, [&](absl::int128 below) { return rounding != kHalfEven || below % 2 != 0; });
  result = Nearest(result, shift - first, [](absl::int128 below) { return below >= 0; });
  return static_cast<int64_t>(std::clamp<absl::int128>(result, INT32_MIN, INT32_MAX));
}

TEST(RescaleTest, NothingOverflowsAtAnyShift) {
  std::mt19937 random(1);  // NOLINT(cert-msc51-cpp)
  Ints x = {INT32_MIN, INT32_MAX, 0, 1, -1};
  for (int bits = 0; bits < 31; ++bits) x.push_back(static_cast<int32_t>(random()) >> bits);
  for (const Rescale::Rounding rounding : {kHalfEven, kHalfUp, kDouble}) {
    for (int shift = 1; shift <= Rescale::kMaxShift; ++shift) {
      for (const int64_t multiplier : {int64_t{INT32_MAX}, int64_t{INT32_MIN}, kHalf}) {
        Ints expected;
        for (const int64_t value : x) {
          expected.push_back(Expected(rounding, absl::int128(value) * multiplier, shift));
        }
        ASSERT_EQ(Round(rounding, x, multiplier, shift), expected) << shift << " " << multiplier;
      }
    }
  }
}

TEST(RescaleTest, AddsTheZeroPointAndThenSaturates) {
  EXPECT_EQ(*Apply({.low = 3, .high = 15}, {-100, -1, 1, 3, 1000}, 1, 1, 7),
            Ints({3, 7, 7, 9, 15}));
}

TEST(RescaleTest, RejectsWhatItCannotCompute) {
  EXPECT_ERROR(Apply({}, {1}, 1, 0), "shifts by 0 bits");
  EXPECT_ERROR(Apply({}, {1}, 1, 62), "shifts by 62 bits");
  EXPECT_ERROR(Apply({.multiplier_bits = 33}, {1}, 1, 1), "33 bits");
  EXPECT_ERROR(Apply({.high = 256}, {1}, 1, 1), "cannot give u8 codes");
}

}  // namespace
}  // namespace lowbit
