#include "lowbit/ir/ops/elementwise.h"

#include "lowbit/ir/builder.h"
#include "lowbit/ir/ops/quantization.h"
#include "lowbit/passes/quantization/param.h"
#include "lowbit/tests/kernels/everywhere.h"

namespace lowbit {
namespace {

using enum ElementType;

std::vector<ElementType> NumericTypes() {
  std::vector<ElementType> types;
  for (auto type = static_cast<int>(kBool); type <= static_cast<int>(kF64); ++type) {
    types.push_back(static_cast<ElementType>(type));
  }
  return types;
}

// Ties, ends of ranges, subnormals and values that are no numbers.
Tensor HardValues(ElementType type) {
  std::vector<double> values = {0, -0.0, HUGE_VAL, -HUGE_VAL, NAN, 448, 464, 465, 65519, 65520};
  for (int exponent = -28; exponent < 34; exponent += exponent < -10 || exponent > 8 ? 3 : 1) {
    for (const double mantissa : {1.0, 1.0625, 1.125, 1.1875, 1.25, 1.5, 1.75, 1.99999}) {
      values.push_back(std::ldexp(mantissa, exponent));
      values.push_back(-values.back());
    }
  }
  values.push_back(3);
  return Tensor::FromReals(type, {std::ssize(values)}, values);
}

float FloatAt(const Tensor& tensor, const Ints& position) {
  return static_cast<float>(ElementAt(tensor, position));
}

TEST(Convert, AgreesWithScalarRoundingForEveryPairOfTypes) {
  for (const ElementType from : NumericTypes()) {
    const Tensor x = HardValues(from);
    for (const ElementType to : NumericTypes()) {
      EXPECT_TRUE(HasElements(ApplyEverywhere(Convert{to}, {x}),
                              [&](const Ints& at) -> double {
                                const double value = x.Real(at[0]);
                                if (from == to) return value;
                                if (to == kBool) return value != 0 ? 1 : 0;
                                if (!IsInteger(to)) return RoundTo(to, value);
                                if (IsFloat(from)) return RoundTo(to, std::trunc(value));
                                return Tensor::FromIntegers(to, {}, {x.Integer(at[0])}).Real(0);
                              }))
          << "from " << ToString(from);
    }
  }
}

TEST(Convert, DecodesAndEncodesEveryCodeOfTheNarrowFloats) {
  for (const ElementType type :
       {kF4E2M1, kF8E4M3, kF8E4M3Fnuz, kF8E5M2, kF8E5M2Fnuz, kF16, kBF16}) {
    Tensor codes = *Tensor::Allocate(type, {int64_t{1} << BitWidth(type)});
    for (int64_t i = 0; i < codes.size(); ++i) {
      StoreInteger(*IntegerType(BitWidth(type), false), codes.mutable_data(), i, i);
    }
    const auto same = [&](const Ints& at) { return codes.Real(at[0]); };
    const Tensor wide = ApplyEverywhere(Convert{kF32}, {codes});
    EXPECT_TRUE(HasElements(wide, same));
    EXPECT_TRUE(HasElements(ApplyEverywhere(Convert{type, false}, {wide}), same));
  }
}

TEST(Convert, PacksSixBitFloatsAcrossBytesAndTasks) {
  const Ints extents = {3, 70001};
  const Tensor x = UniformTensor(kF32, extents, -30, 30);
  for (const ElementType type : {kF6E2M3, kF6E3M2}) {
    const auto rounded = [&](const Ints& at) {
      return RoundTo(type, x.Real(at[0] * extents[1] + at[1]));
    };
    const Tensor packed = ApplyEverywhere(Convert{type}, {x});
    EXPECT_TRUE(HasElements(packed, rounded));
    EXPECT_TRUE(HasElements(ApplyEverywhere(Convert{kF32}, {packed}), rounded));
  }
  EXPECT_EQ(RangeOf(kF6E2M3), (Interval{-7.5, 7.5}));
  EXPECT_EQ(RangeOf(kF6E3M2), (Interval{-28, 28}));
}

TEST(Convert, OverflowsWithoutSaturation) {
  const Tensor x = Tensor::Scalar(kF32, -1e6);
  EXPECT_TRUE(std::isnan(ApplyEverywhere(Convert{kF8E4M3, false}, {x}).Real(0)));
  EXPECT_EQ(ApplyEverywhere(Convert{kF8E5M2, false}, {x}).Real(0), -HUGE_VAL);
}

TEST(Unary, MatchesTheStandardLibrary) {
  using Kind = Unary::Kind;
  const std::pair<Kind, double (*)(double)> cases[] = {
      {Kind::kAbs, [](double x) { return std::abs(x); }},
      {Kind::kNegate, [](double x) { return -x; }},
      {Kind::kRelu, [](double x) { return x < 0 ? 0 : x; }},
      {Kind::kFloor, [](double x) { return std::floor(x); }},
      {Kind::kCeil, [](double x) { return std::ceil(x); }},
      {Kind::kRound, [](double x) { return std::nearbyint(x); }},
      {Kind::kSqrt, [](double x) { return std::sqrt(x); }},
      {Kind::kReciprocal, [](double x) { return 1 / x; }},
      {Kind::kTanh, [](double x) { return std::tanh(x); }},
      {Kind::kErf, [](double x) { return std::erf(x); }},
      {Kind::kIsNan, [](double x) { return std::isnan(x) ? 1.0 : 0.0; }}};
  for (const ElementType type : {kF32, kF64}) {
    const Tensor x = HardValues(type);
    for (const auto& test : cases) {
      EXPECT_TRUE(HasElements(ApplyEverywhere(Unary{test.first}, {x}), [&](const Ints& at) {
        return RoundTo(type, test.second(x.Real(at[0])));
      })) << Unary{test.first}.name();
    }
  }
}

TEST(Binary, BroadcastsAlongAnyAxes) {
  const std::pair<Ints, Ints> cases[] = {{{}, {}},
                                         {{5, 1001}, {}},
                                         {{5, 1001}, {5, 1}},
                                         {{5, 1001}, {1001}},
                                         {{1001, 5}, {5}},
                                         {{1001, 5}, {1001, 1}},
                                         {{70, 1}, {1, 90}},
                                         {{9, 7, 3, 33}, {7, 1, 33}},
                                         {{3, 1, 600}, {4, 1}},
                                         {{9, 7, 11, 9}, {9, 1, 11, 1}},
                                         {{0, 4}, {4}}};
  for (const ElementType type : {kF32, kF16, kF64, kI4, kI32}) {
    for (const auto& [a_extents, b_extents] : cases) {
      const Tensor a = UniformTensor(type, a_extents, -3, 3);
      const Tensor b = UniformTensor(type, b_extents, -3, 3, 2);
      EXPECT_TRUE(HasElements(ApplyEverywhere(kSubtract, {a, b}), [&](const Ints& at) {
        return RoundTo(type, ElementAt(a, at) - ElementAt(b, at));
      }));
    }
  }
}

TEST(Binary, ComputesEachKindOfIntegers) {
  using Kind = Binary::Kind;
  const std::pair<Kind, Ints> cases[] = {
      {Kind::kAdd, {-5, 5, 127, 5, -56}},       {Kind::kMultiply, {-14, -14, -128, 0, 16}},
      {Kind::kDivide, {-3, -3, -128, 0, 1}},    {Kind::kModulo, {1, -1, 0, 0, 0}},
      {Kind::kRemainder, {-1, 1, 0, 0, 0}},     {Kind::kPower, {49, 0, 0, 1, 0}},
      {Kind::kMinimum, {-7, -2, -128, 0, 100}}, {Kind::kMaximum, {2, 7, -1, 5, 100}},
      {Kind::kPRelu, {-14, 7, -128, 5, 100}},   {Kind::kEqual, {0, 0, 0, 0, 1}},
      {Kind::kGreater, {0, 1, 0, 1, 0}},        {Kind::kLessEqual, {1, 0, 1, 0, 1}}};
  const Tensor a = Tensor::FromIntegers(kI8, {5}, {-7, 7, -128, 5, 100});
  const Tensor b = Tensor::FromIntegers(kI8, {5}, {2, -2, -1, 0, 100});
  for (const auto& [kind, expected] : cases) {
    EXPECT_EQ(ApplyEverywhere(Binary{kind}, {a, b}).ToIntegers(), expected) << Binary{kind}.name();
  }
}

TEST(Binary, KeepsAllBitsOfWideIntegers) {
  const Tensor least = Tensor::List({INT64_MIN});
  EXPECT_EQ(ApplyEverywhere(kDivide, {least, Tensor::List({-1})}), least);
  EXPECT_EQ(ApplyEverywhere(kAdd, {least, Tensor::List({1})}).Integer(0), INT64_MIN + 1);
  for (const ElementType type : {kU8, kU32, kU64}) {
    const Tensor top = Tensor::FromIntegers(type, {}, {-1});
    EXPECT_EQ(ApplyEverywhere(kMaximum, {top, Tensor::Scalar(type, 1)}), top);
  }
}

TEST(Binary, MinimumAndMaximumKeepNan) {
  const Tensor a = Tensor::FromReals(kF32, {2}, {NAN, 1});
  const Tensor b = Tensor::FromReals(kF32, {2}, {1, NAN});
  for (const Binary op : {kMinimum, kMaximum}) {
    EXPECT_TRUE(HasElements(ApplyEverywhere(op, {a, b}), [](const Ints&) { return NAN; }));
  }
}

TEST(Where, SelectsElementsOfEveryType) {
  const Tensor test = Tensor::FromIntegers(kBool, {3, 1}, {1, 0, 1});
  for (const ElementType type : NumericTypes()) {
    const Tensor a = HardValues(type);
    const Tensor b = Tensor::Scalar(type, 1);
    EXPECT_TRUE(HasElements(ApplyEverywhere(Where{}, {test, a, b}),
                            [&](const Ints& at) { return ElementAt(at[0] == 1 ? b : a, at); }));
  }
}

TEST(Quantize, RoundsTiesInEachMode) {
  using enum Quantize::Rounding;
  const std::pair<Quantize::Rounding, Ints> cases[] = {
      {kHalfEven, {-2, 0, 0, 2, 2, -128}},       {kHalfAway, {-3, 0, 1, 2, 2, -128}},
      {kHalfTowardZero, {-2, 0, 0, 1, 2, -128}}, {kFloor, {-3, -1, 0, 1, 1, -128}},
      {kCeil, {-2, 0, 1, 2, 2, -128}},           {kTowardZero, {-2, 0, 0, 1, 1, -128}},
      {kAway, {-3, -1, 1, 2, 2, -128}}};
  const Tensor x = Tensor::FromReals(kF32, {6}, {-5, -0.5, 1, 3, 3.5, NAN});
  for (const auto& [rounding, expected] : cases) {
    const Quantize op = {.type = kI8, .rounding = rounding};
    EXPECT_EQ(ApplyEverywhere(op, {x, Tensor::Scalar(kF32, 2)}).ToIntegers(), expected);
  }
}

TEST(Quantize, GivesCodesOfEveryWidthAlongEachAxis) {
  const Tensor x = UniformTensor(kF32, {7, 777}, -40, 40);
  for (const ElementType type : {kU2, kI4, kU4, kU8, kI8, kI16, kI32}) {
    for (const Ints& extents : {Ints{}, Ints{7, 1}, Ints{777}}) {
      const Tensor scale = UniformTensor(kF32, extents, 0.1, 9);
      const Tensor zero = UniformTensor(type, extents, 0, 3);
      const Tensor codes = ApplyEverywhere(Quantize{.type = type}, {x, scale, zero});
      EXPECT_TRUE(HasElements(codes, [&](const Ints& at) {
        return RoundTo(type,
                       std::nearbyint(FloatAt(x, at) / FloatAt(scale, at)) + FloatAt(zero, at));
      }));
      EXPECT_TRUE(
          HasElements(ApplyEverywhere(Dequantize{}, {codes, scale, zero}), [&](const Ints& at) {
            return (FloatAt(codes, at) - FloatAt(zero, at)) * FloatAt(scale, at);
          }));
    }
  }
}

TEST(Quantize, GivesSmallFloatsAsConvertDoes) {
  const Tensor x = UniformTensor(kF32, {3, 4111}, -900, 900);
  const Tensor scale = UniformTensor(kF32, {4111}, 0.01, 900);
  const Tensor quotient = ApplyEverywhere(kDivide, {x, scale});
  for (const ElementType type : {kF8E4M3, kF8E4M3Fnuz, kF8E5M2, kF8E5M2Fnuz}) {
    for (const bool saturate : {true, false}) {
      EXPECT_TRUE(ApplyEverywhere(Quantize{.type = type, .saturate = saturate}, {x, scale}) ==
                  ApplyEverywhere(Convert{type, saturate}, {quotient}));
    }
  }
}

TEST(Dequantize, TakesWholeAndRaggedBlocks) {
  for (const int64_t extent : {96, 75}) {
    for (const int64_t axis : {0, 1}) {
      Ints extents = {70, 70};
      extents[axis] = extent;
      const Tensor codes = UniformTensor(kU4, extents, 0, 15);
      extents[axis] = 3;
      const Tensor scale = UniformTensor(kF32, extents, 0.1, 1);
      const Tensor zero = UniformTensor(kU4, extents, 0, 15, 2);
      const Dequantize op = {.blocks = {axis, 32}};
      EXPECT_TRUE(HasElements(ApplyEverywhere(op, {codes, scale, zero}), [&](const Ints& at) {
        Ints block = at;
        block[axis] /= 32;
        return (FloatAt(codes, at) - FloatAt(zero, block)) * FloatAt(scale, block);
      }));
    }
  }
}

TEST(FakeQuantize, HandlesInvertedAndEmptyIntervals) {
  const Tensor x = Tensor::FromReals(kF32, {5}, {-1, 0.5, 1, 2, 5});
  const Tensor low = Tensor::FromReals(kF32, {3, 1}, {0, 4, 1});
  const Tensor high = Tensor::FromReals(kF32, {3, 1}, {4, 0, 1});
  const Tensor data = ApplyEverywhere(kAdd, {x, Tensor::FromReals(kF32, {3, 1}, {0, 0, 0})});
  const Tensor levels = ApplyEverywhere(
      FakeQuantize{5, kU8}, {data, low, high, Tensor::Scalar(kF32, 0), Tensor::Scalar(kF32, 4)});
  EXPECT_EQ(levels.ToIntegers(), (Ints{0, 0, 1, 2, 4, 0, 4, 3, 2, 4, 0, 0, 0, 4, 4}));
}

// Whether the kernel gives the values that the op's simpler form does.
testing::AssertionResult MatchesDecomposition(const Op& op, const Tensors& inputs) {
  Graph graph;
  GraphBuilder builder(graph);
  Values values;
  for (const Tensor& input : inputs) values.push_back(builder.Constant(input));
  builder.Output("y", op.Decompose(builder, values).value()[0]);
  const Tensor expected = Evaluator().Run(graph, {}).value()[0];
  return HasElements(ApplyEverywhere(op, inputs),
                     [&](const Ints& at) { return ElementAt(expected, at); });
}

TEST(Kernels, MatchTheirDecompositions) {
  for (const ElementType real : {kF32, kF16, kF64}) {
    const Tensor x = UniformTensor(real, {9, 50}, -9, 9);
    const Tensor low = UniformTensor(real, {9, 1}, -5, -1);
    const Tensor high = UniformTensor(real, {50}, 0.01, 5);
    const Tensor codes = UniformTensor(kU8, {9, 50}, 0, 255);
    const Tensor zero = Tensor::Scalar(kU8, 7);
    EXPECT_TRUE(MatchesDecomposition(FakeQuantize{255}, {x, low, high, high, low}));
    EXPECT_TRUE(MatchesDecomposition(Quantize{.low = 2, .high = 200}, {x, high, zero}));
    EXPECT_TRUE(MatchesDecomposition(
        Quantize{.type = real, .low = -7, .high = 7, .zero_first = true}, {x, high, low}));
    EXPECT_TRUE(MatchesDecomposition(Quantize{.type = kF8E4M3}, {x, high}));
    EXPECT_TRUE(MatchesDecomposition(Dequantize{real}, {codes, high, zero}));
    EXPECT_TRUE(MatchesDecomposition(ScaleShift{}, {codes, high, low}));
    EXPECT_TRUE(
        MatchesDecomposition(Clamp{}, {x, Tensor::Scalar(real, 0), Tensor::Scalar(real, 6)}));
  }
}

TEST(ShiftCodes, ShiftsAndReflectsBetweenTypes) {
  const Tensor codes = UniformTensor(kI4, {4999}, -8, 7);
  for (const ElementType type : {kU4, kU8, kI16, kI64, kF32}) {
    EXPECT_TRUE(HasElements(ApplyEverywhere(ShiftCodes{type, 8}, {codes}),
                            [&](const Ints& at) { return 8 + ElementAt(codes, at); }));
    EXPECT_TRUE(HasElements(ApplyEverywhere(ShiftCodes{type, 7, true}, {codes}),
                            [&](const Ints& at) { return 7 - ElementAt(codes, at); }));
  }
}

}  // namespace
}  // namespace lowbit
