// Threads that start when they are first needed.
#pragma once

#include <cstdint>
#include <memory>
#include <mutex>

#include "absl/functional/function_ref.h"

namespace lowbit {

class ThreadPool {
 public:
  // `threads` counts the caller. 0 means one per core.
  explicit ThreadPool(int threads);
  ~ThreadPool();

  int threads() const { return threads_; }

  // Calls `work` on ranges of at least `grain` that make up [0, count), and waits for them all.
  void ParallelFor(int64_t count, int64_t grain, absl::FunctionRef<void(int64_t, int64_t)> work);

 private:
  struct Job;
  class Workers;

  int threads_;
  std::once_flag started_;
  std::unique_ptr<Workers> workers_;
};

}  // namespace lowbit
