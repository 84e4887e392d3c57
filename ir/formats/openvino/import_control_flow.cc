// If, Loop and TensorIterator. A port map may wire a body in any order, so each body is copied
// into a graph whose inputs and outputs stand where our ops want them.
#include "absl/algorithm/container.h"
#include "absl/strings/match.h"
#include "lowbit/ir/formats/openvino/bodies.h"
#include "lowbit/ir/formats/openvino/copy_nodes.h"
#include "lowbit/ir/formats/openvino/topology.h"
#include "lowbit/ir/ops/control_flow.h"
#include "lowbit/ir/ops/decomposition.h"
#include "lowbit/ir/ops/indexing.h"
#include "lowbit/ir/ops/inference.h"
#include "lowbit/ir/ops/reshaping.h"

namespace lowbit::openvino {
namespace {

// Ties a parameter or result of the body to a value outside.
struct Wire {
  int index = 0;
  ValueId outer = kNoValue;     // Of a parameter.
  std::optional<int64_t> axis;  // Along which it is sliced or concatenated, one position at a time.
  bool reversed = false;
  int fed_by = -1;  // The result that a back edge leads from.
};

struct Wiring {
  std::vector<Wire> carried;
  std::vector<Wire> sliced;
  std::vector<Wire> captured;
  std::map<int64_t, Wire> outputs;  // By port.
  int iteration = -1;               // A parameter.
  int condition = -1;               // A result.
  bool expressible = true;
};

const TensorType& BodyInputType(const Graph& graph, int index) {
  return graph.type(graph.output(graph.parameters()[index]));
}

// `part` is the body's value. `whole` is the outer one, if it is known.
void ReadSlicing(pugi::xml_node entry, const Shape& part, const Shape& whole, Wire& wire,
                 Wiring& wiring) {
  if (entry.attribute("axis").empty()) return;
  const absl::StatusOr<int> axis = NormalizeAxis(entry.attribute("axis").as_llong(), part.rank());
  const int64_t stride = entry.attribute("stride").as_llong(1);
  int64_t first = entry.attribute("start").as_llong(0);
  int64_t last = entry.attribute("end").as_llong(-1);
  wire.axis = axis.value_or(0);
  wire.reversed = stride == -1;
  if (wire.reversed) std::swap(first, last);
  const bool to_the_end = last == -1 || (*wire.axis < whole.rank() && whole[*wire.axis] == last);
  wiring.expressible &= axis.ok() && part[*axis] == 1 && (stride == 1 || wire.reversed) &&
                        entry.attribute("part_size").as_llong(1) == 1 && first == 0 && to_the_end;
}

absl::Status ReadOutputs(pugi::xml_node map, const ReadBody& body, Wiring& wiring) {
  const Graph& graph = body.graph;
  for (const pugi::xml_node entry : map.children("output")) {
    LOWBIT_ASSIGN_OR_RETURN(const int64_t port, ReadId(entry, "external_port_id"));
    LOWBIT_ASSIGN_OR_RETURN(const int position, body.PositionOf(entry, "internal_layer_id"));
    Wire wire = {.index = position - static_cast<int>(graph.parameters().size())};
    if (wire.index < 0) return Invalid("an output of <", map.name(), "> is no Result");
    if (!entry.attribute("purpose").empty()) wiring.condition = wire.index;
    ReadSlicing(entry, graph.shape(graph.input(graph.results()[wire.index], 0)), {}, wire, wiring);
    if (port >= 0) wiring.outputs.emplace(port, wire);
  }
  return absl::OkStatus();
}

// By parameter, the result that feeds it in later iterations, or -1.
absl::StatusOr<std::vector<int>> ReadBackEdges(pugi::xml_node edges, const ReadBody& body) {
  const int parameters = static_cast<int>(body.graph.parameters().size());
  std::vector<int> fed_by(parameters, -1);
  for (const pugi::xml_node edge : edges.children("edge")) {
    LOWBIT_ASSIGN_OR_RETURN(const int from, body.PositionOf(edge, "from-layer"));
    LOWBIT_ASSIGN_OR_RETURN(const int to, body.PositionOf(edge, "to-layer"));
    if (from < parameters || to >= parameters) {
      return Invalid("a back edge must lead from a Result to a Parameter");
    }
    fed_by[to] = from - parameters;
  }
  return fed_by;
}

absl::StatusOr<Wiring> ReadWiring(pugi::xml_node map, const ReadBody& body, ImportCall& layer) {
  Wiring wiring;
  LOWBIT_RETURN_IF_ERROR(ReadOutputs(map, body, wiring));
  LOWBIT_ASSIGN_OR_RETURN(const std::vector<int> fed_by,
                          ReadBackEdges(map.parent().child("back_edges"), body));
  std::vector<int> feeds(fed_by.size());
  for (const pugi::xml_node entry : map.children("input")) {
    LOWBIT_ASSIGN_OR_RETURN(const int64_t port, ReadId(entry, "external_port_id"));
    LOWBIT_ASSIGN_OR_RETURN(const int index, body.PositionOf(entry, "internal_layer_id"));
    if (index >= std::ssize(feeds) || port >= std::ssize(layer.inputs())) {
      return Invalid("<", map.name(), "> cannot feed a Parameter from input ", port);
    }
    ++feeds[index];
    if (port < 0 || !entry.attribute("purpose").empty()) {
      wiring.expressible &= wiring.iteration < 0 && fed_by[index] < 0;
      wiring.iteration = index;
      continue;
    }
    Wire wire = {.index = index, .outer = layer.inputs()[port], .fed_by = fed_by[index]};
    ReadSlicing(entry, BodyInputType(body.graph, index).shape, layer.builder().shape(wire.outer),
                wire, wiring);
    (wire.axis          ? wiring.sliced
     : wire.fed_by >= 0 ? wiring.carried
                        : wiring.captured)
        .push_back(wire);
  }
  wiring.expressible &= absl::c_all_of(feeds, [](int count) { return count == 1; });
  return wiring;
}

// A body in the making, and the operands of the op that will own it.
class Rewirer {
 public:
  Rewirer(const Graph& source, Values& operands)
      : source_(source), operands_(operands), arguments_(source.parameters().size(), kNoValue) {}

  GraphBuilder& b() { return builder_; }
  void SetArgument(int index, ValueId value) { arguments_[index] = value; }

  void Feed(const std::vector<Wire>& wires) {
    for (const Wire& wire : wires) {
      const ValueId old = source_.output(source_.parameters()[wire.index]);
      TensorType type = source_.type(old);
      if (wire.axis) type.shape = ShapeAfter(Regroup{static_cast<int>(*wire.axis), 1}, type.shape);
      const ValueId input = builder_.Input(source_.name(old), type);
      SetArgument(wire.index, wire.axis ? builder_.Add(Unsqueeze{{*wire.axis}}, {input}) : input);
      operands_.push_back(wire.outer);
    }
  }

  // Feeds the captured values, which come last, then copies the nodes. Returns the results.
  Values CaptureAndCopy(const std::vector<Wire>& captured) {
    captures_ = AxisRange(std::ssize(operands_), std::ssize(operands_) + std::ssize(captured));
    Feed(captured);
    return CopyNodes(source_, arguments_, builder_, [&](NodeId node, ValueSpan inputs) {
      Values copies = builder_.AddMulti(source_.op(node), inputs);
      if (builder_.status().ok()) CopyWhatIsKnown(node, NodeId{graph_.node_capacity() - 1});
      return copies;
    });
  }

  absl::StatusOr<Body> Finish() && {
    LOWBIT_RETURN_IF_ERROR(builder_.status());
    return Body{std::make_shared<const Graph>(std::move(graph_)), captures_};
  }

 private:
  void CopyWhatIsKnown(NodeId from, NodeId to) {
    graph_.SetName(to, source_.name(from));
    graph_.SetMetadata(to, source_.metadata(from));
    for (int i = 0; i < source_.output_count(from); ++i) {
      graph_.SetName(graph_.output(to, i), source_.name(source_.output(from, i)));
      builder_.Fail(graph_.Refine(graph_.output(to, i), source_.type(source_.output(from, i))));
    }
  }

  const Graph& source_;
  Values& operands_;
  Values arguments_;
  Ints captures_;
  Graph graph_;
  GraphBuilder builder_{graph_};
};

absl::StatusOr<Values> ImportIf(pugi::xml_node xml, const Bodies& bodies, ImportCall& layer) {
  If op;
  Values operands = {layer.input(0)};
  for (const auto& [name, branch] : {std::pair("then", &op.then_body), {"else", &op.else_body}}) {
    const auto body = bodies.find(absl::StrCat(name, "_body"));
    if (body == bodies.end()) return Invalid("it has no <", name, "_body>");
    const pugi::xml_node map = xml.child(absl::StrCat(name, "_port_map").c_str());
    LOWBIT_ASSIGN_OR_RETURN(const Wiring wiring, ReadWiring(map, body->second, layer));
    if (!wiring.expressible || wiring.captured.size() != body->second.graph.parameters().size()) {
      return Values();
    }
    Rewirer rewirer(body->second.graph, operands);
    const Values results = rewirer.CaptureAndCopy(wiring.captured);
    for (const auto& [port, wire] : wiring.outputs) rewirer.b().Output("", results[wire.index]);
    LOWBIT_ASSIGN_OR_RETURN(*branch, std::move(rewirer).Finish());
  }
  return layer.Add(std::move(op), operands);
}

// The carried value whose last state is this output, if there is one. Others must be stacked.
std::optional<size_t> CarrierOf(const Wire& output, const Wiring& wiring) {
  for (size_t i = 0; i < wiring.carried.size() && !output.axis; ++i) {
    if (wiring.carried[i].fed_by == output.index) return i;
  }
  return std::nullopt;
}

void OutputCarriedAndStacked(GraphBuilder& b, const Wiring& wiring, ValueSpan results) {
  for (const Wire& wire : wiring.carried) b.Output("", results[wire.fed_by]);
  for (const auto& [port, wire] : wiring.outputs) {
    if (CarrierOf(wire, wiring)) continue;
    const ValueId result = results[wire.index];
    b.Output("", wire.axis ? b.Add(Squeeze{Ints{*wire.axis}}, {result}) : result);
  }
}

// The layer's outputs, from the carried and then the stacked results of our op.
Values Arrange(Builder& b, const Wiring& wiring, ValueSpan results, bool stacked_in_front) {
  if (!b.status().ok()) return {};
  Values outputs;
  size_t next = wiring.carried.size();
  for (const auto& [port, wire] : wiring.outputs) {
    const std::optional<size_t> carrier = CarrierOf(wire, wiring);
    ValueId value = results[carrier ? *carrier : next++];
    if (!carrier && !wire.axis) value = b.Add(Gather(), {value, b.Scalar(ElementType::kI64, -1)});
    if (stacked_in_front && wire.axis > 0 && *wire.axis < b.shape(value).rank()) {
      Ints order = AxisRange(1, b.shape(value).rank());
      order.insert(order.begin() + *wire.axis, 0);
      value = b.Add(Transpose{order}, {value});
    }
    outputs.push_back(value);
  }
  return outputs;
}

absl::StatusOr<Values> ImportScan(const Graph& body, const Wiring& wiring, ImportCall& layer) {
  if (wiring.sliced.empty() || wiring.iteration >= 0) return Values();
  Values operands;
  Rewirer rewirer(body, operands);
  rewirer.Feed(wiring.carried);
  rewirer.Feed(wiring.sliced);
  OutputCarriedAndStacked(rewirer.b(), wiring, rewirer.CaptureAndCopy(wiring.captured));
  Scan op = {.scanned_count = std::ssize(wiring.sliced)};
  LOWBIT_ASSIGN_OR_RETURN(op.body, std::move(rewirer).Finish());
  for (const Wire& wire : wiring.sliced) {
    op.input_axes.push_back(wire.axis.value_or(0));
    op.input_reversed.push_back(wire.reversed ? 1 : 0);
  }
  for (const auto& [port, wire] : wiring.outputs) {
    if (CarrierOf(wire, wiring)) continue;
    op.output_axes.push_back(wire.axis.value_or(0));
    op.output_reversed.push_back(wire.reversed ? 1 : 0);
  }
  return Arrange(layer.builder(), wiring, layer.Add(std::move(op), operands), false);
}

// A negative count means no limit.
ValueId TripCount(ImportCall& layer) {
  if (layer.Integer(0).value_or(0) < 0) return kNoValue;
  Builder& b = layer.builder();
  const ValueId trips = AsScalar(b, layer.Indices(0));
  if (layer.Integer(0)) return trips;
  const ValueId endless =
      b.Add(Binary{Binary::Kind::kLess}, {trips, b.Scalar(ElementType::kI64, 0)});
  return b.Add(Where(), {endless, b.Scalar(ElementType::kI64, 0x1p62), trips});
}

absl::StatusOr<Values> ImportLoop(const Graph& body, const Wiring& wiring, ImportCall& layer) {
  const auto is_reversed = [](const auto& output) { return output.second.reversed; };
  if (!wiring.sliced.empty() || wiring.condition < 0 ||
      absl::c_any_of(wiring.outputs, is_reversed)) {
    return Values();
  }
  Values operands = {TripCount(layer), AsScalar(layer.builder(), layer.input(1))};
  Rewirer rewirer(body, operands);
  GraphBuilder& b = rewirer.b();
  ValueId iteration = b.Input("", {ElementType::kI64, {}});
  b.Input("", {ElementType::kBool, {}});
  rewirer.Feed(wiring.carried);
  if (wiring.iteration >= 0) {
    const TensorType& wanted = BodyInputType(body, wiring.iteration);
    if (wanted.rank() == 1) iteration = b.Add(Reshape{{1}}, {iteration});
    rewirer.SetArgument(wiring.iteration, b.ConvertTo(iteration, wanted.element));
  }
  const Values results = rewirer.CaptureAndCopy(wiring.captured);
  b.Output("", AsScalar(b, results[wiring.condition]));
  OutputCarriedAndStacked(b, wiring, results);
  Loop op;
  LOWBIT_ASSIGN_OR_RETURN(op.body, std::move(rewirer).Finish());
  return Arrange(layer.builder(), wiring, layer.Add(std::move(op), operands), true);
}

}  // namespace

absl::StatusOr<Values> ImportControlFlow(pugi::xml_node xml, const Bodies& bodies,
                                         ImportCall& layer) {
  const absl::string_view type = xml.attribute("type").value();
  if (absl::EqualsIgnoreCase(type, "If")) return ImportIf(xml, bodies, layer);
  const bool is_loop = absl::EqualsIgnoreCase(type, "Loop");
  const auto body = bodies.find("body");
  if (body == bodies.end() || !(is_loop || absl::EqualsIgnoreCase(type, "TensorIterator"))) {
    return Values();
  }
  LOWBIT_ASSIGN_OR_RETURN(const Wiring wiring,
                          ReadWiring(xml.child("port_map"), body->second, layer));
  if (!wiring.expressible) return Values();
  return (is_loop ? ImportLoop : ImportScan)(body->second.graph, wiring, layer);
}

}  // namespace lowbit::openvino
