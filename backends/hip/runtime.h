// The functions of the HIP runtime, which are looked up at run time.
#pragma once

#include "gpu/calls.h"
#include "hip/abi.h"

namespace headrace::hip {

struct Runtime {
#define HEADRACE_MEMBER(name, ...) gpu::Call<__VA_ARGS__> name{"hip" #name};
  HEADRACE_HIP_CALLS(HEADRACE_MEMBER)
#undef HEADRACE_MEMBER

  GetErrorText* name_of = nullptr;
  GetErrorText* meaning_of = nullptr;
  int devices = 0;
};

// Opens and starts the runtime on first use. Throws HR_UNAVAILABLE if that fails, and in a child
// that was forked after it.
const Runtime& runtime();

}  // namespace headrace::hip
