#include "gpu/table.h"
#include "hip/context.h"
#include "hip/runtime.h"
#include "runtime/builtin_backends.h"

namespace headrace {

// NOLINTNEXTLINE(bugprone-throwing-static-initialization): it is constant
constinit const hr_backend hip_backend = gpu::Table<hip::context_of, hip::runtime>::named("hip");

}  // namespace headrace
