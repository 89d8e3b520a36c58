#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>

#include "checkpoint/signals/signals.h"
#include "checkpoint/tier/step_copier.h"
#include "runtime/unobserved.h"

namespace headrace {

// Runs the copy in the background, in rounds. Every rank queues a round after each save, so the
// ranks' rounds pair up. A round that fails leaves its steps to the next, and its failure then
// becomes a warning. Only the failure of the last round is an error. It is thread-safe.
class CopyQueue {
 public:
  // After this many failed rounds in a row, a save insists on a copy.
  static constexpr int most_failures = 3;

  explicit CopyQueue(TierState& state) : state_(state) {}

  void open(Coordinator coordinator);
  // Waits for the rounds, and releases the thread and the coordinator.
  void close() noexcept;

  // Queues a round that starts when `after` has ended. `save` is the number of the job's latest
  // save. Every rank must queue the same rounds. A SIGTERM and the exit wait for them.
  void push(std::uint64_t save, const Task& after = {},
            std::shared_ptr<TerminationDelay> delay = std::make_shared<TerminationDelay>());
  // Queues a round for the same save as the last. Where there are several ranks, all must.
  void push_again();

  // Returns the task of the last round.
  [[nodiscard]] Task last() const;
  // Returns whether that has ended, and has failed.
  [[nodiscard]] bool has_failed() const;
  // Returns whether the copy has failed too often, or in a way that no retry can cure.
  [[nodiscard]] bool is_hopeless() const { return failures_ >= most_failures; }

  // Throws the damage that a round has found, once.
  void raise_damage() { damage_->raise(UnobservedFailures::Tasks::all); }
  // Throws the failure of the last round, if it has ended with one.
  void raise_failure();

 private:
  void run(std::uint64_t save);
  void turn_into_warning(const Task& round) const;

  TierState& state_;
  const std::shared_ptr<UnobservedFailures> damage_ =
      std::make_shared<UnobservedFailures>("a copy", UnobservedFailures::Causes::separate);
  std::optional<StepCopier> copier_;
  std::atomic<int> failures_ = 0;
  std::atomic<bool> failed_ = false;  // The round that ended last has failed.

  mutable std::mutex mutex_;  // This is never held during a wait.
  std::optional<Stream> stream_;
  Task last_;
  Task released_;  // This ends when the last round no longer delays SIGTERM.
  std::uint64_t save_ = 0;
};

}  // namespace headrace
