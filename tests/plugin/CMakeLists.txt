enable_language(C)

# As a vendor would build it: in C, with one header of ours and none of our libraries.
configure_file(${PROJECT_SOURCE_DIR}/include/headrace/backend.h sdk/headrace/backend.h COPYONLY)
function(headrace_add_plugin name source)
  add_library(${name} MODULE ${source})
  target_include_directories(${name} PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/sdk)
  target_compile_definitions(${name} PRIVATE ${ARGN})
  target_compile_options(${name} PRIVATE -Wall -Wpedantic -Werror -fvisibility=hidden
    -ftls-model=initial-exec)
  if(NOT HEADRACE_SANITIZE)
    target_link_options(${name} PRIVATE LINKER:--no-undefined)
  endif()
endfunction()

headrace_add_plugin(toy ${PROJECT_SOURCE_DIR}/examples/plugin/toy.c)
headrace_add_plugin(too_old invalid_table.c ABI=0 "SIZE=sizeof(hr_backend)")
headrace_add_plugin(too_short invalid_table.c ABI=HR_BACKEND_ABI "SIZE=offsetof(hr_backend,copy)")
headrace_add_plugin(incomplete invalid_table.c ABI=HR_BACKEND_ABI "SIZE=sizeof(hr_backend)")

add_executable(plugin_test plugin_test.cpp)
target_link_libraries(plugin_test PRIVATE test_support)
add_dependencies(plugin_test toy too_old too_short incomplete)
add_test(NAME plugin.loading COMMAND plugin_test)
set_tests_properties(plugin.loading PROPERTIES LABELS plugin)

# Sanitizers see the same suites on the mock devices.
if(NOT HEADRACE_SANITIZE)
  add_test(NAME plugin.conformance
    COMMAND ${PROJECT_SOURCE_DIR}/scripts/conformance $<TARGET_FILE:toy> toy ${PROJECT_BINARY_DIR})
  set_tests_properties(plugin.conformance PROPERTIES LABELS plugin)
endif()
