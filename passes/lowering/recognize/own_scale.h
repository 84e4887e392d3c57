// A tensor that is divided by its own extremes needs no clamp to stay in range.
#pragma once

#include "lowbit/ir/graph.h"

namespace lowbit {

// Bounds `value` if it is x / (max |x| / n) or (x - min x) / ((max x - min x) / n), per tensor or
// along any axes, in any spelling. Else its ends are infinite. Interval arithmetic cannot see this.
Interval RangeUnderOwnScale(const Graph& graph, ValueId value);

}  // namespace lowbit
