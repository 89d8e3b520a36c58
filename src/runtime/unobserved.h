// Keeps the failure of a task from being lost when the program never waits for that task. A failure
// is observed once a wait or a later call has thrown it. One that is still unobserved when the
// process exits is printed, and the exit status is 1.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <memory>
#include <string>

#include "headrace/task.h"

namespace headrace {

// Collects the unobserved failures of one object or kind of call, such as a group. It must be owned
// by a shared_ptr, and is thread-safe.
class UnobservedFailures : public std::enable_shared_from_this<UnobservedFailures> {
 public:
  // A task fails with the exception of the task that it depends on. With `shared`, the failure is
  // observed once any task has thrown that exception. With `separate`, its own task has to.
  enum class Causes : std::uint8_t { shared, separate };

  // `what` begins the line that is printed at exit, as "a save" does in "a save failed".
  explicit UnobservedFailures(const char* what, Causes causes = Causes::shared)
      : what_(what), causes_(causes) {}

  // Tracks a task that is about to be returned to the program, without keeping it alive. Inside an
  // operation of a program it does nothing, since the run reports the failure.
  void track(const Task& task);
  // Adds a failure that belongs to no tracked task.
  void add(const std::exception_ptr& failure);

  // Throws the oldest failure, if there is one, and counts the others that it could have thrown as
  // observed too. With `dropped`, it leaves out the tasks that the program can still wait for.
  enum class Tasks : std::uint8_t { all, dropped };
  void raise(Tasks which) {
    if (count_.load(std::memory_order_acquire) > 0) raise_oldest(which);
  }

  // Records that the object has failed permanently. All its calls then fail for the same reason,
  // even if their messages differ, so observing one of those failures observes them all.
  void set_fatal(const std::exception_ptr& cause) noexcept;
  // Records that a call of the object is throwing `failure` to its caller.
  void observe(const std::exception_ptr& failure) const noexcept;

 private:
  friend class FailureRegistry;
  void raise_oldest(Tasks which);

  const char* what_;
  Causes causes_;
  std::atomic<std::size_t> count_ = 0;
  std::exception_ptr fatal_;  // The registry's mutex guards this.
};

// This is the base of an exception that carries another language's error, so that the error can be
// printed at exit.
struct ForeignError {
  std::string message;
};

std::string message_of_failure(const std::exception_ptr& failure);

// The scheduler calls this when a task fails, before any waiter wakes.
void note_task_failed(TaskState& task) noexcept;
// A wait calls this when it throws the task's failure.
void note_task_observed(TaskState& task) noexcept;

// Makes the process wait for `task` before it exits, however long that takes.
void finish_before_exit(const Task& task);

// Waits for the tasks given to `finish_before_exit`, and a few seconds for any others. Then it
// prints each unobserved failure, and returns true if there was none. It runs automatically at
// exit.
bool report_unobserved_failures();

// Forgets the unobserved failures so far.
void discard_unobserved_failures();

}  // namespace headrace
