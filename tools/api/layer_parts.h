// The nodes that belong with a MatMul or convolution, however a format spells them.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "lowbit/kernels/evaluator.h"

namespace lowbit {

struct OperandParts {
  ValueId value = kNoValue;
  bool is_weights = false;  // Whether it depends on no input.
  bool transposed = false;
  bool holds_codes = false;  // Whether the layer reads it without its scale.
  ValueId codes = kNoValue;  // The nearest integers that it is decoded from.
  std::optional<NodeId> quantizer;
  std::vector<NodeId> copies;  // Between the quantizer and the layer, such as Reshape and MaxPool.
  // A constant factor just above those. SmoothQuant and AWQ add one, and undo it in the weights.
  std::optional<NodeId> factor;
};

// A layer's result, or what elementwise ops and quantizers have made of it.
struct LayerResult {
  ValueId value = kNoValue;
  bool linear = true;               // Whether only a bias, a scale or a BatchNorm came before.
  int activations = 0;              // How many other ops did, apart from quantizers.
  std::optional<NodeId> quantizer;  // The last that did.
  bool holds_codes = false;         // Those of that quantizer, which nothing decodes.
};

struct LayerParts {
  NodeId node{};
  std::array<OperandParts, 2> operands;
  std::vector<LayerResult> results;  // In order, and only those in the units of the float model.
  // How many of them come before the quantizer of another layer's input.
  size_t own_results = 0;
};

// The codes of a Quantize, which a Clamp after it may narrow.
Interval CodesAfterClamp(const Graph& graph, NodeId quantize);

// The layers of a graph, in order, without those in bodies.
std::vector<LayerParts> FindLayerParts(const Graph& graph);

// For each layer of `a`, the position of the same layer in `b`. Weights decide, then names, then
// the order.
absl::StatusOr<std::vector<std::optional<size_t>>> FindPartners(
    const Graph& a, absl::Span<const LayerParts> a_layers, const Graph& b,
    absl::Span<const LayerParts> b_layers, const Evaluator& evaluator);

// Computes a few values of a graph from others that are given. The tensors may be lazy.
class Replay {
 public:
  Replay(const Graph& graph, const Evaluator& evaluator) : graph_(graph), evaluator_(evaluator) {}

  void Set(ValueId value, Tensor tensor) { known_[value] = std::move(tensor); }
  // Makes `node` hand its first operand on.
  void Skip(NodeId node) { skipped_.push_back(node); }

  // Null for kNoValue. Fails if it needs an input of the graph.
  absl::StatusOr<Tensor> Get(ValueId value, int depth = 0);

 private:
  const Graph& graph_;
  const Evaluator& evaluator_;
  absl::flat_hash_map<ValueId, Tensor> known_;
  std::vector<NodeId> skipped_;
};

}  // namespace lowbit
