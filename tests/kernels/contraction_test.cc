#include "lowbit/ir/ops/contraction.h"

#include "lowbit/passes/quantization/param.h"
#include "lowbit/passes/targets/target.h"
#include "lowbit/tests/kernels/everywhere.h"

namespace lowbit {
namespace {

using enum ElementType;

// Sums in order, in T. The operands have rank 2 or more.
template <typename T>
testing::AssertionResult MultipliesAs(const MatMul& op, const Tensor& a, const Tensor& b,
                                      const Tensor& a_zero = {}, const Tensor& b_zero = {}) {
  const int64_t depth = a.extents()[a.rank() - (op.transpose_a ? 2 : 1)];
  const Tensor result = ApplyEverywhere(op, {a, b, a_zero, b_zero});
  return HasElements(result, [&](const Ints& at) {
    const size_t last = at.size() - 1;
    T sum = 0;
    for (int64_t k = 0; k < depth; ++k) {
      Ints left = at;
      Ints right = at;
      left[last] = right[last - 1] = k;
      if (op.transpose_a) std::swap(left[last], left[last - 1]);
      if (op.transpose_b) std::swap(right[last], right[last - 1]);
      sum += static_cast<T>(ElementAt(a, left) - ElementAt(a_zero, left)) *
             static_cast<T>(ElementAt(b, right) - ElementAt(b_zero, right));
    }
    return RoundTo(result.element(), static_cast<double>(sum));
  });
}

TEST(MatMul, AddsFloatsInOrderWhateverTheBlocks) {
  const std::pair<Ints, Ints> cases[] = {
      {{1, 1}, {1, 1}},           {{9, 300}, {300, 21}}, {{271, 3}, {3, 277}}, {{2, 3, 5}, {5, 70}},
      {{2, 1, 7, 5}, {3, 5, 17}}, {{4, 5}, {2, 5, 3}},   {{3, 0}, {0, 4}}};
  for (const auto& [a, b] : cases) {
    EXPECT_TRUE(
        MultipliesAs<float>({}, UniformTensor(kF32, a, -1, 1), UniformTensor(kF32, b, -1, 1)));
  }
  EXPECT_TRUE(MultipliesAs<double>({}, UniformTensor(kF64, {9, 270}, -1, 1),
                                   UniformTensor(kF64, {270, 37}, -1, 1)));
  EXPECT_TRUE(MultipliesAs<float>({}, UniformTensor(kF16, {3, 40}, -1, 1),
                                  UniformTensor(kF16, {40, 5}, -1, 1)));
}

TEST(MatMul, TransposesEitherOperand) {
  const Tensor a = UniformTensor(kF32, {2, 19, 19}, -1, 1);
  const Tensor b = UniformTensor(kF32, {35, 19}, -1, 1);
  EXPECT_TRUE(MultipliesAs<float>({.transpose_b = true}, a, b));
  EXPECT_TRUE(MultipliesAs<float>({.transpose_a = true, .transpose_b = true}, a, b));
}

TEST(MatMul, TakesVectors) {
  const Tensor matrix = Tensor::FromReals(kF32, {2, 2}, {1, 2, 3, 4});
  const Tensor vector = Tensor::FromReals(kF32, {2}, {1, 10});
  EXPECT_EQ(ApplyEverywhere(MatMul{}, {matrix, vector}), Tensor::FromReals(kF32, {2}, {21, 43}));
  EXPECT_EQ(ApplyEverywhere(MatMul{}, {vector, matrix}), Tensor::FromReals(kF32, {2}, {31, 42}));
  EXPECT_EQ(ApplyEverywhere(MatMul{}, {vector, vector}), Tensor::Scalar(kF32, 101));
}

TEST(MatMul, SumsIntegersExactlyBeyondThePrecisionOfFloats) {
  EXPECT_TRUE(MultipliesAs<int64_t>({.type = kI32}, UniformTensor(kU8, {50, 700}, 240, 255),
                                    UniformTensor(kI8, {700, 3}, 110, 127), Tensor::Scalar(kU8, 1),
                                    Tensor::FromIntegers(kI8, {3}, {-128, 0, -127})));
  EXPECT_TRUE(MultipliesAs<int64_t>({.type = kI64}, UniformTensor(kU16, {2, 300}, 0, 65535),
                                    UniformTensor(kI16, {300, 3}, -32768, 32767)));
  EXPECT_TRUE(MultipliesAs<int64_t>({.type = kI32}, UniformTensor(kU4, {3, 33}, 0, 15),
                                    UniformTensor(kI4, {33, 5}, -8, 7)));
  const Tensor large = Tensor::FromIntegers(kI64, {1, 1}, {2147483647});
  EXPECT_EQ(ApplyEverywhere(MatMul{}, {large, large}).Integer(0), 4611686014132420609);
}

// Odd and even depths over several slices, rows that are whole blocks, and sums that wrap.
TEST(MatMul, MultipliesPairsOfShortIntegers) {
  for (const int64_t depth : {1, 2, 257, 1030}) {
    for (const int64_t columns : {1, 32, 275}) {
      EXPECT_TRUE(MultipliesAs<int64_t>({.type = kI32},
                                        UniformTensor(kI16, {7, depth}, -32767, 32767),
                                        UniformTensor(kI8, {depth, columns}, -60, 60)))
          << depth << " by " << columns;
    }
  }
  const Tensor large = Tensor::FromIntegers(kI16, {3}, {32767, 32767, 32767});
  EXPECT_EQ(ApplyEverywhere(MatMul{.type = kI32}, {large, large}).Integer(0),
            3LL * 32767 * 32767 - (1LL << 32));
}

// Visits every pair of an input or output position and a tap, as the definition reads.
std::vector<double> ConvolveSlowly(const Convolution& op, const Tensors& in, const Ints& extents) {
  const Tensor& x = in[0];
  const Tensor& weights = in[1];
  const WindowAxes axes = *op.Geometry(x.type().shape, weights.type().shape);
  std::vector<double> sums(ElementCount(extents));
  for (size_t i = 0; i < sums.size(); ++i) sums[i] = ElementAt(in[2], {PositionOf(i, extents)[1]});
  // Positions on the side that the first axis of the weights indexes, and on the other.
  const Ints& near_extents = op.transposed ? x.extents() : extents;
  const Ints& far_extents = op.transposed ? extents : x.extents();
  const int64_t filter_size = weights.size() / weights.extents()[0];
  for (int64_t i = 0; i < ElementCount(near_extents); ++i) {
    const Ints near = PositionOf(i, near_extents);
    for (int64_t j = 0; j < filter_size; ++j) {
      const Ints tap = PositionOf(near[1] * filter_size + j, weights.extents());
      Ints far = {near[0], near[1] / (near_extents[1] / op.groups) * weights.extents()[1] + tap[1]};
      int64_t far_index = far[0] * far_extents[1] + far[1];
      bool inside = true;
      for (const WindowAxis& axis : axes) {
        const size_t d = far.size();
        far.push_back(near[d] * axis.stride + tap[d] * axis.dilation - axis.pad_begin);
        inside = inside && far[d] >= 0 && far[d] < far_extents[d];
        far_index = far_index * far_extents[d] + far[d];
      }
      if (!inside) continue;
      const Ints& at = op.transposed ? near : far;
      sums[op.transposed ? far_index : i] += (ElementAt(x, at) - ElementAt(in[3], at)) *
                                             (ElementAt(weights, tap) - ElementAt(in[4], tap));
    }
  }
  return sums;
}

TEST(Convolution, MatchesItsDefinition) {
  struct Case {
    Convolution op;
    Ints x;
    Ints weights;
  };
  const Window same = {.pads_begin = {1, 1}, .pads_end = {1, 1}};
  const Window uneven = {
      .strides = {2, 3}, .dilations = {2, 1}, .pads_begin = {3, 0}, .pads_end = {0, 2}};
  const Case cases[] = {
      {{}, {2, 3, 300}, {2, 3, 4}},
      {{.window = same}, {1, 2, 19, 18}, {3, 2, 3, 3}},
      {{.window = same}, {1, 30, 3, 3}, {2, 30, 3, 3}},
      {{}, {1, 3, 5, 5}, {100, 3, 1, 1}},
      {{.window = uneven, .groups = 2}, {2, 4, 9, 11}, {6, 2, 3, 2}},
      {{.window = {.strides = {2, 2}, .auto_pad = Window::AutoPad::kSameLower}, .groups = 5},
       {1, 5, 8, 7},
       {5, 1, 3, 3}},
      {{.window = {.pads_begin = {1, 0, 2}, .pads_end = {1, 1, 0}}},
       {1, 2, 4, 5, 6},
       {2, 2, 2, 3, 2}},
      {{.transposed = true, .window = same}, {1, 3, 5, 6}, {3, 2, 3, 3}},
      {{.transposed = true, .window = uneven, .groups = 2, .output_padding = {1, 2}},
       {2, 4, 7, 8},
       {4, 3, 3, 2}}};
  for (Case test : cases) {
    const int64_t outputs = test.op.transposed ? test.weights[1] * test.op.groups : test.weights[0];
    Tensors in = {UniformTensor(kU8, test.x, 0, 255), UniformTensor(kI8, test.weights, -128, 127),
                  UniformTensor(kI32, {outputs}, -999, 999), Tensor::Scalar(kU8, 100),
                  Tensor::Scalar(kI8, -3)};
    test.op.type = kI32;
    const Tensor sums = ApplyEverywhere(test.op, in);
    ASSERT_TRUE(sums);
    EXPECT_EQ(sums.ToReals(), ConvolveSlowly(test.op, in, sums.extents()));

    for (const ElementType real : {kF32, kF64}) {
      for (int port = 0; port < 3; ++port) {
        const Tensor whole = UniformTensor(kI8, in[port].extents(), -9, 9);
        in[port] = Tensor::FromReals(real, whole.extents(), whole.ToReals());
      }
      in[3] = in[4] = Tensor();
      test.op.type = kUnknown;
      EXPECT_EQ(ApplyEverywhere(test.op, in).ToReals(),
                ConvolveSlowly(test.op, in, sums.extents()));
    }
  }
}

}  // namespace
}  // namespace lowbit
