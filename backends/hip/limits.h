// The limits on a kernel launch on an AMD GPU.
#pragma once

#include <cstddef>
#include <cstdint>

#include "gpu/pieces.h"

namespace headrace::hip {

// A kernel's arguments take at most 4 KiB, which leaves out the largest table.
inline constexpr std::size_t fitting_tiers = 2;
static_assert(alignof(gpu::StridedCopy) + gpu::tier_bytes[fitting_tiers - 1] <= 4096);

// A grid's threads are counted in 32 bits.
inline constexpr std::uint32_t max_blocks = UINT32_MAX / gpu::block_threads;

}  // namespace headrace::hip
