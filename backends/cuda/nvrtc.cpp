#include "cuda/nvrtc.h"

#include <array>
#include <cstddef>
#include <map>
#include <memory>
#include <mutex>

#include "base/errors.h"
#include "base/process.h"
#include "cuda/abi.h"
#include "cuda/image.h"
#include "gpu/calls.h"
#include "gpu/loading.h"

namespace headrace::cuda {
namespace {

// NVRTC has no standard library, so this header supplies the part that the kernels use.
constexpr const char* standard_header = R"(
#pragma once
typedef signed char int8_t;
typedef short int16_t;
typedef int int32_t;
typedef long int64_t;
typedef unsigned char uint8_t;
typedef unsigned short uint16_t;
typedef unsigned uint32_t;
typedef unsigned long uint64_t;
namespace std {
using ::int8_t, ::int16_t, ::int32_t, ::int64_t, ::uint8_t, ::uint16_t, ::uint32_t, ::uint64_t;
using ::memcpy, ::size_t;
}
)";
constexpr const char* standard_alias = "#include <cstdint>\n";

constexpr std::array header_names{"cstdint",       "cstddef",     "cstring",
                                  "stddef.h",      "stdint.h",    "headrace/backend.h",
                                  "gpu/kernels.h", "gpu/tiles.h", "gpu/pieces.h"};
constexpr std::array<const char*, header_names.size()> header_texts{
    standard_header,    standard_alias,     standard_alias,   standard_alias,   standard_alias,
    headrace_backend_h, headrace_kernels_h, headrace_tiles_h, headrace_pieces_h};

// `import torch` loads NVRTC. Paddle does not, so NVIDIA's wheels are also looked for beside ours.
constexpr const char* nvrtc_files[] = {
    "$ORIGIN/../nvidia/cu13/lib/libnvrtc.so.13", "$ORIGIN/../nvidia/cuda_nvrtc/lib/libnvrtc.so.12",
    "libnvrtc.so.13", "libnvrtc.so.12", "/usr/local/cuda/lib64/libnvrtc.so"};

struct Nvrtc {
#define HEADRACE_MEMBER(name, ...) gpu::Call<__VA_ARGS__> name{"nvrtc" #name};
  HEADRACE_NVRTC_CALLS(HEADRACE_MEMBER)
#undef HEADRACE_MEMBER
};

constexpr Errors nvrtc_errors{.explain =
                                  [](const char* call, Result result) {
                                    return Failure(HR_UNAVAILABLE,
                                                   text(call, " gave error ", result));
                                  },
                              .forget = [] {}};

Nvrtc open_nvrtc() {
  const Opened opened = open_library("libnvrtc.so", "HEADRACE_NVRTC", nvrtc_files);
  if (opened.library == nullptr) unavailable("there is no NVRTC");
  Nvrtc nvrtc;
  const auto find = [&](auto& call) {
    require_symbol(opened.library, "NVRTC", call.name, call.unchecked);
    call.errors = &nvrtc_errors;
  };
#define HEADRACE_FIND(name, ...) find(nvrtc.name);
  HEADRACE_NVRTC_CALLS(HEADRACE_FIND)
#undef HEADRACE_FIND
  return nvrtc;
}

std::string output_of(Handle program, const auto& get_size, const auto& get) {
  std::size_t size = 0;
  get_size(program, &size);
  std::string output(size, '\0');
  get(program, output.data());
  return output;
}

std::string compile_with(const Nvrtc& nvrtc, int architecture) {
  Handle program = nullptr;
  nvrtc.CreateProgram(&program, headrace_kernels_cu, "kernels.cu", header_names.size(),
                      header_texts.data(), header_names.data());
  // The result is ignored, since a failure to destroy the program would only leak some memory.
  const auto destroy = [&](Handle* made) { nvrtc.DestroyProgram.unchecked(made); };
  const std::unique_ptr<Handle, decltype(destroy)> owner(&program, destroy);

  const auto compile = [&](const std::string& target) {
    const std::array options{"-std=c++20", "-default-device", "-w", target.c_str()};
    return nvrtc.CompileProgram.unchecked(program, options.size(), options.data());
  };
  Result result = compile(text("-arch=sm_", architecture));
  if (result == result::success) return output_of(program, nvrtc.GetCUBINSize, nvrtc.GetCUBIN);
  // If the GPU is newer than this NVRTC, compile to PTX, which the driver then compiles for the
  // GPU.
  if (result == nvrtc_invalid_option) result = compile("-arch=compute_75");
  if (result == result::success) return output_of(program, nvrtc.GetPTXSize, nvrtc.GetPTX);
  const std::string log = output_of(program, nvrtc.GetProgramLogSize, nvrtc.GetProgramLog);
  unavailable("NVRTC gave error ", result, ": ", log.substr(0, log.find('\n')));
}

}  // namespace

const std::string& compile_kernels(int architecture) {
  struct Compiled {
    std::mutex mutex;
    std::map<int, std::string> by_architecture;
  };
  auto& [mutex, by_architecture] = per_process<Compiled>();
  const std::scoped_lock lock(mutex);
  std::string& image = by_architecture[architecture];
  if (image.empty()) image = compile_with(open_nvrtc(), architecture);
  return image;
}

}  // namespace headrace::cuda
