#include "lowbit/ir/formats/equal_tensors.h"

#include <algorithm>
#include <array>

#include "absl/hash/hash.h"

namespace lowbit {
namespace {

// Of elements [first, end), where `first` starts a byte.
size_t HashOf(const Tensor& tensor, int64_t first, int64_t end, size_t hash) {
  constexpr int64_t kChunk = 1024;
  std::array<char, kChunk * 16> bytes;  // NOLINT(*-member-init): Read fills what is used.
  for (; first < end; first += kChunk) {
    const int64_t count = std::min(kChunk, end - first);
    tensor.Read(first, count, reinterpret_cast<std::byte*>(bytes.data()));
    // The last byte of a packed type may be only partly set.
    hash =
        absl::HashOf(hash, absl::string_view(bytes.data(), count * BitWidth(tensor.element()) / 8));
  }
  return hash;
}

}  // namespace

int EqualTensors::NumberOf(const Tensor& tensor) {
  constexpr int64_t kSampleSize = 64;
  if (tensor.element() == ElementType::kString) return count_++;
  const int64_t size = tensor.size();
  const int64_t middle = size <= kSampleSize ? 0 : size / 16 * 8;
  size_t hash = absl::HashOf(tensor.element(), tensor.extents());
  for (const bool whole : {false, true}) {
    hash = whole ? HashOf(tensor, 0, size, hash + 1)
                 : HashOf(tensor, middle, std::min(size, middle + kSampleSize), hash);
    const auto [entry, is_new] = known_.try_emplace(hash, &tensor, count_);
    if (is_new) break;
    if (*entry->second.first == tensor) return entry->second.second;
  }
  return count_++;
}

}  // namespace lowbit
