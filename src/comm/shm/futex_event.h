// This file lets ranks sleep on a word of shared memory.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>

namespace headrace::shm {

// Wakes sleeping threads in any process, and costs no system call when none sleeps. A waiter calls
// `arm`, checks its condition once more, and calls `sleep`. A thread that makes the condition true
// calls `notify` afterwards.
class FutexEvent {
 public:
  void arm() noexcept { armed_.exchange(1); }
  // Sleeps until a notification, or for at most `longest`. It may return early.
  void sleep(std::chrono::nanoseconds longest);

  void notify() {
    full_fence();
    if (armed_.load(std::memory_order_relaxed) != 0) wake_all();
  }

 private:
  static void full_fence() noexcept {
#ifdef __SANITIZE_THREAD__
    __sync_synchronize();  // GCC refuses the standard fence under ThreadSanitizer.
#else
    std::atomic_thread_fence(std::memory_order_seq_cst);
#endif
  }
  void wake_all();

  std::atomic<std::uint32_t> armed_ = 0;
};

}  // namespace headrace::shm
