// Copies boxes on a back end that has no batched copy, with one call for each contiguous run.
#pragma once

#include <cstdint>
#include <span>

#include "headrace/backend.h"
#include "headrace/device.h"

namespace headrace {

std::uint64_t count_runs(std::span<const hr_box> boxes) noexcept;

void copy_each_run(Device device, hr_stream stream, hr_direction direction,
                   std::span<const hr_box> boxes);

}  // namespace headrace
