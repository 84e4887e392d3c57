include(CMakePackageConfigHelpers)

# tools/check_includes.py sees to it that these include no others.
file(STRINGS cmake/public_headers.txt public_headers)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS cmake/public_headers.txt)
install(FILES tools/api/lowbit.h tools/api/rules.h DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/lowbit)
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
