// The law of data movement: an op M that only copies has M(D(q; z, s)) == D(Mq; Mz, Ms).
#pragma once

#include "lowbit/passes/quantization/grid.h"

namespace lowbit {

// `param`, of data of this shape, after the steps. It is expanded only along the axes that they mix
// and it varies on. Filled positions get `fill`; without one, any value will do for them.
OrDeclined<Param> MoveParam(Param param, Shape shape, absl::Span<const MovementStep> steps,
                            std::optional<double> fill = std::nullopt);

OrDeclined<Grid> MoveGrid(const Grid& grid, const Shape& shape,
                          absl::Span<const MovementStep> steps);

}  // namespace lowbit
