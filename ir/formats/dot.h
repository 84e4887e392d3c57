// Drawing a model with Graphviz.
#pragma once

#include <string>

#include "lowbit/ir/graph.h"

namespace lowbit {

struct Precision {
  absl::string_view meaning;
  absl::string_view colour;
};

// Colours that stay apart for colour-blind readers. The HTML reports use them too.
inline constexpr Precision kPrecisions[] = {{"integer, up to 8 bits", "#009e73"},
                                            {"wider integer", "#0072b2"},
                                            {"float, up to 16 bits", "#cc79a7"},
                                            {"wider float", "#d55e00"},
                                            {"other", "#777777"}};
const Precision& PrecisionOf(ElementType type);

// The graph and its bodies in the DOT language. An edge's colour shows its precision.
std::string PrintDot(const Model& model);

}  // namespace lowbit
