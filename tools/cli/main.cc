// The grammar of the command line.
#include <CLI/CLI.hpp>
#include <iostream>

#include "absl/strings/str_join.h"
#include "lowbit/passes/analysis/verify.h"
#include "lowbit/passes/rules/options.h"
#include "lowbit/passes/targets/target.h"
#include "lowbit/tools/cli/commands.h"
#include "lowbit/tools/cli/monitor.h"

namespace lowbit::cli {
namespace {

constexpr int kMaxThreads = 1024;
constexpr int kMaxSamples = 1000000;
constexpr int kMaxSteps = 65535;

// An option that may be repeated, and takes one word each time.
CLI::Option* AddList(CLI::App& command, const char* name, std::vector<std::string>& values,
                     const char* type, const char* help) {
  return command.add_option(name, values, help)->type_name(type)->allow_extra_args(false);
}

void AddNumber(CLI::App& command, const char* name, int& value, int least, int most,
               const char* help) {
  command.add_option(name, value, help)
      ->check(CLI::Range(least, most).description(""))
      ->type_name("N")
      ->capture_default_str();
}

// Takes one of `words`, in any letter case, for the value of an enum at its position.
template <typename Enum>
CLI::Option* AddChoice(CLI::App& command, const char* name, Enum& value,
                       const std::vector<std::string>& words, const char* help) {
  const auto choose = [&value, words](const std::string& word) {
    value = static_cast<Enum>(std::ranges::find(words, word) - words.begin());
  };
  return command.add_option_function<std::string>(name, choose, help)
      ->transform(CLI::IsMember(words, CLI::ignore_case).description(""))
      ->type_name(absl::StrJoin(words, "|"));
}

CLI::App& AddCommand(CLI::App& app, Arguments& arguments, const char* name, const char* help,
                     void (*run)(const Arguments&)) {
  CLI::App& command = *app.add_subcommand(name, help);
  command.footer("");
  command.callback([&arguments, run] { run(arguments); });
  AddNumber(command, "--threads", arguments.threads, 0, kMaxThreads,
            "Threads to use; 0 is one per core");
  return command;
}

void AddInput(CLI::App& command, Arguments& arguments) {
  command.add_option("model", arguments.input, "The model: .onnx, .xml or .lowbit")
      ->required()
      ->type_name("FILE");
  AddList(command, "--input-shape", arguments.input_shapes, "NAME=1,3,224,224",
          "Pin the shape of an input");
  AddList(command, "--keep-input", arguments.options.load.keep_inputs, "NAME",
          "Keep an initializer that is listed as an input overridable");
}

CLI::Option* AddOutput(CLI::App& command, Arguments& arguments) {
  command.add_flag("--external-data", arguments.options.save.external_data,
                   "Write ONNX weights to a file of their own, even under 2 GB");
  return command
      .add_option("-o,--output", arguments.output,
                  "The file to write: .onnx, .xml, .lowbit or .dot")
      ->check(
          [](const std::string& path) { return std::string(FormatOf(path).status().message()); })
      ->type_name("FILE");
}

void AddTarget(CLI::App& command, Arguments& arguments) {
  PassOptions& rewrites = arguments.options.rewrites;
  command
      .add_option("--target", arguments.options.target,
                  absl::StrJoin(BuiltinTargetNames(), ", ") + " or a profile")
      ->type_name("NAME|FILE.json");
  AddList(command, "--keep-float", rewrites.keep_float, "GLOB",
          "Leave the layers with such names in float");
  command
      .add_option("--strip-levels", rewrites.strip_levels,
                  "The levels of the quantizers that strip-quantizer drops")
      ->type_name("N,...")
      ->allow_extra_args(false)
      ->delimiter(',');
  AddList(command, "--scale-factor", arguments.scale_factors, "NAME=256",
          "For fp16: the power of two by which to scale a tensor");
  AddList(command, "--input-range", arguments.input_ranges, "NAME=LOW:HIGH",
          "For fp16: the range within which an input stays");
}

void AddSkip(CLI::App& command, PassOptions& rewrites) {
  AddList(command, "--skip", rewrites.skip, "REWRITE,...", "Turn rewrites off")->delimiter(',');
}

void AddExpand(CLI::App& command, PassOptions& rewrites) {
  command.add_flag("--expand", rewrites.expand,
                   "Fold quantized weights to floats, and fold what grows the model");
}

void AddReport(CLI::App& command, Arguments& arguments) {
  command.add_option("--report", arguments.options.report, "Write a report on every layer")
      ->type_name("FILE.json|FILE.html");
}

void AddLowering(CLI::App& command, Arguments& arguments) {
  LowerOptions& options = arguments.options;
  AddTarget(command, arguments);
  AddList(command, "--allow", options.rewrites.allow, "REWRITE,...",
          "Turn lossy or optional rewrites on")
      ->delimiter(',');
  AddSkip(command, options.rewrites);
  command.add_flag("--require-integer", options.require_integer,
                   "Fail if a layer stays in float, or an unknown op may hold one");
  AddReport(command, arguments);
}

void AddTensors(CLI::App& command, Arguments& arguments) {
  AddList(command, "--input", arguments.options.sample_files, "NAME=FILE.npy|FILE.npz",
          "The value of an input, or of several");
}

void AddSamples(CLI::App& command, Arguments& arguments) {
  VerifyOptions& options = arguments.options.verification;
  AddTensors(command, arguments);
  AddNumber(command, "--samples", options.seeded_samples, 1, kMaxSamples,
            "Inputs to make up if none are given");
  command.add_option("--seed", options.seed, "The seed of those inputs")->type_name("N");
}

void AddVerification(CLI::App& command, Arguments& arguments) {
  AddSamples(command, arguments);
  AddNumber(command, "--steps", arguments.options.verification.allowed_steps, 0, kMaxSteps,
            "Steps by which any code may be off");
}

void AddRewritingCommands(CLI::App& app, Arguments& arguments) {
  CLI::App& lower = AddCommand(app, arguments, "lower",
                               "Turn a quantized model into an integer one", LowerCommand);
  AddInput(lower, arguments);
  AddOutput(lower, arguments)->required();
  AddLowering(lower, arguments);
  CLI::Option* verify = lower.add_flag("--verify", arguments.options.verify,
                                       "Fail unless the result is the same function");
  AddVerification(lower, arguments);
  for (const char* name : {"--input", "--samples", "--seed", "--steps"})
    lower.get_option(name)->needs(verify);

  CLI::App& fold = AddCommand(app, arguments, "fold", "Fold constants", FoldCommand);
  AddInput(fold, arguments);
  AddOutput(fold, arguments)->required();
  AddExpand(fold, arguments.options.rewrites);
  AddSkip(fold, arguments.options.rewrites);

  CLI::App& convert =
      AddCommand(app, arguments, "convert", "Change the format, with no rewriting", ConvertCommand);
  AddInput(convert, arguments);
  AddOutput(convert, arguments)->required();
  AddChoice(convert, "--dialect", arguments.dialect, {"onnx", "qonnx"},
            "The ops for quantizers in an ONNX file");

  CLI::App& opt = AddCommand(app, arguments, "opt",
                             "Run named rewrites in order; print the graph or save it", OptCommand);
  AddInput(opt, arguments);
  AddOutput(opt, arguments);
  AddList(opt, "--passes", arguments.passes, "REWRITE,...", "The rewrites to run")
      ->delimiter(',')
      ->required();
  AddTarget(opt, arguments);
  AddExpand(opt, arguments.options.rewrites);
}

void AddInspectingCommands(CLI::App& app, Arguments& arguments) {
  AddCommand(app, arguments, "passes", "List the rewrites", PassesCommand)
      .add_flag("--markdown", arguments.markdown, "As a Markdown table");

  CLI::App& explain =
      AddCommand(app, arguments, "explain",
                 "Say of each layer whether it becomes integer, or why not", ExplainCommand);
  AddInput(explain, arguments);
  AddLowering(explain, arguments);

  CLI::App& run = AddCommand(app, arguments, "run", "Compute a model's outputs", RunCommand);
  AddInput(run, arguments);
  AddTensors(run, arguments);
  run.add_option("-o,--output", arguments.output, "The folder for the outputs, as .npy files")
      ->type_name("DIR");
  run.add_option("--labels", arguments.labels, "The right class of each sample, for top-1 accuracy")
      ->type_name("FILE.npy");
  CLI::Option* dump = run.add_option("--dump", arguments.dump.folder,
                                     "The folder for the integers of every layer, as test vectors")
                          ->type_name("DIR");
  AddChoice(run, "--dump-format", arguments.dump.format, {"npy", "hex", "c"},
            "NumPy files, words for $readmemh, or C arrays")
      ->needs(dump);

  CLI::App& verify =
      AddCommand(app, arguments, "verify",
                 "Check, layer by layer, that two models are the same function", VerifyCommand);
  AddInput(verify, arguments);
  verify.add_option("candidate", arguments.candidate, "The model to check against it")
      ->required()
      ->type_name("FILE");
  AddVerification(verify, arguments);

  CLI::App& compare =
      AddCommand(app, arguments, "compare",
                 "Find the layers at which a quantized model loses accuracy", CompareCommand);
  AddInput(compare, arguments);
  compare.get_option("model")->description("The float model: .onnx, .xml or .lowbit");
  compare.add_option("quantized", arguments.candidate, "The same network after quantization")
      ->required()
      ->type_name("FILE");
  AddSamples(compare, arguments);
  AddReport(compare, arguments);
}

void Main(int argc, char** argv) {
  Arguments arguments;
  CLI::App app("Finds the integer graph inside a fake-quantized neural network.", "lowbit");
  app.set_version_flag("--version", "lowbit " LOWBIT_VERSION);
  app.require_subcommand(0, 1);
  app.footer("Example: lowbit lower model.onnx -o int.onnx\nOptions: lowbit COMMAND --help");
  AddRewritingCommands(app, arguments);
  AddInspectingCommands(app, arguments);
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& request) {
    app.exit(request);
    Exit(ExitCode::kSuccess);
  } catch (const CLI::ParseError& error) {
    Fail(absl::StrCat(error.what(), " (see --help)"));
  }
  std::cerr << "lowbit: a command is required\n\n" << app.help() << "\n";
  Exit(ExitCode::kBadInput);
}

}  // namespace
}  // namespace lowbit::cli

int main(int argc, char** argv) {
  lowbit::cli::HandleSignals();
  try {
    lowbit::cli::Main(argc, argv);
  } catch (const std::bad_alloc&) {
    lowbit::cli::Fail("out of memory");
  } catch (const std::exception& error) {
    lowbit::cli::Fail(error.what());
  }
}
