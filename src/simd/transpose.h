// Transposes matrices in vector registers. Only copy.cpp includes this, and everything here has
// internal linkage, so that the build for each instruction set keeps its own copy.
//
// A matrix has `rows` source rows of `columns` contiguous elements. Column c becomes the contiguous
// destination row c.
#pragma once

#include <utility>

#include "simd/vectors.h"

// NOLINTBEGIN(modernize-avoid-c-arrays): std::array would be shared between the builds.
namespace headrace::simd {
namespace {

struct Matrix {
  std::byte* dst;
  const std::byte* src;
  std::int64_t rows;
  std::int64_t columns;
  std::int64_t dst_pitch;
  std::int64_t src_pitch;
};

// Every instruction set can interleave two vectors cheaply within lanes of this size.
constexpr std::size_t lane_bytes = 16;

template <typename Element, std::size_t bytes>
struct VectorOf {
  // NOLINTNEXTLINE(modernize-use-using): GCC ignores the attribute on a dependent alias.
  typedef Element Type __attribute__((vector_size(bytes)));
};

// Loads each lane of a vector from its own address. The addresses are `step` bytes apart.
template <typename Element, std::size_t bytes>
inline auto load_lanes(const std::byte* src, std::int64_t step) {
  typename VectorOf<Element, bytes>::Type loaded;
  if constexpr (bytes == lane_bytes) {
    std::memcpy(&loaded, src, bytes);
  } else {
    constexpr std::int64_t half = bytes / lane_bytes / 2;
    const auto low = load_lanes<std::uint64_t, bytes / 2>(src, step);
    const auto high = load_lanes<std::uint64_t, bytes / 2>(src + (half * step), step);
    const auto joined = [&]<std::size_t... i>(std::index_sequence<i...>) {
      return __builtin_shufflevector(low, high, i...);
    }(std::make_index_sequence<bytes / sizeof(std::uint64_t)>());
    std::memcpy(&loaded, &joined, bytes);
  }
  return loaded;
}

// Interleaves the first or the second halves of each lane of two vectors.
template <std::size_t half, typename Wide>
inline Wide interleave(Wide a, Wide b) {
  constexpr std::size_t count = sizeof a / sizeof a[0];
  constexpr std::size_t side = lane_bytes / sizeof a[0];
  return [&]<std::size_t... i>(std::index_sequence<i...>) {
    return __builtin_shufflevector(
        a, b, ((i / side * side) + (half * side / 2) + (i % side / 2) + (i % 2 * count))...);
  }(std::make_index_sequence<count>());
}

// Transposes one lane of each of as many source rows as fill a vector. Elements have `size` bytes,
// which is the size of `Element` or of a whole lane.
template <typename Element, std::size_t size, std::size_t vector_bytes>
inline void transpose_block(std::byte* dst, std::int64_t dst_pitch, const std::byte* src,
                            std::int64_t src_pitch) {
  using Wide = VectorOf<Element, vector_bytes>::Type;
  constexpr std::int64_t side = lane_bytes / size;
  Wide rows[side];
#pragma GCC unroll 16
  for (std::int64_t i = 0; i < side; ++i) {
    rows[i] = load_lanes<Element, vector_bytes>(src + (i * src_pitch), side * src_pitch);
  }
  // Each round is a perfect shuffle, and log2(side) of them transpose the square in each lane.
  constexpr int rounds = __builtin_ctzll(side);
#pragma GCC unroll 4
  for (int round = 0; round < rounds; ++round) {
    Wide next[side];
#pragma GCC unroll 16
    for (std::int64_t i = 0; i < side; ++i) {
      const Wide a = rows[i / 2];
      const Wide b = rows[(i + side) / 2];
      next[i] = i % 2 == 0 ? interleave<0>(a, b) : interleave<1>(a, b);
    }
#pragma GCC unroll 16
    for (std::int64_t i = 0; i < side; ++i) rows[i] = next[i];
  }
#pragma GCC unroll 16
  for (std::int64_t i = 0; i < side; ++i) {
    const Wide row = rows[i];
    std::memcpy(dst + (i * dst_pitch), &row, vector_bytes);
  }
}

// Calls visit(begin, length) for pieces of [0, count) that have at most `most` and at least
// `fewest` elements. The last piece overlaps the one before if it would be too short.
template <typename Visit>
inline void for_each_piece(std::int64_t count, std::int64_t fewest, std::int64_t most,
                           const Visit& visit) {
  for (std::int64_t next = 0; next < count; next += most) {
    const std::int64_t begin = count - next < fewest ? count - fewest : next;
    visit(begin, count - begin < most ? count - begin : most);
  }
}

// Transposes a matrix that has at least a vector of rows and a lane of columns. It goes tile by
// tile, and each tile reads and writes runs of several cache lines.
template <typename Element, std::size_t size, std::size_t vector_bytes>
struct Transposer {
  static constexpr std::int64_t bytes = size;
  static constexpr std::int64_t block_rows = vector_bytes / size;
  static constexpr std::int64_t block_columns = lane_bytes / size;
  static constexpr std::int64_t tile_rows = (size <= 2 ? 512 : 1024) / bytes;
  static constexpr std::int64_t tile_columns = size <= 2 ? 128 : 64;
  static constexpr std::int64_t line = line_bytes;

  static void run(const Matrix whole, bool bypass_cache) {
    for_each_piece(whole.columns, block_columns, tile_columns, [&](auto left, auto columns) {
      for_each_piece(whole.rows, block_rows, tile_rows, [&](auto top, auto rows) {
        const Matrix tile{whole.dst + (left * whole.dst_pitch) + (top * bytes),
                          whole.src + (top * whole.src_pitch) + (left * bytes),
                          rows,
                          columns,
                          whole.dst_pitch,
                          whole.src_pitch};
        bypass_cache && 2 * rows > tile_rows ? stream(tile) : store<true>(tile);
      });
    });
  }

  static void prefetch_rows(const Matrix& tile, std::int64_t begin, std::int64_t end) {
    for (std::int64_t row = begin; row < end; ++row) {
      for (std::int64_t at = 0; at < (tile.columns * bytes) + line - 1; at += line) {
        __builtin_prefetch(tile.src + (row * tile.src_pitch) + at, 0, 2);
      }
    }
  }

  template <bool prefetches>
  static void store(const Matrix tile) {
    for_each_piece(tile.rows, block_rows, block_rows, [&](std::int64_t row, auto) {
      if (prefetches && tile.rows == tile_rows)
        prefetch_rows(tile, row + block_rows, row + (2 * block_rows));
      for_each_piece(tile.columns, block_columns, block_columns, [&](std::int64_t column, auto) {
        transpose_block<Element, size, vector_bytes>(
            tile.dst + (column * tile.dst_pitch) + (row * bytes), tile.dst_pitch,
            tile.src + (row * tile.src_pitch) + (column * bytes), tile.src_pitch);
      });
    });
  }

  // Transposes into a buffer, and writes that past the cache while the next tile is fetched. It is
  // not inlined, so that only large copies need the buffer's room on the stack.
  [[gnu::noinline]] static void stream(const Matrix tile) {
    constexpr std::int64_t pitch = (tile_rows * bytes) + line;  // The padding avoids set conflicts.
    alignas(line_bytes) std::byte buffer[tile_columns * pitch];
    store<false>({buffer, tile.src, tile.rows, tile.columns, pitch, tile.src_pitch});
    const std::int64_t share = (tile.rows + tile.columns - 1) / tile.columns;
    for (std::int64_t i = 0; i < tile.columns; ++i) {
      std::byte* const dst = tile.dst + (i * tile.dst_pitch);
      prefetch_rows(tile, tile.rows + (i * share), tile.rows + ((i + 1) * share));
      __builtin_prefetch(dst + (2 * tile.rows * bytes), 1, 2);  // That line is written in part.
      stream_run<Prefetch::none>(dst, buffer + (i * pitch),
                                 static_cast<std::size_t>(tile.rows * bytes));
    }
  }
};

}  // namespace
}  // namespace headrace::simd
// NOLINTEND(modernize-avoid-c-arrays)
