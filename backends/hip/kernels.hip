// Builds the kernels of gpu/kernels.h for AMD GPUs. It uses only the compiler's built-ins, so any
// Clang with the AMDGPU target compiles it, with none of ROCm's headers or device libraries.
#define __host__ __attribute__((host))
#define __device__ __attribute__((device))
#define __shared__ __attribute__((shared))
#define __forceinline__ inline __attribute__((always_inline))

#include <cstdint>

#include "gpu/pieces.h"

namespace headrace::gpu {

__device__ __forceinline__ std::uint32_t plain_thread_index() {
  return __builtin_amdgcn_workitem_id_x();
}

// The thread's index is hidden from the compiler, which would otherwise keep every method's set-up
// in registers.
__device__ __forceinline__ std::uint32_t thread_index() {
  std::uint32_t index = plain_thread_index();
  asm volatile("" : "+v"(index));
  return index;
}

__device__ __forceinline__ std::uint32_t block_index() { return __builtin_amdgcn_workgroup_id_x(); }
__device__ __forceinline__ std::uint32_t round_index() { return __builtin_amdgcn_workgroup_id_y(); }

// A grid is measured in threads here.
__device__ __forceinline__ std::uint32_t block_count() {
  return __builtin_amdgcn_grid_size_x() / block_threads;
}

__device__ __forceinline__ void synchronize_block() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

__device__ __forceinline__ void* global_pointer(std::uint64_t address) {
  return (void*)(__attribute__((address_space(1))) void*)address;
}

// The lane is taken modulo the wavefront, so this serves one of 64 lanes as it does one of 32.
__device__ __forceinline__ std::uint64_t from_lane_ahead(std::uint64_t value, std::uint32_t gap) {
  const auto source = static_cast<int>((plain_thread_index() + gap) * sizeof(int));
  const std::uint32_t low = __builtin_amdgcn_ds_bpermute(source, static_cast<int>(value));
  const std::uint32_t high = __builtin_amdgcn_ds_bpermute(source, static_cast<int>(value >> 32));
  return (std::uint64_t{high} << 32) | low;
}

__device__ __forceinline__ void add_atomically(std::uint64_t address, std::uint64_t value) {
  __atomic_fetch_add(static_cast<std::uint64_t*>(global_pointer(address)), value, __ATOMIC_RELAXED);
}

}  // namespace headrace::gpu

#include "gpu/kernels.h"
#include "hip/limits.h"

namespace headrace::gpu {

#define HR_KERNEL \
  extern "C" __attribute__((global, amdgpu_flat_work_group_size(block_threads, block_threads))) void

#define HR_BY_VALUE(name, Piece, tier)                                                \
  HR_KERNEL name##tier(const Grid grid, const Table<Piece, tier_bytes[tier]> table) { \
    take_all(grid, table.pieces);                                                     \
  }

#define HR_TIERS(name, Piece) \
  HR_BY_VALUE(name, Piece, 0) \
  HR_BY_VALUE(name, Piece, 1) \
  HR_KERNEL name##3(const Grid grid, const Piece* __restrict__ table) { take_all(grid, table); }

static_assert(hip::fitting_tiers == 2 && value_tiers == 3);
HR_TIERS(hr_stretch, ContiguousCopy)
HR_TIERS(hr_lattice, StridedCopy)
HR_TIERS(hr_digest, FingerprintSpan)
HR_TIERS(hr_hashes, HashSpan)

}  // namespace headrace::gpu
