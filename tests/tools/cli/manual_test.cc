// Keeps the manual true. Its Python examples are run by tests/tools/python.
#include <gmock/gmock.h>

#include <cstdlib>

#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "lowbit/tests/support/expect.h"
#include "lowbit/tests/support/source_path.h"
#include "lowbit/tests/tools/cli/workspace.h"

namespace lowbit {
namespace {

using testing::HasSubstr;

class Manual : public Workspace {
 protected:
  std::vector<std::string> Blocks(const std::string& page, const std::string& language) const {
    std::vector<std::string> blocks;
    for (absl::string_view part :
         std::vector<std::string>(absl::StrSplit(Read(SourcePath(page)), "```"))) {
      if (absl::ConsumePrefix(&part, language + "\n")) blocks.emplace_back(part);
    }
    return blocks;
  }

  // A console block holds commands after "$ ", each followed by lines that it must print.
  int RunConsoleBlocks(const std::string& page) const {
    int commands = 0;
    for (const std::string& block : Blocks(page, "console")) {
      std::string printed;
      for (absl::string_view line : absl::StrSplit(block, '\n', absl::SkipEmpty())) {
        if (absl::ConsumePrefix(&line, "$ ")) {
          printed = Succeed(std::string(line));
          ++commands;
        } else {
          EXPECT_THAT(printed, HasSubstr(std::string(line))) << page;
        }
      }
    }
    return commands;
  }
};

TEST_F(Manual, CommandsPrintWhatIsShown) {
  EXPECT_GT(RunConsoleBlocks("README.md"), 0);
  EXPECT_GT(RunConsoleBlocks("docs/cli.md"), 0);
  EXPECT_GT(RunConsoleBlocks("docs/compare.md"), 0);
}

TEST_F(Manual, TheTestBenchPassesAndCanFail) {
  for (const std::string file : {"fashion_mlp_w4a4.onnx", "dense_bench.v"}) {
    Write(file, Read(SourcePath("tools/demo/" + file)));
  }
  EXPECT_GT(RunConsoleBlocks("docs/test-vectors.md"), 0);
  Write("zeros.hex", absl::StrJoin(std::vector<std::string>(480, "0"), "\n"));
  const Finished spoilt = Shell("vvp bench +layer=vectors/000_dense1 +thresholds=zeros.hex");
  EXPECT_NE(spoilt.code, 0);
  EXPECT_THAT(spoilt.out, HasSubstr("the design differs from the vectors"));
}

TEST_F(Manual, CppIsTakenFromTheExamples) {
  const auto unindented = [](const std::string& code) {
    return absl::StrReplaceAll(code, {{" ", ""}});
  };
  const std::string examples =
      unindented(Succeed("cat '" + SourcePath("tools/examples") + "'/*.cc"));
  const std::vector<std::string> blocks = Blocks("docs/cpp.md", "cpp");
  ASSERT_FALSE(blocks.empty());
  for (const std::string& block : blocks) {
    EXPECT_TRUE(absl::StrContains(examples, unindented(block))) << block;
  }
}

TEST_F(Manual, EveryOptionIsDescribed) {
  const std::string page = Read(SourcePath("docs/cli.md"));
  for (const std::string command :
       {"lower", "fold", "convert", "opt", "passes", "explain", "run", "verify", "compare"}) {
    const std::string help = Succeed("lowbit " + command + " --help");
    for (const absl::string_view word : absl::StrSplit(help, absl::ByAnyChar(" ,\n"))) {
      if (!absl::StartsWith(word, "--")) continue;
      EXPECT_TRUE(absl::StrContains(page, word)) << word;
    }
  }
}

TEST_F(Manual, TheTableOfRewritesIsTheRegistry) {
  const std::string path = SourcePath("docs/rewrites.md");
  const std::string page = Read(path);
  const std::string wanted =
      page.substr(0, page.find("| Name |")) + Succeed("lowbit passes --markdown");
  if (std::getenv("LOWBIT_REGENERATE") != nullptr) Write(path, wanted);
  EXPECT_EQ(Read(path), wanted) << "Run this test with LOWBIT_REGENERATE=1.";
}

}  // namespace
}  // namespace lowbit
