// Draws graphs as inline SVG. Colours and fonts are attributes, so a viewer may drop the styles.
#include <map>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "lowbit/ir/formats/dot.h"
#include "lowbit/ir/formats/printable.h"
#include "lowbit/ir/formats/text/attributes.h"
#include "lowbit/ir/op_registry.h"
#include "lowbit/ir/ops/boundary.h"
#include "lowbit/ir/ops/contraction.h"
#include "lowbit/ir/ops/opaque.h"
#include "lowbit/passes/quantization/layer.h"
#include "lowbit/tools/api/graph_layout.h"
#include "lowbit/tools/api/html.h"

namespace lowbit::html {
namespace {

constexpr int kBoxWidth = 168;
constexpr int kColumnGap = 30;
constexpr int kRowGap = 12;
constexpr int kLineHeight = 14;
constexpr int kMargin = 10;
constexpr size_t kCharactersInBox = 24;

// Exporters put the telling part of a long name at its end.
std::string Tail(absl::string_view name, size_t most = kCharactersInBox) {
  const std::string text = Printable(name);
  if (text.size() <= most) return Escape(text);
  size_t start = text.size() - (most - 1);
  while (start < text.size() && (text[start] & 0xC0) == 0x80) ++start;
  return "&#8230;" + Escape(text.substr(start));
}

class GraphPainter {
 public:
  GraphPainter(const Drawing& drawing, const OpRegistry& ops)
      : drawing_(drawing),
        graph_(drawing.graph),
        ops_(ops),
        layout_(LayOut(graph_)),
        tops_(layout_.rows + 1) {
    for (const GraphLayout::Box& box : layout_.boxes) {
      tops_[box.row + 1] = std::max(tops_[box.row + 1], Height(box) + kRowGap);
    }
    tops_[0] = kMargin;
    for (int row = 0; row < layout_.rows; ++row) tops_[row + 1] += tops_[row];
  }

  std::string Figure() const {
    const int width = Left(layout_.columns) + kMargin;
    // It shrinks to fit its pane, but only as far as it stays legible.
    std::string svg = absl::StrFormat(
        "<figure><figcaption>%1$s</figcaption>%2$s<div class=\"pane\"><svg width=\"%3$d\" "
        "height=\"%4$d\" viewBox=\"0 0 %3$d %4$d\" style=\"min-width: %5$dpx\" role=\"img\" "
        "font-family=\"sans-serif\" font-size=\"11\" text-anchor=\"middle\" "
        "fill=\"currentColor\">\n<g fill=\"none\" stroke-width=\"1.5\">",
        drawing_.title, Strip(), width, tops_.back(), width * 3 / 4);
    for (const GraphLayout::Edge& edge : layout_.edges) AppendEdge(edge, svg);
    svg += "</g>\n";
    for (const GraphLayout::Box& box : layout_.boxes) AppendBox(box, svg);
    return svg + "</svg></div></figure>\n";
  }

 private:
  static int Left(int column) { return kMargin + column * (kBoxWidth + kColumnGap); }

  bool IsLayer(NodeId node) const { return IsContraction(graph_.op(node)); }
  bool IsPort(NodeId node) const {
    return graph_.Match<Parameter>(node) || graph_.Match<Result>(node);
  }
  int Height(const GraphLayout::Box& box) const {
    return (IsLayer(box.node) ? 3 : 1) * kLineHeight + 6;
  }

  // What a layer multiplies, and what any other node gives.
  ElementType ElementOf(NodeId node) const {
    const bool by_operand = IsLayer(node) || graph_.output_count(node) == 0;
    return graph_.element(by_operand ? graph_.input(node, 0) : graph_.output(node));
  }

  // The whole graph at a glance: a slice for each node, and a taller one for a layer.
  std::string Strip() const {
    std::string svg = absl::StrFormat(
        R"(<svg class="strip" height="14" viewBox="0 0 %d 2" preserveAspectRatio="none">)",
        layout_.boxes.size());
    std::map<absl::string_view, std::string> paths;
    for (size_t i = 0; i < layout_.boxes.size(); ++i) {
      const NodeId node = layout_.boxes[i].node;
      absl::StrAppend(&paths[PrecisionOf(ElementOf(node)).colour], "M", i, " 2h1v-",
                      IsLayer(node) ? 2 : 1, "h-1z");
    }
    for (const auto& [colour, path] : paths) {
      absl::StrAppend(&svg, "<path fill=\"", colour, "\" d=\"", path, "\"/>");
    }
    return svg + "</svg>";
  }

  void AppendEdge(const GraphLayout::Edge& edge, std::string& svg) const {
    const GraphLayout::Box& from = layout_.boxes[edge.from];
    const GraphLayout::Box& to = layout_.boxes[edge.to];
    absl::StrAppendFormat(&svg, R"(<path stroke="%s" d="M%d %d)",
                          PrecisionOf(graph_.element(edge.value)).colour,
                          Left(from.column) + kBoxWidth / 2, tops_[from.row] + Height(from));
    // Edges move sideways only between two rows.
    const int lane = edge.lane + 1;
    if (to.row > from.row + 1) {
      absl::StrAppendFormat(
          &svg, "V%dH%dV%d", tops_[from.row + 1] - kRowGap + 2 * lane,
          Left(from.column) + kBoxWidth + lane * kColumnGap / (GraphLayout::kLanes + 1),
          tops_[to.row] - 2 * lane - 2);
    } else {
      absl::StrAppend(&svg, "V", tops_[to.row] - kRowGap / 2);
    }
    const int aside = to.row > from.row + 1 ? 12 * lane : 0;
    absl::StrAppendFormat(&svg, "H%dV%d\"/>", Left(to.column) + kBoxWidth / 2 + aside,
                          tops_[to.row]);
  }

  std::string NameOf(NodeId node) const {
    return graph_.Match<Parameter>(node) ? graph_.name(graph_.output(node)) : graph_.Label(node);
  }

  std::string OpNameOf(NodeId node) const {
    const auto* opaque = graph_.Match<Opaque>(node);
    return opaque ? opaque->type : std::string(graph_.op(node).name());
  }

  std::string DescribeValue(ValueId value) const {
    if (value == kNoValue) return "none";
    const Tensor* tensor = graph_.constant(value);
    const ElementType type = graph_.element(value);
    const bool single = tensor && tensor->size() == 1 && (IsFloat(type) || IsInteger(type));
    return single ? absl::StrCat(ToString(type), " ", tensor->Real(0))
                  : ToString(graph_.type(value));
  }

  std::string Describe(NodeId node) const {
    const Op& op = graph_.op(node);
    std::string text = absl::StrCat(Printable(NameOf(node)), "\n", Printable(OpNameOf(node)));
    if (!IsPort(node) && !op.As<Opaque>()) {
      absl::StrAppend(&text, " ", text::PrintAttributes(op, ops_.Find(op.name()), [](const Graph&) {
        return "...";
      }));
    }
    const auto list = [&](absl::string_view what, ValueSpan values) {
      if (values.empty()) return;
      absl::StrAppend(&text, what,
                      absl::StrJoin(values, ", ", [&](std::string* out, ValueId value) {
                        out->append(DescribeValue(value));
                      }));
    };
    list("\nreads ", graph_.inputs(node));
    list("\ngives ", graph_.outputs(node));
    return text;
  }

  void AppendBox(const GraphLayout::Box& box, std::string& svg) const {
    const NodeId node = box.node;
    const std::string type(ToString(ElementOf(node)));
    std::vector<std::string> lines = {absl::StrCat(
        Tail(IsPort(node) ? NameOf(node) : OpNameOf(node), kCharactersInBox - type.size()),
        " &#183; ", type)};
    std::string layer;
    if (IsLayer(node)) {
      const Drawing::Tag tag = drawing_.tag ? drawing_.tag(node) : Drawing::Tag{NameOf(node)};
      const LayerOperands operands = OperandsOfLayer(graph_, node);
      layer = absl::StrCat(" data-layer=\"", Escape(tag.layer), "\"");
      lines = {Tail(tag.layer), Tail(OpNameOf(node)),
               absl::StrCat(type, " &#215; ", ToString(graph_.element(operands.b)),
                            tag.words.empty() ? "" : " &#183; ", Escape(tag.words))};
    }
    absl::StrAppendFormat(
        &svg,
        "<g class=\"node\"%s transform=\"translate(%d %d)\"><title>%s</title><rect width=\"%d\" "
        "height=\"%d\" rx=\"%d\" fill=\"%s\" fill-opacity=\"%s\"/>",
        layer, Left(box.column), tops_[box.row], Escape(Describe(node)), kBoxWidth, Height(box),
        IsPort(node) ? 10 : 3, PrecisionOf(ElementOf(node)).colour, IsLayer(node) ? ".45" : ".18");
    for (size_t i = 0; i < lines.size(); ++i) {
      absl::StrAppendFormat(&svg, R"(<text x="%d" y="%d">%s</text>)", kBoxWidth / 2,
                            (i + 1) * kLineHeight, lines[i]);
    }
    svg += "</g>\n";
  }

  const Drawing& drawing_;
  const Graph& graph_;
  const OpRegistry& ops_;
  GraphLayout layout_;
  std::vector<int> tops_;  // Of each row, and then the bottom.
};

}  // namespace

std::string Draw(const std::vector<Drawing>& drawings) {
  std::string html = "<h2>Graph</h2>\n<p>";
  for (const Precision& precision : kPrecisions) {
    absl::StrAppend(&html, "<span style=\"color: ", precision.colour, "\">&#9632;</span>&nbsp;",
                    precision.meaning, " &emsp;");
  }
  html += "</p>\n<div class=\"graphs\">";
  const OpRegistry ops = OpRegistry::Standard();
  for (const Drawing& drawing : drawings) html += GraphPainter(drawing, ops).Figure();
  return html +
         "<aside><input type=\"search\" placeholder=\"Find a node, then Enter\" aria-label=\"Find "
         "a "
         "node\"><div class=\"details\" aria-live=\"polite\">Click a node, or the strip above a "
         "graph.\n\nNodes that compute only from weights and shapes are not "
         "drawn.</div></aside></div>\n";
}

}  // namespace lowbit::html
