#include "lowbit/passes/verify/interface.h"

#include "absl/algorithm/container.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "lowbit/ir/ops/boundary.h"

namespace lowbit {
namespace {

struct Port {
  std::string name;
  TensorType type;
  size_t index = 0;
};

using Ports = std::vector<Port>;

Ports Inputs(const Graph& graph, bool with_fallback) {
  Ports ports;
  for (size_t i = 0; i < graph.parameters().size(); ++i) {
    const NodeId node = graph.parameters()[i];
    if (static_cast<bool>(graph.Match<Parameter>(node)->fallback) != with_fallback) continue;
    ports.push_back({graph.name(graph.output(node)), graph.type(graph.output(node)), i});
  }
  return ports;
}

Ports Outputs(const Graph& graph) {
  Ports ports;
  for (const NodeId node : graph.results()) {
    ports.push_back({graph.name(node), graph.type(graph.input(node, 0)), ports.size()});
  }
  return ports;
}

const Port* Find(const Ports& ports, const std::string& name) {
  const auto found = absl::c_find_if(ports, [&](const Port& port) { return port.name == name; });
  return found == ports.end() ? nullptr : &*found;
}

std::string Names(const Ports& ports) {
  return absl::StrJoin(ports, ", ", [](std::string* out, const Port& p) { *out += p.name; });
}

// Whether every tensor that fits `shape` also fits `other`.
bool FitsWithin(const Shape& shape, const Shape& other) {
  if (!other.ranked()) return true;
  if (!shape.ranked() || shape.rank() != other.rank()) return false;
  for (int axis = 0; axis < shape.rank(); ++axis) {
    if (other[axis].known() && other[axis] != shape[axis]) return false;
  }
  return true;
}

void ComparePorts(absl::string_view kind, const Ports& first, const Ports& second,
                  Interface& interface) {
  const auto differ = [&](const std::string& port, const auto&... why) {
    if (!interface.mismatch) interface.mismatch = {port, absl::StrCat(why...)};
  };
  for (const Port& port : first) {
    if (first.size() > second.size() && !Find(second, port.name)) {
      differ(port.name, "the second graph has no such ", kind);
    }
  }
  bool same_order = first.size() == second.size();
  for (size_t i = 0; same_order && i < first.size(); ++i) {
    const Port& a = first[i];
    const Port& b = second[i];
    if (a.name != b.name) {
      same_order = !Find(second, a.name) && !Find(first, b.name);
      if (!same_order) break;
      interface.renamed.push_back(absl::StrCat(kind, " ", a.name, " with ", b.name));
    }
    const bool typed =
        a.type.element != ElementType::kUnknown && b.type.element != ElementType::kUnknown;
    // The shapes of outputs are compared as they are computed.
    const bool input = kind == "input";
    if ((typed && a.type.element != b.type.element) ||
        (input && !FitsWithin(a.type.shape, b.type.shape))) {
      differ(a.name, "this ", kind, " is ", ToString(a.type), " in the first graph, but ",
             ToString(b.type), " in the second");
    } else if (input && !FitsWithin(b.type.shape, a.type.shape)) {
      interface.unchecked.push_back(absl::StrCat("input ", a.name, " as ", ToString(b.type),
                                                 ": the first graph takes only ",
                                                 ToString(a.type)));
    }
  }
  if (same_order) return;
  differ(absl::StrCat("the ", kind, "s"), "they are (", Names(first), ") in the first graph, but (",
         Names(second), ") in the second");
}

}  // namespace

Interface CompareInterfaces(const Graph& reference, const Graph& candidate) {
  Interface interface;
  const Ports first = Inputs(reference, false);
  const Ports second = Inputs(candidate, false);
  ComparePorts("input", first, second, interface);
  ComparePorts("output", Outputs(reference), Outputs(candidate), interface);
  if (interface.mismatch) return interface;
  interface.sources.resize(candidate.parameters().size());
  for (size_t i = 0; i < first.size(); ++i) interface.sources[second[i].index] = first[i].index;
  const Ports offered = Inputs(reference, true);
  for (const Port& port : Inputs(candidate, true)) {
    if (const Port* source = Find(offered, port.name))
      interface.sources[port.index] = source->index;
  }
  return interface;
}

}  // namespace lowbit
