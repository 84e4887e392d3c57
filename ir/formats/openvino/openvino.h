// OpenVINO IR: a graph in XML, with its constants in a .bin file beside it.
#pragma once

#include <string>

#include "lowbit/ir/formats/formats.h"

namespace lowbit {

std::string WeightsPathOf(const std::string& xml_path);

// Reads versions 10 and 11. An error in `weights` counts only if a constant needs them.
absl::StatusOr<Model> DecodeOpenVino(absl::string_view xml,
                                     const absl::StatusOr<SharedBytes>& weights,
                                     const std::string& path, const LoadOptions& options = {});

// Writes version 11. Fails, naming the node, on an op that OpenVINO cannot hold.
absl::StatusOr<EncodedModel> EncodeOpenVino(const Model& model, const std::string& path,
                                            const SaveOptions& options = {});

}  // namespace lowbit
