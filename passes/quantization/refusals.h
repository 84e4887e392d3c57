// The refusals that rules about a grid share.
#pragma once

#include "lowbit/passes/quantization/grid.h"

namespace lowbit {

// Declines if `param`, the `what` of data of rank `rank`, varies along any of `axes`.
std::optional<Declined> CheckUniform(const Param& param, absl::string_view what, IntSpan axes,
                                     int rank);

// The same for both the scale and the zero point.
std::optional<Declined> CheckUniform(const Grid& grid, IntSpan axes, int rank);

Declined DeclineDynamicShape(absl::string_view what);

Declined DeclineLargeParam(int64_t size);

Declined DeclineZeroScale(const Param& scale);

}  // namespace lowbit
