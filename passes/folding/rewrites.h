// Constant folding. Unless PassOptions::expand is set, it keeps quantized weights as integers and
// does not grow the model.
#pragma once

#include "lowbit/passes/rules/rule.h"

namespace lowbit {

void AddFoldingRewrites(Rewrites& rewrites);

}  // namespace lowbit
