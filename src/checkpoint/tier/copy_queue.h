#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <exception>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>

#include "checkpoint/signals/exit_check.h"
#include "checkpoint/signals/signals.h"
#include "checkpoint/tier/standby.h"
#include "checkpoint/tier/step_copier.h"
#include "runtime/unobserved.h"

namespace headrace {

// Runs the copy in the background, in rounds. Every rank queues a round after each save, so the
// ranks' rounds pair up. If a round leaves a step uncopied, the ranks stand by until the next, so
// that any one of them can request another. A round that fails leaves its steps to the next, and
// its failure then becomes a warning. Only the failure of the last round is an error. It is
// thread-safe.
class CopyQueue {
 public:
  // After the copy has failed for this many saves in a row, a save insists on a copy.
  static constexpr int most_failures = 3;

  explicit CopyQueue(TierState& state) : state_(state) {}

  void open(Coordinator coordinator);
  // Waits for the rounds, and releases the threads and the coordinator.
  void close() noexcept;

  // Queues a round that starts when `after` has ended. `save` is the number of the job's latest
  // save. Every rank must queue the same rounds. A SIGTERM and the exit wait for them.
  void push(std::uint64_t save, const Task& after = {},
            std::shared_ptr<TerminationDelay> delay = std::make_shared<TerminationDelay>());
  // Has all ranks queue a round, if a step that this rank has just `pinned`, or a failure, may need
  // one. The other ranks need make no call.
  void request(std::optional<std::int64_t> pinned = {});
  // Blocks for at most `timeout`, and returns whether this rank's request has been dealt with.
  [[nodiscard]] bool await_request(std::chrono::nanoseconds timeout);

  // Returns the task of the last round.
  [[nodiscard]] Task last() const;
  // Returns whether the copy has failed too often, or in a way that no retry can cure.
  [[nodiscard]] bool is_hopeless() const;

  // Throws, once, the error about a step that this job will not copy, such as a damaged one.
  void raise_failed_step() { failed_steps_->raise(UnobservedFailures::Tasks::all); }
  // Throws the failure of the round that ended last, if it had one.
  void raise_failure();

 private:
  enum class Ranks : std::uint8_t { all, only_this };

  void run(std::uint64_t save, Ranks ranks);
  void stand_by();
  // Tells the other ranks that this one is leaving, and waits until no more rounds can come.
  void finish() noexcept;
  void turn_into_warning(const Task& round) const;

  // The caller of these holds the mutex.
  void add_round(const Task& after, std::shared_ptr<TerminationDelay> delay, Ranks ranks);
  void serve_request();
  [[nodiscard]] std::exception_ptr count_failure(const std::exception_ptr& failure,
                                                 std::uint64_t save);

  TierState& state_;
  const std::shared_ptr<UnobservedFailures> failed_steps_ =
      std::make_shared<UnobservedFailures>("a copy", UnobservedFailures::Causes::separate);
  // The rounds and the thread that stands by use these in turn.
  Coordinator coordinator_;
  std::optional<StepCopier> copier_;
  std::thread standby_;
  std::optional<ExitHook> exit_hook_;

  mutable std::mutex mutex_;  // This is never held during a wait.
  std::condition_variable changed_;
  std::optional<Stream> stream_;
  Task last_;
  Task released_;  // This ends when the last round no longer delays SIGTERM.
  std::uint64_t save_ = 0;
  int unfinished_rounds_ = 0;

  std::exception_ptr failure_;  // That of the round that ended last.
  int failures_ = 0;
  std::uint64_t failed_save_ = 0;

  struct Request {
    std::shared_ptr<TerminationDelay> delay = std::make_shared<TerminationDelay>();
    std::optional<std::int64_t> pinned{};
  };
  std::optional<Request> request_;
  bool stands_by_ = false;
  bool has_lost_rank_ = false;  // Some rank has closed, exited or died since the last save.
  std::optional<std::chrono::steady_clock::time_point> leaves_since_;
};

}  // namespace headrace
