// Devices that run on the host, and refuse pageable memory as a GPU does.
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <map>
#include <mutex>
#include <span>
#include <utility>

#include "support/support.h"

namespace headrace::test {
namespace {

const hr_backend& host() { return Device().backend(); }

class Pins {
 public:
  void add(const void* data, std::size_t bytes) {
    const std::scoped_lock lock(mutex_);
    ends_[address(data)] = address(data) + bytes;
  }
  bool remove(const void* data) {
    const std::scoped_lock lock(mutex_);
    return ends_.erase(address(data)) == 1;
  }
  bool cover(const void* data, std::size_t bytes) {
    const std::scoped_lock lock(mutex_);
    const auto next = ends_.upper_bound(address(data));
    return next != ends_.begin() && address(data) + bytes <= std::prev(next)->second;
  }

 private:
  static std::uintptr_t address(const void* data) { return reinterpret_cast<std::uintptr_t>(data); }

  std::mutex mutex_;
  std::map<std::uintptr_t, std::uintptr_t> ends_;
};

// Never destroyed, since the runtime's threads may unpin while the process exits.
Pins& pins() {
  static auto* const all = new Pins;
  return *all;
}

std::atomic<std::int64_t> copies_before_fault = -1;
thread_local const char* refusal = nullptr;

hr_status refuse(const char* why) {
  refusal = why;
  return HR_FAILED;
}

hr_status mock_copy_boxes(int32_t device, hr_stream stream, hr_direction direction,
                          const hr_box* boxes, size_t count) {
  if (copies_before_fault-- == 0) return refuse("injected fault");
  for (const hr_box& box : std::span(boxes, count)) {
    const void* host_end = direction == HR_TO_HOST ? box.dst : box.src;
    if (direction != HR_WITHIN_DEVICE && !pins().cover(host_end, box.run)) {
      return refuse("the host end is pageable");
    }
  }
  return host().copy_boxes(device, stream, direction, boxes, count);
}

Device add_mock(const char* name, std::size_t table_bytes) {
  hr_backend table = host();
  table.size = table_bytes;
  table.name = name;
  table.last_error = [] {
    return refusal != nullptr ? std::exchange(refusal, nullptr) : host().last_error();
  };
  table.pin = [](int32_t, void* data, size_t bytes) {
    pins().add(data, bytes);
    return HR_OK;
  };
  table.unpin = [](int32_t, void* data) {
    return pins().remove(data) ? HR_OK : refuse("that was not pinned");
  };
  table.is_pinned = [](int32_t, const void* data, size_t bytes, int32_t* pinned) {
    *pinned = pins().cover(data, bytes) ? 1 : 0;
    return HR_OK;
  };
  table.copy = [](int32_t device, hr_stream stream, hr_direction direction, void* dst,
                  const void* src, size_t bytes) {
    const hr_box box{dst, src, bytes, 0, {}, {}, {}};
    return mock_copy_boxes(device, stream, direction, &box, 1);
  };
  table.copy_boxes = mock_copy_boxes;
  register_backend(table);
  return Device(name);
}

}  // namespace

Device mock_device() {
  static const Device device = add_mock("mock", offsetof(hr_backend, call));
  return device;
}

Device minimal_device() {
  static const Device device = add_mock("minimal", offsetof(hr_backend, event_query));
  return device;
}

void fail_a_mock_copy(int earlier) { copies_before_fault = earlier; }

}  // namespace headrace::test
