#include "hip/events.h"

#include <algorithm>
#include <chrono>
#include <memory>
#include <thread>
#include <tuple>
#include <utility>

#include "gpu/context.h"

namespace headrace::hip {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::size_t flags_at_once = 1024;
constexpr std::uint32_t raised = 1;

// Each sleep is a fraction of the wait so far, so that a short wait ends promptly and a long one is
// cheap.
constexpr int sleeps_per_wait = 8;
constexpr Clock::duration shortest_sleep = std::chrono::microseconds(5);
constexpr Clock::duration longest_sleep = std::chrono::microseconds(500);
constexpr Clock::duration fault_interval = std::chrono::milliseconds(10);

bool is_raised(const std::atomic<std::uint32_t>& flag) {
  return flag.load(std::memory_order_acquire) == raised;
}

}  // namespace

Handle Events::create() { return new Event; }

void Events::destroy(Handle handle) {
  const std::unique_ptr<Event> event(static_cast<Event*>(handle));
  clear(*event);
}

void Events::record(Handle handle, Handle stream, bool capturing) {
  Event& event = *static_cast<Event*>(handle);
  // HIP's event completes after the flag is raised and may still be pending, so each record makes a
  // new one.
  clear(event);
  Handle made = nullptr;
  hip_.EventCreateWithFlags(&made, event_disable_timing);
  event.vendors = made;
  if (!capturing) {
    Flag* flag = take_flag();
    try {
      hip_.StreamWriteValue32(stream, flag, raised, 0);
    } catch (...) {
      *flag = raised;
      give_back(flag);
      throw;
    }
    event.flag = flag;
  }
  // The event is recorded after the write, so whatever has waited for the event finds the flag
  // raised.
  hip_.EventRecord(event.vendors, stream);
}

void Events::wait(Handle stream, Handle handle) const {
  const Event& event = *static_cast<const Event*>(handle);
  // A completed event is skipped, since HIP would look at the stream that recorded it, which may be
  // capturing or destroyed by now.
  if (event.flag != nullptr && is_raised(*event.flag)) return;
  hip_.StreamWaitEvent(stream, event.vendors, 0);
}

bool Events::has_ended(Handle handle) const {
  if (is_raised(flag_of(handle))) return true;
  throw_if_faulted();
  return false;
}

void Events::synchronize(Handle handle) const {
  const Flag& flag = flag_of(handle);
  const auto start = Clock::now();
  for (Clock::duration asked{}; !is_raised(flag);) {
    const auto waited = Clock::now() - start;
    if (waited - asked >= fault_interval) {
      throw_if_faulted();
      asked = waited;
    }
    std::this_thread::sleep_for(
        std::clamp(waited / sleeps_per_wait, shortest_sleep, longest_sleep));
  }
}

const Events::Flag& Events::flag_of(Handle handle) {
  const Flag* flag = static_cast<const Event*>(handle)->flag;
  if (flag == nullptr) throw Failure(HR_FAILED, "the event was not recorded outside a capture");
  return *flag;
}

void Events::clear(Event& event) {
  if (event.flag != nullptr) give_back(std::exchange(event.flag, nullptr));
  if (event.vendors != nullptr) hip_.EventDestroy(std::exchange(event.vendors, nullptr));
}

Events::Flag* Events::take_flag() {
  const std::scoped_lock lock(mutex_);
  if (free_.empty()) {
    const auto done =
        std::ranges::partition(given_back_, [](Flag* each) { return !is_raised(*each); });
    free_.assign(done.begin(), done.end());
    given_back_.erase(done.begin(), done.end());
  }
  if (free_.empty()) {
    free_.reserve(flags_at_once);
    void* memory = nullptr;
    hip_.HostMalloc(&memory, flags_at_once * sizeof(Flag),
                    host_portable | host_device_map | host_coherent);
    for (std::size_t i = 0; i < flags_at_once; ++i) {
      free_.push_back(std::construct_at(static_cast<Flag*>(memory) + i));
    }
  }
  Flag* flag = free_.back();
  free_.pop_back();
  *flag = 0;
  return flag;
}

void Events::give_back(Flag* flag) {
  const std::scoped_lock lock(mutex_);
  given_back_.push_back(flag);
}

// Checks for a device fault, after which a flag is never raised. Any call would report the fault,
// and this one breaks no capture.
void Events::throw_if_faulted() const {
  int status = capture_status_none;
  tolerate([&] { hip_.StreamIsCapturing(nullptr, &status); });
}

}  // namespace headrace::hip
