// CUDA's implementation of gpu::Context.
#pragma once

#include <cstdint>

#include "gpu/context.h"

namespace headrace::cuda {

gpu::Context& context_of(std::int32_t device);

}  // namespace headrace::cuda
