#include "xpu/pins.h"

#include <iterator>

#include "xpu/library.h"

namespace headrace::xpu {

void Pins::add(void* data, std::size_t bytes) {
  const Library& xpu = library();
  const int code =
      xpu.can_pin() ? xpu.host_register.unchecked(data, bytes, 0) : result::unsupported;
  // A runtime that cannot pin is accepted if its copies block, since those take any memory and are
  // only slower.
  if (code != result::unsupported || xpu.queues_copies()) check(xpu.host_register.name, code);
  const auto start = reinterpret_cast<std::uintptr_t>(data);
  const std::scoped_lock lock(mutex_);
  by_start_[start] = {start + bytes, code == 0};
}

void Pins::remove(void* data) {
  std::unique_lock lock(mutex_);
  const auto pin = by_start_.extract(reinterpret_cast<std::uintptr_t>(data));
  lock.unlock();
  if (!pin) throw Failure(HR_FAILED, "that memory was not pinned");
  if (pin.mapped().is_registered) library().host_unregister(data);
}

bool Pins::cover(const void* data, std::size_t bytes) {
  const auto start = reinterpret_cast<std::uintptr_t>(data);
  const std::scoped_lock lock(mutex_);
  const auto next = by_start_.upper_bound(start);
  return next != by_start_.begin() && start + bytes <= std::prev(next)->second.end;
}

}  // namespace headrace::xpu
