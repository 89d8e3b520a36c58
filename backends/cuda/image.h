// The CUDA kernels that are embedded in the library.
#pragma once

extern "C" {

// The compiled kernels, in a form that cuModuleLoadData takes.
extern const char headrace_cuda_image[];

// The text of their sources, for NVRTC.
extern const char headrace_kernels_cu[];
extern const char headrace_kernels_h[];
extern const char headrace_tiles_h[];
extern const char headrace_pieces_h[];
extern const char headrace_backend_h[];
}
