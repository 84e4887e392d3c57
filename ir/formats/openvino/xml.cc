#include "lowbit/ir/formats/openvino/xml.h"

#include "absl/strings/ascii.h"
#include "lowbit/ir/formats/printable.h"

namespace lowbit::openvino {
namespace {

constexpr int kMaxDepth = 4 * kMaxNesting;

// The only control characters that XML can hold.
constexpr absl::string_view kBlanks = "\t\n\r";

// pugixml reads and writes names and values that no other parser takes.
std::string XmlName(std::string name) {
  if (!absl::ascii_isalpha(name[0]) && name[0] != '_') name.insert(0, "_");
  for (char& c : name) {
    if (!absl::ascii_isalnum(c) && c != '-' && c != '.' && c != ':') c = '_';
  }
  return name;
}

template <typename NodeOrAttribute>
void Mend(NodeOrAttribute item) {
  if (*item.name() != '\0') item.set_name(XmlName(item.name()).c_str());
  if (*item.value() != '\0') item.set_value(Printable(item.value(), kBlanks).c_str());
}

class Mender final : public pugi::xml_tree_walker {
 public:
  bool for_each(pugi::xml_node& node) override {
    Mend(node);
    for (const pugi::xml_attribute attribute : node.attributes()) Mend(attribute);
    return true;
  }
};

class DepthChecker final : public pugi::xml_tree_walker {
 public:
  explicit DepthChecker(int limit) : limit_(limit) {}
  bool for_each(pugi::xml_node& /*node*/) override { return depth() < limit_; }

 private:
  int limit_;
};

class StringWriter final : public pugi::xml_writer {
 public:
  explicit StringWriter(std::string& text) : text_(text) {}
  void write(const void* data, size_t size) override {
    text_.append(static_cast<const char*>(data), size);
  }

 private:
  std::string& text_;
};

}  // namespace

absl::Status CheckDepth(pugi::xml_node xml, int depth) {
  if (DepthChecker checker(kMaxDepth - depth); xml.traverse(checker)) return absl::OkStatus();
  return Invalid("XML elements nest deeper than the limit of ", kMaxDepth);
}

std::string PrintXml(pugi::xml_node xml) {
  std::string text;
  StringWriter writer(text);
  xml.print(writer, "", pugi::format_raw);
  return text;
}

void PrintIndented(pugi::xml_node xml, int depth, std::string& text) {
  StringWriter writer(text);
  xml.print(writer, "\t", pugi::format_indent, pugi::encoding_utf8, depth);
}

void SetAttribute(pugi::xml_node element, const char* name, absl::string_view value) {
  element.append_attribute(name) = Printable(value, kBlanks).c_str();
}

absl::Status AppendXml(pugi::xml_node parent, absl::string_view text) {
  const pugi::xml_node before = parent.last_child();
  const pugi::xml_parse_result parsed = parent.append_buffer(
      text.data(), text.size(), pugi::parse_default | pugi::parse_fragment, pugi::encoding_utf8);
  Mender mender;
  for (pugi::xml_node added = parent.last_child(); added != before;
       added = added.previous_sibling()) {
    mender.for_each(added);
    added.traverse(mender);
  }
  return parsed ? absl::OkStatus() : Invalid("kept XML is malformed: ", parsed.description());
}

absl::Status AppendInfo(pugi::xml_node owner, const Metadata& metadata, absl::string_view key) {
  pugi::xml_node info = owner.child("rt_info");
  for (const auto& [name, text] : metadata) {
    if (name != key) continue;
    if (info.empty()) info = owner.append_child("rt_info");
    LOWBIT_RETURN_IF_ERROR(AppendXml(info, text));
  }
  return absl::OkStatus();
}

}  // namespace lowbit::openvino
