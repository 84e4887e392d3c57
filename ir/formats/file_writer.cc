// Streams pieces into new files, and puts those in place of the old ones.
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <deque>
#include <filesystem>
#include <numeric>
#include <thread>
#include <tuple>
#include <utility>

#include "absl/functional/function_ref.h"
#include "lowbit/ir/formats/file.h"
#include "lowbit/ir/formats/file_errors.h"
#include "lowbit/ir/thread_pool.h"

namespace lowbit {
namespace {

namespace fs = std::filesystem;

using Piece = std::variant<std::string, Tensor>;

// A batch is computed and written while it is still in the cache. Large ones pay only in a large
// file, which repays the pages of their buffers.
constexpr int64_t kLeastBatchBytes = int64_t{256} << 10;
constexpr int64_t kMostBatchBytes = int64_t{1} << 20;
// Writes to one file take turns in the kernel, so more threads would only hold more buffers.
constexpr int kMaxThreads = 16;

int64_t SizeOf(const Piece& piece) {
  const auto* tensor = std::get_if<Tensor>(&piece);
  return tensor ? tensor->byte_size() : static_cast<int64_t>(std::get<std::string>(piece).size());
}

// Null if the piece is lazy.
const std::byte* BytesOf(const Piece& piece) {
  const auto* tensor = std::get_if<Tensor>(&piece);
  return tensor ? tensor->data()
                : reinterpret_cast<const std::byte*>(std::get<std::string>(piece).data());
}

// A piece is cut only at multiples of this many bytes.
int64_t GrainOf(const Piece& piece) {
  const auto* tensor = std::get_if<Tensor>(&piece);
  if (!tensor || !tensor->source()) return 1;
  return std::lcm(tensor->source()->grain() * BitWidth(tensor->element()), int64_t{8}) / 8;
}

void ReadPiece(const Piece& piece, int64_t skip, int64_t size, std::byte* out) {
  if (size == 0) return;
  if (const std::byte* bytes = BytesOf(piece)) {
    std::memcpy(out, bytes + skip, size);
    return;
  }
  const auto& tensor = std::get<Tensor>(piece);
  const int bits = BitWidth(tensor.element());
  const int64_t first = skip * 8 / bits;
  tensor.Read(first, std::min(size * 8 / bits, tensor.size() - first), out);
}

// Consecutive bytes of a file: part of a large piece, or many small ones.
struct Batch {
  const Piece* piece = nullptr;  // The first.
  int64_t skip = 0;              // Bytes of that piece that earlier batches hold.
  int64_t offset = 0;            // In the file.
  int64_t size = 0;

  // The bytes, if they lie together in memory already.
  const std::byte* Find() const {
    const std::byte* bytes = BytesOf(*piece);
    return bytes && skip + size <= SizeOf(*piece) ? bytes + skip : nullptr;
  }

  void Read(std::byte* out) const {
    int64_t done = 0;
    for (const Piece* next = piece; done < size; ++next) {
      const int64_t start = next == piece ? skip : 0;
      const int64_t length = std::min(size - done, SizeOf(*next) - start);
      ReadPiece(*next, start, length, out + done);
      done += length;
    }
  }
};

// Batches end at multiples of a power of two where they can, which lets the page cache use large
// pages.
std::vector<Batch> PlanBatches(const FileContents& file) {
  const int64_t unit =
      std::clamp<int64_t>(std::bit_floor(static_cast<uint64_t>(file.byte_size() / 64)),
                          kLeastBatchBytes, kMostBatchBytes);
  std::vector<Batch> batches;
  int64_t offset = 0;
  int64_t end = 0;
  for (const Piece& piece : file.pieces) {
    const int64_t size = SizeOf(piece);
    const int64_t grain = GrainOf(piece);
    for (int64_t skip = 0; skip < size;) {
      if (offset >= end) {
        batches.push_back({.piece = &piece, .skip = skip, .offset = offset});
        end = (offset + unit * 3 / 2) / unit * unit;
      }
      const int64_t length = std::min(size - skip, (end - offset + grain - 1) / grain * grain);
      batches.back().size += length;
      skip += length;
      offset += length;
    }
  }
  return batches;
}

// Calls `work` on every batch, with a buffer that its thread keeps. Returns the first errno.
int ForEachBatch(const FileContents& file, int threads,
                 absl::FunctionRef<int(const Batch&, std::vector<std::byte>&)> work) {
  const std::vector<Batch> batches = PlanBatches(file);
  std::atomic<size_t> next = 0;
  std::atomic<int> error = 0;
  const auto drain = [&](int64_t /*begin*/, int64_t /*end*/) {
    std::vector<std::byte> buffer;
    for (size_t i = next++; i < batches.size() && error == 0; i = next++) {
      if (const int failure = work(batches[i], buffer)) error = failure;
    }
  };
  if (threads <= 0) threads = static_cast<int>(std::thread::hardware_concurrency());
  threads = std::max(std::min({threads, kMaxThreads, static_cast<int>(batches.size() / 2)}), 1);
  ThreadPool(threads).ParallelFor(threads, 1, drain);
  return error;
}

int WriteAt(int descriptor, const std::byte* bytes, int64_t size, int64_t offset) {
  for (int64_t done = 0; done < size;) {
    const ssize_t written = pwrite(descriptor, bytes + done, size - done, offset + done);
    if (written < 0 && errno != EINTR) return errno;
    done += std::max<ssize_t>(written, 0);
  }
  return 0;
}

std::optional<struct stat> FactsOf(const std::string& path) {
  struct stat facts = {};
  return stat(path.c_str(), &facts) == 0 ? std::optional(facts) : std::nullopt;
}

// Who may use the files of a set.
struct Access {
  std::optional<struct stat> main;  // Of the old file that readers open first.
  mode_t limit = 0777;
};

Access AccessFor(const std::string& main, const std::string& origin) {
  Access access = {FactsOf(main)};
  if (access.main) {
    access.limit = (access.main->st_mode & 0777) | S_IRWXU;
  } else if (const std::optional<struct stat> facts = FactsOf(origin)) {
    if ((facts->st_mode & S_IRGRP) == 0) access.limit &= ~S_IRWXG;
    if ((facts->st_mode & S_IROTH) == 0) access.limit &= ~S_IRWXO;
  }
  return access;
}

// A new file in the folder of its destination. It is removed unless it is committed.
class PendingFile {
 public:
  PendingFile(const FileContents& contents, bool in_set)
      : contents_(contents),
        in_set_(in_set),
        destination_(in_set ? contents.path : RealPath(contents.path)),
        aside_(absl::StrCat(destination_.string(), kOldFileSuffix)) {}
  PendingFile(const PendingFile&) = delete;
  PendingFile& operator=(const PendingFile&) = delete;
  ~PendingFile() {
    if (descriptor_ >= 0) close(descriptor_);
    if (!temporary_.empty()) unlink(temporary_.c_str());
  }

  absl::Status Create(const Access& access) {
    const std::optional<struct stat> old = FactsOf(destination_);
    if (old) {
      LOWBIT_RETURN_IF_ERROR(CheckRegular(contents_.path, *old));
      if (::access(destination_.c_str(), W_OK) != 0) return Failure(errno);
    }
    replaces_ = old.has_value();
    const std::optional<struct stat>& pattern = old ? old : access.main;
    LOWBIT_RETURN_IF_ERROR(Open(pattern ? S_IRUSR | S_IWUSR : 0666 & access.limit));
    if (pattern) {
      // Only root may give a file away, and some file systems have no permissions to keep.
      std::ignore = fchown(descriptor_, geteuid() == 0 ? pattern->st_uid : -1, pattern->st_gid);
      fchmod(descriptor_, pattern->st_mode & access.limit);
    }
#ifdef __linux__
    // Reserving the blocks at once is faster, where it works. But ext4 then no longer writes the
    // data ahead of the rename, which is what protects an old file from a power cut.
    const int64_t size = contents_.byte_size();
    if (!replaces_ && size > kLeastBatchBytes) fallocate(descriptor_, 0, 0, size);
#endif
    return absl::OkStatus();
  }

  // `advance` hears the size of each batch that is about to be written, and can say to stop.
  absl::Status Write(int threads, absl::FunctionRef<bool(int64_t)> advance) {
    const int error =
        ForEachBatch(contents_, threads, [&](const Batch& batch, std::vector<std::byte>& buffer) {
          if (!advance(batch.size)) return ECANCELED;
          const std::byte* bytes = batch.Find();
          if (!bytes) {
            buffer.resize(std::max<size_t>(buffer.size(), batch.size));
            batch.Read(buffer.data());
            bytes = buffer.data();
          }
          return WriteAt(descriptor_, bytes, batch.size, batch.offset);
        });
    if (error == EFAULT) return ChangedWhileRead("an input of " + contents_.path);
    if (error != 0) return Failure(error);
#ifdef __linux__
    // ext4 does this itself only for a rename onto the old file.
    if (replaces_ && in_set_) sync_file_range(descriptor_, 0, 0, SYNC_FILE_RANGE_WRITE);
#endif
    return absl::OkStatus();
  }

  absl::Status Close() {
    if (temporary_.empty()) {
      const std::string self = absl::StrCat(kOpenFiles, "/", descriptor_);
      LOWBIT_RETURN_IF_ERROR(TakeName([&](const char* name) {
        return linkat(AT_FDCWD, self.c_str(), AT_FDCWD, name, AT_SYMLINK_FOLLOW);
      }));
    }
    return close(std::exchange(descriptor_, -1)) == 0 ? absl::OkStatus() : Failure(errno);
  }

  absl::Status SetOldAside() {
    has_old_ = std::rename(destination_.c_str(), aside_.c_str()) == 0;
    return has_old_ || errno == ENOENT ? absl::OkStatus() : Failure(errno);
  }

  absl::Status Commit() {
    if (std::rename(temporary_.c_str(), destination_.c_str()) != 0) return Failure(errno);
    temporary_.clear();
    return absl::OkStatus();
  }

  // Says whether the destination is again as it was.
  bool Undo() {
    if (has_old_) return std::rename(aside_.c_str(), destination_.c_str()) == 0;
    return !temporary_.empty() || unlink(destination_.c_str()) == 0;
  }

  void DropOld() { unlink(aside_.c_str()); }

 private:
  static constexpr const char* kOpenFiles = "/proc/self/fd";

  absl::Status Failure(int error) const { return SystemError("write", contents_.path, error); }

  absl::Status Open(mode_t mode) {
#ifdef O_TMPFILE
    // A file with no name goes with the process, however that ends. NFS, for one, has no such
    // files.
    if (access(kOpenFiles, F_OK) == 0) {
      const fs::path folder = destination_.parent_path() / ".";
      descriptor_ = open(folder.c_str(), O_WRONLY | O_TMPFILE | O_CLOEXEC, mode);
      if (descriptor_ >= 0) return absl::OkStatus();
    }
#endif
    return TakeName([&](const char* name) {
      return descriptor_ = open(name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode);
    });
  }

  // Tries hidden names until `make` finds one free.
  absl::Status TakeName(absl::FunctionRef<int(const char*)> make) {
    for (int attempt = 0; temporary_.empty(); ++attempt) {
      const fs::path name =
          destination_.parent_path() / absl::StrCat(".lowbit-", getpid(), "-", attempt, ".tmp");
      if (make(name.c_str()) >= 0) {
        temporary_ = name;
      } else if (errno != EEXIST) {
        return Failure(errno);
      }
    }
    return absl::OkStatus();
  }

  const FileContents& contents_;
  bool in_set_;
  fs::path destination_;
  fs::path aside_;
  fs::path temporary_;  // Empty while the file has no name, and once it is committed.
  int descriptor_ = -1;
  bool replaces_ = false;
  bool has_old_ = false;  // At `aside_`.
};

// No call renames two files at once. So the last file leaves first and arrives last: whoever can
// open it finds the others that belong to it.
absl::Status Exchange(std::deque<PendingFile>& set) {
  for (auto file = set.rbegin(); file != set.rend(); ++file) {
    LOWBIT_RETURN_IF_ERROR(file->SetOldAside());
  }
  for (PendingFile& file : set) LOWBIT_RETURN_IF_ERROR(file.Commit());
  return absl::OkStatus();
}

absl::Status CommitSet(std::deque<PendingFile>& set) {
  const auto drop_old = [&] {
    for (auto file = set.rbegin(); file != set.rend(); ++file) file->DropOld();
  };
  drop_old();  // What a killed run left must not pass for part of the old set.
  absl::Status status = Exchange(set);
  if (status.ok()) {
    drop_old();
    return status;
  }
  for (PendingFile& file : set) {
    if (!file.Undo()) break;
  }
  return status;
}

}  // namespace

int64_t FileContents::byte_size() const {
  int64_t size = 0;
  for (const Piece& piece : pieces) size += SizeOf(piece);
  return size;
}

std::string FileContents::ToString(int threads) const {
  std::string text(byte_size(), '\0');
  ForEachBatch(*this, threads, [&](const Batch& batch, std::vector<std::byte>&) {
    batch.Read(reinterpret_cast<std::byte*>(text.data()) + batch.offset);
    return 0;
  });
  return text;
}

absl::Status WriteFiles(absl::Span<const FileContents> files, const WriteOptions& options) {
  if (files.empty()) return absl::OkStatus();
  const auto tell = [&](double share) {
    return Tell(options.progress, {Progress::Activity::kWriting, share});
  };
  LOWBIT_RETURN_IF_ERROR(tell(0));
  const Access access = AccessFor(files.back().path, options.origin);
  std::deque<PendingFile> pending;
  int64_t total = 0;
  for (const FileContents& file : files) {
    LOWBIT_RETURN_IF_ERROR(pending.emplace_back(file, files.size() > 1).Create(access));
    total += file.byte_size();
  }
  std::atomic<int64_t> done = 0;
  absl::Status written;
  for (PendingFile& file : pending) {
    written = file.Write(options.threads, [&](int64_t size) {
      return tell(1.0 * done.fetch_add(size) / total).ok();
    });
    if (!written.ok()) break;
  }
  LOWBIT_RETURN_IF_ERROR(tell(1));
  LOWBIT_RETURN_IF_ERROR(written);
  for (PendingFile& file : pending) LOWBIT_RETURN_IF_ERROR(file.Close());
  return pending.size() == 1 ? pending.front().Commit() : CommitSet(pending);
}

absl::Status WriteFile(const std::string& path, std::string text, const WriteOptions& options) {
  FileContents file = {.path = path};
  file.pieces.emplace_back(std::move(text));
  return WriteFiles({&file, 1}, options);
}

}  // namespace lowbit
