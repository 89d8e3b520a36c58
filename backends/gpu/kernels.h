// The kernels, which are one loop over tiles for each kind of piece (see pieces.h). A grid may have
// fewer blocks than tiles, so that a copy to or from the host leaves most of the GPU free.
//
// Each vendor's file first defines the few operations that differ between GPUs, from thread_index
// to add_atomically. It then includes this file, and names the entry points.
#pragma once

#include "gpu/tiles.h"

namespace headrace::gpu {

template <typename Piece, std::size_t bytes>
struct Table {
  Piece pieces[bytes / sizeof(Piece)];
};

struct ThreadBlock {
  template <typename Step>
  __device__ __forceinline__ void each(const Step& step) const {
    step(thread_index());
  }
  template <typename Step>
  __device__ __forceinline__ void together(const Step& step) const {
    step(thread_index());
    synchronize_block();
  }
};

__device__ __forceinline__ void take(const ContiguousCopy& piece, const Grid&, std::uint32_t tile) {
  copy_contiguous(piece, tile, thread_index());
}

__device__ __forceinline__ void take(const StridedCopy& piece, const Grid& grid,
                                     std::uint32_t place) {
  __shared__ Square square;
  copy_strided(piece, grid, round_index(), place, square, ThreadBlock());
}

// Adds the `sum` of each thread of the block to the word at `address`.
__device__ __forceinline__ void add_from_all_threads(std::uint64_t address, std::uint64_t sum) {
  // AMD's wavefront of 64 lanes counts as two warps, since lanes 0 and 32 each sum only their own
  // half.
  constexpr std::uint32_t warp = 32;
  __shared__ std::uint64_t warp_sums[block_threads / warp];
  for (std::uint32_t gap = warp / 2; gap > 0; gap /= 2) sum += from_lane_ahead(sum, gap);
  if (plain_thread_index() % warp == 0) warp_sums[plain_thread_index() / warp] = sum;
  synchronize_block();
  if (plain_thread_index() == 0) {
    for (std::uint32_t i = 1; i < block_threads / warp; ++i) sum += warp_sums[i];
    add_atomically(address, sum);
  }
  synchronize_block();
}

__device__ __forceinline__ void take(const FingerprintSpan& piece, const Grid&,
                                     std::uint32_t tile) {
  add_from_all_threads(piece.sum, fingerprint_share(piece, tile, thread_index()));
}

__device__ __forceinline__ void take(const HashSpan& piece, const Grid&, std::uint32_t tile) {
  __shared__ HashKeys keys;
  keys.fill(thread_index());
  synchronize_block();
  const hr_hash share = hash_share(piece, tile, thread_index(), keys);
  add_from_all_threads(piece.sum, share.low);
  add_from_all_threads(piece.sum + sizeof share.low, share.high);
}

template <typename Piece>
__device__ __forceinline__ void take_all(const Grid& grid, const Piece* table) {
#pragma unroll 1
  for (std::uint32_t tile = block_index(); tile < grid.tiles; tile += block_count()) {
    const Piece& piece = table[find_piece(table, grid.pieces, tile)];
    take(piece, grid, tile - piece.first_tile);
  }
}

}  // namespace headrace::gpu
