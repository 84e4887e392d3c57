// Model, and the nodes and values that Python reads.
#include "lowbit/ir/edited_copy.h"
#include "lowbit/ir/formats/onnx/onnx.h"
#include "lowbit/ir/formats/printable.h"
#include "lowbit/ir/formats/text/text.h"
#include "lowbit/ir/ops/boundary.h"
#include "lowbit/passes/quantization/grid.h"
#include "lowbit/tools/python/classes.h"

namespace lowbit::python {

struct SharedModel::Names {
  ValueIndex values;
  absl::flat_hash_map<std::string, std::vector<NodeId>> nodes;
};

namespace {

using nb::literals::operator""_a;

struct DequantizedValue {
  Value codes;
  Grid grid;
};

Operand OperandOf(const Value& value) {
  return IsNew(value) ? value.scope->patch->operand(value.id) : value.graph().operand(value.id);
}

const Graph& GraphAround(const Value& value) {
  if (IsNew(value)) throw StatusError(Invalid("a value that a patch adds is not in the graph yet"));
  return value.graph();
}

std::string NameOfValue(const Value& value) {
  return IsNew(value) ? "" : NameOrId(value.graph(), value.id);
}

std::optional<ArrayView> ConstantOf(const Value& value) {
  const Tensor* tensor = OperandOf(value).constant;
  return tensor == nullptr ? std::nullopt : std::optional(ViewArray(*tensor));
}

std::vector<Node> UsersOf(const Value& value) {
  std::vector<NodeId> ids;
  for (const Use& use : GraphAround(value).uses(value.id)) ids.push_back(use.node);
  std::ranges::sort(ids);
  std::vector<Node> users;
  for (const NodeId id : ids) {
    if (users.empty() || users.back().id != id) users.push_back({value.scope, id});
  }
  return users;
}

std::optional<DequantizedValue> DequantizationOf(const Value& value) {
  const std::optional<Dequantized> match = MatchDequantize(GraphAround(value), value.id);
  if (!match) return std::nullopt;
  return DequantizedValue{{value.scope, match->codes}, match->grid};
}

template <Param Grid::*Member>
Array ParamOf(const DequantizedValue& self) {
  const Param& param = self.grid.*Member;
  return CopyArray(param.ToTensor(ElementType::kF64,
                                  std::max(param.rank(), OperandOf(self.codes).type->rank())));
}

std::vector<std::optional<Value>> InputsOf(const Node& node) {
  std::vector<std::optional<Value>> inputs;
  for (const ValueId id : node.graph().inputs(node.id)) {
    inputs.push_back(id == kNoValue ? std::nullopt : std::optional(Value{node.scope, id}));
  }
  return inputs;
}

Value InputOf(const Node& node, uint16_t port) {
  const ValueId id = node.graph().input(node.id, port);
  if (id == kNoValue) throw nb::index_error("the node has no such operand");
  return {node.scope, id};
}

std::vector<Value> OutputsOf(const Node& node) {
  std::vector<Value> outputs;
  for (const ValueId id : node.graph().outputs(node.id)) outputs.push_back({node.scope, id});
  return outputs;
}

Value OutputOf(const Node& node) {
  if (node.graph().output_count(node.id) == 0) throw nb::index_error("the node has no result");
  return {node.scope, node.graph().output(node.id)};
}

std::shared_ptr<const Scope> ScopeOf(const SharedModel& shared) {
  return std::make_shared<Scope>(Scope{.model = shared.model});
}

std::vector<Node> NodesOf(const SharedModel& shared) {
  const std::shared_ptr<const Scope> scope = ScopeOf(shared);
  std::vector<Node> nodes;
  for (const NodeId id : shared.model->graph.Order()) nodes.push_back({scope, id});
  return nodes;
}

std::map<std::string, Value> ModelInputs(const SharedModel& shared) {
  const Graph& graph = shared.model->graph;
  std::map<std::string, Value> inputs;
  for (const NodeId node : graph.parameters()) {
    inputs[graph.name(graph.output(node))] = {ScopeOf(shared), graph.output(node)};
  }
  return inputs;
}

std::map<std::string, Value> ModelOutputs(const SharedModel& shared) {
  const Graph& graph = shared.model->graph;
  std::map<std::string, Value> outputs;
  for (const NodeId node : graph.results()) {
    outputs[graph.name(node)] = {ScopeOf(shared), graph.input(node, 0)};
  }
  return outputs;
}

const SharedModel::Names& NamesOf(SharedModel& shared) {
  if (shared.names) return *shared.names;
  const Graph& graph = shared.model->graph;
  SharedModel::Names names = {ValueIndex(graph)};
  for (const NodeId node : graph.Order()) {
    // Any other node borrows its label from one further down.
    if (graph.output_count(node) == 0 ||
        (graph.name(node).empty() && graph.name(graph.output(node)).empty()))
      continue;
    names.nodes[graph.Label(node)].push_back(node);
  }
  return *(shared.names = std::make_shared<SharedModel::Names>(std::move(names)));
}

[[noreturn]] void ThrowKeyError(absl::string_view message) {
  throw nb::key_error(Printable(message).c_str());
}

Value FindValue(SharedModel& shared, const std::string& name) {
  const absl::StatusOr<ValueId> value = NamesOf(shared).values.Find(name);
  if (!value.ok()) ThrowKeyError(value.status().message());
  return {ScopeOf(shared), *value};
}

Node FindNode(SharedModel& shared, const std::string& name) {
  const auto& nodes = NamesOf(shared).nodes;
  const auto found = nodes.find(name);
  if (found == nodes.end()) ThrowKeyError(absl::StrCat("no node is named '", name, "'"));
  if (found->second.size() > 1) ThrowKeyError(absl::StrCat("several nodes are named '", name, "'"));
  return {ScopeOf(shared), found->second.front()};
}

SharedModel EditedModel(const Model& model, const GraphEdits& edits) {
  const nb::gil_scoped_release no_gil;
  const Call call;
  return {std::make_shared<Model>(Model{call.Finish(EditedCopy(model.graph, edits)), model.name,
                                        model.metadata, model.sources})};
}

SharedModel WithConstants(SharedModel& shared, const std::map<std::string, nb::object>& arrays) {
  GraphEdits edits;
  for (const auto& [name, array] : arrays) {
    const ValueId value = FindValue(shared, name).id;
    try {
      edits.constants[value] = CopyTensor(array, shared.model->graph.element(value));
    } catch (const StatusError& error) {
      throw StatusError(Within(name, error.status));
    }
  }
  return EditedModel(*shared.model, edits);
}

SharedModel CutModel(SharedModel& shared, const std::vector<std::string>& inputs,
                     const std::vector<std::string>& outputs) {
  GraphEdits edits = {.drop_unused_inputs = true};
  for (const std::string& name : inputs) edits.inputs.push_back(FindValue(shared, name).id);
  for (const std::string& name : outputs)
    edits.outputs.emplace_back(name, FindValue(shared, name).id);
  return EditedModel(*shared.model, edits);
}

std::string EncodeInOneFile(const Model& model) {
  const nb::gil_scoped_release no_gil;
  Call call;
  const EncodedModel encoded = call.Finish(EncodeOnnx(model, "model.onnx", call.save_options()));
  if (encoded.files.size() > 1) {
    throw StatusError(Invalid("the model is above ONNX's 2 GB; save it to a file"));
  }
  return encoded.files.back().ToString();
}

nb::bytes ToBytes(const SharedModel& shared) {
  const std::string bytes = EncodeInOneFile(*shared.model);
  return nb::bytes(bytes.data(), bytes.size());
}

// The text format, which loses nothing, and the files that saving must spare.
using Pickled = std::pair<nb::bytes, std::vector<std::string>>;

Pickled Pickle(const SharedModel& shared) {
  const std::string text = OrThrow(EncodeText(*shared.model, "")).files.back().ToString();
  return {nb::bytes(text.data(), text.size()), shared.model->sources};
}

void Unpickle(SharedModel* self, const Pickled& state) {
  Call call;
  Model model = call.Finish(
      DecodeText({state.first.c_str(), state.first.size()}, "pickle", call.load_options()));
  model.sources = state.second;
  new (self) SharedModel{std::make_shared<Model>(std::move(model))};
}

// Parts are equal if they are the same part of one graph.
template <typename P>
nb::class_<P> DefinePart(nb::module_& module, const char* name, const char* doc) {
  return nb::class_<P>(module, name, doc)
      .def(
          "__eq__",
          [](const P& a, nb::handle other) {
            const P* b = nb::isinstance<P>(other) ? nb::cast<const P*>(other) : nullptr;
            return b != nullptr && a.id == b->id && &a.graph() == &b->graph();
          },
          "other"_a.none())
      .def("__hash__", [](const P& part) { return Index(part.id); });
}

void DefineType(nb::module_& module) {
  nb::class_<TensorType>(module, "TensorType", "An element type and a shape.")
      .def(
          "__init__",
          [](TensorType* self, const std::string& element, const Extents& shape) {
            new (self) TensorType(ToTensorType(element, shape));
          },
          "element"_a, "shape"_a.none())
      .def_prop_ro("element",
                   [](const TensorType& type) { return std::string(ToString(type.element)); })
      .def_prop_ro("shape", ToExtents)
      .def("__repr__", [](const TensorType& type) { return Printable(ToString(type)); });
}

void DefineValue(nb::class_<Value> value) {
  value
      .def_prop_ro("name", NameOfValue, "Its name, or '%' and a number if the model gives it none.")
      .def_prop_ro(
          "element",
          [](const Value& v) { return std::string(ToString(OperandOf(v).type->element)); },
          "The element type, such as 'u8' or 'f32'.")
      .def_prop_ro(
          "shape", [](const Value& v) { return ToExtents(*OperandOf(v).type); },
          "Numbers, names, or None for what is unknown.")
      .def_prop_ro("constant", ConstantOf, nb::rv_policy::reference,
                   "A read-only view of its elements, if it is constant.")
      .def_prop_ro("producer",
                   [](const Value& v) {
                     return Node{v.scope, GraphAround(v).producer(v.id)};
                   })
      .def_prop_ro("users", UsersOf,
                   "The nodes that read it. An output of the model is a 'result' node.")
      .def_prop_ro("dequantized", DequantizationOf,
                   "Its codes and their grid, if a dequantization with a constant grid makes it.")
      .def("__repr__", [](const Value& v) {
        if (!v.scope->alive()) return std::string("<Value of a rule that has returned>");
        return Printable(
            absl::StrCat("<Value '", NameOfValue(v), "': ", ToString(*OperandOf(v).type), ">"));
      });
}

void DefineNode(nb::class_<Node> node) {
  node.def_prop_ro("name", [](const Node& n) { return n.graph().Label(n.id); })
      .def_prop_ro("op", [](const Node& n) { return std::string(n.graph().op(n.id).name()); })
      .def_prop_ro("attributes",
                   [](const Node& n) { return AttributeDict(AttributesOf(n.graph().op(n.id))); })
      .def_prop_ro("inputs", InputsOf, "None stands for an optional operand that is left out.")
      .def("input", InputOf, "port"_a = 0, "An operand that must be there.")
      .def_prop_ro("outputs", OutputsOf)
      .def_prop_ro("output", OutputOf, "The first result.")
      .def("__repr__", [](const Node& n) {
        if (!n.scope->alive()) return std::string("<Node of a rule that has returned>");
        return absl::StrCat("<Node '", Printable(n.graph().Label(n.id)),
                            "': ", n.graph().op(n.id).name(), ">");
      });
}

void DefineModel(nb::module_& module) {
  nb::class_<SharedModel>(module, "Model", "A graph with its weights. It never changes.")
      .def_prop_ro("name", [](const SharedModel& shared) { return shared.model->name; })
      .def_prop_ro("inputs", ModelInputs)
      .def_prop_ro("outputs", ModelOutputs)
      .def_prop_ro("nodes", NodesOf, "Every node, after those that it reads.")
      .def("node", FindNode, "name"_a)
      .def("value", FindValue, "name"_a)
      .def("with_constants", WithConstants, "arrays"_a,
           "A copy in which the named values are these constants. Each keeps its element type.")
      .def("cut", CutModel, nb::kw_only(), "inputs"_a = nb::tuple(), "outputs"_a = nb::tuple(),
           "The part of the model between the named values. By default it keeps its own ends.")
      .def("to_bytes", ToBytes, "The model as the bytes of an ONNX file.")
      .def(
          "to_onnx",
          [](const SharedModel& shared) {
            return nb::module_::import_("onnx").attr("load_model_from_string")(ToBytes(shared));
          },
          nb::sig("def to_onnx(self) -> onnx.ModelProto"), "Needs the onnx package.")
      .def("__getstate__", Pickle)
      .def("__setstate__", Unpickle)
      .def("__str__", [](const SharedModel& shared) { return PrintGraph(shared.model->graph); })
      .def("__repr__",
           [](const SharedModel& shared) {
             return absl::StrCat("<Model ", Signature(*shared.model), ">");
           })
      .def("_repr_html_", [](const SharedModel& shared) { return HtmlFragment(*shared.model); });
}

}  // namespace

const Graph& Scope::graph() const {
  if (!alive()) throw std::runtime_error("a node, value or patch was used after its rule returned");
  return parent ? parent->graph() : model ? model->graph : *lent;
}

void DefineGraphClasses(nb::module_& module) {
  DefineType(module);
  DefineValue(DefinePart<Value>(module, "Value", "A tensor in a graph."));
  DefineNode(DefinePart<Node>(module, "Node", "An op in a graph."));
  nb::class_<DequantizedValue>(module, "Dequantized", "A value that is (codes - zero) * scale.")
      .def_ro("codes", &DequantizedValue::codes)
      .def_prop_ro("scale", ParamOf<&Grid::scale>, nb::rv_policy::reference,
                   "A scalar, or an array of the rank of the codes.")
      .def_prop_ro("zero", ParamOf<&Grid::zero>, nb::rv_policy::reference);
  DefineModel(module);
}

}  // namespace lowbit::python
