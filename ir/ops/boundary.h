// Ops at the edge of a graph: inputs, outputs, constants and state.
#pragma once

#include <string>

#include "lowbit/ir/op.h"

namespace lowbit {

// An input. It goes by the name of its value.
struct Parameter {
  static constexpr absl::string_view kName = "parameter";
  static constexpr bool kPure = false;

  TensorType type;
  Tensor fallback;  // What it holds unless the caller gives a value. Usually null.

  FieldList Fields();
  absl::StatusOr<TensorType> Infer(const Operands& in) const;
};

// (value). An output. It goes by the name of its node, so no rewrite can rename it.
struct Result {
  static constexpr absl::string_view kName = "result";
  static constexpr bool kPure = false;
  static constexpr Traits kTraits = {.data = {}, .needs_reals = true};

  TensorType declared;  // What the file said. Writers add it to what was inferred, if it fits.

  FieldList Fields();
  absl::StatusOr<ResultTypes> Infer(const Operands& in) const;
};

struct Constant {
  static constexpr absl::string_view kName = "constant";

  Tensor value;

  FieldList Fields();
  absl::StatusOr<TensorType> Infer(const Operands& in) const;
};

// (initial). What the previous run wrote to `variable`, or `initial` in the first run.
struct ReadState {
  static constexpr absl::string_view kName = "read_state";
  static constexpr bool kPure = false;

  std::string variable;
  TensorType type;  // Covers every value that the variable takes. If unknown, that of `initial`.

  FieldList Fields();
  absl::StatusOr<TensorType> Infer(const Operands& in) const;
};

// (value). Stores it for the next run. Has no result.
struct WriteState {
  static constexpr absl::string_view kName = "write_state";
  static constexpr bool kPure = false;

  std::string variable;

  FieldList Fields();
  absl::StatusOr<ResultTypes> Infer(const Operands& in) const;
};

void AddBoundaryOps(OpRegistry& registry);

}  // namespace lowbit
