// What can be said of an op that lowbit only carries.
#pragma once

#include "lowbit/ir/graph.h"

namespace lowbit {

// Whether a value may hold real numbers. One of unknown type may.
bool MayBeReal(ElementType type);

// False only if the opaque `node` takes and gives no reals, or is known to hold no matrix product
// or convolution outside its bodies.
bool MayHoldFloatLayer(const Graph& graph, NodeId node);

}  // namespace lowbit
