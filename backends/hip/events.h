// Events that the host watches without asking HIP about them.
//
// In many releases hipEventQuery and hipEventSynchronize break a capture that another thread has
// begun, whatever the modes, and nothing tells us when a framework begins one. So each record also
// has the stream raise a flag in pinned memory, and the host reads that. HIP's own event only
// orders other streams.
#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>
#include <vector>

#include "hip/runtime.h"

namespace headrace::hip {

// The events of one device, which last as long as the process. Call these functions inside
// Context::enter.
class Events {
 public:
  static Handle create();
  void destroy(Handle handle);
  void record(Handle handle, Handle stream, bool capturing);
  void wait(Handle stream, Handle handle) const;
  [[nodiscard]] bool has_ended(Handle handle) const;
  // Polls the event's flag until it is raised, and sleeps between polls.
  void synchronize(Handle handle) const;

 private:
  using Flag = std::atomic<std::uint32_t>;

  struct Event {
    Handle vendors = nullptr;
    // This is null if the last record was captured.
    Flag* flag = nullptr;
  };

  static const Flag& flag_of(Handle handle);
  void clear(Event& event);
  // Returns a flag that is not raised. It may be given back before its stream has raised it, and is
  // reused only after that.
  Flag* take_flag();
  void give_back(Flag* flag);
  void throw_if_faulted() const;

  const Runtime& hip_ = runtime();
  std::mutex mutex_;
  std::vector<Flag*> free_;
  std::vector<Flag*> given_back_;
};

}  // namespace headrace::hip
