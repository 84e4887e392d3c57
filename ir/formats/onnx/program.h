// A model as ONNX nodes whose values have no final names yet: what spelling makes of a graph, and
// what is then serialized.
#pragma once

#include <deque>
#include <memory_resource>
#include <string>
#include <utility>
#include <vector>

#include "lowbit/ir/formats/formats.h"

namespace lowbit::onnx {

// One value. Its id is its position in Program::wires, whichever graph it is in.
struct Wire {
  Operand operand;
  absl::string_view name;            // A wish, until the names are made unique.
  int graph = -1;                    // The graph of the node that makes it, if a node does.
  ValueId reshaped_from = kNoValue;  // If a Reshape makes it.
  bool is_port = false;              // An input or output goes by its name.
  bool is_declared = false;          // Its type is written, since ONNX cannot infer it.
  bool is_optional = false;          // It is left out unless it is named or used.
  bool is_live = false;
};

struct ProgramNode {
  absl::string_view type;
  absl::string_view domain;
  absl::string_view name;
  const Metadata* metadata = nullptr;
  const OpClass* op_class = nullptr;  // Of the op that it spells.
  Values inputs;
  int first_output = 0;
  int output_count = 0;
  int64_t since = 1;       // The operator set of its domain that it needs.
  std::string attributes;  // Serialized fields of the NodeProto.
  std::vector<std::pair<absl::string_view, int>> bodies;
  bool is_live = false;
};

// An input or output.
struct Port {
  ValueId wire;
  TensorType type;
  const Metadata* metadata;
};

struct ProgramGraph {
  std::vector<Port> inputs;
  std::vector<Port> outputs;
  std::vector<int> nodes;
};

struct Program {
  int64_t opset = 0;
  bool from_onnx = false;
  bool for_qonnx = false;
  int64_t keeps_types_until = 0;  // The element types of this operator set are written as they are.
  std::vector<Wire> wires;
  std::vector<ProgramNode> nodes;   // The nodes of a body come before the node that owns it.
  std::deque<ProgramGraph> graphs;  // The first is the main one.
  std::vector<std::pair<ValueId, const Tensor*>> fallbacks;  // Of inputs.
  std::vector<std::pair<ValueId, const Metadata*>> annotations;

  // What the rest points at, where the model does not own it.
  std::deque<TensorType> types;
  std::deque<Dims> contents;
  std::deque<Tensor> tensors;
  std::pmr::monotonic_buffer_resource text;
  std::vector<Op> ops;

  Wire& wire(ValueId id) { return wires[Index(id)]; }
  const Wire& wire(ValueId id) const { return wires[Index(id)]; }
  // A copy that lives as long as the program. Names are quicker to hash and write side by side
  // than spread over a graph.
  absl::string_view Keep(absl::string_view name) {
    char* copy = static_cast<char*>(text.allocate(name.size() + 1, 1));
    return {copy, name.copy(copy, name.size())};
  }
  ValueId AddWire(Wire wire) {
    wires.push_back(wire);
    return ValueId{static_cast<int32_t>(wires.size()) - 1};
  }
};

// Spells `graph` for program.opset and returns its position. Its last parameters are `captured`.
// A node that this operator set cannot hold is spelt for a later one, and says so in `since`.
absl::StatusOr<int> SpellGraph(const Graph& graph, ValueSpan captured, Program& program);

// Replaces runs of standard nodes by quicker ones of ONNX Runtime's own.
void UseRuntimeOperators(Program& program);

// Keeps ONNX Runtime from fusions that are not known to be right. Returns how many nodes that took.
int AddFusionBarriers(Program& program, bool assumes_vnni);

// Merges equal constants, makes the names of what is live unique, and returns the constants.
std::vector<ValueId> AssignNames(Program& program);

absl::StatusOr<std::vector<FileContents>> Serialize(Program& program, const Model& model,
                                                    const std::string& path,
                                                    const SaveOptions& options);

// A TensorProto that holds its elements.
std::string SerializeTensor(const Tensor& tensor);

// Undoes absl::BytesToHexString.
std::string FromHex(absl::string_view text);

// The number under a key of the metadata.
std::optional<int64_t> FindNumber(const Metadata& metadata, absl::string_view key);

}  // namespace lowbit::onnx
