#include "lowbit/tools/api/layer_parts.h"

#include "absl/algorithm/container.h"
#include "absl/container/flat_hash_set.h"
#include "lowbit/ir/ops/boundary.h"
#include "lowbit/ir/ops/contraction.h"
#include "lowbit/ir/ops/elementwise.h"
#include "lowbit/ir/ops/normalization.h"
#include "lowbit/ir/ops/quantization.h"
#include "lowbit/passes/quantization/param.h"

namespace lowbit {
namespace {

bool RoundsToGrid(const Op& op) {
  return op.As<Quantize>() || op.As<FakeQuantize>() || op.As<FakeConvert>() ||
         op.As<DynamicQuantize>();
}

bool AppliesFactor(const Op& op) { return op.Is(kMultiply) || op.Is(kDivide); }

bool AppliesScale(const Op& op) {
  return AppliesFactor(op) || op.As<Dequantize>() || op.As<ScaleShift>();
}

bool AppliesBias(const Op& op) { return op.Is(kAdd) || op.Is(kSubtract) || op.As<BatchNorm>(); }

bool TransposesOperand(const Op& op, int port) {
  if (const auto* gemm = op.As<Gemm>()) return port == 0 ? gemm->transpose_a : gemm->transpose_b;
  const auto* matmul = op.As<MatMul>();
  return matmul != nullptr && (port == 0 ? matmul->transpose_a : matmul->transpose_b);
}

class PartFinder {
 public:
  explicit PartFinder(const Graph& graph) : graph_(graph), varies_(graph.node_capacity()) {}

  std::vector<LayerParts> Find() {
    std::vector<LayerParts> layers;
    for (const NodeId node : graph_.Order()) {
      varies_[Index(node)] =
          graph_.Match<Parameter>(node) || graph_.Match<ReadState>(node) ||
          absl::c_any_of(graph_.inputs(node), [&](ValueId v) { return Varies(v); });
      if (!IsContraction(graph_.op(node)) || !varies_[Index(node)]) continue;
      layers.push_back({node, {OperandOf(node, 0), OperandOf(node, 1)}});
      for (const OperandParts& operand : layers.back().operands) {
        if (operand.quantizer) Claim(*operand.quantizer);
        if (operand.factor) factors_.insert(*operand.factor);
      }
    }
    for (LayerParts& layer : layers) FollowResult(layer);
    return layers;
  }

 private:
  bool Varies(ValueId value) const {
    return value != kNoValue && varies_[Index(graph_.producer(value))];
  }

  // Whether each element of `value` is one of its first operand. Files for OpenVINO hold max(x, x).
  bool OnlyPicks(ValueId value) const {
    const Traits traits = graph_.op(value).traits();
    return traits.selects && (traits.elementwise ? graph_.input(value, 0) == graph_.input(value, 1)
                                                 : traits.data == PortMask{0});
  }

  // Whether it is integers, at most converted, moved or less a zero point.
  bool HoldsCodes(ValueId value) const {
    for (; !IsInteger(graph_.element(value)); value = graph_.input(value, 0)) {
      const Op& op = graph_.op(value);
      if (op.As<Quantize>()) return true;
      if (!op.As<Convert>() && !op.Is(kSubtract) && !OnlyPicks(value)) return false;
    }
    return true;
  }

  bool Decodes(ValueId value) const {
    const Op& op = graph_.op(value);
    if (op.As<Dequantize>() || op.As<Convert>()) return true;
    const bool arithmetic =
        AppliesScale(op) || op.Is(kSubtract) || op.As<Clamp>() || op.As<ShiftCodes>();
    return arithmetic && HoldsCodes(graph_.input(value, 0));
  }

  // Quantizers repeat a grid after each op that only picks. The first is the one that rounds.
  void Claim(NodeId quantizer) {
    const auto same = [&](ValueId a, ValueId b) {
      return a == b || (Param::Of(graph_, a) && Param::Of(graph_, a) == Param::Of(graph_, b));
    };
    while (claimed_.insert(quantizer).second) {
      ValueId value = graph_.input(quantizer, 0);
      while (OnlyPicks(value) || Decodes(value)) value = graph_.input(value, 0);
      const NodeId above = graph_.producer(value);
      if (!RoundsToGrid(graph_.op(above)) ||
          !std::ranges::equal(graph_.inputs(above).subspan(1), graph_.inputs(quantizer).subspan(1),
                              same) ||
          LevelCount(above) != LevelCount(quantizer)) {
        return;
      }
      quantizer = above;
    }
  }

  double LevelCount(NodeId quantizer) const {
    if (const auto* fake = graph_.Match<FakeQuantize>(quantizer))
      return static_cast<double>(fake->levels);
    return graph_.Match<Quantize>(quantizer) ? Width(CodesAfterClamp(graph_, quantizer)) + 1 : 0;
  }

  // Whether the quantizer means the same below the copies as above them.
  bool CommutesWithCopies(const OperandParts& parts) const {
    const auto is_single = [&](ValueId value) {
      return value == kNoValue || graph_.shape(value).elements() == 1;
    };
    return absl::c_all_of(graph_.inputs(*parts.quantizer).subspan(1), is_single) ||
           absl::c_none_of(parts.copies, [&](NodeId node) { return graph_.op(node).moves_data(); });
  }

  OperandParts OperandOf(NodeId layer, int port) const {
    ValueId value = graph_.input(layer, port);
    OperandParts parts = {.value = value,
                          .is_weights = !Varies(value),
                          .transposed = TransposesOperand(graph_.op(layer), port),
                          .holds_codes = HoldsCodes(value)};
    for (;; value = graph_.input(value, 0)) {
      if (parts.codes == kNoValue && IsInteger(graph_.element(value))) parts.codes = value;
      if (OnlyPicks(value)) {
        parts.copies.push_back(graph_.producer(value));
      } else if (!Decodes(value)) {
        break;
      }
    }
    if (RoundsToGrid(graph_.op(value))) parts.quantizer = graph_.producer(value);
    if (parts.is_weights) return parts;
    if (parts.quantizer && !CommutesWithCopies(parts)) parts.quantizer.reset();
    const ValueId source = parts.quantizer ? graph_.input(value, 0) : parts.value;
    if (AppliesFactor(graph_.op(source)) && !Varies(graph_.input(source, 1)) &&
        !HoldsCodes(graph_.input(source, 0))) {
      parts.factor = graph_.producer(source);
    }
    return parts;
  }

  // The node that takes `value` further, if there is just one. Each reader of a quantizer may have
  // a Dequantize of its own, and those are alike.
  std::optional<NodeId> NextAfter(ValueId value) const {
    const auto decodes = [&](const Use& use) { return graph_.Match<Dequantize>(use.node); };
    const absl::Span<const Use> uses = graph_.uses(value);
    if (uses.empty() || (uses.size() > 1 && !absl::c_all_of(uses, decodes))) return std::nullopt;
    if (graph_.output_count(uses.front().node) != 1) return std::nullopt;
    return uses.front().node;
  }

  // Whether `node` clamps the codes of `quantize`, or decodes them with its own scale.
  bool KeepsUnits(NodeId quantize, NodeId node) const {
    if (graph_.Match<Clamp>(node)) return true;
    const std::optional<Param> before = Param::Of(graph_, graph_.input(quantize, 1));
    const std::optional<Param> after = Param::Of(graph_, graph_.input(node, 1));
    return graph_.Match<Dequantize>(node) && (!before || !after || *before == *after);
  }

  // Moves `result` past `node`. Returns false if that node is no longer part of the layer.
  bool Advance(const LayerParts& layer, NodeId node, LayerResult& result, bool& scaled) const {
    const Op& op = graph_.op(node);
    const bool alone =
        absl::c_count_if(graph_.inputs(node), [&](ValueId v) { return Varies(v); }) == 1;
    if (result.holds_codes) {
      if (!KeepsUnits(*result.quantizer, node)) return false;
      result.holds_codes = op.As<Clamp>() != nullptr;
    } else if (!scaled) {
      // The scale of dynamically quantized sums varies.
      scaled = AppliesScale(op);
      if (!scaled && !(alone && (op.As<Convert>() || op.Is(kAdd) || op.Is(kSubtract))))
        return false;
    } else if (!alone || factors_.contains(node)) {
      return false;
    } else if (RoundsToGrid(op)) {
      result = {.linear = false,
                .activations = result.activations,
                .quantizer = node,
                .holds_codes = op.As<Quantize>() != nullptr};
    } else if (AppliesBias(op)) {
      // After a product of two activations it is a mask, whose huge values would drown the rest.
      if (!layer.operands[0].is_weights && !layer.operands[1].is_weights) return false;
    } else if (!AppliesScale(op) && !op.As<Convert>()) {
      if (!op.traits().elementwise) return false;
      result.linear = false;
      ++result.activations;
    }
    result.value = graph_.output(node);
    scaled &= result.holds_codes || IsFloat(graph_.element(result.value));
    return true;
  }

  void FollowResult(LayerParts& layer) const {
    const auto& [a, b] = layer.operands;
    bool scaled = !a.holds_codes && !b.holds_codes;
    // A FakeQuantize that feeds codes to a layer has been lowered, and scales have moved with it.
    if (!scaled && absl::c_any_of(layer.operands, [&](const OperandParts& operand) {
          return operand.quantizer && graph_.Match<FakeQuantize>(*operand.quantizer);
        })) {
      return;
    }
    bool own = true;
    for (LayerResult result = {graph_.output(layer.node)};;) {
      if (scaled) layer.results.push_back(result);
      if (own) layer.own_results = layer.results.size();
      const std::optional<NodeId> next = NextAfter(result.value);
      if (!next || !Advance(layer, *next, result, scaled)) return;
      own &= !claimed_.contains(*next);
    }
  }

  const Graph& graph_;
  std::vector<bool> varies_;  // By node: whether it depends on an input.
  absl::flat_hash_set<NodeId> claimed_;
  absl::flat_hash_set<NodeId> factors_;
};

}  // namespace

Interval CodesAfterClamp(const Graph& graph, NodeId quantize) {
  Interval codes = graph.Match<Quantize>(quantize)->codes();
  const std::optional<NodeId> user = graph.sole_user(graph.output(quantize));
  if (!user || !graph.Match<Clamp>(*user)) return codes;
  if (const Tensor* low = graph.constant(graph.input(*user, 1))) {
    codes.low = std::max(codes.low, low->Real(0));
  }
  if (const Tensor* high = graph.constant(graph.input(*user, 2))) {
    codes.high = std::min(codes.high, high->Real(0));
  }
  return codes;
}

std::vector<LayerParts> FindLayerParts(const Graph& graph) { return PartFinder(graph).Find(); }

absl::StatusOr<Tensor> Replay::Get(ValueId value, int depth) {
  constexpr int kDeepest = 64;  // Spares the stack.
  if (value == kNoValue) return Tensor();
  if (const auto found = known_.find(value); found != known_.end()) return found->second;
  if (const Tensor* constant = graph_.constant(value)) return *constant;
  const NodeId node = graph_.producer(value);
  if (depth == kDeepest || graph_.Match<Parameter>(node) || graph_.Match<ReadState>(node)) {
    return Unsupported("it needs ", graph_.Label(node), ", which lies outside the layer");
  }
  if (absl::c_linear_search(skipped_, node)) return Get(graph_.input(node, 0), depth + 1);
  Tensors inputs;
  for (const ValueId input : graph_.inputs(node)) {
    LOWBIT_ASSIGN_OR_RETURN(inputs.emplace_back(), Get(input, depth + 1));
  }
  LOWBIT_ASSIGN_OR_RETURN(const Tensors results, evaluator_.Defer(graph_.op(node), inputs));
  for (int index = 0; index < graph_.output_count(node); ++index) {
    Set(graph_.output(node, index), results[index]);
  }
  return known_[value];
}

}  // namespace lowbit
