// Many matrix products, block by block: what MatMul and Convolution both come down to.
#pragma once

#include <memory>

#include "lowbit/kernels/lazy_source.h"

namespace lowbit {

// How a contraction is computed. Integers too wide for i16 are multiplied as f64, in blocks too
// short to round, or else as i64.
struct Arithmetic {
  ElementType factor;  // f32, f64, i16 or i64.
  ElementType sum;     // The same, or for integers i32 or i64.
};

// Zero points may be null.
absl::StatusOr<Arithmetic> ChooseArithmetic(const Evaluator& evaluator, const Tensor& a,
                                            const Tensor& a_zero, const Tensor& b,
                                            const Tensor& b_zero, ElementType result);

// tensor - zero as `factor`, cheap to read in small pieces.
absl::StatusOr<Tensor> Centered(const Evaluator& evaluator, const Tensor& tensor,
                                const Tensor& zero, ElementType factor);

// Part of the matrix of one product.
struct Block {
  int64_t product;
  int64_t row;
  int64_t rows;
  int64_t column;
  int64_t columns;
};

// One side of each product.
class Matrices {
 public:
  virtual ~Matrices() = default;

  // Writes rows that start `stride` elements apart.
  virtual void Read(const Block& block, std::byte* out, int64_t stride) const = 0;
};

// Matrices that lie one after another in a tensor.
class StoredMatrices final : public Matrices {
 public:
  // Product i takes matrix indices[i % indices.size()]. The tensor is [matrices, rows, columns]
  // before any transposing.
  StoredMatrices(const Loops& loops, Tensor tensor, bool transposed, Ints indices)
      : loops_(&loops),
        tensor_(std::move(tensor)),
        transposed_(transposed),
        indices_(std::move(indices)) {}

  void Read(const Block& block, std::byte* out, int64_t stride) const override;
  // Where the block starts, if its rows are in memory as those of the tensor.
  const std::byte* Find(const Block& block) const;

 private:
  int64_t Offset(int64_t product, int64_t row, int64_t column) const;
  void ReadStored(const Block& block, std::byte* out, int64_t stride) const;

  const Loops* loops_;
  Tensor tensor_;
  bool transposed_;
  Ints indices_;
};

struct Products {
  Arithmetic arithmetic;
  int64_t count;
  int64_t rows;
  int64_t columns;
  int64_t depth;
  std::shared_ptr<const StoredMatrices> a;
  std::shared_ptr<const Matrices> b;
  Tensor bias;  // Null, or sums in memory: one for each row of the result, repeating.
};

// Multiply reads b in blocks of this many columns, starting at multiples of it.
int64_t BlockWidth(int64_t columns);

// The sums, as [count, rows, columns], computed now on all threads.
absl::StatusOr<Tensor> Multiply(const Evaluator& evaluator, const Products& products);

// The same as a lazy tensor, which may read any block of b.
absl::StatusOr<Tensor> MultiplyLazily(const Evaluator& evaluator, Products products);

}  // namespace lowbit
