#pragma once

#include <atomic>

#include "headrace/backend.h"
#include "headrace/device.h"

namespace headrace {

// One recorded point in a stream. Handles are pooled, and one is reused only after it completed.
class Event {
 public:
  Event(Device device, hr_stream stream);
  Event(const Event&) = delete;
  Event& operator=(const Event&) = delete;
  ~Event();

  // Never blocks. False also when the back end cannot tell, or has failed.
  [[nodiscard]] bool reached() const noexcept;
  // Blocks, and throws the device's fault.
  void synchronize();
  // Call when later work, which follows this point, has been seen to end.
  void note_passed() noexcept { completed_ = true; }
  // Orders `stream`, on any device of the same back end, after this point.
  void order(Device device, hr_stream stream) const;

 private:
  Device device_;
  hr_event handle_ = nullptr;
  std::atomic<bool> completed_ = false;
};

}  // namespace headrace
