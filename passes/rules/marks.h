// What the analyses of Stage::kChoose tell each other and the later rules.
#pragma once

#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "lowbit/ir/graph.h"
#include "lowbit/passes/targets/target.h"

namespace lowbit {

// Each member is empty unless its analysis has run. Nodes may have gone since.
struct PrecisionMarks {
  struct TypeDemand {
    Use use;
    const PortProfile* port;
  };

  // mark-quantizable: contractions that stay float, and quantizers whose codes nothing could use.
  absl::flat_hash_set<NodeId> real_nodes;
  // restrict-precisions
  std::vector<TypeDemand> type_demands;
  // restrict-granularity
  std::vector<Use> per_tensor_ports;
  // mark-alignment: for each flagged region, the quantizers and dequantizations that feed it.
  std::vector<std::vector<NodeId>> regions_to_align;
  // propagate-precisions: the type into which each FakeQuantize is to be split.
  absl::flat_hash_map<NodeId, CodeType> code_types;
  // mark-bias: the Adds that no quantizer may absorb.
  absl::flat_hash_set<NodeId> biases;
  // choose-network-scale, scale-layer-weights: the power of two to lift each of these values by.
  absl::flat_hash_map<ValueId, double> requested_factors;
};

}  // namespace lowbit
