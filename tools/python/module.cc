// The functions of the Python module. Each releases the GIL while the library works.
#include "absl/algorithm/container.h"
#include "lowbit/ir/edited_copy.h"
#include "lowbit/ir/formats/printable.h"
#include "lowbit/passes/analysis/ranges.h"
#include "lowbit/tools/api/wording.h"
#include "lowbit/tools/python/classes.h"

namespace lowbit::python {
namespace {

using Path = std::filesystem::path;
using Names = std::vector<std::string>;
using NamedRanges = std::map<std::string, std::pair<double, double>>;
using Factors = std::map<std::string, double>;
using Levels = std::optional<std::vector<int64_t>>;
using NoGil = nb::call_guard<nb::gil_scoped_release>;
using nb::literals::operator""_a;

struct CheckFailed : std::runtime_error {
  using std::runtime_error::runtime_error;
};

VerifyOptions MakeVerifyOptions(const std::optional<ArraysIn>& inputs, int samples, uint64_t seed,
                                int steps) {
  VerifyOptions options = {.seeded_samples = samples, .seed = seed, .allowed_steps = steps};
  if (inputs) options.samples = {ToTensors(*inputs)};
  return options;
}

SharedModel LoadModel(const Source& source, const Names& keep_inputs,
                      const std::map<std::string, std::vector<int64_t>>& input_shapes) {
  Call call;
  LoadOptions options = call.load_options();
  options.keep_inputs = keep_inputs;
  for (const auto& [name, extents] : input_shapes) {
    options.input_shapes[name].assign(extents.begin(), extents.end());
  }
  return call.Finish(source.Load(options));
}

Names SaveModel(const Source& source, const Path& path, const std::string& dialect_name,
                bool external_data, int threads) {
  const auto dialect =
      Choose<Dialect>({{"onnx", Dialect::kOnnx}, {"qonnx", Dialect::kQonnx}}, dialect_name);
  Call call(threads);
  LoadOptions load = call.load_options();
  load.keep_qonnx = dialect == Dialect::kQonnx;
  SaveOptions options = call.save_options();
  options.external_data = external_data;
  return call.Finish(SaveInDialect(*call.Finish(source.Load(load)).model, path, dialect, options))
      .notes;
}

// `lower`, `explain` and `rewrite` take the same options, and differ in what they run and print.
enum class Job : uint8_t { kLower, kExplain, kRewrite };
using RuleOrName = std::variant<PythonRule, std::string>;

std::string DescribeRewrites(const Lowering& lowering) {
  return Printable(DescribeLog(lowering.report.log) +
                       (lowering.verification ? ToString(*lowering.verification) : ""),
                   "\n");
}

SharedLowering RunJob(Job job, const Source& source, const std::vector<RuleOrName>& rules,
                      const std::string& output, LowerOptions options, Call& call) {
  Rewrites own;
  std::vector<PyObject*> functions;
  if (job == Job::kRewrite) options.only.emplace();
  for (const RuleOrName& entry : rules) {
    const auto* rule = std::get_if<PythonRule>(&entry);
    (options.only ? *options.only : options.rewrites.allow)
        .push_back(rule ? rule->rewrite.name : std::get<std::string>(entry));
    if (rule == nullptr || absl::c_linear_search(functions, rule->function.get())) continue;
    functions.push_back(rule->function.get());
    own.push_back(rule->ForOneCall());
  }
  options.bound_accumulators = job == Job::kExplain;
  options.keep_original = true;
  options.load = call.load_options();
  const Pipeline pipeline = call.pipeline(own);
  const auto* path = std::get_if<std::string>(&source.value);
  const auto state = std::make_shared<SharedLowering::State>();
  state->lowering =
      call.Finish(path != nullptr ? LowerFile(*path, output, options, pipeline)
                                  : Lower(*call.Load(source), output, options, pipeline));
  state->has_sums = options.bound_accumulators || !options.report.empty();
  SharedLowering result = {state, Summary};
  if (job != Job::kLower) result.describe = job == Job::kExplain ? Explain : DescribeRewrites;
  if (!state->lowering.rejection.empty()) {
    throw CheckFailed(Printable(state->lowering.rejection) + "\n" +
                      result.describe(state->lowering));
  }
  return result;
}

template <Job Kind>
SharedLowering DoJob(const Source& source, const std::optional<Path>& output,
                     const std::vector<RuleOrName>& rules, const std::optional<TargetName>& target,
                     const Names& allow, const Names& skip, const Names& keep_float,
                     const Levels& strip_levels, const Factors& scale_factors,
                     const NamedRanges& input_ranges, bool expand, bool require_integer,
                     bool verify, const std::optional<ArraysIn>& inputs, int samples, uint64_t seed,
                     int steps, const std::optional<Path>& report, bool external_data,
                     int threads) {
  Call call(threads);
  LowerOptions options = {
      .target = target ? target->text : "",
      .rewrites = {.allow = allow,
                   .skip = skip,
                   .keep_float = keep_float,
                   .expand = expand,
                   .scale_factors = {scale_factors.begin(), scale_factors.end()}},
      .require_integer = require_integer,
      .verify = verify || inputs.has_value(),
      .verification = MakeVerifyOptions(inputs, samples, seed, steps),
      .report = report.value_or(""),
      .save = call.save_options()};
  options.save.external_data = external_data;
  if (strip_levels) options.rewrites.strip_levels = *strip_levels;
  for (const auto& [name, range] : input_ranges) {
    options.rewrites.input_ranges.push_back({name, {range.first, range.second}});
  }
  return RunJob(Kind, source, rules, output.value_or(""), std::move(options), call);
}

// `rewrite` takes its rules before its output.
template <typename... Options>
auto WithRulesFirst(SharedLowering (*job)(const Source&, const std::optional<Path>&,
                                          const std::vector<RuleOrName>&, Options...)) {
  return [job](const Source& source, const std::vector<RuleOrName>& rules,
               const std::optional<Path>& output,
               Options... options) { return job(source, output, rules, options...); };
}

SharedModel FoldModel(const Source& source, bool expand, const Names& skip, int threads) {
  Call call(threads);
  const auto model = std::make_shared<Model>(*call.Load(source));
  const PassOptions options =
      OrThrow(WithTarget({.skip = skip, .expand = expand}, "", Format::kOnnx));
  call.Finish(call.pipeline().Fold(model->graph, options));
  return {model};
}

Verification VerifyModels(const Source& reference, const Source& candidate,
                          const std::optional<ArraysIn>& inputs, int samples, uint64_t seed,
                          int steps, int threads) {
  Call call(threads);
  return call.Finish(RunVerification(call.Load(reference)->graph, call.Load(candidate)->graph,
                                     call.evaluator(),
                                     MakeVerifyOptions(inputs, samples, seed, steps)));
}

ModelComparison CompareSources(const Source& original, const Source& quantized,
                               const std::optional<ArraysIn>& inputs, int samples, uint64_t seed,
                               const std::optional<Path>& report, int threads) {
  Call call(threads);
  return call.Finish(CompareModels(
      *call.Load(original), *call.Load(quantized), call.evaluator(),
      {.sampling = MakeVerifyOptions(inputs, samples, seed, 0), .report = report.value_or("")}));
}

Graph WithOutputs(const Graph& graph, const Names& outputs, const Call& call) {
  const ValueIndex index(graph);
  GraphEdits edits;
  for (const std::string& name : outputs)
    edits.outputs.emplace_back(name, OrThrow(index.Find(name)));
  return call.Finish(EditedCopy(graph, edits));
}

std::map<std::string, Array> RunModel(const Source& source, const ArraysIn& inputs,
                                      const Names& names, const std::optional<Path>& dump,
                                      const std::string& dump_format, int threads) {
  const auto format = Choose<DumpFormat>(
      {{"npy", DumpFormat::kNpy}, {"hex", DumpFormat::kHex}, {"c", DumpFormat::kC}}, dump_format);
  NamedTensors outputs;
  {
    const nb::gil_scoped_release no_gil;
    Call call(threads);
    const std::shared_ptr<const Model> model = call.Load(source);
    std::optional<Graph> edited;
    const Graph& graph =
        names.empty() ? model->graph : edited.emplace(WithOutputs(model->graph, names, call));
    outputs = call.Finish(dump ? DumpVectors(graph, ToTensors(inputs), call.evaluator(),
                                             {*dump, format, model->sources})
                               : RunDataSet(graph, ToTensors(inputs), call.evaluator()))
                  .outputs;
  }
  std::map<std::string, Array> arrays;
  for (const auto& [name, tensor] : outputs) arrays[name] = CopyArray(tensor);
  return arrays;
}

DataSetRun EvaluateModel(const Source& source, const ArraysIn& inputs, nb::handle labels,
                         int threads) {
  const DataSetOptions options = {.labels = labels.is_none() ? Tensor() : CopyTensor(labels),
                                  .keep_outputs = false};
  const nb::gil_scoped_release no_gil;
  Call call(threads);
  return call.Finish(
      RunDataSet(call.Load(source)->graph, ToTensors(inputs), call.evaluator(), options));
}

NamedRanges RangesOfModel(const Source& source, const NamedRanges& input_ranges, int threads) {
  Call call(threads);
  const std::shared_ptr<const Model> model = call.Load(source);
  const Graph& graph = model->graph;
  NamedRanges unused = input_ranges;
  std::vector<Interval> inputs;
  for (const NodeId node : graph.parameters()) {
    const auto given = unused.extract(graph.name(graph.output(node)));
    inputs.push_back(given ? Interval{given.mapped().first, given.mapped().second} : kAnyNumber);
    if (!(inputs.back().low <= inputs.back().high))
      throw StatusError(Invalid("the range of ", given.key(), " is empty"));
  }
  if (!unused.empty())
    throw StatusError(Invalid("there is no input named ", unused.begin()->first));

  const Evaluator evaluator = call.evaluator();
  const Ranges ranges(graph, evaluator, inputs);
  NamedRanges named;
  const auto add = [&](const std::string& name, ValueId value) {
    const Interval range = ranges[value];
    auto& [low, high] = named.try_emplace(name, range.low, range.high).first->second;
    low = std::min(low, range.low);
    high = std::max(high, range.high);
  };
  for (const NodeId node : graph.Order()) {
    for (const ValueId value : graph.outputs(node)) add(NameOrId(graph, value), value);
  }
  for (const NodeId node : graph.results()) add(graph.name(node), graph.input(node, 0));
  call.Check(absl::OkStatus());
  return named;
}

nb::typed<nb::dict, nb::str, AttributeDict> ListOps() {
  nb::dict ops;
  for (const std::string& name : InstalledRegistry()->ops.Names())
    ops[name.c_str()] = AttributesOf(FindOp(name));
  return ops;
}

std::map<std::string, std::string> ListPasses() {
  const std::shared_ptr<const Registry> registry = InstalledRegistry();
  std::map<std::string, std::string> passes;
  for (const Rewrite& rewrite : registry->rewrites) {
    passes[rewrite.name] = absl::StrCat(ClassLetter(rewrite.exactness), ": ", rewrite.meaning);
  }
  return passes;
}

void DefineJobs(nb::module_& module) {
  const nb::tuple none;
  const VerifyOptions defaults;
  const auto define = [&](const char* name, auto job, const char* doc, auto... first) {
    module.def(name, job, NoGil(), "model"_a, first..., "target"_a = nb::none(), "allow"_a = none,
               "skip"_a = none, "keep_float"_a = none, "strip_levels"_a = nb::none(),
               "scale_factors"_a = nb::dict(), "input_ranges"_a = nb::dict(), "expand"_a = false,
               "require_integer"_a = false, "verify"_a = false, "inputs"_a = nb::none(),
               "samples"_a = defaults.seeded_samples, "seed"_a = defaults.seed, "steps"_a = 0,
               "report"_a = nb::none(), "external_data"_a = false, "threads"_a = 0, doc);
  };
  define("lower", DoJob<Job::kLower>,
         "Makes every layer integer that the target can take, and saves it as `output`.\n\n"
         "`inputs` turns `verify` on. If a check fails, it raises CheckFailed and saves no model.",
         "output"_a = nb::none(), nb::kw_only(), "rules"_a = none);
  define("explain", DoJob<Job::kExplain>,
         "As `lower`, with the best hint for each float layer. The result prints as a table.",
         "output"_a = nb::none(), nb::kw_only(), "rules"_a = none);
  define("rewrite", WithRulesFirst(DoJob<Job::kRewrite>),
         "As `lower`, but runs just `rules`: in order, each until it changes nothing.", "rules"_a,
         "output"_a = nb::none(), nb::kw_only());
}

void DefineFunctions(nb::module_& module) {
  const nb::tuple no_names;
  const VerifyOptions defaults;
  module.def("load", LoadModel, NoGil(), "model"_a, nb::kw_only(), "keep_inputs"_a = no_names,
             "input_shapes"_a = nb::dict(),
             "Reads a model. What later happens to its files does not change it.");
  module.def("save", SaveModel, NoGil(), "model"_a, "path"_a, nb::kw_only(), "dialect"_a = "onnx",
             "external_data"_a = false, "threads"_a = 0,
             "Writes a model in the format of the extension, and returns notes on what that took.");
  module.def("fold", FoldModel, NoGil(), "model"_a, nb::kw_only(), "expand"_a = false,
             "skip"_a = no_names, "threads"_a = 0,
             "Folds constants. `expand` folds quantized weights to floats too.");
  module.def("verify", VerifyModels, NoGil(), "reference"_a, "candidate"_a, "inputs"_a = nb::none(),
             nb::kw_only(), "samples"_a = defaults.seeded_samples, "seed"_a = defaults.seed,
             "steps"_a = 0, "threads"_a = 0,
             "Checks layer by layer that two models are the same function.");
  module.def(
      "compare", CompareSources, NoGil(), "original"_a, "quantized"_a, "inputs"_a = nb::none(),
      nb::kw_only(), "samples"_a = defaults.seeded_samples, "seed"_a = defaults.seed,
      "report"_a = nb::none(), "threads"_a = 0,
      "Finds the layers at which a quantized model loses the accuracy of its float original.");
  module.def("run", RunModel, "model"_a, "inputs"_a, nb::kw_only(), "outputs"_a = no_names,
             "dump"_a = nb::none(), "dump_format"_a = "npy", "threads"_a = 0,
             "Computes a model's outputs, or the values named in `outputs`.\n\n"
             "`dump` is a folder for test vectors.");
  module.def("evaluate", EvaluateModel, "model"_a, "inputs"_a, "labels"_a = nb::none(),
             nb::kw_only(), "threads"_a = 0,
             "Runs a data set for its top-1 accuracy and the overflows of narrow accumulators.");
  module.def("ranges", RangesOfModel, NoGil(), "model"_a, nb::kw_only(),
             "input_ranges"_a = nb::dict(), "threads"_a = 0,
             "Proves a (low, high) for each value, from types, quantizers and weights alone.");
  module.def("ops", ListOps, "The default attributes of each op, by its name.");
  module.def("passes", ListPasses, "The class and meaning of each built-in rewrite, by its name.");
}

void DefineModule(nb::module_& module) {
  module.attr("version") = LOWBIT_VERSION;
  // A registered op keeps its functions, and all that they refer to, until the process ends.
  nb::set_leak_warnings(false);
  TranslateStatusErrors();
  const nb::exception<CheckFailed> check_failed(module, "CheckFailed", PyExc_RuntimeError);
  DefineGraphClasses(module);
  DefineBuilderClasses(module);
  DefineExtensions(module);
  DefineReportClasses(module);
  DefineJobs(module);
  DefineFunctions(module);
}

}  // namespace
}  // namespace lowbit::python

NB_MODULE(_lowbit, module) { lowbit::python::DefineModule(module); }
