# In a folder of their own, where nothing else is found by accident.
set(sim_library_dirs ${CMAKE_CURRENT_BINARY_DIR}/rocm)

add_library(sim_hip SHARED api.cpp)
target_link_libraries(sim_hip PRIVATE sim_options sim_core sim_kernels)
set_target_properties(sim_hip PROPERTIES
  OUTPUT_NAME amdhip64 SUFFIX .so.7 LIBRARY_OUTPUT_DIRECTORY ${sim_library_dirs})

add_library(sim_rccl SHARED)
target_link_libraries(sim_rccl PRIVATE sim_options sim_core sim_hip sim_nccl_objects)
set_target_properties(sim_rccl PROPERTIES
  OUTPUT_NAME rccl SUFFIX .so.1 LIBRARY_OUTPUT_DIRECTORY ${sim_library_dirs})

add_executable(hip_test failure_test.cpp quirks_test.cpp)
target_link_libraries(hip_test PRIVATE comm_on_threads sim_vendors)
target_compile_definitions(hip_test PRIVATE HEADRACE_SIM_HIP="$<TARGET_FILE:sim_hip>")

set(by_name "HEADRACE_HIP=;HEADRACE_RCCL=")
headrace_test_on_sim(hip "${by_name}" hip_test)
headrace_test_on_sim(conformance.hip "${by_name}" conformance_test --gtest_filter=-Huge*)
headrace_test_on_sim(graph.hip "${by_name}" graph_test --gtest_filter=-Huge*)

# The rest reach no code of HIP's that those do not, and the sanitizers see them on CUDA.
if(HEADRACE_SANITIZE)
  return()
endif()
headrace_test_on_sim(sim.hip "${by_name}" sim_test --gtest_filter=-GraphPriorities.*)
headrace_test_on_sim(transfer.hip "${by_name}" transfer_test --gtest_filter=-Huge*)
headrace_test_on_sim(comm.hip "${by_name}" comm_test --gtest_filter=Ranks/*:Drift.*-*/5:*/8)
headrace_test_on_sim(checkpoint.hip "${by_name}"
  checkpoint_test --gtest_filter=Together.Any*:Together.What*)
# A GPU that the kernels were not compiled for.
headrace_test_on_sim(conformance.hip.no_kernels
  "${by_name};HEADRACE_SIM_SEED=2;HEADRACE_SIM_FAIL=hipModuleLoadData 1 209"
  conformance_test --gtest_filter=-*.*Fingerprint*:Huge*)
