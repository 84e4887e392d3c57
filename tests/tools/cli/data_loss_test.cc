// No command may cost the user a file, however it is called and however it ends.
#include <fcntl.h>
#include <gmock/gmock.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <fstream>
#include <set>

#include "lowbit/lowbit.h"
#include "lowbit/tests/support/expect.h"
#include "lowbit/tests/tools/cli/workspace.h"

namespace lowbit {
namespace {

namespace fs = std::filesystem;

using testing::AnyOf;
using testing::HasSubstr;

// Models of this form differ in both the graph and the weights, and any mix of two would load.
std::string ModelText(int version) {
  return absl::StrCat("lowbit 1 @v", version, " graph(%x: f32[300]) { %y = add(%x, f32[300]{",
                      version, "}) return %y }");
}

bool ChangesFiles(uint64_t call) {
#ifdef SYS_rename
  if (call == SYS_rename || call == SYS_unlink) return true;
#endif
  return call == SYS_pwrite64 || call == SYS_linkat || call == SYS_renameat ||
         call == SYS_renameat2 || call == SYS_unlinkat || call == SYS_fchmod;
}

class DataLoss : public Workspace {
 protected:
  void Save(int version, const std::string& path) const {
    Write("text.lowbit", ModelText(version));
    Succeed("lowbit convert text.lowbit --external-data -o " + path + " && rm text.lowbit");
  }

  // The version of the graph and that of the weights, as in "v1 1", or the error.
  std::string Versions(const std::string& name) const {
    const absl::StatusOr<Model> model = Load(Path(name));
    if (!model.ok()) return std::string(model.status().message());
    const Graph& graph = model->graph;
    const NodeId sum = graph.producer(graph.input(graph.results()[0], 0));
    return absl::StrCat(model->name, " ", graph.constant(graph.input(sum, 1))->Real(0));
  }

  std::set<std::string> Listing(const std::string& folder) const {
    std::set<std::string> names;
    for (const auto& entry : fs::directory_iterator(Path(folder))) {
      names.insert(entry.path().filename());
    }
    return names;
  }

  // Runs the program, and calls `act` when it is about to make its change number `step` to the
  // files. Returns its status as waitpid gives it, or nothing if it makes fewer changes.
  std::optional<int> RunUpTo(int step, std::vector<const char*> arguments,
                             absl::FunctionRef<void(pid_t)> act) const {
    const std::string program = fs::read_symlink("/proc/self/exe").replace_filename("lowbit");
    arguments.insert(arguments.begin(), program.c_str());
    arguments.insert(arguments.end(), {"--threads", "1", nullptr});
    const pid_t child = fork();
    if (child == 0) {
      std::signal(SIGINT, SIG_DFL);
      fs::current_path(Path(""));
      const int log = open(".log", O_WRONLY | O_CREAT | O_TRUNC, 0600);
      dup2(log, STDOUT_FILENO);
      dup2(log, STDERR_FILENO);
      ptrace(PTRACE_TRACEME, 0, nullptr, nullptr);
      execv(arguments[0], const_cast<char**>(arguments.data()));
      _exit(127);
    }
    int status = 0;
    waitpid(child, &status, 0);
    ptrace(PTRACE_SETOPTIONS, child, nullptr, PTRACE_O_TRACESYSGOOD | PTRACE_O_EXITKILL);
    while (WIFSTOPPED(status)) {
      __ptrace_syscall_info info = {};
      ptrace(PTRACE_GET_SYSCALL_INFO, child, sizeof(info), &info);
      if (info.op == PTRACE_SYSCALL_INFO_ENTRY && ChangesFiles(info.entry.nr) && step-- == 0) {
        act(child);
        ptrace(PTRACE_DETACH, child, nullptr, nullptr);
        waitpid(child, &status, 0);
        return status;
      }
      ptrace(PTRACE_SYSCALL, child, nullptr, nullptr);
      waitpid(child, &status, 0);
    }
    EXPECT_EQ(status, 0) << Read(".log");
    return std::nullopt;
  }

  // Replaces version 1 of `name` by version 2, with `signal` at each step in turn. Returns all the
  // outcomes.
  std::set<std::string> StopAtEachStep(const std::string& name, int signal) const {
    const std::string path = "pair/" + name;
    fs::remove_all(Path("old"));
    fs::create_directory(Path("old"));
    Save(1, "old/" + name);
    Write("new.lowbit", ModelText(2));
    std::set<std::string> outcomes;
    for (int step = 0;; ++step) {
      SCOPED_TRACE(absl::StrCat(name, ", signal ", signal, " at step ", step));
      fs::remove_all(Path("pair"));
      fs::copy(Path("old"), Path("pair"));
      const std::optional<int> status =
          RunUpTo(step, {"convert", "new.lowbit", "--external-data", "-o", path.c_str()},
                  [&](pid_t child) { kill(child, signal); });
      if (!status || signal != SIGKILL) {
        EXPECT_EQ(Listing("pair"), Listing("old"));
      }
      if (!status) return outcomes;
      EXPECT_EQ(WTERMSIG(*status), signal);
      if (Exists(path)) {
        outcomes.insert(Versions(path));
        continue;
      }
      EXPECT_THAT(Versions(path), HasSubstr("to get the old one back"));
      for (const std::string& file : Listing("old")) {
        const std::string aside = Path("pair/" + file + ".lowbit-old");
        if (fs::exists(aside)) fs::rename(aside, Path("pair/" + file));
      }
      outcomes.insert("recovered " + Versions(path));
    }
  }

  // The command is refused, and changes nothing.
  void ExpectRefusal(const std::string& command, const std::string& words) const {
    const std::string sums = "find . ! -name '.*' | sort | xargs cksum 2>&1; true";
    const std::string before = Succeed(sums);
    ExpectFailure(command, 2, words);
    EXPECT_EQ(Succeed(sums), before) << command;
  }
};

TEST_F(DataLoss, AKilledWriterLeavesTheOldPairOrTheNewOneOrNoGraph) {
  for (const char* name : {"m.xml", "m.onnx"}) {
    EXPECT_EQ(StopAtEachStep(name, SIGKILL),
              (std::set<std::string>{"v1 1", "recovered v1 1", "v2 2"}));
  }
}

TEST_F(DataLoss, AnInterruptedWriterLeavesAWholePairAndNothingElse) {
  EXPECT_EQ(StopAtEachStep("m.xml", SIGINT), (std::set<std::string>{"v1 1", "v2 2"}));
  EXPECT_EQ(StopAtEachStep("m.onnx", SIGTERM), (std::set<std::string>{"v1 1", "v2 2"}));
}

TEST_F(DataLoss, AFailedRenameBringsTheOldGraphBack) {
  Save(1, "m.xml");
  fs::create_directory(Path("m.bin.lowbit-old"));
  ExpectRefusal("lowbit convert model.onnx -o m.xml", "m.bin: cannot write");
  EXPECT_EQ(Versions("m.xml"), "v1 1");
}

TEST_F(DataLoss, AnInputThatChangesEndsTheRunWithAMessage) {
  const auto cut = [&](pid_t) { fs::resize_file(Path("model.onnx"), 0); };
  const auto overwrite = [&](pid_t) {
    std::fstream(Path("model.onnx")).seekp(20000) << "other weights";
  };
  const std::string model = Read("model.onnx");
  for (const auto& change : std::vector<std::function<void(pid_t)>>{cut, overwrite}) {
    Write("model.onnx", model);
    Write("out.onnx", "old");
    fs::last_write_time(Path("model.onnx"),
                        fs::file_time_type::clock::now() - std::chrono::hours(1));
    const std::optional<int> status =
        RunUpTo(0, {"convert", "model.onnx", "-o", "out.onnx"}, change);
    EXPECT_EQ(status, W_EXITCODE(2, 0));
    EXPECT_EQ(Read(".log"), "lowbit: model.onnx: the file changed while it was being read\n");
    EXPECT_EQ(Read("out.onnx"), "old");
  }
}

TEST_F(DataLoss, NoOutputLandsOnTheWeightsOfTheInput) {
  // The names are of one length, so the model stays well formed.
  Save(1, "m.onnx");
  Succeed("mv m.onnx.data weights.bin && LC_ALL=C sed -i s/m.onnx.data/weights.bin/ m.onnx");
  ASSERT_EQ(Versions("m.onnx"), "v1 1");
  for (const std::string command : {"lower", "fold", "convert", "opt --passes fold-constants"}) {
    ExpectRefusal("lowbit " + command + " m.onnx -o weights.xml", "would overwrite the input");
  }
  Save(1, "ir.xml");
  ExpectRefusal("lowbit convert ir.xml -o ir.XML", "ir.bin would overwrite the input");
  Succeed("lowbit convert ir.xml -o ./ir.xml && lowbit convert m.onnx -o m.onnx --external-data");
  EXPECT_EQ(Versions("ir.xml"), "v1 1");
  EXPECT_EQ(Versions("m.onnx"), "v1 1");
}

TEST_F(DataLoss, NoOutputLandsOnAProfileOrASample) {
  Write("t.json", R"({"version": 1, "name": "t", "base": "onnx"})");
  Succeed("ln -s model.onnx r.html && ln -s t.json t.onnx && cp images.npy s.bin");
  ExpectRefusal("lowbit lower model.onnx -o int.onnx --target t.json --report ./t.json", "t.json");
  ExpectRefusal("lowbit explain model.onnx --report r.html", "model.onnx");
  ExpectRefusal("lowbit opt model.onnx --passes fold-constants --target t.json -o t.onnx",
                "t.json");
  ExpectRefusal("lowbit lower model.onnx -o s.xml --verify --input s.bin", "s.bin");
}

TEST_F(DataLoss, ARunSparesItsInputs) {
  Succeed("lowbit lower model.onnx -o int.onnx && cp images.npy logits.npy");
  ExpectRefusal("lowbit run int.onnx --input logits.npy -o .", "logits.npy");
  ExpectRefusal("lowbit run int.onnx --input logits.npy -o new/..", "logits.npy");
  Succeed("lowbit run int.onnx --input images.npy --dump v && cp images.npy v/000*.input.npy");
  ExpectRefusal("lowbit run int.onnx --input v/000*.input.npy --dump v", "would overwrite");
}

TEST_F(DataLoss, WeightsFollowTheGraphThroughALink) {
  fs::create_directory(Path("store"));
  for (const std::string extension : {".xml", ".onnx"}) {
    Save(1, "store/real" + extension);
    fs::create_symlink("store/real" + extension, Path("link" + extension));
    for (const int version : {2, 3}) {
      Save(version, "link" + extension);
      EXPECT_TRUE(fs::is_symlink(Path("link" + extension)));
      EXPECT_EQ(Versions("store/real" + extension), absl::StrCat("v", version, " ", version));
      EXPECT_EQ(Versions("link" + extension), absl::StrCat("v", version, " ", version));
    }
  }
  Succeed("rm link.bin && cp store/real.bin link.bin");
  ExpectRefusal("lowbit convert model.onnx -o link.xml", "would take them from link.bin");
  ExpectRefusal("lowbit lower link.xml -o store/real.xml", "would overwrite the input");
}

TEST_F(DataLoss, WeightsThatALinkBorrowsAreLeftAlone) {
  Save(1, "a.xml");
  Succeed(
      "cp a.xml b.xml && ln -s a.bin b.bin && cp a.xml blob && ln -s blob c.xml && ln -s a.bin "
      "c.bin");
  for (const char* name : {"b.xml", "c.xml"}) {
    Save(2, name);
    EXPECT_EQ(Versions(name), "v2 2");
    EXPECT_EQ(Versions("a.xml"), "v1 1");
  }
  EXPECT_EQ(Read("blob"), Read("a.xml"));
}

TEST_F(DataLoss, WeightsAreAsPrivateAsTheirModel) {
  Succeed(
      "umask 022 && lowbit convert model.onnx -o open.xml && chmod 600 model.onnx && "
      "lowbit convert model.onnx -o model.onnx --external-data && "
      "lowbit convert model.onnx -o new.xml");
  EXPECT_EQ(Succeed("stat -c %a open.bin model.onnx model.onnx.data new.xml new.bin"),
            "644\n600\n600\n600\n600\n");
}

}  // namespace
}  // namespace lowbit
