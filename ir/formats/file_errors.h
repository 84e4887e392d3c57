// The errors that reading and writing files share.
#pragma once

#include <sys/stat.h>

#include <cerrno>
#include <string>
#include <system_error>

#include "lowbit/ir/status.h"

namespace lowbit {

inline absl::Status SystemError(absl::string_view verb, const std::string& path, int error) {
  return {error == ENOENT ? absl::StatusCode::kNotFound : absl::StatusCode::kFailedPrecondition,
          absl::StrCat(path, ": cannot ", verb, ": ", std::generic_category().message(error))};
}

inline absl::Status CheckRegular(const std::string& path, const struct stat& facts) {
  if (S_ISREG(facts.st_mode)) return absl::OkStatus();
  return Invalid(path, S_ISDIR(facts.st_mode) ? ": is a directory" : ": is not a regular file");
}

}  // namespace lowbit
