// qonnx and FINN hold every tensor in floats, also codes and sums. This rebuilds a graph that way.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "lowbit/ir/builder.h"
#include "lowbit/passes/analysis/ranges.h"
#include "lowbit/passes/quantization/param.h"

namespace lowbit {

// How the new graph holds a value of the old one, which is id * gain + offset.
struct Held {
  ValueId id = kNoValue;
  Param gain = 1;  // Both broadcast to the old value.
  Param offset = 0;
  bool channels_last = false;  // Whether `id` is NHWC where the old value is NCHW.
};

// Builds into the new graph, and computes at once what depends on constants alone. A node that has
// no translation is copied, with its operands in their old types.
class Translator : public Builder {
 public:
  // Input i gets the type inputs[i], if there is one.
  absl::StatusOr<Graph> Run(absl::Span<const TensorType> inputs = {}) &&;

  Operand operand(ValueId value) const override { return graph_.operand(value); }

 protected:
  Translator(const Graph& old, const Evaluator& evaluator);

  // The first result of `node` in the dialect's own ops. Absent if it has none for it.
  virtual std::optional<Held> Translate(NodeId node) = 0;
  // Takes the rounding errors out of floats that stand for whole numbers.
  virtual ValueId Whole(ValueId value) { return value; }

  const Graph& old() const { return old_; }
  const Ranges& ranges() const { return ranges_; }
  Graph& graph() { return graph_; }

  // These take old values.
  const Held& held(ValueId value) const { return held_[Index(value)]; }
  // The same with floats for integers, in the layout asked for.
  Held InFloats(ValueId value, bool channels_last = false);
  // The value itself, but with floats for integers.
  ValueId Plain(ValueId value, bool channels_last = false);
  // 0 for kNoValue. Absent unless it is a finite constant.
  std::optional<Param> Known(ValueId value) const;

  // A new value times `gain`, plus `offset`. No node is added for a 1 or a 0.
  ValueId Affine(ValueId id, const Param& gain, const Param& offset, bool channels_last = false);
  ValueId Reals(const Param& param, int rank, ElementType type = ElementType::kF32);
  // A node of qonnx's domain, whose result has the element type of its first operand.
  ValueId AddCustom(std::string type, ValueSpan inputs, std::vector<OpaqueAttribute> attributes,
                    const Shape& shape, int64_t version = 1);
  // qonnx's MultiThreshold, for thresholds that vary along one axis at most. Else kNoValue.
  ValueId AddMultiThreshold(ValueId x, const Tensor& thresholds, bool channels_last, double scale,
                            double bias, std::string datatype);
  // Gives the node that makes a new value the name of an old one.
  void NameAfter(ValueId id, NodeId node);

 private:
  absl::StatusOr<Values> AddNode(Op op, ValueSpan inputs) override;
  ValueId Original(ValueId value);
  std::optional<Held> TranslateCommon(NodeId node);
  std::optional<Held> OfDequantize(NodeId node);
  std::optional<Held> OfArithmetic(NodeId node);
  std::optional<Held> OfSelection(NodeId node);
  void Copy(NodeId node);
  void Visit(NodeId node);

  const Graph& old_;
  const Evaluator& evaluator_;
  Ranges ranges_;
  Graph graph_;
  std::vector<Held> held_;
  // By the old value and the layout, so that its users share them.
  absl::flat_hash_map<std::pair<ValueId, bool>, ValueId> in_floats_;
  absl::flat_hash_map<std::pair<ValueId, bool>, ValueId> plain_;
};

// One of qonnx's annotations of `value`. Empty if it has none.
std::string AnnotationOf(const Graph& graph, ValueId value, absl::string_view key);
// Leaves an annotation that is there already.
void Annotate(Graph& graph, ValueId value, absl::string_view key, std::string text);

inline constexpr absl::string_view kDatatypeKey = "finn_datatype";

// "INT4", "UINT8", "BINARY"
std::string QonnxDatatype(const Interval& codes);

// Replaces the nodes that `wanted` picks by their decompositions.
absl::Status DecomposeAll(Graph& graph, absl::FunctionRef<bool(const Op&)> wanted);

}  // namespace lowbit
