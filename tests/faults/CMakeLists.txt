add_executable(faults_test faults_test.cpp interpose.cpp journal.cpp mounts_test.cpp pins_test.cpp
  power_test.cpp tier_test.cpp trainers_test.cpp)
target_link_libraries(faults_test PRIVATE test_support comm_on_threads)
foreach(call close fallocate flock fsync ftruncate mkdir openat pread pwrite remove rename renameat2
    setmntent symlink)
  target_link_options(faults_test PRIVATE LINKER:--wrap=${call})
endforeach()
add_test(NAME faults COMMAND faults_test)
