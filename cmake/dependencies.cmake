# Each dependency is the host's own target, else an installed package, else a pinned release.
include(FetchContent)

# Further arguments go to FetchContent_Declare.
macro(lowbit_fetch name url sha256)
  message(STATUS "${name} is not installed; fetching ${url}")
  FetchContent_Declare(${name} URL ${url} URL_HASH SHA256=${sha256} ${ARGN})
  FetchContent_MakeAvailable(${name})
endmacro()

macro(lowbit_find_or_fetch name target)
  if(NOT TARGET ${target})
    find_package(${name} CONFIG QUIET)
  endif()
  if(NOT TARGET ${target})
    lowbit_fetch(${name} ${ARGN})
  endif()
endmacro()

# For a library of headers, whose own build is of no use here. `header` lies under `folder`.
function(lowbit_find_or_fetch_headers name target folder header url sha256)
  if(NOT TARGET ${target})
    find_package(${name} CONFIG QUIET)
  endif()
  if(TARGET ${target})
    return()
  endif()
  find_path(LOWBIT_${name}_INCLUDE_DIR ${header})
  set(headers ${LOWBIT_${name}_INCLUDE_DIR})
  if(NOT headers)
    lowbit_fetch(${name} ${url} ${sha256} SOURCE_SUBDIR no-build)
    FetchContent_GetProperties(${name} SOURCE_DIR source)
    set(headers ${source}/${folder})
  endif()
  add_library(${target} INTERFACE IMPORTED)
  target_include_directories(${target} INTERFACE ${headers})
endfunction()

set(CMAKE_POLICY_DEFAULT_CMP0077 NEW)  # Lets the variables below set the options of a dependency.
set(ABSL_ENABLE_INSTALL ${LOWBIT_INSTALL})
set(ABSL_PROPAGATE_CXX_STD ON)
set(BENCHMARK_ENABLE_INSTALL OFF)
set(BENCHMARK_ENABLE_TESTING OFF)
set(INSTALL_GTEST OFF)
set(PUGIXML_INSTALL ${LOWBIT_INSTALL})

find_package(Threads REQUIRED)
lowbit_find_or_fetch(absl absl::status
  https://github.com/abseil/abseil-cpp/releases/download/20240722.0/abseil-cpp-20240722.0.tar.gz
  f50e5ac311a81382da7fa75b97310e4b9006474f9560ac46f54a9967f07d4ae3)
lowbit_find_or_fetch(pugixml pugixml::pugixml
  https://github.com/zeux/pugixml/releases/download/v1.14/pugixml-1.14.tar.gz
  2f10e276870c64b1db6809050a75e11a897a8d7456c4be5c6b2e35a11168a015)
lowbit_find_or_fetch_headers(Eigen3 Eigen3::Eigen . Eigen/Core
  https://gitlab.com/libeigen/eigen/-/archive/3.4.0/eigen-3.4.0.tar.gz
  8586084f71f9bde545ee7fa6d00288b264a2b7ac3607b974e54d13e7162c1c72)
lowbit_find_or_fetch_headers(nlohmann_json nlohmann_json::nlohmann_json include nlohmann/json.hpp
  https://github.com/nlohmann/json/releases/download/v3.11.3/json.tar.xz
  d6c65aca6b1ed68e7a182f4757257b107ae403032760ed6ef121c9d55e81757d)
lowbit_find_or_fetch_headers(protozero protozero::protozero include protozero/pbf_reader.hpp
  https://github.com/mapbox/protozero/archive/refs/tags/v1.7.1.tar.gz
  27e0017d5b3ba06d646a3ec6391d5ccc8500db821be480aefd2e4ddc3de5ff99)

include(${CMAKE_CURRENT_LIST_DIR}/find_minizip.cmake)
set(lowbit_minizip lowbit::minizip)
if(NOT TARGET lowbit::minizip)
  # zlib's own build leaves minizip out, so the files that read an archive become part of lowbit.
  lowbit_fetch(minizip https://github.com/madler/zlib/releases/download/v1.3.1/zlib-1.3.1.tar.gz
    9a93b2b7dfdac77ceba5a558a580e74667dd6fede4585b91eefb60f03b72df23 SOURCE_SUBDIR no-build)
  enable_language(C)
  set(sources adler32.c crc32.c inffast.c inflate.c inftrees.c zutil.c
              contrib/minizip/ioapi.c contrib/minizip/unzip.c)
  list(TRANSFORM sources PREPEND ${minizip_SOURCE_DIR}/)
  add_library(lowbit_minizip OBJECT ${sources})
  target_include_directories(lowbit_minizip SYSTEM PUBLIC
    ${minizip_SOURCE_DIR} ${minizip_SOURCE_DIR}/contrib)
  target_compile_definitions(lowbit_minizip PUBLIC Z_PREFIX)  # A host may have its own zlib.
  set(lowbit_minizip $<BUILD_INTERFACE:lowbit_minizip>)
endif()

if(LOWBIT_BUILD_CLI OR LOWBIT_BUILD_PYTHON)
  lowbit_find_or_fetch_headers(CLI11 CLI11::CLI11 include CLI/CLI.hpp
    https://github.com/CLIUtils/CLI11/archive/refs/tags/v2.4.2.tar.gz
    f2d893a65c3b1324c50d4e682c0cdc021dd0477ae2c048544f39eed6654b699a)
endif()
if(LOWBIT_BUILD_TESTS)
  lowbit_find_or_fetch(GTest GTest::gtest_main
    https://github.com/google/googletest/archive/refs/tags/v1.14.0.tar.gz
    8ad598c73ad796e0d8280b082cebd82a630d73e73cd3c70057938a6501bba5d7)
endif()
if(LOWBIT_BUILD_BENCHMARKS)
  lowbit_find_or_fetch(benchmark benchmark::benchmark
    https://github.com/google/benchmark/archive/refs/tags/v1.8.3.tar.gz
    6bc180a57d23d4d9515519f92b0c83d61b05b5bab188961f36ac7b06b0d9e9ce)
endif()
