// What the host tells the kernels. A launch has a table of pieces, each piece is some tiles, and a
// block of threads takes one tile at a time, so blocks have even work whatever the mix of sizes.
#pragma once

#include <cstddef>
#include <cstdint>

#include "headrace/backend.h"

#if defined(__CUDACC__) || defined(__HIP__)
#define HR_SHARED __host__ __device__ __forceinline__
#else
#define HR_SHARED inline
#endif

namespace headrace::gpu {

inline constexpr std::uint32_t block_threads = 256;
inline constexpr std::uint32_t vector_bytes = 16;
inline constexpr std::uint32_t line_bytes = 128;
inline constexpr std::uint32_t tile_bytes = 4 * block_threads * vector_bytes;
// Larger, since each tile ends in a reduction and an atomic add.
inline constexpr std::uint32_t fingerprint_tile_bytes = 4 * tile_bytes;

// A contiguous copy. Its tiles start on the destination's cache lines.
struct ContiguousCopy {
  static constexpr const char* kernel = "hr_stretch";

  std::uint32_t first_tile;
  std::uint64_t dst;
  std::uint64_t src;
  std::uint64_t bytes;
};

// A span whose fingerprint is added to the word at `sum`.
struct FingerprintSpan {
  static constexpr const char* kernel = "hr_digest";

  std::uint32_t first_tile;
  std::uint64_t sum;
  std::uint64_t src;
  std::uint64_t bytes;
};

// A strided copy, cut so that its indices and offsets fit in 31 bits.
struct StridedCopy {
  static constexpr const char* kernel = "hr_lattice";

  enum class Method : std::uint8_t {
    words,      // each slot is a word, to which both ends are aligned
    windows,    // each slot is an aligned vector of the destination, wherever the source lies
    transpose,  // square tiles of words, read along axis 1 and written along axis 0
  };

  struct alignas(16) Axis {
    std::uint32_t extent;      // in slots; for the first two of a transpose, in tiles
    std::uint32_t reciprocal;  // of the extent, for `divide`
    std::int32_t dst;
    std::int32_t src;
  };

  std::uint32_t first_tile;
  std::uint32_t tiles;
  Method method;
  std::uint8_t word_bytes;
  std::uint8_t rank;
  std::uint32_t slots;
  std::uint64_t dst;
  std::uint64_t src;
  Axis axes[HR_BOX_AXES + 1];  // innermost first
  std::uint32_t run;           // in bytes
  std::uint32_t width;         // of a transpose, in words along axis 0
  std::uint32_t height;        // and along axis 1
};

// The first argument of every kernel. The grid's y is the round, and each round takes the same
// share of every lattice: pieces that interleave in memory, as in a concat on the last axis, then
// meet in the cache instead of each making its own pass over the same lines.
struct Grid {
  std::uint32_t pieces;
  std::uint32_t tiles;  // in one round
  std::uint32_t rounds_log2;
};

// The second argument is a table of one of these sizes, since a launch costs more the more it
// carries; or, in the tier after them, its address. A kernel's name ends in its tier.
inline constexpr std::size_t value_tiers = 3;
inline constexpr std::size_t tier_bytes[value_tiers] = {512, 4064, 32736};

// The side of a transpose's tile, in words.
HR_SHARED constexpr std::uint32_t square_side(std::size_t word_bytes) {
  return word_bytes <= 4 ? 64 : 32;
}

HR_SHARED std::uint32_t ceil_log2(std::uint32_t value) {
#ifdef __CUDA_ARCH__
  return 32 - __clz(static_cast<int>(value - 1));
#else
  return value == 1 ? 0 : 32 - static_cast<std::uint32_t>(__builtin_clz(value - 1));
#endif
}

// Division by multiplication, after Granlund and Montgomery. Exact for operands below 2^31.
HR_SHARED std::uint32_t reciprocal_of(std::uint32_t extent) {
  const std::uint64_t excess = (std::uint64_t{1} << ceil_log2(extent)) - extent;
  return static_cast<std::uint32_t>((excess << 32) / extent) + 1;
}

HR_SHARED std::uint32_t divide(std::uint32_t index, const StridedCopy::Axis& axis) {
#ifdef __CUDA_ARCH__
  const std::uint32_t high = __umulhi(index, axis.reciprocal);
#else
  const auto high = static_cast<std::uint32_t>((std::uint64_t{index} * axis.reciprocal) >> 32);
#endif
  return (high + index) >> ceil_log2(axis.extent);
}

}  // namespace headrace::gpu
