#include "lowbit/ir/formats/reading.h"

#include "absl/container/flat_hash_set.h"
#include "absl/strings/match.h"

namespace lowbit {

absl::Status CheckHasContents(absl::string_view bytes) {
  if (bytes.empty()) return Invalid("the file is empty");
  if (absl::StartsWith(bytes, "version https://git-lfs.github.com/spec/")) {
    return Invalid("this is a Git LFS pointer, not the file itself; fetch it with `git lfs pull`");
  }
  return absl::OkStatus();
}

absl::Status PinShape(const LoadOptions& options, const std::string& name, TensorType& type) {
  const auto pinned = options.input_shapes.find(name);
  if (pinned == options.input_shapes.end()) return absl::OkStatus();
  LOWBIT_RETURN_IF_ERROR(Within(absl::StrCat("input '", name, "'"), CheckExtents(pinned->second)));
  const TensorType wanted = {type.element, Shape(pinned->second)};
  if (!Merge(type, wanted).ok()) {
    return Invalid("input '", name, "' is ", ToString(type), ", which cannot have the shape ",
                   ToString(wanted.shape));
  }
  type = wanted;
  return absl::OkStatus();
}

std::optional<Ints> DistinctAxes(const std::optional<Ints>& axes, int rank) {
  if (!axes) return std::nullopt;
  absl::flat_hash_set<int64_t> seen;
  Ints distinct;
  for (const int64_t axis : *axes) {
    if (seen.insert(axis < 0 ? axis + rank : axis).second) distinct.push_back(axis);
  }
  return distinct;
}

}  // namespace lowbit
