add_executable(shard_test copy_test.cpp reshard_plan_test.cpp)
target_link_libraries(shard_test PRIVATE comm_on_threads)
add_test(NAME shard COMMAND shard_test)
