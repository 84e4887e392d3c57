// Reading files, and telling them apart. file_writer.cc writes them.
#include "lowbit/ir/formats/file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>

#include "absl/cleanup/cleanup.h"
#include "absl/functional/function_ref.h"
#include "lowbit/ir/formats/file_errors.h"

namespace lowbit {
namespace {

namespace fs = std::filesystem;

// Gives `take` the descriptor and the size of a file that is not empty.
absl::StatusOr<SharedBytes> WithOpenFile(
    const std::string& path, absl::FunctionRef<absl::StatusOr<SharedBytes>(int, int64_t)> take) {
  // Without O_NONBLOCK, opening a pipe would wait for a writer.
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) return SystemError("open", path, errno);
  const absl::Cleanup closer = [descriptor] { close(descriptor); };
  struct stat facts = {};
  if (fstat(descriptor, &facts) != 0) return SystemError("read", path, errno);
  LOWBIT_RETURN_IF_ERROR(CheckRegular(path, facts));
  return facts.st_size == 0 ? Share("") : take(descriptor, facts.st_size);
}

}  // namespace

SharedBytes Share(std::string bytes) {
  auto owner = std::make_shared<const std::string>(std::move(bytes));
  return {*owner, owner};
}

absl::StatusOr<SharedBytes> ReadFile(const std::string& path, const ProgressCallback& progress) {
  constexpr int64_t kStepBytes = int64_t{32} << 20;
  return WithOpenFile(path, [&](int descriptor, int64_t size) -> absl::StatusOr<SharedBytes> {
    absl::StatusOr<Tensor> room = Tensor::Allocate(ElementType::kU8, {size});
    LOWBIT_RETURN_IF_ERROR(Within(path, room.status()));
    auto* bytes = reinterpret_cast<char*>(room->mutable_data());
    for (int64_t done = 0; done < size;) {
      LOWBIT_RETURN_IF_ERROR(Tell(progress, {Progress::Activity::kReading, 1.0 * done / size}));
      const ssize_t count = read(descriptor, bytes + done, std::min(size - done, kStepBytes));
      if (count < 0 && errno != EINTR) return SystemError("read", path, errno);
      if (count == 0) return ChangedWhileRead(path);
      done += std::max<ssize_t>(count, 0);
    }
    return SharedBytes{{bytes, static_cast<size_t>(size)},
                       std::make_shared<const Tensor>(*std::move(room))};
  });
}

absl::StatusOr<SharedBytes> MapFile(const std::string& path) {
  return WithOpenFile(path, [&](int descriptor, size_t size) -> absl::StatusOr<SharedBytes> {
    void* address = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, descriptor, 0);
    if (address == MAP_FAILED) return SystemError("map", path, errno);
#ifdef MADV_HUGEPAGE
    // What is not yet cached is then read into large pages, which are far cheaper to map.
    madvise(address, size, MADV_HUGEPAGE);
#endif
    return SharedBytes{
        {static_cast<const char*>(address), size},
        std::shared_ptr<void>(address, [size](void* start) { munmap(start, size); })};
  });
}

FileVersion FileVersion::Of(const std::string& path) {
  struct stat facts = {};
  if (stat(path.c_str(), &facts) != 0) return {};
  std::error_code ignored;
  return {facts.st_ino, facts.st_size,
          static_cast<int64_t>(fs::last_write_time(path, ignored).time_since_epoch().count())};
}

absl::Status ChangedWhileRead(const std::string& path) {
  return absl::FailedPreconditionError(path + ": the file changed while it was being read");
}

std::string RealPath(const std::string& path) {
  constexpr int kMaxLinks = 40;
  std::error_code error;
  fs::path named = fs::absolute(path, error);
  // weakly_canonical would stop at a link to nothing.
  for (int links = 0; links < kMaxLinks && fs::is_symlink(named, error); ++links) {
    named = named.parent_path() / fs::read_symlink(named, error);
  }
  const fs::path real = fs::weakly_canonical(named, error);
  return error ? named : real;
}

bool IsSameFile(const std::string& a, const std::string& b) {
  std::error_code ignored;
  // Some file systems ignore letter case.
  if (fs::equivalent(a, b, ignored) && fs::hard_link_count(a, ignored) == 1) return true;
  return RealPath(a) == RealPath(b);
}

absl::Status CheckSpares(const std::string& output, absl::Span<const std::string> inputs) {
  std::error_code ignored;
  // A folder that is still to be made may be left again, as in "new/../input".
  if (inputs.empty() || !fs::exists(RealPath(output), ignored)) return absl::OkStatus();
  for (const std::string& input : inputs) {
    if (!IsSameFile(output, input)) continue;
    return Invalid("writing ", output, " would overwrite the input ", input,
                   "; choose another name");
  }
  return absl::OkStatus();
}

}  // namespace lowbit
