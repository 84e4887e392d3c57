// Reading a file, and writing one without risking the old one.
#pragma once

#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "lowbit/ir/progress.h"
#include "lowbit/ir/tensor.h"

namespace lowbit {

// Bytes, and what keeps them alive. Tensors view them through `owner`.
struct SharedBytes {
  absl::string_view bytes;
  std::shared_ptr<const void> owner;
};

SharedBytes Share(std::string bytes);

// Copies a file into memory. Errors name it.
absl::StatusOr<SharedBytes> ReadFile(const std::string& path,
                                     const ProgressCallback& progress = {});

// Maps a file, which copies nothing. The bytes then change if the file is overwritten in place, and
// reading them raises SIGBUS if it is cut short.
absl::StatusOr<SharedBytes> MapFile(const std::string& path);

using FileReader = std::function<absl::StatusOr<SharedBytes>(const std::string& path)>;

// Tells whether a name still stands for the same file, and whether that has been written to.
struct FileVersion {
  uint64_t inode = 0;  // 0 if there is no such file.
  int64_t size = 0;
  int64_t modified = 0;

  static FileVersion Of(const std::string& path);
  bool operator==(const FileVersion&) const = default;
};

absl::Status ChangedWhileRead(const std::string& path);

// What a file will hold: text and tensors in order. Tensors, lazy ones too, are streamed into
// place when it is written.
struct FileContents {
  std::string path;
  std::vector<std::variant<std::string, Tensor>> pieces;

  int64_t byte_size() const;
  std::string ToString(int threads = 0) const;
};

struct WriteOptions {
  int threads = 0;  // One per core.
  // Told a share of 0 before any file is made, and of 1 at the last chance to keep the old ones.
  ProgressCallback progress;
  // A file whose secrets these hold. Those who may not read it may not read a new file either.
  std::string origin;
};

// What the old files of a set are called, after their own names, while the new ones take over.
inline constexpr absl::string_view kOldFileSuffix = ".lowbit-old";

// Writes a file, or a set of files of which the last is the one that readers open first. A failure
// leaves the old files whole. If the process dies, a reader finds the old set, the new set or no
// last file. Pieces may view the files that they replace.
//
// A lone file is written through a symbolic link. In a set the link is replaced, since what it
// points to may belong to another set.
absl::Status WriteFiles(absl::Span<const FileContents> files, const WriteOptions& options = {});
absl::Status WriteFile(const std::string& path, std::string text, const WriteOptions& options = {});

// The absolute path with no symbolic link in it, whether or not it leads to a file.
std::string RealPath(const std::string& path);

// Whether writing one would replace the other. Hard links are apart, since files are never written
// in place.
bool IsSameFile(const std::string& a, const std::string& b);

// Fails if writing `output` would replace one of `inputs`.
absl::Status CheckSpares(const std::string& output, absl::Span<const std::string> inputs);

}  // namespace lowbit
