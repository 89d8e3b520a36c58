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

// Moves tasks onto their vendor's queues. Events are record-before-wait, so a task is held back
// until each of its dependencies has ended, or has an event that its stream can wait for. There is
// no thread for this: whoever submits, issues or ends a task issues what that sets free. No back
// end is called, and nothing of the user's is dropped, under the mutex.
class Scheduler {
 public:
  using Deadline = std::optional<std::chrono::steady_clock::time_point>;

  // Inside an operation of a host program, these take the view of its run: what waits for the run
  // comes later, even if it was queued first.
  TaskPtr submit(const StreamPtr& stream, Op op);
  std::vector<Dependency> conflicts(Access access);
  bool waits_for_this_thread(const TaskState& task);
  // If so, nothing conflicts with any access. Takes no lock.
  [[nodiscard]] bool is_clear() const noexcept { return unfinished_ == 0 && !any_failed_; }

  // Whether the work is over: the task has ended, or the device has passed its event.
  bool done(TaskState& task);
  // Whether it is already known that the task will end in failure.
  bool failed(TaskState& task);
  // These block.
  bool await(TaskState& task, TaskState::Phase phase, Deadline deadline = {});
  void await_all(Deadline deadline = {});

 private:
  using Events = std::vector<std::shared_ptr<Event>>;

  // Of the tasks whose issue may wait for other ranks or for the device, a thread takes only its
  // `own`: those may be waiting for what it would do next.
  void advance(std::vector<StreamPtr> streams, const TaskState* own = nullptr);
  // Starts a thread to issue such a task, if it can. Under the mutex.
  bool issue_on_new_thread(const StreamPtr& stream, const TaskPtr& task);
  void issue_on_host(const TaskPtr& task, const StreamPtr& stream, std::exception_ptr failure,
                     std::vector<StreamPtr>& unblocked);
  void issue_on_device(const TaskPtr& task, const StreamPtr& stream, std::exception_ptr failure,
                       const Events& events, std::vector<StreamPtr>& unblocked);
  // Blocks, and throws why a task that the device has passed has failed all the same.
  void verify(TaskState& task);
  // These two add the streams that the change may have unblocked to `freed`.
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

// Like `submit`, but blocks until the op is on the vendor's queue, whoever owns the stream.
Task submit_now(const Stream& stream, Op op);

// Throws if `task` cannot end before the operation that this thread is in.
void refuse_self_deadlock(const TaskState& task);

// Blocks for the tasks that an op with this access would follow, and throws if it would fail.
void await_conflicts(Access access);

}  // namespace headrace
