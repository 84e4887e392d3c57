#include <algorithm>
#include <filesystem>

#include "absl/strings/match.h"
#include "lowbit/ir/formats/metadata.h"
#include "lowbit/ir/formats/openvino/graph_reader.h"
#include "lowbit/ir/formats/openvino/openvino.h"
#include "lowbit/ir/formats/openvino/xml.h"
#include "lowbit/ir/formats/reading.h"

namespace lowbit {
namespace {

absl::StatusOr<SharedBytes> CheckWeights(const absl::StatusOr<SharedBytes>& weights,
                                         const std::string& path) {
  if (absl::IsNotFound(weights.status())) {
    return absl::NotFoundError(
        absl::StrCat("the weights file ", path, " is missing; it belongs beside the .xml"));
  }
  if (weights.ok()) LOWBIT_RETURN_IF_ERROR(Within(path, CheckHasContents(weights->bytes)));
  return weights;
}

// Plain entries of <rt_info> are the user's metadata, as in ONNX. The rest is kept as XML.
Metadata ReadMetadata(pugi::xml_node net) {
  Metadata metadata;
  for (const pugi::xml_node section : net) {
    const absl::string_view name = section.name();
    if (name == "layers" || name == "edges" || name == "rt_info") continue;
    metadata.emplace_back(openvino::kSectionKey, openvino::PrintXml(section));
  }
  for (const pugi::xml_node entry : net.child("rt_info")) {
    if (const pugi::xml_attribute value = entry.attribute("value")) {
      metadata.emplace_back(StoredKey(entry.attribute("name").as_string(entry.name())),
                            value.value());
    } else {
      metadata.emplace_back(openvino::kInfoKey, openvino::PrintXml(entry));
    }
  }
  return metadata;
}

absl::StatusOr<Model> ReadNet(pugi::xml_node net, openvino::ReadContext& context) {
  if (absl::string_view(net.name()) != "net") {
    return Invalid("this XML is not an OpenVINO IR: its root is <", net.name(), ">, not <net>");
  }
  context.ir_version = net.attribute("version").as_int();
  if (context.ir_version != 10 && context.ir_version != 11) {
    return Unsupported("this IR has version '", net.attribute("version").value(),
                       "'; lowbit reads versions 10 and 11");
  }
  LOWBIT_RETURN_IF_ERROR(openvino::CheckDepth(net));
  if (!net.child("pre-process").child("channel").empty()) {
    return Unsupported("the mean values in <pre-process> are not supported");
  }
  LOWBIT_ASSIGN_OR_RETURN(openvino::ReadBody body, openvino::ReadGraph(net, context, 0));
  return Model{std::move(body.graph), net.attribute("name").value(), ReadMetadata(net)};
}

}  // namespace

std::string WeightsPathOf(const std::string& xml_path) {
  namespace fs = std::filesystem;
  const fs::path usual = fs::path(xml_path).replace_extension(".bin");
  const fs::path capitals = fs::path(xml_path).replace_extension(".BIN");
  std::error_code ignored;
  const bool in_capitals = fs::path(xml_path).extension() != ".xml" &&
                           !fs::exists(usual, ignored) && fs::exists(capitals, ignored);
  return in_capitals ? capitals : usual;
}

absl::StatusOr<Model> DecodeOpenVino(absl::string_view xml,
                                     const absl::StatusOr<SharedBytes>& weights,
                                     const std::string& path, const LoadOptions& options) {
  pugi::xml_document document;
  if (const pugi::xml_parse_result parsed = document.load_buffer(xml.data(), xml.size()); !parsed) {
    const absl::string_view before = xml.substr(0, parsed.offset);
    const bool cut_short = before.size() + 1 >= xml.size();
    return Invalid(path, ":", std::count(before.begin(), before.end(), '\n') + 1, ": the XML is ",
                   cut_short ? "cut short: " : "malformed: ", parsed.description());
  }
  const std::string weights_path = WeightsPathOf(path);
  openvino::ReadContext context = {.weights = CheckWeights(weights, weights_path),
                                   .weights_path = weights_path,
                                   .options = &options};
  absl::StatusOr<Model> model = ReadNet(document.document_element(), context);
  if (model.ok()) return model;
  // A fault of the whole weights file is not that of the first layer to need it.
  const absl::Status& of_weights = context.weights.status();
  const bool for_want_of_weights =
      !of_weights.ok() && absl::EndsWith(model.status().message(), of_weights.message());
  return Within(path, for_want_of_weights ? of_weights : model.status());
}

}  // namespace lowbit
