// This file is compiled once for each instruction set. It must not instantiate a template or inline
// function that another file uses: the linker could keep this build of it, and run it on a
// processor that lacks the instructions.
#include "simd/kernels.h"

#include "simd/vectors.h"  // This must come before xxhash.h includes the intrinsics.

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <cstring>

namespace headrace::simd {
namespace {

// `gather` hashes this much at a time, which is little enough that prefetches stay in flight
// meanwhile.
constexpr std::size_t tile_bytes = 2048;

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
        stream_lines<true, is_read_once ? Prefetch::once : Prefetch::keep>(dst, src, bytes, tile);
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

void HEADRACE_ISA_COPY(const hr_box* boxes, std::size_t count, bool bypass_cache);
void HEADRACE_ISA_REDUCE(const Reduce& job);
void HEADRACE_ISA_CAST(std::byte* dst, DType to, const std::byte* src, DType from,
                       std::size_t count);

extern const Kernels HEADRACE_ISA{
    HEADRACE_ISA_NAME, HEADRACE_ISA_COPY,   checksum, gather,           scatter, has_nan,
    fingerprint,       HEADRACE_ISA_REDUCE, relay,    HEADRACE_ISA_CAST};

}  // namespace headrace::simd
