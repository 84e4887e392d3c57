// The classes of the Python module.
#pragma once

#include "absl/container/flat_hash_map.h"
#include "lowbit/tools/python/call.h"

namespace lowbit::python {

// The graph that nodes and values belong to: a model's, a builder's, or the one under a rule.
struct Scope {
  std::shared_ptr<const Model> model;  // Null under a rule.
  const Graph* lent = nullptr;         // Under a rule, until that returns.
  // A patch has a scope of its own, for its new values, within that of the rule.
  std::shared_ptr<const Scope> parent;
  std::optional<Patch> patch;
  // For each new value, the old ones that it is computed from.
  absl::flat_hash_map<ValueId, Values> sources;

  bool alive() const { return parent ? parent->alive() : model || lent != nullptr; }
  const Graph& graph() const;  // Throws unless it is alive.
};

template <typename Id>
struct Part {
  std::shared_ptr<const Scope> scope;
  Id id;

  const Graph& graph() const { return scope->graph(); }
};
using Node = Part<NodeId>;
using Value = Part<ValueId>;

// Whether a patch has added `value`, so that the graph does not know it yet.
inline bool IsNew(const Value& value) { return Index(value.id) >= value.graph().value_capacity(); }

// What a Builder and a Patch add nodes to.
struct Draft {
  std::shared_ptr<Scope> scope;
  std::shared_ptr<Model> model;  // Of a Builder.
};

struct PatchDraft : Draft {
  std::optional<double> error_bound;
};

// A function of Python's as a rewrite.
struct PythonRule {
  Rewrite rewrite;  // Without its rule.
  std::vector<std::string> ops;
  SharedObject function;

  Rewrite ForOneCall() const;
};

// What `lower`, `explain` and `rewrite` return.
struct SharedLowering {
  struct State {
    Lowering lowering;
    bool has_sums = false;
  };

  std::shared_ptr<State> state;
  std::string (*describe)(const Lowering&);  // For str().
};

// An op's attributes by name, and a copy of the op with some of them set.
nb::dict AttributesOf(const Op& op);
Op WithAttributes(const Op& op, const nb::dict& attributes);
// For an attribute whose type no op gives.
OpaqueAttribute ToOpaqueAttribute(std::string name, nb::handle value);

// Throws if there is none.
Op FindOp(const std::string& name);

void DefineGraphClasses(nb::module_& module);
void DefineBuilderClasses(nb::module_& module);
void DefineExtensions(nb::module_& module);
void DefineReportClasses(nb::module_& module);

}  // namespace lowbit::python
