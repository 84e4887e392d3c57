// Lowering a model or a file in one call.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "lowbit/ir/formats/formats.h"
#include "lowbit/passes/analysis/verify.h"
#include "lowbit/passes/pipeline.h"
#include "lowbit/passes/quantization/layer.h"

namespace lowbit {

// A built-in target by its name, the profile in a .json file, or a profile's own text.
absl::StatusOr<Target> FindTarget(const std::string& name_or_path);

// The files that FindTarget reads.
std::vector<std::string> FilesOfTarget(const std::string& name_or_path);

// `options` with the target that FindTarget finds. If `target` is empty, with its own or, if that
// has no name, with the one that suits a model written in `format`. Fails if both name one.
absl::StatusOr<PassOptions> WithTarget(PassOptions options, const std::string& target,
                                       Format format);

// Verify, on samples that may be in any type that FitInputs converts, and under the eye of the
// evaluator's progress callback.
absl::StatusOr<Verification> RunVerification(const Graph& reference, const Graph& candidate,
                                             const Evaluator& evaluator, VerifyOptions options);

struct LowerOptions {
  std::string target;            // For FindTarget. By default the format picks one.
  PassOptions rewrites;          // May hold the target itself, in place of its name.
  bool require_integer = false;  // Rejects the result if a layer may be in float.
  bool verify = false;           // Rejects the result if it is not the same function.
  VerifyOptions verification;
  std::vector<std::string> sample_files;  // More samples for it, as LoadInputs takes them.
  // Bounds the sums of each integer layer, which reads every weight, and tries other rewrites on
  // each float one, for its hint, however large the model. A report always does.
  bool bound_accumulators = false;
  // If set, just these rewrites run, in order, in place of lowering.
  std::optional<std::vector<std::string>> only;
  bool keep_original = false;  // For HtmlReport to draw. A report always does.
  std::string report;          // A .json or .html file to write the report to.
  LoadOptions load;
  SaveOptions save;
};

struct Lowering {
  Model model;
  Report report;
  std::optional<Verification> verification;
  // The check that failed, of those asked for. Empty if none did.
  std::string rejection;

  std::string input;  // Empty for a model that was in memory.
  int64_t input_bytes = 0;
  std::string output;
  std::optional<SaveSummary> saved;
  std::optional<Graph> original;
};

// Loads `input`, lowers it and saves it as `output`. Saves no model if `output` is empty or the
// result is rejected. The extension of `output`, else that of `input`, picks the default target.
// Fails before any work if an output would replace a file that it reads, unless `output` is
// `input`.
absl::StatusOr<Lowering> LowerFile(const std::string& input, const std::string& output,
                                   const LowerOptions& options = {},
                                   const Pipeline& pipeline = Pipeline());

// The same for a model in memory. With no `output`, the default target is `onnx`.
absl::StatusOr<Lowering> Lower(Model model, const std::string& output = "",
                               const LowerOptions& options = {},
                               const Pipeline& pipeline = Pipeline());

}  // namespace lowbit
