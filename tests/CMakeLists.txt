include(GoogleTest)

# Tests spend their time in the library, and would spend far more in the optimiser. They share
# precompiled headers, so programs and libraries need the same flags.
add_compile_options(-fPIC $<$<CONFIG:Release>:-O1>)
if(HEADRACE_SANITIZE)
  add_compile_definitions(HEADRACE_SANITIZED)
endif()

# Each folder with a CMakeLists.txt is one suite.
file(GLOB suites CONFIGURE_DEPENDS */CMakeLists.txt)
foreach(suite IN LISTS suites)
  cmake_path(GET suite PARENT_PATH folder)
  add_subdirectory(${folder})
  get_directory_property(children DIRECTORY ${folder} SUBDIRECTORIES)
  foreach(directory IN LISTS folder children)
    get_directory_property(added DIRECTORY ${directory} BUILDSYSTEM_TARGETS)
    list(APPEND targets ${added})
  endforeach()
endforeach()

# With Clang, two simulated libraries that are opened apart share their singletons only if the
# program has loaded the core already.
if(CMAKE_CXX_COMPILER_ID MATCHES "Clang")
  foreach(program comm_test no_nccl_test shard_test)
    target_link_libraries(${program} PRIVATE sim_core)
  endforeach()
endif()

target_precompile_headers(test_support PRIVATE ${HEADRACE_COMMON_HEADERS} <gtest/gtest.h>)
list(FILTER targets INCLUDE REGEX "_test$|_suite$|_on_threads$")
list(REMOVE_ITEM targets mpi_test)  # MPI brings flags of its own
foreach(target IN LISTS targets)
  target_precompile_headers(${target} REUSE_FROM test_support)
endforeach()
