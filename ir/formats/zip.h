// Reading zip archives, as far as NumPy's .npz files need it.
#pragma once

#include <string>
#include <vector>

#include "lowbit/ir/formats/file.h"

namespace lowbit {

struct ZipEntry {
  std::string name;
  SharedBytes stored;
  bool deflated = false;
  uint64_t size = 0;  // Once extracted.
  uint32_t crc = 0;

  // Fails unless the size and the checksum are right.
  absl::StatusOr<SharedBytes> Extract() const;
};

absl::StatusOr<std::vector<ZipEntry>> ListZip(const SharedBytes& file);

}  // namespace lowbit
