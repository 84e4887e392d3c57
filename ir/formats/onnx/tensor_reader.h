// Turns TensorProto messages into tensors that view the model's file or its external data.
#pragma once

#include <map>
#include <string>

#include "lowbit/ir/formats/file.h"
#include "lowbit/ir/formats/onnx/messages.h"

namespace lowbit::onnx {

// The sparse tensors of one model may take this much memory once they are dense.
inline constexpr int64_t kMaxSparseBytes = int64_t{1} << 29;

struct NamedTensor {
  absl::string_view name;
  Tensor tensor;
};

class TensorReader {
 public:
  TensorReader(const SharedBytes& file, std::string path, const FileReader& read_file)
      : owner_(file.owner), path_(std::move(path)), read_file_(&read_file) {}

  // Errors name the tensor.
  absl::StatusOr<NamedTensor> Read(Bytes message);
  absl::StatusOr<NamedTensor> ReadSparse(Bytes message);

 private:
  struct Header;

  absl::StatusOr<Tensor> View(const Header& header, Bytes message);
  absl::StatusOr<SharedBytes> ExternalBytes(const Header& header);
  absl::StatusOr<Tensor> Densify(const Tensor& values, Bytes indices_message, IntSpan extents);

  std::shared_ptr<const void> owner_;
  std::string path_;
  const FileReader* read_file_;
  std::map<absl::string_view, SharedBytes> external_files_;
  int64_t sparse_bytes_ = 0;
};

// A tensor of strings. Fails unless their number fits `extents`.
absl::StatusOr<Tensor> StringTensor(IntSpan extents, absl::Span<const std::string> strings);

}  // namespace lowbit::onnx
