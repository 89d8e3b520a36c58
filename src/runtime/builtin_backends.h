// The tables of the back ends that are linked in. Each is defined under backends/.
#pragma once

#include "headrace/backend.h"

namespace headrace {

extern const hr_backend host_backend;
extern const hr_backend cuda_backend;
extern const hr_backend hip_backend;
extern const hr_backend xpu_backend;

inline constexpr const hr_backend* builtin_backends[] = {
    &host_backend,
    &cuda_backend,
    &hip_backend,
    &xpu_backend,
};

}  // namespace headrace
