// Tells cheaply whether rewrites have left a graph as it was.
#pragma once

#include <cstddef>

#include "lowbit/ir/graph.h"

namespace lowbit {

// A hash of the ops, edges, types, names and parameters of a graph and its bodies. It does not
// depend on ids, and leaves out attributes and the elements of weights. Valid within one process.
size_t Fingerprint(const Graph& graph);

}  // namespace lowbit
