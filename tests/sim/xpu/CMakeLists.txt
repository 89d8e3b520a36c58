add_library(sim_xpu_api OBJECT api.cpp)
target_link_libraries(sim_xpu_api PRIVATE sim_options)

# A runtime in a folder of its own, without the calls that are named.
function(headrace_add_sim_xpu flavor)
  add_library(sim_xpu_${flavor} SHARED)
  target_link_libraries(sim_xpu_${flavor} PRIVATE sim_xpu_api sim_core)
  set_target_properties(sim_xpu_${flavor} PROPERTIES
    OUTPUT_NAME xpurt LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/${flavor})
  if(ARGN)
    file(CONFIGURE OUTPUT ${flavor}.map CONTENT "{ local: ${ARGN}; };\n")
    target_link_options(sim_xpu_${flavor} PRIVATE
      LINKER:--version-script=${CMAKE_CURRENT_BINARY_DIR}/${flavor}.map)
  endif()
endfunction()

headrace_add_sim_xpu(new)
headrace_add_sim_xpu(old xpu_memcpy_async xpu_event_query)
headrace_add_sim_xpu(too_old xpu_stream_wait_event)

add_library(sim_bkcl SHARED bkcl.cpp)
target_include_directories(sim_bkcl PUBLIC stand_in)
target_link_libraries(sim_bkcl PUBLIC sim_xpu_new PRIVATE sim_options sim_core sim_nccl_objects)
set_target_properties(sim_bkcl PROPERTIES OUTPUT_NAME bkcl)

# Beside xpu_test, which has to find it there unaided.
headrace_add_bkcl_plugin(sim_bkcl_plugin ${CMAKE_CURRENT_BINARY_DIR} sim_bkcl sim_options)

add_executable(xpu_test collectives_test.cpp runtime_test.cpp)
target_link_libraries(xpu_test PRIVATE comm_on_threads sim_vendors ${CMAKE_DL_LIBS})
target_compile_definitions(xpu_test PRIVATE
  HEADRACE_TOO_OLD_XPU="$<TARGET_FILE:sim_xpu_too_old>"
  HEADRACE_BKCL_PLUGIN="$<TARGET_FILE:sim_bkcl_plugin>")
add_dependencies(xpu_test sim_xpu_old sim_xpu_too_old sim_bkcl_plugin)

headrace_test_on_sim(xpu.missing "" xpu_test --gtest_filter=NoXpu.*)

# Of sim_test. The rest need graphs, kernels or a library that can be polled, or have a twin here.
set(on_both "Start.*:Fork.*:Copies.Pageable*:Copies.ANamed*:GpuGroup.ALate*:GpuGroup.RanksThatDisagree*")
string(APPEND on_both ":GpuGroup.AFailure*:GpuGroup.ABatch*")
set(only_old "GpuGroup.AMessage*:GpuGroup.ACallThatIsLeftOut*")
set(only_new "Copies.Done*:Copies.AFrameworks*:GpuGroup.ACallAfter*:GpuGroup.Memory*")
string(APPEND only_new ":*.ACheckpointIsTheState*:*.ASaveTakes*:*.AFaultFailsTheSave*:*.AFullDevice*")
set(ranks_old 2)
set(ranks_new 3)
set(seed_old 2)  # an odd one negates errors
set(seed_new 1)

# The old flavour runs all that the new one does of our threads, and more.
set(flavors old)
if(NOT HEADRACE_SANITIZE)
  list(APPEND flavors new)
endif()
set(heavy Huge*:Overlap.*:Copy.Chunks*:Copy.MoreThan*)

foreach(flavor IN LISTS flavors)
  set(sim_library_dirs ${CMAKE_CURRENT_BINARY_DIR}/${flavor})
  set(seed HEADRACE_SIM_SEED=${seed_${flavor}})
  set(plugged "${seed};HEADRACE_PLUGINS=$<TARGET_FILE:sim_bkcl_plugin>")
  headrace_test_on_sim(xpu.${flavor} ${seed} xpu_test --gtest_filter=-NoXpu.*)
  headrace_test_on_sim(conformance.xpu.${flavor} ${seed} conformance_test)
  headrace_test_on_sim(sim.xpu.${flavor} "${plugged}"
    sim_test --gtest_filter=${on_both}:${only_${flavor}})
  headrace_test_on_sim(comm.xpu.${flavor} "${plugged}"
    comm_test --gtest_filter=Ranks/*/${ranks_${flavor}}:Drift.*)
  headrace_test_on_sim(transfer.xpu.${flavor} ${seed} transfer_test --gtest_filter=-${heavy})
  headrace_test_on_sim(graph.xpu.${flavor} ${seed} graph_test)
  headrace_test_on_sim(checkpoint.xpu.${flavor} ${seed}
    checkpoint_test --gtest_filter=Together.Any*:Together.What*)
endforeach()
