#include "lowbit/tools/api/graph_layout.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "absl/container/flat_hash_map.h"
#include "lowbit/ir/ops/boundary.h"
#include "lowbit/ir/ops/expansion.h"

namespace lowbit {
namespace {

void AddBoxesAndEdges(const Graph& graph, GraphLayout& layout) {
  std::vector<int> positions(graph.node_capacity(), -1);
  for (const NodeId node : graph.Order()) {
    if (graph.Match<ShapeOf>(node)) continue;
    GraphLayout::Box box = {node};
    const int position = static_cast<int>(layout.boxes.size());
    for (const ValueId input : graph.inputs(node)) {
      const int from = input == kNoValue ? -1 : positions[Index(graph.producer(input))];
      if (from < 0) continue;
      layout.edges.push_back({input, from, position});
      box.row = std::max(box.row, layout.boxes[from].row + 1);
    }
    const bool boundary =
        graph.Match<Parameter>(node) || graph.Match<Result>(node) || graph.Match<ReadState>(node);
    if (box.row == 0 && !boundary) continue;
    positions[Index(node)] = position;
    layout.boxes.push_back(box);
    layout.rows = std::max(layout.rows, box.row + 1);
  }
}

// Moves an input, and the chain of single ops below it, down to where it is first read. A cache for
// each block of a model would otherwise stand in the first row.
void SinkInputs(GraphLayout& layout) {
  std::vector<int> operands(layout.boxes.size());
  std::vector<bool> loose(layout.boxes.size(), true);
  for (const GraphLayout::Edge& edge : layout.edges) {
    loose[edge.to] = ++operands[edge.to] == 1 && loose[edge.from];
  }
  // Edges are in the order of their ends, so going back meets all users of a box before its
  // operands.
  std::vector<int> first_read(layout.boxes.size(), layout.rows);
  for (auto edge = layout.edges.rbegin(); edge != layout.edges.rend(); ++edge) {
    first_read[edge->from] = std::min(first_read[edge->from], layout.boxes[edge->to].row);
    if (loose[edge->from]) layout.boxes[edge->from].row = first_read[edge->from] - 1;
  }
}

void AssignColumns(GraphLayout& layout) {
  std::vector<std::vector<int>> rows(layout.rows);
  std::vector<std::vector<int>> sources(layout.boxes.size());
  for (size_t i = 0; i < layout.boxes.size(); ++i) rows[layout.boxes[i].row].push_back(i);
  for (const GraphLayout::Edge& edge : layout.edges) sources[edge.to].push_back(edge.from);
  for (std::vector<int>& row : rows) {
    // A box wishes for the leftmost column that an edge reaches it from, counted in halves since
    // long edges run between columns. New inputs come in at the right.
    constexpr int kRightmost = INT32_MAX;
    for (const int box : row) {
      GraphLayout::Box& to = layout.boxes[box];
      to.column = kRightmost;
      for (const int source : sources[box]) {
        const GraphLayout::Box& from = layout.boxes[source];
        to.column = std::min(to.column, 2 * from.column + (to.row > from.row + 1 ? 1 : 0));
      }
    }
    std::ranges::stable_sort(row, {}, [&](int box) { return layout.boxes[box].column; });
    int next = 0;
    for (const int box : row) {
      int& column = layout.boxes[box].column;
      // One that is alone in its row returns to the left, or the graph would drift.
      column = column == kRightmost || row.size() == 1 ? next : std::max(column / 2, next);
      next = column + 1;
    }
    layout.columns = std::max(layout.columns, next);
  }
}

// The edges of one value share a lane, which is the one that has been free the longest.
void AssignLanes(GraphLayout& layout) {
  std::vector<std::array<int, GraphLayout::kLanes>> busy_until(layout.columns);
  absl::flat_hash_map<ValueId, int> lanes;
  for (GraphLayout::Edge& edge : layout.edges) {
    const GraphLayout::Box& from = layout.boxes[edge.from];
    const int end = layout.boxes[edge.to].row;
    if (end == from.row + 1) continue;
    auto& busy = busy_until[from.column];
    edge.lane =
        lanes.try_emplace(edge.value, std::ranges::min_element(busy) - busy.begin()).first->second;
    busy[edge.lane] = std::max(busy[edge.lane], end);
  }
}

}  // namespace

GraphLayout LayOut(const Graph& graph) {
  GraphLayout layout;
  AddBoxesAndEdges(graph, layout);
  SinkInputs(layout);
  AssignColumns(layout);
  AssignLanes(layout);
  return layout;
}

}  // namespace lowbit
