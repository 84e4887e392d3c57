// One call from Python into the library, which has given up the GIL.
#pragma once

#include <atomic>
#include <chrono>
#include <thread>

#include "lowbit/tools/python/convert.h"

namespace lowbit::python {

// lowbit's own ops, and those that Python has registered so far.
std::shared_ptr<const Registry> InstalledRegistry();
void InstallRegistry(Registry registry);

// Lives on the stack. Ctrl-C, or an exception in a user's function, cancels the work, and Finish
// throws it. So no exception passes through the library.
class Call {
 public:
  explicit Call(int threads = 0) : threads_(threads), outer_(std::exchange(current_, this)) {}
  ~Call() { current_ = outer_; }
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;

  const Registry& registry() const { return *registry_; }
  ProgressCallback progress();
  LoadOptions load_options();
  SaveOptions save_options();
  Evaluator evaluator() { return Evaluator(registry_->kernels, threads_, nullptr, progress()); }
  // `rules` are tried before lowbit's own.
  Pipeline pipeline(const Rewrites& rules = {});

  std::shared_ptr<const Model> Load(const Source& source) {
    return Finish(source.Load(load_options())).model;
  }

  void Check(const absl::Status& status) const;
  template <typename T>
  T Finish(absl::StatusOr<T> result) const {
    Check(result.status());
    return *std::move(result);
  }

  // Runs code of the user's, with the GIL, for the call that this thread is in.
  static absl::Status IntoPython(absl::FunctionRef<void()> work);

 private:
  using Clock = std::chrono::steady_clock;
  // Taking the GIL can cost a whole switch interval.
  static constexpr std::chrono::milliseconds kInterval{50};
  static inline thread_local Call* current_ = nullptr;

  int threads_;
  Call* outer_;
  std::shared_ptr<const Registry> registry_ = InstalledRegistry();
  std::thread::id caller_ = std::this_thread::get_id();
  Clock::time_point next_ = Clock::now() + kInterval;
  std::exception_ptr exception_;
  std::atomic<bool> raised_ = false;
};

}  // namespace lowbit::python
