#include "lowbit/tools/cli/monitor.h"

#include <unistd.h>

#include <atomic>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <mutex>
#include <tuple>
#include <utility>
#include <vector>

#include "lowbit/ir/formats/printable.h"
#include "lowbit/tools/cli/commands.h"

namespace lowbit::cli {
namespace {

using Activity = Progress::Activity;
using Clock = std::chrono::steady_clock;

// Drawn on a terminal, once a run has lasted long enough to need it.
class ProgressLine {
 public:
  void Update(const Progress& progress) {
    if (!on_terminal_) return;
    const std::unique_lock lock(mutex_, std::try_to_lock);
    if (!lock) return;
    if (progress.activity != Activity::kSame) last_ = progress;
    const Clock::time_point now = Clock::now();
    if (now < next_) return;
    next_ = now + std::chrono::milliseconds(100);
    drawn_ = true;
    constexpr const char* kWords[] = {"Working", "Reading",   "Rewriting",
                                      "Running", "Verifying", "Writing"};
    const std::string share =
        last_.share ? absl::StrCat(static_cast<int>(100 * *last_.share), "%, ") : "";
    std::fprintf(stderr, "%s: %s%.0f s\033[K\r", kWords[static_cast<int>(last_.activity)],
                 share.c_str(), std::chrono::duration<double>(now - start_).count());
  }

  void Erase() {
    if (std::exchange(drawn_, false)) std::fputs("\033[K", stderr);
  }

 private:
  bool on_terminal_ = isatty(STDERR_FILENO) != 0;
  Clock::time_point start_ = Clock::now();
  Clock::time_point next_ = start_ + std::chrono::seconds(1);
  std::mutex mutex_;
  Progress last_;
  bool drawn_ = false;
};

struct MappedInput {
  std::string path;
  FileVersion version;
  SharedBytes file;     // While it is mapped, no other file gets its inode.
  std::string message;  // Made ahead, since a signal handler cannot allocate.
};

ProgressLine line;
std::vector<MappedInput> inputs;
std::atomic<bool> writing = false;
std::atomic<int> waiting_signal = 0;

absl::Status CheckInputs() {
  for (const MappedInput& input : inputs) {
    // A file that was replaced or removed stays whole where it is mapped.
    const FileVersion now = FileVersion::Of(input.path);
    if (now.inode == input.version.inode && now != input.version)
      return ChangedWhileRead(input.path);
  }
  return absl::OkStatus();
}

void DieOf(int signal) {
  std::signal(signal, SIG_DFL);
  std::raise(signal);
}

// The writer cleans up, or finishes putting its files in place, before the signal takes effect.
void OnInterrupt(int signal) {
  waiting_signal = signal;
  if (!writing) DieOf(signal);
}

void OnBusError(int signal, siginfo_t* info, void* /*context*/) {
  const auto* address = static_cast<const char*>(info->si_addr);
  for (const MappedInput& input : inputs) {
    if (address < input.file.bytes.begin() || address >= input.file.bytes.end()) continue;
    static std::atomic_flag reported;
    while (reported.test_and_set()) pause();  // Another thread is ending the process.
    std::ignore = write(STDERR_FILENO, input.message.data(), input.message.size());
    _exit(static_cast<int>(ExitCode::kBadInput));
  }
  DieOf(signal);
}

}  // namespace

void HandleSignals() {
  // A limit on file size then fails the write, which cleans up after itself.
  std::signal(SIGXFSZ, SIG_IGN);
  for (const int signal : {SIGINT, SIGTERM, SIGHUP}) {
    if (std::signal(signal, OnInterrupt) == SIG_IGN) std::signal(signal, SIG_IGN);
  }
  struct sigaction action = {};
  action.sa_sigaction = OnBusError;
  action.sa_flags = SA_SIGINFO;
  sigaction(SIGBUS, &action, nullptr);
}

absl::StatusOr<SharedBytes> MapInput(const std::string& path) {
  line.Update({Activity::kReading});
  const FileVersion version = FileVersion::Of(path);
  LOWBIT_ASSIGN_OR_RETURN(SharedBytes file, MapFile(path));
  inputs.push_back({path, version, file,
                    absl::StrCat("lowbit: ", Printable(ChangedWhileRead(path).message()), "\n")});
  return file;
}

absl::Status OnProgress(const Progress& progress) {
  if (progress.activity == Activity::kWriting) writing = true;
  if (waiting_signal != 0) return absl::CancelledError("interrupted");
  line.Update(progress);
  const bool last_chance = progress.activity == Activity::kWriting && progress.share == 1;
  return last_chance ? CheckInputs() : absl::OkStatus();
}

absl::Status EndWork() {
  line.Erase();
  writing = false;
  if (waiting_signal != 0) DieOf(waiting_signal);
  return CheckInputs();
}

}  // namespace lowbit::cli
