#include "lowbit/ir/tensor.h"

#include <gmock/gmock.h>

#include <cmath>
#include <cstring>

#include "lowbit/passes/quantization/param.h"
#include "lowbit/tests/support/expect.h"

namespace lowbit {
namespace {

using enum ElementType;
using testing::ElementsAre;

constexpr ElementType kSmallFloats[] = {kF4E2M1,     kF8E4M3, kF8E4M3Fnuz, kF8E5M2,
                                        kF8E5M2Fnuz, kF8E8M0, kF16,        kBF16};

double Decode(ElementType type, uint16_t code) {
  return LoadReal(type, reinterpret_cast<const std::byte*>(&code), 0);
}

int Encode(ElementType type, double value) {
  uint16_t code = 0;
  StoreReal(type, reinterpret_cast<std::byte*>(&code), 0, value);
  return code;
}

absl::Span<const std::byte> Bytes(absl::string_view text) {
  return {reinterpret_cast<const std::byte*>(text.data()), text.size()};
}

TEST(TensorTest, ViewsAnyByteButZeroAsTrue) {
  const std::byte bytes[] = {std::byte{0}, std::byte{1}, std::byte{200}};
  ASSERT_OK_AND_ASSIGN(const Tensor tensor, Tensor::View(kBool, {3}, bytes, nullptr));
  EXPECT_TRUE(tensor == Tensor::FromIntegers(kBool, {3}, {0, 1, 1}));
}

TEST(ElementTypeTest, NamesRoundTrip) {
  for (int index = 0; index <= static_cast<int>(kString); ++index) {
    const auto type = static_cast<ElementType>(index);
    EXPECT_EQ(ParseElementType(ToString(type)), type);
  }
  EXPECT_EQ(ParseElementType("u7"), std::nullopt);
  EXPECT_EQ(IntegerType(4, true), kI4);
  EXPECT_EQ(IntegerType(3, true), std::nullopt);
}

TEST(ElementTypeTest, RangesAreThoseOfOnnx) {
  EXPECT_EQ(RangeOf(kI4), (Interval{-8, 7}));
  EXPECT_EQ(RangeOf(kU16), (Interval{0, 65535}));
  EXPECT_EQ(RangeOf(kF4E2M1), (Interval{-6, 6}));
  EXPECT_EQ(RangeOf(kF8E4M3).high, 448);
  EXPECT_EQ(RangeOf(kF8E4M3Fnuz).high, 240);
  EXPECT_EQ(RangeOf(kF8E5M2).high, 57344);
  EXPECT_EQ(RangeOf(kF8E5M2Fnuz).high, 57344);
  EXPECT_EQ(RangeOf(kF8E8M0), (Interval{0x1p-127, 0x1p127}));
  EXPECT_EQ(RangeOf(kF16).high, 65504);
}

TEST(ElementTypeTest, EveryFiniteCodeRoundTrips) {
  for (const ElementType type : kSmallFloats) {
    for (int code = 0; code < 1 << BitWidth(type); ++code) {
      const double value = Decode(type, code);
      if (!std::isfinite(value)) continue;
      ASSERT_EQ(Encode(type, value), code) << ToString(type);
    }
  }
}

TEST(ElementTypeTest, TiesGoToTheEvenCode) {
  for (const ElementType type : kSmallFloats) {
    for (int code = 0; type != kF8E8M0 && Decode(type, code) < RangeOf(type).high; ++code) {
      const double middle = (Decode(type, code) + Decode(type, code + 1)) / 2;
      ASSERT_EQ(Encode(type, middle), code + code % 2) << ToString(type);
      ASSERT_EQ(Encode(type, std::nextafter(middle, 0)), code) << ToString(type);
      ASSERT_EQ(Encode(type, std::nextafter(middle, HUGE_VAL)), code + 1) << ToString(type);
    }
  }
  EXPECT_EQ(RoundTo(kU8, 2.5), 2);
  EXPECT_EQ(RoundTo(kI8, -3.5), -4);
}

TEST(ElementTypeTest, SpecialValues) {
  EXPECT_EQ(Encode(kF8E4M3, NAN), 0x7f);
  EXPECT_EQ(Encode(kF8E4M3Fnuz, NAN), 0x80);
  EXPECT_EQ(Encode(kF8E5M2Fnuz, -0.0), 0);
  EXPECT_EQ(Decode(kF8E4M3, 1), 0x1p-9);
  EXPECT_EQ(Decode(kF8E5M2, 0xfc), -HUGE_VAL);
  EXPECT_EQ(RoundTo(kF8E5M2, -HUGE_VAL), -57344);
  EXPECT_EQ(RoundTo(kF16, 65519), 65504);
  EXPECT_EQ(RoundTo(kF16, 65520), HUGE_VAL);
  EXPECT_EQ(RoundTo(kI8, NAN), 0);
  EXPECT_EQ(RoundTo(kU4, 99), 15);
  EXPECT_EQ(Tensor::Scalar(kI64, 1e30).Integer(0), INT64_MAX);
}

TEST(ElementTypeTest, LosslessMeansThatEveryValueSurvives) {
  for (int from = static_cast<int>(kU2); from <= static_cast<int>(kF64); ++from) {
    const auto source = static_cast<ElementType>(from);
    for (int to = static_cast<int>(kU2); BitWidth(source) <= 8 && to <= static_cast<int>(kF64);
         ++to) {
      const auto target = static_cast<ElementType>(to);
      bool survives = true;
      for (int code = 0; code < 1 << BitWidth(source); ++code) {
        const double value = Decode(source, code);
        survives &= std::isnan(value) || RoundTo(target, value) == value;
      }
      EXPECT_EQ(IsLossless(source, target), survives || from == to)
          << ToString(source) << " to " << ToString(target);
    }
  }
  EXPECT_TRUE(IsLossless(kU16, kF32));
  EXPECT_FALSE(IsLossless(kI32, kF32));
  EXPECT_FALSE(IsLossless(kBF16, kF16));
  EXPECT_FALSE(IsLossless(kU64, kI64));
}

TEST(ShapeTest, BroadcastingKeepsNamesOnlyWhereTheyHold) {
  const Dim n = Dim::Named("N");
  const Dim m = Dim::Named("M");
  EXPECT_EQ(ToString(*BroadcastShapes({n, 1, n, n, 3}, {m, n, m, Dim()})), "[N,M,N,?,3]");
  EXPECT_EQ(ToString(*BroadcastShapes({2}, Shape::Unranked())), "[*]");
  EXPECT_ERROR(BroadcastShapes({2}, {3}), "[2] and [3] do not broadcast");
}

TEST(ShapeTest, MergeCombinesOrContradicts) {
  const TensorType named = {kUnknown, {Dim::Named("N"), Dim(), Dim::Named("K")}};
  EXPECT_EQ(ToString(*Merge(named, {kF32, {Dim::Named("M"), Dim::Named("M"), 3}})), "f32[N,M,3]");
  EXPECT_ERROR(Merge(named, {kF32, {1}}), "contradict");
  EXPECT_ERROR(Merge(TensorType{kU8}, TensorType{kI8}), "contradict");
}

TEST(ShapeTest, LimitsHoldWithoutOverflow) {
  EXPECT_OK(CheckExtents({1 << 24, 1 << 24}));
  EXPECT_ERROR(CheckExtents({INT64_MAX, INT64_MAX, 0}), "limit");
  EXPECT_ERROR(CheckExtents({2, -1}), "negative");
  EXPECT_ERROR(CheckShape(Shape::OfRank(kMaxRank + 1)), "rank 33");
  EXPECT_ERROR(NormalizeAxis(INT64_MIN, 3), "out of range");
}

TEST(TensorTest, PacksTheFirstElementIntoTheLowestBits) {
  const Tensor tensor = Tensor::FromIntegers(kI4, {3}, {1, -2, -8});
  EXPECT_THAT(absl::MakeSpan(tensor.data(), tensor.byte_size()),
              ElementsAre(std::byte{0xe1}, std::byte{0x08}));
  EXPECT_THAT(tensor.ToIntegers(), ElementsAre(1, -2, -8));
  EXPECT_EQ(*Tensor::FromIntegers(kU2, {4}, {0, 1, 2, 3}).data(), std::byte{0xe4});
  EXPECT_EQ(tensor, *Tensor::View(kI4, {3}, Bytes("\xe1\xf8"), nullptr));
  EXPECT_NE(tensor, *Tensor::View(kI4, {3}, Bytes("\xe1\xf9"), nullptr));
}

TEST(TensorTest, AllocatesAlignedMemoryOrFails) {
  for (const int64_t size : {0, 3, 5000, 3 << 20}) {
    ASSERT_OK_AND_ASSIGN(Tensor tensor, Tensor::Allocate(kF32, {size}));
    EXPECT_EQ(reinterpret_cast<uintptr_t>(tensor.data()) % 16, 0);
    std::memset(tensor.mutable_data(), 0, tensor.byte_size());
  }
  EXPECT_ERROR(Tensor::Allocate(kF64, {kMaxElements}), "out of memory");
  EXPECT_ERROR(Tensor::Allocate(kF32, {-1}), "negative");
}

TEST(TensorTest, ViewsCheckTheirBytes) {
  EXPECT_ERROR(Tensor::View(kF32, {2}, Bytes("1234567"), nullptr), "needs 8 bytes, but has 7");
  const absl::string_view strings("\2\0\0\0hi\0\0\0\0", 10);
  EXPECT_OK(Tensor::View(kString, {2}, Bytes(strings), nullptr));
  EXPECT_ERROR(Tensor::View(kString, {1}, Bytes(strings), nullptr), "strings");
  EXPECT_ERROR(Tensor::View(kString, {3}, Bytes(strings), nullptr), "strings");
  EXPECT_ERROR(Tensor::View(kString, {1}, Bytes(strings.substr(0, 5)), nullptr), "strings");
}

TEST(TensorTest, MaterializeCopiesOnlyWhatIsUnaligned) {
  const Tensor bytes = Tensor::FromIntegers(kU8, {5}, {9, 1, 0, 2, 0});
  EXPECT_EQ(bytes.Materialize()->data(), bytes.data());
  ASSERT_OK_AND_ASSIGN(const Tensor view, Tensor::View(kU16, {2}, {bytes.data() + 1, 4}, nullptr));
  EXPECT_NE(view.Materialize()->data(), view.data());
  EXPECT_THAT(view.Materialize()->ToIntegers(), ElementsAre(1, 2));
}

TEST(TensorTest, LazyTensorsReadLikeOthers) {
  struct Counting : TensorSource {
    void Read(int64_t first, int64_t count, std::byte* out) const override {
      EXPECT_EQ(first % 2, 0);
      for (int64_t i = 0; i < count; ++i) StoreInteger(kU4, out, i, first + i);
    }
  };
  const Tensor lazy = Tensor::Lazy(kU4, {5}, std::make_shared<Counting>());
  EXPECT_EQ(lazy.Real(3), 3);
  EXPECT_EQ(lazy, Tensor::FromIntegers(kU4, {5}, {0, 1, 2, 3, 4}));
  EXPECT_EQ(lazy.Materialize()->source(), nullptr);
  EXPECT_THAT(lazy.Reshaped({1, 5}).ToReals(), ElementsAre(0, 1, 2, 3, 4));
}

}  // namespace
}  // namespace lowbit
