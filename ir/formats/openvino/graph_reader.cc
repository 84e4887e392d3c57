#include "lowbit/ir/formats/openvino/graph_reader.h"

#include "absl/algorithm/container.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "lowbit/ir/formats/openvino/topology.h"
#include "lowbit/ir/formats/openvino/xml.h"
#include "lowbit/ir/formats/reading.h"
#include "lowbit/ir/ops/boundary.h"
#include "lowbit/ir/ops/contraction.h"
#include "lowbit/ir/ops/elementwise.h"
#include "lowbit/ir/ops/opaque.h"
#include "lowbit/ir/ops/recurrent.h"

namespace lowbit::openvino {
namespace {

// A later operator set may give a layer another meaning.
constexpr int kNewestOperatorSet = 16;

// N of "opsetN", else 0.
int OperatorSetOf(pugi::xml_node layer) {
  absl::string_view text = layer.attribute("version").value();
  int number = 0;
  return absl::ConsumePrefix(&text, "opset") && absl::SimpleAtoi(text, &number)
             ? std::max(number, 0)
             : 0;
}

// A port without dimensions is a scalar, or has no rank.
absl::StatusOr<TensorType> DeclaredType(pugi::xml_node port) {
  Shape shape;
  for (const pugi::xml_node extent : port.children("dim")) {
    LOWBIT_ASSIGN_OR_RETURN(Dim dim, ParseDim(extent.child_value()));
    shape.push_back(std::move(dim));
    if (shape.rank() > kMaxRank) break;
  }
  LOWBIT_RETURN_IF_ERROR(CheckShape(shape));
  return TensorType{
      ParseElement(port.attribute("precision").value()).value_or(ElementType::kUnknown),
      shape.rank() == 0 ? Shape::Unranked() : shape};
}

void KeepInfo(pugi::xml_node owner, absl::string_view key, Metadata& metadata) {
  for (const pugi::xml_node entry : owner.child("rt_info")) {
    metadata.emplace_back(key, PrintXml(entry));
  }
}

Metadata InfoOf(const LinkedLayer& layer) {
  Metadata metadata;
  KeepInfo(layer.xml, kInfoKey, metadata);
  for (const auto& [side, key] : {std::pair("input", kInputInfoKey), {"output", kOutputInfoKey}}) {
    int position = 0;
    for (const pugi::xml_node port : layer.xml.child(side).children("port")) {
      if (!port.child("rt_info").empty()) KeepInfo(port, absl::StrCat(key, position), metadata);
      ++position;
    }
  }
  return metadata;
}

// Which of a tensor's names we call it by. The others go into `metadata`.
std::string ChooseName(std::vector<std::string> names, absl::string_view preferred, bool insist,
                       Metadata& metadata) {
  const bool listed = absl::c_linear_search(names, preferred);
  if (insist && !listed) names.emplace_back(preferred);
  if (names.size() > 1) metadata.emplace_back(kNamesKey, JoinNames(names));
  if (listed || insist) return std::string(preferred);
  return names.empty() ? "" : names.front();
}

class GraphReader {
 public:
  GraphReader(const Topology& topology, const ReadContext& context, int depth)
      : topology_(topology), context_(context), depth_(depth), values_(topology.layers.size()) {}

  absl::StatusOr<ReadBody> Read() && {
    graph().Reserve(static_cast<int>(topology_.order.size()));
    for (const int index : topology_.order) {
      const LinkedLayer& layer = topology_.layers[index];
      if (const absl::Status status = ReadLayer(layer, values_[index]); !status.ok()) {
        return Within(layer.Describe(), status);
      }
    }
    graph().RemoveUnusedNodes();
    return std::move(body_);
  }

 private:
  Graph& graph() { return body_.graph; }

  absl::Status ReadLayer(const LinkedLayer& linked, Values& results) {
    Values inputs;
    for (const Source& source : linked.inputs) inputs.push_back(values_[source.layer][source.port]);
    LOWBIT_RETURN_IF_ERROR(NoticeStaleShapes(linked, inputs));
    absl::InlinedVector<OutputPort, 1> ports;
    for (size_t i = 0; i < linked.outputs.size(); ++i) {
      LOWBIT_ASSIGN_OR_RETURN(TensorType declared, DeclaredType(linked.outputs[i]));
      if (stale_ && declared.shape.ranked()) declared.shape = Shape::OfRank(declared.rank());
      ports.push_back({std::move(declared), linked.used[i]});
    }
    ImportCall layer(linked.xml.child("data"), OperatorSetOf(linked.xml), graph(), inputs, ports);
    Metadata metadata = InfoOf(linked);
    if (linked.Is("Result")) {
      results = Values(ports.size(), layer.input(0));
      return ReadResult(linked, layer, std::move(metadata));
    }

    const int first_new = graph().node_capacity();
    LOWBIT_ASSIGN_OR_RETURN(results, Import(linked, layer, metadata));
    for (size_t i = 0; i < ports.size(); ++i) {
      if (i >= results.size() && ports[i].used) return Invalid("it has no output ", i);
      if (i >= results.size() || Index(graph().producer(results[i])) < first_new) continue;
      const bool is_input = linked.Is("Parameter");
      if (!is_input) AddDeclaredShape(results[i], ports[i].declared.shape);
      graph().SetName(results[i],
                      ChooseName(SplitNames(linked.outputs[i].attribute("names").value()),
                                 linked.name(), /*insist=*/is_input, metadata));
    }
    if (const std::optional<NodeId> node = MainNode(first_new)) {
      graph().SetName(*node, std::string(linked.name()));
      graph().SetMetadata(*node, std::move(metadata));
    }
    if (linked.Is("Parameter") && IsWidenedAtBoundary(layer.Element("element_type"))) {
      LOWBIT_ASSIGN_OR_RETURN(results, Add(Convert{ElementType::kF16}, results));
    }
    return absl::OkStatus();
  }

  // OpenVINO ignores the dimensions of ports, so people resize a model by editing its parameters
  // alone. Once a port disagrees with what was inferred, we believe only the ranks of the others.
  absl::Status NoticeStaleShapes(const LinkedLayer& linked, ValueSpan inputs) {
    for (const pugi::xml_node port : linked.xml.child("input").children("port")) {
      LOWBIT_ASSIGN_OR_RETURN(const TensorType declared, DeclaredType(port));
      const TensorType& actual = graph().type(inputs.front());
      const absl::StatusOr<TensorType> merged = Merge(actual, {.shape = declared.shape});
      stale_ |= !merged.ok() || (topology_.layers[linked.inputs.front().layer].Is("Parameter") &&
                                 *merged != actual);
      inputs.remove_prefix(1);
    }
    return absl::OkStatus();
  }

  void AddDeclaredShape(ValueId value, const Shape& declared) {
    stale_ |= !graph().Refine(value, {.shape = declared}).ok();
  }

  // Of the nodes that a layer became, the one that stands for it.
  std::optional<NodeId> MainNode(int first_new) {
    const Graph& nodes = graph();
    if (first_new == nodes.node_capacity()) return std::nullopt;
    for (int index = first_new; index < nodes.node_capacity(); ++index) {
      const Op& op = nodes.op(NodeId{index});
      if (IsContraction(op) || op.As<Recurrent>() || !op.bodies().empty()) return NodeId{index};
    }
    NodeId last{nodes.node_capacity() - 1};
    if (nodes.Match<Convert>(last) && Index(nodes.producer(nodes.input(last, 0))) >= first_new) {
      last = nodes.producer(nodes.input(last, 0));
    }
    return last;
  }

  absl::StatusOr<Values> Import(const LinkedLayer& linked, ImportCall& layer, Metadata& metadata) {
    if (linked.Is("Parameter")) return ReadParameter(linked, layer, metadata);
    if (linked.Is("Const") || linked.Is("Constant")) return ReadConstant(layer);
    LOWBIT_ASSIGN_OR_RETURN(Bodies bodies, ReadBodies(linked.xml));
    Values results;
    if (layer.version() >= 1 && layer.version() <= kNewestOperatorSet) {
      if (const Importer* importer = context_.importers.Find(linked.type)) {
        results = (*importer)(layer);
      } else {
        LOWBIT_ASSIGN_OR_RETURN(results, ImportControlFlow(linked.xml, bodies, layer));
      }
    }
    const absl::Status& status = layer.builder().status();
    if (status.ok() && !results.empty()) return results;
    if (!status.ok() && !absl::IsUnimplemented(status)) return status;

    LOWBIT_ASSIGN_OR_RETURN(auto attributes, OpaqueAttributes(linked.xml, std::move(bodies)));
    if (layer.version() == 0 || layer.Has("version")) {
      attributes.insert(attributes.begin(), {std::string(kVersionAttribute),
                                             std::string(linked.xml.attribute("version").value())});
    }
    Opaque op = {std::string(kOpenVinoDomain), std::string(linked.type), layer.version(),
                 std::move(attributes)};
    for (const OutputPort& port : layer.outputs()) op.results.push_back(port.declared);
    LOWBIT_ASSIGN_OR_RETURN(Op mapped, ReadMapped(context_.options->formats, std::move(op)));
    return Add(std::move(mapped), layer.inputs());
  }

  absl::StatusOr<Bodies> ReadBodies(pugi::xml_node layer) const {
    Bodies bodies;
    for (const pugi::xml_node child : layer) {
      if (child.child("layers").empty()) continue;
      LOWBIT_ASSIGN_OR_RETURN(bodies[child.name()], ReadGraph(child, context_, depth_ + 1));
    }
    return bodies;
  }

  // OpenVINO's users pass and get f32 where an IR of version 10 says f16.
  bool IsWidenedAtBoundary(std::optional<ElementType> type) const {
    return context_.ir_version == 10 && depth_ == 0 && type == ElementType::kF16;
  }

  // Parameters are read before any result.
  void NotePosition(const LinkedLayer& layer) {
    body_.positions.emplace(layer.id, body_.positions.size());
  }

  absl::StatusOr<Values> Add(Op op, ValueSpan inputs) {
    LOWBIT_ASSIGN_OR_RETURN(const NodeId node, graph().Add(std::move(op), inputs));
    return graph().outputs(node);
  }

  absl::StatusOr<Values> ReadParameter(const LinkedLayer& linked, ImportCall& layer,
                                       Metadata& metadata) {
    const std::optional<ElementType> element = layer.Element("element_type");
    const std::string shape_text = layer.Text("shape");
    LOWBIT_RETURN_IF_ERROR(layer.builder().status());
    if (!element) return Unsupported("an input cannot have the type ", layer.Text("element_type"));
    if (linked.outputs.size() != 1 || layer.has(0))
      return Invalid("it needs one output and no input");
    LOWBIT_ASSIGN_OR_RETURN(const Shape shape, ParseShape(shape_text));
    if (shape.ranked() && absl::StrContains(shape_text, "..")) {
      metadata.emplace_back(kBoundsKey, shape_text);
    }
    Parameter op = {.type = {IsWidenedAtBoundary(element) ? ElementType::kF32 : *element, shape}};
    if (depth_ == 0) {
      LOWBIT_RETURN_IF_ERROR(PinShape(*context_.options, std::string(linked.name()), op.type));
    }
    NotePosition(linked);
    return Add(std::move(op), layer.inputs());
  }

  absl::StatusOr<Tensor> ViewWeights(ElementType type, IntSpan extents, int64_t offset) const {
    LOWBIT_RETURN_IF_ERROR(CheckExtents(extents));
    const int64_t size = ByteSize(type, ElementCount(extents));
    if (size == 0) return Tensor::Allocate(type, extents);
    LOWBIT_RETURN_IF_ERROR(context_.weights.status());
    const absl::string_view bytes = context_.weights->bytes;
    if (offset < 0 || offset > std::ssize(bytes) - size) {
      return Invalid("it needs ", size, " bytes at offset ", offset, ", but ",
                     context_.weights_path, " has only ", bytes.size(),
                     "; that file is cut short or belongs to another model");
    }
    return Tensor::View(
        type, extents,
        {reinterpret_cast<const std::byte*>(bytes.data()) + offset, static_cast<size_t>(size)},
        context_.weights->owner);
  }

  absl::StatusOr<Values> ReadConstant(ImportCall& layer) {
    const ElementType type = layer.Element("element_type").value_or(ElementType::kUnknown);
    const Ints extents = layer.IntList("shape");
    const int64_t offset = layer.Int("offset");
    const int64_t size = layer.Int("size");
    LOWBIT_RETURN_IF_ERROR(layer.builder().status());
    LOWBIT_RETURN_IF_ERROR(CheckExtents(extents));
    const TensorType declared = {type, Shape(extents)};
    if (BitWidth(type) == 0) {
      // Strings, and types that we lack such as u1, are carried as their bytes.
      LOWBIT_ASSIGN_OR_RETURN(Tensor bytes, ViewWeights(ElementType::kU8, {size}, offset));
      return Add(Opaque{std::string(kOpenVinoDomain),
                        "Const",
                        1,
                        {{"element_type", layer.Text("element_type")},
                         {"shape", PrintShape(declared.shape)},
                         {"value", std::move(bytes)}},
                        {declared}},
                 layer.inputs());
    }
    if (const int64_t needed = ByteSize(type, ElementCount(extents)); size < needed) {
      return Invalid(ToString(declared), " needs ", needed, " bytes, but its size is ", size);
    }
    LOWBIT_ASSIGN_OR_RETURN(Tensor tensor, ViewWeights(type, extents, offset));
    return Add(Constant{std::move(tensor)}, layer.inputs());
  }

  absl::Status ReadResult(const LinkedLayer& linked, ImportCall& layer, Metadata metadata) {
    Values inputs(layer.inputs().begin(), layer.inputs().end());
    if (layer.has(0) && IsWidenedAtBoundary(graph().element(inputs[0]))) {
      LOWBIT_ASSIGN_OR_RETURN(inputs, Add(Convert{ElementType::kF32}, inputs));
    }
    LOWBIT_ASSIGN_OR_RETURN(const NodeId node, graph().Add(Result(), inputs));
    NotePosition(linked);
    const Source source = linked.inputs.front();
    const LinkedLayer& producer = topology_.layers[source.layer];
    std::vector<std::string> names = SplitNames(linked.xml.attribute("output_names").value());
    if (names.empty()) names = SplitNames(producer.outputs[source.port].attribute("names").value());
    // Version 10 calls an output by the layer that makes it.
    std::string by_layer(producer.name());
    if (producer.outputs.size() > 1) absl::StrAppend(&by_layer, ".", source.port);
    const bool insist = context_.ir_version == 10 || names.empty();
    graph().SetName(node, ChooseName(std::move(names), by_layer, insist, metadata));
    if (linked.name() != ResultLayerName(graph().name(node))) {
      metadata.emplace_back(kLayerNameKey, linked.name());
    }
    graph().SetMetadata(node, std::move(metadata));
    return absl::OkStatus();
  }

  const Topology& topology_;
  const ReadContext& context_;
  int depth_;
  ReadBody body_;
  std::vector<Values> values_;  // By layer.
  bool stale_ = false;
};

}  // namespace

absl::StatusOr<ReadBody> ReadGraph(pugi::xml_node xml, const ReadContext& context, int depth) {
  if (depth > kMaxNesting) return Invalid("bodies nest deeper than the limit of ", kMaxNesting);
  LOWBIT_ASSIGN_OR_RETURN(const Topology topology, ReadTopology(xml));
  return GraphReader(topology, context, depth).Read();
}

}  // namespace lowbit::openvino
