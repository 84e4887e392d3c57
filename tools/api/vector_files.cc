#include "lowbit/tools/api/vector_files.h"

#include <filesystem>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "lowbit/ir/formats/npy.h"

namespace lowbit {
namespace {

std::string AsHex(const TestVector& vector) {
  const int bits = vector.word.bits;
  const uint64_t mask = ~uint64_t{0} >> (64 - bits);
  std::string text;
  for (const int64_t value : vector.tensor.ToIntegers()) {
    absl::StrAppendFormat(&text, "%0*x\n", (bits + 3) / 4, static_cast<uint64_t>(value) & mask);
  }
  return text;
}

std::string AsCHeader(const TestVector& vector, const std::string& symbol) {
  constexpr int kPerLine = 16;
  const Tensor& tensor = vector.tensor;
  // C has no empty array.
  const Ints values = tensor.size() > 0 ? tensor.ToIntegers() : Ints{0};
  std::string text = absl::StrFormat(
      "/* Shape [%s], in row-major order. */\n#include <stdint.h>\n\nstatic const %sint%d_t %s[%d] "
      "= {",
      absl::StrJoin(tensor.extents(), ", "), IsSigned(tensor.element()) ? "" : "u",
      std::max(BitWidth(tensor.element()), 8), symbol, values.size());
  for (size_t i = 0; i < values.size(); ++i) {
    text += i % kPerLine == 0 ? "\n  " : " ";
    absl::StrAppend(&text, values[i] == INT64_MIN ? "INT64_MIN" : absl::StrCat(values[i]), ",");
  }
  return text + "\n};\n";
}

}  // namespace

absl::string_view ExtensionOf(DumpFormat format) {
  if (format == DumpFormat::kNpy) return ".npy";
  return format == DumpFormat::kHex ? ".hex" : ".h";
}

std::string SymbolOf(const std::string& path) {
  std::string symbol = "lowbit";
  for (const char c : "_" + std::filesystem::path(path).stem().string()) {
    if (absl::ascii_isalnum(c) || symbol.back() != '_') symbol += absl::ascii_isalnum(c) ? c : '_';
  }
  return symbol;
}

absl::Status SaveVector(const TestVector& vector, const std::string& path, DumpFormat format,
                        const WriteOptions& options) {
  if (format == DumpFormat::kNpy) return SaveNpy(vector.tensor, path, options);
  return WriteFile(path,
                   format == DumpFormat::kHex ? AsHex(vector) : AsCHeader(vector, SymbolOf(path)),
                   options);
}

}  // namespace lowbit
