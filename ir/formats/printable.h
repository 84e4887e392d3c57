// Names come from files, and may hold any bytes.
#pragma once

#include <string>

#include "absl/strings/string_view.h"

namespace lowbit {

// The number of bytes of the character that starts `text`. 0 if that is not UTF-8, is a control
// character, or is one that XML forbids.
size_t PrintableLength(absl::string_view text);

// `text` with an octal escape, such as \033, for each byte that is neither printable nor in `kept`.
std::string Printable(absl::string_view text, absl::string_view kept = "");

}  // namespace lowbit
