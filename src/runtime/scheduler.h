// The scheduler, which issues each task once its dependencies allow.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <exception>
#include <mutex>
#include <optional>
#include <vector>

#include "runtime/dependency_tracker.h"
#include "runtime/task_state.h"

namespace headrace {

// Issues tasks, which means putting them on their vendor's queues. An event must be recorded before
// a stream can wait for it. So a task is held back until each dependency has either ended or
// recorded an event that the task's stream can wait for. The scheduler has no dispatch thread: the
// thread that submits, issues or ends a task also issues the tasks that this unblocks. While the
// mutex is held, no back end is called and no user object is destroyed.
class Scheduler {
 public:
  using Deadline = std::optional<std::chrono::steady_clock::time_point>;

  // Inside an operation of a host program, these three treat every task that waits for the
  // program's run as coming later, even if it was queued first.
  TaskPtr submit(const StreamPtr& stream, Op op, bool is_brief = false);
  std::vector<Dependency> conflicts(Access access);
  bool waits_for_this_thread(const TaskState& task);
  // Returns true if each task that `access` has to wait for is on the vendor's queue of `stream`.
  // With a null stream, it returns true if there is no such task.
  bool conflicts_only_on(const StreamState* stream, Access access);
  // Orders a borrowed stream after a task without making a task for that. Returns false if it
  // cannot, because the task is not on a queue of the same back end, or has failed.
  bool order_directly(TaskState& task, const StreamState& stream);
  // Returns true if no task is pending and none has ever failed, so that no access can have a
  // conflict. It takes no lock.
  [[nodiscard]] bool is_clear() const noexcept { return is_idle() && !any_failed_; }
  [[nodiscard]] bool is_idle() const noexcept { return unfinished_ == 0; }

  // Returns true if the task has ended, or the device has reached its event.
  bool done(TaskState& task);
  // Returns true if the task is already known to fail.
  bool failed(TaskState& task);
  // `await` blocks until the task reaches `phase`, and returns false if the deadline passes first.
  // `await_all` blocks until every task has ended or the deadline passes.
  bool await(TaskState& task, TaskState::Phase phase, Deadline deadline = {});
  void await_all(Deadline deadline = {});

 private:
  using Events = std::vector<std::shared_ptr<Event>>;

  // Issues the ready tasks of `streams`. If issuing a task may wait for other ranks or the device,
  // this thread does so only for `own`. Any other such task gets a new thread, since it may be
  // waiting for this thread's next call.
  void advance(std::vector<StreamPtr> streams, const TaskState* own = nullptr);
  // Starts a thread that issues `task`, and returns false if that fails. The caller holds the
  // mutex.
  bool issue_on_new_thread(const StreamPtr& stream, const TaskPtr& task);
  void issue_on_host(const TaskPtr& task, const StreamPtr& stream, std::exception_ptr failure,
                     std::vector<StreamPtr>& unblocked);
  void issue_on_device(const TaskPtr& task, const StreamPtr& stream, std::exception_ptr failure,
                       const Events& events, std::vector<StreamPtr>& unblocked);
  // Checks a task that the device has finished, and throws if it or an unverified dependency has
  // failed. It may block.
  void verify(TaskState& task);
  // These two append to `unblocked` the streams that were waiting for the task.
  void end(TaskState& task, const std::exception_ptr& failure, std::vector<StreamPtr>& unblocked);
  static void enter(TaskState& task, TaskState::Phase phase, std::vector<StreamPtr>& unblocked);
  void end_and_advance(TaskState& task, const std::exception_ptr& failure);

  std::mutex mutex_;
  DependencyTracker tracker_;
  std::atomic<std::size_t> unfinished_ = 0;
  std::atomic<bool> any_failed_ = false;
  std::condition_variable idle_;
};

inline Scheduler& scheduler() { return per_process<Scheduler>(); }

// Submits `op`, and blocks until it is on the vendor's queue, even if the stream is not borrowed.
Task submit_now(const Stream& stream, Op op);

// Submits an op to a device without waking the stream's watcher, which would cost more than a small
// copy or collective does. Unless something waits for the task, its end may be noticed, and its
// `holds` dropped, up to `Worker::longest_delay` late.
Task submit_brief(const Stream& stream, Op op);

// Throws if waiting for `task` would deadlock, because it cannot end before the operation that this
// thread is running.
void refuse_self_deadlock(const TaskState& task);

// Waits for the tasks that an op with this access would depend on, and throws the failure that such
// an op would inherit.
void await_conflicts(Access access);

}  // namespace headrace
