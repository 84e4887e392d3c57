#include "lowbit/tools/cli/commands.h"

#include <cstdio>
#include <cstdlib>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "lowbit/ir/formats/printable.h"
#include "lowbit/ir/formats/text/text.h"
#include "lowbit/passes/pipeline.h"
#include "lowbit/passes/quantization/layer.h"
#include "lowbit/passes/quantization/param.h"
#include "lowbit/passes/registry.h"
#include "lowbit/tools/api/wording.h"
#include "lowbit/tools/cli/monitor.h"

namespace lowbit::cli {
namespace {

void Put(const std::string& text, std::FILE* stream) {
  std::fwrite(text.data(), 1, text.size(), stream);
}

void Check(const absl::Status& status) {
  if (!status.ok()) Fail(status.message());
}

void Print(absl::string_view text, std::FILE* stream = stdout) {
  Check(EndWork());
  Put(Printable(text, "\n"), stream);
}

template <typename T>
T OrFail(absl::StatusOr<T> result) {
  Check(result.status());
  return *std::move(result);
}

// For errors from the passes and kernels, which know no file.
template <typename T>
T OrFailIn(const std::string& path, absl::StatusOr<T> result) {
  Check(Within(path, result.status()));
  return *std::move(result);
}

// Reads a name, `=` and numbers, as in `form`: `count` of them, or any number if that is 0.
template <typename Number>
std::pair<std::string, std::vector<Number>> ParseAssignment(const std::string& argument,
                                                            size_t count, absl::string_view form) {
  const size_t equals = argument.rfind('=');
  bool valid = equals != std::string::npos;
  std::vector<Number> numbers;
  for (const absl::string_view word : absl::StrSplit(absl::string_view(argument).substr(equals + 1),
                                                     absl::ByAnyChar(",:x[]"), absl::SkipEmpty())) {
    if constexpr (std::is_integral_v<Number>) {
      valid = valid && absl::SimpleAtoi(word, &numbers.emplace_back()) && numbers.back() >= 0;
    } else {
      valid = valid && absl::SimpleAtod(word, &numbers.emplace_back());
    }
  }
  if (!valid || (count != 0 && numbers.size() != count)) {
    Fail(absl::StrCat("cannot read '", argument, "'; expected ", form));
  }
  return {argument.substr(0, equals), numbers};
}

ExitCode CodeOf(const Verification& verification) {
  const Verification::Verdict verdict = verification.verdict();
  if (verdict == Verification::Verdict::kPassed) return ExitCode::kSuccess;
  return verdict == Verification::Verdict::kFailed ? ExitCode::kCheckFailed : ExitCode::kIncomplete;
}

LowerOptions OptionsOf(const Arguments& arguments) {
  LowerOptions options = arguments.options;
  options.save.threads = arguments.threads;
  options.save.progress = OnProgress;
  options.load.read_file = MapInput;
  for (const std::string& argument : arguments.input_shapes) {
    const auto [name, extents] = ParseAssignment<int64_t>(argument, 0, "NAME=1,3,224,224");
    options.load.input_shapes[name].assign(extents.begin(), extents.end());
  }
  for (const std::string& argument : arguments.scale_factors) {
    const auto [name, factor] = ParseAssignment<double>(argument, 1, "NAME=256");
    options.rewrites.scale_factors.emplace_back(name, factor[0]);
  }
  for (const std::string& argument : arguments.input_ranges) {
    const auto [name, ends] = ParseAssignment<double>(argument, 2, "NAME=LOW:HIGH");
    options.rewrites.input_ranges.push_back({name, {ends[0], ends[1]}});
  }
  return options;
}

Pipeline PipelineOf(const Arguments& arguments) {
  return Pipeline(Registry::Standard(), arguments.threads, OnProgress);
}

Evaluator EvaluatorOf(const Arguments& arguments) {
  return Evaluator(KernelRegistry::Standard(), arguments.threads, nullptr, OnProgress);
}

Model LoadInput(const Arguments& arguments) {
  return OrFail(Load(arguments.input, OptionsOf(arguments).load));
}

// Refuses an output that would do harm, before any work.
Model LoadInputToSave(const Arguments& arguments) {
  Model model = LoadInput(arguments);
  if (!arguments.output.empty()) {
    Check(CheckCanSave(model, arguments.output, FilesOfTarget(arguments.options.target)));
  }
  return model;
}

PassOptions PassOptionsOf(const Arguments& arguments) {
  const Format format =
      arguments.output.empty() ? Format::kText : OrFail(FormatOf(arguments.output));
  return OrFail(WithTarget(OptionsOf(arguments).rewrites, arguments.options.target, format));
}

[[noreturn]] void ExitAfter(const SaveSummary& saved, const Arguments& arguments) {
  for (const std::string& note : saved.notes) Print(absl::StrCat("Note: ", note, "\n"));
  Print(absl::StrCat("Wrote ", arguments.output, " (", FormatBytes(saved.bytes), ")\n"));
  Exit(ExitCode::kSuccess);
}

[[noreturn]] void SaveAndExit(const Model& model, const Arguments& arguments) {
  ExitAfter(OrFail(Save(model, arguments.output, OptionsOf(arguments).save)), arguments);
}

[[noreturn]] void LowerAndExit(const Arguments& arguments,
                               std::string (*describe)(const Lowering&)) {
  const Pipeline pipeline = PipelineOf(arguments);
  const Lowering lowering =
      OrFail(LowerFile(arguments.input, arguments.output, OptionsOf(arguments), pipeline));
  Print(describe(lowering));
  if (!lowering.rejection.empty()) {
    const std::string unwritten =
        arguments.output.empty() ? "" : absl::StrCat("; ", arguments.output, " was not written");
    Fail(lowering.rejection + unwritten, ExitCode::kCheckFailed);
  }
  Exit(lowering.verification ? CodeOf(*lowering.verification) : ExitCode::kSuccess);
}

}  // namespace

void Exit(ExitCode code) {
  if (std::fflush(stdout) != 0 || std::ferror(stdout) != 0) {
    Put("lowbit: cannot write to standard output\n", stderr);
    code = ExitCode::kBadInput;
  }
  std::_Exit(static_cast<int>(code));
}

void Fail(absl::string_view message, ExitCode code) {
  // An input that changed is the likely cause of whatever else went wrong.
  const absl::Status inputs = EndWork();
  std::fflush(stdout);
  Put(absl::StrCat("lowbit: ", Printable(inputs.ok() ? message : inputs.message()), "\n"), stderr);
  Exit(inputs.ok() ? code : ExitCode::kBadInput);
}

void LowerCommand(const Arguments& arguments) { LowerAndExit(arguments, Summary); }

void ExplainCommand(const Arguments& arguments) {
  Arguments thorough = arguments;
  thorough.options.bound_accumulators = true;
  LowerAndExit(thorough, Explain);
}

void FoldCommand(const Arguments& arguments) {
  const PassOptions options = PassOptionsOf(arguments);
  const Pipeline pipeline = PipelineOf(arguments);
  Model model = LoadInputToSave(arguments);
  const int before = model.graph.node_count();
  OrFailIn(arguments.input, pipeline.Fold(model.graph, options));
  Print(absl::StrCat("Nodes: ", before, " -> ", model.graph.node_count(), "\n"));
  SaveAndExit(model, arguments);
}

void ConvertCommand(const Arguments& arguments) {
  LowerOptions options = OptionsOf(arguments);
  options.load.keep_qonnx = arguments.dialect == Dialect::kQonnx;
  const Model model = OrFail(Load(arguments.input, options.load));
  ExitAfter(OrFail(SaveInDialect(model, arguments.output, arguments.dialect, options.save)),
            arguments);
}

void OptCommand(const Arguments& arguments) {
  const PassOptions options = PassOptionsOf(arguments);
  const Pipeline pipeline = PipelineOf(arguments);
  Model model = LoadInputToSave(arguments);
  const PassLog log =
      OrFailIn(arguments.input, pipeline.RunRewrites(model.graph, arguments.passes, options));
  Print(DescribeLog(log), stderr);
  if (!arguments.output.empty()) SaveAndExit(model, arguments);
  Print(OrFail(EncodeText(model, "")).files.back().ToString(arguments.threads));
  Exit(ExitCode::kSuccess);
}

void PassesCommand(const Arguments& arguments) {
  const Registry registry = Registry::Standard();
  Print(arguments.markdown ? ListRewritesInMarkdown(registry) : ListRewrites(registry));
  Exit(ExitCode::kSuccess);
}

void RunCommand(const Arguments& arguments) {
  DumpOptions dump = arguments.dump;
  if (arguments.output.empty() && dump.folder.empty() && arguments.labels.empty()) {
    Fail("--output, --dump or --labels is required");
  }
  const Evaluator evaluator = EvaluatorOf(arguments);
  const Model model = LoadInput(arguments);
  std::vector<std::string>& read = dump.spared = model.sources;
  const NamedTensors inputs =
      OrFail(ReadInputs(model.graph, arguments.options.sample_files, &read, MapInput));
  DataSetOptions options = {.keep_outputs = !arguments.output.empty()};
  if (!arguments.labels.empty())
    options.labels = OrFail(LoadLabels(read.emplace_back(arguments.labels)));
  if (!arguments.output.empty()) {
    std::vector<std::string> names;
    for (const NodeId node : model.graph.results()) names.push_back(model.graph.name(node));
    OrFail(TensorPaths(names, arguments.output, read));
  }
  const DataSetRun run =
      OrFailIn(arguments.input, dump.folder.empty()
                                    ? RunDataSet(model.graph, inputs, evaluator, options)
                                    : DumpVectors(model.graph, inputs, evaluator, dump, options));
  const NamedTensors& outputs = run.outputs;
  Print(Summary(run));
  if (!dump.folder.empty()) Print(absl::StrCat("Wrote ", dump.folder, "/index.json\n"));
  if (arguments.output.empty()) Exit(ExitCode::kSuccess);
  for (const auto& [name, path] :
       OrFail(SaveTensors(outputs, arguments.output, {read, OnProgress}))) {
    Print(
        absl::StrCat(Printable(name), ": ", ToString(outputs.at(name).type()), " in ", path, "\n"));
  }
  Exit(ExitCode::kSuccess);
}

void VerifyCommand(const Arguments& arguments) {
  const Evaluator evaluator = EvaluatorOf(arguments);
  LowerOptions options = OptionsOf(arguments);
  const Model reference = OrFail(Load(arguments.input, options.load));
  const Model candidate = OrFail(Load(arguments.candidate, options.load));
  if (!options.sample_files.empty()) {
    options.verification.samples = {OrFail(LoadInputs(reference.graph, options.sample_files))};
  }
  const Verification verification =
      OrFailIn(arguments.input,
               RunVerification(reference.graph, candidate.graph, evaluator, options.verification));
  Print(ToString(verification));
  Exit(CodeOf(verification));
}

void CompareCommand(const Arguments& arguments) {
  const LowerOptions options = OptionsOf(arguments);
  const Model original = OrFail(Load(arguments.input, options.load));
  const ModelComparison comparison =
      OrFailIn(arguments.candidate,
               CompareModels(original, OrFail(Load(arguments.candidate, options.load)),
                             EvaluatorOf(arguments),
                             {options.verification, options.sample_files, options.report}));
  Print(Summary(comparison));
  Exit(ExitCode::kSuccess);
}

}  // namespace lowbit::cli
