// This file tracks whether a group has failed, and decides when its waits end.
#pragma once

#include <atomic>
#include <chrono>
#include <exception>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "comm/common/members.h"
#include "comm/common/request.h"
#include "comm/common/wait_notice.h"
#include "headrace/group.h"
#include "runtime/unobserved.h"

namespace headrace {

// Returns whether any group of this process has failed, during set-up or later. After that, the
// other ranks may not shut down in an orderly way.
bool any_group_has_failed() noexcept;
void note_group_failure() noexcept;

// Records a group's first failure, and limits how long its calls may wait. This class is
// thread-safe.
class GroupStatus {
 public:
  GroupStatus(Members who, GroupOptions given)
      : members(std::move(who)), options(std::move(given)) {}

  const Members members;
  const GroupOptions options;
  const std::shared_ptr<UnobservedFailures> unobserved =
      std::make_shared<UnobservedFailures>("a call of a group");

  // Throws the first failure, if the group has failed or is closed.
  void check() const {
    if (failed_.load(std::memory_order_acquire)) std::rethrow_exception(cause_);
  }
  // Records the failure, and aborts every engine that was passed to `abort_on_failure`. Only the
  // first call has an effect.
  void fail(const std::exception_ptr& cause) noexcept;
  // Fails the group with an error that names this rank, followed by `what`, and returns that error.
  std::exception_ptr fail_this_rank(const std::string& what);
  // Runs `work`, and fails the group if it throws. Use it where a failure would leave the other
  // ranks waiting in a call.
  template <typename Work>
  void or_fail(const Work& work) {
    try {
      work();
    } catch (...) {
      fail(std::current_exception());
      throw;
    }
  }
  // Makes later calls throw, without aborting the engines.
  void mark_closed();
  void abort_on_failure(const std::shared_ptr<Engine>& engine);

  // Limits every wait, including those in progress, to `limit`.
  void limit_waits(std::chrono::nanoseconds limit) noexcept { limit_ = limit; }
  [[nodiscard]] std::chrono::nanoseconds wait_limit() const noexcept { return limit_; }

  [[nodiscard]] std::vector<int> awaited() const;
  void set_awaited(std::vector<int> job_ranks);

  // Blocks until the task has ended, and lets the program interrupt the wait.
  void settle(const Task& task) const;
  // Throws if this is a thread of the program, and the program wants to end its wait.
  void allow_interrupt() const;

 private:
  std::atomic<bool> failed_ = false;
  std::exception_ptr cause_;  // It is constant once `failed_` is set.
  std::atomic<std::chrono::nanoseconds> limit_ = std::chrono::nanoseconds::max();

  mutable std::mutex mutex_;
  std::vector<std::weak_ptr<Engine>> engines_;
  std::vector<int> awaited_;
};

// Decides when an engine stops waiting in one call. It throws on a timeout, a failure of the group
// or an interrupt.
class HostWait final : public CallContext {
 public:
  HostWait(GroupStatus& status, const Request& request,
           std::optional<std::chrono::nanoseconds> timeout) noexcept
      : status_(status), request_(request), timeout_(timeout.value_or(status.options.timeout)) {}
  HostWait(const HostWait&) = delete;
  HostWait& operator=(const HostWait&) = delete;
  ~HostWait();

  void keep_waiting(std::chrono::nanoseconds waited, std::span<const int> absent) override;
  // `keep_waiting` calls these two. `check` throws if the wait has to end, and `notify` prints a
  // notice if one is due.
  void check(std::chrono::nanoseconds waited, std::span<const int> absent);
  void notify(std::chrono::nanoseconds waited, std::span<const int> absent,
              std::string_view explanation = {});
  [[nodiscard]] std::chrono::nanoseconds timeout() const override;
  [[nodiscard]] std::string describe() const override { return request_.describe(status_.members); }

 private:
  GroupStatus& status_;
  const Request& request_;
  std::chrono::nanoseconds timeout_;
  bool has_waited_ = false;
  WaitNotice notice_;
};

}  // namespace headrace
