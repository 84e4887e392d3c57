// What each command does, once its arguments are parsed.
#pragma once

#include <string>
#include <vector>

#include "lowbit/lowbit.h"

namespace lowbit::cli {

enum class ExitCode : uint8_t { kSuccess, kCheckFailed, kBadInput, kIncomplete };

struct Arguments {
  std::string input;
  std::string candidate;  // The second model of `verify` and `compare`.
  std::string output;
  DumpOptions dump;
  std::string labels;
  Dialect dialect = Dialect::kOnnx;
  int threads = 0;
  LowerOptions options;
  std::vector<std::string> input_shapes;  // NAME=1,3,224,224

  std::vector<std::string> scale_factors;  // NAME=256
  std::vector<std::string> input_ranges;   // NAME=-1:1
  std::vector<std::string> passes;
  bool markdown = false;
};

// Ends the process at once: freeing a large model would take longer than the system does.
[[noreturn]] void Exit(ExitCode code);
[[noreturn]] void Fail(absl::string_view message, ExitCode code = ExitCode::kBadInput);

// Each of these ends the process.
[[noreturn]] void LowerCommand(const Arguments& arguments);
[[noreturn]] void ExplainCommand(const Arguments& arguments);
[[noreturn]] void FoldCommand(const Arguments& arguments);
[[noreturn]] void ConvertCommand(const Arguments& arguments);
[[noreturn]] void OptCommand(const Arguments& arguments);
[[noreturn]] void PassesCommand(const Arguments& arguments);
[[noreturn]] void RunCommand(const Arguments& arguments);
[[noreturn]] void VerifyCommand(const Arguments& arguments);
[[noreturn]] void CompareCommand(const Arguments& arguments);

}  // namespace lowbit::cli
