// Whether a program that calls one graph could call another in its place.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "lowbit/ir/graph.h"

namespace lowbit {

struct Interface {
  struct Mismatch {
    std::string port;
    std::string why;
  };

  // The first difference in number, order, element types or accepted shapes.
  std::optional<Mismatch> mismatch;
  std::vector<std::string> renamed;    // Inputs and outputs that are paired by position alone.
  std::vector<std::string> unchecked;  // Inputs on which the candidate accepts more shapes.
  // For each parameter of the candidate, that of the reference. None where its fallback serves.
  std::vector<std::optional<size_t>> sources;
};

// An input with a fallback may be a constant in the other graph. Outputs pair by position.
Interface CompareInterfaces(const Graph& reference, const Graph& candidate);

}  // namespace lowbit
