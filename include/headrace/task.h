// Tasks, with which a caller waits for asynchronous work.
#pragma once

#include <chrono>
#include <exception>
#include <memory>
#include <utility>

#include "headrace/stream.h"

namespace headrace {

struct TaskState;

// Represents the completion of one operation. It is a cheap shared handle, and dropping it cancels
// nothing.
class Task {
 public:
  // A default task has already succeeded.
  Task() = default;
  explicit Task(std::shared_ptr<TaskState> state) noexcept : state_(std::move(state)) {}

  // Returns the device of the stream on which the task ends.
  [[nodiscard]] Device device() const noexcept;

  // Returns true once the work has ended, with or without success. It never blocks.
  [[nodiscard]] bool done() const;

  // Blocks until the work has ended, and throws its failure.
  void wait() const;
  // Waits as `wait` does, for at most `timeout`. Returns false if the work has not ended.
  [[nodiscard]] bool wait_for(std::chrono::nanoseconds timeout) const;

  // Makes work that is queued on `stream` from now on wait for this task, and throws if the task is
  // already known to have failed. The call never waits for the device. A borrowed stream cannot
  // wait for work that is still on the host, so in that case the call waits for the host's part.
  void wait_on(const Stream& stream) const;

  // These wait as `wait` and `wait_for` do, but neither throw a failure nor mark it as reported.
  void settle() const;
  [[nodiscard]] bool settle_for(std::chrono::nanoseconds timeout) const;
  // Returns the task's failure if it has ended and no wait has thrown that yet, and otherwise null.
  [[nodiscard]] std::exception_ptr unreported_failure() const;

  [[nodiscard]] const std::shared_ptr<TaskState>& state() const noexcept { return state_; }

 private:
  std::shared_ptr<TaskState> state_;
};

}  // namespace headrace
