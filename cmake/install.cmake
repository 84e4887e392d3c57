include(CMakePackageConfigHelpers)

# The public headers are these and what they include.
file(GLOB pending RELATIVE ${PROJECT_SOURCE_DIR} ir/ops/*.h tools/testing/*.h)
list(APPEND pending tools/api/lowbit.h ir/builder.h ir/verifier.h ir/formats/npy.h
     ir/formats/onnx/onnx.h ir/formats/text/text.h)
set(public_headers "")
while(pending)
  list(POP_FRONT pending header)
  if(NOT header IN_LIST public_headers)
    list(APPEND public_headers ${header})
    file(STRINGS ${header} includes REGEX "^#include \"lowbit/")
    list(TRANSFORM includes REPLACE "^#include \"lowbit/([^\"]+)\".*" "\\1")
    list(APPEND pending ${includes})
  endif()
endwhile()
list(REMOVE_ITEM public_headers tools/api/lowbit.h)

install(FILES tools/api/lowbit.h DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/lowbit)
foreach(header ${public_headers})
  cmake_path(GET header PARENT_PATH folder)
  install(FILES ${header} DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/lowbit/${folder})
endforeach()

install(TARGETS lowbit lowbit_testing EXPORT lowbit INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
set_target_properties(lowbit PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
if(LOWBIT_BUILD_CLI)
  install(TARGETS lowbit_cli)
  file(RELATIVE_PATH libraries ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
  set_target_properties(lowbit_cli PROPERTIES
    INSTALL_RPATH_USE_LINK_PATH ON INSTALL_RPATH $<$<BOOL:${BUILD_SHARED_LIBS}>:$ORIGIN/${libraries}>)
endif()

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/lowbit)
install(EXPORT lowbit NAMESPACE lowbit:: FILE lowbit-targets.cmake DESTINATION ${package_dir})
write_basic_package_version_file(lowbit-config-version.cmake COMPATIBILITY SameMinorVersion)
install(FILES cmake/lowbit-config.cmake cmake/find_minizip.cmake
        ${PROJECT_BINARY_DIR}/lowbit-config-version.cmake DESTINATION ${package_dir})
