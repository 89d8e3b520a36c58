// Allocates short-lived device memory in stream order.
#pragma once

#include <cstddef>

#include "headrace/stream.h"
#include "headrace/tensor.h"

namespace headrace {

// Allocates device memory for work that is queued on `stream` from now on, or is ordered after such
// work. All of that work must have ended when the last view is dropped; the framework can then use
// the memory. If the device has a stream-ordered allocator, neither allocating nor freeing waits
// for the device.
Tensor transient_bytes(std::size_t bytes, const Stream& stream);

}  // namespace headrace
