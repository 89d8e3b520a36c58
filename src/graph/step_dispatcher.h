// Hands the ready steps of a host program to its threads.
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

// Lets any number of threads share the logical streams of a program. Each thread takes the most
// urgent step that is ready, with no queue and no lock, and sleeps only after spinning for a while.
// The leader is the thread that started the run.
//
// A stream counts its steps over all runs, so no counter is reset while a thread is still reading
// it.
class StepDispatcher {
 public:
  explicit StepDispatcher(const Schedule& schedule);

  // Starts the next run. The previous run must have ended.
  void start() { ++runs_; }
  // Blocks until a step is ready, and claims it. It returns nothing to the leader once the run has
  // ended, and to other threads after `close`.
  std::optional<OpIndex> take(bool is_leader);
  // Claims a step if one is ready, and never blocks.
  std::optional<OpIndex> try_take();
  void finish(OpIndex step);
  void close();

 private:
  struct alignas(64) StreamCounter {
    // This is twice the number of finished steps, plus one while a step is running.
    std::atomic<std::uint64_t> ticks = 0;
  };

  // The result of one pass over all the streams.
  struct Scan {
    std::size_t ready = 0;
    OpIndex best = 0;
    // This is the counter of the stream that `best` is on.
    std::uint64_t ticks = 0;
    bool is_over = true;
  };

  [[nodiscard]] Scan scan() const;
  [[nodiscard]] bool has_finished(OpIndex step, std::uint64_t earlier_runs) const;
  // Claims the best step of a scan. Returns false if another thread did so first.
  bool claim(Scan& seen);
  void wake();

  const StreamAssignment& assignment_;
  // This gives each step its place in the order of urgency. The lowest goes first.
  std::vector<std::uint64_t> urgency_;
  std::vector<StreamCounter> streams_;
  alignas(64) std::atomic<std::uint64_t> runs_ = 0;
  std::atomic<std::size_t> sleepers_ = 0;
  std::atomic<bool> leader_sleeps_ = false;
  std::atomic<bool> closed_ = false;
  std::mutex mutex_;
  std::condition_variable changed_;
};

}  // namespace headrace::graph
