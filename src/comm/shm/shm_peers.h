#pragma once

#include <chrono>
#include <exception>
#include <memory>
#include <thread>
#include <vector>

#include "comm/common/members.h"
#include "comm/shm/segment.h"

namespace headrace::shm {

// The ranks of one segment: how to wait for them, and what has become of them. Thread-safe.
class Company {
 public:
  Company(std::unique_ptr<Segment> segment, Members members)
      : segment_(std::move(segment)), members_(std::move(members)) {}
  Company(const Company&) = delete;
  Company& operator=(const Company&) = delete;
  // Leaves.
  ~Company();

  [[nodiscard]] const Segment& segment() const noexcept { return *segment_; }
  [[nodiscard]] const Members& members() const noexcept { return members_; }

  void check_verdict() const {
    if (segment_->control().verdict.state.load(std::memory_order_acquire) == Verdict::given)
      throw_verdict();
  }
  // Also throws if any rank has died.
  void check_all() const;
  void give_verdict(const std::exception_ptr& cause) const;

  // The ranks that a wait is for.
  struct Awaited {
    std::vector<int> ranks{};
    bool any_will_do = false;
    bool still_arriving = false;  // so that their having gone does not matter yet
  };

  // Blocks until `ready()`: it spins, then yields, so that more ranks than cores work, and then
  // sleeps on `bell`. In a collective, the death of any rank ends the wait.
  template <typename Ready, typename Whom>
  void await(Bell& bell, Caller& caller, const Ready& ready, const Whom& whom) const {
    for (int spin = 0; spin < spins; ++spin, relax()) {
      if (ready()) return;
    }
    const auto start = Clock::now();
    for (; Clock::now() - start < yielding_time; std::this_thread::yield()) {
      if (ready()) return;
    }
    for (auto nap = first_nap;; nap = longest_nap) {
      bell.arm();
      if (ready()) return;
      bell.sleep(nap);
      if (ready()) return;
      const Awaited awaited = whom();
      const auto trouble = trouble_with(awaited, &bell == &segment_->control().bell, caller);
      if (ready()) return;  // a rank may have done its part and gone, since we last looked
      if (trouble) std::rethrow_exception(trouble);
      caller.keep_waiting(Clock::now() - start, awaited.ranks);
    }
  }

 private:
  using Clock = std::chrono::steady_clock;

  static constexpr int spins = 64;
  // Longer than it takes to wake a rank, or two would take turns at falling asleep.
  static constexpr std::chrono::microseconds yielding_time{200};
  static constexpr std::chrono::milliseconds first_nap{2};
  static constexpr std::chrono::milliseconds longest_nap{25};

  static void relax() noexcept {
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
  }

  [[noreturn]] void throw_verdict() const;
  [[nodiscard]] std::exception_ptr trouble_with(const Awaited& awaited, bool is_collective,
                                                const Caller& caller) const;
  [[nodiscard]] std::vector<int> dead() const;
  void ring_every_bell() const;

  std::unique_ptr<Segment> segment_;
  Members members_;
};

}  // namespace headrace::shm
