// A driver starts once in a process and a fault lasts for ever, so each test that uses one does so
// in a child, and this process never starts it.
#pragma once

#include <string>
#include <thread>

#include "headrace/op.h"
#include "sim/control.h"
#include "sim/vendor.h"
#include "support/layouts.h"

namespace headrace::test {

inline void on_fresh_driver(const std::function<void()>& body) {
  EXPECT_EQ(in_child([&] {
              body();
              hr_sim_open_gates();
              drain();
            }),
            0);
}

inline Device gpu(int index = 0) { return {backend_name(), index}; }

// The stream that PyTorch uses by default.
inline Stream legacy_stream() { return Stream::borrow(gpu(), nullptr); }

// A back end without kernels offers no fingerprints.
inline bool has_fingerprints() { return gpu().backend().fingerprint != nullptr; }

inline Tensor noise_in(Place place, std::size_t bytes, std::uint64_t seed) {
  Tensor tensor = allocate(place, bytes, gpu());
  fill(tensor, noise(bytes, seed));
  return tensor;
}

// Queues a copy on the device behind the library's back, as a framework's kernel would be.
inline void overwrite(const Stream& stream, const Tensor& dst, const Tensor& src) {
  const Device device = stream.device();
  device.check(device.backend().copy(device.index(), stream.handle(), HR_WITHIN_DEVICE, dst.data,
                                     src.data, src.bytes()));
}

// Calls `start`, which queues long copies, and then makes a short one in the same direction behind
// the library's back, as `loss.item()` does. Gives the bytes that the short copy had to wait for.
inline std::uint64_t bytes_ahead_of_a_short_copy(hr_direction direction,
                                                 const std::function<void()>& start) {
  const Stream stream(gpu());
  const Tensor there = allocate(Place::device, 4, gpu());
  const Tensor here = allocate(Place::pinned, 4, gpu());
  const bool down = direction == HR_TO_HOST;
  hr_sim_stall_engines();
  start();
  while (hr_sim_engine_users() < 1) std::this_thread::yield();
  gpu().check(gpu().backend().copy(0, stream.handle(), direction, (down ? here : there).data,
                                   (down ? there : here).data, 4));
  while (hr_sim_engine_users() < 2) std::this_thread::yield();
  hr_sim_open_gates();
  stream.synchronize();
  return hr_sim_longest_engine_wait();
}

inline std::uint64_t calls_of(const std::string& call) { return hr_sim_calls(call.c_str()); }

inline void fail_call(const std::string& call, std::uint64_t nth = 1,
                      int code = vendor().passing_error) {
  hr_sim_fail(call.c_str(), nth, code);
}

// Runs `attempt` with the first such call failing, then the second, and so on until there is none
// left to fail.
inline void fail_each(const std::string& call, const std::function<void()>& attempt) {
  for (std::uint64_t nth = 1;; ++nth) {
    SCOPED_TRACE(call + " number " + std::to_string(nth));
    fail_call(call, nth);
    attempt();
    if (hr_sim_disarm() == 0) return;
  }
}

}  // namespace headrace::test
