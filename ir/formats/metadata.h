// Keeps the user's metadata apart from the keys that formats reserve, such as "onnx:doc".
#pragma once

#include <optional>
#include <string>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"

namespace lowbit {

// Goes before a key of the user's that looks reserved.
inline constexpr absl::string_view kUserKeyPrefix = "onnx:user:";

inline bool IsReservedKey(absl::string_view key) {
  return absl::StartsWith(key, "onnx:") || absl::StartsWith(key, "openvino:");
}

// How a Metadata holds a key that a file gives as the user's.
inline std::string StoredKey(absl::string_view key) {
  return absl::StrCat(IsReservedKey(key) ? kUserKeyPrefix : "", key);
}

// Undoes StoredKey. Nothing if the key is a format's own.
inline std::optional<absl::string_view> UserKey(absl::string_view stored) {
  if (absl::ConsumePrefix(&stored, kUserKeyPrefix) || !IsReservedKey(stored)) return stored;
  return std::nullopt;
}

}  // namespace lowbit
