#include "sim/gpu/launch.h"

#include <cstring>
#include <utility>
#include <vector>

#include "sim/core/memory.h"
#include "sim/core/queues.h"
#include "sim/core/rules.h"
#include "sim/gpu/blocks.h"

namespace headrace::sim {
namespace {

using gpu::ContiguousCopy;
using gpu::FingerprintSpan;
using gpu::Grid;
using gpu::HashSpan;
using gpu::StridedCopy;

// These turn a piece's addresses into those where its bytes really are.
void translate(std::uint64_t& address, std::uint64_t bytes, Claims& claims,
               std::uint64_t before = 0) {
  address = reinterpret_cast<std::uint64_t>(claims.add(address - before, before + bytes)) + before;
}

void translate(ContiguousCopy& piece, Claims& claims) {
  translate(piece.dst, piece.bytes, claims);
  translate(piece.src, piece.bytes, claims);
}

void translate(FingerprintSpan& piece, Claims& claims) {
  translate(piece.sum, sizeof(std::uint64_t), claims);
  translate(piece.src, piece.bytes, claims);
}

void translate(HashSpan& piece, Claims& claims) {
  translate(piece.sum, sizeof(hr_hash), claims);
  translate(piece.src, piece.bytes, claims);
}

void translate(StridedCopy& piece, Claims& claims) {
  const auto end = [&](std::uint64_t& origin, std::int32_t StridedCopy::Axis::* stride) {
    const bool windows = piece.method == StridedCopy::Method::windows;
    const bool transposes = piece.method == StridedCopy::Method::transpose;
    std::int64_t before = 0;
    std::int64_t after = windows ? piece.run : piece.word_bytes;
    for (std::size_t axis = windows ? 1 : 0; axis < piece.rank; ++axis) {
      std::int64_t extent = piece.axes[axis].extent;
      if (transposes && axis < 2) extent = axis == 0 ? piece.width : piece.height;
      const std::int64_t reach = (extent - 1) * piece.axes[axis].*stride;
      reach < 0 ? before -= reach : after += reach;
    }
    translate(origin, static_cast<std::uint64_t>(after), claims,
              static_cast<std::uint64_t>(before));
  };
  end(piece.dst, &StridedCopy::Axis::dst);
  end(piece.src, &StridedCopy::Axis::src);
}

template <typename Piece>
std::vector<Piece> read_table(const void* table, const Grid& grid, Claims& claims) {
  std::vector<Piece> pieces(grid.pieces);
  std::memcpy(pieces.data(), table, pieces.size() * sizeof(Piece));
  for (Piece& piece : pieces) translate(piece, claims);
  return pieces;
}

template <typename Piece>
void queue_kernel(const Launch& launch) {
  const Grid grid = *static_cast<const Grid*>(launch.arguments[0]);
  const std::size_t table_bytes = grid.pieces * sizeof(Piece);
  Claims claims(launch.device, Claims::By::kernel);
  std::vector<Piece> pieces;
  const std::byte* table = nullptr;  // in memory, and so read only when the kernel runs
  if (launch.tier == gpu::value_tiers) {
    table = claims.add(*static_cast<const std::uint64_t*>(launch.arguments[1]), table_bytes);
  } else {
    const auto* value = static_cast<const std::byte*>(launch.arguments[1]);
    const std::vector<std::byte> whole(value, value + gpu::tier_bytes[launch.tier]);
    if (table_bytes > whole.size()) refuse(Refusal::invalid_value, "a table outgrows its tier");
    pieces = read_table<Piece>(whole.data(), grid, claims);
  }

  auto run = [launch, grid, table, by_value = std::move(pieces)] {
    Claims late(launch.device, Claims::By::kernel);
    const std::vector<Piece> read = table ? read_table<Piece>(table, grid, late) : by_value;
    for (std::uint32_t round = 0; round < launch.rounds; ++round) {
      for (std::uint32_t block = 0; block < launch.blocks; ++block) {
        for (std::uint32_t tile = block; tile < grid.tiles; tile += launch.blocks) {
          run_block(grid, read.data(), round, tile);
        }
      }
    }
  };
  the<Queues>().post(launch.device, launch.stream,
                     {.claimed = claims.take(), .run = std::move(run)});
}

}  // namespace

Kernel find_kernel(std::string_view name) {
  if (name == ContiguousCopy::kernel) return queue_kernel<ContiguousCopy>;
  if (name == StridedCopy::kernel) return queue_kernel<StridedCopy>;
  if (name == HashSpan::kernel) return queue_kernel<HashSpan>;
  return name == FingerprintSpan::kernel ? queue_kernel<FingerprintSpan> : nullptr;
}

}  // namespace headrace::sim
