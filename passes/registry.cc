#include "lowbit/passes/registry.h"

#include "absl/algorithm/container.h"
#include "lowbit/passes/folding/rewrites.h"
#include "lowbit/passes/integer/rewrites.h"
#include "lowbit/passes/lowering/families.h"
#include "lowbit/passes/runtime/rewrites.h"
#include "lowbit/passes/scaling/rewrites.h"

namespace lowbit {

Registry Registry::Standard() {
  Registry registry{.ops = OpRegistry::Standard(), .kernels = KernelRegistry::Standard()};
  Rewrites& rewrites = registry.rewrites;
  // Quantizers are chosen and split before folding or moving a dequantization gets to them.
  AddQuantizerFusions(rewrites);
  AddPrecisionRewrites(rewrites);
  AddQuantizerSimplifications(rewrites);
  AddSplitRewrites(rewrites);
  AddStateRewrites(rewrites);
  AddWrittenQuantizerRewrites(rewrites);
  AddFoldingRewrites(rewrites);
  AddHalfRewrites(rewrites);
  AddCanonicalRewrites(rewrites);
  AddComputedGridRewrites(rewrites);
  AddCompositeRewrites(rewrites);
  AddBlockRewrites(rewrites);
  AddCodeShiftRewrites(rewrites);
  AddMovementRewrites(rewrites);
  AddConcatRewrites(rewrites);
  AddMonotoneRewrites(rewrites);
  AddAveragingRewrites(rewrites);
  AddWeightRecoveryRewrites(rewrites);
  AddContractionSplitRewrites(rewrites);
  AddBlockSplitRewrites(rewrites);
  AddContractionRewrites(rewrites);
  AddBiasRewrites(rewrites);
  AddBinaryRewrites(rewrites);
  AddBodyRewrites(rewrites);
  AddLayerFormRewrites(rewrites);
  AddRequantizeRewrites(rewrites);
  AddChannelRewrites(rewrites);
  AddFusionRewrites(rewrites);
  AddKernelRewrites(rewrites);
  AddIntegerRewrites(rewrites);
  AddSpellingRewrites(rewrites);
  AddScalingRewrites(rewrites);
  return registry;
}

const Rewrite* Registry::FindRewrite(absl::string_view name) const {
  const auto found =
      absl::c_find_if(rewrites, [&](const Rewrite& rewrite) { return rewrite.name == name; });
  return found == rewrites.end() ? nullptr : &*found;
}

}  // namespace lowbit
