#include "headrace/op.h"

#include <utility>

#include "base/errors.h"
#include "runtime/operation_scope.h"
#include "runtime/scheduler.h"
#include "runtime/stream_capture.h"

namespace headrace {
namespace {

Task schedule(const Stream& stream, Op op, bool now, bool is_brief = false) {
  const StreamPtr& state = stream.state();
  if (state->owner_process.inherited()) {
    fail(Kind::invalid, "this stream belongs to the parent process; make a new one after a fork");
  }
  if (op.run && (op.enqueue || !state->device.is_host())) {
    fail(Kind::invalid, "an op with `run` needs a host stream, and no `enqueue`");
  }
  for (const Task& earlier : op.after) {
    if (earlier.state() && earlier.state()->owner_process.inherited())
      earlier.settle();  // This throws unless the task ended before the fork.
  }
  TaskPtr task = scheduler().submit(state, std::move(op), is_brief);
  if ((now || state->borrowed) && task->phase == TaskState::Phase::waiting) {
    refuse_self_deadlock(*task);
    scheduler().await(*task, TaskState::Phase::issued);
  }
  return Task(std::move(task));
}

Task schedule_within(OperationScope& scope, const Stream& stream, Op op) {
  if (scope.is_captured) {
    if (op.verify || stream.device() != scope.stream->device()) {
      fail(Kind::invalid, "the operation waits for the host, or submits work to ",
           stream.device().name(), "; do that before or after the replay");
    }
    if (!is_capturing(*stream.state())) return record(*scope.stream, op);
    return record(stream, op);
  }
  // An op on the operation's own stream is issued at once, since the operation may next queue work
  // directly on that stream.
  const bool is_own = scope.stream != nullptr && stream == *scope.stream;
  if (op.reads.empty() && op.writes.empty()) return schedule(stream, std::move(op), is_own);
  scope.touch(op);
  if (scope.stream != nullptr && stream.handle() != scope.stream->handle()) {
    op.after.push_back(schedule(*scope.stream, {}, true));
  }
  return scope.started.emplace_back(schedule(stream, std::move(op), is_own));
}

}  // namespace

Task submit(const Stream& stream, Op op) {
  OperationScope* scope = OperationScope::current();
  return scope != nullptr ? schedule_within(*scope, stream, std::move(op))
                          : schedule(stream, std::move(op), false);
}

Task submit_now(const Stream& stream, Op op) { return schedule(stream, std::move(op), true); }

Task submit_brief(const Stream& stream, Op op) {
  if (OperationScope::current() != nullptr) return submit(stream, std::move(op));
  return schedule(stream, std::move(op), false, !timeline::is_on());
}

std::vector<Task> conflicts(std::vector<Range> reads, std::vector<Range> writes) {
  std::vector<Task> tasks;
  for (auto& [task, shares_failure] :
       scheduler().conflicts({RangeSet(std::move(reads)), RangeSet(std::move(writes))})) {
    tasks.emplace_back(std::move(task));
  }
  return tasks;
}

void await_conflicts(Access access) {
  for (auto& [state, shares_failure] : scheduler().conflicts(std::move(access))) {
    const Task earlier(std::move(state));
    shares_failure ? earlier.wait() : earlier.settle();
  }
}

void refuse_self_deadlock(const TaskState& task) {
  if (!scheduler().waits_for_this_thread(task)) return;
  fail(Kind::invalid, "an operation cannot wait for its own run, or for work that follows it");
}

void drain() {
  refuse_inside_operation("drain");
  scheduler().await_all();
}

}  // namespace headrace
