#include "absl/algorithm/container.h"
#include "absl/container/flat_hash_map.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "lowbit/ir/formats/text/attributes.h"
#include "lowbit/ir/formats/text/base64.h"
#include "lowbit/ir/formats/text/literals.h"
#include "lowbit/ir/formats/text/text.h"
#include "lowbit/ir/ops/boundary.h"

namespace lowbit {
namespace {

using text::Quote;

// " @name !{key="value"}", each part only if there is something to say.
std::string PrintLabels(const std::string& name, const Metadata& metadata) {
  std::string out = name.empty() ? "" : absl::StrCat(" @", text::QuoteIfNeeded(name));
  if (metadata.empty()) return out;
  const auto print_entry = [](std::string* list, const auto& entry) {
    absl::StrAppend(list, text::QuoteIfNeeded(entry.first), "=", Quote(entry.second));
  };
  return absl::StrCat(out, " !{", absl::StrJoin(metadata, ", ", print_entry), "}");
}

class Printer {
 public:
  // With a `file`, all the text up to the last large constant goes there, and Print gives the rest.
  Printer(const Graph& graph, const OpRegistry& ops, int depth, int64_t& filled,
          FileContents* file = nullptr)
      : graph_(graph),
        ops_(ops),
        depth_(depth),
        filled_(filled),
        file_(file),
        spellings_(graph.value_capacity()) {}

  std::string Print() && {
    out_ = "graph(";
    PrintList(graph_.parameters(), [&](NodeId node) { PrintParameter(node); });
    out_ += ") {";
    for (const NodeId node : graph_.Order()) {
      if (graph_.Match<Parameter>(node) || graph_.Match<Result>(node) || IsInline(node)) continue;
      StartLine(depth_ + 1);
      PrintNode(node);
    }
    StartLine(depth_ + 1);
    out_ += graph_.results().empty() ? "return" : "return ";
    PrintList(graph_.results(), [&](NodeId node) { PrintResult(node); });
    StartLine(depth_);
    out_ += '}';
    return std::move(out_);
  }

 private:
  void StartLine(size_t depth) { out_.append("\n").append(2 * depth, ' '); }

  template <typename List, typename PrintItem>
  void PrintList(const List& items, PrintItem print_item) {
    absl::string_view separator;
    for (const auto& item : items) {
      absl::StrAppend(&out_, std::exchange(separator, ", "));
      print_item(item);
    }
  }

  bool IsInline(NodeId node) const {
    if (!graph_.Match<Constant>(node)) return false;
    const ValueId value = graph_.output(node);
    return graph_.uses(value).size() == 1 && graph_.name(value).empty() &&
           graph_.name(node).empty() && graph_.metadata(node).empty();
  }

  void Define(ValueId value) {
    const std::string& name = graph_.name(value);
    const int earlier = name_counts_[name]++;
    std::string& spelling = spellings_[Index(value)];
    if (name.empty()) {
      spelling = absl::StrCat("%", earlier);
    } else {
      const bool plain = text::IsWord(name) && !absl::c_all_of(name, absl::ascii_isdigit);
      spelling = absl::StrCat("%", plain ? name : Quote(name));
      if (earlier > 0) absl::StrAppend(&spelling, "~", earlier + 1);
    }
    out_ += spelling;
  }

  void PrintConstant(const Tensor& tensor) {
    const auto start = file_ != nullptr ? text::PrintBeforeBase64(tensor) : std::nullopt;
    if (!start) {
      out_ += text::PrintTensor(tensor, filled_);
      return;
    }
    file_->pieces.emplace_back(std::exchange(out_, std::string(1, '"')) + *start);
    file_->pieces.emplace_back(text::Base64Of(tensor));
  }

  void PrintOperand(ValueId value) {
    if (value == kNoValue) {
      out_ += '_';
    } else if (IsInline(graph_.producer(value))) {
      PrintConstant(*graph_.constant(value));
    } else {
      out_ += spellings_[Index(value)];
    }
  }

  void PrintParameter(NodeId node) {
    Define(graph_.output(node));
    absl::StrAppend(&out_, ": ", text::PrintType(graph_.type(graph_.output(node))));
    if (const Tensor& fallback = graph_.Match<Parameter>(node)->fallback) {
      absl::StrAppend(&out_, " = ", text::PrintTensor(fallback, filled_));
    }
    out_ += PrintLabels(graph_.name(node), graph_.metadata(node));
  }

  void PrintResult(NodeId node) {
    const ValueId value = graph_.input(node, 0);
    PrintOperand(value);
    if (graph_.name(node) != graph_.name(value)) {
      absl::StrAppend(&out_, " as ", Quote(graph_.name(node)));
    }
    if (const TensorType& declared = graph_.Match<Result>(node)->declared;
        declared != TensorType()) {
      absl::StrAppend(&out_, " : ", text::PrintType(declared));
    }
    out_ += PrintLabels("", graph_.metadata(node));
  }

  void PrintNode(NodeId node) {
    const Values outputs = graph_.outputs(node);
    PrintList(outputs, [&](ValueId value) { Define(value); });
    absl::StrAppend(&out_, outputs.empty() ? "" : " = ",
                    text::QuoteIfNeeded(graph_.op(node).name()));
    if (const auto* constant = graph_.Match<Constant>(node)) {
      out_ += ' ';
      PrintConstant(constant->value);
    } else {
      out_ += '(';
      PrintList(graph_.inputs(node), [&](ValueId value) { PrintOperand(value); });
      out_ += ')';
      PrintAttributes(graph_.op(node));
      if (!outputs.empty()) out_ += " : ";
      PrintList(outputs, [&](ValueId value) { out_ += text::PrintType(graph_.type(value)); });
    }
    out_ += PrintLabels(graph_.name(node), graph_.metadata(node));
  }

  void PrintAttributes(const Op& op) {
    // The defaults of a user's op are not known here, so all its attributes are printed.
    const Op* defaults = ops_.Find(op.name());
    if (defaults != nullptr && defaults->op_class() != op.op_class()) defaults = nullptr;
    const std::string attributes = text::PrintAttributes(op, defaults, [&](const Graph& body) {
      return Printer(body, ops_, depth_ + 1, filled_).Print();
    });
    if (!attributes.empty()) absl::StrAppend(&out_, " {", attributes, "}");
  }

  const Graph& graph_;
  const OpRegistry& ops_;
  int depth_;
  int64_t& filled_;
  FileContents* file_;
  std::vector<std::string> spellings_;  // By value.
  absl::flat_hash_map<absl::string_view, int> name_counts_;
  std::string out_;
};

}  // namespace

std::string PrintGraph(const Graph& graph) {
  int64_t filled = 0;
  return Printer(graph, OpRegistry::Standard(), 0, filled).Print().append("\n");
}

absl::StatusOr<EncodedModel> EncodeText(const Model& model, const std::string& path) {
  EncodedModel encoded;
  FileContents& file = encoded.files.emplace_back();
  file.path = path;
  file.pieces.emplace_back(
      absl::StrCat("lowbit ", kTextVersion, PrintLabels(model.name, model.metadata), "\n"));
  int64_t filled = 0;
  file.pieces.emplace_back(
      Printer(model.graph, OpRegistry::Standard(), 0, filled, &file).Print().append("\n"));
  return encoded;
}

}  // namespace lowbit
