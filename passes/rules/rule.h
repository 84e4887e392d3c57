// What a rewrite is.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "lowbit/ir/patch.h"
#include "lowbit/passes/rules/options.h"

namespace lowbit {

class Evaluator;
class Ranges;
struct PrecisionMarks;

// The rule is not about this node. Never reported.
struct NoMatch {};

// The pattern is there, but the rewrite would be wrong or is unsupported.
struct Declined {
  std::string code;    // Stable; tests and reports key on it. Write it as .code = "literal".
  std::string reason;  // What blocks the rewrite, with the actual values.
  std::string hint;    // What the user can change.
  std::optional<NodeId> cause;  // An earlier node whose own refusal, if any, explains this one.
};

// A patch that changes the function.
enum class BoundUnit : uint8_t {
  kValue,  // That of the replaced value.
  kSteps,  // The steps of the quantizer that is replaced, before it rounds.
};

// A patch that changes the function.
struct Lossy {
  Patch patch;
  std::optional<double> error_bound;  // The most by which an element of the replaced value moves.
  BoundUnit unit = BoundUnit::kValue;
};

using Outcome = std::variant<NoMatch, Declined, Patch, Lossy>;

template <typename T>
using OrDeclined = std::variant<T, Declined>;

enum class Exactness : uint8_t {
  kExact,  // E: the same bits, up to the sign of zero.
  kReal,   // R: equal over the reals; float rounding differs.
  kLossy,  // L: another function. Runs only when named.
};

// When the pipeline runs a rewrite. Each stage runs until nothing changes.
enum class Stage : uint8_t {
  kFold,       // Together with the rules of every other stage.
  kPrepare,    // Once, on the graph as it arrives. No folding.
  kRecognize,  // Into the canonical form. Its rules also run in kLower.
  kChoose,     // Integer types for quantizers.
  kLower,      // Splits quantizers and pushes dequantizations down.
  kFuse,       // Absorbs what is left of them.
  kAdapt,      // Into the ops that the target has.
  kSpell,      // Dequantizations as the target writes them. No folding.
  kFinish,     // Once, when the stages before it change nothing more. No folding.
};

bool MatchesGlob(const std::string& glob, const std::string& name);

struct RuleContext {
  const Graph& graph;
  const PassOptions& options;
  const Target& target;
  const Evaluator& evaluator;
  const PrecisionMarks& marks;
  const Ranges& ranges;
  bool& gave_up;  // Set by a Walk that was cut short.

  // Whether `options` asks to leave this layer in float.
  bool KeepsFloat(NodeId layer) const;
};

// Proposes a change at `node`. Only the driver applies it, and then wholly or not at all. A non-OK
// status means a malformed graph or a bug in the rule, never "cannot optimize".
using Rule = std::function<absl::StatusOr<Outcome>(const RuleContext&, NodeId node)>;

// Lets a rewrite that needs to see the whole graph act on it.
class PassContext {
 public:
  virtual const RuleContext& context() const = 0;
  virtual PrecisionMarks& marks() = 0;
  // Applies a patch or records a refusal, as for a rule at `node`. New nodes get new ids.
  virtual absl::Status Submit(NodeId node, Outcome outcome) = 0;
  // Records what an analysis found at `node`. `text` is called only if someone will read it.
  virtual void Note(NodeId node, absl::FunctionRef<std::string()> text) = 0;

 protected:
  ~PassContext() = default;
};

using GraphPass = std::function<absl::Status(PassContext&)>;

struct Rewrite {
  std::string name;
  Exactness exactness = Exactness::kExact;
  Stage stage = Stage::kLower;
  std::string meaning;  // One sentence, for `lowbit passes` and the manual.

  // Either a rule, tried at the nodes of these ops, or of all ops if there are none...
  std::vector<const OpClass*> anchors;
  Rule rule;
  // ...or a pass, run once before the rules of its stage.
  GraphPass pass;

  bool optional = false;  // Runs only when the user or the target names it.
};

// Within a stage, earlier rewrites are tried first.
using Rewrites = std::vector<Rewrite>;

template <OpStruct... Ops>
std::vector<const OpClass*> At() {
  return {&kOpClass<Ops>...};
}

}  // namespace lowbit

// For a function that returns an Outcome or an OrDeclined, with or without a status.
// NOLINTBEGIN(bugprone-macro-parentheses): `target` may be a declaration.
#define LOWBIT_ASSIGN_OR_DECLINE(target, expression)                              \
  auto LOWBIT_CONCAT(lowbit_maybe_, __LINE__) = (expression);                     \
  if (auto* lowbit_why = std::get_if<1>(&LOWBIT_CONCAT(lowbit_maybe_, __LINE__))) \
    return std::move(*lowbit_why);                                                \
  target = std::get<0>(std::move(LOWBIT_CONCAT(lowbit_maybe_, __LINE__)))
// NOLINTEND(bugprone-macro-parentheses)
