add_executable(checkpoint_test
  damage_test.cpp directory_test.cpp incremental_test.cpp lifetime_test.cpp object_storage_test.cpp
  parallelism_test.cpp ranks_test.cpp
  round_trip_test.cpp shared_read_test.cpp snapshot_test.cpp ties_test.cpp)
target_link_libraries(checkpoint_test PRIVATE test_support comm_on_threads)
add_test(NAME checkpoint COMMAND checkpoint_test)
add_test(NAME checkpoint.reordered
  COMMAND checkpoint_test --gtest_filter=*AnyLayout*:Snapshot.*:Together.*Any*)
set_tests_properties(checkpoint.reordered PROPERTIES ENVIRONMENT HEADRACE_REORDER=1)
