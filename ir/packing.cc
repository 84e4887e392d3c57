#include "lowbit/ir/packing.h"

#include <algorithm>
#include <cstring>
#include <functional>

namespace lowbit {
namespace {

using ReadElements = std::function<void(int64_t first, int64_t count, std::byte* out)>;

class FunctionSource final : public TensorSource {
 public:
  FunctionSource(ReadElements read, int64_t grain) : read_(std::move(read)), grain_(grain) {}

  void Read(int64_t first, int64_t count, std::byte* out) const override {
    read_(first, count, out);
  }
  int64_t grain() const override { return grain_; }

 private:
  ReadElements read_;
  int64_t grain_;
};

Tensor Computed(ElementType type, IntSpan extents, ReadElements read, int64_t grain = 1) {
  return Tensor::Lazy(type, extents, std::make_shared<FunctionSource>(std::move(read), grain));
}

}  // namespace

Tensor Reinterpreted(const Tensor& tensor, ElementType type, IntSpan extents) {
  if (!tensor.source()) {
    return *Tensor::View(type, extents, absl::MakeSpan(tensor.data(), tensor.byte_size()),
                         std::make_shared<Tensor>(tensor));
  }
  const int from = BitWidth(tensor.element());
  const int to = BitWidth(type);
  const auto read = [=](int64_t first, int64_t count, std::byte* out) {
    const int64_t start = first * to / from;
    tensor.Read(start, std::min(ByteSize(type, count) * 8 / from, tensor.size() - start), out);
  };
  return Computed(type, extents, read, std::max<int64_t>(tensor.source()->grain() * from / to, 1));
}

Tensor WithRowLength(const Tensor& codes, int64_t length) {
  Ints extents = codes.extents();
  const int64_t stride = std::exchange(extents.back(), length);
  if (stride == length) return codes;
  const ElementType type = codes.element();
  return Computed(type, extents, [=](int64_t first, int64_t count, std::byte* out) {
    std::memset(out, 0, ByteSize(type, count));
    // All the rows that it touches, from a multiple of 4 on, which starts a byte.
    const int64_t start = first / length * stride / 4 * 4;
    const int64_t end = ((first + count - 1) / length + 1) * stride;
    std::vector<std::byte> rows(ByteSize(type, end - start));
    codes.Read(start, end - start, rows.data());
    for (int64_t i = 0; i < count; ++i) {
      const auto [row, column] = std::div(first + i, length);
      if (column >= stride) continue;
      StoreInteger(type, out, i, LoadInteger(type, rows.data(), row * stride + column - start));
    }
  });
}

Tensor WithHalvesSwapped(const Tensor& codes) {
  return Computed(codes.element(), codes.extents(),
                  [=](int64_t first, int64_t count, std::byte* out) {
                    codes.Read(first, std::min(count + count % 2, codes.size() - first), out);
                    std::transform(out, out + (count + 1) / 2, out,
                                   [](std::byte x) { return x << 4 | x >> 4; });
                  });
}

Tensor Repeated(const Tensor& single, IntSpan extents) {
  // Eight elements of any type fill whole bytes.
  constexpr int64_t kRun = 8;
  const ElementType type = single.element();
  const Tensor run = Tensor::FromReals(type, {kRun}, std::vector<double>(kRun, single.Real(0)));
  return Computed(type, extents, [=](int64_t /*first*/, int64_t count, std::byte* out) {
    const int64_t size = ByteSize(type, count);
    int64_t done = std::min(size, run.byte_size());
    std::memcpy(out, run.data(), done);
    for (; done < size; done *= 2) std::memcpy(out + done, out, std::min(done, size - done));
  });
}

Tensor LevelsOf(ElementType type) {
  std::vector<double> values(size_t{1} << BitWidth(type));
  for (size_t i = 0; i < values.size(); ++i) {
    const auto bits = static_cast<std::byte>(i);
    values[i] = LoadReal(type, &bits, 0);
  }
  return Tensor::FromReals(ElementType::kF32, {std::ssize(values)}, values);
}

}  // namespace lowbit
