// An op that lowbit does not know, carried so that it can be written back unchanged.
#pragma once

#include <string>
#include <vector>

#include "lowbit/ir/op.h"

namespace lowbit {

// The domain of OpenVINO's ops, in lowbit and in the ONNX files that it writes.
inline constexpr absl::string_view kOpenVinoDomain = "org.openvinotoolkit";

struct Opaque {
  static constexpr absl::string_view kName = "opaque";
  static constexpr bool kPure = false;
  static constexpr Traits kTraits = {.needs_reals = true};

  std::string domain;   // An ONNX domain, empty for the standard one, or kOpenVinoDomain.
  std::string type;     // The op's name there.
  int64_t version = 0;  // The operator set that gives it its meaning.
  std::vector<OpaqueAttribute> attributes;
  std::vector<TensorType> results;  // As far as the file declares them.

  FieldList Fields();
  absl::StatusOr<ResultTypes> Infer(const Operands& in) const;
};

}  // namespace lowbit
