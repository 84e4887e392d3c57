#include "lowbit/ir/graph.h"

#include <gmock/gmock.h>

#include "lowbit/ir/decompose.h"
#include "lowbit/ir/formats/text/text.h"
#include "lowbit/ir/op_registry.h"
#include "lowbit/ir/ops/contraction.h"
#include "lowbit/ir/ops/elementwise.h"
#include "lowbit/ir/patch.h"
#include "lowbit/ir/verifier.h"
#include "lowbit/passes/quantization/layer.h"
#include "lowbit/tests/support/expect.h"

namespace lowbit {
namespace {

using testing::HasSubstr;

constexpr Unary kAbs{Unary::Kind::kAbs};

class GraphTest : public testing::Test {
 protected:
  GraphTest() {
    x_ = builder_.Input("x", {ElementType::kF32, {Dim::Named("N"), 2}});
    relu_ = builder_.Add(kRelu, {x_});
    sum_ = builder_.Add(kAdd, {relu_, relu_});
    builder_.Output("y", sum_);
    graph_.SetName(relu_, "r");
  }

  std::vector<std::string> OpsInOrder() const {
    std::vector<std::string> names;
    for (const NodeId node : graph_.Order()) names.emplace_back(graph_.op(node).name());
    return names;
  }

  Graph graph_;
  GraphBuilder builder_{graph_};
  ValueId x_;
  ValueId relu_;
  ValueId sum_;
};

TEST_F(GraphTest, InfersTypesAndListsUses) {
  EXPECT_EQ(ToString(graph_.type(sum_)), "f32[N,2]");
  EXPECT_EQ(graph_.uses(relu_).size(), 2);
  EXPECT_EQ(graph_.sole_user(relu_), std::nullopt);
  EXPECT_EQ(graph_.sole_user(x_), graph_.producer(relu_));
  EXPECT_EQ(graph_.Label(graph_.producer(sum_)), "y");
  EXPECT_OK(CheckGraph(graph_));
}

TEST_F(GraphTest, AFailedAddChangesNothing) {
  const std::string before = PrintGraph(graph_);
  EXPECT_ERROR(graph_.Add(kAdd, {x_}), "add: has 1 operands");
  EXPECT_ERROR(graph_.Add(kRelu, {ValueId{99}}), "not a value of this graph");
  EXPECT_EQ(PrintGraph(graph_), before);
}

TEST_F(GraphTest, TheFirstErrorOfABuilderSticks) {
  const ValueId bad = builder_.Add(kAdd, {x_, builder_.List({1, 2})});
  const int nodes = graph_.node_count();
  EXPECT_EQ(builder_.Add(kRelu, {bad}), kNoValue);
  EXPECT_EQ(builder_.type(bad), TensorType());
  EXPECT_EQ(graph_.node_count(), nodes);
  EXPECT_ERROR(builder_.status(), "operand 1 is i64[2]; expected f32");
}

TEST_F(GraphTest, APatchActsOnlyWhenApplied) {
  Patch patch(graph_);
  const ValueId abs = patch.Add(kAbs, {x_});
  patch.Replace(relu_, abs);
  EXPECT_THAT(OpsInOrder(), testing::ElementsAre("parameter", "relu", "add", "result"));
  Graph::Change change;
  ASSERT_OK(graph_.Apply(std::move(patch), &change));
  EXPECT_THAT(OpsInOrder(), testing::ElementsAre("parameter", "abs", "add", "result"));
  EXPECT_EQ(graph_.name(abs), "r");
  EXPECT_THAT(change.added, testing::ElementsAre(graph_.producer(abs)));
  EXPECT_THAT(change.touched, testing::Contains(graph_.producer(sum_)));
  EXPECT_OK(CheckGraph(graph_));
}

TEST_F(GraphTest, NewNodesKeepReadingTheValueThatTheyReplace) {
  Patch patch(graph_);
  patch.Replace(relu_, patch.Add(kAbs, {relu_}));
  ASSERT_OK(graph_.Apply(std::move(patch)));
  EXPECT_THAT(OpsInOrder(), testing::ElementsAre("parameter", "relu", "abs", "add", "result"));
}

TEST_F(GraphTest, ReplaceInputRewiresOneUseOfACopy) {
  Graph copy = graph_;
  Patch patch(copy);
  patch.ReplaceInput(copy.producer(sum_), 1, x_);
  ASSERT_OK(copy.Apply(std::move(patch)));
  EXPECT_THAT(PrintGraph(copy), HasSubstr("add(%r, %x)"));
  EXPECT_THAT(PrintGraph(graph_), HasSubstr("add(%r, %r)"));
}

TEST_F(GraphTest, AFaultyPatchChangesNothing) {
  const std::string before = PrintGraph(graph_);
  Patch patch(graph_);
  patch.Replace(relu_, x_);
  patch.Replace(sum_, patch.ConvertTo(x_, ElementType::kU8));
  EXPECT_ERROR(graph_.Apply(std::move(patch)), "cannot replace f32[N,2] by u8[N,2]");
  EXPECT_EQ(PrintGraph(graph_), before);
}

TEST_F(GraphTest, TheVerifierFindsACycle) {
  Patch patch(graph_);
  patch.ReplaceInput(graph_.producer(relu_), 0, sum_);
  ASSERT_OK(graph_.Apply(std::move(patch)));
  EXPECT_ERROR(CheckGraph(graph_), "cycle");
}

TEST_F(GraphTest, RefinedTypesSpreadOnRequest) {
  EXPECT_ERROR(graph_.Refine(x_, {ElementType::kF32, {1, 3}}), "contradict");
  ASSERT_OK(graph_.Refine(x_, {ElementType::kUnknown, {5, Dim()}}));
  EXPECT_TRUE(*graph_.Reinfer(graph_.producer(relu_)));
  EXPECT_FALSE(*graph_.Reinfer(graph_.producer(relu_)));
  EXPECT_EQ(ToString(graph_.type(relu_)), "f32[5,2]");
  ASSERT_OK(graph_.Refine(sum_, {ElementType::kF32, {6, 2}}));
  EXPECT_ERROR(CheckGraph(graph_), "contradict");
}

TEST_F(GraphTest, LongChainsNeedNoRecursion) {
  constexpr int kLength = 50000;
  ValueId last = sum_;
  for (int i = 0; i < kLength; ++i) last = builder_.Add(kRelu, {last});
  builder_.Input("unused", {});
  EXPECT_EQ(graph_.Order().size(), kLength + 5);
  graph_.RemoveUnusedNodes();
  EXPECT_EQ(graph_.node_count(), 5);
}

TEST(DecomposeTest, TheContractionKeepsTheName) {
  ASSERT_OK_AND_ASSIGN(Graph graph, ParseGraph(R"(graph(%a: f32[2,3], %b: f32[3,3], %c: f32[3]) {
    %y = gemm(%a, %b, %c) @layer
    return %y
  })"));
  ASSERT_OK(DecomposeUnless(graph, [](const Graph&, NodeId) { return false; }));
  EXPECT_THAT(PrintGraph(graph),
              HasSubstr("%0 = matmul(%a, %b) : f32[2,3] @layer\n  %y = add(%0, %c)"));
}

TEST(DimTest, HoldsEveryNumberOrAName) {
  constexpr int64_t kEdge = int64_t{1} << 62;
  for (const int64_t value :
       Ints{0, -1, kEdge - 1, kEdge, -kEdge, -kEdge - 1, INT64_MAX, -INT64_MAX}) {
    const Dims dims(5, Dim(value));
    EXPECT_TRUE(dims[4].known() && dims[4].SameAs(value) && dims[4].name().empty());
    EXPECT_EQ(dims[4].value(), value);
    EXPECT_NE(dims[4], Dim(value - 1));
  }
  Dim dim = Dim::Named("batch");
  const Dim copy = dim;
  dim = 3;
  EXPECT_TRUE(!copy.known() && copy.SameAs(Dim::Named("batch")));
  EXPECT_NE(copy, Dim::Named("time"));
  EXPECT_TRUE(Dim() == Dim::Named("") && !Dim().SameAs(Dim()));
}

TEST(OpTest, EditingMakesACopy) {
  const Op op = MatMul{};
  ASSERT_OK_AND_ASSIGN(const Op edited, op.Edited([](const FieldList& fields) {
    *std::get<bool*>(fields[0].value) = true;
    return absl::OkStatus();
  }));
  EXPECT_TRUE(edited.As<MatMul>()->transpose_a);
  EXPECT_FALSE(op.As<MatMul>()->transpose_a);
  EXPECT_EQ(op.As<Gemm>(), nullptr);
}

TEST(OpTest, TheRegistryHasAPrototypeForEachName) {
  const OpRegistry ops = OpRegistry::Standard();
  for (const std::string& name : ops.Names()) EXPECT_EQ(ops.Find(name)->name(), name);
  EXPECT_TRUE(ops.Find("deconvolution")->As<Convolution>()->transposed);
  EXPECT_EQ(ops.Find("nothing"), nullptr);
}

}  // namespace
}  // namespace lowbit
