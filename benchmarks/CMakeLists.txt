# Timings under a sanitizer mean nothing.
if(HEADRACE_SANITIZE)
  return()
endif()

add_custom_target(timers)
foreach(timer commit_timer planning_timer wide_timer)
  add_executable(${timer} ${timer}.cpp)
  target_link_libraries(${timer} PRIVATE headrace headrace_internal)
  add_dependencies(timers ${timer})
endforeach()

if(TARGET headrace::mpi)
  add_executable(all_reduce_timer all_reduce_timer.cpp)
  target_link_libraries(all_reduce_timer PRIVATE headrace::mpi headrace_internal)
  add_dependencies(timers all_reduce_timer)
endif()

add_subdirectory(replay EXCLUDE_FROM_ALL)
