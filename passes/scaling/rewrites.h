// The optional rewrites behind the scale-shift and fp16 targets.
#pragma once

#include "lowbit/passes/rules/rule.h"

namespace lowbit {

// All of those below.
void AddScalingRewrites(Rewrites& rewrites);

void AddFactorChoices(Rewrites& rewrites);
void AddFactorPropagation(Rewrites& rewrites);
void AddNarrowing(Rewrites& rewrites);

}  // namespace lowbit
