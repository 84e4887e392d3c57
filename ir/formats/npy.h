// NumPy's .npy format.
#pragma once

#include <string>

#include "lowbit/ir/formats/file.h"

namespace lowbit {

absl::StatusOr<Tensor> DecodeNpy(const SharedBytes& file);
absl::StatusOr<Tensor> LoadNpy(const std::string& path);

// Widens the types that NumPy lacks: small integers to 8 bits, floats to f32.
absl::StatusOr<Tensor> InNumpyType(const Tensor& tensor);

// Saves InNumpyType(tensor).
absl::Status SaveNpy(const Tensor& tensor, const std::string& path,
                     const WriteOptions& options = {});

}  // namespace lowbit
