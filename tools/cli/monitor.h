// Watches over the process: shows its progress, holds signals back while it writes, and notices an
// input that changes under it.
#pragma once

#include <string>

#include "lowbit/ir/formats/file.h"

namespace lowbit::cli {

void HandleSignals();

// MapFile, for a file that is then watched.
absl::StatusOr<SharedBytes> MapInput(const std::string& path);

// The callback for all work.
absl::Status OnProgress(const Progress& progress);

// To be called before anything is printed. Erases the line of progress, and ends the process if a
// signal is waiting. Fails if an input has been overwritten.
absl::Status EndWork();

}  // namespace lowbit::cli
