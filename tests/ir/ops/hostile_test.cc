// Gives every op random attributes and operands. Whatever Infer accepts must be safe to move,
// decompose and compute, and must agree with what it infers from less knowledge.
#include <gtest/gtest.h>

#include <cstdlib>

#include "lowbit/ir/formats/text/text.h"
#include "lowbit/ir/op_registry.h"
#include "lowbit/ir/ops/inference.h"
#include "lowbit/ir/ops/scanning.h"
#include "lowbit/ir/ops/thresholds.h"
#include "lowbit/ir/patch.h"
#include "lowbit/passes/quantization/layer.h"
#include "lowbit/passes/quantization/param.h"
#include "lowbit/tests/support/expect.h"
#include "lowbit/tools/testing/samples.h"

namespace lowbit {
namespace {

using enum ElementType;

constexpr int64_t kMostComputed = 1 << 12;

int64_t AnyInteger(Random& random) {
  if (random.Chance(0.03))
    return random.OneOf<int64_t>({INT64_MIN, INT64_MAX, 1 << 30, kMaxElements});
  return random.Chance(0.7) ? random.Integer(0, 2) : random.Integer(-3, 4);
}

Ints AnyIntegers(Random& random, int64_t count) {
  Ints values(count);
  for (int64_t& value : values) value = AnyInteger(random);
  return values;
}

ElementType AnyType(Random& random) {
  if (random.Chance(0.1))
    return static_cast<ElementType>(random.Integer(1, static_cast<int>(kF64)));
  return random.OneOf({kF32, kF32, kU8, kI64});
}

struct Scrambler {
  void operator()(bool* field) const { *field = random.Chance(0.5); }
  void operator()(int64_t* field) const { *field = AnyInteger(random); }
  void operator()(double* field) const { *field = random.OneOf({0.0, -1.0, 0.5, HUGE_VAL}); }
  void operator()(ElementType* field) const { *field = AnyType(random); }
  void operator()(Ints* field) const { *field = AnyIntegers(random, random.Integer(0, 3)); }
  void operator()(std::vector<double>* field) const {
    field->assign(random.Integer(0, 3), random.OneOf({0.0, 0.4, 1.0, 2.5, 1e30}));
  }
  void operator()(EnumField field) const {
    *field.value = static_cast<uint8_t>(random.Integer(0, std::ssize(field.names) - 1));
  }
  template <typename T>
  void operator()(std::optional<T>* field) const {
    (*this)(&field->emplace());
  }
  void operator()(const void* /*field*/) const {}

  Random& random;
};

Tensors AnyOperands(Random& random) {
  const ElementType usual = AnyType(random);
  const int64_t length = random.Integer(1, 2);
  Tensors operands(random.Chance(0.7) ? random.Integer(1, 3) : random.Integer(4, 9));
  Ints extents;
  for (Tensor& operand : operands) {
    if (&operand != operands.data() && random.Chance(0.4)) {
      operand = Tensor::List(AnyIntegers(random, length * random.Integer(1, 2)));
      continue;
    }
    if (&operand == operands.data() || random.Chance(0.5)) {
      extents.resize(random.Integer(0, 4));
      for (int64_t& extent : extents) extent = random.OneOf({0, 1, 1, 1, 2, 2, 2, 2, 3, 4});
    }
    operand = Tensor::FromIntegers(random.Chance(0.9) ? usual : AnyType(random), extents,
                                   AnyIntegers(random, ElementCount(extents)));
  }
  return operands;
}

// An input of which less is known than of `tensor`.
ValueId Blurred(GraphBuilder& builder, const Tensor& tensor, Random& random) {
  if (random.Chance(0.4)) return builder.Constant(tensor);
  TensorType type = tensor.type();
  for (int axis = 0; axis < type.rank(); ++axis) {
    const Dim name = Dim::Named(absl::StrCat("n", tensor.extents()[axis]));
    if (random.Chance(0.4)) type.shape[axis] = random.OneOf({Dim(), name});
  }
  if (random.Chance(0.1)) type.shape = Shape::Unranked();
  return builder.Input("", type);
}

// The name nK stands for the extent K.
testing::AssertionResult Describes(TensorType type, const TensorType& actual) {
  for (int axis = 0; axis < type.rank(); ++axis) {
    const std::string name(type.shape[axis].name());
    if (!name.empty()) type.shape[axis] = std::stoll(name.substr(1));
  }
  return IsOk(Merge(type, actual));
}

void CheckMoveAndDecompose(const Graph& graph, NodeId node) {
  const Op& op = graph.op(node);
  const Operands in = graph.operands(node);
  for (int result = 0; result < std::min(graph.output_count(node), 4); ++result) {
    if (const std::optional<Movement> movement = op.Move(in, result)) {
      EXPECT_OK(Merge(graph.type(graph.output(node, result)), *TypeAfter(movement, in)));
    }
  }
  Patch patch(graph);
  const absl::Status status = patch.Decompose(node);
  EXPECT_FALSE(absl::IsInternal(status)) << status;
}

void CheckComputed(const Graph& graph, NodeId node, const Tensors& operands,
                   const Evaluator& evaluator) {
  for (const ValueId value : graph.outputs(node)) {
    const Dims& dims = graph.shape(value).dims();
    if (Product(dims).value() > kMostComputed) return;
  }
  const absl::StatusOr<Tensors> results = evaluator.Apply(graph.op(node), operands);
  EXPECT_FALSE(absl::IsInternal(results.status())) << results.status();
  for (int i = 0; results.ok() && i < graph.output_count(node); ++i) {
    const TensorType& inferred = graph.type(graph.output(node, i));
    if (graph.op(node).As<NonZero>()) {  // Its values decide its extent.
      EXPECT_TRUE(Describes(inferred, (*results)[i].type()));
    } else {
      EXPECT_EQ(ToString((*results)[i].type()), ToString(inferred));
    }
  }
}

// Says whether Infer accepted the op.
bool Try(const Op& op, Random& random, const Evaluator& evaluator) {
  const Tensors operands = AnyOperands(random);
  Graph graph;
  GraphBuilder builder(graph);
  Values constants;
  Values inputs;
  for (const Tensor& operand : operands) constants.push_back(builder.Constant(operand));
  const absl::StatusOr<NodeId> exact = graph.Add(op, constants);
  for (const Tensor& operand : operands) inputs.push_back(Blurred(builder, operand, random));
  const absl::StatusOr<NodeId> blurred = graph.Add(op, inputs);
  if (blurred.ok()) CheckMoveAndDecompose(graph, *blurred);
  if (exact.ok()) {
    CheckMoveAndDecompose(graph, *exact);
    CheckComputed(graph, *exact, operands, evaluator);
    // Shapes that fit only when a dynamic extent is 0 count as mistakes.
    // The number of thresholds decides the codes, so it must be known.
    EXPECT_TRUE(blurred.ok() || operands[0].size() == 0 || op.As<MultiThreshold>())
        << blurred.status();
    for (int i = 0; blurred.ok() && i < graph.output_count(*exact); ++i) {
      EXPECT_TRUE(
          Describes(graph.type(graph.output(*blurred, i)), graph.type(graph.output(*exact, i))));
    }
  }
  if (testing::Test::HasFailure()) ADD_FAILURE() << PrintGraph(graph);
  return exact.ok();
}

TEST(HostileTest, WhatInferAcceptsIsSafe) {
  const char* asked = std::getenv("LOWBIT_OP_TRIALS");
  const int trials = asked != nullptr ? std::stoi(asked) : 200;
  const OpRegistry ops = OpRegistry::Standard();
  const Evaluator evaluator(KernelRegistry::Standard(), 1);
  Random random(1);
  const auto scramble = [&](const FieldList& fields) {
    for (const Field& field : fields) {
      if (random.Chance(std::min(0.8, 2.0 / static_cast<double>(fields.size())))) {
        std::visit(Scrambler{random}, field.value);
      }
    }
    return absl::OkStatus();
  };
  int accepted = 0;
  for (const std::string& name : ops.Names()) {
    for (int trial = 0; trial < trials && !HasFailure() && ops.Find(name)->pure(); ++trial) {
      accepted += Try(*ops.Find(name)->Edited(scramble), random, evaluator) ? 1 : 0;
    }
  }
  EXPECT_GT(accepted, 4 * trials);
}

}  // namespace
}  // namespace lowbit
