add_executable(lowbit_cli commands.cc main.cc monitor.cc)
set_target_properties(lowbit_cli PROPERTIES OUTPUT_NAME lowbit)
target_link_libraries(lowbit_cli PRIVATE lowbit CLI11::CLI11)
target_compile_options(lowbit_cli PRIVATE ${lowbit_quick_compile})
lowbit_link_statically(lowbit_cli)
lowbit_compile_by_folder(lowbit_cli)

# The parser is most of the code here, and runs once.
set_source_files_properties(main.cc PROPERTIES
  COMPILE_DEFINITIONS LOWBIT_VERSION="${PROJECT_VERSION}"
  COMPILE_OPTIONS $<$<NOT:$<CONFIG:Debug>>:-Os>)
