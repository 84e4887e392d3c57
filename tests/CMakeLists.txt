# Optimizing the tests themselves costs far more time than it saves.
add_compile_options($<$<NOT:$<CONFIG:Debug>>:-O0>)
if(NOT CMAKE_DISABLE_PRECOMPILE_HEADERS)
  # Libraries and programs can then share one precompiled header.
  set(CMAKE_POSITION_INDEPENDENT_CODE OFF)
endif()

file(GLOB support CONFIGURE_DEPENDS support/*.cc)
add_library(lowbit_test_support STATIC ${support})
target_link_libraries(lowbit_test_support PUBLIC
  lowbit::lowbit lowbit::testing GTest::gmock
  nlohmann_json::nlohmann_json protozero::protozero pugixml::pugixml)
target_precompile_headers(lowbit_test_support PRIVATE ${lowbit_common_headers} <gtest/gtest.h>)
set_source_files_properties(support/source_path.cc PROPERTIES
  COMPILE_DEFINITIONS LOWBIT_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
lowbit_compile_by_folder(lowbit_test_support)

# One program per folder: tests/ir/ops/*_test.cc become bin/ir_ops_test.
file(GLOB_RECURSE tests CONFIGURE_DEPENDS *_test.cc)
if(NOT TARGET lowbit_cli)
  list(FILTER tests EXCLUDE REGEX /tests/tools/cli/)
endif()
set(programs "")
foreach(source ${tests})
  cmake_path(RELATIVE_PATH source OUTPUT_VARIABLE relative)
  cmake_path(GET relative PARENT_PATH folder)
  string(REPLACE "/" "_" program "${folder}_test")
  if(NOT TARGET ${program})
    add_executable(${program})
    target_link_libraries(${program} PRIVATE lowbit_test_support GTest::gtest_main)
    target_precompile_headers(${program} REUSE_FROM lowbit_test_support)
    add_test(NAME ${program} COMMAND ${program})
    list(APPEND programs ${program})
  endif()
  target_sources(${program} PRIVATE ${source})
endforeach()

# The longest start first, so that the others run beside them.
set_tests_properties(passes_verify_test property_test PROPERTIES COST 100)

if(TARGET tools_cli_test)
  target_sources(tools_cli_test PRIVATE tools/cli/workspace.cc)
  add_dependencies(tools_cli_test lowbit_cli)
endif()

foreach(program ${programs})
  lowbit_compile_by_folder(${program})
endforeach()

if(TARGET lowbit_python)
  add_test(NAME python_test COMMAND ${lowbit_python_command} -m pytest -q -p no:cacheprovider
           ${CMAKE_CURRENT_SOURCE_DIR}/tools/python)
  set_tests_properties(python_test PROPERTIES ENVIRONMENT ORT_DISABLE_TELEMETRY=1)
endif()

if(TARGET lowbit_python AND TARGET lowbit_cli)
  add_test(NAME runtimes_test COMMAND ${lowbit_python_command} -m pytest -q -p no:cacheprovider
           ${CMAKE_CURRENT_SOURCE_DIR}/runtimes)
  set_tests_properties(runtimes_test PROPERTIES ENVIRONMENT LOWBIT=$<TARGET_FILE:lowbit_cli>)
endif()
