# Simulated runtimes, and the back ends' tests on them. A back end finds one as it would find the
# real one, by name, so the library has no hook for it.
#
# Each folder with a CMakeLists.txt is a vendor, named as its back end is. It builds its libraries
# on sim_core, describes itself in vendor.cpp, and lists its tests with headrace_test_on_sim.

# The simulator stands in for a GPU, so it is optimized even in a sanitizer's build.
add_library(sim_options INTERFACE)
target_include_directories(sim_options INTERFACE ..)
target_compile_options(sim_options INTERFACE -O2 -fno-strict-aliasing)
# ThreadSanitizer sees a race where the loader frees a detached thread's variables of a library
# that was opened at run time. With this model there are none to free.
target_compile_options(sim_options INTERFACE -ftls-model=initial-exec)
target_link_libraries(sim_options INTERFACE headrace_internal Threads::Threads)

# Shared, so that one test program can steer whichever runtime it comes to load.
add_library(sim_core SHARED core/captures.cpp core/engine.cpp core/framework.cpp core/graphs.cpp
  core/memory.cpp core/network.cpp core/queues.cpp core/replay.cpp core/rules.cpp
  core/user_objects.cpp)
target_link_libraries(sim_core PRIVATE sim_options)

add_library(sim_kernels OBJECT gpu/blocks.cpp gpu/launch.cpp)
target_link_libraries(sim_kernels PRIVATE sim_options)

add_library(sim_nccl_objects OBJECT
  nccl/arithmetic.cpp nccl/communicator.cpp nccl/api.cpp nccl/world.cpp)
target_link_libraries(sim_nccl_objects PRIVATE sim_options)

add_library(sim_vendors OBJECT vendor.cpp)
target_link_libraries(sim_vendors PUBLIC test_support sim_core)

# For any vendor: HEADRACE_TEST_DEVICE chooses.
add_executable(sim_test checkpoint_test.cpp group_test.cpp program_test.cpp runtime_test.cpp
  snapshot_buffer_test.cpp)
target_link_libraries(sim_test PRIVATE comm_on_threads sim_vendors)

# headrace_test_on_sim(NAME ENVIRONMENT COMMAND...), in a vendor's folder, whose name is the test's
# device and label. The folders in `sim_library_dirs` are searched for libraries.
function(headrace_test_on_sim name environment)
  cmake_path(GET CMAKE_CURRENT_SOURCE_DIR FILENAME vendor)
  list(TRANSFORM sim_library_dirs PREPEND LD_LIBRARY_PATH=path_list_prepend: OUTPUT_VARIABLE changes)
  # ThreadSanitizer would sleep for a second at the end of each child.
  list(APPEND changes TSAN_OPTIONS=path_list_append:atexit_sleep_ms=0)
  # A test that makes the kernels fail to load would otherwise compile them, if there is an NVRTC.
  list(APPEND changes HEADRACE_NVRTC=set:/dev/null)
  add_test(NAME ${name} COMMAND ${ARGN})
  set_tests_properties(${name} PROPERTIES LABELS ${vendor}
    ENVIRONMENT "HEADRACE_TEST_DEVICE=${vendor};${environment}"
    ENVIRONMENT_MODIFICATION "${changes}")
endfunction()

file(GLOB vendors CONFIGURE_DEPENDS */CMakeLists.txt)
foreach(vendor IN LISTS vendors)
  cmake_path(GET vendor PARENT_PATH folder)
  target_sources(sim_vendors PRIVATE ${folder}/vendor.cpp)
  add_subdirectory(${folder})
endforeach()
