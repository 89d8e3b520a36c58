include(../support/devices.cmake)

add_executable(graph_test
  host_test.cpp kernel_plan_test.cpp program_test.cpp race_test.cpp stream_assignment_test.cpp
  thread_choice_test.cpp)
target_link_libraries(graph_test PRIVATE comm_on_threads)
headrace_test_on_each_device(graph)
add_test(NAME graph.checked COMMAND graph_test)
set_tests_properties(graph.checked PROPERTIES ENVIRONMENT "HEADRACE_CHECK=1;HEADRACE_REORDER=3")
