#include "lowbit/ir/formats/openvino/layer_builder.h"

#include "absl/container/flat_hash_set.h"
#include "absl/strings/match.h"
#include "lowbit/ir/formats/openvino/copy_nodes.h"
#include "lowbit/ir/ops/boundary.h"
#include "lowbit/ir/ops/indexing.h"
#include "lowbit/ir/ops/opaque.h"
#include "lowbit/ir/ops/packed_weights.h"

namespace lowbit::openvino {
namespace {

bool DoesTheMainWork(const Opaque* layer) {
  return layer != nullptr &&
         (layer->type == "MatMul" || layer->type == "TopK" ||
          absl::EndsWith(layer->type, "Sequence") || absl::StrContains(layer->type, "Convolution"));
}

// OpenVINO would unpack weights that are rearranged for ONNX Runtime, so their user gets them as
// they are stored. Nothing for any other node.
Values AddWithStoredWeights(Builder& b, const Graph& source, NodeId node, ValueSpan inputs) {
  const auto* product = source.Match<MatMul>(node);
  if (product == nullptr && source.Match<Gather>(node) == nullptr) return {};
  const int port = product != nullptr ? 1 : 0;
  const std::optional<PackedWeights> weights =
      PackedWeights::Match(source, source.input(node, port));
  if (!weights || !weights->rearranged || (weights->transposed && product == nullptr)) return {};
  Values operands(inputs.begin(), inputs.end());
  const ValueId real = b.Add(Dequantize{weights->type, weights->blocks}, weights->AddOperands(b));
  operands[port] = b.ConvertTo(real, b.element(inputs[port]));
  if (!weights->transposed) return b.AddMulti(source.op(node), operands);
  return b.AddMulti(MatMul{product->transpose_a, !product->transpose_b, product->type}, operands);
}

}  // namespace

Shape ExportCall::shape(int port) const { return b.shape(input(port)); }

ElementType ExportCall::element(int port) const { return b.element(input(port)); }

std::optional<Ints> ExportCall::Integers(int port) const {
  return b.operands(inputs).Integers(port);
}

Values ExportCall::Emit(absl::string_view type, int version, ValueSpan operands,
                        Attributes attributes) const {
  return b.Layer(type, version, operands, std::move(attributes), types);
}

Values ExportCall::Lacks(absl::string_view what) const {
  b.Fail(Unsupported("OpenVINO has no ", what));
  return {};
}

Exporters::Exporters(bool assumes_vnni) : assumes_vnni_(assumes_vnni) {
  AddMathExporters(*this);
  AddQuantizerExporters(*this);
  AddMovementExporters(*this);
  AddNetworkExporters(*this);
  AddStructuredExporters(*this);
  AddBodyExporters(*this);
}

const Exporters::Exporter* Exporters::Find(const Op& op) const {
  const auto found = by_class_.find(op.op_class());
  return found == by_class_.end() ? nullptr : &found->second;
}

ValueId LayerBuilder::OperandOf(ValueId value, absl::string_view type, int port) const {
  const auto* layer = graph_.Match<Opaque>(value);
  return layer != nullptr && layer->type == type ? graph_.input(graph_.producer(value), port)
                                                 : kNoValue;
}

absl::StatusOr<Values> LayerBuilder::Keep(Op op, ValueSpan inputs) {
  LOWBIT_ASSIGN_OR_RETURN(const NodeId node, graph_.Add(std::move(op), inputs));
  return graph_.outputs(node);
}

Values LayerBuilder::Layer(absl::string_view type, int version, ValueSpan inputs,
                           Attributes attributes, absl::Span<const TensorType> results) {
  if (status().ok()) {
    absl::StatusOr<Values> values = Keep(Opaque{std::string(kOpenVinoDomain),
                                                std::string(type),
                                                version,
                                                std::move(attributes),
                                                {results.begin(), results.end()}},
                                         inputs);
    if (values.ok()) return *std::move(values);
    Fail(values.status());
  }
  return Values(results.size(), kNoValue);
}

absl::StatusOr<Values> LayerBuilder::AddNode(Op op, ValueSpan inputs) {
  if (op.As<lowbit::Constant>() || op.As<Parameter>() || op.As<Result>()) {
    return Keep(std::move(op), inputs);
  }
  // Only an op that decomposes into itself gets this far.
  constexpr int kMaxDepth = 32;
  const auto lacking = [&] { return Unsupported("OpenVINO has no form of ", op.name()); };
  if (depth_ == kMaxDepth) return lacking();
  while (!inputs.empty() && inputs.back() == kNoValue) inputs.remove_suffix(1);
  absl::StatusOr<ResultTypes> types = op.InferTypes(operands(inputs));
  LOWBIT_RETURN_IF_ERROR(Within(op.name(), types.status()));
  const ExportCall call = {*this, inputs, *std::move(types)};
  const Exporters::Exporter* exporter = exporters_->Find(op);

  ++depth_;
  absl::StatusOr<Values> results = exporter != nullptr ? (*exporter)(op, call) : Values();
  if (status().ok() && results->empty() && (exporter == nullptr || !call.types.empty())) {
    results = op.decomposes() ? op.Decompose(*this, inputs) : lacking();
  }
  --depth_;
  LOWBIT_RETURN_IF_ERROR(status());
  return results;
}

ValueId LayerBuilder::Input(const TensorType& type) { return Add(Parameter{.type = type}, {}); }

void LayerBuilder::Output(ValueId value) { Add(Result(), {value}); }

void LayerBuilder::CopyLabels(const Graph& source, NodeId from, NodeId to) {
  if (!source.name(from).empty()) graph_.SetName(to, source.name(from));
  if (!source.metadata(from).empty()) graph_.SetMetadata(to, source.metadata(from));
}

Values LayerBuilder::InlineNode(const Graph& source, NodeId node, ValueSpan inputs) {
  const int first_new = graph_.node_capacity();
  Values results = AddWithStoredWeights(*this, source, node, inputs);
  if (results.empty()) results = AddMulti(source.op(node), inputs);
  if (!status().ok()) {
    if (!failed_at_) failed_at_ = source.Label(node);
    return {};
  }
  for (int i = 0; i < source.output_count(node); ++i) {
    const ValueId old = source.output(node, i);
    if (Index(graph_.producer(results[i])) < first_new) continue;
    graph_.SetName(results[i], source.name(old));
    // Layers infer nothing, and later ops may need what the source knew.
    if (graph_.type(results[i]) != source.type(old)) {
      Fail(graph_.Refine(results[i], source.type(old)));
    }
  }
  int main = first_new;
  while (main + 1 < graph_.node_capacity() &&
         !DoesTheMainWork(graph_.Match<Opaque>(NodeId{main}))) {
    ++main;
  }
  if (main < graph_.node_capacity()) CopyLabels(source, node, NodeId{main});
  return results;
}

Values LayerBuilder::Inline(const Graph& source, ValueSpan arguments) {
  return CopyNodes(source, arguments, *this,
                   [&](NodeId node, ValueSpan inputs) { return InlineNode(source, node, inputs); });
}

void LayerBuilder::Translate(const Graph& source) {
  graph_.Reserve(2 * source.node_count());
  Values arguments;
  for (const NodeId node : source.parameters()) {
    arguments.push_back(Input(source.type(source.output(node))));
    if (!status().ok()) return;
    graph_.SetName(arguments.back(), source.name(source.output(node)));
    CopyLabels(source, node, graph_.parameters().back());
  }
  const Values outputs = Inline(source, arguments);
  absl::flat_hash_set<ValueId> given;
  for (size_t i = 0; i < outputs.size(); ++i) {
    // An output needs a tensor of its own to bear its name. OpenVINO even returns zeros for one
    // that shares a parameter's.
    const bool shared = graph_.Match<Parameter>(outputs[i]) || !given.insert(outputs[i]).second;
    const ElementType type = element(outputs[i]);
    Output(shared && type != ElementType::kUnknown
               ? Add(Convert{type, /*saturate=*/false}, {outputs[i]})
               : outputs[i]);
    if (!status().ok()) return;
    CopyLabels(source, source.results()[i], graph_.results().back());
  }
}

absl::StatusOr<Graph> LayerBuilder::Finish() && {
  LOWBIT_RETURN_IF_ERROR(failed_at_ ? Within(absl::StrCat("node '", *failed_at_, "'"), status())
                                    : status());
  LOWBIT_RETURN_IF_ERROR(AddBarriers(graph_, holds_, exporters_->assumes_vnni()));
  return std::move(graph_);
}

}  // namespace lowbit::openvino
