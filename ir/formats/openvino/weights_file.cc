#include "lowbit/ir/formats/openvino/weights_file.h"

namespace lowbit::openvino {

void WeightsFile::AppendBytes(absl::string_view bytes) {
  if (file_.pieces.empty() || !std::holds_alternative<std::string>(file_.pieces.back())) {
    file_.pieces.emplace_back(std::string());
  }
  absl::StrAppend(&std::get<std::string>(file_.pieces.back()), bytes);
  size_ += std::ssize(bytes);
}

void WeightsFile::Align(int64_t alignment) {
  if (size_ % alignment != 0) AppendBytes(std::string(alignment - size_ % alignment, '\0'));
}

// OpenVINO maps the file and computes on it in place, so tensors are aligned.
int64_t WeightsFile::Add(const Tensor& tensor) {
  constexpr int64_t kLargestSmall = 256;
  constexpr int64_t kCacheLine = 64;
  if (tensor.byte_size() <= kLargestSmall) {
    // OpenVINO cannot read even an empty constant from an empty file.
    std::string bytes(std::max<int64_t>(tensor.byte_size(), 1), '\0');
    tensor.Read(0, tensor.size(), reinterpret_cast<std::byte*>(bytes.data()));
    const auto [entry, is_new] = small_offsets_.try_emplace(std::move(bytes));
    if (is_new) {
      Align(tensor.byte_size() <= 4 ? 4 : 8);
      entry->second = size_;
      AppendBytes(entry->first);
    }
    return entry->second;
  }
  const auto [entry, is_new] = large_offsets_.try_emplace(equals_.NumberOf(tensor));
  if (is_new) {
    Align(kCacheLine);
    entry->second = size_;
    file_.pieces.emplace_back(tensor);
    size_ += tensor.byte_size();
  }
  return entry->second;
}

}  // namespace lowbit::openvino
