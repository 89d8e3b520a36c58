// The functions of the CUDA driver, which are looked up at run time.
#pragma once

#include "cuda/abi.h"
#include "gpu/calls.h"

namespace headrace::cuda {

struct Driver {
#define HEADRACE_MEMBER(name, version, ...) gpu::Call<__VA_ARGS__> name{"cu" #name};
  HEADRACE_CUDA_CALLS(HEADRACE_MEMBER)
  HEADRACE_OPTIONAL_CUDA_CALLS(HEADRACE_MEMBER)  // `unchecked` is null if the driver lacks one
#undef HEADRACE_MEMBER

  int devices = 0;
};

// Opens and starts the driver on first use. Throws HR_UNAVAILABLE if that fails, and in a child
// that was forked after it.
const Driver& driver();

}  // namespace headrace::cuda
