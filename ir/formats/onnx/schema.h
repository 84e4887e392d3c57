// The numbers of onnx.proto, and the metadata keys that carry what the IR has no place for.
#pragma once

#include <array>
#include <cstdint>

#include "lowbit/ir/element_type.h"

namespace lowbit::onnx {

// A later operator set may give any op another meaning.
inline constexpr int64_t kNewestOpset = 29;

struct ModelField {
  static constexpr uint32_t kIrVersion = 1, kProducer = 2, kProducerVersion = 3, kDomain = 4,
                            kVersion = 5, kDoc = 6, kGraph = 7, kOpset = 8, kMetadata = 14,
                            kFunction = 25;
};
struct GraphField {
  static constexpr uint32_t kNode = 1, kName = 2, kInitializer = 5, kDoc = 10, kInput = 11,
                            kOutput = 12, kValueInfo = 13, kAnnotation = 14,
                            kSparseInitializer = 15, kMetadata = 16;
};
struct AnnotationField {
  static constexpr uint32_t kTensor = 1, kEntry = 2;
};
struct FunctionField {
  static constexpr uint32_t kName = 1, kInput = 4, kOutput = 5, kNode = 7, kOpset = 9, kDomain = 10,
                            kDefault = 11, kOverload = 13;
};
struct NodeField {
  static constexpr uint32_t kInput = 1, kOutput = 2, kName = 3, kType = 4, kAttribute = 5, kDoc = 6,
                            kDomain = 7, kOverload = 8, kMetadata = 9;
};
struct AttributeField {
  static constexpr uint32_t kName = 1, kFloat = 2, kInt = 3, kString = 4, kTensor = 5, kGraph = 6,
                            kFloats = 7, kInts = 8, kStrings = 9, kKind = 20, kReference = 21,
                            kSparseTensor = 22;
};
struct TensorField {
  static constexpr uint32_t kDims = 1, kType = 2, kFloats = 4, kInt32s = 5, kStrings = 6,
                            kInt64s = 7, kName = 8, kRaw = 9, kDoubles = 10, kUint64s = 11,
                            kExternal = 13, kLocation = 14;
};
struct SparseTensorField {
  static constexpr uint32_t kValues = 1, kIndices = 2, kDims = 3;
};
struct ValueInfoField {
  static constexpr uint32_t kName = 1, kType = 2, kDoc = 3, kMetadata = 4;
};
// TypeProto and the messages inside it.
struct TypeField {
  static constexpr uint32_t kTensor = 1, kElement = 1, kShape = 2, kDim = 1, kDimValue = 1,
                            kDimName = 2;
};
// An entry of metadata, or an imported operator set.
struct PairField {
  static constexpr uint32_t kKey = 1, kValue = 2;
};

enum class AttributeKind : uint8_t {
  kUndefined,
  kFloat,
  kInt,
  kString,
  kTensor,
  kGraph,
  kFloats,
  kInts,
  kStrings,
  kTensors,
  kGraphs,
  kSparseTensor,
};

// Indexed by TensorProto.DataType.
inline constexpr auto kDataTypes = [] {
  using enum ElementType;
  return std::array{kUnknown,    kF32,    kU8,         kI8,         kU16,   kI16,
                    kI32,        kI64,    kString,     kBool,       kF16,   kF64,
                    kU32,        kU64,    kComplex64,  kComplex128, kBF16,  kF8E4M3,
                    kF8E4M3Fnuz, kF8E5M2, kF8E5M2Fnuz, kU4,         kI4,    kF4E2M1,
                    kF8E8M0,     kU2,     kI2,         kF6E2M3,     kF6E3M2};
}();

constexpr ElementType ElementOf(int64_t data_type) {
  const bool known = data_type >= 0 && data_type < std::ssize(kDataTypes);
  return known ? kDataTypes[data_type] : ElementType::kUnknown;
}

// 0 for a type that ONNX lacks.
constexpr int64_t DataTypeOf(ElementType element) {
  int64_t data_type = std::ssize(kDataTypes) - 1;
  while (data_type > 0 && kDataTypes[data_type] != element) --data_type;
  return data_type;
}

inline constexpr absl::string_view kOwnPrefix = "onnx:";
inline constexpr absl::string_view kOpsetKey = "onnx:opset";
inline constexpr absl::string_view kIrVersionKey = "onnx:ir_version";
inline constexpr absl::string_view kModelVersionKey = "onnx:model_version";
inline constexpr absl::string_view kDocKey = "onnx:doc";
inline constexpr absl::string_view kProducerKey = "onnx:producer";
inline constexpr absl::string_view kGraphDocKey = "onnx:graph_doc";
inline constexpr absl::string_view kGraphMetadataPrefix = "onnx:graph:";
// A TypeProto that is no tensor's, in hexadecimal.
inline constexpr absl::string_view kTypeKey = "onnx:type";
// Names an opaque attribute that is a whole AttributeProto, in hexadecimal.
inline constexpr absl::string_view kRawAttribute = "onnx:attribute";

struct ModelText {
  uint32_t field;
  absl::string_view key;
};
inline constexpr std::array<ModelText, 4> kModelTexts = {{
    {ModelField::kProducer, kProducerKey},
    {ModelField::kProducerVersion, "onnx:producer_version"},
    {ModelField::kDomain, "onnx:domain"},
    {ModelField::kDoc, kDocKey},
}};

}  // namespace lowbit::onnx
