#include "cuda/context.h"
#include "cuda/driver.h"
#include "gpu/table.h"
#include "runtime/builtin_backends.h"

namespace headrace {

// NOLINTNEXTLINE(bugprone-throwing-static-initialization): it is constant
constinit const hr_backend cuda_backend = gpu::Table<cuda::context_of, cuda::driver>::named("cuda");

}  // namespace headrace
