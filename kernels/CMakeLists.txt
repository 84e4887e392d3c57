file(GLOB sources CONFIGURE_DEPENDS *.cc)
add_library(lowbit_kernels OBJECT ${sources})
target_include_directories(lowbit_kernels PRIVATE ${PROJECT_BINARY_DIR}/include)
target_link_libraries(lowbit_kernels PRIVATE ${lowbit_abseil} Eigen3::Eigen Threads::Threads)
target_compile_options(lowbit_kernels PRIVATE $<$<CONFIG:Release>:-O3>)
lowbit_compile_by_folder(lowbit_kernels)
target_sources(lowbit PRIVATE $<TARGET_OBJECTS:lowbit_kernels>)

# Compiles isa/ for one instruction set. Its code and its copy of Eigen get namespaces of their own,
# so that the linker cannot give one set's inline functions to another. It is optimised in every
# build type, which also inlines what it uses of the standard library.
function(lowbit_add_instruction_set name)
  set(target lowbit_${name})
  add_library(${target} OBJECT isa/cast_loops.cc isa/map_loops.cc isa/matrix_loops.cc
                               isa/statistics_loops.cc isa/transpose_loops.cc)
  set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE ON)
  target_include_directories(${target} PRIVATE ${PROJECT_BINARY_DIR}/include)
  target_link_libraries(${target} PRIVATE Eigen3::Eigen)
  target_compile_definitions(${target} PRIVATE
    LOWBIT_ISA=${name} Eigen=lowbit_eigen_${name}
    EIGEN_FAST_MATH=0 EIGEN_NO_DEBUG EIGEN_NO_IO EIGEN_DONT_PARALLELIZE)
  # GCC 12 warns of its own AVX-512 intrinsics.
  target_compile_options(${target} PRIVATE
    ${ARGN} -O3 -g0 -ffp-contract=off -fno-trapping-math -fno-math-errno -Wno-ignored-attributes
    "$<$<CXX_COMPILER_ID:GNU>:-Wno-uninitialized;-Wno-maybe-uninitialized>")
  target_sources(lowbit PRIVATE $<TARGET_OBJECTS:${target}>)
endfunction()

lowbit_add_instruction_set(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  lowbit_add_instruction_set(avx2 -mavx2 -mfma)
  lowbit_add_instruction_set(avx512 -mavx512f -mavx512dq -mavx512bw -mavx512vl -mfma)
endif()
