// Extents for the axes that a graph's inputs leave open.
#pragma once

#include <random>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "lowbit/ir/shape.h"

namespace lowbit {

// Axes of one name get one extent, and so do nameless ones at the same position.
using Sizes = absl::flat_hash_map<std::string, int64_t>;

// Adds the extents that a tensor gives to the named axes of `shape`.
void BindSizes(const Shape& shape, IntSpan extents, Sizes& sizes);

Ints ExtentsOf(const Shape& shape, const Sizes& sizes);

// Windows, reshapes and broadcasts rule out some sizes, and only a run tells which.
class SizeSearch {
 public:
  // Runs the graph, and says how far it got: 1 if it ran well, and 0.5 or more if it ran at all.
  using Probe = absl::FunctionRef<absl::StatusOr<double>(const Sizes&)>;

  // The search for the first sample may take `trials` runs, and later ones take fewer.
  explicit SizeSearch(int64_t trials) : trials_(trials) {}

  // Extents for the open axes of `shapes`, besides those of `bound`. They differ from each other,
  // and from sample to sample, as far as the graph allows. If none works, the first that was tried.
  absl::StatusOr<Sizes> Find(absl::Span<const Shape> shapes, const Sizes& bound, int sample,
                             Probe probe);

 private:
  int64_t trials_;
  std::vector<Sizes> used_;
  std::mt19937_64 random_{1};  // NOLINT(cert-msc32-c,cert-msc51-cpp): runs must repeat.
};

}  // namespace lowbit
