// The pinned memory in which offloaded tensors live.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>

#include "base/process.h"
#include "headrace/device.h"
#include "headrace/memory.h"
#include "memory/pages.h"
#include "memory/pinned_cache.h"

namespace headrace {

// Owns memory that is pinned for a device, and counts against the pinned budget. Unlike a pool's
// block, it is rounded up only to whole pages. The constructor throws if the budget is exhausted.
class HostBuffer {
 public:
  HostBuffer(std::size_t bytes, Device device, decltype(&reserve_pinned) reserve = reserve_pinned);

  [[nodiscard]] std::byte* data() const noexcept { return pages_.data(); }
  [[nodiscard]] std::size_t bytes() const noexcept { return pages_.bytes(); }

 private:
  std::shared_ptr<const void> reservation_;
  Pages pages_;
};

// Keeps one device's buffers from step to step, and frees those that are no longer needed. A first
// step offloads far more than later ones do, and may fill the budget, so other users of the budget
// can take the room of idle buffers. Every method is thread-safe.
class HostBufferCache final : public PinnedCache,
                              public std::enable_shared_from_this<HostBufferCache> {
 public:
  static std::shared_ptr<HostBufferCache> create(Device device);

  // Returns a buffer of at least `bytes`, or null if the pinned budget has no room for it.
  [[nodiscard]] std::shared_ptr<HostBuffer> take(std::size_t bytes);
  // Counts a forward pass, and frees the buffers that have been idle for many of them.
  void begin_pass();
  bool free_one() override;

 private:
  struct Idle {
    std::unique_ptr<HostBuffer> buffer;
    std::uint64_t since = 0;
  };

  explicit HostBufferCache(Device device) noexcept : device_(device) {}

  std::unique_ptr<HostBuffer> reuse(std::size_t bytes);
  std::unique_ptr<HostBuffer> allocate(std::size_t bytes) const;
  void free_idle(std::uint64_t passes);

  OwnerProcess owner_process_;
  Device device_;
  std::mutex mutex_;
  std::multimap<std::size_t, Idle> idle_;
  std::uint64_t passes_ = 0;
};

}  // namespace headrace
