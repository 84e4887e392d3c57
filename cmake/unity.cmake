# Most of a file's compile time goes into templates that its neighbours instantiate too, so the files
# of one folder compile as one unit. Unlike batches of a fixed size, these units do not shift when a
# file is added: a private name can only clash with one in its own folder.

# A file that is edited after this mark compiles alone from the next configuration on.
set(lowbit_unity_mark ${PROJECT_BINARY_DIR}/unity-mark)
if(NOT EXISTS ${lowbit_unity_mark})
  file(TOUCH ${lowbit_unity_mark})
endif()

# Call this after `target` has all its sources.
function(lowbit_compile_by_folder target)
  set_target_properties(${target} PROPERTIES
    UNITY_BUILD ${LOWBIT_UNITY_BUILD} UNITY_BUILD_MODE GROUP
    UNITY_BUILD_CODE_BEFORE_INCLUDE "// NOLINTNEXTLINE(bugprone-suspicious-include)")
  get_target_property(sources ${target} SOURCES)
  list(FILTER sources INCLUDE REGEX "\\.cc$")
  foreach(source ${sources})
    cmake_path(ABSOLUTE_PATH source)
    if(${lowbit_unity_mark} IS_NEWER_THAN ${source})
      cmake_path(GET source PARENT_PATH folder)
      cmake_path(RELATIVE_PATH folder BASE_DIRECTORY ${PROJECT_SOURCE_DIR})
      string(REGEX REPLACE "^passes/lowering/.*" passes/lowering folder ${folder})  # Its stages are small.
      string(MAKE_C_IDENTIFIER ${folder} group)
      set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
    endif()
  endforeach()
endfunction()
