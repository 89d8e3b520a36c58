// The reduction loops. This file is compiled once for each instruction set, under the rule at the
// top of kernels.cpp. Products are never fused with sums, so every build gives the same bits.
#ifdef __F16C__
#include <immintrin.h>
#endif

#include <cstring>
#include <type_traits>

#include "simd/kernels.h"

namespace headrace::simd {
namespace {

using std::size_t;
using std::uint32_t;

// Results pass through buffers of this size, which stay in the first-level cache.
constexpr size_t tile_bytes = 4096;

template <typename T>
T load(const std::byte* from, size_t index) {
  T value;
  std::memcpy(&value, from + (index * sizeof value), sizeof value);
  return value;
}

template <typename T>
void store(std::byte* to, size_t index, T value) {
  std::memcpy(to + (index * sizeof value), &value, sizeof value);
}

uint32_t bits_of(float value) { return __builtin_bit_cast(uint32_t, value); }
float float_of(uint32_t bits) { return __builtin_bit_cast(float, bits); }

// Each narrow float format has `widen`, which converts its bits to a float, and `narrow`, which
// rounds a float to its bits.

constexpr uint32_t float_infinity = 0x7F800000;
constexpr uint32_t float_nan = 0x7FC00000;

struct BFloat16 {
  using Code = std::uint16_t;

  static float widen(uint32_t code) { return float_of(code << 16); }
  static uint32_t narrow(float value) {
    const uint32_t bits = bits_of(value);
    const uint32_t rounded = bits + 0x7FFF + ((bits >> 16) & 1);
    return ((bits & 0x7FFFFFFF) > float_infinity ? float_nan : rounded) >> 16;
  }
};

enum class Specials : std::uint8_t { ieee, all_ones_is_nan, minus_zero_is_nan };

template <typename Storage, uint32_t mantissa, uint32_t bias, Specials specials>
struct Minifloat {
  using Code = Storage;

  static constexpr uint32_t sign_shift = 32 - (8 * sizeof(Code));
  static constexpr uint32_t sign = 0x80000000 >> sign_shift;
  static constexpr uint32_t dropped = 23 - mantissa;
  static constexpr uint32_t rebias = (127 - bias) << 23;
  static constexpr uint32_t infinity = sign - (1 << mantissa);
  static constexpr uint32_t nan = specials == Specials::minus_zero_is_nan ? sign : sign - 1;
  static constexpr uint32_t too_large = specials == Specials::ieee ? infinity : nan;
  // These are the bits of the float whose last place equals this format's smallest subnormal.
  // Adding that float rounds a value to a whole number of subnormals.
  static constexpr uint32_t subnormal_magic = rebias + ((dropped + 1) << 23);

  static float widen(uint32_t code) {
    const uint32_t magnitude = code & (sign - 1);
    const float subnormal = float_of(subnormal_magic + magnitude) - float_of(subnormal_magic);
    uint32_t bits =
        magnitude >> mantissa == 0 ? bits_of(subnormal) : (magnitude << dropped) + rebias;
    if constexpr (specials == Specials::minus_zero_is_nan) {
      bits = code == nan ? float_nan : bits;
    } else {
      bits = magnitude >= too_large ? float_nan : bits;
      bits = specials == Specials::ieee && magnitude == infinity ? float_infinity : bits;
    }
    return float_of(bits | ((code & sign) << sign_shift));
  }

  static uint32_t narrow(float value) {
    const uint32_t magnitude = bits_of(value) & 0x7FFFFFFF;
    const uint32_t half_to_even = (1 << (dropped - 1)) - 1 + ((magnitude >> dropped) & 1);
    const uint32_t subnormal =
        bits_of(float_of(magnitude) + float_of(subnormal_magic)) - subnormal_magic;
    uint32_t code =
        magnitude < rebias + (1 << 23) ? subnormal : (magnitude - rebias + half_to_even) >> dropped;
    code = code > too_large ? too_large : code;
    code = magnitude > float_infinity ? nan : code;
    const bool has_sign = specials != Specials::minus_zero_is_nan || code != 0;
    return code | (has_sign ? (bits_of(value) >> sign_shift) & sign : 0);
  }
};

using Half = Minifloat<std::uint16_t, 10, 15, Specials::ieee>;
using E5M2 = Minifloat<std::uint8_t, 2, 15, Specials::ieee>;
using E4M3 = Minifloat<std::uint8_t, 3, 7, Specials::all_ones_is_nan>;
using E5M2Fnuz = Minifloat<std::uint8_t, 2, 16, Specials::minus_zero_is_nan>;
using E4M3Fnuz = Minifloat<std::uint8_t, 3, 8, Specials::minus_zero_is_nan>;

// In the following loops, a destination must either equal a source or not overlap it.

using Convert = void (*)(std::byte* dst, const std::byte* src, size_t count);
using Combine = void (*)(std::byte* dst, std::byte* echo, const std::byte* a, const std::byte* b,
                         size_t bytes);
using Divide = void (*)(std::byte* data, size_t bytes, size_t divisor);

template <typename Format>
void widen(std::byte* dst, const std::byte* src, size_t count) {
  size_t done = 0;
#ifdef __F16C__
  for (; std::is_same_v<Format, Half> && done + 8 <= count; done += 8) {
    const __m256 wide =
        _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(src) + (done / 8)));
    _mm256_storeu_ps(reinterpret_cast<float*>(dst) + done, wide);
  }
#endif
#pragma omp simd
  for (size_t i = done; i < count; ++i) {
    store(dst, i, Format::widen(load<typename Format::Code>(src, i)));
  }
}

template <typename Format>
void narrow(std::byte* dst, const std::byte* src, size_t count) {
  size_t done = 0;
#ifdef __F16C__
  for (; std::is_same_v<Format, Half> && done + 8 <= count; done += 8) {
    const __m256 wide = _mm256_loadu_ps(reinterpret_cast<const float*>(src) + done);
    // A NaN becomes all ones, as it does in the scalar loop below.
    const __m256 ones =
        _mm256_andnot_ps(_mm256_set1_ps(-0.0F), _mm256_cmp_ps(wide, wide, _CMP_UNORD_Q));
    _mm_storeu_si128(reinterpret_cast<__m128i*>(dst) + (done / 8),
                     _mm256_cvtps_ph(_mm256_or_ps(wide, ones), _MM_FROUND_TO_NEAREST_INT));
  }
#endif
#pragma omp simd
  for (size_t i = done; i < count; ++i) {
    store(dst, i, static_cast<Format::Code>(Format::narrow(load<float>(src, i))));
  }
}

template <typename T>
struct Complex {
  T real;
  T imaginary;

  Complex operator*(Complex other) const {
    return {(real * other.real) - (imaginary * other.imaginary),
            (real * other.imaginary) + (imaginary * other.real)};
  }
};

template <typename T, Reduction reduction>
T combined(T a, T b) {
  using enum Reduction;
  if constexpr (reduction == sum) return static_cast<T>(a + b);
  // Two 16-bit factors would otherwise overflow as signed ints.
  if constexpr (reduction == product && sizeof(T) == 2) return static_cast<T>(uint32_t{a} * b);
  if constexpr (reduction == product && sizeof(T) != 2) return static_cast<T>(a * b);
  // NOLINTBEGIN(misc-redundant-expression): true of a NaN
  if constexpr (reduction == min) return b < a || b != b ? b : a;
  if constexpr (reduction == max) return b > a || b != b ? b : a;
  // NOLINTEND(misc-redundant-expression)
  if constexpr (reduction == bit_and) return a & b;
  if constexpr (reduction == bit_or) return a | b;
  if constexpr (reduction == bit_xor) return a ^ b;
}

template <typename T, Reduction reduction>
void combine(std::byte* dst, std::byte* echo, const std::byte* a, const std::byte* b,
             size_t bytes) {
  const size_t count = bytes / sizeof(T);
#pragma omp simd
  for (size_t i = 0; i < count; ++i) {
    const T value = combined<T, reduction>(load<T>(a, i), load<T>(b, i));
    store(dst, i, value);
    store(echo, i, value);
  }
}

template <typename T>
void divide(std::byte* data, size_t bytes, size_t divisor) {
  const size_t count = bytes / sizeof(T);
  const auto by = static_cast<T>(divisor);
  // The reciprocal of a power of two is exact, and multiplying is several times as fast as
  // dividing.
  if ((divisor & (divisor - 1)) == 0) {
    for (size_t i = 0; i < count; ++i) store(data, i, load<T>(data, i) * (1 / by));
  } else {
    for (size_t i = 0; i < count; ++i) store(data, i, load<T>(data, i) / by);
  }
}

// The loops that make up one reduction of one dtype.
struct ReduceKernels {
  Combine combine;
  Divide divide = nullptr;
  // For a narrow float, these are its size and its conversions to and from float.
  size_t code_bytes = sizeof(float);
  Convert widen = nullptr;
  Convert narrow = nullptr;
};

void reduce_with(const ReduceKernels& loops, const Reduce& job) {
  alignas(64) std::byte total[tile_bytes];
  alignas(64) std::byte term[tile_bytes];
  const size_t growth = sizeof(float) / loops.code_bytes;
  const bool ends_in_combine =
      job.count > 1 && job.reduction != Reduction::average && loops.narrow == nullptr;
  for (size_t at = 0; at < job.bytes; at += tile_bytes / growth) {
    const size_t left = (job.bytes - at) * growth;
    const size_t bytes = left < tile_bytes ? left : tile_bytes;
    const auto operand = [&](size_t source, std::byte* room) -> const std::byte* {
      if (loops.widen == nullptr) return job.sources[source] + at;
      loops.widen(room, job.sources[source] + at, bytes / sizeof(float));
      return room;
    };
    std::byte* result = loops.narrow == nullptr ? job.dst + at : total;
    const std::byte* so_far = operand(0, total);
    for (size_t source = 1; source < job.count; ++source) {
      const bool is_last = source + 1 == job.count;
      std::byte* into = is_last ? result : total;
      std::byte* echo = is_last && ends_in_combine && job.echo != nullptr ? job.echo + at : into;
      loops.combine(into, echo, so_far, operand(source, term), bytes);
      so_far = into;
    }
    if (so_far != result) std::memcpy(result, so_far, bytes);
    if (job.reduction == Reduction::average) loops.divide(result, bytes, job.ranks);
    if (loops.narrow != nullptr) loops.narrow(job.dst + at, total, bytes / sizeof(float));
    if (job.echo != nullptr && !ends_in_combine)
      std::memcpy(job.echo + at, job.dst + at, bytes / growth);
  }
}

template <typename T>
ReduceKernels for_floats(Reduction reduction, bool complex) {
  using enum Reduction;
  if (reduction == min) return {combine<T, min>};
  if (reduction == max) return {combine<T, max>};
  if (reduction == product) return {complex ? combine<Complex<T>, product> : combine<T, product>};
  return {combine<T, sum>, divide<T>};
}

template <typename Format>
ReduceKernels for_narrow_floats(Reduction reduction, bool complex = false) {
  const ReduceKernels wide = for_floats<float>(reduction, complex);
  return {wide.combine, wide.divide, sizeof(typename Format::Code), widen<Format>, narrow<Format>};
}

template <typename T>
void reduce_integers(const Reduce& job) {
  using enum Reduction;
  using Wrapping = std::make_unsigned_t<T>;
  switch (job.reduction) {
    case sum:
      return reduce_with({combine<Wrapping, sum>}, job);
    case product:
      return reduce_with({combine<Wrapping, product>}, job);
    case min:
      return reduce_with({combine<T, min>}, job);
    case max:
      return reduce_with({combine<T, max>}, job);
    case bit_and:
      return reduce_with({combine<std::uint8_t, bit_and>}, job);
    case bit_or:
      return reduce_with({combine<std::uint8_t, bit_or>}, job);
    case bit_xor:
      return reduce_with({combine<std::uint8_t, bit_xor>}, job);
    case average:
      break;
  }
  for (size_t i = 0; i < job.bytes / sizeof(T); ++i) {
    __int128_t total = 0;
    for (size_t source = 0; source < job.count; ++source) total += load<T>(job.sources[source], i);
    store(job.dst, i, static_cast<T>(total / job.ranks));
  }
  if (job.echo != nullptr) std::memcpy(job.echo, job.dst, job.bytes);
}

void reduce_booleans(Reduce job) {
  using enum Reduction;
  if (job.reduction == sum || job.reduction == max) job.reduction = bit_or;
  if (job.reduction == product || job.reduction == min) job.reduction = bit_and;
  reduce_integers<std::uint8_t>(job);
}

template <typename To, typename From>
void convert(std::byte* dst, const std::byte* src, size_t count) {
#pragma omp simd
  for (size_t i = 0; i < count; ++i) store(dst, i, static_cast<To>(load<From>(src, i)));
}

// The conversions of a type to and from float.
struct FloatCodec {
  Convert to_float;
  Convert from_float;
};

template <typename Format>
constexpr FloatCodec codec_for{widen<Format>, narrow<Format>};

FloatCodec codec_of(DType dtype) {
  using enum DType;
  // clang-format off
  switch (dtype) {
    case f64:         return {convert<float, double>, convert<double, float>};
    case f16:         return codec_for<Half>;
    case bf16:        return codec_for<BFloat16>;
    case f8_e4m3:     return codec_for<E4M3>;
    case f8_e5m2:     return codec_for<E5M2>;
    case f8_e4m3fnuz: return codec_for<E4M3Fnuz>;
    case f8_e5m2fnuz: return codec_for<E5M2Fnuz>;
    default:          return {convert<float, float>, convert<float, float>};
  }
  // clang-format on
}

}  // namespace

void HEADRACE_ISA_CAST(std::byte* dst, DType to, const std::byte* src, DType from, size_t count) {
  if (from == DType::f32) return codec_of(to).from_float(dst, src, count);
  if (to == DType::f32) return codec_of(from).to_float(dst, src, count);
  alignas(64) std::byte floats[tile_bytes];
  constexpr size_t tile = tile_bytes / sizeof(float);
  for (size_t at = 0; at < count; at += tile) {
    const size_t some = count - at < tile ? count - at : tile;
    codec_of(from).to_float(floats, src + (at * size_of(from)), some);
    codec_of(to).from_float(dst + (at * size_of(to)), floats, some);
  }
}

void HEADRACE_ISA_REDUCE(const Reduce& job) {
  using enum DType;
  const Reduction how = job.reduction;
  // clang-format off
  switch (job.dtype) {
    case boolean:     return reduce_booleans(job);
    case u8:          return reduce_integers<std::uint8_t>(job);
    case i8:          return reduce_integers<std::int8_t>(job);
    case u16:         return reduce_integers<std::uint16_t>(job);
    case i16:         return reduce_integers<std::int16_t>(job);
    case u32:         return reduce_integers<std::uint32_t>(job);
    case i32:         return reduce_integers<std::int32_t>(job);
    case u64:         return reduce_integers<std::uint64_t>(job);
    case i64:         return reduce_integers<std::int64_t>(job);
    case f32:         return reduce_with(for_floats<float>(how, false), job);
    case f64:         return reduce_with(for_floats<double>(how, false), job);
    case c64:         return reduce_with(for_floats<float>(how, true), job);
    case c128:        return reduce_with(for_floats<double>(how, true), job);
    case c32:         return reduce_with(for_narrow_floats<Half>(how, true), job);
    case f16:         return reduce_with(for_narrow_floats<Half>(how), job);
    case bf16:        return reduce_with(for_narrow_floats<BFloat16>(how), job);
    case f8_e4m3:     return reduce_with(for_narrow_floats<E4M3>(how), job);
    case f8_e5m2:     return reduce_with(for_narrow_floats<E5M2>(how), job);
    case f8_e4m3fnuz: return reduce_with(for_narrow_floats<E4M3Fnuz>(how), job);
    case f8_e5m2fnuz: return reduce_with(for_narrow_floats<E5M2Fnuz>(how), job);
    case f8_e8m0:
    case f4x2:        return;
  }
  // clang-format on
}

}  // namespace headrace::simd
