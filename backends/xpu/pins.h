// Tracks the host memory that is pinned for Kunlunxin devices.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <mutex>

namespace headrace::xpu {

// Records the host memory that we have pinned. The runtime has no query for this, so memory that
// others have pinned counts as pageable.
class Pins {
 public:
  // `add` and `remove` need a current device.
  void add(void* data, std::size_t bytes);
  void remove(void* data);

  [[nodiscard]] bool cover(const void* data, std::size_t bytes);

 private:
  struct Pin {
    std::uintptr_t end;
    bool is_registered;
  };

  std::mutex mutex_;
  std::map<std::uintptr_t, Pin> by_start_;
};

}  // namespace headrace::xpu
