// What became of each layer.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "lowbit/passes/analysis/layer_cost.h"
#include "lowbit/passes/rules/log.h"

namespace lowbit {

// What range analysis proves about the sums of an integer layer, for every input.
struct AccumulatorReport {
  Interval range;     // Holds every result and partial sum, with and without the bias.
  int bits = 0;       // The least width of a signed accumulator that holds them.
  bool fits = false;  // Whether the layer's own accumulator holds them all exactly.
  // Only for u8 * i8: whether a kernel that adds pairs of products in 16 bits can saturate.
  std::optional<bool> pairs_can_saturate;
};

// How a layer whose data is in float stores its weights as codes.
struct WeightOnly {
  int64_t group = 0;        // How many weights share a scale, if that changes along the sum.
  bool per_tensor = false;  // Whether all of them do. With neither, each channel has its own.
};

// A MatMul or convolution of the lowered graph, or within one of its composites.
struct LayerReport {
  std::string name;
  std::string op;
  bool integer = false;
  ElementType input = ElementType::kUnknown;
  ElementType weights = ElementType::kUnknown;
  ElementType accumulator = ElementType::kUnknown;
  // For a float layer: the rewrite that declined it, and why. Only a reason if none did.
  std::string rewrite;
  Declined why;
  // For an integer layer whose sums have a known length, after AddAccumulators.
  std::optional<AccumulatorReport> sums;
  std::optional<LayerCost> cost;          // After AddAccumulators.
  std::optional<WeightOnly> weight_only;  // Then `weights` is the type of their codes.
};

// A node that lowbit only carries.
struct UnknownOp {
  std::string name;
  std::string op;  // With its domain, as in "com.microsoft.MoE".
  // Unless it is known to hold no product, or to take and give no reals.
  bool may_hold_float_layer = false;
  std::string cause;  // What is amiss with this node, if lowbit knows other forms of its op.
};

// What the integer-only rewrites cost, and what they left in float.
struct IntegerAudit {
  // A quantizer that became integer arithmetic, given the same codes above it.
  struct Rescaled {
    std::string name;
    std::vector<std::string> layers;  // Those whose sums it reads. None for an Add of codes.
    double error = 0;                 // In steps, before rounding.
  };

  // A node that computes in float below one quantizer, and above another or a layer.
  struct FloatNode {
    std::string name;
    std::string op;
    std::string reason;  // Why the quantizer below it stayed. Empty if there is none.
  };

  std::vector<Rescaled> rescaled;
  std::vector<FloatNode> float_nodes;
  int exact = 0;  // The quantizers that became integer arithmetic with no loss.
};

struct Report {
  std::string target;
  // In the order of the graph, those in bodies too. A layer that became several nodes is one.
  std::vector<LayerReport> layers;
  std::vector<UnknownOp> unknown_ops;
  std::vector<std::string> float_cells;  // The LSTMs and GRUs whose products are in float.
  PassLog log;
  std::optional<IntegerAudit> integer_only;
  // Whether each float layer's hint names the rewrite that would lower it, if there is one.
  bool hints_name_rewrites = false;
  // Those of the target.
  bool saturates_pairs = false;
  std::optional<int> accumulator_bits;

  int integer_layers() const;
  int weight_only_layers() const;
  int float_layers() const;  // All others.
  // Whether it is certain that no product is in float.
  bool all_products_integer() const;
  // Of all layers. Absent before AddAccumulators.
  std::optional<Cost> TotalCost() const;
};

// Reads no weights.
Report MakeReport(const Graph& lowered, const Target& target, PassLog log);

// Fills in LayerReport::sums and cost, in a report that was made of `lowered`. Reads every weight.
void AddAccumulators(const Graph& lowered, const Evaluator& evaluator, Report& report);

}  // namespace lowbit
