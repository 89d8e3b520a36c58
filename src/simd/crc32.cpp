// Polynomials are stored with their bits reversed, as the CRC defines them: bit 31 stands for 1.
#include "simd/crc32.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include <array>
#include <cstring>

namespace headrace::simd {
namespace {

constexpr std::uint32_t times_x(std::uint32_t a) { return (a >> 1) ^ ((a & 1) * 0xEDB88320); }

constexpr std::uint32_t times(std::uint32_t a, std::uint32_t b) {
  std::uint32_t product = 0;
  for (; a != 0; a <<= 1, b = times_x(b)) product ^= (a >> 31) * b;
  return product;
}

// Returns x to the power of `exponent`, modulo the CRC's polynomial.
constexpr std::uint32_t x_to_the(std::uint64_t exponent) {
  std::uint32_t power = 1U << 31;
  for (std::uint32_t square = 1U << 30; exponent != 0; exponent >>= 1) {
    if ((exponent & 1) != 0) power = times(power, square);
    square = times(square, square);
  }
  return power;
}

// Table n gives the remainder of a byte that n more bytes follow.
constexpr auto crc_tables = [] {
  std::array<std::array<std::uint32_t, 256>, 8> tables{};
  for (std::uint32_t byte = 0; byte < 256; ++byte) {
    std::uint32_t remainder = byte;
    for (auto& table : tables) {
      for (int bit = 0; bit < 8; ++bit) remainder = times_x(remainder);
      table[byte] = remainder;
    }
  }
  return tables;
}();

std::uint32_t by_tables(std::uint32_t state, const std::byte* data, std::size_t bytes) {
  for (; bytes >= 8; data += 8, bytes -= 8) {
    std::uint64_t word = 0;
    std::memcpy(&word, data, sizeof word);
    word ^= state;
    state = 0;
    for (std::size_t i = 0; i < 8; ++i) state ^= crc_tables[7 - i][(word >> (8 * i)) & 0xFF];
  }
  for (; bytes > 0; ++data, --bytes)
    state = (state >> 8) ^ crc_tables[0][(state ^ std::to_integer<std::uint32_t>(*data)) & 0xFF];
  return state;
}

#ifdef __x86_64__

// Folding keeps one row of the message, which has the remainder of all the rows so far. For each
// further row, it multiplies the row that it has by x to the row's length, and adds the new one.
constexpr std::size_t row_bytes = 256;
constexpr auto low_factor = std::int64_t{x_to_the((8 * row_bytes) + 32)} << 1;
constexpr auto high_factor = std::int64_t{x_to_the((8 * row_bytes) - 32)} << 1;

[[gnu::target("pclmul")]] void fold_narrow(std::byte* row, const std::byte* data,
                                           const std::byte* end) {
  const __m128i factors = _mm_set_epi64x(high_factor, low_factor);
  auto* const lanes = reinterpret_cast<__m128i*>(row);
  for (; data != end; data += row_bytes) {
    for (std::size_t i = 0; i < row_bytes / sizeof(__m128i); ++i) {
      lanes[i] = _mm_clmulepi64_si128(lanes[i], factors, 0x00) ^
                 _mm_clmulepi64_si128(lanes[i], factors, 0x11) ^
                 _mm_loadu_si128(reinterpret_cast<const __m128i*>(data) + i);
    }
  }
}

[[gnu::target("avx512f,vpclmulqdq")]] void fold_wide(std::byte* row, const std::byte* data,
                                                     const std::byte* end) {
  const __m512i factors = _mm512_set4_epi64(high_factor, low_factor, high_factor, low_factor);
  __m512i lanes[row_bytes / sizeof(__m512i)];
  std::memcpy(lanes, row, row_bytes);
  for (; data != end; data += row_bytes) {
    for (std::size_t i = 0; i < std::size(lanes); ++i) {
      lanes[i] = _mm512_clmulepi64_epi128(lanes[i], factors, 0x00) ^
                 _mm512_clmulepi64_epi128(lanes[i], factors, 0x11) ^
                 _mm512_loadu_si512(data + (i * sizeof(__m512i)));
    }
  }
  std::memcpy(row, lanes, row_bytes);
}

#endif

}  // namespace

std::uint32_t crc32(const std::byte* data, std::size_t bytes) noexcept {
  std::uint32_t state = ~0U;
#ifdef __x86_64__
  if (bytes >= 2 * row_bytes && __builtin_cpu_supports("pclmul")) {
    alignas(64) std::byte row[row_bytes];
    std::memcpy(row, data, row_bytes);
    for (std::size_t i = 0; i < sizeof state; ++i) row[i] = ~row[i];
    const std::byte* const end = data + (bytes / row_bytes * row_bytes);
    // Some processors lower their clock for wide vectors, which a short message does not repay.
    const bool is_wide = bytes >= 64 * row_bytes && __builtin_cpu_supports("avx512f") &&
                         __builtin_cpu_supports("vpclmulqdq");
    (is_wide ? fold_wide : fold_narrow)(row, data + row_bytes, end);
    state = by_tables(0, row, row_bytes);
    data = end;
    bytes %= row_bytes;
  }
#endif
  return ~by_tables(state, data, bytes);
}

std::uint32_t crc32_term(std::uint32_t crc, std::uint64_t bytes_after) noexcept {
  return times(crc, x_to_the(8 * bytes_after));
}

}  // namespace headrace::simd
