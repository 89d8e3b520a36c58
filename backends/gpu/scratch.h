// Temporary memory for queued kernels.
#pragma once

#include <cstddef>
#include <deque>
#include <list>
#include <mutex>
#include <optional>
#include <vector>

#include "gpu/abi.h"

namespace headrace::gpu {

class Context;

// Allocates the memory in which kernels get large tables and leave sums. Each arena is pinned
// memory with a buffer of the same size on the device. Memory is reused only after an event shows
// that its work has ended, and nothing here waits for the device. The arenas last as long as the
// process.
class Scratch {
  struct Arena;

 public:
  static constexpr std::size_t arena_bytes = 1 << 20;

  // A part of an arena, reserved for work on one stream.
  class Lease {
   public:
    Lease(Scratch& scratch, Arena& arena, std::size_t offset, Handle stream) noexcept
        : scratch_(scratch), arena_(&arena), offset_(offset), stream_(stream) {}
    Lease(Lease&& other) noexcept;
    Lease& operator=(Lease&&) = delete;
    ~Lease();

    [[nodiscard]] std::byte* host() const noexcept { return arena_->host + offset_; }
    [[nodiscard]] Address device() const noexcept { return arena_->device + offset_; }

    // Records the event that frees the memory. Call it once all the work that uses the memory is
    // queued.
    void finish();

   private:
    Scratch& scratch_;
    // This is null once the lease is finished.
    Arena* arena_;
    std::size_t offset_;
    Handle stream_;
  };

  explicit Scratch(Context& context) noexcept : context_(context) {}

  // Adds an arena.
  void grow();
  // These reserve at most `arena_bytes`. If no arena has room, `try_take` returns nothing and
  // `take` adds an arena.
  std::optional<Lease> try_take(std::size_t bytes, Handle stream);
  Lease take(std::size_t bytes, Handle stream);

 private:
  // An arena is filled from the front, and emptied all at once.
  struct Arena {
    std::byte* host = nullptr;
    Address device = 0;
    std::size_t used = 0;
    // This counts the leases that have no event yet.
    std::size_t unfinished = 0;
    std::deque<Handle> events;
  };

  void reclaim(Arena& arena);

  Context& context_;
  std::mutex mutex_;
  std::list<Arena> arenas_;
  std::vector<Handle> idle_events_;
};

}  // namespace headrace::gpu
