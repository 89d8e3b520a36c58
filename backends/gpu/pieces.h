// The arguments of the kernels. A launch has a table of pieces, and each piece is one copy or one
// span to fingerprint or to hash. A piece is cut into tiles of equal size, and a block of threads
// takes one tile at a time, so blocks have even work whatever the mix of sizes.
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
// A fingerprint's tiles are larger, since each ends in a reduction and an atomic add.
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

// A span of any address and size, whose hash is added to the two words at `sum`. Each thread takes
// one column of one block.
struct HashSpan {
  static constexpr const char* kernel = "hr_hashes";
  static constexpr std::uint32_t tile_bytes = block_threads / HR_HASH_COLUMNS * HR_HASH_BLOCK_BYTES;

  std::uint32_t first_tile;
  std::uint64_t sum;
  std::uint64_t src;
  std::uint64_t bytes;
};

// A strided copy that is small enough for its indices and offsets to fit in 31 bits. A slot is the
// unit that its method copies.
struct StridedCopy {
  static constexpr const char* kernel = "hr_lattice";

  enum class Method : std::uint8_t {
    words,      // each slot is a word, to which both ends are aligned
    windows,    // each slot is an aligned vector of the destination, wherever the source lies
    transpose,  // square tiles of words, read along axis 1 and written along axis 0
  };

  struct alignas(16) Axis {
    // The extent counts slots, except on the first two axes of a transpose, where it counts tiles.
    std::uint32_t extent;
    // This is the reciprocal of the extent, for `divide`.
    std::uint32_t reciprocal;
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
  // A transpose has `width` words along axis 0, and `height` words along axis 1.
  std::uint32_t width;
  std::uint32_t height;
};

// The first argument of every kernel. The grid's y index is the round, and each round copies the
// same share of every strided copy. Pieces that interleave in memory, as in a concat on the last
// axis, then share cache lines instead of each making its own pass over them.
struct Grid {
  std::uint32_t pieces;
  std::uint32_t tiles;  // in one round
  std::uint32_t rounds_log2;
};

// A kernel's second argument is its table of pieces. The table is passed by value in one of these
// sizes, called tiers, since a launch costs more the larger its arguments are. One further tier
// passes the table's address. A kernel's name ends in the number of its tier.
inline constexpr std::size_t value_tiers = 3;
inline constexpr std::size_t tier_bytes[value_tiers] = {512, 4064, 32736};

// Returns the side of a transpose's tile, in words.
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

// These two divide by multiplying, after Granlund and Montgomery. They are exact for operands below
// 2^31.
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
