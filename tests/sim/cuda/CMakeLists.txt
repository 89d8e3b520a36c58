set(driver_dir ${CMAKE_CURRENT_BINARY_DIR}/driver)
add_library(sim_cuda SHARED api.cpp)
target_link_libraries(sim_cuda PRIVATE sim_options sim_core sim_kernels)
set_target_properties(sim_cuda PROPERTIES
  OUTPUT_NAME cuda SUFFIX .so.1 LIBRARY_OUTPUT_DIRECTORY ${driver_dir})

# In a folder of its own, so that a framework on the simulated driver still finds its own NCCL.
set(nccl_dir ${CMAKE_CURRENT_BINARY_DIR}/nccl)
add_library(sim_nccl SHARED)
target_link_libraries(sim_nccl PRIVATE sim_options sim_core sim_cuda sim_nccl_objects)
set_target_properties(sim_nccl PROPERTIES
  OUTPUT_NAME nccl SUFFIX .so.2 LIBRARY_OUTPUT_DIRECTORY ${nccl_dir})

file(GLOB wheel_headers ${PROJECT_SOURCE_DIR}/.venv/lib/*/site-packages/nvidia/nccl/include)
find_path(HEADRACE_NCCL_INCLUDE_DIR nccl.h HINTS ${wheel_headers})
if(HEADRACE_NCCL_INCLUDE_DIR AND HEADRACE_CUDA_INCLUDE_DIR)
  target_sources(sim_nccl PRIVATE ../nccl/abi_check.cpp)
  target_include_directories(sim_nccl SYSTEM PRIVATE
    ${HEADRACE_NCCL_INCLUDE_DIR} ${HEADRACE_CUDA_INCLUDE_DIR})
endif()

add_executable(cuda_test captured_nccl_test.cpp driver_test.cpp kernel_test.cpp machines_test.cpp
  simulator_test.cpp)
target_link_libraries(cuda_test PRIVATE comm_on_threads sim_vendors sim_kernels)

add_executable(no_nccl_test no_nccl_test.cpp)
target_link_libraries(no_nccl_test PRIVATE comm_on_threads)
target_compile_definitions(no_nccl_test PRIVATE HEADRACE_SIM_NCCL="$<TARGET_FILE:sim_nccl>")

set(sim_library_dirs ${driver_dir})
foreach(suite conformance graph transfer)
  headrace_test_on_sim(${suite}.cuda "" ${suite}_test --gtest_filter=-Huge*)
endforeach()
# A driver that refuses our kernels, and one whose kernels cannot reach registered memory.
headrace_test_on_sim(conformance.cuda.old_driver
  "HEADRACE_SIM_SEED=2;HEADRACE_SIM_FAIL=cuModuleLoadData 1 222"
  conformance_test --gtest_filter=-*.*Fingerprint*)
headrace_test_on_sim(conformance.cuda.unmapped "HEADRACE_SIM_SEED=3;HEADRACE_SIM_MAPS_HOST=0"
  conformance_test)
headrace_test_on_sim(checkpoint.cuda "" checkpoint_test --gtest_filter=Together.Any*:Together.What*)
headrace_test_on_sim(comm.cuda.no_nccl "" no_nccl_test)
headrace_test_on_sim(graph.cuda.checked HEADRACE_CHECK=1 graph_test)
headrace_test_on_sim(cuda.benchmark "" cuda_kernels --tiny --once)

list(APPEND sim_library_dirs ${nccl_dir})
headrace_test_on_sim(comm.cuda HEADRACE_NCCL= comm_test --gtest_filter=Ranks/*:Drift.*-*/5:*/8)
headrace_test_on_sim(shard.cuda "HEADRACE_NCCL=;HEADRACE_SIM_DEVICES=4"
  shard_test --gtest_filter=*Cop*)
headrace_test_on_sim(sim.cuda HEADRACE_NCCL= sim_test)
headrace_test_on_sim(cuda HEADRACE_NCCL= cuda_test)
