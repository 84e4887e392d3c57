// The ONNX format.
#pragma once

#include "lowbit/ir/formats/formats.h"

namespace lowbit {

// In a model's metadata, if its file held ops of qonnx.
inline constexpr absl::string_view kFromQonnxKey = "onnx:qonnx";
// With SaveOptions::for_qonnx, a node's metadata under such keys annotates its first result.
inline constexpr absl::string_view kAnnotationPrefix = "onnx:annotation:";

// External data is looked for beside `path`. With an empty path there may be none.
absl::StatusOr<Model> DecodeOnnx(const SharedBytes& file, const std::string& path,
                                 const LoadOptions& options = {});

absl::StatusOr<EncodedModel> EncodeOnnx(const Model& model, const std::string& path,
                                        const SaveOptions& options = {});

}  // namespace lowbit
