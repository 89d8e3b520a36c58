#include "runtime/event.h"

#include <map>
#include <mutex>
#include <tuple>
#include <utility>
#include <vector>

#include "base/errors.h"
#include "base/process.h"

namespace headrace {
namespace {

class IdleEvents {
 public:
  hr_event take(Device device) {
    {
      const std::scoped_lock lock(mutex_);
      if (auto& idle = of(device); !idle.empty()) {
        hr_event event = idle.back();
        idle.pop_back();
        return event;
      }
    }
    hr_event event = nullptr;
    device.check(device.backend().event_create(device.index(), &event));
    return event;
  }

  void give(Device device, hr_event event) {
    const std::scoped_lock lock(mutex_);
    of(device).push_back(event);
  }

 private:
  std::vector<hr_event>& of(Device device) { return idle_[{&device.backend(), device.index()}]; }

  std::mutex mutex_;
  std::map<std::pair<const hr_backend*, int>, std::vector<hr_event>> idle_;
};

// Destroys an event that cannot be reused. An error is ignored, since the callers already report a
// failure.
void discard(Device device, hr_event event) noexcept {
  std::ignore = device.backend().event_destroy(device.index(), event);
}

}  // namespace

Event::Event(Device device, hr_stream stream)
    : device_(device), handle_(per_process<IdleEvents>().take(device)) {
  try {
    device.check(device.backend().event_record(device.index(), handle_, stream));
  } catch (...) {
    discard(device, handle_);
    throw;
  }
}

Event::~Event() {
  if (!completed_ || attempt([this] { per_process<IdleEvents>().give(device_, handle_); })) {
    discard(device_, handle_);
  }
}

bool Event::reached() const noexcept {
  const auto query = device_.backend().event_query;
  return query != nullptr && query(device_.index(), handle_) == HR_OK;
}

void Event::synchronize() {
  device_.check(device_.backend().event_synchronize(device_.index(), handle_));
  completed_ = true;
}

void Event::order(Device device, hr_stream stream) const {
  device.check(device.backend().stream_wait(device.index(), stream, handle_));
}

}  // namespace headrace
