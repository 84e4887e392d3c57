// Matrix products and convolutions.
#include "absl/algorithm/container.h"
#include "lowbit/ir/formats/openvino/layer_builder.h"
#include "lowbit/ir/ops/contraction.h"
#include "lowbit/ir/ops/expansion.h"
#include "lowbit/ir/ops/inference.h"
#include "lowbit/ir/ops/reshaping.h"
#include "lowbit/ir/ops/slicing.h"

namespace lowbit::openvino {
namespace {

// Whether both operands have the type of the result, and nothing follows them.
bool IsPlain(const ExportCall& call) {
  const auto fits = [&](int port) {
    return call.element(port) == call.types[0].element ||
           call.element(port) == ElementType::kUnknown;
  };
  return call.inputs.size() == 2 && fits(0) && fits(1);
}

// OpenVINO fuses a scale that follows a product with a vector along the wrong axis.
Values ExportWithVector(MatMul op, const ExportCall& call, int port) {
  Values inputs(call.inputs.begin(), call.inputs.end());
  inputs[port] = call.b.Add(Unsqueeze{{port}}, {inputs[port]});
  (port == 0 ? op.transpose_a : op.transpose_b) = false;
  return {call.b.Add(Squeeze{Ints{port - 2}}, {call.b.Add(op, inputs)})};
}

Values ExportMatMul(const MatMul& op, const ExportCall& call) {
  for (const int port : {1, 0}) {
    if (call.shape(port).rank() == 1 && call.shape(1 - port).ranked()) {
      return ExportWithVector(op, call, port);
    }
  }
  // With unknown extents, its kernel for weights of rank 3 crashes.
  if (call.shape(1).rank() == 3 && call.shape(1).is_static() && call.types[0].shape.rank() == 3 &&
      !call.shape(0).is_static()) {
    Values inputs(call.inputs.begin(), call.inputs.end());
    for (const int port : {0, 1}) {
      inputs[port] =
          call.b.Add(Unsqueeze{AxisRange(0, 4 - call.shape(port).rank())}, {inputs[port]});
    }
    return {call.b.Add(Squeeze{Ints{0}}, {call.b.Add(op, inputs)})};
  }
  if (!IsPlain(call)) return ExportIntegerLayer(op, call);
  return call.Emit("MatMul", 1, call.inputs,
                   {{"transpose_a", Flag(op.transpose_a)}, {"transpose_b", Flag(op.transpose_b)}});
}

ValueId Grouped(LayerBuilder& b, ValueId weights, int64_t groups) {
  const Shape shape = b.shape(weights);
  if (std::optional<Ints> extents = shape.extents()) {
    extents->front() /= groups;
    extents->insert(extents->begin(), groups);
    return b.Add(Reshape{.shape = *extents, .zero_copies = false}, {weights});
  }
  const ValueId rest = b.Add(ShapeOf{.start = 1}, {weights});
  return b.Add(Reshape(), {weights, b.Add(Concat(), {b.List({groups, -1}), rest})});
}

// OpenVINO's deconvolution places automatic pads by other rules, and takes none that are negative.
Values ExportWithResolvedPads(const Convolution& op, const ExportCall& call) {
  const std::optional<WindowAxes> axes = op.Geometry(call.shape(0), call.shape(1));
  if (!axes) return call.Lacks("deconvolution whose padding depends on unknown extents");
  Convolution plain = {.transposed = true,
                       .window = {.strides = op.window.strides, .dilations = op.window.dilations},
                       .groups = op.groups};
  const size_t rank = axes->size() + 2;
  Ints zeros(2 * rank);
  for (size_t i = 0; i < axes->size(); ++i) {
    const WindowAxis& axis = (*axes)[i];
    // Outputs number stride * input if the pads are automatic, whatever the input.
    const bool known = axis.input.known() && axis.output.known();
    const int64_t surplus =
        known ? axis.stride * axis.input.value() - axis.output.value() : int64_t{0};
    const int64_t end = surplus + axis.span() - axis.stride - axis.pad_begin;
    plain.window.pads_begin.push_back(std::max<int64_t>(axis.pad_begin, 0));
    plain.window.pads_end.push_back(std::max<int64_t>(end, 0));
    zeros[i + 2] = std::max<int64_t>(-axis.pad_begin, 0);
    zeros[rank + i + 2] = std::max<int64_t>(-end, 0);
  }
  const ValueId y = call.b.Add(plain, call.inputs);
  if (absl::c_all_of(zeros, [](int64_t count) { return count == 0; })) return {y};
  return {call.b.Add(Pad(), {y, call.b.List(zeros)})};
}

Values ExportConvolution(const Convolution& op, const ExportCall& call) {
  if (!IsPlain(call)) return ExportIntegerLayer(op, call);
  const int rank = std::max(call.shape(0).rank(), call.shape(1).rank()) - 2;
  if (rank < 1) return call.Lacks("convolution of unknown rank");
  if (op.transposed &&
      (op.window.auto_pad != Window::AutoPad::kExplicit || !op.output_extents.empty())) {
    return ExportWithResolvedPads(op, call);
  }
  Attributes attributes = WindowAttributes(op.window, rank, /*with_dilations=*/true);
  if (op.transposed) attributes.push_back({"output_padding", OrElse(op.output_padding, rank, 0)});
  const bool grouped = op.groups > 1;
  const ValueId weights = grouped ? Grouped(call.b, call.input(1), op.groups) : call.input(1);
  return call.Emit(ConvolutionType(grouped, op.transposed), 1, {call.input(0), weights},
                   std::move(attributes));
}

}  // namespace

void AddNetworkExporters(Exporters& exporters) {
  exporters.Add(ExportMatMul);
  exporters.Add(ExportConvolution);
}

}  // namespace lowbit::openvino
