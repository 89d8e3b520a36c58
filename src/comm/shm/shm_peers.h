// This file has the waits and the failure detection of the shared-memory engine.
#pragma once

#include <chrono>
#include <exception>
#include <memory>
#include <thread>
#include <vector>

#include "comm/common/members.h"
#include "comm/shm/segment.h"

namespace headrace::shm {

// Waits for the other ranks of a segment, and detects those that have died, left or aborted. This
// class is thread-safe.
class ShmPeers {
 public:
  ShmPeers(std::unique_ptr<Segment> segment, Members members)
      : segment_(std::move(segment)), members_(std::move(members)) {}
  ShmPeers(const ShmPeers&) = delete;
  ShmPeers& operator=(const ShmPeers&) = delete;
  // Marks this rank as having left the group, and wakes the other ranks.
  ~ShmPeers();

  [[nodiscard]] const Segment& segment() const noexcept { return *segment_; }
  [[nodiscard]] const Members& members() const noexcept { return members_; }

  void throw_if_aborted() const {
    if (segment_->control().abort_record.state.load(std::memory_order_acquire) ==
        AbortRecord::published)
      throw_abort();
  }
  // Throws if any rank has aborted or died.
  void check_all() const;
  // Tells all ranks why the group has failed, unless another rank has already done so.
  void publish_abort(const std::exception_ptr& cause) const;

  // Describes the ranks that a wait depends on.
  struct Awaited {
    std::vector<int> ranks{};
    bool any_will_do = false;
    // Their data is still being read, so it does not matter yet if they are gone.
    bool still_arriving = false;
  };

  // Blocks until `ready()` returns true. It first spins, then yields so that ranks can outnumber
  // cores, and then sleeps on `event`. In a collective, the death of any rank ends the wait with an
  // error.
  template <typename Ready, typename FindAwaited>
  void await(FutexEvent& event, CallContext& context, const Ready& ready,
             const FindAwaited& find_awaited) const {
    for (int spin = 0; spin < spins; ++spin, relax()) {
      if (ready()) return;
    }
    const auto start = Clock::now();
    for (; Clock::now() - start < yielding_time; std::this_thread::yield()) {
      if (ready()) return;
    }
    for (auto sleep_time = first_sleep;; sleep_time = longest_sleep) {
      event.arm();
      if (ready()) return;
      event.sleep(sleep_time);
      if (ready()) return;
      const Awaited awaited = find_awaited();
      const auto failure =
          find_failure(awaited, &event == &segment_->control().collective_event, context);
      if (ready()) return;  // A rank may have done its part and left since the last check.
      if (failure) std::rethrow_exception(failure);
      context.keep_waiting(Clock::now() - start, awaited.ranks);
    }
  }

 private:
  using Clock = std::chrono::steady_clock;

  static constexpr int spins = 64;
  // This exceeds the time to wake a rank, or two ranks would put each other to sleep in turn.
  static constexpr std::chrono::microseconds yielding_time{200};
  static constexpr std::chrono::milliseconds first_sleep{2};
  static constexpr std::chrono::milliseconds longest_sleep{25};

  static void relax() noexcept {
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
  }

  [[noreturn]] void throw_abort() const;
  [[nodiscard]] std::exception_ptr find_failure(const Awaited& awaited, bool is_collective,
                                                const CallContext& context) const;
  [[nodiscard]] std::vector<int> dead() const;
  void notify_all() const;

  std::unique_ptr<Segment> segment_;
  Members members_;
};

}  // namespace headrace::shm
