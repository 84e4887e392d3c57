// The functions of the Python module. Each releases the GIL while the library works.
#include "lowbit/ir/formats/printable.h"
#include "lowbit/passes/analysis/array.h"
#include "lowbit/passes/analysis/verify.h"
#include "lowbit/passes/pipeline.h"
#include "lowbit/passes/quantization/layer.h"
#include "lowbit/passes/quantization/param.h"
#include "lowbit/passes/registry.h"
#include "lowbit/passes/rules/options.h"
#include "lowbit/passes/targets/target.h"
#include "lowbit/tools/python/classes.h"
#include "lowbit/tools/python/interrupt.h"

namespace lowbit::python {
namespace {

using Path = std::filesystem::path;
using Names = std::vector<std::string>;
using Ranges = std::map<std::string, std::pair<double, double>>;
using NoGil = nb::call_guard<nb::gil_scoped_release>;
using nb::literals::operator""_a;

struct CheckFailed : std::runtime_error {
  using std::runtime_error::runtime_error;
};

std::shared_ptr<const Model> ModelOf(const Source& source, Interrupt& interrupt) {
  return interrupt.Finish(source.Load(interrupt.load_options())).model;
}

VerifyOptions MakeVerifyOptions(const std::optional<ArraysIn>& inputs, int samples, uint64_t seed,
                                int steps) {
  VerifyOptions options = {.seeded_samples = samples, .seed = seed, .allowed_steps = steps};
  if (inputs) options.samples = {ToTensors(*inputs)};
  return options;
}

std::shared_ptr<const Lowering> LowerSource(const Source& source, const std::string& output,
                                            LowerOptions options) {
  Interrupt interrupt;
  options.load = interrupt.load_options();
  const Pipeline pipeline(Registry::Standard(), options.save.threads, interrupt.callback());
  const auto* path = std::get_if<std::string>(&source.value);
  return std::make_shared<Lowering>(interrupt.Finish(
      path != nullptr ? LowerFile(*path, output, options, pipeline)
                      : Lower(*ModelOf(source, interrupt), output, options, pipeline)));
}

SharedModel LoadModel(const Source& source, const Names& keep_inputs,
                      const std::map<std::string, std::vector<int64_t>>& input_shapes) {
  Interrupt interrupt;
  LoadOptions options = interrupt.load_options();
  options.keep_inputs = keep_inputs;
  for (const auto& [name, extents] : input_shapes) {
    options.input_shapes[name].assign(extents.begin(), extents.end());
  }
  return interrupt.Finish(source.Load(options));
}

Names SaveModel(const Source& source, const Path& path, bool external_data, int threads) {
  Interrupt interrupt;
  const SaveOptions options = {threads, external_data, interrupt.callback()};
  return interrupt.Finish(Save(*ModelOf(source, interrupt), path, options)).notes;
}

SharedLowering LowerModel(const Source& source, const std::optional<Path>& output,
                          const std::optional<Path>& target, const Names& allow, const Names& skip,
                          const Names& keep_float,
                          const std::map<std::string, double>& scale_factors,
                          const Ranges& input_ranges, bool require_integer, bool verify,
                          const std::optional<ArraysIn>& inputs, const std::optional<Path>& report,
                          int threads) {
  PassOptions rewrites = {.allow = allow,
                          .skip = skip,
                          .keep_float = keep_float,
                          .scale_factors = {scale_factors.begin(), scale_factors.end()}};
  for (const auto& [name, range] : input_ranges) {
    rewrites.input_ranges.push_back({name, {range.first, range.second}});
  }
  const VerifyOptions defaults;
  const auto lowering = LowerSource(
      source, output.value_or(""),
      {.target = target.value_or(""),
       .rewrites = rewrites,
       .require_integer = require_integer,
       .verify = verify || inputs.has_value(),
       .verification = MakeVerifyOptions(inputs, defaults.seeded_samples, defaults.seed, 0),
       .report = report.value_or(""),
       .save = {.threads = threads}});
  if (!lowering->rejection.empty())
    throw CheckFailed(Printable(lowering->rejection) + "\n" + Summary(*lowering));
  return {lowering, Summary};
}

SharedLowering ExplainModel(const Source& source, const std::optional<Path>& target,
                            const Names& allow, const Names& skip, const Names& keep_float,
                            int threads) {
  return {LowerSource(source, "",
                      {.target = target.value_or(""),
                       .rewrites = {.allow = allow, .skip = skip, .keep_float = keep_float},
                       .bound_accumulators = true,
                       .save = {.threads = threads}}),
          Explain};
}

SharedModel FoldModel(const Source& source, bool expand, int threads) {
  Interrupt interrupt;
  const auto model = std::make_shared<Model>(*ModelOf(source, interrupt));
  const PassOptions options = OrThrow(WithTarget({.expand = expand}, "", Format::kOnnx));
  interrupt.Finish(
      Pipeline(Registry::Standard(), threads, interrupt.callback()).Fold(model->graph, options));
  return {model};
}

Verification VerifyModels(const Source& reference, const Source& candidate,
                          const std::optional<ArraysIn>& inputs, int samples, uint64_t seed,
                          int steps, int threads) {
  Interrupt interrupt;
  return interrupt.Finish(
      RunVerification(ModelOf(reference, interrupt)->graph, ModelOf(candidate, interrupt)->graph,
                      Evaluator(KernelRegistry::Standard(), threads, nullptr, interrupt.callback()),
                      MakeVerifyOptions(inputs, samples, seed, steps)));
}

std::map<std::string, Array> RunModel(const Source& source, const ArraysIn& inputs,
                                      const std::optional<Path>& dump, int threads) {
  NamedTensors outputs;
  {
    const nb::gil_scoped_release no_gil;
    Interrupt interrupt;
    const Evaluator evaluator(KernelRegistry::Standard(), threads, nullptr, interrupt.callback());
    const std::shared_ptr<const Model> model = ModelOf(source, interrupt);
    const NamedTensors fitted = OrThrow(FitInputs(model->graph, ToTensors(inputs)));
    outputs =
        interrupt.Finish(dump ? RunAndDump(model->graph, fitted, evaluator, *dump, model->sources)
                              : evaluator.RunNamed(model->graph, fitted));
  }
  std::map<std::string, Array> arrays;
  for (const auto& [name, tensor] : outputs) arrays[name] = CopyArray(tensor);
  return arrays;
}

void DefineFunctions(nb::module_& module) {
  const nb::tuple no_names;
  const VerifyOptions defaults;
  module.def("load", LoadModel, NoGil(), "model"_a, nb::kw_only(), "keep_inputs"_a = no_names,
             "input_shapes"_a = nb::dict(),
             "Reads a model. What later happens to its files does not change it.");
  module.def("save", SaveModel, NoGil(), "model"_a, "path"_a, nb::kw_only(),
             "external_data"_a = false, "threads"_a = 0,
             "Writes a model in the format of the extension, and returns notes on what that took.");
  module.def(
      "lower", LowerModel, NoGil(), "model"_a, "output"_a = nb::none(), nb::kw_only(),
      "target"_a = nb::none(), "allow"_a = no_names, "skip"_a = no_names, "keep_float"_a = no_names,
      "scale_factors"_a = nb::dict(), "input_ranges"_a = nb::dict(), "require_integer"_a = false,
      "verify"_a = false, "inputs"_a = nb::none(), "report"_a = nb::none(), "threads"_a = 0,
      "Makes every layer integer that the target can take, and saves it as `output`.\n\n"
      "`inputs` turns `verify` on. If a check fails, it raises CheckFailed and saves no model.");
  module.def("explain", ExplainModel, NoGil(), "model"_a, nb::kw_only(), "target"_a = nb::none(),
             "allow"_a = no_names, "skip"_a = no_names, "keep_float"_a = no_names, "threads"_a = 0,
             "Lowers and bounds the accumulators. The result prints as a table of layers.");
  module.def("fold", FoldModel, NoGil(), "model"_a, nb::kw_only(), "expand"_a = false,
             "threads"_a = 0, "Folds constants. `expand` folds quantized weights to floats too.");
  module.def("verify", VerifyModels, NoGil(), "reference"_a, "candidate"_a, "inputs"_a = nb::none(),
             nb::kw_only(), "samples"_a = defaults.seeded_samples, "seed"_a = defaults.seed,
             "steps"_a = 0, "threads"_a = 0,
             "Checks layer by layer that two models are the same function.");
  module.def("run", RunModel, "model"_a, "inputs"_a, nb::kw_only(), "dump"_a = nb::none(),
             "threads"_a = 0,
             "Computes a model's outputs, by name. `dump` is a folder for test vectors.");
}

void DefineModule(nb::module_& module) {
  module.attr("__version__") = LOWBIT_VERSION;
  TranslateStatusErrors();
  const nb::exception<CheckFailed> check_failed(module, "CheckFailed", PyExc_RuntimeError);
  DefineGraphClasses(module);
  DefineReportClasses(module);
  DefineFunctions(module);
}

}  // namespace
}  // namespace lowbit::python

NB_MODULE(_lowbit, module) { lowbit::python::DefineModule(module); }
