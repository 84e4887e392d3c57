// NumPy's .npy files, and its .npz archives of them.
#pragma once

#include <string>
#include <vector>

#include "lowbit/ir/formats/file.h"

namespace lowbit {

absl::StatusOr<Tensor> DecodeNpy(const SharedBytes& file);
absl::StatusOr<Tensor> LoadNpy(const std::string& path);

// The names of an archive's arrays, and the array at a position among them.
absl::StatusOr<std::vector<std::string>> ListNpz(const std::string& path);
absl::StatusOr<Tensor> LoadNpz(const std::string& path, size_t position);

// Widens the types that NumPy lacks: small integers to 8 bits, floats to f32.
absl::StatusOr<Tensor> InNumpyType(const Tensor& tensor);

// Saves InNumpyType(tensor).
absl::Status SaveNpy(const Tensor& tensor, const std::string& path,
                     const WriteOptions& options = {});

}  // namespace lowbit
