include(CMakeFindDependencyMacro)
find_dependency(absl CONFIG)
find_dependency(pugixml CONFIG)
find_dependency(Threads)
include(${CMAKE_CURRENT_LIST_DIR}/find_minizip.cmake)

include(${CMAKE_CURRENT_LIST_DIR}/lowbit-targets.cmake)
