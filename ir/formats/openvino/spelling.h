// How an IR spells types, names and ops: what its reader and its writer must agree on.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "lowbit/ir/builder.h"
#include "lowbit/ir/formats/overhang.h"
#include "lowbit/ir/ops/elementwise.h"
#include "lowbit/ir/ops/reduction.h"

namespace lowbit::openvino {

// Keys of metadata. XML is kept as text.
inline constexpr absl::string_view kSectionKey = "openvino:section";  // XML, within <net>.
inline constexpr absl::string_view kInfoKey = "openvino:rt_info";     // XML, within <rt_info>.
// The same for ports. The port's position follows.
inline constexpr absl::string_view kInputInfoKey = "openvino:input_rt_info:";
inline constexpr absl::string_view kOutputInfoKey = "openvino:output_rt_info:";
inline constexpr absl::string_view kNamesKey = "openvino:names";  // All the names of one tensor.
inline constexpr absl::string_view kLayerNameKey = "openvino:layer_name";  // Of a Result.
inline constexpr absl::string_view kBoundsKey = "openvino:shape";  // A shape such as "1..8,3".

// Attributes of an opaque layer that are not those of its <data>. Nor are bodies and tensors.
// The first "version" names an operator set other than "opsetN".
inline constexpr absl::string_view kVersionAttribute = "version";
// XML, such as port maps. It calls a body's parameters and then its results 0, 1, 2 and so on.
inline constexpr absl::string_view kChildrenAttribute = "xml_children";

// An element type is "f32" in an attribute and "FP32" on a port. Either is read.
struct TypeSpelling {
  ElementType type;
  const char* attribute;
  const char* precision;
};
const TypeSpelling* FindSpelling(ElementType type);  // Null if OpenVINO lacks the type.
std::optional<ElementType> ParseElement(absl::string_view text);

// "1,3,?", or "..." if unranked. A bounded dimension, "1..8", is read as unknown.
std::string PrintShape(const Shape& shape);
absl::StatusOr<Dim> ParseDim(absl::string_view text);
absl::StatusOr<Shape> ParseShape(absl::string_view text);

// The names of one tensor: "a,b\,c".
std::vector<std::string> SplitNames(absl::string_view text);
std::string JoinNames(const std::vector<std::string>& names);

// What the Result layer of an output is usually called.
std::string ResultLayerName(absl::string_view output);

// An op of ours that is one layer, with the operator set that brought the layer.
template <typename Kind>
struct LayerOf {
  Kind kind;
  absl::string_view type;
  int version = 1;
};

inline constexpr LayerOf<Unary::Kind> kUnaryLayers[] = {
    {Unary::Kind::kAbs, "Abs"},         {Unary::Kind::kNegate, "Negative"},
    {Unary::Kind::kSign, "Sign"},       {Unary::Kind::kRelu, "ReLU"},
    {Unary::Kind::kFloor, "Floor"},     {Unary::Kind::kCeil, "Ceiling"},
    {Unary::Kind::kRound, "Round", 5},  {Unary::Kind::kSqrt, "Sqrt"},
    {Unary::Kind::kExp, "Exp"},         {Unary::Kind::kLog, "Log"},
    {Unary::Kind::kSin, "Sin"},         {Unary::Kind::kCos, "Cos"},
    {Unary::Kind::kTanh, "Tanh"},       {Unary::Kind::kSigmoid, "Sigmoid"},
    {Unary::Kind::kErf, "Erf"},         {Unary::Kind::kNot, "LogicalNot"},
    {Unary::Kind::kIsNan, "IsNaN", 10},
};

inline constexpr LayerOf<Binary::Kind> kBinaryLayers[] = {
    {Binary::Kind::kAdd, "Add"},
    {Binary::Kind::kSubtract, "Subtract"},
    {Binary::Kind::kMultiply, "Multiply"},
    {Binary::Kind::kDivide, "Divide"},
    {Binary::Kind::kModulo, "FloorMod"},
    {Binary::Kind::kRemainder, "Mod"},
    {Binary::Kind::kPower, "Power"},
    {Binary::Kind::kMinimum, "Minimum"},
    {Binary::Kind::kMaximum, "Maximum"},
    {Binary::Kind::kPRelu, "PReLU"},
    {Binary::Kind::kEqual, "Equal"},
    {Binary::Kind::kLess, "Less"},
    {Binary::Kind::kLessEqual, "LessEqual"},
    {Binary::Kind::kGreater, "Greater"},
    {Binary::Kind::kGreaterEqual, "GreaterEqual"},
    {Binary::Kind::kAnd, "LogicalAnd"},
    {Binary::Kind::kOr, "LogicalOr"},
    {Binary::Kind::kXor, "LogicalXor", 2},
};

inline constexpr LayerOf<Activation::Kind> kPlainActivationLayers[] = {
    {Activation::Kind::kHardSwish, "HSwish", 4},
    {Activation::Kind::kSoftplus, "SoftPlus", 4},
    {Activation::Kind::kMish, "Mish", 4},
};

inline constexpr LayerOf<Reduce::Kind> kReduceLayers[] = {
    {Reduce::Kind::kSum, "ReduceSum"},      {Reduce::Kind::kMean, "ReduceMean"},
    {Reduce::Kind::kMax, "ReduceMax"},      {Reduce::Kind::kMin, "ReduceMin"},
    {Reduce::Kind::kProduct, "ReduceProd"}, {Reduce::Kind::kL2, "ReduceL2", 4},
};

std::string ConvolutionType(bool grouped, bool transposed);

// The words for the values of our enums, in their order. Empty where OpenVINO has none.
using Words = absl::Span<const absl::string_view>;
inline constexpr absl::string_view kAutoPadWords[] = {"explicit", "same_upper", "same_lower"};
inline constexpr absl::string_view kPadModeWords[] = {"constant", "edge", "reflect", "symmetric",
                                                      ""};
inline constexpr absl::string_view kResizeModeWords[] = {"nearest", "linear_onnx", "cubic"};
inline constexpr absl::string_view kCoordinatesWords[] = {
    "half_pixel", "", "pytorch_half_pixel", "align_corners", "asymmetric", "tf_half_pixel_for_nn"};
inline constexpr absl::string_view kNearestWords[] = {"round_prefer_floor", "round_prefer_ceil",
                                                      "floor", "ceil"};
inline constexpr absl::string_view kDirectionWords[] = {"forward", "reverse", "bidirectional"};

template <typename Enum>
std::string WordOf(Enum value, Words words) {
  return std::string(words[static_cast<int>(value)]);
}

// `values`, or `count` times `usual` if it is empty.
Ints OrElse(const Ints& values, int64_t count, int64_t usual);
std::vector<OpaqueAttribute> WindowAttributes(const Window& window, int64_t rank,
                                              bool with_dilations);

// OpenVINO's "ceil" keeps a last window that starts in the end padding; Pool and "ceil_torch"
// drop it. Says whether there is sure to be no such window.
bool CeilModesAgree(const Pool& pool, const Shape& x);

// Where there is padding, OpenVINO's average also counts what a last window overhangs.
bool MayCountOverhang(const Pool& pool);

struct MixedPads {
  ValueId added;    // The positive entries, and 0 for the others.
  ValueId cropped;  // The negative ones.
};
// Our Pad crops before it copies borders, and OpenVINO's after. Absent if no axis can tell.
std::optional<MixedPads> SplitMixedPads(Builder& b, ValueId pads);

// The indices that put blocks of `size` elements, such as the gates of an LSTM, in `order`.
Ints BlockIndices(IntSpan order, int64_t size);

}  // namespace lowbit::openvino
