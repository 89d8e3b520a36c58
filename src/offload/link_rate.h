// Measures the link between a device and the host.
#pragma once

#include "headrace/tensor.h"

namespace headrace {

// Returns the bytes per second at which `source` is copied into `pinned`. The copies follow no
// other stream, so the call does not wait for the device's computation.
double measure_link_rate(const Tensor& pinned, const Tensor& source);

}  // namespace headrace
