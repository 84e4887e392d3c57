#include "lowbit/tools/api/lowering.h"

#include <array>

#include "absl/algorithm/container.h"
#include "absl/strings/match.h"
#include "lowbit/passes/integer/rewrites.h"
#include "lowbit/passes/quantization/layer.h"
#include "lowbit/tools/api/advice.h"
#include "lowbit/tools/api/dialects.h"
#include "lowbit/tools/api/hints.h"
#include "lowbit/tools/api/reports.h"
#include "lowbit/tools/api/tensor_files.h"

namespace lowbit {
namespace {

absl::string_view DefaultTarget(Format format) {
  if (format == Format::kOnnx) return "onnx";
  return format == Format::kOpenVino ? "openvino" : "generic";
}

const FormatRegistry* FormatsFor(const LowerOptions& options, const Pipeline& pipeline) {
  return options.save.formats != nullptr ? options.save.formats : &pipeline.registry().formats;
}

// Runs before the work, so that a slip in a name costs nothing.
absl::StatusOr<PassOptions> CheckOptions(const Lowering& files, const LowerOptions& options,
                                         const Pipeline& pipeline) {
  if (!options.report.empty()) LOWBIT_RETURN_IF_ERROR(ReportFormatOf(options.report).status());
  const std::string& path = files.output.empty() ? files.input : files.output;
  LOWBIT_ASSIGN_OR_RETURN(const Format format, path.empty()
                                                   ? Format::kOnnx
                                                   : FormatOf(path, FormatsFor(options, pipeline)));
  LOWBIT_ASSIGN_OR_RETURN(PassOptions passes, WithTarget(options.rewrites, options.target, format));
  // An exact graph must stay exact in ONNX Runtime, whatever the CPU.
  Target& target = passes.target;
  target.saturates_pairs |= !files.output.empty() && format == Format::kOnnx &&
                            target.dialect == Dialect::kOnnx && !target.assumes_vnni &&
                            absl::c_linear_search(target.allow, kThresholdRewrite);
  return passes;
}

// Empty if nothing is float that the target wants in integers.
std::string ObjectToFloat(const Report& report) {
  if (const int count = report.float_layers() + report.weight_only_layers()) {
    return absl::StrCat("integer layers are required, but ", count, " of ", report.layers.size(),
                        " stay in float");
  }
  if (!report.float_cells.empty()) {
    return absl::StrCat("integer layers are required, but the products of ",
                        report.float_cells.front(), " stay in float");
  }
  for (const UnknownOp& node : report.unknown_ops) {
    if (!node.may_hold_float_layer) continue;
    return absl::StrCat("integer layers are required, but ", node.name, " (", node.op,
                        ") is an unknown op that may hold one in float");
  }
  if (!report.integer_only || report.integer_only->float_nodes.empty()) return "";
  return absl::StrCat("integers are required, but ", report.integer_only->float_nodes.front().name,
                      " computes in float between quantizers");
}

// A layer that arrives in integers is never refused, so it may be too wide.
std::string ObjectToWideSums(const Report& report) {
  for (const LayerReport& layer : report.layers) {
    if (layer.sums && layer.sums->fits) continue;
    return absl::StrCat("the sums of ", layer.name, " are not proved to fit ",
                        report.accumulator_bits.value_or(0), " bits");
  }
  return "";
}

absl::Status CheckOutputs(const Lowering& lowering, const std::string& report,
                          const std::vector<std::string>& other_inputs,
                          const FormatRegistry* formats) {
  if (!lowering.output.empty()) {
    LOWBIT_RETURN_IF_ERROR(CheckCanSave(lowering.model, lowering.output, other_inputs, formats));
  }
  if (report.empty()) return absl::OkStatus();
  if (!lowering.output.empty() && IsSameFile(report, lowering.output)) {
    return Invalid("the report ", report, " would overwrite the output ", lowering.output);
  }
  LOWBIT_RETURN_IF_ERROR(CheckSpares(report, lowering.model.sources));
  return CheckSpares(report, other_inputs);
}

absl::Status LowerAndCheck(Lowering& lowering, const PassOptions& passes,
                           const LowerOptions& options, VerifyOptions verification,
                           const Pipeline& pipeline) {
  Graph& graph = lowering.model.graph;
  const bool thorough = options.bound_accumulators || !options.report.empty();
  const bool hints = !options.only && (thorough || options.require_integer || AreHintsCheap(graph));
  const bool keep = options.keep_original || !options.report.empty();
  Graph unkept;
  Graph& original = keep ? lowering.original.emplace() : unkept;
  if (keep || options.verify || hints) original = graph;
  if (options.only) {
    LOWBIT_ASSIGN_OR_RETURN(PassLog log, pipeline.RunRewrites(graph, *options.only, passes));
    lowering.report = MakeReport(graph, passes.target, std::move(log));
  } else {
    LOWBIT_ASSIGN_OR_RETURN(lowering.report, pipeline.Lower(graph, passes));
  }
  const bool has_budget =
      options.require_integer && passes.target.accumulator_bits && !passes.target.overflow;
  if (thorough || has_budget) AddAccumulators(graph, pipeline.evaluator(), lowering.report);
  if (hints) LOWBIT_RETURN_IF_ERROR(AddRewriteHints(original, passes, pipeline, lowering.report));
  if (options.require_integer) lowering.rejection = ObjectToFloat(lowering.report);
  if (has_budget && lowering.rejection.empty())
    lowering.rejection = ObjectToWideSums(lowering.report);
  if (!options.verify) return Tell(pipeline.evaluator().progress());
  verification.log = &lowering.report.log;
  LOWBIT_ASSIGN_OR_RETURN(
      lowering.verification,
      RunVerification(original, graph, pipeline.evaluator(), std::move(verification)));
  if (lowering.verification->verdict() == Verification::Verdict::kFailed) {
    lowering.rejection = "the lowered model failed its verification";
  }
  return absl::OkStatus();
}

absl::Status LowerAndSave(Lowering& lowering, const PassOptions& passes,
                          const LowerOptions& options, const Pipeline& pipeline) {
  std::vector<std::string> other_inputs = FilesOfTarget(options.target);
  VerifyOptions verification = options.verification;
  if (options.verify && !options.sample_files.empty()) {
    LOWBIT_ASSIGN_OR_RETURN(verification.samples.emplace_back(),
                            LoadInputs(lowering.model.graph, options.sample_files, &other_inputs));
  }
  LOWBIT_RETURN_IF_ERROR(
      CheckOutputs(lowering, options.report, other_inputs, FormatsFor(options, pipeline)));
  const absl::Status status =
      LowerAndCheck(lowering, passes, options, std::move(verification), pipeline);
  LOWBIT_RETURN_IF_ERROR(lowering.input.empty() ? status : Within(lowering.input, status));

  SaveOptions save = options.save;
  save.formats = FormatsFor(options, pipeline);
  save.assumes_vnni |= passes.target.assumes_vnni;
  save.runtime_operators |= passes.target.runtime_operators;
  if (!save.progress) save.progress = pipeline.evaluator().progress();
  if (!lowering.output.empty() && lowering.rejection.empty()) {
    LOWBIT_ASSIGN_OR_RETURN(const Format format, FormatOf(lowering.output, save.formats));
    const Dialect dialect = format == Format::kOnnx ? passes.target.dialect : Dialect::kOnnx;
    LOWBIT_ASSIGN_OR_RETURN(lowering.saved, dialect == Dialect::kOnnx
                                                ? Save(lowering.model, lowering.output, save)
                                                : SaveInDialect(lowering.model, lowering.output,
                                                                dialect, save, &pipeline));
    for (std::string& line : Advise(lowering.model.graph, lowering.report, passes.target, format)) {
      lowering.saved->notes.push_back(std::move(line));
    }
  }
  if (options.report.empty()) return absl::OkStatus();
  return SaveReport(lowering, options.report, save.progress);
}

}  // namespace

std::vector<std::string> FilesOfTarget(const std::string& name_or_path) {
  if (!absl::EndsWithIgnoreCase(name_or_path, ".json")) return {};
  return {name_or_path};
}

absl::StatusOr<Target> FindTarget(const std::string& name_or_path) {
  if (FilesOfTarget(name_or_path).empty()) {
    return absl::StartsWith(name_or_path, "{") ? ParseTarget(name_or_path)
                                               : BuiltinTarget(name_or_path);
  }
  LOWBIT_ASSIGN_OR_RETURN(const SharedBytes file, ReadFile(name_or_path));
  absl::StatusOr<Target> target = ParseTarget(file.bytes);
  LOWBIT_RETURN_IF_ERROR(Within(name_or_path, target.status()));
  return target;
}

absl::StatusOr<PassOptions> WithTarget(PassOptions options, const std::string& target,
                                       Format format) {
  if (!options.target.name.empty() || !options.target.ops.empty()) {
    if (target.empty()) return options;
    return Invalid("the target is given twice: as ", target,
                   ", and in the options of the rewrites");
  }
  LOWBIT_ASSIGN_OR_RETURN(
      options.target, target.empty() ? BuiltinTarget(DefaultTarget(format)) : FindTarget(target));
  return options;
}

absl::StatusOr<Verification> RunVerification(const Graph& reference, const Graph& candidate,
                                             const Evaluator& evaluator, VerifyOptions options) {
  for (NamedTensors& sample : options.samples) {
    LOWBIT_ASSIGN_OR_RETURN(sample, FitInputs(reference, std::move(sample)));
  }
  if (!options.progress && evaluator.progress()) {
    // The next op hears of a cancellation.
    options.progress = [&](double share) {
      evaluator.progress()({Progress::Activity::kVerifying, share}).IgnoreError();
    };
  }
  absl::StatusOr<Verification> verification = Verify(reference, candidate, evaluator, options);
  // Where terms cancel, f16 leaves only noise to compare. In f32 the graphs can still be told
  // apart.
  if (verification.ok() && verification->blurred_by_half &&
      verification->verdict() == Verification::Verdict::kIncomplete) {
    const Pipeline pipeline(Registry::Standard(), 1);
    std::array<Graph, 2> wide = {reference, candidate};
    for (Graph& graph : wide) {
      LOWBIT_RETURN_IF_ERROR(pipeline.RunRewrites(graph, {"widen-half"}, {}).status());
    }
    const absl::StatusOr<Verification> second = Verify(wide[0], wide[1], evaluator, options);
    if (second.ok() && second->verdict() == Verification::Verdict::kPassed)
      verification->unchecked.clear();
  }
  LOWBIT_RETURN_IF_ERROR(Tell(evaluator.progress()));
  return verification;
}

absl::StatusOr<Lowering> LowerFile(const std::string& input, const std::string& output,
                                   const LowerOptions& options, const Pipeline& pipeline) {
  Lowering lowering = {.input = input, .output = output};
  LOWBIT_ASSIGN_OR_RETURN(const PassOptions passes, CheckOptions(lowering, options, pipeline));
  LoadOptions load = options.load;
  load.bytes_read = &lowering.input_bytes;
  if (load.ops == nullptr) load.ops = &pipeline.registry().ops;
  if (load.formats == nullptr) load.formats = &pipeline.registry().formats;
  LOWBIT_ASSIGN_OR_RETURN(lowering.model, Load(input, load));
  LOWBIT_RETURN_IF_ERROR(LowerAndSave(lowering, passes, options, pipeline));
  return lowering;
}

absl::StatusOr<Lowering> Lower(Model model, const std::string& output, const LowerOptions& options,
                               const Pipeline& pipeline) {
  Lowering lowering = {.model = std::move(model), .output = output};
  LOWBIT_ASSIGN_OR_RETURN(const PassOptions passes, CheckOptions(lowering, options, pipeline));
  LOWBIT_RETURN_IF_ERROR(LowerAndSave(lowering, passes, options, pipeline));
  return lowering;
}

}  // namespace lowbit
