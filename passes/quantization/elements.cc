#include "lowbit/passes/quantization/elements.h"

#include <cmath>

#include "lowbit/kernels/converter.h"

namespace lowbit {
namespace {

constexpr int64_t kScanChunk = 1 << 12;

int64_t ChunkOf(const Tensor& tensor) {
  // Eight elements fill whole bytes, whatever their type.
  const int64_t grain = tensor.source() ? tensor.source()->grain() : 1;
  const int64_t unit = grain % 8 == 0 ? grain : 8 * grain;
  return std::max(unit, kScanChunk / unit * unit);
}

// The bytes of `count` elements from `first` on, in place or in `buffer`.
const std::byte* BytesOf(const Tensor& tensor, int64_t first, int64_t count,
                         std::vector<std::byte>& buffer) {
  if (!tensor.source()) return tensor.data() + ByteSize(tensor.element(), first);
  buffer.resize(ByteSize(tensor.element(), count));
  tensor.Read(first, count, buffer.data());
  return buffer.data();
}

// Most weights are bytes, and every CPU compares 16 unsigned ones at once.
Interval HullOfBytes(const Tensor& tensor) {
  const uint8_t offset = IsSigned(tensor.element()) ? 128 : 0;
  const int64_t chunk = ChunkOf(tensor);
  std::vector<std::byte> buffer;
  uint8_t low = 255;
  uint8_t high = 0;
  for (int64_t first = 0; first < tensor.size() && (low > 0 || high < 255); first += chunk) {
    const int64_t count = std::min(chunk, tensor.size() - first);
    const std::byte* bytes = BytesOf(tensor, first, count, buffer);
    for (int64_t i = 0; i < count; ++i) {
      const uint8_t value = static_cast<uint8_t>(bytes[i]) ^ offset;
      low = value < low ? value : low;
      high = value > high ? value : high;
    }
  }
  return {static_cast<double>(low - offset), static_cast<double>(high - offset)};
}

}  // namespace

bool HoldsNumbers(const Tensor& tensor) {
  const ElementType type = tensor.element();
  return IsFloat(type) || IsInteger(type) || type == ElementType::kBool;
}

Interval HullOf(const Tensor& tensor) {
  if (tensor.size() == 0) return kNoNumber;
  if (tensor.size() == 1) return Hull(kNoNumber, tensor.Real(0));
  if (IsInteger(tensor.element()) && BitWidth(tensor.element()) == 8) return HullOfBytes(tensor);
  Interval result = kNoNumber;
  RealReader reader(tensor);
  for (auto values = reader.Next(); !values.empty(); values = reader.Next()) {
    result = Hull(result, HullOf(values));
  }
  return result;
}

Interval HullOf(absl::Span<const double> values) {
  Interval hull = kNoNumber;
  SupportedLoops()->widen_bounds(values.data(), std::ssize(values), hull.low, hull.high);
  return hull;
}

bool AreWhole(absl::Span<const double> values) {
  return std::ranges::all_of(values,
                             [](double x) { return std::isfinite(x) && x == std::rint(x); });
}

void ReadReals(const Tensor& tensor, int64_t first, int64_t count, std::vector<double>& reals) {
  std::vector<std::byte> buffer;
  reals.resize(count);
  if (count == 0) return;
  const Converter convert(*SupportedLoops(), tensor.element(), ElementType::kF64);
  convert(BytesOf(tensor, first, count, buffer), 0, reinterpret_cast<std::byte*>(reals.data()), 0,
          count);
}

absl::Span<const double> RealReader::Next(int64_t most) {
  if (left_.empty() && read_ < tensor_.size()) {
    ReadReals(tensor_, read_, std::min(ChunkOf(tensor_), tensor_.size() - read_), reals_);
    read_ += std::ssize(reals_);
    left_ = reals_;
  }
  const absl::Span<const double> result = left_.subspan(0, most);
  left_.remove_prefix(result.size());
  return result;
}

std::optional<Interval> ScanCodes(const Tensor& tensor) {
  const ElementType type = tensor.element();
  if (tensor.size() == 0 || !(IsInteger(type) || IsFloat(type))) return std::nullopt;
  if (IsInteger(type)) return HullOf(tensor);
  RealReader reader(tensor);
  Interval range = kNoNumber;
  for (auto values = reader.Next(); !values.empty(); values = reader.Next()) {
    if (!AreWhole(values)) return std::nullopt;
    range = Hull(range, HullOf(values));
  }
  return range;
}

}  // namespace lowbit
