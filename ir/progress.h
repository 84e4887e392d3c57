// Watching long work, and cancelling it.
#pragma once

#include <functional>
#include <optional>

#include "lowbit/ir/status.h"

namespace lowbit {

struct Progress {
  enum class Activity : uint8_t {
    kSame,  // As last told; only a chance to cancel.
    kReading,
    kRewriting,
    kRunning,
    kVerifying,
    kWriting,
  };

  Activity activity = Activity::kSame;
  std::optional<double> share;  // Of the activity that is done, if that is known.
};

// Called often, and from any thread that works, so it must be quick. To cancel the work it returns
// an error, such as absl::CancelledError, from then on. The work then fails with that code.
using ProgressCallback = std::function<absl::Status(const Progress&)>;

inline absl::Status Tell(const ProgressCallback& callback, const Progress& progress = {}) {
  return callback ? callback(progress) : absl::OkStatus();
}

}  // namespace lowbit
