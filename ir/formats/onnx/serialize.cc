// Turns a program into the pieces of its files. Large tensors stay tensors, so they are streamed.
#include <cstring>
#include <filesystem>
#include <map>
#include <protozero/pbf_writer.hpp>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "lowbit/ir/formats/metadata.h"
#include "lowbit/ir/formats/onnx/onnx.h"
#include "lowbit/ir/formats/onnx/program.h"
#include "lowbit/ir/formats/onnx/schema.h"

namespace lowbit::onnx {
namespace {

using protozero::pbf_writer;

constexpr int64_t kMaxMessageBytes = INT32_MAX;
// Smaller tensors are copied into the model's text, also when there is external data.
constexpr int64_t kMinStreamedBytes = 1024;
// Runtimes map external tensors that start on a page.
constexpr int64_t kPageBytes = 4096;
constexpr int64_t kMinPagedBytes = 1 << 20;
constexpr int64_t kLineBytes = 64;

void AddText(pbf_writer& out, uint32_t field, absl::string_view text) {
  out.add_bytes(field, text.empty() ? "" : text.data(), text.size());
}

// The tag and length of a field whose bytes follow.
void AppendHeader(std::string& out, uint32_t field, int64_t size) {
  protozero::add_varint_to_buffer(
      &out, protozero::tag_and_type(field, protozero::pbf_wire_type::length_delimited));
  protozero::add_varint_to_buffer(&out, size);
}

void AddPair(pbf_writer& out, uint32_t field, absl::string_view key, absl::string_view value) {
  pbf_writer pair(out, field);
  AddText(pair, PairField::kKey, key);
  AddText(pair, PairField::kValue, value);
}

const std::string* Find(const Metadata& metadata, absl::string_view key) {
  for (const auto& entry : metadata) {
    if (entry.first == key) return &entry.second;
  }
  return nullptr;
}

void AddMetadata(pbf_writer& out, uint32_t field, const Metadata& metadata) {
  for (const auto& [key, value] : metadata) {
    if (const auto own = UserKey(key)) AddPair(out, field, *own, value);
  }
}

void AddIfPresent(pbf_writer& out, uint32_t field, const Metadata& metadata,
                  absl::string_view key) {
  if (const std::string* text = Find(metadata, key)) out.add_string(field, *text);
}

// protozero drops a nested message that stays empty, but an empty shape or dimension has a meaning.
std::string SerializeType(const TensorType& type) {
  std::string shape;
  for (const Dim& dim : type.shape.dims()) {
    std::string message;
    pbf_writer out(message);
    if (dim.known()) out.add_int64(TypeField::kDimValue, dim.value());
    if (!dim.name().empty()) AddText(out, TypeField::kDimName, dim.name());
    pbf_writer(shape).add_message(TypeField::kDim, message);
  }
  std::string message;
  pbf_writer outer(message);
  pbf_writer tensor(outer, TypeField::kTensor);
  tensor.add_int64(TypeField::kElement, DataTypeOf(type.element));
  if (type.shape.ranked()) tensor.add_message(TypeField::kShape, shape);
  tensor.commit();
  return message;
}

void AddValueInfo(pbf_writer& graph, uint32_t field, absl::string_view name, const TensorType& type,
                  const Metadata& metadata) {
  pbf_writer out(graph, field);
  AddText(out, ValueInfoField::kName, name);
  if (type.element != ElementType::kUnknown) {
    out.add_message(ValueInfoField::kType, SerializeType(type));
  } else if (const std::string* other = Find(metadata, kTypeKey)) {
    out.add_message(ValueInfoField::kType, FromHex(*other));
  }
  AddIfPresent(out, ValueInfoField::kDoc, metadata, kDocKey);
  AddMetadata(out, ValueInfoField::kMetadata, metadata);
}

void AppendTensorHeader(std::string& bytes, absl::string_view name, const Tensor& tensor) {
  pbf_writer out(bytes);
  for (const int64_t extent : tensor.extents()) out.add_int64(TensorField::kDims, extent);
  out.add_int64(TensorField::kType, DataTypeOf(tensor.element()));
  if (!name.empty()) AddText(out, TensorField::kName, name);
}

void AppendElements(std::string& out, const Tensor& tensor) {
  if (tensor.element() == ElementType::kString) {
    const auto* next = reinterpret_cast<const char*>(tensor.data());
    for (int64_t i = 0; i < tensor.size(); ++i) {
      uint32_t size = 0;
      std::memcpy(&size, next, sizeof(size));
      pbf_writer(out).add_bytes(TensorField::kStrings, next + sizeof(size), size);
      next += sizeof(size) + size;
    }
    return;
  }
  AppendHeader(out, TensorField::kRaw, tensor.byte_size());
  const size_t start = out.size();
  out.resize(start + tensor.byte_size());
  if (tensor.size() > 0) tensor.Read(0, tensor.size(), reinterpret_cast<std::byte*>(&out[start]));
}

// The first IR version that has this operator set and its types. From 4 on, an initializer need
// not be an input.
int64_t IrVersionFor(int64_t opset) {
  int64_t version = 4;
  for (const int since : {10, 11, 12, 15, 19, 21, 23, 24, 25, 28}) {
    version += opset >= since ? 1 : 0;
  }
  return version;
}

// Whether the model at `path` uses the data file `name` beside it, and no copy of the model does.
bool IsSoleUser(const std::filesystem::path& path, const std::string& name) {
  constexpr size_t kMaxSearchedBytes = size_t{1} << 28;  // Models with external data are small.
  const auto uses = [&](const std::filesystem::path& model) {
    const absl::StatusOr<SharedBytes> file = MapFile(model.string());
    return file.ok() && file->bytes.size() <= kMaxSearchedBytes &&
           absl::StrContains(file->bytes, name);
  };
  std::error_code error;
  std::filesystem::directory_iterator entry(std::filesystem::absolute(path, error).parent_path(),
                                            error);
  for (; !error && entry != std::filesystem::directory_iterator(); entry.increment(error)) {
    const std::string other = entry->path().filename().string();
    std::error_code ignored;
    if (absl::EndsWithIgnoreCase(other, ".onnx") && entry->is_regular_file(ignored) &&
        !std::filesystem::equivalent(entry->path(), path, ignored) && uses(entry->path())) {
      return false;
    }
  }
  return uses(path);
}

// Never the weights of another model.
std::string ChooseDataPath(const std::string& path, absl::Span<const std::string> sources) {
  const bool in_place = !sources.empty() && IsSameFile(path, sources.front());
  for (int number = 0;; ++number) {
    std::string data = absl::StrCat(path, number == 0 ? "" : absl::StrCat(".", number), ".data");
    if (std::error_code error; !std::filesystem::exists(data, error)) return data;
    const std::string name = std::filesystem::path(data).filename();
    if ((in_place || CheckSpares(data, sources).ok()) && IsSoleUser(path, name)) return data;
  }
}

class Serializer {
 public:
  Serializer(const Program& program, const Model& model) : program_(program), model_(model) {}

  void UseExternalData(std::string path) {
    location_ = std::filesystem::path(path).filename().string();
    data_.path = std::move(path);
  }

  void AddInitializer(absl::string_view name, const Tensor& tensor) {
    scratch_.clear();
    AppendTensorHeader(scratch_, name, tensor);
    const bool is_large =
        tensor.byte_size() >= kMinStreamedBytes && tensor.element() != ElementType::kString;
    const bool follows = is_large && location_.empty();
    if (follows) {
      AppendHeader(scratch_, TensorField::kRaw, tensor.byte_size());
    } else if (is_large) {
      AppendExternal(tensor);
    } else {
      AppendElements(scratch_, tensor);
    }
    AppendHeader(text_, GraphField::kInitializer,
                 std::ssize(scratch_) + (follows ? tensor.byte_size() : 0));
    text_ += scratch_;
    if (!follows) return;
    graph_.pieces.emplace_back(std::exchange(text_, {}));
    graph_.pieces.emplace_back(tensor);
  }

  // The main graph but for its initializers.
  std::string MainGraph() const {
    std::string bytes;
    AppendGraph(bytes, 0, model_.name.empty() ? "main" : model_.name);
    pbf_writer out(bytes);
    AddIfPresent(out, GraphField::kDoc, model_.metadata, kGraphDocKey);
    for (const auto& [full_key, value] : model_.metadata) {
      absl::string_view key = full_key;
      if (absl::ConsumePrefix(&key, kGraphMetadataPrefix))
        AddPair(out, GraphField::kMetadata, key, value);
    }
    for (const Wire& wire : program_.wires) {
      if (program_.for_qonnx && wire.is_live && wire.operand.constant != nullptr && !wire.is_port) {
        AddValueInfo(out, GraphField::kValueInfo, wire.name, *wire.operand.type, {});
      }
    }
    for (const auto& [wire, metadata] : program_.annotations) AddAnnotation(out, wire, *metadata);
    return bytes;
  }

  std::vector<FileContents> Finish(const std::string& path, std::string main_graph) && {
    graph_.pieces.emplace_back(std::move(text_));
    graph_.pieces.emplace(graph_.pieces.begin(), std::move(main_graph));
    std::string head = ModelFields();
    AppendHeader(head, ModelField::kGraph, graph_.byte_size());
    graph_.pieces.emplace(graph_.pieces.begin(), std::move(head));
    graph_.path = path;
    std::vector<FileContents> files;
    if (!data_.pieces.empty()) files.push_back(std::move(data_));
    files.push_back(std::move(graph_));
    return files;
  }

 private:
  absl::string_view Name(ValueId value) const {
    return value == kNoValue || !program_.wire(value).is_live ? "" : program_.wire(value).name;
  }

  void AddAnnotation(pbf_writer& graph, ValueId wire, const Metadata& metadata) const {
    std::string entries;
    pbf_writer out(entries);
    for (const auto& [full_key, value] : metadata) {
      absl::string_view key = full_key;
      if (absl::ConsumePrefix(&key, kAnnotationPrefix)) {
        AddPair(out, AnnotationField::kEntry, key, value);
      }
    }
    if (entries.empty() || Name(wire).empty()) return;
    AddText(out, AnnotationField::kTensor, Name(wire));
    graph.add_message(GraphField::kAnnotation, entries);
  }

  void AppendExternal(const Tensor& tensor) {
    const int64_t alignment = tensor.byte_size() >= kMinPagedBytes ? kPageBytes : kLineBytes;
    const int64_t padding = (alignment - data_size_ % alignment) % alignment;
    if (padding > 0) data_.pieces.emplace_back(std::string(padding, '\0'));
    data_.pieces.emplace_back(tensor);
    pbf_writer out(scratch_);
    AddPair(out, TensorField::kExternal, "location", location_);
    AddPair(out, TensorField::kExternal, "offset", absl::StrCat(data_size_ + padding));
    AddPair(out, TensorField::kExternal, "length", absl::StrCat(tensor.byte_size()));
    out.add_int64(TensorField::kLocation, 1);
    data_size_ += padding + tensor.byte_size();
  }

  void AppendNode(std::string& bytes, const ProgramNode& node) const {
    bytes += node.attributes;
    pbf_writer out(bytes);
    for (const ValueId input : node.inputs) AddText(out, NodeField::kInput, Name(input));
    for (int i = 0; i < node.output_count; ++i) {
      AddText(out, NodeField::kOutput, Name(ValueId{node.first_output + i}));
    }
    if (!node.name.empty()) AddText(out, NodeField::kName, node.name);
    AddText(out, NodeField::kType, node.type);
    if (!node.domain.empty()) AddText(out, NodeField::kDomain, node.domain);
    for (const auto& [name, index] : node.bodies) {
      std::string body;
      AppendGraph(body, index, name);
      pbf_writer attribute(out, NodeField::kAttribute);
      AddText(attribute, AttributeField::kName, name);
      attribute.add_message(AttributeField::kGraph, body);
      attribute.add_enum(AttributeField::kKind, static_cast<int32_t>(AttributeKind::kGraph));
    }
    if (node.metadata == nullptr) return;
    AddIfPresent(out, NodeField::kDoc, *node.metadata, kDocKey);
    AddMetadata(out, NodeField::kMetadata, *node.metadata);
  }

  void AppendGraph(std::string& bytes, int index, absl::string_view name) const {
    constexpr size_t kUsualNodeBytes = 128;
    const ProgramGraph& graph = program_.graphs[index];
    bytes.reserve(graph.nodes.size() * kUsualNodeBytes);
    pbf_writer out(bytes);
    std::string message;
    for (const int position : graph.nodes) {
      const ProgramNode& node = program_.nodes[position];
      if (!node.is_live) continue;
      message.clear();
      AppendNode(message, node);
      AppendHeader(bytes, GraphField::kNode, std::ssize(message));
      bytes += message;
      for (int i = 0; i < node.output_count; ++i) {
        const Wire& wire = program_.wires[node.first_output + i];
        if (wire.is_declared && wire.is_live && !wire.is_port &&
            wire.operand.type->element != ElementType::kUnknown) {
          AddValueInfo(out, GraphField::kValueInfo, wire.name, *wire.operand.type, {});
        }
      }
    }
    AddText(out, GraphField::kName, name);
    for (const Port& port : graph.inputs) {
      AddValueInfo(out, GraphField::kInput, Name(port.wire), port.type, *port.metadata);
    }
    for (const Port& port : graph.outputs) {
      AddValueInfo(out, GraphField::kOutput, Name(port.wire), port.type, *port.metadata);
    }
  }

  std::string ModelFields() const {
    const Metadata& metadata = model_.metadata;
    std::string bytes;
    pbf_writer out(bytes);
    out.add_int64(ModelField::kIrVersion, std::max(FindNumber(metadata, kIrVersionKey).value_or(0),
                                                   IrVersionFor(program_.opset)));
    if (Find(metadata, kProducerKey) == nullptr) out.add_string(ModelField::kProducer, "lowbit");
    for (const ModelText& text : kModelTexts) AddIfPresent(out, text.field, metadata, text.key);
    if (const auto version = FindNumber(metadata, kModelVersionKey))
      out.add_int64(ModelField::kVersion, *version);
    std::map<absl::string_view, int64_t> opsets = {{"", program_.opset}};
    for (const ProgramNode& node : program_.nodes) {
      if (!node.is_live || node.domain.empty()) continue;
      opsets[node.domain] = std::max(opsets[node.domain], node.since);
    }
    for (const auto& [domain, version] : opsets) {
      pbf_writer opset(out, ModelField::kOpset);
      AddText(opset, PairField::kKey, domain);
      opset.add_int64(PairField::kValue, version);
    }
    AddMetadata(out, ModelField::kMetadata, metadata);
    return bytes;
  }

  const Program& program_;
  const Model& model_;
  FileContents graph_;
  std::string text_;  // What follows the pieces of the graph so far.
  std::string scratch_;
  FileContents data_;
  std::string location_;
  int64_t data_size_ = 0;
};

}  // namespace

std::string SerializeTensor(const Tensor& tensor) {
  std::string bytes;
  AppendTensorHeader(bytes, "", tensor);
  AppendElements(bytes, tensor);
  return bytes;
}

std::string FromHex(absl::string_view text) {
  std::string bytes;
  for (uint32_t byte = 0; text.size() >= 2 && absl::SimpleHexAtoi(text.substr(0, 2), &byte);
       text.remove_prefix(2)) {
    bytes += static_cast<char>(byte);
  }
  return bytes;
}

std::optional<int64_t> FindNumber(const Metadata& metadata, absl::string_view key) {
  const std::string* text = Find(metadata, key);
  int64_t number = 0;
  return text != nullptr && absl::SimpleAtoi(*text, &number) ? std::optional(number) : std::nullopt;
}

absl::StatusOr<std::vector<FileContents>> Serialize(Program& program, const Model& model,
                                                    const std::string& path,
                                                    const SaveOptions& options) {
  std::vector<std::pair<ValueId, const Tensor*>> initializers = program.fallbacks;
  for (const ValueId wire : AssignNames(program)) {
    initializers.emplace_back(wire, program.wire(wire).operand.constant);
  }
  for (bool external = options.external_data;; external = true) {
    if (external && path.empty()) return Invalid("external data needs the model to be a file");
    Serializer serializer(program, model);
    if (external) serializer.UseExternalData(ChooseDataPath(path, model.sources));
    for (const auto& [wire, tensor] : initializers)
      serializer.AddInitializer(program.wire(wire).name, *tensor);
    std::string main_graph = serializer.MainGraph();
    std::vector<FileContents> files = std::move(serializer).Finish(path, std::move(main_graph));
    if (files.back().byte_size() <= kMaxMessageBytes) return files;
    if (external)
      return Unsupported("the model is above ONNX's limit of 2 GB even without its weights");
  }
}

}  // namespace lowbit::onnx
