// Builds the kernels of gpu/kernels.h for NVIDIA GPUs.
#include <cstdint>

namespace headrace::gpu {

// The thread's index is hidden from the compiler, which would otherwise hoist every method's set-up
// out of the loop over tiles, and spill it.
__device__ __forceinline__ std::uint32_t thread_index() {
  std::uint32_t index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}

__device__ __forceinline__ std::uint32_t plain_thread_index() { return threadIdx.x; }
__device__ __forceinline__ std::uint32_t block_index() { return blockIdx.x; }
__device__ __forceinline__ std::uint32_t block_count() { return gridDim.x; }
__device__ __forceinline__ std::uint32_t round_index() { return blockIdx.y; }
__device__ __forceinline__ void synchronize_block() { __syncthreads(); }

__device__ __forceinline__ void* global_pointer(std::uint64_t address) {
  return __cvta_global_to_generic(address);
}

__device__ __forceinline__ std::uint64_t from_lane_ahead(std::uint64_t value, std::uint32_t gap) {
  return __shfl_down_sync(~0U, value, gap);
}

__device__ __forceinline__ void add_atomically(std::uint64_t address, std::uint64_t value) {
  atomicAdd(static_cast<unsigned long long*>(global_pointer(address)), value);
}

}  // namespace headrace::gpu

#include "gpu/kernels.h"

namespace headrace::gpu {

#define HR_BY_VALUE(name, Piece, registers, tier)                                                 \
  extern "C" __global__ void __maxnreg__(registers)                                               \
      name##tier(const Grid grid, const __grid_constant__ Table<Piece, tier_bytes[tier]> table) { \
    take_all(grid, table.pieces);                                                                 \
  }

#define HR_TIERS(name, Piece, registers)                          \
  HR_BY_VALUE(name, Piece, registers, 0)                          \
  HR_BY_VALUE(name, Piece, registers, 1)                          \
  HR_BY_VALUE(name, Piece, registers, 2)                          \
  extern "C" __global__ void __maxnreg__(registers)               \
      name##3(const Grid grid, const Piece* __restrict__ table) { \
    take_all(grid, table);                                        \
  }

// These register limits fit four to six blocks on a multiprocessor, with no spills on Hopper.
static_assert(value_tiers == 3);
HR_TIERS(hr_stretch, ContiguousCopy, 48)
HR_TIERS(hr_lattice, StridedCopy, 64)
HR_TIERS(hr_digest, FingerprintSpan, 40)
HR_TIERS(hr_hashes, HashSpan, 64)

}  // namespace headrace::gpu
