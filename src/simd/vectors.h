// The vector type and the non-temporal stores of the instruction set that is being compiled for.
// Everything here has internal linkage, so that each build keeps its own copy.
#pragma once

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

#include <cstddef>
#include <cstdint>
#include <cstring>

namespace headrace::simd {

constexpr std::size_t line_bytes = 64;
// Loads are prefetched this far ahead, because hardware prefetchers stop at each small page.
constexpr std::size_t prefetch_bytes = 4096;

#if defined(__AVX512F__)
using Vector = __m512i;
static inline void store_past_cache(Vector* dst, Vector value) { _mm512_stream_si512(dst, value); }
#elif defined(__AVX2__)
using Vector = __m256i;
static inline void store_past_cache(Vector* dst, Vector value) { _mm256_stream_si256(dst, value); }
#elif defined(__x86_64__)
using Vector = __m128i;
static inline void store_past_cache(Vector* dst, Vector value) { _mm_stream_si128(dst, value); }
#else
using Vector = std::uint64_t __attribute__((vector_size(16)));
static inline void store_past_cache(Vector* dst, Vector value) { *dst = value; }
#endif

// Fences non-temporal stores, which the lock that publishes them does not order.
static inline void publish_stores() {
#ifdef __x86_64__
  _mm_sfence();
#endif
}

static inline std::size_t least(std::size_t a, std::size_t b) { return a < b ? a : b; }

static inline std::size_t bytes_to_line(const std::byte* address) {
  return -reinterpret_cast<std::uintptr_t>(address) % line_bytes;
}

// Says how a source is prefetched. With `once`, it stays out of the outer caches.
enum class Prefetch : std::uint8_t { none, keep, once };

// Copies whole cache lines to an aligned `dst`, bypassing the cache. If `with_echo` is set, it also
// copies them to `echo`.
template <bool with_echo, Prefetch prefetch>
static void stream_lines(std::byte* dst, const std::byte* src, std::size_t bytes, std::byte* echo) {
  for (std::size_t line = 0; line < bytes; line += line_bytes) {
    if constexpr (prefetch != Prefetch::none) {
      __builtin_prefetch(src + line + prefetch_bytes, 0, prefetch == Prefetch::once ? 0 : 3);
    }
    for (std::size_t at = line; at < line + line_bytes; at += sizeof(Vector)) {
      Vector value;
      std::memcpy(&value, src + at, sizeof value);
      store_past_cache(reinterpret_cast<Vector*>(dst + at), value);
      if constexpr (with_echo) std::memcpy(echo + at, &value, sizeof value);
    }
  }
}

template <Prefetch prefetch>
static void stream_run(std::byte* dst, const std::byte* src, std::size_t bytes) {
  const std::size_t head = least(bytes, bytes_to_line(dst));
  const std::size_t body = (bytes - head) / line_bytes * line_bytes;
  std::memcpy(dst, src, head);
  stream_lines<false, prefetch>(dst + head, src + head, body, nullptr);
  std::memcpy(dst + head + body, src + head + body, bytes - head - body);
}

}  // namespace headrace::simd
