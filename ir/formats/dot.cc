#include "lowbit/ir/formats/dot.h"

#include "absl/strings/escaping.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "lowbit/ir/formats/printable.h"
#include "lowbit/ir/ops/boundary.h"
#include "lowbit/ir/ops/contraction.h"
#include "lowbit/ir/ops/inference.h"
#include "lowbit/ir/ops/opaque.h"

namespace lowbit {
namespace {

// Graphviz expands backslashes and HTML entities even in a quoted label.
std::string Escape(absl::string_view text) {
  // Exporters put the telling part of a long name at its end.
  constexpr size_t kLongest = 56;
  const bool shortened = text.size() > kLongest;
  if (shortened) text.remove_prefix(text.size() - kLongest);
  while (shortened && !text.empty() && (text[0] & 0xC0) == 0x80) text.remove_prefix(1);
  const std::string printable = Printable(absl::Utf8SafeCEscape(text));
  return absl::StrCat(shortened ? "..." : "", absl::StrReplaceAll(printable, {{"&", "&amp;"},
                                                                              {"<", "&lt;"},
                                                                              {">", "&gt;"},
                                                                              {"\\\"", "&quot;"},
                                                                              {"\\'", "'"},
                                                                              {"\\\\", "\\\\"},
                                                                              {"\\", "\\\\"}}));
}

// Scalar constants are listed in the nodes that read them, which keeps the drawing small.
bool IsListed(const Graph& graph, ValueId value) {
  const Tensor* tensor = graph.constant(value);
  return tensor != nullptr && tensor->size() == 1 && IsNumber(tensor->element());
}

std::string LabelOf(const Graph& graph, NodeId node) {
  const auto* opaque = graph.Match<Opaque>(node);
  std::vector<std::string> lines = {Escape(opaque ? opaque->type : graph.op(node).name())};
  if (graph.Match<Parameter>(node)) lines[0] = "input";
  if (graph.Match<Result>(node)) lines[0] = "output";
  const bool by_value = graph.output_count(node) > 0 &&
                        (graph.name(node).empty() || graph.Match<Parameter>(node) != nullptr);
  const std::string& name = by_value ? graph.name(graph.output(node)) : graph.name(node);
  if (!name.empty()) lines.push_back(Escape(name));

  std::vector<std::string> scalars;
  for (const ValueId input : graph.inputs(node)) {
    if (!IsListed(graph, input)) continue;
    scalars.push_back(
        absl::StrCat(ToString(graph.element(input)), " ", graph.constant(input)->Real(0)));
  }
  if (!scalars.empty()) lines.push_back(Escape(absl::StrJoin(scalars, ", ")));
  return absl::StrJoin(lines, "\\n");
}

absl::string_view StyleOf(const Graph& graph, NodeId node) {
  if (graph.Match<Constant>(node)) return ", shape=plain, style=\"\", fontsize=9";
  if (graph.Match<Parameter>(node) || graph.Match<Result>(node)) return ", shape=ellipse";
  return IsContraction(graph.op(node)) ? ", fillcolor=\"#e4e4e4\", penwidth=2" : "";
}

void AppendGraph(const Graph& graph, const std::string& prefix, std::string& out);

void AppendBodies(const Op& op, const std::string& owner, std::string& out) {
  int index = 0;
  for (const Body& body : op.bodies()) {
    const std::string prefix = absl::StrCat(owner, "_", index++, "_");
    absl::StrAppend(&out, "  subgraph cluster_", prefix, " {\n  label=\"\"; style=dashed;\n");
    AppendGraph(*body.graph, prefix, out);
    out += "  }\n";
    for (const NodeId result : body.graph->results()) {
      absl::StrAppend(&out, "  ", prefix, Index(result), " -> ", owner, " [style=dashed];\n");
    }
  }
}

void AppendGraph(const Graph& graph, const std::string& prefix, std::string& out) {
  for (const NodeId node : graph.Order()) {
    if (graph.Match<Constant>(node) && IsListed(graph, graph.output(node))) continue;
    const std::string id = absl::StrCat(prefix, Index(node));
    absl::StrAppendFormat(&out, "  %s [label=\"%s\"%s];\n", id, LabelOf(graph, node),
                          StyleOf(graph, node));
    for (const ValueId input : graph.inputs(node)) {
      if (input == kNoValue || IsListed(graph, input)) continue;
      const absl::string_view colour = PrecisionOf(graph.element(input)).colour;
      absl::StrAppendFormat(
          &out, "  %s%d -> %s [label=\" %s\", color=\"%s\", fontcolor=\"%s\"%s];\n", prefix,
          Index(graph.producer(input)), id, Escape(ToString(graph.type(input))), colour, colour,
          graph.constant(input) ? "" : ", penwidth=2, weight=4");
    }
    AppendBodies(graph.op(node), id, out);
  }
}

}  // namespace

const Precision& PrecisionOf(ElementType type) {
  if (IsInteger(type)) return kPrecisions[BitWidth(type) <= 8 ? 0 : 1];
  return IsFloat(type) ? kPrecisions[BitWidth(type) <= 16 ? 2 : 3] : kPrecisions[4];
}

std::string PrintDot(const Model& model) {
  std::string out = absl::StrCat(
      "digraph model {\n  label=\"", Escape(model.name),
      "\"; labelloc=t; fontname=Helvetica; ranksep=0.3;\n"
      "  node [shape=box, style=\"rounded,filled\", fillcolor=white, fontname=Helvetica, "
      "fontsize=11];\n  edge [fontname=Helvetica, fontsize=9, arrowsize=0.6];\n");
  AppendGraph(model.graph, "n", out);
  out += "  legend [shape=box, style=\"\", color=gray, fontsize=9, label=<";
  for (const Precision& precision : kPrecisions) {
    absl::StrAppendFormat(&out, R"(<font color="%s">%s</font><br align="left"/>)", precision.colour,
                          precision.meaning);
  }
  return out + ">];\n}\n";
}

}  // namespace lowbit
