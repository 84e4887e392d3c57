// One layer of an IR on its way into a graph, and the functions that turn it into our ops.
#pragma once

#include <functional>
#include <pugixml.hpp>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "lowbit/ir/builder.h"
#include "lowbit/ir/formats/openvino/spelling.h"

namespace lowbit::openvino {

struct OutputPort {
  TensorType declared;
  bool used = false;
};

// Errors stick in the builder, and getters then return harmless values.
class ImportCall {
 public:
  ImportCall(pugi::xml_node data, int version, Graph& graph, Values inputs,
             absl::Span<const OutputPort> outputs)
      : data_(data),
        version_(version),
        builder_(graph),
        inputs_(std::move(inputs)),
        outputs_(outputs) {}

  GraphBuilder& builder() { return builder_; }
  int version() const { return version_; }
  absl::Span<const OutputPort> outputs() const { return outputs_; }

  const Values& inputs() const { return inputs_; }
  bool has(int port) const { return port < std::ssize(inputs_); }
  ValueId input(int port);  // Fails if there is none.
  Shape shape(int port) { return builder_.shape(input(port)); }
  ElementType element(int port) { return builder_.element(input(port)); }

  // The constant at `port`, even if it is stored in a narrower type. Null if there is none.
  const Tensor* Constant(int port);
  std::optional<double> Scalar(int port);
  std::optional<Ints> Integers(int port);
  std::optional<int64_t> Integer(int port);
  // Integers, each once: OpenVINO takes axes as a set. They count among `rank` axes, or 0 if that
  // is unknown.
  std::optional<Ints> Axes(int port, int rank);
  // The input as i64, and as a list of i64. OpenVINO takes any integer type, and scalars.
  ValueId Indices(int port);
  ValueId IndexList(int port);

  // Attributes. Those without a fallback are required.
  bool Has(const char* name) const { return !data_.attribute(name).empty(); }
  std::string Text(const char* name);
  std::string Word(const char* name, absl::string_view fallback);  // In lower case.
  bool Flag(const char* name, bool fallback);
  int64_t Int(const char* name, std::optional<int64_t> fallback = std::nullopt);
  double Real(const char* name, std::optional<double> fallback = std::nullopt);
  Ints IntList(const char* name);  // Empty if absent.
  std::optional<ElementType> Element(const char* name, absl::string_view fallback = "");

  Values Add(Op op, ValueSpan inputs) { return builder_.AddMulti(std::move(op), inputs); }
  // For operands that should share a type, but mix floats as old IRs do: computes in a type that
  // holds them all, and gives a result of the first operand's type.
  Values AddInCommonType(Op op, Values inputs);

 private:
  void FailOnAttribute(const char* name, absl::string_view expected);

  pugi::xml_node data_;
  int version_;
  GraphBuilder builder_;
  Values inputs_;
  absl::Span<const OutputPort> outputs_;
};

template <typename Enum>
std::optional<Enum> FromWord(absl::string_view word, Words words) {
  for (size_t i = 0; i < words.size(); ++i) {
    if (!word.empty() && words[i] == word) return static_cast<Enum>(i);
  }
  return std::nullopt;
}

// Returns a value for each output port, or none at all to leave the layer opaque.
using Importer = std::function<Values(ImportCall&)>;

class Importers {
 public:
  Importers();

  void Add(absl::string_view type, Importer importer);
  const Importer* Find(absl::string_view type) const;  // In any letter case, as OpenVINO does.

 private:
  absl::flat_hash_map<std::string, Importer> by_type_;
};

void AddMathImporters(Importers& importers);
void AddMovementImporters(Importers& importers);
void AddNetworkImporters(Importers& importers);
void AddRecurrentImporters(Importers& importers);

}  // namespace lowbit::openvino
