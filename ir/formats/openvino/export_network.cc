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
bool IsPlain(const Site& site) {
  const auto fits = [&](int port) {
    return site.element(port) == site.types[0].element ||
           site.element(port) == ElementType::kUnknown;
  };
  return site.inputs.size() == 2 && fits(0) && fits(1);
}

// OpenVINO fuses a scale that follows a product with a vector along the wrong axis.
Values ExportWithVector(MatMul op, const Site& site, int port) {
  Values inputs(site.inputs.begin(), site.inputs.end());
  inputs[port] = site.b.Add(Unsqueeze{{port}}, {inputs[port]});
  (port == 0 ? op.transpose_a : op.transpose_b) = false;
  return {site.b.Add(Squeeze{Ints{port - 2}}, {site.b.Add(op, inputs)})};
}

Values ExportMatMul(const MatMul& op, const Site& site) {
  for (const int port : {1, 0}) {
    if (site.shape(port).rank() == 1 && site.shape(1 - port).ranked()) {
      return ExportWithVector(op, site, port);
    }
  }
  // With unknown extents, its kernel for weights of rank 3 crashes.
  if (site.shape(1).rank() == 3 && site.shape(1).is_static() && site.types[0].shape.rank() == 3 &&
      !site.shape(0).is_static()) {
    Values inputs(site.inputs.begin(), site.inputs.end());
    for (const int port : {0, 1}) {
      inputs[port] =
          site.b.Add(Unsqueeze{AxisRange(0, 4 - site.shape(port).rank())}, {inputs[port]});
    }
    return {site.b.Add(Squeeze{Ints{0}}, {site.b.Add(op, inputs)})};
  }
  if (!IsPlain(site)) return ExportIntegerLayer(op, site);
  return site.Emit("MatMul", 1, site.inputs,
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
Values ExportWithResolvedPads(const Convolution& op, const Site& site) {
  const std::optional<WindowAxes> axes = op.Geometry(site.shape(0), site.shape(1));
  if (!axes) return site.Lacks("deconvolution whose padding depends on unknown extents");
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
  const ValueId y = site.b.Add(plain, site.inputs);
  if (absl::c_all_of(zeros, [](int64_t count) { return count == 0; })) return {y};
  return {site.b.Add(Pad(), {y, site.b.List(zeros)})};
}

Values ExportConvolution(const Convolution& op, const Site& site) {
  if (!IsPlain(site)) return ExportIntegerLayer(op, site);
  const int rank = std::max(site.shape(0).rank(), site.shape(1).rank()) - 2;
  if (rank < 1) return site.Lacks("convolution of unknown rank");
  if (op.transposed &&
      (op.window.auto_pad != Window::AutoPad::kExplicit || !op.output_extents.empty())) {
    return ExportWithResolvedPads(op, site);
  }
  Attributes attributes = WindowAttributes(op.window, rank, /*with_dilations=*/true);
  if (op.transposed) attributes.push_back({"output_padding", OrElse(op.output_padding, rank, 0)});
  const bool grouped = op.groups > 1;
  const ValueId weights = grouped ? Grouped(site.b, site.input(1), op.groups) : site.input(1);
  return site.Emit(ConvolutionType(grouped, op.transposed), 1, {site.input(0), weights},
                   std::move(attributes));
}

}  // namespace

void AddNetworkExporters(Exporters& exporters) {
  exporters.Add(ExportMatMul);
  exporters.Add(ExportConvolution);
}

}  // namespace lowbit::openvino
