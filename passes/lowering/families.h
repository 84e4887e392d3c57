// Each family of lowering rewrites adds itself to the registry.
#pragma once

#include "lowbit/passes/rules/rule.h"

namespace lowbit {

void AddQuantizerFusions(Rewrites& rewrites);
void AddPrecisionRewrites(Rewrites& rewrites);
void AddQuantizerSimplifications(Rewrites& rewrites);
void AddSplitRewrites(Rewrites& rewrites);
void AddStateRewrites(Rewrites& rewrites);
void AddCanonicalRewrites(Rewrites& rewrites);
void AddWrittenQuantizerRewrites(Rewrites& rewrites);
void AddComputedGridRewrites(Rewrites& rewrites);
void AddCompositeRewrites(Rewrites& rewrites);
void AddBlockRewrites(Rewrites& rewrites);
void AddCodeShiftRewrites(Rewrites& rewrites);
void AddMovementRewrites(Rewrites& rewrites);
void AddConcatRewrites(Rewrites& rewrites);
void AddMonotoneRewrites(Rewrites& rewrites);
void AddAveragingRewrites(Rewrites& rewrites);
void AddContractionRewrites(Rewrites& rewrites);
void AddWeightRecoveryRewrites(Rewrites& rewrites);
void AddContractionSplitRewrites(Rewrites& rewrites);
void AddBlockSplitRewrites(Rewrites& rewrites);
void AddBiasRewrites(Rewrites& rewrites);
void AddBinaryRewrites(Rewrites& rewrites);
void AddBodyRewrites(Rewrites& rewrites);
void AddHalfRewrites(Rewrites& rewrites);
void AddLayerFormRewrites(Rewrites& rewrites);
void AddRequantizeRewrites(Rewrites& rewrites);
void AddSpellingRewrites(Rewrites& rewrites);

// Those that AddPrecisionRewrites runs between its analyses.
Rewrite HoistQuantizerRewrite();
void AddAlignmentRewrites(Rewrites& rewrites);

}  // namespace lowbit
