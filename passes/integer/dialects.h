// A graph in the ops of qonnx's tools. Those are opaque nodes, so the result is only for writing.
#pragma once

#include "lowbit/kernels/evaluator.h"

namespace lowbit {

// Quantizers become Quant, BipolarQuant, FloatQuant and Trunc.
absl::StatusOr<Graph> ToQonnx(Graph graph, const Evaluator& evaluator);

// A lowered graph as FINN's streamlining leaves one: MultiThreshold, MatMul of annotated integers,
// and convolutions as Im2Col on NHWC. A dynamic batch becomes 1, and other extents must be known.
absl::StatusOr<Graph> ToFinn(Graph graph, const Evaluator& evaluator);

}  // namespace lowbit
