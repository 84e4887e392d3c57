// How close two graphs' outputs are, over many samples.
#pragma once

#include "lowbit/passes/analysis/verify.h"
#include "lowbit/passes/verify/trace.h"

namespace lowbit {

class Agreement {
 public:
  // Ignores tensors that are null, or that cannot be compared. Says whether they are equal but for
  // a few roundings.
  bool Add(const Tensor& reference, const Tensor& candidate);

  bool seen() const { return seen_; }
  OutputAgreement Sum(const std::string& name) const;

 private:
  bool seen_ = false;
  double signal_ = 0;
  double noise_ = 0;
  double largest_difference_ = 0;
  int64_t rows_ = 0;
  int64_t same_class_ = 0;
};

// "logits: SQNR 41.2 dB, largest difference 0.13"
std::string ToString(const OutputAgreement& output);

// Whether a tensor of the reference has shown anything that a fault could have changed.
class Evidence {
 public:
  enum class Level : uint8_t { kEmpty, kNan, kConstant, kVaried };

  void Add(const Traced& traced);
  // The best of any sample. A single one has varied if its elements differ.
  Level level() const { return alone_varies_ ? Level::kVaried : level_; }

 private:
  Level level_ = Level::kEmpty;
  Tensor first_;
  bool alone_varies_ = false;
};

}  // namespace lowbit
