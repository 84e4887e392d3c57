#include "lowbit/ir/formats/metadata.h"
#include "lowbit/ir/formats/openvino/graph_writer.h"
#include "lowbit/ir/formats/openvino/layer_builder.h"
#include "lowbit/ir/formats/openvino/openvino.h"
#include "lowbit/ir/formats/openvino/xml.h"
#include "lowbit/ir/ops/boundary.h"

namespace lowbit {
namespace {

absl::Status WriteMetadata(const Metadata& metadata, pugi::xml_node net) {
  pugi::xml_node info;
  for (const auto& [key, value] : metadata) {
    if (key == openvino::kSectionKey) LOWBIT_RETURN_IF_ERROR(openvino::AppendXml(net, value));
    const std::optional<absl::string_view> own = UserKey(key);
    if (!own) continue;
    // Even an empty <rt_info> would hide the sections of an old IR from OpenVINO.
    if (info.empty()) info = net.append_child("rt_info");
    const pugi::xml_node entry = info.append_child("info");
    openvino::SetAttribute(entry, "name", *own);
    openvino::SetAttribute(entry, "value", value);
  }
  return openvino::AppendInfo(net, metadata, openvino::kInfoKey);
}

// The children of <layers> or <edges> as text. Printing each at once keeps the tree in the cache.
class Section {
 public:
  explicit Section(const char* name) : name_(name) {}

  absl::Status Take(pugi::xml_node net) {
    constexpr size_t kPieceBytes = size_t{1} << 20;
    pugi::xml_node section = net.child(name_);
    LOWBIT_RETURN_IF_ERROR(openvino::CheckDepth(section, 1));
    if (pieces_.back().size() > kPieceBytes) pieces_.emplace_back().reserve(kPieceBytes * 9 / 8);
    for (const pugi::xml_node child : section) openvino::PrintIndented(child, 2, pieces_.back());
    section.remove_children();
    return absl::OkStatus();
  }

  // Moves `frame` into `file` up to this section, which is empty there, and then the section.
  void Fill(absl::string_view& frame, FileContents& file) && {
    const std::string empty = absl::StrCat("<", name_, " />");
    const size_t start = frame.find(empty);
    file.pieces.emplace_back(absl::StrCat(frame.substr(0, start), "<", name_, ">\n"));
    for (std::string& piece : pieces_) file.pieces.emplace_back(std::move(piece));
    file.pieces.emplace_back(absl::StrCat("\t</", name_, ">"));
    frame.remove_prefix(start + empty.size());
  }

 private:
  const char* name_;
  std::vector<std::string> pieces_ = {""};
};

std::vector<std::string> NotesOn(const openvino::Holdings& holds) {
  std::vector<std::string> notes;
  const auto note = [&](absl::string_view before, int count, absl::string_view after) {
    if (count > 0)
      notes.push_back(absl::StrCat(before, count, count == 1 ? " product" : " products", after));
  };
  note("with VNNI, the target openvino-fast is markedly quicker: this has ", holds.split_layers,
       " in parts, which cannot saturate");
  note("OpenVINO has no integer kernel for ", holds.float_layers, " of codes, and will use f32");
  note("OpenVINO is kept from lowering ", holds.barred_layers, " itself, which it may get wrong");
  return notes;
}

absl::StatusOr<EncodedModel> Encode(const Model& model, const std::string& path,
                                    const SaveOptions& options) {
  const openvino::Exporters exporters(options.assumes_vnni);
  openvino::LayerBuilder builder(exporters);
  builder.Translate(model.graph);
  const openvino::Holdings& holds = builder.holds();
  LOWBIT_ASSIGN_OR_RETURN(const Graph layers, std::move(builder).Finish());

  pugi::xml_document document;
  document.append_child(pugi::node_declaration).append_attribute("version") = "1.0";
  const pugi::xml_node net = document.append_child("net");
  openvino::SetAttribute(net, "name", model.name);
  openvino::SetAttribute(net, "version", "11");
  openvino::WeightsFile weights(WeightsPathOf(path));
  Section sections[] = {Section("layers"), Section("edges")};
  LOWBIT_RETURN_IF_ERROR(openvino::WriteGraph(layers, net, weights, [&] {
    for (Section& section : sections) LOWBIT_RETURN_IF_ERROR(section.Take(net));
    return absl::OkStatus();
  }));
  LOWBIT_RETURN_IF_ERROR(WriteMetadata(model.metadata, net));
  LOWBIT_RETURN_IF_ERROR(openvino::CheckDepth(net));

  EncodedModel encoded;
  encoded.notes = NotesOn(holds);
  encoded.files.push_back(std::move(weights).Finish());
  encoded.files.push_back({.path = path});
  std::string frame;
  openvino::PrintIndented(document, 0, frame);
  absl::string_view rest = frame;
  for (Section& section : sections) std::move(section).Fill(rest, encoded.files.back());
  encoded.files.back().pieces.emplace_back(std::string(rest));
  for (const NodeId node : model.graph.parameters()) {
    if (!model.graph.Match<Parameter>(node)->fallback) continue;
    encoded.notes.push_back(absl::StrCat("input '", model.graph.name(model.graph.output(node)),
                                         "' must now be given: OpenVINO has no default values"));
  }
  return encoded;
}

}  // namespace

absl::StatusOr<EncodedModel> EncodeOpenVino(const Model& model, const std::string& path,
                                            const SaveOptions& options) {
  absl::StatusOr<EncodedModel> encoded =
      EncodeMapped(options.formats, model, /*for_onnx=*/false,
                   [&](const Model& plain) { return Encode(plain, path, options); });
  LOWBIT_RETURN_IF_ERROR(Within(path, encoded.status()));
  return encoded;
}

}  // namespace lowbit
