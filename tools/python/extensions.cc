// Ops and rules whose functions are Python's.
#include "absl/algorithm/container.h"
#include "lowbit/ir/formats/printable.h"
#include "lowbit/tools/python/classes.h"
#include "lowbit/tools/testing/golden.h"

namespace lowbit::python {
namespace {

using nb::literals::operator""_a;

struct OpDefinition {
  std::string name;
  SharedObject infer;
  SharedObject kernel;
};

// The results of a function that may return one thing or several.
nb::list AsResults(const nb::object& returned) {
  const bool several = nb::isinstance<nb::tuple>(returned) || nb::isinstance<nb::list>(returned);
  return nb::list(several ? returned : nb::make_tuple(returned));
}

// One struct serves all of Python's ops, which differ in their names.
struct PythonOp {
  std::shared_ptr<const OpDefinition> definition;
  std::vector<OpaqueAttribute> attributes;

  absl::string_view name() const { return definition->name; }

  FieldList Fields() {
    FieldList fields;
    for (OpaqueAttribute& attribute : attributes) {
      const auto add = [&](auto& value) {
        if constexpr (std::is_assignable_v<decltype(Field::value), decltype(&value)>) {
          fields.push_back({attribute.name, &value});
        }
      };
      std::visit(add, attribute.value);
    }
    return fields;
  }

  absl::StatusOr<ResultTypes> Infer(const Operands& in) const {
    ResultTypes types;
    LOWBIT_RETURN_IF_ERROR(Call::IntoPython([&] {
      nb::list operands;
      for (int port = 0; port < in.size(); ++port) {
        operands.append(in.has(port) ? nb::cast(in.type(port), nb::rv_policy::copy) : nb::none());
      }
      const nb::handle infer = definition->infer.get();
      for (const nb::handle type : AsResults(infer(*operands, **AttributesOf(*this)))) {
        if (!nb::isinstance<TensorType>(type)) {
          throw nb::type_error(
              absl::StrCat("the inference of ", name(), " must return TensorTypes").c_str());
        }
        types.push_back(nb::cast<TensorType>(type));
      }
    }));
    return types;
  }
};

absl::StatusOr<Tensors> ComputeInPython(const KernelCall& call) {
  Tensors results;
  LOWBIT_RETURN_IF_ERROR(Call::IntoPython([&] {
    nb::list inputs;
    for (const Tensor& input : call.inputs)
      inputs.append(input ? nb::object(ViewArray(input).cast()) : nb::none());
    const nb::handle kernel = call.op.As<PythonOp>()->definition->kernel.get();
    for (const nb::handle array : AsResults(kernel(*inputs, **AttributesOf(call.op)))) {
      const bool expected = results.size() < call.results.size();
      results.push_back(CopyTensor(
          array, expected ? call.results[results.size()].element : ElementType::kUnknown));
    }
  }));
  if (results.size() != call.results.size()) {
    return Invalid("its kernel gave ", results.size(), " results, but its inference ",
                   call.results.size());
  }
  for (size_t i = 0; i < results.size(); ++i) {
    if (Merge(call.results[i], results[i].type()).ok()) continue;
    return Invalid("its kernel gave ", ToString(results[i].type()), ", but its inference ",
                   ToString(call.results[i]));
  }
  return results;
}

void RegisterOp(const std::string& name, const nb::callable& infer, const nb::callable& kernel,
                const nb::dict& defaults,
                const std::optional<std::pair<std::string, std::string>>& onnx) {
  Registry registry = *InstalledRegistry();
  if (const Op* old = registry.ops.Find(name); old != nullptr && old->As<PythonOp>() == nullptr) {
    throw StatusError(Invalid(name, " is one of lowbit's own ops"));
  }
  PythonOp op = {std::make_shared<OpDefinition>(OpDefinition{name, Share(infer), Share(kernel)})};
  for (const auto& [key, value] : defaults)
    op.attributes.push_back(ToOpaqueAttribute(nb::cast<std::string>(key), value));
  if (op.Fields().size() != op.attributes.size()) {
    throw StatusError(
        Invalid("an attribute of ", name, " is no number, text, list of numbers or array"));
  }
  registry.ops.Add(op);
  registry.kernels.Add<PythonOp>(ComputeInPython);
  std::vector<OpMapping>& mappings = registry.formats.mappings;
  std::erase_if(mappings, [&](const OpMapping& old) { return old.prototype.name() == name; });
  if (onnx) mappings.insert(mappings.begin(), {onnx->first, onnx->second, op});
  InstallRegistry(std::move(registry));
}

// Notices a rule that keeps rewriting what it has just made. The driver would too, but only after
// hundreds of patches for each node of the graph, which takes Python minutes.
class Treadmill {
 public:
  absl::Status Step(const Graph& graph, NodeId node) {
    constexpr int kSpareSteps = 1000;
    const bool again = &graph == graph_ && Index(node) >= first_new_;
    steps_left_ = again ? steps_left_ - 1 : graph.node_count() + kSpareSteps;
    graph_ = &graph;
    first_new_ = graph.node_capacity();
    return steps_left_ > 0
               ? absl::OkStatus()
               : absl::InternalError("the rule never settles: it matches what it makes");
  }

 private:
  const Graph* graph_ = nullptr;
  int first_new_ = 0;
  int steps_left_ = 0;
};

Outcome ToOutcome(const nb::object& returned, const Rewrite& rewrite, const Scope& scope) {
  if (returned.is_none()) return NoMatch{};
  if (nb::isinstance<Declined>(returned)) return nb::cast<Declined>(returned);
  const auto* draft =
      nb::isinstance<PatchDraft>(returned) ? nb::cast<const PatchDraft*>(returned) : nullptr;
  if (draft == nullptr || draft->scope->parent.get() != &scope) {
    throw nb::type_error(
        absl::StrCat(rewrite.name, " must return a Patch of its node, a Refusal or None").c_str());
  }
  Patch& patch = *draft->scope->patch;
  if (patch.replaced().empty()) {
    throw StatusError(
        Invalid(rewrite.name, " returned a patch that replaces nothing, so it never settles"));
  }
  if (rewrite.exactness != Exactness::kLossy) return std::move(patch);
  return Lossy{std::move(patch), draft->error_bound};
}

void MakeRule(PythonRule* self, const nb::callable& function, const std::vector<std::string>& ops,
              const std::string& name, const std::string& exactness, const std::string& stage) {
  using enum Stage;
  Rewrite rewrite = {
      .name = name,
      .exactness = Choose<Exactness>(
          {{"exact", Exactness::kExact}, {"real", Exactness::kReal}, {"lossy", Exactness::kLossy}},
          exactness),
      .stage = Choose<Stage>({{"prepare", kPrepare},
                              {"recognize", kRecognize},
                              {"lower", kLower},
                              {"fuse", kFuse},
                              {"adapt", kAdapt},
                              {"finish", kFinish}},
                             stage)};
  for (const std::string& op : ops) rewrite.anchors.push_back(FindOp(op).op_class());
  new (self) PythonRule{std::move(rewrite), ops, Share(function)};
}

void CheckGoldenCase(const GoldenCase& test, const std::vector<PythonRule>& rules,
                     bool regenerate) {
  Call call;
  Rewrites rewrites;
  for (const PythonRule& rule : rules) rewrites.push_back(rule.ForOneCall());
  const absl::Status status = CheckGolden(test, call.pipeline(rewrites), regenerate);
  call.Check(absl::OkStatus());
  if (status.ok()) return;
  const nb::gil_scoped_acquire gil;
  PyErr_SetString(PyExc_AssertionError, Printable(status.message(), "\n").c_str());
  throw nb::python_error();
}

}  // namespace

Rewrite PythonRule::ForOneCall() const {
  Rewrite bound = rewrite;
  bound.rule = [self = *this, treadmill = std::make_shared<Treadmill>()](
                   const RuleContext& context, NodeId node) -> absl::StatusOr<Outcome> {
    const Graph& graph = context.graph;
    if (!self.ops.empty() && !absl::c_linear_search(self.ops, graph.op(node).name()))
      return NoMatch{};
    Outcome outcome;
    const auto scope = std::make_shared<Scope>(Scope{.lent = &graph});
    const absl::Status status = Call::IntoPython([&] {
      outcome = ToOutcome(nb::handle(self.function.get())(Node{scope, node}), self.rewrite, *scope);
    });
    scope->lent = nullptr;
    LOWBIT_RETURN_IF_ERROR(status);
    if (std::holds_alternative<Patch>(outcome) || std::holds_alternative<Lossy>(outcome)) {
      LOWBIT_RETURN_IF_ERROR(treadmill->Step(graph, node));
    }
    return outcome;
  };
  return bound;
}

void DefineExtensions(nb::module_& module) {
  module.def("register_op", RegisterOp, "name"_a, "infer"_a, "kernel"_a, "defaults"_a,
             "onnx"_a.none());

  nb::class_<Declined>(module, "Refusal",
                       "Says that a rule's pattern is there, but the rewrite would be wrong.")
      .def(
          "__init__",
          [](Declined* self, const std::string& reason, const std::string& code,
             const std::string& hint) {
            new (self) Declined{code, reason, hint};
          },
          "reason"_a, nb::kw_only(), "code"_a = "refused", "hint"_a = "")
      .def_ro("reason", &Declined::reason)
      .def_ro("code", &Declined::code, "Stable, for tests and reports to key on.")
      .def_ro("hint", &Declined::hint)
      .def("__repr__", [](const Declined& why) {
        return Printable(absl::StrCat("<Refusal ", why.code, ": ", why.reason, ">"));
      });

  nb::class_<PythonRule>(module, "Rule", "What `@lowbit.rule` makes of a function.")
      .def("__init__", MakeRule, "function"_a, "ops"_a, "name"_a, "exactness"_a, "stage"_a)
      .def_prop_ro("name", [](const PythonRule& rule) { return rule.rewrite.name; })
      .def("__repr__",
           [](const PythonRule& rule) { return absl::StrCat("<Rule '", rule.rewrite.name, "'>"); });

  nb::class_<GoldenCase>(module, "GoldenCase", "A graph before and after some rewrites.")
      .def_ro("name", &GoldenCase::name)
      .def("check", CheckGoldenCase, nb::call_guard<nb::gil_scoped_release>(),
           "rules"_a = nb::tuple(), nb::kw_only(), "regenerate"_a = false,
           "Raises AssertionError unless the case gives its graph, and both graphs the same "
           "values.\n\n"
           "With `regenerate`, it writes the graph to the file if the values agree.")
      .def("__repr__", [](const GoldenCase& test) { return test.name; });
  module.def(
      "golden_cases",
      [](const std::filesystem::path& path) { return OrThrow(ReadGoldenFile(path)); }, "path"_a,
      "Reads a file of golden tests.");
}

}  // namespace lowbit::python
