// The last window of a pool in ceil mode, on which formats and runtimes disagree.
#pragma once

#include "lowbit/ir/ops/reduction.h"

namespace lowbit {

// Whether it is known to start in the end padding, so that Pool drops it.
bool DropsLastWindow(const WindowAxis& axis);

// Leaves ceil mode, and makes what that window overhangs part of the end padding. Says whether
// enough is known of `x` to do so.
bool PadOverhang(Pool& pool, const Shape& x);

}  // namespace lowbit
