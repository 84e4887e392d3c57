# Without contraction, results are the same bits on every CPU.
add_compile_options(-ffp-contract=off -fno-semantic-interposition)

# Only kernels/ gains from -O3, and asks for it.
string(REPLACE -O3 -O2 CMAKE_CXX_FLAGS_RELEASE "${CMAKE_CXX_FLAGS_RELEASE}")
# The rest also does without three optimizations that cost GCC more time than they gain.
set(lowbit_quick_compile
  "$<$<CXX_COMPILER_ID:GNU>:-fno-inline-functions;-fno-ipa-icf;-fno-schedule-insns2>")
# GCC would collect garbage many times in a large unit, and find little.
add_compile_options($<$<CXX_COMPILER_ID:GNU>:--param=ggc-min-heapsize=524288>)

if(PROJECT_IS_TOP_LEVEL)
  add_compile_options(-Wall -Wextra -Wno-missing-field-initializers)
  # GCC warns whenever an absl::InlinedVector copies its unused storage. Clang still checks ours.
  add_compile_options("$<$<CXX_COMPILER_ID:GNU>:-Wno-uninitialized;-Wno-maybe-uninitialized>")
endif()

# Precompiled headers shorten a cold build, but defeat a compiler cache.
if(CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_DISABLE_PRECOMPILE_HEADERS ON)
endif()
set(lowbit_common_headers
  <algorithm> <cmath> <functional> <map> <memory> <optional> <string> <variant> <vector>
  <absl/container/flat_hash_map.h> <absl/container/inlined_vector.h> <absl/status/statusor.h>
  <absl/strings/str_cat.h> <absl/strings/str_format.h>)

if(LOWBIT_SANITIZE)
  add_compile_options(-fsanitize=${LOWBIT_SANITIZE} -fno-sanitize-recover=all
                      -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${LOWBIT_SANITIZE})
endif()

if(LOWBIT_BUILD_FUZZERS)
  add_compile_options(-fsanitize=fuzzer-no-link)
  add_link_options(-fsanitize=fuzzer-no-link)
endif()
