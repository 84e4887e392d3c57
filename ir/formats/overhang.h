// For runtimes whose averages count what a last, partial window overhangs. Pool never does.
#pragma once

#include "lowbit/ir/ops/reduction.h"

namespace lowbit {

// Makes that overhang part of the end padding. Says whether enough is known of `x` to do so.
bool PadOverhang(Pool& pool, const Shape& x);

}  // namespace lowbit
