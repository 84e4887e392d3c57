// Matrix products and convolutions.
#include "absl/algorithm/container.h"
#include "lowbit/ir/formats/openvino/layer_builder.h"
#include "lowbit/ir/ops/contraction.h"
#include "lowbit/ir/ops/expansion.h"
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

// OpenVINO takes such a matrix for compressed weights, and then misreads the scale.
bool IsScaledAlongTheSum(const LayerBuilder& b, ValueId weights, bool transposed) {
  if (b.shape(weights).rank() != 2) return false;
  const Shape scale = b.shape(b.OperandOf(weights, "Multiply", 1));
  const int axis = scale.rank() - (transposed ? 1 : 2);
  return axis >= 0 && scale[axis] != 1;
}

Values ExportMatMul(const MatMul& op, const Site& site) {
  if (!IsPlain(site)) return {};
  // OpenVINO fuses a scale that follows a product with a vector along the wrong axis.
  if (site.shape(1).rank() == 1 && site.shape(0).rank() >= 2) {
    const ValueId column = site.b.Add(Unsqueeze{{1}}, {site.input(1)});
    return {site.b.Add(Squeeze{Ints{-1}},
                       {site.b.Add(MatMul{op.transpose_a}, {site.input(0), column})})};
  }
  ValueId weights = site.input(1);
  if (IsScaledAlongTheSum(site.b, weights, op.transpose_b)) {
    weights = site.b.Add(kMaximum, {weights, weights});
  }
  return site.Emit("MatMul", 1, {site.input(0), weights},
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
  if (!IsPlain(site)) return {};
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
