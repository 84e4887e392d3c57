// Places the nodes of a graph in rows and columns, in time linear in its size.
//
// A network is long and thin, so a node stands below the deepest one that it reads, and an edge
// that skips rows runs down the gap between two columns, where it can cross no node.
#pragma once

#include <vector>

#include "lowbit/ir/graph.h"

namespace lowbit {

struct GraphLayout {
  struct Box {
    NodeId node{};
    int row = 0;
    int column = 0;
  };

  struct Edge {
    ValueId value = kNoValue;
    int from = 0;  // Positions among the boxes.
    int to = 0;
    int lane = 0;  // In the gap right of the column of `from`, if it skips rows.
  };

  static constexpr int kLanes = 4;

  std::vector<Box> boxes;  // In the order of the graph.
  std::vector<Edge> edges;
  int rows = 0;
  int columns = 0;
};

// Leaves out the nodes that compute only from constants and shapes.
GraphLayout LayOut(const Graph& graph);

}  // namespace lowbit
