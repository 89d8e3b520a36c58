// Device events, which order one stream after another.
#pragma once

#include <atomic>

#include "headrace/backend.h"
#include "headrace/device.h"

namespace headrace {

// Marks the current point of a stream. Vendor handles are pooled, and a handle is reused only after
// its event has completed.
class Event {
 public:
  Event(Device device, hr_stream stream);
  Event(const Event&) = delete;
  Event& operator=(const Event&) = delete;
  ~Event();

  // Returns true if the device has reached this point. It never blocks, and returns false if the
  // back end cannot tell or has failed.
  [[nodiscard]] bool reached() const noexcept;
  // Blocks until the device has reached this point, and throws if the device has failed.
  void synchronize();
  // Marks the event as completed. Call it when work that is ordered after this point has ended.
  void note_passed() noexcept { completed_ = true; }
  // Orders `stream`, on any device of the same back end, after this point.
  void order(Device device, hr_stream stream) const;

 private:
  Device device_;
  hr_event handle_ = nullptr;
  std::atomic<bool> completed_ = false;
};

}  // namespace headrace
