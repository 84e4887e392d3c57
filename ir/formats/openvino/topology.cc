#include "lowbit/ir/formats/openvino/topology.h"

#include <algorithm>
#include <optional>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"

namespace lowbit::openvino {
namespace {

// The ports on one side of every layer.
class PortTable {
 public:
  // Those of the next layer. Returns their number.
  absl::StatusOr<size_t> Add(pugi::xml_node side) {
    const size_t first = ports_.size();
    for (const pugi::xml_node port : side.children("port")) {
      LOWBIT_ASSIGN_OR_RETURN(const int64_t id, ReadId(port, "id"));
      ports_.push_back({id, static_cast<int>(ports_.size() - first)});
    }
    ends_.push_back(ports_.size());
    const absl::Span<Port> own = absl::MakeSpan(ports_).subspan(first);
    std::ranges::sort(own, {}, &Port::id);
    const auto* repeated = std::ranges::adjacent_find(own, {}, &Port::id);
    if (repeated != own.end()) return Invalid("two ports have the id ", repeated->id);
    return own.size();
  }

  // The position of a port, by its layer's position and its own id.
  std::optional<int> Find(int layer, int64_t id) const {
    const Port* end = ports_.data() + ends_[layer + 1];
    const Port* port =
        std::ranges::lower_bound(ports_.data() + ends_[layer], end, id, {}, &Port::id);
    return port != end && port->id == id ? std::optional(port->position) : std::nullopt;
  }

 private:
  struct Port {
    int64_t id;
    int position;
  };

  std::vector<Port> ports_;
  std::vector<size_t> ends_ = {0};
};

struct Ports {
  PortTable inputs;
  PortTable outputs;
};

absl::Status AddLayer(Topology& topology, Ports& ports) {
  const int index = static_cast<int>(topology.layers.size()) - 1;
  LinkedLayer& layer = topology.layers.back();
  LOWBIT_ASSIGN_OR_RETURN(layer.id, ReadId(layer.xml, "id"));
  if (!topology.by_id.emplace(layer.id, index).second) {
    return Invalid("another layer has its id, ", layer.id);
  }
  LOWBIT_ASSIGN_OR_RETURN(const size_t inputs, ports.inputs.Add(layer.xml.child("input")));
  layer.inputs.resize(inputs);
  const pugi::xml_node outputs = layer.xml.child("output");
  LOWBIT_RETURN_IF_ERROR(ports.outputs.Add(outputs).status());
  for (const pugi::xml_node port : outputs.children("port")) layer.outputs.push_back(port);
  layer.used.resize(layer.outputs.size());
  return absl::OkStatus();
}

absl::StatusOr<Source> FindEnd(const Topology& topology, const PortTable& ports,
                               pugi::xml_node edge, const char* layer_key, const char* port_key) {
  LOWBIT_ASSIGN_OR_RETURN(const int64_t layer_id, ReadId(edge, layer_key));
  LOWBIT_ASSIGN_OR_RETURN(const int64_t port_id, ReadId(edge, port_key));
  const auto layer = topology.by_id.find(layer_id);
  if (layer == topology.by_id.end()) {
    return Invalid("an edge has ", layer_key, " ", layer_id, ", but no layer has that id");
  }
  const std::optional<int> port = ports.Find(layer->second, port_id);
  if (!port) {
    return Invalid("an edge has ", port_key, " ", port_id, ", but ",
                   topology.layers[layer->second].Describe(), " has no such port");
  }
  return Source{layer->second, *port};
}

absl::Status AddEdge(Topology& topology, const Ports& ports, pugi::xml_node edge) {
  LOWBIT_ASSIGN_OR_RETURN(const Source from,
                          FindEnd(topology, ports.outputs, edge, "from-layer", "from-port"));
  LOWBIT_ASSIGN_OR_RETURN(const Source to,
                          FindEnd(topology, ports.inputs, edge, "to-layer", "to-port"));
  LinkedLayer& reader = topology.layers[to.layer];
  if (reader.inputs[to.port].layer >= 0) {
    return Invalid(reader.Describe(), ": two edges lead to input ", to.port);
  }
  reader.inputs[to.port] = from;
  topology.layers[from.layer].used[from.port] = true;
  return absl::OkStatus();
}

enum class Visit : uint8_t { kNotYet, kOnPath, kDone };

absl::Status AppendNeeded(Topology& topology, int root, std::vector<Visit>& visits) {
  if (visits[root] == Visit::kDone) return absl::OkStatus();
  std::vector<Source> path = {{root, 0}};  // Each layer on it, with the next input to follow.
  visits[root] = Visit::kOnPath;
  while (!path.empty()) {
    const auto [index, port] = path.back();
    const LinkedLayer& layer = topology.layers[index];
    if (port == std::ssize(layer.inputs)) {
      visits[index] = Visit::kDone;
      topology.order.push_back(index);
      path.pop_back();
      continue;
    }
    ++path.back().port;
    const int next = layer.inputs[port].layer;
    if (next < 0) return Invalid(layer.Describe(), ": no edge leads to input ", port);
    if (visits[next] == Visit::kOnPath) return Invalid(layer.Describe(), " is part of a cycle");
    if (visits[next] == Visit::kDone) continue;
    visits[next] = Visit::kOnPath;
    path.push_back({next, 0});
  }
  return absl::OkStatus();
}

}  // namespace

bool LinkedLayer::Is(absl::string_view wanted) const {
  return absl::EqualsIgnoreCase(type, wanted);
}

std::string LinkedLayer::Describe() const {
  return absl::StrCat("layer '", name(), "' (", type, ")");
}

absl::StatusOr<int64_t> ReadId(pugi::xml_node element, const char* attribute) {
  const char* text = element.attribute(attribute).value();
  if (int64_t id = 0; absl::SimpleAtoi(text, &id)) return id;
  return Invalid("the ", attribute, " of a <", element.name(), "> is '", text,
                 "'; expected an integer");
}

absl::StatusOr<Topology> ReadTopology(pugi::xml_node graph) {
  if (graph.child("layers").empty()) return Invalid("<", graph.name(), "> holds no <layers>");
  Topology topology;
  Ports ports;
  for (const pugi::xml_node xml : graph.child("layers").children("layer")) {
    topology.layers.push_back({.xml = xml, .type = xml.attribute("type").value()});
    if (const absl::Status status = AddLayer(topology, ports); !status.ok()) {
      return Within(topology.layers.back().Describe(), status);
    }
  }
  for (const pugi::xml_node edge : graph.child("edges").children("edge")) {
    LOWBIT_RETURN_IF_ERROR(AddEdge(topology, ports, edge));
  }
  std::vector<Visit> visits(topology.layers.size());
  for (const absl::string_view type : {"Parameter", "Result", "Assign"}) {
    for (int index = 0; index < std::ssize(topology.layers); ++index) {
      if (!topology.layers[index].Is(type)) continue;
      LOWBIT_RETURN_IF_ERROR(AppendNeeded(topology, index, visits));
    }
  }
  return topology;
}

}  // namespace lowbit::openvino
