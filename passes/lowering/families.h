// Each family of lowering rewrites adds itself to the registry.
#pragma once

#include "lowbit/passes/registry.h"

namespace lowbit {

void AddCanonicalRewrites(Rewrites& rewrites);
void AddBlockRewrites(Rewrites& rewrites);
void AddCodeShiftRewrites(Rewrites& rewrites);
void AddMovementRewrites(const OpRegistry& ops, Rewrites& rewrites);
void AddConcatRewrites(Rewrites& rewrites);
void AddMonotoneRewrites(Rewrites& rewrites);
void AddAveragingRewrites(Rewrites& rewrites);
void AddContractionRewrites(Rewrites& rewrites);
void AddWeightRecoveryRewrites(Rewrites& rewrites);
void AddContractionSplitRewrites(Rewrites& rewrites);
void AddBiasRewrites(Rewrites& rewrites);
void AddBinaryRewrites(Rewrites& rewrites);
void AddBodyRewrites(Rewrites& rewrites);
void AddHalfRewrites(Rewrites& rewrites);
void AddLayerFormRewrites(Rewrites& rewrites);
void AddRequantizeRewrites(Rewrites& rewrites);
void AddSpellingRewrites(Rewrites& rewrites);

}  // namespace lowbit
