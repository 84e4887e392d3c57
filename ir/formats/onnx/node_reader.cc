#include "lowbit/ir/formats/onnx/node_reader.h"

#include "absl/algorithm/container.h"
#include "absl/container/flat_hash_set.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "lowbit/ir/formats/onnx/schema.h"
#include "lowbit/ir/ops/boundary.h"
#include "lowbit/ir/ops/composite.h"
#include "lowbit/ir/ops/opaque.h"
#include "lowbit/ir/ops/reshaping.h"

namespace lowbit::onnx {
namespace {

const ReadFunctions* ReadersOf(absl::string_view domain, int64_t opset) {
  static const ReadFunctions standard = [] {
    ReadFunctions all = StandardReaders();
    all.merge(QuantizedReaders());
    // Early exporters left the domain of these out.
    all.merge(QonnxReaders());
    all.merge(ThresholdReaders());
    return all;
  }();
  static const ReadFunctions microsoft = MicrosoftReaders();
  static const ReadFunctions quark = QuarkReaders();
  static const ReadFunctions channels_last = ChannelsLastReaders();
  static const ReadFunctions qonnx = [] {
    ReadFunctions all = QonnxReaders();
    all.merge(ThresholdReaders());
    all.merge(StreamlinedReaders());
    return all;
  }();
  if (domain.empty()) return &standard;
  if (domain == kMicrosoftDomain) return opset <= 1 ? &microsoft : nullptr;
  if (domain == "com.amd.quark") return opset <= 1 ? &quark : nullptr;
  if (domain == "qonnx.custom_op.channels_last") return &channels_last;
  const bool is_qonnx = domain == "qonnx.custom_op.general" || domain == "finn.custom_op.general" ||
                        domain == "onnx.brevitas";
  return is_qonnx ? &qonnx : nullptr;
}

ElementType ElementOfSlot(Slot& slot) {
  return slot.constant != nullptr ? slot.constant->element()
                                  : slot.home->graph().element(slot.value);
}

bool IsOnlyCarried(Slot* slot) {
  return slot != nullptr && ElementOfSlot(*slot) >= ElementType::kComplex64;
}

using Types = absl::flat_hash_set<absl::string_view>;

Types TypesIn(absl::string_view words) { return absl::StrSplit(words, ' '); }

// What is known of the first result of ops that stay opaque, so that inference goes on.
TensorType FirstResultType(const NodeProto& node, const TensorType& x) {
  static const Types same_type = TypesIn(
      "Acos Acosh Asin Asinh Atan Atanh BatchNormalization BiasGelu BitwiseNot Celu Cosh "
      "Dropout FastGelu Gelu GroupNormalization Hardmax LRN LayerNormalization LpNormalization "
      "MeanVarianceNormalization QuickGelu ReverseSequence RotaryEmbedding Scatter ScatterElements "
      "ScatterND Selu Shrink Sinh SkipLayerNormalization Softsign Tan ThresholdedRelu");
  static const Types same_rank = TypesIn(
      "DeformConv GlobalLpPool GridSample LpPool MatMulNBits MaxPool MaxUnpool Pad Resize RoiAlign "
      "TopK");
  if (!node.domain.empty() && node.domain != kMicrosoftDomain) return {};
  if (same_type.contains(node.type)) return x;
  if (same_rank.contains(node.type)) {
    return {x.element, x.shape.ranked() ? Shape::OfRank(x.rank()) : x.shape};
  }
  if (node.type == "Einsum" || absl::StartsWith(node.type, "Reduce")) return {.element = x.element};
  return {};
}

}  // namespace

Slot* GraphUnderway::NewSlot(absl::string_view name, ValueId value) {
  return &slots_.emplace_back(Slot{.name = name, .home = this, .value = value});
}

Slot* GraphUnderway::NewSlot(absl::string_view name, Tensor constant) {
  Slot* slot = NewSlot(name, kNoValue);
  slot->constant_op = Constant{std::move(constant)};
  slot->constant = &slot->constant_op.As<Constant>()->value;
  return slot;
}

absl::StatusOr<ValueId> GraphUnderway::AddLeaf(Op op, absl::string_view name) {
  LOWBIT_ASSIGN_OR_RETURN(const NodeId node, graph_.Add(std::move(op), {}));
  graph_.SetName(graph_.output(node), std::string(name));
  return graph_.output(node);
}

absl::StatusOr<ValueId> GraphUnderway::ValueOf(Slot& slot) {
  ValueId& value =
      slot.home == this ? slot.value : outer_values_.try_emplace(&slot, kNoValue).first->second;
  if (value != kNoValue) return value;
  if (slot.constant != nullptr) {
    LOWBIT_ASSIGN_OR_RETURN(value, AddLeaf(slot.constant_op, slot.name));
  } else {
    captured_.push_back(&slot);
    const TensorType& type = slot.home->graph_.type(slot.value);
    LOWBIT_ASSIGN_OR_RETURN(value, AddLeaf(Parameter{.type = type}, slot.name));
  }
  return value;
}

absl::StatusOr<ValueId> GraphUnderway::ReshapedConstant(Slot& slot, IntSpan extents) {
  if (slot.constant->extents() == extents) return ValueOf(slot);
  const bool is_home = slot.home == this;
  if (is_home && slot.reshaped != kNoValue &&
      graph_.constant(slot.reshaped)->extents() == extents) {
    return slot.reshaped;
  }
  LOWBIT_ASSIGN_OR_RETURN(const ValueId value,
                          AddLeaf(Constant{slot.constant->Reshaped(extents)}, slot.name));
  if (is_home) slot.reshaped = value;
  return value;
}

const AttributeProto* AttributeReader::Take(absl::string_view name) {
  for (size_t i = 0; i < read_.size(); ++i) {
    if (node_->attributes[i].name != name) continue;
    read_[i] = true;
    return &node_->attributes[i];
  }
  return nullptr;
}

const AttributeProto* AttributeReader::Take(absl::string_view name, AttributeKind kind) {
  const AttributeProto* attribute = Take(name);
  if (attribute == nullptr || attribute->kind == kind) return attribute;
  status_.Update(Invalid("attribute '", name, "' has the wrong type"));
  return nullptr;
}

void AttributeReader::Int(absl::string_view name, int64_t& value, std::optional<int64_t> fallback,
                          int /*since*/) {
  const AttributeProto* attribute = Take(name, AttributeKind::kInt);
  if (attribute == nullptr && !fallback)
    status_.Update(Invalid("attribute '", name, "' is missing"));
  value = attribute != nullptr ? attribute->integer : fallback.value_or(0);
}

void AttributeReader::Real(absl::string_view name, double& value, float fallback) {
  const AttributeProto* attribute = Take(name, AttributeKind::kFloat);
  value = attribute != nullptr ? attribute->real : fallback;
}

void AttributeReader::Text(absl::string_view name, absl::string_view& value,
                           absl::string_view fallback, int /*since*/) {
  const AttributeProto* attribute = Take(name, AttributeKind::kString);
  value = attribute != nullptr && !attribute->bytes.empty() ? attribute->bytes : fallback;
}

void AttributeReader::List(absl::string_view name, Ints& value, int /*since*/) {
  const AttributeProto* attribute = Take(name, AttributeKind::kInts);
  value = attribute != nullptr ? attribute->Integers() : Ints();
}

int64_t AttributeReader::IntOr(absl::string_view name, int64_t fallback) {
  Int(name, fallback, fallback, 1);
  return fallback;
}

absl::string_view AttributeReader::TextOr(absl::string_view name, absl::string_view fallback) {
  Text(name, fallback, fallback, 1);
  return fallback;
}

bool AttributeReader::understood() const {
  return !declined_ && !absl::c_linear_search(read_, false);
}

NodeReader::NodeReader(const ResolvedNode& node, GraphUnderway& target, TensorReader& tensors)
    : node_(&node),
      target_(&target),
      tensors_(&tensors),
      attributes_(node.proto),
      inputs_(node.inputs) {}

absl::StatusOr<std::optional<Values>> NodeReader::Read() {
  const ReadFunctions* readers = ReadersOf(proto().domain, opset());
  if (readers == nullptr) return std::nullopt;
  const auto reader = readers->find(proto().type);
  const Mapping* mapping = proto().domain.empty() ? FindMapping(proto().type) : nullptr;
  if (reader == readers->end() && (mapping == nullptr || opset() < mapping->since)) {
    return std::nullopt;
  }
  if (absl::c_any_of(inputs_, IsOnlyCarried)) return std::nullopt;
  if (proto().domain.empty()) MoveAttributesToOperands();

  Values results;
  if (reader != readers->end()) {
    results = reader->second(*this);
  } else {
    results = Emit(mapping->read(mapping->prototype, attributes_), inputs());
  }
  LOWBIT_RETURN_IF_ERROR(attributes_.status());
  if (!attributes_.understood() || absl::IsUnimplemented(status())) return std::nullopt;
  LOWBIT_RETURN_IF_ERROR(status());
  for (size_t i = results.size(); i < proto().outputs.size(); ++i) {
    if (!proto().outputs[i].empty()) return std::nullopt;
  }
  return results;
}

void NodeReader::MoveAttributesToOperands() {
  for (const MovedAttribute& moved : MovedAttributesOf(proto().type)) {
    const AttributeProto* attribute =
        opset() < moved.since ? attributes_.Take(moved.name) : nullptr;
    if (attribute == nullptr) continue;
    const absl::StatusOr<OpaqueAttribute> value = Carry(*attribute);
    Tensor operand = value.ok() ? moved.AsOperand(*value, input_type(0).element) : Tensor();
    if (!operand) return attributes_.Decline();
    if (moved.port >= input_count()) inputs_.resize(moved.port + 1);
    inputs_[moved.port] = target_->NewSlot("", std::move(operand));
  }
}

absl::StatusOr<OpaqueAttribute> NodeReader::Carry(const AttributeProto& attribute) {
  std::string name(attribute.name);
  switch (attribute.kind) {
    case AttributeKind::kInt:
      return OpaqueAttribute{name, attribute.integer};
    case AttributeKind::kFloat:
      return OpaqueAttribute{name, double{attribute.real}};
    case AttributeKind::kString:
      return OpaqueAttribute{name, std::string(attribute.bytes)};
    case AttributeKind::kInts:
      return OpaqueAttribute{name, attribute.Integers()};
    case AttributeKind::kFloats:
      return OpaqueAttribute{name, attribute.Reals()};
    case AttributeKind::kStrings:
      return OpaqueAttribute{name, attribute.Strings()};
    case AttributeKind::kGraph:
      return OpaqueAttribute{name, body(name)};
    case AttributeKind::kTensor: {
      LOWBIT_ASSIGN_OR_RETURN(NamedTensor named, tensors_->Read(attribute.bytes));
      return OpaqueAttribute{name, std::move(named.tensor)};
    }
    case AttributeKind::kGraphs:
      return Unsupported("attribute '", name, "' is a list of graphs, which lowbit cannot carry");
    default:
      return OpaqueAttribute{std::string(kRawAttribute), absl::BytesToHexString(attribute.whole)};
  }
}

absl::StatusOr<Values> NodeReader::ReadOpaque(std::vector<TensorType> declared,
                                              const FormatRegistry* formats, bool knows_opset) {
  Opaque op = {.domain = std::string(proto().domain),
               .type = std::string(proto().type),
               .version = opset(),
               .results = std::move(declared)};
  for (const AttributeProto& attribute : proto().attributes) {
    LOWBIT_ASSIGN_OR_RETURN(op.attributes.emplace_back(), Carry(attribute));
  }
  if (!op.results.empty() && opset() <= kNewestOpset) {
    const TensorType inferred = FirstResultType(proto(), input_type(0));
    op.results[0] =
        inferred.shape.is_static() ? inferred : Merge(inferred, op.results[0]).value_or(inferred);
  }
  LOWBIT_ASSIGN_OR_RETURN(Op mapped, ReadMapped(formats, std::move(op)));
  const auto* carried = mapped.As<Opaque>();
  Values results = carried != nullptr && knows_opset ? EmitComposite(*carried) : Values();
  if (results.empty()) results = Emit(std::move(mapped), inputs());
  LOWBIT_RETURN_IF_ERROR(status());
  return results;
}

Values NodeReader::EmitComposite(const Opaque& node) {
  if (!Composite::Knows(node.domain, node.type) || !node_->bodies.empty()) return {};
  Composite op = {node.domain, node.type, node.version, node.attributes, {}};
  for (size_t i = 0; i < proto().outputs.size(); ++i) {
    if (!proto().outputs[i].empty()) op.outputs.push_back(static_cast<int64_t>(i));
  }
  Graph& graph = target_->graph();
  Values in = inputs();
  // Tied weights reach one of their users through a Reshape.
  for (ValueId& value : in) {
    const Tensor* bytes =
        graph.Match<Reshape>(value) ? graph.constant(graph.input(value, 0)) : nullptr;
    if (bytes == nullptr || bytes->element() != ElementType::kU8) continue;
    const std::optional<Ints> extents = shape(value).extents();
    if (!extents) continue;
    const std::string name = graph.name(graph.input(value, 0));
    value = Constant(bytes->Reshaped(*extents));
    if (value != kNoValue) graph.SetName(value, name);
  }
  if (!op.Infer(operands(in)).ok()) return {};
  const Values results = Emit(op, in);
  Values all(proto().outputs.size(), kNoValue);
  for (size_t i = 0; i < results.size(); ++i) all[op.outputs[i]] = results[i];
  return all;
}

Body NodeReader::body(absl::string_view name) {
  attributes_.Take(name);
  for (const OpaqueAttribute& attribute : node_->bodies) {
    if (attribute.name == name) return std::get<Body>(attribute.value);
  }
  Fail(Invalid("attribute '", name, "' is missing"));
  return {};
}

ValueId NodeReader::OrFail(const absl::StatusOr<ValueId>& value) {
  if (value.ok()) return *value;
  Fail(value.status());
  return kNoValue;
}

ValueId NodeReader::input(int port) {
  return has(port) ? OrFail(target_->ValueOf(*inputs_[port])) : kNoValue;
}

Values NodeReader::inputs() {
  Values values;
  for (int port = 0; port < input_count(); ++port) values.push_back(input(port));
  return values;
}

TensorType NodeReader::input_type(int port) const {
  if (!has(port)) return {};
  const Slot& slot = *inputs_[port];
  return slot.constant != nullptr ? slot.constant->type() : slot.home->graph().type(slot.value);
}

std::optional<Ints> NodeReader::input_integers(int port) const {
  const Tensor* tensor = input_constant(port);
  if (tensor == nullptr || tensor->rank() > 1 || !IsInteger(tensor->element())) return std::nullopt;
  return tensor->ToIntegers();
}

ValueId NodeReader::Reshaped(int port, Ints extents) {
  if (!has(port)) return kNoValue;
  if (const Tensor* tensor = input_constant(port)) {
    absl::c_replace(extents, int64_t{-1}, tensor->size());
    return OrFail(target_->ReshapedConstant(*inputs_[port], extents));
  }
  const ValueId value = input(port);
  if (input_type(port).rank() == std::ssize(extents)) return value;
  return Add(Reshape{.shape = std::move(extents)}, {value});
}

ValueId NodeReader::ScalarIfSingle(int port) {
  const Tensor* tensor = input_constant(port);
  const bool single =
      tensor != nullptr ? tensor->size() == 1 : input_type(port).shape.elements() == 1;
  return single ? Reshaped(port, {}) : input(port);
}

ValueId NodeReader::AlongAxis(int port, int data, int64_t axis) {
  if (!has(port)) return kNoValue;
  const Tensor* tensor = input_constant(port);
  if (tensor != nullptr && tensor->size() == 1) return Reshaped(port, {});
  const Shape own = input_type(port).shape;
  if (own.elements() == 1) return Reshaped(port, {});
  const Shape target = input_type(data).shape;
  if (own.rank() != 1 || !target.ranked()) {
    attributes_.Decline();
    return kNoValue;
  }
  const absl::StatusOr<int> position = NormalizeAxis(axis, target.rank());
  if (!position.ok()) return OrFail(position.status());
  Ints extents(target.rank(), 1);
  extents[*position] = -1;
  return Reshaped(port, std::move(extents));
}

Values NodeReader::Emit(Op op, ValueSpan inputs) {
  Graph& graph = target_->graph();
  const NodeId node{graph.node_capacity()};
  Values results = AddMulti(std::move(op), inputs);
  if (!status().ok()) return {};
  graph.SetName(node, std::string(proto().name));
  if (!proto().metadata.empty()) graph.SetMetadata(node, proto().metadata);
  return results;
}

ValueId NodeReader::EmitOne(Op op, ValueSpan inputs) {
  const Values results = Emit(std::move(op), inputs);
  return results.empty() ? kNoValue : results[0];
}

Values NodeReader::Decline() {
  attributes_.Decline();
  return {};
}

absl::StatusOr<Values> NodeReader::AddNode(Op op, ValueSpan inputs) {
  LOWBIT_ASSIGN_OR_RETURN(const NodeId node, target_->graph().Add(std::move(op), inputs));
  return target_->graph().outputs(node);
}

}  // namespace lowbit::onnx
