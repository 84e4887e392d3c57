// Whether a layer is safe on kernels that add pairs of products in 16 bits.
#pragma once

#include "absl/functional/function_ref.h"
#include "lowbit/ir/graph.h"
#include "lowbit/passes/analysis/ranges.h"

namespace lowbit {

// Whether it multiplies u8 by i8 codes, and two of the products can add up to more than 16 bits.
bool CanSaturate(const Graph& graph, const Ranges& ranges, NodeId layer, bool depthwise_too);

}  // namespace lowbit
