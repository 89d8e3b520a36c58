#include "gpu/launch_config.h"

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <utility>

#include "gpu/abi.h"

namespace headrace::gpu {
namespace {

// One StridedCopy moves at most this many bytes, and reaches at most this far from its origin.
constexpr std::uint64_t max_strided_bytes = std::uint64_t{1} << 30;
// Runs of at least this many words use the windows method. It pays for two partial vectors in each
// run, while the words method computes an index for each word.
constexpr std::uint64_t window_run_words = 256;
// A narrower transpose would leave most of its tile empty, and the cache serves it well enough.
constexpr std::uint64_t narrowest_transpose = 16;
// A round is about this many tiles, so that it fits in the cache. It has several tiles for each
// piece, since each piece may leave one block idle.
constexpr std::uint64_t round_tiles = 256;
constexpr std::uint64_t round_tiles_per_piece = 8;
constexpr std::uint64_t max_rounds = 1 << 15;

constexpr std::uint32_t narrow(std::uint64_t value) { return static_cast<std::uint32_t>(value); }

constexpr std::uint32_t pieces_of(std::uint64_t amount, std::uint64_t unit) {
  return narrow((amount + unit - 1) / unit);
}

std::uint64_t magnitude(std::int64_t stride) {
  return static_cast<std::uint64_t>(std::abs(stride));
}

void add_axis(StridedCopy& piece, std::uint32_t extent, std::int64_t dst, std::int64_t src) {
  piece.axes[piece.rank++] = {extent, reciprocal_of(extent), static_cast<std::int32_t>(dst),
                              static_cast<std::int32_t>(src)};
  piece.slots *= extent;
}

// Returns the innermost axis along which these strides leave no gaps, or the box's rank if no such
// axis is long enough.
std::uint64_t dense_axis(const hr_box& box, const std::int64_t* strides) {
  for (std::uint64_t axis = box.rank; axis-- > 0;) {
    if (std::cmp_equal(strides[axis], box.run) && box.extent[axis] >= narrowest_transpose) {
      return axis;
    }
  }
  return box.rank;
}

StridedCopy strided_copy_of(const hr_box& box) {
  StridedCopy piece{};
  piece.dst = address_of(box.dst);
  piece.src = address_of(box.src);
  piece.run = narrow(box.run);
  piece.slots = 1;

  std::uint64_t bits = piece.dst | piece.src | box.run | vector_bytes;
  for (std::uint64_t axis = 0; axis < box.rank; ++axis) {
    if (box.extent[axis] == 1) continue;
    bits |= magnitude(box.dst_stride[axis]) | magnitude(box.src_stride[axis]);
  }
  const std::uint32_t word = 1U << std::countr_zero(bits);
  piece.word_bytes = static_cast<std::uint8_t>(word);

  const std::uint64_t across = dense_axis(box, box.dst_stride);
  const std::uint64_t down = dense_axis(box, box.src_stride);
  const bool transposes = box.run == word && across != down && std::max(across, down) < box.rank;
  std::uint32_t tile_slots = tile_bytes / word;
  if (transposes) {
    piece.method = StridedCopy::Method::transpose;
    piece.width = narrow(box.extent[across]);
    piece.height = narrow(box.extent[down]);
    tile_slots = 1;
    for (const std::uint64_t axis : {across, down}) {
      add_axis(piece, pieces_of(box.extent[axis], square_side(word)), box.dst_stride[axis],
               box.src_stride[axis]);
    }
  } else if (word < vector_bytes && box.run >= window_run_words * word) {
    piece.method = StridedCopy::Method::windows;
    tile_slots = tile_bytes / vector_bytes;
    add_axis(piece, pieces_of(box.run + vector_bytes - word, vector_bytes), vector_bytes,
             vector_bytes);
  } else if (box.run > word) {
    add_axis(piece, piece.run / word, word, word);
  }

  for (std::uint64_t axis = box.rank; axis-- > 0;) {
    if (box.extent[axis] == 1 || (transposes && (axis == across || axis == down))) continue;
    add_axis(piece, narrow(box.extent[axis]), box.dst_stride[axis], box.src_stride[axis]);
  }
  // A transpose indexes its planes by the axes after the first two, so it needs at least one of
  // those.
  if (piece.rank == (transposes ? 2 : 0)) add_axis(piece, 1, 0, 0);
  piece.tiles = pieces_of(piece.slots, tile_slots);
  return piece;
}

template <typename Piece, typename Tiles>
Grid number(std::span<Piece> pieces, const Tiles& tiles_of) {
  Grid grid{narrow(pieces.size()), 0, 0};
  for (Piece& piece : pieces) {
    piece.first_tile = grid.tiles;
    grid.tiles += tiles_of(piece);
  }
  return grid;
}

}  // namespace

ContiguousCopy contiguous_copy_of(const hr_box& box) {
  return {0, address_of(box.dst), address_of(box.src), box.run};
}

void add_strided_copies(const hr_box& box, std::vector<StridedCopy>& out) {
  // A box that is too large is halved in the direction in which it reaches furthest, which is an
  // axis or its run.
  std::uint64_t bytes = box.run;
  std::uint64_t reach = box.run;
  std::uint64_t furthest = box.run - 1;
  std::uint64_t cut = box.rank;
  for (std::uint64_t axis = 0; axis < box.rank; ++axis) {
    const std::uint64_t own = (box.extent[axis] - 1) * std::max(magnitude(box.dst_stride[axis]),
                                                                magnitude(box.src_stride[axis]));
    bytes *= box.extent[axis];
    reach += own;
    if (own > furthest) {
      furthest = own;
      cut = axis;
    }
  }
  if (std::max(bytes, reach) <= max_strided_bytes) return out.push_back(strided_copy_of(box));

  hr_box first = box;
  hr_box second = box;
  const bool in_run = cut == box.rank;
  std::uint64_t& kept = in_run ? first.run : first.extent[cut];
  kept /= 2;
  // Rounding to a cache line keeps the second half aligned as well as the first.
  if (kept > line_bytes) kept -= kept % line_bytes;
  (in_run ? second.run : second.extent[cut]) -= kept;
  const auto moved = [&](const void* origin, const std::int64_t* strides) {
    return address_of(origin) + (in_run ? kept : kept * static_cast<std::uint64_t>(strides[cut]));
  };
  second.dst = reinterpret_cast<void*>(moved(box.dst, box.dst_stride));
  second.src = reinterpret_cast<const void*>(moved(box.src, box.src_stride));
  add_strided_copies(first, out);
  add_strided_copies(second, out);
}

Grid arrange(std::span<ContiguousCopy> pieces) {
  return number(pieces, [](const ContiguousCopy& piece) {
    return pieces_of((piece.dst % line_bytes) + piece.bytes, tile_bytes);
  });
}

Grid arrange(std::span<FingerprintSpan> pieces) {
  return number(pieces, [](const FingerprintSpan& piece) {
    return pieces_of(piece.bytes, fingerprint_tile_bytes);
  });
}

Grid arrange(std::span<HashSpan> pieces) {
  return number(pieces,
                [](const HashSpan& piece) { return pieces_of(piece.bytes, HashSpan::tile_bytes); });
}

Grid arrange(std::span<StridedCopy> pieces, bool in_rounds) {
  std::uint64_t rounds = 1;
  if (in_rounds && pieces.size() > 1) {
    std::uint64_t tiles = 0;
    for (const StridedCopy& piece : pieces) tiles += piece.tiles;
    rounds = tiles / std::max(round_tiles, round_tiles_per_piece * pieces.size());
    rounds = std::bit_floor(std::clamp<std::uint64_t>(rounds, 1, max_rounds));
  }
  Grid grid =
      number(pieces, [&](const StridedCopy& piece) { return pieces_of(piece.tiles, rounds); });
  grid.rounds_log2 = static_cast<std::uint32_t>(std::countr_zero(rounds));
  return grid;
}

}  // namespace headrace::gpu
