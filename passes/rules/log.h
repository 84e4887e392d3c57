// What a run of rewrites did and declined to do.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "lowbit/passes/rules/rule.h"

namespace lowbit {

// A value of the graph that the rewrites began with: its Graph::origin. For one in a body, this
// follows the origin of the first result of each node around it, and the place of the body there.
using Origin = std::vector<int32_t>;

// Nodes go by Graph::Label.
struct PassLog {
  struct Applied {
    std::string rewrite;
    std::string node;
    Exactness exactness = Exactness::kExact;
    std::optional<double> error_bound;
    BoundUnit unit = BoundUnit::kValue;
    std::vector<Origin> origins;  // Of the values that a lossy rewrite replaced.
  };

  struct Refusal {
    std::string rewrite;
    std::string node;
    Declined why;
  };

  struct Note {
    std::string rewrite;
    std::string node;
    std::string text;
  };

  std::vector<Applied> applied;   // In order.
  std::vector<Refusal> refusals;  // Those that still stood at the end of their stage.
  std::vector<Note> notes;        // What analyses found. Only RunRewrites keeps these.
};

// How an Origin begins for the values in the body at `index` of `node`, whose own begin as `scope`.
Origin ScopeOfBody(Origin scope, const Graph& graph, NodeId node, int index);
Origin OriginOf(Origin scope, const Graph& graph, ValueId value);

// The most by which a code can differ when the value that is rounded moves by `error` steps.
int CodesApart(double error);
// The same for the worst quantizer in `log`; 0 if none was rescaled.
int CodesApart(const PassLog& log);

}  // namespace lowbit
