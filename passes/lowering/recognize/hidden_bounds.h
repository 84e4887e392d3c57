// Bounds that interval arithmetic cannot see, since they rest on two uses of one tensor.
#pragma once

#include "lowbit/ir/graph.h"

namespace lowbit {

// Bounds `value` if it scales one of these, and else gives infinite ends:
//   x / max |x|  and  (x - min x) / (max x - min x), per tensor or along any axes;
//   |x| - |x - a|, which is how PACT clamps.
Interval HiddenRange(const Graph& graph, ValueId value);

}  // namespace lowbit
