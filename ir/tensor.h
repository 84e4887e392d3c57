// Immutable, shared arrays of elements.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "lowbit/ir/shape.h"

namespace lowbit {

// Computes a tensor's elements on demand, so that a large folded constant is never held whole.
class TensorSource {
 public:
  virtual ~TensorSource() = default;

  // Writes elements [first, first + count), in row-major order, to `out`, which has any
  // alignment. `first` starts a byte. Several threads may call this at once.
  virtual void Read(int64_t first, int64_t count, std::byte* out) const = 0;

  // Reads are cheapest in aligned multiples of this many elements.
  virtual int64_t grain() const { return 1; }
};

// Row-major elements that are owned, viewed in a mapped file, or computed on demand. A copy
// shares them. The default tensor is null: it stands for an operand that is left out.
class Tensor {
 public:
  Tensor() = default;

  // Uninitialized, aligned storage, to be filled through mutable_data() before it is shared.
  // Fails on bad extents or when memory runs out.
  static absl::StatusOr<Tensor> Allocate(ElementType type, IntSpan extents);

  // Views `bytes`, at any alignment, while keeping `owner` alive. Fails unless their number fits.
  static absl::StatusOr<Tensor> View(ElementType type, IntSpan extents,
                                     absl::Span<const std::byte> bytes,
                                     std::shared_ptr<const void> owner);

  static Tensor Lazy(ElementType type, IntSpan extents, std::shared_ptr<const TensorSource> source);

  // Stores `values` as StoreReal or StoreInteger does. Their number must fit `extents`.
  static Tensor FromReals(ElementType type, IntSpan extents, absl::Span<const double> values);
  static Tensor FromIntegers(ElementType type, IntSpan extents, IntSpan values);
  static Tensor Scalar(ElementType type, double value) { return FromReals(type, {}, {value}); }
  static Tensor List(IntSpan values);  // i64[n]

  explicit operator bool() const { return type_ != ElementType::kUnknown; }
  ElementType element() const { return type_; }
  const Ints& extents() const { return extents_; }
  int rank() const { return static_cast<int>(extents_.size()); }
  int64_t size() const { return size_; }  // In elements.
  int64_t byte_size() const { return byte_size_; }
  TensorType type() const { return {type_, Shape(extents_)}; }

  // What computes a lazy tensor, else null.
  const std::shared_ptr<const TensorSource>& source() const { return source_; }
  // The bytes, at any alignment. Null if the tensor is lazy.
  const std::byte* data() const { return data_; }
  // Only for a tensor from Allocate that is not yet shared.
  std::byte* mutable_data() { return const_cast<std::byte*>(data_); }

  // Copies or computes elements [first, first + count). `first` starts a byte.
  void Read(int64_t first, int64_t count, std::byte* out) const;

  // This tensor if it is in memory and aligned for its type, else such a copy.
  absl::StatusOr<Tensor> Materialize() const;

  // The same elements under other extents of the same product.
  Tensor Reshaped(IntSpan extents) const;

  // Converted elements, for tensors of modest size. They work on lazy tensors too.
  double Real(int64_t index) const;
  int64_t Integer(int64_t index) const;
  std::vector<double> ToReals() const;
  void ToReals(double* out) const;
  Ints ToIntegers() const;

  // Whether it is plain that it has elements, all of the same bits. A lazy tensor is not read.
  bool IsUniform() const;

  // Same type, extents and bits.
  bool operator==(const Tensor& other) const;

 private:
  ElementType type_ = ElementType::kUnknown;
  Ints extents_;
  int64_t size_ = 0;
  int64_t byte_size_ = 0;
  const std::byte* data_ = nullptr;
  std::shared_ptr<const void> owner_;
  std::shared_ptr<const TensorSource> source_;
};

}  // namespace lowbit
