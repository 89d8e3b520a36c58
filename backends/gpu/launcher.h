// Loads the copy, fingerprint and hash kernels, and launches them.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "gpu/abi.h"
#include "gpu/pieces.h"
#include "gpu/scratch.h"

namespace headrace::gpu {

// A vendor's build of the kernels, and its limits on a launch.
struct Kernels {
  const void* image;
  // This many of the by-value table sizes fit in a kernel's arguments.
  std::size_t tiers;
  std::uint32_t max_blocks;
  // This tells the user what to do if the kernels cannot be loaded.
  const char* remedy;
};

// Launches one device's kernels, and passes them their tables of pieces. No launch waits for the
// device.
class Launcher {
 public:
  // Loads every kernel of `image` into the current context. A launch that had to load its kernel
  // would wait for the device, and could deadlock with a collective that is running there.
  Launcher(Context& context, const void* image);

  // These number the pieces' tiles, and copy the pieces in one launch. They take several launches
  // if the table is larger than an arena, or if it needs an arena while all are busy or the stream
  // is capturing.
  void copy(Handle stream, std::span<ContiguousCopy> pieces, hr_direction direction);
  void copy(Handle stream, std::span<StridedCopy> pieces, hr_direction direction);
  // These write the spans' fingerprints, or their hashes, to the device memory of `lease`.
  void fingerprint(Handle stream, std::span<const hr_span> spans, const Scratch::Lease& lease);
  void hash(Handle stream, std::span<const hr_span> spans, const Scratch::Lease& lease);

  Scratch& scratch() noexcept { return scratch_; }

 private:
  using Tiers = std::array<Handle, value_tiers + 1>;

  template <typename Piece>
  void sum_spans(const Tiers& tiers, Handle stream, std::span<const hr_span> spans,
                 std::size_t sum_bytes, const Scratch::Lease& lease);
  template <typename Piece>
  void launch(const Tiers& tiers, Handle stream, std::span<Piece> pieces, hr_direction direction);
  template <typename Piece>
  void run(Handle kernel, Handle stream, std::span<Piece> pieces, hr_direction direction,
           const auto& table_argument);
  void upload(Handle stream, const Scratch::Lease& lease, std::size_t bytes);

  Context& context_;
  const Kernels& kernels_;
  Tiers contiguous_{};
  Tiers strided_{};
  Tiers fingerprint_{};
  Tiers hash_{};
  Scratch scratch_;
};

}  // namespace headrace::gpu
