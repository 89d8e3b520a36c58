// The work of one thread in one tile. The kernels are loops around these functions, which also
// compile for the host, so that all of the index arithmetic is tested without a GPU.
#pragma once

#include <cstdint>
#include <cstring>

#include "gpu/pieces.h"

#if defined(__CUDA_ARCH__) || defined(__HIP_DEVICE_COMPILE__)
#define HR_ON_GPU
#define HR_UNROLLED _Pragma("unroll")
#define HR_ROLLED _Pragma("unroll 1")
#else
#define HR_UNROLLED
#define HR_ROLLED
#endif

namespace headrace::gpu {

struct alignas(vector_bytes) Vector {
  std::uint64_t low;
  std::uint64_t high;
};

// The shared memory through which a tile of a transpose passes.
struct Square {
  Vector storage[square_side(vector_bytes) * (square_side(vector_bytes) + 1)];
};

// On the host, `load` and `store` trap where a GPU would, at an address that is not aligned to the
// word.
template <typename Word>
HR_SHARED Word load(std::uint64_t address) {
#ifdef HR_ON_GPU
  return *static_cast<const Word*>(global_pointer(address));
#else
  if (address % sizeof(Word) != 0) __builtin_trap();
  Word word;
  std::memcpy(&word, reinterpret_cast<const void*>(address), sizeof word);
  return word;
#endif
}

template <typename Word>
HR_SHARED void store(std::uint64_t address, Word word) {
#ifdef HR_ON_GPU
  *static_cast<Word*>(global_pointer(address)) = word;
#else
  if (address % sizeof(Word) != 0) __builtin_trap();
  std::memcpy(reinterpret_cast<void*>(address), &word, sizeof word);
#endif
}

// Adds a signed offset to an address. Offsets are summed as unsigned numbers, so that those of
// slots past the end may wrap.
HR_SHARED std::uint64_t offset_by(std::uint64_t address, std::uint32_t offset) {
  return address + static_cast<std::uint64_t>(std::int64_t{static_cast<std::int32_t>(offset)});
}

// Finds the piece that a tile belongs to, by binary search.
template <typename Piece>
HR_SHARED std::uint32_t find_piece(const Piece* table, std::uint32_t pieces, std::uint32_t tile) {
  std::uint32_t found = 0;
  HR_ROLLED
  while (pieces > 1) {
    const std::uint32_t half = pieces / 2;
    if (table[found + half].first_tile <= tile) found += half;
    pieces -= half;
  }
  return found;
}

// Returns the first of a strided copy's tiles that belongs to `round`.
HR_SHARED std::uint32_t round_start(const StridedCopy& piece, std::uint32_t round,
                                    const Grid& grid) {
  return static_cast<std::uint32_t>((std::uint64_t{piece.tiles} * round) >> grid.rounds_log2);
}

// One aligned vector of the destination. `begin` and `end` are the bounds of its run, relative to
// the vector.
struct Window {
  std::uint64_t dst;
  std::uint64_t src;
  std::int32_t begin;
  std::int32_t end;

  [[nodiscard]] HR_SHARED std::int32_t shift() const {
    return static_cast<std::int32_t>(src % vector_bytes);
  }
  // Returns true if the aligned vectors that hold the source bytes lie within the run.
  [[nodiscard]] HR_SHARED bool inside() const {
    return begin <= -shift() && end >= (shift() == 0 ? 16 : 32 - shift());
  }
};

// Returns the vector that starts `shift` bytes into `first`, and continues in `second`.
HR_SHARED Vector splice(Vector first, Vector second, std::int32_t shift) {
  const bool skip = shift >= 8;
  const std::uint64_t a = skip ? first.high : first.low;
  const std::uint64_t b = skip ? second.low : first.high;
  const std::uint64_t c = skip ? second.high : second.low;
  const std::int32_t bits = (shift & 7) * 8;
  return {(a >> bits) | ((b << 1) << (63 - bits)), (b >> bits) | ((c << 1) << (63 - bits))};
}

HR_SHARED void copy_edge(const Window& window) {
  constexpr std::int32_t batch = 4;
  const std::int32_t end = window.end < 16 ? window.end : 16;
  HR_ROLLED
  for (std::int32_t at = window.begin > 0 ? window.begin : 0; at < end; at += batch) {
    const std::uint64_t src = window.src + static_cast<std::uint32_t>(at);
    const std::uint64_t dst = window.dst + static_cast<std::uint32_t>(at);
    std::uint8_t bytes[batch] = {};
    HR_UNROLLED
    for (std::int32_t i = 0; i < batch; ++i) {
      if (at + i < end) bytes[i] = load<std::uint8_t>(src + static_cast<std::uint32_t>(i));
    }
    HR_UNROLLED
    for (std::int32_t i = 0; i < batch; ++i) {
      if (at + i < end) store(dst + static_cast<std::uint32_t>(i), bytes[i]);
    }
  }
}

// Here and below, a thread starts several loads before it uses one, to hide their latency.
inline constexpr std::uint32_t window_batch = 2;

HR_SHARED void copy_windows(const Window (&windows)[window_batch]) {
  Vector first[window_batch] = {};
  Vector second[window_batch] = {};
  HR_UNROLLED
  for (std::uint32_t i = 0; i < window_batch; ++i) {
    const std::uint64_t aligned = windows[i].src / vector_bytes * vector_bytes;
    if (windows[i].inside()) first[i] = load<Vector>(aligned);
    if (windows[i].inside() && windows[i].shift() != 0) {
      second[i] = load<Vector>(aligned + vector_bytes);
    }
  }
  HR_UNROLLED
  for (std::uint32_t i = 0; i < window_batch; ++i) {
    if (windows[i].inside()) store(windows[i].dst, splice(first[i], second[i], windows[i].shift()));
  }
  HR_UNROLLED
  for (const Window& window : windows) {
    if (!window.inside()) copy_edge(window);
  }
}

HR_SHARED void copy_contiguous(const ContiguousCopy& piece, std::uint32_t tile,
                               std::uint32_t thread) {
  constexpr std::uint32_t step = block_threads * vector_bytes;
  constexpr std::uint32_t steps = tile_bytes / step;
  const std::uint64_t skew = piece.dst % line_bytes;
  const std::uint64_t start = (std::uint64_t{tile} * tile_bytes) - skew;
  const std::uint32_t own = thread * vector_bytes;
  const std::uint64_t dst = piece.dst + start + own;
  const std::uint64_t src = piece.src + start + own;

  // These are the copy's bounds relative to this tile. Distant bounds are clamped, so that they fit
  // in 32 bits.
  constexpr std::uint32_t far = 2 * tile_bytes;
  const std::uint64_t left = piece.bytes - start;
  const auto end = static_cast<std::int32_t>(left < far ? left : far);
  const auto begin = tile == 0 ? static_cast<std::int32_t>(skew) : -std::int32_t{far};

  if (src % vector_bytes == 0 && begin <= 0 && left >= tile_bytes) {
    Vector vectors[steps];
    HR_UNROLLED
    for (std::uint64_t i = 0; i < steps; ++i) vectors[i] = load<Vector>(src + (i * step));
    HR_UNROLLED
    for (std::uint64_t i = 0; i < steps; ++i) store(dst + (i * step), vectors[i]);
    return;
  }
  HR_ROLLED
  for (std::uint32_t done = 0; done < tile_bytes && done < left; done += window_batch * step) {
    Window windows[window_batch];
    HR_UNROLLED
    for (std::uint32_t i = 0; i < window_batch; ++i) {
      const std::uint32_t ahead = done + (i * step);
      const auto at = static_cast<std::int32_t>(own + ahead);
      windows[i] = {dst + ahead, src + ahead, begin - at, end - at};
    }
    copy_windows(windows);
  }
}

// Computes the offsets of the slots `first`, `first` + block_threads, and so on.
template <std::uint32_t count>
struct Offsets {
  std::uint32_t dst[count] = {};
  std::uint32_t src[count] = {};

  // Only the axes from `innermost` outwards count.
  HR_SHARED Offsets(const StridedCopy& piece, std::uint32_t first, std::uint32_t innermost = 0) {
    std::uint32_t rest[count];
    HR_UNROLLED
    for (std::uint32_t i = 0; i < count; ++i) rest[i] = first + (i * block_threads);
    HR_ROLLED
    for (std::uint32_t level = innermost; level + 1 < piece.rank; ++level) {
      const StridedCopy::Axis axis = piece.axes[level];
      HR_UNROLLED
      for (std::uint32_t i = 0; i < count; ++i) {
        const std::uint32_t outer = divide(rest[i], axis);
        advance(i, axis, rest[i] - (outer * axis.extent));
        rest[i] = outer;
      }
    }
    const StridedCopy::Axis outermost = piece.axes[piece.rank - 1];
    HR_UNROLLED
    for (std::uint32_t i = 0; i < count; ++i) advance(i, outermost, rest[i]);
  }

  HR_SHARED void advance(std::uint32_t i, const StridedCopy::Axis& axis, std::uint32_t steps) {
    dst[i] += steps * static_cast<std::uint32_t>(axis.dst);
    src[i] += steps * static_cast<std::uint32_t>(axis.src);
  }
};

template <typename Word>
HR_SHARED void copy_words(const StridedCopy& piece, std::uint32_t tile, std::uint32_t thread) {
  constexpr std::uint32_t tile_slots = tile_bytes / sizeof(Word);
  constexpr std::uint32_t batch = sizeof(Word) >= 8 ? 4 : 8;
  const std::uint32_t tile_end = (tile + 1) * tile_slots;
  const std::uint32_t end = tile_end < piece.slots ? tile_end : piece.slots;
  const std::uint64_t dst = piece.dst;
  const std::uint64_t src = piece.src;
  HR_ROLLED
  for (std::uint32_t slot = (tile * tile_slots) + thread; slot < end;
       slot += batch * block_threads) {
    const Offsets<batch> offsets(piece, slot);
    Word words[batch] = {};
    HR_UNROLLED
    for (std::uint32_t i = 0; i < batch; ++i) {
      if (slot + (i * block_threads) < end) {
        words[i] = load<Word>(offset_by(src, offsets.src[i]));
      }
    }
    HR_UNROLLED
    for (std::uint32_t i = 0; i < batch; ++i) {
      if (slot + (i * block_threads) < end) store(offset_by(dst, offsets.dst[i]), words[i]);
    }
  }
}

HR_SHARED void copy_windowed(const StridedCopy& piece, std::uint32_t tile, std::uint32_t thread) {
  constexpr std::uint32_t tile_slots = tile_bytes / vector_bytes;
  const std::uint32_t tile_end = (tile + 1) * tile_slots;
  const std::uint32_t end = tile_end < piece.slots ? tile_end : piece.slots;
  const std::uint64_t dst = piece.dst;
  const std::uint64_t src = piece.src;
  HR_ROLLED
  for (std::uint32_t first = (tile * tile_slots) + thread; first < end;
       first += window_batch * block_threads) {
    const Offsets<window_batch> offsets(piece, first);
    const StridedCopy::Axis along = piece.axes[0];
    Window windows[window_batch];
    HR_UNROLLED
    for (std::uint32_t i = 0; i < window_batch; ++i) {
      const std::uint32_t slot = first + (i * block_threads);
      const std::uint32_t at = (slot - (divide(slot, along) * along.extent)) * vector_bytes;
      const std::uint64_t to = offset_by(dst, offsets.dst[i]);
      const auto skew = static_cast<std::uint32_t>(to % vector_bytes);
      windows[i] = {to - skew, offset_by(src, offsets.src[i]) - skew,
                    static_cast<std::int32_t>(skew - at),
                    slot < end ? static_cast<std::int32_t>(skew - at + piece.run) : 0};
    }
    copy_windows(windows);
  }
}

// Makes one half of a transpose. It copies from the source into `square` if `filling`, and
// otherwise from `square` to the destination.
template <typename Word, bool filling>
HR_SHARED void transpose(const StridedCopy& piece, std::uint32_t tile, std::uint32_t thread,
                         Square& square) {
  constexpr std::uint32_t side = square_side(sizeof(Word));
  // The padding spreads a column over the banks.
  constexpr std::uint32_t pitch = side + (sizeof(Word) < 4 ? 4 / sizeof(Word) : 1);
  static_assert(sizeof(Word) * side * pitch <= sizeof(Square));
  constexpr std::uint32_t lines_at_once = block_threads / side;
  constexpr std::uint32_t batch = sizeof(Word) >= 8 ? 4 : 8;

  const StridedCopy::Axis across = piece.axes[0];
  const StridedCopy::Axis down = piece.axes[1];
  const std::uint32_t band = divide(tile, across);
  const std::uint32_t plane = divide(band, down);
  const std::uint32_t x = (tile - (band * across.extent)) * side;
  const std::uint32_t y = (band - (plane * down.extent)) * side;
  Offsets<1> corner(piece, plane, 2);
  corner.advance(0, across, x);
  corner.advance(0, down, y);

  // A line is contiguous in the global memory that this half accesses, and its words go to adjacent
  // threads.
  const std::uint32_t lane = thread % side;
  if (lane >= (filling ? piece.height - y : piece.width - x)) return;
  const std::uint32_t lines = filling ? piece.width - x : piece.height - y;
  const auto stride = static_cast<std::uint32_t>(filling ? across.src : down.dst);
  const std::uint64_t origin =
      (filling ? offset_by(piece.src, corner.src[0]) : offset_by(piece.dst, corner.dst[0])) +
      (lane * sizeof(Word));
  auto* cells = reinterpret_cast<Word*>(square.storage);
  HR_ROLLED
  for (std::uint32_t first = thread / side; first < side; first += batch * lines_at_once) {
    Word words[batch] = {};
    HR_UNROLLED
    for (std::uint32_t i = 0; i < batch; ++i) {
      const std::uint32_t line = first + (i * lines_at_once);
      if (line >= lines) continue;
      words[i] =
          filling ? load<Word>(offset_by(origin, line * stride)) : cells[(lane * pitch) + line];
    }
    HR_UNROLLED
    for (std::uint32_t i = 0; i < batch; ++i) {
      const std::uint32_t line = first + (i * lines_at_once);
      if (filling) {
        cells[(line * pitch) + lane] = words[i];
      } else if (line < lines) {
        store(offset_by(origin, line * stride), words[i]);
      }
    }
  }
}

// `block.each(step)` has every thread call step(thread). `block.together(step)` also waits for all.
template <typename Word, typename Block>
HR_SHARED void copy_strided_as(const StridedCopy& piece, std::uint32_t tile, Square& square,
                               const Block& block) {
  if (piece.method == StridedCopy::Method::words) {
    return block.each([&](std::uint32_t thread) { copy_words<Word>(piece, tile, thread); });
  }
  block.together([&](std::uint32_t thread) { transpose<Word, true>(piece, tile, thread, square); });
  block.together(
      [&](std::uint32_t thread) { transpose<Word, false>(piece, tile, thread, square); });
}

// Copies the tile with index `place` within a round. There may be no such tile, since rounds differ
// in length by one.
template <typename Block>
HR_SHARED void copy_strided(const StridedCopy& piece, const Grid& grid, std::uint32_t round,
                            std::uint32_t place, Square& square, const Block& block) {
  const std::uint32_t tile = round_start(piece, round, grid) + place;
  if (tile >= round_start(piece, round + 1, grid)) return;
  if (piece.method == StridedCopy::Method::windows) {
    block.each([&](std::uint32_t thread) { copy_windowed(piece, tile, thread); });
  } else if (piece.word_bytes == 16) {
    copy_strided_as<Vector>(piece, tile, square, block);
  } else if (piece.word_bytes == 8) {
    copy_strided_as<std::uint64_t>(piece, tile, square, block);
  } else if (piece.word_bytes == 4) {
    copy_strided_as<std::uint32_t>(piece, tile, square, block);
  } else if (piece.word_bytes == 2) {
    copy_strided_as<std::uint16_t>(piece, tile, square, block);
  } else {
    copy_strided_as<std::uint8_t>(piece, tile, square, block);
  }
}

// Returns this thread's share of the tile's fingerprint.
HR_SHARED std::uint64_t fingerprint_share(const FingerprintSpan& piece, std::uint32_t tile,
                                          std::uint32_t thread) {
  constexpr std::uint32_t step = block_threads * vector_bytes;
  constexpr std::uint32_t batch = 4;
  const std::uint64_t start = std::uint64_t{tile} * fingerprint_tile_bytes;
  const std::uint64_t left = piece.bytes - start;
  const auto end =
      static_cast<std::uint32_t>(left < fingerprint_tile_bytes ? left : fingerprint_tile_bytes);
  std::uint64_t sum = 0;
  HR_ROLLED
  for (std::uint32_t at = thread * vector_bytes; at < end; at += batch * step) {
    Vector vectors[batch] = {};
    HR_UNROLLED
    for (std::uint32_t i = 0; i < batch; ++i) {
      if (at + (i * step) < end) {
        vectors[i] = load<Vector>(piece.src + start + at + (std::uint64_t{i} * step));
      }
    }
    HR_UNROLLED
    for (std::uint32_t i = 0; i < batch; ++i) {
      const std::uint64_t word = ((start + at) / 8) + (i * step / 8);
      const std::uint64_t terms = hr_fingerprint_term(vectors[i].low, word) +
                                  hr_fingerprint_term(vectors[i].high, word + 1);
      sum += at + (i * step) < end ? terms : 0;
    }
  }
  return sum;
}

// Returns the vector at this offset of a span, with zeros in place of the bytes past its end.
HR_SHARED Vector load_padded(const HashSpan& piece, std::uint64_t at) {
  if (at + vector_bytes <= piece.bytes && piece.src % vector_bytes == 0)
    return load<Vector>(piece.src + at);
  Vector vector{};
  HR_ROLLED
  for (std::uint32_t i = 0; i < sizeof vector.low; ++i) {
    const std::uint64_t high = at + sizeof vector.low + i;
    if (at + i < piece.bytes)
      vector.low |= std::uint64_t{load<std::uint8_t>(piece.src + at + i)} << (8 * i);
    if (high < piece.bytes)
      vector.high |= std::uint64_t{load<std::uint8_t>(piece.src + high)} << (8 * i);
  }
  return vector;
}

// The values of hr_hash_key, which a block computes once for each tile.
struct HashKeys {
  static constexpr std::uint32_t sums = 4;

  HR_SHARED void fill(std::uint32_t thread) {
    if (thread < HR_HASH_ROWS + sums - 1)
      rows[thread] = {hr_hash_key(2ULL * thread), hr_hash_key((2ULL * thread) + 1)};
  }

  Vector rows[HR_HASH_ROWS + sums - 1];
};

// Returns this thread's share of the tile's hash. nvcc 13.0 never finishes a kernel that inlines
// it.
#ifdef __CUDACC__
inline __host__ __device__ __noinline__
#else
HR_SHARED
#endif
    hr_hash hash_share(HashSpan piece, std::uint32_t tile, std::uint32_t thread,
                       const HashKeys& keys) {
  constexpr std::uint64_t row_bytes = HR_HASH_BLOCK_BYTES / HR_HASH_ROWS;
  constexpr std::uint32_t batch = 4;
  const std::uint64_t column = (std::uint64_t{tile} * block_threads) + thread;
  const std::uint64_t block = column / HR_HASH_COLUMNS * HR_HASH_BLOCK_BYTES;
  if (block >= piece.bytes) return {};
  const std::uint64_t start = block + (column % HR_HASH_COLUMNS * vector_bytes);
  std::uint64_t sums[HashKeys::sums] = {};
  const auto add = [&](const Vector& vector, std::uint32_t row) {
    HR_UNROLLED
    for (std::uint32_t j = 0; j < HashKeys::sums; ++j) {
      sums[j] += hr_hash_product(vector.low, keys.rows[row + j].low);
      sums[j] += hr_hash_product(vector.high, keys.rows[row + j].high);
    }
  };
  if (piece.bytes - block >= HR_HASH_BLOCK_BYTES && piece.src % vector_bytes == 0) {
    HR_ROLLED
    for (std::uint32_t row = 0; row < HR_HASH_ROWS; row += batch) {
      Vector vectors[batch];
      HR_UNROLLED
      for (std::uint32_t i = 0; i < batch; ++i)
        vectors[i] = load<Vector>(piece.src + start + ((row + i) * row_bytes));
      HR_UNROLLED
      for (std::uint32_t i = 0; i < batch; ++i) add(vectors[i], row + i);
    }
  } else {
    HR_ROLLED
    for (std::uint32_t row = 0; row < HR_HASH_ROWS; ++row)
      add(load_padded(piece, start + (row * row_bytes)), row);
  }
  const hr_hash first = hr_hash_term(sums[0], sums[1], 2 * column);
  const hr_hash second = hr_hash_term(sums[2], sums[3], (2 * column) + 1);
  return {first.low + second.low, first.high + second.high};
}

}  // namespace headrace::gpu
