#include "lowbit/ir/formats/file.h"

#include <sys/resource.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <filesystem>

#include "lowbit/tests/support/expect.h"

namespace lowbit {
namespace {

namespace fs = std::filesystem;

char ByteAt(int64_t index) { return static_cast<char>(index % 251); }

// Two 4-bit elements to a byte, with a grain that does not end on one.
struct Pattern : TensorSource {
  void Read(int64_t first, int64_t count, std::byte* out) const override {
    EXPECT_EQ(first % 2, 0);
    if (count > longest) longest = count;
    for (int64_t i = 0; i < (count + 1) / 2; ++i)
      out[i] = static_cast<std::byte>(ByteAt(first / 2 + i));
  }
  int64_t grain() const override { return 1001; }

  mutable std::atomic<int64_t> longest = 0;
};

class FileTest : public testing::Test {
 protected:
  FileTest() { fs::create_directories(folder_); }
  ~FileTest() override { fs::remove_all(folder_); }

  static std::string Read(const std::string& path) { return std::string(MapFile(path)->bytes); }
  int64_t FileCount() const { return std::distance(fs::directory_iterator(folder_), {}); }

  fs::path folder_ = fs::path(testing::TempDir()) / absl::StrCat("lowbit_file_test_", getpid());
  std::string path_ = folder_ / "model";
};

TEST_F(FileTest, StreamsLazyTensorsAmongSmallPieces) {
  constexpr int64_t kBytes = 5'000'000;
  const auto pattern = std::make_shared<Pattern>();
  FileContents file = {.path = path_};
  file.pieces = {"head", "", Tensor::Lazy(ElementType::kU4, {2 * kBytes - 1}, pattern),
                 Tensor::FromIntegers(ElementType::kU8, {2}, {'o', 'k'})};
  std::string expected = "head";
  for (int64_t i = 0; i < kBytes; ++i) expected += ByteAt(i);
  expected += "ok";
  for (const int threads : {1, 3}) {
    ASSERT_OK(WriteFiles({file}, {.threads = threads}));
    EXPECT_TRUE(Read(path_) == expected);
  }
  EXPECT_TRUE(file.ToString() == expected);
  EXPECT_EQ(file.byte_size(), kBytes + 6);
  EXPECT_LT(pattern->longest, kBytes / 2);
}

TEST_F(FileTest, ReplacesTheFileThatItsPiecesView) {
  ASSERT_OK(WriteFile(path_, "old"));
  ASSERT_OK_AND_ASSIGN(const SharedBytes old, MapFile(path_));
  const absl::Span<const std::byte> bytes(reinterpret_cast<const std::byte*>(old.bytes.data()), 3);
  ASSERT_OK(
      WriteFiles({{path_, {"not ", *Tensor::View(ElementType::kU8, {3}, bytes, old.owner)}}}));
  EXPECT_EQ(Read(path_), "not old");
}

TEST_F(FileTest, LeavesEveryOldFileWhenThereIsNoRoom) {
  const std::string data = path_ + ".data";
  ASSERT_OK(WriteFiles({{path_, {"old model"}}, {data, {"old data"}}}));
  rlimit limit = {};
  getrlimit(RLIMIT_FSIZE, &limit);
  const rlimit small = {1000, limit.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &small);
  const absl::Status status = WriteFiles({{data, {"new"}}, {path_, {std::string(3 << 20, 'x')}}});
  setrlimit(RLIMIT_FSIZE, &limit);
  std::signal(SIGXFSZ, handler);
  EXPECT_ERROR(status, "model: cannot write");
  EXPECT_EQ(Read(path_), "old model");
  EXPECT_EQ(Read(data), "old data");
  EXPECT_EQ(FileCount(), 2);
}

TEST_F(FileTest, KeepsLinksAndPermissions) {
  ASSERT_OK(WriteFile(path_, "old"));
  fs::permissions(path_, fs::perms::owner_read | fs::perms::owner_write);
  fs::create_symlink(path_, folder_ / "link");
  ASSERT_OK(WriteFile(folder_ / "link", ""));
  EXPECT_TRUE(fs::is_symlink(folder_ / "link"));
  EXPECT_EQ(Read(path_), "");
  EXPECT_EQ(fs::status(path_).permissions(), fs::perms::owner_read | fs::perms::owner_write);
}

TEST_F(FileTest, NamesThePathAndTheCause) {
  EXPECT_ERROR(MapFile(path_), "model: cannot open: No such file");
  EXPECT_ERROR(MapFile(folder_), "is a directory");
  EXPECT_ERROR(WriteFile(folder_, "x"), "is a directory");
  EXPECT_ERROR(WriteFile(path_ + "/out", "x"), "model/out: cannot write: No such file");
}

}  // namespace
}  // namespace lowbit
