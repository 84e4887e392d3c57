// Reductions, pooling, resizing, indexing, recurrent cells and control flow.
#include "lowbit/ir/formats/text/text.h"
#include "lowbit/ir/ops/recurrent.h"
#include "lowbit/ir/ops/reduction.h"
#include "lowbit/passes/analysis/verify.h"
#include "lowbit/tests/kernels/everywhere.h"

namespace lowbit {
namespace {

using enum ElementType;

absl::StatusOr<Tensors> RunLines(absl::string_view lines) {
  LOWBIT_ASSIGN_OR_RETURN(const Graph graph, ParseGraph(absl::StrCat("graph() {\n", lines, "\n}")));
  return Evaluator().Run(graph, {});
}

testing::AssertionResult Returns(absl::string_view lines, absl::string_view constants) {
  const absl::StatusOr<Tensors> found = RunLines(lines);
  if (!found.ok()) return IsOk(found);
  if (*found == RunLines(absl::StrCat("return ", constants)).value()) {
    return testing::AssertionSuccess();
  }
  testing::AssertionResult failure = testing::AssertionFailure();
  for (const Tensor& tensor : *found) {
    failure << ToString(tensor.type()) << testing::PrintToString(tensor.ToReals());
  }
  return failure;
}

testing::AssertionResult Gives(absl::string_view call, absl::string_view constant) {
  return Returns(absl::StrCat("%y = ", call, "\nreturn %y"), constant);
}

TEST(Reduce, MatchesAPlainLoopOverEverySetOfAxes) {
  const Ints extents = {3, 37, 2, 601};
  const Tensor x = UniformTensor(kI16, extents, -300, 300);
  for (const Ints& axes : {Ints{}, Ints{3}, Ints{0}, Ints{1, 2}, Ints{0, 2}, Ints{0, 1, 2, 3}}) {
    const Tensor sums = ApplyEverywhere(Reduce{Reduce::Kind::kSum, axes, true}, {x});
    const Tensor maxima = ApplyEverywhere(Reduce{Reduce::Kind::kMax, axes, true}, {x});
    std::vector<int16_t> totals(sums.size());
    std::vector<double> largest(sums.size(), -300);
    for (int64_t i = 0; i < x.size(); ++i) {
      const Ints position = PositionOf(i, extents);
      int64_t index = 0;
      for (int axis = 0; axis < 4; ++axis) {
        index = index * sums.extents()[axis] + position[axis] % sums.extents()[axis];
      }
      totals[index] = static_cast<int16_t>(totals[index] + x.Integer(i));
      largest[index] = std::max(largest[index], x.Real(i));
    }
    EXPECT_EQ(sums.ToReals(), std::vector<double>(totals.begin(), totals.end()));
    EXPECT_EQ(maxima.ToReals(), largest);
  }
}

TEST(Reduce, HandlesEveryKindAndTheEdgesOfTypes) {
  EXPECT_TRUE(Gives("reduce_mean(f16[2,2]{1, 2, 3, 5}) {axes=[-1]}", "f16[2]{1.5, 4}"));
  EXPECT_TRUE(Gives("reduce_mean(i32[2]{-3, -4})", "i32{-3}"));
  EXPECT_TRUE(Gives("reduce_l2(f64[2]{3, -4})", "f64{5}"));
  EXPECT_TRUE(Gives("reduce_product(i64[3]{2, -3, 4})", "i64{-24}"));
  EXPECT_TRUE(Gives("reduce_sum(i64[2]{9007199254740992, 1})", "i64{9007199254740993}"));
  EXPECT_TRUE(Gives("reduce_max(u64[2]{1, 18446744073709551615})", "u64{18446744073709551615}"));
  EXPECT_TRUE(Gives("reduce_min(f32[3]{1, nan, 0})", "f32{nan}"));
  EXPECT_TRUE(Gives("reduce_max(f32[2,0]{}) {axes=[1]}", "f32[2]{-inf}"));
  EXPECT_TRUE(Gives("reduce_min(i8[0]{})", "i8{127}"));
  EXPECT_TRUE(Gives("reduce_sum(f32[0]{})", "f32{0}"));
}

TEST(ArgExtreme, TakesTheFirstOrLastOfEquals) {
  EXPECT_TRUE(Gives("arg_max(u8[2,3]{1, 7, 7, 9, 2, 9}) {axis=1}", "i64[2]{1, 0}"));
  EXPECT_TRUE(Gives("arg_max(u8[2,3]{1, 7, 7, 9, 2, 9}) {axis=1, last=true}", "i64[2]{2, 2}"));
  EXPECT_TRUE(Gives("arg_min(f32[2,2]{1, 7, 0, 8}) {keep_dims=true}", "i64[1,2]{1, 0}"));
}

TEST(Pool, MatchesAPlainLoop) {
  const Window window = {{2, 3}, {2, 1}, {1, 1}, {2, 0}};
  const Tensor x = UniformTensor(kI8, {2, 40, 21, 24}, -100, 100);
  const Tensor reals = Tensor::FromReals(kF32, x.extents(), x.ToReals());
  const auto taps = [&](const Ints& at) {
    std::vector<double> values;
    for (int64_t tap = 0; tap < 6; ++tap) {
      const int64_t row = at[2] * 2 + tap / 2 * 2 - 1;
      const int64_t column = at[3] * 3 + tap % 2 - 1;
      if (row < 0 || row >= 21 || column < 0 || column >= 24) continue;
      values.push_back(ElementAt(x, {at[0], at[1], row, column}));
    }
    return values;
  };
  EXPECT_TRUE(HasElements(ApplyEverywhere(Pool{Pool::Kind::kMax, {3, 2}, window}, {x}),
                          [&](const Ints& at) { return std::ranges::max(taps(at)); }));
  EXPECT_TRUE(HasElements(ApplyEverywhere(Pool{Pool::Kind::kAverage, {3, 2}, window}, {reals}),
                          [&](const Ints& at) {
                            float sum = 0;
                            for (const double value : taps(at)) sum += static_cast<float>(value);
                            return sum / static_cast<float>(taps(at).size());
                          }));
}

TEST(Pool, CountsPaddingButNotAnOverhang) {
  EXPECT_TRUE(
      Gives("avg_pool(f32[1,1,4]{3, 6, 9, 12}) {kernel=[3], strides=[2], pads_begin=[1], "
            "pads_end=[1], ceil_mode=true, count_padding=true}",
            "f32[1,1,3]{3, 9, 6}"));
}

TEST(Pool, GivesTheFlatPositionOfTheFirstMaximum) {
  EXPECT_TRUE(
      Returns("%y, %at = max_pool(f32[1,2,2,2]{1, 5, 5, 2, -4, -3, -2, -2}) "
              "{kernel=[2,2], with_indices=true}\nreturn %y, %at",
              "f32[1,2,1,1]{5, -2}, i64[1,2,1,1]{1, 6}"));
}

TEST(Resize, InterpolatesAndRepeatsTheEdge) {
  EXPECT_TRUE(Gives("resize(f32[1,2]{0, 8}) {mode=linear, sizes=[1,4]}", "f32[1,4]{0, 2, 6, 8}"));
  EXPECT_TRUE(Gives("resize(u8[2]{0, 3}) {mode=linear, sizes=[4]}", "u8[4]{0, 0, 2, 3}"));
  EXPECT_TRUE(
      Gives("resize(f32[2,2]{0, 2, 4, 6}) {mode=linear, coordinates=align_corners, "
            "sizes=[3,3]}",
            "f32[3,3]{0, 1, 2, 2, 3, 4, 4, 5, 6}"));
  // Halfway between samples, the weights are -3/32, 19/32, 19/32 and -3/32.
  EXPECT_TRUE(Gives("resize(f32[3]{0, 32, 0}) {mode=cubic, coordinates=align_corners, sizes=[5]}",
                    "f32[5]{0, 19, 32, 19, 0}"));
}

TEST(Resize, PlacesElementsAsRuntimesDo) {
  EXPECT_TRUE(
      Gives("resize(f32[5]{0, 1, 2, 3, 4}) {mode=linear, coordinates=align_corners, scales=[0.7]}",
            "f32[3]{0, 2, 4}"));
  EXPECT_TRUE(
      Gives("resize(f32[5]{0, 1, 2, 3, 4}, f32[1]{0.6}) {nearest=floor}", "f32[3]{0, 2, 3}"));
}

TEST(Range, CountsItsStepsInDoublePrecision) {
  EXPECT_TRUE(
      Returns("%r = range(f32{0.1}, f32{2.2}, f32{0.3}) %y = shape_of(%r) return %y", "i64[1]{7}"));
}

TEST(Recurrent, EndsAnEmptySequenceInZeros) {
  EXPECT_TRUE(
      Returns(R"(%y, %h, %c = lstm(f32[1,1,1]{1}, f32[1,4,1]{1}, f32[1,4,1]{1}, _, i32[1]{0},
                                       f32[1,1,1]{2}, f32[1,1,1]{3}) {hidden_size=1}
                         return %h, %c)",
              "f32[1,1,1]{0}, f32[1,1,1]{0}"));
}

TEST(Indexing, ReadsAndWritesAtGivenPositions) {
  EXPECT_TRUE(
      Gives("gather(i4[2,3]{1, 2, 3, -4, -5, -6}, i32[2,2]{0, -1, 1, 9}) "
            "{axis=1, batch_dims=1, zero_outside=true}",
            "i4[2,2]{1, 3, -5, 0}"));
  EXPECT_TRUE(Gives("gather_elements(f32[2,2]{1, 2, 3, 4}, i64[2,2]{0, 0, -1, 0}) {axis=1}",
                    "f32[2,2]{1, 1, 4, 3}"));
  EXPECT_TRUE(Gives("gather_nd(u8[2,2,2]{0, 1, 2, 3, 4, 5, 6, 7}, i64[2,1]{1, 0}) {batch_dims=1}",
                    "u8[2,2]{2, 3, 4, 5}"));
  EXPECT_TRUE(Gives("scatter_nd(f16[3,2]{0}, i64[2,1]{-1, 0}, f16[2,2]{1, 2, 3, 4})",
                    "f16[3,2]{3, 4, 0, 0, 1, 2}"));
  EXPECT_TRUE(Gives("triangle(i32[2,3]{1, 2, 3, 4, 5, 6}, i64{1})", "i32[2,3]{0, 2, 3, 0, 0, 6}"));
  EXPECT_TRUE(Gives("triangle(i32[2,2]{1, 2, 3, 4}) {upper=false}", "i32[2,2]{1, 0, 3, 4}"));
  EXPECT_ERROR(RunLines("%y = gather_nd(u8[2]{1}, i64[1]{2})\nreturn %y"),
               "index 2 is out of range");
}

double Logistic(double x) { return 1 / (1 + std::exp(-x)); }

// One step of a cell of size 1, as the ONNX specification writes it.
void StepCell(const Recurrent& op, const double* w, const double* r, const double* bias, double x,
              double& h, double& c) {
  const int gates = op.cell == Recurrent::Cell::kLstm ? 4 : 3;
  const auto gate = [&](int i) { return x * w[i] + h * r[i] + bias[i] + bias[gates + i]; };
  if (gates == 4) {
    c = Logistic(gate(2)) * c + Logistic(gate(0)) * std::tanh(gate(3));
    h = Logistic(gate(1)) * std::tanh(c);
    return;
  }
  const double reset = Logistic(gate(1));
  const double candidate =
      x * w[2] + bias[2] + reset * h * r[2] + (op.linear_before_reset ? reset : 1) * bias[5];
  h = (1 - Logistic(gate(0))) * std::tanh(candidate) + Logistic(gate(0)) * h;
}

TEST(Recurrent, RunsBothDirectionsOverSequencesOfDifferentLengths) {
  constexpr auto kBoth = Recurrent::Direction::kBidirectional;
  for (const Recurrent& op :
       {Recurrent{Recurrent::Cell::kLstm, 1, kBoth}, Recurrent{Recurrent::Cell::kGru, 1, kBoth},
        Recurrent{Recurrent::Cell::kGru, 1, kBoth, true}}) {
    const int64_t gates = op.cell == Recurrent::Cell::kLstm ? 4 : 3;
    const Tensors in = {
        UniformTensor(kF32, {3, 2, 1}, -1, 1, 1),     UniformTensor(kF32, {2, gates, 1}, -1, 1, 2),
        UniformTensor(kF32, {2, gates, 1}, -1, 1, 3), UniformTensor(kF32, {2, 2 * gates}, -1, 1, 4),
        Tensor::FromIntegers(kI32, {2}, {3, 2}),      UniformTensor(kF32, {2, 2, 1}, -1, 1, 5)};
    ASSERT_OK_AND_ASSIGN(const Tensors out, Evaluator().Apply(op, in));
    for (int64_t lane = 0; lane < 4; ++lane) {
      const int64_t direction = lane / 2;
      const int64_t length = in[4].Integer(lane % 2);
      double h = in[5].Real(lane);
      double c = 0;
      for (int64_t count = 0; count < length; ++count) {
        const int64_t step = direction == 0 ? count : length - 1 - count;
        StepCell(op, &in[1].ToReals()[direction * gates], &in[2].ToReals()[direction * gates],
                 &in[3].ToReals()[direction * 2 * gates], in[0].Real(step * 2 + lane % 2), h, c);
        EXPECT_NEAR(out[0].Real(step * 4 + lane), h, 1e-6);
      }
      EXPECT_NEAR(out[1].Real(lane), h, 1e-6);
    }
    EXPECT_EQ(out[0].Real(2 * 4 + 1), 0) << "beyond the end of its sequence";
  }
}

TEST(ControlFlow, IfRunsOneBranchOnWhatItCaptures) {
  EXPECT_TRUE(Gives(R"(if(bool{false}, f32{1}, f32{2}) {
    then=graph(%a: f32[]) { return %a } captures [1],
    else=graph(%b: f32[]) { %n = negate(%b) return %n } captures [2]})",
                    "f32{-2}"));
}

TEST(ControlFlow, LoopStopsAtItsCountOrItsCondition) {
  const auto loop = [](absl::string_view limits) {
    return absl::StrCat("%last, %all = loop(", limits, R"(, i64{1}, i64{3}) {
      body=graph(%i: i64[], %go: bool[], %x: i64[], %factor: i64[]) {
        %next = multiply(%x, %factor)
        %small = less(%next, i64{20})
        return %small, %next, %i
      } captures [3]}
      return %last, %all)");
  };
  EXPECT_TRUE(Returns(loop("i64{2}, bool{true}"), "i64{9}, i64[2]{0, 1}"));
  EXPECT_TRUE(Returns(loop("_, bool{true}"), "i64{27}, i64[3]{0, 1, 2}"));
  EXPECT_TRUE(Returns(loop("i64{4}, _"), "i64{81}, i64[4]{0, 1, 2, 3}"));
  EXPECT_TRUE(Returns(loop("i64{4}, bool{false}"), "i64{1}, i64[0]{}"));
  EXPECT_ERROR(RunLines(loop("_, _")), "never ends");
}

TEST(ControlFlow, ScanFollowsItsAxesAndDirections) {
  EXPECT_TRUE(Returns(R"(%sum, %sums = scan(i32[2]{0}, i32[2,3]{1, 2, 3, 10, 20, 30}) {
      body=graph(%total: i32[2], %x: i32[2]) { %next = add(%total, %x) return %next, %next },
      input_axes=[1], input_reversed=[1], output_axes=[-1], output_reversed=[1]}
      return %sum, %sums)",
                      "i32[2]{6, 60}, i32[2,3]{6, 5, 3, 60, 50, 30}"));
}

}  // namespace
}  // namespace lowbit
