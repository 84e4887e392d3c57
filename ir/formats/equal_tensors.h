// Finds constants with equal bytes, which a file should hold once. Layers that share weights each
// fold their own copy, and exporters repeat scales and zero points.
#pragma once

#include "absl/container/flat_hash_map.h"
#include "lowbit/ir/tensor.h"

namespace lowbit {

class EqualTensors {
 public:
  // A number that equal tensors share, and no others. They count up from 0. The tensor must
  // outlive this object.
  int NumberOf(const Tensor& tensor);

 private:
  // By a hash of the type and some elements. Tensors that agree in those but differ elsewhere are
  // told apart by a hash of all elements, which keeps the comparisons linear.
  absl::flat_hash_map<size_t, std::pair<const Tensor*, int>> known_;
  int count_ = 0;
};

}  // namespace lowbit
