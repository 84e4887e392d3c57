// Lets Ctrl-C end a call that has given up the GIL.
#pragma once

#include <atomic>
#include <chrono>
#include <thread>

#include "lowbit/tools/python/convert.h"

namespace lowbit::python {

// Lives on the stack of one call.
class Interrupt {
 public:
  ProgressCallback callback() {
    return [this](const Progress&) { return Poll(); };
  }

  LoadOptions load_options() {
    return {.read_file = [this](const std::string& path) { return ReadFile(path, callback()); }};
  }

  // Throws what a signal handler raised, else the error in `result`.
  template <typename T>
  T Finish(absl::StatusOr<T> result) const {
    if (raised_) std::rethrow_exception(exception_);
    return OrThrow(std::move(result));
  }

 private:
  using Clock = std::chrono::steady_clock;
  // Taking the GIL can cost a whole switch interval.
  static constexpr std::chrono::milliseconds kInterval{50};

  absl::Status Poll() {
    if (!raised_ && std::this_thread::get_id() == caller_ && Clock::now() >= next_) {
      const nb::gil_scoped_acquire gil;
      if (PyErr_CheckSignals() != 0) {
        exception_ = std::make_exception_ptr(nb::python_error());
        raised_ = true;
      }
      next_ = Clock::now() + kInterval;
    }
    return raised_ ? absl::CancelledError("interrupted") : absl::OkStatus();
  }

  std::thread::id caller_ = std::this_thread::get_id();
  Clock::time_point next_ = Clock::now() + kInterval;
  std::exception_ptr exception_;
  std::atomic<bool> raised_ = false;
};

}  // namespace lowbit::python
