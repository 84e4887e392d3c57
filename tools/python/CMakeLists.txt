find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

# The whole package is put together in the build folder, where it can be imported.
set(package ${PROJECT_BINARY_DIR}/python/lowbit)
foreach(file __init__.py _decorators.py)
  configure_file(lowbit/${file} ${package}/${file} COPYONLY)
endforeach()

nanobind_add_module(lowbit_python NB_SUPPRESS_WARNINGS
  attributes.cc builder_classes.cc call.cc convert.cc extensions.cc graph_classes.cc module.cc
  report_classes.cc)
set_target_properties(lowbit_python PROPERTIES
  OUTPUT_NAME _lowbit LIBRARY_OUTPUT_DIRECTORY ${package} INSTALL_RPATH_USE_LINK_PATH ON)
target_compile_definitions(lowbit_python PRIVATE LOWBIT_VERSION="${PROJECT_VERSION}")
target_link_libraries(lowbit_python PRIVATE lowbit lowbit_testing)
lowbit_compile_by_folder(lowbit_python)
# Other modules in the process bring their own Abseil and Eigen.
target_link_options(lowbit_python PRIVATE $<$<PLATFORM_ID:Linux>:LINKER:--exclude-libs,ALL>)

nanobind_add_stub(lowbit_python_stub MODULE _lowbit OUTPUT ${package}/_lowbit.pyi
  MARKER_FILE ${package}/py.typed PYTHON_PATH ${package} DEPENDS lowbit_python)

set(lowbit_python_command ${CMAKE_COMMAND} -E env PYTHONPATH=${PROJECT_BINARY_DIR}/python
    ${Python_EXECUTABLE} -B CACHE INTERNAL "Runs a Python that can import this build")

if(SKBUILD)
  set_target_properties(lowbit_cli PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
  install(TARGETS lowbit_python LIBRARY DESTINATION lowbit)
  install(FILES ${package}/_lowbit.pyi ${package}/py.typed DESTINATION lowbit)
  install(TARGETS lowbit_cli RUNTIME DESTINATION ${SKBUILD_SCRIPTS_DIR})
endif()
