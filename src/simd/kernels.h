// The host's inner loops. They are compiled once for each instruction set, and all builds give
// the same results.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "headrace/backend.h"
#include "headrace/dtype.h"
#include "headrace/reduction.h"

namespace headrace::simd {

struct Run {
  const std::byte* data;
  std::size_t bytes;
  // If this is a floating-point type, `gather` looks for NaN while the bytes are in the cache. The
  // run must then be whole elements, and its destination aligned to one.
  DType scan_as = DType::u8;
  bool has_nan = false;
};

// Combines the sources element by element, from first to last. Floats narrower than 32 bits are
// rounded once, at the end. The reduction must have a meaning for the dtype.
struct Reduce {
  DType dtype;
  Reduction reduction;
  std::byte* dst;  // may be one of the sources
  const std::byte* const* sources;
  std::size_t count;
  std::size_t bytes;          // in each
  std::size_t ranks;          // what an average divides by
  std::byte* echo = nullptr;  // if given, gets the result too; may be another of the sources
};

struct Kernels {
  const char* name;

  // Copies a batch. With `bypass_cache`, long runs use non-temporal stores.
  void (*copy_boxes)(const hr_box* boxes, std::size_t count, bool bypass_cache);
  // XXH3-64 with seed 0.
  std::uint64_t (*checksum)(const void* data, std::size_t bytes);
  // Lays the runs end to end at `dst`, past the cache, and gives the checksum of the result. Each
  // byte is loaded once, so the two agree even if the source is changing. A run that is already in
  // its place is only read.
  std::uint64_t (*gather)(std::byte* dst, Run* runs, std::size_t count);
  // Whether any of these elements is NaN.
  bool (*has_nan)(const std::byte* data, std::size_t bytes, DType dtype);
  // The sum of hr_fingerprint_term over whole words, the first of which has index `first_word`.
  std::uint64_t (*fingerprint)(const void* data, std::size_t bytes, std::uint64_t first_word);
  void (*reduce)(const Reduce& job);
  // Copies `middle` to `dst`, and `src` to `middle`, in one pass. The three are apart.
  void (*relay)(std::byte* dst, std::byte* middle, const std::byte* src, std::size_t bytes);
};

// The builds that this processor can run, fastest first.
std::span<const Kernels* const> supported();

inline const Kernels& kernels() { return *supported().front(); }

}  // namespace headrace::simd
