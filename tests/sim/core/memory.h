// Device and pinned memory. A device address is a mapping that the host can neither read nor write;
// its bytes live elsewhere, on the heap, where AddressSanitizer knows their bounds.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "sim/core/rules.h"

namespace headrace::sim {

struct Region {
  enum class Kind : std::uint8_t { device, pinned, registered };

  Kind kind;
  int device;  // of device memory
  std::uintptr_t address;
  std::size_t bytes;
  std::byte* storage;
};

// How far from its host address kernels find registered memory, where that is another.
inline constexpr std::uintptr_t moved_by = std::uintptr_t{1} << 60;

using Regions = std::vector<std::shared_ptr<const Region>>;

// What one piece of queued work touches. While it lives, none of that may be freed or unpinned.
class Claims {
 public:
  enum class By : std::uint8_t { engine, kernel };

  Claims(int device, By by) : device_(device), by_(by) {}

  // Where the bytes at these addresses really are. Refuses a range that the device cannot reach.
  std::byte* add(std::uintptr_t address, std::size_t bytes);
  // Whether any of them are pageable, which only a copy engine takes.
  [[nodiscard]] bool pageable() const noexcept { return pageable_; }
  // Hands over what has been claimed so far.
  Regions take() { return std::exchange(regions_, {}); }

 private:
  int device_;
  By by_;
  bool pageable_ = false;
  Regions regions_;
};

class Memory {
 public:
  std::uintptr_t allocate(Region::Kind kind, int device, std::size_t bytes);
  void pin(void* data, std::size_t bytes);
  // From now on kernels find registered memory only at another address, whatever the settings.
  void move_registered() { moves_registered_ = true; }
  [[nodiscard]] bool moves_registered() const { return moves_registered_ || !settings().maps_host; }
  // Frees or unpins the region of this kind that starts at `address`.
  void release(Region::Kind kind, std::uintptr_t address);
  // A pool keeps what is freed to it until it is trimmed.
  void release_to_pool(std::uintptr_t address);
  void trim_pools() { pooled_bytes_ = 0; }

  // The region that holds `address`, or null. Holding the result claims it.
  std::shared_ptr<const Region> find(std::uintptr_t address);
  // The same as a copy, with no bytes if there is none.
  Region describe(std::uintptr_t address);
  std::size_t device_bytes();
  void limit_device_bytes(std::size_t bytes) { device_limit_ = bytes; }

 private:
  const std::shared_ptr<const Region>* holder_of(std::uintptr_t address) const;

  std::atomic<std::size_t> pooled_bytes_ = 0;
  std::atomic<std::size_t> device_limit_ = SIZE_MAX;
  std::atomic<bool> moves_registered_ = false;
  std::mutex mutex_;
  std::map<std::uintptr_t, std::shared_ptr<const Region>> regions_;
};

}  // namespace headrace::sim
