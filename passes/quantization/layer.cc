#include "lowbit/passes/quantization/layer.h"

#include "lowbit/ir/ops/elementwise.h"
#include "lowbit/ir/ops/inference.h"
#include "lowbit/ir/ops/reshaping.h"
#include "lowbit/passes/quantization/grid.h"
#include "lowbit/passes/quantization/refusals.h"

namespace lowbit {

std::optional<Layer> Layer::Match(const Graph& graph, NodeId node) {
  const bool plain_matmul = graph.Match<MatMul>(node) != nullptr;
  if (!plain_matmul && !graph.Match<Convolution>(node) && !graph.Match<Gemm>(node)) {
    return std::nullopt;
  }
  if (graph.inputs(node).size() > (plain_matmul ? 2U : 3U)) return std::nullopt;
  const ElementType type = graph.element(graph.output(node));
  for (const int port : {0, 1}) {
    const ElementType operand = graph.element(graph.input(node, port));
    if (IsInteger(type) || IsInteger(operand) || (IsTinyFloat(operand) && operand != type))
      return std::nullopt;
  }
  return Layer(graph, node);
}

double Layer::alpha() const {
  const auto* gemm = graph_->Match<Gemm>(node_);
  return gemm == nullptr ? 1 : gemm->alpha;
}

absl::string_view Layer::Role(int port) const {
  if (convolution() != nullptr) return port == 0 ? "input" : "weight operand";
  return port == 0 ? "left operand" : "right operand";
}

bool Layer::Transposes(int port) const {
  if (const auto* gemm = graph_->Match<Gemm>(node_)) {
    return port == 0 ? gemm->transpose_a : gemm->transpose_b;
  }
  const MatMul& matmul = *graph_->Match<MatMul>(node_);
  return port == 0 ? matmul.transpose_a : matmul.transpose_b;
}

Op Layer::Product(ElementType type) const {
  if (convolution() == nullptr) {
    return MatMul{.transpose_a = Transposes(0), .transpose_b = Transposes(1), .type = type};
  }
  Convolution typed = *convolution();
  typed.type = type;
  return typed;
}

ValueId Layer::AddProduct(Patch& patch, ElementType type, std::array<ValueId, 2> operands,
                          std::array<ValueId, 2> zeros) const {
  Values inputs = {operands[0], operands[1]};
  if (convolution() != nullptr) inputs.push_back(kNoValue);
  inputs.insert(inputs.end(), zeros.begin(), zeros.end());
  return patch.AddInPlaceOf(node_, Product(type), inputs);
}

ValueId Layer::AddBias(Patch& patch, ValueId product) const {
  ValueId bias = graph_->input(node_, 2);
  if (bias == kNoValue) return product;
  if (const auto* gemm = graph_->Match<Gemm>(node_)) {
    if (gemm->beta == 0) return product;
    if (gemm->beta != 1) {
      // In f16, neither beta nor its product with the bias would be exact.
      const ElementType real = patch.element(product);
      const ElementType working = WorkingType(real);
      bias =
          patch.Add(kMultiply, {patch.ConvertTo(bias, working), patch.Scalar(working, gemm->beta)});
      return patch.ConvertTo(patch.Add(kAdd, {patch.ConvertTo(product, working), bias}), real);
    }
  } else {
    Ints extents(shape(1).rank(), 1);
    extents[1] = output_channels();
    const Tensor* constant = graph_->constant(bias);
    bias = constant != nullptr ? patch.Constant(constant->Reshaped(extents))
                               : patch.Add(Reshape{.shape = extents, .zero_copies = false}, {bias});
  }
  return patch.Add(kAdd, {product, bias});
}

int Layer::SummedAxis(int port) const {
  if (convolution() != nullptr) return port == 1 && convolution()->transposed ? 0 : 1;
  const int rank = shape(port).rank();
  return rank - (rank == 1 || Transposes(port) == (port == 1) ? 1 : 2);
}

int64_t Layer::input_channels() const {
  return convolution()->transposed ? shape(1)[0].value()
                                   : shape(1)[1].value() * convolution()->groups;
}

int64_t Layer::output_channels() const {
  return convolution()->transposed ? shape(1)[1].value() * convolution()->groups
                                   : shape(1)[0].value();
}

Ints Layer::GroupStarts(int64_t count) const {
  const int64_t groups = convolution()->groups;
  Ints starts(count);
  for (int64_t index = 0; index < count; ++index) {
    starts[index] = index / (count / groups) * (input_channels() / groups);
  }
  return starts;
}

std::optional<Declined> Layer::CheckShapes(int port, const Param& param) const {
  if (convolution() != nullptr) {
    if (shape(1).elements().value_or(0) == 0)
      return DeclineDynamicShape("the shape of the weights");
    return std::nullopt;
  }
  // Columns are the last axis of the result, whatever the rank of the left operand.
  const bool per_column = port == 1 && shape(1).rank() == 2;
  if (param.is_scalar() || per_column || shape(1 - port).ranked()) return std::nullopt;
  return DeclineDynamicShape("the rank of an operand");
}

std::optional<int> Layer::AxisVaryingInSum(int port, const Param& param) const {
  if (param.is_scalar()) return std::nullopt;
  const int rank = shape(port).rank();
  const int summed = SummedAxis(port);
  if (convolution() == nullptr) {
    return param.VariesOn(summed, rank) ? std::optional(summed) : std::nullopt;
  }
  for (int axis = 2; axis < rank; ++axis) {
    if (param.VariesOn(axis, rank)) return axis;
  }
  if (!param.VariesOn(summed, rank)) return std::nullopt;
  // An axis that holds the channels of all groups may differ from group to group.
  const bool spans_groups = port == 0 || convolution()->transposed;
  if (spans_groups && param.Picked(summed, rank, GroupStarts(input_channels())) == param) {
    return std::nullopt;
  }
  return summed;
}

Param Layer::ToResult(int port, const Param& param) const {
  if (param.is_scalar()) return param;
  const int rank = shape(port).rank();
  if (convolution() == nullptr) {
    Ints order = AxisRange(0, rank - 2);
    const int kept = 2 * rank - 3 - SummedAxis(port);
    const bool other_is_matrix = shape(1 - port).rank() != 1;
    if (port == 1 && other_is_matrix) order.push_back(Permute::kNewAxis);
    order.push_back(kept);
    if (port == 0 && other_is_matrix) order.push_back(Permute::kNewAxis);
    return param.Permuted(order, rank);
  }
  if (port == 0) return param.Picked(1, rank, GroupStarts(output_channels()));
  Ints extents(rank - 1, 1);
  extents[0] = output_channels();
  if (!convolution()->transposed) return {extents, {param.values().begin(), param.values().end()}};
  Ints by_group(rank, 1);
  by_group[0] = convolution()->groups;
  by_group[1] = shape(1)[1].value();
  return {extents, param.Picked(0, rank, GroupStarts(by_group[0])).Expand(by_group)};
}

std::optional<WindowAxes> NetGeometry(const Convolution& op, const Shape& x, const Shape& weights) {
  std::optional<WindowAxes> window = op.Geometry(x, weights);
  for (size_t axis = 0; window && axis < op.output_padding.size(); ++axis) {
    (*window)[axis].pad_end -= op.output_padding[axis];
  }
  return window;
}

std::optional<Declined> CheckNotKept(const RuleContext& context, NodeId layer) {
  if (!context.KeepsFloat(layer)) return std::nullopt;
  return Declined{.code = "kept-float",
                  .reason = "it matches --keep-float",
                  .hint = "narrow the pattern to lower this layer"};
}

LayerOperands OperandsOfLayer(const Graph& graph, NodeId layer) {
  const auto in = [&](int port) { return graph.input(layer, port); };
  if (graph.Match<MatMul>(layer) || graph.Match<NarrowMatMul>(layer))
    return {in(0), in(1), in(2), in(3)};
  if (graph.Match<Convolution>(layer) || graph.Match<NarrowConvolution>(layer))
    return {in(0), in(1), in(3), in(4), in(2)};
  if (graph.Match<Gemm>(layer)) return {in(0), in(1)};
  using enum requantized::Port;
  return {in(kA), in(kB), in(kAZero), in(kBZero), in(kBias), /*requantized=*/true};
}

}  // namespace lowbit
