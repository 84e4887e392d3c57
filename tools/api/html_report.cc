#include <algorithm>
#include <cmath>
#include <map>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "lowbit/ir/formats/printable.h"
#include "lowbit/passes/analysis/array.h"
#include "lowbit/passes/quantization/layer.h"
#include "lowbit/passes/quantization/param.h"
#include "lowbit/tools/api/html.h"
#include "lowbit/tools/api/reports.h"
#include "lowbit/tools/api/wording.h"

namespace lowbit {
namespace {

using html::Cell;
using html::Row;

std::string FloatReason(const LayerReport& layer) {
  if (layer.integer) return "";
  return absl::StrCat(DescribeReason(layer.rewrite, layer.why),
                      layer.why.hint.empty() ? "" : "\nHint: ", layer.why.hint);
}

int64_t Differences(const TensorCheck& check) {
  return check.ties + check.allowed + check.failures;
}

Cell VerificationCell(const TensorCheck& check) {
  if (check.failures > 0) return {absl::StrCat("failed: ", check.failures, " wrong"), "bad"};
  if (check.allowed > 0) return {absl::StrCat("within bounds: ", check.allowed, " off"), "warn"};
  return {check.ties > 0 ? "passed: " + Count(check.ties, "tie") : "passed", "good"};
}

// The share of each layer's elements that differ, on a log scale with a row of its own for none.
std::string ErrorPlot(const std::vector<TensorCheck>& checks) {
  constexpr int kDecades = 7;
  html::Plot plot = {.title = "Error by layer",
                     .explanation =
                         "The share of elements that differ from the original when a "
                         "layer gets the original's inputs. Green differs only at ties, "
                         "orange within a stated bound, and red is wrong.",
                     .quantity = "elements that differ"};
  for (int decade = 0; decade <= kDecades; ++decade) {
    plot.ticks.push_back({1.0 * -decade, absl::StrFormat("%.*f%%", std::max(0, decade - 2),
                                                         std::pow(10, 2 - decade))});
  }
  plot.ticks.push_back({-kDecades - 1, "none"});
  for (const TensorCheck& check : checks) {
    const int64_t differences = Differences(check);
    plot.dots.push_back(
        {static_cast<int>(plot.dots.size()),
         differences == 0
             ? -kDecades - 1
             : std::max<double>(-kDecades, std::log10(1.0 * differences / check.elements)),
         VerificationCell(check).style, check.layer,
         absl::StrFormat("%d of %d differ, by at most %.3g", differences, check.elements,
                         check.largest_difference)});
  }
  return html::Draw(plot);
}

std::string GraphSection(const Lowering& lowering) {
  std::map<std::string, std::string> widths;
  for (const LayerReport& layer : lowering.report.layers) {
    if (layer.sums) widths[layer.name] = absl::StrCat(layer.sums->bits, "-bit sums");
  }
  const Graph& lowered = lowering.model.graph;
  const auto tag = [&](NodeId node) -> html::Drawing::Tag {
    return {lowered.Label(node), widths[lowered.Label(node)]};
  };
  if (!lowering.original) return html::Draw({{"After", lowered, tag}});
  return html::Draw({{"Before", *lowering.original}, {"After", lowered, tag}});
}

std::string SumRange(const LayerReport& layer) {
  return layer.sums ? absl::StrFormat("%.0f to %.0f", layer.sums->range.low, layer.sums->range.high)
                    : "";
}

std::string LayerSection(const Report& report, const std::vector<TensorCheck>& checks) {
  std::map<std::string, Cell> verdicts;
  for (const TensorCheck& check : checks) verdicts[check.layer] = VerificationCell(check);
  const Cell absent = {checks.empty() ? "not run" : "no check of its own"};
  std::vector<Row> rows;
  std::vector<std::string> names;
  for (const LayerReport& layer : report.layers) {
    names.push_back(layer.name);
    rows.push_back({{absl::StrCat(rows.size() + 1)},
                    {layer.name, "text"},
                    {layer.op},
                    {LayerOutcome(layer), layer.integer || layer.weight_only ? "good" : "warn"},
                    {LayerWidths(layer)},
                    {LayerTypes(layer)},
                    {SumBits(layer)},
                    {SumRange(layer)},
                    {layer.cost ? FormatCount(layer.cost->cost.macs) : ""},
                    {layer.cost ? FormatCount(layer.cost->cost.bit_operations) : ""},
                    {layer.cost ? FormatCount(layer.cost->cost.weight_bits) : ""},
                    {std::string(report.saturates_pairs ? PairSafety(layer) : "")},
                    verdicts.try_emplace(layer.name, absent).first->second,
                    {FloatReason(layer), "text"}});
  }
  return html::Table(
      "Layers",
      {"#", "Layer", "Op", "Result", "Widths", "Stored as", "Accumulator bits", "Range of sums",
       "MACs", "Bit operations", "Weight bits", "Pairs in 16 bits", "Verification", "Why float"},
      rows, names);
}

std::string UnknownOpSection(const Report& report) {
  std::vector<Row> rows;
  for (const UnknownOp& node : report.unknown_ops) {
    rows.push_back({{node.name, "text"},
                    {node.op},
                    node.may_hold_float_layer ? Cell{"yes", "warn"} : Cell{"no"}});
  }
  return html::Table("Unknown ops", {"Node", "Op", "May hold a float layer"}, rows);
}

std::string AuditSections(const std::optional<IntegerAudit>& audit) {
  if (!audit) return "";
  std::vector<Row> floats;
  for (const IntegerAudit::FloatNode& node : audit->float_nodes) {
    floats.push_back({{node.name, "text"}, {node.op}, {node.reason, "text"}});
  }
  std::vector<Row> rescaled;
  for (const IntegerAudit::Rescaled& quantizer : audit->rescaled) {
    rescaled.push_back({{quantizer.name, "text"},
                        {absl::StrJoin(quantizer.layers, ", "), "text"},
                        {absl::StrFormat("%.3g", quantizer.error)},
                        {absl::StrCat(CodesApart(quantizer.error))}});
  }
  return html::Table("Float between quantizers", {"Node", "Op", "Why"}, floats) +
         html::Table("Rescaled in integers",
                     {"Quantizer", "Layers", "Error in steps", "Codes apart"}, rescaled);
}

std::string RewriteSection(const PassLog& log) {
  std::vector<Row> rows;
  for (const RewriteTally& tally : TallyRewrites(log)) {
    rows.push_back(
        {{tally.name}, {std::string(ClassLetter(tally.exactness))}, {absl::StrCat(tally.count)}});
  }
  return html::Table("Rewrites applied", {"Rewrite", "Class", "Times"}, rows);
}

}  // namespace

std::string HtmlFragment(const Lowering& lowering) {
  const std::vector<TensorCheck> checks =
      lowering.verification ? lowering.verification->layers() : std::vector<TensorCheck>();
  const std::string rejection =
      lowering.rejection.empty()
          ? ""
          : absl::StrCat("<p class=\"bad\">Rejected: ", html::Escape(lowering.rejection), "</p>\n");
  const std::optional<Cost> cost = lowering.report.TotalCost();
  const std::string summary = Summary(lowering) + (cost ? "Total: " + DescribeCost(*cost) : "");
  return html::Fragment(absl::StrCat(
      rejection, "<pre>", html::Escape(summary), "</pre>\n", GraphSection(lowering),
      ErrorPlot(checks), LayerSection(lowering.report, checks), UnknownOpSection(lowering.report),
      AuditSections(lowering.report.integer_only), RewriteSection(lowering.report.log)));
}

std::string HtmlReport(const Lowering& lowering) {
  return html::Page(lowering.input.empty() ? lowering.model.name : lowering.input,
                    HtmlFragment(lowering));
}

std::string Signature(const Model& model) {
  constexpr size_t kMostPorts = 4;
  const Graph& graph = model.graph;
  const auto list = [&](absl::Span<const NodeId> ports) {
    const auto describe = [&](std::string* out, NodeId node) {
      const bool is_input = graph.output_count(node) > 0;
      const ValueId value = is_input ? graph.output(node) : graph.input(node, 0);
      absl::StrAppend(out, is_input ? graph.name(value) : graph.name(node), ": ",
                      ToString(graph.type(value)));
    };
    return absl::StrCat("(", absl::StrJoin(ports.subspan(0, kMostPorts), ", ", describe),
                        ports.size() > kMostPorts ? ", ...)" : ")");
  };
  return Printable(absl::StrCat(model.name, list(graph.parameters()), " -> ", list(graph.results()),
                                ", ", Count(graph.node_count(), "node")));
}

std::string HtmlFragment(const Model& model) {
  return html::Fragment(absl::StrCat("<pre>", html::Escape(Signature(model)), "</pre>\n",
                                     html::Draw({{"", model.graph}})));
}

}  // namespace lowbit
