#include "lowbit/ir/builder.h"
#include "lowbit/ir/ops/boundary.h"
#include "lowbit/ir/ops/contraction.h"
#include "lowbit/ir/ops/elementwise.h"
#include "lowbit/ir/ops/opaque.h"
#include "lowbit/ir/ops/reshaping.h"
#include "lowbit/passes/quantization/layer.h"
#include "lowbit/passes/quantization/param.h"
#include "lowbit/passes/rules/walk.h"
#include "lowbit/tests/kernels/everywhere.h"

namespace lowbit {
namespace {

using enum ElementType;

Tensor Deferred(const Evaluator& evaluator, const Op& op, const Tensors& inputs) {
  return evaluator.Defer(op, inputs).value()[0];
}

TEST(Defer, FusesAChainIntoOnePassThatOutlivesTheEvaluator) {
  const Tensor codes = UniformTensor(kI8, {300, 270}, -9, 9);
  const Tensor left = UniformTensor(kI8, {270, 1}, -9, 9);
  const Tensor right = UniformTensor(kI8, {1, 300}, -9, 9);
  const auto source = std::make_shared<CountingSource>(codes);
  Tensor chain = Tensor::Lazy(kI8, codes.extents(), source);
  {
    const Evaluator evaluator;
    chain = Deferred(evaluator, Convert{kF32}, {chain});
    chain = Deferred(evaluator, Transpose{}, {chain});
    chain = Deferred(evaluator, kAdd,
                     {chain, Deferred(evaluator, MatMul{.type = kF32}, {left, right})});
    chain = Deferred(evaluator, Convert{kI16}, {chain});
  }
  EXPECT_EQ(source->elements_read, 0);
  const Tensor result = Evaluator(KernelRegistry::Standard(), 4).Materialize(chain).value();
  EXPECT_EQ(source->elements_read, codes.size());
  EXPECT_TRUE(HasElements(result, [&](const Ints& at) {
    return ElementAt(codes, {at[1], at[0]}) + ElementAt(left, at) * ElementAt(right, at);
  }));
  EXPECT_TRUE(ReadInOddPieces(chain) == result);
}

TEST(Defer, GivesAnAffineChainTheBitsOfItsSteps) {
  const Evaluator evaluator;
  for (const ElementType type : {kU8, kI8, kI4, kI32, kF16}) {
    for (const Ints& extents : {Ints{}, Ints{5, 1}, Ints{4111}, Ints{5, 4111}}) {
      Tensor lazy = UniformTensor(type, {5, 4111}, -200, 200);
      Tensor stepwise = lazy;
      const auto step = [&](const Op& op, const Tensor& operand) {
        lazy = Deferred(evaluator, op, {lazy, operand});
        stepwise = evaluator.Apply(op, {stepwise, operand}).value()[0];
        EXPECT_TRUE(lazy == stepwise && ReadInOddPieces(lazy) == stepwise) << op.name();
      };
      step(Convert{kF32}, {});
      step(kSubtract, Deferred(evaluator, Convert{kF32}, {UniformTensor(type, extents, -5, 5)}));
      step(kMultiply, UniformTensor(kF32, extents, -1, 1));
      step(kMultiply, UniformTensor(kF32, {4111}, -1, 1, 2));
      step(kAdd, UniformTensor(kF32, extents, -1, 1, 3));
      step(kSubtract, UniformTensor(kF32, extents, -1, 1, 4));
      lazy = lazy.Reshaped({4111, 5});
      stepwise = stepwise.Reshaped({4111, 5});
      step(kMultiply, UniformTensor(kF32, {5}, -1, 1));
    }
  }
}

TEST(Defer, BoundsDepthAndRepeatedWork) {
  const Evaluator evaluator;
  const auto source = std::make_shared<CountingSource>(UniformTensor(kI32, {5000}, 1, 1));
  Tensor x = Tensor::Lazy(kI32, {5000}, source);
  for (int i = 0; i < 30; ++i) x = Deferred(evaluator, kAdd, {x, x});
  for (int i = 0; i < 2000; ++i) x = Deferred(evaluator, kSubtract, {x, Tensor::Scalar(kI32, 1)});
  EXPECT_TRUE(
      HasElements(evaluator.Materialize(x).value(), [](const Ints&) { return (1 << 30) - 2000; }));
  EXPECT_LE(source->elements_read, 32 * 5000);
}

TEST(ParallelFor, CoversEachIndexOnceWhenNested) {
  const Evaluator evaluator(KernelRegistry::Standard(), 4);
  std::vector<std::atomic<int>> visits(size_t{40} * 101);
  evaluator.ParallelFor(40, 1, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      evaluator.ParallelFor(101, 7, [&](int64_t first, int64_t last) {
        EXPECT_TRUE(last - first >= 7 || last == 101);
        for (int64_t i = first; i < last; ++i) ++visits[row * 101 + i];
      });
    }
  });
  for (const std::atomic<int>& count : visits) ASSERT_EQ(count, 1);
}

class RunTest : public testing::Test {
 protected:
  Graph graph_;
  GraphBuilder builder_{graph_};
  ValueId x_ = builder_.Input("x", {kF32, {Dim::Named("N")}});
  NamedTensors inputs_ = {{"x", Tensor::FromReals(kF32, {2}, {1, -2})}};
  Evaluator evaluator_;
};

TEST_F(RunTest, NamesWhatIsWrongWithTheInputs) {
  builder_.Output("y", x_);
  EXPECT_ERROR(evaluator_.RunNamed(graph_, {}), "input x is missing");
  EXPECT_ERROR(evaluator_.RunNamed(graph_, {{"z", inputs_["x"]}}),
               "no input named z; the inputs are: x");
  EXPECT_ERROR(evaluator_.RunNamed(graph_, {{"x", Tensor::List({1})}}),
               "x is i64[1]; expected f32[N]");
}

TEST_F(RunTest, NamesANodeWithoutAKernel) {
  const ValueId y = builder_.Add(Opaque{.type = "Mystery", .results = {{}}}, {x_});
  graph_.SetName(graph_.producer(y), "head");
  builder_.Output("y", y);
  const auto results = evaluator_.RunNamed(graph_, inputs_);
  EXPECT_TRUE(absl::IsUnimplemented(results.status()));
  EXPECT_ERROR(results, "head (opaque): there is no kernel for Mystery");
}

TEST_F(RunTest, ReadsTheStateOfThePreviousRun) {
  const ValueId sum = builder_.Add(kAdd, {x_, builder_.Add(ReadState{.variable = "sum"}, {x_})});
  builder_.AddMulti(WriteState{.variable = "sum"}, {sum});
  builder_.Output("y", sum);
  NamedTensors state;
  for (const double expected : {2, 3, 4}) {
    EXPECT_EQ(evaluator_.RunNamed(graph_, inputs_, {.state = &state})->at("y").Real(0), expected);
  }
  EXPECT_EQ(evaluator_.RunNamed(graph_, inputs_)->at("y").Real(0), 2);
}

TEST_F(RunTest, LetsAnObserverReplaceResults) {
  const ValueId relu = builder_.Add(kRelu, {x_});
  builder_.Output("y", builder_.Add(kMultiply, {relu, x_}));
  const auto observe = [&](NodeId node, Tensors& results) {
    if (node == graph_.producer(relu)) results[0] = Tensor::Scalar(kF32, results[0].Real(0) + 4);
    return absl::OkStatus();
  };
  EXPECT_EQ(evaluator_.RunNamed(graph_, inputs_, {.observe = observe})->at("y").ToReals(),
            (std::vector<double>{5, -10}));
}

TEST_F(RunTest, FallsBackFromAKernelToTheDecomposition) {
  KernelRegistry kernels = KernelRegistry::Standard();
  kernels.Add<Activation>([](const KernelCall&) { return Unsupported("not this one"); });
  builder_.Output("y", builder_.Add(Activation{.alpha = 0.5}, {x_}));
  EXPECT_EQ(Evaluator(kernels).RunNamed(graph_, inputs_)->at("y").ToReals(),
            (std::vector<double>{1, -1}));
}

}  // namespace
}  // namespace lowbit
