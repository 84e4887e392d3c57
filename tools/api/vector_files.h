// One tensor of integers as a file that a test bench reads.
#pragma once

#include <string>

#include "lowbit/ir/formats/file.h"
#include "lowbit/passes/targets/target.h"
#include "lowbit/tools/api/test_vectors.h"

namespace lowbit {

struct TestVector {
  Tensor tensor;
  CodeType word;  // Holds every element.
};

absl::string_view ExtensionOf(DumpFormat format);

// The name of the array in the C header at `path`.
std::string SymbolOf(const std::string& path);

absl::Status SaveVector(const TestVector& vector, const std::string& path, DumpFormat format,
                        const WriteOptions& options);

}  // namespace lowbit
