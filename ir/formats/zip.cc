#include "lowbit/ir/formats/zip.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "absl/strings/match.h"
#include "lowbit/ir/formats/inflate.h"

namespace lowbit {
namespace {

constexpr absl::string_view kEntryHeader = "PK\1\2";
constexpr absl::string_view kDataHeader = "PK\3\4";
constexpr absl::string_view kEnd = "PK\5\6";
constexpr absl::string_view kWideEndLocator = "PK\6\7";
constexpr size_t kEntryHeaderBytes = 46;
constexpr size_t kDataHeaderBytes = 30;
constexpr size_t kLocatorBytes = 20;
constexpr uint64_t kDeflate = 8;

absl::Status Damaged() { return Invalid("the zip archive is damaged or cut short"); }

// A little-endian number. What lies past the end reads as 0.
uint64_t NumberAt(absl::string_view bytes, size_t offset, size_t width) {
  uint64_t number = 0;
  absl::ClippedSubstr(bytes, offset).copy(reinterpret_cast<char*>(&number), width);
  return number;
}

uint32_t Crc32(absl::string_view bytes) {
  static constexpr std::array<uint32_t, 256> kTable = [] {
    std::array<uint32_t, 256> table = {};
    for (uint32_t byte = 0; byte < table.size(); ++byte) {
      uint32_t rest = byte;
      for (int bit = 0; bit < 8; ++bit) rest = rest >> 1 ^ (rest & 1) * 0xEDB88320;
      table[byte] = rest;
    }
    return table;
  }();
  uint32_t crc = UINT32_MAX;
  for (const char byte : bytes) crc = crc >> 8 ^ kTable[(crc ^ byte) & 0xFF];
  return ~crc;
}

// The list of entries, and all that follows it.
absl::StatusOr<absl::string_view> FindDirectory(absl::string_view bytes) {
  const size_t end = bytes.rfind(kEnd);
  if (end == absl::string_view::npos) return Damaged();
  const absl::string_view locator = bytes.substr(end - std::min(end, kLocatorBytes));
  if (!absl::StartsWith(locator, kWideEndLocator)) {
    return absl::ClippedSubstr(bytes, NumberAt(bytes, end + 16, 4));
  }
  const absl::string_view wide_end = absl::ClippedSubstr(bytes, NumberAt(locator, 8, 8));
  return absl::ClippedSubstr(bytes, NumberAt(wide_end, 48, 8));
}

// The extra field with the numbers that do not fit 32 bits.
absl::string_view FindWideNumbers(absl::string_view extras) {
  while (!extras.empty() && NumberAt(extras, 0, 2) != 1) {
    extras = absl::ClippedSubstr(extras, 4 + NumberAt(extras, 2, 2));
  }
  return absl::ClippedSubstr(extras, 4);
}

absl::StatusOr<ZipEntry> ReadEntry(const SharedBytes& file, absl::string_view header) {
  const absl::string_view rest = absl::ClippedSubstr(header, kEntryHeaderBytes);
  const absl::string_view name = rest.substr(0, NumberAt(header, 28, 2));
  absl::string_view wide = FindWideNumbers(rest.substr(name.size(), NumberAt(header, 30, 2)));
  const auto next_number = [&](size_t offset) {
    const uint64_t narrow = NumberAt(header, offset, 4);
    if (narrow != UINT32_MAX) return narrow;
    return NumberAt(std::exchange(wide, absl::ClippedSubstr(wide, 8)), 0, 8);
  };
  const uint64_t size = next_number(24);
  const uint64_t stored_size = next_number(20);
  absl::string_view data = absl::ClippedSubstr(file.bytes, next_number(42));
  if (!absl::StartsWith(data, kDataHeader)) return Damaged();
  data = absl::ClippedSubstr(data, kDataHeaderBytes + NumberAt(data, 26, 2) + NumberAt(data, 28, 2),
                             stored_size);
  const uint64_t method = NumberAt(header, 10, 2);
  const bool encrypted = (NumberAt(header, 8, 2) & 1) != 0;
  if (encrypted || (method != 0 && method != kDeflate)) {
    return Unsupported(name, " is encrypted, or compressed in a way that NumPy does not use");
  }
  return ZipEntry{.name = std::string(name),
                  .stored = {data, file.owner},
                  .deflated = method == kDeflate,
                  .size = size,
                  .crc = static_cast<uint32_t>(NumberAt(header, 16, 4))};
}

}  // namespace

absl::StatusOr<SharedBytes> ZipEntry::Extract() const {
  SharedBytes contents = stored;
  if (deflated) {
    std::optional<std::string> bytes = Inflate(stored.bytes, size);
    if (!bytes) return Damaged();
    contents = Share(*std::move(bytes));
  }
  if (contents.bytes.size() != size || Crc32(contents.bytes) != crc) return Damaged();
  return contents;
}

absl::StatusOr<std::vector<ZipEntry>> ListZip(const SharedBytes& file) {
  LOWBIT_ASSIGN_OR_RETURN(absl::string_view rest, FindDirectory(file.bytes));
  std::vector<ZipEntry> entries;
  while (absl::StartsWith(rest, kEntryHeader)) {
    LOWBIT_ASSIGN_OR_RETURN(entries.emplace_back(), ReadEntry(file, rest));
    rest = absl::ClippedSubstr(rest, kEntryHeaderBytes + NumberAt(rest, 28, 2) +
                                         NumberAt(rest, 30, 2) + NumberAt(rest, 32, 2));
  }
  if (!absl::StartsWith(rest, "PK")) return Damaged();
  return entries;
}

}  // namespace lowbit
