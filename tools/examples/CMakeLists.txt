foreach(example build_graph lower_file custom_op)
  add_executable(example_${example} ${example}.cc)
  target_link_libraries(example_${example} PRIVATE lowbit::lowbit)
endforeach()
target_link_libraries(example_custom_op PRIVATE lowbit::testing)

add_test(NAME example_build_graph COMMAND example_build_graph)
set_tests_properties(example_build_graph PROPERTIES PASS_REGULAR_EXPRESSION "Integer: 1 of 1")
add_test(NAME example_lower_file
         COMMAND example_lower_file ${PROJECT_SOURCE_DIR}/tools/demo/fashion_cnn.onnx int.onnx)
add_test(NAME example_custom_op
         COMMAND example_custom_op ${CMAKE_CURRENT_SOURCE_DIR}/custom_op.lowbit)

if(TARGET lowbit_cli)
  add_test(NAME example_custom_op_model COMMAND lowbit_cli convert
           ${CMAKE_CURRENT_SOURCE_DIR}/custom_op_model.lowbit -o custom.onnx)
  add_test(NAME example_custom_op_onnx COMMAND example_custom_op custom.onnx custom-int.onnx)
  set_tests_properties(example_custom_op_model PROPERTIES FIXTURES_SETUP custom_op)
  set_tests_properties(example_custom_op_onnx PROPERTIES FIXTURES_REQUIRED custom_op
                       PASS_REGULAR_EXPRESSION "i32 +9.*Integer: 1 of 1.*Verification passed")
endif()
