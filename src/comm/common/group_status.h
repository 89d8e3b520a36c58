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

// Whether a group of this process has ever failed, or failed to form. From then on, other ranks
// cannot be counted on to come to an orderly end.
bool any_group_has_failed() noexcept;
void note_group_failure() noexcept;

// Whether a group can still be used, and how long its calls may wait. Thread-safe.
class GroupStatus {
 public:
  GroupStatus(Members who, GroupOptions given)
      : members(std::move(who)), options(std::move(given)) {}

  const Members members;
  const GroupOptions options;
  const std::shared_ptr<UnobservedFailures> unobserved =
      std::make_shared<UnobservedFailures>("a call of a group");

  // Throws the cause, once there is one.
  void check() const {
    if (failed_.load(std::memory_order_acquire)) std::rethrow_exception(cause_);
  }
  // The first cause stays, and aborts every engine that is watched.
  void fail(const std::exception_ptr& cause) noexcept;
  // Fails with an error that blames this rank, and gives that.
  std::exception_ptr fail_this_rank(const std::string& what);
  // For work whose failure would leave the other ranks waiting in a call.
  template <typename Work>
  void or_fail(const Work& work) {
    try {
      work();
    } catch (...) {
      fail(std::current_exception());
      throw;
    }
  }
  // Later calls are refused, and the engines are not aborted.
  void mark_closed();
  void abort_on_failure(const std::shared_ptr<Engine>& engine);

  // No wait may outlast this from now on.
  void limit_waits(std::chrono::nanoseconds limit) noexcept { limit_ = limit; }
  [[nodiscard]] std::chrono::nanoseconds wait_limit() const noexcept { return limit_; }

  [[nodiscard]] std::vector<int> awaited() const;
  void set_awaited(std::vector<int> job_ranks);

  // Blocks for a task, and lets the program interrupt.
  void settle(const Task& task) const;

 private:
  std::atomic<bool> failed_ = false;
  std::exception_ptr cause_;  // constant once `failed_` is set
  std::atomic<std::chrono::nanoseconds> limit_ = std::chrono::nanoseconds::max();

  mutable std::mutex mutex_;
  std::vector<std::weak_ptr<Engine>> engines_;
  std::vector<int> awaited_;
};

// Decides how long an engine goes on waiting in one call.
class HostWait final : public CallContext {
 public:
  HostWait(GroupStatus& status, const Request& request,
           std::optional<std::chrono::nanoseconds> timeout) noexcept
      : status_(status), request_(request), timeout_(timeout.value_or(status.options.timeout)) {}
  HostWait(const HostWait&) = delete;
  HostWait& operator=(const HostWait&) = delete;
  ~HostWait();

  void keep_waiting(std::chrono::nanoseconds waited, std::span<const int> absent) override;
  // The two halves of that. The first throws if the wait has to end, and the second prints a notice
  // if one is due.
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
