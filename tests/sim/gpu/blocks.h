// The kernels on the host: the same functions, with a loop for the threads.
#pragma once

#include <cstdint>

#include "gpu/pieces.h"

namespace headrace::sim {

// What the block does that gets `tile` in `round`. The pieces hold host addresses.
void run_block(const gpu::Grid& grid, const gpu::ContiguousCopy* table, std::uint32_t round,
               std::uint32_t tile);
void run_block(const gpu::Grid& grid, const gpu::StridedCopy* table, std::uint32_t round,
               std::uint32_t tile);
void run_block(const gpu::Grid& grid, const gpu::HashSpan* table, std::uint32_t round,
               std::uint32_t tile);
void run_block(const gpu::Grid& grid, const gpu::FingerprintSpan* table, std::uint32_t round,
               std::uint32_t tile);

}  // namespace headrace::sim
