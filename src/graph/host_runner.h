#pragma once

#include <atomic>
#include <cstddef>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "core/delays.h"
#include "graph/run_state.h"
#include "graph/runner.h"
#include "graph/step_dispatcher.h"

namespace headrace::graph {

// Runs a schedule on threads of its own. All that a run needs is made beforehand.
class HostRunner final : public Runner {
 public:
  HostRunner(Schedule planned, std::size_t limit);
  ~HostRunner() override;

  Task run(const RunOptions& options) override;

 private:
  // Blocks, and throws the run's failure. `task_stream` is the one whose task this is, if any.
  void run_steps(const StreamState* task_stream);
  void take_steps(bool is_leader, Delays* delays);
  void enter(StepScope& scope) const noexcept;
  void perform(OpIndex step, StepScope& scope);
  void perform_timed(OpIndex step, StepScope& scope);
  void await_calls(StepScope& scope);
  void stop_workers() noexcept;

  const Stream stream_{{}, 0, "program"};
  const Stream here_ = Stream::here();
  const std::unique_ptr<Delays> delays_ = Delays::from_environment();

  std::vector<Program::Work> works_;  // side by side, for the cache

  std::mutex running_;
  RunState run_state_{schedule};
  StepDispatcher dispatcher_{schedule};
  // Set for each run, before it starts.
  const Scope* outer_ = nullptr;
  const StreamState* task_stream_ = nullptr;
  // What the last run has shown.
  bool has_tiny_steps_ = false;
  std::atomic<bool> is_brief_ = false;

  std::vector<std::thread> workers_;
};

}  // namespace headrace::graph
