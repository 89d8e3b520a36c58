# The back end needs no toolkit. With nvcc its kernels are compiled now, and its declarations are
# checked against cuda.h. Without it, NVRTC compiles the kernels at run time from embedded sources.
option(HEADRACE_CUDA_KERNELS "Compile the CUDA kernels at build time if there is an nvcc" ON)
set(HEADRACE_CUDA_ARCHITECTURES "75;80;90;100;120" CACHE STRING
  "GPUs that get machine code; the driver compiles the PTX for any other")

add_library(headrace_cuda OBJECT context.cpp cuda_backend.cpp driver.cpp image.cpp nvrtc.cpp)
target_link_libraries(headrace_cuda PRIVATE headrace_internal)
target_sources(headrace PRIVATE $<TARGET_OBJECTS:headrace_cuda>)
target_link_libraries(headrace PRIVATE ${CMAKE_DL_LIBS})
set_source_files_properties(image.cpp PROPERTIES
  OBJECT_DEPENDS "${CMAKE_CURRENT_SOURCE_DIR}/kernels.cu;${HEADRACE_KERNEL_HEADERS}"
  COMPILE_DEFINITIONS HEADRACE_ROOT="${PROJECT_SOURCE_DIR}")

# It needs no GoogleTest, so it can be asked for by name in any build.
set(benchmark ${PROJECT_SOURCE_DIR}/benchmarks/cuda_kernels.cpp)
if(EXISTS ${benchmark})
  add_executable(cuda_kernels ${benchmark})
  target_link_libraries(cuda_kernels PRIVATE headrace headrace_internal)
  set_target_properties(cuda_kernels PROPERTIES EXCLUDE_FROM_ALL $<NOT:$<BOOL:${HEADRACE_TESTS}>>)

  # The same as in a build without nvcc: the linker prefers this image to the library's.
  add_executable(cuda_kernels_nvrtc EXCLUDE_FROM_ALL ${benchmark} image.cpp)
  target_link_libraries(cuda_kernels_nvrtc PRIVATE headrace headrace_internal)
endif()

set(nvcc_version 0)
if(HEADRACE_CUDA_KERNELS)
  find_program(HEADRACE_NVCC nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda
    PATH_SUFFIXES bin)
  if(HEADRACE_NVCC)
    execute_process(COMMAND ${HEADRACE_NVCC} --version OUTPUT_VARIABLE banner)
    if(banner MATCHES "release ([0-9.]+)")
      set(nvcc_version ${CMAKE_MATCH_1})
    endif()
  endif()
endif()

# The kernels use __maxnreg__, which came with 12.4.
if(nvcc_version VERSION_LESS 12.4)
  message(STATUS "headrace: no nvcc 12.4 or newer, so NVRTC will compile the kernels at run time")
  return()
endif()
message(STATUS "headrace: CUDA kernels by ${HEADRACE_NVCC} ${nvcc_version}")

# All machine code comes from one PTX, which keeps the build short. A sanitizer's build runs on the
# simulated driver, so there the PTX is enough.
execute_process(COMMAND ${HEADRACE_NVCC} --list-gpu-code OUTPUT_VARIABLE known)
set(code compute_75)
foreach(architecture IN LISTS HEADRACE_CUDA_ARCHITECTURES)
  if(known MATCHES "sm_${architecture}\n" AND NOT HEADRACE_SANITIZE)
    string(APPEND code ",sm_${architecture}")
  endif()
endforeach()

set(fatbin ${CMAKE_CURRENT_BINARY_DIR}/kernels.fatbin)
add_custom_command(OUTPUT ${fatbin}
  COMMAND ${HEADRACE_NVCC} -std=c++20 --fatbin -arch=compute_75 -code=${code}
    -Xfatbin=-compress-all "$<$<BOOL:${HEADRACE_WERROR}>:-Werror=all-warnings>"
    -I${PROJECT_SOURCE_DIR}/include -I${PROJECT_SOURCE_DIR}/backends
    ${CMAKE_CURRENT_SOURCE_DIR}/kernels.cu -o ${fatbin}
  DEPENDS kernels.cu ${HEADRACE_KERNEL_HEADERS}
  COMMENT "Compiling the CUDA kernels"
  COMMAND_EXPAND_LISTS VERBATIM)
set_property(SOURCE image.cpp APPEND PROPERTY OBJECT_DEPENDS ${fatbin})
target_compile_definitions(headrace_cuda PRIVATE HEADRACE_FATBIN="${fatbin}")

file(REAL_PATH ${HEADRACE_NVCC} nvcc)
cmake_path(GET nvcc PARENT_PATH toolkit_bin)
find_path(HEADRACE_CUDA_INCLUDE_DIR cudaTypedefs.h HINTS ${toolkit_bin}/../include)
if(HEADRACE_CUDA_INCLUDE_DIR)
  target_sources(headrace_cuda PRIVATE abi_check.cpp)
  target_include_directories(headrace_cuda SYSTEM PRIVATE ${HEADRACE_CUDA_INCLUDE_DIR})
endif()
