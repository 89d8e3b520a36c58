// The host's inner loops for copies, checksums and reductions. They are compiled once for each
// instruction set, and all builds give the same results.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "headrace/backend.h"
#include "headrace/dtype.h"
#include "headrace/reduction.h"

namespace headrace::simd {

// A copy of at least this size should bypass the cache, since it would evict more than its reader
// could find there.
inline constexpr std::size_t bypass_cache_bytes = 8 << 20;

// One contiguous source of `gather`.
struct Run {
  const std::byte* data;
  std::size_t bytes;
  // If this is a floating-point type, `gather` looks for NaN while the bytes are in the cache. The
  // run must then consist of whole elements, and its destination must be aligned to an element.
  DType scan_as = DType::u8;
  bool has_nan = false;
};

// One contiguous destination of `scatter`. If it is null, its bytes are only read.
struct Destination {
  std::byte* data;
  std::size_t bytes;
};

// Describes a reduction, which combines the sources element by element, from first to last. Floats
// narrower than 32 bits are rounded once, at the end. The reduction must be defined for the dtype.
struct Reduce {
  DType dtype;
  Reduction reduction;
  // The destination may be one of the sources.
  std::byte* dst;
  const std::byte* const* sources;
  std::size_t count;
  // This is the size of each source.
  std::size_t bytes;
  // An average divides by this number.
  std::size_t ranks;
  // If this is not null, it gets a second copy of the result. It may be another of the sources.
  std::byte* echo = nullptr;
};

struct Kernels {
  const char* name;

  // Copies a batch. With `bypass_cache`, long runs use non-temporal stores.
  void (*copy_boxes)(const hr_box* boxes, std::size_t count, bool bypass_cache);
  // Returns the XXH3-64 hash with seed 0.
  std::uint64_t (*checksum)(const void* data, std::size_t bytes);
  // Concatenates the runs at `dst`, bypassing the cache, and returns the checksum of the result.
  // Each byte is loaded once, so the checksum matches the copy even if the source is changing. A
  // run that is already at its destination is only read.
  std::uint64_t (*gather)(std::byte* dst, Run* runs, std::size_t count);
  // Deals consecutive bytes from `src` to the destinations, and returns their checksum. It keeps
  // both ends out of the cache. A device that fills `src` again is slowed by cached lines.
  std::uint64_t (*scatter)(const std::byte* src, const Destination* destinations,
                           std::size_t count);
  // Returns true if any of these elements is NaN.
  bool (*has_nan)(const std::byte* data, std::size_t bytes, DType dtype);
  // Returns the sum of hr_fingerprint_term over whole words, the first of which has index
  // `first_word`.
  std::uint64_t (*fingerprint)(const void* data, std::size_t bytes, std::uint64_t first_word);
  // Returns the share of hr_hash of some blocks, the first of which has index `first_block`. A last
  // block that is incomplete is padded.
  hr_hash (*hash)(const void* data, std::size_t bytes, std::uint64_t first_block);
  void (*reduce)(const Reduce& job);
  // Copies `middle` to `dst`, and `src` to `middle`, in one pass. The three must not overlap.
  void (*relay)(std::byte* dst, std::byte* middle, const std::byte* src, std::size_t bytes);
  // Converts `count` elements between two real floating-point types, by way of float.
  void (*cast)(std::byte* dst, DType to, const std::byte* src, DType from, std::size_t count);
};

// Returns the builds that this processor can run, fastest first.
std::span<const Kernels* const> supported();

inline const Kernels& kernels() { return *supported().front(); }

}  // namespace headrace::simd
