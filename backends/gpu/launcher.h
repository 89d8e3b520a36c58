#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "gpu/abi.h"
#include "gpu/pieces.h"
#include "gpu/scratch.h"

namespace headrace::gpu {

// A vendor's build of the kernels, and what a launch may be.
struct Kernels {
  const void* image;
  std::size_t tiers;  // of those by value, the first so many fit in a kernel's arguments
  std::uint32_t max_blocks;
  const char* remedy;  // what a user can do if they cannot be loaded
};

// One device's kernels, and the way their tables reach them. No call waits for the device.
class Launcher {
 public:
  // Loads every kernel of `image` into the current context. A launch that had to load its kernel
  // would wait for the device, and could deadlock with a collective that is running there.
  Launcher(Context& context, const void* image);

  // One launch, unless the table is larger than an arena, every arena is busy, or it would need one
  // on a capturing stream. These number the pieces' tiles.
  void copy(Handle stream, std::span<ContiguousCopy> pieces, hr_direction direction);
  void copy(Handle stream, std::span<StridedCopy> pieces, hr_direction direction);
  // Leaves the spans' fingerprints in `lease`, on the device.
  void fingerprint(Handle stream, std::span<const hr_span> spans, const Scratch::Lease& lease);

  Scratch& scratch() noexcept { return scratch_; }

 private:
  using Tiers = std::array<Handle, value_tiers + 1>;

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
  Scratch scratch_;
};

}  // namespace headrace::gpu
