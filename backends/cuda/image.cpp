#include "cuda/image.h"

#include "gpu/image.h"

#ifdef HEADRACE_FATBIN
HEADRACE_EMBED(headrace_cuda_image, HEADRACE_FATBIN);
#else
// With no nvcc the module is empty, so the kernels are not found in it and NVRTC compiles them.
const char headrace_cuda_image[] = ".version 6.3\n.target sm_50\n.address_size 64\n";
#endif

HEADRACE_EMBED(headrace_kernels_cu, HEADRACE_ROOT "/backends/cuda/kernels.cu");
HEADRACE_EMBED(headrace_kernels_h, HEADRACE_ROOT "/backends/gpu/kernels.h");
HEADRACE_EMBED(headrace_tiles_h, HEADRACE_ROOT "/backends/gpu/tiles.h");
HEADRACE_EMBED(headrace_pieces_h, HEADRACE_ROOT "/backends/gpu/pieces.h");
HEADRACE_EMBED(headrace_backend_h, HEADRACE_ROOT "/include/headrace/backend.h");
