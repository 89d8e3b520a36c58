// This file loads NCCL or RCCL at run time, and checks the result of each call.
#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "gpu/context.h"
#include "headrace/device.h"
#include "nccl/abi.h"

namespace headrace::nccl {

// Describes where to find NCCL, or AMD's RCCL, which has the same ABI and symbol names.
struct Flavor {
  const char* name;
  const char* variable;  // This environment variable may hold the library's path.
  const char* stem;
  std::span<const char* const> files;
  gpu::Context& (*context_of)(std::int32_t device);
};

const Flavor& flavor_of(Device device);

// Turns NCCL's result codes into exceptions.
struct Errors {
  GetErrorString* meaning_of = nullptr;
  GetLastError* last_error = nullptr;

  // Throws unless `result`, which the function `call` returned, means success or work in progress.
  void check(const char* call, Result result) const;
};

// Wraps one NCCL function, and throws if a call of it fails.
template <typename... Parameters>
struct Entry {
  const char* name;
  Errors errors{};
  Result (*unchecked)(Parameters...) = nullptr;

  void operator()(Parameters... arguments) const { errors.check(name, unchecked(arguments...)); }
};

struct Library {
#define HEADRACE_MEMBER(name, ...) Entry<__VA_ARGS__> name{"nccl" #name};
  HEADRACE_NCCL_CALLS(HEADRACE_MEMBER)
#undef HEADRACE_MEMBER

  Errors errors;
  std::string background;  // Errors use this as the name of the call when queued work fails.
};

// Returns the library for this kind of device. It loads the library on first use, and throws if
// that fails.
const Library& library(Device device);

}  // namespace headrace::nccl
