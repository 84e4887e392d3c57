// Reading tensors of any size as doubles.
#pragma once

#include <algorithm>
#include <limits>
#include <vector>

#include "lowbit/ir/interval.h"
#include "lowbit/ir/tensor.h"

namespace lowbit {

// Whether its elements can be read as doubles.
bool HoldsNumbers(const Tensor& tensor);

// The least and greatest element that is not NaN, or kNoNumber.
Interval HullOf(const Tensor& tensor);
Interval HullOf(absl::Span<const double> values);

bool AreWhole(absl::Span<const double> values);  // And finite.

// Converts elements [first, first + count) of a tensor, which may be lazy. `first` starts a byte.
void ReadReals(const Tensor& tensor, int64_t first, int64_t count, std::vector<double>& reals);

// Hands out a tensor's elements in order, holding only a chunk of them at a time.
class RealReader {
 public:
  explicit RealReader(Tensor tensor) : tensor_(std::move(tensor)) {}

  // Up to `most` further elements; none at the end. Valid until the next call.
  absl::Span<const double> Next(int64_t most = kMaxElements);

 private:
  Tensor tensor_;
  int64_t read_ = 0;
  std::vector<double> reals_;
  absl::Span<const double> left_;
};

// The least and greatest element of `tensor`, if all are whole numbers.
std::optional<Interval> ScanCodes(const Tensor& tensor);

}  // namespace lowbit
