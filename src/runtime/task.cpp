#include "headrace/task.h"

#include <algorithm>

#include "base/errors.h"
#include "base/parallel.h"
#include "runtime/operation_scope.h"
#include "runtime/scheduler.h"
#include "runtime/stream_capture.h"
#include "runtime/unobserved.h"

namespace headrace {
namespace {

using Clock = std::chrono::steady_clock;
using Phase = TaskState::Phase;

// A wait polls the device for this long before it sleeps. Sleeping costs two thread wake-ups, which
// is significant for a short copy.
constexpr std::chrono::milliseconds poll_time{3};
// Longer timeouts would overflow the clock.
constexpr std::chrono::nanoseconds longest_timeout = std::chrono::years(100);

bool ended(const TaskState& task) {
  if (task.phase == Phase::ended) return true;
  if (task.owner_process.inherited())
    fail(Kind::invalid, "this task belongs to the parent process; wait for it there");
  return false;
}

bool block(TaskState& task, Scheduler::Deadline deadline, bool poll) {
  if (ended(task)) return true;
  refuse_self_deadlock(task);
  // There is no polling during a trace, since device work is recorded only when its task ends.
  if (poll && !timeline::is_on() && !task.device.is_host()) {
    std::chrono::nanoseconds limit = poll_time;
    if (deadline) limit = std::min(limit, *deadline - Clock::now());
    if (spin_until([&] { return scheduler().done(task); }, limit)) return true;
  }
  if (poll && task.takes_help) {
    help_until(
        [&] { return task.phase == Phase::ended || (deadline && Clock::now() >= *deadline); });
  }
  return scheduler().await(task, Phase::ended, deadline);
}

Clock::time_point deadline_in(std::chrono::nanoseconds timeout) {
  return Clock::now() + std::clamp(timeout, {}, longest_timeout);
}

void refuse_captured(const TaskState& task) {
  if (!task.captured_at) return;
  fail(Kind::invalid, "the host cannot wait for work that was captured into a graph; use wait_on ",
       "within the capture, and wait for the replay");
}

void report(TaskState& task) {
  if (task.phase != Phase::ended || !task.failure) return;
  task.reported = true;
  note_task_observed(task);
  std::rethrow_exception(task.failure);
}

}  // namespace

Device Task::device() const noexcept { return state_ ? state_->device : Device(); }

bool Task::done() const {
  return !state_ || (!state_->captured_at && (ended(*state_) || scheduler().done(*state_)));
}

void Task::wait() const {
  if (!state_) return;
  refuse_captured(*state_);
  if (block(*state_, {}, true)) report(*state_);
}

bool Task::wait_for(std::chrono::nanoseconds timeout) const {
  if (!state_) return true;
  refuse_captured(*state_);
  if (!block(*state_, deadline_in(timeout), true)) return false;
  report(*state_);
  return true;
}

void Task::settle() const {
  if (state_) block(*state_, {}, false);
}

bool Task::settle_for(std::chrono::nanoseconds timeout) const {
  return !state_ || block(*state_, deadline_in(timeout), false);
}

void Task::wait_on(const Stream& stream) const {
  if (!state_) return;
  if (state_->captured_at) {
    if (is_capturing(*stream.state())) state_->captured_at->order(stream.device(), stream.handle());
  } else if (!ended(*state_) && is_capturing(*stream.state())) {
    settle();  // A graph cannot wait for outside work, so that work must end first.
  } else if (!ended(*state_) && (OperationScope::current() != nullptr ||
                                 !scheduler().order_directly(*state_, *stream.state()))) {
    const Task gate = submit(stream, {.after = {*this}});
    if (scheduler().failed(*gate.state())) {
      settle();
      report(*state_);
      gate.wait();  // The stream itself could not be ordered.
    }
  }
  report(*state_);
}

std::exception_ptr Task::unreported_failure() const {
  return state_ && state_->phase == Phase::ended && !state_->reported ? state_->failure : nullptr;
}

}  // namespace headrace
