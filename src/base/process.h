// Threads and forks. A forked child has none of its parent's threads, and may have its mutexes in
// any state, so it leaves the parent's objects alone and builds its own.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <thread>

namespace headrace {

// Remembers which process made an object.
class OwnerProcess {
 public:
  OwnerProcess();
  // True in a forked child of that process.
  [[nodiscard]] bool inherited() const noexcept;

 private:
  std::uint64_t generation_;
};

// This process's T. It is never destroyed, since threads may still use it while the process exits.
template <typename T>
T& per_process() {
  struct Slot {
    OwnerProcess owner_process;
    Slot* parents = nullptr;  // keeps the abandoned one reachable
    T value;
  };
  static std::atomic<Slot*> current = nullptr;

  Slot* seen = current.load(std::memory_order_acquire);
  if (seen != nullptr && !seen->owner_process.inherited()) return seen->value;
  auto fresh = std::make_unique<Slot>();
  fresh->parents = seen;
  if (current.compare_exchange_strong(seen, fresh.get())) return fresh.release()->value;
  return seen->value;
}

// Starts a named thread that takes no asynchronous signal, so those reach the program's own.
std::thread start_thread(const char* name, std::function<void()> body);

// Whether this thread is one of those.
bool is_our_thread() noexcept;

// Keeps something for the rest of the process, because what still uses it cannot be stopped.
void abandon(std::shared_ptr<const void> object);

// Joins `thread`, or detaches it when called on one of ours: two of those could join each other.
void finish_thread(std::thread& thread) noexcept;

// About what it takes for a thread to fall asleep and be woken.
inline constexpr std::chrono::microseconds spin_time{60};

// Asks again and again for at most `limit`, letting any other thread have the core in between.
template <typename Predicate>
bool spin_until(const Predicate& predicate, std::chrono::nanoseconds limit = spin_time) {
  const auto start = std::chrono::steady_clock::now();
  for (; !predicate(); std::this_thread::yield()) {
    if (std::chrono::steady_clock::now() - start >= limit) return false;
  }
  return true;
}

// The cores that this process may run on.
unsigned usable_cores() noexcept;

}  // namespace headrace
