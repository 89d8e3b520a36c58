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

constexpr std::size_t hash_sums = 4;
constexpr std::size_t row_words = std::size_t{2} * HR_HASH_COLUMNS;
constexpr std::size_t lanes = sizeof(Vector) / sizeof(std::uint64_t);
constexpr std::uint64_t low_half = 0xffff'ffffU;
using Words = std::uint64_t __attribute__((vector_size(sizeof(Vector))));
using Halves = std::uint32_t __attribute__((vector_size(sizeof(Vector))));

// Multiplies the low halves of the words. Compilers do not find the narrow instruction themselves.
Words multiply_low(Words a, Words b) {
  [[maybe_unused]] const auto x = reinterpret_cast<Vector>(a);
  [[maybe_unused]] const auto y = reinterpret_cast<Vector>(b);
#if defined(__AVX512F__)
  return reinterpret_cast<Words>(_mm512_mul_epu32(x, y));
#elif defined(__AVX2__)
  return reinterpret_cast<Words>(_mm256_mul_epu32(x, y));
#elif defined(__x86_64__)
  return reinterpret_cast<Words>(_mm_mul_epu32(x, y));
#else
  return (a & low_half) * (b & low_half);
#endif
}

Words add_halves(Words a, Words b) {
  return reinterpret_cast<Words>(reinterpret_cast<Halves>(a) + reinterpret_cast<Halves>(b));
}

// NOLINTBEGIN(modernize-avoid-c-arrays): see the top
struct HashKeys {
  HashKeys() {
    for (std::size_t row = 0; row < HR_HASH_ROWS + hash_sums - 1; ++row) {
      for (std::size_t i = 0; i < lanes; ++i) rows[row][i] = hr_hash_key((2 * row) + (i % 2));
    }
  }

  Words rows[HR_HASH_ROWS + hash_sums - 1] = {};
};

// The arguments of hr_hash_term, or its results, for one term in each lane.
struct HashTerms {
  Words low{};
  Words high{};
};

// Returns the sums of the columns of a block that the vector at `strip` begins.
HashTerms sum_columns(const std::byte* strip, const HashKeys& keys) {
  Words sums[hash_sums] = {};
#pragma GCC unroll 4
  for (std::size_t row = 0; row < HR_HASH_ROWS; ++row, strip += line_bytes) {
    __builtin_prefetch(strip + prefetch_bytes);
    Words data;
    std::memcpy(&data, strip, sizeof data);
    for (std::size_t j = 0; j < hash_sums; ++j) {
      const Words keyed = add_halves(data, keys.rows[row + j]);
      sums[j] += multiply_low(keyed, keyed >> 32);
    }
  }
  HashTerms terms;
  for (std::size_t lane = 0; lane < lanes; ++lane) {
    const std::size_t j = lane % 2 * 2;
    terms.low[lane] = sums[j][lane] + sums[j][lane ^ 1];
    terms.high[lane] = sums[j + 1][lane] + sums[j + 1][lane ^ 1];
  }
  return terms;
}
// NOLINTEND(modernize-avoid-c-arrays)

// Computes hr_hash_term in each lane.
HashTerms permute(HashTerms terms, Words key) {
  auto& [low, high] = terms;
  for (int round = 0; round < 10; ++round) {
    const Words product0 = multiply_low(low, Words{} + 0xD2511F53U);
    const Words product1 = multiply_low(high, Words{} + 0xCD9E8D57U);
    low = ((product1 << 32) | (product1 >> 32)) ^ (low >> 32) ^ (key & low_half);
    high = ((product0 << 32) | (product0 >> 32)) ^ (high >> 32) ^ (key >> 32);
    key = add_halves(key, Words{} + 0xBB67AE85'9E3779B9U);
  }
  return terms;
}

hr_hash hash(const void* data, std::size_t bytes, std::uint64_t first_block) {
  static_assert(HR_HASH_BLOCK_BYTES == HR_HASH_ROWS * line_bytes);
  static const HashKeys keys;
  HashTerms total;
  Words index{};
  for (std::size_t lane = 0; lane < lanes; ++lane) index[lane] = (first_block * row_words) + lane;
  const auto add_block = [&](const std::byte* block) {
    for (std::size_t at = 0; at < line_bytes; at += sizeof(Words), index += lanes) {
      const HashTerms terms = permute(sum_columns(block + at, keys), index);
      total.low += terms.low;
      total.high += terms.high;
    }
  };
  const auto* next = static_cast<const std::byte*>(data);
  for (; bytes >= HR_HASH_BLOCK_BYTES; bytes -= HR_HASH_BLOCK_BYTES, next += HR_HASH_BLOCK_BYTES)
    add_block(next);
  if (bytes > 0) {
    std::byte padded[HR_HASH_BLOCK_BYTES] = {};  // NOLINT(modernize-avoid-c-arrays): see the top
    std::memcpy(padded, next, bytes);
    add_block(padded);
  }
  hr_hash sum{};
  for (std::size_t lane = 0; lane < lanes; ++lane)
    sum = {sum.low + total.low[lane], sum.high + total.high[lane]};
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

extern const Kernels HEADRACE_ISA{HEADRACE_ISA_NAME,
                                  HEADRACE_ISA_COPY,
                                  checksum,
                                  gather,
                                  scatter,
                                  has_nan,
                                  fingerprint,
                                  hash,
                                  HEADRACE_ISA_REDUCE,
                                  relay,
                                  HEADRACE_ISA_CAST};

}  // namespace headrace::simd
