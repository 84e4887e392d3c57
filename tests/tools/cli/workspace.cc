#include "lowbit/tests/tools/cli/workspace.h"

#include <gmock/gmock.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdlib>

#include "lowbit/ir/formats/file.h"
#include "lowbit/tests/support/expect.h"
#include "lowbit/tests/support/source_path.h"

namespace lowbit {

namespace fs = std::filesystem;

void Workspace::SetUp() {
  folder_ = absl::StrCat(testing::TempDir(), "lowbit-cli-", getpid());
  fs::create_directories(folder_);
  fs::copy_file(SourcePath("tools/demo/fashion_cnn.onnx"), Path("model.onnx"));
  fs::copy_file(SourcePath("tools/demo/fashion_cnn_float.onnx"), Path("float.onnx"));
  fs::copy_file(SourcePath("tools/demo/images.npy"), Path("images.npy"));
}

void Workspace::TearDown() { fs::remove_all(folder_); }

Finished Workspace::Shell(const std::string& command) const {
  const std::string programs = fs::read_symlink("/proc/self/exe").parent_path();
  const std::string script = absl::StrCat("cd '", folder_.string(), "' && PATH='", programs,
                                          "':$PATH && (", command, "\n) >.out 2>.err");
  const int status = std::system(script.c_str());
  return {.code = WEXITSTATUS(status), .out = Read(".out"), .err = Read(".err")};
}

std::string Workspace::Succeed(const std::string& command) const {
  const Finished finished = Shell(command);
  EXPECT_EQ(finished.code, 0) << command << "\n" << finished.out << finished.err;
  return finished.out;
}

void Workspace::ExpectFailure(const std::string& command, int code,
                              const std::string& words) const {
  SCOPED_TRACE(command);
  const Finished finished = Shell(command);
  EXPECT_EQ(finished.code, code);
  EXPECT_THAT(finished.err, testing::StartsWith("lowbit: "));
  EXPECT_THAT(finished.err, testing::HasSubstr(words));
  EXPECT_EQ(finished.err.find('\n') + 1, finished.err.size()) << finished.err;
}

std::string Workspace::Read(const std::string& name) const {
  const absl::StatusOr<SharedBytes> file = MapFile(Path(name));
  EXPECT_OK(file);
  return file.ok() ? std::string(file->bytes) : "";
}

void Workspace::Write(const std::string& name, const std::string& contents) const {
  EXPECT_OK(WriteFile(Path(name), contents));
}

}  // namespace lowbit
