#include "lowbit/ir/formats/npy.h"
#include "lowbit/ir/formats/zip.h"
#include "lowbit/tests/fuzz/checks.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const auto tensor = lowbit::DecodeNpy({.bytes = lowbit::AsText(data, size)});
  if (tensor.ok()) tensor->Materialize().IgnoreError();
  const auto entries = lowbit::ListZip({.bytes = lowbit::AsText(data, size)});
  for (const lowbit::ZipEntry& entry : entries.value_or(std::vector<lowbit::ZipEntry>())) {
    entry.Extract().IgnoreError();
  }
  return 0;
}
