// ONNX messages as views of the file. Nested messages stay bytes until they are needed.
//
// Malformed bytes make protozero throw; DecodeOnnx turns that into a status.
#pragma once

#include <map>
#include <protozero/pbf_reader.hpp>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "lowbit/ir/formats/onnx/schema.h"
#include "lowbit/ir/graph.h"

namespace lowbit::onnx {

using Bytes = absl::string_view;
using Names = absl::InlinedVector<absl::string_view, 4>;
// Versions by domain. The standard domain is the empty one.
using Opsets = std::map<absl::string_view, int64_t>;

// Walks the fields of one message. A field that is not read is skipped.
class FieldReader {
 public:
  explicit FieldReader(Bytes message) : reader_(message.data(), message.size()) {}

  bool Next() {
    if (unread_) reader_.skip();
    return unread_ = reader_.next();
  }

  // Each reads the current field if it has this number and a fitting wire type.
  bool Read(uint32_t field, Bytes& value) {
    if (!Take(field, protozero::pbf_wire_type::length_delimited)) return false;
    const protozero::data_view view = reader_.get_view();
    value = {view.data(), view.size()};
    return true;
  }
  bool Read(uint32_t field, int64_t& value) {
    if (!Take(field, protozero::pbf_wire_type::varint)) return false;
    value = reader_.get_int64();
    return true;
  }
  bool Read(uint32_t field, float& value) {
    if (!Take(field, protozero::pbf_wire_type::fixed32)) return false;
    value = reader_.get_float();
    return true;
  }
  bool Read(uint32_t field, double& value) {
    if (!Take(field, protozero::pbf_wire_type::fixed64)) return false;
    value = reader_.get_double();
    return true;
  }
  template <typename List>
  bool Append(uint32_t field, List& list) {
    Bytes value;
    if (!Read(field, value)) return false;
    list.push_back(value);
    return true;
  }
  // Visits the numbers of a repeated field, packed or not.
  template <typename Number, typename Visit>
  bool ForEach(uint32_t field, Visit visit) {
    if (Number number = 0; Read(field, number)) {
      visit(number);
      return true;
    }
    if (!Take(field, protozero::pbf_wire_type::length_delimited)) return false;
    for (const Number number : Packed(Number{})) visit(number);
    return true;
  }
  bool AppendIntegers(uint32_t field, Ints& list) {
    return ForEach<int64_t>(field, [&](int64_t number) { list.push_back(number); });
  }

 private:
  bool Take(uint32_t field, protozero::pbf_wire_type type) {
    if (!unread_ || reader_.tag() != field || reader_.wire_type() != type) return false;
    unread_ = false;
    return true;
  }
  auto Packed(int64_t) { return reader_.get_packed_int64(); }
  auto Packed(float) { return reader_.get_packed_float(); }
  auto Packed(double) { return reader_.get_packed_double(); }

  protozero::pbf_reader reader_;
  bool unread_ = false;
};

struct AttributeProto {
  absl::string_view name;
  absl::string_view reference;  // The attribute of the enclosing function that gives the value.
  AttributeKind kind = AttributeKind::kUndefined;
  float real = 0;
  int64_t integer = 0;
  Bytes bytes;  // A string, tensor or graph.
  Bytes whole;

  Ints Integers() const;
  std::vector<double> Reals() const;
  std::vector<std::string> Strings() const;
};

struct NodeProto {
  absl::string_view name;
  absl::string_view type;
  absl::string_view domain;
  absl::string_view overload;
  Names inputs;
  Names outputs;
  absl::InlinedVector<AttributeProto, 4> attributes;
  Metadata metadata;

  // "node 'name' (Conv)"
  std::string Label() const;
};

struct ValueInfoProto {
  absl::string_view name;
  TensorType type;
  Metadata metadata;
};

struct GraphProto {
  absl::string_view name;
  std::vector<Bytes> nodes;
  std::vector<Bytes> initializers;
  std::vector<Bytes> sparse_initializers;
  std::vector<Bytes> inputs;
  std::vector<Bytes> outputs;
  std::vector<Bytes> value_infos;
  std::vector<Bytes> annotations;
  Metadata metadata;
};

struct FunctionProto {
  absl::string_view name;
  absl::string_view domain;
  absl::string_view overload;
  Names inputs;
  Names outputs;
  std::vector<AttributeProto> defaults;
  std::vector<Bytes> nodes;
  Opsets opsets;
};

struct ModelProto {
  std::optional<Bytes> graph;
  Opsets opsets;
  std::vector<FunctionProto> functions;
  Metadata metadata;
};

ModelProto ParseModel(Bytes message);
GraphProto ParseGraph(Bytes message);
NodeProto ParseNode(Bytes message);
ValueInfoProto ParseValueInfo(Bytes message);
std::pair<absl::string_view, absl::string_view> ParsePair(Bytes message);
// The finn_datatype of each annotated value, by its name.
absl::flat_hash_map<absl::string_view, absl::string_view> ParseDatatypes(const GraphProto& graph);
// The last field of this number, or nothing.
Bytes FindField(Bytes message, uint32_t field);

}  // namespace lowbit::onnx
