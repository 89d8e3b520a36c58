#include "graph/runner.h"

#include <algorithm>

#include "base/errors.h"
#include "graph/device_runner.h"
#include "graph/host_runner.h"
#include "runtime/operation_scope.h"
#include "runtime/task_state.h"

namespace headrace::graph {

std::shared_ptr<Runner> Runner::of(Schedule schedule, std::size_t limit) {
  // A forked child cannot join its parent's threads, so it leaks the runner.
  const auto drop = [](const Runner* runner) {
    if (!runner->owner_process.inherited()) delete runner;
  };
  if (schedule.device.is_host()) return {new HostRunner(std::move(schedule), limit), drop};
  return {new DeviceRunner(std::move(schedule)), drop};
}

Op Runner::declaration(const RunOptions& options, const char* name) {
  Op op{.reads = schedule.whole.reads, .writes = schedule.whole.writes, .name = name};
  op.writes.push_back(range_of(this));
  op.holds = std::make_shared<std::pair<std::shared_ptr<const void>, std::shared_ptr<const void>>>(
      shared_from_this(), options.holds);
  return op;
}

void Runner::refuse_misuse() const {
  if (owner_process.inherited())
    fail(Kind::invalid,
         "this graph belongs to the parent process; capture it again after the fork");
  for (const OperationScope* scope = OperationScope::current(); scope != nullptr;
       scope = scope->outer) {
    if (scope->program == this)
      fail(Kind::invalid, "an operation cannot run its own program; use a second program");
  }
}

void UnobservedTasks::rethrow_unobserved() {
  const std::scoped_lock lock(mutex_);
  while (!tasks_.empty()) {
    const TaskState& state = *tasks_.front().state();
    if (state.phase != TaskState::Phase::ended && !state.owner_process.inherited()) return;
    const Task oldest = std::move(tasks_.front());
    tasks_.pop_front();
    const std::exception_ptr failure = oldest.unreported_failure();
    if (!failure) continue;
    // Later runs may share this failure. It counts as seen if the user has waited for any of them.
    bool is_seen = false;
    for (const Task& later : tasks_) {
      TaskState& other = *later.state();
      if (other.phase == TaskState::Phase::ended && other.failure == failure) {
        is_seen = other.reported.exchange(true) || is_seen;
      }
    }
    oldest.state()->reported = true;
    note_task_observed(*oldest.state());
    if (!is_seen) std::rethrow_exception(failure);
  }
}

}  // namespace headrace::graph
