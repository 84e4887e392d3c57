#include "lowbit/ir/formats/npy.h"

#include <minizip/unzip.h>

#include <algorithm>
#include <cstring>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "lowbit/ir/formats/reading.h"

namespace lowbit {
namespace {

constexpr absl::string_view kMagic = "\x93NUMPY";

// NumPy's codes, without the byte order.
constexpr std::pair<absl::string_view, ElementType> kTypeCodes[] = {
    {"b1", ElementType::kBool},      {"u1", ElementType::kU8},          {"i1", ElementType::kI8},
    {"u2", ElementType::kU16},       {"i2", ElementType::kI16},         {"u4", ElementType::kU32},
    {"i4", ElementType::kI32},       {"u8", ElementType::kU64},         {"i8", ElementType::kI64},
    {"f2", ElementType::kF16},       {"f4", ElementType::kF32},         {"f8", ElementType::kF64},
    {"c8", ElementType::kComplex64}, {"c16", ElementType::kComplex128},
};

struct Header {
  ElementType type = ElementType::kUnknown;
  bool big_endian = false;
  bool fortran_order = false;
  Ints extents;
};

// The header is a Python dictionary. Returns what follows "'key':".
absl::StatusOr<absl::string_view> After(absl::string_view header, absl::string_view key) {
  const size_t colon = header.find(':', header.find(key));
  if (colon == absl::string_view::npos) return Invalid("the header has no '", key, "'");
  return absl::StripLeadingAsciiWhitespace(header.substr(colon + 1));
}

absl::Status ParseType(absl::string_view text, Header& header) {
  if (absl::StartsWith(text, "[")) return Unsupported("arrays of records are not supported");
  text = absl::ClippedSubstr(text, 1);
  const absl::string_view code = text.substr(0, text.find_first_of("'\""));
  header.big_endian = absl::StartsWith(code, ">");
  for (const auto& [name, type] : kTypeCodes) {
    if (name == absl::ClippedSubstr(code, code.find_first_not_of("<>|="))) header.type = type;
  }
  if (header.type != ElementType::kUnknown) return absl::OkStatus();
  return Unsupported("the NumPy type '", absl::CHexEscape(code.substr(0, 16)),
                     "' is not supported; expected bool, integers or floats");
}

absl::StatusOr<Ints> ParseExtents(absl::string_view text) {
  const size_t end = text.find(')');
  if (!absl::StartsWith(text, "(") || end == absl::string_view::npos) {
    return Invalid("the shape in the header is not a tuple");
  }
  Ints extents;
  for (const absl::string_view item :
       absl::StrSplit(text.substr(1, end - 1), ',', absl::SkipWhitespace())) {
    // Python 2 wrote long integers as 3L.
    if (!absl::SimpleAtoi(absl::StripSuffix(item, "L"), &extents.emplace_back())) {
      return Invalid("the shape in the header holds something other than 64-bit integers");
    }
  }
  LOWBIT_RETURN_IF_ERROR(CheckExtents(extents));
  return extents;
}

// Takes the header off the front of `bytes`.
absl::StatusOr<Header> ConsumeHeader(absl::string_view& bytes) {
  LOWBIT_RETURN_IF_ERROR(CheckHasContents(bytes));
  if (absl::StartsWith(bytes, "PK")) return Invalid("this is a .npz archive, not a .npy array");
  if (!absl::ConsumePrefix(&bytes, kMagic)) return Invalid("this is not a NumPy .npy file");
  constexpr size_t kVersionSize = 2;
  uint32_t length = 0;
  if (bytes.size() < kVersionSize + sizeof(length)) return Invalid("the header is cut short");
  const int version = static_cast<unsigned char>(bytes[0]);
  if (version < 1 || version > 3) {
    return Unsupported("this is version ", version, " of the .npy format; lowbit reads 1 to 3");
  }
  const size_t length_size = version == 1 ? 2 : 4;
  std::memcpy(&length, bytes.data() + kVersionSize, length_size);
  bytes.remove_prefix(kVersionSize + length_size);
  if (length > bytes.size()) return Invalid("the header is cut short");
  const absl::string_view text = bytes.substr(0, length);
  bytes.remove_prefix(length);

  Header header;
  LOWBIT_ASSIGN_OR_RETURN(const absl::string_view type, After(text, "descr"));
  LOWBIT_RETURN_IF_ERROR(ParseType(type, header));
  LOWBIT_ASSIGN_OR_RETURN(const absl::string_view order, After(text, "fortran_order"));
  header.fortran_order = absl::StartsWith(order, "True");
  LOWBIT_ASSIGN_OR_RETURN(const absl::string_view shape, After(text, "shape"));
  LOWBIT_ASSIGN_OR_RETURN(header.extents, ParseExtents(shape));
  return header;
}

void CopyFromFortranOrder(const Tensor& stored, std::byte* out) {
  const int64_t width = ByteSize(stored.element(), 1);
  for (int64_t i = 0; i < stored.size(); ++i) {
    int64_t rest = i;
    int64_t from = 0;
    for (int axis = stored.rank() - 1; axis >= 0; --axis) {
      const int64_t extent = stored.extents()[axis];
      from = from * extent + rest % extent;
      rest /= extent;
    }
    std::copy_n(stored.data() + from * width, width, out + i * width);
  }
}

void SwapBytes(Tensor& tensor) {
  const ElementType type = tensor.element();
  const bool complex = type == ElementType::kComplex64 || type == ElementType::kComplex128;
  const int64_t width = ByteSize(type, 1) / (complex ? 2 : 1);
  for (int64_t at = 0; at < tensor.byte_size(); at += width) {
    std::reverse(tensor.mutable_data() + at, tensor.mutable_data() + at + width);
  }
}

std::optional<absl::string_view> CodeOf(ElementType element) {
  for (const auto& [code, type] : kTypeCodes) {
    if (type == element) return code;
  }
  return std::nullopt;
}

// Version 1, padded so that the elements are aligned.
std::string EncodeHeader(const Tensor& tensor) {
  constexpr size_t kAlignment = 64;
  constexpr size_t kPreambleSize = 10;
  std::string text =
      absl::StrCat("{'descr': '", BitWidth(tensor.element()) == 8 ? "|" : "<",
                   CodeOf(tensor.element()).value_or(""), "', 'fortran_order': False, 'shape': (",
                   absl::StrJoin(tensor.extents(), ", "), tensor.rank() == 1 ? "," : "", "), }");
  text.append(kAlignment - 1 - (kPreambleSize + text.size()) % kAlignment, ' ').append("\n");
  const std::string version_and_length = {1, 0, static_cast<char>(text.size() & 0xFF),
                                          static_cast<char>(text.size() >> 8)};
  return absl::StrCat(kMagic, version_and_length, text);
}

using Archive = std::unique_ptr<void, decltype(&unzClose)>;

absl::Status BadArchive(const std::string& path) {
  return Invalid(path, ": this is not a .npz archive as NumPy writes them, or it is damaged");
}

// It stands at its first entry.
absl::StatusOr<Archive> OpenArchive(const std::string& path) {
  LOWBIT_RETURN_IF_ERROR(MapFile(path).status());  // minizip would not say why it cannot.
  Archive archive(unzOpen64(path.c_str()), unzClose);
  if (!archive) return BadArchive(path);
  return archive;
}

// Grows with what is really there, since the size that an entry claims may be wrong.
std::optional<std::string> ReadEntry(const Archive& archive) {
  unz_file_info64 info = {};
  if (unzGetCurrentFileInfo64(archive.get(), &info, nullptr, 0, nullptr, 0, nullptr, 0) != UNZ_OK ||
      unzOpenCurrentFile(archive.get()) != UNZ_OK) {
    return std::nullopt;
  }
  std::string bytes;
  std::vector<char> buffer(1 << 16);
  for (int count = 0;
       (count = unzReadCurrentFile(archive.get(), buffer.data(), buffer.size())) > 0;) {
    bytes.append(buffer.data(), count);
  }
  // Closing compares the checksum, if all was read.
  const bool whole =
      unzCloseCurrentFile(archive.get()) == UNZ_OK && bytes.size() == info.uncompressed_size;
  return whole ? std::optional(std::move(bytes)) : std::nullopt;
}

}  // namespace

absl::StatusOr<Tensor> DecodeNpy(const SharedBytes& file) {
  absl::string_view bytes = file.bytes;
  LOWBIT_ASSIGN_OR_RETURN(const Header header, ConsumeHeader(bytes));
  // As in NumPy, another array may follow.
  bytes = bytes.substr(0, ByteSize(header.type, ElementCount(header.extents)));
  LOWBIT_ASSIGN_OR_RETURN(
      Tensor stored,
      Tensor::View(header.type, header.extents,
                   {reinterpret_cast<const std::byte*>(bytes.data()), bytes.size()}, file.owner));
  if (!header.fortran_order && !header.big_endian) return stored;

  LOWBIT_ASSIGN_OR_RETURN(Tensor tensor, Tensor::Allocate(header.type, header.extents));
  if (header.fortran_order) {
    CopyFromFortranOrder(stored, tensor.mutable_data());
  } else {
    std::copy_n(stored.data(), stored.byte_size(), tensor.mutable_data());
  }
  if (header.big_endian) SwapBytes(tensor);
  return tensor;
}

absl::StatusOr<Tensor> LoadNpy(const std::string& path) {
  LOWBIT_ASSIGN_OR_RETURN(const SharedBytes file, ReadFile(path));
  absl::StatusOr<Tensor> tensor = DecodeNpy(file);
  LOWBIT_RETURN_IF_ERROR(Within(path, tensor.status()));
  return tensor;
}

absl::StatusOr<std::vector<std::string>> ListNpz(const std::string& path) {
  LOWBIT_ASSIGN_OR_RETURN(const Archive archive, OpenArchive(path));
  std::vector<std::string> names;
  std::vector<char> name(UINT16_MAX + 1);
  int result = UNZ_OK;
  while (result == UNZ_OK) {
    result = unzGetCurrentFileInfo64(archive.get(), nullptr, name.data(), name.size(), nullptr, 0,
                                     nullptr, 0);
    names.emplace_back(absl::StripSuffix(name.data(), ".npy"));
    if (result == UNZ_OK) result = unzGoToNextFile(archive.get());
  }
  if (result != UNZ_END_OF_LIST_OF_FILE) return BadArchive(path);
  return names;
}

absl::StatusOr<Tensor> LoadNpz(const std::string& path, size_t position) {
  LOWBIT_ASSIGN_OR_RETURN(const Archive archive, OpenArchive(path));
  for (size_t i = 0; i < position; ++i) {
    if (unzGoToNextFile(archive.get()) != UNZ_OK) return BadArchive(path);
  }
  std::optional<std::string> bytes = ReadEntry(archive);
  if (!bytes) return BadArchive(path);
  absl::StatusOr<Tensor> tensor = DecodeNpy(Share(*std::move(bytes)));
  LOWBIT_RETURN_IF_ERROR(Within(path, tensor.status()));
  return tensor;
}

absl::StatusOr<Tensor> InNumpyType(const Tensor& tensor) {
  const ElementType type = tensor.element();
  if (CodeOf(type)) return tensor;
  if (IsFloat(type))
    return Tensor::FromReals(ElementType::kF32, tensor.extents(), tensor.ToReals());
  if (!IsInteger(type)) return Unsupported("a .npy file cannot hold the type ", ToString(type));
  return Tensor::FromIntegers(IsSigned(type) ? ElementType::kI8 : ElementType::kU8,
                              tensor.extents(), tensor.ToIntegers());
}

absl::Status SaveNpy(const Tensor& tensor, const std::string& path, const WriteOptions& options) {
  const absl::StatusOr<Tensor> stored = InNumpyType(tensor);
  LOWBIT_RETURN_IF_ERROR(Within(path, stored.status()));
  return WriteFiles({{.path = path, .pieces = {EncodeHeader(*stored), *stored}}}, options);
}

}  // namespace lowbit
