// Runs kernels in every way that must give the same bits.
#pragma once

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstring>
#include <random>

#include "lowbit/kernels/evaluator.h"
#include "lowbit/kernels/loops.h"
#include "lowbit/passes/quantization/param.h"
#include "lowbit/tests/support/expect.h"

namespace lowbit {

// Uniform in [low, high], then rounded to `type`.
inline Tensor UniformTensor(ElementType type, const Ints& extents, double low, double high,
                            unsigned seed = 1) {
  std::mt19937 random(seed);
  std::vector<double> values(ElementCount(extents));
  for (double& value : values) value = std::uniform_real_distribution(low, high)(random);
  return Tensor::FromReals(type, extents, values);
}

// The same elements at an odd address, with nothing readable after them.
inline Tensor AtOddAddress(const Tensor& tensor) {
  if (!tensor) return tensor;
  const auto bytes = std::make_shared<std::vector<std::byte>>(tensor.byte_size() + 1);
  tensor.Read(0, tensor.size(), bytes->data() + 1);
  return *Tensor::View(tensor.element(), tensor.extents(), absl::MakeSpan(*bytes).subspan(1),
                       bytes);
}

// The same elements behind a source, which counts those that are read.
class CountingSource final : public TensorSource {
 public:
  explicit CountingSource(Tensor tensor) : tensor_(std::move(tensor)) {}
  void Read(int64_t first, int64_t count, std::byte* out) const override {
    EXPECT_EQ(first * BitWidth(tensor_.element()) % 8, 0);
    ASSERT_LE(first + count, tensor_.size());
    elements_read += count;
    tensor_.Read(first, count, out);
  }

  mutable std::atomic<int64_t> elements_read = 0;

 private:
  Tensor tensor_;
};

inline Tensor AsLazy(const Tensor& tensor) {
  if (!tensor) return tensor;
  return Tensor::Lazy(tensor.element(), tensor.extents(), std::make_shared<CountingSource>(tensor));
}

// Reads in pieces that ignore the tensor's rows and grain.
inline Tensor ReadInOddPieces(const Tensor& tensor) {
  constexpr int64_t kPiece = 1236;
  Tensor copy = *Tensor::Allocate(tensor.element(), tensor.extents());
  for (int64_t first = 0; first < tensor.size(); first += kPiece) {
    const int64_t count = std::min(kPiece, tensor.size() - first);
    std::vector<std::byte> piece(ByteSize(tensor.element(), count) + 1);
    tensor.Read(first, count, piece.data() + 1);
    std::memcpy(copy.mutable_data() + ByteSize(tensor.element(), first), piece.data() + 1,
                piece.size() - 1);
  }
  return copy;
}

// The first result, after checking that instruction sets, threads, alignment and laziness do not
// change it. Null on failure.
inline Tensor ApplyEverywhere(const Op& op, const Tensors& inputs) {
  const absl::StatusOr<Tensors> expected =
      Evaluator(KernelRegistry::Standard(), 1).Apply(op, inputs);
  EXPECT_OK(expected);
  if (!expected.ok()) return {};
  for (int rank = 0; const Loops* loops = SupportedLoops(rank); ++rank) {
    const Evaluator evaluator(KernelRegistry::Standard(), 3, loops);
    Tensors others = inputs;
    for (Tensor& input : others) input = AtOddAddress(input);
    const Tensors deferred = evaluator.Defer(op, others).value();
    EXPECT_TRUE(ReadInOddPieces(deferred[0]) == expected->front()) << loops->name;
    EXPECT_TRUE(deferred[0].Materialize().value() == expected->front()) << loops->name;
    if (rank > 0) continue;
    for (Tensor& input : others) input = AsLazy(input);
    EXPECT_TRUE(evaluator.Apply(op, others).value() == *expected) << "lazy inputs";
  }
  return expected->front();
}

// The coordinates of a row-major index.
inline Ints PositionOf(int64_t index, const Ints& extents) {
  Ints position(extents.size());
  for (size_t axis = extents.size(); axis-- > 0; index /= extents[axis]) {
    position[axis] = index % extents[axis];
  }
  return position;
}

// The element that broadcasts to `position`; 0 of a null tensor.
inline double ElementAt(const Tensor& tensor, const Ints& position) {
  if (!tensor) return 0;
  int64_t index = 0;
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    const int64_t extent = tensor.extents()[axis];
    index = index * extent + (extent == 1 ? 0 : position[position.size() - tensor.rank() + axis]);
  }
  return tensor.Real(index);
}

// Whether each element is exactly expected(position), or both are NaN.
template <typename Expected>
testing::AssertionResult HasElements(const Tensor& tensor, Expected expected) {
  if (!tensor) return testing::AssertionFailure() << "no result";
  for (int64_t i = 0; i < tensor.size(); ++i) {
    const double wanted = expected(PositionOf(i, tensor.extents()));
    const double found = tensor.Real(i);
    if (found != wanted && !(std::isnan(found) && std::isnan(wanted))) {
      return testing::AssertionFailure() << "element " << i << " of " << ToString(tensor.type())
                                         << " is " << found << ", not " << wanted;
    }
  }
  return testing::AssertionSuccess();
}

}  // namespace lowbit
