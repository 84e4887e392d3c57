// Ops that hold graphs, and opaque ops.
#include "absl/strings/str_format.h"
#include "lowbit/ir/formats/onnx/schema.h"
#include "lowbit/ir/formats/openvino/layer_builder.h"
#include "lowbit/ir/formats/openvino/onnx_equivalents.h"
#include "lowbit/ir/ops/composite.h"
#include "lowbit/ir/ops/control_flow.h"
#include "lowbit/ir/ops/reshaping.h"

namespace lowbit::openvino {
namespace {

// In a port map, the port of a value that stays within the body.
constexpr int64_t kNoPort = -1;

// One entry of a port map. `layer` counts the body's parameters, then its results.
std::string MapEntry(absl::string_view side, int64_t port, int64_t layer,
                     absl::string_view more = "") {
  return absl::StrFormat(R"(<%s external_port_id="%d" internal_layer_id="%d"%s/>)", side, port,
                         layer, more);
}

std::string Slicing(int64_t axis, bool reversed) {
  return absl::StrFormat(R"( axis="%d" start="%d" end="%d" stride="%d" part_size="1")", axis,
                         reversed ? -1 : 0, reversed ? 0 : -1, reversed ? -1 : 1);
}

std::string BackEdge(int64_t result, int64_t parameter) {
  return absl::StrFormat(R"(<edge from-layer="%d" to-layer="%d"/>)", result, parameter);
}

std::string Wrapped(absl::string_view tag, absl::string_view contents) {
  return absl::StrCat("<", tag, ">", contents, "</", tag, ">");
}

Body FinishBody(LayerBuilder&& inner, const ExportCall& call) {
  absl::StatusOr<Graph> graph = std::move(inner).Finish();
  call.b.Fail(graph.status());
  return {std::make_shared<const Graph>(std::move(graph).value_or(Graph()))};
}

Body TranslateBody(const Graph& graph, const ExportCall& call) {
  LayerBuilder inner(call.b.exporters());
  inner.Translate(graph);
  return FinishBody(std::move(inner), call);
}

const TensorType& ParameterType(const Graph& graph, int64_t index) {
  return graph.type(graph.output(graph.parameters()[index]));
}

Values EmitLoop(const ExportCall& call, absl::string_view type, int version, ValueSpan operands,
                LayerBuilder&& inner, absl::string_view map, absl::string_view back_edges) {
  const std::string children = Wrapped("port_map", map) + Wrapped("back_edges", back_edges);
  return call.Emit(
      type, version, operands,
      {{std::string(kChildrenAttribute), children}, {"body", FinishBody(std::move(inner), call)}});
}

Values ExportOpaque(const Opaque& op, const ExportCall& call) {
  if (op.domain != kOpenVinoDomain) {
    const bool is_known = op.domain.empty() && op.version <= onnx::kNewestOpset;
    if (Values equivalent = is_known ? ExportEquivalent(op, call) : Values(); !equivalent.empty())
      return equivalent;
    const std::string cause = WhyOpaque(op, call.b.operands(call.inputs));
    return call.Lacks(absl::StrCat("layer that lowbit can write for the ONNX op ", op.domain,
                                   op.domain.empty() ? "" : ".", op.type, cause.empty() ? "" : ": ",
                                   cause));
  }
  Attributes attributes = op.attributes;
  for (OpaqueAttribute& attribute : attributes) {
    auto* body = std::get_if<Body>(&attribute.value);
    if (body == nullptr) continue;
    if (!body->captures.empty()) return call.Lacks("body that reads outer values by name");
    *body = TranslateBody(*body->graph, call);
  }
  return call.Emit(op.type, static_cast<int>(op.version), call.inputs, std::move(attributes));
}

Values ExportComposite(const Composite& op, const ExportCall& call) {
  return op.domain.empty() ? ExportEquivalent(op.AsOpaque(call.types), call) : Values();
}

Values ExportIf(const If& op, const ExportCall& call) {
  Attributes attributes;
  std::string maps;
  for (const auto& [name, body] : {std::pair("then", &op.then_body), {"else", &op.else_body}}) {
    const int64_t parameters = std::ssize(body->captures);
    std::string map;
    for (int64_t i = 0; i < parameters; ++i) map += MapEntry("input", body->captures[i], i);
    for (int64_t i = 0; i < std::ssize(call.types); ++i) {
      map += MapEntry("output", std::ssize(call.inputs) + i, parameters + i);
    }
    maps += Wrapped(absl::StrCat(name, "_port_map"), map);
    attributes.push_back({absl::StrCat(name, "_body"), TranslateBody(*body->graph, call)});
  }
  attributes.push_back({std::string(kChildrenAttribute), maps});
  return call.Emit("If", 8, call.inputs, std::move(attributes));
}

// To OpenVINO a negative count means no limit, and not no trip.
ValueId TripCount(const ExportCall& call) {
  LayerBuilder& b = call.b;
  if (!call.has(0)) return b.Scalar(ElementType::kI64, -1);
  const std::optional<Ints> known = call.Integers(0);
  if (known && known->size() == 1) {
    return known->front() >= 0 ? call.input(0) : b.Scalar(ElementType::kI64, 0);
  }
  return b.Add(kMaximum,
               {b.ConvertTo(call.input(0), ElementType::kI64), b.Scalar(ElementType::kI64, 0)});
}

// The body maps (iteration, carried..., captured...) to (condition, carried..., stacked...).
Values ExportLoop(const Loop& op, const ExportCall& call) {
  const Graph& source = *op.body.graph;
  const int64_t parameters = std::ssize(source.parameters()) - 1;
  const int64_t carried = parameters - 1 - std::ssize(op.body.captures);
  Values operands(call.inputs.begin(), call.inputs.end());
  operands.resize(std::max<size_t>(operands.size(), 2), kNoValue);
  operands[0] = TripCount(call);
  if (!call.has(1)) operands[1] = call.b.Scalar(ElementType::kBool, 1);

  LayerBuilder inner(call.b.exporters());
  const ValueId running = inner.Scalar(ElementType::kBool, 1);
  const Shape& iteration = ParameterType(source, 0).shape;
  Values arguments = {inner.Input({ElementType::kI64, iteration.rank() == 1 ? Shape{1} : Shape()}),
                      running};
  if (ParameterType(source, 1).rank() == 1) arguments[1] = inner.Add(Reshape{{1}}, {running});
  std::string map = MapEntry("input", kNoPort, 0, R"( purpose="current_iteration")");
  std::string back_edges;
  for (int64_t i = 1; i < parameters; ++i) {
    arguments.push_back(inner.Input(ParameterType(source, i + 1)));
    map += MapEntry("input", i <= carried ? i + 1 : op.body.captures[i - carried - 1], i);
    if (i <= carried) back_edges += BackEdge(parameters + i, i);
  }
  const Values results = inner.Inline(source, arguments);
  inner.Output(call.has(1) ? results[0] : running);
  map += MapEntry("output", kNoPort, parameters, R"( purpose="execution_condition")");
  for (int64_t i = 1; i < std::ssize(results); ++i) {
    const bool stacked = i > carried;
    inner.Output(stacked ? inner.Add(Unsqueeze{.axes = {0}}, {results[i]}) : results[i]);
    map += MapEntry("output", std::ssize(operands) + i - 1, parameters + i,
                    stacked ? Slicing(0, false) : "");
  }
  return EmitLoop(call, "Loop", 5, operands, std::move(inner), map, back_edges);
}

int64_t EntryOrZero(const Ints& list, int64_t index) { return list.empty() ? 0 : list[index]; }

// Slices keep their axis in the body of a TensorIterator, with an extent of 1.
Values ExportScan(const Scan& op, const ExportCall& call) {
  const Graph& source = *op.body.graph;
  const int64_t parameters = std::ssize(source.parameters());
  const int64_t fed = parameters - std::ssize(op.body.captures);
  const int64_t carried = fed - op.scanned_count;
  LayerBuilder inner(call.b.exporters());
  Values arguments;
  std::string map;
  std::string back_edges;
  for (int i = 0; i < parameters; ++i) {
    if (i < carried || i >= fed) {
      const int64_t port = i < carried ? i : op.body.captures[i - fed];
      arguments.push_back(inner.Input(call.b.type(call.inputs[port])));
      map += MapEntry("input", port, i);
      if (i < carried) back_edges += BackEdge(parameters + i, i);
      continue;
    }
    TensorType slice = call.b.type(call.input(i));
    const auto axis = NormalizeAxis(EntryOrZero(op.input_axes, i - carried), slice.rank());
    if (!axis.ok()) return call.Lacks("scan of a value of unknown rank");
    slice.shape[*axis] = 1;
    arguments.push_back(inner.Add(Squeeze{.axes = Ints{*axis}}, {inner.Input(slice)}));
    map +=
        MapEntry("input", i, i, Slicing(*axis, EntryOrZero(op.input_reversed, i - carried) != 0));
  }
  const Values results = inner.Inline(source, arguments);
  for (int64_t i = 0; i < std::ssize(results); ++i) {
    ValueId result = results[i];
    std::string slicing;
    if (i >= carried) {
      int64_t axis = EntryOrZero(op.output_axes, i - carried);
      result = inner.Add(Unsqueeze{.axes = {axis}}, {result});
      if (axis < 0) axis += inner.shape(result).rank();
      slicing = Slicing(axis, EntryOrZero(op.output_reversed, i - carried) != 0);
    }
    inner.Output(result);
    map += MapEntry("output", std::ssize(call.inputs) + i, parameters + i, slicing);
  }
  return EmitLoop(call, "TensorIterator", 1, call.inputs, std::move(inner), map, back_edges);
}

}  // namespace

void AddBodyExporters(Exporters& exporters) {
  exporters.Add(ExportOpaque);
  exporters.Add(ExportComposite);
  exporters.Add(ExportIf);
  exporters.Add(ExportLoop);
  exporters.Add(ExportScan);
}

}  // namespace lowbit::openvino
