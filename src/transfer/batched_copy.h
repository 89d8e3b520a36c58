// Issues a list of box copies as one batch.
#pragma once

#include <vector>

#include "headrace/backend.h"
#include "headrace/device.h"
#include "headrace/op.h"

namespace headrace {

// Returns an op that makes these copies as one batch, on a stream of `device`. The caller must
// declare its reads and writes.
Op batch_op(Device device, hr_direction direction, std::vector<hr_box> boxes);

// Makes host copies on the calling thread.
void copy_now(const std::vector<hr_box>& boxes, bool bypass_cache);

}  // namespace headrace
