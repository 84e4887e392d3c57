#include "lowbit/passes/lowering/choose/regions.h"

namespace lowbit {

Regions::Regions(const RuleContext& context) : parents_(context.graph.value_capacity()) {
  const Graph& graph = context.graph;
  for (int index = 0; index < graph.value_capacity(); ++index) parents_[index] = ValueId{index};
  for (int index = 0; index < graph.node_capacity(); ++index) {
    const NodeId node{index};
    if (!graph.contains(node) || !graph.op(node).preserves_codes() ||
        context.target.port(graph.op(node).name(), 0).types.empty()) {
      continue;
    }
    const ValueId first = graph.output(node);
    const PortMask data = graph.op(node).traits().data;
    for (int port = 0; port < std::ssize(graph.inputs(node)); ++port) {
      const ValueId value = graph.input(node, port);
      if (data.contains(port) && graph.constant(value) == nullptr) Join(value, first);
    }
    for (const ValueId value : graph.outputs(node)) {
      if (graph.element(value) == graph.element(first)) Join(value, first);
    }
  }
}

ValueId Regions::Find(ValueId value) {
  while (parents_[Index(value)] != value) {
    ValueId& parent = parents_[Index(value)];
    parent = parents_[Index(parent)];
    value = parent;
  }
  return value;
}

}  // namespace lowbit
