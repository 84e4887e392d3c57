// What must hold of any model that a reader accepts.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <iostream>
#include <string>

#include "lowbit/ir/formats/dot.h"
#include "lowbit/ir/formats/onnx/onnx.h"
#include "lowbit/ir/formats/openvino/openvino.h"
#include "lowbit/ir/formats/text/text.h"
#include "lowbit/passes/quantization/param.h"

namespace lowbit {

inline absl::string_view AsText(const uint8_t* data, size_t size) {
  return {reinterpret_cast<const char*>(data), size};
}

// Its text reads back to the same text, and every writer returns, if only with an error.
inline void CheckModel(const absl::StatusOr<Model>& model) {
  if (!model.ok()) return;
  const std::string text = PrintGraph(model->graph);
  const absl::StatusOr<Graph> again = ParseGraph(text);
  if (!again.ok() || PrintGraph(*again) != text) {
    std::cerr << text << (again.ok() ? PrintGraph(*again) : again.status().ToString()) << '\n';
    std::abort();
  }
  EncodeOnnx(*model, "model.onnx").IgnoreError();
  EncodeOpenVino(*model, "model.xml").IgnoreError();
  PrintDot(*model);
}

}  // namespace lowbit
