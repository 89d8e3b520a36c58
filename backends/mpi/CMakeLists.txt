set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI QUIET COMPONENTS CXX GLOBAL)
if(NOT MPI_CXX_FOUND)
  message(STATUS "MPI was not found, so headrace::mpi is left out")
  return()
endif()

add_library(headrace_mpi STATIC engine.cpp finalize_guard.cpp mpi.cpp store.cpp)
add_library(headrace::mpi ALIAS headrace_mpi)
target_link_libraries(headrace_mpi
  PUBLIC headrace MPI::MPI_CXX
  PRIVATE $<BUILD_INTERFACE:headrace_internal>)

function(headrace_add_mpi_test name ranks target)
  add_test(NAME ${name}
    COMMAND ${MPIEXEC_EXECUTABLE} ${MPIEXEC_NUMPROC_FLAG} ${ranks} $<TARGET_FILE:${target}> ${ARGN})
  headrace_keep_mpi_local(${name})
endfunction()

# For a test of several ranks on this machine, which may have fewer cores. Open MPI is kept to
# loopback and shared memory.
function(headrace_keep_mpi_local name)
  set_tests_properties(${name} PROPERTIES LABELS mpi TIMEOUT 120)
  set_property(TEST ${name} PROPERTY ENVIRONMENT
    OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
    OMPI_MCA_rmaps_base_oversubscribe=1 OMPI_MCA_hwloc_base_binding_policy=none
    OMPI_MCA_plm=isolated OMPI_MCA_oob_tcp_if_include=lo OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,vader
    OMPI_MCA_odls_base_sigkill_timeout=0)
endfunction()
