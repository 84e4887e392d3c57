// Decompressing the DEFLATE format of RFC 1951.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "absl/strings/string_view.h"

namespace lowbit {

// Nothing if `stream` is malformed, or holds more than `most` bytes.
std::optional<std::string> Inflate(absl::string_view stream, uint64_t most);

}  // namespace lowbit
