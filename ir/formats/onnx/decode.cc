// Reads a model: its graphs, their inputs and outputs, and calls of local functions.

#include "absl/algorithm/container.h"
#include "absl/strings/match.h"
#include "lowbit/ir/formats/onnx/local_functions.h"
#include "lowbit/ir/formats/onnx/node_reader.h"
#include "lowbit/ir/formats/onnx/onnx.h"
#include "lowbit/ir/formats/onnx/schema.h"
#include "lowbit/ir/formats/onnx/scope.h"
#include "lowbit/ir/formats/reading.h"
#include "lowbit/ir/ops/boundary.h"

namespace lowbit {
namespace onnx {
namespace {

// How far the types that a file declares for inner values are believed. Tools that edit a model
// often leave them stale, so they only fill in what inference cannot know.
enum class Trust : uint8_t { kNothing, kElements, kShapes };

// Where nodes are being read.
struct Context {
  GraphUnderway& target;
  Scope& scope;
  const Opsets& opsets;
  int depth = 0;
  const GraphProto* graph = nullptr;  // Null directly inside a function.
  // Inside a function: the attributes of the call, then the function's defaults.
  absl::Span<const AttributeProto> arguments;
  bool in_branch = false;  // Of an If, at any depth.
                           // The graph's declarations by name, indexed when the first is needed.
  absl::flat_hash_map<absl::string_view, Bytes> declarations;
};

absl::StatusOr<Tensor> ConstantValue(const NodeProto& node, TensorReader& tensors) {
  if (node.attributes.size() != 1) return Invalid("it must have one attribute, its value");
  const AttributeProto& value = node.attributes[0];
  switch (value.kind) {
    case AttributeKind::kTensor:
    case AttributeKind::kSparseTensor: {
      const bool dense = value.kind == AttributeKind::kTensor;
      LOWBIT_ASSIGN_OR_RETURN(NamedTensor named,
                              dense ? tensors.Read(value.bytes) : tensors.ReadSparse(value.bytes));
      return std::move(named.tensor);
    }
    case AttributeKind::kFloat:
      return Tensor::Scalar(ElementType::kF32, value.real);
    case AttributeKind::kInt:
      return Tensor::FromIntegers(ElementType::kI64, {}, {value.integer});
    case AttributeKind::kString:
      return StringTensor({}, {std::string(value.bytes)});
    case AttributeKind::kInts:
      return Tensor::List(value.Integers());
    case AttributeKind::kFloats: {
      const std::vector<double> reals = value.Reals();
      return Tensor::FromReals(ElementType::kF32, {std::ssize(reals)}, reals);
    }
    case AttributeKind::kStrings: {
      const std::vector<std::string> strings = value.Strings();
      return StringTensor({std::ssize(strings)}, strings);
    }
    default:
      return Invalid("attribute '", value.name, "' has the wrong type");
  }
}

// The most trust that a declaration leaves, given what inference found for the same value.
Trust TrustAfter(const TensorType& inferred, const TensorType& declared) {
  if (!Merge(TensorType{.element = inferred.element}, declared).ok()) return Trust::kNothing;
  if (!Merge(inferred, declared).ok()) return Trust::kElements;
  for (int axis = 0; axis < std::min(inferred.rank(), declared.rank()); ++axis) {
    // The model was made dynamic after this was written.
    if (!inferred.shape[axis].name().empty() && declared.shape[axis].known())
      return Trust::kElements;
  }
  return Trust::kShapes;
}

// An extent that is open in an operand may have been opened after the result was declared.
TensorType Loosened(TensorType declared, const Slots& inputs) {
  for (const Slot* input : inputs) {
    if (input == nullptr || input->constant != nullptr) continue;
    const Shape& shape = input->home->graph().shape(input->value);
    for (int axis = 0; axis < std::min(shape.rank(), declared.rank()); ++axis) {
      if (!shape[axis].known() && declared.shape[axis].known()) declared.shape[axis] = Dim();
    }
  }
  return declared;
}

class ModelReader {
 public:
  ModelReader(const ModelProto& model, TensorReader tensors, const LoadOptions& options,
              Trust trust)
      : model_(&model),
        tensors_(std::move(tensors)),
        options_(&options),
        trust_(trust),
        functions_(model.functions) {}

  absl::StatusOr<Graph> Read(const GraphProto& proto) {
    LOWBIT_RETURN_IF_ERROR(functions_.CheckExpansion(proto.nodes));
    GraphUnderway target;
    Scope scope(nullptr);
    Context context = {.target = target, .scope = scope, .opsets = model_->opsets, .graph = &proto};
    LOWBIT_RETURN_IF_ERROR(ReadGraph(context));
    return std::move(target.graph());
  }

  bool from_qonnx() const { return from_qonnx_; }
  bool used_declarations() const { return used_declarations_; }
  // Lower than the trust given if a declaration proved stale.
  Trust earned_trust() const { return earned_; }

 private:
  absl::Status ReadGraph(Context& context);
  absl::Status ReadInitializers(Context& context);
  absl::Status ReadInput(Context& context, Bytes message);
  absl::Status ReadOutput(Context& context, Bytes message);
  absl::Status ReadNodes(Context& context, absl::Span<const Bytes> nodes);
  absl::StatusOr<Slots> ReadNode(Context& context, NodeProto& proto, Slots inputs);
  absl::StatusOr<Values> ReadOp(Context& context, const NodeProto& proto, Slots inputs);
  absl::Status ReadBodies(const Context& context, ResolvedNode& node);
  absl::StatusOr<Slots> Inline(const Context& context, const FunctionProto& function,
                               const NodeProto& call, const Slots& inputs);
  TensorType Declared(Context& context, absl::string_view name, const Slots& inputs);
  void JudgeDeclarations(const Context& context);

  const ModelProto* model_;
  TensorReader tensors_;
  const LoadOptions* options_;
  Trust trust_;
  Trust earned_ = Trust::kShapes;
  bool used_declarations_ = false;
  bool from_qonnx_ = false;
  LocalFunctions functions_;
};

// Only inputs need their annotations: what other values hold follows from them and the weights.
absl::Status ApplyDatatypes(Context& context) {
  const auto datatypes = ParseDatatypes(*context.graph);
  GraphBuilder builder(context.target.graph());
  for (const Bytes input : context.graph->inputs) {
    const auto datatype = datatypes.find(FindField(input, ValueInfoField::kName));
    if (datatype == datatypes.end()) continue;
    Slot* slot = context.scope.Find(datatype->first).value_or(nullptr);
    if (slot != nullptr && slot->constant == nullptr) {
      slot->value = WithDatatype(builder, slot->value, datatype->second);
    }
  }
  return builder.status();
}

absl::Status ModelReader::ReadGraph(Context& context) {
  const GraphProto& proto = *context.graph;
  const size_t count = proto.nodes.size() + proto.initializers.size() + proto.inputs.size();
  // Empty messages cost a file two bytes each, so its counts alone must not claim much memory.
  const size_t expected = std::min<size_t>(count + count / 8 + proto.outputs.size(), 1 << 20);
  context.scope.Reserve(expected);
  context.target.graph().Reserve(static_cast<int>(expected));
  LOWBIT_RETURN_IF_ERROR(ReadInitializers(context));
  for (const Bytes input : proto.inputs) LOWBIT_RETURN_IF_ERROR(ReadInput(context, input));
  if (!proto.annotations.empty()) LOWBIT_RETURN_IF_ERROR(ApplyDatatypes(context));
  LOWBIT_RETURN_IF_ERROR(ReadNodes(context, proto.nodes));
  for (const Bytes output : proto.outputs) LOWBIT_RETURN_IF_ERROR(ReadOutput(context, output));
  if (used_declarations_) JudgeDeclarations(context);
  context.target.graph().RemoveUnusedNodes();
  return absl::OkStatus();
}

absl::Status ModelReader::ReadInitializers(Context& context) {
  for (const bool dense : {true, false}) {
    const absl::Span<const Bytes> messages =
        dense ? context.graph->initializers : context.graph->sparse_initializers;
    for (size_t first = 0; first < messages.size(); first += Scope::kBatchSize) {
      absl::InlinedVector<Slot*, Scope::kBatchSize> batch;
      for (const Bytes message : messages.subspan(first, Scope::kBatchSize)) {
        LOWBIT_ASSIGN_OR_RETURN(NamedTensor named,
                                dense ? tensors_.Read(message) : tensors_.ReadSparse(message));
        context.scope.Expect(named.name);
        batch.push_back(context.target.NewSlot(named.name, std::move(named.tensor)));
      }
      for (Slot* slot : batch) LOWBIT_RETURN_IF_ERROR(context.scope.Define(slot->name, slot));
    }
  }
  return absl::OkStatus();
}

absl::Status ModelReader::ReadInput(Context& context, Bytes message) {
  ValueInfoProto info = ParseValueInfo(message);
  const std::string name(info.name);
  const std::string label = absl::StrCat("input '", name, "'");
  Slot* slot = context.scope.Defines(name) ? context.scope.Find(name).value_or(nullptr) : nullptr;
  if (slot != nullptr && slot->constant == nullptr) return Invalid(label, " is listed twice");
  if (slot != nullptr &&
      (context.depth > 0 || !absl::c_linear_search(options_->keep_inputs, name))) {
    return absl::OkStatus();
  }
  if (context.depth == 0) LOWBIT_RETURN_IF_ERROR(PinShape(*options_, name, info.type));
  Graph& graph = context.target.graph();
  const absl::StatusOr<NodeId> node =
      graph.Add(Parameter{info.type, slot != nullptr ? *slot->constant : Tensor()}, {});
  if (!node.ok()) return Within(label, node.status());
  graph.SetName(graph.output(*node), name);
  graph.SetMetadata(*node, std::move(info.metadata));
  if (slot == nullptr) {
    return context.scope.Define(info.name, context.target.NewSlot(info.name, graph.output(*node)));
  }
  slot->constant = nullptr;
  slot->value = graph.output(*node);
  return absl::OkStatus();
}

absl::Status ModelReader::ReadOutput(Context& context, Bytes message) {
  ValueInfoProto info = ParseValueInfo(message);
  Slot* slot = context.scope.Find(info.name).value_or(nullptr);
  if (slot == nullptr) return Invalid("nothing defines the output '", info.name, "'");
  LOWBIT_ASSIGN_OR_RETURN(const ValueId value, context.target.ValueOf(*slot));
  Graph& graph = context.target.graph();
  const absl::StatusOr<NodeId> node = graph.Add(Result{info.type}, {value});
  if (!node.ok()) return Within(absl::StrCat("output '", info.name, "'"), node.status());
  graph.SetName(*node, std::string(info.name));
  graph.SetMetadata(*node, std::move(info.metadata));
  return absl::OkStatus();
}

absl::Status ModelReader::ReadNodes(Context& context, absl::Span<const Bytes> nodes) {
  return context.scope.ForEachNode(nodes, [&](NodeProto& node, Slots inputs) {
    const absl::StatusOr<Slots> outputs = ReadNode(context, node, std::move(inputs));
    absl::Status status = outputs.status();
    for (size_t i = 0; status.ok() && i < node.outputs.size(); ++i) {
      if (node.outputs[i].empty()) continue;
      status = i < outputs->size() ? context.scope.Define(node.outputs[i], (*outputs)[i])
                                   : Invalid("it has too many outputs");
    }
    return status.ok() ? status : Within(node.Label(), status);
  });
}

absl::StatusOr<Slots> ModelReader::ReadNode(Context& context, NodeProto& proto, Slots inputs) {
  GraphUnderway& target = context.target;
  LOWBIT_RETURN_IF_ERROR(BindArguments(proto, context.arguments));
  if (const FunctionProto* function = functions_.Find(proto)) {
    return Inline(context, *function, proto, inputs);
  }
  if (proto.domain.empty() && proto.outputs.size() == 1) {
    if (proto.type == "Constant") {
      LOWBIT_ASSIGN_OR_RETURN(Tensor value, ConstantValue(proto, tensors_));
      return Slots{target.NewSlot(proto.outputs[0], std::move(value))};
    }
    // Exporters share equal initializers this way.
    const bool is_copy = proto.type == "Identity" && inputs.size() == 1 && inputs[0] != nullptr;
    if (is_copy && inputs[0]->constant != nullptr) return inputs;
  }
  LOWBIT_ASSIGN_OR_RETURN(const Values results, ReadOp(context, proto, inputs));
  Graph& graph = target.graph();
  Slots outputs;
  for (size_t i = 0; i < std::min(results.size(), proto.outputs.size()); ++i) {
    if (results[i] == kNoValue) {
      outputs.push_back(nullptr);
      continue;
    }
    const absl::string_view name = proto.outputs[i];
    graph.SetName(results[i], std::string(name));
    const TensorType& type = graph.type(results[i]);
    if (!type.shape.ranked() || type.element == ElementType::kUnknown) {
      graph.Refine(results[i], Declared(context, name, inputs)).IgnoreError();
    }
    outputs.push_back(target.NewSlot(name, results[i]));
  }
  return outputs;
}

absl::StatusOr<Values> ModelReader::ReadOp(Context& context, const NodeProto& proto, Slots inputs) {
  if (proto.type.empty()) return Invalid("it has no type");
  const auto opset = context.opsets.find(proto.domain);
  if (opset == context.opsets.end() && proto.domain.empty()) {
    return Invalid("the standard operator set is not imported");
  }
  // QONNX files often leave their domain out of the imports.
  ResolvedNode node = {proto, opset == context.opsets.end() ? 1 : opset->second, std::move(inputs)};
  LOWBIT_RETURN_IF_ERROR(ReadBodies(context, node));
  // Ops of other domains are written back as standard ones, so they too depend on that set.
  absl::StatusOr<std::optional<Values>> results = std::nullopt;
  const auto standard = proto.domain.empty() ? opset : context.opsets.find("");
  const bool knows_opset = standard == context.opsets.end() || standard->second <= kNewestOpset;
  if (knows_opset) results = NodeReader(node, context.target, tensors_).Read();
  // Models branch on shapes, so a branch that is never taken may not fit them.
  if (!results.ok() && !context.in_branch) return results.status();
  std::vector<TensorType> declared;
  if (std::optional<Values> values = std::move(results).value_or(std::nullopt)) {
    const bool of_qonnx = absl::StartsWith(proto.domain, "qonnx.custom_op.");
    from_qonnx_ |= of_qonnx || proto.type == "Quant" || proto.type == "BipolarQuant" ||
                   proto.type == "MultiThreshold";
    if (!of_qonnx || !options_->keep_qonnx) return *std::move(values);
    for (const ValueId value : *values) declared.push_back(context.target.graph().type(value));
  }
  for (size_t i = declared.size(); i < proto.outputs.size(); ++i)
    declared.push_back(Declared(context, proto.outputs[i], node.inputs));
  return NodeReader(node, context.target, tensors_)
      .ReadOpaque(std::move(declared), options_->formats, knows_opset);
}

absl::Status ModelReader::ReadBodies(const Context& context, ResolvedNode& node) {
  absl::flat_hash_map<const Slot*, int64_t> ports;
  for (const AttributeProto& attribute : node.proto.attributes) {
    if (attribute.kind != AttributeKind::kGraph) continue;
    if (context.depth >= kMaxNesting)
      return Invalid("bodies nest more than ", kMaxNesting, " deep");
    const GraphProto proto = ParseGraph(attribute.bytes);
    GraphUnderway target;
    Scope scope(&context.scope);
    Context inner = {target, scope, context.opsets, context.depth + 1, &proto, context.arguments};
    inner.in_branch = context.in_branch || node.proto.type == "If";
    LOWBIT_RETURN_IF_ERROR(Within(attribute.name, ReadGraph(inner)));

    // A Loop may leave out its first two operands, whose places the captures must not take.
    if (node.proto.type == "Loop" && node.inputs.size() < 2) node.inputs.resize(2);
    Body body = {.graph = std::make_shared<Graph>(std::move(target.graph()))};
    for (Slot* slot : target.captured()) {
      const auto [port, is_new] = ports.emplace(slot, node.inputs.size());
      if (is_new) node.inputs.push_back(slot);
      body.captures.push_back(port->second);
    }
    node.bodies.push_back({std::string(attribute.name), std::move(body)});
  }
  return absl::OkStatus();
}

absl::StatusOr<Slots> ModelReader::Inline(const Context& context, const FunctionProto& function,
                                          const NodeProto& call, const Slots& inputs) {
  if (context.depth >= kMaxNesting) return Invalid("calls nest more than ", kMaxNesting, " deep");
  if (inputs.size() > function.inputs.size()) return Invalid("it has too many inputs");
  Scope scope(nullptr);
  for (size_t i = 0; i < function.inputs.size(); ++i) {
    LOWBIT_RETURN_IF_ERROR(
        scope.Define(function.inputs[i], i < inputs.size() ? inputs[i] : nullptr));
  }
  std::vector<AttributeProto> arguments(call.attributes.begin(), call.attributes.end());
  arguments.insert(arguments.end(), function.defaults.begin(), function.defaults.end());
  Opsets opsets = function.opsets;
  opsets.insert(context.opsets.begin(), context.opsets.end());
  Context inner = {context.target, scope, opsets, context.depth + 1, nullptr, arguments};
  inner.in_branch = context.in_branch;
  Graph& graph = context.target.graph();
  const int first_node = graph.node_capacity();
  LOWBIT_RETURN_IF_ERROR(ReadNodes(inner, function.nodes));

  // The name of the call tells the copies of a function's nodes apart.
  for (int i = first_node; i < graph.node_capacity() && !call.name.empty(); ++i) {
    const std::string& name = graph.name(NodeId{i});
    if (!name.empty()) graph.SetName(NodeId{i}, absl::StrCat(call.name, "/", name));
  }
  Slots outputs;
  for (size_t i = 0; i < std::min(function.outputs.size(), call.outputs.size()); ++i) {
    Slot* slot = scope.Find(function.outputs[i]).value_or(nullptr);
    if (slot == nullptr) return Invalid("nothing defines the output '", function.outputs[i], "'");
    const bool is_new = slot->home == &context.target && slot->constant == nullptr &&
                        Index(graph.producer(slot->value)) >= first_node;
    if (is_new) graph.SetName(slot->value, std::string(call.outputs[i]));
    outputs.push_back(slot);
  }
  return outputs;
}

TensorType ModelReader::Declared(Context& context, absl::string_view name, const Slots& inputs) {
  if (context.graph == nullptr || trust_ == Trust::kNothing) return {};
  if (context.declarations.empty()) {
    for (const auto* list : {&context.graph->outputs, &context.graph->value_infos}) {
      for (const Bytes info : *list) {
        context.declarations.emplace(FindField(info, ValueInfoField::kName), info);
      }
    }
  }
  const auto found = context.declarations.find(name);
  if (found == context.declarations.end()) return {};
  used_declarations_ = true;
  const TensorType type = ParseValueInfo(found->second).type;
  return trust_ == Trust::kShapes ? Loosened(type, inputs) : TensorType{.element = type.element};
}

void ModelReader::JudgeDeclarations(const Context& context) {
  for (const Bytes message : context.graph->value_infos) {
    const ValueInfoProto info = ParseValueInfo(message);
    const Slot* slot = context.scope.Find(info.name).value_or(nullptr);
    if (slot == nullptr || slot->constant != nullptr) continue;
    earned_ = std::min(earned_, TrustAfter(slot->home->graph().type(slot->value), info.type));
  }
}

absl::StatusOr<Model> ReadModel(const SharedBytes& file, const std::string& path,
                                const LoadOptions& options) {
  ModelProto proto = ParseModel(file.bytes);
  if (!proto.graph) return Invalid("not an ONNX model: it holds no graph");
  if (proto.opsets.empty()) return Invalid("the model is truncated: it imports no operator set");
  const GraphProto main = ParseGraph(*proto.graph);
  if (main.outputs.empty()) return Invalid("the graph has no outputs");
  for (Trust trust = Trust::kShapes;;) {
    ModelReader reader(proto, TensorReader(file, path, options.read_file), options, trust);
    absl::StatusOr<Graph> graph = reader.Read(main);
    if (reader.used_declarations() && (!graph.ok() || reader.earned_trust() < trust)) {
      trust = trust == Trust::kShapes ? Trust::kElements : Trust::kNothing;
      continue;
    }
    if (!graph.ok()) return graph.status();
    proto.metadata.insert(proto.metadata.end(), main.metadata.begin(), main.metadata.end());
    if (reader.from_qonnx()) proto.metadata.emplace_back(kFromQonnxKey, "1");
    return Model{*std::move(graph), std::string(main.name), std::move(proto.metadata)};
  }
}

}  // namespace
}  // namespace onnx

absl::StatusOr<Model> DecodeOnnx(const SharedBytes& file, const std::string& path,
                                 const LoadOptions& options) {
  absl::StatusOr<Model> model;
  try {
    model = onnx::ReadModel(file, path, options);
  } catch (const protozero::end_of_buffer_exception&) {
    model = Invalid("truncated, or not an ONNX model: a field runs past the end of its message");
  } catch (const protozero::exception&) {
    model = Invalid("not an ONNX model: it is not a valid protocol buffer");
  }
  if (model.ok() || path.empty()) return model;
  return Within(path, model.status());
}

}  // namespace lowbit
