// Compiles the kernels at run time, for a build that had no nvcc or a driver that refuses its code.
#pragma once

#include <string>

namespace headrace::cuda {

// Returns the kernels for a compute capability, such as 90, in a form that cuModuleLoadData takes.
// The first call for each capability takes seconds. It throws HR_UNAVAILABLE if NVRTC is missing or
// fails.
const std::string& compile_kernels(int architecture);

}  // namespace headrace::cuda
