# Loading Abseil's many shared libraries and libstdc++ takes longer than lowering a small model.
include(CheckLinkerFlag)

# The archives that lie beside a shared library target and match `pattern`.
function(lowbit_archives_beside result target pattern)
  set(${result} "" PARENT_SCOPE)
  if(NOT TARGET ${target})
    return()
  endif()
  get_target_property(imported ${target} IMPORTED)
  get_target_property(type ${target} TYPE)
  if(imported AND type MATCHES "SHARED|UNKNOWN")
    get_target_property(location ${target} LOCATION)
    cmake_path(GET location PARENT_PATH folder)
    file(GLOB archives ${folder}/${pattern})
    set(${result} ${archives} PARENT_SCOPE)
  endif()
endfunction()

# Call this after linking `program` to lowbit. The archives then come before the shared libraries,
# which are left with nothing to provide and are dropped.
function(lowbit_link_statically program)
  if(BUILD_SHARED_LIBS OR LOWBIT_SANITIZE OR NOT CMAKE_SYSTEM_NAME STREQUAL Linux)
    return()
  endif()
  lowbit_archives_beside(abseil absl::status libabsl_*.a)
  lowbit_archives_beside(pugixml pugixml::shared libpugixml.a)
  lowbit_archives_beside(minizip lowbit::minizip libminizip.a)
  lowbit_archives_beside(zlib ZLIB::ZLIB libz.a)
  target_link_libraries(${program} PRIVATE
    -Wl,--start-group ${abseil} ${pugixml} ${minizip} ${zlib} -Wl,--end-group)
  target_link_options(${program} PRIVATE LINKER:--as-needed LINKER:--gc-sections)

  # A shared Abseil would bring a second C++ runtime with it.
  get_target_property(abseil_type absl::status TYPE)
  check_linker_flag(CXX "-static-libstdc++;-static-libgcc" LOWBIT_HAVE_STATIC_RUNTIME)
  if(LOWBIT_HAVE_STATIC_RUNTIME AND (abseil OR abseil_type STREQUAL STATIC_LIBRARY))
    target_link_options(${program} PRIVATE -static-libstdc++ -static-libgcc)
  endif()
endfunction()
