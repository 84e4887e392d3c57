// Builds ONNX files for tests, with the field numbers spelt out so that they check lowbit's.
#pragma once

#include <protozero/pbf_writer.hpp>
#include <string>
#include <vector>

#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "lowbit/ir/formats/onnx/messages.h"
#include "lowbit/ir/formats/onnx/onnx.h"
#include "lowbit/passes/quantization/layer.h"
#include "lowbit/passes/quantization/param.h"

namespace lowbit::onnx {

inline constexpr int kFloat = 1, kUint8 = 2, kInt8 = 3, kInt32 = 6, kInt64 = 7, kBoolean = 9,
                     kUint16 = 4, kFloat16 = 10, kInt4 = 22, kFloat6E2M3 = 27;

// A message is the concatenation of its fields.
inline std::string Text(int field, const std::string& bytes) {
  std::string out;
  protozero::pbf_writer(out).add_string(field, bytes);
  return out;
}

inline std::string Number(int field, int64_t value) {
  std::string out;
  protozero::pbf_writer(out).add_int64(field, value);
  return out;
}

inline std::string Numbers(int field, const Ints& values) {
  std::string out;
  for (const int64_t value : values) out += Number(field, value);
  return out;
}

// One field per comma-separated word.
inline std::string Words(int field, const std::string& words) {
  std::string out;
  if (words.empty()) return out;
  for (const absl::string_view word : absl::StrSplit(words, ','))
    out += Text(field, std::string(word));
  return out;
}

inline std::string Pair(int field, const std::string& key, const std::string& value) {
  return Text(field, Text(1, key) + Text(2, value));
}

inline std::string Attribute(const std::string& name, int kind, const std::string& value) {
  return Text(5, Text(1, name) + Number(20, kind) + value);
}
inline std::string IntAttribute(const std::string& name, int64_t value) {
  return Attribute(name, 2, Number(3, value));
}
inline std::string IntsAttribute(const std::string& name, const Ints& values) {
  return Attribute(name, 7, Numbers(8, values));
}
inline std::string TextAttribute(const std::string& name, const std::string& value) {
  return Attribute(name, 3, Text(4, value));
}
inline std::string GraphAttribute(const std::string& name, const std::string& graph) {
  return Attribute(name, 5, Text(6, graph));
}
inline std::string Domain(const std::string& domain) { return Text(7, domain); }

// The rest are fields of a graph.
inline std::string Node(const std::string& type, const std::string& inputs,
                        const std::string& outputs, const std::string& more = "", int field = 1) {
  return Text(field, Words(1, inputs) + Words(2, outputs) + Text(4, type) + more);
}

// An extent of -1 is the dimension "N".
inline std::string Typed(int field, const std::string& name, int type, const Ints& extents) {
  std::string shape;
  for (const int64_t extent : extents)
    shape += Text(1, extent < 0 ? Text(2, "N") : Number(1, extent));
  return Text(field, Text(1, name) + Text(2, Text(1, Number(1, type) + Text(2, shape))));
}
inline std::string Input(const std::string& name, int type, const Ints& extents) {
  return Typed(11, name, type, extents);
}
inline std::string Declare(const std::string& name, int type, const Ints& extents) {
  return Typed(13, name, type, extents);
}
inline std::string Output(const std::string& name) { return Text(12, Text(1, name)); }

inline std::string Initializer(const std::string& name, int type, const Ints& extents,
                               const std::string& data) {
  return Text(5, Numbers(1, extents) + Number(2, type) + Text(8, name) + data);
}
inline std::string Floats(const std::string& name, const Ints& extents,
                          const std::vector<float>& values) {
  const std::string raw(reinterpret_cast<const char*>(values.data()),
                        values.size() * sizeof(float));
  return Initializer(name, kFloat, extents, Text(9, raw));
}
inline std::string Integers(const std::string& name, int type, const Ints& extents,
                            const Ints& values) {
  return Initializer(name, type, extents, Numbers(type == kInt64 ? 7 : 5, values));
}

inline std::string ModelFile(const std::string& graph, int opset = 13,
                             const std::string& more = "") {
  return Number(1, 8) + Text(7, graph) + Text(8, Number(2, opset)) + more;
}

inline absl::StatusOr<Model> Decode(const std::string& file, const LoadOptions& options = {}) {
  return DecodeOnnx(Share(file), "", options);
}

inline absl::StatusOr<std::string> Encode(const Model& model) {
  LOWBIT_ASSIGN_OR_RETURN(const EncodedModel encoded, EncodeOnnx(model, ""));
  return encoded.files.back().ToString();
}

inline GraphProto MainGraph(const std::string& file) {
  return ParseGraph(FindField(file, ModelField::kGraph));
}

// "Cast Sub Mul"
inline std::string NodeTypes(const std::string& file) {
  std::vector<absl::string_view> types;
  for (const Bytes node : MainGraph(file).nodes) types.push_back(ParseNode(node).type);
  return absl::StrJoin(types, " ");
}

}  // namespace lowbit::onnx
