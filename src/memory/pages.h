#pragma once

#include <cstddef>
#include <vector>

#include "base/process.h"
#include "headrace/device.h"
#include "headrace/tensor.h"

namespace headrace {

inline constexpr std::size_t page_bytes = 4096;
inline constexpr std::size_t huge_page_bytes = 2 << 20;

constexpr std::size_t round_up(std::size_t value, std::size_t unit) {
  return (value + unit - 1) / unit * unit;
}

// Host memory for staging: aligned for direct I/O, on huge pages where they fit, faulted in, and
// absent from forked children, which would otherwise make the parent copy it on every write.
class Pages {
 public:
  // They go on the NUMA node of `near`, unless the program has a memory policy of its own.
  explicit Pages(std::size_t bytes, Device near = {});
  Pages(const Pages&) = delete;
  Pages& operator=(const Pages&) = delete;
  // Unpinning may wait for the device.
  ~Pages();

  [[nodiscard]] std::byte* data() const noexcept { return data_; }
  [[nodiscard]] std::size_t bytes() const noexcept { return bytes_; }

  // Slow the first time for each back end. Not thread-safe.
  void pin(Device device);

 private:
  OwnerProcess owner_process_;
  std::size_t bytes_;
  std::byte* data_;
  std::vector<Device> pinned_for_;
};

// Asks for huge pages under host memory that is about to be written for the first time.
void advise_huge_pages(const Tensor& tensor) noexcept;

}  // namespace headrace
