#include "lowbit/passes/targets/target.h"
#include "lowbit/tests/fuzz/checks.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  lowbit::ParseTarget(lowbit::AsText(data, size)).IgnoreError();
  return 0;
}
