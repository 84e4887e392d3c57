#include "lowbit/ir/formats/openvino/spelling.h"

#include "absl/algorithm/container.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"

namespace lowbit::openvino {
namespace {

constexpr TypeSpelling kTypes[] = {
    {ElementType::kF32, "f32", "FP32"},
    {ElementType::kF16, "f16", "FP16"},
    {ElementType::kI64, "i64", "I64"},
    {ElementType::kI32, "i32", "I32"},
    {ElementType::kI8, "i8", "I8"},
    {ElementType::kU8, "u8", "U8"},
    {ElementType::kBool, "boolean", "BOOL"},
    {ElementType::kU2, "u2", "U2"},
    {ElementType::kU4, "u4", "U4"},
    {ElementType::kI4, "i4", "I4"},
    {ElementType::kU16, "u16", "U16"},
    {ElementType::kI16, "i16", "I16"},
    {ElementType::kU32, "u32", "U32"},
    {ElementType::kU64, "u64", "U64"},
    {ElementType::kF4E2M1, "f4e2m1", "F4E2M1"},
    {ElementType::kNF4, "nf4", "NF4"},
    {ElementType::kF8E4M3, "f8e4m3", "F8E4M3"},
    {ElementType::kF8E5M2, "f8e5m2", "F8E5M2"},
    {ElementType::kF8E8M0, "f8e8m0", "F8E8M0"},
    {ElementType::kBF16, "bf16", "BF16"},
    {ElementType::kF64, "f64", "FP64"},
    {ElementType::kString, "string", "STRING"},
    {ElementType::kUnknown, "dynamic", "UNSPECIFIED"},
    {ElementType::kUnknown, "undefined", "UNSPECIFIED"},
};

}  // namespace

const TypeSpelling* FindSpelling(ElementType type) {
  for (const TypeSpelling& spelling : kTypes) {
    if (spelling.type == type) return &spelling;
  }
  return nullptr;
}

std::optional<ElementType> ParseElement(absl::string_view text) {
  text = absl::StripAsciiWhitespace(text);
  for (const TypeSpelling& spelling : kTypes) {
    if (absl::EqualsIgnoreCase(text, spelling.attribute) ||
        absl::EqualsIgnoreCase(text, spelling.precision)) {
      return spelling.type;
    }
  }
  return std::nullopt;
}

std::string PrintShape(const Shape& shape) {
  if (!shape.ranked()) return "...";
  return absl::StrJoin(shape.dims(), ",", [](std::string* out, const Dim& dim) {
    out->append(dim.known() ? ToString(dim) : "?");
  });
}

absl::StatusOr<Dim> ParseDim(absl::string_view text) {
  text = absl::StripAsciiWhitespace(text);
  if (int64_t extent = 0; absl::SimpleAtoi(text, &extent) && extent >= 0) return Dim(extent);
  if (text == "?" || text == "-1" || absl::StrContains(text, "..")) return Dim();
  return Invalid("'", text, "' is not a dimension; expected a 64-bit extent, ? or a range");
}

absl::StatusOr<Shape> ParseShape(absl::string_view text) {
  text = absl::StripSuffix(absl::StripPrefix(absl::StripAsciiWhitespace(text), "["), "]");
  if (text == "...") return Shape::Unranked();
  Shape shape;
  for (const absl::string_view item : absl::StrSplit(text, ',', absl::SkipWhitespace())) {
    LOWBIT_ASSIGN_OR_RETURN(Dim dim, ParseDim(item));
    shape.push_back(std::move(dim));
    if (shape.rank() > kMaxRank) break;
  }
  LOWBIT_RETURN_IF_ERROR(CheckShape(shape));
  return shape;
}

std::vector<std::string> SplitNames(absl::string_view text) {
  std::vector<std::string> names;
  std::string name;
  for (absl::string_view piece : absl::StrSplit(text, ',')) {
    const bool continues = absl::ConsumeSuffix(&piece, "\\");
    absl::StrAppend(&name, piece, continues ? "," : "");
    if (!continues && !name.empty()) names.push_back(std::exchange(name, ""));
  }
  return names;
}

std::string JoinNames(const std::vector<std::string>& names) {
  return absl::StrJoin(names, ",", [](std::string* out, const std::string& name) {
    out->append(absl::StrReplaceAll(name, {{",", "\\,"}}));
    // The format has no way to end a name with a backslash.
    if (absl::EndsWith(name, "\\")) out->push_back('_');
  });
}

std::string ResultLayerName(absl::string_view output) {
  return absl::StrCat(output, "/sink_port_0");
}

std::string ConvolutionType(bool grouped, bool transposed) {
  return absl::StrCat(grouped ? "Group" : "", "Convolution", transposed ? "BackpropData" : "");
}

Ints OrElse(const Ints& values, int64_t count, int64_t usual) {
  return values.empty() ? Ints(count, usual) : values;
}

std::vector<OpaqueAttribute> WindowAttributes(const Window& window, int64_t rank,
                                              bool with_dilations) {
  std::vector<OpaqueAttribute> attributes = {{"strides", OrElse(window.strides, rank, 1)},
                                             {"pads_begin", OrElse(window.pads_begin, rank, 0)},
                                             {"pads_end", OrElse(window.pads_end, rank, 0)},
                                             {"auto_pad", WordOf(window.auto_pad, kAutoPadWords)}};
  if (with_dilations) attributes.push_back({"dilations", OrElse(window.dilations, rank, 1)});
  return attributes;
}

bool CeilModesAgree(const Pool& pool, const Shape& x) {
  const std::optional<WindowAxes> axes = pool.Geometry(x);
  if (!axes) return false;
  for (const WindowAxis& axis : *axes) {
    if (axis.pad_end + axis.stride <= axis.span()) continue;
    if (!axis.input.known() || DropsLastWindow(axis)) return false;
  }
  return true;
}

bool MayCountOverhang(const Pool& pool) {
  const auto is_positive = [](int64_t pad) { return pad > 0; };
  return pool.kind == Pool::Kind::kAverage && pool.ceil_mode && pool.count_padding &&
         pool.window.auto_pad == Window::AutoPad::kExplicit &&
         (absl::c_any_of(pool.window.pads_begin, is_positive) ||
          absl::c_any_of(pool.window.pads_end, is_positive));
}

std::optional<MixedPads> SplitMixedPads(Builder& b, ValueId pads) {
  const std::optional<Ints> known = b.operands({pads}).Integers(0);
  if (!known) {
    pads = b.ConvertTo(pads, ElementType::kI64);
    const ValueId zero = b.Scalar(ElementType::kI64, 0);
    return MixedPads{b.Add(kMaximum, {pads, zero}), b.Add(kMinimum, {pads, zero})};
  }
  Ints added;
  Ints cropped;
  bool mixed = false;
  for (size_t i = 0; i < known->size(); ++i) {
    const int64_t pad = (*known)[i];
    added.push_back(std::max<int64_t>(pad, 0));
    cropped.push_back(std::min<int64_t>(pad, 0));
    mixed |= pad < 0 && (*known)[(i + known->size() / 2) % known->size()] > 0;
  }
  if (!mixed) return std::nullopt;
  return MixedPads{b.List(added), b.List(cropped)};
}

Ints BlockIndices(IntSpan order, int64_t size) {
  Ints indices;
  for (const int64_t block : order) {
    for (int64_t i = 0; i < size; ++i) indices.push_back(block * size + i);
  }
  return indices;
}

}  // namespace lowbit::openvino
