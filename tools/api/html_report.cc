#include <algorithm>
#include <cmath>
#include <map>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "lowbit/ir/formats/printable.h"
#include "lowbit/passes/analysis/array.h"
#include "lowbit/passes/quantization/layer.h"
#include "lowbit/passes/quantization/param.h"
#include "lowbit/tools/api/reports.h"
#include "lowbit/tools/api/wording.h"

namespace lowbit {
namespace {

constexpr absl::string_view kStyle = R"css(
:root { color-scheme: light dark; --line: #8884; --good: #23874b; --warn: #c2700a; --bad: #d33; }
body { font: 14px/1.45 system-ui, sans-serif; margin: 2em auto; max-width: 90em; padding: 0 1.5em; }
h1 { font-size: 1.5em; overflow-wrap: anywhere; }
h2 { font-size: 1.15em; margin-top: 2em; }
pre { background: #8881; border-radius: 6px; padding: 1em; white-space: pre-wrap; }
table { border-collapse: collapse; width: 100%; }
th, td { border-bottom: 1px solid var(--line); padding: .3em .7em; text-align: left; }
th { background: Canvas; cursor: pointer; position: sticky; top: 0; }
th[aria-sort=ascending]::after { content: " \25B2"; }
th[aria-sort=descending]::after { content: " \25BC"; }
td { vertical-align: top; white-space: nowrap; }
td.text { min-width: 14em; overflow-wrap: anywhere; white-space: pre-line; }
.good { color: var(--good); } .warn { color: var(--warn); } .bad { color: var(--bad); }
svg { width: 100%; } svg text { fill: CanvasText; font-size: 11px; }
svg line { stroke: var(--line); } svg circle { fill: currentColor; }
)css";

constexpr absl::string_view kSorting = R"js(
for (const header of document.querySelectorAll("th")) header.onclick = () => {
  const sign = header.ariaSort === "ascending" ? -1 : 1;
  for (const other of header.parentNode.cells) other.ariaSort = null;
  header.ariaSort = sign > 0 ? "ascending" : "descending";
  const body = header.closest("table").tBodies[0];
  const words = new Intl.Collator("en", {numeric: true});
  const keyed = Array.from(body.rows, row => [row.cells[header.cellIndex].textContent, row]);
  keyed.sort(([a], [b]) => sign * (a - b || words.compare(a, b)));
  body.replaceChildren();
  for (const [, row] of keyed) body.append(row);
};
)js";

std::string Escape(absl::string_view text) {
  return absl::StrReplaceAll(Printable(text, "\n"),
                             {{"&", "&amp;"}, {"<", "&lt;"}, {">", "&gt;"}, {"\"", "&quot;"}});
}

struct Cell {
  std::string text;
  absl::string_view style;
};
using Row = std::vector<Cell>;

// Leaves out empty columns, and is nothing if there are no rows.
std::string TableSection(absl::string_view title, const std::vector<absl::string_view>& headers,
                         const std::vector<Row>& rows) {
  if (rows.empty()) return "";
  std::string html = absl::StrCat("<h2>", title, "</h2>\n<table><thead><tr>");
  std::vector<size_t> columns;
  for (size_t i = 0; i < headers.size(); ++i) {
    if (std::ranges::all_of(rows, [i](const Row& row) { return row[i].text.empty(); })) continue;
    columns.push_back(i);
    absl::StrAppend(&html, "<th>", headers[i], "</th>");
  }
  html += "</tr></thead><tbody>\n";
  for (const Row& row : rows) {
    html += "<tr>";
    for (const size_t i : columns) {
      absl::StrAppend(&html, "<td class=\"", row[i].style, "\">", Escape(row[i].text), "</td>");
    }
    html += "</tr>\n";
  }
  return html + "</tbody></table>\n";
}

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
  if (checks.empty()) return "";
  constexpr int kLeft = 70;
  constexpr int kWidth = 920;
  constexpr int kDecades = 7;
  const auto height = [](double decade) { return 12 + 22 * decade; };
  std::string svg =
      "<h2>Error by layer</h2>\n<p>The share of elements that differ from the original when a "
      "layer "
      "gets the original's inputs. Green differs only at ties, orange within a stated bound, and "
      "red "
      "is wrong. Point at a dot for its layer.</p>\n<svg viewBox=\"0 0 1000 215\" role=\"img\">\n";
  for (int decade = 0; decade <= kDecades + 1; ++decade) {
    absl::StrAppendFormat(
        &svg,
        "<line x1=\"%1$d\" x2=\"%2$d\" y1=\"%3$g\" y2=\"%3$g\"/>"
        "<text x=\"%1$d\" y=\"%3$g\" dx=\"-8\" dy=\"4\" text-anchor=\"end\">%4$s</text>\n",
        kLeft, kLeft + kWidth, height(decade),
        decade > kDecades
            ? "none"
            : absl::StrFormat("%.*f%%", std::max(0, decade - 2), std::pow(10, 2 - decade)));
  }
  for (size_t i = 0; i < checks.size(); ++i) {
    const TensorCheck& check = checks[i];
    const double decade =
        Differences(check) == 0
            ? kDecades + 1
            : std::min<double>(kDecades, std::log10(1.0 * check.elements / Differences(check)));
    absl::StrAppendFormat(&svg,
                          "<circle cx=\"%.1f\" cy=\"%.1f\" r=\"%d\" class=\"%s\"><title>%s: %d of "
                          "%d differ, by at most %.3g</title></circle>\n",
                          kLeft + kWidth * (i + 0.5) / checks.size(), height(decade),
                          checks.size() > 100 ? 2 : 4, VerificationCell(check).style,
                          Escape(check.layer), Differences(check), check.elements,
                          check.largest_difference);
  }
  return svg +
         "<text x=\"530\" y=\"210\" text-anchor=\"middle\">layers, in the order of the "
         "graph</text></svg>\n";
}

std::string LayerSection(const Report& report, const std::vector<TensorCheck>& checks) {
  std::map<std::string, Cell> verdicts;
  for (const TensorCheck& check : checks) verdicts[check.layer] = VerificationCell(check);
  const Cell absent = {checks.empty() ? "not run" : "no check of its own"};
  std::vector<Row> rows;
  for (const LayerReport& layer : report.layers) {
    rows.push_back({{absl::StrCat(rows.size() + 1)},
                    {layer.name, "text"},
                    {layer.op},
                    layer.integer ? Cell{"integer", "good"} : Cell{"float", "warn"},
                    {LayerTypes(layer)},
                    {SumBits(layer)},
                    {std::string(PairSafety(layer))},
                    verdicts.try_emplace(layer.name, absent).first->second,
                    {FloatReason(layer), "text"}});
  }
  return TableSection("Layers",
                      {"#", "Layer", "Op", "Result", "Types", "Accumulator bits",
                       "Pairs in 16 bits", "Verification", "Why float"},
                      rows);
}

std::string UnknownOpSection(const Report& report) {
  std::vector<Row> rows;
  for (const UnknownOp& node : report.unknown_ops) {
    rows.push_back({{node.name, "text"},
                    {node.op},
                    node.may_hold_float_layer ? Cell{"yes", "warn"} : Cell{"no"}});
  }
  return TableSection("Unknown ops", {"Node", "Op", "May hold a float layer"}, rows);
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
  return TableSection("Float between quantizers", {"Node", "Op", "Why"}, floats) +
         TableSection("Rescaled in integers",
                      {"Quantizer", "Layers", "Error in steps", "Codes apart"}, rescaled);
}

std::string RewriteSection(const PassLog& log) {
  std::vector<Row> rows;
  for (const RewriteTally& tally : TallyRewrites(log)) {
    rows.push_back(
        {{tally.name}, {std::string(ClassLetter(tally.exactness))}, {absl::StrCat(tally.count)}});
  }
  return TableSection("Rewrites applied", {"Rewrite", "Class", "Times"}, rows);
}

}  // namespace

std::string HtmlReport(const Lowering& lowering) {
  const std::string title = Escape(
      absl::StrCat("lowbit: ", lowering.input.empty() ? lowering.model.name : lowering.input));
  const std::vector<TensorCheck> checks =
      lowering.verification ? lowering.verification->layers() : std::vector<TensorCheck>();
  const std::string rejection =
      lowering.rejection.empty()
          ? ""
          : absl::StrCat("<p class=\"bad\">Rejected: ", Escape(lowering.rejection), "</p>\n");
  return absl::StrCat(
      "<!DOCTYPE html>\n<html lang=\"en\"><head><meta charset=\"utf-8\">\n"
      "<meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n<title>",
      title, "</title>\n<style>", kStyle, "</style></head><body>\n<h1>", title, "</h1>\n",
      rejection, "<pre>", Escape(Summary(lowering)), "</pre>\n", ErrorPlot(checks),
      LayerSection(lowering.report, checks), UnknownOpSection(lowering.report),
      AuditSections(lowering.report.integer_only), RewriteSection(lowering.report.log), "<script>",
      kSorting, "</script></body></html>\n");
}

}  // namespace lowbit
