// The functions of the Kunlunxin runtime, which are looked up at run time.
#pragma once

#include <cstdlib>

#include "gpu/calls.h"
#include "xpu/abi.h"

namespace headrace::xpu {

using gpu::Failure;

// Throws unless `code` is 0.
void check(const char* call, int code);

template <typename... Parameters>
struct Call {
  const char* name;
  int (*function)(Parameters...) = nullptr;

  [[nodiscard]] bool exists() const noexcept { return function != nullptr; }
  [[nodiscard]] int unchecked(Parameters... arguments) const {
    return std::abs(function(arguments...));
  }
  void operator()(Parameters... arguments) const { check(name, unchecked(arguments...)); }
};

struct Library {
#define HEADRACE_MEMBER(name, ...) Call<__VA_ARGS__> name{"xpu_" #name};
  HEADRACE_XPU_CALLS(HEADRACE_MEMBER)
  HEADRACE_XPU_OPTIONAL_CALLS(HEADRACE_MEMBER)
#undef HEADRACE_MEMBER

  int devices = 0;

  [[nodiscard]] bool can_pin() const { return host_register.exists() && host_unregister.exists(); }
  [[nodiscard]] bool queues_copies() const { return memcpy_async.exists() && can_pin(); }
};

// Opens the runtime on first use. Throws HR_UNAVAILABLE if that fails, and in a child that was
// forked after it.
const Library& library();

}  // namespace headrace::xpu
