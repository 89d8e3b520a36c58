// This file is compiled once for each instruction set. It must not instantiate a template or inline
// function that another file uses: the linker could keep this build of it, and run it on a
// processor that lacks the instructions.
#include "simd/kernels.h"

#ifdef __x86_64__
// GCC 12 warns of the undefined vectors that its own intrinsics start from.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <cstring>

namespace headrace::simd {
namespace {

constexpr std::size_t line_bytes = 64;
// Loads are prefetched this far ahead, because hardware prefetchers stop at each small page.
constexpr std::size_t prefetch_bytes = 4096;
// Shorter runs go through the cache, since the partial lines at their ends cost more than bypassing
// it saves.
constexpr std::size_t shortest_streamed_run = 1024;
// `gather` hashes this much at a time, which is little enough that prefetches stay in flight
// meanwhile.
constexpr std::size_t tile_bytes = 2048;
// Short runs are moved in squares with this side, so that a transpose reuses its cache lines.
constexpr std::uint64_t square_side = 32;

#if defined(__AVX512F__)
using Vector = __m512i;
void store_past_cache(Vector* dst, Vector value) { _mm512_stream_si512(dst, value); }
#elif defined(__AVX2__)
using Vector = __m256i;
void store_past_cache(Vector* dst, Vector value) { _mm256_stream_si256(dst, value); }
#elif defined(__x86_64__)
using Vector = __m128i;
void store_past_cache(Vector* dst, Vector value) { _mm_stream_si128(dst, value); }
#else
using Vector = std::uint64_t __attribute__((vector_size(16)));
void store_past_cache(Vector* dst, Vector value) { *dst = value; }
#endif

// Fences non-temporal stores, which the lock that publishes them does not order.
void publish_stores() {
#ifdef __x86_64__
  _mm_sfence();
#endif
}

std::size_t least(std::size_t a, std::size_t b) { return a < b ? a : b; }

std::size_t bytes_to_line(const std::byte* address) {
  return -reinterpret_cast<std::uintptr_t>(address) % line_bytes;
}

// Copies whole cache lines to an aligned `dst`, bypassing the cache. If `with_echo` is set, it also
// copies them to `echo`. If `is_read_once` is set, the source stays out of the outer caches too.
template <bool with_echo, bool is_read_once = false>
void stream_lines(std::byte* dst, const std::byte* src, std::size_t bytes, std::byte* echo) {
  for (std::size_t line = 0; line < bytes; line += line_bytes) {
    __builtin_prefetch(src + line + prefetch_bytes, 0, is_read_once ? 0 : 3);
    for (std::size_t at = line; at < line + line_bytes; at += sizeof(Vector)) {
      Vector value;
      std::memcpy(&value, src + at, sizeof value);
      store_past_cache(reinterpret_cast<Vector*>(dst + at), value);
      if constexpr (with_echo) std::memcpy(echo + at, &value, sizeof value);
    }
  }
}

void stream_run(std::byte* dst, const std::byte* src, std::size_t bytes) {
  const std::size_t head = least(bytes, bytes_to_line(dst));
  const std::size_t body = (bytes - head) / line_bytes * line_bytes;
  std::memcpy(dst, src, head);
  stream_lines<false>(dst + head, src + head, body, nullptr);
  std::memcpy(dst + head + body, src + head + body, bytes - head - body);
}

// Calls move(dst, src) at each point of the box's axes from `axis` on.
template <typename Move>
void walk(const hr_box& box, std::uint64_t axis, std::byte* dst, const std::byte* src, Move move) {
  const auto step = [](std::uint64_t index, std::int64_t stride) {
    return static_cast<std::int64_t>(index) * stride;
  };
  const std::uint64_t rank = least(box.rank, HR_BOX_AXES);
  if (axis >= rank) return move(dst, src);

  const std::uint64_t rows = box.extent[axis];
  const std::int64_t dst_row = box.dst_stride[axis];
  const std::int64_t src_row = box.src_stride[axis];
  if (axis + 1 == rank) {
    for (std::uint64_t i = 0; i < rows; ++i) move(dst + step(i, dst_row), src + step(i, src_row));
    return;
  }
  if (axis + 2 < rank || box.run >= line_bytes) {
    for (std::uint64_t i = 0; i < rows; ++i) {
      walk(box, axis + 1, dst + step(i, dst_row), src + step(i, src_row), move);
    }
    return;
  }
  const std::uint64_t columns = box.extent[axis + 1];
  const std::int64_t dst_column = box.dst_stride[axis + 1];
  const std::int64_t src_column = box.src_stride[axis + 1];
  for (std::uint64_t top = 0; top < rows; top += square_side) {
    for (std::uint64_t left = 0; left < columns; left += square_side) {
      for (std::uint64_t i = top; i < least(rows, top + square_side); ++i) {
        for (std::uint64_t j = left; j < least(columns, left + square_side); ++j) {
          move(dst + step(i, dst_row) + step(j, dst_column),
               src + step(i, src_row) + step(j, src_column));
        }
      }
    }
  }
}

template <std::size_t bytes>
constexpr auto move_element =
    [](std::byte* dst, const std::byte* src) { std::memcpy(dst, src, bytes); };

void copy_box(const hr_box& box, bool bypass_cache) {
  const auto each = [&](auto move) {
    walk(box, 0, static_cast<std::byte*>(box.dst), static_cast<const std::byte*>(box.src), move);
  };
  const std::size_t run = box.run;
  if (bypass_cache && run >= shortest_streamed_run) {
    return each([run](std::byte* dst, const std::byte* src) { stream_run(dst, src, run); });
  }
  switch (run) {
    case 1:
      return each(move_element<1>);
    case 2:
      return each(move_element<2>);
    case 4:
      return each(move_element<4>);
    case 8:
      return each(move_element<8>);
    case 16:
      return each(move_element<16>);
    default:
      return each([run](std::byte* dst, const std::byte* src) { std::memcpy(dst, src, run); });
  }
}

void copy_boxes(const hr_box* boxes, std::size_t count, bool bypass_cache) {
  for (std::size_t i = 0; i < count; ++i) copy_box(boxes[i], bypass_cache);
  if (bypass_cache) publish_stores();
}

std::uint64_t checksum(const void* data, std::size_t bytes) { return XXH3_64bits(data, bytes); }

// Masks that find a NaN among the floats in a 64-bit word. Adding `bias` to their magnitudes
// carries into the sign bit of exactly those that are NaN.
struct NanTest {
  std::uint64_t magnitudes = 0;
  std::uint64_t bias = 0;
};

NanTest nan_test_for(DType dtype) {
  switch (dtype) {
    case DType::f64:
    case DType::c128:
      return {0x7fff'ffff'ffff'ffff, 0x000f'ffff'ffff'ffff};
    case DType::f32:
    case DType::c64:
      return {0x7fff'ffff'7fff'ffff, 0x007f'ffff'007f'ffff};
    case DType::f16:
    case DType::c32:
      return {0x7fff'7fff'7fff'7fff, 0x03ff'03ff'03ff'03ff};
    case DType::bf16:
      return {0x7fff'7fff'7fff'7fff, 0x007f'007f'007f'007f};
    case DType::f8_e5m2:
      return {0x7f7f'7f7f'7f7f'7f7f, 0x0303'0303'0303'0303};
    case DType::f8_e4m3:
      return {0x7f7f'7f7f'7f7f'7f7f, 0x0101'0101'0101'0101};
    default:
      return {};
  }
}

bool finds_nan(const std::byte* data, std::size_t bytes, NanTest test) {
  std::uint64_t carries = 0;
  const auto add = [&](std::size_t at, std::size_t count) {
    std::uint64_t word = 0;
    std::memcpy(&word, data + at, count);
    carries |= (word & test.magnitudes) + test.bias;
  };
  const std::size_t words = bytes / sizeof carries;
  for (std::size_t i = 0; i < words; ++i) add(i * sizeof carries, sizeof carries);
  if (const std::size_t rest = bytes % sizeof carries; rest > 0) add(bytes - rest, rest);
  return (carries & ~test.magnitudes) != 0;
}

bool has_nan(const std::byte* data, std::size_t bytes, DType dtype) {
  const NanTest test = nan_test_for(dtype);
  return test.magnitudes != 0 && finds_nan(data, bytes, test);
}

// Copies a run past the cache unless it is in place, and adds it to the hash. Returns whether the
// test finds NaN in it.
template <bool is_read_once>
bool copy_and_hash(XXH3_state_t& state, std::byte* dst, const std::byte* src, std::size_t left,
                   NanTest test) {
  alignas(line_bytes) std::byte tile[tile_bytes];  // NOLINT(modernize-avoid-c-arrays): see the top
  bool found = false;
  while (left > 0) {
    std::size_t bytes = left;
    const std::byte* stored = dst;
    if (src != dst) {
      if (const std::size_t head = bytes_to_line(dst); head > 0 || left < line_bytes) {
        bytes = head > 0 ? least(head, left) : left;
        std::memcpy(dst, src, bytes);
      } else {
        bytes = least(left / line_bytes * line_bytes, tile_bytes);
        stream_lines<true, is_read_once>(dst, src, bytes, tile);
        stored = tile;
      }
    }
    XXH3_64bits_update(&state, stored, bytes);
    if (test.magnitudes != 0 && finds_nan(stored, bytes, test)) found = true;
    dst += bytes;
    src += bytes;
    left -= bytes;
  }
  return found;
}

std::uint64_t gather(std::byte* dst, Run* runs, std::size_t count) {
  XXH3_state_t state{};
  XXH3_64bits_reset(&state);
  for (std::size_t i = 0; i < count; ++i) {
    Run& run = runs[i];
    if (copy_and_hash<false>(state, dst, run.data, run.bytes, nan_test_for(run.scan_as)))
      run.has_nan = true;
    dst += run.bytes;
  }
  publish_stores();
  return XXH3_64bits_digest(&state);
}

std::uint64_t scatter(const std::byte* src, const Destination* destinations, std::size_t count) {
  XXH3_state_t state{};
  XXH3_64bits_reset(&state);
  for (std::size_t i = 0; i < count; ++i) {
    const auto [dst, bytes] = destinations[i];
    if (dst == nullptr) {
      XXH3_64bits_update(&state, src, bytes);
    } else {
      copy_and_hash<true>(state, dst, src, bytes, {});
    }
    src += bytes;
  }
  publish_stores();
  return XXH3_64bits_digest(&state);
}

std::uint64_t fingerprint(const void* data, std::size_t bytes, std::uint64_t first_word) {
  std::uint64_t sum = 0;
  for (std::size_t i = 0; i < bytes / sizeof sum; ++i) {
    std::uint64_t word = 0;
    std::memcpy(&word, static_cast<const std::byte*>(data) + (i * sizeof word), sizeof word);
    sum += hr_fingerprint_term(word, first_word + i);
  }
  return sum;
}

void relay(std::byte* dst, std::byte* middle, const std::byte* src, std::size_t bytes) {
  std::size_t at = 0;
  for (; at + sizeof(Vector) <= bytes; at += sizeof(Vector)) {
    std::memcpy(dst + at, middle + at, sizeof(Vector));
    std::memcpy(middle + at, src + at, sizeof(Vector));
  }
  std::memcpy(dst + at, middle + at, bytes - at);
  std::memcpy(middle + at, src + at, bytes - at);
}

}  // namespace

void HEADRACE_ISA_REDUCE(const Reduce& job);
void HEADRACE_ISA_CAST(std::byte* dst, DType to, const std::byte* src, DType from,
                       std::size_t count);

extern const Kernels HEADRACE_ISA{
    HEADRACE_ISA_NAME, copy_boxes,          checksum, gather,           scatter, has_nan,
    fingerprint,       HEADRACE_ISA_REDUCE, relay,    HEADRACE_ISA_CAST};

}  // namespace headrace::simd
