// Runs a graph with error bounds, and stops at each place where another graph can be compared.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "lowbit/passes/rules/log.h"
#include "lowbit/passes/verify/half_floats.h"

namespace lowbit {

// A node of a graph, or of one of its bodies.
struct Place {
  const Graph* graph = nullptr;
  NodeId node{};

  bool operator==(const Place&) const = default;
  std::string Label() const { return graph ? graph->Label(node) : ""; }
  template <typename H>
  friend H AbslHashValue(H hash, const Place& place) {
    return H::combine(std::move(hash), place.graph, place.node);
  }
};

// Numbers in ascending order, which a visitor gives to checkpoints. The n-th input that has no
// fallback is -1 - n.
using Marks = absl::InlinedVector<int, 4>;

// Keeps only the greatest if there are very many.
void AddMarks(Marks& marks, const Marks& more);

// A value, and what has happened to it since the graph was last cut above it.
struct Traced {
  Approximation approx;
  bool known = true;    // False below an op without a kernel.
  Place layer;          // The last contraction, or else the last op that is no part of a quantizer.
  bool summed = false;  // Whether a contraction or a barrier has amplified its error.
  bool lossy = false;   // Whether its bound holds that of a lossy rewrite.
  double owed = 0;      // Such a bound, in real units, for when these codes are decoded.
  std::optional<Interval> codes;  // Their limits, if it holds codes that nothing has matched yet.
  Marks above;                    // The nearest on each path that leads to it.
};

// A tensor that may have a counterpart in the other graph.
struct Checkpoint {
  Place place;
  // The codes of a quantizer, or else reals that a layer, a barrier or the user reads.
  bool of_codes = false;
  std::string name;   // Of the value.
  std::string label;  // Of the quantizer, or of the port of an opaque op. Either may be empty.
  Traced value;
  bool irregular = false;  // Whether its channels may each number their codes in their own way.
  bool copies = false;     // Whether it only moves or clamps codes that were made above it.
  bool rounded = false;    // Whether the visitor has rounded other values to its type.

  const Tensor& tensor() const { return value.approx.value; }
  Interval limits() const { return value.codes.value_or(kAnyNumber); }
  std::string Title() const { return !name.empty() ? name : label.empty() ? place.Label() : label; }
};

using TracedState = std::map<std::string, Traced>;

struct TraceOptions {
  bool is_reference = false;
  // A node fails before it makes a tensor with more positions along its dynamic axes.
  std::optional<int64_t> most_positions;
  double coarsest = kUlp;  // The greatest roundoff that the bounds make room for.
  const HalfFloats* half_floats = nullptr;
  // What lossy rewrites may add to a value.
  const absl::flat_hash_map<Origin, double>* lossy_bounds = nullptr;
  // May change the value. Says whether to cut the graph here, so that its error starts from 0
  // again. Without a visitor, no errors are bounded.
  std::function<absl::StatusOr<bool>(Checkpoint&)> visit;
  std::function<void(const Traced&)> on_layer;  // Sees the result of each contraction.
  std::function<void()> on_node;                // Of the outermost graph.
};

struct Trace {
  std::vector<Traced> results;
  std::vector<Place> without_kernel;
  int layers_skipped = 0;  // Because they lie below those.
  std::vector<Origin> lossy_placed;
};

// `inputs` are in order; a null one takes the parameter's fallback. Reads and updates `state`.
absl::StatusOr<Trace> RunTraced(const Graph& graph, absl::Span<const Tensor> inputs,
                                TracedState& state, const Evaluator& evaluator,
                                const TraceOptions& options);

}  // namespace lowbit
