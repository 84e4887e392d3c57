#include "lowbit/ir/formats/onnx/messages.h"

#include "absl/strings/escaping.h"
#include "lowbit/ir/formats/metadata.h"

namespace lowbit::onnx {
namespace {

absl::string_view CanonicalDomain(absl::string_view domain) {
  return domain == "ai.onnx" ? "" : domain;
}

bool ReadText(FieldReader& in, uint32_t field, absl::string_view key, Metadata& metadata) {
  Bytes text;
  if (!in.Read(field, text)) return false;
  if (!text.empty()) metadata.emplace_back(key, text);
  return true;
}

void ReadMetadata(FieldReader& in, uint32_t field, Metadata& metadata,
                  absl::string_view prefix = "") {
  if (Bytes entry; in.Read(field, entry)) {
    const auto [key, value] = ParsePair(entry);
    metadata.emplace_back(prefix.empty() ? StoredKey(key) : absl::StrCat(prefix, key), value);
  }
}

void ReadOpset(FieldReader& in, uint32_t field, Opsets& opsets) {
  Bytes entry;
  if (!in.Read(field, entry)) return;
  int64_t version = 0;
  for (FieldReader pair(entry); pair.Next();) pair.Read(PairField::kValue, version);
  opsets[CanonicalDomain(FindField(entry, PairField::kKey))] = version;
}

AttributeProto ParseAttribute(Bytes message) {
  using F = AttributeField;
  AttributeProto attribute = {.whole = message};
  int64_t kind = 0;
  for (FieldReader in(message); in.Next();) {
    in.Read(F::kName, attribute.name);
    in.Read(F::kKind, kind);
    in.Read(F::kInt, attribute.integer);
    in.Read(F::kFloat, attribute.real);
    in.Read(F::kReference, attribute.reference);
    for (const uint32_t field : {F::kString, F::kTensor, F::kGraph, F::kSparseTensor}) {
      in.Read(field, attribute.bytes);
    }
  }
  if (kind > 0 && kind <= static_cast<int>(AttributeKind::kSparseTensor)) {
    attribute.kind = static_cast<AttributeKind>(kind);
  }
  return attribute;
}

FunctionProto ParseFunction(Bytes message) {
  using F = FunctionField;
  FunctionProto function;
  for (FieldReader in(message); in.Next();) {
    in.Read(F::kName, function.name);
    in.Read(F::kDomain, function.domain);
    in.Read(F::kOverload, function.overload);
    in.Append(F::kInput, function.inputs);
    in.Append(F::kOutput, function.outputs);
    in.Append(F::kNode, function.nodes);
    ReadOpset(in, F::kOpset, function.opsets);
    if (Bytes value; in.Read(F::kDefault, value))
      function.defaults.push_back(ParseAttribute(value));
  }
  function.domain = CanonicalDomain(function.domain);
  return function;
}

// Exporters write -1 or "?" for an extent that they do not know.
Dim ParseDim(Bytes message) {
  int64_t value = -1;
  Bytes name;
  for (FieldReader in(message); in.Next();) {
    in.Read(TypeField::kDimValue, value);
    in.Read(TypeField::kDimName, name);
  }
  if (value >= 0) return value;
  return name.empty() || name == "?" ? Dim() : Dim::Named(name);
}

TensorType ParseTensorType(Bytes message) {
  TensorType type;
  for (FieldReader in(message); in.Next();) {
    if (int64_t code = 0; in.Read(TypeField::kElement, code)) type.element = ElementOf(code);
    Bytes shape;
    if (!in.Read(TypeField::kShape, shape)) continue;
    type.shape = Shape();
    // One axis above the limit is enough for the shape to be refused.
    for (FieldReader dims(shape); type.rank() <= kMaxRank && dims.Next();) {
      if (Bytes dim; dims.Read(TypeField::kDim, dim)) type.shape.push_back(ParseDim(dim));
    }
  }
  return type;
}

}  // namespace

Ints AttributeProto::Integers() const {
  Ints list;
  for (FieldReader in(whole); in.Next();) in.AppendIntegers(AttributeField::kInts, list);
  return list;
}

std::vector<double> AttributeProto::Reals() const {
  std::vector<double> list;
  for (FieldReader in(whole); in.Next();) {
    in.ForEach<float>(AttributeField::kFloats, [&](float value) { list.push_back(value); });
  }
  return list;
}

std::vector<std::string> AttributeProto::Strings() const {
  std::vector<std::string> list;
  for (FieldReader in(whole); in.Next();) {
    if (Bytes text; in.Read(AttributeField::kStrings, text)) list.emplace_back(text);
  }
  return list;
}

std::string NodeProto::Label() const {
  return absl::StrCat("node '", name.empty() && !outputs.empty() ? outputs[0] : name, "' (", type,
                      ")");
}

ModelProto ParseModel(Bytes message) {
  using F = ModelField;
  ModelProto model;
  for (FieldReader in(message); in.Next();) {
    Bytes bytes;
    int64_t number = 0;
    if (in.Read(F::kGraph, bytes)) model.graph = bytes;
    if (in.Read(F::kFunction, bytes)) model.functions.push_back(ParseFunction(bytes));
    if (in.Read(F::kIrVersion, number)) {
      model.metadata.emplace_back(kIrVersionKey, absl::StrCat(number));
    }
    if (in.Read(F::kVersion, number) && number != 0) {
      model.metadata.emplace_back(kModelVersionKey, absl::StrCat(number));
    }
    for (const ModelText& text : kModelTexts) ReadText(in, text.field, text.key, model.metadata);
    ReadOpset(in, F::kOpset, model.opsets);
    ReadMetadata(in, F::kMetadata, model.metadata);
  }
  if (const auto standard = model.opsets.find(""); standard != model.opsets.end()) {
    model.metadata.emplace_back(kOpsetKey, absl::StrCat(standard->second));
  }
  return model;
}

GraphProto ParseGraph(Bytes message) {
  using F = GraphField;
  GraphProto graph;
  for (FieldReader in(message); in.Next();) {
    if (in.Append(F::kNode, graph.nodes) || in.Append(F::kInitializer, graph.initializers) ||
        in.Append(F::kValueInfo, graph.value_infos)) {
      continue;
    }
    in.Read(F::kName, graph.name);
    in.Append(F::kSparseInitializer, graph.sparse_initializers);
    in.Append(F::kInput, graph.inputs);
    in.Append(F::kOutput, graph.outputs);
    in.Append(F::kAnnotation, graph.annotations);
    ReadText(in, F::kDoc, kGraphDocKey, graph.metadata);
    ReadMetadata(in, F::kMetadata, graph.metadata, kGraphMetadataPrefix);
  }
  return graph;
}

absl::flat_hash_map<absl::string_view, absl::string_view> ParseDatatypes(const GraphProto& graph) {
  absl::flat_hash_map<absl::string_view, absl::string_view> datatypes;
  for (const Bytes annotation : graph.annotations) {
    for (FieldReader in(annotation); in.Next();) {
      Bytes entry;
      if (!in.Read(AnnotationField::kEntry, entry)) continue;
      const auto [key, value] = ParsePair(entry);
      if (key == "finn_datatype")
        datatypes[FindField(annotation, AnnotationField::kTensor)] = value;
    }
  }
  return datatypes;
}

NodeProto ParseNode(Bytes message) {
  using F = NodeField;
  NodeProto node;
  for (FieldReader in(message); in.Next();) {
    if (in.Append(F::kInput, node.inputs) || in.Append(F::kOutput, node.outputs) ||
        in.Read(F::kName, node.name) || in.Read(F::kType, node.type)) {
      continue;
    }
    if (Bytes value; in.Read(F::kAttribute, value))
      node.attributes.push_back(ParseAttribute(value));
    in.Read(F::kDomain, node.domain);
    in.Read(F::kOverload, node.overload);
    ReadText(in, F::kDoc, kDocKey, node.metadata);
    ReadMetadata(in, F::kMetadata, node.metadata);
  }
  node.domain = CanonicalDomain(node.domain);
  return node;
}

ValueInfoProto ParseValueInfo(Bytes message) {
  using F = ValueInfoField;
  ValueInfoProto info;
  Bytes type;
  for (FieldReader in(message); in.Next();) {
    in.Read(F::kName, info.name);
    in.Read(F::kType, type);
    ReadText(in, F::kDoc, kDocKey, info.metadata);
    ReadMetadata(in, F::kMetadata, info.metadata);
  }
  info.type = ParseTensorType(FindField(type, TypeField::kTensor));
  if (info.type.element == ElementType::kUnknown && !type.empty()) {
    info.metadata.emplace_back(kTypeKey, absl::BytesToHexString(type));
  }
  return info;
}

std::pair<absl::string_view, absl::string_view> ParsePair(Bytes message) {
  return {FindField(message, PairField::kKey), FindField(message, PairField::kValue)};
}

Bytes FindField(Bytes message, uint32_t field) {
  Bytes value;
  for (FieldReader in(message); in.Next();) in.Read(field, value);
  return value;
}

}  // namespace lowbit::onnx
