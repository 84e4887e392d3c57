// Builder and Patch, which add nodes in the same way.
#include "absl/algorithm/container.h"
#include "absl/container/flat_hash_set.h"
#include "lowbit/ir/ops/boundary.h"
#include "lowbit/ir/ops/quantization.h"
#include "lowbit/passes/quantization/grid.h"
#include "lowbit/tools/python/classes.h"

namespace lowbit::python {
namespace {

using nb::literals::operator""_a;

struct ModelDraft : Draft {};

Patch& PatchOf(const Draft& draft) {
  draft.scope->graph();
  return *draft.scope->patch;
}

Values SourcesOf(const Scope& scope, ValueSpan values) {
  Values sources;
  for (const ValueId value : values) {
    const auto found = scope.sources.find(value);
    for (const ValueId source : found == scope.sources.end() ? Values{value} : found->second) {
      const bool old = source != kNoValue && Index(source) < scope.graph().value_capacity();
      if (old && !absl::c_linear_search(sources, source)) sources.push_back(source);
    }
  }
  return sources;
}

// `add` notes the operands that it uses. A GraphBuilder is made anew each time, so that a notebook
// can go on after an error.
std::vector<Value> AddWith(const Draft& draft, absl::FunctionRef<Values(Builder&, Values&)> add) {
  std::optional<GraphBuilder> direct;
  Builder& builder =
      draft.model ? static_cast<Builder&>(direct.emplace(draft.model->graph)) : PatchOf(draft);
  const Call call;
  Values operands;
  const Values ids = add(builder, operands);
  call.Check(builder.status());
  std::vector<Value> values;
  for (const ValueId id : ids) {
    values.push_back({draft.scope, id});
    if (!draft.model && IsNew(values.back()))
      draft.scope->sources.emplace(id, SourcesOf(*draft.scope, operands));
  }
  return values;
}

ValueId IdIn(const Draft& draft, const Value& value) {
  if (&value.graph() != &draft.scope->graph() || (IsNew(value) && value.scope != draft.scope)) {
    throw StatusError(Invalid("the value belongs to another graph or patch"));
  }
  return value.id;
}

// As in NumPy, a plain number takes the type of what it goes with.
ElementType TypeOfNumber(nb::handle number, const Op& op, int port, ElementType first) {
  if (PyFloat_CheckExact(number.ptr()))
    return IsFloat(first) && BitWidth(first) > 8 ? first : ElementType::kF32;
  if (!PyLong_CheckExact(number.ptr())) return ElementType::kUnknown;
  if (op.As<Quantize>() || op.As<Dequantize>()) {
    if (port == 1) return ElementType::kF32;
    return op.As<Quantize>() ? op.As<Quantize>()->type : first;
  }
  const Traits traits = op.traits();
  return traits.elementwise || traits.values().contains(port) ? first : ElementType::kI64;
}

Values OperandsFor(const Draft& draft, Builder& builder, const Op& op, const nb::args& operands) {
  Values inputs(operands.size(), kNoValue);
  ElementType first = ElementType::kUnknown;
  for (size_t port = 0; port < inputs.size(); ++port) {
    if (!nb::isinstance<Value>(operands[port])) continue;
    inputs[port] = IdIn(draft, nb::cast<const Value&>(operands[port]));
    if (first == ElementType::kUnknown || first == ElementType::kBool)
      first = builder.element(inputs[port]);
  }
  for (size_t port = 0; port < inputs.size(); ++port) {
    const nb::handle operand = operands[port];
    if (inputs[port] != kNoValue || operand.is_none()) continue;
    inputs[port] = builder.Constant(CopyTensor(operand, TypeOfNumber(operand, op, port, first)));
  }
  return inputs;
}

std::vector<Value> AddNode(const Draft& draft, const std::variant<std::string, Node>& what,
                           const nb::args& operands, const std::string& name,
                           const nb::kwargs& attributes) {
  const Node* like = std::get_if<Node>(&what);
  const Op op = WithAttributes(
      like ? like->graph().op(like->id) : FindOp(std::get<std::string>(what)), attributes);
  if (op.As<Parameter>() || op.As<Result>()) {
    throw StatusError(Invalid("inputs come from Builder.input, and outputs from Builder.build"));
  }
  const bool in_place = like && !draft.model && &like->graph() == &draft.scope->graph();
  std::vector<Value> values = AddWith(draft, [&](Builder& builder, Values& inputs) {
    inputs = OperandsFor(draft, builder, op, operands);
    return in_place ? PatchOf(draft).AddMultiInPlaceOf(like->id, op, inputs)
                    : builder.AddMulti(op, inputs);
  });
  if (name.empty() || values.empty()) return values;
  const ValueId value = values.front().id;
  if (draft.model) {
    draft.model->graph.SetName(value, name);
    draft.model->graph.SetName(draft.model->graph.producer(value), name);
  } else {
    PatchOf(draft).NameValue(value, name);
    PatchOf(draft).NameProducer(value, name);
  }
  return values;
}

Value AddNodeWithOneResult(const Draft& draft, const std::variant<std::string, Node>& op,
                           const nb::args& operands, const std::string& name,
                           const nb::kwargs& attributes) {
  const std::vector<Value> values = AddNode(draft, op, operands, name, attributes);
  if (values.size() != 1)
    throw StatusError(Invalid("the op has ", values.size(), " results; use add_multi"));
  return values.front();
}

Value AddConstant(const Draft& draft, nb::handle array, const std::optional<std::string>& element,
                  const std::string& name) {
  const Tensor tensor =
      CopyTensor(array, element ? ToElementType(*element) : ElementType::kUnknown);
  Value value = AddWith(draft, [&](Builder& builder, Values& /*inputs*/) {
                  return Values{builder.Constant(tensor)};
                }).front();
  draft.model ? draft.model->graph.SetName(value.id, name)
              : PatchOf(draft).NameValue(value.id, name);
  return value;
}

Value AddDequantization(const Draft& draft, const Value& codes, nb::handle scale, nb::handle zero,
                        const std::string& element) {
  const ElementType real = ToElementType(element);
  return AddWith(draft,
                 [&](Builder& builder, Values& inputs) {
                   const ValueId stored = inputs.emplace_back(IdIn(draft, codes));
                   const auto param = [&](nb::handle array) {
                     const Tensor tensor = CopyTensor(array, ElementType::kF64);
                     if (tensor.size() == 0 || !Param(tensor).FitsIn(builder.shape(stored)) ||
                         !Param(tensor).IsFinite()) {
                       throw StatusError(Invalid(
                           "a scale or zero point must be finite and broadcast to ",
                           ToString(builder.shape(stored)), "; found ", ToString(tensor.type())));
                     }
                     return Param(tensor);
                   };
                   const Grid grid = {param(scale), param(zero)};
                   if (const std::optional<Declined> why = CheckRepresentable(grid, real))
                     throw StatusError(Invalid(why->reason));
                   return Values{AddDequantize(builder, stored, grid, real)};
                 })
      .front();
}

Value AddInput(const ModelDraft& draft, const std::string& name, const std::string& element,
               const Extents& shape) {
  Graph& graph = draft.model->graph;
  for (const NodeId node : graph.parameters()) {
    if (graph.name(graph.output(node)) == name)
      throw StatusError(Invalid("there already is an input named '", name, "'"));
  }
  const NodeId node = OrThrow(graph.Add(Parameter{.type = ToTensorType(element, shape)}, {}));
  graph.SetName(graph.output(node), name);
  return {draft.scope, graph.output(node)};
}

SharedModel BuildModel(const ModelDraft& draft,
                       const nb::typed<nb::dict, nb::str, Value>& outputs) {
  const auto model = std::make_shared<Model>(*draft.model);
  GraphBuilder builder(model->graph);
  for (const auto& [name, value] : outputs) {
    if (!nb::isinstance<Value>(value) || !nb::isinstance<nb::str>(name)) {
      throw nb::type_error("outputs must map names to values");
    }
    builder.Output(nb::cast<std::string>(name), IdIn(draft, nb::cast<const Value&>(value)));
  }
  Call().Check(builder.status());
  model->graph.RemoveUnusedNodes();
  return {model};
}

// Whether one of `values` is computed from `old`. Those just above it, as most are, cost no search.
bool AnyLiesBelow(const Graph& graph, Values values, ValueId old) {
  constexpr size_t kNearby = 64;
  Values above = {old};
  for (size_t i = 0; i < above.size() && i < kNearby && !values.empty(); ++i) {
    if (above[i] == kNoValue) continue;
    values.erase(std::remove(values.begin(), values.end(), above[i]), values.end());
    absl::c_copy(graph.inputs(graph.producer(above[i])), std::back_inserter(above));
  }
  if (absl::c_all_of(values, [&](ValueId value) { return graph.constant(value); })) return false;
  absl::flat_hash_set<ValueId> below;
  for (Values pending = {old}; !pending.empty();) {
    const ValueId value = pending.back();
    pending.pop_back();
    if (absl::c_linear_search(values, value)) return true;
    for (const Use& use : graph.uses(value)) {
      absl::c_copy_if(graph.outputs(use.node), std::back_inserter(pending),
                      [&](ValueId next) { return below.insert(next).second; });
    }
  }
  return false;
}

void ReplaceValue(const PatchDraft& draft, const Value& old, const Value& value) {
  Patch& patch = PatchOf(draft);
  if (IsNew(old)) throw StatusError(Invalid("only a value of the graph can be replaced"));
  if (AnyLiesBelow(patch.graph(), SourcesOf(*draft.scope, {IdIn(draft, value)}),
                   IdIn(draft, old))) {
    throw StatusError(
        Invalid("the new value is computed from a user of the old one, which would make a cycle"));
  }
  patch.Replace(old.id, value.id);
  if (!patch.status().ok()) throw StatusError(Invalid(patch.status().message()));
}

}  // namespace

void DefineBuilderClasses(nb::module_& module) {
  nb::class_<Draft>(module, "Draft", "What a Builder and a Patch share: the ways to add nodes.")
      .def(
          "add", AddNodeWithOneResult, "op"_a, "operands"_a, "name"_a = "", "attributes"_a,
          nb::sig("def add(self, op: str | Node, *operands: Value | numpy.typing.ArrayLike | None, "
                  "name: str = '', **attributes: typing.Any) -> Value"),
          "Adds an op by its name, or one like a node, and returns its result.\n\n"
          "Arrays and numbers become constants, and None leaves an operand out.")
      .def("add_multi", AddNode, "op"_a, "operands"_a, "name"_a = "", "attributes"_a,
           nb::sig("def add_multi(self, op: str | Node, *operands: Value | numpy.typing.ArrayLike "
                   "| None, "
                   "name: str = '', **attributes: typing.Any) -> list[Value]"),
           "The same for an op with any number of results.")
      .def("constant", AddConstant, "array"_a, "element"_a = nb::none(), nb::kw_only(),
           "name"_a = "",
           "Adds a copy of an array, converted to `element`, such as 'i4', if that is given.")
      .def("dequantize", AddDequantization, "codes"_a, "scale"_a, "zero"_a = 0, "element"_a = "f32",
           "Adds (codes - zero) * scale, in the form that lowbit's own rules make.");

  nb::class_<ModelDraft, Draft>(module, "Builder", "Makes a model, and infers types as it goes.")
      .def(
          "__init__",
          [](ModelDraft* self, const std::string& name) {
            const auto model = std::make_shared<Model>(Model{.name = name});
            new (self) ModelDraft{{std::make_shared<Scope>(Scope{.model = model}), model}};
          },
          "name"_a = "model")
      .def("input", AddInput, "name"_a, "element"_a, "shape"_a.none(),
           "Adds an input. An extent may be a number, a name or None.")
      .def("build", BuildModel, "outputs"_a,
           "The model with these outputs, by name. The builder can go on.");

  nb::class_<PatchDraft, Draft>(module, "Patch", "A change that a rule proposes at a node.")
      .def(
          "__init__",
          [](PatchDraft* self, const Node& node) {
            if (node.scope->model)
              throw StatusError(Invalid("only a rule can make a patch, for its node"));
            const auto scope = std::make_shared<Scope>(Scope{.parent = node.scope});
            scope->patch.emplace(node.graph());
            new (self) PatchDraft{{scope}};
          },
          "node"_a)
      .def("replace", ReplaceValue, "old"_a, "new"_a, "Points the users of `old` at `new`.")
      .def_rw("error_bound", &PatchDraft::error_bound,
              "For a lossy rule: the most by which an element of the replaced value moves.");
}

}  // namespace lowbit::python
