// Maps and pins the host memory through which copies are staged.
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

// Owns a mapping of host memory that is aligned for direct I/O, faulted in, and on huge pages where
// they fit. Forked children do not inherit it, since copy-on-write would slow the parent's writes.
class Pages {
 public:
  // Places the pages on the NUMA node of `near`, unless the program has its own memory policy.
  explicit Pages(std::size_t bytes, Device near = {});
  Pages(const Pages&) = delete;
  Pages& operator=(const Pages&) = delete;
  // Unpins and unmaps the pages. Unpinning may wait for the device.
  ~Pages();

  [[nodiscard]] std::byte* data() const noexcept { return data_; }
  [[nodiscard]] std::size_t bytes() const noexcept { return bytes_; }

  // Pins the pages for `device`. The first call for each back end is slow. It is not thread-safe.
  void pin(Device device);

 private:
  OwnerProcess owner_process_;
  std::size_t bytes_;
  std::byte* data_;
  std::vector<Device> pinned_for_;
};

// Asks the kernel for huge pages for a host tensor that is about to be written for the first time.
void advise_huge_pages(const Tensor& tensor) noexcept;

// Faults in a long run of new memory with one call, which is faster than a fault for each page. It
// leaves alone memory that is in use.
void fault_in(void* data, std::size_t bytes) noexcept;

}  // namespace headrace
