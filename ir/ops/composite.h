// An op of ONNX or ONNX Runtime that is defined by its decomposition. It keeps its own name and
// attributes, so that a runtime gets its fused form back.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "lowbit/ir/graph.h"
#include "lowbit/ir/ops/opaque.h"

namespace lowbit {

inline constexpr absl::string_view kMicrosoftDomain = "com.microsoft";

// Operands are those of the source op. Infer fails, with the cause, on a form that the
// decomposition lacks, and on any attribute or operand that it does not read.
struct Composite {
  static constexpr absl::string_view kName = "composite";

  std::string domain;
  std::string type;
  int64_t version = 1;  // The operator set that gives it its meaning.
  std::vector<OpaqueAttribute> attributes;
  Ints outputs = {0};  // Which outputs of the source op the results are, in ascending order.

  // Whether some form of the op has a decomposition.
  static bool Knows(absl::string_view domain, absl::string_view type);

  // The same node as one that is only carried. `results` are the types of its results.
  Opaque AsOpaque(absl::Span<const TensorType> results) const;
  // The decomposition as a graph, with a parameter for each operand that is there and not constant.
  absl::StatusOr<Graph> Expand(const Operands& in) const;

  // The operands that hold 8-bit weights for u8 data, each with that of its zero point.
  struct WeightPorts {
    int codes;
    int zero;
  };
  std::vector<WeightPorts> ByteWeights() const;

  FieldList Fields();
  absl::StatusOr<ResultTypes> Infer(const Operands& in) const;
  absl::StatusOr<Values> Decompose(Builder& builder, ValueSpan inputs) const;
};

// Why an opaque node is no Composite. Empty if no form of its op is one.
std::string WhyOpaque(const Opaque& op, const Operands& in);

// A copy of `graph` in which all composites are decomposed, in its bodies too. Absent if it has
// none.
std::optional<Graph> WithoutComposites(const Graph& graph);

}  // namespace lowbit
