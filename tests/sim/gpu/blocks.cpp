#include "sim/gpu/blocks.h"

#include "gpu/tiles.h"

namespace headrace::sim {
namespace {

struct ThreadLoop {
  static void each(const auto& step) {
    for (std::uint32_t thread = 0; thread < gpu::block_threads; ++thread) step(thread);
  }
  static void together(const auto& step) { each(step); }
};

}  // namespace

void run_block(const gpu::Grid& grid, const gpu::ContiguousCopy* table, std::uint32_t /*round*/,
               std::uint32_t tile) {
  const gpu::ContiguousCopy piece = table[find_piece(table, grid.pieces, tile)];
  ThreadLoop::each(
      [&](std::uint32_t thread) { copy_contiguous(piece, tile - piece.first_tile, thread); });
}

void run_block(const gpu::Grid& grid, const gpu::StridedCopy* table, std::uint32_t round,
               std::uint32_t tile) {
  const gpu::StridedCopy piece = table[find_piece(table, grid.pieces, tile)];
  gpu::Square square;
  copy_strided(piece, grid, round, tile - piece.first_tile, square, ThreadLoop());
}

void run_block(const gpu::Grid& grid, const gpu::FingerprintSpan* table, std::uint32_t /*round*/,
               std::uint32_t tile) {
  const gpu::FingerprintSpan piece = table[find_piece(table, grid.pieces, tile)];
  auto sum = gpu::load<std::uint64_t>(piece.sum);
  ThreadLoop::each([&](std::uint32_t thread) {
    sum += fingerprint_share(piece, tile - piece.first_tile, thread);
  });
  gpu::store(piece.sum, sum);
}

void run_block(const gpu::Grid& grid, const gpu::HashSpan* table, std::uint32_t /*round*/,
               std::uint32_t tile) {
  const gpu::HashSpan piece = table[find_piece(table, grid.pieces, tile)];
  gpu::HashKeys keys;
  ThreadLoop::each([&](std::uint32_t thread) { keys.fill(thread); });
  ThreadLoop::each([&](std::uint32_t thread) {
    const hr_hash share = hash_share(piece, tile - piece.first_tile, thread, keys);
    const std::uint64_t high = piece.sum + sizeof share.low;
    gpu::store(piece.sum, gpu::load<std::uint64_t>(piece.sum) + share.low);
    gpu::store(high, gpu::load<std::uint64_t>(high) + share.high);
  });
}

}  // namespace headrace::sim
