#include "lowbit/ir/formats/printable.h"

#include <bit>
#include <cstdint>

#include "absl/strings/match.h"
#include "absl/strings/str_format.h"

namespace lowbit {

size_t PrintableLength(absl::string_view text) {
  if (text.empty()) return 0;
  const auto lead = static_cast<uint8_t>(text[0]);
  if (lead < 0x80) return lead >= ' ' && lead != 0x7F ? 1 : 0;
  const size_t length = std::countl_one(lead);
  if (length < 2 || length > 4 || length > text.size()) return 0;
  uint32_t code = lead & (0x7F >> length);
  for (const char next : text.substr(1, length - 1)) {
    if ((next & 0xC0) != 0x80) return 0;
    code = code << 6 | (next & 0x3F);
  }
  // By length. Anything less is an overlong form, or one of the controls from U+0080 to U+009F.
  constexpr uint32_t kLeast[] = {0, 0, 0xA0, 0x800, 0x10000};
  const bool surrogate = code >= 0xD800 && code <= 0xDFFF;
  const bool no_character = code == 0xFFFE || code == 0xFFFF || code > 0x10FFFF;
  return code < kLeast[length] || surrogate || no_character ? 0 : length;
}

std::string Printable(absl::string_view text, absl::string_view kept) {
  std::string result;
  size_t copied = 0;
  for (size_t at = 0; at < text.size();) {
    if (const size_t length = PrintableLength(text.substr(at))) {
      at += length;
    } else if (absl::StrContains(kept, text[at])) {
      ++at;
    } else {
      absl::StrAppendFormat(&result, "%s\\%03o", text.substr(copied, at - copied),
                            static_cast<uint8_t>(text[at]));
      copied = ++at;
    }
  }
  result.append(text.begin() + copied, text.end());
  return result;
}

}  // namespace lowbit
