// A float MatMul, Gemm or convolution, seen as one kind of thing: a sum of products, then a bias.
#pragma once

#include <array>
#include <optional>

#include "lowbit/ir/ops/contraction.h"
#include "lowbit/passes/quantization/param.h"
#include "lowbit/passes/rules/rule.h"

namespace lowbit {

// Port 0 is the left operand or the data, port 1 the right operand or the weights.
class Layer {
 public:
  // Absent unless `node` is such an op, on reals and without zero points.
  static std::optional<Layer> Match(const Graph& graph, NodeId node);

  NodeId node() const { return node_; }
  ValueId operand(int port) const { return graph_->input(node_, port); }
  ValueId output() const { return graph_->output(node_); }
  const Shape& shape(int port) const { return graph_->shape(operand(port)); }
  const Convolution* convolution() const { return graph_->Match<Convolution>(node_); }
  double alpha() const;

  // What messages call an operand.
  absl::string_view Role(int port) const;

  // The bare sum of products, as a MatMul or Convolution that sums in `type`.
  Op Product(ElementType type = ElementType::kUnknown) const;
  ValueId AddProduct(Patch& patch, ElementType type, std::array<ValueId, 2> operands,
                     std::array<ValueId, 2> zeros = {kNoValue, kNoValue}) const;
  // Adds the bias, if there is one, to a product of the layer's own type.
  ValueId AddBias(Patch& patch, ValueId product) const;

  bool Transposes(int port) const;  // Not for a convolution.
  // The summed axis of a ranked operand; for a convolution, that of its input channels.
  int SummedAxis(int port) const;

  // Declines unless shapes say enough to place a parameter of this operand.
  std::optional<Declined> CheckShapes(int port, const Param& param) const;
  // An axis along which a parameter of an operand differs among the terms of one sum.
  std::optional<int> AxisVaryingInSum(int port, const Param& param) const;
  // A parameter without such an axis, placed so that it broadcasts to the result.
  Param ToResult(int port, const Param& param) const;

 private:
  Layer(const Graph& graph, NodeId node) : graph_(&graph), node_(node) {}

  // The first input channel of each channel's group, or of the group of each output channel.
  Ints GroupStarts(int64_t count) const;
  int64_t input_channels() const;
  int64_t output_channels() const;

  const Graph* graph_;
  NodeId node_;
};

// Convolution::Geometry, with a deconvolution's output padding taken off its end pads.
std::optional<WindowAxes> NetGeometry(const Convolution& op, const Shape& x, const Shape& weights);

// Declines a layer that the user wants in float.
std::optional<Declined> CheckNotKept(const RuleContext& context, NodeId layer);

// kNoValue where the op has none.
struct LayerOperands {
  ValueId a = kNoValue;
  ValueId b = kNoValue;
  ValueId a_zero = kNoValue;
  ValueId b_zero = kNoValue;
  ValueId bias = kNoValue;   // Of a convolution.
  bool requantized = false;  // Whether the op sums in i32 and quantizes the result.
};

// `layer` must be a contraction.
LayerOperands OperandsOfLayer(const Graph& graph, NodeId layer);

}  // namespace lowbit
