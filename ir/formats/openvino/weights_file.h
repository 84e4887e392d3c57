// The .bin file of an IR that is being written.
#pragma once

#include <string>

#include "absl/container/flat_hash_map.h"
#include "lowbit/ir/formats/equal_tensors.h"
#include "lowbit/ir/formats/file.h"

namespace lowbit::openvino {

class WeightsFile {
 public:
  explicit WeightsFile(std::string path) : file_{.path = std::move(path)} {}

  // Returns the tensor's offset. Equal tensors share one. The tensor must outlive this object.
  int64_t Add(const Tensor& tensor);

  FileContents Finish() && { return std::move(file_); }

 private:
  void AppendBytes(absl::string_view bytes);
  void Align(int64_t alignment);

  FileContents file_;
  int64_t size_ = 0;
  absl::flat_hash_map<std::string, int64_t> small_offsets_;
  absl::flat_hash_map<int, int64_t> large_offsets_;  // By the number that equal tensors share.
  EqualTensors equals_;
};

}  // namespace lowbit::openvino
