#include <algorithm>
#include <map>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "lowbit/ir/formats/printable.h"
#include "lowbit/tools/api/reports.h"
#include "lowbit/tools/api/wording.h"

namespace lowbit {
namespace {

constexpr size_t kReasonsInSummary = 5;

std::string DescribeRefusal(absl::string_view who, absl::string_view rewrite, const Declined& why) {
  std::string text =
      absl::StrCat("  ", Printable(who), ": ", Printable(DescribeReason(rewrite, why)), "\n");
  if (!why.hint.empty()) absl::StrAppend(&text, "    hint: ", Printable(why.hint), "\n");
  return text;
}

std::string Headline(const Report& report) {
  if (report.layers.empty()) {
    return report.all_products_integer() ? "The model has no MatMul or convolution.\n"
                                         : "Integer: no layer that lowbit knows\n";
  }
  return absl::StrCat("Integer: ", report.integer_layers(), " of ",
                      Count(std::ssize(report.layers), "layer"), " (target ",
                      Printable(report.target), ")\n");
}

// Layers in float, or else the weight-only ones.
struct LayerGroup {
  std::string heading;
  std::vector<const LayerReport*> to_explain;
};

LayerGroup FloatLayers(const Report& report) {
  LayerGroup group;
  for (const LayerReport& layer : report.layers) {
    if (!layer.integer && !layer.weight_only) group.to_explain.push_back(&layer);
  }
  if (const int count = report.float_layers()) {
    group.heading = absl::StrCat("Float: ", Count(count, "layer"), "\n");
  }
  return group;
}

// They need a reason only where some data is quantized, and so they may be an oversight.
LayerGroup WeightOnlyLayers(const Report& report) {
  LayerGroup group;
  std::map<std::string, int> kinds;
  const bool some_are_integer = report.integer_layers() > 0;
  for (const LayerReport& layer : report.layers) {
    if (!layer.weight_only) continue;
    ++kinds[WeightStorage(layer)];
    if (some_are_integer || layer.why.cause) group.to_explain.push_back(&layer);
  }
  if (kinds.empty()) return group;
  group.heading = "Weight-only: " + Count(report.weight_only_layers(), "layer");
  for (const auto& [storage, count] : kinds) {
    absl::StrAppend(&group.heading, ", ", kinds.size() > 1 ? absl::StrCat(count, " of ") : "",
                    storage);
  }
  group.heading += "\n";
  return group;
}

// One entry for each kind of reason and hint, told by its first layer.
std::string SummarizeLayers(const Report& report, const LayerGroup& group) {
  if (group.to_explain.empty()) return group.heading;
  std::vector<const LayerReport*> firsts;
  using Kind = std::pair<absl::string_view, absl::string_view>;
  std::map<Kind, int> counts;
  const auto kind = [](const LayerReport& layer) {
    const Declined& why = layer.why;
    // What follows a semicolon is about another node.
    return Kind(why.code.empty() ? why.reason : why.code,
                absl::string_view(why.hint).substr(0, why.hint.find(';')));
  };
  for (const LayerReport* layer : group.to_explain) {
    if (counts[kind(*layer)]++ == 0) firsts.push_back(layer);
  }
  firsts.resize(std::min(firsts.size(), kReasonsInSummary));

  std::string text = group.heading;
  for (const LayerReport* layer : firsts) {
    const int others = counts[kind(*layer)] - 1;
    const std::string who =
        others == 0 ? layer->name : absl::StrCat(layer->name, " (and ", others, " more like it)");
    text += DescribeRefusal(who, layer->rewrite, layer->why);
  }
  if (!report.hints_name_rewrites) {
    text += "  `lowbit explain` lists them all, and looks for rewrites that would lower them.\n";
  } else if (firsts.size() < group.to_explain.size()) {
    text += "  `lowbit explain` lists them all.\n";
  }
  return text;
}

// The products that no layer accounts for: one line for cells, and one for each unknown op.
std::string DescribeOtherOps(const Report& report) {
  std::string text;
  const auto and_more = [](const std::string& first, int64_t count) {
    return Printable(count == 1 ? first : absl::StrCat(first, " (and ", count - 1, " more)"));
  };
  if (const int64_t count = std::ssize(report.float_cells); count > 0) {
    absl::StrAppend(&text, "Float: ", Count(count, "recurrent cell"), ": ",
                    and_more(report.float_cells.front(), count), "\n");
  }
  if (report.unknown_ops.empty()) return text;
  std::map<std::tuple<bool, absl::string_view, absl::string_view>, std::vector<const UnknownOp*>>
      kinds;
  for (const UnknownOp& node : report.unknown_ops) {
    kinds[{!node.may_hold_float_layer, node.op, node.cause}].push_back(&node);
  }
  absl::StrAppend(&text, "Unknown: ", Count(std::ssize(report.unknown_ops), "node"),
                  ", left unchanged\n");
  for (const auto& [kind, nodes] : kinds) {
    const UnknownOp& first = *nodes.front();
    absl::StrAppend(&text, "  ", Printable(first.op), " at ",
                    and_more(first.name, std::ssize(nodes)),
                    first.may_hold_float_layer ? ": may hold a layer in float\n" : "\n");
    if (!first.cause.empty()) absl::StrAppend(&text, "    cause: ", Printable(first.cause), "\n");
  }
  return text;
}

std::string SummarizeLossyRewrites(const PassLog& log) {
  std::string text;
  for (const RewriteTally& tally : TallyRewrites(log)) {
    if (tally.exactness != Exactness::kLossy) continue;
    absl::StrAppend(&text, "Lossy: ", DescribeLossy(tally), "\n");
  }
  return text;
}

std::string DescribeAudit(const Report& report, size_t most_listed) {
  if (!report.integer_only) return "";
  const auto& [rescaled, floats, exact] = *report.integer_only;
  std::string text = "Integer only: ";
  if (exact > 0 || rescaled.empty()) absl::StrAppend(&text, Count(exact, "quantizer"), " exact; ");
  if (!rescaled.empty()) {
    absl::StrAppend(&text, Count(std::ssize(rescaled), "quantizer"), " rescaled, each code within ",
                    Count(CodesApart(report.log), "step"), "; ");
  }
  if (!floats.empty()) {
    absl::StrAppend(&text, Count(std::ssize(floats), "float node"), " between quantizers\n");
  } else {
    text += report.all_products_integer() ? "no float between quantizers\n"
                                          : "not every layer is known to be integer\n";
  }
  for (const IntegerAudit::FloatNode& node : absl::MakeSpan(floats).subspan(0, most_listed)) {
    absl::StrAppend(&text, "  ", Printable(node.name), " (", node.op, ")",
                    node.reason.empty() ? "" : ": ", Printable(node.reason), "\n");
  }
  return text;
}

std::string RescaledTable(const Report& report) {
  if (!report.integer_only || report.integer_only->rescaled.empty()) return "";
  std::vector<TextRow> rows = {{"RESCALED QUANTIZER", "ERROR IN STEPS", "CODES APART", "LAYERS"}};
  for (const IntegerAudit::Rescaled& quantizer : report.integer_only->rescaled) {
    rows.push_back({quantizer.name, absl::StrFormat("%.3g", quantizer.error),
                    absl::StrCat(CodesApart(quantizer.error)),
                    absl::StrJoin(quantizer.layers, ", ")});
  }
  if (std::all_of(rows.begin() + 1, rows.end(),
                  [](const TextRow& row) { return row.back().empty(); })) {
    rows.front().back().clear();
  }
  return AlignColumns(rows) + "\n";
}

std::string SummarizeFiles(const Lowering& lowering) {
  if (!lowering.saved) return "";
  std::string text;
  for (const std::string& note : lowering.saved->notes)
    absl::StrAppend(&text, "Note: ", note, "\n");
  const std::string before =
      lowering.input.empty() ? "" : FormatBytes(lowering.input_bytes) + " -> ";
  return absl::StrCat(text, "Size: ", before, FormatBytes(lowering.saved->bytes), " in ",
                      lowering.output, "\n");
}

std::string LayerTable(const Report& report) {
  if (report.layers.empty()) return "";
  std::vector<TextRow> rows = {{"LAYER", "OP", "RESULT", "WIDTHS", "STORED AS", "SUM BITS", "MACS",
                                "BIT OPERATIONS", "WEIGHT BITS", "PAIRS IN 16 BITS"}};
  for (const LayerReport& layer : report.layers) {
    const auto count = [&](auto member) {
      return layer.cost ? FormatCount(layer.cost->cost.*member) : "";
    };
    rows.push_back({layer.name, layer.op, LayerOutcome(layer), LayerWidths(layer),
                    LayerTypes(layer), SumBits(layer), count(&Cost::macs),
                    count(&Cost::bit_operations), count(&Cost::weight_bits),
                    std::string(PairSafety(layer))});
  }
  if (!report.saturates_pairs) {
    for (TextRow& row : rows) row.pop_back();
  }
  const std::optional<Cost> total = report.TotalCost();
  return AlignColumns(rows) + (total ? "Total: " + DescribeCost(*total) + "\n" : "") + "\n";
}

bool RunsByDefault(const Rewrite& rewrite) {
  return rewrite.exactness != Exactness::kLossy && !rewrite.optional;
}

}  // namespace

std::string Summary(const Lowering& lowering) {
  return Printable(absl::StrCat(Headline(lowering.report),
                                SummarizeLayers(lowering.report, WeightOnlyLayers(lowering.report)),
                                SummarizeLayers(lowering.report, FloatLayers(lowering.report)),
                                DescribeOtherOps(lowering.report),
                                DescribeAudit(lowering.report, kReasonsInSummary),
                                SummarizeLossyRewrites(lowering.report.log),
                                lowering.verification ? ToString(*lowering.verification) : "",
                                SummarizeFiles(lowering)),
                   "\n");
}

std::string Explain(const Lowering& lowering) {
  const Report& report = lowering.report;
  std::string text = LayerTable(report) + RescaledTable(report) + Headline(report);
  for (const LayerGroup& group : {WeightOnlyLayers(report), FloatLayers(report)}) {
    text += group.heading;
    for (const LayerReport* layer : group.to_explain) {
      text += DescribeRefusal(layer->name, layer->rewrite, layer->why);
    }
  }
  return text + DescribeOtherOps(report) + DescribeAudit(report, SIZE_MAX) +
         SummarizeLossyRewrites(report.log);
}

std::string DescribeLog(const PassLog& log) {
  std::string text = log.applied.empty() ? "Nothing was rewritten.\n" : "";
  for (const RewriteTally& tally : TallyRewrites(log)) {
    absl::StrAppend(&text, tally.name, ": applied at ", Count(tally.count, "node"), "\n");
  }
  for (const PassLog::Note& note : log.notes) {
    absl::StrAppend(&text, note.rewrite, ": ", note.node, ": ", note.text, "\n");
  }
  if (!log.refusals.empty()) text += "Declined:\n";
  for (const PassLog::Refusal& refusal : log.refusals) {
    text += DescribeRefusal(refusal.node, refusal.rewrite, refusal.why);
  }
  return text + SummarizeLossyRewrites(log);
}

std::string ListRewrites(const Registry& registry) {
  std::vector<TextRow> rows = {{"NAME", "CLASS", "DEFAULT", "MEANING"}};
  for (const Rewrite& rewrite : registry.rewrites) {
    rows.push_back({rewrite.name, std::string(ClassLetter(rewrite.exactness)),
                    RunsByDefault(rewrite) ? "on" : "off", rewrite.meaning});
  }
  return AlignColumns(rows) +
         "\nE: the same bits. R: equal over the reals. L: lossy, so only with --allow.\n";
}

std::string ListRewritesInMarkdown(const Registry& registry) {
  std::string text = "| Name | Class | Default | Meaning |\n|---|---|---|---|\n";
  for (const Rewrite& rewrite : registry.rewrites) {
    absl::StrAppendFormat(&text, "| `%s` | %s | %s | %s |\n", rewrite.name,
                          ClassLetter(rewrite.exactness), RunsByDefault(rewrite) ? "on" : "off",
                          absl::StrReplaceAll(rewrite.meaning, {{"|", "\\|"}, {"*", "\\*"}}));
  }
  return text;
}

}  // namespace lowbit
