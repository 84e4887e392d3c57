// Pools, in forms whose extents the standard, its checker and ONNX Runtime agree on.
#pragma once

#include "lowbit/ir/formats/onnx/node_writer.h"

namespace lowbit::onnx {

Values WritePool(NodeWriter& writer);

}  // namespace lowbit::onnx
