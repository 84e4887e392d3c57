#include "lowbit/ir/formats/openvino/onnx_equivalents.h"

#include "absl/strings/str_replace.h"
#include "lowbit/ir/ops/inference.h"

namespace lowbit::openvino {
namespace {

// The operator set whose meaning imported ops get, unless they came later.
constexpr int kOnnxVersion = 13;

// An elementwise op without attributes.
struct Equivalent {
  absl::string_view onnx;
  absl::string_view layer;
  int layer_version = 1;
  int onnx_version = kOnnxVersion;
};

constexpr Equivalent kEquivalents[] = {
    {"Tan", "Tan"},
    {"Asin", "Asin"},
    {"Acos", "Acos"},
    {"Atan", "Atan"},
    {"Sinh", "Sinh"},
    {"Cosh", "Cosh"},
    {"Asinh", "Asinh", 4},
    {"Acosh", "Acosh", 4},
    {"Atanh", "Atanh", 4},
    {"Softsign", "SoftSign", 9},
    {"BitwiseAnd", "BitwiseAnd", 13, 18},
    {"BitwiseOr", "BitwiseOr", 13, 18},
    {"BitwiseXor", "BitwiseXor", 13, 18},
    {"BitwiseNot", "BitwiseNot", 13, 18},
};

Values AddOnnx(ImportCall& layer, absl::string_view type, ValueSpan inputs, Attributes attributes,
               std::vector<TensorType> results, int version = kOnnxVersion) {
  return layer.Add(
      Opaque{"", std::string(type), version, std::move(attributes), std::move(results)}, inputs);
}

TensorType Declared(const ImportCall& layer, size_t port, ElementType element) {
  return {element,
          port < layer.outputs().size() ? layer.outputs()[port].declared.shape : Shape::Unranked()};
}

Values ImportPlain(const Equivalent& equivalent, ImportCall& layer) {
  // ONNX's bitwise ops take no bool.
  if (!IsNumber(layer.element(0))) return {};
  const TensorType type =
      layer.has(1) ? Declared(layer, 0, layer.element(0)) : layer.builder().type(layer.input(0));
  return AddOnnx(layer, equivalent.onnx, layer.inputs(), {}, {type}, equivalent.onnx_version);
}

Values ImportCumSum(ImportCall& layer) {
  Builder& b = layer.builder();
  const ValueId axis = layer.has(1) ? layer.input(1) : b.Scalar(ElementType::kI64, 0);
  return AddOnnx(layer, "CumSum", {layer.input(0), axis},
                 {{"exclusive", int64_t{layer.Flag("exclusive", false)}},
                  {"reverse", int64_t{layer.Flag("reverse", false)}}},
                 {b.type(layer.input(0))});
}

Values ImportNonZero(ImportCall& layer) {
  const std::optional<ElementType> type = layer.Element("output_type", "i64");
  if (!type) return {};
  const Values indices =
      AddOnnx(layer, "NonZero", layer.inputs(), {}, {Declared(layer, 0, ElementType::kI64)});
  return {layer.builder().ConvertTo(indices[0], *type)};
}

Values ImportTopK(ImportCall& layer) {
  const std::optional<ElementType> index_type = layer.Element("index_element_type", "i32");
  if (!index_type) return {};
  Builder& b = layer.builder();
  const ValueId x = layer.input(0);
  const bool largest = layer.Word("mode", "max") == "max";
  const int64_t axis = layer.Int("axis");
  Values results;
  if (layer.Integer(1) == 1) {
    const Reduce extreme = {largest ? Reduce::Kind::kMax : Reduce::Kind::kMin, Ints{axis}, true};
    results = {b.Add(extreme, {x}), b.Add(ArgExtreme{largest, axis, /*keep_dims=*/true}, {x})};
  } else if (layer.Word("sort", "value") != "index") {
    results = AddOnnx(
        layer, "TopK", {x, layer.IndexList(1)}, {{"axis", axis}, {"largest", int64_t{largest}}},
        {Declared(layer, 0, layer.element(0)), Declared(layer, 1, ElementType::kI64)});
  }
  if (!results.empty()) results[1] = b.ConvertTo(results[1], *index_type);
  return results;
}

// The two place a window of even size differently.
Values ImportLrn(ImportCall& layer) {
  if (layer.Integer(1) != 1 || layer.Int("size") % 2 == 0) return {};
  return AddOnnx(layer, "LRN", {layer.input(0)},
                 {{"alpha", layer.Real("alpha")},
                  {"beta", layer.Real("beta")},
                  {"bias", layer.Real("bias")},
                  {"size", layer.Int("size")}},
                 {layer.builder().type(layer.input(0))});
}

template <typename T>
T AttributeOr(const Opaque& op, absl::string_view name, T fallback) {
  for (const OpaqueAttribute& attribute : op.attributes) {
    const T* value = std::get_if<T>(&attribute.value);
    if (attribute.name == name && value != nullptr) return *value;
  }
  return fallback;
}

bool IsSet(const Opaque& op, absl::string_view name, int64_t fallback = 0) {
  return AttributeOr(op, name, fallback) != 0;
}

Values ExportTopK(const Opaque& op, const ExportCall& call) {
  const auto k = static_cast<double>(AttributeOr<int64_t>(op, "k", 1));
  return call.Emit("TopK", 11,
                   {call.input(0), call.has(1) ? AsScalar(call.b, call.input(1))
                                               : call.b.Scalar(ElementType::kI64, k)},
                   TopKAttributes(AttributeOr<int64_t>(op, "axis", -1), IsSet(op, "largest", 1)));
}

Values ExportLrn(const Opaque& op, const ExportCall& call) {
  const auto size = AttributeOr<int64_t>(op, "size", 0);
  if (size % 2 == 0) return {};
  return call.Emit("LRN", 1, {call.input(0), call.b.List({1})},
                   {{"alpha", AttributeOr(op, "alpha", 1e-4)},
                    {"beta", AttributeOr(op, "beta", 0.75)},
                    {"bias", AttributeOr(op, "bias", 1.0)},
                    {"size", size}});
}

}  // namespace

void AddOnnxEquivalents(Importers& importers) {
  for (const Equivalent& equivalent : kEquivalents) {
    importers.Add(equivalent.layer,
                  [&equivalent](ImportCall& layer) { return ImportPlain(equivalent, layer); });
  }
  importers.Add("CumSum", ImportCumSum);
  importers.Add("NonZero", ImportNonZero);
  importers.Add("TopK", ImportTopK);
  importers.Add("LRN", ImportLrn);
  importers.Add("Einsum", [](ImportCall& layer) {
    return AddOnnx(layer, "Einsum", layer.inputs(), {{"equation", layer.Text("equation")}},
                   {Declared(layer, 0, layer.element(0))});
  });
}

Values ExportEquivalent(const Opaque& op, const ExportCall& call) {
  for (const Equivalent& equivalent : kEquivalents) {
    if (op.type == equivalent.onnx)
      return call.Emit(equivalent.layer, equivalent.layer_version, call.inputs);
  }
  if (op.type == "CumSum") {
    return call.Emit(
        "CumSum", 3, {call.input(0), AsScalar(call.b, call.input(1))},
        {{"exclusive", Flag(IsSet(op, "exclusive"))}, {"reverse", Flag(IsSet(op, "reverse"))}});
  }
  if (op.type == "NonZero") return call.Emit("NonZero", 3, call.inputs, {{"output_type", "i64"}});
  if (op.type == "Einsum") {
    return call.Emit("Einsum", 7, call.inputs,
                     {{"equation", absl::StrReplaceAll(AttributeOr<std::string>(op, "equation", ""),
                                                       {{" ", ""}})}});
  }
  if (op.type == "TopK") return ExportTopK(op, call);
  return op.type == "LRN" ? ExportLrn(op, call) : Values();
}

}  // namespace lowbit::openvino
