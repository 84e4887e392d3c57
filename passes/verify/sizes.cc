#include "lowbit/passes/verify/sizes.h"

#include "absl/algorithm/container.h"
#include "absl/strings/str_cat.h"

namespace lowbit {
namespace {

// Of the positions along the open axes of one input.
constexpr double kUsualPositions = 1 << 14;
constexpr double kMostOpenPositions = 1 << 18;

// For each of four samples: the batch, and then the other axes in turn.
constexpr int64_t kWishes[4][5] = {
    {1, 32, 64, 24, 16}, {2, 37, 29, 19, 23}, {3, 160, 96, 40, 56}, {1, 7, 5, 9, 6}};

std::string KeyOf(const Shape& shape, int axis) {
  return shape[axis].name().empty() ? absl::StrCat("#", axis)
                                    : absl::StrCat("=", shape[axis].name());
}

struct Axis {
  std::string key;
  bool batch = false;
};

class OpenAxes {
 public:
  OpenAxes(absl::Span<const Shape> shapes, const Sizes& bound) : shapes_(shapes), bound_(bound) {
    for (const Shape& shape : shapes) {
      for (int axis = 0; axis < shape.rank(); ++axis) {
        const std::string key = KeyOf(shape, axis);
        if (shape[axis].known() || bound.contains(key)) continue;
        if (absl::c_any_of(axes_, [&](const Axis& other) { return other.key == key; })) continue;
        axes_.push_back({key, axis == 0 && shape.rank() > 1});
      }
    }
  }

  const std::vector<Axis>& axes() const { return axes_; }

  // `extent` is asked for the n-th axis that is no batch.
  Sizes With(int64_t batch, absl::FunctionRef<int64_t(int)> extent) const {
    Sizes sizes = bound_;
    int next = 0;
    for (const Axis& axis : axes_) sizes[axis.key] = axis.batch ? batch : extent(next++);
    return sizes;
  }

  double Positions(const Sizes& sizes) const {
    double most = 1;
    for (const Shape& shape : shapes_) {
      double product = 1;
      for (int axis = 0; axis < shape.rank(); ++axis) {
        const std::string key = KeyOf(shape, axis);
        if (shape[axis].known() || bound_.contains(key)) continue;
        product *= static_cast<double>(sizes.at(key));
      }
      most = std::max(most, product);
    }
    return most;
  }

  // The sizes to try first, best first.
  std::vector<Sizes> Likely(int sample) const {
    const auto& wish = kWishes[sample % 4];
    int64_t divisor = 1;
    const auto wished = [&](int n) {
      return std::max<int64_t>((wish[1 + n % 4] + n / 4) / divisor, 1);
    };
    while (Positions(With(1, wished)) > kUsualPositions) divisor *= 2;
    // Networks that halve their input five times need multiples of 32.
    const auto aligned = [&](int n) { return (wished(n) + 31) / 32 * 32; };
    std::vector<Sizes> list;
    for (const int64_t batch : {wish[0], int64_t{1}, wished(0)}) {
      list.insert(list.end(), {With(batch, wished), With(batch, aligned),
                               With(batch, [&](int) { return aligned(0); })});
    }
    // A mask spans both the cache and the new tokens.
    if (absl::c_count_if(axes_, [](const Axis& axis) { return !axis.batch; }) == 3) {
      for (const int total : {2, 0, 1}) {
        const auto summed = [&](int n) {
          return n == total ? wished((n + 1) % 3) + wished((n + 2) % 3) : wished(n);
        };
        list.insert(list.begin() + 1, With(wish[0], summed));
      }
    }
    for (const int64_t extent : {128, 512}) {
      for (const int64_t batch : {int64_t{1}, extent}) {
        list.push_back(With(batch, [&](int) { return extent; }));
      }
    }
    return list;
  }

 private:
  absl::Span<const Shape> shapes_;
  const Sizes& bound_;
  std::vector<Axis> axes_;
};

}  // namespace

void BindSizes(const Shape& shape, IntSpan extents, Sizes& sizes) {
  for (int axis = 0; axis < shape.rank(); ++axis) {
    if (!shape[axis].name().empty()) sizes.try_emplace(KeyOf(shape, axis), extents[axis]);
  }
}

Ints ExtentsOf(const Shape& shape, const Sizes& sizes) {
  Ints extents;
  for (int axis = 0; axis < shape.rank(); ++axis) {
    extents.push_back(shape[axis].known() ? shape[axis].value() : sizes.at(KeyOf(shape, axis)));
  }
  return extents;
}

absl::StatusOr<Sizes> SizeSearch::Find(absl::Span<const Shape> shapes, const Sizes& bound,
                                       int sample, Probe probe) {
  const OpenAxes open(shapes, bound);
  if (open.axes().empty()) return bound;
  const std::vector<Sizes> likely = open.Likely(sample);
  Sizes best = likely.front();
  double best_score = -1;
  // What has worked before is the place to search from, and the last resort.
  if (!used_.empty() && absl::c_all_of(open.axes(), [&](const Axis& axis) {
        return used_.back().contains(axis.key);
      })) {
    best = bound;
    best.insert(used_.back().begin(), used_.back().end());
    best_score = 0.99;
  }
  std::vector<Sizes> tried = used_.size() < std::size(kWishes) ? used_ : std::vector<Sizes>();
  const int64_t trials = std::ssize(likely) + (used_.empty() ? trials_ : trials_ / 64);
  for (int64_t trial = 0; trial < trials && best_score < 1; ++trial) {
    Sizes sizes = trial < std::ssize(likely) ? likely[trial] : best;
    for (const Axis& axis : open.axes()) {
      if (trial < std::ssize(likely) || random_() % 2 == 0) continue;
      const uint64_t most = random_() % 4 == 0 ? (random_() % 4 == 0 ? 256 : 48) : 12;
      sizes[axis.key] = static_cast<int64_t>(1 + random_() % most);
    }
    if (open.Positions(sizes) > kMostOpenPositions || absl::c_linear_search(tried, sizes)) continue;
    tried.push_back(sizes);
    LOWBIT_ASSIGN_OR_RETURN(const double score, probe(sizes));
    // A tie moves on, unless that gives up a size that runs.
    if (score > best_score || (score == best_score && score < 0.5)) {
      best = std::move(sizes);
      best_score = score;
    }
  }
  if (best_score < 0.5) return likely.front();
  return used_.emplace_back(std::move(best));
}

}  // namespace lowbit
