// Strided copies through a host bounce buffer. On a back end with no batched copy, a transposed
// tensor would cost one call for each element. Instead, long ranges are copied to the host,
// rearranged there, and copied back.
#pragma once

#include <span>

#include "headrace/backend.h"
#include "headrace/device.h"

namespace headrace {

// Returns true if the batch has so many short runs that a bounce copy is worth the wait for the
// stream.
bool has_many_short_runs(Device device, std::span<const hr_box> boxes);

// Copies `boxes`, through the bounce buffer where that saves calls. It waits for the stream if it
// uses the buffer. It may read the gaps in a source, but never writes the gaps in a destination.
void bounce_copy(Device device, hr_stream stream, hr_direction direction,
                 std::span<const hr_box> boxes);

}  // namespace headrace
