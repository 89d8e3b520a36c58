// On a back end with no batched copy, a transposed tensor would cost a call for each element. So
// long stretches go to the host, are rearranged there, and come back.
#pragma once

#include <span>

#include "headrace/backend.h"
#include "headrace/device.h"

namespace headrace {

// Whether the batch has so many short runs that it is worth waiting for the stream.
bool has_many_short_runs(Device device, std::span<const hr_box> boxes);

// Blocks for the stream, unless no box gains by it. It may read the gaps in a source, and never
// writes those in a destination.
void bounce_copy(Device device, hr_stream stream, hr_direction direction,
                 std::span<const hr_box> boxes);

}  // namespace headrace
