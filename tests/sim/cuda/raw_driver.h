// Direct calls to the simulated CUDA driver, for tests that act as a framework.
#pragma once

#include <atomic>
#include <functional>

#include "cuda/driver.h"
#include "runtime/builtin_backends.h"
#include "sim/fresh.h"

namespace headrace::test {

// Makes the device's primary context current, as a framework would.
inline void make_current(int device) {
  cuda::Handle context = nullptr;
  cuda::driver().DevicePrimaryCtxRetain(&context, device);
  cuda::driver().CtxPushCurrent(context);
}

// Streams, events and graphs straight from the driver, on device 0.
struct Raw {
  Raw() { make_current(0); }

  cuda::Handle stream(int priority = 0, unsigned flags = cuda::stream_non_blocking) const {
    cuda::Handle made = nullptr;
    cu.StreamCreateWithPriority(&made, flags, priority);
    return made;
  }
  cuda::Handle record(cuda::Handle on) const {
    cuda::Handle event = nullptr;
    cu.EventCreate(&event, cuda::event_blocking_sync);
    cu.EventRecord(event, on);
    return event;
  }
  void follow(cuda::Handle later, cuda::Handle earlier) const {
    cu.StreamWaitEvent(later, record(earlier), 0);
  }
  cuda::Result end(cuda::Handle origin) const {
    cuda::Handle graph = nullptr;
    return cu.StreamEndCapture.unchecked(origin, &graph);
  }

  const cuda::Driver& cu = cuda::driver();
};

inline void count(void* counter) { ++*static_cast<std::atomic<int>*>(counter); }

inline hr_graph capture(hr_stream origin, const std::function<void()>& body) {
  hr_graph graph = nullptr;
  gpu().check(cuda_backend.capture_begin(0, origin));
  body();
  gpu().check(cuda_backend.capture_end(0, origin, &graph));
  return graph;
}

}  // namespace headrace::test
