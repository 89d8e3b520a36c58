#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>

namespace headrace::shm {

// Wakes sleepers in any process, and costs no system call when there are none. A sleeper arms it,
// looks once more for what it awaits, and sleeps; whoever brings that about rings afterwards.
class FutexEvent {
 public:
  void arm() noexcept { armed_.exchange(1); }
  // May return early.
  void sleep(std::chrono::nanoseconds longest);

  void notify() {
    full_fence();
    if (armed_.load(std::memory_order_relaxed) != 0) wake_all();
  }

 private:
  static void full_fence() noexcept {
#ifdef __SANITIZE_THREAD__
    __sync_synchronize();  // GCC refuses the standard one there
#else
    std::atomic_thread_fence(std::memory_order_seq_cst);
#endif
  }
  void wake_all();

  std::atomic<std::uint32_t> armed_ = 0;
};

}  // namespace headrace::shm
