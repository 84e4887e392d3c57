// Ops with bodies, as in ONNX. Captured values follow the operands listed here.
#pragma once

#include "lowbit/ir/op.h"

namespace lowbit {

// (condition) -> the results of one body.
struct If {
  static constexpr absl::string_view kName = "if";

  Body then_body;
  Body else_body;

  FieldList Fields();
  absl::StatusOr<ResultTypes> Infer(const Operands& in) const;
};

// ([trips], [condition], carried...) -> (carried..., stacked...). The body maps
// (iteration, condition, carried...) to (condition, carried..., stacked...).
struct Loop {
  static constexpr absl::string_view kName = "loop";

  Body body;

  FieldList Fields();
  absl::StatusOr<ResultTypes> Infer(const Operands& in) const;
};

// (carried..., scanned...) -> (carried..., stacked...). Empty lists mean axis 0, forwards.
struct Scan {
  static constexpr absl::string_view kName = "scan";

  Body body;
  int64_t scanned_count = 1;
  Ints input_axes;
  Ints input_reversed;
  Ints output_axes;
  Ints output_reversed;

  FieldList Fields();
  absl::StatusOr<ResultTypes> Infer(const Operands& in) const;
};

void AddControlFlowOps(OpRegistry& registry);

}  // namespace lowbit
