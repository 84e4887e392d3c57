// The pieces that HTML reports are made of. Text is escaped here, so callers pass it as it is.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "lowbit/ir/graph.h"

namespace lowbit::html {

std::string Escape(absl::string_view text);

struct Cell {
  std::string text;
  absl::string_view style;  // "text" wraps; "good", "warn" and "bad" are colours.
};
using Row = std::vector<Cell>;

// Leaves out empty columns, and is nothing if there are no rows. If `layers` names the layer of
// each row, a click on that layer anywhere in the report shows the row.
std::string Table(absl::string_view title, const std::vector<absl::string_view>& headers,
                  const std::vector<Row>& rows, const std::vector<std::string>& layers = {});

// A dot for each layer, from left to right.
struct Plot {
  struct Tick {
    double value = 0;
    std::string label;
  };
  struct Dot {
    int position = 0;
    double value = 0;
    absl::string_view style;
    std::string layer;
    std::string tip;
  };

  absl::string_view title;
  absl::string_view explanation;
  absl::string_view quantity;  // Names the vertical axis.
  std::vector<Tick> ticks;     // From the top down. There must be two or more.
  std::vector<Dot> dots;
};
std::string Draw(const Plot& plot);

struct Drawing {
  absl::string_view title;
  const Graph& graph;
  // The name by which the table knows a layer, and a few words to put on it.
  struct Tag {
    std::string layer;
    std::string words;
  };
  std::function<Tag(NodeId)> tag;
};
// The graphs side by side, coloured by precision, with a panel for the node that is clicked.
std::string Draw(const std::vector<Drawing>& drawings);

// `body` with the styles and the script that it needs. Neither reaches the page around it.
std::string Fragment(absl::string_view body);
// One page that needs no other file.
std::string Page(absl::string_view title, absl::string_view fragment);

}  // namespace lowbit::html
