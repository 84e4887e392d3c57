#include "lowbit/ir/op_registry.h"

#include "lowbit/ir/ops/boundary.h"
#include "lowbit/ir/ops/composite.h"
#include "lowbit/ir/ops/contraction.h"
#include "lowbit/ir/ops/control_flow.h"
#include "lowbit/ir/ops/elementwise.h"
#include "lowbit/ir/ops/expansion.h"
#include "lowbit/ir/ops/indexing.h"
#include "lowbit/ir/ops/narrow_sums.h"
#include "lowbit/ir/ops/normalization.h"
#include "lowbit/ir/ops/opaque.h"
#include "lowbit/ir/ops/quantization.h"
#include "lowbit/ir/ops/recurrent.h"
#include "lowbit/ir/ops/reduction.h"
#include "lowbit/ir/ops/rescale.h"
#include "lowbit/ir/ops/reshaping.h"
#include "lowbit/ir/ops/resize.h"
#include "lowbit/ir/ops/scanning.h"
#include "lowbit/ir/ops/slicing.h"
#include "lowbit/ir/ops/thresholds.h"

namespace lowbit {

OpRegistry OpRegistry::Standard() {
  OpRegistry registry;
  AddBoundaryOps(registry);
  AddControlFlowOps(registry);
  AddContractionOps(registry);
  AddElementwiseOps(registry);
  AddExpansionOps(registry);
  AddIndexingOps(registry);
  AddNormalizationOps(registry);
  AddQuantizationOps(registry);
  AddReductionOps(registry);
  AddReshapingOps(registry);
  AddSlicingOps(registry);
  registry.AddAll({Opaque{}, Rescale{}, Resize{}, Recurrent{}, Recurrent{Recurrent::Cell::kGru}});
  registry.AddAll({MultiThreshold{}, NarrowMatMul{}, NarrowConvolution{}});
  registry.AddAll({Composite{}, TopK{}, NonZero{}, CumulativeSum{}});
  return registry;
}

void OpRegistry::Add(Op prototype) {
  std::string name(prototype.name());
  ops_.insert_or_assign(std::move(name), std::move(prototype));
}

const Op* OpRegistry::Find(absl::string_view name) const {
  const auto found = ops_.find(std::string_view(name.data(), name.size()));
  return found == ops_.end() ? nullptr : &found->second;
}

std::vector<std::string> OpRegistry::Names() const {
  std::vector<std::string> names;
  names.reserve(ops_.size());
  for (const auto& [name, op] : ops_) names.push_back(name);
  return names;
}

}  // namespace lowbit
