#include "lowbit/ir/formats/onnx/onnx.h"
#include "lowbit/ir/formats/printable.h"
#include "lowbit/ir/formats/text/text.h"
#include "lowbit/passes/quantization/layer.h"
#include "lowbit/passes/quantization/param.h"
#include "lowbit/tools/python/classes.h"

namespace lowbit::python {
namespace {

// A node or a value, which keeps its model alive.
template <typename Id>
struct Part {
  SharedModel owner;
  Id id;

  const Graph& graph() const { return owner.model->graph; }
};
using Node = Part<NodeId>;
using Value = Part<ValueId>;

using Extent = std::optional<std::variant<int64_t, std::string>>;

std::optional<std::vector<Extent>> ShapeOf(const Value& value) {
  const Shape& shape = value.graph().shape(value.id);
  if (!shape.ranked()) return std::nullopt;
  std::vector<Extent> extents;
  for (const Dim& dim : shape.dims()) {
    Extent& extent = extents.emplace_back();
    if (dim.known()) extent = dim.value();
    if (!dim.name().empty()) extent = std::string(dim.name());
  }
  return extents;
}

std::optional<ArrayView> ConstantOf(const Value& value) {
  const Tensor* tensor = value.graph().constant(value.id);
  return tensor == nullptr ? std::nullopt : std::optional(ViewArray(*tensor));
}

std::vector<std::optional<Value>> InputsOf(const Node& node) {
  std::vector<std::optional<Value>> inputs;
  for (const ValueId id : node.graph().inputs(node.id)) {
    inputs.push_back(id == kNoValue ? std::nullopt : std::optional(Value{node.owner, id}));
  }
  return inputs;
}

std::vector<Value> OutputsOf(const Node& node) {
  std::vector<Value> outputs;
  for (const ValueId id : node.graph().outputs(node.id)) outputs.push_back({node.owner, id});
  return outputs;
}

std::vector<Node> NodesOf(const SharedModel& shared) {
  std::vector<Node> nodes;
  for (const NodeId id : shared.model->graph.Order()) nodes.push_back({shared, id});
  return nodes;
}

std::map<std::string, Value> ModelInputs(const SharedModel& shared) {
  const Graph& graph = shared.model->graph;
  std::map<std::string, Value> inputs;
  for (const NodeId node : graph.parameters()) {
    inputs[graph.name(graph.output(node))] = {shared, graph.output(node)};
  }
  return inputs;
}

std::map<std::string, Value> ModelOutputs(const SharedModel& shared) {
  const Graph& graph = shared.model->graph;
  std::map<std::string, Value> outputs;
  for (const NodeId node : graph.results()) {
    outputs[graph.name(node)] = {shared, graph.input(node, 0)};
  }
  return outputs;
}

std::string EncodeInOneFile(const Model& model) {
  const nb::gil_scoped_release no_gil;
  const EncodedModel encoded = OrThrow(EncodeOnnx(model, "model.onnx"));
  if (encoded.files.size() > 1) {
    throw StatusError(Invalid("the model is above ONNX's 2 GB; save it to a file"));
  }
  return encoded.files.back().ToString();
}

nb::bytes ToBytes(const SharedModel& shared) {
  const std::string bytes = EncodeInOneFile(*shared.model);
  return nb::bytes(bytes.data(), bytes.size());
}

void DefineValue(nb::class_<Value> value) {
  value.def_prop_ro("name", [](const Value& v) { return v.graph().name(v.id); })
      .def_prop_ro(
          "element", [](const Value& v) { return std::string(ToString(v.graph().element(v.id))); },
          "The element type, such as 'u8' or 'f32'.")
      .def_prop_ro("shape", ShapeOf, "Numbers, names, or None for what is unknown.")
      .def_prop_ro("constant", ConstantOf, nb::rv_policy::reference,
                   "A read-only view of its elements, if it is constant.")
      .def_prop_ro("producer",
                   [](const Value& v) {
                     return Node{v.owner, v.graph().producer(v.id)};
                   })
      .def("__repr__", [](const Value& v) {
        return Printable(absl::StrCat("<Value '", v.graph().name(v.id),
                                      "': ", ToString(v.graph().type(v.id)), ">"));
      });
}

void DefineNode(nb::class_<Node> node) {
  node.def_prop_ro("name", [](const Node& n) { return n.graph().Label(n.id); })
      .def_prop_ro("op", [](const Node& n) { return std::string(n.graph().op(n.id).name()); })
      .def_prop_ro("inputs", InputsOf, "None stands for an optional operand that is left out.")
      .def_prop_ro("outputs", OutputsOf)
      .def("__repr__", [](const Node& n) {
        return absl::StrCat("<Node '", Printable(n.graph().Label(n.id)),
                            "': ", n.graph().op(n.id).name(), ">");
      });
}

}  // namespace

void DefineGraphClasses(nb::module_& module) {
  DefineValue(nb::class_<Value>(module, "Value", "A tensor in a graph."));
  DefineNode(nb::class_<Node>(module, "Node", "An op in a graph."));
  nb::class_<SharedModel>(module, "Model", "A graph with its weights. It never changes.")
      .def_prop_ro("name", [](const SharedModel& shared) { return shared.model->name; })
      .def_prop_ro("inputs", ModelInputs)
      .def_prop_ro("outputs", ModelOutputs)
      .def_prop_ro("nodes", NodesOf, "Every node, after those that it reads.")
      .def("to_bytes", ToBytes, "The model as the bytes of an ONNX file.")
      .def(
          "to_onnx",
          [](const SharedModel& shared) {
            return nb::module_::import_("onnx").attr("load_model_from_string")(ToBytes(shared));
          },
          nb::sig("def to_onnx(self) -> onnx.ModelProto"), "Needs the onnx package.")
      .def("__str__", [](const SharedModel& shared) { return PrintGraph(shared.model->graph); });
}

}  // namespace lowbit::python
