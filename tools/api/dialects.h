// Writing ONNX for qonnx, hls4ml and FINN.
#pragma once

#include <string>

#include "lowbit/ir/formats/formats.h"
#include "lowbit/passes/pipeline.h"

namespace lowbit {

// Saves `model` with the ops of that dialect. `path` must then be an ONNX file. For kFinn the model
// should be lowered for the target `finn`. Without a `pipeline`, it makes one if it needs one.
absl::StatusOr<SaveSummary> SaveInDialect(const Model& model, const std::string& path,
                                          Dialect dialect, SaveOptions options = {},
                                          const Pipeline* pipeline = nullptr);

}  // namespace lowbit
