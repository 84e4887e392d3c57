#include "lowbit/tools/api/html.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "lowbit/ir/formats/printable.h"

namespace lowbit::html {
namespace {

constexpr absl::string_view kStyle = R"css(
.lowbit { --line: #8884; font: 14px/1.45 system-ui, sans-serif; }
.lowbit h2 { font-size: 1.15em; margin: 1.6em 0 .5em; }
.lowbit pre { background: #8881; border-radius: 6px; padding: 1em; white-space: pre-wrap; }
.lowbit .table { max-height: 40em; overflow: auto; }
.lowbit table { border-collapse: collapse; table-layout: auto; width: 100%; }
.lowbit th, .lowbit td { border-bottom: 1px solid var(--line); padding: .3em .7em; text-align: left; }
.lowbit th { background: Canvas; color: CanvasText; cursor: pointer; position: sticky; top: 0; }
.lowbit th[aria-sort=ascending]::after { content: " \25B2"; }
.lowbit th[aria-sort=descending]::after { content: " \25BC"; }
.lowbit td { vertical-align: top; white-space: nowrap; }
.lowbit td.text { min-width: 14em; overflow-wrap: anywhere; white-space: pre-line; }
.lowbit .good { color: #23874b; } .lowbit .warn { color: #c2700a; } .lowbit .bad { color: #d33; }
.lowbit .cool { color: #0072b2; }
.lowbit [data-layer], .lowbit .node, .lowbit .strip { cursor: pointer; }
.lowbit tr.selected { background: #fc03; }
.lowbit .node.selected rect, .lowbit circle.selected { stroke: #e8a400; stroke-width: 4; }
.lowbit .plot { max-width: 1100px; width: 100%; }
.lowbit .graphs { display: flex; gap: 1em; }
.lowbit figure { display: block; flex: 1; margin: 0; min-width: 0; }
.lowbit figcaption { font-weight: 600; }
.lowbit .strip { display: block; height: 14px; margin: .3em 0; width: 100%; }
.lowbit .pane { border: 1px solid var(--line); border-radius: 6px; max-height: 36em; overflow: auto; }
.lowbit .pane svg { display: block; height: auto; margin: auto; max-width: 100%; }
.lowbit aside { flex: 0 0 min(21em, 30%); max-height: 39em; overflow: auto; overflow-wrap: anywhere; }
.lowbit aside input { box-sizing: border-box; margin-bottom: .6em; width: 100%; }
.lowbit .details { white-space: pre-wrap; }
)css";

// Names reach the page only as text: the script reads and writes no markup.
constexpr absl::string_view kScript = R"js(
for (const root of document.querySelectorAll(".lowbit:not(.live)")) {
  root.classList.add("live");
  const all = selector => Array.from(root.querySelectorAll(selector));
  const tip = element => element.querySelector("title")?.textContent ?? "";

  const sortBy = header => {
    const sign = header.ariaSort === "ascending" ? -1 : 1;
    for (const other of header.parentNode.cells) other.ariaSort = null;
    header.ariaSort = sign > 0 ? "ascending" : "descending";
    const body = header.closest("table").tBodies[0];
    const words = new Intl.Collator("en", {numeric: true});
    const keyed = Array.from(body.rows, row => [row.cells[header.cellIndex].textContent, row]);
    const number = text => parseFloat(text.replaceAll(",", ""));
    keyed.sort(([a], [b]) => sign * (number(a) - number(b) || words.compare(a, b)));
    body.replaceChildren();
    for (const [, row] of keyed) body.append(row);
  };

  const reveal = node => {
    const pane = node.closest(".pane");
    const [box, frame] = [node.getBoundingClientRect(), pane.getBoundingClientRect()];
    pane.scrollBy(box.x + box.width / 2 - frame.x - frame.width / 2,
                  box.y + box.height / 2 - frame.y - frame.height / 2);
  };

  const select = (chosen, inView) => {
    const layer = chosen.dataset.layer;
    const same = layer === undefined ? [chosen]
                                     : all("[data-layer]").filter(e => e.dataset.layer === layer);
    for (const old of all(".selected")) old.classList.remove("selected");
    for (const element of same) element.classList.add("selected");
    const nodes = same.filter(element => element.matches(".node"));
    // The other graph follows to the same layer, or else to the next one.
    let next = chosen;
    while (next && next.dataset.layer === undefined) next = next.nextElementSibling;
    for (const node of all(".node[data-layer]").filter(e => e.dataset.layer === next?.dataset.layer)) {
      if (node.closest(".pane") !== chosen.closest(".pane")) reveal(node);
    }
    if (!inView) reveal(chosen);
    const row = chosen.matches("tr") ? chosen : same.find(element => element.matches("tr"));
    const lines = Array.from(row?.cells ?? [])
        .map(cell => [row.closest("table").rows[0].cells[cell.cellIndex].textContent, cell.textContent])
        .filter(([header, text]) => text && !["#", "Layer", "Op"].includes(header))
        .map(pair => pair.join(": "));
    const [name, ...facts] = tip(chosen.matches(".node") ? chosen : nodes.at(-1) ?? chosen).split("\n");
    const heading = Object.assign(document.createElement("b"), {textContent: layer ?? name});
    root.querySelector(".details").replaceChildren(heading, ["", ...lines, "", ...facts].join("\n"));
  };

  root.addEventListener("click", ({target, clientX}) => {
    const strip = target.closest(".strip");
    const chosen = target.closest(".node, [data-layer]");
    if (target.matches("th")) sortBy(target);
    if (chosen) select(chosen, true);
    if (!strip) return;
    const nodes = strip.parentNode.querySelectorAll(".node");
    const {x, width} = strip.getBoundingClientRect();
    const node = nodes[Math.floor((clientX - x) / width * nodes.length)];
    if (node) select(node, false);
  });

  root.querySelector("input")?.addEventListener("keydown", ({key, target}) => {
    if (key !== "Enter") return;
    const wanted = target.value.toLowerCase();
    const found = all(".node").filter(node => tip(node).toLowerCase().includes(wanted));
    found.sort((a, b) => ("layer" in b.dataset) - ("layer" in a.dataset));
    target.turn = target.wanted === wanted ? target.turn + 1 : 0;
    target.wanted = wanted;
    if (found.length > 0) select(found[target.turn % found.length], false);
  });
}
)js";

}  // namespace

std::string Escape(absl::string_view text) {
  return absl::StrReplaceAll(Printable(text, "\n"),
                             {{"&", "&amp;"}, {"<", "&lt;"}, {">", "&gt;"}, {"\"", "&quot;"}});
}

std::string Table(absl::string_view title, const std::vector<absl::string_view>& headers,
                  const std::vector<Row>& rows, const std::vector<std::string>& layers) {
  if (rows.empty()) return "";
  std::string html = absl::StrCat("<h2>", title, "</h2>\n<div class=\"table\"><table><thead><tr>");
  std::vector<size_t> columns;
  for (size_t i = 0; i < headers.size(); ++i) {
    if (std::ranges::all_of(rows, [i](const Row& row) { return row[i].text.empty(); })) continue;
    columns.push_back(i);
    absl::StrAppend(&html, "<th>", headers[i], "</th>");
  }
  html += "</tr></thead><tbody>\n";
  for (size_t row = 0; row < rows.size(); ++row) {
    html += layers.empty() ? "<tr>" : absl::StrCat("<tr data-layer=\"", Escape(layers[row]), "\">");
    for (const size_t i : columns) {
      const Cell& cell = rows[row][i];
      absl::StrAppend(&html, "<td class=\"", cell.style, "\">", Escape(cell.text), "</td>");
    }
    html += "</tr>\n";
  }
  return html + "</tbody></table></div>\n";
}

std::string Draw(const Plot& plot) {
  if (plot.dots.empty()) return "";
  constexpr int kLeft = 90;
  constexpr int kWidth = 900;
  constexpr int kTop = 12;
  constexpr int kHeight = 176;
  const int count = std::ranges::max(plot.dots, {}, &Plot::Dot::position).position + 1;
  const auto x = [&](int position) { return kLeft + kWidth * (position + 0.5) / count; };
  const auto y = [top = plot.ticks.front().value, bottom = plot.ticks.back().value](double value) {
    return kTop + kHeight * std::clamp((top - value) / (top - bottom), 0.0, 1.0);
  };
  std::string svg =
      absl::StrCat("<h2>", plot.title, "</h2>\n<p>", plot.explanation,
                   "</p>\n<svg class=\"plot\" viewBox=\"0 0 1000 230\" role=\"img\" "
                   "font-size=\"11\" fill=\"currentColor\" text-anchor=\"middle\">\n");
  for (const Plot::Tick& tick : plot.ticks) {
    absl::StrAppendFormat(
        &svg,
        "<line x1=\"%1$d\" x2=\"%2$d\" y1=\"%3$.1f\" y2=\"%3$.1f\" stroke=\"#8884\"/>"
        "<text x=\"%1$d\" y=\"%3$.1f\" dx=\"-8\" dy=\"4\" text-anchor=\"end\">%4$s</text>\n",
        kLeft, kLeft + kWidth, y(tick.value), tick.label);
  }
  for (int position = 0; position < count; position += count / 16 + 1) {
    absl::StrAppendFormat(&svg, "<text x=\"%.1f\" y=\"206\">%d</text>", x(position), position + 1);
  }
  for (const Plot::Dot& dot : plot.dots) {
    absl::StrAppendFormat(&svg,
                          "<circle cx=\"%.1f\" cy=\"%.1f\" r=\"%d\" class=\"%s\" data-layer=\"%s\">"
                          "<title>%s</title></circle>\n",
                          x(dot.position), y(dot.value), count > 100 ? 2 : 4, dot.style,
                          Escape(dot.layer), Escape(absl::StrCat(dot.layer, "\n", dot.tip)));
  }
  absl::StrAppendFormat(&svg,
                        "<text class=\"axis\" x=\"%d\" y=\"224\">layer, in the order of the graph"
                        "</text><text class=\"axis\" transform=\"translate(12 %d) rotate(-90)\">%s"
                        "</text></svg>\n",
                        kLeft + kWidth / 2, kTop + kHeight / 2, plot.quantity);
  return svg;
}

std::string Fragment(absl::string_view body) {
  // The last two classes keep a notebook from reading names with dollar signs as formulas.
  return absl::StrCat("<div class=\"lowbit tex2jax_ignore mathjax_ignore\"><style>", kStyle,
                      "</style>\n", body, "<script>", kScript, "</script></div>\n");
}

std::string Page(absl::string_view title, absl::string_view fragment) {
  const std::string heading = Escape(absl::StrCat("lowbit: ", title));
  return absl::StrCat(
      "<!DOCTYPE html>\n<html lang=\"en\"><head><meta charset=\"utf-8\">\n"
      "<meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n<title>",
      heading,
      "</title>\n<style>:root { color-scheme: light dark; }\n"
      "body { font: 14px system-ui, sans-serif; margin: 2em auto; max-width: 100em; padding: 0 "
      "1.5em; }\n"
      "h1 { font-size: 1.5em; overflow-wrap: anywhere; }</style></head><body>\n<h1>",
      heading, "</h1>\n", fragment, "</body></html>\n");
}

}  // namespace lowbit::html
