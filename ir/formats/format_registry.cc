#include "lowbit/ir/formats/format_registry.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "lowbit/ir/ops/opaque.h"
#include "lowbit/ir/patch.h"

namespace lowbit {
namespace {

using AttributeValue = decltype(OpaqueAttribute::value);

// An IR holds every attribute as text.
bool ParseText(absl::string_view text, bool& out) { return absl::SimpleAtob(text, &out); }
bool ParseText(absl::string_view text, int64_t& out) { return absl::SimpleAtoi(text, &out); }
bool ParseText(absl::string_view text, double& out) { return absl::SimpleAtod(text, &out); }
template <typename T>
bool ParseText(absl::string_view text, T& out) {
  out.clear();
  for (const absl::string_view item : absl::StrSplit(text, ',', absl::SkipWhitespace())) {
    if (!ParseText(item, out.emplace_back())) return false;
  }
  return true;
}

template <typename T>
constexpr bool kIsPlain =
    std::same_as<T, bool*> || std::same_as<T, int64_t*> || std::same_as<T, double*> ||
    std::same_as<T, Ints*> || std::same_as<T, std::vector<double>*>;

// False if `value` is of another kind than the field.
template <typename T>
bool ReadField(const AttributeValue& value, const T& field) {
  const auto* text = std::get_if<std::string>(&value);
  if constexpr (kIsPlain<T>) {
    using Stored = std::conditional_t<std::same_as<T, bool*>, int64_t, std::remove_pointer_t<T>>;
    const Stored* stored = std::get_if<Stored>(&value);
    if (stored != nullptr) *field = *stored;
    return stored != nullptr || (text != nullptr && ParseText(*text, *field));
  } else if constexpr (std::same_as<T, std::string*>) {
    if (text != nullptr) *field = *text;
    return text != nullptr;
  } else if constexpr (std::same_as<T, EnumField>) {
    const auto* found = text ? std::ranges::find(field.names, *text) : field.names.end();
    if (found != field.names.end()) *field.value = found - field.names.begin();
    return found != field.names.end();
  }
  return false;
}

absl::Status ReadFields(const Opaque& node, const FieldList& fields) {
  for (const OpaqueAttribute& attribute : node.attributes) {
    const auto field = std::ranges::find(fields, attribute.name, &Field::name);
    if (field == fields.end()) return Unsupported(attribute.name);
    if (!std::visit([&](const auto& to) { return ReadField(attribute.value, to); }, field->value)) {
      return Invalid("attribute '", attribute.name, "' does not fit that field of its op");
    }
  }
  return absl::OkStatus();
}

template <typename T>
absl::StatusOr<AttributeValue> WriteField(const T& field) {
  if constexpr (std::same_as<T, bool*>) {
    return AttributeValue(int64_t{*field});
  } else if constexpr (kIsPlain<T> || std::same_as<T, std::string*>) {
    return AttributeValue(*field);
  } else if constexpr (std::same_as<T, EnumField>) {
    return AttributeValue(std::string(field.names[*field.value]));
  }
  return Unsupported("a mapping cannot hold a field of its type");
}

absl::StatusOr<Op> AsOpaque(const OpMapping& mapping, const Graph& graph, NodeId node) {
  Opaque op = {mapping.domain, mapping.type, mapping.version};
  for (const Field& field : graph.op(node).fields()) {
    auto value = std::visit([](const auto& from) { return WriteField(from); }, field.value);
    if (!value.ok())
      return Within(absl::StrCat(graph.Label(node), ": ", field.name), value.status());
    op.attributes.push_back({std::string(field.name), *std::move(value)});
  }
  for (const ValueId result : graph.outputs(node)) op.results.push_back(graph.type(result));
  return Op(std::move(op));
}

absl::Status MakeOpaque(const FormatRegistry& registry, bool for_onnx, Graph& graph) {
  LOWBIT_RETURN_IF_ERROR(EditBodies(graph, [&](NodeId /*owner*/, int /*index*/, Graph& body) {
    return MakeOpaque(registry, for_onnx, body);
  }));
  for (const NodeId node : graph.Order()) {
    if (!graph.contains(node)) continue;
    const auto mapping = std::ranges::find_if(registry.mappings, [&](const OpMapping& m) {
      return (m.domain != kOpenVinoDomain) == for_onnx &&
             m.prototype.name() == graph.op(node).name();
    });
    if (mapping == registry.mappings.end()) continue;
    LOWBIT_ASSIGN_OR_RETURN(Op op, AsOpaque(*mapping, graph, node));
    Patch patch(graph);
    patch.ReplaceOutputs(node, patch.AddMultiInPlaceOf(node, std::move(op), graph.inputs(node)));
    LOWBIT_RETURN_IF_ERROR(graph.Apply(std::move(patch)));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Op> ReadMapped(const FormatRegistry* registry, Opaque node) {
  for (const OpMapping& mapping :
       registry ? absl::Span<const OpMapping>(registry->mappings) : absl::Span<const OpMapping>()) {
    if (mapping.domain != node.domain || mapping.type != node.type) continue;
    absl::StatusOr<Op> op =
        mapping.prototype.Edited([&](const FieldList& fields) { return ReadFields(node, fields); });
    if (!absl::IsUnimplemented(op.status())) return op;
  }
  return Op(std::move(node));
}

absl::StatusOr<EncodedModel> EncodeMapped(
    const FormatRegistry* registry, const Model& model, bool for_onnx,
    absl::FunctionRef<absl::StatusOr<EncodedModel>(const Model&)> encode) {
  if (registry == nullptr || registry->mappings.empty()) return encode(model);
  Model copy = model;
  LOWBIT_RETURN_IF_ERROR(MakeOpaque(*registry, for_onnx, copy.graph));
  return encode(copy);
}

}  // namespace lowbit
