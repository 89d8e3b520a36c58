#pragma once

#include <atomic>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <optional>
#include <vector>

#include "graph/schedule.h"

namespace headrace::graph {

// Lets any number of threads share the lanes of a plan. Each takes the most urgent step that can
// run, with no queue and no lock; only one that has long found none sleeps.
//
// A lane counts its steps over all runs, so nothing is reset under a thread that is still looking.
class StepDispatcher {
 public:
  explicit StepDispatcher(const Schedule& schedule);

  // Opens the next run. The last must be over.
  void start() { ++runs_; }
  // Blocks for a step. Gives none once the run is over if `is_leader`, and otherwise after `close`.
  std::optional<OpIndex> take(bool is_leader);
  void finish(OpIndex step);
  void close();

 private:
  struct alignas(64) StreamCounter {
    // Twice the steps that have finished, and one more while the next is running.
    std::atomic<std::uint64_t> ticks = 0;
  };

  struct Scan {
    std::size_t ready = 0;
    OpIndex best = 0;
    std::uint64_t ticks = 0;  // of its lane
    bool is_over = true;
  };

  [[nodiscard]] Scan scan() const;
  [[nodiscard]] bool has_finished(OpIndex step, std::uint64_t earlier_runs) const;
  void wake();

  const StreamAssignment& assignment_;
  std::vector<std::uint64_t> urgency_;  // of each step; lower goes first
  std::vector<StreamCounter> streams_;
  alignas(64) std::atomic<std::uint64_t> runs_ = 0;
  std::atomic<std::size_t> sleepers_ = 0;
  std::atomic<bool> leader_sleeps_ = false;
  std::atomic<bool> closed_ = false;
  std::mutex mutex_;
  std::condition_variable changed_;
};

}  // namespace headrace::graph
