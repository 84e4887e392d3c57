#include "lowbit/ir/formats/npy.h"
#include "lowbit/tests/fuzz/checks.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const auto tensor = lowbit::DecodeNpy({.bytes = lowbit::AsText(data, size)});
  if (tensor.ok()) tensor->Materialize().IgnoreError();
  return 0;
}
