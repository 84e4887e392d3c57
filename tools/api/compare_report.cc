// A comparison of a float and a quantized model as text, JSON and HTML.
#include <cmath>
#include <nlohmann/json.hpp>

#include "absl/algorithm/container.h"
#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_format.h"
#include "lowbit/ir/formats/printable.h"
#include "lowbit/passes/verify/agreement.h"
#include "lowbit/tools/api/html.h"
#include "lowbit/tools/api/reports.h"
#include "lowbit/tools/api/wording.h"

namespace lowbit {
namespace {

std::string FormatDecibels(const std::optional<double>& decibels) {
  return decibels ? absl::StrFormat("%.1f", *decibels) : "";
}

std::string FormatShare(const std::optional<double>& share) {
  return share ? absl::StrFormat("%.3g%%", 100 * *share) : "";
}

std::string DescribeComparison(const ModelComparison& comparison) {
  const auto paired =
      absl::c_count_if(comparison.layers, [](const LayerLoss& loss) { return loss.partner; });
  std::string text =
      absl::StrCat("Paired: ", paired, " of ", Count(std::ssize(comparison.layers), "layer"), "\n");
  if (!comparison.layers.empty() &&
      comparison.layers[0].own_sqnr_db.value_or(kInfinity) != kInfinity) {
    const LayerLoss& worst = comparison.layers[0];
    const bool weights = worst.weights_sqnr_db.value_or(kInfinity) < *worst.activations_sqnr_db;
    absl::StrAppend(&text, "Worst: ", Printable(worst.name), ", ",
                    FormatDecibels(worst.own_sqnr_db), " dB on its own, mostly from its ",
                    weights ? "weights" : "activations", "\n");
  }
  for (const OutputAgreement& output : comparison.outputs) {
    absl::StrAppend(&text, "Output ", Printable(ToString(output)), "\n");
  }
  if (comparison.made_up) {
    absl::StrAppend(&text, "Note: measured on ", Count(comparison.samples, "made-up sample"),
                    "; give real inputs to judge the activations\n");
  }
  return text;
}

std::string PlotLosses(const ModelComparison& comparison) {
  html::Plot plot = {.title = "Noise by layer",
                     .explanation =
                         "Orange is what a layer does on its own, to the float model's "
                         "inputs. Blue has the error of the layers before it too. Lower "
                         "is worse, and a layer with no noise is at the top.",
                     .quantity = "signal to noise, dB"};
  Interval span = kNoNumber;
  for (const LayerLoss& loss : comparison.layers) {
    const auto add = [&](const std::optional<double>& decibels, const char* style,
                         const char* what) {
      if (!decibels || std::isnan(*decibels)) return;
      plot.dots.push_back(
          {loss.position, *decibels, style, loss.name, FormatDecibels(decibels) + what});
      if (std::isfinite(*decibels)) span = Hull(span, *decibels);
    };
    add(loss.sqnr_db, "cool", " dB, piled up");
    add(loss.own_sqnr_db, "warn", " dB on its own");
  }
  if (span == kNoNumber) span = {0, 0};
  const double step = 5 * std::ceil((Width(span) + 1) / 40);
  for (auto tick = static_cast<int>(std::floor(span.high / step)) + 1; (tick + 1) * step > span.low;
       --tick) {
    plot.ticks.push_back({tick * step, absl::StrCat(tick * step)});
  }
  return html::Draw(plot);
}

std::string TabulateLosses(const ModelComparison& comparison) {
  std::vector<html::Row> rows;
  std::vector<std::string> names;
  for (const LayerLoss& loss : comparison.layers) {
    std::string grids;
    for (const QuantizerUse& use : loss.quantizers) {
      absl::StrAppend(
          &grids, grids.empty() ? "" : "\n", use.role, ": ",
          std::round(use.codes_used * use.levels), " of ", use.levels, " codes",
          use.clipped.value_or(0) > 0 ? ", " + FormatShare(use.clipped) + " clipped" : "");
    }
    names.push_back(loss.name);
    rows.push_back({{absl::StrCat(loss.position + 1)},
                    {loss.name, "text"},
                    {loss.op},
                    {FormatDecibels(loss.own_sqnr_db)},
                    {FormatDecibels(loss.weights_sqnr_db)},
                    {FormatDecibels(loss.activations_sqnr_db)},
                    {FormatDecibels(loss.sqnr_db)},
                    {grids, "text"},
                    {loss.partner == loss.name ? "" : loss.partner.value_or(""), "text"},
                    {loss.note, "text"}});
  }
  return html::Table("Layers, the worst first",
                     {"#", "Layer", "Op", "Own dB", "Weights dB", "Activations dB", "Piled-up dB",
                      "Quantizers", "Quantized as", "Note"},
                     rows, names);
}

}  // namespace

std::string Summary(const ModelComparison& comparison) {
  std::vector<TextRow> rows = {
      {"LAYER", "OWN dB", "WEIGHTS", "ACTIVATIONS", "PILED UP", "CLIPPED", "CODES USED", ""}};
  for (const LayerLoss& loss : comparison.layers) {
    rows.push_back({loss.name, FormatDecibels(loss.own_sqnr_db),
                    FormatDecibels(loss.weights_sqnr_db), FormatDecibels(loss.activations_sqnr_db),
                    FormatDecibels(loss.sqnr_db), FormatShare(loss.clipped()),
                    FormatShare(loss.codes_used()), loss.note});
  }
  return (comparison.layers.empty() ? "" : AlignColumns(rows) + "\n") +
         DescribeComparison(comparison);
}

std::string JsonReport(const ModelComparison& comparison) {
  using nlohmann::ordered_json;
  const auto or_null = [](const auto& value) {
    return value ? ordered_json(*value) : ordered_json();
  };
  ordered_json layers = ordered_json::array();
  for (const LayerLoss& loss : comparison.layers) {
    ordered_json quantizers = ordered_json::array();
    for (const QuantizerUse& use : loss.quantizers) {
      quantizers.push_back({{"role", use.role},
                            {"name", use.name},
                            {"levels", use.levels},
                            {"clipped", or_null(use.clipped)},
                            {"codes_used", use.codes_used}});
    }
    layers.push_back({{"name", loss.name},
                      {"partner", or_null(loss.partner)},
                      {"op", loss.op},
                      {"position", loss.position},
                      {"sqnr_db", or_null(loss.sqnr_db)},
                      {"tensor", loss.tensor},
                      {"own_sqnr_db", or_null(loss.own_sqnr_db)},
                      {"weights_sqnr_db", or_null(loss.weights_sqnr_db)},
                      {"activations_sqnr_db", or_null(loss.activations_sqnr_db)},
                      {"clipped", or_null(loss.clipped())},
                      {"codes_used", or_null(loss.codes_used())},
                      {"quantizers", quantizers},
                      {"note", loss.note}});
  }
  ordered_json outputs = ordered_json::array();
  for (const OutputAgreement& output : comparison.outputs) {
    outputs.push_back({{"name", output.name},
                       {"sqnr_db", output.sqnr_db},
                       {"largest_difference", output.largest_difference},
                       {"top1", or_null(output.top1)}});
  }
  const ordered_json json = {
      {"version", 1}, {"made_up", comparison.made_up}, {"layers", layers}, {"outputs", outputs}};
  return json.dump(2, ' ', false, ordered_json::error_handler_t::replace) + "\n";
}

std::string HtmlFragment(const ModelComparison& comparison) {
  const Graph& graph = comparison.quantized.graph;
  absl::flat_hash_map<NodeId, const LayerLoss*> losses;
  for (const LayerLoss& loss : comparison.layers) {
    if (loss.quantized_node) losses[*loss.quantized_node] = &loss;
  }
  const auto tag = [&](NodeId node) -> html::Drawing::Tag {
    const auto found = losses.find(node);
    if (found == losses.end()) return {graph.Label(node)};
    const LayerLoss& loss = *found->second;
    return {loss.name, loss.own_sqnr_db ? FormatDecibels(loss.own_sqnr_db) + " dB" : ""};
  };
  return html::Fragment(absl::StrCat(
      "<pre>", html::Escape(DescribeComparison(comparison)), "</pre>\n", PlotLosses(comparison),
      html::Draw({{"Quantized", graph, tag}}), TabulateLosses(comparison)));
}

std::string HtmlReport(const ModelComparison& comparison) {
  const Model& model = comparison.quantized;
  return html::Page(model.sources.empty() ? model.name : model.sources.front(),
                    HtmlFragment(comparison));
}

}  // namespace lowbit
