#include <nlohmann/json.hpp>

#include "lowbit/passes/quantization/layer.h"
#include "lowbit/tools/api/reports.h"
#include "lowbit/tools/api/wording.h"

namespace lowbit {
namespace {

using Json = nlohmann::ordered_json;

constexpr int kVersion = 1;

template <typename T>
Json OrNull(const std::optional<T>& value) {
  return value ? Json(*value) : Json();
}

Json Refusal(const std::string& rewrite, const Declined& why) {
  return {{"rewrite", rewrite}, {"code", why.code}, {"reason", why.reason}, {"hint", why.hint}};
}

Json Sums(const std::optional<AccumulatorReport>& sums) {
  if (!sums) return nullptr;
  return {{"low", sums->range.low},
          {"high", sums->range.high},
          {"bits", sums->bits},
          {"fits", sums->fits},
          {"pairs_can_saturate", OrNull(sums->pairs_can_saturate)}};
}

Json Describe(const Cost& cost) {
  return {{"macs", OrNull(cost.macs)},
          {"bit_operations", OrNull(cost.bit_operations)},
          {"weights", cost.weights},
          {"zero_weights", cost.zero_weights},
          {"weight_bits", cost.weight_bits}};
}

Json Widths(const LayerCost& layer) {
  const auto describe = [](const TrueWidth& width) {
    return Json{{"type", width.type}, {"bits", width.bits}};
  };
  return {{"input", describe(layer.input)}, {"weights", describe(layer.weights)}};
}

Json WeightOnlyOf(const LayerReport& layer) {
  if (!layer.weight_only) return nullptr;
  return {{"group", layer.weight_only->group}, {"per_tensor", layer.weight_only->per_tensor}};
}

Json Layers(const Report& report) {
  Json layers = Json::array();
  for (const LayerReport& layer : report.layers) {
    layers.push_back({{"name", layer.name},
                      {"op", layer.op},
                      {"integer", layer.integer},
                      {"weight_only", WeightOnlyOf(layer)},
                      {"input", std::string(ToString(layer.input))},
                      {"weights", std::string(ToString(layer.weights))},
                      {"accumulator", std::string(ToString(layer.accumulator))},
                      {"sums", Sums(layer.sums)},
                      {"widths", layer.cost ? Widths(*layer.cost) : Json()},
                      {"cost", layer.cost ? Describe(layer.cost->cost) : Json()},
                      {"why", layer.integer ? Json() : Refusal(layer.rewrite, layer.why)}});
  }
  return layers;
}

Json UnknownOps(const Report& report) {
  Json nodes = Json::array();
  for (const UnknownOp& node : report.unknown_ops) {
    nodes.push_back({{"name", node.name},
                     {"op", node.op},
                     {"may_hold_float_layer", node.may_hold_float_layer},
                     {"cause", node.cause}});
  }
  return nodes;
}

Json Tallies(const PassLog& log) {
  Json counts = Json::object();
  for (const RewriteTally& tally : TallyRewrites(log)) counts[tally.name] = tally.count;
  return counts;
}

Json LossyRewrites(const PassLog& log) {
  Json lossy = Json::array();
  for (const PassLog::Applied& applied : log.applied) {
    if (applied.exactness != Exactness::kLossy) continue;
    lossy.push_back({{"rewrite", applied.rewrite},
                     {"node", applied.node},
                     {"error_bound", OrNull(applied.error_bound)}});
  }
  return lossy;
}

Json Refusals(const PassLog& log) {
  Json refusals = Json::array();
  for (const PassLog::Refusal& refusal : log.refusals) {
    refusals.push_back({{"node", refusal.node}, {"why", Refusal(refusal.rewrite, refusal.why)}});
  }
  return refusals;
}

Json Describe(const Divergence& divergence) {
  return {{"tensor", divergence.tensor},
          {"layer", divergence.layer},
          {"sample", divergence.sample},
          {"element", std::vector(divergence.element.begin(), divergence.element.end())},
          {"expected", divergence.expected},
          {"actual", divergence.actual},
          {"mismatch", divergence.mismatch},
          {"rewrites", divergence.rewrites}};
}

Json Describe(const Verification& verification) {
  Json layers = Json::array();
  for (const TensorCheck& layer : verification.layers()) {
    layers.push_back({{"name", layer.layer},
                      {"elements", layer.elements},
                      {"ties", layer.ties},
                      {"allowed", layer.allowed},
                      {"failures", layer.failures},
                      {"largest_difference", layer.largest_difference}});
  }
  Json outputs = Json::array();
  for (const OutputAgreement& output : verification.outputs) {
    outputs.push_back({{"name", output.name},
                       {"sqnr_db", output.sqnr_db},
                       {"largest_difference", output.largest_difference},
                       {"top1", OrNull(output.top1)}});
  }
  return {{"verdict", std::string(VerdictWord(verification))},
          {"samples", verification.samples},
          {"divergence", verification.divergence ? Describe(*verification.divergence) : Json()},
          {"renamed", verification.renamed},
          {"unchecked", verification.unchecked},
          {"layers", layers},
          {"outputs", outputs}};
}

Json Describe(const IntegerAudit& audit) {
  Json rescaled = Json::array();
  for (const IntegerAudit::Rescaled& quantizer : audit.rescaled) {
    rescaled.push_back({{"name", quantizer.name},
                        {"layers", quantizer.layers},
                        {"error", quantizer.error},
                        {"codes_apart", CodesApart(quantizer.error)}});
  }
  Json floats = Json::array();
  for (const IntegerAudit::FloatNode& node : audit.float_nodes) {
    floats.push_back({{"name", node.name}, {"op", node.op}, {"reason", node.reason}});
  }
  return {{"exact", audit.exact}, {"rescaled", rescaled}, {"float_nodes", floats}};
}

Json Input(const Lowering& lowering) {
  if (lowering.input.empty()) return nullptr;
  return {{"path", lowering.input}, {"bytes", lowering.input_bytes}};
}

Json Output(const Lowering& lowering) {
  if (!lowering.saved) return nullptr;
  return {{"path", lowering.output},
          {"bytes", lowering.saved->bytes},
          {"notes", lowering.saved->notes}};
}

}  // namespace

std::string JsonReport(const Lowering& lowering) {
  const Report& report = lowering.report;
  const std::optional<Cost> cost = report.TotalCost();
  const Json json = {
      {"version", kVersion},
      {"input", Input(lowering)},
      {"output", Output(lowering)},
      {"target", report.target},
      {"rejection", lowering.rejection.empty() ? Json() : Json(lowering.rejection)},
      {"integer_layers", report.integer_layers()},
      {"weight_only_layers", report.weight_only_layers()},
      {"float_layers", report.float_layers()},
      {"layers", Layers(report)},
      {"cost", cost ? Describe(*cost) : Json()},
      {"float_cells", report.float_cells},
      {"unknown_ops", UnknownOps(report)},
      {"integer_only", report.integer_only ? Describe(*report.integer_only) : Json()},
      {"verification", lowering.verification ? Describe(*lowering.verification) : Json()},
      {"rewrites", Tallies(report.log)},
      {"lossy", LossyRewrites(report.log)},
      {"refusals", Refusals(report.log)}};
  // Names come from the model, and need not be UTF-8.
  return json.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

}  // namespace lowbit
