#pragma once

#include <cstddef>
#include <cstdint>
#include <mutex>
#include <optional>
#include <set>
#include <tuple>
#include <vector>

#include "checkpoint/tier/node_repository.h"
#include "checkpoint/tier/tier_listing.h"

namespace headrace {

// The number of steps that await a copy. Saves and the copy both send it to the other ranks, so the
// version tells which of two is the later.
struct BacklogSize {
  std::uint64_t version = 0;
  std::size_t steps = 0;

  static auto fields(auto& self) { return std::tie(self.version, self.steps); }
};

// Rank 0's record of the steps in both places. It decides which step is copied next, and which
// leave the nodes. It does no I/O, so a save never waits for the directory, and it is thread-safe.
class Backlog {
 public:
  // A save waits while this many steps await a copy.
  static constexpr std::size_t limit = 4;
  // The nodes hold this many of the newest steps, copied or not.
  static constexpr std::size_t newest_held = 2;

  explicit Backlog(RetentionPolicy retention) : retention_(std::move(retention)) {}

  // Starts from what a survey has found. Only whole steps are recorded.
  void reset(TierListing listing);
  [[nodiscard]] TierListing listing() const;
  void set_stored(std::vector<StepInfo> stored);
  // The step is never copied, even if `reset` finds it again.
  void found_damaged(std::int64_t sequence);
  void forget(std::int64_t step);

  [[nodiscard]] BacklogSize size();
  // Returns whether some step is only on the nodes, whether or not it awaits a copy.
  [[nodiscard]] bool has_uncopied() const;
  // Returns whether a save of this number has to wait for the copy first. The nodes do not replace
  // a step at one instant, so the old one must be safe in the directory.
  [[nodiscard]] bool holds_up(std::int64_t step) const;

  // The job's save with that number begins, or has been committed on every node. `pinned` has the
  // steps that have a pin on some node.
  void begin_save(std::int64_t step, std::uint64_t save);
  NodeUpdate add(LocalStep step, const std::set<std::int64_t>& pinned);

  // Chooses the step to copy next, and keeps it on the nodes until the next call. The copy that
  // follows the job's save number `save` ends once the directory has that step or a later one.
  std::optional<LocalStep> choose(std::uint64_t save, const std::set<std::int64_t>& pinned);
  // Ends that copy, with or without success.
  void end_copy();
  // Returns the copied steps, and drops those that the nodes need no longer hold.
  NodeUpdate drop_copied();

 private:
  // The caller of these must hold the mutex.
  void set_pins(const std::set<std::int64_t>& pinned);
  [[nodiscard]] std::set<std::int64_t> needed() const;

  const RetentionPolicy retention_;
  mutable std::mutex mutex_;
  TierListing listing_;
  std::set<std::int64_t> damaged_;
  std::uint64_t version_ = 0;
  std::optional<CheckpointId> copying_;
  // The number of the latest save, and its step until that has been committed.
  std::uint64_t save_ = 0;
  std::optional<std::int64_t> saving_;
  std::uint64_t copied_save_ = 0;  // The number of the latest save that has been copied.
};

}  // namespace headrace
