// Turns our ops into the layers of an IR.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "lowbit/ir/builder.h"
#include "lowbit/ir/formats/openvino/barriers.h"
#include "lowbit/ir/formats/openvino/spelling.h"
#include "lowbit/ir/ops/contraction.h"
#include "lowbit/ir/ops/decomposition.h"

namespace lowbit::openvino {

class LayerBuilder;

using Attributes = std::vector<OpaqueAttribute>;

// The value of a bool attribute.
inline std::string Flag(bool value) { return value ? "true" : "false"; }

// One op to export. Any op that is added to `b` is exported in its turn.
struct ExportCall {
  LayerBuilder& b;
  ValueSpan inputs;
  ResultTypes types;

  ValueId input(int port) const { return Optional(inputs, port); }
  bool has(int port) const { return input(port) != kNoValue; }
  Shape shape(int port) const;
  ElementType element(int port) const;
  std::optional<Ints> Integers(int port) const;

  // Adds a layer whose results are those of the op.
  Values Emit(absl::string_view type, int version, ValueSpan operands,
              Attributes attributes = {}) const;
  // Fails with "OpenVINO has no `what`".
  Values Lacks(absl::string_view what) const;
};

// An exporter returns the op's results, or none at all to have the op decomposed.
class Exporters {
 public:
  using Exporter = std::function<Values(const Op&, const ExportCall&)>;

  explicit Exporters(bool assumes_vnni);

  bool assumes_vnni() const { return assumes_vnni_; }

  template <OpStruct T>
  void Add(Values (*exporter)(const T&, const ExportCall&)) {
    by_class_[&kOpClass<T>] = [exporter](const Op& op, const ExportCall& call) {
      return exporter(*op.As<T>(), call);
    };
  }
  const Exporter* Find(const Op& op) const;

 private:
  absl::flat_hash_map<const OpClass*, Exporter> by_class_;
  bool assumes_vnni_;
};

void AddMathExporters(Exporters& exporters);
void AddQuantizerExporters(Exporters& exporters);
void AddMovementExporters(Exporters& exporters);
void AddNetworkExporters(Exporters& exporters);
void AddStructuredExporters(Exporters& exporters);
void AddBodyExporters(Exporters& exporters);

// Builds a graph that holds only parameters, constants, results and opaque ops of OpenVINO's.
class LayerBuilder final : public Builder {
 public:
  explicit LayerBuilder(const Exporters& exporters) : exporters_(&exporters) {}

  const Exporters& exporters() const { return *exporters_; }
  Holdings& holds() { return holds_; }
  // Operand `port` of the layer that makes `value`, if that is of this type. Else kNoValue.
  ValueId OperandOf(ValueId value, absl::string_view type, int port = 0) const;
  Operand operand(ValueId value) const override { return graph_.operand(value); }

  Values Layer(absl::string_view type, int version, ValueSpan inputs, Attributes attributes,
               absl::Span<const TensorType> results);

  ValueId Input(const TensorType& type);
  void Output(ValueId value);
  // Adds the nodes of `source`, fed by `arguments`, and returns what it gives.
  Values Inline(const Graph& source, ValueSpan arguments);
  // The same with the inputs and outputs of `source` as our own.
  void Translate(const Graph& source);

  absl::StatusOr<Graph> Finish() &&;

 private:
  absl::StatusOr<Values> AddNode(Op op, ValueSpan inputs) override;
  absl::StatusOr<Values> Keep(Op op, ValueSpan inputs);
  Values InlineNode(const Graph& source, NodeId node, ValueSpan inputs);
  void CopyLabels(const Graph& source, NodeId from, NodeId to);

  const Exporters* exporters_;
  Graph graph_;
  Holdings holds_;
  int depth_ = 0;                         // Of exporters that are under way.
  std::optional<std::string> failed_at_;  // The node that the error belongs to.
};

// Nothing if OpenVINO has no integer kernel for the layer.
Values ExportIntegerLayer(const MatMul& op, const ExportCall& call);
Values ExportIntegerLayer(const Convolution& op, const ExportCall& call);

// The i64 list of the extents of `x` along `axes`, which may count from the end.
ValueId ExtentsAt(Builder& b, ValueId x, IntSpan axes);

}  // namespace lowbit::openvino
