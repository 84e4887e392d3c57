cmake_minimum_required(VERSION 3.22...3.31)
project(lowbit VERSION 0.1.0 LANGUAGES CXX
        DESCRIPTION "Finds the integer graph inside a fake-quantized neural network")

option(LOWBIT_BUILD_CLI "Build the lowbit program" ${PROJECT_IS_TOP_LEVEL})
option(LOWBIT_BUILD_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(LOWBIT_BUILD_EXAMPLES "Build the examples" ${LOWBIT_BUILD_TESTS})
option(LOWBIT_BUILD_BENCHMARKS "Build the benchmarks" OFF)
option(LOWBIT_BUILD_FUZZERS "Build the libFuzzer targets (needs clang)" OFF)
option(LOWBIT_BUILD_PYTHON "Build the Python module" OFF)
option(LOWBIT_INSTALL "Add the install rules" ${PROJECT_IS_TOP_LEVEL})
option(LOWBIT_UNITY_BUILD "Compile the files of each folder as one unit" ON)
set(LOWBIT_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined or thread")

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()

# Settings here and in the included files hold for this folder only, so a host sees none of them.
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
include(GNUInstallDirs)
include(cmake/dependencies.cmake)
include(cmake/flags.cmake)
include(cmake/static_link.cmake)
include(cmake/unity.cmake)

# Includes read "lowbit/ir/graph.h" here as they do when installed.
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/include/lowbit)
foreach(path ir kernels passes tools tests bench tools/api/lowbit.h tools/api/rules.h)
  cmake_path(GET path FILENAME name)
  file(CREATE_LINK ${PROJECT_SOURCE_DIR}/${path} ${PROJECT_BINARY_DIR}/include/lowbit/${name}
       SYMBOLIC)
endforeach()

file(GLOB_RECURSE sources CONFIGURE_DEPENDS ir/*.cc passes/*.cc tools/api/*.cc)
add_library(lowbit ${sources})
add_library(lowbit::lowbit ALIAS lowbit)
set_target_properties(lowbit PROPERTIES
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR}
  DEFINE_SYMBOL "")
target_compile_features(lowbit PUBLIC cxx_std_20)
target_include_directories(lowbit PUBLIC $<BUILD_INTERFACE:${PROJECT_BINARY_DIR}/include>)
set(lowbit_abseil absl::flat_hash_map absl::flat_hash_set absl::function_ref absl::inlined_vector
                  absl::span absl::status absl::statusor absl::str_format absl::strings)
target_link_libraries(lowbit
  PUBLIC ${lowbit_abseil}
  PRIVATE pugixml::pugixml ${lowbit_minizip} Threads::Threads
          $<BUILD_INTERFACE:nlohmann_json::nlohmann_json> $<BUILD_INTERFACE:protozero::protozero>)
target_compile_options(lowbit PRIVATE ${lowbit_quick_compile})
target_precompile_headers(lowbit PRIVATE ${lowbit_common_headers})
lowbit_compile_by_folder(lowbit)
add_subdirectory(kernels)
add_subdirectory(passes/targets)

file(GLOB sources CONFIGURE_DEPENDS tools/testing/*.cc)
add_library(lowbit_testing STATIC ${sources})
add_library(lowbit::testing ALIAS lowbit_testing)
set_target_properties(lowbit_testing PROPERTIES EXPORT_NAME testing)
target_link_libraries(lowbit_testing PUBLIC lowbit)
target_compile_options(lowbit_testing PRIVATE ${lowbit_quick_compile})
lowbit_compile_by_folder(lowbit_testing)
if(NOT LOWBIT_INSTALL)
  set_target_properties(lowbit_testing PROPERTIES EXCLUDE_FROM_ALL ON)
endif()

if(LOWBIT_BUILD_TESTS)
  enable_testing()
endif()

function(lowbit_add_folder folder wanted)
  if(wanted)
    add_subdirectory(${folder})
  endif()
endfunction()
lowbit_add_folder(tools/cli ${LOWBIT_BUILD_CLI})
lowbit_add_folder(tools/examples ${LOWBIT_BUILD_EXAMPLES})
lowbit_add_folder(tools/python ${LOWBIT_BUILD_PYTHON})
lowbit_add_folder(tests ${LOWBIT_BUILD_TESTS})
lowbit_add_folder(tests/fuzz ${LOWBIT_BUILD_FUZZERS})
lowbit_add_folder(bench ${LOWBIT_BUILD_BENCHMARKS})

if(LOWBIT_INSTALL)
  include(cmake/install.cmake)
endif()
