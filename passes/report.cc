#include "lowbit/passes/report.h"

#include <cmath>

#include "absl/algorithm/container.h"
#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "lowbit/ir/ops/composite.h"
#include "lowbit/ir/ops/contraction.h"
#include "lowbit/ir/ops/elementwise.h"
#include "lowbit/ir/ops/opaque.h"
#include "lowbit/ir/ops/quantization.h"
#include "lowbit/ir/ops/recurrent.h"
#include "lowbit/passes/analysis/accumulator.h"
#include "lowbit/passes/analysis/ranges.h"
#include "lowbit/passes/analysis/widths.h"
#include "lowbit/passes/audit.h"
#include "lowbit/passes/quantization/layer.h"
#include "lowbit/passes/rules/walk.h"
#include "lowbit/passes/unknown_ops.h"
#include "lowbit/passes/weight_only.h"

namespace lowbit {
namespace {

// In the order of ForEachNodeWithin.
std::vector<std::string> LabelsOfProducts(const Graph& lowered) {
  std::vector<std::string> labels;
  ForEachNodeWithin(lowered, [&](const Graph& graph, NodeId node) {
    if (IsContraction(graph.op(node))) labels.push_back(graph.Label(node));
  });
  return labels;
}

// Tells the user's layers from the products that rewrites add, which they name "LAYER/ROLE".
class LayerNames {
 public:
  LayerNames(absl::Span<const std::string> products, const PassLog& log)
      : products_(products.begin(), products.end()) {
    for (const PassLog::Applied& applied : log.applied) {
      if (applied.rewrite == "split-contraction") split_.insert(applied.node);
      if (applied.rewrite == "multiply-to-depthwise" ||
          applied.rewrite == "requantize-by-convolution" ||
          applied.rewrite == "average-by-convolution")
        scaled_.insert(applied.node);
    }
    for (const PassLog::Refusal& refusal : log.refusals) {
      if (absl::StartsWith(refusal.rewrite, "lower-")) refused_.insert(refusal.node);
    }
  }

  // Whether it corrects a layer's sums for a zero point, repeats them, or only carries a scale.
  bool IsHelper(absl::string_view name) const {
    if (refused_.contains(name)) return false;  // No name may hide a float layer.
    if (absl::EndsWith(name, "/window_sum")) return true;
    if (absl::ConsumeSuffix(&name, "/depthwise")) return scaled_.contains(name);
    for (const char* role : {"/input_sum", "/weight_sum", "/term_count", "/leak"}) {
      if (absl::ConsumeSuffix(&name, role)) return products_.contains(name);
    }
    return false;
  }

  // The layer that was split into this product and others, else its own name.
  std::string Whole(std::string name) const {
    for (size_t cut = name.rfind("/part");
         cut != std::string::npos && split_.contains(name.substr(0, cut));
         cut = name.rfind("/part")) {
      name.resize(cut);
    }
    return name;
  }

 private:
  absl::flat_hash_set<std::string> products_;
  absl::flat_hash_set<absl::string_view> split_;
  absl::flat_hash_set<absl::string_view> scaled_;
  absl::flat_hash_set<absl::string_view> refused_;
};

// For each product, the position of its layer in the report, or -1.
std::vector<int> PlaceProducts(absl::Span<const std::string> products, const LayerNames& names) {
  std::vector<int> places;
  absl::flat_hash_map<std::string, int> wholes;
  int count = 0;
  for (const std::string& name : products) {
    const std::string whole = names.Whole(name);
    if (names.IsHelper(name)) {
      places.push_back(-1);
      continue;
    }
    places.push_back(whole == name ? count : wholes.try_emplace(whole, count).first->second);
    count = std::max(count, places.back() + 1);
  }
  return places;
}

LayerReport Describe(const Graph& graph, NodeId node, const Target& target) {
  const LayerOperands operands = OperandsOfLayer(graph, node);
  const auto holds_codes = [&](ValueId value) {
    return IsInteger(graph.element(value)) ||
           (!target.update_precisions && Ranges(graph).Codes(value));
  };
  return {
      .name = graph.Label(node),
      .op = std::string(WideForm(graph.op(node)).name()),
      .integer = operands.requantized || (holds_codes(operands.a) && holds_codes(operands.b)),
      .input = graph.element(operands.a),
      .weights = graph.element(operands.b),
      .accumulator = operands.requantized ? ElementType::kI32 : graph.element(graph.output(node))};
}

int SignedBitsFor(const Interval& range) {
  int bits = 1;
  while (range.low < -std::exp2(bits - 1) || range.high >= std::exp2(bits - 1)) ++bits;
  return bits;
}

std::optional<AccumulatorReport> DescribeSums(const Graph& graph, NodeId node, const Ranges& ranges,
                                              const LayerReport& layer, std::optional<int> bits) {
  const std::optional<Interval> range = layer.integer ? ranges.Sums(node) : std::nullopt;
  if (!range || !std::isfinite(range->high - range->low)) return std::nullopt;
  AccumulatorReport sums = {*range, SignedBitsFor(*range), HoldsExactly(layer.accumulator, *range)};
  sums.fits = sums.fits && sums.bits <= bits.value_or(sums.bits);
  const LayerOperands operands = OperandsOfLayer(graph, node);
  if (graph.element(operands.a) == ElementType::kU8 &&
      graph.element(operands.b) == ElementType::kI8) {
    Factor data = ranges.Stored(operands.a);
    if (operands.a_zero != kNoValue) data.zero = ranges.Stored(operands.a_zero).weights;
    sums.pairs_can_saturate = PairsCanSaturate(graph.op(node), data, ranges.Stored(operands.b));
  }
  return sums;
}

struct ProductFacts {
  std::optional<AccumulatorReport> sums;
  LayerCost cost;
};

// Appends those of each product, in the order of ForEachNodeWithin.
void CollectFacts(const Graph& graph, const Ranges& ranges, const std::vector<int>& places,
                  const Report& report, std::vector<ProductFacts>& facts) {
  for (const NodeId node : graph.Order()) {
    if (IsContraction(graph.op(node))) {
      const int place = places[facts.size()];
      facts.emplace_back();
      if (place < 0 || place >= std::ssize(report.layers)) continue;
      facts.back() = {
          DescribeSums(graph, node, ranges, report.layers[place], report.accumulator_bits),
          CostOfLayer(graph, ranges, node)};
    }
    for (const Body& body : graph.op(node).bodies()) {
      CollectFacts(*body.graph, ranges.OfBody(node, body), places, report, facts);
    }
  }
}

LayerCost Join(LayerCost a, const LayerCost& b) {
  if (b.input.bits > a.input.bits) a.input = b.input;
  if (b.weights.bits > a.weights.bits) a.weights = b.weights;
  a.cost += b.cost;
  return a;
}

// What holds for the accumulators of two parts of a layer.
std::optional<AccumulatorReport> Join(const std::optional<AccumulatorReport>& a,
                                      const std::optional<AccumulatorReport>& b) {
  if (!a || !b) return std::nullopt;
  return AccumulatorReport{Hull(a->range, b->range), std::max(a->bits, b->bits), a->fits && b->fits,
                           std::max(a->pairs_can_saturate, b->pairs_can_saturate)};
}

absl::string_view RewriteFor(const Op& layer) {
  const auto* convolution = layer.As<Convolution>();
  if (convolution == nullptr) return "lower-matmul";
  if (convolution->transposed) return "lower-deconvolution";
  return convolution->groups == 1 ? "lower-convolution" : "lower-group-convolution";
}

using Refusals = absl::flat_hash_map<absl::string_view, std::vector<const PassLog::Refusal*>>;

Refusals RefusalsToLower(const PassLog& log) {
  Refusals by_node;
  for (const PassLog::Refusal& refusal : log.refusals) {
    if (absl::StartsWith(refusal.rewrite, "lower-")) by_node[refusal.node].push_back(&refusal);
  }
  return by_node;
}

// Layers that share a name take their refusals in turn, the last layer the last refusal.
void ExplainFloatLayers(Refusals refusals, std::vector<LayerReport>& layers) {
  for (auto layer = layers.rbegin(); layer != layers.rend(); ++layer) {
    const auto found = layer->integer ? refusals.end() : refusals.find(layer->name);
    if (found == refusals.end()) continue;
    layer->rewrite = found->second.back()->rewrite;
    layer->why = found->second.back()->why;
    if (found->second.size() > 1) found->second.pop_back();
  }
}

// Whether the target has an integer kernel for a recurrent cell, and codes reach it.
bool TakesCodes(const Graph& graph, NodeId cell, const Target& target, const Refusals& refusals) {
  const auto from_codes = [&](ValueId operand) {
    for (Walk walk(operand); const ValueId value : walk) {
      const Op& op = graph.op(value);
      if (IsInteger(graph.element(value)) || op.As<FakeQuantize>()) return true;
      const bool decodes = op.As<Dequantize>() || op.As<Convert>() || op.As<ScaleShift>() ||
                           op.Is(kSubtract) || op.Is(kMultiply);
      if (decodes || op.moves_data()) walk.Add(graph.input(value, 0));
    }
    return false;
  };
  return !target.port(graph.op(cell).name(), 0).types.empty() &&
         !refusals.contains(graph.Label(cell)) &&
         absl::c_all_of(graph.inputs(cell).first(3), from_codes);
}

}  // namespace

bool Report::all_products_integer() const {
  return integer_layers() == std::ssize(layers) && float_cells.empty() &&
         absl::c_none_of(unknown_ops, [](const UnknownOp& op) { return op.may_hold_float_layer; });
}

std::optional<Cost> Report::TotalCost() const {
  Cost total;
  for (const LayerReport& layer : layers) {
    if (!layer.cost) return std::nullopt;
    total += layer.cost->cost;
  }
  return total;
}

int Report::integer_layers() const {
  return static_cast<int>(
      absl::c_count_if(layers, [](const LayerReport& layer) { return layer.integer; }));
}

int Report::weight_only_layers() const {
  return static_cast<int>(absl::c_count_if(
      layers, [](const LayerReport& layer) { return layer.weight_only.has_value(); }));
}

int Report::float_layers() const {
  return static_cast<int>(layers.size()) - integer_layers() - weight_only_layers();
}

Report MakeReport(const Graph& whole, const Target& target, PassLog log) {
  const std::optional<Graph> open = WithoutComposites(whole);
  const Graph& lowered = open ? *open : whole;
  Report report = {.target = target.name,
                   .log = std::move(log),
                   .saturates_pairs = target.saturates_pairs,
                   .accumulator_bits = target.accumulator_bits};
  report.integer_only = AuditIntegers(lowered, target, report.log);
  const std::vector<std::string> products = LabelsOfProducts(lowered);
  const LayerNames names(products, report.log);
  const std::vector<int> places = PlaceProducts(products, names);
  auto next_place = places.begin();
  const Refusals refusals = RefusalsToLower(report.log);
  ForEachNodeWithin(lowered, [&](const Graph& graph, NodeId node) {
    if (const auto* op = graph.Match<Opaque>(node)) {
      report.unknown_ops.push_back(
          {graph.Label(node), absl::StrCat(op->domain, op->domain.empty() ? "" : ".", op->type),
           MayHoldFloatLayer(graph, node), WhyOpaque(*op, graph.operands(node))});
    }
    if (graph.Match<Recurrent>(node) != nullptr && !TakesCodes(graph, node, target, refusals)) {
      report.float_cells.push_back(graph.Label(node));
    }
    const int place = IsContraction(graph.op(node)) ? *next_place++ : -1;
    if (place < 0) return;
    LayerReport layer = Describe(graph, node, target);
    if (IsTinyFloat(layer.input) || IsTinyFloat(layer.weights)) {
      layer.why = {.reason = "it multiplies minifloat codes, and its scales follow the sums"};
    } else if (!layer.integer) {
      layer.why = {.reason = "no rewrite was tried on it",
                   .hint = absl::StrCat("see that neither --skip nor the target turns ",
                                        RewriteFor(graph.op(node)), " off")};
      NoteWeightOnly(graph, node, layer);
    }
    if (place == std::ssize(report.layers)) {
      report.layers.push_back(std::move(layer));
    } else if (report.layers[place].integer && !layer.integer) {
      report.layers[place] = std::move(layer);
    }
  });
  if (open) ExplainComposites(whole, report.layers);
  ExplainFloatLayers(refusals, report.layers);
  for (LayerReport& layer : report.layers) layer.name = names.Whole(std::move(layer.name));
  return report;
}

void AddAccumulators(const Graph& whole, const Evaluator& evaluator, Report& report) {
  const std::optional<Graph> open = WithoutComposites(whole);
  const Graph& lowered = open ? *open : whole;
  const std::vector<std::string> products = LabelsOfProducts(lowered);
  const std::vector<int> places = PlaceProducts(products, LayerNames(products, report.log));
  std::vector<ProductFacts> facts;
  CollectFacts(lowered, Ranges(lowered, evaluator), places, report, facts);
  int filled = 0;
  for (size_t i = 0; i < places.size(); ++i) {
    if (places[i] < 0 || places[i] >= std::ssize(report.layers)) continue;
    LayerReport& layer = report.layers[places[i]];
    const auto& [sums, cost] = facts[i];
    layer.sums = places[i] < filled ? Join(layer.sums, sums) : sums;
    layer.cost = places[i] < filled && layer.cost ? Join(*layer.cost, cost) : cost;
    filled = std::max(filled, places[i] + 1);
  }
}

}  // namespace lowbit
