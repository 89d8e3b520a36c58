// Helpers for threads and forks. A forked child has none of its parent's threads, and may inherit
// mutexes in any state. So it leaves the parent's objects alone and builds its own.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <thread>

namespace headrace {

// Records which process created an object, to detect use after a fork.
class OwnerProcess {
 public:
  OwnerProcess();
  // Returns true in a forked child of the process that created the object.
  [[nodiscard]] bool inherited() const noexcept;

 private:
  std::uint64_t generation_;
};

// Returns this process's instance of T; a forked child gets a new one. The instance is never
// destroyed, since threads may still use it while the process exits.
template <typename T>
T& per_process() {
  struct Slot {
    OwnerProcess owner_process;
    Slot* parents = nullptr;  // This keeps the parent's instance reachable.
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

// Starts a named thread that blocks asynchronous signals, so that the program's own threads receive
// them.
std::thread start_thread(const char* name, std::function<void()> body);

// Returns true if `start_thread` started the calling thread.
bool is_our_thread() noexcept;

// Keeps `object` alive until the process ends. Use it when the object's users cannot be stopped.
void abandon(std::shared_ptr<const void> object);

// Joins `thread`. If the caller is one of the library's threads, it detaches `thread` instead,
// since two such threads could join each other.
void finish_thread(std::thread& thread) noexcept;

// This is roughly the time that a thread needs to go to sleep and be woken.
inline constexpr std::chrono::microseconds spin_time{60};

// Polls `predicate` for at most `limit`, yielding the core between polls. Returns false on a
// timeout.
template <typename Predicate>
bool spin_until(const Predicate& predicate, std::chrono::nanoseconds limit = spin_time) {
  const auto start = std::chrono::steady_clock::now();
  for (; !predicate(); std::this_thread::yield()) {
    if (std::chrono::steady_clock::now() - start >= limit) return false;
  }
  return true;
}

// Returns the number of cores that this process may run on.
unsigned usable_cores() noexcept;

}  // namespace headrace
