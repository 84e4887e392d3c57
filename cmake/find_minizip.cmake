# Defines lowbit::minizip if zlib's minizip is installed. It comes with no CMake package.
find_package(ZLIB QUIET)
find_path(LOWBIT_minizip_INCLUDE_DIR minizip/unzip.h)
find_library(LOWBIT_minizip_LIBRARY minizip)
if(ZLIB_FOUND AND LOWBIT_minizip_INCLUDE_DIR AND LOWBIT_minizip_LIBRARY
   AND NOT TARGET lowbit::minizip)
  add_library(lowbit::minizip UNKNOWN IMPORTED)
  set_target_properties(lowbit::minizip PROPERTIES IMPORTED_LOCATION ${LOWBIT_minizip_LIBRARY})
  target_include_directories(lowbit::minizip INTERFACE ${LOWBIT_minizip_INCLUDE_DIR})
  target_link_libraries(lowbit::minizip INTERFACE ZLIB::ZLIB)
endif()
