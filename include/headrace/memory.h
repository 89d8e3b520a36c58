// Allocates tensors, and limits the use of pinned host memory.
#pragma once

#include <cstddef>
#include <memory>

#include "headrace/device.h"
#include "headrace/tensor.h"

namespace headrace {

// Allocates a row-major tensor that owns its memory. The call may wait for the device.
Tensor empty(DType dtype, Dims shape, Device device = {});

// Allocates a pinned host tensor, which `device` can copy to and from directly. It comes from a
// pool, and counts against the pinned budget until its last view is dropped. The call throws if the
// budget is exhausted.
Tensor empty_pinned(DType dtype, Dims shape, Device device);

// Counts pinned memory from another allocator against the same budget, while the result lives.
std::shared_ptr<const void> reserve_pinned(std::size_t bytes);

// Sets the limit on pinned memory. The default is half of the machine's memory.
void set_pinned_budget(std::size_t bytes);

}  // namespace headrace
