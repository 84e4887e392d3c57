#include "lowbit/ir/movement.h"

#include <algorithm>

namespace lowbit {

Shape ShapeAfter(const MovementStep& step, const Shape& shape) {
  Dims dims;
  if (const auto* regroup = std::get_if<Regroup>(&step)) {
    const auto* first = shape.dims().begin() + regroup->first;
    dims.assign(shape.dims().begin(), first);
    dims.insert(dims.end(), regroup->dims.begin(), regroup->dims.end());
    dims.insert(dims.end(), first + regroup->count, shape.dims().end());
  } else if (const auto* permute = std::get_if<Permute>(&step)) {
    for (const int64_t axis : permute->order) {
      dims.push_back(axis == Permute::kNewAxis ? Dim(1) : shape[axis]);
    }
  } else if (const auto* append = std::get_if<Append>(&step)) {
    dims = shape.dims();
    dims[append->axis] = append->extent;
  } else {
    const Pick& pick = std::get<Pick>(step);
    dims = shape.dims();
    dims[pick.axis] = pick.extent;
  }
  return Shape(std::move(dims));
}

bool Movement::Fills() const {
  return std::any_of(steps.begin(), steps.end(), [](const MovementStep& step) {
    const Pick* pick = std::get_if<Pick>(&step);
    return pick != nullptr && pick->fills;
  });
}

}  // namespace lowbit
