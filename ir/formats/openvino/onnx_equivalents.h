// Ops that lowbit only carries, but that both ONNX and OpenVINO have. In a graph they are opaque
// ONNX ops, so that either format can write them.
#pragma once

#include "lowbit/ir/formats/openvino/layer.h"
#include "lowbit/ir/formats/openvino/layer_builder.h"
#include "lowbit/ir/ops/opaque.h"

namespace lowbit::openvino {

void AddOnnxEquivalents(Importers& importers);

// Returns no values if `op`, of ONNX's own domain, has no equivalent.
Values ExportEquivalent(const Opaque& op, const ExportCall& call);

}  // namespace lowbit::openvino
