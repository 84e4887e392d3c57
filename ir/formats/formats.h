// Loading and saving models in any format.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "lowbit/ir/formats/file.h"
#include "lowbit/ir/formats/format_registry.h"
#include "lowbit/ir/graph.h"
#include "lowbit/ir/op_registry.h"

namespace lowbit {

enum class Format : uint8_t { kOnnx, kOpenVino, kText, kDot, kRegistered };

// By the extension, in any letter case: .onnx, .xml, .lowbit, .dot or one in `formats`.
absl::StatusOr<Format> FormatOf(const std::string& path, const FormatRegistry* formats = nullptr);

struct LoadOptions {
  // Initializers that stay inputs, with their value as the fallback.
  std::vector<std::string> keep_inputs;
  // Extents to pin, by the name of the input.
  std::map<std::string, Ints> input_shapes;
  // The ops that a text file may name. lowbit's own if null.
  const OpRegistry* ops = nullptr;
  // If set, gains the size of each file that is read.
  int64_t* bytes_read = nullptr;
  // With MapFile the weights are not copied, but nothing may overwrite a file while they live.
  FileReader read_file = [](const std::string& path) { return ReadFile(path); };
  const FormatRegistry* formats = nullptr;
  // Whether the ops of qonnx stay opaque, so that they are written back as they are.
  bool keep_qonnx = false;
};

struct SaveOptions {
  int threads = 0;  // One per core.
  // Whether ONNX weights go to a file of their own. Above 2 GB they always do.
  bool external_data = false;
  ProgressCallback progress;
  // Whether the model will only run on CPUs with VNNI, which need no steering around saturation.
  bool assumes_vnni = false;
  // Whether an ONNX file may hold ONNX Runtime's own operators, where they are quicker.
  bool runtime_operators = false;
  const FormatRegistry* formats = nullptr;
  // Whether an ONNX file is for qonnx's tools: it states every type, and merges no constants.
  bool for_qonnx = false;
};

struct SaveSummary {
  int64_t bytes = 0;
  std::vector<std::string> notes;
};

// Errors name the file, the node and the cause.
absl::StatusOr<Model> Load(const std::string& path, const LoadOptions& options = {});

// Fails if saving at `path` would replace a file that the model was made from, unless `path` is the
// model's own, or one of `other_inputs`, or would leave a symbolic link beside other weights.
absl::Status CheckCanSave(const Model& model, const std::string& path,
                          std::vector<std::string> other_inputs = {},
                          const FormatRegistry* formats = nullptr);

// Does that check. A failure leaves the old files whole. docs/formats.md has the details.
absl::StatusOr<SaveSummary> Save(const Model& model, const std::string& path,
                                 const SaveOptions& options = {});

}  // namespace lowbit
