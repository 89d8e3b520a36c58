// Runs a program on host threads.
#pragma once

#include <atomic>
#include <cstddef>
#include <memory>
#include <mutex>
#include <shared_mutex>
#include <thread>
#include <vector>

#include "graph/run_state.h"
#include "graph/runner.h"
#include "graph/step_dispatcher.h"
#include "graph/thread_choice.h"
#include "runtime/schedule_jitter.h"

namespace headrace::graph {

// Runs a schedule on worker threads that it owns. Everything that a run needs is allocated in
// advance.
class HostRunner final : public Runner {
 public:
  HostRunner(Schedule planned, std::size_t limit);
  ~HostRunner() override;

  Task run(const RunOptions& options) override;

 private:
  // Runs all steps with the workers, blocks until they end, and throws the run's failure. If the
  // run is a task, `task_stream` is that task's stream.
  void run_steps(const StreamState* task_stream);
  void run_in_order();
  void take_steps(bool is_leader, ScheduleJitter* delays);
  void enter(StepScope& scope) const noexcept;
  void perform(const Program::Work& work, OpIndex step, StepScope& scope);
  void perform_timed(const Program::Work& work, OpIndex step, StepScope& scope);
  void await_calls(StepScope& scope);
  void stop_workers() noexcept;

  const Stream stream_{{}, 0, "program"};
  const Stream here_ = Stream::here();
  const std::unique_ptr<ScheduleJitter> delays_ = ScheduleJitter::from_environment();

  // The operations' functions are copied here, so that they are adjacent in the cache.
  std::vector<Program::Work> works_;
  const bool has_sessions_;
  // A thread holds this while it may have a session, and a run ends only once none does. Closing a
  // session needs the interpreter's lock, which the thread that destroys the runner may hold.
  std::shared_mutex sessions_;

  std::mutex running_;
  RunState run_state_{schedule};
  StepDispatcher dispatcher_{schedule};
  // These two are set before each run starts.
  const OperationScope* outer_ = nullptr;
  const StreamState* task_stream_ = nullptr;
  // These two describe how long the last run took.
  ThreadChoice thread_choice_;
  std::atomic<bool> is_brief_ = false;

  std::vector<std::thread> workers_;
};

}  // namespace headrace::graph
