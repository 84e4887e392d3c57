#include "lowbit/ir/thread_pool.h"

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <deque>
#include <system_error>
#include <thread>
#include <vector>

namespace lowbit {
namespace {

constexpr int kMaxThreads = 256;
// Several ranges a thread even out their speeds.
constexpr int64_t kRangesPerThread = 8;

}  // namespace

// The caller takes ranges too, and waits only for those that others have begun. So nested calls
// cannot deadlock, and a worker that comes late finds nothing to do.
struct ThreadPool::Job {
  Job(int64_t count, int64_t length, absl::FunctionRef<void(int64_t, int64_t)> work)
      : count(count),
        length(length),
        work(work),
        left(static_cast<int>((count - 1) / length + 1)) {}

  void Drain() {
    for (int64_t begin = next.fetch_add(length); begin < count; begin = next.fetch_add(length)) {
      work(begin, std::min(count, begin + length));
      if (--left == 0) left.notify_one();
    }
  }

  const int64_t count;
  const int64_t length;
  const absl::FunctionRef<void(int64_t, int64_t)> work;
  std::atomic<int64_t> next = 0;
  std::atomic<int> left;
};

class ThreadPool::Workers {
 public:
  explicit Workers(int count) {
    try {
      while (std::ssize(threads_) < count) threads_.emplace_back([this] { Serve(); });
    } catch (const std::system_error&) {
      // Under a limit on memory or processes, the threads that did start do the work.
    }
  }

  ~Workers() {
    Offer(nullptr, kMaxThreads);
    for (std::thread& thread : threads_) thread.join();
  }

  // Calls up to `count` workers to `job`. A null job ends them.
  void Offer(const std::shared_ptr<Job>& job, size_t count) {
    const std::lock_guard lock(mutex_);
    jobs_.insert(jobs_.end(), std::min(count, threads_.size()), job);
    offered_.notify_all();
  }

 private:
  std::shared_ptr<Job> Take() {
    std::unique_lock lock(mutex_);
    offered_.wait(lock, [&] { return !jobs_.empty(); });
    std::shared_ptr<Job> job = std::move(jobs_.front());
    jobs_.pop_front();
    return job;
  }

  void Serve() {
    while (const std::shared_ptr<Job> job = Take()) job->Drain();
  }

  std::mutex mutex_;
  std::condition_variable offered_;
  std::deque<std::shared_ptr<Job>> jobs_;
  std::vector<std::thread> threads_;
};

ThreadPool::ThreadPool(int threads)
    : threads_(
          std::clamp(threads > 0 ? threads : static_cast<int>(std::thread::hardware_concurrency()),
                     1, kMaxThreads)) {}

ThreadPool::~ThreadPool() = default;

void ThreadPool::ParallelFor(int64_t count, int64_t grain,
                             absl::FunctionRef<void(int64_t, int64_t)> work) {
  if (count <= 0) return;
  const int64_t length = std::max(grain, (count - 1) / (threads_ * kRangesPerThread) + 1);
  if (threads_ == 1 || length >= count) return work(0, count);

  std::call_once(started_, [this] { workers_ = std::make_unique<Workers>(threads_ - 1); });
  const auto job = std::make_shared<Job>(count, length, work);
  workers_->Offer(job, std::min<int>(threads_, job->left) - 1);
  job->Drain();
  for (int left = job->left; left != 0; left = job->left) job->left.wait(left);
}

}  // namespace lowbit
