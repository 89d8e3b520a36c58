#pragma once

#include <deque>
#include <memory>
#include <mutex>
#include <utility>

#include "core/process.h"
#include "core/unobserved.h"
#include "graph/schedule.h"

namespace headrace::graph {

// Runs one schedule, again and again. Each run keeps it alive.
class Runner : public std::enable_shared_from_this<Runner> {
 public:
  // `limit` is the one that the schedule was planned for.
  static std::shared_ptr<Runner> of(Schedule schedule, std::size_t limit);

  Runner(const Runner&) = delete;
  Runner& operator=(const Runner&) = delete;
  virtual ~Runner() = default;

  virtual Task run(const RunOptions& options) = 0;

  const Birth birth;
  const Schedule schedule;

 protected:
  explicit Runner(Schedule planned) : schedule(std::move(planned)) {}

  // Stands for a whole run, and for the runner, so that its runs keep their order.
  [[nodiscard]] Op declaration(const RunOptions& options, const char* name);
  // Throws in a forked child, and in one of this schedule's own operations.
  void refuse_misuse() const;
};

// The tasks of runs that may still fail unseen. On a device few people wait for one.
class UnobservedTasks {
 public:
  UnobservedTasks() = default;
  UnobservedTasks(const UnobservedTasks&) = delete;
  UnobservedTasks& operator=(const UnobservedTasks&) = delete;

  // Starts a run, unless an earlier one has failed unobserved: then it throws that failure.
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
