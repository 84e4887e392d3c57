// What a caller adds to the formats: files of its own kind, and its ops in ONNX and OpenVINO IR.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "lowbit/ir/formats/file.h"
#include "lowbit/ir/graph.h"

namespace lowbit {

struct LoadOptions;
struct Opaque;
struct SaveOptions;

// A model as the files that will hold it, the main one last.
struct EncodedModel {
  std::vector<FileContents> files;
  std::vector<std::string> notes;  // What the user should know, such as a raised operator set.
};

// A kind of file. Either function may be empty.
struct FileFormat {
  std::string extension;    // With its dot.
  std::string description;  // For messages, such as "an ONNX model".
  std::function<absl::StatusOr<Model>(const SharedBytes&, const std::string& path,
                                      const LoadOptions&)>
      decode;
  std::function<absl::StatusOr<EncodedModel>(const Model&, const std::string& path,
                                             const SaveOptions&)>
      encode;
};

// An op that lowbit would otherwise only carry. Operands keep their order, and attributes are the
// op's fields of the same names: numbers, flags, text, enums by name and lists of numbers.
struct OpMapping {
  std::string domain;  // An ONNX domain, or kOpenVinoDomain for a layer of an IR.
  std::string type;
  Op prototype;         // With the default attributes.
  int64_t version = 1;  // The operator set that is written.
};

struct FormatRegistry {
  std::vector<FileFormat> files;  // These come before lowbit's own.
  std::vector<OpMapping> mappings;
};

// The op that `registry`, which may be null, maps `node` to. Else `node` itself, also if it has an
// attribute that the op lacks.
absl::StatusOr<Op> ReadMapped(const FormatRegistry* registry, Opaque node);

// Calls `encode` on `model` with each mapped op as an opaque node of ONNX, or else of an IR.
absl::StatusOr<EncodedModel> EncodeMapped(
    const FormatRegistry* registry, const Model& model, bool for_onnx,
    absl::FunctionRef<absl::StatusOr<EncodedModel>(const Model&)> encode);

}  // namespace lowbit
