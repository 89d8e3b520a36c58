cmake_minimum_required(VERSION 3.25)
project(headrace VERSION 0.1.0 LANGUAGES CXX)

option(HEADRACE_TESTS "Build the C++ tests, examples and benchmarks" OFF)
option(HEADRACE_PYTHON "Build the Python module" OFF)
option(HEADRACE_MPI "Build headrace::mpi, if MPI is found" ON)
option(HEADRACE_UNITY "Compile the files of each folder as one" ON)
option(HEADRACE_WERROR "Treat warnings as errors" OFF)
set(HEADRACE_SANITIZE "" CACHE STRING "Sanitizers, such as address,undefined or thread")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

if(HEADRACE_SANITIZE)
  add_compile_options(-fsanitize=${HEADRACE_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${HEADRACE_SANITIZE})
endif()

include(cmake/dependencies.cmake)

# What every target of this project is built with: our warnings, and the private headers.
add_library(headrace_internal INTERFACE)
target_include_directories(headrace_internal INTERFACE include src backends)
target_compile_options(headrace_internal INTERFACE
  -Wall -Wextra -Wshadow -Wconversion $<$<BOOL:${HEADRACE_WERROR}>:-Werror>)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
  # GCC 12 sees an overlap in `"literal" + std::string`.
  target_compile_options(headrace_internal INTERFACE -Wno-restrict)
elseif(CMAKE_CXX_COMPILER_ID MATCHES "Clang")
  # GCC's library uses what it has deprecated, and a sanitizer's checks keep loops from vectorising.
  target_compile_options(headrace_internal INTERFACE -Wno-deprecated-declarations -Wno-pass-failed)
endif()

file(GLOB_RECURSE sources CONFIGURE_DEPENDS
  src/*.cpp backends/host/*.cpp backends/gpu/*.cpp backends/nccl/*.cpp)
list(FILTER sources EXCLUDE REGEX "/src/simd/")  # those are built once for each instruction set
add_library(headrace STATIC ${sources} src/simd/crc32.cpp src/simd/dispatch.cpp)
add_library(headrace::headrace ALIAS headrace)
target_compile_features(headrace PUBLIC cxx_std_20)
target_include_directories(headrace PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_link_libraries(headrace
  PUBLIC Threads::Threads
  PRIVATE $<BUILD_INTERFACE:headrace_internal> $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)

# Or much of an unoptimised build would go to reading these over and over.
set(HEADRACE_COMMON_HEADERS <algorithm> <chrono> <condition_variable> <deque> <filesystem>
  <functional> <map> <memory> <mutex> <optional> <random> <ranges> <set> <span> <sstream> <thread>
  <unordered_map> <vector>)
if(HEADRACE_SANITIZE)
  target_precompile_headers(headrace PRIVATE ${HEADRACE_COMMON_HEADERS})
endif()

function(headrace_add_kernels isa)
  add_library(headrace_${isa} OBJECT src/simd/copy.cpp src/simd/kernels.cpp src/simd/reduce.cpp)
  target_compile_definitions(headrace_${isa} PRIVATE
    HEADRACE_ISA=${isa} HEADRACE_ISA_NAME="${isa}"
    HEADRACE_ISA_COPY=copy_${isa} HEADRACE_ISA_REDUCE=reduce_${isa}
    HEADRACE_ISA_CAST=cast_${isa})
  target_compile_options(headrace_${isa} PRIVATE
    -O3 -fopenmp-simd -ffp-contract=off -fno-trapping-math ${ARGN})
  target_link_libraries(headrace_${isa} PRIVATE headrace_internal headrace_xxhash)
  target_sources(headrace PRIVATE $<TARGET_OBJECTS:headrace_${isa}>)
endfunction()

headrace_add_kernels(baseline)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  headrace_add_kernels(avx2 -mavx2 -mf16c)
  # GCC 12 warns about its own AVX-512 headers.
  headrace_add_kernels(avx512 -mavx512f -mavx512dq -mavx512bw -mf16c
    $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
endif()

set(HEADRACE_KERNEL_HEADERS
  backends/gpu/kernels.h backends/gpu/pieces.h backends/gpu/tiles.h include/headrace/backend.h)
list(TRANSFORM HEADRACE_KERNEL_HEADERS PREPEND ${PROJECT_SOURCE_DIR}/)
add_subdirectory(backends/cuda)
add_subdirectory(backends/hip)
add_subdirectory(backends/xpu)
add_subdirectory(backends/bkcl)

# The Python package has no use for MPI, and sanitizers cannot see into it.
if(HEADRACE_MPI AND NOT HEADRACE_PYTHON AND NOT HEADRACE_SANITIZE)
  add_subdirectory(backends/mpi)
endif()

if(HEADRACE_PYTHON)
  add_subdirectory(python)
else()
  include(cmake/install.cmake)
endif()

if(HEADRACE_TESTS)
  enable_testing()
  add_subdirectory(tests)
  add_subdirectory(examples)
  add_subdirectory(benchmarks)
endif()

if(HEADRACE_UNITY)
  include(cmake/unity.cmake)
  headrace_unite_folders(${PROJECT_SOURCE_DIR})
endif()
