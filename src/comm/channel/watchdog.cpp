#include "comm/channel/watchdog.h"

#include <algorithm>
#include <iterator>
#include <tuple>
#include <utility>

#include "base/errors.h"
#include "runtime/task_state.h"

namespace headrace {
namespace {

constexpr std::chrono::milliseconds watchdog_interval{20};

}  // namespace

void Watchdog::start() {
  const std::scoped_lock lock(mutex_);
  start_locked();
}

void Watchdog::follow(std::shared_ptr<Subject> call, Task task) {
  const std::scoped_lock lock(mutex_);
  new_calls_.push_back({std::move(call), std::move(task)});
  start_locked();
}

void Watchdog::finish() {
  std::unique_lock lock(mutex_);
  is_finishing_ = true;
  finishing_.notify_all();
  const Task running = running_;
  lock.unlock();
  running.settle();
}

void Watchdog::start_locked() {
  if (is_running_) return;
  const auto watch = [self = shared_from_this()] {
    const auto failure = attempt([&] { self->run(); });
    if (!failure) return;
    self->host_->status.fail(failure);
    self->calls_.clear();
    std::vector<Followed> dropped;
    const std::scoped_lock lock(self->mutex_);
    dropped.swap(self->new_calls_);
    self->is_running_ = false;
  };
  running_ = submit(stream, {.run = watch});
  is_running_ = true;
}

void Watchdog::run() {
  using Clock = std::chrono::steady_clock;
  for (auto due = Clock::now() + log_->period;;) {
    std::unique_lock lock(mutex_);
    const bool is_finishing =
        finishing_.wait_for(lock, watchdog_interval, [this] { return is_finishing_; });
    lock.unlock();

    if (is_finishing || Clock::now() >= due) {
      log_->compare_through(log_->added(), [this] { check_calls(); });
      due = Clock::now() + log_->period;
    }
    check_calls();
    if (is_finishing && !calls_.empty())
      std::ignore = calls_.front().task.settle_for(watchdog_interval);

    lock.lock();
    is_running_ = !calls_.empty() || !new_calls_.empty() || !log_->is_compared(log_->added());
    if (!is_running_) return;
  }
}

void Watchdog::check_calls() {
  std::vector<Followed> added;
  {
    const std::scoped_lock lock(mutex_);
    added.swap(new_calls_);
  }
  std::ranges::move(added, std::back_inserter(calls_));
  host_->status.check();
  for (; !calls_.empty(); calls_.pop_front()) {
    const auto& [call, task] = calls_.front();
    if (task.state()->phase != TaskState::Phase::ended) return call->check_progress();
    if (const auto& failure = task.state()->failure) std::rethrow_exception(failure);
  }
}

}  // namespace headrace
