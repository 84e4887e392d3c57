// What the readers of all formats share.
#pragma once

#include <string>

#include "lowbit/ir/formats/formats.h"

namespace lowbit {

// Fails on an empty file, and on the pointer that Git LFS leaves in place of a file.
absl::Status CheckHasContents(absl::string_view bytes);

// Gives `type` the extents that `options` pins for the input `name`, if any. Fails if they
// contradict what the file fixes.
absl::Status PinShape(const LoadOptions& options, const std::string& name, TensorType& type);

// Each axis once, as runtimes take them. They count among `rank` axes, or 0 if that is unknown.
std::optional<Ints> DistinctAxes(const std::optional<Ints>& axes, int rank);

}  // namespace lowbit
