#include "lowbit/passes/rules/log.h"

#include <algorithm>
#include <cmath>

namespace lowbit {

Origin OriginOf(Origin scope, const Graph& graph, ValueId value) {
  scope.push_back(Index(graph.origin(value)));
  return scope;
}

Origin ScopeOfBody(Origin scope, const Graph& graph, NodeId node, int index) {
  if (graph.output_count(node) > 0) scope = OriginOf(std::move(scope), graph, graph.output(node));
  scope.push_back(index);
  return scope;
}

int CodesApart(double error) { return static_cast<int>(std::min(std::floor(error), 0x1p30)) + 1; }

int CodesApart(const PassLog& log) {
  int most = 0;
  for (const PassLog::Applied& applied : log.applied) {
    if (applied.unit == BoundUnit::kSteps)
      most = std::max(most, CodesApart(applied.error_bound.value_or(0)));
  }
  return most;
}

}  // namespace lowbit
