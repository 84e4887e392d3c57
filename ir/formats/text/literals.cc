#include "lowbit/ir/formats/text/literals.h"

#include <array>
#include <bit>
#include <charconv>
#include <cmath>
#include <cstring>
#include <limits>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"

namespace lowbit::text {
namespace {

// Larger tensors are printed in base64.
constexpr int64_t kMostListed = 1024;
constexpr absl::string_view kBase64Start = " base64 \"";
// One value may fill this many elements, which bounds what a few bytes of text can claim.
constexpr int64_t kMostFilled = int64_t{1} << 24;
constexpr int64_t kMostFilledInAll = int64_t{1} << 30;

// Elements are handled as their bits, which keeps NaN payloads and all 64 bits of integers.
using Bits = int64_t;
using ElementBytes = std::array<std::byte, sizeof(Bits)>;

bool HasNumbers(ElementType type) {
  return type == ElementType::kBool || IsInteger(type) || IsFloat(type);
}

// The integer type whose values are the bits of `type`.
ElementType BitsType(ElementType type) {
  if (IsInteger(type)) return type;
  return IntegerType(BitWidth(type), /*is_signed=*/false).value_or(ElementType::kU8);
}

Bits BitsOfReal(ElementType type, double value) {
  ElementBytes bytes = {};
  StoreReal(type, bytes.data(), 0, value);
  return LoadInteger(BitsType(type), bytes.data(), 0);
}

// The 6-bit floats have no integer type of their width. Nor have they NaNs, so values tell bits.
Bits LoadBits(ElementType type, const std::byte* data, int64_t index) {
  if (BitWidth(type) == 6) return BitsOfReal(type, LoadReal(type, data, index));
  return LoadInteger(BitsType(type), data, index);
}

void StoreBits(ElementType type, std::byte* data, int64_t index, Bits bits) {
  if (BitWidth(type) != 6) return StoreInteger(BitsType(type), data, index, bits);
  StoreReal(type, data, index, LoadReal(type, std::bit_cast<ElementBytes>(bits).data(), 0));
}

std::string PrintFloat(ElementType type, Bits bits) {
  double value = LoadReal(type, std::bit_cast<ElementBytes>(bits).data(), 0);
  if (std::isnan(value)) value = std::numeric_limits<double>::quiet_NaN();
  if (BitsOfReal(type, value) != bits) return absl::StrCat("0x", absl::Hex(bits));
  std::array<char, 32> text = {};
  char* const last = text.data() + text.size();
  const std::to_chars_result printed =
      type == ElementType::kF64 ? std::to_chars(text.data(), last, value)
                                : std::to_chars(text.data(), last, static_cast<float>(value));
  return {text.data(), printed.ptr};
}

std::string PrintNumber(ElementType type, Bits bits) {
  if (type == ElementType::kBool) return bits != 0 ? "true" : "false";
  if (type == ElementType::kU64) return absl::StrCat(static_cast<uint64_t>(bits));
  return IsInteger(type) ? absl::StrCat(bits) : PrintFloat(type, bits);
}

std::optional<Bits> FloatFromWord(ElementType type, absl::string_view word) {
  if (absl::StartsWithIgnoreCase(word, "0x")) {
    uint64_t bits = 0;
    if (!absl::SimpleHexAtoi(word, &bits)) return std::nullopt;
    if (std::cmp_greater(std::bit_width(bits), BitWidth(type))) return std::nullopt;
    return static_cast<Bits>(bits);
  }
  // Reading an f32 through a double would round twice.
  if (float value = 0; type == ElementType::kF32 && absl::SimpleAtof(word, &value)) {
    return BitsOfReal(type, value);
  }
  if (double value = 0; absl::SimpleAtod(word, &value)) return BitsOfReal(type, value);
  return std::nullopt;
}

std::optional<Bits> IntegerFromWord(ElementType type, absl::string_view word) {
  if (uint64_t value = 0; type == ElementType::kU64) {
    return absl::SimpleAtoi(word, &value) ? std::optional(static_cast<Bits>(value)) : std::nullopt;
  }
  int64_t value = 0;
  if (!absl::SimpleAtoi(word, &value) || !RangeOf(type).Contains(static_cast<double>(value))) {
    return std::nullopt;
  }
  return value;
}

Bits ParseNumber(Scanner& in, ElementType type) {
  if (type == ElementType::kBool) return ParseBool(in) ? 1 : 0;
  const absl::string_view word = in.PeekWord();
  const std::optional<Bits> bits =
      IsInteger(type) ? IntegerFromWord(type, word) : FloatFromWord(type, word);
  if (!bits) in.FailExpecting(absl::StrCat("a value of type ", ToString(type)));
  in.Word("a number");
  return bits.value_or(0);
}

Dim ParseDim(Scanner& in) {
  if (in.Accept('?')) return {};
  if (absl::ascii_isdigit(in.Peek())) return in.Integer();
  if (in.Peek() == '-') in.FailExpecting("an extent, a name or '?'");
  return Dim::Named(in.Name("an extent, a name or '?'"));
}

class FillSource final : public TensorSource {
 public:
  FillSource(ElementType type, Bits bits) : type_(type), bits_(bits) {}

  Bits bits() const { return bits_; }
  void Read(int64_t /*first*/, int64_t count, std::byte* out) const override {
    std::fill_n(out, ByteSize(type_, count), std::byte{0});
    for (int64_t i = 0; i < count; ++i) StoreBits(type_, out, i, bits_);
  }

 private:
  ElementType type_;
  Bits bits_;
};

// Adds a fill to those of a file, if it is allowed. Small ones are free.
bool CountFill(int64_t count, int64_t& filled) {
  if (count <= kMostListed) return true;
  if (count > kMostFilled || filled + count > kMostFilledInAll) return false;
  filled += count;
  return true;
}

absl::StatusOr<Tensor> Filled(ElementType type, IntSpan extents, Bits bits, int64_t& filled) {
  if (!CountFill(ElementCount(extents), filled)) {
    return Invalid("one value may fill at most ", kMostFilled, " elements, and those of a file ",
                   kMostFilledInAll, " in all");
  }
  const Tensor lazy = Tensor::Lazy(type, extents, std::make_shared<FillSource>(type, bits));
  return lazy.size() <= kMostListed ? lazy.Materialize() : lazy;
}

absl::StatusOr<Tensor> FromBytes(ElementType type, IntSpan extents, std::string bytes) {
  const auto owner = std::make_shared<const std::string>(std::move(bytes));
  return Tensor::View(type, extents,
                      {reinterpret_cast<const std::byte*>(owner->data()), owner->size()}, owner);
}

absl::StatusOr<Tensor> ParseBase64(Scanner& in, ElementType type, IntSpan extents) {
  std::string bytes;
  const std::optional<absl::string_view> plain = in.AcceptPlainString();
  if (!(plain ? absl::Base64Unescape(*plain, &bytes) : absl::Base64Unescape(in.String(), &bytes))) {
    return Invalid("the data is not base64");
  }
  return FromBytes(type, extents, std::move(bytes));
}

absl::StatusOr<Tensor> ParseStrings(Scanner& in, IntSpan extents) {
  std::string bytes;
  in.List('{', '}', [&] {
    const std::string element = in.String();
    const auto length = std::bit_cast<std::array<char, 4>>(static_cast<uint32_t>(element.size()));
    bytes.append(length.data(), length.size()).append(element);
  });
  return FromBytes(ElementType::kString, extents, std::move(bytes));
}

absl::StatusOr<Tensor> ParseNumbers(Scanner& in, ElementType type, IntSpan extents) {
  std::vector<Bits> values;
  in.List('{', '}', [&] { values.push_back(ParseNumber(in, type)); });
  const int64_t count = ElementCount(extents);
  if (values.size() == 1) return Filled(type, extents, values[0], in.filled());
  if (std::ssize(values) != count) {
    return Invalid(ToString(TensorType{type, Shape(extents)}), " has ", count, " elements, but ",
                   values.size(), " are given");
  }
  LOWBIT_ASSIGN_OR_RETURN(Tensor tensor, Tensor::Allocate(type, extents));
  std::fill_n(tensor.mutable_data(), tensor.byte_size(), std::byte{0});
  for (int64_t i = 0; i < count; ++i) StoreBits(type, tensor.mutable_data(), i, values[i]);
  return tensor;
}

absl::StatusOr<Tensor> ParseElements(Scanner& in, const TensorType& type) {
  const std::optional<Ints> extents = type.shape.extents();
  if (!extents || type.element == ElementType::kUnknown) {
    return Invalid("a constant needs a known type and shape, not ", PrintType(type));
  }
  if (in.AcceptKeyword("base64")) return ParseBase64(in, type.element, *extents);
  if (type.element == ElementType::kString) return ParseStrings(in, *extents);
  if (!HasNumbers(type.element)) return Invalid("complex constants are written in base64");
  return ParseNumbers(in, type.element, *extents);
}

std::string PrintStrings(absl::string_view bytes) {
  std::vector<std::string> elements;
  while (bytes.size() >= sizeof(uint32_t)) {
    uint32_t length = 0;
    std::memcpy(&length, bytes.data(), sizeof(length));
    const absl::string_view element = bytes.substr(sizeof(length), length);
    elements.push_back(Quote(element));
    bytes.remove_prefix(sizeof(length) + element.size());
  }
  return absl::StrJoin(elements, ", ");
}

Bits BitsAt(ElementType type, absl::string_view bytes, int64_t index) {
  return LoadBits(type, reinterpret_cast<const std::byte*>(bytes.data()), index);
}

bool AreAlike(ElementType type, absl::string_view bytes, int64_t count) {
  int64_t alike = 0;
  while (alike < count && BitsAt(type, bytes, alike) == BitsAt(type, bytes, 0)) ++alike;
  return alike == count;
}

// What stands between the braces, unless the tensor is better written in base64.
std::optional<std::string> PrintElements(const Tensor& tensor, absl::string_view bytes,
                                         int64_t& filled) {
  const ElementType type = tensor.element();
  if (type == ElementType::kString) return PrintStrings(bytes);
  if (!HasNumbers(type)) return std::nullopt;
  if (tensor.size() > 0 && AreAlike(type, bytes, tensor.size()) &&
      CountFill(tensor.size(), filled)) {
    return PrintNumber(type, BitsAt(type, bytes, 0));
  }
  if (tensor.size() > kMostListed) return std::nullopt;
  std::string text;
  for (int64_t i = 0; i < tensor.size(); ++i) {
    absl::StrAppend(&text, i > 0 ? ", " : "", PrintNumber(type, BitsAt(type, bytes, i)));
  }
  return text;
}

}  // namespace

std::string PrintReal(double value) {
  return PrintFloat(ElementType::kF64, std::bit_cast<Bits>(value));
}

double ParseReal(Scanner& in) { return std::bit_cast<double>(ParseNumber(in, ElementType::kF64)); }

bool ParseBool(Scanner& in) {
  if (in.AcceptKeyword("true") || in.AcceptKeyword("1")) return true;
  if (!in.AcceptKeyword("false") && !in.AcceptKeyword("0")) in.FailExpecting("true or false");
  return false;
}

ElementType ParseElement(Scanner& in) {
  if (in.Accept('?')) return ElementType::kUnknown;
  const std::optional<ElementType> type = ParseElementType(absl::AsciiStrToLower(in.PeekWord()));
  if (!type) in.FailExpecting("an element type such as f32 or u8");
  in.Word("an element type");
  return type.value_or(ElementType::kUnknown);
}

std::string PrintType(const TensorType& type) {
  if (!type.shape.ranked()) return ToString(type);
  const auto print_dim = [](std::string* out, const Dim& dim) {
    out->append(dim.name().empty() ? ToString(dim) : QuoteIfNeeded(dim.name()));
  };
  return absl::StrCat(ToString(type.element), "[", absl::StrJoin(type.shape.dims(), ",", print_dim),
                      "]");
}

TensorType ParseType(Scanner& in) {
  const size_t start = in.position();
  TensorType type = {ParseElement(in), Shape()};
  if (in.Peek() != '[') return type;
  in.List('[', ']', [&] {
    if (type.rank() == 0 && in.Accept('*')) {
      type.shape = Shape::Unranked();
      if (in.Peek() != ']') in.FailExpecting("']'");
      return;
    }
    type.shape.push_back(ParseDim(in));
    if (type.rank() > kMaxRank) in.Fail(start, CheckShape(type.shape));
  });
  in.Fail(start, CheckShape(type.shape));
  return type;
}

std::string PrintTensor(const Tensor& tensor) {
  int64_t filled = 0;
  return PrintTensor(tensor, filled);
}

std::string PrintTensor(const Tensor& tensor, int64_t& filled) {
  const std::string type =
      tensor.rank() == 0 ? std::string(ToString(tensor.element())) : PrintType(tensor.type());
  if (const auto* fill = dynamic_cast<const FillSource*>(tensor.source().get());
      fill != nullptr && CountFill(tensor.size(), filled)) {
    return absl::StrCat(type, "{", PrintNumber(tensor.element(), fill->bits()), "}");
  }
  std::string computed;
  absl::string_view bytes;
  if (tensor.source()) {
    computed.resize(tensor.byte_size());
    tensor.Read(0, tensor.size(), reinterpret_cast<std::byte*>(computed.data()));
    bytes = computed;
  } else {
    bytes = absl::string_view(reinterpret_cast<const char*>(tensor.data()), tensor.byte_size());
  }
  if (const std::optional<std::string> elements = PrintElements(tensor, bytes, filled)) {
    return absl::StrCat(type, "{", *elements, "}");
  }
  return absl::StrCat(type, kBase64Start, absl::Base64Escape(bytes), "\"");
}

std::optional<std::string> PrintBeforeBase64(const Tensor& tensor) {
  constexpr int64_t kGlance = 4 * kMostListed;
  const ElementType type = tensor.element();
  if (tensor.size() <= kGlance || !HasNumbers(type)) return std::nullopt;
  std::string bytes(ByteSize(type, kGlance), '\0');
  tensor.Read(0, kGlance, reinterpret_cast<std::byte*>(bytes.data()));
  if (AreAlike(type, bytes, kGlance)) return std::nullopt;
  return absl::StrCat(PrintType(tensor.type()), kBase64Start);
}

Tensor ParseTensor(Scanner& in) {
  const size_t start = in.position();
  const TensorType type = ParseType(in);
  if (!in.ok()) return {};
  absl::StatusOr<Tensor> tensor = ParseElements(in, type);
  in.Fail(start, tensor.status());
  return std::move(tensor).value_or(Tensor());
}

}  // namespace lowbit::text
