// The common interface of HostRunner and DeviceRunner, and the tracking of their tasks.
#pragma once

#include <deque>
#include <memory>
#include <mutex>
#include <utility>

#include "base/process.h"
#include "graph/schedule.h"
#include "runtime/unobserved.h"

namespace headrace::graph {

// Runs one schedule any number of times. Each run keeps the runner alive.
class Runner : public std::enable_shared_from_this<Runner> {
 public:
  // Makes the runner for the schedule's device. `limit` must be the limit that the schedule was
  // made with.
  static std::shared_ptr<Runner> of(Schedule schedule, std::size_t limit);

  Runner(const Runner&) = delete;
  Runner& operator=(const Runner&) = delete;
  virtual ~Runner() = default;

  virtual Task run(const RunOptions& options) = 0;

  const OwnerProcess owner_process;
  const Schedule schedule;

 protected:
  explicit Runner(Schedule planned) : schedule(std::move(planned)) {}

  // Returns an op that declares the memory of a whole run. It also declares a write to the runner
  // itself, so that runs keep their order.
  [[nodiscard]] Op declaration(const RunOptions& options, const char* name);
  // Throws if it is called in a forked child, or from one of this schedule's own operations.
  void refuse_misuse() const;
};

// Keeps the tasks of runs whose failure nobody may have seen yet. Users seldom wait for a run on a
// device, so the next run reports the failure.
class UnobservedTasks {
 public:
  // Starts a run and tracks its task. If an earlier run has failed unobserved, this throws that
  // failure instead.
  template <typename Start>
  Task track(const Start& start) {
    rethrow_unobserved();
    Task task = start();
    if (!task.state()) return task;
    failures_->track(task);
    const std::scoped_lock lock(mutex_);
    return tasks_.emplace_back(std::move(task));
  }

 private:
  void rethrow_unobserved();

  std::mutex mutex_;
  std::deque<Task> tasks_;
  std::shared_ptr<UnobservedFailures> failures_ =
      std::make_shared<UnobservedFailures>("a run of a program");
};

}  // namespace headrace::graph
