// Spells one op as ONNX nodes that both the standard and ONNX Runtime accept.
#pragma once

#include <string>

#include "absl/container/flat_hash_map.h"
#include "lowbit/ir/builder.h"
#include "lowbit/ir/formats/onnx/mapping.h"
#include "lowbit/ir/formats/onnx/program.h"

namespace lowbit::onnx {

class AttributeWriter final : public Binder {
 public:
  void Int(absl::string_view name, int64_t& value, std::optional<int64_t> fallback,
           int since) override;
  void Real(absl::string_view name, double& value, float fallback) override;
  void Text(absl::string_view name, absl::string_view& value, absl::string_view fallback,
            int since) override;
  void List(absl::string_view name, Ints& value, int since) override;
  void Decline() override { declined_ = true; }
  void Require(int opset) override { since_ = std::max(since_, opset); }

  // Also stores those defaults of this operator set that qonnx and hls4ml do not know.
  void StateDefaults(int64_t opset) { stated_opset_ = opset; }
  // Stores any attribute but a body.
  void Put(const OpaqueAttribute& attribute);

  bool declined() const { return declined_; }
  int since() const { return since_; }
  std::string TakeBytes() { return std::move(bytes_); }

 private:
  bool States(absl::string_view name, int since) const;

  std::string bytes_;
  int64_t stated_opset_ = 0;
  int since_ = 1;
  bool declined_ = false;
};

using TypePointers = absl::InlinedVector<const TensorType*, 2>;

// Its values are the program's wires. Ops that are added to it are spelt in their turn, so a form
// that ONNX lacks is stated as lowbit's ops, and the graph is never copied.
class NodeWriter final : public Builder {
 public:
  NodeWriter(Program& program, int graph, const Op& op, Values inputs, TypePointers results,
             int depth = 0);

  absl::StatusOr<Values> Write();

  const Op& op() const { return *op_; }
  template <OpStruct T>
  const T& op() const {
    return *op_->As<T>();
  }
  const Values& inputs() const { return inputs_; }
  ValueId input(int port) const { return port < std::ssize(inputs_) ? inputs_[port] : kNoValue; }
  const TensorType& result(int index = 0) const { return *results_[index]; }
  // Unlike type(), this copies nothing.
  const TensorType& TypeOf(ValueId value) const;
  // The elements of a constant.
  std::optional<Ints> Integers(ValueId value) const;
  int64_t opset() const { return program_->opset; }
  Program& program() { return *program_; }
  AttributeWriter& attributes() { return attributes_; }

  // One standard node with this op's results and the attributes stored so far. `inputs` are as in
  // the newest operator set.
  Values Emit(absl::string_view type, Values inputs);
  // The same in any domain, with nothing adapted.
  Values EmitAsIs(absl::string_view domain, absl::string_view type, int64_t since, Values inputs);
  // The node that the table gives for `op`, in wider types if it must be.
  Values Mapped(const Op& op, Values inputs);
  Values Mapped(Values inputs) { return Mapped(*op_, std::move(inputs)); }
  Values Decomposed();
  Values Refuse(absl::string_view reason);
  // Gives the node that is emitted next a body. The captures refer to this op's operands.
  void AddBody(absl::string_view name, const Body& body);
  // The operands that no body captures.
  Values UncapturedInputs() const;

  // These two are i64 scalars.
  ValueId Integer(int64_t value) {
    return AddConstant(Tensor::FromIntegers(ElementType::kI64, {}, {value}));
  }
  ValueId Extent(ValueId x, int64_t axis);
  // A scalar or a list, which undoes a Reshape where that gives one.
  ValueId WithRank(ValueId value, int rank);
  // The same numbers in another type. kNoValue unless they are sure to fit.
  ValueId Exactly(ValueId value, ElementType type);
  // A Cast node, even for a small constant.
  ValueId Cast(ValueId value, ElementType type);
  // Whether this type is written as others, since ONNX Runtime cannot widen it. An ONNX source
  // whose operator set has it is meant for another runtime, and keeps its spelling.
  bool MustLookUp(ElementType type) const;

  Operand operand(ValueId value) const override;

 private:
  absl::StatusOr<Values> AddNode(Op op, ValueSpan inputs) override;
  ValueId AddConstant(Tensor tensor, absl::string_view name = "");
  std::optional<Values> TryDecomposed();
  Values EmitWidened(const Mapping& mapping, Values inputs, ElementType from, ElementType to);
  void MoveOperandsToAttributes(absl::string_view type, Values& inputs);

  Program* program_;
  int graph_;
  const Op* op_;
  Values inputs_;
  TypePointers results_;
  int depth_;
  AttributeWriter attributes_;
  std::vector<std::pair<absl::string_view, int>> bodies_;
  size_t first_capture_;
};

// The first operator set that has this element type.
int SinceOf(ElementType type);

// How to write an op that needs more than its mapping.
using WriteFunction = Values (*)(NodeWriter&);
using WriteFunctions = absl::flat_hash_map<const OpClass*, WriteFunction>;

WriteFunctions StandardWriters();
WriteFunctions QuantizerWriters();
WriteFunctions ContractionWriters();
Values WriteOpaque(NodeWriter& writer);
Values WriteComposite(NodeWriter& writer);
// Spells `node`, which `writer` is for, together with its weights. Nothing unless it has packed
// ones whose own spelling would be slow.
Values WriteWithPackedWeights(NodeWriter& writer, const Graph& graph, NodeId node);

}  // namespace lowbit::onnx
