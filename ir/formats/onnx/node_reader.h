// Turns one ONNX node into lowbit's ops.
#pragma once

#include <vector>

#include "absl/container/flat_hash_map.h"
#include "lowbit/ir/builder.h"
#include "lowbit/ir/formats/format_registry.h"
#include "lowbit/ir/formats/onnx/mapping.h"
#include "lowbit/ir/formats/onnx/tensor_reader.h"
#include "lowbit/ir/formats/onnx/values.h"
#include "lowbit/ir/ops/quantization.h"

namespace lowbit::onnx {

// Reads attributes and remembers which, since a node with one that nobody read is not understood.
class AttributeReader final : public Binder {
 public:
  explicit AttributeReader(const NodeProto& node) : node_(&node), read_(node.attributes.size()) {}

  void Int(absl::string_view name, int64_t& value, std::optional<int64_t> fallback,
           int since) override;
  void Real(absl::string_view name, double& value, float fallback) override;
  void Text(absl::string_view name, absl::string_view& value, absl::string_view fallback,
            int since) override;
  void List(absl::string_view name, Ints& value, int since) override;
  void Decline() override { declined_ = true; }

  int64_t IntOr(absl::string_view name, int64_t fallback);
  absl::string_view TextOr(absl::string_view name, absl::string_view fallback);
  // Null if the node has no such attribute.
  const AttributeProto* Take(absl::string_view name);
  const AttributeProto* Take(absl::string_view name, AttributeKind kind);

  bool understood() const;
  const absl::Status& status() const { return status_; }

 private:
  const NodeProto* node_;
  absl::InlinedVector<bool, 16> read_;
  bool declined_ = false;
  absl::Status status_;
};

// A node whose operands and bodies are at hand.
struct ResolvedNode {
  const NodeProto& proto;
  int64_t opset = 0;  // Of its domain.
  Slots inputs;       // Captured values come last.
  std::vector<OpaqueAttribute> bodies;
};

// Operands appear as in the newest operator set, also where this node has attributes for them.
class NodeReader final : public Builder {
 public:
  NodeReader(const ResolvedNode& node, GraphUnderway& target, TensorReader& tensors);

  // The node's results. Absent if lowbit has no op for it, and then what was added is unused.
  absl::StatusOr<std::optional<Values>> Read();
  // The node as an op that `formats` maps it to, else as a Composite if lowbit knows the model's
  // operator set, else as an Opaque op. `declared` has one type per output.
  absl::StatusOr<Values> ReadOpaque(std::vector<TensorType> declared, const FormatRegistry* formats,
                                    bool knows_opset);

  const NodeProto& proto() const { return node_->proto; }
  int64_t opset() const { return node_->opset; }
  AttributeReader& attributes() { return attributes_; }
  TensorReader& tensors() { return *tensors_; }
  Body body(absl::string_view name);

  int input_count() const { return static_cast<int>(inputs_.size()); }
  bool has(int port) const { return port < input_count() && inputs_[port] != nullptr; }
  ValueId input(int port);
  Values inputs();
  // These two add no node.
  const Tensor* input_constant(int port) const {
    return has(port) ? inputs_[port]->constant : nullptr;
  }
  TensorType input_type(int port) const;
  // The elements of a constant list of integers.
  std::optional<Ints> input_integers(int port) const;
  // One extent may be -1.
  ValueId Reshaped(int port, Ints extents);
  // A scalar if the operand has one element, else the operand as it is.
  ValueId ScalarIfSingle(int port);
  // A scalar if the operand has one element, else a list laid along `axis` of operand `data`.
  ValueId AlongAxis(int port, int data, int64_t axis);

  // The op that the table maps this ONNX type to, with this node's attributes.
  Op MappedOp(absl::string_view type) {
    const Mapping& mapping = *FindMapping(type);
    return mapping.read(mapping.prototype, attributes_);
  }
  template <OpStruct T>
  T Mapped(absl::string_view type) {
    return *MappedOp(type).template As<T>();
  }
  template <OpStruct T>
  T Mapped() {
    return Mapped<T>(proto().type);
  }

  // Adds the node that does the main work, and so takes the name.
  Values Emit(Op op, ValueSpan inputs);
  ValueId EmitOne(Op op, ValueSpan inputs);
  // Leaves the node opaque.
  Values Decline();

  Operand operand(ValueId value) const override { return target_->graph().operand(value); }

 private:
  absl::StatusOr<Values> AddNode(Op op, ValueSpan inputs) override;
  ValueId OrFail(const absl::StatusOr<ValueId>& value);
  // Nothing if it is none. kNoValue stands for an output that has no name.
  Values EmitComposite(const Opaque& node);
  void MoveAttributesToOperands();
  absl::StatusOr<OpaqueAttribute> Carry(const AttributeProto& attribute);

  const ResolvedNode* node_;
  GraphUnderway* target_;
  TensorReader* tensors_;
  AttributeReader attributes_;
  Slots inputs_;
};

// How to read an op that needs more than its mapping, by its type.
using ReadFunction = Values (*)(NodeReader&);
using ReadFunctions = absl::flat_hash_map<absl::string_view, ReadFunction>;

ReadFunctions StandardReaders();
ReadFunctions QuantizedReaders();
ReadFunctions MicrosoftReaders();
ReadFunctions QuarkReaders();
ReadFunctions QonnxReaders();
ReadFunctions ThresholdReaders();
ReadFunctions StreamlinedReaders();
ReadFunctions ChannelsLastReaders();

// The Quantize that has QONNX's codes of this width.
Quantize QuantizerOfWidth(int bits, bool is_signed, bool narrow);
// `input` as codes behind a Dequantize, if a finn_datatype annotation says that it holds any.
ValueId WithDatatype(Builder& builder, ValueId input, absl::string_view datatype);

// Softmax as operator set `opset` defines it.
ValueId EmitSoftmax(NodeReader& node, ValueId x, bool log, int64_t opset);
// A reduction over every axis after the second.
ValueId EmitGlobalPool(NodeReader& node, ValueId x, absl::string_view reduction);

}  // namespace lowbit::onnx
