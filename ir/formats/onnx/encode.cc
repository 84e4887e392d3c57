// Writes a model: spells its graphs, in the lowest operator set that holds them.
#include <set>

#include "absl/strings/str_join.h"
#include "lowbit/ir/formats/onnx/node_writer.h"
#include "lowbit/ir/formats/onnx/onnx.h"
#include "lowbit/ir/formats/onnx/schema.h"
#include "lowbit/ir/ops/boundary.h"
#include "lowbit/ir/ops/composite.h"
#include "lowbit/ir/ops/opaque.h"
#include "lowbit/ir/ops/reshaping.h"

namespace lowbit {
namespace onnx {
namespace {

// For a model that did not come from ONNX.
constexpr int64_t kDefaultOpset = 17;

class GraphSpeller {
 public:
  GraphSpeller(const Graph& graph, Program& program)
      : graph_(graph),
        program_(program),
        index_(static_cast<int>(program.graphs.size())),
        wires_(graph.value_capacity(), kNoValue) {
    program.graphs.emplace_back();
  }

  absl::StatusOr<int> Spell(ValueSpan captured) {
    AddInputs(captured);
    for (const NodeId node : graph_.Order()) {
      if (graph_.Match<Parameter>(node) != nullptr || graph_.Match<Result>(node) != nullptr)
        continue;
      if (const absl::Status status = AddNode(node); !status.ok()) {
        return Within(absl::StrCat("node '", graph_.Label(node), "'"), status);
      }
    }
    for (const NodeId node : graph_.results()) LOWBIT_RETURN_IF_ERROR(AddOutput(node));
    if (program_.for_qonnx && index_ == 0) Annotate();
    return index_;
  }

 private:
  void Annotate() {
    for (Wire& wire : program_.wires) wire.is_declared = true;
    for (const NodeId node : graph_.Order()) {
      if (graph_.output_count(node) == 0 || graph_.metadata(node).empty()) continue;
      program_.annotations.emplace_back(wires_[Index(graph_.output(node))], &graph_.metadata(node));
    }
  }

  ValueId AddLeaf(ValueId value) {
    return wires_[Index(value)] =
               program_.AddWire({graph_.operand(value), program_.Keep(graph_.name(value))});
  }

  void AddInputs(ValueSpan captured) {
    const std::vector<NodeId>& parameters = graph_.parameters();
    const size_t own = parameters.size() - captured.size();
    for (size_t i = 0; i < parameters.size(); ++i) {
      const ValueId value = graph_.output(parameters[i]);
      if (i >= own) {
        wires_[Index(value)] = captured[i - own];
        continue;
      }
      const ValueId wire = AddLeaf(value);
      program_.wire(wire).is_port = true;
      program_.graphs[index_].inputs.push_back(
          {wire, graph_.type(value), &graph_.metadata(parameters[i])});
      const Tensor& fallback = graph_.Match<Parameter>(parameters[i])->fallback;
      if (fallback && index_ == 0) program_.fallbacks.emplace_back(wire, &fallback);
    }
  }

  absl::Status AddNode(NodeId node) {
    if (graph_.Match<Constant>(node) != nullptr) {
      AddLeaf(graph_.output(node));
      return absl::OkStatus();
    }
    Values inputs;
    for (const ValueId value : graph_.inputs(node)) {
      inputs.push_back(value == kNoValue ? kNoValue : wires_[Index(value)]);
    }
    if (graph_.Match<Composite>(node) != nullptr) LOWBIT_RETURN_IF_ERROR(ShareBytes(inputs));
    TypePointers types;
    for (int i = 0; i < graph_.output_count(node); ++i)
      types.push_back(&graph_.type(graph_.output(node, i)));
    const size_t first_node = program_.nodes.size();
    const int first_wire = static_cast<int>(program_.wires.size());
    NodeWriter writer(program_, index_, graph_.op(node), std::move(inputs), std::move(types));
    Values results = WriteWithPackedWeights(writer, graph_, node);
    LOWBIT_RETURN_IF_ERROR(writer.status());
    if (results.empty()) {
      LOWBIT_ASSIGN_OR_RETURN(results, writer.Write());
    }
    for (int i = 0; i < graph_.output_count(node); ++i) {
      const ValueId value = graph_.output(node, i);
      wires_[Index(value)] = results[i];
      Wire& wire = program_.wire(results[i]);
      if (Index(results[i]) < first_wire || wire.operand.constant != nullptr) continue;
      wire.operand = graph_.operand(value);
      wire.name = program_.Keep(graph_.name(value));
    }
    if (first_node < program_.nodes.size()) NameMainNode(node, first_node);
    return absl::OkStatus();
  }

  // Tied weights reach two composites as the same packed bytes in two shapes, and are stored once.
  absl::Status ShareBytes(Values& inputs) {
    for (ValueId& input : inputs) {
      const Operand own = input == kNoValue ? Operand() : program_.wire(input).operand;
      const Tensor* bytes = own.constant;
      if (bytes == nullptr || bytes->source() || bytes->element() != ElementType::kU8) continue;
      const ValueId first =
          packed_.try_emplace({bytes->data(), bytes->size()}, input).first->second;
      if (*program_.wire(first).operand.type == *own.type) continue;
      const Op reshape = Reshape{bytes->extents(), /*zero_copies=*/false};
      LOWBIT_ASSIGN_OR_RETURN(const Values view,
                              NodeWriter(program_, index_, reshape, {first}, {own.type}).Write());
      input = view[0];
    }
    return absl::OkStatus();
  }

  // The last of the new nodes that spells the same kind of op, else the very last.
  void NameMainNode(NodeId node, size_t first) {
    size_t main = program_.nodes.size() - 1;
    for (size_t i = first; i < program_.nodes.size(); ++i) {
      if (program_.nodes[i].op_class == graph_.op(node).op_class()) main = i;
    }
    program_.nodes[main].name = program_.Keep(graph_.name(node));
    program_.nodes[main].metadata = &graph_.metadata(node);
  }

  // An output needs a value of its own, which its graph makes.
  absl::Status AddOutput(NodeId node) {
    const ValueId value = graph_.input(node, 0);
    const TensorType& type = graph_.type(value);
    ValueId id = wires_[Index(value)];
    const Wire old = program_.wire(id);
    const absl::string_view name = graph_.name(node).empty() ? old.name : graph_.name(node);
    const bool is_main = index_ == 0;
    const bool is_own = old.graph == index_ || (is_main && old.operand.constant != nullptr);
    if (old.is_port ? !is_main || old.name != name : !is_own) {
      LOWBIT_ASSIGN_OR_RETURN(const Values copy,
                              NodeWriter(program_, index_, Identity{}, {id}, {&type}).Write());
      id = copy[0];
    }
    program_.wire(id).is_port = true;
    program_.wire(id).name = name;
    TensorType merged = Merge(graph_.Match<Result>(node)->declared, type).value_or(type);
    program_.graphs[index_].outputs.push_back({id, std::move(merged), &graph_.metadata(node)});
    return absl::OkStatus();
  }

  const Graph& graph_;
  Program& program_;
  int index_;
  std::vector<ValueId> wires_;  // By the id of the graph's value.
  absl::flat_hash_map<std::pair<const std::byte*, int64_t>, ValueId> packed_;
};

// Spelling leaves behind what it has tried and what it has undone.
void MarkLive(Program& program) {
  const auto mark_ports = [&](const ProgramGraph& graph) {
    for (const Port& port : graph.inputs) program.wire(port.wire).is_live = true;
    for (const Port& port : graph.outputs) program.wire(port.wire).is_live = true;
  };
  mark_ports(program.graphs[0]);
  for (auto node = program.nodes.rbegin(); node != program.nodes.rend(); ++node) {
    const auto outputs =
        absl::MakeSpan(program.wires).subspan(node->first_output, node->output_count);
    for (const Wire& wire : outputs) node->is_live = node->is_live || wire.is_live;
    if (!node->is_live) continue;
    for (Wire& wire : outputs)
      wire.is_live = wire.is_live || !wire.is_optional || !wire.name.empty();
    for (const ValueId input : node->inputs) {
      if (input != kNoValue) program.wire(input).is_live = true;
    }
    for (const auto& [name, body] : node->bodies) mark_ports(program.graphs[body]);
  }
}

// The standard node that needs the latest operator set, if the program's is too early for it.
const ProgramNode* FindTooNew(const Program& program) {
  const ProgramNode* newest = nullptr;
  for (const ProgramNode& node : program.nodes) {
    const int64_t bar = newest != nullptr ? newest->since : program.opset;
    if (node.is_live && node.domain.empty() && node.since > bar) newest = &node;
  }
  return newest;
}

void NoteOpenVinoOps(const Program& program, std::vector<std::string>& notes) {
  std::set<absl::string_view> types;
  for (const ProgramNode& node : program.nodes) {
    if (node.is_live && node.domain == kOpenVinoDomain) types.insert(node.type);
  }
  if (types.empty()) return;
  notes.push_back(
      absl::StrCat("ops with no ONNX form are in the ", kOpenVinoDomain,
                   " domain, which ONNX Runtime cannot run: ", absl::StrJoin(types, ", ")));
}

// Whether floats of under 8 bits reach an output, a body or an unknown op, where no other type may
// stand for them.
bool ShowsNarrowFloats(const Graph& graph) {
  for (int index = 0; index < graph.node_capacity(); ++index) {
    const NodeId node{index};
    if (!graph.contains(node) || graph.output_count(node) == 0) continue;
    const ElementType type = graph.element(graph.output(node));
    if (!IsFloat(type) || BitWidth(type) >= 8) continue;
    for (const Use use : graph.uses(graph.output(node))) {
      const Op& op = graph.op(use.node);
      if (op.As<Result>() || op.As<Opaque>() || !op.bodies().empty()) return true;
    }
  }
  return false;
}

absl::StatusOr<EncodedModel> WriteModel(const Model& model, const std::string& path,
                                        const SaveOptions& options) {
  const std::optional<int64_t> source = FindNumber(model.metadata, kOpsetKey);
  const int64_t keeps_types_until =
      ShowsNarrowFloats(model.graph) ? kNewestOpset : source.value_or(0);
  EncodedModel encoded;
  for (int64_t opset = source.value_or(kDefaultOpset);;) {
    Program program;
    program.opset = opset;
    program.from_onnx = source.has_value();
    program.for_qonnx = options.for_qonnx;
    program.keeps_types_until = keeps_types_until;
    program.wires.reserve(2 * static_cast<size_t>(model.graph.node_count()));
    program.nodes.reserve(model.graph.node_count());
    LOWBIT_RETURN_IF_ERROR(SpellGraph(model.graph, {}, program).status());
    if (options.runtime_operators) UseRuntimeOperators(program);
    MarkLive(program);
    if (const ProgramNode* node = FindTooNew(program)) {
      opset = node->since;
      if (!source) continue;
      encoded.notes = {absl::StrCat("raised the ONNX operator set from ", *source, " to ", opset,
                                    " for ", node->type)};
      continue;
    }
    for (const Wire& wire : program.wires) {
      if (!wire.is_live || wire.operand.type->element != ElementType::kNF4) continue;
      return Unsupported("value '", wire.name, "': ONNX has no type nf4, except as constants that ",
                         "are converted or dequantized");
    }
    NoteOpenVinoOps(program, encoded.notes);
    if (const int count =
            options.for_qonnx ? 0 : AddFusionBarriers(program, options.assumes_vnni)) {
      encoded.notes.push_back(absl::StrCat(
          "a Max of one operand keeps ONNX Runtime from a fusion that may be wrong, in ", count,
          count == 1 ? " place" : " places"));
    }
    if (opset > kNewestOpset) {
      encoded.notes.push_back(absl::StrCat("lowbit knows ONNX operator sets up to ", kNewestOpset,
                                           ", so it left all nodes of set ", opset,
                                           " as they are"));
    }
    LOWBIT_ASSIGN_OR_RETURN(encoded.files, Serialize(program, model, path, options));
    if (encoded.files.size() > 1) {
      encoded.notes.push_back(absl::StrCat("the weights are in ", encoded.files[0].path));
    }
    return encoded;
  }
}

}  // namespace

absl::StatusOr<int> SpellGraph(const Graph& graph, ValueSpan captured, Program& program) {
  return GraphSpeller(graph, program).Spell(captured);
}

}  // namespace onnx

absl::StatusOr<EncodedModel> EncodeOnnx(const Model& model, const std::string& path,
                                        const SaveOptions& options) {
  absl::StatusOr<EncodedModel> encoded =
      EncodeMapped(options.formats, model, /*for_onnx=*/true,
                   [&](const Model& plain) { return onnx::WriteModel(plain, path, options); });
  if (encoded.ok() || path.empty()) return encoded;
  return Within(path, encoded.status());
}

}  // namespace lowbit
