#include "lowbit/ir/formats/openvino/onnx_equivalents.h"

#include "absl/strings/str_replace.h"
#include "lowbit/ir/ops/composite.h"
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

// One that has no decomposition is only carried.
Values ImportEinsum(ImportCall& layer) {
  const Composite op = {"", "Einsum", kOnnxVersion, {{"equation", layer.Text("equation")}}};
  if (op.Infer(layer.builder().operands(layer.inputs())).ok()) return layer.Add(op, layer.inputs());
  return layer.Add(op.AsOpaque({Declared(layer, 0, layer.element(0))}), layer.inputs());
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
  importers.Add("LRN", ImportLrn);
  importers.Add("Einsum", ImportEinsum);
}

Values ExportEquivalent(const Opaque& op, const ExportCall& call) {
  for (const Equivalent& equivalent : kEquivalents) {
    if (op.type == equivalent.onnx)
      return call.Emit(equivalent.layer, equivalent.layer_version, call.inputs);
  }
  if (op.type == "Einsum") {
    return call.Emit("Einsum", 7, call.inputs,
                     {{"equation", absl::StrReplaceAll(AttributeOr<std::string>(op, "equation", ""),
                                                       {{" ", ""}})}});
  }
  return op.type == "LRN" ? ExportLrn(op, call) : Values();
}

}  // namespace lowbit::openvino
