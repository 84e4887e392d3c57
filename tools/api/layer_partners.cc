// Finds the same layer in two graphs.
#include <cmath>
#include <map>
#include <tuple>

#include "absl/algorithm/container.h"
#include "lowbit/ir/ops/contraction.h"
#include "lowbit/passes/analysis/array.h"
#include "lowbit/passes/quantization/layer.h"
#include "lowbit/tools/api/layer_parts.h"

namespace lowbit {
namespace {

// A few weights of a few output channels. A folded BatchNorm scales each channel, and quantization
// adds noise, but neither turns a channel far from its direction.
struct WeightSketch {
  static constexpr int64_t kRows = 8;
  static constexpr int64_t kColumns = 48;

  // Only layers of one kind can be partners: convolution or not, output channels, and weights.
  std::tuple<bool, int64_t, int64_t> kind;
  std::vector<std::vector<double>> rows;
  std::string name;
};

int ChannelAxisOfWeights(const Op& op, const OperandParts& weights, int port, int rank) {
  if (const auto* convolution = op.As<Convolution>()) return convolution->transposed ? 1 : 0;
  return std::max(0, rank - (weights.transposed == (port == 1) ? 2 : 1));
}

absl::StatusOr<WeightSketch> SketchWeights(const Graph& graph, const LayerParts& layer,
                                           const Evaluator& evaluator) {
  const Op& op = graph.op(layer.node);
  WeightSketch sketch = {.kind = {op.As<Convolution>() != nullptr, 0, 0},
                         .name = graph.Label(layer.node)};
  const int port = layer.operands[1].is_weights ? 1 : 0;
  if (!layer.operands[port].is_weights) return sketch;
  Replay replay(graph, evaluator);
  const auto reals = [&](ValueId value) {
    return Array(evaluator, replay.Get(value)).As(ElementType::kF32);
  };
  const LayerOperands operands = OperandsOfLayer(graph, layer.node);
  const Array centered = port == 0 ? reals(operands.a) - reals(operands.a_zero)
                                   : reals(operands.b) - reals(operands.b_zero);
  if (absl::IsUnimplemented(centered.tensor().status())) return sketch;
  LOWBIT_ASSIGN_OR_RETURN(const Tensor weights, centered.tensor());
  if (weights.size() == 0) return sketch;

  const int axis = ChannelAxisOfWeights(op, layer.operands[port], port, weights.rank());
  const int64_t channels = weights.extents()[axis];
  const int64_t inner = ElementCount(IntSpan(weights.extents()).subspan(axis + 1));
  const int64_t length = weights.size() / channels;
  sketch.kind = {op.As<Convolution>() != nullptr, channels, length};
  const int64_t rows = std::min(channels, WeightSketch::kRows);
  const int64_t columns = std::min(length, WeightSketch::kColumns);
  for (int64_t row = 0; row < rows; ++row) {
    std::vector<double>& values = sketch.rows.emplace_back();
    for (int64_t column = 0; column < columns; ++column) {
      const int64_t at = column * length / columns;
      values.push_back(
          weights.Real((at / inner * channels + row * channels / rows) * inner + at % inner));
    }
  }
  return sketch;
}

// The mean size of the cosine between their channels, from 0 to 1.
double Likeness(const WeightSketch& a, const WeightSketch& b) {
  double sum = 0;
  int counted = 0;
  for (size_t row = 0; row < a.rows.size(); ++row) {
    const auto dot = [row](const WeightSketch& x, const WeightSketch& y) {
      return absl::c_inner_product(x.rows[row], y.rows[row], 0.0);
    };
    const double lengths = std::sqrt(dot(a, a) * dot(b, b));
    if (!(lengths > 0)) continue;
    sum += std::abs(dot(a, b)) / lengths;
    ++counted;
  }
  return counted == 0 ? 0 : sum / counted;
}

// The layers of one kind that have no partner yet, by their positions.
struct Unpaired {
  std::vector<size_t> a;
  std::vector<size_t> b;
};

}  // namespace

absl::StatusOr<std::vector<std::optional<size_t>>> FindPartners(
    const Graph& a, absl::Span<const LayerParts> a_layers, const Graph& b,
    absl::Span<const LayerParts> b_layers, const Evaluator& evaluator) {
  std::vector<WeightSketch> as;
  std::vector<WeightSketch> bs;
  std::map<decltype(WeightSketch::kind), Unpaired> kinds;
  for (const LayerParts& layer : a_layers) {
    LOWBIT_ASSIGN_OR_RETURN(as.emplace_back(), SketchWeights(a, layer, evaluator));
    kinds[as.back().kind].a.push_back(as.size() - 1);
  }
  for (const LayerParts& layer : b_layers) {
    LOWBIT_ASSIGN_OR_RETURN(bs.emplace_back(), SketchWeights(b, layer, evaluator));
    kinds[bs.back().kind].b.push_back(bs.size() - 1);
  }

  std::vector<std::optional<size_t>> partners(as.size());
  for (auto& entry : kinds) {
    Unpaired& open = entry.second;
    const auto pair_where =
        [&](absl::FunctionRef<bool(const WeightSketch&, const WeightSketch&)> same) {
          std::erase_if(open.a, [&](size_t i) {
            const auto found =
                absl::c_find_if(open.b, [&](size_t j) { return same(as[i], bs[j]); });
            if (found == open.b.end()) return false;
            partners[i] = *found;
            open.b.erase(found);
            return true;
          });
        };
    // The surest pairs go first, so that they leave less to choose from.
    for (const double least : {0.98, 0.85, 0.6}) {
      pair_where([&](auto& x, auto& y) { return x.name == y.name && Likeness(x, y) > least; });
      pair_where([&](auto& x, auto& y) { return Likeness(x, y) > least; });
    }
    pair_where([](auto& x, auto& y) { return x.name == y.name; });
    if (open.a.size() == open.b.size()) pair_where([](auto& /*x*/, auto& /*y*/) { return true; });
  }
  return partners;
}

}  // namespace lowbit
