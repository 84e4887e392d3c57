#include "lowbit/passes/fingerprint.h"

#include <vector>

#include "absl/hash/hash.h"

namespace lowbit {
namespace {

// Scales, zero points and limits are small. Reading weights would cost more than the rewrites.
absl::string_view ParameterBytes(const Tensor* tensor) {
  constexpr int64_t kMostBytes = 16 << 10;
  if (tensor == nullptr || tensor->data() == nullptr || tensor->byte_size() > kMostBytes) return {};
  return {reinterpret_cast<const char*>(tensor->data()), static_cast<size_t>(tensor->byte_size())};
}

}  // namespace

size_t Fingerprint(const Graph& graph) {
  std::vector<int> positions(graph.value_capacity());
  int next = 0;
  size_t hash = 0;
  for (const NodeId node : graph.Order()) {
    hash = absl::HashOf(hash, graph.op(node).name(), graph.name(node));
    for (const ValueId input : graph.inputs(node)) {
      hash = absl::HashOf(hash, input == kNoValue ? -1 : positions[Index(input)]);
    }
    for (const ValueId value : graph.outputs(node)) {
      positions[Index(value)] = next++;
      hash = absl::HashOf(hash, graph.element(value), graph.shape(value).rank(), graph.name(value),
                          ParameterBytes(graph.constant(value)));
    }
    if (graph.inputs(node).empty()) continue;
    for (const Body& body : graph.op(node).bodies()) {
      hash = absl::HashOf(hash, Fingerprint(*body.graph));
    }
  }
  return hash;
}

}  // namespace lowbit
